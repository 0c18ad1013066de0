"""Which rates to try next. A rate goes by its exponent of ten, and a lower score is better."""

import itertools
import math

LIMIT = 36  # Rates beyond this exponent do not fit float32.
_STRIDE = 0.5  # The first step beyond the rates that were run in full.
_OFFSET = 0.1137  # This keeps the full runs off the rates of the probes.
_FINEST = 0.004  # Rates that are 1% apart need nothing between them.

Scores = dict[float, float]


def probes(tried: Scores, start: float, guess: float, count: int) -> list[float]:
    """Whole decades, until the best has no better one on either side. `start` is the score of a run that did not move.

    A probe that scores as the start may have been too slow to move, or have overshot and come back, as in a box. So
    while none has done better, the search widens both ways, but never upwards from a probe that did worse.
    """
    if not tried:
        return [guess + step - count // 2 for step in range(count)]
    best, low, high = best_probe(tried, start), min(tried), max(tried)
    below = [low - 1 - step for step in range(count)] if low - count > -LIMIT else []
    above = [high + 1 + step for step in range(count)] if high + count < LIMIT else []
    if best is not None:
        return below if best == low else above if best == high else []
    if tried[high] > start:
        return below
    return (below or above) if high - guess > 2 * (guess - low) else (above or below)


def best_probe(tried: Scores, start: float) -> float | None:
    """The smallest of the rates that did best, if they did better than the start."""
    return min((x for x in tried if tried[x] < start), key=lambda x: (tried[x], x), default=None)


def first_runs(probe: float, count: int) -> list[float]:
    """A short run favours a large rate, so the long ones begin somewhat below its best."""
    spacing = _STRIDE if count <= 4 else 3 / count
    return [probe + _OFFSET + spacing * (step - 0.75 * count + 0.5) for step in range(count)]


def refinements(tried: Scores, count: int) -> list[float]:
    """Split the widest gaps on the two sides of the best rate. Beyond the last rate, the gap grows with each step."""
    order, best = sorted(tried), min(tried, key=lambda x: (tried[x], x))
    at, reach = order.index(best), max(2 * _STRIDE, order[-1] - order[0]) * (1 if count <= 4 else 2)
    low, high = [best - reach, *order, best + reach][at : at + 3 : 2]
    # Below a rate that fails, the loss usually falls all the way to the edge.
    weights = 1.0, 3.0 if tried.get(high) == math.inf else 1.0
    if tried[best] == math.inf:
        weights = 1.0, 0.0
    shares = max(
        ((left, count - left) for left in range(count + 1)),
        key=lambda shares: (
            -max(w * gap / (n + 1) for w, gap, n in zip(weights, (best - low, high - best), shares, strict=True))
        ),
    )
    new = [
        best + (end - best) * (step + 1) / (n + 1)
        for end, n in zip((low, high), shares, strict=True)
        for step in range(n)
    ]
    is_fine = min(b - a for a, b in itertools.pairwise(sorted([best, *new]))) < _FINEST
    return [] if is_fine or max(map(abs, new)) > LIMIT else sorted(new)
