"""The host's loop: advance all live lanes by a chunk of steps, close the gaps that ended lanes left, and sync."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import TypeVar

import jax
import numpy as np

from gdjax._descent.history import Log
from gdjax._descent.problem import Problem
from gdjax._descent.report import Report
from gdjax._descent.status import HAS_FAILED, STATUS_OF, Cause, Status
from gdjax._engine import limits
from gdjax._engine.batch import Batch, concatenate, in_lane_order, take
from gdjax._engine.chunks import ChunkSizer
from gdjax._engine.feed import Feed
from gdjax._engine.group import Group, Rows
from gdjax._engine.job import Job
from gdjax._engine.machine import Machine
from gdjax._engine.monitor import Monitor, Summary
from gdjax._engine.prune import Halving
from gdjax._engine.rows import RowBuffer
from gdjax._inputs import digest
from gdjax._inputs.checks import as_leaf
from gdjax._inputs.data import Window
from gdjax._inputs.loaders import Item, kind_of, stacked
from gdjax._lowering.tiling import Stage

T = TypeVar("T")

_REVIEW_SECONDS = 0.05


class Scheduler:
    """One call's lanes, and the threads that work on them. Use it in a `with` block."""

    def __init__(self, job: Job, machine: Machine, monitor: Monitor, feed: Feed | None) -> None:
        self.job, self.machine, self.monitor, self.feed = job, machine, monitor, feed
        self._window_end = 0  # The step at which the items end that the groups have been shown.
        self.groups = [Group(job, index, machine) for index in range(len(job.problems))]
        self.peers, self.is_own = machine.peers, np.zeros(job.grid.size, bool)
        limits.check_grid(job.grid.shape, max(group.run_bytes for group in self.groups))
        for group in self.groups:
            self.is_own[group.lanes] = True
        problem = job.problems[0]
        if problem.recorder and problem.rule is None:  # With a rule, the budget says nothing of the steps to come.
            rows = job.grid.size * (job.max_steps // problem.recorder.every + 2)
            limits.check_history(rows * (self.groups[0].programs.profile.row_bytes + 8))
        self.rows, self._next_review = RowBuffer(), 0.0
        self._pool = ThreadPoolExecutor(machine.workers, "gdjax")
        self._compilers = ThreadPoolExecutor(limits.cores(), "gdjax")
        self._sizers = {group: ChunkSizer(group) for group in self.groups}

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._compilers.shutdown()  # Later calls wait for these compilations too, so none is cancelled.

    @property
    def batches(self) -> list[Batch]:
        return [batch for group in self.groups for batch in group.batches]

    def begin(self) -> None:
        for group in self.groups:
            group.deal()
            later: list[Stage] = [*([] if group.problem.has_minibatches else group.first_review), "advance"]
            group.compile("begin", group.batches, self._compilers, later if self.feed else [*later, "finish"])
            for rows in filter(None, self.run(group, "begin", group.begin)):
                self.rows.append(*rows)

    def descend(self, prune: Halving | None) -> Cause:
        """Run to the end. Returns what ended the lanes that were still running."""
        max_steps, until, has_advanced = self.job.max_steps, 0, False
        while True:
            # A lane that waited for its review would fall behind the items of a stream.
            self._review(is_urgent=bool(self.feed) or all(batch.clock >= until for batch in self.batches))
            now = self._now()
            if has_advanced:
                self.monitor.sync(self._summary, is_last=now == max_steps)
            if now == max_steps:
                return Cause.BUDGET
            cause = self.monitor.cause() or self._history_is_full() or self._fetch(now)
            if cause := Cause(max(self.peers.numbers("cause", cause))):
                return cause
            has_advanced = not (prune and prune.next_cut(now - 1) == now and self._cut(prune, now))
            if has_advanced := has_advanced and not self._fetch(now):
                until = min(prune.next_cut(now), max_steps) if prune else max_steps
                self.advance(now, self._within_window(self.feed, now, until) if self.feed else until)

    def take_first_step(self) -> None:
        if not self._fetch(0):
            self.advance(0, 1)

    def skip_used_items(self) -> None:
        """That does not count towards the time limit, or a job might never get further. A loader that blocks does."""
        assert self.feed is not None
        feed, monitor = self.feed, self.monitor
        started = last_time = time.monotonic()
        last_read = feed.read

        def gives_up() -> bool:
            nonlocal last_time, last_read
            if feed.read > last_read:
                last_time, last_read = time.monotonic(), feed.read
            return monitor.was_interrupted or time.monotonic() > last_time + max(monitor.time_limit, 1)

        with monitor.keeping_errors():
            feed.reach(max(self._judged_step() - 1, 0), gives_up)
        monitor.extend((last_time if gives_up() else time.monotonic()) - started)
        self._window_end = 0

    def advance(self, now: int, until: int) -> None:
        """One chunk for all live lanes. `now` is the step of the last of them, and none passes step `until`."""

        def is_due(batch: Batch) -> bool:
            return batch.clock < until

        def work(group: Group, length: int, batch: Batch) -> None:
            if not self.monitor.cause() and (rows := group.advance(batch, until, length)):
                new_rows.append(rows)

        new_rows: list[Rows] = []
        groups = [group for group in self.groups if any(map(is_due, group.batches))]
        length = min((self._sizers[group].length(now) for group in groups), default=0)
        for group in groups:
            group.compact(length)
            self.run(group, "advance", functools.partial(work, group, length), is_due)
        for rows in new_rows:
            self.rows.append(*rows)

    def report(self) -> tuple[Report, Log | None]:
        """The report on all lanes, in the grid's order, and their history."""
        return self._with_history(self._judge_on_items(self.feed) if self.feed else self._finish())

    def recheck(self, pass_length: int | None) -> Report:
        """The report with no loss taken from the states. `pass_length` replaces the call's own."""
        if self.feed:
            return self._judge_on_items(self.feed)

        def shortened(group: Group) -> Problem:
            objective = group.problem.objective
            return replace(group.problem, objective=objective.within(pass_length or objective.pass_length))

        with self._showing(shortened):
            return self._finish("recheck")

    def salvage(self) -> tuple[Report, Log | None]:
        """The same without calling the user's functions."""
        return self._with_history(self._finish("salvage"))

    def _with_history(self, report: Report) -> tuple[Report, Log | None]:
        if report.end is None:
            return report, None
        return report, Log(*concatenate(self.gather("rows", list(filter(None, [self.rows.contents()])))), report.end)

    def gather(self, name: str, parts: list[tuple[np.ndarray, T]]) -> list[tuple[np.ndarray, T]]:
        """All processes' pairs of lanes and trees with a row for each."""
        if self.peers.count == 1:
            return parts
        mine = concatenate(parts)
        return self.peers.trees(name, take(mine, np.flatnonzero(self.is_own[mine[0]])))

    def run(
        self, group: Group, stage: Stage, work: Callable[[Batch], T], is_due: Callable[[Batch], bool] = lambda _: True
    ) -> list[T]:
        """Do `work` on the group's due batches, in threads. If the device's memory runs out, try narrower batches."""
        while True:
            due = list(filter(is_due, group.batches))
            try:
                group.compile(stage, due, self._compilers)
                return self._in_threads(work, due)
            except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises the first only on a first call.
                if "RESOURCE_EXHAUSTED" not in str(error) or not group.narrow():
                    raise

    def _in_threads(self, work: Callable[[Batch], T], batches: list[Batch]) -> list[T]:
        """Each worker takes the next batch that is free. This thread is one of them, which saves waking another."""
        queue = iter(batches)

        def drain() -> list[T]:
            return [work(batch) for batch in queue]

        helpers = [self._pool.submit(drain) for _ in range(min(self.machine.workers, len(batches)) - 1)]
        try:
            results = drain()
        finally:
            collections.deque(queue, 0)  # After an error, the helpers take no further batch.
            wait(helpers)
        return results + [result for helper in helpers for result in helper.result()]

    def _finish(self, stage: Stage = "finish") -> Report:
        mine = [
            part for group in self.groups for part in self.run(group, stage, functools.partial(group.finish, stage))
        ]
        return in_lane_order(self.gather("report", mine))[1]

    def _judge_on_items(self, feed: Feed) -> Report:
        """An item is left out if a run has no finite loss on it at any point, not even at its start."""

        def on(items: list[Item]) -> tuple[Report, int]:
            with self._judging(feed, items):
                report = self._finish()
            return report, np.sum((STATUS_OF[report.cause] == Status.INVALID_START) | ~np.isfinite(report.loss))

        step = self._judged_step()
        items, bad_item = feed.judged(step, self.monitor.cause), np.array(0)
        report, lost = on(list(items.values()))
        if lost:
            fewest, counts = on([feed.first])[1], {number: on([item])[1] for number, item in items.items()}
            good = [item for number, item in items.items() if counts[number] <= fewest]
            report = on(good or [feed.first])[0]
            bad_item = np.where((counts.get(step, 0) > fewest) & (report.steps + 1 >= step), step, 0)
        evidence = {"bad_item": bad_item, "first_item": min(items), "batches": len(items)}
        by_lane = {key: as_leaf(np.full(len(report.steps), value, np.int32)) for key, value in evidence.items()}
        return report._replace(evidence=report.evidence | by_lane)

    def _judging(self, feed: Feed, items: list[Item]) -> contextlib.AbstractContextManager[None]:
        kinds = dict.fromkeys(map(kind_of, items))
        parts = [[item for item in items if kind_of(item) == kind] for kind in kinds]
        windows = [(Window.of(stacked(part, feed.most_judged), 0, len(part)), len(part)) for part in parts]
        return self._showing(lambda group: group.on_sample(windows))

    @contextlib.contextmanager
    def _showing(self, variant: Callable[[Group], Problem]) -> Iterator[None]:
        for group in self.groups:
            group.show(variant(group))
        try:
            yield
        finally:
            self._window_end = 0
            for group in self.groups:
                group.show(group.problem)

    def _judged_step(self) -> int:
        """The step that the runs have come to: that of the live lanes, or if there are none, the last one taken."""
        return min(self._now(), max(self.peers.numbers("last", max(int(batch.step.max()) for batch in self.batches))))

    def _now(self) -> int:
        """The step of the live lane that is furthest behind, or `max_steps` if there is none."""
        return min(self.peers.numbers("clock", min([self.job.max_steps, *(batch.clock for batch in self.batches)])))

    def _fetch(self, step: int) -> Cause:
        """Put the stream's item for `step` on the devices, or say why that cannot be done."""
        if self.feed is None or step < self._window_end:
            return Cause.RUNNING
        with self.monitor.keeping_errors():
            if self.feed.reach(step, self.monitor.cause):
                window, self._window_end = self.feed.window(step, self.monitor.cause)
                for group in self.groups:
                    group.show(group.on_window(window))
                return self.monitor.cause()
        return self.monitor.cause() or Cause.END_OF_STREAM

    def _within_window(self, feed: Feed, now: int, until: int) -> int:
        """The step up to which all processes have items, which must be the same ones."""
        until = min(until, *self.peers.numbers("window", self._window_end))
        if self.peers.count > 1 and feed.loader.same_items:
            first, *others = self.peers.trees("items", feed.digests(now, until))
            for rank, other in enumerate(others, 1):
                if first.shape != other.shape or not digest.agree(first, other):
                    raise ValueError(f"args differs between processes 0 and {rank}: stream the same items in all.")
        return until

    def _review(self, is_urgent: bool) -> None:
        """Check the lanes that are pending. They wait a little for each other, since a review takes whole tiles."""
        pending = sum(np.count_nonzero(batch.cause >= Cause.PENDING.value) for batch in self.batches)
        # If most lanes wait, those that are to go on had better join the rest than run in chunks of their own.
        is_crowded = pending > 4 * sum(np.count_nonzero(batch.live) for batch in self.batches)
        if not (is_urgent or is_crowded or time.monotonic() >= self._next_review):
            return
        for group in self.groups:
            stages: list[Stage] = [*group.first_review, "review"] if group.problem.is_reviewed else []
            for stage in stages:
                self.run(group, stage, functools.partial(group.review, stage), lambda b: b.cause.max() >= Cause.PENDING)
        self._next_review = time.monotonic() + _REVIEW_SECONDS

    def _cut(self, prune: Halving, now: int) -> bool:
        """Prune, unless that was done at this step before an interruption. Returns whether any lane ended."""
        is_past = (np.any((b.step > now) | ((b.step == now) & (b.cause == Cause.PRUNED))) for b in self.batches)
        if any(self.peers.numbers("cut", any(is_past))):
            return False

        problem, grid = self.job.problems[0], self.job.grid
        is_known = not (problem.has_minibatches or problem.is_monitored)  # The last batch's loss says too little.

        def live_scores(group: Group, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
            scores = (batch.loss if is_known else group.score(batch))[batch.live].astype(float)
            return batch.lanes[batch.live], np.where(np.isnan(scores), np.finfo(float).max, scores)

        # A run that failed counts against its setting, and one that converged earlier has no score at this step.
        failed = np.concatenate([batch.lanes[HAS_FAILED[batch.cause]] for batch in self.batches])
        mine = [(failed, np.full(len(failed), np.inf))]
        with contextlib.ExitStack() as stack:
            if self.feed:
                items = self.feed.judged(now, self.monitor.cause).values()
                stack.enter_context(self._judging(self.feed, list(filter(_is_finite, items)) or [self.feed.first]))
            for group in self.groups:
                stage: Stage = "advance" if is_known else "score"
                mine += self.run(group, stage, functools.partial(live_scores, group), lambda b: b.busy_tiles > 0)
        lanes, scores = in_lane_order(self.gather("scores", mine))
        is_loser = np.zeros(grid.size, bool)
        is_loser[lanes] = prune.losers(scores, grid.without_seeds(lanes))
        for batch in self.batches:
            batch.set_cause(np.where(is_loser[batch.lanes], np.int32(Cause.PRUNED), batch.cause))
        return bool(is_loser.any())

    def _summary(self) -> Summary:
        """Of this process's lanes."""
        cause, step, loss = concatenate([(batch.cause, batch.step, batch.loss) for batch in self.batches])
        is_live = (STATUS_OF[cause] == Status.RUNNING) & (step < self.job.max_steps)
        best = self.job.problems[0].objective.sign * loss.astype(float)[~HAS_FAILED[cause]].min(initial=np.inf)
        return Summary(int(step.min(where=is_live, initial=step.max())), int(np.sum(~is_live)), len(cause), best)

    def _history_is_full(self) -> Cause:
        return Cause.MEMORY if self.rows.bytes and self.rows.bytes > limits.history_bytes() else Cause.RUNNING


def _is_finite(item: Item) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(item))
