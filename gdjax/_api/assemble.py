"""From the engine's flat reports to a result, in the user's own structures."""

from dataclasses import replace
from types import ModuleType
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._build.job import Job
from gdjax._engine.part import Part, joined_report
from gdjax._inputs.checks import as_leaf
from gdjax._results import ragged
from gdjax._results.curves import Curves
from gdjax._results.outcome import Columns, Goal, Later, Outcome
from gdjax._results.pieces import Checkpoint
from gdjax._results.result import Result, on_device
from gdjax._results.runs import Sweep
from gdjax._solver import rules
from gdjax._solver.evidence import Evidence, Reading
from gdjax._solver.history import History, Log, padding
from gdjax._solver.report import Report
from gdjax._solver.status import STATUS_OF, Cause, Status
from gdjax._tracing.trees import Leaves, is_key, is_numeric, is_traced, values_of
from gdjax._tracing.types import ArrayTree

T = TypeVar("T")
Findings = tuple[Columns, Curves | None]
_Models = tuple[ArrayTree, ArrayTree]  # The parameters and the model state, as the user's trees.


def outcome(
    job: Job,
    columns: Columns | Later[Columns],
    curves: Curves | Later[Curves | None] | None,
    checkpoint: Checkpoint | Later[Checkpoint] | None,
) -> Outcome:
    grid, problem = job.grid, job.problem
    goal = Goal(tuple(rule.name for rule, _ in rules.parts(problem.rule)), problem.objective.sign < 0, job.monitor)
    if not grid.is_sweep:
        return Result(goal, columns, curves, checkpoint)
    (settings, roles), lanes = grid.settings(), np.arange(grid.size).reshape(grid.shape)
    axes, places = cast(dict[str, np.ndarray], grid.axes), grid.places() if grid.is_flat else None
    return Sweep(goal, columns, curves, checkpoint, axes, settings, places, tuple(roles.items()), lanes)


def of_report(job: Job, report: Report, history: History | None) -> Findings:
    """Of a call under a JAX transformation."""
    columns = _columns(job, report, _stacked_models(job, report), Cause.BUDGET)
    return columns, history and _structured(job, _on_grid(job, history))


def of_parts(job: Job, parts: list[Part], rows: tuple[np.ndarray, History] | None, ending: Cause) -> Findings:
    """`ending` is the cause for the runs that had steps left."""
    parts = _completed(job, parts)
    is_large = ragged.is_large(cast(Report, parts[0].report).params)
    stays_apart = job.grid.is_sweep and (is_large or not all(part.has_params for part in parts))
    report = joined_report([part.without_params() for part in parts] if stays_apart else parts)
    columns = _columns(job, report, _models_apart(job, parts) if stays_apart else _stacked_models(job, report), ending)
    if rows is None or report.end is None:
        return columns, None
    log = Log(
        rows[0],
        _structured(job, _with_first_rows(job, parts, *rows)),
        _structured(job, _with_last_logs(report.end, *rows)),
    )
    # A snapshot sorts its history only if it is read.
    return columns, log.history(np.array(0)) if ending and not job.grid.is_sweep else [log]


def _columns(job: Job, report: Report, models: _Models, ending: Cause) -> Columns:
    xp: ModuleType = jnp if is_traced((report, job.max_steps)) else np
    goes_on = xp.asarray(STATUS_OF)[report.cause] == Status.RUNNING.value
    cause = xp.where(report.steps < job.max_steps, np.int32(ending), np.int32(Cause.BUDGET))
    cause, evidence = xp.where(goes_on, cause, report.cause), report.evidence
    if xp is np and np.any((cause == Cause.BAD_LOSS) | (cause == Cause.BAD_GRADIENT)):
        data = [
            values_of(leaf) for leaf in jax.tree.leaves(job.arguments.args) if is_numeric(leaf) and not is_key(leaf)
        ]
        evidence = evidence._replace(nan_in_args=np.full(job.grid.size, any(np.isnan(leaf).any() for leaf in data)))
    flat = report.loss, report.grad_norm, report.aux, report.metrics, report.steps, cause, evidence
    loss, grad_norm, aux, metrics, steps, cause, evidence = _on_grid(job, flat)
    named = job.metrics and job.metrics.fill(jax.tree.leaves(metrics))
    return Columns._make((*models, loss, grad_norm, job.aux.fill(aux), named, steps, cause, evidence))


