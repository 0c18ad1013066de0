"""Joining sweeps into one study."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar, cast

import numpy as np

from gdjax._inputs.axes import as_label, is_plain
from gdjax._results import joining, ragged, settings
from gdjax._results.joining import Listing
from gdjax._results.outcome import Outcome
from gdjax._results.pieces import Piece
from gdjax._results.result import Result
from gdjax._results.runs import Sweep
from gdjax._resume import identity
from gdjax._tracing.trees import is_traced

Key = TypeVar("Key", bound=Hashable)

_MEND = "To keep them apart, give them labels, as in concat({'a': first, 'b': second}, 'variant')."


def concat(parts: Sequence[Sweep] | Mapping[Key, Sweep | Result], name: str | None = None) -> Sweep:
    """Join the runs of several sweeps. They form a grid if their settings do, and otherwise a flat list.

    >>> import gdjax
    >>> coarse, fine = (gdjax.sweep(abs, 1, learning_rate=rates, max_steps=0) for rates in ([0.1, 0.4], [0.2]))
    >>> concat([coarse, fine]).axes
    {'learning_rate': array([0.1, 0.2, 0.4])}

    Args:
        parts: A list of sweeps of one problem, whose new rates or seeds join their axis, sorted. Or a dict of sweeps
            or results by label, which may differ in the model, the data, the optimizer and the grid.
        name: For a dict, the name of the new first axis, which holds its keys.
    """
    is_labelled = isinstance(parts, Mapping)
    items = list(parts.values() if isinstance(parts, Mapping) else parts)
    if (
        isinstance(parts, Outcome)
        or not items
        or not all(isinstance(x, Outcome if is_labelled else Sweep) for x in items)
    ):
        raise TypeError("concat takes a list of sweeps, or a dict of sweeps or results by label.")
    if is_labelled != isinstance(name, str):
        raise TypeError("concat takes a name exactly when it gets a dict, as in concat({8: a, 16: b}, 'width').")
    if any(is_traced(item.cause) or len(item.shape) != len(getattr(item, "axes", ())) for item in items):
        raise TypeError("concat needs the values of whole calls: use it outside jax.jit and jax.vmap.")
    tables = list(map(Listing.of, items))
    _check_fields(tables)
    if isinstance(parts, Mapping) and name is not None:
        table = labelled(parts, name)
    else:
        _check_axes(tables)
        table = joining.join(tables, by_position=False)
        _check_one_problem(tables, table)
    pinned = [axis for item in items if isinstance(item, Sweep) for axis in settings.pinned(item)]
    runs = Sweep.of(joining.arrange(table, np.arange(table.size), pinned))
    numbers = table.numbers
    if (twice := np.bincount(numbers)[numbers] > 1).any():
        run = Sweep.of(joining.arrange(table, np.flatnonzero(twice)[:1]))
        raise ValueError(
            f"concat would hold the same run twice, at {settings.describe(run, 0)}: select one of the two."
        )
    return runs


def labelled(parts: Mapping[Key, Outcome], name: str) -> Listing:
    """The runs of all parts, with their keys on a new first axis."""
    labels, tables = _labels(list(parts)), map(Listing.of, parts.values())
    return joining.join([_labelled(x, as_label(name), labels, at) for at, x in enumerate(tables)], by_position=True)


def _check_fields(tables: list[Listing]) -> None:
    first, *others = tables
    for other in others:
        differences = {
            "stop": first.goal.rules != other.goal.rules,
            "maximize": first.goal.maximized != other.goal.maximized,
            "monitor": first.goal.monitor != other.goal.monitor,
            "record": (first.logs is None) != (other.logs is None),
            "record's logs": _log_names(first) != _log_names(other),
            "record's metrics": not ragged.are_alike(first.columns.metrics, other.columns.metrics),
        }
        for argument in filter(differences.get, differences):
            raise ValueError(f"concat: the sweeps differ in {argument}, so their runs cannot be compared.")


def _log_names(table: Listing) -> set[str]:
    return {name for log in table.logs or () for name in log.ends.logs or ()}


def _check_axes(tables: list[Listing]) -> None:
    names = [sorted(name for members in table.settings.values() for name in members) for table in tables]
    if any(found != names[0] for found in names):
        raise ValueError(f"concat: the sweeps vary different settings, {names}. {_MEND}")


def _check_one_problem(tables: list[Listing], joined: Listing) -> None:
    """Only runs with different labels from an earlier `concat` may differ in what no axis shows."""
    roles = joined.roles

    def place(run: int, role: str) -> tuple[int, ...]:
        axes = (axis for axis, members in joined.settings.items() if any((name, role) in roles for name in members))
        return tuple(joined.places[axis][run] for axis in axes)

    seen: dict[tuple[int, ...], dict[tuple[int, ...], Piece]] = {}
    for table, first in zip(tables, np.cumsum([0, *(table.size for table in tables)]), strict=False):
        for piece in table.checkpoint["pieces"] if table.checkpoint else []:
            label, optimizer = (place(first + piece["runs"][0], role) for role in ("concat", "optimizer"))
            known = seen.setdefault(label, {})
            other = known.get(optimizer) or next(iter(known.values()), None)
            if other and (argument := identity.between_calls(other, piece, but_optimizers=optimizer not in known)):
                raise ValueError(f"concat: the sweeps differ in {argument}, which no axis shows. {_MEND}")
            known.setdefault(optimizer, piece)
    for axis, members in joined.settings.items():
        parts = [table.settings[axis][axis] for table in tables if axis in table.settings]
        if is_plain(members[axis]) and not all(map(is_plain, parts)) and "concat" not in dict(roles).values():
            raise ValueError(
                f"concat: the values on the axis {axis} differ in structure, so it cannot tell which are the same. "
                f"If a sweep came from a file, load it with like=. {_MEND}"
            )


def _labels(keys: list[Hashable]) -> np.ndarray | list[str]:
    is_numbers = all(isinstance(key, int | float | np.number) and not isinstance(key, bool) for key in keys)
    return np.array(keys) if is_numbers else list(map(as_label, keys))


def _labelled(table: Listing, name: str, labels: np.ndarray | list[str], at: int) -> Listing:
    if any(name in members for members in table.settings.values()):
        raise ValueError(f"concat: the sweeps have a setting {name!r} already, so give the new axis another name.")
    axis = {name: {name: cast(np.ndarray, labels)}}
    roles = (name, "concat"), *table.roles
    return table._replace(
        roles=roles, settings=axis | table.settings, places={name: np.full(table.size, at)} | table.places
    )
