"""Where the Hessian cannot tell a minimum, other points are tried. A probe that is not wanted evaluates nothing."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax._tracing.norms import norm
from gdjax._verdict.landscape import Landscape
from gdjax._verdict.newton import MOST_DENSE, Newton

T = TypeVar("T")

_WALKS = np.outer([0.01, 0.9, 32], [1, -1]).ravel()  # These are multiples of the parameters' size.
# Rows (a, b, c) for the points `a x + b x0 + c`: the way back to the start, and then a few points elsewhere.
_SHARES = 2 ** (-np.arange(48) / 4)
_ELSEWHERE = np.vstack(
    [np.c_[_SHARES, 1 - _SHARES, 0 * _SHARES], [[0, 1, 0], [0, 0, 0], [-1, 0, 0], [0, 0, 1], [0, 0, -1]]]
)


def valley_descends(around: Landscape, model: Newton, size: Array, is_wanted: Array) -> Array:
    """Whether the loss is lower, by more than rounding, somewhere along a singular direction."""
    eps, loss = around.limits.eps, around.loss
    length = jnp.maximum(norm(model.root * size), jnp.sqrt(jnp.abs(loss)))
    direction = model.valley * length / norm(model.root * model.valley)

    def visit(index: Array, is_lower: Array) -> Array:
        walk = _row(_WALKS, index, loss)
        blur = 16 * eps * length * (1 + jnp.abs(walk))
        margin = 64 * eps * jnp.abs(loss) * (1 + walk**2) + blur * (jnp.sqrt(jnp.abs(loss)) / 16 + blur)
        return is_lower | (around.evaluate(around.centre + walk * direction)[0] < loss - margin)

    return _repeat(is_wanted, len(_WALKS), visit, jnp.bool_(False))


def plateau(around: Landscape, is_level: Array) -> tuple[Array, Array, Array]:
    """Move the level parameters. Do they change the loss, or take it below zero, and whose slope fades away?

    A hinge's slope ends abruptly. On a tail, it passes through ever smaller numbers until they are rounded to zero.
    """

    def visit(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        here, lowest, highest, least, most = carry
        own, of_start, offset = _row(_ELSEWHERE, index, here)
        there, grad = around.evaluate(
            jnp.where(is_level, own * around.centre + of_start * around.start + offset, around.centre)
        )
        slope = jnp.where((index > 0) & (index <= len(_SHARES)) & (grad != 0), jnp.abs(grad), jnp.nan)
        here = jnp.where(index == 0, there, here)
        return here, jnp.fmin(lowest, there), jnp.fmax(highest, there), jnp.fmin(least, slope), jnp.fmax(most, slope)

    unknown, slopes = jnp.full_like(around.loss, jnp.nan), jnp.full_like(around.x, jnp.nan)
    first: tuple[Array, ...] = unknown, unknown, unknown, slopes, slopes
    here, lowest, highest, least, most = _repeat(is_level.any(), len(_ELSEWHERE), visit, first)
    is_lower = lowest < here - around.limits.loose * jnp.abs(here)
    return lowest < highest, is_lower & (lowest < 0), is_level & (least < around.limits.eps**0.75 * most)


def is_kink(around: Landscape, box: Array, change: Array, is_wanted: Array) -> Array:
    """Whether a mix of the gradients within `box` of the point is zero. It is sought by the Frank-Wolfe method.

    `change` is about how much each entry of the gradient changes across the box.
    """
    size, grad, eps = jnp.abs(around.x), around.grad, around.limits.eps
    scale = jnp.maximum(jnp.abs(grad), change)
    scale = jnp.where(scale > 0, scale, 1)
    negligible = 100 * eps * jnp.max(scale * size) / scale
    box = jnp.where(size < negligible, jnp.maximum(box, 2 * negligible), box)

    rounding = 16 * eps * (jnp.abs(around.loss) + scale @ size)

    def to_the_edge(way: Array) -> Array:
        """Entries at zero go to their own edges, which are too near to limit the others."""
        longest = jnp.max(jnp.where(box >= size, 0, jnp.abs(way) / box))
        return jnp.where(box >= size, box * jnp.sign(way), way / jnp.where(longest > 0, longest, 1))

    def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, mix, _ = carry
        move = to_the_edge(mix / scale)
        loss, there = around.evaluate(around.centre - move)
        # A convex function lies above both tangents. Noise, which also has gradients of both signs, does not.
        rise, slack = loss - around.loss, (jnp.abs(there) + jnp.abs(grad)) @ jnp.abs(move) / 10 + rounding
        is_convex = (-grad @ move - slack <= rise) & (rise <= slack - there @ move)
        change = there / scale - mix
        # The point's own gradient is dropped: on a kink it is arbitrary, and the method would be slow to cancel it.
        share = jnp.where(count == 0, 1, jnp.clip(-(mix @ change) / (change @ change), 0, 1))
        return (
            count + 1,
            jnp.where(is_convex, mix + share * change, jnp.nan),
            (share > 0) & (there @ move <= 0) & is_convex,
        )

    def is_zero(mix: Array) -> Array:
        return jnp.max(jnp.abs(mix)) <= 1e-4

    first, most = (jnp.int32(0), grad / scale, is_wanted), 4000 if size.size <= MOST_DENSE else 200
    _, mix, _ = lax.while_loop(lambda c: c[2] & (c[0] < most) & ~is_zero(c[1]), improve, first)
    return is_wanted & is_zero(mix)


def _row(table: np.ndarray, index: Array, like: Array) -> Array:
    """As a sum, which needs no gather when each lane has its own index."""
    is_chosen = jnp.expand_dims(jnp.arange(len(table), dtype=index.dtype) == index, range(1, table.ndim))
    return jnp.sum(jnp.where(is_chosen, table.astype(like.dtype), 0), axis=0)


def _repeat(is_wanted: Array, count: int, visit: Callable[[Array, T], T], first: T) -> T:
    """Under `vmap`, a branch would be evaluated for all lanes. A loop ends at once if no lane wants it."""

    def body(carry: tuple[Array, T]) -> tuple[Array, T]:
        return carry[0] + 1, visit(*carry)

    return lax.while_loop(lambda carry: is_wanted & (carry[0] < count), body, (jnp.int32(0), first))[1]
