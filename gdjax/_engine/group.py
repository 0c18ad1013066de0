"""The lanes that share one solver: how they are dealt into batches, and the stages that a batch goes through."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import cast

import jax
import numpy as np

from gdjax._build.job import Job
from gdjax._engine.batch import Batch, regroup
from gdjax._engine.limits import Demand
from gdjax._engine.machine import Machine, OnDevices
from gdjax._engine.part import Part
from gdjax._inputs.checks import as_leaf
from gdjax._inputs.data import Window
from gdjax._inputs.loaders import Kind, kind_of
from gdjax._lowering import compiled, strategy
from gdjax._lowering.compiled import Progress, Signature
from gdjax._lowering.strategy import Strategy
from gdjax._lowering.tile import take_apart
from gdjax._lowering.tiling import Stage
from gdjax._solver.history import History
from gdjax._solver.report import Report
from gdjax._solver.run import State
from gdjax._solver.sample import Items, Sample
from gdjax._solver.solver import Solver
from gdjax._tracing.trees import Leaves, Swept, byte_count
from gdjax._verdict.newton import MOST_DENSE

Rows = tuple[np.ndarray, History]  # New rows of history, and the lane of each.

_BYTE_SECONDS = 2e-9  # Moving a byte of state takes about this long, with the bookkeeping of its lane.
_TURN_BYTES = 2**28  # On a CPU, runs go in turn if their states would take more than this.
_COMPILE_SECONDS = 3.0  # A narrower tile is compiled only once it would have saved this long.


class Group:
    """The stages may run in any thread, once `compile` has been called for them."""

    def __init__(self, job: Job, index: int, machine: Machine, can_restart: bool, is_repeatable: bool) -> None:
        """Runs may go in turn if their data `can_restart`. If `is_repeatable`, no earlier call may affect the plan."""
        self.job, self.index, self.machine, self.solver = job, index, machine, job.solvers[index]
        self._by_kind = {} if (window := job.problem.objective.window) is None else {_kind(window): self.solver}
        self._on_devices = OnDevices(machine.devices)
        self.programs = self._first = self._bind(self.solver, None)
        self.size, self.run_bytes = job.grid.size // len(job.solvers), byte_count(self.programs.state)
        free_bytes, workers, peers = machine.free_bytes(), machine.workers, machine.peers

        room = _TURN_BYTES if machine.platform == "cpu" else workers * free_bytes // 3
        own_share = math.ceil(self.size / peers.count)
        fewest = 1 if machine.platform == "cpu" else workers  # XLA spreads one large run over a CPU's cores.
        at_once = min(own_share, max(room // self.run_bytes, fewest)) if can_restart else own_share
        self.plan = self._choose(at_once, free_bytes, is_repeatable)
        if at_once < own_share and at_once > (whole_round := workers * self.plan.capacity):
            at_once -= at_once % whole_round
        self.turn_size = sum(peers.numbers("turn", at_once))  # The lanes in flight, in all processes.
        # Runs that would crowd their devices wait in the host's memory, and visit them a batch at a time.
        in_flight = at_once * (len(job.solvers) if at_once == own_share else 1)
        self.spills = machine.platform != "cpu" and 3 * in_flight * self.run_bytes > workers * free_bytes
        # Swept data that many lanes have in common takes far more memory by lane than it does by axis.
        self.swept_bytes = byte_count(self.programs.signature.per_lane)
        room = self.run_bytes if machine.platform == "cpu" else workers * free_bytes // (4 * in_flight)
        self.keeps_swept_data = not self.spills and self.swept_bytes <= room
        self.batches: list[Batch] = []
        self.is_spare = False  # Whether this process got no lane of the turn, and runs one only to keep in step.
        self._forgone = 0.0
        self.pace = 0.0  # The seconds for one step of one tile in the last chunk, or 0 before the first.

    def _choose(self, lanes: int, free_bytes: int, is_repeatable: bool) -> Strategy:
        machine, batches = self.machine, self.solver.cadence.batches
        plan = strategy.choose(self.programs.profile, lanes, machine.platform, machine.workers, free_bytes, batches)
        known = [] if is_repeatable else self.programs.plans(machine.devices[0])
        return plan if plan in known else next(filter(plan.can_give_way_to, known), plan)

    @property
    def demand(self) -> Demand:
        fields, profile = self.programs.state.fields(), self.programs.profile
        kept_bytes = self.run_bytes - (byte_count(fields["previous_params"]) if self.plan.is_bare else 0)
        # A step holds a gradient and a pass its mean. Of what else it computes, XLA stores far less than a tenth.
        one_step = 2 * profile.params_bytes + profile.footprint // 32
        steps = min(self.turn_size, self.machine.workers * self.plan.width) if self.machine.platform == "cpu" else 0
        in_flight = self.turn_size if self.turn_size < self.size else self.job.grid.size
        return Demand(self.run_bytes, kept_bytes, in_flight, steps * one_step)

    @property
    def reviews(self) -> list[Stage]:
        """With few parameters, nearly every call needs the quick review. With many, it would only add a compilation."""
        if not self.solver.cadence.is_reviewed:
            return []
        is_small = sum(leaf.size for leaf in self.programs.state.run.previous) <= MOST_DENSE
        return ["quick_review", "review"] if is_small else ["review"]

    @property
    def first_stages(self) -> list[Stage]:
        """Those to compile while the first steps are taken, the most urgent first."""
        if self.plan.is_bare:
            return ["advance", "begin"]
        reviews = [] if self.solver.cadence.batches else self.reviews[:-1]
        stages: list[Stage] = ["advance", "begin", *reviews]
        return stages if self._by_kind else [*stages, "finish"]

    def show(self, solver: Solver) -> None:
        """Hand the stages a variant of the solver: with other items of a stream, or another pass over the data."""
        self.programs = self._bind(solver, self._first)

    def on_window(self, window: Window) -> Solver:
        """Items of a new shape, as in a short batch, need the functions to be traced again."""
        if (kind := _kind(window)) not in self._by_kind:
            self._by_kind[kind] = self.job.solvers_for(window)[self.index]
        solver = self._by_kind[kind]
        objective = solver.problem.objective
        streams = [window if isinstance(stream, Window) else stream for stream in objective.streams]
        return solver.with_problem(replace(solver.problem, objective=replace(objective, streams=streams)))

    def on_sample(self, parts: list[tuple[Window, int]]) -> Solver:
        """The solver whose loss is the mean over the first so many items of each window."""
        items = [
            Items(self.on_window(window).problem.objective.loss.with_args([]), window.items, as_leaf(np.int32(count)))
            for window, count in parts
        ]
        problem = self.solver.problem
        return self.solver.with_problem(
            replace(problem, objective=replace(problem.objective, whole_data=Sample(items)))
        )

    def _bind(self, solver: Solver, like: compiled.Programs | None) -> compiled.Programs:
        definition, self._per_lane, leaves = take_apart(solver)
        self._shared = self._on_devices.place(leaves)
        signature = Signature.of(definition, self._per_lane, self._shared[self.machine.devices[0]], self.job.x0)
        return compiled.programs(signature) if like is None else like.variant(signature)

    def deal(self, lanes: np.ndarray | None = None) -> None:
        """Make batches of this process's share of the lanes. They have no state yet."""
        machine = self.machine
        if lanes is not None:
            share = machine.share(lanes)
            self._lanes, self.is_spare = share if len(share) else lanes[:1], not len(share)
        plan = self.plan.for_lanes(math.ceil(len(self._lanes) / machine.workers))
        shares, devices = _interleave(self._lanes, plan, machine.workers), machine.devices
        self.batches = [
            Batch(plan, devices[index % len(devices)], share, self.job.max_steps) for index, share in enumerate(shares)
        ]

    def load(self, saved: list[Part]) -> None:
        """Give the lanes that were saved their states. What a part lacks keeps its fresh value."""
        for batch, part in itertools.product(self.batches, saved):
            lanes, order = batch.padded(batch.lanes), np.argsort(part.lanes)
            rows = order[np.searchsorted(part.lanes, lanes, sorter=order).clip(max=len(order) - 1)]
            if not (is_saved := part.lanes[rows] == lanes).any():
                continue
            fields = batch.state.fields()
            for name in fields.keys() & part.state.keys():
                fields[name] = [
                    batch.loaded(*pair, rows, is_saved) for pair in zip(fields[name], part.state[name], strict=True)
                ]
            state = batch.state.with_fields(fields)
            batch.store(state, [state.run.cause, state.step, self.solver.progress(state)])

    def compact(self, length: int) -> None:
        """Move the live lanes of each device into fewer tiles, if a chunk of `length` steps repays the move."""
        if self.plan.capacity == 1:
            return
        workers = max(self.machine.workers // len(self.machine.devices), 1)
        for device in self.machine.devices:
            old = [b for b in self.batches if b.device == device and (b.busy_tiles or len(b.lanes) < b.plan.capacity)]
            live = [np.count_nonzero(batch.live) for batch in old]
            if not any(live):
                continue
            plan, width = self.plan.for_lanes(math.ceil(sum(live) / workers)), old[0].plan.width
            # These count the tiles that the busiest worker steps: now, with the gaps closed, and after a new deal.
            now = _busiest([batch.busy_tiles for batch in old], workers)
            closed = _busiest(np.ceil(np.divide(live, width)), workers)
            best = math.ceil(sum(live) / plan.width / workers) * plan.width / width
            gain = (now - best) * self.pace * length
            if best >= 0.9 * now or gain <= self.seconds_to_move(old):
                continue
            self._forgone += gain
            if self._forgone < _COMPILE_SECONDS and plan not in self.programs.plans(device):
                plan = old[0].plan
                if len(old) == 1:
                    continue
            if plan.on_gpu or self.solver.cadence.needs_clock or closed > 1.1 * best + (best > 4):
                self._regroup(old, plan, workers)
            else:
                for batch in old:
                    batch.close_gaps()

    def seconds_to_move(self, batches: list[Batch]) -> float:
        return _BYTE_SECONDS * self.run_bytes * sum(batch.plan.capacity for batch in batches)

    def narrow(self) -> bool:
        """After running out of memory, halve the batches and keep them on the host. Returns whether that was new."""
        is_lost = any(hasattr(batch, "step") and not batch.has_state for batch in self.batches)
        if is_lost or (self.plan.capacity == 1 and (self.spills or self.plan.is_bare)):
            return False
        self.plan, self.spills = self.plan.halved(), True
        self.keeps_swept_data = False
        if not all(batch.has_state for batch in self.batches):
            self.deal()
            return True
        for device in {batch.device for batch in self.batches}:
            self._regroup([batch for batch in self.batches if batch.device == device], self.plan, 1)
        return True

    def _regroup(self, old: list[Batch], plan: Strategy, workers: int) -> None:
        is_live, steps = (np.concatenate([getattr(batch, name) for batch in old]) for name in ("live", "step"))
        live, ended, shares = np.flatnonzero(is_live), np.flatnonzero(~is_live), []
        for share in _interleave(live[np.argsort(steps[live], kind="stable")], plan, workers):
            filling, ended = np.split(ended, [plan.capacity - len(share)])
            shares.append((plan, np.concatenate([share, filling])))
        shares += [(self.plan, ended[at : at + self.plan.capacity]) for at in range(0, len(ended), self.plan.capacity)]
        # A CPU's memory is the host's, and NumPy moves it with nothing to compile.
        with jax.enable_x64(self.programs.signature.x64):
            new = regroup(old, shares, on_host=self.spills or not self.plan.on_gpu)
        self.batches = [batch for batch in self.batches if batch not in old] + new

    def start(self, stages: Sequence[Stage], chosen: list[Batch], pool: Executor) -> None:
        for plan, device in dict.fromkeys((batch.plan, batch.device) for batch in chosen):
            self.programs.start(list(stages), plan, device, pool)

    def compile(self, stage: Stage, chosen: list[Batch], pool: Executor) -> None:
        self.start([stage], chosen, pool)
        for plan, device in dict.fromkeys((batch.plan, batch.device) for batch in chosen):
            self.programs.wait(stage, plan, device, pool)

    def begin(self, batch: Batch) -> Rows | None:
        row = self._update("begin", batch, [self._x0(batch)])[0]
        return row and (batch.lanes, batch.fetch(row))

    def advance(self, batch: Batch, until: int, length: int) -> Rows | None:
        before = batch.step
        rows, seconds = self._update("advance", batch, [self._state_of(batch), np.int32(until), np.int32(length)])
        if tile_steps := batch.by_tile(np.maximum, batch.step - before).sum():
            self.pace = seconds / tile_steps
        if (recorder := self.solver.problem.recorder) is None:
            return None
        first, counts = before // recorder.every, batch.step // recorder.every - before // recorder.every
        lane, row = np.nonzero(np.arange(counts.max()) < counts[:, None])
        row = (first[lane] + row) % batch.plan.rows
        return batch.lanes[lane], jax.tree.map(lambda column: column[lane, row], batch.fetch(rows))

    def revise(self, stage: Stage, batch: Batch) -> None:
        """Run a stage that changes the state, and takes no steps."""
        self._update(stage, batch, [batch.hand_over(), self._x0(batch)])

    def score(self, batch: Batch) -> np.ndarray:
        return batch.fetch(cast(np.ndarray, self._call("score", batch, [batch.hand_over()])[0]))

    def finish(self, stage: Stage, batch: Batch) -> tuple[np.ndarray, Report]:
        return batch.lanes, batch.fetch(cast(Report, self._call(stage, batch, [batch.hand_over(), self._x0(batch)])[0]))

    def _state_of(self, batch: Batch) -> State:
        """A callback may raise, and then the batch must still have its state."""
        return batch.release() if batch.plan.is_bare and not self.programs.profile.calls_host else batch.hand_over()

    def _update(self, stage: Stage, batch: Batch, inputs: list[object]) -> tuple[History | None, float]:
        """Run a stage that changes the state. Returns its rows of history, and its seconds without any copying."""
        started = time.perf_counter()
        (state, rows), progress = cast(tuple[tuple[State, History | None], Progress], self._call(stage, batch, inputs))
        seconds = time.perf_counter() - started
        batch.store(jax.device_get(state) if self.spills else state, progress)
        return rows, seconds

    def _x0(self, batch: Batch) -> Leaves:
        """Bare runs begin with one copy of their start, which they hand on until they have moved."""
        if not batch.plan.is_bare:
            return self._by_lane(self.job.x0, batch)
        pairs = zip(self.job.x0, self._by_lane(self.job.x0, batch), strict=True)
        return [self._starts.get(id(given), own) for given, own in pairs]

    @functools.cached_property
    def _starts(self) -> dict[int, jax.Array]:
        with jax.enable_x64(self.programs.signature.x64):
            return {id(x): jax.device_put(x, self.machine.devices[0]) for x in self.job.x0 if not isinstance(x, Swept)}

    def _by_lane(self, leaves: Leaves, batch: Batch) -> Leaves:
        with jax.enable_x64(self.programs.signature.x64):
            return self.job.grid.by_lane(leaves, batch.lanes[0] if batch.plan.is_bare else batch.padded(batch.lanes))

    def _call(self, stage: Stage, batch: Batch, inputs: list[object]) -> tuple[object, Progress | None]:
        per_lane = batch.per_lane or self._by_lane(self._per_lane, batch)
        with jax.enable_x64(self.programs.signature.x64):
            if not batch.per_lane and self.keeps_swept_data:
                per_lane = batch.per_lane = jax.device_put(per_lane, batch.device)
            inputs[:0] = self._shared[batch.device], per_lane
            protected = list(map(id, self._starts.values())) if batch.plan.is_bare else []
            output, progress = self.programs.call((stage, batch.plan, batch.device), inputs, protected)
        jax.block_until_ready(progress or output)
        return output, progress


@contextlib.contextmanager
def showing(groups: list[Group], variant: Callable[[Group], Solver]) -> Iterator[None]:
    for group in groups:
        group.show(variant(group))
    try:
        yield
    finally:
        for group in groups:
            group.show(group.solver)


def _kind(window: Window) -> Kind:
    return tuple((shape[1:], dtype) for shape, dtype in kind_of(window.items))


def _busiest(tiles: Sequence[float] | np.ndarray, workers: int) -> float:
    return max(sum(tiles) / workers, *tiles)


def _interleave(lanes: np.ndarray, plan: Strategy, workers: int) -> list[np.ndarray]:
    """Shares for a batch each, which take turns, so that a sorted grid does not leave one worker all its slow lanes."""
    unit = 1 if plan.on_gpu else plan.width  # Neighbours tend to end together, so a CPU's tiles stay whole.
    units = math.ceil(len(lanes) / unit)
    count = min(math.ceil(len(lanes) / plan.capacity / workers) * workers, units)
    places = ((np.arange(first, units, count)[:, None] * unit + np.arange(unit)).ravel() for first in range(count))
    return [lanes[share[share < len(lanes)]] for share in places]
