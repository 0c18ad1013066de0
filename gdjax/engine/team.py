"""The lanes that share one program. Their states live on the host, and visit a device a batch at a time."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.call import Call
from gdjax.engine import compiled, strategy
from gdjax.engine.compiled import Signature, Stages
from gdjax.engine.machine import Machine
from gdjax.engine.strategy import Strategy
from gdjax.engine.tile import take_apart
from gdjax.history import History
from gdjax.problem import State
from gdjax.status import Cause
from gdjax.trees import Array, Leaves, Tree


class Done(NamedTuple):
    """What a stage gave for `members`, which are positions within the team."""

    members: Array
    output: Tree
    rows: tuple[Array, History] | None = None  # New rows of history, each with its lane.
    pace: float = 0.0  # Seconds for one step of one tile.


class Team:
    lanes: Array  # Each member's place in the grid.
    state: State

    def __init__(self, call: Call, index: int, machine: Machine) -> None:
        self.call, self.index, self.machine = call, index, machine
        self.problem, self.size = call.problems[index], call.grid.size // len(call.problems)
        form, shared, self.own = take_apart(self.problem)
        self.shared = {device: jax.device_put(shared, device) for device in machine.devices}
        self.signature = Signature.of(form, self.shared[machine.devices[0]], self.own, call.x0)
        self.profile, self.lane_state = compiled.survey(self.signature)
        workers = machine.workers * machine.processes
        self.plan = strategy.choose(self.profile, self.size, machine.platform, workers, machine.free_bytes())
        self._stages: dict[tuple[Strategy, Any], Stages] = {}

    def allocate(self) -> None:
        self.lanes = self.call.lanes(self.index)
        self.state = jax.tree.map(lambda leaf: np.empty((self.size, *leaf.shape), leaf.dtype), self.lane_state)

    def narrow(self) -> bool:
        """Halve the batches after running out of memory, if they can be halved."""
        width, self.plan = self.plan.width, replace(self.plan, width=max(self.plan.width // 2, 1))
        return width > 1

    def batches(self, members: Array) -> list["Batch"]:
        """Deal `members` round like cards, so that a sorted grid does not leave one worker all its slow lanes."""
        workers, devices = self.machine.workers, self.machine.devices
        plan = self.plan.for_lanes(math.ceil(len(members) / workers))
        card = 1 if plan.shrinks else plan.width  # Neighbours tend to end together, so a CPU's tiles stay whole.
        cards = math.ceil(len(members) / card)
        hands = min(math.ceil(len(members) / plan.capacity / workers) * workers, cards)

        def batch(hand: int) -> Batch:
            places = (np.arange(hand, cards, hands)[:, None] * card + np.arange(card)).ravel()
            device = devices[hand % len(devices)]
            if (plan, device) not in self._stages:
                self._stages[plan, device] = compiled.stages(self.signature, plan, device)
            return Batch(self, members[places[places < len(members)]], plan, device, self._stages[plan, device])

        return [batch(hand) for hand in range(hands)]


@dataclass(frozen=True)
class Batch:
    """Some members of a team on one device. Its stages may run in any thread."""

    team: Team
    members: Array
    plan: Strategy
    device: Any
    stages: Stages

    def begin(self, points: Leaves | None = None) -> Done:
        """Start from `x0`, or from `points`, which has a row for each member of the team."""
        padded = self._padded(self.plan.untiled())
        starts = self._by_lane(self.team.call.x0, padded) if points is None else [leaf[padded] for leaf in points]
        state, row = self._run(self.stages.begin, padded, starts)
        return Done(self.members, state, row and (self.team.lanes[self.members], row))

    def advance(self, now: int, until: int) -> Done:
        padded = self._padded(self.plan)
        state = _gather(self.team.state.without_origin(), padded)
        state.cause.reshape(-1)[len(self.members) :] = Cause.BUDGET  # Padding must not keep a tile going.
        started = time.perf_counter()
        state, notes = self._run(self.stages.advance, padded, state, np.int32(now), np.int32(until))
        tile_steps = np.maximum.reduceat(state.here.step, np.arange(0, len(self.members), self.plan.width)) - now
        pace = (time.perf_counter() - started) / tile_steps.sum()
        if (recorder := self.team.problem.recorder) is None:
            return Done(self.members, state, None, pace)
        counts = state.here.step // recorder.every - now // recorder.every
        member, row = np.nonzero(np.arange(counts.max()) < counts[:, None])
        rows = jax.tree.map(lambda column: column[member, row], notes)
        return Done(self.members, state, (self.team.lanes[self.members[member]], rows), pace)

    def finish(self) -> Done:
        padded = self._padded(self.plan.untiled())
        return Done(self.members, self._run(self.stages.finish, padded, _gather(self.team.state, padded)))

    def _padded(self, plan: Strategy) -> Array:
        """The members as tiles, filled up to the compiled shape with copies of the last."""
        filling = np.full(self.plan.capacity - len(self.members), self.members[-1])
        return np.concatenate([self.members, filling]).reshape(plan.tiles, plan.width)

    def _by_lane(self, leaves: Leaves, padded: Array) -> Leaves:
        with jax.enable_x64(self.team.signature.x64):
            return self.team.call.grid.by_lane(leaves, self.team.lanes[padded])

    def _run(self, stage: Callable[..., Tree], padded: Array, *inputs: Tree) -> Tree:
        own = self._by_lane(self.team.own, padded)
        with jax.enable_x64(self.team.signature.x64):
            output, _ = stage(self.team.shared[self.device], own, *inputs)
        return jax.tree.map(lambda a: np.asarray(a).reshape(padded.size, *a.shape[2:])[: len(self.members)], output)


def scatter(whole: Tree, places: Array, part: Tree) -> None:
    """`whole[places] = part`, for each array that `part` has."""

    def rows(array: Array) -> Array:  # NumPy moves opaque items many times faster than short rows.
        return np.ascontiguousarray(array).reshape(len(array), -1).view(f"V{array[0].nbytes}")[:, 0]

    def put(values: Array, target: Array) -> None:
        if values is not None and values.size:
            rows(target)[places] = rows(values)

    jax.tree.map(put, part, whole, is_leaf=lambda values: values is None)


def _gather(whole: Tree, places: Array) -> Tree:
    return jax.tree.map(lambda leaf: leaf.take(places, axis=0), whole)
