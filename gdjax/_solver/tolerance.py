"""Which gradients that are not finite an optimizer may make finite updates of, as `optax.zero_nans` does.

The update's equations tell. A NaN or an infinity is followed from each leaf of the gradient, through the operations
that are sure to pass it on. If it is sure to reach an update, a run that meets it must end.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from gdjax._solver.objective import Evaluation
from gdjax._tracing import jaxprs
from gdjax._tracing.graph import union
from gdjax._tracing.packing import Packing

# An operand that is not finite throughout makes the result so: 0 * inf and inf - inf are NaN.
_PASS_ALL = """abs add add_any broadcast_in_dim conj convert_element_type copy cumsum dot_general mul neg reduce_sum
    reshape rev slice split sqrt square squeeze sub transpose""".split()  # noqa: SIM905
# These pass NaN on, but may make a number of an infinity.
_PASS_NAN = """atan atan2 cbrt clamp div erf exp expm1 log log1p logistic max min reduce_max reduce_min round rsqrt
    sign tanh""".split()  # noqa: SIM905
_FALSE_OF_NAN = "eq", "ge", "gt", "le", "lt"


class Mends(IntEnum):
    NOTHING = 0
    INFINITY = 1
    NAN = 2  # Infinities are let through too. If the optimizer cannot mend one, the run ends a step later.


class Tolerance(NamedTuple):
    gradient: tuple[Mends, ...] = ()  # For each pack, the most that is mended in any of its leaves.
    loss: Mends = Mends.NOTHING  # What is mended in every leaf, so that a whole draw may be bad.

    def unmended(self, point: Evaluation, is_noisy: bool) -> Evaluation:
        """`point` with zeros for what may be mended, so that the rest must be finite for the run to go on.

        Without noise, a loss that is not finite belongs to the point and not to a draw, so it is never let through.
        """
        grad = list(map(_without, self.gradient, point.grad)) if self.gradient else point.grad
        return point._replace(loss=_without(self.loss, point.loss) if is_noisy else point.loss, grad=grad)


def _without(mends: Mends, values: Array) -> Array:
    if mends == Mends.INFINITY:
        return jnp.where(jnp.isinf(values), jnp.zeros_like(values), values)
    return jnp.zeros((), values.dtype) if mends == Mends.NAN else values


class _Sure(NamedTuple):
    """The cases, as bits, in which every entry of a value is sure to be so.

    In case `2 * i`, leaf `i` of the gradient is NaN. In case `2 * i + 1`, it is infinite.
    """

    not_finite: int = 0
    nan: int = 0
    false: int = 0


def tolerance_of(update: Jaxpr, gradient_at: int, state_at: int, packing: Packing) -> Tolerance:
    """`update` takes the leaves of the gradient and of the state from these places on. It gives updates, then state."""
    count = sum(map(len, packing.packs))

    def step(at: int, known: list[_Sure]) -> tuple[int, list[_Sure]]:
        inputs = [_Sure()] * len(update.invars)
        inputs[at : at + len(known)] = known
        results = _follow(update, inputs)
        return union(result.not_finite for result in results[:count]), results[count:]

    fatal, state = step(gradient_at, [_Sure(3 << 2 * leaf, 1 << 2 * leaf) for leaf in range(count)])
    if fatal.bit_count() < 2 * count:  # An optimizer that applies a gradient one step late has not mended it.
        fatal |= step(state_at, state)[0]

    def mends(leaf: int) -> Mends:
        if not fatal >> 2 * leaf & 1:
            return Mends.NAN
        return Mends.NOTHING if fatal >> 2 * leaf & 2 else Mends.INFINITY

    leaves = list(map(mends, range(count)))
    return Tolerance(tuple(map(max, packing.group(leaves))), min(leaves)) if any(leaves) else Tolerance()


def _follow(program: Jaxpr | ClosedJaxpr, inputs: Sequence[_Sure]) -> list[_Sure]:
    jaxpr = jaxprs.unpack(program)[0]
    return jaxprs.interpret(jaxpr, [_Sure()] * len(jaxpr.constvars), inputs, _apply, _of_literal)


def _of_literal(literal: Literal) -> _Sure:
    is_false = not jaxprs.aval(literal).shape and not literal.val
    return _Sure(false=-1 if is_false else 0)  # -1 has the bits of all cases.


def _apply(eqn: JaxprEqn, operands: list[_Sure]) -> list[_Sure]:
    if not any(map(any, operands)):
        return [_Sure()] * len(eqn.outvars)
    if (callee := jaxprs.callee(eqn)) is not None:
        return _follow(callee, operands)
    if eqn.primitive.name == "cond":
        branches = [_follow(branch, operands[1:]) for branch in eqn.params["branches"]]
        return [_chosen(operands[0], cases) for cases in zip(*branches, strict=True)]
    if eqn.primitive.name in ("scan", "while"):
        return _after_loop(eqn, operands)
    return [_result(eqn, operands)] * len(eqn.outvars)


def _result(eqn: JaxprEqn, operands: list[_Sure]) -> _Sure:
    name, nan = eqn.primitive.name, union(operand.nan for operand in operands)
    if name == "select_n":
        return _chosen(operands[0], operands[1:])
    if name in ("concatenate", "stack"):
        return _in_all(operands)
    if name in _FALSE_OF_NAN:
        return _Sure(false=nan)
    if not jnp.issubdtype(jaxprs.aval(eqn.outvars[0]).dtype, jnp.inexact):
        return _Sure(false=operands[0].false) if name in ("broadcast_in_dim", "convert_element_type") else _Sure()
    if name in _PASS_ALL or (name == "integer_pow" and eqn.params["y"] > 0):
        return _Sure(union(operand.not_finite for operand in operands), nan)
    if name == "div":
        return _Sure(operands[0].not_finite | nan, nan)
    return _Sure(nan, nan) if name in _PASS_NAN else _Sure()


def _chosen(index: _Sure, cases: Sequence[_Sure]) -> _Sure:
    return _Sure(*(every | (first & index.false) for every, first in zip(_in_all(cases), cases[0], strict=True)))


def _in_all(values: Iterable[_Sure]) -> _Sure:
    return _Sure(*(functools.reduce(operator.and_, cases) for cases in zip(*values, strict=True)))


def _after_loop(eqn: JaxprEqn, operands: list[_Sure]) -> list[_Sure]:
    """What holds of the carry at first and after every round. Nothing is known of a scan's stacked results."""
    if eqn.primitive.name == "while":
        body, inputs = eqn.params["body_jaxpr"], operands[eqn.params["cond_nconsts"] :]
        start, end = eqn.params["body_nconsts"], len(inputs)
    else:
        body, inputs = eqn.params["jaxpr"], list(operands)
        start, end = jaxprs.scan_carry(eqn)
    while True:
        carry = list(map(_in_all, zip(inputs[start:end], _follow(body, inputs), strict=False)))
        if carry == inputs[start:end]:
            return carry + [_Sure()] * (len(eqn.outvars) - len(carry))
        inputs[start:end] = carry
