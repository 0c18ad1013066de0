"""The medians of scores within groups of runs."""

from typing import NamedTuple

import numpy as np


class Medians(NamedTuple):
    """Scores across repeats, with an entry for each setting of the other axes."""

    median: np.ndarray  # NaN where it would mix runs that were cut short at different steps.
    low: np.ndarray
    high: np.ndarray
    typical: np.ndarray  # The flat index of a run in the middle.
    sizes: np.ndarray
    group: np.ndarray  # The entry of each run.


def median_by_group(scores: np.ndarray, group: np.ndarray) -> Medians:
    sizes = np.bincount(group)
    order, first = np.lexsort((scores, group)) if sizes.max() > 1 else np.argsort(group), np.cumsum(sizes) - sizes
    below, above = order[first + (sizes - 1) // 2], order[first + sizes // 2]
    low, high = scores[order[first]], scores[order[first + sizes - 1]]
    return Medians(scores[below] / 2 + scores[above] / 2, low, high, above, sizes, group)
