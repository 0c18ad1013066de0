"""Handing the user's callback the result so far, between chunks."""

import time
import weakref
from collections.abc import Callable

from gdjax._api import assemble
from gdjax._engine.scheduler import Scheduler
from gdjax._results.outcome import Later
from gdjax._resume.checkpoint import Keeper
from gdjax._solver.status import Cause

_CHEAP_SECONDS = 0.1  # After a snapshot that took longer to fetch, the callback waits four times as long.


class Snapshots:
    """A snapshot leaves the device only as far as it is read."""

    def __init__(self, scheduler: Scheduler, keeper: Keeper, callback: Callable[..., object]) -> None:
        self._scheduler, self._keeper, self._callback = scheduler, keeper, callback
        self._next_time = 0.0

    def __call__(self, is_last: bool) -> object:
        scheduler, peers = self._scheduler, self._scheduler.machine.peers
        if not max(peers.numbers("snapshot", is_last or time.monotonic() >= self._next_time)):
            return False
        findings = Later(self._fetch)
        checkpoint = Later(lambda: self._keeper.capture(scheduler.all_parts(stage=None))())
        columns, curves = Later(lambda: findings.get()[0]), Later(lambda: findings.get()[1])
        snapshot = assemble.outcome(scheduler.job, columns, curves, checkpoint)
        if peers.count > 1:  # Fetching takes every process, whichever of them reads.
            snapshot.__getstate__()
        reference = weakref.ref(snapshot)
        try:
            return self._callback(snapshot)
        finally:
            del snapshot
            if (kept := reference()) is not None:  # The next chunk will overwrite the state that it refers to.
                kept.__getstate__()

    def _fetch(self) -> assemble.Findings:
        scheduler, started = self._scheduler, time.monotonic()
        parts = scheduler.all_parts(with_states=False)
        findings = assemble.of_parts(scheduler.job, parts, scheduler.history(), Cause.RUNNING)
        if (seconds := time.monotonic() - started) > _CHEAP_SECONDS:
            self._next_time = time.monotonic() + 4 * seconds
        return findings
