"""The result of a sweep: a grid of runs, and ways to pick from it."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, SupportsFloat, cast, overload

import numpy as np
from chex import ArrayTree

from gdjax._descent.history import History, Log
from gdjax._results import analysis, summary
from gdjax._results.result import Outcome, Result, on_device
from gdjax._tracing.trees import is_traced, map_arrays

if TYPE_CHECKING:
    from pandas import DataFrame

Place = int | np.integer | str


@dataclass(frozen=True)
class Minimum:
    """A point that converged runs reached: the best of them, how many they were, and where in the grid."""

    params: ArrayTree
    loss: float
    count: int
    index: tuple[np.ndarray, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Outcome):
    """The fields of `Result` with the grid's shape in front. `axes` has each axis's values, by name."""

    axes: dict[str, np.ndarray]  # Or a list of labels, or a pytree of arrays.
    roles: tuple[tuple[str, str], ...]  # Pairs of an axis and an argument that it stands for.
    lanes: np.ndarray  # Each run's number in `curves`.

    @functools.cached_property
    def history(self) -> History | None:
        """Padded with NaN to the longest run."""
        return self.curves.history(np.asarray(self.lanes)) if isinstance(self.curves, Log) else self.curves

    @property
    def status(self) -> np.ndarray:
        """The number of each run's `Status`."""
        return self._status_numbers

    @property
    def message(self) -> np.ndarray:
        return np.array([self[index].message for index in np.ndindex(self.shape)], object).reshape(self.shape)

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
        picked = {name: analysis.along(values, at) for (name, values), at in zip(self.axes.items(), full, strict=True)}
        fields = {name: getattr(self, name) for name in ("rules", "maximized", "monitor", "curves")} | {
            "checkpoint": None
        }
        on_grid = ["params", "state", "loss", "grad_norm", "aux", "metrics", "steps", "cause", "evidence"]
        for name in [*on_grid, "curves"] if isinstance(self.curves, History) else on_grid:
            fields[name] = map_arrays(lambda leaf: leaf[full], getattr(self, name))
        if axes := {name: picked[name] for name, at in zip(self.axes, full, strict=True) if isinstance(at, slice)}:
            return Sweep.of(fields | {"axes": axes, "roles": self.roles, "lanes": self.lanes[full]})
        if isinstance(self.curves, Log):
            fields["curves"] = self.curves.history(np.asarray(self.lanes[full]))
        fields["params"], fields["state"] = on_device((fields["params"], fields["state"]))
        return Result.of(fields | {"setting": picked, "index": full})

    def best(self, by: str | Callable[[Result], SupportsFloat] | None = None) -> Result:
        """The best of the runs that did not fail.

        Args:
            by: `"loss"`; a metric's name, with a `-` in front if higher is better; `"steps"`, for the quickest to
                converge at a loss that is not far worse than the best; or a function of a `Result`, for its lowest
                value. By default it is the call's `monitor`, or else the loss.
        """
        self._require_plain()
        if callable(by):
            scores = np.full(self.shape, np.nan)
            for index in zip(*np.nonzero(~self.failed), strict=True):
                scores[index] = float(by(self[index]))
        elif by == "steps":
            scores = np.where(analysis.succeeded(self), self.steps, np.nan)
        elif isinstance(by, str | None):
            _, values, sign = analysis.measure(self, by)
            scores = np.where(self.failed, np.nan, sign * values)
        else:
            raise ValueError(f"by must be 'loss', 'steps', a metric's name or a function of a Result, not {by!r}.")
        if (candidates := np.flatnonzero(~np.isnan(scores))).size == 0:
            reason = "no run converged near the best loss" if by == "steps" else "every run failed, or scored NaN"
            raise ValueError(f"There is no best run: {reason}. Print the sweep for advice.")
        return self[np.unravel_index(candidates[scores.flat[candidates].argmin()], self.shape)]

    def minima(self, tol: float = 1e-3) -> list[Minimum]:
        """The distinct points that converged runs reached, best first. Points within `tol` count as one."""
        self._require_plain()
        found = []
        for lanes in analysis.clusters(self, tol):
            index = np.unravel_index(lanes, self.shape)
            first = tuple(axis[0] for axis in index)
            params = map_arrays(operator.itemgetter(first), self.params)
            found.append(Minimum(params, float(self.loss[first]), len(lanes), index))
        return found

    def to_pandas(self) -> "DataFrame":
        """A `DataFrame` with a row for each run."""
        self._require_plain()
        return analysis.table(self)

    def __repr__(self) -> str:
        return summary.text(self) if self._is_plain else f"Sweep(shape={self.shape})"

    def _repr_html_(self) -> str | None:
        return summary.html(self) if self._is_plain else None

    @property
    def _is_plain(self) -> bool:
        return not is_traced(self.cause) and len(self.shape) == len(self.axes)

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
            if isinstance(at, str) and analysis.is_labels(values) and at in values:
                return values.index(at)
            if isinstance(at, slice) and not range(size)[at]:
                raise IndexError(f"{at} picks none of an axis's {size} values.")
            if isinstance(at, slice) or is_traced(at):
                return cast(slice, at)
            if (number := np.asarray(at)).ndim or number.dtype.kind not in "iu":
                raise IndexError(f"Index a sweep by integers, slices or labels, not {at!r}; for more, use to_pandas().")
            if not -size <= number < size:
                raise IndexError(f"Index {at} is out of range for an axis of {size} values.")
            return int(number)

        full = [*before, *itertools.repeat(slice(None), missing), *after]
        return tuple(map(position, full, self.axes.values(), self.shape))
