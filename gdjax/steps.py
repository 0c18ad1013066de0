"""Step rules that optax lacks. Each is an ordinary optax transformation or schedule, and works outside gdjax too."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax.numpy as jnp
import optax
from jax import Array, lax

from gdjax._inputs import checks
from gdjax._solver.linesearch import Guard, first_rate
from gdjax._solver.quasinewton import self_tuning
from gdjax._tracing.norms import norm
from gdjax._tracing.trees import as_real_vector, select
from gdjax._tracing.types import ArrayTree, Numeric

__all__ = ["barzilai_borwein", "malitsky_mishchenko", "nesterov_restart", "self_tuning", "silver"]


T = TypeVar("T")


class SecantState(NamedTuple):
    """The last point and gradient, the rate that was used there, and what else a rule keeps."""

    x: Array
    grad: Array
    rate: Array
    extra: Guard | Array


def barzilai_borwein() -> optax.GradientTransformationExtraArgs:
    """The rate `s.s / s.y`, for the last step `s` and change of gradient `y`, under a non-monotone line search.

    `update` needs `value` and `value_fn`, as optax's line searches do.
    """

    def init(params: ArrayTree) -> SecantState:
        x, _ = as_real_vector(params)
        return SecantState(x, jnp.zeros_like(x), jnp.zeros((), x.dtype), Guard.new(x.dtype))

    def update(
        updates: T, state: SecantState, params: T, *, value: Array, value_fn: Callable[[T], Array], **_: object
    ) -> tuple[T, SecantState]:
        (x, unravel), grad = as_real_vector(params), as_real_vector(updates)[0]
        move = x - state.x
        rate = move @ move / (move @ (grad - state.grad))
        fallback = jnp.where(state.rate > 0, 4 * state.rate, first_rate(x, grad, value))
        rate = jnp.where(jnp.isfinite(rate) & (rate > 0), rate, fallback)
        last = cast(Guard, state.extra)
        guard, step = last.see(value, grad), -rate * grad
        share = guard.search(lambda share: value_fn(unravel(x + share * step)), grad @ step)
        step = jnp.where(last.gave_up | (share == 0), 0, share * step)
        return unravel(step), select(last.gave_up, state, SecantState(x, grad, share * rate, guard))

    return optax.GradientTransformationExtraArgs(init, cast(optax.TransformUpdateExtraArgsFn, update))


def malitsky_mishchenko(learning_rate: Numeric = 1e-6) -> optax.GradientTransformation:
    """The rate `min(sqrt(1 + growth) * last rate, |s| / (2 |y|))`, which needs no loss values.

    `growth` is the ratio of the last two rates, and `learning_rate` is only the first step's.
    """

    def init(params: ArrayTree) -> SecantState:
        x, _ = as_real_vector(params)
        return SecantState(x, jnp.zeros_like(x), jnp.zeros((), x.dtype), jnp.full((), jnp.inf, x.dtype))

    def update(updates: T, state: SecantState, params: T) -> tuple[T, SecantState]:
        (x, unravel), grad = as_real_vector(params), as_real_vector(updates)[0]
        local = norm(x - state.x) / (2 * norm(grad - state.grad))
        rate = jnp.fmin(jnp.sqrt(1 + cast(Array, state.extra)) * state.rate, jnp.where(local > 0, local, jnp.inf))
        rate = jnp.where(jnp.isfinite(rate), rate, state.rate)
        is_first = state.rate == 0
        rate = jnp.where(is_first, jnp.asarray(learning_rate).astype(x.dtype), rate)
        return unravel(-rate * grad), SecantState(x, grad, rate, jnp.where(is_first, jnp.inf, rate / state.rate))

    return optax.GradientTransformation(init, cast(optax.TransformUpdateFn, update))


class NesterovState(NamedTuple):
    lead: Array  # How far the parameters are ahead of the last plain step.
    t: Array


def nesterov_restart(learning_rate: Numeric) -> optax.GradientTransformation:
    """Nesterov's method, whose momentum starts anew when it points uphill (O'Donoghue and Candès). Use a rate of 1/L.

    The parameters are the extrapolated point, where the gradient is taken.
    """
    if callable(learning_rate):
        raise TypeError("learning_rate must be a number for nesterov_restart, not a schedule.")

    def init(params: ArrayTree) -> NesterovState:
        x, _ = as_real_vector(params)
        return NesterovState(jnp.zeros_like(x), jnp.ones((), x.dtype))

    def update(updates: T, state: NesterovState, params: T | None = None) -> tuple[T, NesterovState]:
        grad, unravel = as_real_vector(updates)
        plain = -jnp.asarray(learning_rate).astype(grad.dtype) * grad
        velocity = state.lead + plain
        t = jnp.where(grad @ velocity > 0, 1, state.t)
        next_t = (1 + jnp.sqrt(1 + 4 * t**2)) / 2
        lead = (t - 1) / next_t * velocity
        return unravel(plain + lead), NesterovState(lead, next_t)

    return optax.GradientTransformation(init, cast(optax.TransformUpdateFn, update))


def silver(smoothness: Numeric) -> optax.Schedule:
    """Altschuler and Parrilo's schedule for a convex function whose curvature is at most `smoothness`.

    Step `t`, counted from 1, has the rate `(1 + (1 + sqrt(2)) ** (v - 1)) / smoothness`, where 2 divides `t` `v` times.

    >>> [round(float(silver(1)(step)), 3) for step in range(4)]
    [1.414, 2.0, 1.414, 3.414]
    """
    smoothness = checks.real("smoothness", smoothness, minimum=math.ulp(0))

    def schedule(step: Numeric) -> Array:
        t = jnp.asarray(step).astype(jnp.int32) + 1
        twos = lax.population_count((t & -t) - 1).astype(float)
        return (1 + (1 + math.sqrt(2)) ** (twos - 1)) / jnp.asarray(smoothness, float)

    return schedule
