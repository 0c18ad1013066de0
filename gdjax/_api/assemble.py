"""From the engine's flat report to the fields of a result, in the user's own structures."""

from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._descent import rules
from gdjax._descent.history import History, Log
from gdjax._descent.report import Report
from gdjax._descent.status import Cause
from gdjax._engine.job import Job
from gdjax._results.curves import Curves
from gdjax._results.result import on_device
from gdjax._tracing.trees import Swept, is_key, is_numeric, is_traced

T = TypeVar("T")


def fields_of_job(job: Job) -> dict[str, object]:
    """The fields that are known before any step."""
    grid, problem = job.grid, job.problems[0]
    fields = {
        "rules": tuple(rule.name for rule, _ in rules.parts(problem.rule)),
        "maximized": problem.objective.sign < 0,
        "monitor": job.monitor,
    }
    if not grid.is_sweep:
        return fields | {"setting": {}, "index": (), "shown": ()}
    lanes = np.arange(grid.size).reshape(grid.shape)
    settings, roles = grid.settings()
    return fields | {
        "axes": grid.axes,
        "settings": settings,
        "places": None,
        "roles": tuple(roles.items()),
        "lanes": lanes,
    }


def fields_of_report(job: Job, report: Report, curves: History | Log | None, ending: Cause) -> dict[str, object]:
    """`ending` is the cause for the lanes that were still running."""
    grid, layout = job.grid, job.layout

    def on_grid(tree: T) -> T:
        return jax.tree.map(lambda leaf: leaf.reshape(grid.shape + leaf.shape[1:])[()], tree)

    def structured(rows: History) -> History:
        params = None if rows.params is None else layout.params_tree(jax.tree.leaves(rows.params))
        return rows._replace(params=params, metrics=job.metrics and job.metrics.fill(jax.tree.leaves(rows.metrics)))

    if isinstance(curves, Log):
        log = Log(curves.lanes, structured(curves.rows), structured(curves.ends))
        # A snapshot sorts its history only if it is read.
        kept: Curves | None = log.history(np.array(0)) if ending and not grid.is_sweep else [log]
    else:
        kept = curves and structured(on_grid(curves))
    xp: ModuleType = jnp if is_traced(report) else np
    report = report._replace(
        cause=xp.where(
            (report.cause == Cause.RUNNING.value) | (report.cause >= Cause.PENDING.value),
            np.int32(ending),
            report.cause,
        ),
        end=None,
    )
    if not is_traced(report) and np.any((report.cause == Cause.BAD_LOSS) | (report.cause == Cause.BAD_GRADIENT)):
        data = [leaf.values if isinstance(leaf, Swept) else leaf for leaf in jax.tree.leaves(job.arguments["args"])]
        has_nan = any(np.isnan(leaf).any() for leaf in data if is_numeric(leaf) and not is_key(leaf))
        report = report._replace(evidence=report.evidence | {"nan_in_args": xp.full(grid.size, has_nan)})
    report, fixed = on_grid((report, layout.fixed and grid.by_lane(layout.fixed, np.arange(grid.size))))
    trees = layout.model_and_state(report.params, report.model_state, fixed)
    params, state = trees if grid.is_sweep else on_device(trees)
    return {
        "params": params,
        "state": state,
        "metrics": job.metrics and job.metrics.fill(jax.tree.leaves(report.metrics)),
        "loss": report.loss,
        "grad_norm": report.grad_norm,
        "aux": job.aux.fill(report.aux),
        "steps": report.steps,
        "cause": report.cause,
        "evidence": report.evidence,
        "curves": kept,
    }
