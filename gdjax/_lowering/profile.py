"""The size of one lane's step, read off its jaxpr."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jax.extend.core import ClosedJaxpr, JaxprEqn

from gdjax._lowering import elementwise
from gdjax._lowering.rows_last import is_layer
from gdjax._tracing import jaxprs
from gdjax._tracing.trees import byte_count

_OPAQUE = {"while", "pure_callback", "io_callback"}


@dataclass(frozen=True)
class Profile:
    """One step of one lane. Passes over the whole data are no part of it."""

    work: int  # The arithmetic operations, roughly.
    footprint: int  # The bytes of the lane's own inputs, and of all the values that it computes.
    row_bytes: int  # The bytes of a row of history, or 0.
    lane_product: int  # The multiplications in the largest product of two arrays that differ by lane.
    widest_layer: int  # The most columns that a product of a batch and a matrix gives, or 0.
    equations: int
    has_convolution: bool
    is_simple: bool  # Whether the elementwise rewrite covers it.
    has_loop: bool  # Whether it holds a loop of unknown length, so that `work` is only a floor.
    sync_period: int | None
    in_window: Callable[[], tuple[int, int] | None] = field(compare=False)  # As `window.size`, which costs a trace.

    @classmethod
    def of(
        cls,
        program: ClosedJaxpr,
        differs: list[bool],
        row_bytes: int,
        sync_period: int | None,
        in_window: Callable[[], tuple[int, int] | None],
    ) -> "Profile":
        """`differs` says which of the program's inputs differ by lane."""
        jaxpr = program.jaxpr
        cost, equations = jaxprs.cost(jaxpr), list(jaxprs.equations(jaxpr))
        inputs = [var.aval for var, is_own in zip(jaxpr.invars, differs, strict=True) if is_own]
        return cls(
            work=cost.work,
            footprint=cost.footprint + byte_count(inputs),
            row_bytes=row_bytes,
            lane_product=_largest_lane_product(program, differs),
            widest_layer=max((jaxprs.aval(eqn.outvars[0]).shape[1] for eqn in filter(is_layer, equations)), default=0),
            has_convolution=any(eqn.primitive.name == "conv_general_dilated" for eqn in equations),
            equations=len(equations),
            is_simple=all(map(elementwise.covers, equations)),
            has_loop=any(eqn.primitive.name in _OPAQUE for eqn in equations),
            sync_period=sync_period,
            in_window=in_window,
        )


def _largest_lane_product(program: ClosedJaxpr, differs: list[bool]) -> int:
    sizes = [0]

    def differs_by_lane(eqn: JaxprEqn, inputs: list[bool]) -> bool:
        if eqn.primitive.name == "dot_general" and all(inputs):
            sizes.append(jaxprs.multiplications(eqn))
        return any(inputs)

    jaxprs.propagate(program, differs, differs_by_lane, False)
    return max(sizes)
