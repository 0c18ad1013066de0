"""Which outputs of a function are means over the rows of its data. Only those may be averaged over pieces.

Two traces with different numbers of rows show which arrays have rows, and which divisors count them.
"""

import math
from enum import Enum, auto

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from gdjax._tracing import jaxprs

_SUMS = {"reduce_sum", "dot_general"}
_LINEAR = {"add", "sub", "neg", "reduce_sum", "reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy"}


class _Kind(Enum):
    CONSTANT = auto()
    ROWS = auto()
    SUM = auto()
    MEAN = auto()
    OTHER = auto()


def means(first: Jaxpr, second: Jaxpr, growth: float) -> list[bool]:
    """For each output, whether it is a mean or a constant. `second` has `growth` times the rows of `first`."""
    mine, theirs = list(jaxprs.equations(first)), list(jaxprs.equations(second))
    if [eqn.primitive for eqn in mine] != [eqn.primitive for eqn in theirs]:
        return [False] * len(first.outvars)
    twins = dict(zip(map(id, mine), theirs, strict=True))

    def kind(eqn: JaxprEqn, kinds: list[_Kind]) -> _Kind:
        twin, name, varied = twins[id(eqn)], eqn.primitive.name, set(kinds) - {_Kind.CONSTANT}
        if any(a.aval != b.aval for a, b in zip(eqn.outvars, twin.outvars, strict=True)):
            return _Kind.ROWS
        pairs = list(zip(eqn.invars, twin.invars, strict=True))
        if _Kind.ROWS in varied:
            return _Kind.SUM if name in _SUMS and any(a.aval != b.aval for a, b in pairs) else _Kind.OTHER
        for a, b in pairs:
            if isinstance(a, Literal) and isinstance(b, Literal) and jaxprs.is_number(a) and a.val != b.val:
                divides = name == "div" and kinds[0] == _Kind.SUM and math.isclose(b.val, a.val * growth, rel_tol=1e-5)
                scales = name == "mul" and _Kind.SUM in kinds and math.isclose(b.val, a.val / growth, rel_tol=1e-5)
                return _Kind.MEAN if divides or scales else _Kind.OTHER
        is_scaled = (name == "mul" and _Kind.CONSTANT in kinds) or (name == "div" and kinds[1] == _Kind.CONSTANT)
        if len(varied) == 1 and (name in _LINEAR or is_scaled):
            return varied.pop()
        return _Kind.OTHER if varied else _Kind.CONSTANT

    inputs = [
        _Kind.ROWS if a.aval != b.aval else _Kind.CONSTANT for a, b in zip(first.invars, second.invars, strict=True)
    ]
    return [found in (_Kind.MEAN, _Kind.CONSTANT) for found in jaxprs.propagate(first, inputs, kind, _Kind.CONSTANT)]
