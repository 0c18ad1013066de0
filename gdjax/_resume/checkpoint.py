"""Taking the checkpoints of a call."""

import collections
import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import numpy as np

from gdjax._build.job import Job
from gdjax._build.pruning import Halving
from gdjax._engine.batch import in_lane_order
from gdjax._engine.part import Part
from gdjax._inputs.axes import Grid
from gdjax._results.outcome import Later
from gdjax._results.pieces import CallRecord, Checkpoint, Piece, Values
from gdjax._resume import call_record
from gdjax._solver.problem import Problem
from gdjax._solver.response import Responses
from gdjax._tracing.program import programs_in
from gdjax._tracing.trees import Swept, byte_count, is_array, is_key, map_arrays, partition

_SMALL_DATA = 2**16  # Copying so many bytes is quicker than describing a call, which most results never need.


class _Description(NamedTuple):
    calls: list[CallRecord]  # One for each optimizer.
    values: Callable[[np.ndarray], Values]  # For some lanes.


class Keeper:
    def __init__(self, job: Job, platform: str, prune: Halving | None) -> None:
        self.job, self.prune = job, prune
        self.responders = [Responder(solver.problem, job.grid) for solver in job.solvers]
        given = job.solvers, job.arguments
        arrays = [leaf for leaf in jax.tree.leaves(given) if is_array(leaf) and not isinstance(leaf, Swept)]
        if is_small := byte_count(arrays) <= _SMALL_DATA and job.problem.objective.window is None:
            solvers, arguments = map_arrays(_copy, given)  # The user may edit or delete an array after the call.
            job = replace(job, solvers=solvers, arguments=arguments, solvers_for=lambda _: [], trunk=None)
        self._description = Later(functools.partial(_describe, job, platform, jax.enable_x64.value))
        if not is_small:
            self._description.get()

    @property
    def calls(self) -> list[CallRecord]:
        return self._description.get().calls

    def values(self, lanes: np.ndarray) -> Values:
        return self._description.get().values(lanes)

    def capture(self, parts: list[Part]) -> Callable[[], Checkpoint]:
        """The function that is returned puts the states in order, and holds none of the call's large data."""
        description, responders, prune = self._description, self.responders, self.prune
        layouts = self.job.opt_layouts
        has_cut = prune and max(part.step.max() for part in parts) >= prune.first
        cuts: CallRecord = {"prune": prune.describe() if prune and has_cut else ""}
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
            calls, values = description.get()
            call = calls[first.solver] | cuts | ({"items": max(items, key=len)} if items else {})
            responses = responders[first.solver](replace(first, lanes=runs, state=state))
            saved = cast(dict[str, list[np.ndarray]], state)
            piece = Piece(call=call, runs=runs, values=values(runs), state=saved, responses=responses)
            return piece | {"opt_structure": layouts[first.solver].structure}

        return lambda: Checkpoint(pieces=list(map(piece, kinds.values())), is_part=False)


def _describe(job: Job, platform: str, x64: bool) -> _Description:
    with jax.enable_x64(x64):
        return _Description(call_record.describe(job, platform), call_record.values(job))


def _copy(leaf: jax.Array) -> object:
    return leaf if isinstance(leaf, Swept | np.generic) or is_key(leaf) else np.array(leaf)


class Responder:
    """Probes an optimizer and a projection. A line search would need the data, and plain descent has no program."""

    def __init__(self, problem: Problem, grid: Grid) -> None:
        optimizer, self._loss_type = problem.optimizer, problem.objective.loss.outputs[0].dtype
        is_probed = programs_in(optimizer) and not optimizer.traits.evaluates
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
