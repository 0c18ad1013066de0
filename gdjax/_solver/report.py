"""Reading a run: its answer, and the report that a result is made from."""

from dataclasses import replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._solver import rules
from gdjax._solver.criteria import AtMinimum, EarlyStopping
from gdjax._solver.evidence import Evidence, Reading
from gdjax._solver.history import History, unknown
from gdjax._solver.objective import Evaluation
from gdjax._solver.optimizers import WithEvalParams
from gdjax._solver.problem import Problem
from gdjax._solver.run import Run, State
from gdjax._solver.solver import Answer, Solver
from gdjax._solver.status import Cause
from gdjax._tracing.norms import norm
from gdjax._tracing.trees import Leaves, select, zeros_like
from gdjax._tracing.types import ArrayTree


class Report(NamedTuple):
    params: Leaves
    model_state: Leaves
    loss: Array
    grad_norm: Array
    aux: Leaves
    metrics: Leaves | None
    steps: Array
    cause: Array
    evidence: Evidence
    end: History | None  # The last row of the history.
    first: tuple[Array, Array] | None  # The loss and the gradient's norm for a first row that had to wait for them.


def report(solver: Solver, state: State, x0: Leaves, differentiable: bool = False) -> Report:
    answer, problem = solver.answer(state, x0, differentiable), solver.problem
    point = answer.point
    return Report(
        params=point.params,
        model_state=point.model_state,
        loss=problem.objective.sign * point.loss,
        grad_norm=norm(problem.view(point).grad) if answer.row is None else jnp.asarray(answer.row.grad_norm),
        aux=point.aux,
        metrics=None if answer.row is None else cast(Leaves | None, answer.row.metrics),
        steps=answer.last.step,
        cause=answer.cause,
        evidence=answer.evidence,
        end=answer.last_row,
        first=_first_row(problem, state.run),
    )


def salvage(solver: Solver, state: State) -> Report:
    """A report that calls none of the user's functions, for when they raise. What the run does not hold is NaN."""
    problem, run, point = solver.problem, state.run, state.run.point
    recorder, loss = problem.recorder, problem.objective.sign * point.loss
    grad_norm = norm(point.grad) if point.grad else jnp.full_like(run.start_grad_norm, jnp.nan)
    aux = point.aux if point.grad else unknown(problem.objective.outputs[1][0])
    end = None if recorder is None else recorder.row(point.place, loss, grad_norm, run.logs, False)
    readings = (Reading(),) * len(rules.parts(problem.rule))
    return Report(
        params=point.params,
        model_state=point.model_state,
        loss=loss,
        grad_norm=grad_norm,
        aux=aux,
        metrics=None if end is None else cast(Leaves | None, end.metrics),
        steps=point.step,
        cause=jnp.full_like(run.cause, Cause.ERROR),
        evidence=Evidence(problem.objective.sign * run.start_loss, loss, readings),
        end=end,
        first=_first_row(problem, run),
    )


def score(solver: Solver, state: State) -> Array:
    """What runs are ranked by, lower being better: the monitored metric, or else the loss on the whole data."""
    recorder, point = solver.problem.recorder, state.run.point
    if recorder and recorder.metrics and recorder.monitor:
        return recorder.score(recorder.metrics(point.params, point.model_state))
    return solver.whole_point(state).loss


def remeasured(solver: Solver, state: State, x0: Leaves) -> State:
    """The state of a run whose loss is now a mean over other batches. The rule forgets the losses that it has seen."""
    rule, fresh = solver.problem.rule, solver.init(x0)[0].run.stop_state
    firsts: dict[int, Array] = {}
    for (part, old), (_, new) in zip(rules.parts(rule, state.run.stop_state), rules.parts(rule, fresh), strict=True):
        if not isinstance(part, EarlyStopping):
            firsts |= dict(zip(map(id, jax.tree.leaves(old)), jax.tree.leaves(new), strict=True))
    stop_state = jax.tree.map(lambda leaf: firsts.get(id(leaf), leaf), state.run.stop_state)
    return solver.refreshed(state.with_run(replace(state.run, stop_state=stop_state)))


def answer_at(problem: Problem, run: Run, last: Evaluation) -> Answer:
    """The answer of a run whose last finite point is `last`."""
    view, traits = problem.view(last), problem.optimizer.traits
    row = problem.row(last, select(last.step == run.step, run.logs, unknown(run.logs)))

    def reading(rule: rules.Rule, stop_state: ArrayTree) -> Reading:
        if isinstance(rule, AtMinimum):  # Its reviews tell instead.
            return Reading()
        check = rule.check(stop_state, view)
        return Reading(*map(jnp.asarray, (check.fired, check.measure, check.limit)))

    readings = tuple(reading(*part) for part in rules.parts(problem.rule, run.stop_state))
    evidence = Evidence(view.sign * run.start_loss, view.loss, readings)
    if problem.objective.is_noisy:
        evidence = evidence._replace(is_noisy=jnp.bool_(True))
    if traits.searches:
        evidence = evidence._replace(searches=jnp.bool_(True))
    if traits.has_schedule:
        stride = norm([new - old for new, old in zip(run.point.params, run.previous, strict=True)], ord=1)
        evidence = evidence._replace(
            has_schedule=jnp.bool_(True), is_spent=(stride == 0) & (run.step > problem.objective.start)
        )
    if traits.reads_params and not isinstance(problem.optimizer, WithEvalParams) and not problem.objective.streams:
        evidence = evidence._replace(decays=_decays(problem, run, last))
    return Answer(last, row, last, row, run.cause, lax.stop_gradient(evidence))


def _decays(problem: Problem, run: Run, last: Evaluation) -> Array:
    """Whether weight decay balances the gradient: the next update is then shorter than that of the decay alone."""
    optimizer = problem.optimizer
    fresh = [
        run.opt_state[i] if i in optimizer.traits.counters else x for i, x in enumerate(optimizer.init(last.params))
    ]
    decay, _ = optimizer.update(problem.objective, last._replace(grad=zeros_like(last.grad)), fresh)
    return norm(optimizer.update(problem.objective, last, run.opt_state)[0], 1) < norm(decay, 1)


def _first_row(problem: Problem, run: Run) -> tuple[Array, Array] | None:
    if problem.recorder is None or problem.recorder.whole_data:
        return None
    loss, grad_norm = (jnp.where(run.step > 0, value, jnp.nan) for value in (run.start_loss, run.start_grad_norm))
    return problem.objective.sign * loss, grad_norm
