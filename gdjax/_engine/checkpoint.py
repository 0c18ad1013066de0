"""Checkpoints: the runs' states under the names that the file format gives them, and the way back."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._descent.run import Iterate, Run
from gdjax._descent.status import HAS_FAILED, Cause
from gdjax._engine import call_record, digest
from gdjax._engine.batch import in_lane_order, take
from gdjax._engine.call_record import CallRecord
from gdjax._engine.group import Group
from gdjax._engine.rows import RowBuffer
from gdjax._engine.scheduler import Scheduler
from gdjax._inputs.axes import Grid, is_labels, is_plain, is_scalars
from gdjax._results import curves, format_1
from gdjax._results.pieces import Checkpoint, Piece
from gdjax._results.result import Outcome
from gdjax._tracing.trees import split

Fields = dict[str, list[np.ndarray]]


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


class Keeper:
    """Takes the checkpoints of one call, and restores one that fits it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._job = scheduler, scheduler.job
        self._calls, self._values = call_record.describe(self._job), call_record.values(self._job)

    def capture(self) -> Callable[[], Checkpoint]:
        """Fetch the states, which on a CPU copies nothing. The function that is returned puts them in order."""
        scheduler, calls, values = self._scheduler, self._calls, self._values
        groups = [
            scheduler.gather("states", [(batch.lanes, batch.fetch(batch.current)) for batch in group.batches])
            for group in scheduler.groups
        ]

        def piece(call: CallRecord, parts: list[tuple[np.ndarray, Run]]) -> Piece:
            runs, state = in_lane_order(parts)
            return Piece(call=call, runs=runs, values=values(runs), state=_fields(state))

        return lambda: Checkpoint(pieces=list(map(piece, calls, groups)), is_part=False)

    def restore(self, earlier: Outcome, path: Path | None, prunes: bool) -> None:
        """Put the states of `earlier`, which `path` may have held, in place of those that the call has begun with."""
        try:
            self._restore(earlier, prunes)
        except _Mismatch as reason:
            mend = "Repeat the earlier call with a larger max_steps, or start a new run from x0=earlier.params."
            if path is not None:
                mend = f"To start anew, delete {path} or name another file."
            raise ValueError(f"{'checkpoint' if path else 'resume'} does not fit this call: {reason}. {mend}") from None

    def _restore(self, earlier: Outcome, prunes: bool) -> None:
        scheduler, job, saved = self._scheduler, self._job, jax.device_get(earlier.checkpoint)
        _require(saved is not None, "it holds no state to carry on from")
        _check_axes(earlier, job.grid, is_whole=not saved["pieces"][0]["values"])
        _require(np.max(earlier.steps) <= job.max_steps, "max_steps, which is the total, is below the steps taken")
        pieces = [self._pieces_of(index, saved["pieces"]) for index in range(len(job.problems))]
        if job.problems[0].objective.whole_data and job.max_steps and not scheduler.feed:
            scheduler.advance(0, 1)  # The first step finds the start's loss.
        for group, call, found in zip(scheduler.groups, self._calls, pieces, strict=True):
            _restore_group(group, found)
            is_vouched = all(piece["call"].get(key) == call[key] for piece in found for key in ("libraries", "swept"))
            if not (is_vouched or group.problem.objective.streams or group.problem.is_monitored):
                _check_saved_points(scheduler, group)
        if saved["is_part"] and not prunes:  # Whoever picks a pruned run to carry on by itself wants it to.
            for batch in scheduler.batches:
                batch.set_cause(np.where(batch.cause == Cause.PRUNED, np.int32(Cause.RUNNING), batch.cause))
        if earlier.curves is not None:
            _restore_rows(scheduler, earlier)

    def _pieces_of(self, problem: int, pieces: list[Piece]) -> list[Piece]:
        """The saved runs of one optimizer, which must have been given what this call gives them."""
        lanes, call, found = self._job.lanes(problem), self._calls[problem], []
        for piece in pieces:
            if not (is_here := np.isin(piece["runs"], lanes)).any():
                continue
            _require(is_here.all(), "optimizer differs")
            if not piece["values"]:
                call = call | call_record.in_format_1(self._job)
                piece = format_1.under_the_new_default(piece) if call["stop rules"] == "at_minimum" else piece
            argument = call_record.difference_in_values(piece["values"], self._values(piece["runs"]))
            argument = argument or call_record.difference(piece["call"], call)
            _require(argument is None, f"{'schedule or ' * (argument == 'optimizer')}{argument} differs")
            found.append(piece)
        return found


def _check_axes(earlier: Outcome, grid: Grid, is_whole: bool) -> None:
    """A part of a sweep may come with other axes, and then the values of its runs must tell."""
    axes = getattr(earlier, "axes", {})
    is_same_grid = earlier.shape == grid.shape and list(axes) == list(grid.axes)
    _require(is_same_grid or (earlier.cause.size == grid.size and not is_whole), "the axes differ")
    for name, values in grid.axes.items() if is_same_grid else ():
        if is_scalars(axes[name]) and not is_plain(values) and not is_whole:
            continue  # `concat` has numbered the models or keys.
        is_same = axes[name] == values if is_labels(values) else _same_values(axes[name], values)
        _require(is_same, f"the values on the axis {name} differ")


def _restore_group(group: Group, pieces: list[Piece]) -> None:
    """A part that the file lacks keeps its fresh value, and a part that the run does not need is left out."""
    model = _fields(jax.device_get(group.batches[0].run))

    def shaped(state: Fields) -> Fields:
        names = [name for name in model if name in state and (model[name] or name in ("optimizer", "stop"))]
        return {name: _shaped_like(model[name], state[name], name) for name in names}

    members, saved = in_lane_order([(piece["runs"], shaped(piece["state"])) for piece in pieces])
    for batch in group.batches:
        fresh = _fields(jax.device_get(batch.run))
        fields = fresh | take(saved, np.searchsorted(members, batch.padded(batch.lanes)))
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


def _restore_rows(scheduler: Scheduler, earlier: Outcome) -> None:
    recorder, fresh = scheduler.job.problems[0].recorder, scheduler.rows.contents()
    assert recorder is not None and fresh is not None and earlier.curves is not None
    logs = jax.device_get(curves.as_logs(earlier.curves, len(earlier.shape)))
    lanes = (
        np.ravel(getattr(earlier, "lanes", 0)) if isinstance(earlier.curves, list) else np.arange(earlier.cause.size)
    )
    (leaves, treedef), scheduler.rows = jax.tree.flatten(fresh[1]), RowBuffer()
    for log, is_here, numbers in curves.numbered(logs, lanes):
        renumbered = np.full(len(log.ends.step), -1)
        renumbered[numbers] = np.flatnonzero(is_here)
        owners = renumbered[log.lanes]
        # A run's end is a row only as long as it is the end.
        kept = np.flatnonzero((log.rows.step % recorder.every == 0) & (owners >= 0) & scheduler.is_own[owners])
        rows = _shaped_like(leaves, jax.tree.leaves(log.rows), "record")
        scheduler.rows.append(owners[kept], jax.tree.unflatten(treedef, take(rows, kept)))


def _same_values(first: object, second: object) -> bool:
    """Of two axes. Numbers are compared one by one, since rates may span many decades."""
    if is_scalars(first) and is_scalars(second):
        return np.allclose(first, second, rtol=1e-6 if first.dtype.kind == "f" else 0, atol=0, equal_nan=True)
    one, other = (digest.digests(split(values)[0]) for values in (first, second))  # A file has only arrays.
    return len(one) == len(other) and digest.agree(one, other)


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
