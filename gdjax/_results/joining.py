"""New sweeps from the runs of others. They have a grid's shape where their settings form one, or else are flat."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from gdjax._inputs.axes import Settings, as_label, is_labels, is_plain, is_scalars
from gdjax._results import curves, pieces, ragged, settings
from gdjax._results.outcome import Columns, Goal, Outcome, Table
from gdjax._solver.evidence import aligned
from gdjax._solver.history import Log
from gdjax._tracing.trees import is_array, is_key

_PRINTED = 6e-6  # Results print six digits, which are this near to the number.


class Listing(NamedTuple):
    """Runs in one row each."""

    goal: Goal
    columns: Columns
    logs: list[Log] | None
    lanes: np.ndarray  # Each run's number in `logs`.
    checkpoint: pieces.Checkpoint | None
    roles: tuple[tuple[str, str], ...]
    settings: Settings
    places: dict[str, np.ndarray]
    size: int

    @property
    def numbers(self) -> np.ndarray:
        """A number for each run, which those with the same settings share."""
        return settings.number_rows(list(self.places.values()), self.size)

    @classmethod
    def of(cls, runs: Outcome) -> "Listing":
        """A `Result` is a listing of one run, with no settings."""
        ndim, size = len(runs.shape), runs.cause.size
        columns = runs.columns.map(lambda column: ragged.flat(jax.device_get(column), ndim))
        logs = None if runs.curves is None else curves.as_logs(runs.curves, ndim)
        if not isinstance(runs, Table):
            return cls(runs.goal, columns, logs, np.arange(size), runs.checkpoint, (), {}, {}, size)
        lanes = np.ravel(runs.lanes) if isinstance(runs.curves, list) else np.arange(size)
        return cls(
            runs.goal, columns, logs, lanes, runs.checkpoint, runs.roles, runs.settings, settings.places(runs), size
        )


def arrange(table: Listing, chosen: np.ndarray, pinned: Sequence[str] = ()) -> Table:
    """A sweep of the `chosen` runs, whose shape lacks those of the `pinned` axes that have one value."""
    found = {axis: at[chosen] for axis, at in table.places.items() if at[chosen].max() >= 0}
    kept, places, sizes = {}, {}, {}
    for axis, at in found.items():
        is_used = np.bincount(at[at >= 0]) > 0
        kept[axis] = {
            name: settings.along(values, np.flatnonzero(is_used)) for name, values in table.settings[axis].items()
        }
        places[axis] = np.where(at >= 0, np.cumsum(is_used)[at] - 1, -1).astype(np.int32)
        sizes[axis] = int(is_used.sum())
    order = np.argsort(settings.number_rows(list(places.values()), len(chosen)), kind="stable")
    is_grid = math.prod(sizes.values()) == len(chosen) and all(at.min() >= 0 for at in places.values())
    sizes = {axis: size for axis, size in sizes.items() if size > 1 or axis not in pinned} or sizes
    index = chosen[order].reshape(list(sizes.values()) if is_grid else -1)
    return Table(
        table.goal,
        table.columns.map(lambda column: ragged.pick(column, index)),
        table.logs,
        pieces.take(table.checkpoint, index.ravel(), table.size),
        axes={axis: kept[axis][axis] for axis in sizes} if is_grid else {"run": np.arange(len(chosen))},
        settings=kept,
        places=None if is_grid else {axis: at[order] for axis, at in places.items()},
        roles=table.roles,
        lanes=table.lanes[index],
    )


def select(runs: Table, wanted: Mapping[str, object]) -> Table:
    table, is_chosen, pinned = Listing.of(runs), np.ones(runs.cause.size, bool), settings.pinned(runs)
    for name, given in wanted.items():
        axis, values = settings.axis_of(runs, name), settings.values_of(runs, name)
        if is_labels(values):  # `concat` keeps keys such as True or (8, 2) as text.
            is_several = isinstance(given, list | tuple | np.ndarray) and str(given) not in values
            given = list(map(as_label, cast(list[object], given))) if is_several else as_label(given)
        at, asked = table.places[axis], np.asarray(given)
        choices = np.asarray(values) if is_plain(values) else np.arange(at.max() + 1)
        is_chosen &= (at >= 0) & _is_among(name, choices, asked.ravel())[at]
        pinned += [axis] * (asked.ndim == 0)
    if not is_chosen.any():
        raise ValueError(f"No run has all of the settings {dict(wanted)}.")
    return arrange(table, np.flatnonzero(is_chosen), pinned)


def _is_among(name: str, choices: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Which of an axis's values were asked for. A float stands for the nearest, if the two print alike."""
    if choices.dtype.kind == "f" and asked.dtype.kind in "fiu":
        ordered = np.unique(choices).astype(float)
        nearest = ordered[np.searchsorted(ordered[:-1] / 2 + ordered[1:] / 2, asked)]
        asked = np.where(np.isclose(asked, nearest, rtol=_PRINTED, atol=0), nearest, asked)
    is_comparable = (choices.dtype.kind == "U") == (asked.dtype.kind == "U")
    for value in asked[~np.isin(asked, choices)] if is_comparable else asked:
        raise ValueError(
            f"No run has {name}={np.asarray(value).item()!r}. The values are {np.array2string(choices, threshold=20)}."
        )
    return np.isin(choices, asked)


