"""Restoring a checkpoint, if it is one of the same call."""

from pathlib import Path

import jax
import numpy as np

from gdjax._descent import response, rules
from gdjax._descent.criteria import EarlyStopping
from gdjax._descent.run import Run
from gdjax._descent.status import Cause
from gdjax._engine.batch import Batch, in_lane_order, take
from gdjax._engine.feed import Feed
from gdjax._engine.group import Group
from gdjax._engine.prune import Halving
from gdjax._engine.rows import RowBuffer
from gdjax._engine.scheduler import Scheduler
from gdjax._inputs import digest
from gdjax._inputs.axes import Grid, is_labels, is_plain, is_scalars
from gdjax._inputs.checks import as_leaf
from gdjax._results import curves, format_1
from gdjax._results.pieces import Checkpoint, Piece
from gdjax._results.result import Outcome
from gdjax._resume import behaviour, call_record, identity
from gdjax._resume.checkpoint import Keeper
from gdjax._resume.states import Fields, Mismatch, fields_of, require, run_of, shaped_like
from gdjax._tracing.trees import split

_OTHER_ITEMS = (
    "the stream begins with other items than it did. Give an iterator from its start; for a loader that shuffles "
    "anew, write gdjax.stream(loader, same_items=False)"
)


def restore(keeper: Keeper, earlier: Outcome, path: Path | None) -> None:
    """Put the states of `earlier`, which `path` may have held, in place of those that the call has begun with."""
    try:
        _restore(keeper, earlier)
    except Mismatch as reason:
        mend = "Repeat the earlier call with a larger max_steps, or start a new run from x0=earlier.params."
        if path is not None:
            mend = f"To start anew, delete {path} or name another file."
        raise ValueError(f"{'checkpoint' if path else 'resume'} does not fit this call: {reason}. {mend}") from None


def _restore(keeper: Keeper, earlier: Outcome) -> None:
    scheduler, saved, steps = keeper.scheduler, jax.device_get(earlier.checkpoint), int(np.max(earlier.steps))
    job, feed = scheduler.job, scheduler.feed
    require(saved is not None, "it holds no state to carry on from")
    _check_axes(earlier, job.grid, is_whole=not saved["pieces"][0]["values"])
    require(steps <= job.max_steps, "max_steps, which is the total, is below the steps taken")
    _check_pruning(earlier, saved, keeper.prune)
    _check_items(scheduler.feed, saved, steps)  # Those read so far. Items of another shape would be blamed on `fun`.
    pieces = [_pieces_of(keeper, index, saved["pieces"]) for index in range(len(job.problems))]
    pairs = [(piece["call"], call) for found, call in zip(pieces, keeper.calls, strict=True) for piece in found]
    is_proven = all(identity.is_proven(*pair) for pair in pairs)
    rtol = 0 if is_proven else behaviour.tolerance(job.problems[0], [call for pair in pairs for call in pair])

    checks_start = not is_proven and (feed is None or feed.loader.same_items)
    if checks_start and job.problems[0].has_minibatches and job.max_steps:
        scheduler.take_first_step()  # It finds the start's loss.
    fresh = {batch: jax.device_get(batch.run) for batch in scheduler.batches}
    for group, found in zip(scheduler.groups, pieces, strict=True):
        _restore_group(group, found, fresh)
    if saved["is_part"] and not keeper.prune:  # Whoever picks a pruned run to carry on by itself wants it to.
        for batch in scheduler.batches:
            batch.set_cause(np.where(batch.cause == Cause.PRUNED, np.int32(Cause.RUNNING), batch.cause))
    if feed:
        scheduler.skip_used_items()
        _check_items(feed, saved, steps)
    if checks_start:
        is_other = any(behaviour.start_differs(batch.run, run, rtol) for batch, run in fresh.items())
        require(not is_other, "fun, args or x0 differs, since the start has another loss or gradient")

    saved_length = None if feed or "batches" not in earlier.evidence else int(np.max(earlier.evidence["batches"]))
    has_other_measure = saved_length not in (None, job.problems[0].objective.pass_length)
    if not is_proven:
        _check_responses(keeper.capture()(), pieces, rtol)
        has_other_measure |= _check_answers(scheduler, earlier, saved_length, rtol)
    for group in scheduler.groups if has_other_measure else ():
        _measure_anew(scheduler, group, fresh)
    if earlier.curves is not None:
        _restore_rows(scheduler, earlier)


def _check_items(feed: Feed | None, saved: Checkpoint, steps: int) -> None:
    for piece in saved["pieces"]:
        require(feed is None or not identity.items_differ(piece["call"], feed.first_digests[:], steps), _OTHER_ITEMS)


def _check_pruning(earlier: Outcome, saved: Checkpoint, prune: Halving | None) -> None:
    """The cuts so far must be those that this call would have made. A part may go on without any."""
    recorded = {str(piece["call"]["prune"]) for piece in saved["pieces"] if "prune" in piece["call"]}
    if prune is None:
        require(saved["is_part"] or not np.any(earlier.cause == Cause.PRUNED), "prune differs")
    elif any(recorded):
        require(recorded <= {prune.describe(), ""}, "prune differs")
    elif recorded:
        require(np.max(earlier.steps) <= prune.first or prune.describe() == "tune", "prune differs")


