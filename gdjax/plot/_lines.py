"""Loss against step."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from gdjax._results import settings
from gdjax._results.result import Result
from gdjax._results.runs import Sweep
from gdjax._solver.history import named_curves
from gdjax._solver.status import Status
from gdjax.plot import _common as common

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType, LineStyleType

_MOST_CURVES = 300


def curves(source: Result | Sweep, y: str | None = None, *, ax: Axes | None = None) -> Axes:
    """The loss or a metric against step, coloured by rate. Across seeds it shows the median, in a band of their range.

    Diverged runs are dotted, and leave through the edge. Of a large sweep, 300 settings are drawn.

    Args:
        source: A run or a sweep with a history.
        y: `"loss"`, `"grad_norm"`, a metric or a log. By default it is the call's `monitor`, or else the loss.
        ax: The Axes to draw on. What is there stays in view and in the legend.
    """
    y = y or source.goal.monitor or "loss"
    sign = -1 if y.startswith("-") or source.goal.monitor == f"-{y}" or (source.goal.maximized and y == "loss") else 1
    y, seeds, group = y.removeprefix("-"), [], np.zeros(1, int)
    if isinstance(source, Sweep):
        seeds = settings.seeds(source)
        group = settings.groups(source, [axis for axis in source.settings if axis not in seeds])
    repeats = [
        np.flatnonzero(group == at) for at in common.sample(source, group.max() + 1, _MOST_CURVES, "record=True")
    ]
    series, firsts = [_across(source, runs, y, sign) for runs in repeats], [int(runs[0]) for runs in repeats]
    ax = common.axes(ax)
    frame, last_step = common.Frame(ax), ax.get_xlim()[1] if ax.has_data() else 1
    colours, entries, title = common.colour_runs(ax, source, firsts)
    styles, notes = _styles(source, firsts, colours)
    width = 1.6 if len(series) <= 12 else 1.0 if len(series) <= 60 else 0.6
    for (steps, values), runs, colour, style in zip(series, repeats, colours, styles, strict=True):
        if np.mean(np.ravel(source.status)[runs] == Status.DIVERGED) >= 0.5:
            style, notes["diverged"] = ":", common.line("0.35", ":")
        dot = "o" if len(steps) == 1 else ""
        ax.plot(steps, np.median(values, axis=0), color=colour, linestyle=style, linewidth=width, marker=dot)
        if len(runs) > 1:
            ax.fill_between(steps, values.min(axis=0), values.max(axis=0), color=colour, alpha=0.2, linewidth=0)
            notes[common.band_label(np.bincount(group), seeds)] = common.band()
    rows = [row for _, values in series for row in values]
    is_log = y.removeprefix("logs.") in (common.run_of(source, 0)[1].logs or ())  # It has no better or worse.
    frame.fit(np.concatenate(rows) if is_log else _in_view(rows, sign))
    ax.set(xlabel="step", ylabel=common.plain(y), xlim=(0, max(last_step, *(steps[-1] for steps, _ in series))))
    common.legend(ax, entries, notes, title)
    return ax


def _across(source: Result | Sweep, runs: np.ndarray, y: str, sign: int) -> tuple[np.ndarray, np.ndarray]:
    """The steps that all of `runs` have, and a row for each. One that failed goes on as the worst."""
    found = [_series(source, run, y) for run in runs]
    has_failed = np.ravel(source.failed)[runs]
    counted = [steps for (steps, _), failed in zip(found, has_failed, strict=True) if not failed or has_failed.all()]
    common_steps = functools.reduce(np.intersect1d, counted)
    return common_steps, np.array([np.interp(common_steps, *series, right=sign * np.inf) for series in found])


def _series(source: Result | Sweep, run: int, y: str) -> tuple[np.ndarray, np.ndarray]:
    history = common.run_of(source, run)[1]
    choices = {name: values for name, values in named_curves(history).items() if values.ndim == 1}
    if y not in choices:
        raise ValueError(f"y must be one of {list(choices)}, not {y!r}.")
    is_row = (np.asarray(history.step) >= 0) & ~np.isnan(np.asarray(choices[y], float))  # Metrics may have a stride.
    is_row[0] |= not is_row.any()
    return np.asarray(history.step)[is_row], np.asarray(choices[y], float)[is_row]


def _styles(
    source: Result | Sweep, runs: list[int], colours: list[ColorType]
) -> tuple[list[LineStyleType], dict[str, Artist]]:
    """Dashes for a second axis of a few values, if curves would otherwise look alike."""
    if isinstance(source, Sweep) and len(set(colours)) < len(runs):
        for axis, places in settings.places(source).items():
            pairs = set(zip(colours, places[runs], strict=True))
            is_short = len(set(places[runs])) <= len(common.DASHES)
            if axis not in settings.repeats(source) and is_short and len(pairs) > len(set(colours)):
                return common.dashes(source, runs, [axis])
    return ["-"] * len(runs), {}


def _in_view(series: list[np.ndarray], sign: int) -> np.ndarray:
    """The values of the runs that improved, so that one explosion does not flatten the rest."""
    improved = [values for values in series if sign * values[-1] <= sign * values[0]]
    starts = np.array([values[0] for values in series])
    shown = np.concatenate([starts, *improved] if improved else series)
    return np.minimum(shown, 100 * np.nanmax(starts)) if improved and sign > 0 and np.nanmax(starts) > 0 else shown
