"""Descent in which each step sees all the data, and the rule sees each point."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from gdjax._solver import report
from gdjax._solver.history import History
from gdjax._solver.objective import Evaluation
from gdjax._solver.problem import Problem
from gdjax._solver.run import State
from gdjax._solver.solver import Answer, Cadence, Seen, Solver
from gdjax._solver.status import Cause
from gdjax._tracing.norms import norm
from gdjax._tracing.trees import Leaves, node, select


@node
class FullBatch(Solver):
    """It moves first, and then evaluates the new point. So its state holds a loss and a gradient."""

    problem: Problem

    @property
    def cadence(self) -> Cadence:
        problem, recorder = self.problem, self.problem.recorder
        is_monitored = recorder is not None and recorder.monitor is not None
        has_quick_metrics = recorder is not None and recorder.metrics_every == 1 and not is_monitored
        has_quick_rows = (
            recorder is not None and recorder.every == 1 and (has_quick_metrics or recorder.metrics_every > 1)
        )
        period = None if recorder is None or has_quick_metrics else recorder.period(has_quick_rows)
        return Cadence(
            sync_period=period,
            needs_clock=bool(problem.objective.streams or problem.optimizer.traits.reads_step or recorder),
            has_quick_rows=has_quick_rows,
            has_quick_metrics=has_quick_metrics,
            knows_score=not is_monitored,
        )

    def init(self, x0: Leaves) -> tuple[State, Seen]:
        point = self.problem.objective.evaluate(*self.problem.objective.first_place(x0))
        run = self.problem.start(point, x0)
        return run, Seen(row=self.row(run, True), is_row=jnp.bool_(True))

    def step(self, state: State) -> tuple[State, Seen]:
        problem, run, old = self.problem, state.run, state.run.point
        place = problem.trained(run)
        at = old if place[0] is old.params else problem.objective.evaluate(*place)
        params, updates, opt_state, logs = problem.move(run, at)
        point = problem.objective.evaluate(params, at.next_state, old.step + 1)
        stop_state, cause = problem.update_rule(run.stop_state, point, updates)
        run = replace(run, point=point, opt_state=opt_state, stop_state=stop_state, cause=cause)
        run = replace(run, previous=old.params, previous_state=old.model_state, logs=logs)
        is_finite = problem.is_sound(point)
        return run.ended_if(~is_finite, Cause.NON_FINITE), Seen(point, is_finite)

    def steps_to_sync(self, now: Array) -> Array:
        steps, period = _steps_to_milestone(now), self.cadence.sync_period
        return steps if period is None else jnp.minimum(steps, period - now % period)

    def sync(self, state: State, now: Array, has_arrived: Array) -> tuple[State, Seen]:
        recorder = self.problem.recorder
        is_row = jnp.bool_(False) if recorder is None else recorder.has_metrics_at(now)
        is_milestone = has_arrived & (_steps_to_milestone(now - 1) == 1)
        return state, Seen(row=self.row(state, is_row), is_row=has_arrived & is_row, is_milestone=is_milestone)

    def row(self, state: State, wants_metrics: Array | bool) -> History | None:
        return self.problem.row(state.run.point, state.run.logs, wants_metrics)

    def whole_point(self, state: State) -> Evaluation:
        return state.run.point

    def answer(self, state: State, x0: Leaves, differentiable: bool = False) -> Answer:
        run, sign = state.run, self.problem.objective.sign
        before = self.problem.objective.evaluate(run.previous, run.previous_state, run.step - 1)
        last = select(run.cause == Cause.NON_FINITE.value, before, run.point)
        stride = norm([new - old for new, old in zip(run.point.params, run.previous, strict=True)])
        answer = report.answer_at(self.problem, run, last)
        evidence = answer.evidence._replace(previous_loss=sign * before.loss, stride=stride)
        return answer._replace(evidence=lax.stop_gradient(evidence))

    def refreshed(self, state: State) -> State:
        return replace(state.run, point=self.problem.objective.evaluate(*state.run.point.place))


def _steps_to_milestone(step: Array) -> Array:
    """Milestones come every 32 steps, and later 16 times for each doubling of the step."""
    period = 1 << jnp.maximum(27 - lax.clz(step), 5)
    return period - (step & (period - 1))
