"""A run: the kernel's state, and what the guards around the kernel remember. A guard that is off holds None."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gdjax._descent.kernel import State
from gdjax._descent.objective import Evaluation
from gdjax._descent.status import Cause
from gdjax._tracing.trees import Leaves, select


class Iterate(NamedTuple):
    """A point without its gradient."""

    step: Array
    params: Leaves
    loss: Array
    model_state: Leaves

    @classmethod
    def of(cls, point: Evaluation) -> "Iterate":
        return cls(point.step, point.params, point.loss, point.model_state)

    @property
    def place(self) -> tuple[Leaves, Leaves, Array]:
        return self.params, self.model_state, self.step


class Epochs(NamedTuple):
    """What a run on minibatches remembers from one epoch to the next."""

    fallback: Iterate  # The point to return if the last ones are not finite on the whole data.
    top_speed: Array  # The largest distance per step that any epoch has covered.
    row: Array | None  # The mean loss and gradient norm of the batches since the last row, where rows show that.


class Reviews(NamedTuple):
    """What a run remembers of its last costly check."""

    shape: Array
    error: Array
    gain: Array
    next_step: Array  # Until then, only a sign from the rule itself leads to another.
    loss: Array  # The loss at the last sync.


class Run(NamedTuple):
    state: State
    previous: Leaves  # The parameters one step earlier, which a run that diverges returns.
    previous_state: Leaves
    initial_loss: Array
    initial_grad_norm: Array
    best: Iterate | None = None
    best_score: Array | None = None  # The monitored metric there, signed so that lower is better.
    cycle_snapshot: Leaves | None = None
    epochs: Epochs | None = None
    reviews: Reviews | None = None

    @property
    def step(self) -> Array:
        return self.state.point.step

    @property
    def running(self) -> Array:
        return self.state.cause == Cause.RUNNING.value

    @property
    def is_pending(self) -> Array:
        return self.state.cause >= Cause.PENDING.value

    def with_cause(self, cause: Array) -> "Run":
        return self._replace(state=self.state._replace(cause=cause))

    def ended_if(self, condition: Array, cause: Cause) -> "Run":
        return self.with_cause(jnp.where(condition, cause.value, self.state.cause))

    def having_seen(self, point: Evaluation, is_finite: Array) -> "Run":
        """The run with `point` as its best, if it keeps the one with the lowest loss and `point` is no worse."""
        if self.best is None or self.best_score is not None:
            return self
        return self._replace(best=select(is_finite & (point.loss <= self.best.loss), Iterate.of(point), self.best))