def join(tables: list[Listing], by_position: bool) -> Listing:
    """An axis of models or data goes by position if it differs in shape, and with `by_position` if at all."""
    sizes = [table.size for table in tables]
    layouts = {(axis, frozenset(members)) for table in tables for axis, members in table.settings.items()}
    uses = Counter(name for _, names in layouts for name in names)
    if disputed := {axis for axis, names in layouts if any(uses[name] > 1 for name in names)}:
        tables = [_taken_apart(table, disputed) for table in tables]
    axes = dict.fromkeys(axis for table in tables for axis in table.settings)
    merged = {axis: _merge(axis, tables, by_position) for axis in axes}
    evidence = aligned([table.columns.evidence for table in tables])
    columns = [table.columns._replace(evidence=own) for table, own in zip(tables, evidence, strict=True)]
    firsts = np.cumsum([0, *(sum(len(log.ends.step) for log in table.logs or ()) for table in tables)])
    return Listing(
        goal=tables[0].goal,
        columns=Columns._make(ragged.join(list(parts), sizes) for parts in zip(*columns, strict=True)),
        logs=[log for table in tables for log in table.logs or ()] or None,
        lanes=np.concatenate([table.lanes + first for table, first in zip(tables, firsts, strict=False)]),
        checkpoint=pieces.join([table.checkpoint for table in tables], sizes),
        roles=tuple(dict.fromkeys(role for table in tables for role in table.roles)),
        settings={axis: merged[axis][0] for axis in axes},
        places={axis: merged[axis][1] for axis in axes},
        size=sum(sizes),
    )


def _taken_apart(table: Listing, axes: set[str]) -> Listing:
    """Each setting on `axes` gets an axis of its own, since the sweeps pair it with different others."""
    apart: Settings = {}
    places = {}
    for axis, members in table.settings.items():
        for name, values in members.items():
            own = name if axis in axes else axis
            apart.setdefault(own, {})[name], places[own] = values, table.places[axis]
    return table._replace(settings=apart, places=places)


def _merge(axis: str, tables: list[Listing], by_position: bool) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The distinct values on an axis, with numbers sorted if any are new, and each run's position among them."""
    parts = [table.settings[axis] for table in tables if axis in table.settings]
    agree = _are_equal if by_position else _are_alike
    if not all(agree(parts[0], part) for part in parts[1:]):
        parts = [{name: v if is_plain(v) else np.arange(_length(v)) for name, v in part.items()} for part in parts]
    if not all(_are_alike(parts[0], part) for part in parts):
        raise ValueError(f"concat: the values on the axis {axis} are labels in some sweeps and not in others.")
    every = {name: _concatenate([part[name] for part in parts]) for name in parts[0]}
    is_coarse = any(getattr(values, "dtype", None) == np.float32 for part in parts for values in part.values())
    ranks = settings.number_rows([_ranks(values, is_coarse) for values in every.values()], _length(every[axis]))
    firsts = np.unique(ranks, return_index=True)[1]
    if firsts.max() < _length(parts[0][axis]) or not is_scalars(every[axis]):
        ranks, firsts = np.argsort(np.argsort(firsts))[ranks], np.sort(firsts)
    renumbered, places = iter(np.split(ranks, np.cumsum([_length(part[axis]) for part in parts]))), []
    for table in tables:
        at = table.places.get(axis, np.full(table.size, -1))
        places.append(np.where(at >= 0, next(renumbered)[at], -1) if axis in table.places else at)
    return {name: settings.along(values, firsts) for name, values in every.items()}, np.concatenate(places)


def _ranks(values: object, is_coarse: bool) -> np.ndarray:
    """A number for each position, which equal values share. If `is_coarse`, floats are compared in 32 bits."""
    if is_plain(values):
        array = np.asarray(values)
        return np.unique(
            array.astype(np.float32) if is_coarse and array.dtype.kind == "f" else array, return_inverse=True
        )[1]
    leaves = [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(values) if is_array(x)]
    rows = np.hstack([np.ascontiguousarray(leaf).reshape(len(leaf), -1).view(np.uint8) for leaf in leaves])
    return np.unique(rows.view(f"V{rows.shape[1]}")[:, 0], return_inverse=True)[1]


def _length(values: object) -> int:
    return len(values) if is_labels(values) else next(len(x) for x in jax.tree.leaves(values) if is_array(x))


def _concatenate(parts: list[np.ndarray]) -> np.ndarray:
    return (
        cast(np.ndarray, [label for part in parts for label in part])
        if is_labels(parts[0])
        else ragged.concatenate(parts)
    )


def _are_alike(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> bool:
    return all(is_labels(second[n]) if is_labels(first[n]) else ragged.are_alike(first[n], second[n]) for n in first)


def _are_equal(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> bool:
    if not _are_alike(first, second) or any(_length(first[name]) != _length(second[name]) for name in first):
        return False
    halves = (_ranks(_concatenate([first[name], second[name]]), False).reshape(2, -1) for name in first)
    return all(np.array_equal(one, other) for one, other in halves)
