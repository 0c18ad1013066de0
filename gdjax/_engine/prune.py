"""Ending poor runs early."""

import math
from dataclasses import dataclass

import numpy as np

from gdjax._inputs import checks


@dataclass(frozen=True)
class Halving:
    """End the poorer runs of a sweep early, by successive halving.

    Args:
        first: The step of the first cut. Another follows each time the step count has grown by `1 / keep`.
        keep: The share of the live runs that go on at a cut, ranked by loss or by the monitored metric.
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

    def losers(self, losses: np.ndarray) -> np.ndarray:
        """The positions of the runs that end."""
        survivors = math.ceil(round(float(self.keep) * len(losses), 6))
        return np.argsort(losses, kind="stable")[max(survivors, 1) :]
