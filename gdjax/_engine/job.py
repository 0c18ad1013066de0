"""What the engine is asked to run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from chex import ArrayTree

from gdjax._descent.problem import Problem
from gdjax._inputs.axes import Grid
from gdjax._inputs.data import Window
from gdjax._inputs.layout import Layout
from gdjax._tracing.trees import Leaves, Structure


@dataclass(frozen=True)
class Job:
    x0: Leaves
    problems: list[Problem]  # One for each optimizer.
    problems_for: Callable[[Window], list[Problem]]  # The same, for a stream's items of another shape.
    optimizer_axis: str | None
    grid: Grid
    max_steps: int
    layout: Layout
    aux: Structure[ArrayTree]
    metrics: Structure[ArrayTree] | None
    monitor: str | None
    arguments: Mapping[str, object]  # Some of the user's, by name, for the record of the call.

    def lanes(self, problem: int) -> np.ndarray:
        """The lanes that solve `problems[problem]`."""
        every = np.arange(self.grid.size)
        if self.optimizer_axis is None:
            return every
        return every[self.grid.position(self.optimizer_axis, every) == problem]
