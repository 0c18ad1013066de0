"""Refusals where JAX's fixed-width integers would silently differ from Python's and NumPy's."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax import jaxprs
from gdjax.program import Program
from gdjax.trees import Swept

_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "div": lambda a, b: int(a / (b or 1)),
    "shift_left": lambda a, b: a << min(max(b, 0), 64),
}
_MOVES = {"broadcast_in_dim", "convert_element_type", "dynamic_slice", "gather", "reshape", "slice", "squeeze"}


class _Span(NamedTuple):
    """The ends of a value's range. None stands for a range that is unknown, which refuses nothing."""

    low: int
    high: int
    is_from_args: bool


def check(program: Program) -> None:
    """Follow the range of each integer in `args`, which `program` has bound, through the objective's arithmetic."""
    spans = list(map(_span, program.bound))
    if any(spans):
        jaxpr = program.code.jaxpr
        _follow(jaxpr, spans + [None] * (len(jaxpr.invars) - len(spans)))


def _span(leaf: Any) -> _Span | None:
    values = leaf.values if isinstance(leaf, Swept) else leaf
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu" or not values.size:
        return None
    low, high, limits = int(values.min()), int(values.max()), np.iinfo(jax.dtypes.canonicalize_dtype(values.dtype))
    if low < limits.min or high > limits.max:
        raise ValueError(
            f"args holds the integer {max(low, high, key=abs):,}, which does not fit {limits.dtype}: "
            "give floats, or set jax_enable_x64."
        )
    # Whoever chose a narrow type for their data gets its arithmetic.
    is_followed = values.dtype == np.int64 or (isinstance(leaf, Swept) and values.dtype == np.int32)
    return _Span(low, high, True) if is_followed else None


def _follow(jaxpr: Any, spans: list[_Span | None]) -> list[_Span | None]:
    def apply(eqn: Any, operands: list[_Span | None]) -> list[_Span | None]:
        if (callee := jaxprs.callee(eqn)) is not None:
            return _follow(jaxprs.unpack(callee)[0], operands)
        return [_result(eqn, operands) if _is_signed(var) else None for var in eqn.outvars]

    def literal(atom: Any) -> _Span | None:
        return _Span(int(atom.val), int(atom.val), False) if _is_signed(atom) and not atom.aval.shape else None

    return jaxprs.interpret(jaxpr, [None] * len(jaxpr.constvars), spans, apply, literal)


def _result(eqn: Any, operands: list[Any]) -> _Span | None:
    name = eqn.primitive.name
    if name in _MOVES:
        return operands[0]
    operands = operands[1:] if name == "select_n" else operands
    if not all(operands) or not any(span.is_from_args for span in operands):
        return None
    if name == "shift_right_logical" and not 0 <= operands[0].low <= operands[0].high <= 1:  # An exponent's bits.
        raise TypeError(
            "fun raises an integer to an integer from args, which JAX gets wrong for negative or large exponents: "
            "make the base a float, as in 10.0 ** n."
        )
    ends = [(span.low, span.high) for span in operands]
    if name == "select_n":
        results = list(itertools.chain(*ends))
    elif name == "integer_pow":
        results = [end ** eqn.params["y"] for end in ends[0]]
    elif name in _ARITHMETIC:
        results = list(itertools.starmap(_ARITHMETIC[name], itertools.product(*ends)))
    else:
        return None
    limits = np.iinfo(eqn.outvars[0].aval.dtype)
    if min(results) < limits.min or max(results) > limits.max:
        raise ValueError(f"fun's arithmetic on the integers in args may overflow {limits.dtype}: give floats.")
    return _Span(min(results), max(results), True)


def _is_signed(atom: Any) -> bool:
    return jax.dtypes.issubdtype(atom.aval.dtype, np.signedinteger)
