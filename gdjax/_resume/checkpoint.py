"""Taking the checkpoints of a call."""

from collections.abc import Callable

import jax
import numpy as np

from gdjax._descent.problem import Problem
from gdjax._descent.response import Responses
from gdjax._descent.run import Run
from gdjax._engine.batch import in_lane_order
from gdjax._engine.prune import Halving
from gdjax._engine.scheduler import Scheduler
from gdjax._inputs.axes import Grid
from gdjax._results.pieces import CallRecord, Checkpoint, Piece
from gdjax._resume import call_record
from gdjax._resume.states import fields_of
from gdjax._tracing.program import programs_in
from gdjax._tracing.trees import Swept, partition


class Keeper:
    def __init__(self, scheduler: Scheduler, prune: Halving | None) -> None:
        self.scheduler, self.prune = scheduler, prune
        self.calls = call_record.describe(scheduler.job, scheduler.machine.platform)
        self.values = call_record.values(scheduler.job)

    def capture(self) -> Callable[[], Checkpoint]:
        """Fetch the states, which on a CPU copies nothing. The function that is returned puts them in order."""
        scheduler, values, prune = self.scheduler, self.values, self.prune
        groups = [
            scheduler.gather("states", [(batch.lanes, batch.fetch(batch.current)) for batch in group.batches])
            for group in scheduler.groups
        ]
        has_cut = prune and max(run.step.max(initial=0) for parts in groups for _, run in parts) >= prune.first
        more: CallRecord = {"prune": prune.describe() if prune and has_cut else ""}
        if scheduler.feed:
            more["items"] = np.array(scheduler.feed.first_digests[:])
        calls = [call | more for call in self.calls]
        responders = [_responder(problem, scheduler.job.grid) for problem in scheduler.job.problems]

        def piece(call: CallRecord, parts: list[tuple[np.ndarray, Run]], respond: _Responder) -> Piece:
            runs, run = in_lane_order(parts)
            return Piece(call=call, runs=runs, values=values(runs), state=fields_of(run), responses=respond(runs, run))

        return lambda: Checkpoint(pieces=list(map(piece, calls, groups, responders)), is_part=False)


_Responder = Callable[[np.ndarray, Run], Responses]


def _responder(problem: Problem, grid: Grid) -> _Responder:
    """It holds none of the data. A line search would need that, and plain descent at fixed rates has no program."""
    optimizer, loss_type = problem.optimizer, problem.objective.loss.outputs[0].dtype
    is_probed = programs_in(optimizer) and not optimizer.traits.searches
    movers = optimizer if is_probed else None, problem.objective.projection
    (swept, shared), structure = partition(movers, lambda leaf: isinstance(leaf, Swept), lambda _: True)
    x64 = jax.enable_x64.value

    def respond(lanes: np.ndarray, run: Run) -> Responses:
        with jax.enable_x64(x64):
            by_run = grid.by_lane(swept, lanes), run.state.point.params, run.state.opt_state, run.step
        return Responses(by_run, shared, structure, loss_type, x64)

    return respond