def _stacked_models(job: Job, report: Report) -> _Models:
    fixed = job.layout.fixed and job.grid.by_lane(job.layout.fixed, np.arange(job.grid.size))
    models = job.layout.model_and_state(*_on_grid(job, (report.params, report.model_state, fixed)))
    return cast(_Models, models if job.grid.is_sweep else on_device(models))


def _models_apart(job: Job, parts: list[Part]) -> _Models:
    """The arrays stay where they are, in memory or in the checkpoint's folder."""
    places, rows, models = np.zeros(job.grid.size, int), np.zeros(job.grid.size, int), []
    for place, part in enumerate(parts):
        places[part.lanes], rows[part.lanes] = place, np.arange(len(part.lanes))
        if part.has_params and part.report is not None:
            fixed = job.grid.by_lane(job.layout.fixed, part.lanes)
            models.append(job.layout.model_and_state(part.report.params, part.report.model_state, fixed))
        else:
            models.append((None, None))
    params, states = (ragged.Ragged(list(trees), *_on_grid(job, (places, rows))) for trees in zip(*models, strict=True))
    return cast(_Models, (params, states if job.layout.takes_state else None))


def _completed(job: Job, parts: list[Part]) -> list[Part]:
    """The parts with a report for every run. One that the call did not come to has NaN for its loss."""
    like, has_begun = next(part.report for part in parts if part.report is not None), np.zeros(job.grid.size, bool)
    for part in parts:
        has_begun[part.lanes] = True
    if len(lanes := np.flatnonzero(~has_begun)):
        zeros = [as_leaf(np.zeros(len(lanes), np.int32))]
        start = {"params": job.x0, "model_state": job.problem.objective.initial_state}
        state = {name: job.grid.by_lane(leaves, lanes) for name, leaves in start.items()}
        parts = [
            *parts,
            Part(lanes, state | {"step": [as_leaf(job.first_steps(lanes))], "cause": zeros}, None, None, 0),
        ]
    return [replace(part, report=_blank(like, part)) if part.report is None else part for part in parts]


def _blank(like: Report, part: Part) -> Report:
    def unknown(tree: T) -> T:
        return jax.tree.map(lambda leaf: np.full((len(part.lanes), *leaf.shape[1:]), padding(leaf.dtype)), tree)

    loss, (steps,), (cause,) = unknown(like.loss), part.state["step"], part.state["cause"]
    params, model_state = (cast(Leaves, part.state.get(name, [])) for name in ("params", "model_state"))
    evidence = Evidence(loss, loss, (Reading(),) * len(like.evidence.readings))
    end = like.end and unknown(like.end)._replace(step=steps)
    numbers = unknown((like.grad_norm, like.aux, like.metrics))
    return Report(params, model_state, loss, *numbers, steps, cause, evidence, end, None)


def _with_first_rows(job: Job, parts: list[Part], lanes: np.ndarray, rows: History) -> History:
    """A first row that shows the first batch was written before that was seen."""
    firsts = [(part.lanes, part.report.first) for part in parts if part.report and part.report.first]
    if not firsts:
        return rows
    places, columns = np.flatnonzero((rows.step == 0) & np.isnan(rows.loss)), (rows.loss.copy(), rows.grad_norm.copy())
    for index, column in enumerate(columns):
        by_lane = np.full(job.grid.size, np.nan, column.dtype)
        for own, first in firsts:
            by_lane[own] = first[index]
        column[places] = by_lane[lanes[places]]
    return rows._replace(loss=columns[0], grad_norm=columns[1])


def _with_last_logs(ends: History, lanes: np.ndarray, rows: History) -> History:
    """A run that diverged ends at an earlier point, whose logs only its row still has."""
    if ends.logs is None or rows.logs is None:
        return ends
    at, logs = np.flatnonzero(rows.step == ends.step[lanes]), {name: np.array(x) for name, x in ends.logs.items()}
    for name, column in logs.items():
        column[lanes[at]] = rows.logs[name][at]
    return ends._replace(logs=logs)


def _on_grid(job: Job, tree: T) -> T:
    return jax.tree.map(lambda leaf: leaf.reshape(job.grid.shape + leaf.shape[1:])[()], tree)


def _structured(job: Job, rows: History) -> History:
    params = None if rows.params is None else job.layout.params_tree(jax.tree.leaves(rows.params))
    return rows._replace(params=params, metrics=job.metrics and job.metrics.fill(jax.tree.leaves(rows.metrics)))
