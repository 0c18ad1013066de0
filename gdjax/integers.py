"""Refusals where JAX's fixed-width integers would silently differ from Python's and NumPy's."""

import math
from typing import Any

import jax
import numpy as np

from gdjax import jaxprs
from gdjax.program import Program
from gdjax.trees import Swept


def check(program: Program) -> None:
    """`program` is the objective, with `args` bound. Follows a bound on each swept integer through its arithmetic."""
    bounds = list(map(_largest, program.bound))
    if any(bounds):
        jaxpr = program.code.jaxpr
        _follow(jaxpr, bounds + [None] * (len(jaxpr.invars) - len(bounds)))


def _largest(leaf: Any) -> int | None:
    """The largest magnitude on an axis of integers. Refuses any array whose integers JAX would wrap round."""
    values = leaf.values if isinstance(leaf, Swept) else leaf
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu" or not values.size:
        return None
    low, high, limits = int(values.min()), int(values.max()), np.iinfo(jax.dtypes.canonicalize_dtype(values.dtype))
    if low < limits.min or high > limits.max:
        raise ValueError(
            f"args holds the integer {max(low, high, key=abs):,}, which does not fit {limits.dtype}: "
            "give floats, or set jax_enable_x64."
        )
    return max(-low, high) if isinstance(leaf, Swept) and values.ndim == 1 and values.dtype.kind == "i" else None


def _follow(jaxpr: Any, bounds: list[int | None]) -> list[int | None]:
    def apply(eqn: Any, operands: list[int | None]) -> list[int | None]:
        if (callee := jaxprs.callee(eqn)) is not None:
            return _follow(jaxprs.unpack(callee)[0], operands)
        known = [bound for bound in operands if bound is not None]
        if len(known) < len(operands) or not known or not any(map(_is_signed, eqn.outvars[:1])):
            return [None] * len(eqn.outvars)
        if eqn.primitive.name == "shift_right_logical":  # How JAX walks through the bits of an exponent.
            raise TypeError(
                "fun raises an integer to a swept integer, which JAX gets wrong for negative or large exponents: "
                "make the base a float, as in 10.0 ** n."
            )
        bound = _grown(eqn, known)
        if bound > np.iinfo(dtype := eqn.outvars[0].aval.dtype).max:
            raise ValueError(f"fun's arithmetic on a swept integer may overflow {dtype}: sweep over floats instead.")
        return [bound] * len(eqn.outvars)

    def literal(atom: Any) -> int | None:
        return abs(int(atom.val)) if _is_signed(atom) and not atom.aval.shape else None

    return jaxprs.interpret(jaxpr, [None] * len(jaxpr.constvars), bounds, apply, literal)


def _grown(eqn: Any, bounds: list[int]) -> int:
    """A bound on the result. An operation that is not listed starts the count again, so a doubt refuses nothing."""
    match eqn.primitive.name:
        case "add" | "sub" | "neg" | "abs" | "convert_element_type":
            return sum(bounds)
        case "mul":
            return math.prod(bounds)
        case "integer_pow":
            return bounds[0] ** eqn.params["y"]
    return 0


def _is_signed(atom: Any) -> bool:
    return jax.dtypes.issubdtype(atom.aval.dtype, np.signedinteger)
