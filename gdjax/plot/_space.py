"""Pictures in the space of one or two parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._build.trace_objective import as_tuple, trace_objective
from gdjax._inputs.layout import lay_out
from gdjax._results import analysis, settings
from gdjax._results.result import Result
from gdjax._results.runs import Sweep
from gdjax._tracing.trees import as_real_vector
from gdjax.plot import _common as common

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PATHS = 64
_SAMPLES = 250  # Of the function, along each axis.
_PALETTE = ["#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#ee7733", "#009988", "#332288"]


def path(
    fun: Callable[..., object],
    source: Result | Sweep,
    *,
    args: object = (),
    has_aux: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """The way that runs took: over the contours of `fun` for two parameters, along its curve for one."""
    needs = "record=gdjax.Record(params=True)"
    numbers = common.sample(source, source.cause.size, _MOST_PATHS, needs)
    runs, histories = zip(*(common.run_of(source, number) for number in numbers), strict=True)
    if histories[0].params is None:
        raise ValueError(f"plot.path needs the parameters along the way: run with {needs}.")
    trails = [analysis.as_rows(h.params, len(h.step))[np.asarray(h.step) >= 0] for h in histories]
    if (size := trails[0].shape[1]) > 2:
        raise ValueError(f"plot.path draws one or two parameters, not {size}: try plot.curves.")
    losses = [np.asarray(h.loss, float)[: len(trail)] for h, trail in zip(histories, trails, strict=True)]
    sign = source.sign
    # A run that explodes is shown only as it leaves.
    seen = np.vstack([t if sign * f[-1] <= sign * f[0] else t[:3] for t, f in zip(trails, losses, strict=True)])
    seen = seen[np.isfinite(seen).all(axis=1)]
    margin = 0.15 * np.where(np.ptp(seen, axis=0) > 0, np.ptp(seen, axis=0), 1)
    ticks = np.linspace(seen.min(axis=0) - margin, seen.max(axis=0) + margin, _SAMPLES).T
    heights = _sample(fun, runs[0].params, args, has_aux, ticks)

    ax, notes = common.axes(ax), {}
    colours, entries, title = common.colour_runs(ax, source, numbers)
    if size == 1:
        ax.plot(ticks[0], heights, color="0.6", linewidth=2)
        ax.set(xlabel="parameter", ylabel="loss", xlim=ticks[0, [0, -1]], ylim=ax.get_ylim())
    else:
        levels = np.unique(np.nanquantile(heights, np.linspace(0, 1, 18)[1:-1] ** (2 if sign > 0 else 0.5)))
        ax.contour(*ticks, heights, levels, colors="0.72", linewidths=0.7, linestyles="solid")
        ax.set(xlabel="parameter 0", ylabel="parameter 1", xlim=ticks[0, [0, -1]], ylim=ticks[1, [0, -1]])
    for trail, loss, colour in zip(trails, losses, colours, strict=True):
        x, y = trail[:, 0], loss if size == 1 else trail[:, 1]
        ax.plot(x, y, color=colour, linewidth=1, marker="." if len(x) <= 200 else "", markersize=4)
        notes["start"] = ax.scatter(x[0], y[0], 40, "white", edgecolor="black", zorder=4)
        notes["end"] = ax.scatter(x[-1], y[-1], 40, "black", marker="X", linewidth=0, zorder=4)
    common.legend(ax, entries, notes, title)
    return ax


def _sample(fun: Callable[..., object], params: object, args: object, has_aux: bool, ticks: np.ndarray) -> np.ndarray:
    leaves, layout = lay_out(params)
    objective, _ = trace_objective(fun, leaves, layout, as_tuple(args), has_aux=has_aux)
    vector, unravel = as_real_vector(leaves)
    mesh = np.stack(np.meshgrid(*ticks), axis=-1).astype(vector.dtype)

    def height(point: jax.Array) -> jax.Array:
        return objective.evaluate_whole(unravel(point), objective.initial_state, jnp.int32(0)).loss

    heights = np.asarray(jax.lax.map(height, mesh.reshape(-1, len(ticks)), batch_size=_SAMPLES), float)
    return np.where(np.isfinite(heights), heights, np.nan).reshape(mesh.shape[:-1])


def basins(runs: Sweep, tol: float = 1e-3, *, ax: Axes | None = None) -> Axes:
    """Which minimum each two-dimensional start reached. `tol` is that of `Sweep.minima`."""
    places = settings.places(runs)
    names = [name for name in settings.shown(runs) if (name, "start") in runs.roles]
    names = sorted(names) if isinstance(runs.params, dict) else names  # The order of the parameters' leaves.
    starts = {
        name: settings.along(settings.values_of(runs, name), places[settings.axis_of(runs, name)]) for name in names
    }
    columns = [analysis.as_rows(values, runs.cause.size) for values in starts.values()]
    if sum(column.shape[1] for column in columns) != 2 or analysis.as_rows(runs.params, runs.cause.size).shape[1] != 2:
        raise ValueError(
            "plot.basins needs a sweep over starts of two parameters, such as over(points) of shape (n, 2)."
        )
    if others := [axis for axis, at in places.items() if axis not in names and np.ptp(at)]:
        raise ValueError(f"plot.basins shows one setting, but {others} vary: index the sweep first, as in runs[:, 0].")
    x, y = np.hstack(columns).T
    minima = runs.minima(tol)
    to_rgb = common.library("colors").to_rgb
    colours = np.full((*runs.shape, 3), 0.9)
    for index, minimum in enumerate(minima):
        colours[minimum.index] = to_rgb(_PALETTE[index % len(_PALETTE)])
    colours = colours.reshape(-1, 3)

    ax = common.axes(ax)
    (xs, column), (ys, row) = np.unique(x, return_inverse=True), np.unique(y, return_inverse=True)
    if len(xs) * len(ys) == len(x) and min(len(xs), len(ys)) > 1:
        image = np.ones((len(ys), len(xs), 3))
        image[row, column] = colours
        ax.pcolormesh(xs, ys, image, shading="nearest", rasterized=True)
    else:
        ax.scatter(x, y, np.clip(20_000 / len(x), 1, 30), colours, linewidth=0, rasterized=True)
    patch, entries = common.library("patches").Patch, {}
    for minimum, colour in zip(minima, _PALETTE, strict=False):
        point = analysis.as_rows(minimum.params, 1)[0]
        ax.scatter(point[0], point[1], 110, "white", marker="*", edgecolor="black", linewidth=0.7, zorder=3)
        entries[f"({point[0]:.4g}, {point[1]:.4g})"] = patch(color=colour)
    if not runs.converged.all():
        entries["did not converge"] = patch(color="0.9")
    ax.set(xlabel="start, parameter 0", ylabel="start, parameter 1")
    common.legend(ax, entries, {}, "minimum")
    return ax
