"""The ways to take a step, behind one protocol: plain descent, an optax optimizer, and gdjax's own choice."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import jax
from jax import Array

from gdjax._solver.objective import Evaluation, Objective
from gdjax._solver.quasinewton import self_tuning
from gdjax._solver.tolerance import Tolerance
from gdjax._tracing.program import Program
from gdjax._tracing.trees import Leaves, merged, node, static, zeros_like

T = TypeVar("T")


class Traits(NamedTuple):
    """What the rest of gdjax needs to know about an optimizer."""

    may_pause: bool = False  # Steps of zero, or tiny ones, may be followed by real ones.
    reads_step: bool = False  # The step depends on the step number, so a state that repeats is no cycle.
    searches: bool = False  # It evaluates the objective in a line search.
    evaluates: bool = False  # It evaluates the objective, for that or any other reason.
    may_freeze: bool = False  # It may move some parameters and never others.
    has_schedule: bool = False
    reads_params: bool = False  # The step depends on the parameters themselves, as weight decay does.
    tolerance: Tolerance = Tolerance()  # The gradients that are not finite, and of which it may make finite updates.
    frozen: tuple[bool, ...] = ()  # For each leaf, whether it never moves and no other reads its gradient.
    counters: tuple[int, ...] = ()  # The places in its state that depend on nothing but the step number.


class Optimizer(Protocol):
    @property
    def traits(self) -> Traits: ...

    def init(self, params: Leaves) -> Leaves: ...

    def update(self, objective: Objective | None, point: Evaluation, state: Leaves) -> tuple[Leaves, Leaves]:
        """What to add to the parameters, and the new state. Only one that `evaluates` needs the objective."""


@node
class Descent:
    """`x - rate * gradient`. Leaf `i` of the parameters has `rates[owners[i]]`, a number or a schedule."""

    rates: list[Array | Program[Array]]
    owners: tuple[int, ...] = static()

    @property
    def traits(self) -> Traits:
        has_schedule = any(isinstance(rate, Program) for rate in self.rates)
        return Traits(
            may_pause=has_schedule, reads_step=has_schedule, has_schedule=has_schedule, may_freeze=len(self.rates) > 1
        )

    def init(self, params: Leaves) -> Leaves:
        return []

    def update(self, objective: Objective | None, point: Evaluation, state: Leaves) -> tuple[Leaves, Leaves]:
        rates = [-(rate(point.step) if isinstance(rate, Program) else rate) for rate in self.rates]
        return [rates[i].astype(g.dtype) * g.conj() for i, g in zip(self.owners, point.grad, strict=True)], state


@node
class SelfTuning:
    """The step when no rate is given."""

    traits = Traits(searches=True, evaluates=True)

    def init(self, params: Leaves) -> Leaves:
        return jax.tree.leaves(self_tuning().init(params))

    def update(self, objective: Objective | None, point: Evaluation, state: Leaves) -> tuple[Leaves, Leaves]:
        assert objective is not None
        rule = self_tuning(objective.projection)
        tree = jax.tree.unflatten(jax.tree.structure(jax.eval_shape(rule.init, point.params)), state)
        downhill, value_fn = [g.conj() for g in point.grad], objective.value_fn(point)
        updates, tree = rule.update(downhill, tree, point.params, value=point.loss, value_fn=value_fn)
        return jax.tree.leaves(updates), jax.tree.leaves(tree)


@node
class Optax:
    """An optax transformation, as two programs."""

    init_program: Program[Leaves]
    update_program: Program[tuple[Leaves, Leaves]]
    traits: Traits = static()

    def init(self, params: Leaves) -> Leaves:
        return self.init_program(params)

    def update(self, objective: Objective | None, point: Evaluation, state: Leaves) -> tuple[Leaves, Leaves]:
        point = point._replace(aux=[], next_state=[])
        if self.traits.evaluates:
            return self.update_program(state, jax.tree.leaves(objective), point)
        return self.update_program(state, point._replace(model_state=[]))


@node
class WithFrozen:
    """An optimizer of the parameters that are trained. The one inside it still sees all, as its masks expect."""

    inner: Optimizer
    frozen: Leaves
    is_frozen: tuple[bool, ...] = static()

    @property
    def traits(self) -> Traits:
        traits = self.inner.traits
        gradient = tuple(self._trained(traits.tolerance.gradient)) if traits.tolerance.gradient else ()
        return traits._replace(tolerance=traits.tolerance._replace(gradient=gradient))

    def init(self, params: Leaves) -> Leaves:
        return self.inner.init(merged(self.is_frozen, self.frozen, params))

    def update(self, objective: Objective | None, point: Evaluation, state: Leaves) -> tuple[Leaves, Leaves]:
        params = merged(self.is_frozen, self.frozen, point.params)
        grad = merged(self.is_frozen, zeros_like(self.frozen), point.grad)
        updates, state = self.inner.update(objective, point._replace(params=params, grad=grad), state)
        return self._trained(updates), state

    def _trained(self, items: Sequence[T]) -> list[T]:
        return [item for item, is_frozen in zip(items, self.is_frozen, strict=True) if not is_frozen]


@node
class WithEvalParams:
    """An optimizer that reports another point than it trains, such as an average. Its state ends with the latter."""

    inner: Optimizer
    eval_params: Program[Leaves]  # Of the trained parameters and the inner state.
    count: int = static()  # The packs of the parameters.

    @property
    def traits(self) -> Traits:
        return self.inner.traits._replace(may_pause=True)

    def init(self, params: Leaves) -> Leaves:
        return self.inner.init(params) + params

    def update(self, objective: Objective | None, point: Evaluation, state: Leaves) -> tuple[Leaves, Leaves]:
        """The updates are for the trained parameters, which stay as they are until `moved_to`."""
        trained = self.trained(state)
        updates, inner = self.inner.update(objective, point._replace(params=trained), state[: -self.count])
        return updates, inner + trained

    def trained(self, state: Leaves) -> Leaves:
        return state[-self.count :]

    def moved_to(self, trained: Leaves, state: Leaves) -> tuple[Leaves, Leaves]:
        """The parameters to report, and the state."""
        inner = state[: -self.count]
        return self.eval_params(trained, inner), inner + trained
