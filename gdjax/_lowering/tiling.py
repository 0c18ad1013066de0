"""A stage over all the tiles of one call, which it takes one after another."""

from collections.abc import Callable
from typing import Literal, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._lowering.strategy import Strategy
from gdjax._lowering.tile import SolverDef, Tile
from gdjax._solver.history import History
from gdjax._solver.run import State
from gdjax._tracing.trees import Leaves

# The methods of `Tile`.
Stage = Literal["begin", "advance", "quick_review", "review", "score", "finish", "recheck", "remeasure", "salvage"]
_Output = tuple[State, History | None]

CHANGES_STATE = "advance", "quick_review", "review", "remeasure"


def over_tiles(
    stage: Stage, definition: SolverDef, plan: Strategy, row: History | None, shared: Leaves, *inputs: object
) -> object:
    """`inputs` are the lanes' own values and the stage's arguments. `row` has the shapes of a row of history."""
    scalars = cast(tuple[Array, ...], inputs[2:] if stage == "advance" else ())
    lanes = inputs[: len(inputs) - len(scalars)]

    def one(tile: tuple[object, ...]) -> _Output:
        return getattr(Tile(definition, cast(Leaves, tile[0]), shared, plan), stage)(*tile[1:], *scalars)

    if plan.tiles == 1:
        return one(lanes)
    if stage not in CHANGES_STATE or stage == "remeasure":
        tiles = jax.tree.map(lambda leaf: leaf.reshape(plan.tiles, plan.width, *leaf.shape[1:]), lanes)
        return jax.tree.map(lambda leaf: leaf.reshape(plan.capacity, *leaf.shape[2:]), lax.map(one, tiles))
    run, rows = cast(State, lanes[1]), None
    if stage == "advance":
        rows = jax.tree.map(lambda cell: jnp.zeros((plan.capacity, plan.rows, *cell.shape), cell.dtype), row)
    is_due = run.running & (run.step < scalars[0]) if stage == "advance" else run.is_pending
    return _in_place(one, lanes, rows, is_due, plan.width)


def _in_place(
    one: Callable[[tuple[object, ...]], _Output],
    lanes: tuple[object, ...],
    rows: History | None,
    is_due: Array,
    width: int,
) -> _Output:
    """Visit only the tiles with a lane that is due. Late in a sweep they are few, and copying the rest takes longer."""
    is_busy = is_due.reshape(-1, width).any(axis=1)
    starts = width * jnp.arange(len(is_busy), dtype=jnp.uint32)

    def next_start(least: Array | int) -> Array:
        return jnp.min(starts, where=is_busy & (starts >= least), initial=len(is_due))

    def visit(carry: tuple[Array, _Output]) -> tuple[Array, _Output]:
        start, (run, rows) = carry

        def put(whole: Array, new: Array, old: Array | None = None) -> Array:
            return whole if new is old else lax.dynamic_update_slice_in_dim(whole, new, start, 0)

        tile = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, width), (lanes[0], run, *lanes[2:]))
        new_run, new_rows = one(tile)
        return next_start(start + 1), (jax.tree.map(put, run, new_run, tile[1]), jax.tree.map(put, rows, new_rows))

    first = next_start(0), (cast(State, lanes[1]), rows)
    return lax.while_loop(lambda carry: carry[0] < len(is_due), visit, first)[1]
