"""The user's function as a program: on one batch, and on the whole data in pieces."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

from gdjax._descent.means import means
from gdjax._inputs.data import Minibatches, Stream
from gdjax._tracing import jaxprs
from gdjax._tracing.program import Code, Program
from gdjax._tracing.trees import Leaves, cast_like, node, static, widened

Value = tuple[Array, tuple[Leaves, Leaves]]  # The loss, the leaves of `aux`, and the next model state.

_PIECE_BYTES = 2**21  # The footprint of a piece of the data. Much smaller pieces would be slow.


@node
class Loss:
    """`(params, model_state, draws) -> (value, grad)`, where `draws` has a batch or a key for each stream.

    Tracing a gradient costs several times as much as tracing the function. So the gradient is part of the
    program only where the function's own equations do not determine it.
    """

    program: Program[Value] | Program[tuple[Value, Leaves]]
    has_gradient: bool = static()

    def __call__(self, params: Leaves, model_state: Leaves, draws: Sequence[ArrayTree]) -> tuple[Value, Leaves]:
        both = self.program if self.has_gradient else self.program.value_and_grad
        return cast(tuple[Value, Leaves], both(params, model_state, draws))

    @property
    def outputs(self) -> Value:
        return cast(Value, self.program.outputs[0] if self.has_gradient else self.program.outputs)


@node
class WholeData:
    """The loss on all rows, as the weighted mean over pieces, so that memory follows the batch."""

    piece: Loss | None
    last: Loss | None  # For the last piece if it is larger than the others, or is the only one.
    exact: Loss | None  # On all rows at once, for the leaves of `aux` that are no means.
    rows: int = static()
    size: int = static()
    is_mean: tuple[bool, ...] = static()

    def __call__(self, params: Leaves, model_state: Leaves, streams: list[Stream], step: Array) -> tuple[Value, Leaves]:
        def on_rows(loss: Loss, first: int | Array, size: int) -> tuple[Value, Leaves]:
            def draw(stream: Stream) -> ArrayTree:
                if not isinstance(stream, Minibatches):
                    return stream.at(step)
                if stream.rows < self.rows:  # Only the longest data is cut up.
                    return stream.data
                return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, first, size), stream.data)

            (value, (aux, _)), grad = loss(params, model_state, list(map(draw, streams)))
            return (value, (aux, [])), grad

        def only_means(result: tuple[Value, Leaves]) -> tuple[Value, Leaves]:
            (loss, (aux, _)), grad = result
            return (loss, (list(itertools.compress(aux, self.is_mean)), [])), grad

        def add(total: ArrayTree, loss: Loss, first: int | Array, size: int) -> ArrayTree:
            part = cast_like(only_means(on_rows(loss, first, size)), total)
            return jax.tree.map(lambda a, b: a + b * (size / self.rows), total, part)

        piece, last = self.piece, self.last
        if piece is None:
            return on_rows(cast(Loss, last), 0, self.rows)
        shapes, count = only_means((piece.outputs, params)), self.rows // self.size - (last is not None)
        total = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, widened(leaf.dtype)), shapes)
        total = lax.fori_loop(0, count, lambda i, total: add(total, piece, i * self.size, self.size), total)
        if last is not None:
            total = add(total, last, count * self.size, self.rows - count * self.size)
        (loss, (aux, _)), grad = cast_like(total, shapes)
        if self.exact is not None:
            averaged, exact = iter(aux), on_rows(self.exact, 0, self.rows)[0][1][0]
            aux = [next(averaged) if is_mean else leaf for leaf, is_mean in zip(exact, self.is_mean, strict=True)]
        return (loss, (aux, [])), grad

    @property
    def outputs(self) -> Value:
        return cast(Loss, self.exact or self.last or self.piece).outputs


def cut_up(batch: Loss, streams: list[Stream], trace_rows: Callable[[list[int], bool], Loss]) -> WholeData:
    """Choose the pieces. `trace_rows(sizes, for_gradient)` traces the loss with so many rows of each data set."""
    data = [stream for stream in streams if isinstance(stream, Minibatches)]
    rows = max(stream.rows for stream in data)
    size = batch_size = max(stream.size for stream in data if stream.rows == rows)

    def loss_on(size: int, for_gradient: bool = True) -> Loss:
        sizes = [size if stream.rows == rows else stream.rows for stream in data]
        is_batch = sizes == [stream.size for stream in data] and (for_gradient or not batch.has_gradient)
        return batch if is_batch else trace_rows(sizes, for_gradient)

    batches = _PIECE_BYTES // jaxprs.cost(batch.program.code.jaxpr).footprint
    if rows < 2 * size * max(batches, 1):
        return WholeData(None, loss_on(rows), None, rows, rows, ())
    size *= batches if batches >= 32 else 1  # A slightly larger piece does not repay tracing the function again.
    # Pieces of one size need the function to be compiled only once.
    size = next((near for near in range(size, size // 2, -1) if rows % near == 0), size)
    found = _known_means(batch.program.code) if size == batch_size else []
    if not found:
        least = max(size, 2)  # One row is traced in other ways, since it broadcasts.
        first, second = (loss_on(count, for_gradient=False).program for count in (least, 2 * least))
        is_float = (jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in jax.tree.leaves(first.outputs))
        found[:] = map(operator.and_, means(first.code.jaxpr, second.code.jaxpr, growth=2), is_float)
    is_loss_mean, *is_mean = found[: 1 + len(batch.outputs[1][0])]
    if not is_loss_mean:
        return WholeData(None, loss_on(rows), None, rows, rows, ())
    last = loss_on(size + rows % size) if rows % size else None
    return WholeData(loss_on(size), last, None if all(is_mean) else loss_on(rows), rows, size, tuple(is_mean))


@functools.lru_cache(32)
def _known_means(_: Code) -> list[bool]:
    """Where pieces are batches, the answer of `means` is kept here, since it takes another trace."""
    return []
