"""A sweep for pandas and for xarray."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from gdjax._inputs.axes import is_plain
from gdjax._results import analysis, curves, settings
from gdjax._results.outcome import Table
from gdjax._results.ragged import Ragged
from gdjax._solver.history import named_curves, named_metrics
from gdjax._solver.status import Cause, Status
from gdjax._tracing.trees import is_array, is_key, widened

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import Dataset


def to_pandas(runs: Table) -> "DataFrame":
    pandas, results, columns, places = analysis.extra("pandas", "pandas"), _results(runs), {}, settings.places(runs)
    for name, column in {"params": runs.columns.params, "aux": runs.aux}.items():
        if not isinstance(column, Ragged):
            results |= _columns(name, column, len(runs.shape))
    for axis, members in runs.settings.items():
        for name, values in members.items():
            title, at = f"{name}_axis" if name in results else name, places[axis]
            if name == axis or is_plain(values):
                columns[title] = settings.column(runs, name)
            if not is_plain(values):  # Short vectors get a column for each number.
                for key, numbers in _columns(title, values, 1).items():
                    columns[key] = numbers[at] if at.min() >= 0 else np.where(at >= 0, numbers[at], np.nan)
    return pandas.DataFrame(columns | results)


def to_xarray(runs: Table) -> "Dataset":
    xarray, results = analysis.extra("xarray", "xarray"), _results(runs)

    def title(name: str) -> str:
        return f"{name}_axis" if name in (*results, "step") else name

    dims, coords = tuple(map(title, runs.axes)), {}
    for axis, members in runs.settings.items():
        for name in (name for name, values in members.items() if name == axis or is_plain(values)):
            column = settings.column(runs, name).reshape(runs.shape)
            line = column if runs.places else column[tuple(slice(None) if other == axis else 0 for other in runs.axes)]
            coords[title(name)] = dims if runs.places else (title(axis),) * (axis in runs.axes), line
    variables = {name: (dims, values.reshape(runs.shape)) for name, values in results.items()}
    if (history := runs.history) is not None:
        steps = np.asarray(history.step)
        # A run's last row is off the stride, and to give each such step a column could take the square of the memory.
        grid = np.union1d(steps[..., :-1][steps[..., 1:] >= 0], [steps.max()]).astype(steps.dtype)
        is_kept, coords["step"] = np.isin(steps, grid), (("step",), grid)
        for name, values in named_curves(history).items():
            if values.shape == steps.shape:
                curve = np.full((*runs.shape, len(grid)), np.nan, np.result_type(widened(values.dtype), np.float32))
                curve[*np.nonzero(is_kept)[:-1], np.searchsorted(grid, steps[is_kept])] = np.asarray(values)[is_kept]
                variables[f"{name}_curve"] = (*dims, "step"), curve
    return xarray.Dataset(variables, coords)


def _results(runs: Table) -> dict[str, np.ndarray]:
    results = {name: np.ravel(getattr(runs, name)) for name in ("loss", "grad_norm", "steps", "converged")}
    results["status"] = np.array([status.name for status in Status], object)[np.ravel(runs.status)]
    if np.any(is_short := np.ravel(runs.cause) == Cause.SHORT):
        results["is_short"] = is_short
    for name, metric in named_metrics(runs.metrics).items():
        results |= _columns(name, metric, len(runs.shape))
    if runs.curves is not None and (ends := curves.ends(runs.curves, runs.lanes)).logs:
        for name, values in named_curves(ends._replace(metrics=runs.metrics)).items():
            results |= {} if name in results else _columns(name, values, len(runs.shape))
    return {name: values.astype(widened(values.dtype), copy=False) for name, values in results.items()}


def _columns(name: str, tree: object, depth: int, most: int = 8) -> dict[str, np.ndarray]:
    """A column for each number in `tree`, whose first `depth` axes count the rows; none if they are too many."""
    leaves = [(path, leaf) for path, leaf in jax.tree.leaves_with_path(tree) if is_array(leaf) and not is_key(leaf)]
    if sum(np.prod(leaf.shape[depth:]) for _, leaf in leaves) > most:
        leaves = [(path, leaf) for path, leaf in leaves if name == "aux" and leaf.ndim == depth]
    return {
        ".".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in path), *map(str, at)]): np.ravel(
            leaf[..., *at]
        )
        for path, leaf in leaves
        for at in np.ndindex(leaf.shape[depth:])
    }
