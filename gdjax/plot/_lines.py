"""Loss against step."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gdjax._descent.history import named_metrics
from gdjax._descent.status import Status
from gdjax._results import analysis
from gdjax._results.result import Result
from gdjax._results.runs import Sweep
from gdjax.plot import _common as common

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import LineStyleType

_MOST_CURVES = 300
_STYLES: list[LineStyleType] = ["-", "--", "-.", (0, (5, 1, 1, 1, 1, 1))]


def curves(source: Result | Sweep, y: str | None = None, *, ax: Axes | None = None) -> Axes:
    """`y` against step: `"loss"`, `"grad_norm"` or a metric; by default the call's `monitor`. Coloured by rate.

    Diverged runs are dotted, and leave through the edge. Of a large sweep, 300 runs are drawn.
    """
    runs = common.recorded_runs(source, _MOST_CURVES, "record=True")
    y = y or source.monitor or "loss"
    flipped = y.startswith("-") or source.monitor == f"-{y}" or (source.maximized and y == "loss")
    y = y.removeprefix("-")
    series = [_series(run, y) for run in runs]
    ax = common.axes(ax)
    colours, entries = common.colour_runs(ax, source, runs)
    axes = source.axes if isinstance(source, Sweep) and analysis.rate_axes(source) else {}
    styled = [(name, list(values)) for name, values in axes.items() if analysis.is_labels(values)]
    for run, (steps, values), colour in zip(runs, series, colours, strict=True):
        style = _STYLES[0]
        for name, labels in styled[:1]:
            style = _STYLES[labels.index(label := str(run.setting[name])) % len(_STYLES)]
            entries[label] = common.line("0.3", style)
        if run.status == Status.DIVERGED:
            style, entries["diverged"] = ":", common.line("0.3", ":")
        width = 1.6 if len(runs) <= 12 else 1.0 if len(runs) <= 60 else 0.6
        ax.plot(steps, values, color=colour, linestyle=style, linewidth=width, marker="o" if len(steps) == 1 else "")
    _frame(ax, [values for _, values in series], flipped)
    ax.set(xlabel="step", ylabel=common.plain(y), xlim=(0, max(max(steps[-1] for steps, _ in series), 1)))
    common.legend(ax, entries)
    return ax


def _series(run: Result, y: str) -> tuple[np.ndarray, np.ndarray]:
    history = common.history(run)
    choices = {"loss": history.loss, "grad_norm": history.grad_norm} | named_metrics(history.metrics)
    choices = {name: values for name, values in choices.items() if getattr(values, "ndim", 0) == 1}
    if y not in choices:
        raise ValueError(f"y must be one of {list(choices)}, not {y!r}.")
    is_row = np.asarray(history.step) >= 0
    return np.asarray(history.step)[is_row], np.asarray(choices[y], float)[is_row]


def _frame(ax: Axes, series: list[np.ndarray], flipped: bool) -> None:
    """Fit the view to the runs that improved, so that one explosion does not flatten the rest."""
    sign = -1 if flipped else 1
    improved = [values for values in series if sign * values[-1] <= sign * values[0]]
    shown = np.concatenate([values[:1] for values in series] + improved) if improved else np.concatenate(series)
    shown = shown[np.isfinite(shown)]
    if not shown.size or shown.min() == shown.max():
        return
    if shown.min() >= 0 and common.scale_for(shown[shown > 0], 20) == "log":
        ax.set_yscale("log", nonpositive="clip")
        start = np.nanmax([values[0] for values in series])
        high = min(shown.max(), 100 * start) if improved and not flipped and start > 0 else shown.max()
        low = shown[shown > 0].min()
        margin = (np.log(high) - np.log(low)) * 0.06
        ax.set_ylim(low / np.exp(margin / 2), high * np.exp(2 * margin))
    else:
        margin = np.ptp(shown) * 0.08
        ax.set_ylim(shown.min() - margin, shown.max() + margin)
