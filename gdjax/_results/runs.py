"""The result of a sweep: a table of runs, and ways to pick from it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, SupportsFloat, cast, overload

import numpy as np

from gdjax._inputs.axes import as_label, is_labels
from gdjax._results import analysis, files, joining, messages, picking, pieces, ragged, settings, summary, tables
from gdjax._results.outcome import Table
from gdjax._results.result import Result
from gdjax._tracing.trees import is_traced
from gdjax._tracing.types import ArrayTree

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import Dataset

Place = int | np.integer | str
Names = str | Sequence[str]
Criterion = str | Callable[[Result], SupportsFloat] | None


@dataclass(frozen=True)
class Minimum:
    """A point that converged runs reached: the best of them, how many they were, and where in the grid."""

    params: ArrayTree
    loss: float
    count: int
    index: tuple[np.ndarray, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Table):
    """A table of runs: the fields of `Result` with the grid's shape in front. `axes` has each axis's values, by name.

    Where the settings form no grid, the shape is flat and the only axis is "run".
    """

    save = files.save

    @classmethod
    def of(cls, table: Table) -> "Sweep":
        design = table.axes, table.settings, table.places, table.roles, table.lanes
        return cls(table.goal, table.columns, table.curves, table.checkpoint, *design)

    @property
    def setting(self) -> dict[str, ArrayTree]:
        """The swept values that all the runs share, as after `select` or `best(across=...)`."""
        shared = {axis: int(at[0]) for axis, at in settings.places(self).items() if at[0] >= 0 and not np.ptp(at)}
        return settings.setting_at(self, shared)

    @property
    def message(self) -> np.ndarray:
        texts = [messages.explain(picking.numbered(self, number)) for number in range(self.cause.size)]
        return np.array(texts, object).reshape(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Result | Sweep"]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: tuple[Place, ...]) -> Result: ...

    @overload
    def __getitem__(self, index: object) -> "Result | Sweep": ...

    def __getitem__(self, index: object) -> "Result | Sweep":
        """One run as a `Result`, or a part of the grid as a `Sweep`. An optimizer may go by its label."""
        full = self._full_index(index)
        runs = None if is_traced((self.cause, full)) else _flat_indices(full, self.shape)
        checkpoint = None if runs is None else pieces.take(self.checkpoint, runs, self.cause.size)
        if any(isinstance(at, slice) for at in full):
            return Sweep.of(picking.block(self, full, checkpoint))
        return Result.of(picking.row(self, full, checkpoint))

    def select(self, **wanted: object) -> "Sweep":
        """The runs with those settings, as in `select(width=8, optimizer=["sgd", "adam"])`.

        One value takes its axis out of the shape, unless that is the last.
        An axis of models, keys or vectors goes by position.
        """
        self._require_plain()
        return Sweep.of(joining.select(self, wanted))

    @overload
    def best(self, by: Criterion = None, across: None = None, per: None = None) -> Result: ...
    @overload
    def best(self, by: Criterion = None, *, across: Names, per: Names | None = None) -> "Sweep": ...
    @overload
    def best(self, by: Criterion = None, across: None = None, *, per: Names) -> "Sweep": ...
    def best(self, by: Criterion = None, across: Names | None = None, per: Names | None = None) -> "Result | Sweep":
        """The best of the runs that did not fail; or with `across`, all runs of the setting with the best median.

        A run that was pruned never wins over one that went further.

        Args:
            by: `"loss"`; a metric's name, with a `-` in front if higher is better; `"steps"`, for the quickest to
                converge at a loss that is not far worse than the best; or a function of a `Result`, for its lowest
                value. By default it is the call's `monitor`, or else the loss.
            across: The axis, or axes, whose runs are repeats, such as "seed". A failed run counts as the worst.
            per: The axis, or axes, such as "optimizer", for each of whose values to pick a winner. One whose runs all
                failed has none.
        """
        self._require_plain()
        if callable(by):
            scores = np.full(self.cause.size, np.inf)
            for number in np.flatnonzero(~self.failed):
                scores[number] = float(by(Result.of(picking.numbered(self, number))))
        elif isinstance(by, str | None):
            scores = analysis.costs(self, by).ravel()
        else:
            raise ValueError(f"by must be 'loss', 'steps', a metric's name or a function of a Result, not {by!r}.")
        if not (scores < np.inf).any():
            reason = "no run converged near the best loss" if by == "steps" else "every run failed, or scored NaN"
            raise ValueError(f"There is no best run: {reason}. Print the sweep for advice.")
        if across is None and per is None:
            return self[np.unravel_index(np.nanargmin(analysis.without_pruned(self, scores)), self.shape)]
        repeats, apart = (self._axes_of(names) for names in (across, per))
        if not len(chosen := analysis.winners(self, scores, repeats, apart)):
            raise ValueError(
                f"There is no best setting across {across}: at each, half of the runs failed or were pruned, or they "
                "were cut short at different steps. Pruning keeps together an axis that is called a seed or a fold."
            )
        table = joining.Listing.of(self)
        if apart:  # These have the winners print as a table, with the measure that they won by.
            marks = (
                [(axis, "per") for axis in apart]
                + [(axis, "across") for axis in repeats]
                + [(by, "by")] * isinstance(by, str)
            )
            table = table._replace(roles=(*cast(list[tuple[str, str]], marks), *table.roles))
        pinned = [axis for axis in self.settings if axis not in repeats + apart]
        return Sweep.of(joining.arrange(table, chosen, pinned))

    def minima(self, tol: float = 1e-3) -> list[Minimum]:
        """The distinct points that converged runs reached, best first. Points within `tol` count as one."""
        self._require_plain()
        found = []
        for lanes in analysis.clusters(self, tol):
            index = np.unravel_index(lanes, self.shape)
            first = tuple(axis[0] for axis in index)
            params = ragged.pick(self.params, first)
            found.append(Minimum(params, float(self.loss[first]), len(lanes), index))
        return found

    def to_pandas(self) -> "DataFrame":
        """A `DataFrame` with a row for each run."""
        self._require_plain()
        return tables.to_pandas(self)

    def to_xarray(self) -> "Dataset":
        """A `Dataset` of the results and metrics, and of their curves under names like "loss_curve"."""
        self._require_plain()
        return tables.to_xarray(self)

    def __repr__(self) -> str:
        return summary.text(self) if self._is_plain else f"Sweep(shape={self.shape})"

    def _repr_html_(self) -> str | None:
        return summary.html(self) if self._is_plain else None

    @property
    def _is_plain(self) -> bool:
        return not is_traced(self.cause) and len(self.shape) == len(self.axes)

    def _axes_of(self, names: Names | None) -> list[str]:
        return [settings.axis_of(self, name) for name in ([names] if isinstance(names, str) else names or ())]

    def _require_plain(self) -> None:
        if not self._is_plain:
            raise TypeError(
                "This needs one sweep's values: call it outside jax.jit, and after jax.vmap pick one sweep "
                "with jax.tree.map(lambda a: a[i], runs)."
            )

    def _full_index(self, index: object) -> tuple[int | slice, ...]:
        if len(self.shape) != len(self.axes):
            self._require_plain()
        given = list(index) if isinstance(index, tuple) else [index]
        gap = next((place for place, at in enumerate(given) if at is ...), len(given))
        before, after = given[:gap], given[gap + 1 :]
        if (missing := len(self.shape) - len(before) - len(after)) < 0:
            raise IndexError(f"The sweep has {len(self.shape)} axes, {list(self.axes)}, but got {len(given)} indices.")

        def position(at: object, values: object, size: int) -> int | slice:
            if isinstance(at, str | Enum) and is_labels(values) and as_label(at) in values:
                return values.index(as_label(at))
            if isinstance(at, slice) and not range(size)[at]:
                raise IndexError(f"{at} picks none of an axis's {size} values.")
            if isinstance(at, slice) or is_traced(at):
                return cast(slice, at)
            if (number := np.asarray(at)).ndim or number.dtype.kind not in "iu":
                raise IndexError(f"Index a sweep by integers, slices or labels, not {at!r}; for more, use select().")
            if not -size <= number < size:
                raise IndexError(f"Index {at} is out of range for an axis of {size} values.")
            return int(number)

        full = [*before, *itertools.repeat(slice(None), missing), *after]
        return tuple(map(position, full, self.axes.values(), self.shape))


def _flat_indices(full: tuple[int | slice, ...], shape: tuple[int, ...]) -> np.ndarray:
    ranges = (np.atleast_1d(range(size)[at]) for at, size in zip(full, shape, strict=True))
    return np.ravel_multi_index(np.ix_(*ranges), shape).ravel()
