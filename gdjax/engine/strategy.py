"""How to run a problem: a plain function of its size and the device."""

import math
from dataclasses import dataclass, replace
from typing import Any

from jax.extend import core

from gdjax import jaxprs

_SMALL_WORK = 6000  # Above this many operations a step, real matrix products beat the elementwise rewrite.
_VECTOR_WIDTH = 128  # Enough independent vectors to hide latency, few enough to stay in the first-level cache.
_CACHE_BYTES = 2**22  # A footprint counts values that fusion never stores, so this is above a core's cache.
_GPU_WORK = 2**31  # Operations a step that keep a GPU busy; more lanes than that only make a step slower.
_BRIEF_WORK = 2**21
_HISTORY_BYTES = 2**22


@dataclass(frozen=True)
class Profile:
    """One step of one lane."""

    work: int  # Arithmetic operations, roughly.
    footprint: int  # Bytes of all the values it computes.
    row_bytes: int  # Of a row of history; 0 with none.
    own_product: int  # Multiplications in the largest convolution, or product of two of a lane's own arrays.
    is_simple: bool  # Whether the elementwise rewrite covers it.
    has_loop: bool  # Whether it holds a loop of unknown length, so that `work` is only a floor.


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
    if platform != "cpu":
        # A GPU copies each loop condition to the host and waits, so it takes blocks of masked steps.
        width = min(
            share, _power_of_two(free_bytes // (4 * profile.footprint)), _power_of_two(_GPU_WORK // profile.work)
        )
        is_light = width * profile.work < _GPU_WORK // 8 and not profile.has_loop
        strategy = Strategy(width, block=32 if is_light else 1, shrinks=True)
    elif profile.is_simple and profile.work <= _SMALL_WORK:
        width, tiles = (1, 1) if lanes == 1 else (_VECTOR_WIDTH, 1 if lanes <= 256 else 16 if lanes <= 8192 else 64)
        strategy = Strategy(width, tiles, elementwise=True, one_kernel=True, eager=lanes == 1 or profile.work > 128)
    else:
        width = min(share, _power_of_two(_CACHE_BYTES // profile.footprint), 1024)
        has_own_matrices = profile.own_product > jaxprs.SMALL_PRODUCT
        # Rows of lanes pay from a few vectors' length on; matrices of a lane's own are best multiplied one by one.
        if profile.is_simple and width >= 32 and not has_own_matrices:
            strategy = Strategy(min(width, _VECTOR_WIDTH // 2), elementwise=True)
        elif width >= 16 and not has_own_matrices:
            strategy = Strategy(width // 4)
        else:
            tiles = 4 if share >= 8 and profile.footprint <= _CACHE_BYTES else 1  # Fewer calls, for quick lanes.
            strategy = Strategy(1, tiles, elementwise=profile.is_simple and has_own_matrices)
    rows = profile.row_bytes and min(max(_HISTORY_BYTES // (profile.row_bytes * strategy.capacity), 1), 4096)
    return replace(strategy, rows=rows, brief_ends=platform == "cpu" and lanes * profile.work <= _BRIEF_WORK)


def measure(jaxpr: Any) -> tuple[int, int]:
    """The work and the footprint of a program."""
    work = footprint = 0
    for eqn in jaxprs.live(jaxpr):
        inner = [measure(body) for body in core.jaxprs_in_params(eqn.params)]
        sizes = [getattr(var.aval, "size", 0) for var in eqn.outvars]
        if inner and eqn.primitive.name != "scatter-add":
            work += eqn.params.get("length", 1) * sum(cost for cost, _ in inner)
            footprint += sum(size for _, size in inner)
        elif eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            work += jaxprs.multiplications(eqn)
        else:
            work += sum(sizes)
        if jaxprs.callee(eqn) is None:
            footprint += sum(
                size * var.aval.dtype.itemsize for size, var in zip(sizes, eqn.outvars, strict=True) if size
            )
    return work, footprint


def largest_own_product(program: Any, differs: list[bool]) -> int:
    """`differs` says which of the program's inputs differ by lane."""
    sizes = [0]

    def run(program: Any, inputs: list[bool]) -> list[bool]:
        jaxpr, consts = jaxprs.unpack(program)
        return jaxprs.interpret(jaxpr, [False] * len(consts), inputs, apply, lambda _: False)

    def apply(eqn: Any, inputs: list[bool]) -> list[bool]:
        if eqn.primitive.name == "conv_general_dilated" or (eqn.primitive.name == "dot_general" and all(inputs)):
            sizes.append(jaxprs.multiplications(eqn))
        callee = jaxprs.callee(eqn)
        return [any(inputs)] * len(eqn.outvars) if callee is None else run(callee, inputs)

    run(program, differs)
    return max(sizes)


def _power_of_two(limit: int) -> int:
    """The largest one up to `limit`, so that similar sizes share a compilation."""
    return 1 << max(limit, 1).bit_length() - 1
