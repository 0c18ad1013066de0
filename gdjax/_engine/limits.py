"""The memory and the cores that this process may use. A call that cannot fit is refused before it allocates."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# At its peak, the host holds this many copies of a lane's state, and this many more bytes of its report and indices.
_STATE_COPIES, _LANE_BYTES = 4, 150
_COPIED_BYTES = 2**22  # A larger state is a batch by itself.


def host_bytes() -> float:
    """The least of the physical memory, the address space, a container's limit and a Slurm job's."""
    if sys.platform == "win32":
        return math.inf
    import resource

    caps = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), _cgroup_limits()[0]]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        caps.append(address_space)
    per_cpu = _slurm("SLURM_MEM_PER_CPU") * _slurm("SLURM_CPUS_ON_NODE")
    return min(*caps, 2**20 * min(_slurm("SLURM_MEM_PER_NODE"), per_cpu))


def cores() -> int:
    """The least of the cores that this process may run on, a container's quota and a Slurm task's."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, _cgroup_limits()[1], _slurm("SLURM_CPUS_PER_TASK")))


def history_bytes() -> float:
    return host_bytes() / 6  # Growing and sorting a history take several copies of it.


class Demand(NamedTuple):
    """What the runs of a sweep need of the host's memory."""

    run_bytes: int  # Of a run in flight,
    kept_bytes: int  # and of one that has ended.
    in_flight: int  # The runs that are in flight at once.
    scratch_bytes: int  # What their steps need besides.

    def total(self, lanes: int, kept: int) -> int:
        """The most that a call holds at once, without its history, if `kept` runs keep their state."""
        if self.in_flight >= lanes:  # Small states are copied as they are compacted and put in order.
            copies = _STATE_COPIES if self.run_bytes < _COPIED_BYTES else 1
            return lanes * (copies * self.run_bytes + _LANE_BYTES) + self.scratch_bytes
        copies = 2 if self.run_bytes < _COPIED_BYTES else 1
        return (
            self.in_flight * self.run_bytes
            + self.scratch_bytes
            + copies * kept * self.kept_bytes
            + lanes * 3 * _LANE_BYTES
        )


def check_grid(shape: tuple[int, ...], demand: Demand, keep_params: int | None, has_file: bool) -> None:
    lanes, room = math.prod(shape), host_bytes() * 0.9
    kept = lanes if keep_params is None else min(lanes, keep_params)
    if has_file and demand.run_bytes >= _COPIED_BYTES:  # Such runs wait on disk.
        kept = 0
    if (needed := demand.total(lanes, kept)) <= room:
        return
    mend = "Sweep it in parts, or give axes one name to move them together."
    if demand.total(lanes, 1) <= room:
        mend = "Pass keep_params=1 to keep only the best run's parameters, or checkpoint= to keep the runs on disk."
    elif 2 < lanes <= demand.in_flight and demand._replace(in_flight=2).total(lanes, 1) <= room:
        mend = "Give gdjax.stream a function that makes the loader, so that the runs can go in turn, and keep_params=1."
    elif demand._replace(in_flight=1).total(1, 0) > room:
        mend = "Even one run does not fit: use a smaller model or batch, or freeze a part of the model."
    raise ValueError(
        f"The grid {shape} has {lanes:,} runs, which need {needed / 1e9:,.1f} GB; there are "
        f"{host_bytes() / 1e9:,.1f} GB. {mend}"
    )


def check_history(needed: int) -> None:
    if needed > history_bytes():
        raise ValueError(
            f"record would hold {needed / 1e9:,.1f} GB for max_steps steps, and {history_bytes() / 1e9:,.1f} GB is "
            "the most that fits. Record less often with gdjax.Record(every=...), or without params."
        )


def _slurm(name: str) -> float:
    value = os.environ.get(name, "")
    return (value.isdigit() and int(value)) or math.inf  # Slurm writes 0 for no limit.


@functools.cache
def _cgroup_limits() -> tuple[float, float]:
    """The bytes and the cores that the control groups allow, in either version. Any ancestor may set a limit."""
    memory, quotas = [math.inf], [math.inf]
    for folder in _cgroup_folders():
        memory += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
        quota = [n for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for n in _numbers(folder / name)]
        quotas += [quota[0] / quota[1]] if len(quota) == 2 else []
    return min(memory), min(quotas)


def _cgroup_folders() -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (group, *group.parents))


def _numbers(file: Path) -> list[float]:
    """The numbers in a control group's file. Where there is no limit, it says "max" or -1, or is absent."""
    try:
        return [int(word) for word in file.read_text().split() if word.isdigit()]
    except OSError:
        return []
