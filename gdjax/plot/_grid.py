"""How runs ended, across their settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gdjax._inputs.axes import is_scalars
from gdjax._results import analysis, settings
from gdjax._results.medians import Medians
from gdjax._results.runs import Sweep
from gdjax._solver.status import WAS_DROPPED, Cause, Status
from gdjax.plot import _common as common
from gdjax.plot._trials import against_each

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType

_FAR_WORSE, _PRUNED, _SHORT = -1, -2, -3  # These stand beside the statuses.
_MARKS = {
    Status.CONVERGED: ("converged", "o"),
    Status.MAX_STEPS: ("max steps", "."),
    Status.STALLED: ("stalled", "s"),
    Status.STOPPED: ("stopped", "d"),
    Status.RUNNING: ("running", ">"),
    Status.DIVERGED: ("diverged", "x"),
    Status.INVALID_START: ("invalid start", "x"),
    _FAR_WORSE: ("far worse loss", "+"),
    _PRUNED: ("pruned", "1"),
    _SHORT: ("short run", "|"),
}
_FAILED = "0.85"
_MOST_LINES, _MOST_NUMBERED_LINES = 20, 8


class _View(NamedTuple):
    """One point for each setting of the axes that are no repeats."""

    runs: Sweep
    found: Medians  # Of costs, where lower is better and a run with nothing to show is infinite.
    sign: int
    title: str
    values: np.ndarray  # The values to fit the view to.

    def column(self, name: str) -> np.ndarray:
        return settings.column(self.runs, name)[self.found.typical]


def sweep(
    runs: Sweep, y: str | None = None, *, x: str | None = None, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """The final loss or metric against the rate, with a line for each optimizer, width or other setting.

    Across seeds and starts it shows the median, with a band from the best run to the worst, and stars the best median.
    A random search is a scatter, and a grid of two long axes of numbers is a heat map. After `tune` of several
    settings, each gets a panel.

    Args:
        runs: The sweep.
        y: `"loss"`, a metric, or `"steps"` to converge. By default it is the call's `monitor`, or else the loss.
        x: The setting along the bottom. By default it is the learning rate.
        label: The legend's name for these runs, as when several sweeps share the Axes.
        ax: The Axes to draw on. What is there stays in view and in the legend.
    """
    y, repeats, shown = y or runs.goal.monitor or "loss", settings.repeats(runs), settings.shown(runs)
    if len(searched := [name for name in dict.fromkeys(s.name for s in runs.goal.searched) if name in shown]) > 1:
        return against_each(runs, y, [x] if x else searched, ax)
    name, _, sign = ("", None, 1) if y == "steps" else analysis.measure(runs, y, "y")
    numeric = [name for name in shown if is_scalars(settings.values_of(runs, name))]
    numeric.sort(
        key=lambda n: (shown[n] in repeats, len(settings.values_of(runs, n)) == 1, n not in settings.rates(runs))
    )
    if (x := x or next(iter(numeric), None)) not in numeric or x is None:
        raise ValueError(f"plot.sweep needs a setting of numbers for x, such as the rate; {list(shown)} has {numeric}.")
    repeats, costs = [axis for axis in repeats if axis != shown[x]], analysis.costs(runs, y)
    others = [axis for axis, at in settings.places(runs).items() if axis not in (shown[x], *repeats) and np.ptp(at)]
    title = f"final {common.plain(name)}" if name else "steps to converge"
    view = _View(runs, settings.medians(runs, costs, repeats), sign, title, sign * _in_view(runs, costs, y))

    ax = common.axes(ax)
    second = others[0] if len(others) == 1 and others[0] in numeric and runs.places is None else None
    if second and min(len(runs.axes[axis]) for axis in (second, shown[x])) > _MOST_NUMBERED_LINES:
        _heat_map(ax, view, x, second)
    else:
        _lines(ax, view, x, others, repeats, label)
    ax.set(xlabel=common.plain(x), xscale=_axis_scale(runs, x))
    ax.autoscale_view(scaley=False)
    return ax


def _axis_scale(runs: Sweep, name: str) -> str:
    return common.scale_for(settings.values_of(runs, name), 1 if name in settings.rates(runs) else 7)


def _in_view(runs: Sweep, costs: np.ndarray, y: str) -> np.ndarray:
    """Not the costs of runs that were pruned, or whose loss ended far worse than it began."""
    start = runs.sign * np.asarray(runs.evidence.start_loss, float)
    is_sane = (y == "steps") | ((analysis.scores(runs, "loss") <= start + np.abs(start)) & ~WAS_DROPPED[runs.cause])
    return costs[np.isfinite(costs) & (is_sane if (is_sane & np.isfinite(costs)).any() else True)]


class _Points(NamedTuple):
    """An entry for each point of a `_View`."""

    x: np.ndarray
    y: np.ndarray  # NaN where there is no value to show.
    kind: np.ndarray  # The key of its mark.

    @classmethod
    def of(cls, view: _View, x: str) -> _Points:
        runs, found = view.runs, view.found
        cases = [analysis.far_worse(runs), runs.cause == Cause.PRUNED, runs.cause == Cause.SHORT]
        kinds = np.select(cases, [_FAR_WORSE, _PRUNED, _SHORT], runs.status)
        kind = kinds.ravel()[found.typical]
        is_shown = np.isfinite(found.median) & (kind > _PRUNED)
        return cls(view.column(x), np.where(is_shown, view.sign * found.median, np.nan), kind)


def _lines(ax: Axes, view: _View, x: str, others: list[str], repeats: list[str], label: str | None) -> None:
    runs, found, points = view.runs, view.found, _Points.of(view, x)
    line_of, is_shown = settings.groups(runs, others)[found.typical], ~np.isnan(points.y)
    if (count := line_of.max() + 1) > _MOST_LINES:
        raise ValueError(
            f"plot.sweep would draw {count} lines: select a part first, as in runs.select({others[0]}=...)."
        )
    beside = [name for name in settings.shown(runs, [settings.axis_of(runs, x)]) if name != x]
    is_search = len(beside) > 0 and not set(beside) & set(others) and is_scalars(settings.values_of(runs, beside[0]))
    has_band, frame, earlier = found.sizes.max() > 1 and not is_search, common.Frame(ax), len(ax.lines)
    firsts = [int(found.typical[line_of == line][0]) for line in range(count)]
    # The first of the other axes goes by colour, and any further ones by dashes.
    _, examples, hue = np.unique(settings.groups(runs, others[:1])[firsts], return_index=True, return_inverse=True)
    title, names = common.short_labels(runs, firsts, others[:1])
    palette = common.colours(runs, [firsts[at] for at in examples], others[:1], earlier)
    styles, notes = common.dashes(runs, firsts, others[1:])
    entries: dict[str, Artist] = {}
    stars = {}
    for line, colour in enumerate(palette[at] for at in hue):
        at = np.flatnonzero((line_of == line) & ~np.isnan(points.x))
        at = at[np.argsort(points.x[at], kind="stable")]
        joined, fills = at[points.kind[at] > _PRUNED], None
        ax.plot(points.x[joined], points.y[joined], color=colour, linestyle="" if is_search else styles[line])
        if has_band:
            _band(ax, view, points, joined, colour)
        if is_search and count == 1:
            fills = common.colour_bar(ax, beside[0], view.column(beside[0])).to_rgba(view.column(beside[0]))
        _marks(ax, points, at, colour, fills, is_search, row=(earlier + line) % 5)
        if text := ", ".join(filter(None, [label, names[line] if count > 1 else None])):
            entries[text] = common.line(colour)
        if is_shown[at].any():
            stars[at[np.nanargmin(view.sign * points.y[at])]] = colour
    if has_band:
        notes[common.band_label(found.sizes, repeats)] = common.band()
    is_mixed = len(set(points.kind[is_shown])) > 1 and not is_search
    notes |= {_MARKS[kind][0]: common.marker(_MARKS[kind][1]) for kind in np.unique(points.kind[is_mixed | ~is_shown])}
    if stars:
        common.star(ax, points.x[list(stars)], points.y[list(stars)], list(stars.values()))
        notes["best median" if found.sizes.max() > 1 else "best run"] = common.marker("*", 11)
    xs = points.x[~np.isnan(points.x)]
    ax.update_datalim(np.c_[xs, xs], updatey=False)  # Rates with no value to show belong in the view.
    frame.fit(view.values, top=0.08 + 0.04 * min(earlier + count, 5) * (not is_shown.all()))
    ax.set_ylabel(view.title)
    common.legend(ax, entries, notes, title if count > 1 else None)


def _band(ax: Axes, view: _View, points: _Points, at: np.ndarray, colour: ColorType) -> None:
    """A run that failed takes the band beyond the view."""
    beyond = np.max(view.sign * view.values, initial=-np.inf) + np.abs(view.values).sum()
    low, high = view.sign * view.found.low[at], view.sign * np.minimum(view.found.high[at], beyond)
    ax.fill_between(points.x[at], low, high, ~np.isnan(points.y[at]), color=colour, alpha=0.2, linewidth=0)


def _marks(
    ax: Axes, points: _Points, at: np.ndarray, colour: ColorType, fills: np.ndarray | None, is_search: bool, row: int
) -> None:
    """Points with no value to show go in a `row` along the top."""
    size = 24 if len(at) <= 64 or is_search else 4
    for kind in np.unique(points.kind[at]):
        here, marker = at[points.kind[at] == kind], _MARKS[kind][1]
        low, top = here[~np.isnan(points.y[here])], here[np.isnan(points.y[here])]
        fill = colour if fills is None else fills[low]
        ax.scatter(points.x[low], points.y[low], size, color=fill, marker="o" if is_search else marker, zorder=3)
        height = np.full(len(top), 0.975 - 0.028 * row)
        ax.scatter(points.x[top], height, size, color=colour, marker=marker, transform=ax.get_xaxis_transform())


def _heat_map(ax: Axes, view: _View, x: str, y: str) -> None:
    (xs, column), (ys, row) = (np.unique(view.column(name), return_inverse=True) for name in (x, y))
    cells = np.full((len(ys), len(xs)), np.nan)
    cells[row, column] = view.sign * view.found.median
    scales, colors = [_axis_scale(view.runs, name) for name in (x, y)], common.library("colors")
    norm = colors.LogNorm if common.scale_for(view.values, 20) == "log" else colors.Normalize
    limits = (view.values.min(), view.values.max()) if view.values.size else (0, 1)
    shades = common.library("pyplot").get_cmap("viridis_r" if view.sign < 0 else "viridis").with_extremes(bad=_FAILED)
    edges = _edges(xs, scales[0]), _edges(ys, scales[1])
    mesh = ax.pcolormesh(*edges, np.ma.masked_invalid(cells), norm=norm(*limits), cmap=shades, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label=view.title)
    ax.set(ylabel=common.plain(y), yscale=scales[1])
    notes = {} if np.isfinite(cells).all() else {"no result": common.library("patches").Patch(color=_FAILED)}
    if not np.isnan(values := _Points.of(view, x).y).all():
        best = np.nanargmin(view.sign * values)
        notes["best"] = common.star(ax, view.column(x)[[best]], view.column(y)[[best]], ["gold"])
    ax.legend(notes.values(), notes, fontsize="small", loc="upper right", framealpha=0.9)


def _edges(centres: np.ndarray, scale: str) -> np.ndarray:
    places = np.log(centres) if scale == "log" else centres.astype(float)
    middles = (places[1:] + places[:-1]) / 2
    edges = np.concatenate([[2 * places[0] - middles[0]], middles, [2 * places[-1] - middles[-1]]])
    return np.exp(edges) if scale == "log" else edges
