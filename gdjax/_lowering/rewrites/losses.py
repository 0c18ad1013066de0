"""An objective whose loss and gradient are computed by other equations, and are the same up to rounding."""

import functools
from collections.abc import Callable, Sequence

import jax
from chex import ArrayTree
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gdjax._descent.loss import Loss, Value
from gdjax._descent.objective import Objective
from gdjax._lowering.rewrites import rows_last
from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves, node, static

Rule = Callable[[JaxprEqn, Leaves], Leaves | None]


@node
class _Rewritten(Loss):
    """Custom derivative rules are gone from it, so it must not be differentiated again."""

    rules: tuple[Rule, ...] = static()
    has_rows_last: bool = static()

    def __call__(self, params: Leaves, model_state: Leaves, draws: Sequence[ArrayTree]) -> tuple[Value, Leaves]:
        program, shapes = jax.make_jaxpr(lambda: Loss.__call__(self, params, model_state, draws), return_shape=True)()
        others = functools.partial(_apply, self.rules)
        leaves = rows_last.run(program, others) if self.has_rows_last else run(self.rules, program, [])
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def rewritten(objective: Objective, rules: tuple[Rule, ...], has_rows_last: bool) -> Objective:
    def is_loss(part: object) -> bool:
        return isinstance(part, Loss)

    def rewrite(part: Loss) -> Loss:
        return _Rewritten(part.program, part.has_gradient, rules, has_rows_last) if is_loss(part) else part

    return jax.tree.map(rewrite, objective, is_leaf=is_loss) if rules or has_rows_last else objective


def run(rules: tuple[Rule, ...], program: ClosedJaxpr, args: Leaves) -> Leaves:
    return jaxprs.interpret(*jaxprs.unpack(program), args, functools.partial(_apply, rules))


def _apply(rules: tuple[Rule, ...], eqn: JaxprEqn, operands: Leaves) -> Leaves:
    if (callee := jaxprs.callee(eqn)) is not None:
        return run(rules, callee, operands)
    if jaxprs.has_empty_operand(eqn):  # There is nothing to gain, so no rule need think of it.
        return jaxprs.bind(eqn, operands)
    return next(filter(None, (rule(eqn, operands) for rule in rules)), None) or jaxprs.bind(eqn, operands)
