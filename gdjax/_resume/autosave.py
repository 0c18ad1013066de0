"""The file of `checkpoint=`: its lock, and when it is saved."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from gdjax._engine.part import Part
from gdjax._engine.peers import Peers
from gdjax._results import files, storage
from gdjax._results.blobs import Blobs
from gdjax._results.outcome import Outcome
from gdjax._tracing.trees import LARGE_RUN, Leaves, byte_count

_FIRST_SAVE, _LONGEST_UNSAVED = 2.0, 60.0  # Between these, the seconds from save to save double.
_SAVE_SHARE = 0.05  # Saving takes at most this share of the time.


class Autosave:
    """Of several processes, all read it and the first writes it."""

    def __init__(self, path: Path, peers: Peers) -> None:
        self.path, self._peers = path, peers
        self._interval, self._last_time = _FIRST_SAVE, time.monotonic()

    def load(self) -> Outcome:
        return files.load(self.path)

    def save(self, result: Outcome) -> None:
        if self._peers.rank == 0:
            files.save(result, self.path)

    def store(self, part: Part) -> Part:
        """Move large runs that are not in flight out of memory. A save then only refers to them."""
        return Blobs(self.path).keep(part) if part.is_large and self._peers.rank == 0 else part

    def store_once(self, constants: Leaves) -> Leaves:
        """The same for arrays that all runs share."""
        is_large = byte_count([leaf for leaf in constants if isinstance(leaf, np.ndarray)]) >= LARGE_RUN
        return Blobs(self.path).keep(constants) if is_large and self._peers.rank == 0 else constants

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
