"""The guard that the self-tuning rules share: a non-monotone backtracking search, and giving up."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax._tracing.norms import all_finite, norm

_WINDOW = 10  # A step may rise above the last loss, but not above the worst of this many (Grippo, Lampariello, Lucidi).
_TRIES = 60
PATIENCE = 100  # Steps without a new best loss or gradient norm before a rule gives up.


class Guard(NamedTuple):
    recent: Array
    best_loss: Array
    best_norm: Array
    idle: Array

    @classmethod
    def new(cls, dtype: np.dtype) -> "Guard":
        inf = jnp.full((), jnp.inf, dtype)
        return cls(jnp.full(_WINDOW, -jnp.inf, dtype), inf, inf, jnp.int32(0))

    @property
    def is_new(self) -> Array:
        return jnp.isinf(self.best_loss)

    @property
    def gave_up(self) -> Array:
        return self.idle >= PATIENCE

    def see(self, loss: Array, grad: Array) -> "Guard":
        loss, size = jnp.asarray(loss).astype(grad.dtype), norm(grad)
        idle = jnp.where((loss < self.best_loss) | (size < self.best_norm), 0, self.idle + 1)
        recent = jnp.concatenate([loss[None], self.recent[:-1]])
        return Guard(recent, jnp.minimum(loss, self.best_loss), jnp.minimum(size, self.best_norm), idle)

    def search(self, loss_at: Callable[[Array], Array], slope: Array) -> Array:
        """The share of a step to take, given the loss at any share and its slope at 0. Zero if none will do."""
        here = self.recent[0]
        # Near a minimum the loss drowns in rounding long before the gradient does.
        noise = float(jnp.finfo(here.dtype).eps) ** 0.75 * jnp.abs(self.best_loss)
        ceiling = jnp.maximum(self.recent.max(), self.best_loss + noise)

        def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            share, tries, _ = carry
            # The slope there is not finite where the gradient is not, as for a root at 0, and no step leads on.
            loss, end_slope = jax.value_and_grad(lambda share: loss_at(share).astype(here.dtype))(share)
            is_good = all_finite((loss, end_slope)) & (loss <= ceiling + 1e-4 * share * slope)
            vertex = -slope * share / (2 * (loss - here - slope * share))  # Of the parabola through what is known.
            shrink = jnp.where(jnp.isfinite(vertex), jnp.clip(vertex, 0.1, 0.5), 0.1)
            return jnp.where(is_good, share, share * shrink), tries + 1, is_good

        first = jnp.ones_like(here), jnp.int32(0), jnp.bool_(False)
        share, _, is_good = lax.while_loop(lambda carry: ~carry[2] & (carry[1] < _TRIES), attempt, first)
        return jnp.where(is_good, share, 0)


def first_rate(x: Array, grad: Array, loss: Array) -> Array:
    """A rate whose step is a tenth of the parameters' size. From zero, it promises a tenth of the loss."""
    slope = jnp.maximum(norm(grad), jnp.finfo(grad.dtype).tiny)
    return 0.1 * jnp.where(norm(x) > 0, norm(x), loss_scale(loss, x.dtype) / slope) / slope


def loss_scale(loss: Array, dtype: np.dtype) -> Array:
    """Where the loss is zero too, nothing gives a scale, and the line search must find one."""
    return jnp.where(loss == 0, 1, jnp.abs(loss)).astype(dtype)
