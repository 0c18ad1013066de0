"""The result of one run."""

from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np

from gdjax._results import files, messages
from gdjax._results.outcome import Outcome, Row
from gdjax._tracing.trees import is_traced, map_arrays

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class Result(Row):
    """One run. From a sweep, `setting` has all its swept values and `index` its place."""

    save = files.save

    @classmethod
    def of(cls, row: Row) -> "Result":
        params, state = on_device((row.params, row.state))
        columns = row.columns._replace(params=params, state=state)
        return cls(row.goal, columns, row.curves, row.checkpoint, row.setting, row.index, row.shown)

    @property
    def message(self) -> str:
        """What happened, and what to try next."""
        if self.shape:
            raise TypeError("This result holds several runs: pick one with jax.tree.map(lambda a: a[i], result).")
        return messages.explain(self)

    def __repr__(self) -> str:
        if self.shape or is_traced(self.cause):
            return f"Result(params={self.params!r}, loss={self.loss!r}, steps={self.steps!r}, status={self.status!r})"
        return messages.describe(self)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. `result` holds the work so far, and can be saved or resumed."""

    def __init__(self, result: Outcome) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return "gdjax was interrupted; this exception's `result` holds the work so far."


def on_device(params: T) -> T:
    """The parameters as JAX arrays, which objectives expect. float64 stays with NumPy where JAX would round it."""

    def put(leaf: jax.Array) -> jax.Array:
        is_exact = isinstance(leaf, np.ndarray | np.generic) and jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype
        return jax.device_put(np.array(leaf)) if is_exact else leaf

    return map_arrays(put, params)
