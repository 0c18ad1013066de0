"""A step that leaves a lane as it is unless the lane moves. Lanes of a tile end at different steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._descent import guarded, report
from gdjax._descent.history import History
from gdjax._descent.problem import Problem
from gdjax._descent.run import Run
from gdjax._inputs.data import Minibatches
from gdjax._lowering import draws
from gdjax._tracing.trees import Leaves, node, select, static


@node
class _Masked(Problem):
    moves: Array

    def apply_updates(self, params: Leaves, updates: Leaves) -> Leaves:
        return select(self.moves, Problem.apply_updates(self, params, updates), params)


@node
class _DrawnAhead(Minibatches):
    """Minibatches whose rows are looked up. It has the leaves of the plain kind, as an optimizer's program expects."""

    look_up: Callable[[Array], Array] = static()

    def rows_at(self, step: Array, unrolls: bool = False) -> Array:
        return self.look_up(step)


def block(
    problem: Problem, run: Run, own_end: Array | None, steps: Array, end: Array, has_rows: bool, unroll: int
) -> tuple[Run, History | None]:
    """A masked step for each of `steps` before `end`, in a loop of known length, for which a GPU's host need not wait.

    Without `own_end`, the lane moves only when `steps` has its own step. The shuffles of all steps take one kernel.
    """

    def ahead(stream: Minibatches) -> Minibatches:
        table = draws.vmap_for(stream)(partial(stream.rows_at, unrolls=True))(steps)
        look_up = partial(lax.dynamic_index_in_dim, table, keepdims=False, allow_negative_indices=False)
        return _DrawnAhead(stream.data, stream.key, stream.size, lambda step: look_up(step - steps[0]))

    streams = [ahead(stream) if isinstance(stream, Minibatches) else stream for stream in problem.objective.streams]
    problem = replace(problem, objective=replace(problem.objective, streams=streams))

    def one(run: Run, now: Array) -> tuple[Run, History | None]:
        moves = run.running & (now < end) & (run.step == now if own_end is None else run.step < own_end)
        run = step(problem, run, moves, now if own_end is None else None, repeats=False)
        return run, report.row(problem, run.state.point) if has_rows else None

    return lax.scan(one, run, steps, unroll=unroll)


def step(
    problem: Problem,
    run: Run,
    moves: Array,
    now: Array | None = None,
    counters: dict[int, Array] | None = None,
    *,
    repeats: bool,
) -> Run:
    """Lanes that share a clock get it as `now`, and `counters` for those places of the optimizer's state.

    `repeats` says whether the device gives the same result twice, which a GPU's sums need not.
    """
    opt_state = [(counters or {}).get(index, leaf) for index, leaf in enumerate(run.state.opt_state)]
    masked = _Masked(problem.objective, problem.optimizer, problem.rule, problem.recorder, problem.keep_best, moves)
    state = run.state._replace(
        point=run.state.point._replace(step=run.step if now is None else now), opt_state=opt_state
    )
    moved = guarded.step(masked, run._replace(state=state))
    # The parameters are masked already. Without noise or state, so are the loss and the gradient that follow from them.
    new, old = moved.state.point, run.state.point
    is_steady = repeats and not (problem.objective.streams or old.model_state)
    point = new._replace(step=old.step) if is_steady else old._replace(params=new.params)
    return jax.tree.map(partial(_blend, moves), moved, run._replace(state=run.state._replace(point=point)))


def _blend(moves: Array, new: Array, old: Array) -> Array:
    """A select whose second choice is a sum, which is `old` wherever it is chosen.

    JAX 0.10 compiles a plain select in place to a masked store, which doubles a small step's time on AMD's AVX2.
    """
    if new is old:
        return old
    return lax.select(moves, new, old + moves.astype(old.dtype) if jnp.issubdtype(old.dtype, jnp.number) else old)
