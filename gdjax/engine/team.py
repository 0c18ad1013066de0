"""The lanes that share one program. Their states live on the host, and visit a device a batch at a time."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.call import Call
from gdjax.engine import compiled, strategy
from gdjax.engine.machine import Machine
from gdjax.engine.tile import take_apart
from gdjax.history import History
from gdjax.problem import State
from gdjax.status import Cause
from gdjax.trees import Array, Tree, example


class Done(NamedTuple):
    """What a stage gave for `members`, which are positions within the team."""

    members: Array
    output: Tree
    rows: tuple[Array, History] | None = None  # New rows of history, each with its lane.
    pace: float = 0.0  # Seconds for one step of one tile.


class Team:
    def __init__(self, call: Call, index: int, machine: Machine) -> None:
        self.problem, self.x0, self.grid, self.machine = call.problems[index], call.x0, call.grid, machine
        form, shared, self._own = take_apart(self.problem)
        self._shared = {device: jax.device_put(shared, device) for device in machine.devices}
        shapes = (tuple(map(example, leaves)) for leaves in (self._shared[machine.devices[0]], self._own, call.x0))
        self._x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
        self._signature = compiled.Signature(form, *shapes, self._x64)  # type: ignore[call-arg]
        self.profile, self.lane_state = compiled.survey(self._signature)
        self.size = call.grid.size // len(call.problems)
        workers = machine.workers * machine.processes
        self.plan = strategy.choose(self.profile, self.size, machine.platform, workers, machine.free_bytes())
        self._find_lanes = lambda: call.lanes(index)

    def allocate(self) -> None:
        self.lanes = self._find_lanes()
        self.state: State = jax.tree.map(lambda leaf: np.empty((self.size, *leaf.shape), leaf.dtype), self.lane_state)

    def narrow(self) -> bool:
        """Halve the batches after running out of memory, if they can be halved."""
        width, self.plan = self.plan.width, replace(self.plan, width=max(self.plan.width // 2, 1))
        return width > 1

    def jobs(self, stage: Callable[..., Done], members: Array, *args: Any) -> list[Callable[[], Done]]:
        """Deal `members` into batches. Tiles go round like cards, so a sorted grid spreads its slow lanes."""
        machine = self.machine
        plan = self.plan.for_lanes(math.ceil(len(members) / machine.workers))
        card = plan.width if plan.tiles > 1 or not plan.shrinks else 1
        hands = math.ceil(len(members) / plan.capacity / machine.workers) * machine.workers
        cards = math.ceil(len(members) / card)
        hands = min(hands, cards)

        def job(hand: int) -> Callable[[], Done]:
            places = (np.arange(hand, cards, hands)[:, None] * card + np.arange(card)).ravel()
            device = machine.devices[hand % len(machine.devices)]
            batch = _Batch(self, members[places[places < len(members)]], plan, device)
            return lambda: stage(batch, *args)

        return [job(hand) for hand in range(hands)]

    def inputs(self, leaves: list[Any], members: Array) -> list[Array]:
        return self.grid.by_lane(leaves, self.lanes[members])


class _Batch:
    """Some members of a team on one device, padded to the compiled shape."""

    def __init__(self, team: Team, members: Array, plan: strategy.Strategy, device: Any) -> None:
        self.team, self.members, self.plan, self.device = team, members, plan, device
        self.stages = compiled.stages(team._signature, plan, device)

    def padded(self) -> Array:
        return np.concatenate([self.members, np.full(self.plan.capacity - len(self.members), self.members[-1])])

    def run(self, program: Callable[..., Tree], lanes: Callable[[Array], Tree], *clock: int) -> Tree:
        team, padded, tiled = self.team, self.padded(), (self.plan.tiles, self.plan.width)
        with jax.enable_x64(team._x64):
            inputs = team.inputs(team._own, padded), lanes(padded)
            inputs = jax.tree.map(lambda leaf: leaf.reshape(tiled + leaf.shape[1:]), inputs)
            output = program(team._shared[self.device], *inputs, *map(np.int32, clock))
        return jax.tree.map(
            lambda leaf: np.asarray(leaf).reshape(len(padded), *leaf.shape[2:])[: len(self.members)], output
        )

    def state(self, padded: Array) -> State:
        state = jax.tree.map(lambda leaf: leaf.take(padded, axis=0), self.team.state)
        state.cause[len(self.members) :] = Cause.BUDGET
        return state


def begin(batch: _Batch, points: list[Array] | None = None) -> Done:
    """Start from `x0`, or from `points`, which has a row for each member of the team."""
    team = batch.team

    def starts(padded: Array) -> list[Array]:
        return team.inputs(team.x0, padded) if points is None else [leaf[padded] for leaf in points]

    state, row = batch.run(batch.stages.begin, starts)
    return Done(batch.members, state, row and (team.lanes[batch.members], row))


def advance(batch: _Batch, now: int, until: int) -> Done:
    started = time.perf_counter()
    state, notes = batch.run(batch.stages.advance, batch.state, now, until)
    tile_steps = np.maximum.reduceat(state.here.step, np.arange(0, len(batch.members), batch.plan.width)) - now
    pace = (time.perf_counter() - started) / np.maximum(tile_steps, 1).sum()
    if (recorder := batch.team.problem.recorder) is None:
        return Done(batch.members, state, None, pace)
    counts = state.here.step // recorder.every - now // recorder.every
    member, row = np.nonzero(np.arange(counts.max()) < counts[:, None])
    rows = jax.tree.map(lambda column: column[member, row], notes)
    return Done(batch.members, state, (batch.team.lanes[batch.members[member]], rows), pace)


def finish(batch: _Batch) -> Done:
    return Done(batch.members, batch.run(batch.stages.finish, batch.state))
