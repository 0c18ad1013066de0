"""The largest eigenvalue of the Hessian, which sets the largest stable learning rate."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import eigh_tridiagonal

from gdjax._build.trace_objective import as_tuple, trace_objective
from gdjax._engine.machine import default_platform
from gdjax._inputs.axes import Grid
from gdjax._inputs.layout import lay_out
from gdjax._solver.objective import Objective
from gdjax._tracing.norms import all_finite, norm
from gdjax._tracing.precision import precision
from gdjax._tracing.trees import Leaves, as_real_vector, is_traced

_MOST_PRODUCTS = 500
_LOOK_EVERY = 10


def sharpness(
    fun: Callable[..., object], params: object, *, args: object = (), state: object = None, has_aux: bool = False
) -> float:
    """The largest eigenvalue L of the Hessian of `fun` at `params`. Near there, plain descent diverges above 2 / L.

    It uses the Lanczos method on Hessian-vector products, with memory for three vectors. Minibatches count whole.
    Inside the metrics of a `Record`, or under `jax.jit`, it returns a JAX scalar.

    >>> round(sharpness(lambda x: 3 * x[0] ** 2 - 5 * x[1] ** 2, [1, 1]), 3)
    6.0

    Args:
        fun: `fun(params, *args)`, as `minimize` takes it.
        params: The point, in any form that `minimize` takes for `x0`.
        args: Passed on to `fun`.
        state: The model state, if `fun` takes one.
        has_aux: Whether `fun` returns `(loss, aux)`.
    """
    grid = Grid(is_sweep=False)
    leaves, layout = lay_out(grid.mark(params, "params"), grid.mark(state, "state"))
    with precision(is_exact=True, platform=default_platform()):
        objective, _ = trace_objective(fun, leaves, layout, grid.mark(as_tuple(args), "args"), has_aux=has_aux)
        # A new function each time, since custom derivative rules may have changed.
        value = jax.jit(lambda *inputs: _largest_eigenvalue(*inputs))(objective, leaves)
    return cast(float, value) if is_traced(value) else float(value)


class _Lanczos(NamedTuple):
    products: Array
    last: Array
    vector: Array
    diagonal: Array  # The tridiagonal matrix so far. Its largest eigenvalue rises towards the Hessian's.
    beside: Array
    is_exhausted: Array


def _largest_eigenvalue(objective: Objective, leaves: Leaves) -> Array:
    point, unravel = as_real_vector(leaves)
    size, eps = min(2 * point.size + _LOOK_EVERY, _MOST_PRODUCTS), float(jnp.finfo(point.dtype).eps)

    def gradient(x: Array) -> Array:
        grad = objective.evaluate_whole(unravel(x), objective.initial_state, jnp.int32(0)).grad
        return as_real_vector([g.conj() for g in grad])[0]

    def extend(run: _Lanczos) -> _Lanczos:
        rest = jax.jvp(gradient, (point,), (run.vector,))[1] - run.beside[run.products - 1] * run.last
        alpha = run.vector @ rest
        rest -= alpha * run.vector
        diagonal, beside = run.diagonal.at[run.products].set(alpha), run.beside.at[run.products].set(norm(rest))
        has_more = (norm(rest) > eps**0.6 * norm((diagonal, beside), np.inf)) & (run.products + 1 < size)
        return _Lanczos(run.products + 1, run.vector, rest / norm(rest), diagonal, beside, ~has_more)

    def refine(carry: tuple[_Lanczos, Array, Array]) -> tuple[_Lanczos, Array, Array]:
        run, earlier, _ = carry
        until = run.products + _LOOK_EVERY
        run = lax.while_loop(lambda run: ~run.is_exhausted & (run.products < until), extend, run)
        # The places that are still empty repeat the first entry, which is no more than the largest eigenvalue.
        is_filled, scale = jnp.arange(size, dtype=jnp.int32) < run.products, norm((run.diagonal, run.beside), np.inf)
        bands = jnp.where(is_filled, run.diagonal, run.diagonal[0]), jnp.where(is_filled[1:], run.beside[:-1], 0)
        diagonal, beside = (jnp.nan_to_num(band / scale) for band in bands)
        top = scale * eigh_tridiagonal(diagonal, beside, eigvals_only=True, select="i", select_range=(size - 1,) * 2)[0]
        top = jnp.where(all_finite((run.diagonal, run.beside)), top, jnp.nan)
        return run, top, ~run.is_exhausted & (top - earlier > eps**0.8 * jnp.abs(top))

    start, zeros = jax.random.normal(jax.random.key(0), point.shape, point.dtype), jnp.zeros(size, point.dtype)
    run = _Lanczos(jnp.int32(0), jnp.zeros_like(point), start / norm(start), zeros, zeros, jnp.bool_(False))
    return lax.while_loop(lambda carry: carry[2], refine, (run, jnp.array(-jnp.inf, point.dtype), jnp.bool_(True)))[1]
