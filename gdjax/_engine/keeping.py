"""`keep_params`: of the runs that have ended, only the best keep their parameters."""

import numpy as np

from gdjax._build.job import Job
from gdjax._engine.part import Part
from gdjax._results.medians import median_by_group
from gdjax._solver.report import Report
from gdjax._solver.status import HAS_FAILED, Cause


def only_best(job: Job, parts: list[Part], count: int) -> list[Part]:
    """A setting is ranked once all its seeds have ended, by their median. Those that lost an earlier cut come last."""
    every = np.arange(job.grid.size)
    scores, reach, has_ended = np.full(len(every), np.inf), np.full(len(every), np.inf), np.zeros(len(every), bool)
    for part in parts:
        if part.report is not None:
            scores[part.lanes], has_ended[part.lanes] = _scores(job, part.report), ~part.is_live(job.max_steps)
            reach[part.lanes] = np.where(part.cause == Cause.PRUNED, part.step, np.inf)
    settings = np.unique(job.grid.without_seeds(every), return_inverse=True)[1]
    medians, reaches = (median_by_group(values, settings) for values in (scores, reach))
    ranked = np.flatnonzero(np.bincount(settings, ~has_ended) == 0)
    order = np.lexsort((medians.median[ranked], -reaches.low[ranked], np.isinf(medians.median[ranked])))
    loses = np.isin(settings, ranked[order[count:]])

    trimmed = []
    for part in parts:
        is_dropped = loses[part.lanes] & part.has_params
        trimmed += part.only(~is_dropped) + part.without_params().only(is_dropped)
    return trimmed


def _scores(job: Job, report: Report) -> np.ndarray:
    """Lower is better, as in `Sweep.best`."""
    recorder = job.problem.recorder
    if recorder and recorder.monitor and report.metrics:
        place, sign = recorder.monitor
        scores = sign * np.asarray(report.metrics[place]).astype(float).reshape(-1)
    else:
        scores = job.problem.objective.sign * np.asarray(report.loss).astype(float)
    return np.where(HAS_FAILED[report.cause] | np.isnan(scores), np.inf, scores)
