"""What the pictures share."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from gdjax._inputs.axes import is_labels, is_scalars
from gdjax._results import analysis, picking, settings
from gdjax._results.outcome import Row
from gdjax._results.result import Result
from gdjax._results.runs import Sweep
from gdjax._solver.history import History

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.typing import ColorType, LineStyleType

DASHES: list[LineStyleType] = ["-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (9, 2)), (0, (2, 3))]
_NOTE = "gdjax note"  # This marks the legend's entries that explain a symbol, which come after those of the data.


def library(name: str) -> ModuleType:
    """A module of matplotlib, imported only when a picture is drawn."""
    return analysis.extra(f"matplotlib.{name}", "plot")


def axes(ax: Axes | None) -> Axes:
    return ax or library("pyplot").subplots(figsize=(7.2, 4.2), layout="constrained")[1]


def plain(text: str) -> str:
    """A user's label, which matplotlib must not read as mathematics."""
    return text.replace("$", r"\$")


def legend(ax: Axes, entries: dict[str, Artist], notes: Mapping[str, Artist], title: str | None = None) -> None:
    """Beside the Axes, after what the legend held. Labels are given explicitly, so that one may begin with `_`."""
    handles, labels = ax.get_legend_handles_labels()
    data = dict(zip(labels, handles, strict=True))
    symbols: dict[str, Artist] = {}
    if earlier := ax.get_legend():
        title = title or earlier.get_title().get_text()
        for text, handle in zip(earlier.get_texts(), earlier.legend_handles, strict=True):
            (symbols if text.get_gid() == _NOTE else data)[text.get_text()] = handle  # type: ignore[assignment]
    data |= {plain(text): handle for text, handle in entries.items()}
    if every := data | symbols | {plain(text): handle for text, handle in notes.items()}:
        made = ax.legend(
            every.values(),
            every,
            title=title,
            fontsize="small",
            title_fontsize="small",
            loc="upper left",
            bbox_to_anchor=(1.01, 1),
            frameon=False,
            alignment="left",
        )
        for text in made.get_texts()[len(data) :]:
            text.set_gid(_NOTE)


class Frame:
    """The vertical view, which keeps in sight whatever the Axes showed when this was made."""

    def __init__(self, ax: Axes) -> None:
        is_used = any(other.has_data() for other in ax.get_shared_y_axes().get_siblings(ax))
        self._ax, self._earlier = ax, np.array(ax.get_ylim() if is_used else ())

    def fit(self, values: np.ndarray, top: float = 0.08, ratio: float = 20) -> None:
        """The scale is logarithmic if the values span more than `ratio`."""
        ax, values = self._ax, values[np.isfinite(values)]
        is_log = ax.get_yscale() == "log" if self._earlier.size else scale_for(values[values != 0], ratio) == "log"
        if is_log:
            ax.set_yscale("log", nonpositive="clip")
            values = values[values > 0]
        if values.size and np.ptp(ends := np.r_[values, self._earlier]):
            scale = ax.yaxis.get_transform()
            (low, high), span = scale.transform(np.array([values.min(), values.max()])), np.ptp(scale.transform(ends))
            limits = np.r_[scale.inverted().transform(np.array([low - 0.05 * span, high + top * span])), self._earlier]
            ax.set_ylim(limits.min(), limits.max())


def scale_for(values: np.ndarray, ratio: float) -> str:
    """Logarithmic if the values are positive and span more than `ratio`."""
    values = values[np.isfinite(values)]
    return "log" if values.size and values.min() > 0 and values.max() > ratio * values.min() else "linear"


def short_labels(source: Sweep, runs: Sequence[int], axes: list[str], names: bool = False) -> tuple[str, list[str]]:
    """A legend's title with the settings on `axes`, and each run's values. With `names`, numbers are named too."""
    shown = settings.shown(source, axes)

    def text(run: int) -> str:
        place = settings.place_of(source, run)
        own = {name: (source.settings[axis][name], place[axis]) for name, axis in shown.items() if axis in place}
        return ", ".join(f"{name} " * (names and not is_labels(x[0])) + short(*x) for name, x in own.items())

    def short(values: np.ndarray, at: int) -> str:
        if is_scalars(values):
            is_distinct = values.dtype.kind == "f" and len({f"{v:.3g}" for v in values[:99]}) == len(set(values[:99]))
            return f"{values[at]:.3g}" if is_distinct else f"{values[at]:g}"
        return values[at] if is_labels(values) else f"#{at}"

    return plain(", ".join(shown)), list(map(text, runs))


