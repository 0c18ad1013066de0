"""Joining and picking the runs of a field, whose parts may differ in shape as models of several widths do."""

from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree

from gdjax._tracing.trees import is_array, is_key, map_arrays, node

T = TypeVar("T")


@node
class Ragged:
    """The values of runs that do not stack. A run's are in row `rows[run]` of the tree `parts[part[run]]`."""

    parts: list[ArrayTree]
    part: np.ndarray
    rows: np.ndarray

    def __repr__(self) -> str:
        return f"<values of {len(self.parts)} different shapes: index or select the sweep for those of one>"


def pick(field: T, index: object) -> T:
    """The values of the runs at `index`. They are a plain tree if they have one shape."""
    if not isinstance(field, Ragged):
        return map_arrays(lambda leaf: leaf[index], field)
    part, rows = field.part[cast(slice, index)], field.rows[cast(slice, index)]
    if np.ptp(part):
        return cast(T, Ragged(field.parts, part, rows))
    return cast(T, pick(field.parts[np.min(part)], rows))


def flat(field: T, ndim: int) -> T:
    """The field with one axis for the runs, in place of `ndim`."""
    if isinstance(field, Ragged):
        return cast(T, Ragged(field.parts, field.part.ravel(), field.rows.ravel()))
    return map_arrays(lambda leaf: leaf.reshape(int(np.prod(leaf.shape[:ndim])), *leaf.shape[ndim:]), field)


def join(fields: list[T], sizes: list[int]) -> T:
    """Flat fields, one after another."""
    stacks: list[list[ArrayTree]] = []
    lengths: list[int] = []
    part, rows = [], []
    for field, size in zip(fields, sizes, strict=True):
        own = (
            field
            if isinstance(field, Ragged)
            else Ragged([cast(ArrayTree, field)], np.zeros(size, int), np.arange(size))
        )
        places, offsets = [], []
        for index, tree in enumerate(own.parts):
            places.append(next((at for at, stack in enumerate(stacks) if are_alike(stack[0], tree)), len(stacks)))
            if places[-1] == len(stacks):
                stacks.append([])
                lengths.append(0)
            offsets.append(lengths[places[-1]])
            stacks[places[-1]].append(pick(tree, own.rows[own.part == index]) if own is field else tree)
            lengths[places[-1]] += int(np.sum(own.part == index))
        ranks = np.cumsum(own.part[:, None] == np.arange(len(own.parts)), axis=0)[np.arange(size), own.part] - 1
        part.append(np.take(places, own.part))
        rows.append(np.take(offsets, own.part) + ranks)
    return pick(
        cast(T, Ragged(list(map(concatenate, stacks)), np.concatenate(part), np.concatenate(rows))), slice(None)
    )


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
