"""Finding the scale of a rate that has no range, by brief probes a decade apart. A rate goes by its exponent of ten."""

import math
from typing import NamedTuple

_LIMIT = 36  # Rates beyond this exponent do not fit float32.


class Probe(NamedTuple):
    loss: float  # Infinite if it diverged.
    has_improved: bool  # On its start.


def next_probes(tried: dict[float, Probe], guess: float, count: int, rtol: float) -> list[float]:
    """Go on until the best probe has a worse one on each side.

    Probes that score alike may have been too slow to move, or have overshot and come back, as in a box. Then the search
    widens both ways.
    """
    if not tried:
        return [guess + step - count // 2 for step in range(count)]
    low, high, tied = min(tried), max(tried), _tied_for_best(tried, rtol)
    below = [low - 1 - step for step in range(count)] if low - count > -_LIMIT else []
    above = [high + 1 + step for step in range(count)] if high + count < _LIMIT else []
    if not tied:
        return below
    if len(tied) == len(tried):
        return (below or above) if high - guess > 2 * (guess - low) else (above or below)
    if tied == [low] or not (tried[tied[0]].has_improved or low in tied):
        return below
    return above if tied == [high] else []


def best(tried: dict[float, Probe], guess: float, rtol: float) -> float:
    """Of probes that tie, the one next to those that differ."""
    tied = _tied_for_best(tried, rtol)
    if len(tied) in (0, len(tried)):
        return guess
    return tied[-1] if tied[0] == min(tried) else tied[0]


def _tied_for_best(tried: dict[float, Probe], rtol: float) -> list[float]:
    lowest = min((probe.loss for probe in tried.values()), default=math.inf)
    return sorted(x for x in tried if lowest < math.inf and math.isclose(tried[x].loss, lowest, rel_tol=rtol))