def _pieces_of(keeper: Keeper, problem: int, pieces: list[Piece]) -> list[Piece]:
    """The saved runs of one optimizer, which must have been given what this call gives them."""
    job, feed, call, found = keeper.scheduler.job, keeper.scheduler.feed, keeper.calls[problem], []
    tried = ["project", "record"]
    tried += [] if job.problems[problem].optimizer.traits.searches else ["optimizer"]
    tried += [] if feed and not feed.loader.same_items else ["fun"]
    for piece in pieces:
        if not (is_here := np.isin(piece["runs"], job.lanes(problem))).any():
            continue
        require(is_here.all(), "optimizer differs")
        if not piece["values"]:
            call = call | call_record.in_format_1(job)
            piece = format_1.under_the_new_default(piece) if call["stop rules"] == "at_minimum" else piece
        _refuse(identity.difference_in_values(piece["values"], keeper.values(piece["runs"])))
        _refuse(identity.difference(piece["call"], call, [] if piece["responses"] is None else tried))
        found.append(piece)
    return found


def _refuse(argument: str | None) -> None:
    require(argument is None, f"{'schedule or ' * (argument == 'optimizer')}{argument} differs")


def _restore_group(group: Group, pieces: list[Piece], fresh: dict[Batch, Run]) -> None:
    """A part that the file lacks keeps its fresh value, and a part that the run does not need is left out."""
    model = fields_of(fresh[group.batches[0]])

    def shaped(state: Fields) -> Fields:
        names = [name for name in model if name in state and (model[name] or name in ("optimizer", "stop"))]
        return {name: shaped_like(model[name], state[name], name) for name in names}

    members, saved = in_lane_order([(piece["runs"], shaped(piece["state"])) for piece in pieces])
    for batch in group.batches:
        fields = fields_of(fresh[batch]) | take(saved, np.searchsorted(members, batch.padded(batch.lanes)))
        run = run_of(fields, batch.run)
        batch.store(run, [run.state.cause, run.step, (run.best or run.state.point).loss])


def _check_responses(restored: Checkpoint, pieces: list[list[Piece]], rtol: float) -> None:
    for now, found in zip(restored["pieces"], pieces, strict=True):
        for then in found:
            if then["responses"] is not None and now["responses"] is not None:
                current = now["responses"][np.searchsorted(now["runs"], then["runs"])]
                _refuse(response.difference(np.asarray(then["responses"]), np.asarray(current), rtol))


def _check_answers(scheduler: Scheduler, earlier: Outcome, pass_length: int | None, rtol: float) -> bool:
    """Evaluate the saved points as the saved call did. Returns whether its losses were defined in another way."""
    report, feed = scheduler.recheck(pass_length), scheduler.feed
    differs = behaviour.at_answer(earlier, report, rtol)
    if "batches" in report.evidence and "batches" not in earlier.evidence:
        return bool(differs.fun.any()) and not feed  # Formats 1 and 2 took a sum or a maximum over all rows.
    is_comparable = np.array(feed is None or feed.loader.same_items)
    for key in {"batches", "first_item"} & report.evidence.keys():
        is_comparable = is_comparable & (np.ravel(earlier.evidence[key]) == report.evidence[key])
    require(not np.any(differs.fun & is_comparable), "fun or args differs, since the saved point has another loss")
    require(not np.any(differs.record), "record differs, since the saved point has other metrics")
    return False


def _measure_anew(scheduler: Scheduler, group: Group, fresh: dict[Batch, Run]) -> None:
    """The losses that the rule and `keep_best` remember must be of the kind that they will now be set against."""
    for batch in group.batches:
        states = (rules.parts(group.problem.rule, run.state.stop_state) for run in (batch.run, fresh[batch]))
        for (rule, saved), (_, first) in zip(*states, strict=True):
            if not isinstance(rule, EarlyStopping):
                jax.tree.map(np.copyto, saved, first)

    def measure_best(batch: Batch) -> None:
        run, best = batch.run, batch.run.best
        assert best is not None
        point = run.state.point._replace(params=best.params, model_state=best.model_state, step=best.step)
        losses = group.score(batch, run._replace(state=run.state._replace(point=point)))
        batch.run = run._replace(best=best._replace(loss=as_leaf(batch.padded(losses))))

    if group.problem.keeps_best_loss:
        scheduler.run(group, "score", measure_best)


def _check_axes(earlier: Outcome, grid: Grid, is_whole: bool) -> None:
    """A part of a sweep may come with other axes, and then the values of its runs must tell."""
    axes = getattr(earlier, "axes", {})
    is_same_grid = earlier.shape == grid.shape and list(axes) == list(grid.axes)
    require(is_same_grid or (earlier.cause.size == grid.size and not is_whole), "the axes differ")
    for name, values in grid.axes.items() if is_same_grid else ():
        if is_scalars(axes[name]) and not is_plain(values) and not is_whole:
            continue  # `concat` has numbered the models or keys.
        is_same = axes[name] == values if is_labels(values) else _same_values(axes[name], values)
        require(is_same, f"the values on the axis {name} differ")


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
        rows = shaped_like(leaves, jax.tree.leaves(log.rows), "record")
        scheduler.rows.append(owners[kept], jax.tree.unflatten(treedef, take(rows, kept)))


def _same_values(first: object, second: object) -> bool:
    """Of two axes. Numbers are compared one by one, since rates may span many decades."""
    if is_scalars(first) and is_scalars(second):
        return np.allclose(first, second, rtol=1e-6 if first.dtype.kind == "f" else 0, atol=0, equal_nan=True)
    one, other = (digest.digests(split(values)[0]) for values in (first, second))  # A file has only arrays.
    return len(one) == len(other) and digest.agree(one, other)
