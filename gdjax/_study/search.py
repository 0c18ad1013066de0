"""Which settings to try next. A setting is a point of the unit cube, and a lower score is better."""

from typing import NamedTuple

import numpy as np

from gdjax._study.gaussian_process import GaussianProcess

_SPREADS = 0.2, 0.06, 0.02, 0.006  # Some candidates lie at about these distances from the best point.
_CANDIDATES = 128
_SPACING = 4  # After n trials, the next is this over n squared away from them, so that the search cannot creep.
_REACH = 0.3  # A rate with no range may go this far beyond the best point.


class Trials(NamedTuple):
    points: np.ndarray
    is_short: np.ndarray
    scores: np.ndarray  # Infinite for a trial that failed, and NaN for a probe that did not.


def spread_out(size: int, count: int) -> np.ndarray:
    """The first points of a sequence that fills the cube evenly."""
    from scipy.stats import qmc

    return qmc.Halton(size, seed=0).random(count)


def propose(trials: Trials, count: int, is_short: bool, is_open: np.ndarray, boldness: float) -> np.ndarray:
    """The points with the lowest `mean - boldness * deviation`. Settings that are `is_open` may leave the cube.

    A failure rules out the points that are nearer to it than to any success. Towards a cliff, that is bisection.
    """
    from scipy.spatial import KDTree

    random, has_failed = np.random.default_rng(len(trials.scores)), trials.scores == np.inf
    if not (is_scored := np.isfinite(trials.scores)).any():
        return _furthest(trials.points, random.random((_CANDIDATES, len(is_open))), count)
    model, known, is_own = _model(trials), trials.points[is_scored], trials.is_short == is_short
    leaders = known[np.argsort(model.predict(_at(known, is_short))[0], kind="stable")[:3]]
    anywhere, lengths = _candidates(leaders, is_open, random), model.kernel.lengths
    # A setting that lasts through a short run may still fail in a full one.
    is_sure = (is_own | has_failed) if (is_own & is_scored).any() else np.ones_like(is_own)
    best, chosen = trials.points[np.where(is_sure & is_scored, trials.scores, np.inf).argmin()], anywhere[:0]
    for turn in range(is_own.sum(), is_own.sum() + count):
        tried = np.vstack([trials.points[is_sure], chosen])
        candidates = _halfway(best[0], tried, anywhere) if len(is_open) == 1 and turn % 2 else anywhere
        is_allowed = ~has_failed[is_sure][KDTree(trials.points[is_sure] / lengths).query(candidates / lengths)[1]]
        is_new = KDTree(tried).query(candidates)[0] > _SPACING / len(is_own) ** 2
        mean, deviation = model.predict(_at(candidates, is_short))
        point = candidates[np.lexsort((boldness * deviation - mean, is_allowed, is_new))[-1:]]
        model, chosen = model.believing(_at(point, is_short)), np.vstack([chosen, point])
    return chosen


def _halfway(best: float, tried: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The middles of the two gaps beside the best point of a line. A smooth model only creeps up to a kink."""
    below = tried.max(where=tried < best - 1e-4, initial=candidates.min())
    above = tried.min(where=tried > best + 1e-4, initial=candidates.max())
    return best + 0.499 * (np.array([[below], [above]]) - best)


def _candidates(leaders: np.ndarray, is_open: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Points all over the cube, near the leaders, and like the first leader but for a few settings."""
    best, shape = leaders[0], (_CANDIDATES, len(is_open))
    low, high = np.minimum(0, (best - _REACH) * is_open), np.maximum(1, (best + _REACH) * is_open)
    anywhere = random.uniform(low, high, (3, *shape))
    near = [best + spread * random.normal(size=shape) for spread in _SPREADS]
    near += [leader + _SPREADS[0] / 2 * random.normal(size=shape) for leader in leaders]
    return np.vstack([*anywhere[:2], *near, np.where(random.random(shape) < 1 / 3, anywhere[2], best)]).clip(low, high)


def importance(trials: Trials) -> np.ndarray:
    """Each setting's share in how the predicted score varies over the cube."""
    size = trials.points.shape[1]
    if size == 1 or not np.isfinite(trials.scores).any():
        return np.full(size, 1 / size)
    model = _model(trials)
    first, second = np.random.default_rng(0).random((2, _CANDIDATES, size))
    usual = model.predict(_at(first, False))[0]
    changed = (
        model.predict(_at(np.where(is_changed, second, first), False))[0] for is_changed in np.eye(size, dtype=bool)
    )
    effects = np.array([np.mean((scores - usual) ** 2) for scores in changed]) + 1e-300
    return effects / effects.sum()


def _model(trials: Trials) -> GaussianProcess:
    """Scores may span decades, and the good ones matter most. So large gaps to the best count by their logarithm.

    With several settings a cliff is slanted, and to show where it runs, a failure counts as the worst score. With one,
    bisection finds the cliff, and a failure would only keep the search from the best scores, which lie beside it.
    """
    is_scored = np.isfinite(trials.scores)
    is_used = is_scored if trials.points.shape[1] == 1 else ~np.isnan(trials.scores)
    scores, is_short = np.minimum(trials.scores[is_used], trials.scores[is_scored].max()), trials.is_short[is_used]
    scores = np.log(scores) if scores.min() > 0 else scores
    # Short runs are judged among themselves. A full run that is worse than a short one is not good.
    gaps = scores - np.where(is_short, scores.min(where=is_short, initial=np.inf), scores.min())
    values = np.log1p(gaps / (np.quantile(gaps[gaps > 0], 0.9) / 2)) if gaps.any() else gaps
    return GaussianProcess(np.c_[trials.points[is_used], is_short], (values - values.mean()) / (values.std() or 1))


def _at(points: np.ndarray, is_short: bool) -> np.ndarray:
    return np.c_[points, np.full(len(points), is_short)]


def _furthest(tried: np.ndarray, candidates: np.ndarray, count: int) -> np.ndarray:
    from scipy.spatial import KDTree

    for _ in range(count):
        tried = np.vstack([tried, candidates[KDTree(tried).query(candidates)[0].argmax()]])
    return tried[-count:]
