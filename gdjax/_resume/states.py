"""From the pieces of a checkpoint to the engine's parts."""

import itertools
import math
from dataclasses import replace
from typing import cast

import jax
import numpy as np

from gdjax._build.job import Job
from gdjax._engine.batch import take
from gdjax._engine.part import Part
from gdjax._inputs.checks import as_leaf
from gdjax._results import curves, ragged
from gdjax._results.joining import Listing
from gdjax._results.pieces import Piece
from gdjax._solver.history import History
from gdjax._solver.report import Report
from gdjax._solver.run import Fields
from gdjax._solver.status import Cause
from gdjax._tracing.trees import Leaves, common_type, split

_BLAMED = {
    "params": "x0",
    "model_state": "state",
    "aux": "aux",
    "optimizer": "optimizer",
    "stop": "stop",
    "record": "record",
}
_ENDINGS = (
    Cause.BUDGET,
    Cause.TIME_LIMIT,
    Cause.CALLBACK,
    Cause.INTERRUPT,
    Cause.TERMINATED,
    Cause.MEMORY,
    Cause.END_OF_STREAM,
)


def part_of(piece: Piece, solver: int, model: Fields) -> Part:
    """`model` is the state of one run. What the file lacks will be fresh, and what is not needed is left out."""
    saved = cast(Fields, piece["state"])
    names = [name for name in model if name in saved and (model[name] or name in ("model_state", "optimizer", "stop"))]
    if [leaf.shape for leaf in model["logs"]] != [leaf.shape[1:] for leaf in saved.get("logs", ())]:
        names = [name for name in names if name != "logs"]  # What is logged may change.
    state = {name: shaped_like(model[name], saved[name], name) for name in names}
    return Part(piece["runs"], state, None, cast(np.ndarray | None, piece["call"].get("items")), solver)


def with_saved_report(part: Part, earlier: Listing, job: Job) -> Part:
    """The part with what `earlier` said of its runs, so that they need no evaluation, if it knew their answers."""
    columns = earlier.columns.map(lambda column: ragged.stacked(ragged.pick(column, part.lanes)))
    end = _last_rows(earlier, part.lanes, job)
    logger = job.problem.logger
    if end is not None and set(end.logs or ()) != set(logger.outputs if logger else ()):
        return part
    if np.isin(columns.cause, (Cause.ERROR, Cause.NARROWED)).any() or isinstance(columns.params, ragged.Ragged):
        return part
    params, model_state = cast(tuple[Leaves, Leaves], ([], []))
    if part.has_params:
        params, model_state = job.layout.leaves_of((columns.params, columns.state))
    report = Report(
        params=params,
        model_state=model_state,
        loss=as_leaf(columns.loss),
        grad_norm=as_leaf(columns.grad_norm),
        aux=split(columns.aux)[0],
        metrics=None if job.metrics is None else split(columns.metrics)[0],
        steps=as_leaf(columns.steps),
        cause=as_leaf(np.where(np.isin(columns.cause, _ENDINGS), part.cause, columns.cause)),
        evidence=columns.evidence,
        end=end,
        first=None,
    )
    return replace(part, report=report)


def _last_rows(earlier: Listing, lanes: np.ndarray, job: Job) -> History | None:
    if earlier.logs is None:
        return None
    ((log, _, numbers),) = curves.numbered(earlier.logs, earlier.lanes[lanes])
    end = take(log.ends, numbers)
    params = None if end.params is None else job.layout.packing.pack(jax.tree.leaves(end.params))
    return end._replace(params=params, metrics=job.metrics and jax.tree.leaves(end.metrics))


def shaped_like(model: Leaves, saved: Leaves, name: str) -> Leaves:
    """Each run's numbers, in their order, in arrays like `model`'s. How a file divides them up does not matter.

    The arrays of `model` are those of one run. Their types may be wider than the file's.
    """
    if [(leaf.shape, leaf.dtype) for leaf in model] == [(leaf.shape[1:], leaf.dtype) for leaf in saved]:
        return saved
    differs = f"{_BLAMED.get(name, 'fun')} differs in shape or type"
    rows = [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in saved]
    starts = [0, *itertools.accumulate(row.shape[1] for row in rows)]
    ends = list(itertools.accumulate(leaf.size for leaf in model))
    require(starts[-1] == sum(leaf.size for leaf in model) and bool(rows), differs)
    shaped = []
    for like, end in zip(model, ends, strict=True):
        cuts = (row[:, max(end - like.size - at, 0) : max(end - at, 0)] for row, at in zip(rows, starts, strict=False))
        found = [cut for cut in cuts if cut.size]
        may_widen = "params" not in name
        require(all(like.dtype == (common_type(x.dtype, like.dtype) if may_widen else x.dtype) for x in found), differs)
        whole = np.hstack([np.zeros((len(rows[0]), 0), like.dtype), *(cut.astype(like.dtype) for cut in found)])
        shaped.append(as_leaf(whole.reshape(len(whole), *like.shape)))
    return shaped


class Mismatch(Exception):
    """How the saved call differs from this one."""


def require(holds: bool | np.bool_, otherwise: str) -> None:
    if not holds:
        raise Mismatch(otherwise)


def refuse(argument: str | None) -> None:
    require(argument is None, f"{'schedule or ' * (argument == 'optimizer')}{argument} differs")
