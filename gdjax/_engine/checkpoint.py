"""Checkpoints: the runs' states under the names that the file format gives them, and the way back."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._descent.history import History, Log
from gdjax._descent.run import Iterate, Run
from gdjax._descent.status import HAS_FAILED
from gdjax._engine import call_record, digest
from gdjax._engine.batch import in_lane_order, take
from gdjax._engine.call_record import CallRecord
from gdjax._engine.group import Group
from gdjax._engine.rows import RowBuffer
from gdjax._engine.scheduler import Scheduler
from gdjax._results import analysis, format_1
from gdjax._results.result import Outcome
from gdjax._tracing.trees import split

Fields = dict[str, list[np.ndarray]]


class Checkpoint(TypedDict):
    call: CallRecord
    states: list[Fields]  # One for each optimizer. Each array has a row for each of its runs, in the grid's order.


_BLAMED = {
    "params": "x0",
    "model_state": "state",
    "aux": "aux",
    "optimizer": "optimizer",
    "stop": "stop",
    "record": "record",
}


def _fields(run: Run) -> Fields:
    """The run's leaves in their order, grouped under the file's names. The names must never change."""
    (point, opt_state, stop_state, cause), epochs, reviews = run.state, run.epochs, run.reviews

    def iterate(prefix: str, kept: Iterate | None) -> dict[str, object]:
        names = (f"{prefix}_{name}" for name in ("step", "params", "loss", "model_state"))
        return dict(zip(names, kept, strict=True)) if kept else {}

    parts = {
        "step": point.step,
        "params": point.params,
        "loss": point.loss,
        "gradient": point.grad,
        "aux": point.aux,
        "model_state": point.model_state,
        "next_model_state": point.next_state,
        "optimizer": opt_state,
        "stop": stop_state,
        "cause": cause,
        "previous_params": run.previous,
        "previous_model_state": run.previous_state,
        "start_loss": run.initial_loss,
        "start_grad_norm": run.initial_grad_norm,
        **iterate("best", run.best),
        "best_score": run.best_score,
        "cycle": run.cycle_snapshot,
        **iterate("fallback", epochs.fallback if epochs else None),
        "top_speed": epochs and epochs.top_speed,
        "review_shape": reviews and reviews.shape,
        "review_error": reviews and reviews.error,
        "review_gain": reviews and reviews.gain,
        "next_review": reviews and reviews.next_step,
        "sync_loss": reviews and reviews.loss,
    }
    return {name: jax.tree.leaves(part) for name, part in parts.items()}


def capture(scheduler: Scheduler, record: CallRecord) -> Callable[[], Checkpoint]:
    """Fetch the states, which on a CPU copies nothing. The function that is returned puts them in order."""
    groups = [
        scheduler.gather("states", [(batch.lanes, batch.fetch(batch.current)) for batch in group.batches])
        for group in scheduler.groups
    ]
    return lambda: {"call": record, "states": [_fields(in_lane_order(parts)[1]) for parts in groups]}


def restore(scheduler: Scheduler, record: CallRecord, earlier: Outcome, path: Path | None = None) -> None:
    """Put the states of `earlier`, which `path` may have held, in place of those that the scheduler has begun with."""
    try:
        _restore(scheduler, record, earlier)
    except _Mismatch as reason:
        mend = "Repeat the earlier call with a larger max_steps, or start a new run from x0=earlier.params."
        if path is not None:
            mend = f"To start anew, delete {path} or name another file."
        raise ValueError(f"{'checkpoint' if path else 'resume'} does not fit this call: {reason}. {mend}") from None


def _restore(scheduler: Scheduler, record: CallRecord, earlier: Outcome) -> None:
    _require(earlier.checkpoint is not None, "it holds no state to carry on from")
    job, saved = scheduler.job, jax.device_get(earlier.checkpoint)
    axes = getattr(earlier, "axes", {})
    is_same_grid = earlier.shape == job.grid.shape and list(axes) == list(job.grid.axes)
    _require(is_same_grid and len(saved["states"]) == len(job.problems), "the axes differ")
    for name, values in job.grid.axes.items():
        is_same = axes[name] == values if analysis.is_labels(values) else _same_values(axes[name], values)
        _require(is_same, f"the values on the axis {name} differ")
    _require(np.max(earlier.steps) <= job.max_steps, "max_steps, which is the total, is below the steps taken")
    if record["stop rules"] == "at_minimum":
        saved = format_1.under_the_new_default(saved)
    argument = call_record.difference(saved["call"], record)
    _require(argument is None, f"{argument} differs")
    if job.problems[0].objective.whole_data and job.max_steps and not scheduler.feed:
        scheduler.advance(0, 1)  # The first step finds the start's loss.
    for group, fields in zip(scheduler.groups, saved["states"], strict=True):
        _restore_group(group, fields)
        if saved["call"].get("libraries") != record["libraries"] and not (
            group.problem.objective.streams or group.problem.is_monitored
        ):
            _check_saved_points(scheduler, group)
    if earlier.curves is not None:
        _restore_rows(scheduler, earlier.curves)


def _restore_group(group: Group, saved: Fields) -> None:
    """A part that the file lacks keeps its fresh value, and a part that the run does not need is left out."""
    members = group.job.lanes(group.index)
    for batch in group.batches:
        rows = np.searchsorted(members, batch.padded(batch.lanes))
        fresh = _fields(jax.device_get(batch.run))
        fields = fresh | {
            name: _shaped_like(fresh[name], take(saved[name], rows), name)
            for name in fresh.keys() & saved.keys()
            if fresh[name] or name in ("optimizer", "stop")
        }
        # This catches other data or code where the record cannot: in an old file, or after an upgrade of JAX.
        (then,), (now,) = fields["start_loss"], fresh["start_loss"]
        is_same = np.isclose(then.astype(float), now.astype(float), jnp.finfo(now.dtype).eps ** 0.5, 0, equal_nan=True)
        is_known = (fields["step"][0] > 0) & (fresh["step"][0] > 0) if group.problem.has_minibatches else True
        is_known &= group.problem.objective.window is None  # A loader may shuffle anew.
        _require(np.all(is_same, where=is_known), "fun, args or x0 differs, since the start has another loss")
        run = jax.tree.unflatten(jax.tree.structure(batch.run), [leaf for part in fields.values() for leaf in part])
        batch.store(run, [run.state.cause, run.step, (run.best or run.state.point).loss])


def _check_saved_points(scheduler: Scheduler, group: Group) -> None:
    """Where the record cannot vouch for `fun`, another penalty may show only away from the start."""
    for batch, losses in scheduler.run(group, "score", lambda batch: (batch, group.score(batch))):
        run = batch.fetch(batch.run)
        point, eps = run.state.point, float(jnp.finfo(losses.dtype).eps)
        with np.errstate(all="ignore"):  # Runs that failed hold NaN and inf.
            terms = [np.abs(x * g).reshape(len(x), -1).sum(1) for x, g in zip(point.params, point.grad, strict=True)]
            rounding = eps**0.9 * np.abs(run.initial_loss) + eps**0.5 * (np.abs(point.loss) + sum(terms))
            is_same = np.abs(losses - point.loss) <= rounding
        _require(
            np.all(is_same | HAS_FAILED[batch.cause]), "fun or args differs, since the saved point has another loss"
        )


def _restore_rows(scheduler: Scheduler, curves: History | Log) -> None:
    recorder, curves = scheduler.job.problems[0].recorder, jax.device_get(curves)
    lanes, rows = (curves.lanes, curves.rows) if isinstance(curves, Log) else (np.zeros(len(curves.step), int), curves)
    assert recorder is not None
    if fresh := scheduler.rows.contents():
        leaves, treedef = jax.tree.flatten(fresh[1])
        rows = jax.tree.unflatten(treedef, _shaped_like(leaves, jax.tree.leaves(rows), "record"))
        # A run's end is a row only as long as it is the end.
        kept = np.flatnonzero((rows.step % recorder.every == 0) & scheduler.is_own[lanes])
        scheduler.rows = RowBuffer()
        scheduler.rows.append(*take((lanes, rows), kept))


def _same_values(first: object, second: object) -> bool:
    """Of two axes. Numbers are compared one by one, since rates may span many decades."""
    if analysis.is_numeric(first) and analysis.is_numeric(second):
        return np.allclose(first, second, rtol=1e-6 if first.dtype.kind == "f" else 0, atol=0, equal_nan=True)
    return digest.agree(*(digest.digests(split(values)[0]) for values in (first, second)))  # A file has only arrays.


def _shaped_like(model: list[np.ndarray], saved: list[np.ndarray], name: str) -> list[np.ndarray]:
    """Each run's numbers, in their order, in arrays like `model`'s. How a file divides them up does not matter."""

    def by_type(arrays: list[np.ndarray]) -> list[tuple[np.dtype, list[np.ndarray]]]:
        return [(dtype, list(run)) for dtype, run in itertools.groupby(arrays, lambda array: array.dtype)]

    def sizes(arrays: list[np.ndarray]) -> list[int]:
        return [math.prod(array.shape[1:]) for array in arrays]

    wanted, found = ([(dtype, sum(sizes(run))) for dtype, run in by_type(arrays)] for arrays in (model, saved))
    _require(wanted == found, f"{_BLAMED.get(name, 'fun')} differs in shape or type")
    shaped = []
    for (_, likes), (_, arrays) in zip(by_type(model), by_type(saved), strict=True):
        numbers = np.hstack([array.reshape(len(array), -1) for array in arrays])
        parts = np.split(numbers, np.cumsum(sizes(likes))[:-1], axis=1)
        shaped += [part.reshape(len(part), *like.shape[1:]) for part, like in zip(parts, likes, strict=True)]
    return shaped


class _Mismatch(Exception):
    """How the saved call differs from this one."""


def _require(holds: bool | np.bool_, otherwise: str) -> None:
    if not holds:
        raise _Mismatch(otherwise)
