"""Handing a call the history of its runs so far: that of its checkpoint, or of its trunk."""

from typing import cast

import jax
import numpy as np

from gdjax._build.job import Job
from gdjax._engine.batch import take
from gdjax._engine.scheduler import Scheduler
from gdjax._results import curves
from gdjax._results.joining import Listing
from gdjax._resume.states import shaped_like
from gdjax._solver.history import History, padding
from gdjax._tracing.trees import Leaves, by_path


def restore_rows(scheduler: Scheduler, earlier: Listing) -> None:
    """Of several processes, the first holds them."""
    recorder, model = scheduler.job.problem.recorder, scheduler.groups[0].programs.row
    if recorder is None or model is None or earlier.logs is None:
        return
    leaves, treedef = jax.tree.flatten(model._replace(logs=None))
    is_restored = _are_restored(scheduler) & (scheduler.machine.peers.rank == 0)
    for log, is_here, numbers in curves.numbered(jax.device_get(earlier.logs), earlier.lanes):
        renumbered = np.full(len(log.ends.step), -1)
        renumbered[numbers] = np.flatnonzero(is_here)
        owners = renumbered[log.lanes]
        # A run's end is a row only as long as it is the end.
        is_row = (log.rows.step % recorder.every == 0) | (log.rows.step < log.ends.step[log.lanes])
        kept = np.flatnonzero(is_row & (owners >= 0) & is_restored[owners])
        rows = jax.tree.unflatten(treedef, shaped_like(leaves, jax.tree.leaves(log.rows._replace(logs=None)), "record"))
        rows = rows._replace(logs=by_name(model.logs, log.rows.logs, len(owners)))
        scheduler.rows.append(owners[kept], take(rows, kept))


def inherit_rows(scheduler: Scheduler) -> None:
    """The runs that no checkpoint holds begin with their trunk's rows. What that did not record is NaN."""
    job, model = scheduler.job, scheduler.groups[0].programs.row
    if job.trunk is None or job.trunk.runs.logs is None or model is None or scheduler.machine.peers.rank:
        return
    if not len(lanes := np.flatnonzero(~_are_restored(scheduler))):
        return
    padded = curves.history(job.trunk.runs.logs, job.trunk.runs.lanes[job.trunk.run_of(lanes)])
    runs, places = np.nonzero(np.asarray(padded.step) >= 0)
    scheduler.rows.append(lanes[runs], _flat(job, model, jax.tree.map(lambda column: column[runs, places], padded)))


def by_name(model: object, columns: object, count: int) -> dict[str, np.ndarray] | None:
    """A column for each of the model's names. One that `columns` lacks, or has in another shape, is padding."""
    found = by_path(columns)

    def column(name: str, like: jax.Array) -> np.ndarray:
        if name in found and found[name].shape[1:] == like.shape:
            return np.asarray(found[name]).astype(like.dtype)
        return np.full((count, *like.shape), padding(like.dtype))

    return (
        None
        if model is None
        else {name: column(name, like) for name, like in by_path(jax.tree.map(_blank, model)).items()}
    )


def _flat(job: Job, model: History, rows: History) -> History:
    count, params, metrics = len(rows.step), None, None
    if model.params is not None:
        named = by_name(job.layout.params_tree(jax.tree.map(_blank, model.params)), rows.params, count) or {}
        params = job.layout.packing.pack(cast(Leaves, named.values()))
    if job.metrics is not None:
        like = job.metrics.fill(jax.tree.map(_blank, jax.tree.leaves(model.metrics)))
        metrics = list((by_name(like, rows.metrics, count) or {}).values())
    loss, grad_norm = (
        np.asarray(rows.loss).astype(model.loss.dtype),
        np.asarray(rows.grad_norm).astype(model.grad_norm.dtype),
    )
    return History(rows.step, loss, grad_norm, params, metrics, by_name(model.logs, rows.logs, count))


def _blank(like: object) -> object:
    return np.broadcast_to(np.zeros((), like.dtype), like.shape) if isinstance(like, jax.ShapeDtypeStruct) else like


def _are_restored(scheduler: Scheduler) -> np.ndarray:
    is_restored = np.zeros(scheduler.job.grid.size, bool)
    for part in scheduler.parts:
        is_restored[part.lanes] = True
    return is_restored
