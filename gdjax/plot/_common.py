"""What the pictures share."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from gdjax._descent.history import History
from gdjax._results import analysis
from gdjax._results.messages import settings
from gdjax._results.result import Result
from gdjax._results.runs import Sweep

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType, LineStyleType


def library(name: str) -> ModuleType:
    """A module of matplotlib, imported only when a picture is drawn."""
    return analysis.extra(f"matplotlib.{name}", "plot")


def axes(ax: Axes | None) -> Axes:
    return ax or library("pyplot").subplots(figsize=(6.4, 4.2), layout="constrained")[1]


def plain(text: str) -> str:
    """A user's label, which matplotlib must not read as mathematics."""
    return text.replace("$", r"\$")


def legend(ax: Axes, entries: dict[str, Artist], beside: bool = False, title: str | None = None) -> None:
    """Given explicitly, so that a label may begin with an underscore."""
    handles, labels = list(entries.values()), list(map(plain, entries))
    if entries and beside:
        ax.legend(
            handles, labels, title=title, fontsize="small", loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False
        )
    elif entries:
        ax.legend(handles, labels, title=title, fontsize="small", framealpha=0.9)


def scale_for(values: np.ndarray, ratio: float) -> str:
    """Logarithmic if the values are positive and span more than `ratio`."""
    values = values[np.isfinite(values)]
    return "log" if values.size and values.min() > 0 and values.max() > ratio * values.min() else "linear"


def recorded_runs(source: Result | Sweep, most: int, needs: str) -> list[Result]:
    """At most `most` runs, spread over the grid."""
    if source.curves is None:
        raise ValueError(f"This plot needs a history: run with {needs}.")
    if isinstance(source, Result):
        return [source]
    size = source.cause.size
    lanes = np.arange(size)
    if size > most:  # At random, since even steps could fall in with the grid's own period.
        lanes = np.sort(np.random.default_rng(0).choice(size, most, replace=False))
    return [source[np.unravel_index(lane, source.shape)] for lane in lanes]


def history(run: Result) -> History:
    """The history of one of `recorded_runs`."""
    assert run.history is not None
    return run.history


def colour_runs(ax: Axes, source: Result | Sweep, runs: list[Result]) -> tuple[list[ColorType], dict[str, Artist]]:
    """A colour for each run, and the legend's entries. Many rates get a colour bar instead."""
    if isinstance(source, Result):
        return ["C0"], {}
    names = analysis.rate_axes(source) or [name for name in source.axes if name not in analysis.repeat_axes(source)]
    name = (names or list(source.axes))[0]
    at = list(source.axes).index(name)
    is_labelled = analysis.is_labels(source.axes[name])
    labels = [
        run.setting[name] if is_labelled else settings({name: run.setting[name]}, [run.index[at]]) for run in runs
    ]
    distinct = list(dict.fromkeys(labels))
    if len(distinct) > 6 and analysis.is_numeric(values := source.axes[name]):
        colors = library("colors")
        norm = (colors.LogNorm if scale_for(values, 10) == "log" else colors.Normalize)(values.min(), values.max())
        shades = library("cm").ScalarMappable(norm, "viridis")
        ax.figure.colorbar(shades, ax=ax, label=plain(name))
        return [shades.to_rgba(float(run.setting[name])) for run in runs], {}
    colours = {label: f"C{index % 10}" for index, label in enumerate(distinct)}
    entries = {label: line(colour) for label, colour in colours.items()} if len(distinct) <= 10 else {}
    return [colours[label] for label in labels], entries


def line(colour: ColorType, style: LineStyleType = "-") -> Artist:
    """A sample for a legend."""
    return library("lines").Line2D([], [], color=colour, linestyle=style)
