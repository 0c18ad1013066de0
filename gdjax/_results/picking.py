"""One run, or a block of the grid, out of a table."""

from typing import cast

import numpy as np

from gdjax._results import curves, ragged, settings
from gdjax._results.outcome import Row, Table
from gdjax._results.pieces import Checkpoint
from gdjax._solver.history import History
from gdjax._tracing.trees import is_traced

Index = tuple[int | slice, ...]  # With an entry for each axis.


def row(table: Table, index: Index, checkpoint: Checkpoint | None = None) -> Row:
    columns = table.columns.map(lambda column: ragged.pick(column, index))
    if isinstance(table.curves, list):
        history: History | None = curves.history(table.curves, np.asarray(table.lanes[index]))
    else:
        history = ragged.pick(table.curves, index)
    index = cast(tuple[int, ...], index)
    place = settings.place_at(table, index)
    shown = tuple((name, place[axis]) for name, axis in settings.shown(table, place).items())
    return Row(table.goal, columns, history, checkpoint, settings.setting_at(table, place), index, shown)


def numbered(table: Table, number: int | np.integer) -> Row:
    """The run at a flat index, to be looked at. It leaves out what `resume` needs, which takes time to gather."""
    return row(table, tuple(map(int, np.unravel_index(number, table.shape))))


def block(table: Table, index: Index, checkpoint: Checkpoint | None) -> Table:
    columns = table.columns.map(lambda column: ragged.pick(column, index))
    history = ragged.pick(table.curves, index) if isinstance(table.curves, History) else table.curves
    place, kept = dict(zip(table.axes, index, strict=True)), dict(table.settings)
    axes = {axis: settings.along(table.axes[axis], at) for axis, at in place.items() if isinstance(at, slice)}
    places = table.places and {axis: at[index] for axis, at in table.places.items()}
    for axis, at in place.items() if table.places is None else ():
        if is_traced(at):
            del kept[axis]
        else:  # An axis that leaves the shape stays a setting, as after `select`.
            positions = at if isinstance(at, slice) else np.array([at])
            kept[axis] = {name: settings.along(values, positions) for name, values in kept[axis].items()}
    return Table(table.goal, columns, history, checkpoint, axes, kept, places, table.roles, table.lanes[index])
