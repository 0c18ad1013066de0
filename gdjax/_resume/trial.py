"""Trying a call on the saved runs, where no hash proves that it is the call that saved them."""

import numpy as np

from gdjax._engine.batch import in_lane_order
from gdjax._engine.part import Part, joined_report
from gdjax._engine.scheduler import Scheduler
from gdjax._results import ragged
from gdjax._results.outcome import Columns
from gdjax._results.pieces import Piece
from gdjax._resume import behaviour
from gdjax._resume.checkpoint import Keeper
from gdjax._resume.states import refuse, require
from gdjax._solver import response
from gdjax._solver.run import Fields


def check(
    scheduler: Scheduler,
    keeper: Keeper,
    earlier: Columns,
    saved: dict[Part, Piece],
    pass_length: int | None,
    rtol: float,
) -> bool:
    """Raises `Mismatch` if the call behaves in another way. Returns whether the saved losses had another definition."""
    is_stale = False
    for parts in _samples(scheduler, [part for part in saved if part.has_params]):
        is_stale |= _check_losses(scheduler, earlier, parts, pass_length, rtol)
        for part in parts:
            piece = next(piece for piece in saved.values() if part.lanes[0] in piece["runs"])
            if (then := piece["responses"]) is not None:
                now = keeper.responders[part.solver](part)
                rows = np.searchsorted(piece["runs"], part.lanes)
                refuse(response.difference(np.asarray(then[rows]), np.asarray(now), rtol))
    return is_stale


def _samples(scheduler: Scheduler, parts: list[Part]) -> list[list[Part]]:
    """All the runs at once; or if they go in turn, one turn of each solver, from the part that has come furthest."""
    if not scheduler.goes_in_turn:
        return [parts] if parts else []
    furthest = {part.solver: part for part in sorted(parts, key=lambda part: part.step.max())}
    return [x.only(np.arange(len(x.lanes)) < scheduler.groups[solver].turn_size) for solver, x in furthest.items()]


def _check_losses(
    scheduler: Scheduler, earlier: Columns, saved: list[Part], pass_length: int | None, rtol: float
) -> bool:
    """Evaluate the start, and the saved points as the saved call did."""
    job, feeds, (lanes, then) = scheduler.job, scheduler.feeds, _starts(saved)
    has_batches, has_same_data = job.solvers[0].cadence.batches > 0, feeds is None or feeds.loader.same_items
    with scheduler.trial(lanes) as turn:
        if has_batches and has_same_data and job.max_steps:
            turn.take_first_step()  # It finds the start's loss.
        fresh = _starts(turn.parts(None))[1]
        is_other = has_same_data and behaviour.start_differs(then, fresh, job.first_steps(lanes), has_batches, rtol)
        require(not is_other, "fun, args or x0 differs, since the start has another loss or gradient")
        turn.load(saved)
        report = joined_report(turn.rechecked(pass_length))
    columns = earlier._replace(params=[], state=[]).map(lambda column: ragged.pick(column, lanes))
    differs, was, now = behaviour.at_answer(columns, report, rtol), columns.evidence, report.evidence
    if now.batches is not None and was.batches is None:
        return bool(differs.fun.any()) and not feeds  # Formats 1 and 2 took a sum or a maximum over all rows.
    is_comparable = (
        has_same_data & np.asarray(was.batches == now.batches) & np.asarray(was.first_item == now.first_item)
    )
    require(not np.any(differs.fun & is_comparable), "fun or args differs, since the saved point has another loss")
    require(not np.any(differs.record), "record differs, since the saved point has other metrics")
    return False


def _starts(parts: list[Part]) -> tuple[np.ndarray, Fields]:
    names = "step", "start_loss", "start_grad_norm"
    return in_lane_order([(part.lanes, {name: part.state[name] for name in names}) for part in parts])
