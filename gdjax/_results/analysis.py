"""Questions about a whole sweep, answered with NumPy."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, TypeGuard, TypeVar, cast

import jax
import numpy as np

from gdjax._descent.history import find_metric, named_metrics
from gdjax._descent.status import Status
from gdjax._inputs import checks
from gdjax._results.result import Outcome
from gdjax._tracing.trees import is_array, is_key, map_arrays

if TYPE_CHECKING:
    from pandas import DataFrame

    from gdjax._results.runs import Sweep

T = TypeVar("T")


def extra(module: str, name: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.split(".")[0]
        raise ImportError(f"This needs {package}, gdjax's [{name}] extra: pip install {package}") from error


def is_labels(values: object) -> TypeGuard[list[str]]:
    return isinstance(values, list) and all(isinstance(label, str) for label in values)


def is_numeric(values: object) -> TypeGuard[np.ndarray]:
    """Whether an axis has one real number for each position."""
    return is_array(values) and not is_key(values) and values.ndim == 1 and values.dtype.kind in "fiu"


def along(values: T, at: int | np.integer | slice) -> T:
    """An axis's values at a position or a slice."""
    return cast(T, values[at]) if is_labels(values) else map_arrays(lambda leaf: leaf[at], values)


def measure(runs: Outcome, by: str | None = None, argument: str = "by") -> tuple[str, np.ndarray, int]:
    """The name and the values of the loss or of a metric, and the sign that makes lower better."""
    by = by or runs.monitor or "loss"
    if by == "loss":
        return by, np.asarray(runs.loss).astype(float), -1 if runs.maximized else 1
    if runs.metrics is None:
        raise ValueError(f"{argument} must be 'loss' or 'steps', not {by!r}: these runs recorded no metrics.")
    by = runs.monitor if runs.monitor == f"-{by}" else by  # The call has said which way is better.
    values, sign = find_metric(argument, by, runs.metrics, lambda leaf: np.size(leaf) == np.size(runs.cause))
    return by.removeprefix("-"), np.asarray(values).astype(float).reshape(runs.shape), sign


def scores(runs: Outcome, by: str | None = None) -> np.ndarray:
    """The values of `measure`, signed so that lower is better, and infinite for the runs that failed."""
    _, values, sign = measure(runs, by)
    return np.where(runs.failed | np.isnan(values), np.inf, sign * values)


def far_worse(runs: "Sweep") -> np.ndarray:
    """The runs that converged at a far worse loss than another run on the same data reached, as dead networks do."""
    losses, start = (
        scores(runs, "loss"),
        np.asarray(runs.evidence["start_loss"]).astype(float) * (-1 if runs.maximized else 1),
    )
    alike = tuple(i for i, name in enumerate(runs.axes) if (name, "args") not in runs.roles)
    best = np.fmin.reduce(losses, alike, keepdims=True)
    with np.errstate(invalid="ignore"):
        gap, gain = losses - best, np.maximum(start - best, 1e-3 * np.abs(best))
        return runs.converged & ((gap > gain / 10) | ((gap > gain / 200) & (gap > 10 * best) & (best >= 0)))


def succeeded(runs: "Sweep") -> np.ndarray:
    return runs.converged & ~far_worse(runs)


def rate_axes(runs: "Sweep") -> list[str]:
    """The axes that hold learning rates, whatever they are called."""
    return [name for name, role in runs.roles if role == "learning_rate" and name in runs.axes]


def repeat_axes(runs: "Sweep") -> list[str]:
    """The axes that repeat one experiment: starts, PRNG keys, and any that is called a seed."""
    return [
        name
        for name, values in runs.axes.items()
        if name not in rate_axes(runs)
        and ((name, "start") in runs.roles or "seed" in name.lower() or any(map(is_key, jax.tree.leaves(values))))
    ]


