"""Stopping rules. Combine them with `|` and `&`. In a sweep, any threshold may be an `over`."""

import math
from collections.abc import Callable

import jax
import numpy as np

from gdjax._inputs import checks
from gdjax._inputs.axes import Over
from gdjax._solver import criteria
from gdjax._solver.rules import Check, Point, Rule
from gdjax._tracing.types import Numeric

__all__ = [
    "Check",
    "Point",
    "Rule",
    "at_minimum",
    "grad_norm",
    "loss_above",
    "loss_below",
    "loss_delta",
    "no_improvement",
    "param_delta",
    "when",
]


def at_minimum(rtol: Numeric | Over | None = None) -> Rule:
    """Converged at a local minimum, whatever the units of the loss and of each parameter. This is the default rule.

    Args:
        rtol: How far each parameter may be from the minimum, relative to its size. By default a run goes on to 1e-4
            in float32 and 1e-7 in float64, and one that can get no nearer has converged within 50 times that.
    """
    return criteria.AtMinimum(None if rtol is None else checks.real("rtol", rtol))


def grad_norm(tol: Numeric | Over, *, rtol: Numeric | Over = 0, ord: float = 2) -> Rule:
    """Converged when the gradient's norm is at most `tol + rtol * the start's norm`. `ord` is 1, 2 or inf."""
    if ord not in (1, 2, math.inf):
        raise ValueError(f"ord must be 1, 2 or inf, not {ord!r}.")
    relative = None if isinstance(rtol, int | float) and rtol == 0 else checks.real("rtol", rtol)
    return criteria.GradNorm(checks.real("tol", tol), relative, ord)


def loss_delta(tol: Numeric | Over, *, rtol: Numeric | Over = 0, patience: int | Over = 1) -> Rule:
    """Fires when the loss changes by at most `tol + rtol * abs(loss)`, `patience` steps in a row."""
    return criteria.LossDelta(checks.real("tol", tol), checks.real("rtol", rtol), _patience(patience))


def param_delta(tol: Numeric | Over, *, rtol: Numeric | Over = 0, patience: int | Over = 1) -> Rule:
    """Fires when a step is no longer than `tol + rtol * norm(params)`, `patience` steps in a row."""
    return criteria.ParamDelta(checks.real("tol", tol), checks.real("rtol", rtol), _patience(patience))


def no_improvement(patience: int | Over, *, min_delta: Numeric | Over = 0) -> Rule:
    """Fires when the best loss has not improved by more than `min_delta` for `patience` steps.

    With `monitor` it watches that metric, and `patience` counts its evaluations.
    """
    return criteria.NoImprovement(checks.real("min_delta", min_delta), checks.real("rtol", 0), _patience(patience))


def loss_below(target: Numeric | Over) -> Rule:
    """Converged when the loss is at most `target`. Under `maximize`, diverged when it falls below."""
    return criteria.LossLevel(checks.real("target", target, -math.inf, finite=False), side=1)


def loss_above(limit: Numeric | Over) -> Rule:
    """Diverged when the loss passes `limit`. Under `maximize`, converged when it reaches it."""
    return criteria.LossLevel(checks.real("limit", limit, -math.inf, finite=False), side=-1)


def when(predicate: Callable[[Point], jax.Array]) -> Rule:
    """Stopped when `predicate(point)` holds. The point has `step`, `params`, `loss`, `grad`, `aux` and `state`."""
    checks.function("predicate", predicate, "predicate(point)")
    return criteria.When(predicate)


def _patience(patience: int | Over) -> jax.Array:
    if not isinstance(patience, Over):
        return checks.as_leaf(np.int32(checks.count("patience", patience, minimum=1)))
    counts = [checks.count("patience", count, minimum=1) for count in np.asarray(patience.values)]
    return checks.as_leaf(Over(np.array(counts, np.int32), patience.name))
