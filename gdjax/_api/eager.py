"""Calls of the user's function outside any compiled program, on the values of one run."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._api.options import Options
from gdjax._descent.status import Cause
from gdjax._descent.trace_objective import read_returned
from gdjax._engine.job import Job
from gdjax._inputs.data import Minibatches, is_stream
from gdjax._results import pieces
from gdjax._results.result import Outcome
from gdjax._tracing.trees import Leaves, Swept


def args_of(job: Job, lane: int) -> tuple[object, ...]:
    """The run's `args` as the user gave them. A swept number is Python's."""

    def value(leaf: object) -> object:
        if not isinstance(leaf, Swept):
            return leaf
        picked = leaf.values[job.grid.position(leaf.axis, np.array(lane))]
        return picked.item() if isinstance(picked, np.generic) else picked

    return jax.tree.map(value, job.arguments["args"])


def start_of(job: Job, lane: int) -> Leaves:
    return job.problems[0].objective.project(job.grid.by_lane(job.x0, np.array(lane)))


def end_of(result: Outcome, lane: int) -> tuple[Leaves, Leaves, int]:
    """The run's last parameters, model state and step, as the kernel holds them."""
    alone = pieces.take(result.checkpoint, np.array([lane]), result.cause.size)
    assert alone is not None
    state = alone["pieces"][0]["state"]
    params, model_state, (step,) = (
        cast(Leaves, [x[0] for x in state[name]]) for name in ("params", "model_state", "step")
    )
    return params, model_state, int(step)


def evaluate_start(options: Options, job: Job) -> None:
    evaluate(options, job, 0, start_of(job, 0), as_traced(job, args_of(job, 0)), 0)


def evaluate(
    options: Options,
    job: Job,
    lane: int,
    params: Leaves,
    args: tuple[object, ...],
    step: int | None = None,
    state: Leaves | None = None,
) -> tuple[Array, Leaves]:
    """The loss and the gradient on the batch of `step`, or without one on the data that `args` holds."""

    def draw(arg: object) -> object:
        if isinstance(arg, Minibatches) and step is None:
            return arg.data
        return jax.tree.map(jnp.asarray, arg).at(jnp.int32(step or 0)) if is_stream(arg) else arg

    drawn, fixed = jax.tree.map(draw, args, is_leaf=is_stream), job.grid.by_lane(job.layout.fixed, np.array(lane))
    state = state or job.grid.by_lane(job.problems[0].objective.initial_state, np.array(lane))

    def arguments(params: Leaves) -> tuple[object, ...]:
        return *job.layout.trees(params, list(map(jnp.asarray, state)), fixed), *drawn

    def loss(params: Leaves) -> Array:
        return read_returned(options.fun(*arguments(params)), job.layout.takes_state, options.has_aux)[0]

    params = list(map(jnp.asarray, params))
    if options.grad is None:
        return jax.value_and_grad(loss)(params)
    return loss(params), jax.tree.leaves(options.grad(*arguments(params)))


def replay_failure(options: Options, job: Job, result: Outcome) -> None:
    """Evaluate the first run that met a NaN where it did, so that `jax.debug_nans` can point at the user's line."""
    lanes = np.flatnonzero(np.isin(result.cause, (Cause.BAD_LOSS, Cause.BAD_GRADIENT, Cause.NON_FINITE)))
    if lanes.size and result.checkpoint:
        lane = int(lanes[0])
        params, model_state, step = end_of(result, lane)
        evaluate(options, job, lane, params, as_traced(job, args_of(job, lane)), step, model_state)


def as_traced(job: Job, args: tuple[object, ...]) -> tuple[object, ...]:
    """A run's `args` in the types that they have inside it."""

    def convert(marked: object, leaf: object) -> object:
        is_data = isinstance(marked, Swept | np.ndarray | np.floating | float)
        with np.errstate(over="ignore"):
            return jnp.asarray(np.array(leaf)) if is_data and not isinstance(leaf, Array) else leaf

    return jax.tree.map(convert, job.arguments["args"], args)
