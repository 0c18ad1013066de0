"""Reading a run: rows for the history, and the report that a result is made from."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

from gdjax._descent import rules
from gdjax._descent.criteria import AtMinimum
from gdjax._descent.history import History, padding
from gdjax._descent.objective import Evaluation
from gdjax._descent.problem import Problem
from gdjax._descent.run import Run
from gdjax._descent.status import Cause
from gdjax._tracing.norms import norm
from gdjax._tracing.trees import Leaves, select, zeros_like

_TIE = 64  # Losses within this many roundings count as equal.


class Report(NamedTuple):
    params: Leaves
    loss: Array
    grad_norm: Array
    aux: Leaves
    model_state: Leaves
    metrics: ArrayTree | None
    steps: Array
    cause: Array
    evidence: dict[str, Array]  # The numbers that the message needs. Their keys are part of the file format.
    end: History | None  # The last row of the history.


def row(problem: Problem, point: Evaluation, is_wanted: Array | None = None) -> History | None:
    """A row of the history. The metrics are computed only if the row `is_wanted`."""
    if (recorder := problem.recorder) is None:
        return None
    view, metrics = problem.view(point), None
    if (measure := recorder.metrics) is not None and is_wanted is not None:
        metrics = lax.cond(is_wanted, lambda: measure(*point.place[:2]), lambda: zeros_like(measure.outputs))
    elif measure is not None:
        metrics = measure(*point.place[:2])
    return History(point.step, view.loss, norm(view.grad), point.params if recorder.params else None, metrics)


def report(problem: Problem, run: Run, x0: Leaves, differentiable: bool = False) -> Report:
    """With `differentiable`, reverse mode works on minibatches too, for the price of one more pass."""
    if problem.has_minibatches:
        last, run = _last_finite_on_whole_data(problem, run, x0, differentiable)
        before = last
    else:
        before = problem.objective.evaluate(run.previous, run.previous_state, run.step - 1)
        last = select(run.state.cause == Cause.NON_FINITE.value, before, run.state.point)
    end = row(problem, last)
    answer, cause = (last, run.state.cause) if run.best is None else _best(problem, run, last, end)
    metrics = end and (end if run.best is None else cast(History, row(problem, answer))).metrics
    view, loss = problem.view(answer), problem.objective.sign * answer.loss
    evidence = _evidence(problem, run, last, before.loss)
    return Report(
        answer.params, loss, norm(view.grad), answer.aux, answer.model_state, metrics, last.step, cause, evidence, end
    )


def recheck(problem: Problem, run: Run, x0: Leaves) -> Report:
    """The report with every loss evaluated anew, for a run whose state may come from another function."""
    objective = problem.objective
    if not problem.has_minibatches:
        run = run._replace(state=run.state._replace(point=objective.evaluate(*run.state.point.place)))
    if run.best is not None and problem.keeps_best_loss:
        run = run._replace(best=run.best._replace(loss=objective.evaluate_whole(*run.best.place).loss))
    return report(problem, run, x0)


def salvage(problem: Problem, run: Run) -> Report:
    """A report that calls none of the user's functions, for when they raise. What the run does not hold is NaN."""
    point, recorder = run.state.point, problem.recorder
    blank = problem.objective.blank(*point.place)._replace(loss=point.loss)
    grad_norm = jnp.full_like(run.initial_grad_norm, jnp.nan) if problem.has_minibatches else norm(point.grad)
    aux = _unknown(blank.aux) if problem.has_minibatches else point.aux
    metrics = _unknown(recorder.metrics.outputs) if recorder and recorder.metrics else None
    loss = problem.objective.sign * point.loss
    end = History(point.step, loss, grad_norm, point.params if recorder.params else None, metrics) if recorder else None
    evidence = {"start_loss": problem.objective.sign * run.initial_loss, "last_loss": loss}
    cause = jnp.full_like(run.state.cause, Cause.ERROR)
    return Report(point.params, loss, grad_norm, aux, point.model_state, metrics, point.step, cause, evidence, end)


def _unknown(like: Leaves) -> Leaves:
    return [jnp.full(leaf.shape, padding(leaf.dtype)) for leaf in like]


