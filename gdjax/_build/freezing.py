"""The leaves that an optimizer never moves. They are then data and not parameters: held once, with no gradient."""

from collections.abc import Sequence

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from gdjax._tracing import jaxprs

_KEEP_ZERO = "add broadcast_in_dim concatenate convert_element_type copy neg reshape sub".split()  # noqa: SIM905


def frozen_leaves(update: Jaxpr, gradient_at: int, state_at: int, count: int) -> tuple[bool, ...]:
    """`update` takes the leaves of the gradient and of the state from these places on. It gives updates, then state.

    A leaf is frozen if its update is zero whatever the inputs, and no other update reads its gradient, now or through
    the state. A global clip before the mask does read it.
    """
    is_zero = _zeros(update, [False] * len(update.invars))[:count]
    if not any(is_zero):
        return (False,) * count
    sources = jaxprs.sources(update)
    read: set[int] = set()
    new = set().union(*(sources[leaf] for leaf in range(count) if not is_zero[leaf]))
    while new := new - read:
        read |= new
        states = [place - state_at for place in new if 0 <= place - state_at < len(sources) - count]
        new = set().union(*(sources[count + place] for place in states))
    return tuple(is_zero[leaf] and gradient_at + leaf not in read for leaf in range(count))


def _zeros(program: Jaxpr | ClosedJaxpr, inputs: Sequence[bool]) -> list[bool]:
    """Which results are sure to be zero."""

    def is_literal_zero(atom: Literal) -> bool:
        return not jaxprs.aval(atom).shape and bool(atom.val == 0)

    def apply(eqn: JaxprEqn, operands: list[bool]) -> list[bool]:
        if (callee := jaxprs.callee(eqn)) is not None:
            return _zeros(callee, operands)
        name = eqn.primitive.name
        is_zero = {"mul": any(operands), "div": any(operands[:1]), "select_n": all(operands[1:])}
        return [is_zero.get(name, name in _KEEP_ZERO and all(operands))] * len(eqn.outvars)

    jaxpr = jaxprs.unpack(program)[0]
    return jaxprs.interpret(jaxpr, [False] * len(jaxpr.constvars), inputs, apply, is_literal_zero)
