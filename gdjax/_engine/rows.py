"""The host's store of history."""

import jax
import numpy as np

from gdjax._solver.history import History
from gdjax._tracing.trees import byte_count


class RowBuffer:
    """Rows as they come, in arrays that double, so that appending and reading both stay cheap."""

    def __init__(self) -> None:
        self._columns: tuple[np.ndarray, History] | None = None
        self._length = 0

    @property
    def bytes(self) -> int:
        return byte_count(self.contents())

    def append(self, lanes: np.ndarray, rows: History) -> None:
        start, self._length = self._length, self._length + len(lanes)

        def extend(new: np.ndarray, column: np.ndarray) -> np.ndarray:
            if len(column) < self._length:
                old, column = column, np.empty((2 * self._length, *new.shape[1:]), new.dtype)
                column[:start] = old[:start]
            column[start : self._length] = new
            return column

        new = lanes, rows
        self._columns = jax.tree.map(extend, new, self._columns or jax.tree.map(lambda leaf: leaf[:0].copy(), new))

    def contents(self) -> tuple[np.ndarray, History] | None:
        """The lane of each row, and the rows. Later rows leave these arrays as they are."""
        return jax.tree.map(lambda column: column[: self._length], self._columns)
