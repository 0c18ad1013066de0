"""A sweep on one screen: how the runs ended, which won, and whether to trust the grid."""

import textwrap
from html import escape

import numpy as np

from gdjax._inputs.axes import is_labels
from gdjax._results import advice, analysis, picking, settings
from gdjax._results.medians import Medians
from gdjax._results.messages import brief, explain, steps
from gdjax._results.outcome import Table
from gdjax._solver.status import Cause, Status


def text(runs: Table) -> str:
    lines = [_title(runs)]
    for label, content in _rows(runs):
        lines.append(
            textwrap.fill(content, 100, initial_indent=f"  {label:<10} ", subsequent_indent=" " * 13, max_lines=4)
        )
    return "\n".join(lines)


def html(runs: Table) -> str:
    cell = '<{0} style="text-align: left">{1}</{0}>'
    rows = (
        f"<tr>{cell.format('th', escape(label))}{cell.format('td', escape(content))}</tr>"
        for label, content in _rows(runs)
    )
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{escape(_title(runs))}</caption>{"".join(rows)}</table>'
    )


def _title(runs: Table) -> str:
    sizes = {axis: int(np.count_nonzero(np.bincount(at + 1)[1:])) for axis, at in settings.places(runs).items()}
    pinned = settings.pinned(runs)
    axes = (" x " if runs.places is None else ", ").join(
        f"{size:,} {axis}" for axis, size in sizes.items() if axis not in pinned
    )
    axes += f", at {settings.describe(runs, 0, runs.axes)}" if pinned else ""
    return f"Sweep of {runs.cause.size:,} run{'s' * (runs.cause.size > 1)}: {axes}"


def _rows(runs: Table) -> list[tuple[str, str]]:
    counts = np.bincount(runs.status.ravel(), minlength=len(Status))
    order = sorted(Status, key=lambda status: -counts[status])
    status = ", ".join(f"{counts[status]:,} {status.name}" for status in order if counts[status])
    if poor := np.count_nonzero(analysis.far_worse(runs)):
        status = status.replace("CONVERGED", f"CONVERGED ({poor:,} at a far worse loss)")
    rows, notes, seeds = [("status", status)], list[str](), settings.seeds(runs)
    scores = analysis.without_pruned(runs, analysis.scores(runs))
    found, quickest = (settings.medians(runs, costs, seeds) for costs in (scores, analysis.costs(runs, "steps")))
    has_winner = bool((found.median < np.inf).any())
    if np.isfinite(scores).any():
        rows.append(("best", _median(runs, found, seeds) if seeds else _run(runs, int(scores.argmin()))))
    if (quickest.median < np.inf).any():
        at, steps = int(quickest.typical[np.nanargmin(quickest.median)]), np.nanmin(quickest.median)
        median = f"median {steps:,g} steps across {' and '.join(seeds)}, at {settings.describe(runs, at, seeds)}"
        rows.append(("quickest", median if seeds else _run(runs, at)))
    for rate in settings.rates(runs)[:3]:
        rows += _diverged(runs, rate)
        notes += _grid_advice(runs, rate, found, quickest, seeds) if has_winner else []
    notes = _why_none_converged(runs, advises=not notes) + notes  # What the grid shows outweighs one run's advice.
    if (repeats := settings.repeats(runs)) != seeds and len(repeats) < len(runs.settings) and has_winner:
        rows.append(("median", _median(runs, settings.medians(runs, scores, repeats), repeats).removeprefix("median ")))
    return rows + [("note", note) for note in notes + (_runner_up(runs, found, seeds) if seeds else [])]


def _run(runs: Table, number: int) -> str:
    result = picking.numbered(runs, number)
    name, value, _ = analysis.measure(result)
    return f"{name} {value:.6g} after {steps(result)}, at {settings.describe(runs, number)}"


def _median(runs: Table, found: Medians, across: list[str]) -> str:
    """The best setting by the median, where a failed run counts as infinitely bad."""
    names, (name, _, sign) = " and ".join(across), analysis.measure(runs)
    if not (found.median < np.inf).any():
        return (
            f"none across {names}: at each setting half of the runs failed or were pruned, or ended at different steps"
        )
    best = np.nanargmin(found.median)
    low, high = sorted(sign * bound[best] for bound in (found.low, found.high))
    setting = settings.describe(runs, int(found.typical[best]), across)
    median = f"median {name} {sign * found.median[best]:.6g} across {names} ({low:.3g} to {high:.3g})"
    return f"{median}, at {setting}" if setting else median


def _runner_up(runs: Table, found: Medians, seeds: list[str]) -> list[str]:
    best, second, *_ = *np.argsort(found.median), 0
    if best == second or not found.median[second] <= found.high[best] or np.isinf(found.median[second]):
        return []
    setting, median = (
        settings.describe(runs, int(found.typical[second]), seeds),
        analysis.measure(runs)[2] * found.median[second],
    )
    return [f"The runner-up, {setting}, has a median of {median:.6g}, which is within the seeds' spread."]


def _diverged(runs: Table, rate: str) -> list[tuple[str, str]]:
    """The range of rates that diverged; for each optimizer, if there are a few."""
    places, rates, rows = settings.places(runs), np.asarray(settings.values_of(runs, rate)), []
    at, has_diverged = places[settings.axis_of(runs, rate)], runs.status.ravel() == Status.DIVERGED
    parts = {"": at >= 0}
    for axis, members in runs.settings.items():
        if is_labels(members[axis]) and len(members[axis]) <= 4 and "" in parts:
            parts = {f"{label}: ": (at >= 0) & (places[axis] == place) for place, label in enumerate(members[axis])}
    for label, is_in in parts.items():
        tried, lost = (np.bincount(at[is_in & which], minlength=len(rates)) for which in (True, has_diverged))
        kinds = {"": rates[(lost > 0) & (lost == tried)], ", in some runs": rates[(lost > 0) & (lost < tried)]}
        if ranges := [_range(some) + extent for extent, some in kinds.items() if len(some)]:
            rows.append(("diverged", f"{label}{rate} {'; and '.join(ranges)}"))
    return rows


def _range(rates: np.ndarray) -> str:
    low, high = rates.min(), rates.max()
    return f"{low:.6g}" if low == high else f"from {low:.6g} to {high:.6g}"


def _grid_advice(runs: Table, rate: str, found: Medians, quickest: Medians, seeds: list[str]) -> list[str]:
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


def _why_none_converged(runs: Table, advises: bool) -> list[str]:
    if runs.converged.any():
        return []
    if (runs.status == Status.INVALID_START).all():
        return [f"Nothing converged. {explain(picking.numbered(runs, 0))}"]
    if runs.failed.all():
        return ["Nothing converged, and every run failed: try smaller learning rates."]
    scores = analysis.without_pruned(runs, analysis.scores(runs))
    best = picking.numbered(runs, np.lexsort((analysis.scores(runs, "loss").ravel(), scores.ravel()))[0])
    if not runs.goal.rules or Cause(int(best.cause)) in (Cause.RUNNING, Cause.RULE_STOPPED):
        return []
    if advice.was_trained(best):
        return [remedy] if advises and (remedy := advice.on_budget(best)) else []
    return [f"Nothing converged. Of the best run: {explain(best, advises)}"]