def _last_finite_on_whole_data(problem: Problem, run: Run, x0: Leaves, differentiable: bool) -> tuple[Evaluation, Run]:
    """Batches can stay finite where the whole data is not, so try ever earlier points until one is.

    The start comes last. It is also evaluated if the run seems to have got worse, since one batch may have been lucky.
    """
    assert run.epochs is not None
    objective, point, fallback = problem.objective, run.state.point, run.epochs.fallback
    candidates = [
        point.place,
        (run.previous, run.previous_state, jnp.maximum(point.step - 1, 0)),
        fallback.place,
        objective.first_place(x0),
    ]
    start = len(candidates) - 1

    def candidate(index: Array) -> tuple[Leaves, Leaves, Array]:
        return jax.tree.map(lambda *leaves: lax.select_n(index, *leaves), *candidates)

    def attempt(carry: tuple[Array, Array, Evaluation, Array]) -> tuple[Array, Array, Evaluation, Array]:
        index, found, last, initial_loss = carry
        tried = lax.stop_gradient(objective.evaluate_whole(*lax.stop_gradient(candidate(index))))
        is_wanted = found > start
        found = jnp.where(is_wanted & problem.is_sound(tried), index, found)
        last, initial_loss = select(is_wanted, tried, last), jnp.where(tried.step == 0, tried.loss, initial_loss)
        needs_start = (index < start) & (last.step > 0) & (last.loss > initial_loss)
        return jnp.where(found > start, index + 1, jnp.where(needs_start, start, start + 1)), found, last, initial_loss

    first = (run.state.cause == Cause.NON_FINITE.value).astype(jnp.int32)
    carry = lax.stop_gradient((first, jnp.int32(start + 1), objective.blank(*candidates[0]), run.initial_loss))
    _, found, last, initial_loss = lax.while_loop(lambda carry: carry[0] <= start, attempt, carry)
    is_valid = run.state.cause != Cause.BAD_START.value
    run = run._replace(initial_loss=initial_loss).ended_if(is_valid & (found > 0), Cause.NON_FINITE)
    run = run.ended_if(is_valid & (found > start), Cause.BAD_GRADIENT)
    run = run.ended_if(is_valid & (found > start) & ~jnp.isfinite(last.loss), Cause.BAD_LOSS)
    return objective.evaluate_whole(*candidate(jnp.minimum(found, start))) if differentiable else last, run


def _best(problem: Problem, run: Run, last: Evaluation, end: History | None) -> tuple[Evaluation, Array]:
    """The best point, by the loss or the monitored metric. It is called converged only if the rule holds there too."""
    assert run.best is not None
    best, cause = problem.objective.evaluate_whole(*run.best.place), run.state.cause
    holds = problem.verdict(run.state.stop_state, problem.view(best)) == Cause.RULE_CONVERGED.value
    loses_verdict = (cause == Cause.RULE_CONVERGED.value) & ~holds
    if problem.recorder and end and run.best_score is not None:
        is_better = run.best_score < problem.recorder.score(end.metrics)
    else:
        margin = _TIE * float(jnp.finfo(best.loss.dtype).eps) * jnp.abs(best.loss)
        if run.reviews:  # A point that is no lower than the bottom of the bowl is the same minimum.
            margin += 2 * run.reviews.gain.astype(margin.dtype)
        if not problem.objective.window:  # A second evaluation may round differently, but one item may have been lucky.
            best = best._replace(loss=run.best.loss)
        is_better = best.loss + jnp.where(loses_verdict, margin, 0) < last.loss
    is_better &= best.step != last.step
    return select(is_better, best, last), jnp.where(is_better & loses_verdict, Cause.KEPT_EARLIER.value, cause)


def _evidence(problem: Problem, run: Run, last: Evaluation, previous_loss: Array) -> dict[str, Array]:
    view, traits = problem.view(last), problem.optimizer.traits
    evidence = {
        "start_loss": view.sign * run.initial_loss,
        "previous_loss": view.sign * previous_loss,
        "last_loss": view.loss,
    }
    for index, (rule, stop_state) in enumerate(rules.parts(problem.rule, run.state.stop_state)):
        check = rule.check(stop_state, view)
        values = {"fired": check.fired, "measure": check.measure, "limit": check.limit}
        if not isinstance(rule, AtMinimum):
            evidence |= {f"{name}{index}": jnp.asarray(value) for name, value in values.items()}
    if run.reviews:
        evidence |= {"shape": run.reviews.shape, "error": run.reviews.error}
    # The length of the last step tells a cycle from a step that is lost in rounding. A batch's says little.
    stride = norm([new - old for new, old in zip(run.state.point.params, run.previous, strict=True)])
    evidence |= {"batches": jnp.int32(problem.objective.pass_length)} if problem.has_minibatches else {"stride": stride}
    evidence["is_spent"] = (stride == 0) & (run.step > 0) if traits.has_schedule else jnp.bool_(False)
    evidence["is_noisy"] = jnp.bool_(problem.objective.is_noisy)
    evidence["has_schedule"] = jnp.bool_(traits.has_schedule)
    evidence["searches"], evidence["decays"] = jnp.bool_(traits.searches), jnp.bool_(False)
    if traits.reads_params:
        state = problem.optimizer.init(last.params)
        state = [run.state.opt_state[i] if i in traits.counters else leaf for i, leaf in enumerate(state)]
        updates, _ = problem.optimizer.update(problem.objective, last._replace(grad=zeros_like(last.grad)), state)
        evidence["decays"] = norm(updates, 1) > 0
    return lax.stop_gradient(evidence)
