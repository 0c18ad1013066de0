"""Restoring a checkpoint, if it is one of the same call."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import cast

import jax
import numpy as np

from gdjax._build.pruning import Halving
from gdjax._engine.items import patiently
from gdjax._engine.scheduler import Scheduler
from gdjax._inputs import digest
from gdjax._inputs.axes import Grid, is_labels, is_plain, is_scalars
from gdjax._results import format_1
from gdjax._results.joining import Listing
from gdjax._results.outcome import Outcome, Table
from gdjax._results.pieces import Checkpoint, Piece
from gdjax._resume import behaviour, call_record, growth, identity, trial
from gdjax._resume.checkpoint import Keeper
from gdjax._resume.rows import restore_rows
from gdjax._resume.states import Mismatch, part_of, refuse, require, with_saved_report
from gdjax._solver.status import Cause
from gdjax._tracing.trees import split

_OTHER_ITEMS = (
    "the stream begins with other items than it did. Give an iterator from its start; for a loader that shuffles "
    "anew, write gdjax.stream(loader, same_items=False)"
)


def restore(scheduler: Scheduler, keeper: Keeper, earlier: Outcome, path: Path | None) -> None:
    """Hand the scheduler the runs of `earlier`, which `path` may have held."""
    try:
        _restore(scheduler, keeper, earlier)
    except Mismatch as reason:
        mend = "Repeat the earlier call with a larger max_steps. To go on with anything changed, pass the result as x0."
        if path is not None:
            mend = f"To start anew, delete {path} or name another file."
        raise ValueError(f"{'checkpoint' if path else 'resume'} does not fit this call: {reason}. {mend}") from None


def _restore(scheduler: Scheduler, keeper: Keeper, earlier: Outcome) -> None:
    job = scheduler.job
    require(earlier.checkpoint is not None, "it holds no state to carry on from")
    is_whole = any(not piece["values"] for piece in cast(Checkpoint, earlier.checkpoint)["pieces"])
    if isinstance(earlier, Table) and earlier.cause.size < job.grid.size and not is_whole:
        listing = growth.on_grid(earlier, job.grid)
        can_reread = scheduler.feeds is None or scheduler.feeds.loader.can_restart
        require(can_reread, "new runs need the stream from its start, so give gdjax.stream a function that makes it")
    else:
        _check_axes(earlier, job.grid, is_whole)
        listing = Listing.of(earlier)
    saved = jax.device_get(listing.checkpoint)
    require(np.max(earlier.steps) <= job.max_steps, "max_steps, which is the total, is below the steps taken")
    _check_pruning(earlier, saved, keeper.prune)
    _check_items(scheduler, saved["pieces"])  # These come first, since items of another shape would be blamed on `fun`.
    pieces = [_checked(scheduler, keeper, piece) for piece in saved["pieces"]]
    solvers = [int(job.solver_of(piece["runs"][:1])[0]) for piece in pieces]
    models = [group.programs.state.fields() for group in scheduler.groups]
    parts = [part_of(piece, solver, models[solver]) for piece, solver in zip(pieces, solvers, strict=True)]

    batches = earlier.evidence.batches
    saved_length = None if scheduler.feeds or batches is None else int(np.max(batches))
    is_stale = saved_length not in (None, job.problem.objective.pass_length)
    pairs = [(piece["call"], keeper.calls[solver]) for piece, solver in zip(pieces, solvers, strict=True)]
    if not all(identity.is_proven(*pair) for pair in pairs):
        rtol = behaviour.tolerance(job.problem, [call for pair in pairs for call in pair])
        is_stale |= trial.check(
            scheduler, keeper, listing.columns, dict(zip(parts, pieces, strict=True)), saved_length, rtol
        )

    for part, piece in zip(parts, pieces, strict=True):
        if saved["is_part"] and not keeper.prune:  # Whoever picks a pruned run to carry on by itself wants it to.
            part = part.ended_if(part.cause == Cause.PRUNED, Cause.RUNNING)
        # Runs that are all in flight at once are evaluated anew, as a call that had not stopped would do.
        if (scheduler.goes_in_turn or not part.has_params) and piece["responses"] is not None and not is_stale:
            part = with_saved_report(part, listing, job)
        if part.has_params:
            scheduler.parts.append(replace(part, is_stale=is_stale))
        elif part.report is not None:  # Of the runs that kept no parameters, any that is to go on starts again.
            scheduler.parts += part.only(~part.is_live(job.max_steps))
    restore_rows(scheduler, listing)


def _check_items(scheduler: Scheduler, pieces: list[Piece]) -> None:
    job, feeds, monitor = scheduler.job, scheduler.feeds, scheduler.monitor
    if feeds is None or not feeds.loader.same_items:
        return
    for piece in sorted(pieces, key=lambda piece: job.loader_of(piece["runs"][:1])[0]):
        steps = int(piece["state"]["step"][0].max())
        feed = feeds.at(job, int(piece["runs"][0]), 0, monitor.patience())
        patiently(feed, monitor, functools.partial(feed.wait_for_digests, steps))
        require(not identity.items_differ(piece["call"], feed.first_digests[:], steps), _OTHER_ITEMS)


def _check_pruning(earlier: Outcome, saved: Checkpoint, prune: Halving | None) -> None:
    """The cuts so far must be those that this call would have made. A part may go on without any."""
    recorded = {str(piece["call"]["prune"]) for piece in saved["pieces"] if "prune" in piece["call"]}
    if prune is None:
        require(saved["is_part"] or not np.any(earlier.cause == Cause.PRUNED), "prune differs")
    elif any(recorded):
        require(recorded <= {prune.describe(), ""}, "prune differs")
    elif recorded:
        require(np.max(earlier.steps) <= prune.first or prune.describe() == "tune", "prune differs")


def _checked(scheduler: Scheduler, keeper: Keeper, piece: Piece) -> Piece:
    """The saved runs of one optimizer, which must have been given what this call gives them."""
    job, feeds = scheduler.job, scheduler.feeds
    solver, *others = np.unique(job.solver_of(piece["runs"]))
    require(not others, "optimizer differs")
    call, tried, responses = keeper.calls[solver], ["record"], piece["responses"]
    if not isinstance(responses, np.ndarray) or responses.size:  # Large runs have had no probes.
        tried += ["project"] if job.solvers[solver].problem.optimizer.traits.evaluates else ["project", "optimizer"]
    tried += [] if feeds and not feeds.loader.same_items else ["fun"]
    if not piece["values"]:
        call = call | call_record.in_format_1(job)
        piece = format_1.under_the_new_default(piece) if call["stop rules"] == "at_minimum" else piece
    refuse(identity.difference_in_values(piece["values"], keeper.values(piece["runs"])))
    refuse(identity.difference(piece["call"], call, [] if piece["responses"] is None else tried))
    return piece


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


def _same_values(first: object, second: object) -> bool:
    """Of two axes. Numbers are compared one by one, since rates may span many decades."""
    if is_scalars(first) and is_scalars(second):
        return np.allclose(first, second, rtol=1e-6 if first.dtype.kind == "f" else 0, atol=0, equal_nan=True)
    one, other = (digest.digests(split(values)[0]) for values in (first, second))  # A file has only arrays.
    return len(one) == len(other) and digest.agree(one, other)
