"""A matrix-free linear solve that gives NaN rather than a wrong answer."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg, gmres

from gdjax._tracing.norms import norm

_MOST_ROUNDS = 6


def solve_or_nan(matvec: Callable[[Array], Array], rhs: Array, is_symmetric: bool) -> Array:
    """Solves again for what is left over until the answer holds still: a small residual can hide a flat direction."""
    eps = float(jnp.finfo(rhs.dtype).eps)

    def solve(rest: Array) -> Array:
        scale = norm(rest)
        unit = rest / jnp.where(scale > 0, scale, 1)
        if is_symmetric:
            return scale * cg(matvec, unit, tol=eps**0.9, maxiter=10 * rhs.size + 100)[0]
        options = {"restart": 40, "maxiter": rhs.size // 4 + 20, "solve_method": "incremental"}
        return scale * gmres(matvec, unit, tol=eps**0.8, **options)[0]

    def refine(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        rounds, answer, rest, _ = carry
        change = solve(rest)
        answer += change
        return rounds + 1, answer, rhs - matvec(answer), norm(change) > eps**0.3 * norm(answer)

    first = jnp.int32(0), jnp.zeros_like(rhs), rhs, jnp.bool_(True)
    _, answer, rest, is_moving = lax.while_loop(lambda carry: carry[3] & (carry[0] < _MOST_ROUNDS), refine, first)
    return jnp.where(~is_moving & (norm(rest) <= eps**0.4 * norm(rhs)), answer, jnp.nan)
