"""The loss on a stream: the mean of the function over a few items, which are the same for all runs."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._inputs.checks import as_leaf
from gdjax._inputs.data import Stream, Window
from gdjax._solver.loss import Loss
from gdjax._solver.mean import Mean
from gdjax._tracing.trees import Leaves, node, select, zeros_like
from gdjax._tracing.types import ArrayTree


@node
class Items:
    """Items of one shape, and the function as it was traced for them."""

    loss: Loss
    rows: ArrayTree  # Each leaf has a row for each item, and then padding.
    count: Array


@node
class Sample:
    """Single numbers in `aux` are averaged. An array may have a value for each row, so it is the first item's."""

    parts: list[Items]

    def aux_shapes(self, loss: Loss, streams: list[Stream]) -> Leaves:
        aux = self.parts[0].loss.outputs[1][0]
        return [leaf if leaf.ndim else as_leaf(Mean.shape_of(leaf)) for leaf in aux]

    def __call__(
        self, loss: Loss, params: Leaves, model_state: Leaves, streams: list[Stream], step: Array
    ) -> tuple[Array, Leaves, Leaves]:
        """The loss, the leaves of `aux` and the gradient."""
        shapes = self.aux_shapes(loss, streams)

        def add(part: Items, totals: tuple[Mean, Leaves]) -> tuple[Mean, Leaves]:
            def add_one(index: Array, totals: tuple[Mean, Leaves]) -> tuple[Mean, Leaves]:
                mean, arrays = totals
                item = jax.tree.map(lambda leaf: leaf[index], part.rows)
                draws = [item if isinstance(stream, Window) else stream.at(step + index) for stream in streams]
                (value, (aux, _)), grad = part.loss.with_args(loss.program.bound)(params, model_state, draws)
                if part is self.parts[0]:
                    arrays = select(index == 0, [leaf for leaf in aux if jnp.ndim(leaf)], arrays)
                numbers = [leaf for leaf in aux if not jnp.ndim(leaf)]
                return mean.add((value, numbers, grad), jnp.ones((), float)), arrays

            return lax.fori_loop(jnp.int32(0), part.count, add_one, totals)

        like = loss.outputs[0], [shape for shape in shapes if not shape.ndim], params
        totals = Mean.of_nothing(like), zeros_like([shape for shape in shapes if shape.ndim])
        for part in self.parts:
            totals = add(part, totals)
        value, numbers, grad = totals[0].value(like)
        rest = {False: iter(numbers), True: iter(totals[1])}
        return value, [next(rest[shape.ndim > 0]) for shape in shapes], grad
