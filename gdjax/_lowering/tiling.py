"""A stage over all the tiles of one call, which it takes one after another."""

from collections.abc import Callable
from functools import partial
from typing import Literal, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._descent.history import History
from gdjax._descent.run import Run
from gdjax._lowering.strategy import Strategy
from gdjax._lowering.tile import ProblemDef, Tile
from gdjax._tracing.trees import Leaves

Stage = Literal["begin", "advance", "quick_review", "review", "score", "finish"]  # The methods of `Tile`.
_Output = tuple[Run, History | None]

CHANGES_STATE = "advance", "quick_review", "review"


def over_tiles(
    stage: Stage, definition: ProblemDef, plan: Strategy, shared: Leaves, per_lane: Leaves, *inputs: object
) -> object:
    """`inputs` are the stage's arguments. All but the scalars, which come last, have the lanes in front."""
    scalars = [cast(Array, value) for value in inputs if getattr(value, "shape", None) == ()]
    lanes = per_lane, *inputs[: len(inputs) - len(scalars)]

    def one(per_lane: Leaves, *inputs: object) -> _Output:
        return getattr(Tile(definition, per_lane, shared, plan), stage)(*inputs, *scalars)

    if plan.tiles == 1:
        return one(per_lane, *lanes[1:])
    tiles = jax.tree.map(lambda leaf: leaf.reshape(plan.tiles, plan.width, *leaf.shape[1:]), lanes)
    if stage in CHANGES_STATE:
        run: Run = tiles[1]
        is_due = run.running & (run.step < scalars[0]) if stage == "advance" else run.is_pending
        output = _in_place(one, is_due.any(axis=1), *tiles)
    else:
        output = lax.map(lambda tile: one(*tile), tiles)
    return jax.tree.map(lambda leaf: leaf.reshape(plan.capacity, *leaf.shape[2:]), output)


def _in_place(one: Callable[..., _Output], is_due: Array, per_lane: Leaves, run: Run, *rest: object) -> _Output:
    """Visit only the tiles that are due. Late in a sweep they are few, and copying the others would take longer."""
    traced_once, numbers = jax.jit(one, inline=True), jnp.arange(len(is_due), dtype=jnp.uint32)

    def first_due(start: Array | int) -> Array:
        return jnp.min(numbers, where=is_due & (numbers >= start), initial=len(numbers))

    def visit(carry: tuple[Array, _Output]) -> tuple[Array, _Output]:
        index, (run, rows) = carry
        take = partial(lax.dynamic_index_in_dim, index=index, keepdims=False)

        def put(whole: Array, new: Array, old: Array | None = None) -> Array:
            return whole if new is old else lax.dynamic_update_index_in_dim(whole, new, index, 0)

        inputs = jax.tree.map(take, (per_lane, run, *rest))
        new_run, new_rows = traced_once(*inputs)
        return first_due(index + 1), (jax.tree.map(put, run, new_run, inputs[1]), jax.tree.map(put, rows, new_rows))

    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), (per_lane, run, *rest))
    rows = jax.tree.map(
        lambda leaf: jnp.zeros((len(numbers), *leaf.shape), leaf.dtype), traced_once.eval_shape(*shapes)[1]
    )
    return lax.while_loop(lambda carry: carry[0] < len(numbers), visit, (first_due(0), (run, rows)))[1]
