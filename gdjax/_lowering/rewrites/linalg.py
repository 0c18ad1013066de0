"""Small factorisations and solves as loops over rows, which run across lanes where LAPACK takes one lane at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves

_LARGEST = 32


def in_loops(eqn: JaxprEqn, operands: Leaves) -> Leaves | None:
    if not covers(eqn):
        return None
    solve: Callable[..., Leaves] = functools.partial(_RULES[eqn.primitive.name], **eqn.params)
    for _ in operands[0].shape[:-2]:
        solve = jax.vmap(solve)
    return solve(*operands)


def covers(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in _RULES:
        return False
    matrix = jaxprs.aval(eqn.invars[0])
    return jnp.issubdtype(matrix.dtype, jnp.floating) and 0 < matrix.shape[-1] == matrix.shape[-2] <= _LARGEST


def _cholesky(matrix: Array, **_: object) -> Leaves:
    """Like LAPACK, it reads the lower triangle, and gives NaN throughout if that is not positive definite."""
    index = jnp.arange(len(matrix), dtype=jnp.int32)

    def next_column(columns: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        j, given = inputs
        rest = given - jnp.sum(columns * _row(columns, j, axis=1)[:, None], axis=0)
        root = jnp.sqrt(_row(rest, j))
        return _with_row(columns, jnp.where(index >= j, rest * (1 / root), 0), j), root

    columns, roots = lax.scan(next_column, jnp.zeros_like(matrix), (index, matrix.T))
    return [jnp.where(jnp.min(roots) > 0, columns.T, jnp.nan)]


def _triangular_solve(
    matrix: Array, rhs: Array, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: object
) -> Leaves:
    if transpose_a == left_side:
        matrix, lower = matrix.T, not lower
    rhs, index = rhs if left_side else rhs.T, jnp.arange(len(matrix), dtype=jnp.int32)

    def next_row(solution: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, None]:
        i, row, given = inputs
        rest = given - jnp.sum(jnp.where(index < i if lower else index > i, row, 0)[:, None] * solution, axis=0)
        return _with_row(solution, rest if unit_diagonal else rest * (1 / _row(row, i)), i), None

    solution = lax.scan(next_row, jnp.zeros_like(rhs), (index, matrix, rhs), reverse=not lower)[0]
    return [solution if left_side else solution.T]


def _lu(matrix: Array, **_: object) -> Leaves:
    """With partial pivoting. Each lane has its own pivots, so rows are swapped by selection."""
    index = jnp.arange(len(matrix), dtype=jnp.int32)

    def eliminate(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        sizes = jnp.where(index >= k, jnp.abs(_row(carry[0], k, axis=1)), -1)
        pivot = jnp.min(jnp.where((index >= k) & ~(sizes < jnp.max(sizes)), index, len(index)))

        def swapped(rows: Array) -> Array:
            here, there = (jnp.expand_dims(index == at, range(1, rows.ndim)) for at in (k, pivot))
            chosen = lax.reduce_sum(jnp.where(there, rows, 0), (0,))
            return jnp.where(here, chosen[None], jnp.where(there, _row(rows, k)[None], rows))

        matrix, order = map(swapped, carry)
        row, below = _row(matrix, k), (index > k)[:, None]
        factors = (_row(matrix, k, axis=1) * (1 / jnp.where(_row(row, k) == 0, 1, _row(row, k))))[:, None]
        matrix = jnp.where(below & (index > k)[None], matrix - factors * row[None], matrix)
        return (jnp.where(below & (index == k)[None], factors, matrix), order), pivot

    (matrix, order), pivots = lax.scan(eliminate, (matrix, index), index)
    return [matrix, pivots, order]


def _row(array: Array, index: Array, axis: int = 0) -> Array:
    return lax.dynamic_index_in_dim(array, index, axis, keepdims=False, allow_negative_indices=False)


def _with_row(array: Array, row: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)


_RULES: dict[str, Callable[..., Leaves]] = {"cholesky": _cholesky, "triangular_solve": _triangular_solve, "lu": _lu}
