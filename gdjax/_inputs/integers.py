"""Refusals where JAX's fixed-width integers would silently differ from Python's and NumPy's."""

import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Swept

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


def check(jaxpr: Jaxpr, inputs: object) -> None:
    """Follow the range of each integer in `inputs`, which has a leaf for each of the jaxpr's, through it."""
    spans = list(map(_span, jax.tree.leaves(inputs)))
    if any(spans):
        _follow(jaxpr, spans)


def _span(leaf: object) -> _Span | None:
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


def _follow(jaxpr: Jaxpr, spans: list[_Span | None]) -> list[_Span | None]:
    def apply(eqn: JaxprEqn, operands: list[_Span | None]) -> list[_Span | None]:
        if (callee := jaxprs.callee(eqn)) is not None:
            return _follow(jaxprs.unpack(callee)[0], operands)
        return [_result(eqn, operands) if _is_signed(var) else None for var in eqn.outvars]

    def literal(atom: Literal) -> _Span | None:
        return _Span(int(atom.val), int(atom.val), False) if _is_signed(atom) and not jaxprs.aval(atom).shape else None

    return jaxprs.interpret(jaxpr, [None] * len(jaxpr.constvars), spans, apply, literal)


def _result(eqn: JaxprEqn, spans: list[_Span | None]) -> _Span | None:
    name = eqn.primitive.name
    if name in _MOVES:
        return spans[0]
    operands = cast(list[_Span], spans[1:] if name == "select_n" else spans)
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
    limits = np.iinfo(jaxprs.aval(eqn.outvars[0]).dtype)
    if min(results) < limits.min or max(results) > limits.max:
        raise ValueError(f"fun's arithmetic on the integers in args may overflow {limits.dtype}: give floats.")
    return _Span(min(results), max(results), True)


def _is_signed(atom: Var | Literal) -> bool:
    return jax.dtypes.issubdtype(jaxprs.aval(atom).dtype, np.signedinteger)
