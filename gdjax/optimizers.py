"""The three ways to take a step: plain descent, an optax optimizer, and gdjax's own choice."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax

from gdjax.layout import Layout
from gdjax.objective import STEP, Evaluation, Objective
from gdjax.program import Program, trace
from gdjax.quasinewton import self_tuning
from gdjax.trees import Array, Leaves, Skeleton, Swept, Tree, cast_like, node, split, static


class Stepper(Protocol):
    @property
    def may_pause(self) -> bool:
        """Whether steps of zero, or tiny ones, may be followed by real ones."""

    def init(self, objective: Objective, params: Leaves) -> Leaves: ...

    def update(self, objective: Objective, here: Evaluation, memory: Leaves) -> tuple[Leaves, Leaves]:
        """What to add to the parameters, and the new memory."""


@node
class Descent:
    """`x - rate * gradient`. Leaf `i` of the parameters has `rates[owners[i]]`, a number or a schedule."""

    rates: list[Array | Program]
    owners: tuple[int, ...] = static()

    @property
    def may_pause(self) -> bool:
        return any(isinstance(rate, Program) for rate in self.rates)

    def init(self, objective: Objective, params: Leaves) -> Leaves:
        return []

    def update(self, objective: Objective, here: Evaluation, memory: Leaves) -> tuple[Leaves, Leaves]:
        return [-rate * g.conj() for rate, g in zip(self.rates_at(here), here.grad, strict=True)], memory

    def rates_at(self, here: Evaluation) -> Leaves:
        """One for each leaf."""
        rates = [rate(here.step) if isinstance(rate, Program) else rate for rate in self.rates]
        return [rates[i].astype(g.dtype) for i, g in zip(self.owners, here.grad, strict=True)]


@node
class SelfTuning:
    """The step when no rate is given."""

    may_pause = False

    def init(self, objective: Objective, params: Leaves) -> Leaves:
        return jax.tree.leaves(self._rule(objective).init(params))

    def update(self, objective: Objective, here: Evaluation, memory: Leaves) -> tuple[Leaves, Leaves]:
        rule = self._rule(objective)
        state = jax.tree.unflatten(jax.tree.structure(jax.eval_shape(rule.init, here.params)), memory)
        downhill = [g.conj() for g in here.grad]
        updates, state = rule.update(
            downhill, state, here.params, value=here.loss, value_fn=objective.value_fn(here.step)
        )
        return updates, jax.tree.leaves(state)

    def _rule(self, objective: Objective) -> Any:
        return self_tuning(objective.projection)


@node
class Optax:
    first: Program
    later: Program
    searches: bool = static()

    @property
    def may_pause(self) -> bool:
        return bool(self.first.outputs) and not self.searches  # A line search that returns zero has given up.

    def init(self, objective: Objective, params: Leaves) -> Leaves:
        return self.first(params)

    def update(self, objective: Objective, here: Evaluation, memory: Leaves) -> tuple[Leaves, Leaves]:
        return self.later(memory, objective, here)

    def counters(self) -> list[int]:
        """The places in the memory that hold a whole number which depends on nothing but the steps taken."""
        memory = self.first.outputs
        at_first, later = self.first.sources(), self.later.sources()[len(self.later.outputs[0]) :]
        is_count = [leaf.shape == () and leaf.dtype == jnp.int32 for leaf in memory]
        return [i for i in range(len(memory)) if is_count[i] and not at_first[i] and later[i] <= {i}]


_OTHER_POINT = "reports another point than the one it differentiates"
_REFUSED = {
    "ScheduleFreeState": f"schedule_free {_OTHER_POINT}",
    "LookaheadState": f"lookahead {_OTHER_POINT}",
    "SAMState": f"sam {_OTHER_POINT}",
    "HutchinsonState": "sophia needs the objective as a keyword of its own, obj_fn",
    "DifferentiallyPrivateAggregateState": "dpsgd needs one gradient for each example",
}


def trace_optimizer(
    make: Callable[[Any], Any], settings: Tree, objective: Objective, here: Evaluation, layout: Layout
) -> Optax:
    """Trace the transformation `make(settings)`, whose swept settings are known only inside a lane."""
    bound, skeleton = split(settings, lambda leaf: isinstance(leaf, Swept))
    states: list[Skeleton] = []
    searches = []

    def init(bound: Leaves, params: Leaves) -> Leaves:
        state = make(skeleton.fill(bound)).init(layout.tree(params))
        _refuse_unsupported(state)
        leaves, structure = split(state, _is_numeric)
        states.append(structure)
        return [jnp.asarray(leaf, jnp.result_type(leaf)) for leaf in leaves]

    def update(bound: Leaves, memory: Leaves, objective: Objective, here: Evaluation) -> tuple[Leaves, Leaves]:
        def value_fn(tree: Tree) -> Array:
            searches.append(True)
            return objective.value_fn(here.step)(jax.tree.leaves(tree))

        optimizer = optax.with_extra_args_support(make(skeleton.fill(bound)))
        downhill, params = layout.tree([g.conj() for g in here.grad]), layout.tree(here.params)
        extra = {"value": here.loss, "grad": layout.tree(here.grad), "value_fn": value_fn}
        updates, state = optimizer.update(downhill, states[0].fill(memory), params, **extra)
        return cast_like((jax.tree.leaves(updates), split(state, _is_numeric)[0]), (here.params, memory))

    try:
        first = trace("optimizer", init, bound, here.params, lift_numbers=True)
        later = trace("optimizer", update, bound, first.outputs, objective, here, lift_numbers=True)
    except TypeError as error:
        if not bound or not isinstance(error.__cause__, jax.errors.JAXTypeError):
            raise
        raise TypeError(
            "optimizer needs a swept setting as a plain Python number. Build one optimizer for each value, and pass "
            "optimizer=over({label: optimizer}); or, for a schedule's peak, multiply a fixed schedule by the rate."
        ) from error
    return Optax(first, later, bool(searches))


def trace_schedule(schedule: Callable[[Array], Any]) -> Program:
    return trace("learning_rate", lambda _, step: jnp.reshape(schedule(step), ()), [], STEP, lift_numbers=True)


def is_transformation(value: Any) -> bool:
    return callable(getattr(value, "init", None)) and callable(getattr(value, "update", None)) and not callable(value)


def from_factory(factory: Callable[..., Any], rates: list[Any], owners: Tree, hyperparams: dict[str, Any]) -> Any:
    """The factory's transformation; with a rate for each part of `x0`, one for each part."""

    def make(**rate: Any) -> Any:
        name = getattr(factory, "__name__", "the factory")
        try:
            inspect.signature(factory).bind(**rate, **hyperparams)
        except TypeError as error:
            raise TypeError(f"optimizer: learning_rate and hyperparams do not fit {name}: {error}.") from None
        if not is_transformation(made := factory(**rate, **hyperparams)):
            raise TypeError(f"optimizer: {name} must return an optax transformation, not {type(made).__name__}.")
        return made

    if len(rates) > 1:
        return optax.partition({i: make(learning_rate=rate) for i, rate in enumerate(rates)}, lambda _: owners)
    return make(learning_rate=rates[0]) if rates else make()


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, int | float) or hasattr(leaf, "dtype")


def _refuse_unsupported(state: Tree) -> None:
    def visit(part: Any) -> bool:
        if reason := _REFUSED.get(type(part).__name__):
            raise ValueError(f"optimizer: {reason}, which gdjax does not support. Use it in a loop of your own.")
        return False

    jax.tree.leaves(state, is_leaf=visit)
