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
Solve = tuple[Array, Array, Array]  # The solution, whether the curvature stayed positive, and whether it converged.

MOST_DENSE = 64
_MOST_UNROLLED = 4
_SAMPLES = 4


class Newton(NamedTuple):
    step: Array  # What to subtract from the point.
    diagonal: Array  # The size of the Hessian's diagonal. It is zero only where the whole row is.
    coupled: Array  # `|H| @ sizes / diagonal` for each row of `sizes`: the scale of each entry's rounding errors.
    amplification: Array  # How much the solve magnifies those errors.
    is_singular: Array
    valley: Array  # A direction in which the Hessian is singular, if there is one.
    across: Array  # The step without its part along such directions, which is rounding if they are exactly flat.
    has_null: Array  # Whether an eigenvalue is known to be zero but for rounding.
    is_graded: Array  # Whether the eigenvalues fade into rounding, so that the smallest need not be exactly zero.
    is_bent: Array  # Whether there is a direction of negative curvature.
    is_concave: Array
    is_solved: Array
    is_cut_short: Array  # Whether the solve gave up because the step was plainly long.


def dense(hessian: Array, grad: Array, sizes: Array, shift: float) -> Newton:
    identity = jnp.eye(grad.size, dtype=grad.dtype)
    rows, own = jnp.abs(hessian).sum(axis=1), jnp.sum(hessian * identity, axis=1)
    diagonal = jnp.where(own == 0, rows, jnp.abs(own))
    root = jnp.sqrt(jnp.where(diagonal == 0, 1, diagonal))
    scaled = hessian / root[:, None] / root[None] + identity * jnp.where(diagonal == 0, 1, shift)[None]

    def eliminate(index: Array | int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """One round of Gauss-Jordan inversion in place. The pivots have the signs of the eigenvalues."""
        matrix, lowest, highest = carry
        unit, pivot, is_flat = identity[index], matrix[index, index], diagonal[index] == 0
        matrix -= (matrix[:, index] - unit)[:, None] * ((matrix[index] + unit) / pivot)[None]
        return matrix, jnp.minimum(lowest, pivot), jnp.where(is_flat, highest, jnp.maximum(highest, pivot))

    carry = scaled, jnp.ones((), grad.dtype), -jnp.ones((), grad.dtype)
    if grad.size <= _MOST_UNROLLED:
        for index in range(grad.size):
            carry = eliminate(index, carry)
    else:
        carry = lax.fori_loop(0, grad.size, eliminate, carry)
    inverse, lowest, highest = carry

    def solve(vector: Array) -> Array:
        return jnp.sum(inverse * vector[None], axis=1) / root

    # This projects on the singular directions. Its eigenvalues are near 0 or 1, unless the Hessian's are near `shift`.
    null = shift * inverse
    step, square, generic = solve(grad / root), null @ null, jnp.cos(2.4 * jnp.arange(grad.size, dtype=grad.dtype))
    has_null, rest = jnp.sum(jnp.square(square @ square)) > 0.4, identity - 2 * null + square
    return Newton(
        step=step,
        diagonal=diagonal,
        coupled=jnp.sum(jnp.abs(hessian)[None] * sizes[:, None], axis=2) / jnp.square(root)[None],
        amplification=jnp.abs(jnp.sum(inverse * identity, axis=1)),
        is_singular=jnp.sum(null * identity) > 0.05,
        valley=square @ (square @ generic) / root,
        across=jnp.where(has_null, rest @ (step * root) / root, step),
        has_null=has_null,
        is_graded=has_null & (jnp.sum(jnp.square(null - square)) > 0.012),
        is_bent=(lowest <= 0) | jnp.any((own == 0) & (rows > 0)),
        is_concave=highest < 0,
        is_solved=all_finite(inverse),
        is_cut_short=jnp.bool_(False),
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

    def solve(rhs: Array, longest: Array, most: Array) -> Solve:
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
            return is_convex & (count < most) & (rest @ rest > shift**2) & (norm(x) * size <= longest)

        first: tuple[Array, ...] = jnp.int32(0), jnp.zeros_like(rhs), rhs / size, rhs / size, jnp.bool_(True)
        _, x, rest, _, is_convex = lax.while_loop(goes_on, iterate, first)
        return x * size, is_convex, rest @ rest <= shift**2

    # A saddle's gradient may have no part along its way down, so the second solve starts from noise.
    # If that shows the Hessian to be singular, the third finds the step's part along the singular directions.
    def in_turn(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], Solve]:
        is_wanted, step = carry
        rhs = lax.select_n(index, grad / root, jnp.where(diagonal == 0, 0, noise(_SAMPLES)), shift * step)
        x, is_convex, is_solved = solve(
            rhs, jnp.where(index == 0, reach, jnp.inf), jnp.where(is_wanted, most_products, 0)
        )
        is_wanted = is_convex & jnp.where(index == 0, is_solved, norm(x) * shift > 0.2)
        return (is_wanted, jnp.where(index == 0, x, step)), (x, is_convex, is_solved)

    solves: Solve = lax.scan(in_turn, (jnp.array(True), jnp.zeros_like(grad)), jnp.arange(3))[1]
    solutions, is_convex, is_solved = solves
    return Newton(
        step=solutions[0] / root,
        diagonal=diagonal,
        coupled=jnp.maximum(lax.map(row_norms, sizes) / jnp.square(root)[None], sizes),
        amplification=jnp.full_like(grad, jnp.maximum(norm(solutions[1]) / grad.size**0.5, 1)),
        is_singular=norm(solutions[1]) * shift > 0.2,
        valley=solutions[1] / root,
        across=(solutions[0] - solutions[2]) / root,
        has_null=jnp.bool_(False),
        is_graded=jnp.bool_(False),
        is_bent=~is_convex.all() & jnp.isfinite(diagonal).all(),
        is_concave=jnp.bool_(False),
        is_solved=is_solved[0] & jnp.isfinite(diagonal).all(),
        is_cut_short=~is_solved[0] & (norm(solutions[0]) > reach),
    )
