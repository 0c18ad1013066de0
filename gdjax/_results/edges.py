"""Whether a grid can be trusted: a best value at its edge may not be the best."""

import numpy as np

from gdjax._inputs.axes import DATA_ROLES, is_scalars
from gdjax._inputs.ranges import share_of
from gdjax._results import analysis, settings
from gdjax._results.medians import Medians
from gdjax._results.messages import brief
from gdjax._results.outcome import Table
from gdjax._solver.status import Status

_EDGE = 0.03  # Within this share of a range's end, a value is at its edge.
_NOT_TUNED = *DATA_ROLES, "concat", "learning_rate", "schedule", "tol", "rtol", "level", "patience"


def notes(runs: Table, optimizer: str) -> list[str]:
    """Of the runs of the optimizer with that label."""
    seeds, scores = settings.seeds(runs), analysis.without_pruned(runs, analysis.scores(runs))
    found, quickest = (settings.medians(runs, costs, seeds) for costs in (scores, analysis.costs(runs, "steps")))
    if not (found.median < np.inf).any():
        return []
    winner = int(found.typical[np.nanargmin(found.median)])
    if runs.goal.searched:
        return _of_ranges(runs, winner, optimizer)
    of_rates = [note for rate in settings.rates(runs)[:3] for note in _of_rate(runs, rate, found, quickest, seeds)]
    return of_rates + _of_hyperparams(runs, winner, seeds)


def _of_ranges(runs: Table, winner: int, optimizer: str) -> list[str]:
    found = []
    for label, name, ends, _ in runs.goal.searched:
        if ends and label in ("", optimizer) and name in settings.shown(runs):
            best = settings.column(runs, name)[winner]
            if abs((share := share_of(best, *ends)) - 0.5) > 0.5 - _EDGE:
                side = "upper" if share > 0.5 else "lower"
                found.append(f"The best {name}, {brief(best)}, is at the {side} edge of its range.")
    return found


def _of_hyperparams(runs: Table, winner: int, seeds: list[str]) -> list[str]:
    """Of two values each is an edge, and nothing lies beyond zero."""
    roles, found = dict(runs.roles), []
    for name, axis in settings.shown(runs).items():
        values = settings.values_of(runs, name)
        if roles.get(name) in _NOT_TUNED or axis in seeds or not is_scalars(values) or len(set(values)) < 3:
            continue
        if (best := settings.column(runs, name)[winner]) in (values.min(), values.max()) and best:
            side = "upper" if best == values.max() else "lower"
            found.append(f"The best {name}, {brief(best)}, is at the {side} edge of the grid.")
    return found


def _of_rate(runs: Table, rate: str, found: Medians, quickest: Medians, seeds: list[str]) -> list[str]:
    axis, winner, label = settings.axis_of(runs, rate), np.nanargmin(found.median), "best"
    if list(settings.shown(runs, [axis])) != [rate] or not runs.steps.any():
        return []  # Other settings move with the rate.
    is_tied = analysis.ties(runs, found) & (quickest.median < np.inf)
    if is_tied.any():  # Runs that converged to the best loss differ by rounding, so the quickest is the one to judge.
        tied = np.where(is_tied, quickest.median, np.inf).argmin()
        winner, label = tied, "best" if tied == winner else "quickest"
    rates = settings.column(runs, rate)[found.typical]
    lines = settings.groups(runs, [other for other in runs.settings if other not in (axis, *seeds)])[found.typical]
    line = np.flatnonzero(lines == lines[winner])
    larger, subject = line[rates[line] > rates[winner]], f"The {label} {rate}, {brief(rates[winner])},"
    if not np.ptp(rates[line]) > 0:
        return []
    if not larger.size:
        return [f"{subject} is at the upper edge of the grid: try larger rates."]
    above = larger[rates[larger].argmin()]
    if runs.status.flat[found.typical[above]] == Status.DIVERGED and rates[above] > 1.05 * rates[winner]:
        return [f"{subject} is next to divergence, at {brief(rates[above])}: refine the grid there."]
    return (
        [f"{subject} is at the lower edge of the grid: try smaller rates."]
        if rates[winner] == rates[line].min()
        else []
    )
