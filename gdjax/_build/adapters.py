"""The optimizers of optax that need more than a gradient, or that report another point. Each is known by its state."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gdjax._tracing.types import ArrayTree

S = TypeVar("S")
EvalParams = Callable[[ArrayTree, optax.OptState], ArrayTree]
Loss = Callable[[ArrayTree], Array]


class Adapter(NamedTuple):
    wrap: Callable[[optax.GradientTransformation], optax.GradientTransformation] = lambda rule: rule
    keywords: Callable[[Loss], dict[str, object]] | None = None  # What `update` gets, given the loss on this batch.
    eval_params: EvalParams | None = None
    refusal: str | None = None


def adapters_for(rule: optax.GradientTransformation, params: ArrayTree) -> tuple[list[Adapter], optax.OptState]:
    """Those that the rule needs, and its first state without them."""
    logger, quiet = logging.getLogger("absl"), lambda record: "attribute `fast`" not in str(record.msg)
    logger.addFilter(quiet)  # Lookahead warns of plain parameters, which it gets only here.
    try:
        state = rule.init(params)
    finally:
        logger.removeFilter(quiet)
    kinds = kinds_in(state)
    if "SAMState" in kinds and all(part.cache is None for part in _parts(state, optax.contrib.SAMState)):
        kinds ^= {"SAMState", "opaque SAMState"}
    return [adapter for kind, adapter in _ADAPTERS.items() if kind in kinds], state


def kinds_in(state: optax.OptState) -> set[str]:
    """The names of the classes that the state is made of, which tell what the transformation does."""
    kinds: set[str] = set()
    jax.tree.leaves(state, is_leaf=lambda part: bool(kinds.add(type(part).__name__)))  # type: ignore[func-returns-value]
    return kinds


def _parts(state: optax.OptState, kind: type[S]) -> Iterator[S]:
    return (part for part in jax.tree.leaves(state, lambda part: isinstance(part, kind)) if isinstance(part, kind))


def _where_held(change: Callable[[Array, Array], Array], held: ArrayTree, params: ArrayTree) -> ArrayTree:
    """`change(held, param)` for the leaves that a state holds. Under a mask it holds only some."""

    def is_masked(part: object) -> bool:
        return isinstance(part, optax.MaskedNode)

    return jax.tree.map(lambda own, x: x if is_masked(own) else change(own, x), held, params, is_leaf=is_masked)


def _schedule_free_average(params: ArrayTree, state: optax.OptState) -> ArrayTree:
    for part in _parts(state, optax.contrib.ScheduleFreeState):

        def average(z: Array, y: Array, part: optax.contrib.ScheduleFreeState = part) -> Array:
            return optax.contrib.schedule_free_eval_params(part._replace(z=z), y)

        params = _where_held(average, part.z, params)
    return params


def _before_the_ascent(params: ArrayTree, state: optax.OptState) -> ArrayTree:
    """Between two of its real steps, SAM's parameters are an adversary's."""
    for part in _parts(state, optax.contrib.SAMState):

        def outer(cached: Array, x: Array, is_synced: Array = part.steps_since_sync == 0) -> Array:
            return jnp.where(is_synced, x, cached)

        params = _where_held(outer, part.cache, params)
    return params


class SlowState(NamedTuple):
    """Lookahead's state, with the slow parameters that optax keeps beside the fast ones."""

    lookahead: optax.OptState
    slow: ArrayTree


def _with_slow_params(rule: optax.GradientTransformation) -> optax.GradientTransformation:
    def init(params: ArrayTree) -> SlowState:
        if isinstance(params, optax.LookaheadParams):
            raise TypeError("x0 must be plain parameters. For optax.lookahead, gdjax keeps the slow ones itself.")
        return SlowState(rule.init(optax.LookaheadParams(params, params)), params)

    def update(grad: ArrayTree, state: SlowState, params: ArrayTree) -> tuple[ArrayTree, SlowState]:
        updates, inner = rule.update(grad, state.lookahead, optax.LookaheadParams(params, state.slow))
        return updates.fast, SlowState(inner, optax.apply_updates(state.slow, updates.slow))

    return optax.GradientTransformation(init, cast(optax.TransformUpdateFn, update))


def _second_gradient(loss: Loss) -> dict[str, object]:
    return {"grad_fn": lambda params, _: jax.tree.map(jnp.conj, jax.grad(loss)(params))}


_ADAPTERS = {
    "ScheduleFreeState": Adapter(eval_params=_schedule_free_average),
    "SAMState": Adapter(keywords=lambda _: {}, eval_params=_before_the_ascent),
    "opaque SAMState": Adapter(keywords=_second_gradient),
    "LookaheadState": Adapter(wrap=_with_slow_params, eval_params=lambda _, state: cast(SlowState, state).slow),
    "HutchinsonState": Adapter(keywords=lambda loss: {"obj_fn": loss}),
    "DifferentiallyPrivateAggregateState": Adapter(refusal="dpsgd needs one gradient for each example"),
}
