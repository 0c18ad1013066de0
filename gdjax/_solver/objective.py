"""The user's function with its data, its gradient and its constraint, as a solver sees it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._inputs.data import Keys, Minibatches, Stream, Window
from gdjax._solver.loss import Loss, Value
from gdjax._solver.sample import Sample
from gdjax._solver.whole_data import WholeData
from gdjax._tracing import jaxprs
from gdjax._tracing.norms import all_finite, norm, total
from gdjax._tracing.program import Program
from gdjax._tracing.trees import Leaves, cast_like, node, static
from gdjax._verdict.landscape import Function, probe

Place = tuple[Leaves, Leaves, Array]  # The parameters, the model state and the step.
STEP = jax.ShapeDtypeStruct((), np.int32)
# JAX cannot differentiate the gradient of these.
_NOT_DIFFERENTIABLE = {"custom_vjp_call", "pure_callback", "io_callback", "ffi_call"}


class Evaluation(NamedTuple):
    """Parameters with their loss and gradient, signed so that lower is better."""

    step: Array
    params: Leaves
    loss: Array
    grad: Leaves
    aux: Leaves
    model_state: Leaves  # What the function got with these parameters.
    next_state: Leaves  # What it returned for the next step.

    @property
    def place(self) -> Place:
        """All that it takes to evaluate the point again."""
        return self.params, self.model_state, self.step

    @property
    def is_finite(self) -> Array:
        return all_finite((self.params, self.loss, self.grad))


@node
class Objective:
    loss: Loss
    streams: list[Stream]
    whole_data: WholeData | Sample | None  # With minibatches, or where the runs on a stream are judged.
    projection: Program[Leaves] | None
    initial_state: Leaves
    first_step: Array | None  # That of a run which goes on from a trunk.
    sign: int = static()  # -1 under maximize.
    reads_state: bool = static()  # Whether the loss depends on the model state, as it does under dropout.

    @property
    def start(self) -> Array | np.int32:
        """The step at which the run starts."""
        return np.int32(0) if self.first_step is None else self.first_step

    @property
    def epoch(self) -> int:
        """The steps in one pass over the data."""
        return max((stream.epoch for stream in self.streams if isinstance(stream, Minibatches)), default=1)

    @property
    def pass_length(self) -> int:
        """The batches in a pass over minibatches."""
        return self.whole_data.length if isinstance(self.whole_data, WholeData) else 0

    @property
    def outputs(self) -> Value:
        """The shapes and types of what the function returns on the whole data."""
        loss, (aux, state) = self.loss.outputs
        if self.whole_data is not None:
            aux = self.whole_data.aux_shapes(self.loss, self.streams)
        return loss, (aux, state)

    @property
    def window(self) -> Window | None:
        return next((stream for stream in self.streams if isinstance(stream, Window)), None)

    @property
    def is_noisy(self) -> bool:
        """Whether the loss at a point differs from step to step."""
        return bool(self.streams) or self.reads_state

    @property
    def stays_noisy(self) -> bool:
        """Whether it does so on the whole data too."""
        return self.reads_state or any(isinstance(stream, Keys | Window) for stream in self.streams)

    def evaluate(self, params: Leaves, model_state: Leaves, step: Array) -> Evaluation:
        """Evaluate on the batch and the key of `step`."""
        (loss, (aux, next_state)), grad = self.loss(params, model_state, [stream.at(step) for stream in self.streams])
        return Evaluation(step, params, loss, grad, aux, model_state, cast_like(next_state, model_state))

    def evaluate_whole(self, params: Leaves, model_state: Leaves, step: Array) -> Evaluation:
        """Evaluate on the whole data."""
        if self.whole_data is None:
            return self.evaluate(params, model_state, step)
        loss, aux, grad = self.whole_data(self.loss, params, model_state, self.streams, step)
        return Evaluation(step, params, loss, grad, aux, model_state, model_state)

    def within(self, max_steps: int) -> "Objective":
        """The objective of a call with that budget, which may be too short to repay a whole pass over the data."""
        if not isinstance(self.whole_data, WholeData):
            return self
        return replace(self, whole_data=self.whole_data.within(max_steps, self.epoch))

    def blank(self, params: Leaves, model_state: Leaves, step: Array) -> Evaluation:
        """What `evaluate_whole` returns, with zeros for all that would cost a pass over the data."""
        loss, (aux, _) = self.outputs
        loss, grad, aux = jax.tree.map(jnp.zeros_like, (loss, params, aux))
        return Evaluation(step, params, loss, grad, aux, model_state, model_state)

    def around(self, point: Evaluation) -> Function:
        """The loss on the whole data as a plain function, with the model state and the key of `point`."""

        def evaluate(params: Leaves) -> tuple[Array, Leaves]:
            moved = self.evaluate_whole(params, point.model_state, point.step)
            return moved.loss, moved.grad

        names = {eqn.primitive.name for eqn in jaxprs.equations(self.loss.program.code.jaxpr)}
        return Function(evaluate, self.projection, is_differentiable=names.isdisjoint(_NOT_DIFFERENTIABLE))

    def value_fn(self, point: Evaluation) -> Callable[[Leaves], Array]:
        """The loss alone, for line searches from `point`. Its derivative is this objective's, also under `grad=`."""
        return lambda params: _value(params, self, point.model_state, point.step)

    def first_place(self, x0: Leaves) -> Place:
        return self.project(x0), self.initial_state, jnp.asarray(self.start)

    def project(self, params: Leaves) -> Leaves:
        return params if self.projection is None else self.projection(params)

    def free_gradient(self, point: Evaluation) -> Leaves:
        """The part of the gradient that the constraint lets act: `(x - project(x - t * grad)) / t`."""
        if self.projection is None:
            return point.grad

        def at(t: Array) -> Leaves:
            tried = probe(point.params, point.grad, t)
            # Where the projection does nothing, the difference would round a small gradient away.
            parts = zip(point.params, point.grad, tried, self.project(tried), strict=True)
            return [jnp.where(kept == free, g, (x - kept).conj() / t.astype(x.dtype)) for x, g, free, kept in parts]

        # Large parameters round a short step's direction away, and a long step sees a narrow set as a point.
        short, size = probe_rate(point), norm(point.grad)
        resolved = float(jnp.finfo(size.dtype).eps) ** 0.5 * norm(point.params) / jnp.where(size > 0, size, 1)
        long = jax.lax.stop_gradient(jnp.maximum(short, resolved))
        return [jnp.where(jnp.abs(b) > jnp.abs(a), b, a) for a, b in zip(at(short), at(long), strict=True)]


@jax.custom_jvp
def _value(params: Leaves, objective: Objective, model_state: Leaves, step: Array) -> Array:
    return objective.evaluate(params, model_state, step).loss


@_value.defjvp
def _value_jvp(primals: tuple[Leaves, Objective, Leaves, Array], tangents: tuple[Leaves, ...]) -> tuple[Array, Array]:
    params, objective, model_state, step = primals
    point = objective.evaluate(params, model_state, step)
    terms = ((g * t).real.astype(point.loss.dtype) for g, t in zip(point.grad, tangents[0], strict=True))
    return point.loss, total(terms)


def probe_rate(point: Evaluation) -> Array:
    """A rate of 1, so that the learning rate plays no part. It is less where that would leap across the set."""
    reach = jnp.maximum(norm(point.params) / 2, 1e-3)
    return jax.lax.stop_gradient(jnp.minimum(reach / norm(point.grad), 1))
