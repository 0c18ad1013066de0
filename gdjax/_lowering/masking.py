"""A step that leaves a lane as it is unless the lane moves. Lanes of a tile end at different steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._inputs.data import Minibatches
from gdjax._lowering import draws
from gdjax._solver.history import History
from gdjax._solver.problem import Problem
from gdjax._solver.run import State
from gdjax._solver.solver import Solver
from gdjax._tracing.trees import Leaves, node, select, static


@node
class _Masked(Problem):
    moves: Array

    def accepted(self, new: Leaves, old: Leaves) -> Leaves:
        return select(self.moves, new, old)


@node
class _DrawnAhead(Minibatches):
    """Minibatches whose rows are looked up. It has the leaves of the plain kind, as an optimizer's program expects."""

    look_up: Callable[[Array], Array] = static()

    def rows_at(self, step: Array, unrolls: bool = False) -> Array:
        return self.look_up(step)


def block(
    solver: Solver, state: State, own_end: Array | None, steps: Array, end: Array, has_rows: bool, unroll: int
) -> tuple[State, History | None]:
    """A masked step for each of `steps` before `end`, in a loop of known length, for which a GPU's host need not wait.

    Without `own_end`, the lane moves only when `steps` has its own step. The shuffles of all steps take one kernel.
    """

    def ahead(stream: Minibatches) -> Minibatches:
        table = draws.vmap_for(stream)(partial(stream.rows_at, unrolls=True))(steps)
        look_up = partial(lax.dynamic_index_in_dim, table, keepdims=False, allow_negative_indices=False)
        return _DrawnAhead(stream.data, stream.key, stream.size, lambda step: look_up(step - steps[0]))

    objective = solver.problem.objective
    streams = [ahead(stream) if isinstance(stream, Minibatches) else stream for stream in objective.streams]
    solver = solver.with_problem(replace(solver.problem, objective=replace(objective, streams=streams)))

    def one(state: State, now: Array) -> tuple[State, History | None]:
        moves = state.running & (now < end) & (state.step == now if own_end is None else state.step < own_end)
        state = step(solver, state, moves, now if own_end is None else None, repeats=False)
        return state, solver.row(state, solver.cadence.has_quick_metrics) if has_rows else None

    return lax.scan(one, state, steps, unroll=unroll)


def step(
    solver: Solver,
    state: State,
    moves: Array,
    now: Array | None = None,
    counters: dict[int, Array] | None = None,
    *,
    repeats: bool,
) -> State:
    """Lanes that share a clock get it as `now`, and `counters` for those places of the optimizer's state.

    `repeats` says whether the device gives the same result twice, which a GPU's sums need not.
    """
    problem, run, old = solver.problem, state.run, state.run.point
    masked = solver.with_problem(_Masked(**vars(problem), moves=moves))
    opt_state = [(counters or {}).get(index, leaf) for index, leaf in enumerate(run.opt_state)]
    on_clock = replace(run, point=old if now is None else old._replace(step=now), opt_state=opt_state)
    moved, _ = masked.step(state.with_run(on_clock))
    # The parameters are masked already. Without noise or state, so are the loss and the gradient that follow from them.
    is_steady = repeats and not (problem.objective.streams or old.model_state)
    point = moved.run.point._replace(step=old.step) if is_steady else old._replace(params=moved.run.point.params)
    return jax.tree.map(partial(_blend, moves), moved, state.with_run(replace(run, point=point)))


def _blend(moves: Array, new: Array, old: Array) -> Array:
    """A select whose second choice is a sum, which is `old` wherever it is chosen.

    JAX 0.10 compiles a plain select in place to a masked store, which doubles a small step's time on AMD's AVX2.
    """
    if new is old:
        return old
    return lax.select(moves, new, old + moves.astype(old.dtype) if jnp.issubdtype(old.dtype, jnp.number) else old)
