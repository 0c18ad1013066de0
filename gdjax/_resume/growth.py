"""A grid that grows: a call that has all the runs of its checkpoint, and more."""

import collections
from collections.abc import Hashable, Mapping

import jax
import numpy as np

from gdjax._inputs.axes import Grid, is_labels
from gdjax._results import pieces, ragged, settings
from gdjax._results.joining import Listing
from gdjax._results.outcome import Table
from gdjax._resume.states import require
from gdjax._tracing.trees import split


def on_grid(earlier: Table, grid: Grid) -> Listing:
    """The saved runs in the places that they have in `grid`. The other places have no state and no history."""
    table, now = Listing.of(earlier), grid.settings()[0]
    require(set(table.settings) <= set(now), "the axes differ")
    places, lanes = grid.places(), np.arange(grid.size)
    columns = []
    for axis, members in now.items():
        saved = table.places.get(axis, np.full(table.size, -1))
        moved = _positions(table.settings[axis], members, axis) if axis in table.settings else np.zeros(1, int)
        columns.append(np.concatenate([np.where(saved >= 0, moved[saved], -1), places[axis]]))
    numbers = settings.number_rows(columns, table.size + grid.size)
    lane_of = np.full(numbers.max() + 1, -1)
    lane_of[numbers[table.size :]] = lanes
    targets = lane_of[numbers[: table.size]]
    require(targets.min() >= 0 and len(np.unique(targets)) == table.size, "the axes differ")
    chosen = np.full(grid.size, -1)
    chosen[targets] = np.arange(table.size)
    return table._replace(
        columns=table.columns.map(lambda column: ragged.pick(column, chosen.clip(0))),
        lanes=np.where(chosen >= 0, table.lanes[chosen], -1),
        checkpoint=pieces.take(table.checkpoint, chosen, table.size),
        size=grid.size,
    )


def _positions(then: Mapping[str, np.ndarray], now: Mapping[str, np.ndarray], axis: str) -> np.ndarray:
    """Where each saved value of an axis is now."""
    free: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
    for position, key in enumerate(_keys(now)):
        free[key].append(position)
    positions = [free[key].popleft() if free[key] else -1 for key in _keys(then)]
    require(min(positions) >= 0, f"the values on the axis {axis} differ")
    return np.array(positions)


def _keys(members: Mapping[str, np.ndarray]) -> list[Hashable]:
    """One for each position. Numbers count in 32 bits, since a longer `geomspace` may round them differently."""
    columns: list[list[Hashable]] = []
    for values in members.values():
        if is_labels(values):
            columns.append(list(values))
            continue
        for leaf in map(np.asarray, jax.device_get(split(values)[0])):
            is_small = leaf.dtype.kind == "f" or (leaf.dtype.kind == "i" and np.abs(leaf).max() < 2**24)
            columns.append([row.tobytes() for row in (leaf.astype(np.float32) if is_small else leaf)])
    return list(zip(*columns, strict=True))
