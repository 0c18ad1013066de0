"""The step that gdjax takes when no rate is given."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax.numpy as jnp
import optax
from chex import ArrayTree
from jax import Array, lax

from gdjax._descent.linesearch import PATIENCE, Guard, first_rate
from gdjax._tracing.norms import norm
from gdjax._tracing.trees import as_real_vector, select

T = TypeVar("T")

_NEGLIGIBLE = 1e-12  # A start this small says nothing about the parameter's scale.


class SelfTuningState(NamedTuple):
    x: Array
    grad: Array
    moves: Array  # The last few steps, newest first; zero where there is none.
    changes: Array  # The changes of the gradient over them.
    rates: Array  # One for each parameter: the diagonal of the inverse Hessian.
    rate: Array  # One for all.
    share: Array  # How much of the last step the line search allowed.
    guard: Guard


def self_tuning(project: Callable[[T], T] | None = None) -> optax.GradientTransformationExtraArgs:
    """Short-memory BFGS on top of a rate for each parameter, guarded by a non-monotone line search.

    The rates begin in proportion to each parameter's size and are then learnt from the curvature (Gilbert and
    Lemaréchal's diagonal update), so a start near zero does no lasting harm. The state is 9 vectors; up to 64
    parameters, where memory is no concern, 23. `update` needs `value` and `value_fn`, as optax's line searches do.
    """

    def init(params: ArrayTree) -> SelfTuningState:
        x, _ = as_real_vector(params)
        pairs = jnp.zeros((10 if x.size <= 64 else 3, x.size), x.dtype)
        one = jnp.ones((), x.dtype)
        return SelfTuningState(x, jnp.zeros_like(x), pairs, pairs, jnp.ones_like(x), one, one, Guard.new(x.dtype))

    def update(
        updates: T, state: SelfTuningState, params: T, *, value: Array, value_fn: Callable[[T], Array], **_: object
    ) -> tuple[T, SelfTuningState]:
        (x, unravel), (grad, _unravel) = as_real_vector(params), as_real_vector(updates)

        def allowed(step: Array) -> Array:
            return step if project is None else as_real_vector(project(unravel(x + step)))[0] - x

        learnt = select(state.guard.is_new, _first_guess(state, x, grad), _learn(state, x, grad))
        plain = allowed(-learnt.rate * grad)
        is_free = jnp.ones(x.shape, bool) if project is None else (plain != 0) | (x - learnt.rate * grad == x)
        guard = state.guard.see(value, jnp.where(is_free, grad, 0))
        # The scaling may be what keeps the run from moving, so try without it before giving up.
        learnt = select(guard.idle == PATIENCE // 2, _forget(learnt, jnp.full_like(x, first_rate(x, grad))), learnt)
        step = _direction(learnt, is_free)
        # Where the loss is nearly straight the step is huge, and may leap over the minimum onto a plateau.
        step = allowed(step / jnp.maximum(norm(step) / jnp.maximum(norm(x), 1), 1))
        if project is not None:
            # A projection can spoil a scaled step, but never a plain one.
            is_spoilt = (grad @ step > 0.1 * (grad @ plain)) | (state.share < 1)
            step = jnp.where(is_spoilt, plain, step)
        share = guard.search(lambda share: value_fn(unravel(x + share * step)), grad @ step)
        step = jnp.where(state.guard.gave_up | (share == 0), 0, share * step)
        return unravel(step), select(state.guard.gave_up, state, learnt._replace(share=share, guard=guard))

    return optax.GradientTransformationExtraArgs(init, cast(optax.TransformUpdateExtraArgsFn, update))


def _first_guess(state: SelfTuningState, x: Array, grad: Array) -> SelfTuningState:
    size = jnp.where(jnp.abs(x) > _NEGLIGIBLE, jnp.abs(x), 1)
    rates = size * (size * (0.1 / jnp.maximum(norm(size * grad), jnp.finfo(x.dtype).tiny)))
    return _forget(state._replace(x=x, grad=grad, rate=first_rate(x, grad)), rates)


def _forget(state: SelfTuningState, rates: Array) -> SelfTuningState:
    return state._replace(moves=jnp.zeros_like(state.moves), changes=jnp.zeros_like(state.changes), rates=rates)


def _learn(state: SelfTuningState, x: Array, grad: Array) -> SelfTuningState:
    move, change = x - state.x, grad - state.grad
    curvature = move @ change
    scaled = state.rates * (curvature / (change @ (state.rates * change)))
    pull = move / scaled
    rates = 1 / (1 / scaled + change * (change / curvature) - pull * (pull / (move @ pull)))
    convex = state._replace(
        moves=jnp.concatenate([move[None], state.moves[:-1]]),
        changes=jnp.concatenate([change[None], state.changes[:-1]]),
        rates=jnp.where(jnp.isfinite(rates) & (rates > 0), rates, scaled),
        rate=move @ move / curvature,
    )
    is_convex = (curvature > jnp.finfo(x.dtype).eps * (jnp.abs(move) @ jnp.abs(change))) & jnp.isfinite(scaled).all()
    # With no curvature to go by, lengthen a step that was taken whole.
    growth = jnp.where(state.share == 1, 4, jnp.maximum(state.share, 1e-3))
    largest = jnp.finfo(x.dtype).max
    concave = _forget(
        state._replace(rate=jnp.minimum(state.rate * growth, largest)), jnp.minimum(state.rates * growth, largest)
    )
    return select(is_convex, convex, concave)._replace(x=x, grad=grad)


def _direction(state: SelfTuningState, is_free: Array) -> Array:
    """The two-loop recursion, over the parameters that no bound holds."""
    moves, changes = (jnp.where(is_free[None], rows, 0) for rows in (state.moves, state.changes))
    curvatures = jnp.sum(moves * changes, axis=1)
    curvatures = jnp.where(curvatures > 0, curvatures, jnp.inf)

    def peel(rest: Array, pair: tuple[Array, ...]) -> tuple[Array, Array]:
        move, change, curvature = pair
        weight = move @ rest / curvature
        return rest - weight * change, weight

    def restore(step: Array, pair: tuple[Array, ...]) -> tuple[Array, None]:
        move, change, curvature, weight = pair
        return step + (weight - change @ step / curvature) * move, None

    rest, weights = lax.scan(peel, jnp.where(is_free, state.grad, 0), (moves, changes, curvatures))
    return -lax.scan(restore, state.rates * rest, (moves, changes, curvatures, weights), reverse=True)[0]
