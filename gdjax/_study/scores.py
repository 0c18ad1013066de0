"""What a search makes of its runs: one number for each trial, where lower is better."""

import numpy as np

from gdjax._results import analysis, settings
from gdjax._results.outcome import Table
from gdjax._solver.history import find_metric
from gdjax._solver.status import Cause
from gdjax._study.scale import Probe


def of_trials(runs: Table, axis: str, values: np.ndarray) -> np.ndarray:
    """Those that blew up are infinite. Of those that converged to the best loss, the quicker is the better."""
    has_failed = (runs.cause == Cause.PRUNED) | (_last_losses(runs) > _far_worse(_start_losses(runs)))
    scores = np.where(has_failed, np.inf, analysis.scores(runs))
    found = settings.medians(runs, scores, settings.seeds(runs))
    if (found.median < np.inf).any() and (is_tied := analysis.ties(runs, found)[found.group]).any():
        ranks = np.where(scores < np.inf, runs.steps.max() + 1.0 + np.unique(scores, return_inverse=True)[1], np.inf)
        scores = np.where(is_tied.reshape(runs.shape), runs.steps, ranks)
    return _by_trial(runs, scores, axis, values)


def of_probes(runs: Table, axis: str, values: np.ndarray) -> list[Probe]:
    start = np.median(_start_losses(runs))
    return [Probe(float(loss), bool(loss < start)) for loss in _by_trial(runs, _last_losses(runs), axis, values)]


def bar(runs: Table) -> float:
    """The score beyond which a run is hopeless."""
    start = _start_losses(runs)
    if runs.goal.monitor and runs.history is not None:
        curves, sign = find_metric("monitor", runs.goal.monitor, runs.history.metrics, lambda _: True)
        start = sign * np.asarray(curves, float).reshape(runs.cause.size, -1)[:, 0]
    return float(np.nan_to_num(_far_worse(np.median(start)), nan=np.inf, posinf=np.inf))


def _far_worse(start: np.ndarray) -> np.ndarray:
    """The start may have been judged on a lucky batch."""
    return start + np.abs(start) / 2


def _start_losses(runs: Table) -> np.ndarray:
    return runs.sign * np.asarray(runs.evidence.start_loss, float)


def _last_losses(runs: Table) -> np.ndarray:
    """Under `keep_best`, the loss of the result would hide that a run overshot."""
    return np.where(runs.failed, np.inf, runs.sign * np.asarray(runs.evidence.last_loss, float))


def _by_trial(runs: Table, scores: np.ndarray, axis: str, values: np.ndarray) -> np.ndarray:
    """The median across seeds, at the best of any other axes. A trial is known by its value on `axis`."""
    found, at = settings.medians(runs, scores, settings.seeds(runs)), settings.places(runs)[axis]
    lowest = np.full(at.max() + 1, np.inf)
    np.fmin.at(lowest, at[found.typical], found.median)
    return lowest[np.abs(settings.values_of(runs, axis)[None] - values[:, None]).argmin(axis=1)]
