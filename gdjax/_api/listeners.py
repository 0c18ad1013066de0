"""What gets the result so far between chunks: the user's callback, and the checkpoint's file."""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax

from gdjax._api.assemble import fields_of_job, fields_of_report
from gdjax._descent.status import Cause
from gdjax._engine.peers import Peers
from gdjax._engine.scheduler import Scheduler
from gdjax._results import files, storage
from gdjax._results.result import Outcome
from gdjax._results.runs import outcome_of
from gdjax._resume.checkpoint import Keeper

_CHEAP_SECONDS = 0.1  # After a snapshot that took longer to fetch, the callback waits four times as long.
_FIRST_SAVE, _LONGEST_UNSAVED = 2.0, 60.0  # Between these, the seconds from save to save double.
_SAVE_SHARE = 0.05  # Saving takes at most this share of the time.


class Snapshots:
    """Hands the callback the result so far, which leaves the device only as far as it is read."""

    def __init__(
        self, kind: type[Outcome], scheduler: Scheduler, keeper: Keeper, callback: Callable[..., object]
    ) -> None:
        self._kind, self._scheduler, self._keeper, self._callback = kind, scheduler, keeper, callback
        self._next_time = 0.0

    def __call__(self, is_last: bool) -> object:
        peers = self._scheduler.machine.peers
        if not max(peers.numbers("snapshot", is_last or time.monotonic() >= self._next_time)):
            return False
        lock, fetch_once = threading.Lock(), functools.cache(self._fetch)

        def fetch(name: str) -> Mapping[str, object]:
            """The callback may read the snapshot in another thread, or inside a JAX transformation."""
            with lock, jax.core.eval_context():
                return fetch_once(name == "checkpoint")

        snapshot = self._kind.of(fields_of_job(self._scheduler.job), fetch)
        if peers.count > 1:  # Fetching takes every process, whichever of them reads.
            snapshot.__getstate__()
        reference = weakref.ref(snapshot)
        try:
            return self._callback(snapshot)
        finally:
            del snapshot
            if (kept := reference()) is not None:  # The next chunk will overwrite the state that it refers to.
                kept.__getstate__()

    def _fetch(self, is_checkpoint: bool) -> Mapping[str, object]:
        if is_checkpoint:
            return {"checkpoint": self._keeper.capture()()}
        started = time.monotonic()
        fields = fields_of_report(self._scheduler.job, *self._scheduler.report(), Cause.RUNNING)
        if (seconds := time.monotonic() - started) > _CHEAP_SECONDS:
            self._next_time = time.monotonic() + 4 * seconds
        return fields


class Autosave:
    """The file of `checkpoint=`. Of several processes, all read it and the first writes it."""

    def __init__(self, path: Path, peers: Peers) -> None:
        self.path, self._peers = path, peers
        self._interval, self._last_time = _FIRST_SAVE, time.monotonic()

    def load(self) -> Outcome | None:
        return outcome_of(files.load(self.path)) if self.path.exists() else None

    def save(self, result: Outcome) -> None:
        if self._peers.rank == 0:
            result.save(self.path)

    def listener(self, so_far: Callable[[], Outcome]) -> Callable[[bool], None]:
        self._last_time = time.monotonic()

        def save_if_due(is_last: bool) -> None:
            started = time.monotonic()
            if max(self._peers.numbers("save", not is_last and started > self._last_time + self._interval)):
                self.save(so_far())
                self._last_time = time.monotonic()
                cost = self._last_time - started
                self._interval = max(min(2 * self._interval, _LONGEST_UNSAVED), cost / _SAVE_SHARE)

        return save_if_due


@contextlib.contextmanager
def autosave(checkpoint: str | os.PathLike[str] | None, peers: Peers) -> Iterator[Autosave | None]:
    """The call's file, if it has one, which no other call may use during the block."""
    if checkpoint is None:
        yield None
        return
    path = storage.local_path("checkpoint", checkpoint)
    with contextlib.ExitStack() as held:
        if peers.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(_lock(path))
            storage.remove_partial_files(path)
        yield Autosave(path, peers)


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """The system frees the lock of a process that is killed."""
    import filelock  # It is slow to import, and most calls have no checkpoint.

    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError(
            f"checkpoint {path} is in use by another call: give each job a file of its own."
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows cannot remove a file that is open.
            os.unlink(lock.lock_file)
        lock.release()
