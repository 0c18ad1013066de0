"""The devices, cores, memory and other processes that a call may use."""

import pickle
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from gdjax._engine import limits

T = TypeVar("T")


class Machine:
    def __init__(self, devices: Sequence[jax.Device] | None, is_sweep: bool) -> None:
        rank = jax.process_index()
        if devices is None:
            self.devices, is_shared = _default_devices(is_sweep), is_sweep
        elif isinstance(devices, Sequence | np.ndarray) and all(isinstance(d, jax.Device) for d in devices):
            self.devices = [device for device in devices if device.process_index == rank]
            is_shared = len(self.devices) < len(devices)
        else:
            raise TypeError(f"devices must be a list like jax.devices(), not {devices!r}.")
        self.rank: int = rank if is_shared else 0
        self.processes: int = jax.process_count() if is_shared else 1
        if not self.devices or len({device.platform for device in self.devices}) > 1:
            raise ValueError("devices must hold at least one device of this process, and all of one kind.")
        self.platform = self.devices[0].platform
        self.workers = max(len(self.devices), limits.cores() if self.platform == "cpu" else 1)

    def free_bytes(self) -> int:
        """What one worker may use."""
        stats = [device.memory_stats() or {} for device in self.devices]
        if self.platform == "cpu" or not all("bytes_limit" in stat for stat in stats):
            return int(min(limits.host_bytes(), 2**40)) // self.workers
        return min(stat["bytes_limit"] - stat["bytes_in_use"] for stat in stats)

    def share(self, lanes: np.ndarray) -> np.ndarray:
        """The lanes of this process. They are drawn at random, since an even stride could fall in with the grid's."""
        if self.processes == 1:
            return lanes
        return np.sort(np.random.default_rng(0).permutation(lanes)[self.rank :: self.processes])

    def gather_lists(self, mine: list[T]) -> list[T]:
        return [item for items in self.gather(mine) for item in items]

    def gather(self, mine: T) -> list[T]:
        """What each process passed in, by rank."""
        if self.processes == 1:
            return [mine]
        payload = np.frombuffer(pickle.dumps(mine), np.uint8)
        length_in_bits = int(multihost_utils.process_allgather(np.int32(len(payload).bit_length())).max())
        padded = np.pad(payload, (0, 2**length_in_bits - len(payload)))  # Few sizes, so few compilations.
        return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def _default_devices(is_sweep: bool) -> list[jax.Device]:
    chosen = jax.default_device.value
    if isinstance(chosen, jax.Device):
        return [chosen]
    local = jax.local_devices(backend=chosen)
    return local if is_sweep and local[0].platform != "cpu" else local[:1]
