"""How runs ended, across the grid."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gdjax._descent.status import Status
from gdjax._results import analysis
from gdjax._results.messages import settings
from gdjax._results.runs import Sweep
from gdjax.plot import _common as common

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_FAR_WORSE = -1  # It stands for the status of a run that converged, but is no success.
_MARKS = {
    _FAR_WORSE: "+",
    Status.CONVERGED: "o",
    Status.MAX_STEPS: ".",
    Status.STALLED: "s",
    Status.STOPPED: "v",
    Status.RUNNING: ">",
}
_FAILED = "0.85"


def sweep(runs: Sweep, y: str | None = None, *, ax: Axes | None = None) -> Axes:
    """The final `"loss"`, a metric, or the `"steps"` to converge, against the rate; a heat map for two numeric axes.

    By default `y` is the call's `monitor`, or else the loss.
    There is a line for each optimizer or other setting. Across seeds and starts it shows the median, with a band
    from the best to the worst run. A run that failed counts as the worst.
    """
    y = y or runs.monitor or "loss"
    label = "steps to converge" if y == "steps" else f"final {common.plain(analysis.measure(runs, y, 'y')[0])}"
    repeats = analysis.repeat_axes(runs)
    numeric = [name for name, values in runs.axes.items() if analysis.is_numeric(values)]
    numeric = [name for name in numeric if name not in repeats] or numeric
    numeric.sort(key=lambda name: (len(runs.axes[name]) == 1, name not in analysis.rate_axes(runs)))
    if not numeric:
        raise ValueError(f"plot.sweep needs an axis of numbers, such as learning rates; {list(runs.axes)} has none.")
    # Lower is better, and a run with nothing to show is infinite.
    costs = np.where(analysis.succeeded(runs), runs.steps, np.inf) if y == "steps" else analysis.scores(runs, y)
    sizes = dict(zip(runs.axes, runs.shape, strict=True))
    varied = [name for name in runs.axes if sizes[name] > 1 and (name not in repeats or name in numeric)]
    is_map = len(varied) == 2 and set(varied) <= set(numeric)
    shown = numeric[: 2 if is_map else 1]
    ax = common.axes(ax)
    entries = (_heat_map if is_map else _lines)(
        ax, runs, costs, y, label, shown, [r for r in repeats if r not in shown]
    )
    if np.isfinite(costs).any():
        best = runs.best(by=y)
        height = best.setting[shown[1]] if is_map else _sign(runs, y) * costs[best.index]
        entries["best run"] = ax.scatter(
            np.asarray(best.setting[shown[0]]),
            np.asarray(height),
            190,
            "gold",
            marker="*",
            edgecolor="black",
            linewidth=0.7,
            zorder=5,
            clip_on=False,
        )
    ax.set(xlabel=common.plain(shown[0]), xscale=_axis_scale(runs, shown[0]))
    ax.autoscale_view(scaley=False)
    common.legend(ax, entries, beside=not is_map)
    if is_map and (legend := ax.get_legend()):
        legend.set_loc("upper right")  # Finding the best place on a mesh is slow.
    return ax


def _axis_scale(runs: Sweep, name: str) -> str:
    return common.scale_for(runs.axes[name], 1 if name in analysis.rate_axes(runs) else 50)


def _sign(runs: Sweep, y: str) -> int:
    return 1 if y == "steps" else analysis.measure(runs, y)[2]


def _shown_range(runs: Sweep, costs: np.ndarray, y: str) -> np.ndarray:
    """The values to fit the view to: not those of runs that ended far worse than they began."""
    start = _sign(runs, y) * np.asarray(runs.evidence["start_loss"], float)
    is_sane = np.isfinite(costs) & ((y != "loss") | (costs <= start + np.abs(start)))
    return _sign(runs, y) * costs[is_sane if is_sane.any() else np.isfinite(costs)]


def _lines(
    ax: Axes, runs: Sweep, costs: np.ndarray, y: str, title: str, shown: list[str], repeats: list[str]
) -> dict[str, Artist]:
    order = np.argsort(runs.axes[shown[0]])
    x, sign = np.asarray(runs.axes[shown[0]])[order], _sign(runs, y)
    kinds = np.where(analysis.far_worse(runs), _FAR_WORSE, runs.status)
    grouped, statuses = (analysis.across(runs, values, shown, repeats)[order] for values in (costs, kinds))
    count = grouped.shape[1]
    if count > 20:
        raise ValueError(f"plot.sweep would draw {count} lines: index the sweep first, as in runs[:, 0].")
    entries: dict[str, Artist] = {}
    marks: dict[str, Artist] = {}
    for index in range(count):
        colour, values = f"C{index % 10}", grouped[:, index]
        middle = np.median(values, axis=1)
        is_shown = np.isfinite(middle)
        (drawn,) = ax.plot(x, np.where(is_shown, sign * middle, np.nan), color=colour)
        if count > 1:
            others = analysis.other_settings(runs, [*shown, *repeats], index)
            labels = list(others.values())
            entries[labels[0] if analysis.is_labels(labels) else settings(others)] = drawn
        if values.shape[1] > 1:
            worst = np.where(np.isfinite(values), values, -np.inf).max(axis=1)
            ax.fill_between(x, sign * values.min(axis=1), sign * worst, is_shown, color=colour, alpha=0.2, linewidth=0)
        typical = np.take_along_axis(statuses[:, index], np.argsort(values, axis=1), axis=1)[:, values.shape[1] // 2]
        size = 22 if len(x) <= 64 else 4
        for kind in np.unique(typical):
            label = "far worse loss" if kind == _FAR_WORSE else Status(kind).name.lower().replace("_", " ")
            at, mark = typical == kind, _MARKS.get(kind, "x")
            ax.scatter(x[at & is_shown], sign * middle[at & is_shown], size, colour, marker=mark, zorder=3)
            top = np.full(np.sum(at & ~is_shown), 0.975 - 0.03 * index)  # With no value to show, along the top.
            ax.scatter(x[at & ~is_shown], top, size, colour, marker=mark, transform=ax.get_xaxis_transform())
            marks[label] = ax.scatter([], [], 22, "0.3", marker=mark)
    ax.update_datalim(np.c_[x, x], updatey=False)  # Rates with no value to show belong in the view too.
    values = _shown_range(runs, costs, y)
    ax.set(ylabel=title, yscale=common.scale_for(values, 20))
    if values.size and np.ptp(values):
        scale = ax.yaxis.get_transform()
        low, high = scale.transform(np.array([values.min(), values.max()]))
        ax.set_ylim(*scale.inverted().transform(np.array([low - 0.06 * (high - low), high + 0.14 * (high - low)])))
    return entries | marks


def _heat_map(
    ax: Axes, runs: Sweep, costs: np.ndarray, y: str, title: str, shown: list[str], repeats: list[str]
) -> dict[str, Artist]:
    orders = [np.argsort(runs.axes[name]) for name in shown]
    cells = np.median(analysis.across(runs, costs, shown, repeats)[:, :, 0], axis=-1)[np.ix_(*orders)]
    scales = [_axis_scale(runs, name) for name in shown]
    edges = [_edges(np.sort(runs.axes[name]), scale) for name, scale in zip(shown, scales, strict=True)]
    values, colors = _shown_range(runs, costs, y), common.library("colors")
    norm = colors.LogNorm if common.scale_for(values, 20) == "log" else colors.Normalize
    limits = (values.min(), values.max()) if values.size else (0, 1)
    shades = (
        common.library("pyplot").get_cmap("viridis_r" if _sign(runs, y) < 0 else "viridis").with_extremes(bad=_FAILED)
    )
    cells = np.ma.masked_invalid(_sign(runs, y) * cells.T)
    mesh = ax.pcolormesh(*edges, cells, norm=norm(*limits), cmap=shades, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label=title)
    ax.set(ylabel=common.plain(shown[1]), yscale=scales[1])
    missing = "did not succeed" if y == "steps" else "failed"
    return {missing: common.library("patches").Patch(color=_FAILED)} if np.ma.is_masked(cells) else {}


def _edges(centres: np.ndarray, scale: str) -> np.ndarray:
    places = np.log(centres) if scale == "log" else centres.astype(float)
    middles = (places[1:] + places[:-1]) / 2
    edges = np.concatenate([[2 * places[0] - middles[0]], middles, [2 * places[-1] - middles[-1]]])
    return np.exp(edges) if scale == "log" else edges
