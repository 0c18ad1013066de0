"""The runs in flight: advance the live ones by a chunk of steps, close the gaps that ended ones left, and sync."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from gdjax._engine.batch import Batch, concatenate, take
from gdjax._engine.chunks import ChunkSizer
from gdjax._engine.feed import Feed
from gdjax._engine.group import Group, Rows, showing
from gdjax._engine.items import Items, Reports
from gdjax._engine.monitor import Monitor
from gdjax._engine.part import Part
from gdjax._engine.rows import RowBuffer
from gdjax._engine.workers import Workers
from gdjax._inputs.checks import as_leaf
from gdjax._lowering.tiling import Stage
from gdjax._solver.solver import Solver
from gdjax._solver.status import Cause

T = TypeVar("T")

_REVIEW_SECONDS = 0.05


class Turn:
    """Runs that hold their state on the devices, and read one stream together. All processes take it in step."""

    def __init__(
        self, groups: list[Group], workers: Workers, monitor: Monitor, rows: RowBuffer, feed: Feed | None
    ) -> None:
        self.groups, self.workers, self.monitor, self.rows = groups, workers, monitor, rows
        self.job, self.peers = groups[0].job, groups[0].machine.peers
        self.items = None if feed is None else Items(feed, groups, monitor, self.peers)
        self.has_run_dry = self._has_compiled_report = False
        self._sizers = {group: ChunkSizer(group) for group in groups}
        self._next_review = 0.0

    @property
    def batches(self) -> list[Batch]:
        return [batch for group in self.groups for batch in group.batches]

    def begin(self, lanes: np.ndarray, saved: list[Part]) -> None:
        """Start the lanes, and then give those that are among the `saved` their states."""
        was_saved = np.concatenate([np.zeros(0, int), *(part.lanes for part in saved)])
        if self.job.trunk is not None and self.job.trunk.runs.logs is not None:  # The trunk's last row is the first.
            was_saved = lanes
        for group in self.groups:
            group.deal(lanes[self.job.solver_of(lanes) == group.index])
            self.workers.compile_ahead(group, group.first_stages)
            for owners, rows in filter(None, self.workers.run(group, "begin", group.begin)):
                self._keep_rows(group, take((owners, rows), np.flatnonzero(~np.isin(owners, was_saved))))
        self.load(saved)

    def load(self, saved: list[Part]) -> None:
        for group in self.groups:
            own = [part for part in saved if part.solver == group.index]
            group.load(own)
            if any(part.is_stale for part in own):
                self.workers.run(group, "remeasure", functools.partial(group.revise, "remeasure"))

    def close(self) -> None:
        for group in self.groups:
            group.batches = []

    def descend(self, until: int, on_chunk: Callable[[bool], Cause]) -> Cause:
        """Take the live lanes to step `until`. Returns what ended the call before that, if anything did.

        `on_chunk(is_over)` follows each chunk, and may give a reason to stop.
        """
        chunk_end, cause, has_advanced = 0, Cause.RUNNING, False
        while True:
            # A lane that waited for its review would fall behind the items of a stream.
            self._review(is_urgent=bool(self.items) or all(batch.clock >= chunk_end for batch in self.batches))
            now = self._now()
            if has_advanced:
                cause = on_chunk(now == self.job.max_steps)
            if now >= until:
                return Cause.RUNNING
            cause = self.monitor.cause() or cause or (self.items.fetch(now) if self.items else Cause.RUNNING)
            if cause := self.peers.agreed(cause):
                self.has_run_dry = cause == Cause.END_OF_STREAM
                return Cause.RUNNING if self.has_run_dry else cause
            chunk_end, has_advanced = self.items.limit(now, until) if self.items else until, True
            self._advance(now, chunk_end)
            self._compile_report()

    def take_first_step(self) -> None:
        now = self._now()
        if now < self.job.max_steps and (self.items is None or not self.items.fetch(now)):
            self._advance(now, now + 1)

    def scores(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The live lanes of all processes, and what they are ranked by at `step`."""
        is_known = self.groups[0].solver.cadence.knows_score

        def of_batch(group: Group, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
            scores = (batch.loss if is_known else group.score(batch))[batch.live].astype(float)
            return batch.lanes[batch.live], np.where(np.isnan(scores), np.finfo(float).max, scores)

        found = [(np.zeros(0, int), np.zeros(0))]
        with self.items.ranking(step) if self.items else contextlib.nullcontext():
            for group in self.groups:
                work = functools.partial(of_batch, group)
                mine = self.workers.run(group, "advance" if is_known else "score", work, lambda b: b.busy_tiles > 0)
                found += self._gather(group, "scores", [found[0], *mine])
        return concatenate(found)

    def causes(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The lanes of all processes, with their causes."""
        return [x for g in self.groups for x in self._gather(g, "causes", [(b.lanes, b.cause) for b in g.batches])]

    def is_over(self) -> bool:
        return self.has_run_dry or self._now() == self.job.max_steps

    def drop_lost_batches(self) -> bool:
        count = len(self.batches)
        for group in self.groups:
            group.batches = [batch for batch in group.batches if batch.has_state]
        self.groups[:] = [group for group in self.groups if group.batches]
        return len(self.batches) < count

    def end(self, is_ended: np.ndarray, cause: Cause) -> None:
        """`is_ended` has an entry for each lane of the grid."""
        for batch in self.batches:
            batch.set_cause(np.where(is_ended[batch.lanes], np.int32(cause), batch.cause))

    def parts(self, stage: Stage | None = "finish", with_states: bool = True) -> list[Part]:
        """The runs of all processes, with the reports that `stage` gives. On a CPU, their states are not copied."""
        reports = {int(lanes[0]): report for lanes, report in (self._reports(stage) if stage else ())}
        items = np.array(self.items.feed.first_digests[:]) if self.items else None
        found = []
        for group in self.groups:
            mine = [(b.lanes, (b.fields(with_states), reports.get(int(b.lanes[0])))) for b in group.batches]
            found += [Part(lanes, *rows, items, group.index) for lanes, rows in self._gather(group, "parts", mine)]
        return [_dried(part, self.job.max_steps) for part in found] if self.has_run_dry else found

    def rechecked(self, pass_length: int | None) -> list[Part]:
        """The runs with no loss taken from their states. `pass_length` replaces the call's own."""

        def shortened(group: Group) -> Solver:
            problem = group.solver.problem
            objective = problem.objective.within(pass_length or problem.objective.pass_length)
            return group.solver.with_problem(replace(problem, objective=objective))

        with contextlib.nullcontext() if self.items else showing(self.groups, shortened):
            return self.parts("recheck")

    def _compile_report(self) -> None:
        """Once the first steps are taken, it is compiled beside the next."""
        if self._has_compiled_report:
            return
        self._has_compiled_report = True
        with self.items.judging([self.items.feed.first]) if self.items else contextlib.nullcontext():
            for group in self.groups:
                self.workers.compile_ahead(group, ["finish"])

    def _reports(self, stage: Stage) -> Reports:
        def finish() -> Reports:
            return [x for g in self.groups for x in self.workers.run(g, stage, functools.partial(g.finish, stage))]

        if self.items is None or stage == "salvage":
            return finish()
        # The step that the runs have come to is that of the live lanes, or if there are none, the last one taken.
        last = max(self.peers.numbers("last", max(int(batch.step.max()) for batch in self.batches)))
        return self.items.reports(min(self._now(), last), finish)

    def _advance(self, now: int, until: int) -> None:
        """One chunk for all live lanes. `now` is the step of the last of them, and none passes step `until`."""

        def is_due(batch: Batch) -> bool:
            return batch.clock < until

        def work(group: Group, length: int, batch: Batch) -> None:
            if not self.monitor.cause() and (rows := group.advance(batch, until, length)):
                new_rows.append((group, rows))

        new_rows: list[tuple[Group, Rows]] = []
        groups = [group for group in self.groups if any(map(is_due, group.batches))]
        length = min((self._sizers[group].length(now) for group in groups), default=0)
        try:
            for group in groups:
                group.compact(length)
                self.workers.run(group, "advance", functools.partial(work, group, length), is_due)
        finally:
            for group, rows in new_rows:
                self._keep_rows(group, rows)

    def _keep_rows(self, group: Group, rows: Rows) -> None:
        self.rows.append(*take(rows, np.arange(0)) if group.is_spare else rows)

    def _gather(self, group: Group, name: str, mine: list[tuple[np.ndarray, T]]) -> list[tuple[np.ndarray, T]]:
        """All processes' pairs of lanes and trees with a row for each."""
        if self.peers.count == 1:
            return mine
        own = take(concatenate(mine), np.arange(0)) if group.is_spare else concatenate(mine)
        return [pair for pair in self.peers.trees(name, own) if len(pair[0])]

    def _now(self) -> int:
        """The step of the live lane that is furthest behind, or `max_steps` if there is none."""
        return min(self.peers.numbers("clock", min([self.job.max_steps, *(batch.clock for batch in self.batches)])))

    def _review(self, is_urgent: bool) -> None:
        """Check the lanes that are pending. They wait a little for each other, since a review takes whole tiles."""
        pending = sum(np.count_nonzero(batch.cause >= Cause.PENDING.value) for batch in self.batches)
        # If most lanes wait, those that are to go on had better join the rest than run in chunks of their own.
        is_crowded = pending > 4 * sum(np.count_nonzero(batch.live) for batch in self.batches)
        if not (is_urgent or is_crowded or time.monotonic() >= self._next_review):
            return
        for group in self.groups:
            for stage in group.reviews:
                work = functools.partial(group.revise, stage)
                self.workers.run(group, stage, work, lambda batch: batch.cause.max() >= Cause.PENDING)
        self._next_review = time.monotonic() + _REVIEW_SECONDS


def _dried(part: Part, max_steps: int) -> Part:
    """The runs that were still going when their stream ended. Their states go on with a longer one."""
    if part.report is None:
        return part
    is_dry = (part.report.cause == Cause.RUNNING) & (part.step < max_steps)
    cause = np.where(is_dry, np.int32(Cause.END_OF_STREAM), part.report.cause)
    return replace(part, report=part.report._replace(cause=as_leaf(cause)))
