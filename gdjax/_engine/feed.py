"""Reading a `gdjax.stream` ahead in a thread, a window of items at a time."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from gdjax._inputs.arrays import as_array, with_arrays
from gdjax._inputs.checks import as_leaf
from gdjax._inputs.data import Loader, Window
from gdjax._tracing.trees import is_array, is_key

_WINDOW_BYTES, _WINDOW_ITEMS = 2**23, 256
_WAIT_SECONDS = 0.1  # A slow loader hands over what it has after this long, if the device is idle.
_MOST_SHAPES = 8  # Each shape of item costs a compilation.

_Kind = list[tuple[tuple[int, ...], np.dtype]]


class Feed:
    """Use it in a `with` block. `window` serves the steps before step `end`.

    A window also holds the item of step `end` where it can, so that a point is judged on an item it has not seen.
    """

    def __init__(self, loader: Loader, max_steps: int) -> None:
        if loader.was_read and isinstance(loader.source, Iterator):
            raise ValueError(
                "args: this stream's iterator was read by an earlier call. Make it anew, or give gdjax.stream "
                "something that can be read again, such as a list or a data loader."
            )
        loader.was_read = True
        self._ready: queue.Queue[tuple[Window, int] | BaseException | None] = queue.Queue(1)
        self._is_closed = self._has_ended = False
        self._thread = threading.Thread(target=self._read, args=(loader, max_steps), name="gdjax-feed", daemon=True)
        self.end = 0

    def __enter__(self) -> "Feed":
        self._thread.start()
        try:
            if not self.seek(0, lambda: False):
                raise ValueError("args: the stream is empty. A generator that has been read once must be made anew.")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        with contextlib.suppress(queue.Empty):
            self._ready.get_nowait()
        self._thread.join(2 * _WAIT_SECONDS)  # A loader that is blocked cannot be stopped.

    def seek(self, step: int, gives_up: Callable[[], object]) -> bool:
        """Move on to the window that serves `step`. Returns whether there is one, and raises the loader's errors."""
        while step >= self.end and not self._has_ended and not gives_up():
            try:
                ready = self._ready.get(timeout=_WAIT_SECONDS)
            except queue.Empty:
                continue
            self._has_ended = not isinstance(ready, tuple)
            if isinstance(ready, BaseException):
                raise ready
            if ready is not None:
                self.first: Window = self.first if self.end else ready[0]
                if shapes(ready[0]) == shapes(self.first):
                    self.usual: Window = ready[0]  # The latest window whose items are shaped like the first.
                self.window, self.end = ready
        return step < self.end

    def _read(self, loader: Loader, max_steps: int) -> None:
        block: _Block | None = None
        ending: BaseException | None = None
        kinds: list[_Kind] = []
        try:
            for step, item in enumerate(itertools.islice(filter(_has_rows, loader.source), max_steps + 1)):
                treedef = block.treedef if block else jax.tree.structure(with_arrays("stream", item))
                leaves = _arrays(item, treedef, step)
                if (kind := [(leaf.shape, leaf.dtype) for leaf in leaves]) not in kinds:
                    kinds.append(kind)
                if len(kinds) > _MOST_SHAPES:
                    raise ValueError(f"args: the stream has items of over {_MOST_SHAPES} shapes: pad them to a few.")
                if block and block.kind == kind:
                    block.append(leaves)
                    if not (block.is_full or (time.monotonic() > block.deadline and self._ready.empty())):
                        continue
                if block:
                    self._put((block.window(), step))
                if self._is_closed:
                    return
                block = _Block(treedef, kind, step)
                block.append(leaves)
        except BaseException as error:
            ending = error
        if block:
            self._put((block.window(), block.first + block.count))
        self._put(ending)

    def _put(self, ready: tuple[Window, int] | BaseException | None) -> None:
        if not self._is_closed:
            self._ready.put(ready)


def shapes(window: Window) -> tuple[object, ...]:
    return tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(window))


class _Block:
    """A window that is being filled. Items are copied into it, since a loader may reuse its buffers."""

    def __init__(self, treedef: PyTreeDef, kind: _Kind, first: int) -> None:
        self.treedef, self.kind, self.first, self.count = treedef, kind, first, 0
        self.deadline = time.monotonic() + _WAIT_SECONDS
        item_bytes = sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype in kind)
        self._capacity = min(max(_WINDOW_BYTES // max(item_bytes, 1), 2), _WINDOW_ITEMS)
        self._columns = [np.zeros((self._capacity, *shape), dtype) for shape, dtype in kind]

    @property
    def is_full(self) -> bool:
        return self.count == self._capacity

    def append(self, leaves: list[np.ndarray]) -> None:
        for column, leaf in zip(self._columns, leaves, strict=True):
            column[self.count] = leaf
        self.count += 1

    def window(self) -> Window:
        steps = self.first, self.first, self.first + self.count - 1
        return Window(self.treedef.unflatten(self._columns), *(as_leaf(np.int32(step)) for step in steps))


def _has_rows(item: object) -> bool:
    """Slicing one past the end makes an empty batch, whose mean is NaN."""
    return not (leaves := jax.tree.leaves(item)) or not all(0 in getattr(leaf, "shape", ()) for leaf in leaves)


def _arrays(item: object, treedef: PyTreeDef, step: int) -> list[np.ndarray]:
    try:
        leaves = [as_array("stream", leaf) for leaf in treedef.flatten_up_to(item)]
    except ValueError as error:
        raise ValueError(f"args: item {step} of the stream does not have the structure of the first.") from error
    if not leaves or not all(is_array(leaf) and not is_key(leaf) for leaf in leaves):
        raise TypeError(
            f"args: item {step} of the stream must hold only numbers and arrays. "
            "Leave out text such as file names, and use gdjax.keys for PRNG keys."
        )
    return list(map(np.asarray, leaves))
