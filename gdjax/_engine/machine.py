"""The devices, cores, memory and other processes that a call may use."""

from collections.abc import Hashable, Sequence

import jax
import numpy as np

from gdjax._engine import limits
from gdjax._engine.peers import Peers
from gdjax._tracing.trees import Leaves, memory_of


class Machine:
    def __init__(self, devices: Sequence[jax.Device] | None, may_share: bool) -> None:
        """With `may_share`, the default devices are all that there are, in every process."""
        if devices is None:
            devices = _default_devices(may_share)
        elif not isinstance(devices, Sequence | np.ndarray) or not all(isinstance(d, jax.Device) for d in devices):
            raise TypeError(f"devices must be a list like jax.devices(), not {devices!r}.")
        self.devices = [device for device in devices if device.process_index == jax.process_index()]
        if not self.devices or len({device.platform for device in devices}) > 1:
            raise ValueError("devices must hold at least one device of this process, and all of one kind.")
        self.peers = Peers(_one_of_each_process(devices))
        self.platform = self.devices[0].platform
        self.workers = max(len(self.devices), limits.cores() if self.platform == "cpu" else 1)

    def free_bytes(self) -> int:
        """What one worker may use."""
        stats = [device.memory_stats() or {} for device in self.devices]
        if self.platform == "cpu" or not all("bytes_limit" in stat for stat in stats):
            return int(min(limits.host_bytes(), 2**40)) // self.workers
        return min(stat["bytes_limit"] - stat["bytes_in_use"] for stat in stats)

    def share(self, lanes: np.ndarray) -> np.ndarray:
        """This process's lanes, in proportion to its workers. An even stride could fall in with the grid's."""
        if self.peers.count == 1:
            return lanes
        ends = np.cumsum(self.peers.numbers("workers", self.workers))
        shares = np.split(np.random.default_rng(0).permutation(lanes), ends[:-1] * len(lanes) // ends[-1])
        return np.sort(shares[self.peers.rank])


class OnDevices:
    """Copies of the arrays that all lanes share. One that stands in several places, or did before, is copied once."""

    def __init__(self, devices: list[jax.Device]) -> None:
        self._devices = devices
        self._placed: dict[Hashable, tuple[object, Leaves]] = {}  # Each entry keeps its array, and so its key, alive.

    def place(self, leaves: Leaves) -> dict[jax.Device, Leaves]:
        keys = list(map(memory_of, leaves))
        new = {key: leaf for key, leaf in zip(keys, leaves, strict=True) if key not in self._placed}
        copies = zip(*(jax.device_put(list(new.values()), device) for device in self._devices), strict=True)
        known = self._placed | {key: (new[key], list(own)) for key, own in zip(new, copies, strict=True)}
        self._placed = {key: known[key] for key in keys}
        return {device: [known[key][1][place] for key in keys] for place, device in enumerate(self._devices)}


def default_platform() -> str:
    return _default_devices(may_share=False)[0].platform


def _default_devices(may_share: bool) -> list[jax.Device]:
    chosen = jax.default_device.value
    if isinstance(chosen, jax.Device):
        return [chosen]
    if not may_share:
        return jax.local_devices(backend=chosen)[:1]
    every = jax.devices(chosen)
    return _one_of_each_process(every) if every[0].platform == "cpu" else every


def _one_of_each_process(devices: Sequence[jax.Device]) -> list[jax.Device]:
    by_process = {device.process_index: device for device in reversed(devices)}
    return [by_process[process] for process in sorted(by_process)]
