"""What fits in the host's memory. A call that cannot fit is refused before it allocates."""

import math
import os
import sys


def host_bytes() -> float:
    """The memory that this process may use, where the system tells."""
    if sys.platform == "win32":
        return math.inf
    import resource

    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return physical if cap == resource.RLIM_INFINITY else min(physical, cap)


def history_bytes() -> float:
    return host_bytes() / 6  # Growing and sorting a history take several copies of it.


def check_grid(shape: tuple[int, ...], needed: int) -> None:
    if needed > host_bytes() * 0.8:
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
