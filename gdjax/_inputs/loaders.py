"""`gdjax.stream`: the items of a generator or a data loader, as trees of NumPy arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard, cast

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from gdjax._inputs.arrays import as_array, with_arrays, with_dicts
from gdjax._tracing.trees import is_array, is_key
from gdjax._tracing.types import ArrayTree

Item: TypeAlias = ArrayTree
Kind = tuple[tuple[tuple[int, ...], np.dtype], ...]

_MOST_SHAPES = 8  # Each shape of item costs a compilation.
_MOST_EMPTY = 1000  # So many empty items in a row are the end of a loader that slices past its data for ever.


@dataclass(eq=False)
class Loader:
    """What `stream` returns. A call puts a `Window` in its place."""

    source: Iterable[object] | Callable[..., Iterable[object]]
    args: tuple[object, ...]
    same_items: bool
    was_read: bool = False

    @property
    def can_restart(self) -> bool:
        """Whether it may be read once for each turn of runs. A data loader may shuffle anew, so it is read once."""
        return _is_function(self.source) or isinstance(self.source, Sequence)

    def items(self, args: tuple[object, ...]) -> Iterator[Item]:
        """`args` are one run's values of the loader's. Nothing is made or read until the first item is asked for."""
        if self.was_read and isinstance(self.source, Iterator):
            raise ValueError(
                "args: this stream's iterator was read by an earlier call. Make it anew, or give gdjax.stream "
                "a function that makes it."
            )
        self.was_read = True
        return _as_arrays(_not_empty(self._each(args)))

    def _each(self, args: tuple[object, ...]) -> Iterator[object]:
        source = self.source
        if _is_function(source) and not _is_iterable(source := source(*args)):
            raise TypeError(f"stream: the function must return an iterable of batches, not {type(source).__name__}.")
        # Python would index a loader that has only a length and items until it raises, which slices never do.
        if isinstance(source, Sized) and not hasattr(source, "__iter__"):
            yield from (cast(Sequence[object], source)[index] for index in range(len(source)))
        else:
            yield from cast(Iterable[object], source)


def stream(
    source: Iterable[object] | Callable[..., Iterable[object]], *args: object, same_items: bool = True
) -> Loader:
    """Inside `args`: hand `fun` the next item of a generator or a data loader at each step.

    Items are fetched ahead, and their end stops the runs. The reported loss is the mean over up to 32 items. A resumed
    call starts the items anew, and skips those that were used.

    Args:
        source: An iterable of batches, or a function that makes one. A batch is an array, or a pytree or mapping of
            arrays. With a function or a list, large runs can go in turn, and so take less memory.
        args: Passed on to the function. They may hold `over`, as for a loader for each seed.
        same_items: Whether the source gives the same items each time. A resumed call checks that, by the first
            ones. Pass False for a loader that shuffles anew.
    """
    if not _is_iterable(source) and not callable(source):
        raise TypeError(
            f"stream takes an iterable of batches or a function that makes one, not {type(source).__name__}."
        )
    if args and not _is_function(source):
        raise TypeError("stream takes further arguments only for a function that makes the batches.")
    return Loader(source, args, bool(same_items))


def _is_iterable(source: object) -> bool:
    return not isinstance(source, type) and (isinstance(source, Iterable) or hasattr(source, "__getitem__"))


def _is_function(source: object) -> TypeGuard[Callable[..., Iterable[object]]]:
    return callable(source) and not _is_iterable(source)


def refuse_iterators(args: object) -> None:
    if any(isinstance(arg, Iterator) for arg in jax.tree.leaves(args, is_leaf=lambda arg: isinstance(arg, Iterator))):
        raise TypeError("args holds an iterator, of which fun would see one item only: wrap it in gdjax.stream.")


def kind_of(item: Item) -> Kind:
    return tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(item))


def stacked(items: list[Item], capacity: int) -> ArrayTree:
    """Items of one kind, with a row for each, and rows of zeros up to `capacity`."""

    def column(*leaves: np.ndarray) -> np.ndarray:
        rows = np.zeros((capacity, *leaves[0].shape), leaves[0].dtype)
        np.stack(leaves, out=rows[: len(leaves)])
        return rows

    return jax.tree.map(column, *items)


def _not_empty(items: Iterator[object]) -> Iterator[object]:
    """Slicing one past the end makes an empty batch, whose mean is NaN."""
    empty = 0
    for item in map(with_dicts, items):
        leaves = jax.tree.leaves(item)
        if not leaves or not all(0 in getattr(leaf, "shape", ()) for leaf in leaves):
            empty = 0
            yield item
        elif (empty := empty + 1) == _MOST_EMPTY:
            return


def _as_arrays(items: Iterator[object]) -> Iterator[Item]:
    treedef, kinds = None, set()
    for step, given in enumerate(items):
        treedef = treedef or jax.tree.structure(with_arrays("stream", given))
        kinds.add(kind_of(item := _copied(given, treedef, step)))
        if len(kinds) > _MOST_SHAPES:
            raise ValueError(f"args: the stream has items of over {_MOST_SHAPES} shapes: pad them to a few.")
        yield item


def _copied(item: object, treedef: PyTreeDef, step: int) -> Item:
    """A loader may reuse its buffers."""
    try:
        leaves = [as_array("stream", leaf) for leaf in treedef.flatten_up_to(item)]
    except ValueError as error:
        raise ValueError(f"args: item {step} of the stream does not have the structure of the first.") from error
    if not leaves or not all(is_array(leaf) and not is_key(leaf) for leaf in leaves):
        raise TypeError(
            f"args: item {step} of the stream must hold only numbers and arrays. "
            "Leave out text such as file names, and use gdjax.keys for PRNG keys."
        )
    return treedef.unflatten([np.array(leaf) for leaf in leaves])
