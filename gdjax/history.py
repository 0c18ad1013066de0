"""Curves: what to record, and the record itself."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax import checks
from gdjax.program import Program
from gdjax.trees import Array, Tree, byte_count, node, static


@dataclass(frozen=True)
class Record:
    """Record the start, every `every`-th step and the end; if asked, with `params` and `metrics(params)`."""

    every: int = 1
    params: bool = False
    metrics: Callable[[Tree], Tree] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", checks.count("every", self.every, minimum=1))
        checks.function("metrics", self.metrics, "metrics(params)")


@node
class Recorder:
    """A `Record`, traced."""

    metrics: Program | None
    every: int = static()
    params: bool = static()


class History(NamedTuple):
    """One row for each recorded step. Rows of padding hold NaN, and -1 where the type has none."""

    step: Array
    loss: Array
    grad_norm: Array
    params: Tree = None
    metrics: Tree = None


def padding(dtype: np.dtype) -> Array:
    return np.array(-1).astype(dtype) if dtype.kind in "iub" else np.array(np.nan, dtype)


@node
class Log:
    """The rows of many lanes in the order they came, so that memory follows the steps taken.

    `ends` has each lane's last point, which counts as a row unless it is one already.
    """

    lanes: Array
    rows: History
    ends: History

    def history(self, lanes: Array) -> History:
        """The curves of `lanes`, an array of any shape, padded to the longest."""
        rows, offsets = self._by_lane
        first, lengths = offsets[lanes], offsets[lanes + 1] - offsets[lanes]
        along = np.arange(lengths.max(initial=0))
        is_padding = along >= lengths[..., None]
        index = np.where(is_padding, 0, first[..., None] + along)

        def column(values: Array) -> Array:
            values = values[index]
            values[is_padding] = padding(values.dtype)
            return values

        return jax.tree.map(column, rows)

    @functools.cached_property
    def _by_lane(self) -> tuple[History, Array]:
        lanes, rows, ends = jax.device_get((self.lanes, self.rows, self.ends))
        # A run that diverged on minibatches falls back to an earlier point.
        kept = rows.step < ends.step[lanes]
        lanes = np.concatenate([lanes[kept], np.arange(len(ends.step))])
        order = np.argsort(lanes, kind="stable")
        rows = jax.tree.map(lambda column, end: np.concatenate([column[kept], end])[order], rows, ends)
        return rows, np.concatenate([[0], np.cumsum(np.bincount(lanes))])


class Scroll:
    """Rows as they come, in arrays that double, so that appending and looking both stay cheap."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._columns: Tree = (None, None)
        self._length = 0

    @property
    def bytes(self) -> int:
        return byte_count(self.contents())

    def append(self, lanes: Array, rows: History) -> None:
        start, self._length = self._length, self._length + len(lanes)

        def extend(new: Array, column: Array | None) -> Array:
            if column is None or len(column) < self._length:
                old, column = column, np.empty((2 * self._length, *new.shape[1:]), new.dtype)
                if old is not None:
                    column[:start] = old[:start]
            column[start : self._length] = new
            return column

        new = lanes, rows
        self._columns = jax.tree.map(extend, new, self._columns if start else jax.tree.map(lambda _: None, new))

    def contents(self) -> tuple[Array, Any]:
        """The lane of each row, and the rows."""
        return jax.tree.map(lambda column: column[: self._length], self._columns)
