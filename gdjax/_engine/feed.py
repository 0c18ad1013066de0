"""Reading a `gdjax.stream` ahead in a thread, and handing its items to the device a window at a time."""

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from gdjax._build.job import Job
from gdjax._inputs import digest
from gdjax._inputs.axes import Grid
from gdjax._inputs.data import Window
from gdjax._inputs.loaders import Item, Loader, kind_of, stacked
from gdjax._tracing.trees import byte_count
from gdjax._tracing.types import ArrayTree

_WINDOW_BYTES, _WINDOW_ITEMS = 2**23, 256
_WAIT_SECONDS = 0.1  # The device waits this long for a slow loader to fill a window.
_KNOWN_ITEMS = 32  # A stream is known by so many of its first items.
_MOST_JUDGED = 32


def judged_count(steps: int) -> int:
    """The number of items whose mean is the loss after so many steps."""
    return min(max(steps // 10, 1), _MOST_JUDGED)


class Feed:
    """The items near the step that was last asked for. It must be closed."""

    def __init__(self, loader: Loader, args: tuple[object, ...], max_steps: int) -> None:
        self.loader, self.most_judged = loader, judged_count(max_steps)
        self.first_digests: list[np.ndarray] = []
        self.check: Callable[[list[Item]], None] = lambda _: None  # It may refuse items before they are used.
        self._items: collections.deque[Item] = collections.deque()
        self._read = 0  # The items that have been read, of which the last are still held.
        self._step = 0
        self._has_ended = self._is_closed = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        items = itertools.islice(loader.items(args), max_steps + self.most_judged)
        self._thread = threading.Thread(
            target=self._fill, args=(items, _jax_settings()), name="gdjax-feed", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(2 * _WAIT_SECONDS)  # A loader that is blocked cannot be stopped.

    @property
    def read(self) -> int:
        return self._read

    def first_window(self, gives_up: Callable[[], object]) -> Window:
        """A window of the first item alone, in the shape that items like it come in."""
        if self.reach(0, gives_up):
            (self.first,) = self._between(0, 1)
            return Window.of(stacked([self.first], _capacity(self.first)), 0, 1)
        if self._has_ended:
            raise ValueError("args: the stream is empty. A generator that has been read once must be made anew.")
        raise TimeoutError("args: the stream gave no item within time_limit.")

    def can_serve(self, step: int) -> bool:
        return self._step <= step

    def wait_for_digests(self, count: int, gives_up: Callable[[], object]) -> None:
        self._wait_for(min(count, _KNOWN_ITEMS), gives_up)

    def reach(self, step: int, gives_up: Callable[[], object]) -> bool:
        """Move on to the item of `step`. Returns whether there is one, and raises the loader's error in its place."""
        self._move_to(step)
        self._wait_for(step + 1, gives_up)
        if step >= self._read and self._error is not None:
            error, self._error = self._error, None
            raise error
        return step < self._read

    def window(self, step: int, gives_up: Callable[[], object]) -> tuple[Window, int]:
        """Items of one shape from `step` on, which has been reached, and the step at which they end.

        The window also holds that step's item where it can, so that a rule judges a point on an item it has not seen.
        """
        (first,) = self._between(step, step + 1)
        capacity, deadline = _capacity(first), time.monotonic() + _WAIT_SECONDS
        self._wait_for(step + 2, gives_up)
        self._wait_for(step + capacity, lambda: time.monotonic() > deadline)
        at_hand = self._between(step, step + capacity)
        items = list(itertools.takewhile(lambda item: kind_of(item) == kind_of(first), at_hand))
        self.check(items)
        is_last = len(items) < len(at_hand) or len(items) == 1
        return Window.of(stacked(items, capacity), step, len(items)), step + len(items) - (not is_last)

    def judged(self, step: int, gives_up: Callable[[], object]) -> dict[int, Item]:
        """The items that judge runs which have come to `step`, by number: the next ones, or else the last ones."""
        count, seen = judged_count(step), [-1]

        def has_paused() -> bool:
            seen.append(self._read)
            return bool(gives_up()) and (self._read < step or seen[-1] == seen[-2])

        self._move_to(step)
        self._wait_for(step + count, has_paused)
        with self._changed:
            first = max(min(step, self._read - count), self._read - len(self._items))
            return dict(enumerate(self._between(first, first + count), first))

    def digests(self, first: int, end: int) -> np.ndarray:
        return np.array([digest.digests(item) for item in self._between(first, end)])

    def _between(self, first: int, end: int) -> list[Item]:
        with self._changed:
            dropped = self._read - len(self._items)
            return list(itertools.islice(self._items, first - dropped, end - dropped))

    def _move_to(self, step: int) -> None:
        with self._changed:
            self._step = max(step, self._step)
            self._changed.notify_all()

    def _wait_for(self, count: int, gives_up: Callable[[], object]) -> None:
        def is_there() -> bool:
            return self._read >= count or self._has_ended

        with self._changed:
            while not is_there() and not gives_up():
                self._changed.wait_for(is_there, _WAIT_SECONDS)

    def _fill(self, items: Iterator[Item], settings: list[contextlib.AbstractContextManager[object]]) -> None:
        try:
            with contextlib.ExitStack() as stack:
                for setting in settings:
                    stack.enter_context(setting)
                for item in items:
                    if self._read < _KNOWN_ITEMS and self.loader.same_items:
                        self.first_digests.append(digest.digests(item))
                    if not self._hold(item):
                        break
        except BaseException as error:
            self._error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _hold(self, item: Item) -> bool:
        """Add an item, and wait until there is room for another. Returns whether one is still wanted."""
        ahead = max(2 * _capacity(item), _KNOWN_ITEMS, self.most_judged)
        with self._changed:
            self._items.append(item)
            self._read += 1
            # Used items stay for as long as they may turn out to be the last.
            while len(self._items) > max(self._read - self._step, self.most_judged):
                self._items.popleft()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_closed or self._read < self._step + ahead)
            return not self._is_closed


class Feeds:
    """The feed of the turn that is in flight. A turn with another loader, or that is further back, gets a new one."""

    def __init__(self, loader: Loader, max_steps: int, gives_up: Callable[[], object]) -> None:
        self.loader, self._max_steps = loader, max_steps
        self.check: Callable[[list[Item]], None] = lambda _: None
        grid = Grid(is_sweep=True)
        self._open(0, grid.values_at(grid.mark(loader.args, "args.stream"), 0), gives_up)

    def close(self) -> None:
        self._feed.close()

    @property
    def first_item(self) -> Item:
        return self._feed.first

    def at(self, job: Job, lane: int, step: int, gives_up: Callable[[], object]) -> Feed:
        """A feed for the lane that can still give the item of `step`, if the loader can be started again."""
        first = int(job.loader_of(np.array(lane)))
        if self.loader.can_restart and not (first == self._first and self._feed.can_serve(step)):
            self._feed.close()
            self._open(first, job.grid.values_at(job.arguments.loader_args, lane), gives_up)
        self._feed.check = self.check
        return self._feed

    def _open(self, first: int, args: tuple[object, ...], gives_up: Callable[[], object]) -> None:
        self._first, self._feed = first, Feed(self.loader, args, self._max_steps)
        try:
            self.first_window = self._feed.first_window(gives_up)
        except BaseException:
            self._feed.close()
            raise


def _capacity(item: ArrayTree) -> int:
    return min(max(_WINDOW_BYTES // max(byte_count(item), 1), 2), _WINDOW_ITEMS)


def _jax_settings() -> list[contextlib.AbstractContextManager[object]]:
    """Contexts that give another thread this one's settings, such as `enable_x64`, which are local to a thread."""
    states = [value for value in vars(jax).values() if isinstance(value, type(jax.enable_x64))]
    return [state(state.value) for state in states]
