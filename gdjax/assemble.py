"""From the engine's flat report to a result in the user's own structures."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax import rules
from gdjax.call import Call
from gdjax.history import History, Log
from gdjax.report import Report
from gdjax.result import Result, on_device
from gdjax.runs import Sweep
from gdjax.status import Cause
from gdjax.trees import Array, is_traced


def assemble(call: Call, report: Report, curves: History | Log | None, ending: Cause, checkpoint: Any) -> Any:
    """`ending` is the cause for the lanes that were still running."""
    grid, layout, problem = call.grid, call.layout, call.problems[0]
    xp = jnp if is_traced(report) else np

    def on_grid(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.reshape(grid.shape + leaf.shape[1:])[()], tree)

    def structured(rows: History) -> History:
        metrics = None if call.metrics is None else call.metrics.fill(rows.metrics)
        return rows._replace(params=rows.params and layout.tree(rows.params), metrics=metrics)

    if isinstance(curves, Log):
        curves = Log(curves.lanes, structured(curves.rows), structured(curves.ends))
    elif curves is not None:
        curves = structured(on_grid(curves))
    lanes = np.arange(grid.size)
    cause = xp.where(report.cause == Cause.RUNNING.value, np.int32(ending), report.cause)
    report, fixed = on_grid((report._replace(cause=cause, end=None), grid.by_lane(layout.fixed, lanes)))
    fields: dict[str, Array] = {
        "params": layout.build(report.params, fixed),
        "loss": report.loss,
        "grad_norm": report.grad_norm,
        "aux": call.aux.fill(report.aux),
        "steps": report.steps,
        "cause": report.cause,
        "evidence": report.evidence,
        "rules": tuple(rule.name for rule, _ in rules.parts(problem.rule)),
        "maximized": problem.objective.sign < 0,
        "curves": curves,
        "checkpoint": checkpoint,
    }
    if grid.is_sweep:
        return Sweep(**fields, axes=grid.axes, roles=tuple(grid.roles.items()), lanes=lanes.reshape(grid.shape))
    if isinstance(curves, Log) and ending:  # A snapshot sorts its history only if it is read.
        fields["curves"] = curves.history(np.array(0))
    return Result(**fields | {"params": on_device(fields["params"])})
