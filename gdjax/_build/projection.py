"""The test that `project` is a projection."""

import functools

import jax
import jax.numpy as jnp

from gdjax._tracing.norms import norm
from gdjax._tracing.program import Code, Program
from gdjax._tracing.trees import Leaves, is_traced
from gdjax._verdict.finding import Tolerances


def check_projection(projection: Program[Leaves], x0: Leaves) -> None:
    """A projection leaves the points that it returns where they are. Verdicts rest on that."""
    if not is_traced((projection, x0)):
        with jax.core.eval_context():
            drift = float(_drift(projection.code)(projection, x0))
        if drift > 1e-3 + 4 * Tolerances.of(x0).eps:
            raise ValueError(
                "project is no projection: it moves the points that it returns. It must return the nearest allowed "
                "point. Add a penalty, such as the one behind a soft threshold, to fun instead."
            )


@functools.lru_cache(32)
def _drift(_: Code) -> jax.stages.Wrapped:
    """How far a second projection moves points near the start, relative to their size."""

    def drift(projection: Program[Leaves], x0: Leaves) -> jax.Array:
        def at(shift: jax.Array) -> jax.Array:
            point = [x + shift.astype(x.dtype) * jnp.where(x == 0, 1, x) for x in x0]
            once = projection(point)
            return norm(jax.tree.map(jnp.subtract, projection(once), once)) / norm((point, once))

        return jnp.nanmax(jax.lax.map(at, jnp.array([0, 0.5, -2.5, 9])))

    return jax.jit(drift)
