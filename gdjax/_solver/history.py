"""Curves: what to record, and the record itself."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._inputs import checks
from gdjax._tracing.trees import by_path, node
from gdjax._tracing.types import AnyArray as Array
from gdjax._tracing.types import ArrayTree

T = TypeVar("T")

_TAKEN = ("", "loss", "grad_norm", "steps", "step", "status", "converged")


class Step(NamedTuple):
    """What `Record(log=...)` gets: one update, with all that it was made from."""

    step: Array  # The updates before this one.
    params: ArrayTree  # Where the gradient was taken.
    loss: Array
    grad: ArrayTree
    aux: ArrayTree
    updates: ArrayTree
    learning_rate: ArrayTree  # With its schedule. For a rate for each part it is like `params`, and with no rate NaN.
    opt_state: ArrayTree  # After the update.


@dataclass(frozen=True)
class Record:
    """What to keep in `result.history`, besides the step, the loss and the gradient's norm.

    Args:
        every: The steps between two rows. The start and the end always get one.
        params: Whether to keep the parameters.
        metrics: `metrics(params, *args)`, or with model state `metrics(params, state, *args)`. Its values may be any
            pytree of arrays. Those in a dict have names, for `monitor` and `Sweep.best`.
        args: Passed on to `metrics`, as `args` is to `fun`. In a sweep it may hold `over`. With
            `gdjax.minibatches`, the metrics are averaged over those batches.
        whole_data: With minibatches, whether a row's loss costs a pass over the data, or is the mean of the batches
            since the last row. By default, rows that are an epoch or more apart get the pass.
        log: `log(step)`, which returns a dict of numbers for `history.logs`. It gets the `gdjax.Step` that led to the
            row, so it costs no evaluation. Single numbers in `aux` are logged by their names in any case.
        metrics_every: The steps between two evaluations of `metrics`, a multiple of `every`. Other rows have NaN.
    """

    every: int = 1
    params: bool = False
    metrics: Callable[..., ArrayTree] | None = None
    args: object = ()
    whole_data: bool | None = None
    log: Callable[[Step], ArrayTree] | None = None
    metrics_every: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", checks.count("every", self.every, minimum=1))
        checks.function("metrics", self.metrics, "metrics(params)")
        checks.function("log", self.log, "log(step)")
        if self.metrics_every is not None:
            object.__setattr__(self, "metrics_every", checks.count("metrics_every", self.metrics_every, minimum=1))
            if self.metrics_every % self.every:
                raise ValueError(f"metrics_every must be a multiple of every, {self.every}, not {self.metrics_every}.")


def find_metric(
    argument: str, name: str, metrics: object, is_scalar: Callable[[jax.Array], bool]
) -> tuple[jax.Array, int]:
    """The leaf of `metrics` that is called `name`, and the sign that makes lower better."""
    named = {key: leaf for key, leaf in named_metrics(metrics).items() if is_scalar(leaf)}
    if name.removeprefix("-") not in named:
        raise ValueError(f"{argument}: {name!r} is none of the metrics that are one number, {list(named)}.")
    return named[name.removeprefix("-")], -1 if name.startswith("-") else 1


def named_metrics(metrics: object) -> dict[str, jax.Array]:
    """Metrics go by their keys. One that has none, or that of a result's own field, has "metrics" in front."""
    leaves = by_path(metrics).items()
    return {f"metrics.{key}".rstrip(".") if key in _TAKEN else key: leaf for key, leaf in leaves}


class History(NamedTuple):
    """One row for each recorded step. Rows of padding hold NaN, and -1 where the type has none."""

    step: Array
    loss: Array
    grad_norm: Array
    params: ArrayTree | None = None
    metrics: ArrayTree | None = None
    logs: Mapping[str, Array] | None = None


def named_curves(history: History) -> dict[str, Array]:
    """All that has a value for each row, but the parameters. A log whose name is taken has "logs" in front."""
    named = {"loss": history.loss, "grad_norm": history.grad_norm} | named_metrics(history.metrics)
    logs = (history.logs or {}).items()
    return named | {f"logs.{name}" if name in named or name in _TAKEN else name: values for name, values in logs}


def padding(dtype: np.dtype) -> np.ndarray:
    return np.array(-1).astype(dtype) if dtype.kind in "iub" else np.array(np.nan, dtype)


def unknown(like: T) -> T:
    return jax.tree.map(lambda leaf: jnp.full(leaf.shape, padding(leaf.dtype)), like)


@node
class Log:
    """The rows of many lanes in the order that they came, so that memory follows the steps taken."""

    lanes: np.ndarray  # The lane of each row.
    rows: History
    ends: History  # Each lane's last point, which replaces any row from that step on.

    def history(self, lanes: np.ndarray) -> History:
        """The curves of `lanes`, an array of any shape, padded to the longest."""
        rows, offsets = self._by_lane
        first, lengths = offsets[lanes], offsets[lanes + 1] - offsets[lanes]
        along = np.arange(lengths.max(initial=0))
        is_padding = along >= lengths[..., None]
        index = np.where(is_padding, 0, first[..., None] + along)

        def column(values: np.ndarray) -> np.ndarray:
            values = values[index]
            values[is_padding] = padding(values.dtype)
            return values

        return jax.tree.map(column, rows)

    @functools.cached_property
    def _by_lane(self) -> tuple[History, np.ndarray]:
        """The rows sorted by lane, and where each lane's begin."""
        lanes, rows, ends = jax.device_get((self.lanes, self.rows, self.ends))
        kept = rows.step < ends.step[lanes]
        lanes = np.concatenate([lanes[kept], np.arange(len(ends.step))])
        order = np.argsort(lanes, kind="stable")
        rows = jax.tree.map(lambda column, end: np.concatenate([column[kept], end])[order], rows, ends)
        return rows, np.concatenate([[0], np.cumsum(np.bincount(lanes))])
