"""Reading a state: rows for the history, and the report that a result is made from."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gdjax import rules
from gdjax.history import History
from gdjax.kernel import is_finite
from gdjax.norms import norm
from gdjax.objective import Evaluation
from gdjax.optimizers import Descent
from gdjax.problem import Problem, State
from gdjax.status import Cause
from gdjax.trees import Array, Leaves, select

_TIE = 64  # Losses within this many roundings count as equal.


class Report(NamedTuple):
    params: Leaves
    loss: Array
    grad_norm: Array
    aux: Leaves
    steps: Array
    cause: Array
    evidence: dict[str, Array]  # What the message needs.
    end: History | None


def row(problem: Problem, here: Evaluation) -> History:
    """A row of the history, for a point on the whole data."""
    recorder = problem.recorder
    assert recorder is not None
    point = problem.point(here, here.grad)
    metrics = None if recorder.metrics is None else recorder.metrics(here.params)
    return History(here.step, point.loss, norm(point.grad), here.params if recorder.params else None, metrics)


def current_row(problem: Problem, state: State) -> History:
    return row(problem, problem.on_whole_data(state.here))


def report(problem: Problem, state: State) -> Report:
    last, cause = _last_finite(problem, state)
    answer, cause = _best(problem, state, last, cause) if problem.keep_best else (last, cause)
    point = problem.point(answer, answer.grad)
    evidence = _evidence(problem, state, last)
    end = None if problem.recorder is None else row(problem, last)
    loss = problem.objective.sign * answer.loss
    return Report(answer.params, loss, norm(point.grad), answer.aux, last.step, cause, evidence, end)


def _last_finite(problem: Problem, state: State) -> tuple[Evaluation, Array]:
    here, objective = state.here, problem.objective
    overshot = state.cause == Cause.NON_FINITE.value
    params, step = select(overshot, (state.previous, here.step - 1), (here.params, here.step))
    last = objective.evaluate(params, step, whole=True)
    if objective.whole_loss is None:
        return select(overshot, last, here), state.cause
    # Between two epochs only batches are seen, and they may stay finite when the whole data's loss does not.
    assert state.kept is not None
    is_lost = ~is_finite(last) & (step > 0)
    return select(is_lost, state.kept, last), jnp.where(is_lost, Cause.NON_FINITE.value, state.cause)


def _best(problem: Problem, state: State, last: Evaluation, cause: Array) -> tuple[Evaluation, Array]:
    """The point with the lowest loss. It is called converged only if the rule holds there too."""
    best = state.kept
    assert best is not None
    holds = problem.verdict(state.rule_state, problem.point(best, best.grad)) == Cause.RULE_CONVERGED.value
    loses_verdict = (cause == Cause.RULE_CONVERGED.value) & ~holds
    margin = jnp.where(loses_verdict, _TIE * float(jnp.finfo(best.loss.dtype).eps) * jnp.abs(best.loss), 0)
    is_better = best.loss + margin < last.loss
    return select(is_better, best, last), jnp.where(is_better & loses_verdict, Cause.KEPT_EARLIER.value, cause)


def _evidence(problem: Problem, state: State, last: Evaluation) -> dict[str, Array]:
    point = problem.point(last, last.grad)
    evidence = {"start_loss": point.sign * state.origin[0], "start_norm": state.origin[1], "last_loss": point.loss}
    for index, (rule, rule_state) in enumerate(rules.parts(problem.rule, state.rule_state)):
        check = rule.check(rule_state, point)
        evidence |= {f"fired{index}": check.fired, f"measure{index}": check.measure, f"limit{index}": check.limit}
    # How far the next step would go tells a cycle from a step that is lost in rounding.
    evidence["stride"] = jnp.full_like(state.origin[1], jnp.nan)
    if isinstance(problem.stepper, Descent):
        updates, _ = problem.stepper.update(problem.objective, last, [])
        if problem.objective.projection:
            moved = problem.objective.move(last.params, updates)
            updates = [new - old for new, old in zip(moved, last.params, strict=True)]
        evidence["stride"] = norm(updates)
    return lax.stop_gradient(jax.tree.map(jnp.asarray, evidence))
