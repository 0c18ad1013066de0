"""Runs on the host, as they are between turns and at the end of a call."""

from dataclasses import field, replace
from typing import cast

import jax
import numpy as np

from gdjax._engine.batch import in_lane_order, take
from gdjax._inputs.checks import as_leaf
from gdjax._results import ragged
from gdjax._solver.evidence import aligned
from gdjax._solver.report import Report
from gdjax._solver.run import Fields
from gdjax._solver.status import Cause
from gdjax._tracing.trees import node, static


@node
class Part:
    """Some runs of one solver. Every array has a row for each, but for `items`."""

    lanes: np.ndarray
    state: Fields  # Runs that have given up their parameters have only `step` and `cause`.
    report: Report | None  # A saved run may not have been evaluated yet.
    items: np.ndarray | None  # Digests of the first items of their stream.
    solver: int = static()
    is_stale: bool = field(default=False, metadata={"static": True})  # Whether its losses are of another pass.

    @property
    def has_params(self) -> bool:
        return "params" in self.state

    @property
    def is_large(self) -> bool:
        return ragged.is_large(self.state.get("params"))

    @property
    def step(self) -> np.ndarray:
        return np.asarray(self.state["step"][0])

    @property
    def cause(self) -> np.ndarray:
        return np.asarray(self.state["cause"][0])

    def is_live(self, max_steps: int) -> np.ndarray:
        has_items = self.report is None or self.report.cause != Cause.END_OF_STREAM
        return has_work(self.cause, self.step, max_steps) & has_items

    def only(self, is_chosen: np.ndarray) -> list["Part"]:
        """The chosen runs, if there are any."""
        if is_chosen.all() or not is_chosen.any():
            return [self] * bool(is_chosen.any())
        lanes, state, report = take((self.lanes, self.state, self.report), np.flatnonzero(is_chosen))
        return [replace(self, lanes=lanes, state=state, report=report)]

    def ended_if(self, ends: np.ndarray, cause: Cause) -> "Part":
        if not ends.any():
            return self
        state = self.state | {"cause": [as_leaf(np.where(ends, np.int32(cause), self.cause))]}
        report = self.report and self.report._replace(cause=as_leaf(np.where(ends, np.int32(cause), self.report.cause)))
        return replace(self, state=state, report=report)

    def without_params(self) -> "Part":
        report = self.report and self.report._replace(params=[], model_state=[])
        return replace(self, state={name: self.state[name] for name in ("step", "cause")}, report=report)

    def slimmed(self, max_steps: int) -> "Part":
        """Large runs that have ended need no earlier point, and their answer is mostly an array of their state."""
        if not self.is_large or self.report is None:
            return self
        state, point = self.state, self.state.get("best_params", self.state["params"])
        if not self.is_live(max_steps).any() and np.array_equal(self.report.steps, self.step):
            for name in ("params", "model_state", "step"):
                state = state | {key: state[name] for key in (f"previous_{name}", f"fallback_{name}") if key in state}
        params = list(map(_first_equal, self.report.params, state["params"], point))
        return replace(self, state=state, report=self.report._replace(params=params))


def has_work(cause: np.ndarray, step: np.ndarray, max_steps: int) -> np.ndarray:
    """Which runs have steps left to take, or wait for a review."""
    return (cause >= Cause.PENDING) | ((cause == Cause.RUNNING) & (step < max_steps))


def joined_report(parts: list[Part]) -> Report:
    """The reports of the parts as one, in the order of their lanes."""
    reports = [cast(Report, part.report) for part in parts]
    if len(parts) == 1 == len(parts[0].lanes):
        return reports[0]
    evidence = aligned([report.evidence for report in reports])
    alike = [report._replace(evidence=own, first=None) for report, own in zip(reports, evidence, strict=True)]
    return in_lane_order([(part.lanes, report) for part, report in zip(parts, alike, strict=True)])[1]


def _first_equal(array: jax.Array, *others: jax.Array) -> jax.Array:
    return next((other for other in others if np.shares_memory(array, other) or np.array_equal(array, other)), array)
