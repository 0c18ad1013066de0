"""What the engine is asked to run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from gdjax._build.branches import Trunk
from gdjax._build.opt_state import StateLayout
from gdjax._inputs.axes import Grid
from gdjax._inputs.data import Window
from gdjax._inputs.layout import Layout
from gdjax._solver.problem import Problem
from gdjax._solver.solver import Solver
from gdjax._tracing.trees import Leaves, Structure, Swept
from gdjax._tracing.types import ArrayTree


class Arguments(NamedTuple):
    """The user's values, with their axes marked. A call is known by them."""

    x0: Leaves  # All the arrays in it that are no model state.
    args: tuple[object, ...]
    record_args: tuple[object, ...]
    loader_args: tuple[object, ...]
    learning_rate: object
    hyperparams: dict[str, object]
    optimizers: list[object]


@dataclass(frozen=True)
class Job:
    x0: Leaves
    solvers: list[Solver]  # One for each optimizer.
    solvers_for: Callable[[Window], list[Solver]]  # The same, traced for a stream's items of another shape.
    optimizer_axis: str | None
    grid: Grid
    max_steps: int
    layout: Layout
    aux: Structure[ArrayTree]
    metrics: Structure[ArrayTree] | None
    monitor: str | None
    keep_best: bool
    frozen: frozenset[int]  # The leaves of the parameters that are not trained.
    arguments: Arguments
    opt_layouts: list[StateLayout]  # One for each solver.
    trunk: Trunk | None  # The result that the runs go on from.

    @property
    def problem(self) -> Problem:
        """The first solver's. All have the same but for the optimizer."""
        return self.solvers[0].problem

    def solver_of(self, lanes: np.ndarray) -> np.ndarray:
        return np.zeros_like(lanes) if self.optimizer_axis is None else self.grid.position(self.optimizer_axis, lanes)

    def lanes(self, solver: int) -> np.ndarray:
        every = np.arange(self.grid.size)
        return every if self.optimizer_axis is None else every[self.solver_of(every) == solver]

    def loader_of(self, lanes: np.ndarray) -> np.ndarray:
        """A number for each lane, which those share whose streams are made from the same values. Lane 0's is 0."""
        axes = {leaf.axis for leaf in jax.tree.leaves(self.arguments.loader_args) if isinstance(leaf, Swept)}
        return self.grid.number(sorted(axes), lanes)

    def first_steps(self, lanes: np.ndarray) -> np.ndarray:
        """The step at which each lane starts."""
        if self.trunk is None:
            return np.zeros(len(lanes), np.int32)
        return self.trunk.runs.columns.steps[self.trunk.run_of(lanes)].astype(np.int32)
