"""A sweep as a table: each run's place on each axis, its settings there, and the runs that repeat one setting."""

from collections.abc import Iterable, Mapping
from typing import TypeVar, cast

import numpy as np

from gdjax._inputs.axes import DATA_ROLES, is_labels, is_plain, is_scalars, seed_axes
from gdjax._results.medians import Medians, median_by_group
from gdjax._results.messages import describe_setting
from gdjax._results.outcome import Table
from gdjax._tracing.trees import map_arrays
from gdjax._tracing.types import ArrayTree

T = TypeVar("T")


def along(values: T, at: int | np.integer | slice | np.ndarray) -> T:
    """An axis's values at a position, or at several."""
    if is_labels(values):
        return cast(T, [values[i] for i in at] if isinstance(at, np.ndarray) else values[at])
    return map_arrays(lambda leaf: leaf[at], values)


def places(runs: Table) -> dict[str, np.ndarray]:
    """Each run's position on each axis, in the order of `np.ravel`. It is -1 on an axis that the run does not have."""
    if runs.places is not None:
        return runs.places
    found = dict(zip(runs.axes, np.indices(runs.shape, np.int32).reshape(len(runs.shape), -1), strict=True))
    return dict.fromkeys(runs.settings, np.zeros(runs.cause.size, np.int32)) | found


def pinned(runs: Table) -> list[str]:
    """The axes of which `select` or `best` left one value, and which are no part of the grid's shape."""
    return [axis for axis in runs.settings if axis not in runs.axes and runs.places is None]


def place_at(runs: Table, index: tuple[int, ...]) -> dict[str, int]:
    """The positions of one run, on the axes that it has."""
    if runs.places is None:
        return dict.fromkeys(runs.settings, 0) | dict(zip(runs.axes, index, strict=True))
    return {axis: int(at[index]) for axis, at in runs.places.items() if at[index] >= 0}


def place_of(runs: Table, run: int) -> dict[str, int]:
    """The same, by the run's flat index."""
    return place_at(runs, tuple(map(int, np.unravel_index(run, runs.shape))))


def setting_at(runs: Table, place: Mapping[str, int]) -> dict[str, ArrayTree]:
    return {name: along(values, at) for axis, at in place.items() for name, values in runs.settings[axis].items()}


def shown(runs: Table, axes: Iterable[str] | None = None) -> dict[str, str]:
    """The settings that tell runs apart, with their axes. A name that only joins other settings is left out."""
    roles = dict(runs.roles)
    found: dict[str, str] = {}
    for axis in runs.settings if axes is None else axes:
        others = [name for name, values in runs.settings[axis].items() if name != axis and is_plain(values)]
        only_joins = roles.get(axis) not in DATA_ROLES and any(roles.get(name) == roles.get(axis) for name in others)
        found |= dict.fromkeys(others if only_joins else [axis, *others], axis)
    return found


def describe(runs: Table, run: int, left_out: Iterable[str] = ()) -> str:
    """The settings of one run as text, without those of some axes."""
    place = {axis: at for axis, at in place_of(runs, run).items() if axis not in left_out}
    return describe_setting(setting_at(runs, place), [(name, place[axis]) for name, axis in shown(runs, place).items()])


def axis_of(runs: Table, name: str) -> str:
    for axis, members in runs.settings.items():
        if name in members:
            return axis
    raise ValueError(f"The sweep has no setting {name!r}, only {[n for m in runs.settings.values() for n in m]}.")


def values_of(runs: Table, name: str) -> np.ndarray:
    return runs.settings[axis_of(runs, name)][name]


def column(runs: Table, name: str) -> np.ndarray:
    """Each run's value of a setting; its position if that is no number or label; NaN or None if it has none."""
    values, at = values_of(runs, name), places(runs)[axis_of(runs, name)]
    found = np.array(values, object)[at] if is_labels(values) else np.asarray(values)[at] if is_scalars(values) else at
    return found if at.min() >= 0 else np.where(at >= 0, found, np.array(None if is_labels(values) else np.nan))


def rates(runs: Table) -> list[str]:
    """The settings that are learning rates, whatever they are called."""
    return [name for name in shown(runs) if (name, "learning_rate") in runs.roles]


def optimizer_axes(runs: Table) -> list[str]:
    """Those that have more than one."""
    axes = [axis for axis in runs.settings if axis == "optimizer" or (axis, "optimizer") in runs.roles]
    return [axis for axis in axes if is_labels(runs.settings[axis][axis]) and np.ptp(places(runs)[axis])]


def seeds(runs: Table) -> list[str]:
    """The axes of seeds, which have more than one."""
    found = places(runs) if (axes := seed_axes(runs.settings)) else {}
    return [axis for axis in axes if found[axis].max() > 0]


def repeats(runs: Table) -> list[str]:
    """The axes that repeat one experiment: those of seeds, and of starts."""
    with_rates, seeded = {axis_of(runs, name) for name in rates(runs)}, seeds(runs)
    return [
        axis for axis in runs.settings if axis in seeded or ((axis, "start") in runs.roles and axis not in with_rates)
    ]


def groups(runs: Table, axes: Iterable[str]) -> np.ndarray:
    """A number from 0 up for each run, which those share that have the same positions on `axes`."""
    found = places(runs)
    return number_rows([found[axis] for axis in axes], runs.cause.size)


def number_rows(columns: list[np.ndarray], count: int) -> np.ndarray:
    """The rank of each row among the distinct rows of a table of positions."""
    numbers = np.zeros(count, np.int64)
    for at in columns:
        numbers = numbers * (int(at.max()) + 2) + at + 1
        if numbers.max() > 4 * count:
            numbers = np.unique(numbers, return_inverse=True)[1]
    return (np.cumsum(np.bincount(numbers) > 0) - 1)[numbers]


def medians(runs: Table, scores: np.ndarray, across: Iterable[str]) -> Medians:
    found = median_by_group(np.ravel(scores), groups(runs, [axis for axis in runs.settings if axis not in across]))
    is_cut = np.ravel(runs.was_cut_short)
    group, steps, some = found.group[is_cut], np.ravel(runs.steps)[is_cut], np.zeros(len(found.median), int)
    some[group] = steps
    found.median[group[steps != some[group]]] = np.nan
    return found
