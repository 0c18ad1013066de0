"""A call under the user's `jit`, `vmap` or `grad`: all lanes in one program, with no host control."""

import functools

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax._build.job import Job
from gdjax._engine import limits
from gdjax._engine.machine import default_platform
from gdjax._lowering import compiled, gathered, strategy
from gdjax._lowering.compiled import Signature
from gdjax._lowering.strategy import Strategy
from gdjax._lowering.tile import SolverDef, Tile, take_apart
from gdjax._solver.evidence import aligned
from gdjax._solver.history import History, padding
from gdjax._solver.report import Report
from gdjax._solver.run import State
from gdjax._tracing.precision import precision
from gdjax._tracing.trees import Leaves, byte_count

_FEWEST_FOR_TILES = 32
_TINY_WORK = 512  # Launching the operations of such a step takes as long as a tile's arithmetic.
_ROWS = 64  # Under vmap, a loop selects its whole buffer at every step, so the buffer is kept short.


def is_tracing() -> bool:
    """Whether the caller is inside a JAX transformation."""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return current != jax.extend.core.get_opaque_trace_state()


def solve(job: Job, constant: bool = False) -> tuple[Report, History | None]:
    """The report and the padded history, with lanes in front. If `constant`, they have no derivative."""
    parts, order, platform = [], [], default_platform()
    for index, solver in enumerate(job.solvers):
        definition, per_lane, shared = take_apart(solver)
        order.append(lanes := job.lanes(index))
        # As constants, thresholds would let XLA reorder the scaling that keeps norms from overflowing.
        inputs = job.grid.by_lane(per_lane, lanes), lax.optimization_barrier(shared), job.grid.by_lane(job.x0, lanes)
        inputs = lax.stop_gradient(inputs) if constant else inputs
        rows = -(-job.max_steps // recorder.every) if (recorder := solver.problem.recorder) else 0
        with precision(is_exact=True, platform=platform):
            has_tiles = platform == "cpu" and len(lanes) >= _FEWEST_FOR_TILES and not recorder
            plan = (
                _plan_for_tiles(Signature.of(definition, per_lane, shared, job.x0), len(lanes)) if has_tiles else None
            )
            program = _program(definition, rows, platform == "cpu", plan)
            parts.append(program(*inputs, jnp.asarray(job.max_steps, jnp.int32)))
    if len(parts) == 1:
        return parts[0]
    evidence = aligned([report.evidence for report, _ in parts])
    parts = [(report._replace(evidence=own), history) for (report, history), own in zip(parts, evidence, strict=True)]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[np.argsort(np.concatenate(order))], *parts)


def _plan_for_tiles(signature: Signature, lanes: int) -> Strategy | None:
    """The host's plan for many small runs. XLA may abort on the hint for one kernel without the host's options."""
    profile = compiled.programs(signature).profile
    plan = strategy.choose(profile, lanes, "cpu", workers=1, free_bytes=0)
    if not plan.elementwise or plan.width == 1:
        return None
    width = 2 * plan.width if profile.work <= _TINY_WORK and lanes > plan.width else plan.width
    return Strategy(width, elementwise=True, eager=plan.eager, is_inlined=True)


@functools.lru_cache(compiled.CACHED_PROBLEMS)
def _program(definition: SolverDef, rows: int, is_cpu: bool, for_tiles: Strategy | None) -> jax.stages.Wrapped:
    def whole(per_lane: Leaves, shared: Leaves, x0: Leaves) -> Tile:
        plan = Strategy(len(x0[0]), block=1 if is_cpu else 32, on_gpu=not is_cpu, rows=_ROWS)
        return Tile(definition, per_lane, shared, plan)

    def descend(per_lane: Leaves, shared: Leaves, x0: Leaves, max_steps: Array) -> tuple[Report, History | None]:
        tile = whole(per_lane, shared, x0)
        run, first = tile.begin(x0)
        if first is None:
            return tile.finish(tile.descend(run, x0, max_steps)[0], x0), None
        limits.check_history(byte_count(first) * (rows + 1))
        return _with_history(tile, run, x0, first, max_steps, rows)

    if for_tiles is None:
        return jax.jit(descend)

    @jax.custom_jvp
    def in_tiles(per_lane: Leaves, shared: Leaves, x0: Leaves, max_steps: Array) -> tuple[Report, History | None]:
        tile = whole(per_lane, shared, x0)
        state = gathered.descend(definition, per_lane, shared, for_tiles, tile.begin(x0)[0], x0, max_steps)
        return tile.finish(state, x0), None

    in_tiles.defjvp(functools.partial(jax.jvp, descend))  # Tiles lose the function's custom derivative rules.
    return jax.jit(in_tiles)


def _with_history(
    tile: Tile, run: State, x0: Leaves, first: History, max_steps: Array, rows: int
) -> tuple[Report, History]:
    assert tile.recorder is not None
    every = tile.recorder.every
    span = min(_ROWS * every, 2**31 - 1)

    def chunk(run: State, now: Array) -> tuple[State, History | None]:
        return tile.descend(run, x0, now + jnp.minimum(span, max_steps - now))

    run, chunks = lax.scan(chunk, run, jnp.asarray(np.arange(max(-(-rows // _ROWS), 1)) * span, jnp.int32))
    report = tile.finish(run, x0)
    if report.first is not None:
        first = first._replace(loss=report.first[0], grad_norm=report.first[1])
    last = (-(-report.steps // every))[:, None]  # The row of the end point.
    index = jnp.arange(rows + 1, dtype=last.dtype)[None]

    def column(first: Array, chunks: Array, end: Array) -> Array:
        later = jnp.moveaxis(chunks, 0, 1).reshape(len(first), len(chunks) * _ROWS, *first.shape[1:])
        values = jnp.concatenate([first[:, None], later[:, :rows]], axis=1)
        where = jnp.expand_dims(index - last, range(2, values.ndim))
        return jnp.where(where < 0, values, jnp.where(where == 0, end[:, None], padding(values.dtype)))

    return report, jax.tree.map(column, first, chunks, report.end)
