"""The size of one lane's step, read off its jaxpr."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jax.extend.core import ClosedJaxpr, JaxprEqn

from gdjax._lowering import elementwise
from gdjax._lowering.rewrites.rows_last import is_layer
from gdjax._tracing import jaxprs
from gdjax._tracing.trees import byte_count

_OPAQUE = {"while", "pure_callback", "io_callback"}


@dataclass(frozen=True)
class Profile:
    """One step of one lane. Passes over the whole data are no part of it."""

    work: int  # The arithmetic operations, roughly.
    footprint: int  # The bytes of the lane's own inputs, and of all the values that it computes.
    equations: int
    uncovered: float = 0  # The share of the work for which the elementwise rewrite falls back on `jax.vmap`.
    row_bytes: int = 0  # The bytes of a row of history.
    lane_product: int = 0  # The multiplications in the largest product of two arrays that differ by lane.
    data_product: int = 0  # The same, where all lanes share one of the two.
    widest_layer: int = 0  # The most columns that a product of a batch and a matrix gives.
    largest_draw: int = 0  # The most random numbers that it draws at once.
    has_convolution: bool = False
    has_loop: bool = False  # Whether it holds a loop of unknown length, so that `work` is only a floor.
    calls_host: bool = False  # Whether any of the user's functions has a callback.
    is_plain: bool = False  # Whether NumPy has all its operations.
    searches: bool = False  # Whether it searches along lines, so that the run takes few steps.
    params_bytes: int = 0
    has_metrics: bool = False
    sync_period: int | None = None  # As in the solver's `Cadence`.
    in_window: Callable[[], tuple[int, int] | None] = field(default=lambda: None, compare=False)  # As `window.size`.

    @classmethod
    def of(cls, program: ClosedJaxpr, differs: list[bool]) -> "Profile":
        """`differs` says which of the program's inputs differ by lane."""
        jaxpr = program.jaxpr
        cost, equations = jaxprs.cost(jaxpr), list(jaxprs.equations(jaxpr))
        inputs = [var.aval for var, is_own in zip(jaxpr.invars, differs, strict=True) if is_own]
        uncovered = [eqn for eqn in equations if not elementwise.covers(eqn)]
        is_opaque = any(eqn.effects or eqn.primitive.name in _OPAQUE for eqn in uncovered)
        products = _largest_products(program, differs)
        draws = [eqn for eqn in equations if eqn.primitive.name == "random_bits"]
        return cls(
            work=cost.work,
            footprint=cost.footprint + byte_count(inputs),
            equations=len(equations),
            uncovered=1 if is_opaque else sum(max(jaxprs.work(eqn), 1) for eqn in uncovered) / cost.work,
            lane_product=products[2],
            data_product=products[1],
            widest_layer=max((jaxprs.aval(eqn.outvars[0]).shape[1] for eqn in filter(is_layer, equations)), default=0),
            largest_draw=max(map(jaxprs.work, draws), default=0),
            has_convolution=any(eqn.primitive.name == "conv_general_dilated" for eqn in equations),
            has_loop=any(eqn.primitive.name in _OPAQUE for eqn in equations),
        )


def _largest_products(program: ClosedJaxpr, differs: list[bool]) -> list[int]:
    """The multiplications in the largest product with none, one and both of its sides differing by lane."""
    sizes = [0, 0, 0]

    def differs_by_lane(eqn: JaxprEqn, inputs: list[bool]) -> bool:
        # A product of two vectors, as in a penalty, is only a sum.
        if eqn.primitive.name in ("dot_general", "conv_general_dilated") and jaxprs.aval(eqn.outvars[0]).ndim:
            sizes[sum(inputs)] = max(sizes[sum(inputs)], jaxprs.multiplications(eqn))
        return any(inputs)

    jaxprs.propagate(program, differs, differs_by_lane, False)
    return sizes
