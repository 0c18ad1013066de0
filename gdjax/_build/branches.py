"""A result as `x0`: the trunk, from which a call's runs go on."""

from typing import TypeVar, cast

import jax
import numpy as np

from gdjax._build.opt_state import StateLayout, is_clock
from gdjax._inputs.axes import Grid, is_labels
from gdjax._inputs.checks import as_leaf
from gdjax._results import opt_states, ragged, settings
from gdjax._results.joining import Listing
from gdjax._results.outcome import Outcome, Table
from gdjax._solver.problem import Inherited
from gdjax._tracing.packing import Packing
from gdjax._tracing.trees import Leaves, Swept, is_traced, map_arrays

T = TypeVar("T")


class Trunk:
    def __init__(self, earlier: Outcome, grid: Grid, max_steps: int) -> None:
        """This gives `grid` the trunk's axes."""
        if is_traced((earlier.cause, max_steps)) or len(earlier.shape) != len(getattr(earlier, "axes", ())):
            raise TypeError("x0 is a result from under jax.jit or jax.vmap. There, give its params instead.")
        if np.max(earlier.steps) > max_steps:
            raise ValueError(f"max_steps is the total, and x0 has taken {np.max(earlier.steps):,} steps already.")
        self.runs, self._grid = Listing.of(earlier), grid
        self._axis = _inherit_axes(earlier, grid) if isinstance(earlier, Table) else None
        params, state = ragged.stacked(self.runs.columns.params), ragged.stacked(self.runs.columns.state)
        if params is None or isinstance(params, ragged.Ragged):
            raise ValueError("x0 has runs that kept no parameters, or models of several shapes: select some first.")
        self.params, self.state, self.steps = self._spread((params, state, self.runs.columns.steps.astype(np.int32)))

    def run_of(self, lanes: np.ndarray) -> np.ndarray:
        return np.zeros_like(lanes) if self._axis is None else self._grid.position(self._axis, lanes)

    def inherited(self, layout: StateLayout) -> Inherited | None:
        """A run keeps its optimizer's state if that has the same arrays. Schedules go on from its step in any case."""
        places, count, steps = layout.places(), self.runs.size, self.runs.columns.steps
        wanted = {name: place.shape for name, place in places.items() if not is_clock(name)}
        arrays = {name: np.array(steps, np.int32) for name in places.keys() - wanted.keys()}
        is_kept = np.zeros(count, bool)
        for piece in self.runs.checkpoint["pieces"] if self.runs.checkpoint else []:
            held = opt_states.by_name(piece)
            if held is None and "places" not in piece["call"] and piece["state"].get("optimizer") and wanted:
                raise ValueError(
                    "x0 was saved by an earlier release, which did not name the optimizer's state. Resume its call "
                    "first, with no more steps, and branch from that result; or give x0=result.params."
                )
            if held is None or {name: x.shape[1:] for name, x in held.items() if not is_clock(name)} != wanted:
                continue
            is_kept[piece["runs"]] = True
            for name in held.keys() & places.keys():
                if name not in arrays:
                    arrays[name] = np.zeros((count, *held[name].shape[1:]), held[name].dtype)
                arrays[name][piece["runs"]] = held[name]
        if not arrays:
            return None
        packing = Packing(layout.packing.packs + layout.trained.packs)
        state, always = dict[int, jax.Array](), []
        for pack, names in enumerate(packing.group(places)):
            if all(name in arrays for name in names):
                (state[pack],) = Packing(packing.packs[pack : pack + 1]).pack(cast(Leaves, [arrays[n] for n in names]))
                always += [pack] if all(map(is_clock, names)) else []
        return Inherited(*self._spread((state, as_leaf(is_kept))), tuple(always))

    def _spread(self, tree: T) -> T:
        """From arrays with a row for each of the trunk's runs. One that all of them share is held once."""

        def spread(rows: jax.Array) -> object:
            is_shared = self._axis is None or (isinstance(rows, np.ndarray) and rows.strides[0] == 0)
            return rows[0, ...] if is_shared else Swept(rows, cast(str, self._axis))

        return map_arrays(spread, tree)


def _inherit_axes(trunk: Table, grid: Grid) -> str:
    """Returns the name of the axis along which the trunk's runs lie."""
    roles = dict(trunk.roles)
    if trunk.places is None:
        return grid.inherit({axis: trunk.settings[axis] for axis in trunk.axes}, trunk.shape, roles)
    columns: dict[str, np.ndarray] = {"run": np.arange(trunk.cause.size)}
    for name in settings.shown(trunk):
        column = settings.column(trunk, name)
        columns[name] = (
            cast(np.ndarray, list(map(str, column))) if is_labels(settings.values_of(trunk, name)) else column
        )
    return grid.inherit({"run": columns}, trunk.shape, roles | {"run": "start"})
