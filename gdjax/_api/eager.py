"""Calls of the user's function outside any compiled program, on the values of one run."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._build.job import Job
from gdjax._build.options import Options
from gdjax._build.trace_objective import read_returned
from gdjax._inputs.data import Minibatches, is_stream
from gdjax._results import pieces
from gdjax._results.outcome import Outcome
from gdjax._solver.status import Cause
from gdjax._tracing.trees import Leaves, Swept


def args_of(job: Job, lane: int) -> tuple[object, ...]:
    return job.grid.values_at(job.arguments.args, lane)


def start_of(job: Job, lane: int) -> Leaves:
    return job.problem.objective.project(job.grid.by_lane(job.x0, np.array(lane)))


def end_of(result: Outcome, lane: int) -> tuple[Leaves, Leaves, int] | None:
    """The run's last parameters, model state and step, as the solver holds them, if it has kept them."""
    alone = pieces.take(result.checkpoint, np.array([lane]), result.cause.size)
    if alone is None or "params" not in (state := alone["pieces"][0]["state"]):
        return None
    params, model_state = (cast(Leaves, [leaf[0] for leaf in state[name]]) for name in ("params", "model_state"))
    return params, model_state, int(state["step"][0][0])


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
    state = state or job.grid.by_lane(job.problem.objective.initial_state, np.array(lane))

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
    if lanes.size and (end := end_of(result, lane := int(lanes[0]))):
        params, model_state, step = end
        evaluate(options, job, lane, params, as_traced(job, args_of(job, lane)), step, model_state)


def as_traced(job: Job, args: tuple[object, ...]) -> tuple[object, ...]:
    """A run's `args` in the types that they have inside it."""

    def convert(marked: object, leaf: object) -> object:
        is_data = isinstance(marked, Swept | np.ndarray | np.floating | float)
        with np.errstate(over="ignore"):
            return jnp.asarray(np.array(leaf)) if is_data and not isinstance(leaf, Array) else leaf

    return jax.tree.map(convert, job.arguments.args, args)
