"""The lanes that one call of a stage works on. Their state stays on their device from call to call."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._inputs.checks import as_leaf
from gdjax._lowering.strategy import Strategy
from gdjax._solver.run import Fields, State
from gdjax._solver.status import Cause
from gdjax._tracing.trees import Leaves

T = TypeVar("T")


@dataclass(eq=False)
class Batch:
    """The state has `plan.capacity` rows: those of `lanes`, and then padding, which counts as ended."""

    plan: Strategy
    device: jax.Device
    lanes: np.ndarray
    max_steps: int
    state: State = field(init=False)
    # The host's copy of what scheduling needs. Its `cause` overrides the state's, so that the host can end a lane.
    cause: np.ndarray = field(init=False)
    step: np.ndarray = field(init=False)
    loss: np.ndarray = field(init=False)
    live: np.ndarray = field(init=False)  # Whether the lane has steps left to take.
    busy_tiles: int = field(init=False)  # The tiles that have a live lane.
    clock: int = field(init=False)  # The step of the live lane that is furthest behind.
    per_lane: Leaves | None = None  # The lanes' swept values, if they are small enough to keep.
    _fetched: Fields | None = None

    @property
    def has_state(self) -> bool:
        """It has none before its first stage, nor after a stage has failed that was free to overwrite it."""
        leaves = jax.tree.leaves(getattr(self, "state", None))
        return bool(leaves) and not any(isinstance(leaf, Array) and leaf.is_deleted() for leaf in leaves)

    def hand_over(self) -> State:
        """The state, with the host's causes."""
        cause = np.full(self.plan.capacity, Cause.BUDGET, np.int32)
        cause[: len(self.lanes)] = self.cause
        return self.state.with_cause(cast(Array, cause[0] if self.plan.is_bare else cause))

    def store(self, state: State, progress: Sequence[Array | np.ndarray]) -> None:
        self.state, self._fetched = state, None
        cause, self.step, self.loss = (np.asarray(values).reshape(-1)[: len(self.lanes)] for values in progress)
        self.set_cause(cause)

    def fields(self, with_state: bool = True) -> Fields:
        """The rows of `lanes`, on the host. An array that stands in several places is still one."""
        progress = {"step": [as_leaf(self.step)], "cause": [as_leaf(self.cause)]}
        if not with_state:
            return progress | {"params": []}
        if self._fetched is None:
            leaves = {id(leaf): leaf for leaf in jax.tree.leaves(self.state)}
            on_host = dict(zip(leaves, self.fetch(list(leaves.values())), strict=True))
            self._fetched = jax.tree.map(lambda leaf: on_host[id(leaf)], self.state.fields())
        return self._fetched | progress

    def release(self) -> State:
        """`hand_over`, after which the batch holds none of the arrays, so that each is freed when it is replaced."""
        state, self._fetched = self.hand_over(), None
        del self.state
        return state

    def set_cause(self, cause: np.ndarray) -> None:
        self.cause, self.live = cause, (cause == Cause.RUNNING.value) & (self.step < self.max_steps)
        self.busy_tiles = int(np.count_nonzero(self.by_tile(np.logical_or, self.live)))
        self.clock = int(self.step[self.live].min(initial=self.max_steps))

    def by_tile(self, combine: np.ufunc, values: np.ndarray) -> np.ndarray:
        return combine.reduceat(values, np.arange(0, len(values), self.plan.width))

    def close_gaps(self) -> None:
        """Swap the live lanes to the front, on the host. Most lanes of a batch that is nearly done stay in place."""
        live = np.flatnonzero(self.live)
        targets = np.concatenate([np.arange(len(live)), live[live >= len(live)]])
        sources = np.concatenate([live, np.flatnonzero(~self.live[: len(live)])])

        def swapped(leaf: np.ndarray) -> np.ndarray:
            leaf = np.array(leaf)
            if leaf.size:
                _as_items(leaf)[targets] = _as_items(leaf)[sources]
            return leaf

        self.lanes, self.per_lane = swapped(self.lanes), None
        self.store(*jax.tree.map(swapped, (self.state, (self.cause, self.step, self.loss))))

    def padded(self, values: np.ndarray) -> np.ndarray:
        """One value for each row of the state, from one for each lane."""
        return np.concatenate([values, np.full(self.plan.capacity - len(values), values[-1])])

    def loaded(self, own: Array, saved: Array, rows: np.ndarray, is_saved: np.ndarray) -> Array:
        """A leaf of the state, with those `rows` of a saved one where a row `is_saved`."""
        if self.plan.is_bare:
            return jax.device_put(np.asarray(saved[rows[0]]), self.device, may_alias=False)
        new = take(saved, rows)
        return (
            new if is_saved.all() else as_leaf(np.where(np.expand_dims(is_saved, tuple(range(1, new.ndim))), new, own))
        )

    def fetch(self, tree: T) -> T:
        """The rows of `lanes`, on the host."""
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None if self.plan.is_bare else slice(len(self.lanes))], tree)


