"""Small runs inside the caller's program, where no host can close the gaps that ended lanes leave.

In each round, the live lanes are gathered into tiles, advanced, and put back.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._lowering.strategy import Strategy
from gdjax._lowering.tile import SolverDef, Tile
from gdjax._solver.run import State
from gdjax._tracing.trees import Leaves

_FIRST_ROUND = 32  # Each later round ends at twice the step, so a lane that has ended idles for less than it ran.


def descend(
    definition: SolverDef, per_lane: Leaves, shared: Leaves, plan: Strategy, state: State, x0: Leaves, max_steps: Array
) -> State:
    count, width = len(state.step), plan.width

    def is_live(state: State) -> Array:
        return state.is_pending | (state.running & (state.step < max_steps))

    def one_round(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, until = carry
        live = jnp.flatnonzero(is_live(state), size=count + width, fill_value=count)

        def visit(index: Array, state: State) -> State:
            lanes = lax.dynamic_slice_in_dim(live, index * width, width)
            rows = jnp.where(lanes < count, lanes, lanes[0])  # The last tile is filled up with copies.
            own, old, starts = jax.tree.map(lambda leaf: leaf.at[rows].get(mode="clip"), (per_lane, state, x0))
            new, _ = Tile(definition, own, shared, plan).descend(old, starts, until)
            return jax.tree.map(lambda whole, part: whole.at[lanes].set(part, mode="drop"), state, new)

        tiles = (jnp.count_nonzero(is_live(state)) + width - 1) // width
        return lax.fori_loop(0, tiles, visit, state), until + jnp.minimum(until, max_steps - until)

    first = state, jnp.minimum(_FIRST_ROUND, max_steps)
    return lax.while_loop(lambda carry: is_live(carry[0]).any(), one_round, first)[0]
