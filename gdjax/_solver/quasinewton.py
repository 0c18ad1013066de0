"""The step that gdjax takes when no rate is given."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax.numpy as jnp
import optax
from jax import Array, lax

from gdjax._solver.linesearch import PATIENCE, Guard, first_rate, loss_scale
from gdjax._tracing.norms import norm
from gdjax._tracing.trees import as_real_vector, select
from gdjax._tracing.types import ArrayTree

T = TypeVar("T")

_RESTLESS = 3  # After this many steps without progress, the scales are evened out.
_MOST_SEPARATE = 64  # More parameters than this are taken to be a model's, which share their units.


class SelfTuningState(NamedTuple):
    x: Array
    grad: Array
    moves: Array  # The last few steps, newest first; zero where there is none.
    changes: Array  # The changes of the gradient over them.
    scales: Array  # The roots of the inverse Hessian's diagonal, and zero where nothing is known yet.
    rate: Array  # One for all parameters, which steps under a projection fall back on.
    share: Array  # How much of the last step the line search allowed.
    guard: Guard


def self_tuning(project: Callable[[T], T] | None = None) -> optax.GradientTransformationExtraArgs:
    """Short-memory BFGS on top of a rate for each parameter, guarded by a non-monotone line search.

    The rates begin in proportion to each parameter's size and are then learnt from the curvature (Gilbert and
    Lemaréchal's diagonal update), so neither units nor a start near zero do harm. The state is 9 vectors; up to 64
    parameters, where memory is no concern, 23. `update` needs `value` and `value_fn`, as optax's line searches do.
    """

    def init(params: ArrayTree) -> SelfTuningState:
        x, _ = as_real_vector(params)
        pairs = jnp.zeros((10 if x.size <= _MOST_SEPARATE else 3, x.size), x.dtype)
        one = jnp.ones((), x.dtype)
        return SelfTuningState(x, jnp.zeros_like(x), pairs, pairs, jnp.ones_like(x), one, one, Guard.new(x.dtype))

    def update(
        updates: T, state: SelfTuningState, params: T, *, value: Array, value_fn: Callable[[T], Array], **_: object
    ) -> tuple[T, SelfTuningState]:
        (x, unravel), (grad, _unravel) = as_real_vector(params), as_real_vector(updates)

        def allowed(step: Array) -> Array:
            return step if project is None else as_real_vector(project(unravel(x + step)))[0] - x

        guess = _first_guess(state, x, grad, value)
        learnt = select(state.guard.is_new, guess, _learn(state, x, grad))
        plain = allowed(-learnt.rate * grad)
        is_free = jnp.ones(x.shape, bool) if project is None else (plain != 0) | (x - learnt.rate * grad == x)
        guard = state.guard.see(value, jnp.where(is_free, grad, 0))
        # The scaling may be what keeps the run from moving, so start it anew before giving up.
        learnt = select(guard.idle == PATIENCE // 2, _forget(learnt, guess.scales), learnt)
        step = _direction(learnt, is_free)
        # Where the loss is nearly straight the step is huge, and may leap over the minimum onto a plateau.
        length, size, last = (norm(_over(vector, learnt.scales)) for vector in (step, x, x - state.x))
        reach = jnp.maximum(size / 2, 2 * last)
        step = allowed(jnp.where(state.guard.is_new | (length <= reach) | (reach == 0), 1, reach / length) * step)
        if project is not None:
            # A projection can spoil a scaled step, but never a plain one.
            is_spoilt = (grad @ step > 0.1 * (grad @ plain)) | (state.share < 1)
            step = jnp.where(is_spoilt, plain, step)
        share = guard.search(lambda share: value_fn(unravel(x + share * step)), grad @ step)
        step = jnp.where(state.guard.gave_up | (share == 0), 0, share * step)
        return unravel(step), select(state.guard.gave_up, state, learnt._replace(share=share, guard=guard))

    return optax.GradientTransformationExtraArgs(init, cast(optax.TransformUpdateExtraArgsFn, update))


def _first_guess(state: SelfTuningState, x: Array, grad: Array, value: Array) -> SelfTuningState:
    """Scales that move no parameter by more than a tenth of its size.

    A parameter at zero gets the size at which it would matter to the loss as much as the others do.
    """
    weight = norm(x * grad)
    weight = jnp.where(weight > 0, weight, loss_scale(value, x.dtype))
    others = _over(weight, jnp.abs(grad))
    if x.size > _MOST_SEPARATE:
        others = jnp.where(norm(x) > 0, norm(x) / x.size**0.5, _over(weight, norm(grad)))
    size = jnp.where(jnp.abs(x) > jnp.finfo(x.dtype).tiny ** 0.9, jnp.abs(x), others)
    scales = _over(size, jnp.sqrt(10 * norm(size * grad)))
    return _forget(state._replace(x=x, grad=grad, rate=first_rate(x, grad, value)), scales)


def _forget(state: SelfTuningState, scales: Array) -> SelfTuningState:
    return state._replace(moves=jnp.zeros_like(state.moves), changes=jnp.zeros_like(state.changes), scales=scales)


def _learn(state: SelfTuningState, x: Array, grad: Array) -> SelfTuningState:
    move, change = x - state.x, grad - state.grad
    curvature = move @ change
    # In units of the scales, the Hessian's diagonal is 1 before the update.
    scales = state.scales * (jnp.sqrt(curvature) / norm(state.scales * change))
    s, y = _over(move, scales), change * scales
    diagonal = 1 + y * (y / curvature) - s * (s / (s @ s))
    convex = state._replace(
        moves=jnp.concatenate([move[None], state.moves[:-1]]),
        changes=jnp.concatenate([change[None], state.changes[:-1]]),
        scales=jnp.where(diagonal > 0, scales * lax.rsqrt(diagonal), scales),
        rate=move @ move / curvature,
    )
    is_convex = (curvature > jnp.finfo(x.dtype).eps * (jnp.abs(move) @ jnp.abs(change))) & jnp.isfinite(scales).all()
    # With no curvature to go by, lengthen a step that was taken whole.
    growth, largest = jnp.where(state.share == 1, 4, jnp.maximum(state.share, 1e-3)), jnp.finfo(x.dtype).max
    concave = state._replace(rate=jnp.minimum(state.rate * growth, largest))
    concave = concave._replace(scales=jnp.minimum(state.scales * jnp.sqrt(growth), largest))
    # On a straight piece of the loss, the earlier steps still know of its kinks.
    learnt = select(
        is_convex, convex, select(jnp.all(change == 0) & (state.share == 1), concave, _forget(concave, concave.scales))
    )
    # A parameter that had no size and no gradient at the start gets its scale once it has a gradient.
    late = _over(jnp.sqrt(jnp.abs(curvature)), jnp.maximum(jnp.abs(change), jnp.abs(grad)))
    scales = jnp.where(learnt.scales > 0, learnt.scales, late)
    if x.size <= _MOST_SEPARATE:
        # Rounding in a large parameter can hide all progress in the small ones, so those that count for nothing grow.
        fair = _over(norm(scales * grad), jnp.abs(grad))
        fair = jnp.where((change != 0) & is_convex, jnp.minimum(fair, jnp.sqrt(curvature) / jnp.abs(change)), fair)
        scales = jnp.where(state.guard.idle >= _RESTLESS, jnp.clip(fair / 10, scales, 4 * scales), scales)
    return learnt._replace(x=x, grad=grad, scales=scales)


def _over(a: Array, b: Array) -> Array:
    """`a / b`, and zero where `b` is."""
    return jnp.where(b != 0, a / jnp.where(b != 0, b, 1), 0)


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
    return -lax.scan(
        restore, state.scales * (state.scales * rest), (moves, changes, curvatures, weights), reverse=True
    )[0]