def regroup(old: list[Batch], shares: list[tuple[Strategy, np.ndarray]], on_host: bool) -> list[Batch]:
    """New batches on the same device. Each share lists the places of its lanes among those of all `old` batches."""
    lanes, *progress = (np.concatenate([getattr(b, name) for b in old]) for name in ("lanes", "cause", "step", "loss"))
    pool = concatenate([batch.fetch(batch.state) for batch in old]) if on_host else None
    new = []
    for plan, places in shares:
        batch = Batch(plan, old[0].device, lanes[places], old[0].max_steps)
        rows = batch.padded(places)
        batch.store(take(pool, rows) if pool else _take_on_device(old, rows), take(progress, places))
        new.append(batch)
    return new


def concatenate(trees: list[T]) -> T:
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def take(tree: T, rows: np.ndarray) -> T:
    """Those rows of each leaf. The mode only saves NumPy a check."""
    return jax.tree.map(lambda leaf: leaf.take(rows, axis=0, mode="clip"), tree)


def in_lane_order(parts: list[tuple[np.ndarray, T]]) -> tuple[np.ndarray, T]:
    """Join pairs of lanes and trees with a row for each, sorted by lane."""
    is_present = np.zeros(max(lanes.max(initial=0) for lanes, _ in parts) + 1, bool)
    for lanes, _ in parts:
        is_present[lanes] = True
    every, place = np.flatnonzero(is_present), np.cumsum(is_present) - 1
    places = [place[lanes] for lanes, _ in parts]

    def join(*leaves: np.ndarray) -> np.ndarray:
        whole = np.empty((len(every), *leaves[0].shape[1:]), leaves[0].dtype)
        for rows, leaf in zip(places, leaves, strict=True):
            if leaf.size:
                _as_items(whole)[rows] = _as_items(leaf)
        return whole

    return every, jax.tree.map(join, *(tree for _, tree in parts))


def _as_items(array: np.ndarray) -> np.ndarray:
    """NumPy moves opaque items many times faster than short rows."""
    if array.ndim == 1:
        return array
    return np.ascontiguousarray(array).reshape(len(array), -1).view(f"V{array[0].nbytes}")[:, 0]


def _take_on_device(old: list[Batch], rows: np.ndarray) -> State:
    """Fill the rows from one source at a time, so that the shapes, and hence the compilations, stay few."""
    run, first = None, 0
    for source in old:
        is_here = (rows >= first) & (rows < first + len(source.lanes))
        if is_here.any():
            run = _fill(run, source.state, np.where(is_here, rows - first, 0).astype(np.int32), is_here)
        first += len(source.lanes)
    assert run is not None
    return run


@jax.jit(donate_argnums=0)
def _fill(run: State | None, source: State, rows: Array, is_here: Array) -> State:
    def merge(new: Array, old: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_here, range(1, new.ndim)), new, old)

    taken = jax.tree.map(lambda leaf: leaf[rows], source)
    return taken if run is None else jax.tree.map(merge, taken, run)
