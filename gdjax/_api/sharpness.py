"""The largest eigenvalue of the Hessian, which sets the largest stable learning rate."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._descent.objective import Objective
from gdjax._descent.trace_objective import as_tuple, trace_objective
from gdjax._inputs.axes import Grid
from gdjax._inputs.layout import lay_out
from gdjax._tracing.norms import norm
from gdjax._tracing.program import full_precision
from gdjax._tracing.trees import Leaves, as_real_vector

_MOST_PRODUCTS = 500
_LOOK_EVERY = 10


def sharpness(fun: Callable[..., object], params: object, *, args: object = (), has_aux: bool = False) -> float:
    """The largest eigenvalue L of the Hessian of `fun` at `params`. Near there, plain descent diverges above 2 / L.

    It uses the Lanczos method on Hessian-vector products, with memory for three vectors. Minibatches count whole.

    >>> round(sharpness(lambda x: 3 * x[0] ** 2 - 5 * x[1] ** 2, [1, 1]), 3)
    6.0

    Args:
        fun: `fun(params, *args)`, as `minimize` takes it.
        params: The point, in any form that `minimize` takes for `x0`.
        args: Passed on to `fun`.
        has_aux: Whether `fun` returns `(loss, aux)`.
    """
    grid = Grid(is_sweep=False)
    leaves, layout = lay_out(grid.mark(params, "params"))
    objective, _ = trace_objective(fun, leaves, layout, grid.mark(as_tuple(args), "args"), has_aux=has_aux)
    objective, leaves = jax.device_put((objective, leaves))
    point = as_real_vector(leaves)[0]
    start = np.random.default_rng(0).normal(size=point.size)
    vector = jnp.asarray(start / np.linalg.norm(start), point.dtype)
    carry = jnp.zeros_like(vector), vector, jnp.zeros((), point.dtype)
    product = jax.jit(lambda *inputs: _lanczos_step(*inputs))  # Not cached: custom derivative rules may have changed.
    tolerance, diagonal, beside = float(jnp.finfo(point.dtype).eps) ** 0.6, [], []
    for count in range(1, _MOST_PRODUCTS + 1):
        with full_precision():
            carry, alpha = product(objective, leaves, *carry)
        diagonal.append(float(alpha))
        beside.append(float(carry[2]))
        if not math.isfinite(diagonal[-1] + beside[-1]):
            return math.nan
        is_exhausted = beside[-1] <= tolerance * max(map(abs, diagonal + beside))
        if is_exhausted or count % _LOOK_EVERY == 0:
            values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside[:-1], -1))
            if is_exhausted or beside[-1] * abs(vectors[-1, -1]) <= tolerance * abs(values[-1]):
                break
    return float(values[-1])


def _lanczos_step(
    objective: Objective, leaves: Leaves, last: Array, vector: Array, beta: Array
) -> tuple[tuple[Array, Array, Array], Array]:
    point, unravel = as_real_vector(leaves)

    def gradient(x: Array) -> Array:
        return as_real_vector([g.conj() for g in objective.evaluate_whole(unravel(x), jnp.int32(0)).grad])[0]

    rest = jax.jvp(gradient, (point,), (vector,))[1] - beta * last
    alpha = vector @ rest
    rest -= alpha * vector
    return (vector, rest / norm(rest), norm(rest)), alpha
