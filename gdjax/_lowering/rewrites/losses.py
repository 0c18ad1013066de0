"""An objective whose loss and gradient are computed by other equations, and are the same up to rounding."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.tree_util import PyTreeDef

from gdjax._lowering import outlining
from gdjax._lowering.rewrites import rows_last
from gdjax._solver.loss import Loss, Value
from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves, node, static
from gdjax._tracing.types import ArrayTree

T = TypeVar("T")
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


@node
class _Outlined(Loss):
    """A call that `staged` compiles by itself. JAX traces it once, however many stages make it."""

    rules: tuple[Rule, ...] = static()
    has_rows_last: bool = static()

    def __call__(self, params: Leaves, model_state: Leaves, draws: Sequence[ArrayTree]) -> tuple[Value, Leaves]:
        leaves, treedef = jax.tree.flatten(_rewritten(self, self.rules, self.has_rows_last))
        return _outlined(treedef)(leaves, params, model_state, draws)


def rewritten(tree: T, rules: tuple[Rule, ...], has_rows_last: bool, is_outlined: bool = False) -> T:
    """`tree` with each `Loss` in it rewritten."""

    def rewrite(part: object) -> object:
        if not isinstance(part, Loss):
            return part
        if is_outlined:
            return _Outlined(part.program, part.gradient, rules, has_rows_last)
        return _rewritten(part, rules, has_rows_last)

    return jax.tree.map(rewrite, tree, is_leaf=lambda part: isinstance(part, Loss))


def _rewritten(loss: Loss, rules: tuple[Rule, ...], has_rows_last: bool) -> Loss:
    if rules or has_rows_last:
        return _Rewritten(loss.program, loss.gradient, rules, has_rows_last)
    return Loss(loss.program, loss.gradient)


@functools.lru_cache(32)
def _outlined(treedef: PyTreeDef) -> jax.stages.Wrapped:
    def call(leaves: Leaves, *args: object) -> tuple[Value, Leaves]:
        return treedef.unflatten(leaves)(*args)

    call.__name__ = f"{outlining.PREFIX}call"
    return jax.jit(call)


def run(rules: tuple[Rule, ...], program: ClosedJaxpr, args: Leaves) -> Leaves:
    return jaxprs.interpret(*jaxprs.unpack(program), args, functools.partial(_apply, rules))


def _apply(rules: tuple[Rule, ...], eqn: JaxprEqn, operands: Leaves) -> Leaves:
    if (callee := jaxprs.callee(eqn)) is not None:
        return run(rules, callee, operands)
    if jaxprs.has_empty_operand(eqn):  # There is nothing to gain, so no rule need think of it.
        return jaxprs.bind(eqn, operands)
    return next(filter(None, (rule(eqn, operands) for rule in rules)), None) or jaxprs.bind(eqn, operands)
