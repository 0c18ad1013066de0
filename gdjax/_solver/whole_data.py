"""The loss on minibatches: the mean of the function over the batches of the first epoch, weighted by their rows.

That is what the steps descend, and for a plain mean it is the loss on the whole data. Memory follows the batch.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from gdjax._inputs.checks import as_leaf
from gdjax._inputs.data import Minibatches, Stream
from gdjax._solver.loss import Loss
from gdjax._solver.mean import Mean
from gdjax._tracing.trees import Leaves, node, select, static, zeros_like
from gdjax._tracing.types import ArrayTree

_FEWEST_BATCHES = 32


@node
class _Short:
    """The places from `first` to `end` of a pass, at which the data sets give `sizes` rows, and some are short."""

    loss: Loss
    sizes: tuple[int, ...] = static()
    first: int = static()
    end: int = static()


class _Totals(NamedTuple):
    mean: Mean
    by_row: dict[int, Array]  # The leaves of `aux` that have a value for each row, by their place.


@node
class WholeData:
    batches: Array  # For each place of the pass, the number of each data set's batch.
    weights: Array
    short: list[_Short]
    owners: tuple[int | None, ...] = static()  # For each leaf of `aux`, the data set whose rows it follows, if any.
    length: int = static()  # The places that the pass takes.

    def within(self, max_steps: int, epoch: int) -> "WholeData":
        """A call that trains on less than an epoch passes over no more than it trains on, but for a few batches."""
        length = max(max_steps, _FEWEST_BATCHES)
        is_partial = length < epoch and all(owner is None for owner in self.owners)
        return replace(self, length=length if is_partial else len(self.weights))

    def aux_shapes(self, loss: Loss, streams: list[Stream]) -> Leaves:
        data, shapes = _data_sets(streams), []
        for leaf, owner in zip(loss.outputs[1][0], self.owners, strict=True):
            if owner is None:
                shapes.append(Mean.shape_of(leaf))
            else:
                shapes.append(ShapeDtypeStruct((data[owner].rows, *leaf.shape[1:]), leaf.dtype))
        return cast(Leaves, shapes)

    def __call__(
        self, loss: Loss, params: Leaves, model_state: Leaves, streams: list[Stream], step: Array
    ) -> tuple[Array, Leaves, Leaves]:
        """The loss, the leaves of `aux` and the gradient."""
        data, shapes = _data_sets(streams), self.aux_shapes(loss, streams)

        def add(totals: _Totals, loss: Loss, sizes: tuple[int, ...], places: slice, weights: Array) -> _Totals:
            def add_one(totals: _Totals, batch: tuple[Array, Array, Array]) -> tuple[_Totals, None]:
                place, numbers, weight = batch
                rows = [data[i].rows_of(jnp.int32(0), numbers[i], size) for i, size in enumerate(sizes)]
                (value, (aux, _)), grad = loss(params, model_state, _draws(streams, rows, step + place))
                numeric = [leaf for leaf, owner in zip(aux, self.owners, strict=True) if owner is None]
                by_row = dict(totals.by_row)
                for index, owner in enumerate(self.owners):
                    if owner is not None:
                        by_row[index] = by_row[index].at[rows[owner]].set(aux[index])
                return _Totals(totals.mean.add((value, numeric, grad), weight), by_row), None

            numbered = jnp.arange(places.start, places.stop, dtype=step.dtype)
            return lax.scan(add_one, totals, (numbered, jnp.asarray(self.batches)[places], weights[places]))[0]

        numeric = [shape for shape, owner in zip(shapes, self.owners, strict=True) if owner is None]
        by_row = {index: shapes[index] for index, owner in enumerate(self.owners) if owner is not None}
        like = loss.outputs[0], numeric, [] if loss.gradient == "none" else params
        totals, weights = _Totals(Mean.of_nothing(like), zeros_like(by_row)), jnp.asarray(self.weights)
        if self.short and self.length == len(weights):
            ends = totals
            for part in self.short:
                ends = add(
                    ends, part.loss.with_args(loss.program.bound), part.sizes, slice(part.first, part.end), weights
                )
            # A short batch may have no finite loss, as a variance of one row has none. It then counts filled up,
            # as the steps see it.
            is_finite = jnp.isfinite(ends.mean.value(like)[0])
            totals = select(is_finite, ends, totals)
            is_counted = is_finite & (jnp.arange(len(weights)) >= self.short[0].first)
            weights = jnp.where(is_counted, 0, weights)
        totals = add(totals, loss, tuple(stream.size for stream in data), slice(0, self.length), weights)
        value, means, grad = totals.mean.value(like)
        rest = iter(means)
        return value, [totals.by_row[i] if i in by_row else next(rest) for i in range(len(shapes))], grad


def plan_pass(loss: Loss, streams: list[Stream], trace_rows: Callable[[list[int]], Loss]) -> WholeData:
    """`trace_rows(sizes)` traces the function with so many rows of each data set.

    The batches of each data set cut the interval from 0 to 1 into shares. The pass has a place for each piece that all
    those cuts leave, so every batch of every data set gets its own share of the weight.
    """
    data = _data_sets(streams)
    cuts = [np.arange(0, stream.rows, stream.size) / stream.rows for stream in data]
    starts = np.unique(np.concatenate(cuts))
    batches = np.stack([np.searchsorted(own, starts, side="right") - 1 for own in cuts], axis=1).astype(np.int32)
    weights = np.diff(starts, append=1).astype(jax.dtypes.canonicalize_dtype(float))

    rows, full = np.array([[stream.rows, stream.size] for stream in data]).T
    sizes = np.minimum(rows - batches * full, full)
    changes = np.flatnonzero(np.diff(sizes, axis=0, prepend=full[None]).any(axis=1)).tolist()
    short = []
    for first, end in itertools.pairwise([*changes, len(starts)]):
        own = sizes[first].tolist()
        short.append(_Short(trace_rows(own).with_args([]), tuple(own), first, end))
    return WholeData(as_leaf(batches), as_leaf(weights), short, _owners(loss, data, trace_rows), len(starts))


def _owners(loss: Loss, data: list[Minibatches], trace_rows: Callable[[list[int]], Loss]) -> tuple[int | None, ...]:
    """A leaf of `aux` has a value for each row if its first axis grows with the batch."""
    aux = loss.outputs[1][0]
    if not any(leaf.ndim for leaf in aux):
        return (None,) * len(aux)
    # Data sets that may belong together, as inputs and targets do, must go on having equally many rows.
    kinds = [(stream.rows, stream.size) for stream in data]
    sizes = [size + 1 + kinds.index((rows, size)) for rows, size in kinds]

    def owner(leaf: Array, grown: Array) -> int | None:
        if leaf.shape == grown.shape:
            return None
        for index, stream in enumerate(data):
            if leaf.shape == (stream.size, *grown.shape[1:]) and len(grown) == sizes[index]:
                return index
        raise TypeError(
            f"aux holds an array of shape {leaf.shape}, which depends on the size of the batch. With minibatches, give "
            "aux numbers to average, or arrays with the batch's rows on the first axis only."
        )

    return tuple(map(owner, aux, trace_rows(sizes).outputs[1][0]))


def _data_sets(streams: list[Stream]) -> list[Minibatches]:
    return [stream for stream in streams if isinstance(stream, Minibatches)]


def _draws(streams: list[Stream], rows: Leaves, step: Array) -> list[ArrayTree]:
    """Those rows of each data set. Each batch has a key of its own, as it has in a step."""
    rest = iter(rows)
    return [stream.take(next(rest)) if isinstance(stream, Minibatches) else stream.at(step) for stream in streams]
