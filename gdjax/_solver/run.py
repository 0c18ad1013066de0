"""The state of a run. Each solver wraps that of the solver inside it in a layer with its own memory."""

from dataclasses import replace
from typing import Generic, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._solver.objective import Evaluation
from gdjax._solver.status import Cause
from gdjax._tracing.trees import Leaves, node
from gdjax._tracing.types import ArrayTree

M = TypeVar("M")
Fields = dict[str, Leaves]  # A state's leaves in their order, grouped under names that are part of the file format.


class State:
    """What every layer tells of the run inside it. The first leaf of any state is its step."""

    @property
    def run(self) -> "Run":
        raise NotImplementedError

    def with_run(self, run: "Run") -> Self:
        raise NotImplementedError

    def fields(self) -> Fields:
        raise NotImplementedError

    def with_fields(self, fields: Fields) -> Self:
        leaves = [leaf for name in self.fields() for leaf in fields[name]]
        return jax.tree.unflatten(jax.tree.structure(self), leaves)

    @property
    def step(self) -> Array:
        return self.run.point.step

    @property
    def running(self) -> Array:
        return self.run.cause == Cause.RUNNING.value

    @property
    def is_pending(self) -> Array:
        return self.run.cause >= Cause.PENDING.value

    def with_cause(self, cause: Array) -> Self:
        return self.with_run(replace(self.run, cause=cause))

    def ended_if(self, condition: Array, cause: Cause) -> Self:
        return self.with_cause(jnp.where(condition, cause.value, self.run.cause))


@node
class Run(State):
    point: Evaluation
    opt_state: Leaves
    stop_state: ArrayTree
    cause: Array  # Why the run ended. It is zero while the run goes on.
    previous: Leaves  # The parameters one step earlier, which a run that diverges returns.
    previous_state: Leaves
    start_loss: Array
    start_grad_norm: Array
    logs: dict[str, Array]  # Those of the last update.

    @property
    def run(self) -> "Run":
        return self

    def with_run(self, run: "Run") -> Self:
        return cast(Self, run)

    def fields(self) -> Fields:
        parts = {
            "step": self.point.step,
            "params": self.point.params,
            "loss": self.point.loss,
            "gradient": self.point.grad,
            "aux": self.point.aux,
            "model_state": self.point.model_state,
            "next_model_state": self.point.next_state,
            "optimizer": self.opt_state,
            "stop": self.stop_state,
            "cause": self.cause,
            "previous_params": self.previous,
            "previous_model_state": self.previous_state,
            "start_loss": self.start_loss,
            "start_grad_norm": self.start_grad_norm,
            "logs": self.logs,
        }
        return {name: jax.tree.leaves(part) for name, part in parts.items()}


@node
class Layer(State, Generic[M]):
    inner: State
    memory: M  # A named tuple, whose fields have the names that a file gives them.

    @property
    def run(self) -> Run:
        return self.inner.run

    def with_run(self, run: Run) -> Self:
        return replace(self, inner=self.inner.with_run(run))

    def fields(self) -> Fields:
        own = cast(NamedTuple, self.memory)._asdict()
        return self.inner.fields() | {name: jax.tree.leaves(part) for name, part in own.items()}
