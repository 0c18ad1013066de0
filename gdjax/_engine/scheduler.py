"""Which runs are in flight when. Small runs are all in flight at once, and large ones go in turn."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gdjax._build.job import Job
from gdjax._build.pruning import Halving
from gdjax._engine import keeping, limits
from gdjax._engine.batch import concatenate, take
from gdjax._engine.feed import Feeds
from gdjax._engine.group import Group
from gdjax._engine.machine import Machine
from gdjax._engine.monitor import Monitor, Summary
from gdjax._engine.part import Part, has_work
from gdjax._engine.rows import RowBuffer
from gdjax._engine.turn import Turn
from gdjax._engine.workers import Workers
from gdjax._lowering.tiling import Stage
from gdjax._solver.history import History
from gdjax._solver.status import HAS_FAILED, Cause


class Policy(NamedTuple):
    prune: Halving | None
    keep_params: int | None
    has_file: bool  # Whether runs that are not in flight can wait in a checkpoint.


class Scheduler:
    """One call's runs. Each has not begun, is in the open `turn`, or waits among the `parts`."""

    def __init__(self, job: Job, machine: Machine, monitor: Monitor, feeds: Feeds | None, policy: Policy) -> None:
        self.job, self.machine, self.monitor, self.feeds, self.policy = job, machine, monitor, feeds, policy
        can_restart = feeds is None or feeds.loader.can_restart
        self.groups = [Group(job, index, machine, can_restart, policy.has_file) for index in range(len(job.solvers))]
        self._check_memory()
        self.goes_in_turn = any(group.turn_size < group.size for group in self.groups)
        self.goes_in_turn |= bool(job.arguments.loader_args) and bool(job.loader_of(np.arange(job.grid.size)).any())
        self.parts: list[Part] = []
        self.turn: Turn | None = None
        self.rows = RowBuffer()
        self.store: Callable[[Part], Part] = lambda part: part  # It may move a part's arrays to a file.
        self._workers = Workers(machine.workers)

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.close()

    @property
    def has_begun(self) -> bool:
        """Whether there is any run to report on."""
        return self.turn is not None or any(part.report is not None for part in self.parts)

    def descend(self) -> Cause:
        """Run to the end. Returns what ended the runs that had steps left."""
        for until in self._cuts():
            if cause := self._in_turns(until) if self.goes_in_turn else self._all_at_once(until):
                return cause
        return Cause.BUDGET

    def drop_lost_runs(self) -> bool:
        """A step that fails takes its batch's state with it. Those runs then count as not begun. Were there any?"""
        if self.turn is None or not self.turn.drop_lost_batches():
            return False
        self.turn = self.turn if self.turn.groups else None
        return True

    def all_parts(self, stage: Stage | None = "finish", with_states: bool = True) -> list[Part]:
        """The runs that have begun. Those in flight get the report that `stage` gives."""
        parts = [] if self.turn is None else self.turn.parts(stage, with_states)
        if not with_states:
            return self.parts + parts
        return self._trimmed(self.parts + [part.slimmed(self.job.max_steps) for part in parts])

    def history(self) -> tuple[np.ndarray, History] | None:
        """The rows of all processes, and the lane of each."""
        peers, mine = self.machine.peers, self.rows.contents()
        if peers.count == 1 or mine is None:
            return mine
        lanes, rows = concatenate(peers.trees("rows", mine))
        return take((lanes, rows), np.argsort(rows.step, kind="stable"))  # A run may have changed processes.

    @contextlib.contextmanager
    def trial(self, lanes: np.ndarray) -> Iterator[Turn]:
        """A turn of some lanes from their start, which leaves no trace."""
        turn = self._turn_for(lanes, RowBuffer())
        turn.begin(lanes, [])
        yield turn
        turn.close()

    def _all_at_once(self, until: int) -> Cause:
        """Take the runs to step `until`, and prune them there. Returns what ended the call, if anything did."""
        if not len(lanes := self._due_lanes()):
            return Cause.BUDGET
        turn = self.turn or self._open(lanes)
        if cause := turn.descend(until, functools.partial(self._on_chunk, True)):
            return cause
        if turn.is_over():
            return Cause.BUDGET
        self._cut([turn.scores(until)])
        return Cause.RUNNING

    def _in_turns(self, until: int) -> Cause:
        """The same for runs that go in turn."""
        turns, scores = self._turns(), []
        for lanes in turns:
            if self.has_begun and (cause := self.machine.peers.agreed(self.monitor.cause())):
                return cause
            turn, is_last = self._open(lanes), until == self.job.max_steps and lanes is turns[-1]
            if cause := turn.descend(until, functools.partial(self._on_chunk, is_last)):
                return cause
            if not turn.is_over():
                scores.append(turn.scores(until))
            self._close(turn)
        self._cut(scores)
        return Cause.RUNNING

    def _open(self, lanes: np.ndarray) -> Turn:
        is_due = np.zeros(self.job.grid.size, bool)
        is_due[lanes] = True
        saved = [own for part in self.parts for own in part.only(is_due[part.lanes])]
        are_all_saved = sum(len(part.lanes) for part in saved) == len(lanes)
        first_step = min(int(part.step.min()) for part in saved) if are_all_saved else 0
        turn = self._turn_for(lanes, self.rows, first_step)
        turn.begin(lanes, saved)
        self.parts, self.turn = [rest for part in self.parts for rest in part.only(~is_due[part.lanes])], turn
        return turn

    def _turn_for(self, lanes: np.ndarray, rows: RowBuffer, first_step: int = 0) -> Turn:
        groups = [self.groups[index] for index in np.flatnonzero(np.bincount(self.job.solver_of(lanes)))]
        feed = self.feeds.at(self.job, int(lanes[0]), first_step, self.monitor.patience()) if self.feeds else None
        return Turn(groups, self._workers, self.monitor, rows, feed)

    def _close(self, turn: Turn) -> None:
        parts = self.all_parts()
        turn.close()
        self.parts, self.turn = list(map(self.store, parts)), None

    def _due_lanes(self) -> np.ndarray:
        """Those that have steps left to take, or have not been evaluated."""
        is_due = np.ones(self.job.grid.size, bool)
        for part in self.parts:
            is_due[part.lanes] = part.is_live(self.job.max_steps) | (part.report is None)
        return np.flatnonzero(is_due)

    def _turns(self) -> list[np.ndarray]:
        """The lanes that are due, in the groups that go together."""
        job, lanes = self.job, self._due_lanes()
        # The seeds of a setting follow each other, so that `keep_params` soon knows whether they are among the best.
        lanes = lanes[np.argsort(job.grid.without_seeds(lanes), kind="stable")]
        kinds, turns = job.loader_of(lanes) * len(self.groups) + job.solver_of(lanes), []
        for kind in np.unique(kinds):
            places, size = np.flatnonzero(kinds == kind), self.groups[kind % len(self.groups)].turn_size
            turns += np.split(places, range(size, len(places), size))
        return [np.sort(lanes[places]) for places in sorted(turns, key=lambda places: places[0])]

    def _cuts(self) -> Iterator[int]:
        """The steps at which runs are pruned, and then the last. A cut that was made before a resume is left out."""
        prune, max_steps = self.policy.prune, self.job.max_steps
        furthest = max((int(part.step.max()) for part in self.parts), default=0)
        was_cut = any(np.any((part.step == furthest) & (part.cause == Cause.PRUNED)) for part in self.parts)
        step = furthest if was_cut else furthest - 1
        if self.job.trunk is not None:
            step = max(step, int(self.job.trunk.runs.columns.steps.max()))
        while prune and (step := prune.next_cut(step)) < max_steps:
            yield step
        yield max_steps

    def _cut(self, scored: list[tuple[np.ndarray, np.ndarray]]) -> None:
        """A run that failed counts against its setting, and one that converged earlier has no score at this step."""
        if not scored or (prune := self.policy.prune) is None:
            return
        grid, (lanes, scores) = self.job.grid, concatenate(scored)
        progress = [(part.lanes, part.cause) for part in self.parts] + (self.turn.causes() if self.turn else [])
        failed = np.concatenate([own[HAS_FAILED[cause]] for own, cause in progress])
        lanes, scores = np.concatenate([lanes, failed]), np.concatenate([scores, np.full(len(failed), np.inf)])
        if not len(lanes):
            return
        is_loser, order = np.zeros(grid.size, bool), np.argsort(lanes)
        is_loser[lanes[order]] = prune.losers(scores[order], grid.without_seeds(lanes[order]))
        self.parts = self._trimmed([part.ended_if(is_loser[part.lanes], Cause.PRUNED) for part in self.parts])
        if self.turn:
            self.turn.end(is_loser, Cause.PRUNED)

    def _trimmed(self, parts: list[Part]) -> list[Part]:
        return parts if self.policy.keep_params is None else keeping.only_best(self.job, parts, self.policy.keep_params)

    def _on_chunk(self, is_last_turn: bool, is_over: bool) -> Cause:
        self.monitor.sync(self._summary, is_last=is_last_turn and is_over)
        return Cause.MEMORY if self.rows.bytes and self.rows.bytes > limits.history_bytes() else Cause.RUNNING

    def _summary(self) -> Summary:
        """Of this process's lanes. Where runs go in turn, the step is the mean over all."""
        assert self.turn is not None
        job, sign = self.job, self.job.problem.objective.sign
        found = [(batch.cause, batch.step, batch.loss.astype(float)) for batch in self.turn.batches]
        reported = [(part, part.report) for part in self.parts if part.report is not None]
        found += [(part.cause, part.step, sign * np.asarray(report.loss, float)) for part, report in reported]
        cause, step, loss = concatenate(found)
        is_live = has_work(cause, step, job.max_steps)
        best = sign * loss[~HAS_FAILED[cause]].min(initial=np.inf)
        if not self.goes_in_turn:
            return Summary(int(step.min(where=is_live, initial=step.max())), int(np.sum(~is_live)), len(cause), best)
        mean_step = int(np.where(is_live, step, job.max_steps).sum(dtype=np.int64)) // job.grid.size
        return Summary(mean_step, int(np.sum(~is_live)), job.grid.size, best)

    def _check_memory(self) -> None:
        job, policy, recorder = self.job, self.policy, self.job.problem.recorder
        demand = max(group.demand for group in self.groups)
        limits.check_grid(job.grid.shape, demand, policy.keep_params, policy.has_file)
        if recorder and job.problem.rule is None:  # With a rule, the budget says nothing of the steps to come.
            rows = job.grid.size * (job.max_steps // recorder.every + 2)
            limits.check_history(rows * (self.groups[0].programs.profile.row_bytes + 8))
