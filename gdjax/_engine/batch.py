"""The lanes that one call of a stage works on. Their state stays on their device from call to call."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._descent.run import Run
from gdjax._descent.status import Cause
from gdjax._lowering.strategy import Strategy
from gdjax._tracing.trees import Leaves

T = TypeVar("T")


@dataclass(eq=False)
class Batch:
    """The state has `plan.capacity` rows: those of `lanes`, and then padding, which counts as ended."""

    plan: Strategy
    device: jax.Device
    lanes: np.ndarray
    run: Run = field(init=False)
    # The host's copy of what scheduling needs. Its `cause` overrides the state's, so that the host can end a lane.
    cause: np.ndarray = field(init=False)
    step: np.ndarray = field(init=False)
    loss: np.ndarray = field(init=False)
    per_lane: Leaves | None = None  # The lanes' swept values, if they are small enough to keep.

    @property
    def live(self) -> np.ndarray:
        return self.cause == Cause.RUNNING.value

    @property
    def current(self) -> Run:
        cause = np.full(self.plan.capacity, Cause.BUDGET, np.int32)
        cause[: len(self.lanes)] = self.cause
        return self.run.with_cause(cause)  # type: ignore[arg-type]

    def store(self, run: Run, progress: Sequence[Array | np.ndarray]) -> None:
        self.run = run
        self.cause, self.step, self.loss = map(np.array, self.fetch(list(progress)))

    def padded(self, values: np.ndarray) -> np.ndarray:
        """One value for each row of the state, from one for each lane."""
        return np.concatenate([values, np.full(self.plan.capacity - len(values), values[-1])])

    def fetch(self, tree: T) -> T:
        """The rows of `lanes`, on the host."""
        return jax.tree.map(lambda leaf: np.asarray(leaf)[: len(self.lanes)], tree)


def regroup(old: list[Batch], shares: list[tuple[Strategy, np.ndarray]], on_host: bool) -> list[Batch]:
    """New batches on the same device. Each share lists the places of its lanes among those of all `old` batches."""
    lanes, *progress = (np.concatenate([getattr(b, name) for b in old]) for name in ("lanes", "cause", "step", "loss"))
    pool = concatenate([batch.fetch(batch.run) for batch in old]) if on_host else None
    new = []
    for plan, places in shares:
        batch = Batch(plan, old[0].device, lanes[places])
        rows = batch.padded(places)
        run = take(pool, rows) if pool else _take_on_device(old, rows)
        batch.store(run, take(progress, places))
        new.append(batch)
    return new


def concatenate(trees: list[T]) -> T:
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def take(tree: T, rows: np.ndarray) -> T:
    return jax.tree.map(lambda leaf: leaf.take(rows, axis=0), tree)


def in_lane_order(lanes: np.ndarray, tree: T) -> T:
    """`tree`, which has a row for each of `lanes`, with its rows sorted by lane."""
    rows = np.full(lanes.max() + 1, -1)
    rows[lanes] = np.arange(len(lanes))
    return take(tree, rows[rows >= 0])


def _take_on_device(old: list[Batch], rows: np.ndarray) -> Run:
    """Fill the rows from one source at a time, so that the shapes, and hence the compilations, stay few."""
    run, first = None, 0
    for source in old:
        is_here = (rows >= first) & (rows < first + len(source.lanes))
        if is_here.any():
            run = _fill(run, source.run, np.where(is_here, rows - first, 0).astype(np.int32), is_here)
        first += len(source.lanes)
    assert run is not None
    return run


@jax.jit(donate_argnums=0)
def _fill(run: Run | None, source: Run, rows: Array, is_here: Array) -> Run:
    def merge(new: Array, old: Array) -> Array:
        return jnp.where(jnp.expand_dims(is_here, range(1, new.ndim)), new, old)

    taken = jax.tree.map(lambda leaf: leaf[rows], source)
    return taken if run is None else jax.tree.map(merge, taken, run)
