"""Curves: what to record, and the record itself."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._inputs import checks
from gdjax._tracing.trees import Leaves, by_path, node
from gdjax._tracing.types import AnyArray as Array
from gdjax._tracing.types import ArrayTree

_TAKEN = ("", "loss", "grad_norm", "steps", "step", "status", "converged")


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
    """

    every: int = 1
    params: bool = False
    metrics: Callable[..., ArrayTree] | None = None
    args: object = ()
    whole_data: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "every", checks.count("every", self.every, minimum=1))
        checks.function("metrics", self.metrics, "metrics(params)")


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


def padding(dtype: np.dtype) -> np.ndarray:
    return np.array(-1).astype(dtype) if dtype.kind in "iub" else np.array(np.nan, dtype)


def unknown(like: Leaves) -> Leaves:
    return [jnp.full(leaf.shape, padding(leaf.dtype)) for leaf in like]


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
