"""How to run a problem: a plain function of its size and the device."""

import math
from dataclasses import dataclass, replace

from gdjax import jaxprs
from gdjax.engine.profile import Profile

_SMALL_WORK = 6000  # Operations a step up to which a tile's whole loop is best as one function.
_VECTOR_WIDTH = 128  # Enough independent vectors to hide latency, few enough to stay in the first-level cache.
_CACHE_BYTES = 2**22  # A footprint counts values that fusion never stores, so this is above a core's cache.
_GPU_WORK = 2**31  # Operations a step that keep a GPU busy; more lanes than that only make a step slower.
_BRIEF_WORK = 2**21  # Operations that unoptimised code does in a few milliseconds.
_CALL_WORK = 2**30  # Operations of one lane that repay a call, so that its history needs no more rows.
_HISTORY_BYTES = 2**22  # On the device, for one call.


@dataclass(frozen=True)
class Strategy:
    width: int  # Lanes that step together.
    tiles: int = 1  # Tiles in one call, one after another.
    elementwise: bool = False
    one_kernel: bool = False  # Whether to ask XLA for a single function.
    eager: bool = True  # Whether to look for a live lane at every step, which the cheapest steps cannot afford.
    block: int = 1  # Masked steps between two tests of the loop's condition.
    rows: int = 0  # Of history in one call.
    shrinks: bool = False  # Whether to compile narrower tiles as lanes finish.
    brief_ends: bool = False  # Whether the first and last stage are too short to repay optimised code.

    @property
    def capacity(self) -> int:
        return self.width * self.tiles

    def untiled(self) -> "Strategy":
        """For the stages without a loop, which compile sooner as one wide tile."""
        return replace(self, width=self.capacity, tiles=1) if self.one_kernel else self

    def for_lanes(self, lanes: int) -> "Strategy":
        """The narrowest of a few widths that holds `lanes`."""
        width = self.width
        while self.shrinks and width // 8 >= max(lanes, 1) and width >= 2048:
            width //= 8
        return replace(self, width=width)


def choose(profile: Profile, lanes: int, platform: str, workers: int, free_bytes: int) -> Strategy:
    """`free_bytes` is what one worker may use."""
    share = _power_of_two(2 * math.ceil(lanes / workers) - 1)
    strategy = _for_cpu(profile, lanes, share) if platform == "cpu" else _for_gpu(profile, share, free_bytes)
    most_rows = min(max(_CALL_WORK // profile.work, 64), 4096)
    rows = profile.row_bytes and min(max(_HISTORY_BYTES // (profile.row_bytes * strategy.capacity), 1), most_rows)
    return replace(strategy, rows=rows, brief_ends=platform == "cpu" and lanes * profile.work <= _BRIEF_WORK)


def _for_cpu(profile: Profile, lanes: int, share: int) -> Strategy:
    if profile.is_simple and profile.work <= _SMALL_WORK:
        width, tiles = (1, 1) if lanes == 1 else (_VECTOR_WIDTH, 1 if lanes <= 256 else 16 if lanes <= 8192 else 64)
        return Strategy(width, tiles, elementwise=True, one_kernel=True, eager=lanes == 1 or profile.work > 128)
    width = min(share, _power_of_two(_CACHE_BYTES // profile.footprint), 1024)
    has_own_matrices = profile.own_product > jaxprs.SMALL_PRODUCT
    if has_own_matrices or width < 16:  # One lane fills the vectors by itself.
        is_quick = share >= 8 and profile.footprint <= _CACHE_BYTES  # Then several lanes share the cost of a call.
        tiles = min(share, 16) if is_quick else 1
        return Strategy(1, tiles, elementwise=profile.is_simple and has_own_matrices)
    if profile.is_simple and width >= 32:  # Shorter rows of lanes do not pay.
        return Strategy(min(width, _VECTOR_WIDTH // 2), elementwise=True)
    return Strategy(width // 4)


def _for_gpu(profile: Profile, share: int, free_bytes: int) -> Strategy:
    width = _power_of_two(min(share, free_bytes // (4 * profile.footprint), _GPU_WORK // profile.work))
    # A GPU copies each loop condition to the host and waits, so light steps go in blocks.
    is_light = width * profile.work < _GPU_WORK // 8 and not profile.has_loop
    return Strategy(width, block=32 if is_light else 1, shrinks=True)


def _power_of_two(limit: int) -> int:
    """The largest one up to `limit`, so that similar sizes share a compilation."""
    return 1 << max(limit, 1).bit_length() - 1
