"""The protocol of solvers. All their methods are pure, and are about one run.

A driver calls `init`, and then `step` up to `steps_to_sync` times before each `sync`, which does all that is too
costly for every step. A run that pauses as `PENDING` gets a `review`. At the end, `answer` gives the point to report.
"""

from dataclasses import replace
from typing import Generic, NamedTuple, Self, TypeVar, cast

from jax import Array

from gdjax._solver.evidence import Evidence
from gdjax._solver.history import History
from gdjax._solver.objective import Evaluation
from gdjax._solver.problem import Problem
from gdjax._solver.run import Layer, State
from gdjax._tracing.trees import Leaves

M = TypeVar("M")


class Seen(NamedTuple):
    """What a call of the innermost solver has shown, for those that wrap it. What it never shows there is None."""

    judged: Evaluation | None = None  # A point with its loss on the whole data.
    is_judged: Array | None = None  # Whether that is there now, and is finite.
    row: History | None = None
    is_row: Array | None = None  # Whether the run has just come to a step whose row has metrics.
    is_milestone: Array | None = None  # Whether it has just come to a step at which to look how it is doing.


class Answer(NamedTuple):
    point: Evaluation  # The point to report.
    row: History | None  # Its row, which has its metrics.
    last: Evaluation  # The run's last finite point.
    last_row: History | None
    cause: Array
    evidence: Evidence


class Cadence(NamedTuple):
    """What a driver needs to know of a solver to sequence it."""

    sync_period: int | None  # The fewest steps between two calls of `sync` that a row or an epoch forces, if any does.
    needs_clock: bool  # Whether runs that step together gain from being at the same step.
    has_quick_rows: bool = False  # Whether rows come at every step and need no `sync`.
    has_quick_metrics: bool = False  # Whether that holds for their metrics too.
    batches: int = 0  # The batches in a pass over the data. It is 0 if each step sees all of it.
    passes: float = 0  # The passes over the data for each epoch of steps.
    judges_epochs: bool = False  # Whether the rule sees a pass over the data after each epoch.
    is_reviewed: bool = False
    knows_score: bool = False  # Whether `progress` is the run's score, so that ranking it needs no evaluation.


class Solver:
    """Subclasses are pytrees of the problem's arrays."""

    problem: Problem

    @property
    def cadence(self) -> Cadence:
        raise NotImplementedError

    def with_problem(self, problem: Problem) -> Self:
        return replace(self, problem=problem)  # type: ignore[type-var]

    def init(self, x0: Leaves) -> tuple[State, Seen]:
        raise NotImplementedError

    def step(self, state: State) -> tuple[State, Seen]:
        raise NotImplementedError

    def steps_to_sync(self, now: Array) -> Array:
        """The steps that may follow step `now` before the next `sync`."""
        raise NotImplementedError

    def sync(self, state: State, now: Array, has_arrived: Array) -> tuple[State, Seen]:
        """Do what is due at step `now`, for a run that `has_arrived` there."""
        raise NotImplementedError

    def row(self, state: State, wants_metrics: Array | bool) -> History | None:
        """The row of the current point, from what the state holds."""
        raise NotImplementedError

    def review(self, state: State, x0: Leaves, thorough: bool = True) -> State:
        """Check a run that is pending, and leave any other as it is."""
        return state

    def whole_point(self, state: State) -> Evaluation:
        """The current point, with its loss on the whole data."""
        raise NotImplementedError

    def answer(self, state: State, x0: Leaves, differentiable: bool = False) -> Answer:
        """With `differentiable`, reverse mode can go through it."""
        raise NotImplementedError

    def progress(self, state: State) -> Array:
        """The loss to show while the run goes on."""
        return state.run.point.loss

    def refreshed(self, state: State) -> State:
        """The state with the losses of its points evaluated anew."""
        return state

    def step_and_sync(self, state: State) -> State:
        """For drivers that take one step at a time."""
        moved, _ = self.step(state)
        return self.sync(moved, state.step + 1, has_arrived=moved.step > state.step)[0]


class Wrapper(Solver, Generic[M]):
    """A solver that watches another, with a memory of its own. Subclasses define `start` and `see`."""

    inner: Solver

    def start(self, state: State) -> M:
        raise NotImplementedError

    def see(self, state: Layer[M], seen: Seen) -> Layer[M]:
        return state

    @property
    def problem(self) -> Problem:  # type: ignore[override]
        return self.inner.problem

    @property
    def cadence(self) -> Cadence:
        return self.inner.cadence

    def with_problem(self, problem: Problem) -> Self:
        return replace(self, inner=self.inner.with_problem(problem))  # type: ignore[type-var]

    def init(self, x0: Leaves) -> tuple[State, Seen]:
        inner, seen = self.inner.init(x0)
        return self.see(Layer(inner, self.start(inner)), seen), seen

    def step(self, state: State) -> tuple[State, Seen]:
        inner, seen = self.inner.step(self.layer(state).inner)
        return self.see(replace(self.layer(state), inner=inner), seen), seen

    def steps_to_sync(self, now: Array) -> Array:
        return self.inner.steps_to_sync(now)

    def sync(self, state: State, now: Array, has_arrived: Array) -> tuple[State, Seen]:
        inner, seen = self.inner.sync(self.layer(state).inner, now, has_arrived)
        return self.see(replace(self.layer(state), inner=inner), seen), seen

    def review(self, state: State, x0: Leaves, thorough: bool = True) -> State:
        return replace(self.layer(state), inner=self.inner.review(self.layer(state).inner, x0, thorough))

    def row(self, state: State, wants_metrics: Array | bool) -> History | None:
        return self.inner.row(self.layer(state).inner, wants_metrics)

    def whole_point(self, state: State) -> Evaluation:
        return self.inner.whole_point(self.layer(state).inner)

    def answer(self, state: State, x0: Leaves, differentiable: bool = False) -> Answer:
        return self.inner.answer(self.layer(state).inner, x0, differentiable)

    def progress(self, state: State) -> Array:
        return self.inner.progress(self.layer(state).inner)

    def refreshed(self, state: State) -> State:
        return replace(self.layer(state), inner=self.inner.refreshed(self.layer(state).inner))

    def layer(self, state: State) -> Layer[M]:
        """Any state that this solver gets is one that it made."""
        return cast(Layer[M], state)
