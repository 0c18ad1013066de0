"""A sweep on one screen: how the runs ended, which won, and whether to trust the grid."""

import textwrap
from html import escape

import numpy as np

from gdjax._inputs.axes import is_labels
from gdjax._results import advice, analysis, edges, joining, picking, settings
from gdjax._results.medians import Medians
from gdjax._results.messages import explain, steps
from gdjax._results.outcome import Table
from gdjax._solver.status import Cause, Status


def text(runs: Table) -> str:
    rows = _rows(runs)
    width = min(max(10, *(len(label) for label, _ in rows)), 30)
    indent = " " * (width + 3)
    lines = [
        textwrap.fill(text, 100, initial_indent=f"  {label:<{width}} ", subsequent_indent=indent, max_lines=4)
        for label, text in rows
    ]
    return "\n".join([_title(runs), *lines])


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
    if short := np.count_nonzero(runs.cause == Cause.SHORT):
        status = status.replace("STOPPED", f"STOPPED ({short:,} short)")
    rows, seeds = [("status", status)], settings.seeds(runs)
    if per := _marked(runs, "per"):
        return rows + _winners(runs, per, _marked(runs, "across"), next(iter(_marked(runs, "by")), None))
    scores = analysis.without_pruned(runs, analysis.scores(runs))
    found, quickest = (settings.medians(runs, costs, seeds) for costs in (scores, analysis.costs(runs, "steps")))
    if np.isfinite(scores).any():
        rows.append(("best", _median(runs, found, seeds) if seeds else _run(runs, int(scores.argmin()))))
    if (quickest.median < np.inf).any():
        at, steps = int(quickest.typical[np.nanargmin(quickest.median)]), np.nanmin(quickest.median)
        median = f"median {steps:,g} steps across {' and '.join(seeds)}, at {settings.describe(runs, at, seeds)}"
        rows.append(("quickest", median if seeds else _run(runs, at)))
    if optimizers := _by_optimizer(runs):
        rows += _winners(runs, [settings.optimizer_axes(runs)[0]], seeds, None)
        notes = [f"{label}: {note}" for label, own in optimizers.items() for note in edges.notes(own, label)]
    else:
        notes = edges.notes(runs, str(settings.setting_at(runs, settings.place_of(runs, 0)).get("optimizer", "")))
    rows += _mattered(runs)
    if len({each.name for each in runs.goal.searched}) < 2:  # Otherwise the rate alone is not to blame.
        rows += [row for rate in settings.rates(runs)[:3] for row in _diverged(runs, rate)]
    repeats = settings.repeats(runs)
    if repeats != seeds and len(repeats) < len(runs.settings) and (found.median < np.inf).any():
        rows.append(("median", _median(runs, settings.medians(runs, scores, repeats), repeats).removeprefix("median ")))
    notes = _why_none_converged(runs, advises=not notes) + notes  # What the grid shows outweighs one run's advice.
    return rows + [
        ("note", note) for note in notes + (_runner_up(runs, found, seeds) if seeds and not runs.goal.searched else [])
    ]


def _mattered(runs: Table) -> list[tuple[str, str]]:
    """Of a search for several settings: each one's share in how the score varies."""
    rows = []
    for label in dict.fromkeys(each.optimizer for each in runs.goal.searched):
        own = sorted((each for each in runs.goal.searched if each.optimizer == label), key=lambda x: -x.importance)
        if len(own) > 1:
            shares = ", ".join(f"{each.name} {each.importance:.0%}" for each in own)
            rows.append(("mattered", f"{label}: {shares}" if label else shares))
    return rows


def _marked(runs: Table, mark: str) -> list[str]:
    """What `best(per=...)` was given."""
    return [name for name, role in runs.roles if role == mark and (mark == "by" or name in runs.settings)]


def _by_optimizer(runs: Table) -> dict[str, Table]:
    """The runs of each, if there are several."""
    if not (axes := settings.optimizer_axes(runs)):
        return {}
    table, labels = joining.Listing.of(runs)._replace(checkpoint=None), runs.settings[axes[0]][axes[0]]
    places = table.places[axes[0]]
    return {
        str(labels[at]): joining.arrange(table, np.flatnonzero(places == at), axes[:1])
        for at in np.unique(places[places >= 0])
    }


def _winners(runs: Table, per: list[str], across: list[str], by: str | None) -> list[tuple[str, str]]:
    """A row for each place on the axes `per`, in columns: its best median, the repeats' range and its setting."""
    name, _, sign = ("steps", None, 1) if by == "steps" else analysis.measure(runs, by)
    costs, parts = analysis.costs(runs, by).ravel(), settings.groups(runs, per)
    chosen, cells = analysis.winners(runs, costs, across, per), []
    for part in range(parts.max() + 1):
        first, own = int(np.argmax(parts == part)), chosen[parts[chosen] == part]
        label = settings.describe(runs, first, [axis for axis in runs.settings if axis not in per])
        label = label.partition("=")[2] if is_labels(runs.settings[per[0]][per[0]]) and len(per) == 1 else label
        if not len(own):
            cells.append([label, "no run to pick", "", ""])
            continue
        values, setting = sign * costs[own], settings.describe(runs, int(own[0]), per + across)
        spread = f"({values.min():.3g} to {values.max():.3g})" if across else ""
        cells.append([label, f"{name} {np.median(values):.4g}", spread, setting and f"at {setting}"])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(row[0], "  ".join(filter(None, map(str.ljust, row[1:], widths[1:]))).rstrip()) for row in cells]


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
