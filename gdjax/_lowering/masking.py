"""A step that leaves a lane as it is unless the lane moves. Lanes of a tile end at different steps."""

from jax import Array

from gdjax._descent import guarded
from gdjax._descent.problem import Problem
from gdjax._descent.run import Run
from gdjax._tracing.trees import Leaves, node, select


@node
class _Masked(Problem):
    moves: Array

    def apply_updates(self, params: Leaves, updates: Leaves) -> Leaves:
        return select(self.moves, Problem.apply_updates(self, params, updates), params)


def step(
    problem: Problem, run: Run, moves: Array, now: Array | None = None, counters: dict[int, Array] | None = None
) -> Run:
    """Lanes that share a clock get it as `now`, and `counters` for those places of the optimizer's state."""
    opt_state = [(counters or {}).get(index, leaf) for index, leaf in enumerate(run.state.opt_state)]
    masked = _Masked(problem.objective, problem.optimizer, problem.rule, problem.recorder, problem.keep_best, moves)
    state = run.state._replace(
        point=run.state.point._replace(step=run.step if now is None else now), opt_state=opt_state
    )
    moved = guarded.step(masked, run._replace(state=state))
    # The parameters are masked already. Without noise or state, so are the loss and the gradient that follow from them.
    new, old = moved.state.point, run.state.point
    is_steady = not (problem.objective.streams or old.model_state)
    point = new._replace(step=old.step) if is_steady else old._replace(params=new.params)
    return select(moves, moved, run._replace(state=run.state._replace(point=point)))
