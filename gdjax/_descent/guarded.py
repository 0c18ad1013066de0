"""The kernel inside its guards: finiteness, the best point so far, epochs, reviews and the search for cycles.

A loop calls `step` up to `steps_to_sync` times, and then `sync`, which does all that is too costly for every step.
"""

import math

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
    is_unseen = problem.has_minibatches and not (problem.has_whole_rows or epochs.judges_every_epoch(problem))
    state = _start_unseen(problem, x0) if is_unseen else kernel.start(problem, x0)
    point = state.point
    run = Run(
        state,
        previous=point.params,
        previous_state=point.model_state,
        initial_loss=point.loss,
        initial_grad_norm=norm(problem.view(point).grad),
        best=Iterate.of(point) if problem.keep_best else None,
        best_score=jnp.array(jnp.inf, float) if problem.keep_best and problem.is_monitored else None,
        cycle_snapshot=cycles.snapshot(state) if problem.can_cycle else None,
    )
    run = reviews.start(run) if problem.is_reviewed else run
    unmended = problem.unmended(point)
    run = run.ended_if(~all_finite(unmended.grad), Cause.BAD_GRADIENT)
    run = run.ended_if(~all_finite(unmended.loss), Cause.BAD_LOSS)
    run = run.ended_if(~all_finite((x0, point.params)), Cause.BAD_START)
    # No batch has led to the first row, so it shows the one that comes next.
    row = report.row(problem, problem.objective.evaluate(*point.place) if problem.has_batch_rows else point)
    run = _observe(problem, run, row) if problem.is_monitored else run
    return epochs.start(problem, run) if problem.has_minibatches else run, row


def _start_unseen(problem: Problem, x0: Leaves) -> State:
    """Start without a pass over the data. A start that is not finite there comes to light in the first epoch."""
    point = problem.objective.blank(*problem.objective.first_place(x0))
    opt_state = problem.optimizer.init(point.params)
    return State(point, opt_state, problem.start_rule(point)[0], jnp.int32(Cause.RUNNING))


def step(problem: Problem, run: Run) -> Run:
    if problem.has_minibatches:
        return epochs.step(problem, run)
    old = run.state.point
    run = run._replace(state=kernel.step(problem, run.state), previous=old.params, previous_state=old.model_state)
    is_finite = problem.is_sound(run.state.point)
    return run.having_seen(run.state.point, is_finite).ended_if(~is_finite, Cause.NON_FINITE)


def sync_period(problem: Problem) -> int | None:
    """The fewest steps between two calls of `sync` that a row or an epoch forces, if any does."""
    periods = [epochs.period(problem)] * problem.has_minibatches + (
        [problem.recorder.every] if problem.recorder else []
    )
    return None if not periods or has_quick_rows(problem) else math.gcd(*periods)


def has_quick_rows(problem: Problem) -> bool:
    """Whether rows come at every step and need no `sync`, since nothing judges them or must be evaluated for them."""
    is_dense = problem.recorder is not None and problem.recorder.every == 1
    return is_dense and not (problem.has_minibatches or problem.is_monitored)


def steps_to_sync(problem: Problem, now: Array) -> Array:
    """The steps that may follow step `now` before the next `sync`."""
    period = epochs.period(problem)
    steps = period - now % period if problem.has_minibatches else cycles.steps_to_search(now)
    if problem.recorder and not has_quick_rows(problem):
        return jnp.minimum(steps, problem.recorder.every - now % problem.recorder.every)
    return steps


def sync(problem: Problem, run: Run, now: Array, has_arrived: Array) -> tuple[Run, History | None]:
    """Do what is due at step `now` for a run that `has_arrived` there. The row is valid if `now` is one to record."""
    # A run that waits for a review may go on after it, so it must miss no evaluation.
    is_active, point = has_arrived & run.running, run.state.point
    is_observed = has_arrived & (run.running | run.is_pending)
    if not problem.objective.is_noisy:
        searched = reviews.ask_if_level(problem, run) if problem.seeks_minimum else run
        if problem.can_cycle:
            searched = cycles.detect_cycle(searched, Cause.PENDING_REPEAT if problem.is_reviewed else Cause.REPEAT)
        run = select(is_active & (cycles.steps_to_search(now - 1) == 1), searched, run)
    is_row = jnp.bool_(False) if problem.recorder is None else now % problem.recorder.every == 0
    is_end, objective = now % epochs.period(problem) == 0, problem.objective
    if problem.has_minibatches:
        point = objective.blank(point.params, point.model_state, now)
        if problem.has_whole_rows or epochs.judges_every_epoch(problem):
            is_needed = (is_row & problem.has_whole_rows) | (is_end & epochs.judges_every_epoch(problem))
            point = lax.cond(is_needed, objective.evaluate_whole, objective.blank, *point.place)
    row = report.row(problem, point, is_row)
    if row and run.epochs and (means := run.epochs.row) is not None:
        row = row._replace(loss=means[0].astype(row.loss.dtype), grad_norm=means[1].astype(row.grad_norm.dtype))
    if problem.is_monitored:
        run = select(is_observed & is_row, _observe(problem, run, row), run)
    if problem.has_minibatches:
        run = select(is_active & is_end & run.running, epochs.end_epoch(problem, run, point), run)
        if problem.has_whole_rows:
            run = epochs.remember(run, is_active & is_row & problem.is_sound(point))
    return run, row


def _observe(problem: Problem, run: Run, row: History | None) -> Run:
    """Show the monitored metric in `row` to the rule, and keep the point if it is the best so far."""
    assert problem.recorder is not None and row is not None
    score = problem.recorder.score(row.metrics)
    if run.best_score is not None:
        seen = run._replace(best=Iterate.of(run.state.point), best_score=score)
        run = select(score < run.best_score, seen, run)
    if problem.rule is None:
        return run
    stop_state, ends = problem.rule.observe(run.state.stop_state, score)
    run = run._replace(state=run.state._replace(stop_state=stop_state))
    return run.ended_if(ends & (run.running | run.is_pending), Cause.RULE_STOPPED)
