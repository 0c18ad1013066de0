"""A sweep on one screen: how the runs ended, which won, and whether to trust the grid."""

import textwrap
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from gdjax._descent.status import Cause, Status
from gdjax._results import analysis
from gdjax._results.messages import brief, settings, steps
from gdjax._results.result import Result

if TYPE_CHECKING:
    from gdjax._results.runs import Sweep


def text(runs: "Sweep") -> str:
    lines = [_title(runs)]
    for label, content in _rows(runs):
        lines.append(
            textwrap.fill(content, 100, initial_indent=f"  {label:<10} ", subsequent_indent=" " * 13, max_lines=4)
        )
    return "\n".join(lines)


def html(runs: "Sweep") -> str:
    cell = '<{0} style="text-align: left">{1}</{0}>'
    rows = (
        f"<tr>{cell.format('th', escape(label))}{cell.format('td', escape(content))}</tr>"
        for label, content in _rows(runs)
    )
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{escape(_title(runs))}</caption>{"".join(rows)}</table>'
    )


def _title(runs: "Sweep") -> str:
    axes = " x ".join(f"{size:,} {name}" for name, size in zip(runs.axes, runs.shape, strict=True))
    return f"Sweep of {runs.cause.size:,} run{'s' * (runs.cause.size > 1)}: {axes}"


def _rows(runs: "Sweep") -> list[tuple[str, str]]:
    counts = np.bincount(runs.status.ravel(), minlength=len(Status))
    order = sorted(Status, key=lambda status: -counts[status])
    rows = [("status", ", ".join(f"{counts[status]:,} {status.name}" for status in order if counts[status]))]
    has_best = np.isfinite(analysis.scores(runs)).any()
    if has_best:
        rows.append(("best", _run(runs.best())))
    if poor := np.count_nonzero(analysis.far_worse(runs)):
        rows[0] = ("status", rows[0][1].replace("CONVERGED", f"CONVERGED ({poor:,} at a far worse loss)"))
    if analysis.succeeded(runs).any():
        rows.append(("quickest", _run(runs.best(by="steps"))))
    notes = [] if runs.converged.any() else _why_none_converged(runs)
    for axis in analysis.rate_axes(runs)[:3]:
        rows += _diverged(runs, axis)
        if has_best:
            rows += _median(runs, axis)
            notes += _grid_advice(runs, axis)
    return rows + [("note", note) for note in notes]


def _run(result: Result) -> str:
    name, value, _ = analysis.measure(result)
    return f"{name} {value:.6g} after {steps(result)}, at {settings(result.setting, result.index)}"


def _diverged(runs: "Sweep", axis: str) -> list[tuple[str, str]]:
    """The range of rates that diverged; for each optimizer, if there are a few."""
    labelled = [name for name, values in runs.axes.items() if analysis.is_labels(values) and len(values) <= 4][:1]
    shares = analysis.across(runs, runs.status == Status.DIVERGED, [*labelled, axis], []).mean(axis=(-2, -1))
    rates, rows = np.asarray(runs.axes[axis]), []
    for label, share in zip(runs.axes[labelled[0]] if labelled else [""], np.atleast_2d(shares), strict=True):
        kinds = {"": rates[share == 1], ", in some runs": rates[(share > 0) & (share < 1)]}
        if ranges := [_range(some) + extent for extent, some in kinds.items() if len(some)]:
            rows.append(("diverged", f"{label and f'{label}: '}{axis} {'; and '.join(ranges)}"))
    return rows


def _range(rates: np.ndarray) -> str:
    low, high = rates.min(), rates.max()
    return f"{low:.6g}" if low == high else f"from {low:.6g} to {high:.6g}"


def _median(runs: "Sweep", axis: str) -> list[tuple[str, str]]:
    """The best setting by the median across seeds, where a failed run counts as infinitely bad."""
    if not (repeats := analysis.repeat_axes(runs)):
        return []
    medians = np.median(analysis.across(runs, analysis.scores(runs), [axis], repeats), axis=-1)
    names = " and ".join(repeats)
    if np.isinf(medians.min()):
        return [("median", f"at every {axis}, at least half of the runs across {names} failed")]
    rate, rest = np.unravel_index(medians.argmin(), medians.shape)
    setting = {axis: runs.axes[axis][rate]} | analysis.other_settings(runs, [axis, *repeats], int(rest))
    name, _, sign = analysis.measure(runs)
    return [("median", f"{name} {sign * medians.min():.6g} across {names}, best at {settings(setting)}")]


def _grid_advice(runs: "Sweep", axis: str) -> list[str]:
    rates = np.asarray(runs.axes[axis])
    order = np.argsort(rates)
    if rates.min() == rates.max() or not runs.steps.any():
        return []
    # Runs that converged to the best loss differ by rounding, so among them the quickest is the one to judge.
    costs = analysis.scores(runs)
    winner = np.unravel_index(costs.argmin(), runs.shape)
    label = "best"
    gained = abs(float(runs.evidence["start_loss"][winner]) - float(runs.loss[winner]))
    is_tied = runs.converged & (costs <= costs.min() + 1e-4 * gained)
    if is_tied.any() and not runs.monitor:
        quickest = np.unravel_index(np.where(is_tied, runs.steps, np.inf).argmin(), runs.shape)
        winner, label = quickest, "best" if quickest == winner else "quickest"
    dimension = list(runs.axes).index(axis)
    line = np.moveaxis(runs.status, dimension, -1)[winner[:dimension] + winner[dimension + 1 :]][order]
    place = int(np.flatnonzero(order == winner[dimension])[0])
    subject = f"The {label} {axis}, {brief(rates[order[place]])},"
    if place == len(rates) - 1:
        return [f"{subject} is at the upper edge of the grid: try larger rates."]
    if line[place + 1] == Status.DIVERGED:
        return [f"{subject} is next to divergence, at {brief(rates[order[place + 1]])}: refine the grid there."]
    return [f"{subject} is at the lower edge of the grid: try smaller rates."] if place == 0 else []


def _why_none_converged(runs: "Sweep") -> list[str]:
    status = runs.status
    if (status == Status.INVALID_START).all():
        return [f"Nothing converged. {runs[(0,) * len(runs.shape)].message}"]
    if runs.failed.all():
        return ["Nothing converged, and every run failed: try smaller learning rates."]
    best = runs.best(by=None if np.isfinite(analysis.scores(runs)).any() else "loss")
    if not runs.rules or Cause(int(best.cause)) == Cause.RUNNING:
        return []
    return [f"Nothing converged. Of the best run: {best.message}"]
