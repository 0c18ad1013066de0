"""The trials of a search for several settings."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gdjax._results import analysis, settings
from gdjax._results.runs import Sweep
from gdjax._solver.status import Cause
from gdjax.plot import _common as common

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def against_each(runs: Sweep, y: str, names: list[str], ax: Axes | None) -> Axes:
    """A panel for each setting, on one scale. Returns the first. A given Axes is divided up."""
    if ax is None:
        figure = common.library("pyplot").figure(figsize=(2 + 3 * len(names), 3.6), layout="constrained")
        panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    elif len(names) > 1 and (place := ax.get_subplotspec()):
        panels = place.subgridspec(1, len(names)).subplots(sharey=True, squeeze=False)[0]
        ax.remove()
    else:
        panels = [ax]
    title, _, sign = ("steps", None, 1) if y == "steps" else analysis.measure(runs, y, "y")
    found = settings.medians(runs, analysis.costs(runs, y), settings.repeats(runs))
    trials, optimizers = found.typical, settings.optimizer_axes(runs)[:1]
    is_short, is_shown = np.ravel(runs.cause)[trials] == Cause.SHORT, np.isfinite(found.median)
    is_full = is_shown & ~is_short & (np.ravel(runs.cause)[trials] != Cause.PRUNED)
    owners, entries, frame = settings.groups(runs, optimizers)[trials], {}, common.Frame(panels[0])
    for owner in range(owners.max() + 1):
        colour, is_own = f"C{owner % 10}", owners == owner
        entries[common.short_labels(runs, trials[is_own][:1].tolist(), optimizers)[1][0]] = common.line(colour)
        winner = np.where(is_own & is_full, found.median, np.inf).argmin()
        for panel, name in zip(panels, names, strict=True):
            x, scores = settings.column(runs, name)[trials].astype(float), sign * found.median
            panel.scatter(x[is_own & is_short], scores[is_own & is_short], 14, "none", edgecolors=colour, alpha=0.6)
            panel.scatter(x[is_own & is_full], scores[is_own & is_full], 22, colour)
            lost = x[is_own & ~is_full & ~(is_short & is_shown)]
            panel.scatter(
                lost, np.full(len(lost), 0.975), 18, colour, marker="x", transform=panel.get_xaxis_transform()
            )
            if is_full[winner] and is_own[winner]:
                common.star(panel, x[[winner]], scores[[winner]], [colour])
    for panel, name in zip(panels, names, strict=True):
        _label(panel, name, settings.values_of(runs, name))
    if is_shown.any():  # The worst quarter of the trials would flatten the rest.
        frame.fit(sign * found.median[is_full | (found.median <= np.quantile(found.median[is_shown], 0.75))], ratio=4)
    panels[0].set_ylabel(f"final {common.plain(title)}")
    hollow = common.library("lines").Line2D(
        [], [], color="0.35", linestyle="", marker="o", markersize=4, fillstyle="none"
    )
    notes = {
        "full run": common.marker("o", 5),
        "short run": hollow,
        "failed": common.marker("x"),
        "best": common.marker("*", 11),
    }
    common.legend(panels[-1], entries if optimizers else {}, notes)
    return panels[0]


def _label(panel: Axes, name: str, values: np.ndarray) -> None:
    """Momenta and betas crowd towards 1, where a logit scale spreads them."""
    is_share = values.min() > 0.01 and 0.9 < values.max() < 1
    panel.set(xlabel=common.plain(name), xscale="logit" if is_share else common.scale_for(values, 7))
    if is_share:
        panel.xaxis.set(major_formatter="{x:g}", minor_formatter="")
