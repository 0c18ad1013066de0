"""The kernel inside its guards: finiteness, the best point so far, epochs, reviews and the search for cycles.

A loop calls `step` up to `steps_to_sync` times, and then `sync`, which does all that is too costly for every step.
"""

import jax.numpy as jnp
from jax import Array, lax

from gdjax._descent import cycles, epochs, kernel, report, reviews
from gdjax._descent.history import History
from gdjax._descent.kernel import State
from gdjax._descent.problem import Problem
from gdjax._descent.run import Iterate, Run
from gdjax._descent.status import Cause
from gdjax._tracing.norms import all_finite, norm
from gdjax._tracing.trees import Leaves, select


def start(problem: Problem, x0: Leaves) -> tuple[Run, History | None]:
    """The run at step 0, and the first row of its history."""
    if problem.has_minibatches and not (problem.recorder or epochs.judges_every_epoch(problem)):
        state = _start_unseen(problem, x0)
    else:
        state = kernel.start(problem, x0)
    point = state.point
    run = Run(
        state,
        previous=point.params,
        initial_loss=point.loss,
        initial_grad_norm=norm(problem.view(point).grad),
        best=Iterate.of(point) if problem.keep_best else None,
        cycle_snapshot=cycles.snapshot(state) if problem.can_cycle else None,
    )
    run = reviews.start(run) if problem.is_reviewed else run
    if not problem.skips_bad_draws:
        run = run.ended_if(~all_finite(point.grad), Cause.BAD_GRADIENT).ended_if(
            ~all_finite(point.loss), Cause.BAD_LOSS
        )
    run = run.ended_if(~all_finite((x0, point.params)), Cause.BAD_START)
    return epochs.start(run) if problem.has_minibatches else run, report.row(problem, point)


def _start_unseen(problem: Problem, x0: Leaves) -> State:
    """Start without a pass over the data. A start that is not finite there comes to light in the first epoch."""
    point = problem.objective.blank(problem.objective.project(x0), jnp.int32(0))
    opt_state = problem.optimizer.init(problem.objective, point.params)
    return State(point, opt_state, problem.start_rule(point)[0], jnp.int32(Cause.RUNNING))


def step(problem: Problem, run: Run) -> Run:
    if problem.has_minibatches:
        return epochs.step(problem, run)
    run = run._replace(state=kernel.step(problem, run.state), previous=run.state.point.params)
    is_finite = problem.is_sound(run.state.point)
    return run.having_seen(run.state.point, is_finite).ended_if(~is_finite, Cause.NON_FINITE)


def steps_to_sync(problem: Problem, now: Array, for_rows: bool) -> Array:
    """The steps that may follow step `now` before the next `sync`. With `for_rows`, each row of history gets one."""
    period = epochs.period(problem)
    steps = period - now % period if problem.has_minibatches else cycles.steps_to_search(now)
    if problem.recorder and for_rows:
        return jnp.minimum(steps, problem.recorder.every - now % problem.recorder.every)
    return steps


def sync(problem: Problem, run: Run, now: Array, has_arrived: Array) -> tuple[Run, History | None]:
    """Do what is due at step `now` for a run that `has_arrived` there. The row is valid if `now` is one to record."""
    is_active, point = has_arrived & run.running, run.state.point
    if not problem.objective.streams:
        searched = reviews.ask_if_level(problem, run) if problem.seeks_minimum else run
        if problem.can_cycle:
            searched = cycles.detect_cycle(searched, Cause.PENDING_REPEAT if problem.is_reviewed else Cause.REPEAT)
        run = select(is_active & (cycles.steps_to_search(now - 1) == 1), searched, run)
    is_row = jnp.bool_(False) if problem.recorder is None else now % problem.recorder.every == 0
    if problem.has_minibatches:
        is_end, objective = now % epochs.period(problem) == 0, problem.objective
        if problem.recorder or epochs.judges_every_epoch(problem):
            is_needed = is_row | (is_end & epochs.judges_every_epoch(problem))
            point = lax.cond(is_needed, objective.evaluate_whole, objective.blank, point.params, now)
        run = select(is_active & is_end, epochs.end_epoch(problem, run, point), run)
        if problem.recorder:
            run = epochs.remember(run, is_active & is_row & problem.is_sound(point))
    return run, report.row(problem, point, is_row)
