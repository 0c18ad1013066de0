"""Questions about a whole sweep, answered with NumPy."""

import importlib
from types import ModuleType

import jax
import numpy as np

from gdjax._inputs import checks
from gdjax._results import settings
from gdjax._results.medians import Medians
from gdjax._results.outcome import Outcome, Table
from gdjax._results.ragged import Ragged
from gdjax._solver.history import find_metric
from gdjax._solver.status import WAS_DROPPED
from gdjax._tracing.trees import is_array, is_key


def extra(module: str, name: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.split(".")[0]
        raise ImportError(f"This needs {package}, gdjax's [{name}] extra: pip install {package}") from error


def measure(runs: Outcome, by: str | None = None, argument: str = "by") -> tuple[str, np.ndarray, int]:
    """The name and the values of the loss or of a metric, and the sign that makes lower better."""
    by = by or runs.goal.monitor or "loss"
    if by == "loss":
        return by, np.asarray(runs.loss).astype(float), runs.sign
    if runs.metrics is None:
        raise ValueError(f"{argument} must be 'loss' or 'steps', not {by!r}: these runs recorded no metrics.")
    by = runs.goal.monitor if runs.goal.monitor == f"-{by}" else by  # The call has said which way is better.
    values, sign = find_metric(argument, by, runs.metrics, lambda leaf: np.size(leaf) == np.size(runs.cause))
    return by.removeprefix("-"), np.asarray(values).astype(float).reshape(runs.shape), sign


def scores(runs: Outcome, by: str | None = None) -> np.ndarray:
    """The values of `measure`, signed so that lower is better, and infinite for the runs that failed."""
    _, values, sign = measure(runs, by)
    return np.where(runs.failed | np.isnan(values), np.inf, sign * values)


def without_pruned(runs: Table, scores: np.ndarray) -> np.ndarray:
    """`scores`, but infinite for the runs that lost a cut which another run outlasted. Only the rest may win."""
    reach = np.where(WAS_DROPPED[runs.cause], runs.steps, np.inf).reshape(scores.shape)
    return np.where(reach < reach.max(where=scores < np.inf, initial=0), np.inf, scores)


def winners(runs: Table, scores: np.ndarray, across: list[str], per: list[str]) -> np.ndarray:
    """For each place on the axes `per`, the runs of the setting with the best median `across` others."""
    parts, scores, chosen = settings.groups(runs, per), np.where(np.isnan(scores), np.inf, scores).ravel(), []
    for part in range(parts.max() + 1):
        found = settings.medians(runs, without_pruned(runs, np.where(parts == part, scores, np.inf)), across)
        if (found.median < np.inf).any():
            chosen.append(np.flatnonzero(found.group == np.nanargmin(found.median)))
    return np.concatenate([np.zeros(0, int), *chosen])


def far_worse(runs: Table) -> np.ndarray:
    """The runs that converged at a far worse loss than another run on the same problem reached, as dead networks do."""

    def is_problem(axis: str) -> bool:
        return (axis, "args") in runs.roles or ((axis, "concat") in runs.roles and axis != "optimizer")

    losses, sign = scores(runs, "loss"), runs.sign
    problem = settings.groups(runs, filter(is_problem, runs.settings))
    lowest = np.full(problem.max() + 1, np.inf)
    np.minimum.at(lowest, problem, losses.ravel())
    best, start = lowest[problem].reshape(runs.shape), sign * np.asarray(runs.evidence.start_loss).astype(float)
    with np.errstate(invalid="ignore"):
        gap, gain = losses - best, np.maximum(start - best, 1e-3 * np.abs(best))
        return runs.converged & ((gap > gain / 10) | ((gap > gain / 200) & (gap > 10 * best) & (best >= 0)))


def succeeded(runs: Table) -> np.ndarray:
    return runs.converged & ~far_worse(runs)


def costs(runs: Table, by: str | None) -> np.ndarray:
    """`scores`, which may also be the steps that a run took to succeed."""
    return np.where(succeeded(runs), runs.steps, np.inf) if by == "steps" else scores(runs, by)


def ties(runs: Table, found: Medians) -> np.ndarray:
    """The settings that converged to the best loss, but for rounding. A monitored metric has no such ties."""
    typical = found.typical[np.nanargmin(found.median)]
    gained = abs(float(np.ravel(runs.evidence.start_loss)[typical]) - float(np.ravel(runs.loss)[typical]))
    is_close = found.median <= np.nanmin(found.median) + 1e-4 * gained
    return is_close & np.ravel(runs.converged)[found.typical] & (runs.goal.monitor is None)


def as_rows(params: object, count: int) -> np.ndarray:
    """`count` sets of parameters as rows of real numbers."""
    leaves = [leaf for leaf in jax.tree.leaves(params) if is_array(leaf) and not is_key(leaf)]
    rows = [np.asarray(leaf).reshape(count, -1) for leaf in leaves if leaf.dtype not in (bool, np.uint32)]
    parts = [part for row in rows for part in ([row.real, row.imag] if row.dtype.kind == "c" else [row])]
    return np.hstack([part.astype(float) for part in parts])


def clusters(runs: Table, tol: float) -> list[np.ndarray]:
    """The converged lanes in groups, best first. Each group is the best lane left, and all within `tol` of it."""
    if isinstance(runs.params, Ragged):
        raise ValueError(
            "minima needs parameters of one shape, which all runs have kept: select a part of the sweep first."
        )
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
