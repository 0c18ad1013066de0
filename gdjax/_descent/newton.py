"""The Newton step from products with the Hessian: by elimination for few parameters, by conjugate gradients for many.

Both scale the Hessian by its diagonal, so that units do not matter, and add a little to it, so that a curve of
minima counts as convex.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._tracing.norms import all_finite, norm

Product = Callable[[Array], Array]

MOST_DENSE = 64
_MOST_UNROLLED = 4
_SAMPLES = 4


class Newton(NamedTuple):
    step: Array  # What to subtract from the point.
    diagonal: Array  # The size of the Hessian's diagonal. It is zero only where the whole row is.
    coupled: Array  # `|H| @ sizes / diagonal` for each row of `sizes`: the scale of each entry's rounding errors.
    amplification: Array  # How much the solve magnifies those errors.
    valley: Array  # The part of the point along which the Hessian is singular.
    is_bent: Array  # Whether there is a direction of negative curvature.
    is_concave: Array
    is_solved: Array


def dense(hessian: Array, grad: Array, point: Array, sizes: Array, shift: float) -> Newton:
    identity = jnp.eye(grad.size, dtype=grad.dtype)
    rows, own = jnp.abs(hessian).sum(axis=1), jnp.sum(hessian * identity, axis=1)
    diagonal = jnp.where(own == 0, rows, jnp.abs(own))
    root = jnp.sqrt(jnp.where(diagonal == 0, 1, diagonal))
    scaled = hessian / root[:, None] / root[None] + identity * jnp.where(diagonal == 0, 1, shift)[None]

    def eliminate(carry: tuple[Array, Array, Array], unit: Array) -> tuple[tuple[Array, Array, Array], None]:
        """One round of Gauss-Jordan inversion in place. The pivots have the signs of the eigenvalues."""
        matrix, lowest, highest = carry
        row, column = jnp.sum(matrix * unit[:, None], axis=0), jnp.sum(matrix * unit[None], axis=1)
        pivot, is_flat = jnp.sum(row * unit), jnp.sum(diagonal * unit) == 0
        matrix -= (column - unit)[:, None] * ((row + unit) / pivot)[None]
        return (matrix, jnp.minimum(lowest, pivot), jnp.where(is_flat, highest, jnp.maximum(highest, pivot))), None

    carry = scaled, jnp.ones((), grad.dtype), -jnp.ones((), grad.dtype)
    if grad.size <= _MOST_UNROLLED:
        for unit in identity:
            carry, _ = eliminate(carry, unit)
    else:
        carry, _ = lax.scan(eliminate, carry, identity)
    inverse, lowest, highest = carry

    def solve(vector: Array) -> Array:
        return jnp.sum(inverse * vector[None], axis=1) / root

    return Newton(
        step=solve(grad / root),
        diagonal=diagonal,
        coupled=jnp.sum(jnp.abs(hessian)[None] * sizes[:, None], axis=2) / jnp.square(root)[None],
        amplification=jnp.abs(jnp.sum(inverse * identity, axis=1)),
        valley=shift * solve(point * root),
        is_bent=(lowest <= 0) | jnp.any((own == 0) & (rows > 0)),
        is_concave=highest < 0,
        is_solved=all_finite(inverse),
    )


def iterative(product: Product, grad: Array, sizes: Array, shift: float, most_products: Array) -> Newton:
    """Needs memory for a few vectors. It gives up at negative curvature, or once the step is plainly long."""
    dtype = grad.dtype

    def noise(index: Array | int) -> Array:
        return jax.random.normal(jax.random.fold_in(jax.random.key(0), index), grad.shape, dtype)

    def row_norms(weights: Array) -> Array:
        """About the 2-norm of each row of `H * weights`."""

        def add(index: Array, total: Array) -> Array:
            return jnp.hypot(total, product(weights * noise(index)))

        return lax.fori_loop(0, _SAMPLES, add, jnp.zeros_like(grad)) / _SAMPLES**0.5

    def equilibrate(index: Array, root: Array) -> Array:
        return jnp.sqrt(root * row_norms(jnp.where(root > 0, 1 / root, 0)))

    root = lax.fori_loop(0, 3, equilibrate, jnp.ones_like(grad))
    diagonal, root = jnp.square(root), jnp.where(root == 0, 1, root)
    reach = norm(sizes.max(axis=0) * root) / 10

    def solve(problem: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array]:
        """The solution, whether the curvature stayed positive, and whether the residual became small."""
        rhs, tolerance, longest, most = problem
        size = norm(rhs)
        size = jnp.where(size > 0, size, 1)

        def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            count, x, rest, direction, _ = carry
            image = product(direction / root) / root + shift * direction
            curvature, squares = direction @ image, rest @ rest
            x, rest = x + squares / curvature * direction, rest - squares / curvature * image
            return count + 1, x, rest, rest + (rest @ rest) / squares * direction, curvature > 0

        def goes_on(carry: tuple[Array, ...]) -> Array:
            count, x, rest, _, is_convex = carry
            return is_convex & (count < most) & (rest @ rest > tolerance**2) & (norm(x) * size <= longest)

        first = jnp.int32(0), jnp.zeros_like(rhs), rhs / size, rhs / size, jnp.bool_(True)
        _, x, rest, _, is_convex = lax.while_loop(goes_on, iterate, first)
        return x * size, is_convex, rest @ rest <= tolerance**2

    def in_turn(is_promising: Array, problem: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array, Array]]:
        found = solve((problem[0], jnp.asarray(shift, dtype), problem[1], jnp.where(is_promising, most_products, 0)))
        return found[1] & found[2], found

    # A saddle's gradient may have no part along its way down, so a second solve starts from noise.
    probe = jnp.where(diagonal == 0, 0, noise(_SAMPLES))
    problems = jnp.stack([grad / root, probe]), jnp.stack([reach, jnp.full_like(reach, jnp.inf)])
    _, (solutions, is_convex, is_solved) = lax.scan(in_turn, jnp.bool_(True), problems)
    return Newton(
        step=solutions[0] / root,
        diagonal=diagonal,
        coupled=jnp.maximum(lax.map(row_norms, sizes) / jnp.square(root)[None], sizes),
        amplification=jnp.full_like(grad, jnp.maximum(norm(solutions[1]) / grad.size**0.5, 1)),
        valley=jnp.zeros_like(grad),
        is_bent=~is_convex.all() & jnp.isfinite(diagonal).all(),
        is_concave=jnp.bool_(False),
        is_solved=is_solved[0] & jnp.isfinite(diagonal).all(),
    )
