"""The memory and the cores that this process may use. A call that cannot fit is refused before it allocates."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# At its peak, the host holds this many copies of a lane's state, and this many more bytes of its report and indices.
_STATE_COPIES, _LANE_BYTES = 4, 150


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


def grid_bytes(lanes: int, run_bytes: int) -> int:
    """The most that a call holds at once, without its history."""
    return lanes * (_STATE_COPIES * run_bytes + _LANE_BYTES)


def check_grid(shape: tuple[int, ...], run_bytes: int) -> None:
    if (needed := grid_bytes(math.prod(shape), run_bytes)) > host_bytes() * 0.9:
        raise ValueError(
            f"The grid {shape} has {math.prod(shape):,} runs, which need {needed / 1e9:,.1f} GB; there are "
            f"{host_bytes() / 1e9:,.1f} GB. Sweep it in parts, or give axes one name to move them together."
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