def across(runs: "Sweep", values: np.ndarray, kept: list[str], pooled: list[str]) -> np.ndarray:
    """Reshape values on the grid to (each `kept` axis, all other axes as one, the `pooled` axes as one)."""
    names = list(runs.axes)
    order = [names.index(name) for name in [*kept, *(n for n in names if n not in kept + pooled), *pooled]]
    sizes = dict(zip(names, runs.shape, strict=True))
    return np.transpose(values, order).reshape(*(sizes[n] for n in kept), -1, int(np.prod([sizes[n] for n in pooled])))


def other_settings(runs: "Sweep", left_out: list[str], index: int) -> dict[str, object]:
    """The setting at a flat `index` of the axes that `across` puts in the middle."""
    sizes = {name: size for name, size in zip(runs.axes, runs.shape, strict=True) if name not in left_out}
    places = np.unravel_index(index, tuple(sizes.values()))
    return {name: along(runs.axes[name], at) for name, at in zip(sizes, places, strict=True)}


def as_rows(params: object, count: int) -> np.ndarray:
    """`count` sets of parameters as rows of real numbers."""
    leaves = [leaf for leaf in jax.tree.leaves(params) if is_array(leaf) and not is_key(leaf)]
    rows = [np.asarray(leaf).reshape(count, -1) for leaf in leaves if leaf.dtype not in (bool, np.uint32)]
    parts = [part for row in rows for part in ([row.real, row.imag] if row.dtype.kind == "c" else [row])]
    return np.hstack([part.astype(float) for part in parts])


def clusters(runs: "Sweep", tol: float) -> list[np.ndarray]:
    """The converged lanes in groups, best first. Each group is the best lane left, and all within `tol` of it."""
    tol = float(checks.real("tol", tol))
    lanes = np.flatnonzero(runs.converged)
    lanes = lanes[np.argsort(scores(runs, "loss").ravel()[lanes], kind="stable")]
    rows = as_rows(runs.params, runs.cause.size)[lanes]
    # Along any one direction, neighbours are at most tol apart, so only a window of the sorted rows can hold them.
    direction = np.random.default_rng(0).normal(size=rows.shape[1])
    heights = rows @ (direction / np.linalg.norm(direction))
    order = np.argsort(heights)
    reach = tol + 1e-12 * np.abs(heights).max(initial=0)
    low, high = (
        np.searchsorted(heights[order], heights - reach),
        np.searchsorted(heights[order], heights + reach, "right"),
    )
    is_free, groups = np.ones(len(lanes), bool), []
    for leader in range(len(lanes)):
        if is_free[leader]:
            near = order[low[leader] : high[leader]]
            near = near[is_free[near]]
            near = np.sort(near[np.linalg.norm(rows[near] - rows[leader], axis=1) <= tol])
            is_free[near] = False
            groups.append(lanes[near])
    return groups


def table(runs: "Sweep") -> "DataFrame":
    pandas = extra("pandas", "pandas")
    names = [status.name for status in Status]
    results = {name: np.ravel(getattr(runs, name)) for name in ("loss", "grad_norm", "steps", "converged")}
    results["loss"] = results["loss"].astype(float) if results["loss"].itemsize < 4 else results["loss"]
    results["status"] = np.array(names, object)[runs.status.ravel()]
    for name, metric in named_metrics(runs.metrics).items():
        results |= _columns(name, metric, len(runs.shape))
    for name in ("params", "aux"):
        results |= _columns(name, getattr(runs, name), len(runs.shape))
    columns = {}
    for (name, values), at in zip(runs.axes.items(), np.indices(runs.shape).reshape(len(runs.shape), -1), strict=True):
        name = f"{name}_axis" if name in results else name
        if is_labels(values):
            columns[name] = np.array(values, object)[at]
        else:  # An axis of vectors or models goes by position.
            columns |= {name: at} | {key: column[at] for key, column in _columns(name, values, 1).items()}
    return pandas.DataFrame(columns | results)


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
