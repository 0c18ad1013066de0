"""The Newton step from products with the Hessian: by elimination for few parameters, by conjugate gradients for many.

Both work with `A = H / root / root.T`, whose diagonal is 1, so that units do not matter. Both solve with `A + shift I`.
`shift (A + shift I)^-1` then projects on the directions in which `A` is singular.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._tracing.norms import all_finite, norm
from gdjax._verdict.landscape import Landscape

Linear = Callable[[Array], Array]
_Solved = tuple[Array, Array, Array]  # The solution, whether the curvature stayed positive, and whether it converged.

MOST_DENSE = 64
_SAMPLES = 4


class Newton(NamedTuple):
    root: Array  # The root of the size of the Hessian's diagonal. It is zero only where the whole row is.
    times: Linear  # The product with the Hessian.
    step: Array  # What to subtract from the point.
    along: Array  # Its part along singular directions, where the solve magnifies rounding.
    valley: Array  # A singular direction, if there is one.
    amplification: Array  # How much the solve magnifies errors in the gradient.
    is_singular: Array
    is_graded: Array  # Whether other eigenvalues are near the shift too, so that the least need not be exactly zero.
    is_bent: Array  # Whether there is a direction of negative curvature.
    is_concave: Array
    is_solved: Array
    is_cut_short: Array  # Whether the solve gave up because the step was plainly long.

    @property
    def reach(self) -> Array:
        """For each parameter, the move that changes the loss by 1/2. It is zero where there is no curvature."""
        return jnp.where(self.root > 0, 1 / self.root, 0)


def model_of(around: Landscape, most_products: Array) -> Newton:
    x, shift = around.x, around.limits.loose**2
    if x.size <= MOST_DENSE:
        return _dense(around.map(around.hessian_times, jnp.eye(x.size, dtype=x.dtype)), around.grad, shift)
    size = jnp.maximum(jnp.abs(x), jnp.abs(around.start))
    return _iterative(around.hessian_times, around.grad, size, shift, most_products)


def _dense(hessian: Array, grad: Array, shift: float) -> Newton:
    identity = jnp.eye(grad.size, dtype=grad.dtype)
    rows, own = jnp.abs(hessian).sum(axis=1), jnp.sum(hessian * identity, axis=1)
    root = jnp.sqrt(jnp.where(own == 0, rows, jnp.abs(own)))
    scale = jnp.where(root == 0, 1, root)
    shifted = hessian / scale[:, None] / scale[None] + identity * jnp.where(root == 0, 1, shift)[None]

    def eliminate(matrix: Array, unit: Array) -> tuple[Array, Array]:
        """One round of Gauss-Jordan inversion in place. The pivots have the signs of the eigenvalues."""
        row, column = jnp.sum(matrix * unit[:, None], axis=0), jnp.sum(matrix * unit[None], axis=1)
        pivot = jnp.sum(row * unit)
        return matrix - (column - unit)[:, None] * ((row + unit) / pivot)[None], pivot

    inverse, pivots = lax.scan(eliminate, shifted, identity)

    def times(matrix: Array, vector: Array) -> Array:
        return jnp.sum(matrix * vector[None], axis=1)

    # The eigenvalues of `null` are near 1 or 0, unless those of `A` are near the shift.
    null, step = shift * inverse, times(inverse, grad / scale)
    square, generic = null @ null, jnp.cos(2.4 * jnp.arange(grad.size, dtype=grad.dtype))
    is_singular = jnp.sum(jnp.square(square @ square)) > 0.4
    return Newton(
        root=root,
        times=functools.partial(times, hessian),
        step=step / scale,
        along=jnp.where(is_singular, times(2 * null - square, step) / scale, 0),
        valley=times(square, generic) / scale,
        amplification=jnp.abs(jnp.sum(inverse * identity, axis=1)),
        is_singular=is_singular,
        is_graded=is_singular & (jnp.sum(jnp.square(null - square)) > 0.012),
        is_bent=jnp.any((pivots <= 0) | ((own == 0) & (rows > 0))),
        is_concave=jnp.all((pivots < 0) | (root == 0)),
        is_solved=all_finite(inverse),
        is_cut_short=jnp.bool_(False),
    )


def _iterative(times: Linear, grad: Array, size: Array, shift: float, most_products: Array) -> Newton:
    """It needs memory for a few vectors. It gives up at negative curvature, or at a step of a tenth of `size`."""

    def noise(index: Array | int) -> Array:
        return jax.random.normal(jax.random.fold_in(jax.random.key(0), index), grad.shape, grad.dtype)

    def equilibrate(_: Array, root: Array) -> Array:
        """One round of Ruiz's scaling, with the rows' norms estimated from random products."""

        def add(index: Array, norms: Array) -> Array:
            return jnp.hypot(norms, times(jnp.where(root > 0, 1 / root, 0) * noise(index)))

        return jnp.sqrt(root * lax.fori_loop(0, _SAMPLES, add, jnp.zeros_like(grad)) / _SAMPLES**0.5)

    root = lax.fori_loop(0, 3, equilibrate, jnp.ones_like(grad))
    scale, longest = jnp.where(root == 0, 1, root), norm(size * root) / 10

    # A saddle's gradient may have no part along its way down, so the second solve starts from noise.
    # If that shows the Hessian to be singular, the third finds the step's part along the singular directions.
    def in_turn(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], _Solved]:
        is_wanted, step = carry
        rhs = lax.select_n(index, grad / scale, jnp.where(root == 0, 0, noise(_SAMPLES)), shift * step)
        limits = jnp.where(index == 0, longest, jnp.inf), jnp.where(is_wanted, most_products, 0)
        x, is_convex, is_solved = _conjugate_gradients(
            lambda v: times(v / scale) / scale + shift * v, rhs, shift, *limits
        )
        is_wanted = is_convex & jnp.where(index == 0, is_solved, shift * norm(x) > 0.2)
        return (is_wanted, jnp.where(index == 0, x, step)), (x, is_convex, is_solved)

    solves: _Solved = lax.scan(in_turn, (jnp.array(True), jnp.zeros_like(grad)), jnp.arange(3))[1]
    (step, response, along), is_convex, is_solved = solves
    return Newton(
        root=root,
        times=times,
        step=step / scale,
        along=along / scale,
        valley=response / scale,
        amplification=jnp.full_like(grad, jnp.maximum(norm(response) / grad.size**0.5, 1)),
        is_singular=shift * norm(response) > 0.2,
        is_graded=jnp.bool_(False),
        is_bent=~is_convex.all() & all_finite(root),
        is_concave=jnp.bool_(False),
        is_solved=is_solved[0] & all_finite(root),
        is_cut_short=~is_solved[0] & (norm(step) > longest),
    )


def _conjugate_gradients(times: Linear, rhs: Array, rtol: float, longest: Array, most_products: Array) -> _Solved:
    size = jnp.where(norm(rhs) > 0, norm(rhs), 1)

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, rest, direction, _ = carry
        image = times(direction)
        curvature, squares = direction @ image, rest @ rest
        x, rest = x + squares / curvature * direction, rest - squares / curvature * image
        return count + 1, x, rest, rest + (rest @ rest) / squares * direction, curvature > 0

    def goes_on(carry: tuple[Array, ...]) -> Array:
        count, x, rest, _, is_convex = carry
        return is_convex & (count < most_products) & (rest @ rest > rtol**2) & (norm(x) * size <= longest)

    first: tuple[Array, ...] = jnp.int32(0), jnp.zeros_like(rhs), rhs / size, rhs / size, jnp.bool_(True)
    _, x, rest, _, is_convex = lax.while_loop(goes_on, iterate, first)
    return x * size, is_convex, rest @ rest <= rtol**2
