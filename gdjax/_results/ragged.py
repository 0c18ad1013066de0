"""Joining and picking the runs of a column, whose parts may differ in shape or be too large to stack."""

from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._tracing.trees import LARGE_RUN, is_array, is_key, map_arrays, node
from gdjax._tracing.types import ArrayTree

T = TypeVar("T")


@node
class Ragged:
    """The values of runs that are not stacked. A run's are in row `rows[run]` of the tree `parts[part[run]]`.

    The part is None for runs that did not keep theirs.
    """

    parts: list[ArrayTree]
    part: np.ndarray
    rows: np.ndarray

    def __repr__(self) -> str:
        if any(part is None for part in self.parts):
            return "<values that only some runs have kept: index the sweep, or take its best()>"
        return f"<values of {len(self.parts)} different shapes: index or select the sweep for those of one>"


def pick(column: T, index: object) -> T:
    """The values of the runs at `index`. They are a plain tree if they are all in one part."""
    if not isinstance(column, Ragged):
        return map_arrays(lambda leaf: _rows(leaf, index), column)
    part, rows = column.part[cast(slice, index)], column.rows[cast(slice, index)]
    if np.ptp(part):
        return cast(T, Ragged(column.parts, part, rows))
    return cast(T, pick(column.parts[np.min(part)], rows))


def flat(column: T, ndim: int) -> T:
    """The column with one axis for the runs, in place of `ndim`."""
    if isinstance(column, Ragged):
        return cast(T, Ragged(column.parts, column.part.ravel(), column.rows.ravel()))
    return map_arrays(lambda leaf: leaf.reshape(int(np.prod(leaf.shape[:ndim])), *leaf.shape[ndim:]), column)


def join(columns: list[T], sizes: list[int]) -> T:
    """Flat columns, one after another. They are stacked unless their runs are large."""
    parts: list[ArrayTree] = []
    part, rows = [], []
    for column, size in zip(columns, sizes, strict=True):
        whole = Ragged([cast(ArrayTree, column)], np.zeros(size, int), np.arange(size))
        own = column if isinstance(column, Ragged) else whole
        part.append(own.part + len(parts))
        rows.append(own.rows)
        parts += own.parts
    joined = cast(T, Ragged(parts, np.concatenate(part), np.concatenate(rows)))
    return joined if any(map(is_large, parts)) else stacked(joined)


def stacked(column: T) -> T:
    """The column with all parts that are alike in one. It is a plain tree if that leaves one."""
    if not isinstance(column, Ragged):
        return column
    own, stacks = trimmed(column), list[list[ArrayTree]]()
    places, offsets, lengths = [], [], np.zeros(len(own.parts), int)
    for tree, count in zip(own.parts, np.bincount(own.part.ravel()), strict=True):
        place = next((at for at, stack in enumerate(stacks) if are_alike(stack[0], tree)), len(stacks))
        if place == len(stacks):
            stacks.append([])
        stacks[place].append(tree)
        places.append(place)
        offsets.append(lengths[place])
        lengths[place] += count
    merged = Ragged(list(map(concatenate, stacks)), np.take(places, own.part), np.take(offsets, own.part) + own.rows)
    return cast(T, pick(merged, slice(None)))


def trimmed(column: Ragged) -> Ragged:
    """The column without the parts and the rows that none of its runs has."""
    used, part = np.unique(column.part, return_inverse=True)
    parts, part, rows = [], part.reshape(column.part.shape), np.empty_like(column.rows)
    for place, index in enumerate(used):
        own = column.rows[part == place]
        parts.append(pick(column.parts[index], own))
        rows[part == place] = np.arange(len(own))
    return Ragged(parts, part, rows)


def only(column: T, is_kept: np.ndarray) -> T:
    """A flat column that has dropped the values of the other runs."""
    if column is None:
        return column
    count = len(is_kept)
    own = (
        column
        if isinstance(column, Ragged)
        else Ragged([cast(ArrayTree, column)], np.zeros(count, int), np.arange(count))
    )
    return cast(
        T, trimmed(Ragged([*own.parts, cast(ArrayTree, None)], np.where(is_kept, own.part, len(own.parts)), own.rows))
    )


def is_large(part: object) -> bool:
    """Of a tree with a row for each run."""
    return sum(leaf.nbytes // len(leaf) for leaf in jax.tree.leaves(part) if isinstance(leaf, np.ndarray)) >= LARGE_RUN


def _rows(leaf: jax.Array, index: object) -> object:
    """`leaf[index]`, with no copy of large rows that are in order, nor of one that all runs share."""
    if isinstance(index, np.ndarray) and isinstance(leaf, np.ndarray) and index.ndim and index.size:
        shape = *index.shape, *leaf.shape[1:]
        if leaf.strides[0] == 0:
            return np.broadcast_to(leaf[0], shape)
        if leaf.ndim > 1 and np.array_equal(index.ravel(), index.flat[0] + np.arange(index.size)):
            return leaf[index.flat[0] :][: index.size].reshape(shape)
    return leaf[cast(slice, index)]


def are_alike(first: object, second: object) -> bool:
    """Whether two trees differ only in their first axis, and in the types of their numbers."""
    if len({jax.tree.structure(first), jax.tree.structure(second)}) > 1:
        return False
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(
        is_array(b) and a.shape[1:] == b.shape[1:] if is_array(a) else not is_array(b) and a == b for a, b in pairs
    )


def concatenate(trees: list[T]) -> T:
    def joined(*leaves: jax.Array) -> object:
        return (jnp if is_key(leaves[0]) else np).concatenate(leaves) if is_array(leaves[0]) else leaves[0]

    return trees[0] if len(trees) == 1 else jax.tree.map(joined, *trees)
