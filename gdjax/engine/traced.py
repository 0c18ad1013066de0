"""A call under the user's `jit`, `vmap` or `grad`: all lanes in one loop, with no host control."""

import functools
import math
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import lax

from gdjax.call import Call
from gdjax.engine import limits, tile
from gdjax.engine.strategy import Strategy
from gdjax.engine.tile import Form, Tile
from gdjax.history import History, padding
from gdjax.problem import State
from gdjax.report import Report
from gdjax.trees import Array, Leaves, Tree, byte_count

_ROWS = 64  # Under vmap, a loop selects its whole buffer at every step, so the buffer is kept short.


def is_tracing() -> bool:
    """Whether the caller is inside a JAX transformation."""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return current != jax.extend.core.get_opaque_trace_state()


def solve(call: Call, constant: bool = False) -> tuple[Report, History | None]:
    """The report and the padded history, with lanes in front. If `constant`, they have no derivative."""
    parts, order = [], []
    for index, problem in enumerate(call.problems):
        form, shared, own = tile.take_apart(problem)
        order.append(lanes := call.lanes(index))
        # As constants, thresholds would let XLA reorder the scaling that keeps norms from overflowing.
        shared = lax.optimization_barrier(shared)
        inputs = shared, call.grid.by_lane(own, lanes), call.grid.by_lane(call.x0, lanes)
        inputs = lax.stop_gradient(inputs) if constant else inputs
        rows = -(-call.max_steps // problem.recorder.every) if problem.recorder else None
        parts.append(_program(form, rows)(*inputs, jnp.asarray(call.max_steps, jnp.int32)))
    if len(parts) == 1:
        return parts[0]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[np.argsort(np.concatenate(order))], *parts)


@functools.lru_cache(32)
def _program(form: Form, rows: int | None) -> Any:
    @jax.jit
    def run(shared: Leaves, own: Leaves, x0: Leaves, max_steps: Array) -> tuple[Report, History | None]:
        block = 1 if jax.default_backend() == "cpu" else 32
        lanes = Tile(form, shared, own, Strategy(len(x0[0]), block=block, rows=_ROWS))
        state, first = lanes.begin(x0)
        if rows is None:
            return lanes.finish(lanes.advance(state, jnp.int32(0), max_steps)[0]), None
        return _with_history(lanes, state, first, max_steps, rows)

    return run


def _with_history(lanes: Tile, state: State, first: Tree, max_steps: Array, rows: int) -> tuple[Report, History]:
    assert lanes.recorder is not None
    every = lanes.recorder.every
    limits.check_history(byte_count(first) * (rows + 1))
    span = min(_ROWS * every, 2**31 - 1)

    def stretch(state: State, now: Array) -> tuple[State, Tree]:
        return lanes.advance(state, now, now + jnp.minimum(span, max_steps - now))

    state, notes = lax.scan(stretch, state, jnp.asarray(np.arange(max(-(-rows // _ROWS), 1)) * span, jnp.int32))
    report = lanes.finish(state)
    last = (-(-report.steps // every))[:, None]  # The row of the end point.
    index = jnp.arange(rows + 1, dtype=last.dtype)[None]

    def column(first: Array, notes: Array, end: Array) -> Array:
        later = jnp.moveaxis(notes, 0, 1).reshape(len(first), math.prod(notes.shape[:3:2]), *first.shape[1:])
        values = jnp.concatenate([first[:, None], later[:, :rows]], axis=1)
        where = jnp.expand_dims(index - last, range(2, values.ndim))
        return jnp.where(where < 0, values, jnp.where(where == 0, end[:, None], padding(values.dtype)))

    return report, jax.tree.map(column, first, notes, report.end)
