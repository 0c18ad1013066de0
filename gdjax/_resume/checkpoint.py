"""Taking the checkpoints of a call."""

import collections
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import cast

import jax
import numpy as np

from gdjax._build.job import Job
from gdjax._build.pruning import Halving
from gdjax._engine.batch import in_lane_order
from gdjax._engine.part import Part
from gdjax._inputs.axes import Grid
from gdjax._results.pieces import CallRecord, Checkpoint, Piece
from gdjax._resume import call_record
from gdjax._solver.problem import Problem
from gdjax._solver.response import Responses
from gdjax._tracing.program import programs_in
from gdjax._tracing.trees import Swept, partition


class Keeper:
    def __init__(self, job: Job, platform: str, prune: Halving | None) -> None:
        self.job, self.prune = job, prune
        self.calls = call_record.describe(job, platform)
        self.values = call_record.values(job)
        self.responders = [Responder(solver.problem, job.grid) for solver in job.solvers]

    def capture(self, parts: list[Part]) -> Callable[[], Checkpoint]:
        """The function that is returned puts the states in order, and holds none of the call's data."""
        values, responders, prune = self.values, self.responders, self.prune
        has_cut = prune and max(part.step.max() for part in parts) >= prune.first
        calls = [call | {"prune": prune.describe() if prune and has_cut else ""} for call in self.calls]
        kinds: dict[Hashable, list[Part]] = collections.defaultdict(list)
        for part in parts:  # A large part is a piece by itself, so that it is not copied.
            kind = part.solver, *part.state, self.job.loader_of(part.lanes[:1])[0]
            kinds[part if part.is_large else kind].append(part)

        def piece(alike: list[Part]) -> Piece:
            first = alike[0]
            is_in_order = len(alike) == 1 and np.all(np.diff(first.lanes) > 0)
            pairs = [(part.lanes, part.state) for part in alike]
            runs, state = pairs[0] if is_in_order else in_lane_order(pairs)
            items = [part.items for part in alike if part.items is not None]
            call: CallRecord = calls[first.solver] | ({"items": max(items, key=len)} if items else {})
            responses = responders[first.solver](replace(first, lanes=runs, state=state))
            saved = cast(dict[str, list[np.ndarray]], state)
            return Piece(call=call, runs=runs, values=values(runs), state=saved, responses=responses)

        return lambda: Checkpoint(pieces=list(map(piece, kinds.values())), is_part=False)


class Responder:
    """Probes an optimizer and a projection. A line search would need the data, and plain descent has no program."""

    def __init__(self, problem: Problem, grid: Grid) -> None:
        optimizer, self._loss_type = problem.optimizer, problem.objective.loss.outputs[0].dtype
        is_probed = programs_in(optimizer) and not optimizer.traits.searches
        movers = optimizer if is_probed else None, problem.objective.projection
        (self._swept, self._shared), self._movers = partition(movers, lambda x: isinstance(x, Swept), lambda _: True)
        self._grid, self._x64 = grid, jax.enable_x64.value

    def __call__(self, part: Part) -> Responses | np.ndarray:
        """A large model gets no probes, which would take as long as compiling its step."""
        if part.is_large or not part.has_params:
            return np.zeros((len(part.lanes), 2, 0, 2))
        with jax.enable_x64(self._x64):
            swept = self._grid.by_lane(self._swept, part.lanes)
        by_run = swept, part.state["params"], part.state["optimizer"], part.state["step"][0]
        return Responses(by_run, self._shared, self._movers, self._loss_type, self._x64)
