"""`between` marks a value for `tune` to find."""

import math
from typing import cast

import numpy as np

from gdjax._inputs import checks
from gdjax._inputs.axes import Between


def between(low: float, high: float) -> Between:
    """Inside `gdjax.tune`: a value to find, wherever a number may be swept.

    It is searched evenly in the logit if the range lies inside (0, 1), in the logarithm if it is positive, and
    otherwise as it is.

    Args:
        low: The least value to try.
        high: The greatest.
    """
    ends = [float(checks.real(name, end, minimum=-math.inf)) for name, end in {"low": low, "high": high}.items()]
    if not ends[0] < ends[1]:
        raise ValueError(f"between needs low < high, not {low} and {high}.")
    return Between(np.array(ends))


def value_at(share: np.ndarray, low: float, high: float) -> np.ndarray:
    first, last = _evened(np.array([low, high]), low, high)
    even = first + share * (last - first)
    return even if low <= 0 else np.exp(even) if high >= 1 else 1 / (1 + np.exp(-even))


def share_of(value: np.ndarray, low: float, high: float) -> np.ndarray:
    """The inverse of `value_at`."""
    first, last = _evened(np.array([low, high]), low, high)
    return cast(np.ndarray, (_evened(value, low, high) - first) / (last - first))


def _evened(value: np.ndarray, low: float, high: float) -> np.ndarray:
    return value if low <= 0 else np.log(value) if high >= 1 else np.log(value / (1 - value))
