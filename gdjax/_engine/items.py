"""A turn's stream: the window that its steps see, and the items that judge its runs."""

import contextlib
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from gdjax._engine.feed import Feed
from gdjax._engine.group import Group, showing
from gdjax._engine.monitor import Monitor
from gdjax._engine.peers import Peers
from gdjax._inputs import digest
from gdjax._inputs.checks import as_leaf
from gdjax._inputs.data import Window
from gdjax._inputs.loaders import Item, kind_of, stacked
from gdjax._solver.report import Report
from gdjax._solver.status import STATUS_OF, Cause, Status

Reports = list[tuple[np.ndarray, Report]]  # The lanes of each batch, and their report.


class Items:
    def __init__(self, feed: Feed, groups: list[Group], monitor: Monitor, peers: Peers) -> None:
        self.feed, self._groups, self._monitor, self._peers = feed, groups, monitor, peers
        self._end = 0  # The step at which the window ends that the groups have been shown.

    def fetch(self, step: int) -> Cause:
        """Put the item for `step` on the devices, or say why that cannot be done."""
        monitor = self._monitor
        if step < self._end:
            return Cause.RUNNING
        with monitor.keeping_errors():
            if step > self.feed.read:
                patiently(self.feed, monitor, lambda gives_up: self.feed.reach(step - 1, gives_up))
            if self.feed.reach(step, monitor.cause):
                window, self._end = self.feed.window(step, monitor.cause)
                for group in self._groups:
                    group.show(group.on_window(window))
                return monitor.cause()
        return monitor.cause() or Cause.END_OF_STREAM

    def limit(self, now: int, until: int) -> int:
        """The step up to which all processes have items, which must be the same ones."""
        until = min(until, *self._peers.numbers("window", self._end))
        if self._peers.count > 1 and self.feed.loader.same_items:
            first, *others = self._peers.trees("items", self.feed.digests(now, until))
            for rank, other in enumerate(others, 1):
                if first.shape != other.shape or not digest.agree(first, other):
                    raise ValueError(f"args differs between processes 0 and {rank}: stream the same items in all.")
        return until

    def ranking(self, step: int) -> contextlib.AbstractContextManager[None]:
        """In this block, the groups' loss is that by which runs are ranked at `step`."""
        items = self._judged(step).values()
        finite = [item for item in items if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(item))]
        return self.judging(finite or [self.feed.first])

    def reports(self, step: int, finish: Callable[[], Reports]) -> Reports:
        """An item is left out if a run has no finite loss on it at any point, not even at its start."""

        def on(items: list[Item]) -> tuple[Reports, int]:
            with self.judging(items):
                reports = finish()
            lost = ((STATUS_OF[x.cause] == Status.INVALID_START) | ~np.isfinite(x.loss) for _, x in reports)
            return reports, sum(self._peers.numbers("lost", sum(map(np.count_nonzero, lost))))

        items, is_next_bad = self._judged(step), False
        reports, lost = on(list(items.values()))
        if lost:
            fewest, counts = on([self.feed.first])[1], {number: on([item])[1] for number, item in items.items()}
            reports = on([item for number, item in items.items() if counts[number] <= fewest] or [self.feed.first])[0]
            is_next_bad = counts.get(step, 0) > fewest

        def described(report: Report) -> Report:
            def filled(value: int | np.ndarray) -> jax.Array:
                return as_leaf(np.full(len(report.steps), value, np.int32))

            bad_item = np.where(is_next_bad & (report.steps + 1 >= step), step, 0)
            first_item, batches = filled(min(items)), filled(len(items))
            evidence = report.evidence._replace(bad_item=filled(bad_item), first_item=first_item, batches=batches)
            return report._replace(evidence=evidence)

        return [(lanes, described(report)) for lanes, report in reports]

    def _judged(self, step: int) -> dict[int, Item]:
        if step > self.feed.read and not self._monitor.cause():
            with self._monitor.keeping_errors():
                patiently(self.feed, self._monitor, lambda gives_up: self.feed.reach(step - 1, gives_up))
        return self.feed.judged(step, self._monitor.cause)

    @contextlib.contextmanager
    def judging(self, items: list[Item]) -> Iterator[None]:
        """In this block, the groups' loss is the mean over the items."""
        parts = [[item for item in items if kind_of(item) == kind] for kind in dict.fromkeys(map(kind_of, items))]
        windows = [(Window.of(stacked(part, self.feed.most_judged), 0, len(part)), len(part)) for part in parts]
        self._end = 0
        with showing(self._groups, lambda group: group.on_sample(windows)):
            yield


def patiently(feed: Feed, monitor: Monitor, wait: Callable[[Callable[[], bool]], object]) -> None:
    """Wait for items that were used before. That does not count towards the time limit, unless the loader blocks.

    Otherwise a job that is resumed again and again might never get further.
    """
    started = last_time = time.monotonic()
    last_read, is_blocked = feed.read, monitor.patience()

    def gives_up() -> bool:
        nonlocal last_time, last_read, is_blocked
        if feed.read > last_read:
            last_time, last_read, is_blocked = time.monotonic(), feed.read, monitor.patience()
        return is_blocked()

    wait(gives_up)
    monitor.extend((last_time if gives_up() else time.monotonic()) - started)
