"""Ending poor runs early."""

import math
from dataclasses import dataclass

import numpy as np

from gdjax._inputs import checks
from gdjax._results.medians import median_by_group


@dataclass(frozen=True)
class Halving:
    """End the poorer runs of a sweep early, by successive halving.

    Args:
        first: The step of the first cut. Another follows each time the step count has grown by `1 / keep`.
        keep: The share of the live runs that go on at a cut, ranked by loss or by the monitored metric.
            The seeds of a setting stay or go together, by their median.
    """

    first: int = 10
    keep: float = 1 / 3

    def __post_init__(self) -> None:
        object.__setattr__(self, "first", checks.count("first", self.first, minimum=1))
        if not 0 < checks.real("keep", self.keep) < 1:
            raise ValueError(f"keep must lie between 0 and 1, not {self.keep}.")

    def next_cut(self, step: int) -> int:
        """The first step after `step` at which runs are cut."""
        cut = self.first
        while cut <= step:
            cut = max(cut + 1, round(cut / float(self.keep)))
        return cut

    def losers(self, scores: np.ndarray, settings: np.ndarray) -> np.ndarray:
        """Which runs end. Those of one setting go together, by their median. A run that failed scores infinity."""
        group = np.unique(settings, return_inverse=True)[1]
        is_live = np.bincount(group, scores < np.inf) > 0
        ends = np.zeros(len(is_live), bool)
        ends[is_live] = self.ends(median_by_group(scores, group).median[is_live])
        return ends[group] & (scores < np.inf)

    def ends(self, medians: np.ndarray) -> np.ndarray:
        survivors = max(math.ceil(round(float(self.keep) * len(medians), 6)), 1)
        return np.argsort(np.argsort(medians, kind="stable")) >= survivors

    def describe(self) -> str:
        """What a saved run must have been pruned by, to be resumed under this."""
        return f"first={self.first}, keep={float(self.keep):.6g}"