def colours(source: Sweep, runs: Sequence[int], axes: list[str], earlier: int = 0) -> list[ColorType]:
    """One for each of `runs`. They go from dark to light along one axis of numbers, unless there are earlier lines."""
    if len(axes) != 1 or earlier or len(runs) < 2 or not is_scalars(source.settings[axes[0]][axes[0]]):
        return [f"C{(earlier + index) % 10}" for index in range(len(runs))]
    ranks = settings.column(source, axes[0])[list(runs)].argsort().argsort()
    return list(map(tuple, library("pyplot").get_cmap("viridis")(0.85 * ranks / ranks.max())))


def dashes(source: Sweep, runs: Sequence[int], axes: list[str]) -> tuple[list[LineStyleType], dict[str, Artist]]:
    """A line style for each of `runs` by its settings on `axes`, and the legend's entries."""
    _, labels = short_labels(source, runs, axes, names=True)  # Optimizers may differ in the settings that they have.
    styles = dict(zip(dict.fromkeys(labels), itertools.cycle(DASHES), strict=False))
    return [styles[label] for label in labels], {label: line("0.35", styles[label]) for label in styles if label}


def colour_bar(ax: Axes, name: str, values: np.ndarray) -> ScalarMappable:
    colors, values = library("colors"), values[np.isfinite(values)]
    norm = (colors.LogNorm if scale_for(values, 10) == "log" else colors.Normalize)(values.min(), values.max())
    shades = library("cm").ScalarMappable(norm, "viridis")
    ax.figure.colorbar(shades, ax=ax, label=plain(name))
    return shades


def colour_runs(
    ax: Axes, source: Result | Sweep, runs: Sequence[int]
) -> tuple[list[ColorType], dict[str, Artist], str | None]:
    """A colour for each run by its rate, or else its first setting; the legend's entries; and its title."""
    if isinstance(source, Result):
        return ["C0"], {}, None
    places, shown, repeats = settings.places(source), settings.shown(source), settings.repeats(source)
    counts = {name: len(set(places[axis][runs])) for name, axis in shown.items()}
    rates = [name for name in settings.rates(source) if len(settings.shown(source, [shown[name]])) == 1]
    # Labels that tell as many runs apart as the rates do say more.
    labelled = [name for name in shown if is_labels(settings.values_of(source, name))]
    preferred = [name for name in labelled if counts[name] >= max(map(counts.__getitem__, rates), default=0)] or rates
    name = min(shown, key=lambda n: (counts[n] == 1, shown[n] in repeats, n not in preferred))
    _, firsts, which = np.unique(places[shown[name]][runs], return_index=True, return_inverse=True)
    if len(firsts) > 8 and is_scalars(settings.values_of(source, name)):
        values = settings.column(source, name)
        return list(map(tuple, colour_bar(ax, name, values).to_rgba(values[runs]))), {}, None
    examples = [runs[first] for first in firsts]
    shades, (title, labels) = (
        colours(source, examples, [shown[name]], len(ax.lines)),
        short_labels(source, examples, [shown[name]]),
    )
    entries = dict(zip(labels, map(line, shades), strict=True)) if len(firsts) <= 10 else {}
    return [shades[at] for at in which], entries, title if entries else None


def sample(source: Result | Sweep, count: int, most: int, needs: str) -> list[int]:
    """At most `most` numbers below `count`. They are random, since even steps could fall in with the grid's period."""
    if source.curves is None:
        raise ValueError(f"This plot needs a history: run with {needs}.")
    return sorted(np.random.default_rng(0).choice(count, min(most, count), replace=False).tolist())


def run_of(source: Result | Sweep, number: int) -> tuple[Row, History]:
    run = picking.numbered(source, number) if isinstance(source, Sweep) else source
    assert run.history is not None
    return run, run.history


def star(ax: Axes, x: np.ndarray, y: np.ndarray, fills: Sequence[ColorType]) -> Artist:
    return ax.scatter(x, y, 190, color=fills, marker="*", edgecolor="black", linewidth=0.7, zorder=5, clip_on=False)


def line(colour: ColorType, style: LineStyleType = "-") -> Artist:
    return library("lines").Line2D([], [], color=colour, linestyle=style)


def marker(shape: str, size: float = 6) -> Artist:
    return library("lines").Line2D([], [], color="0.35", linestyle="", marker=shape, markersize=size)


def band() -> Artist:
    return library("patches").Patch(color="0.35", alpha=0.25, linewidth=0)


def band_label(sizes: np.ndarray, repeats: list[str]) -> str:
    count = f"{sizes.max()}" if sizes.min() == sizes.max() else f"up to {sizes.max()}"
    noun = repeats[0].removesuffix("s") if len(repeats) == 1 and repeats[0].isalpha() else "run"
    return f"median and range\nof {count} {noun}s"
