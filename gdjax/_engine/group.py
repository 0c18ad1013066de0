"""The lanes that share one problem: how they are dealt into batches, and the stages that a batch goes through."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import TypeVar, cast

import jax
import numpy as np

from gdjax._descent.history import History
from gdjax._descent.newton import MOST_DENSE
from gdjax._descent.problem import Problem
from gdjax._descent.report import Report
from gdjax._descent.run import Run
from gdjax._descent.sample import Items, Sample
from gdjax._engine.batch import Batch, regroup
from gdjax._engine.job import Job
from gdjax._engine.machine import Machine
from gdjax._inputs.checks import as_leaf
from gdjax._inputs.data import Window
from gdjax._inputs.loaders import Kind, kind_of
from gdjax._lowering import compiled, strategy
from gdjax._lowering.compiled import Progress, Signature
from gdjax._lowering.strategy import Strategy
from gdjax._lowering.tile import take_apart
from gdjax._lowering.tiling import Stage
from gdjax._tracing.trees import Leaves, byte_count

T = TypeVar("T")
Rows = tuple[np.ndarray, History]  # New rows of history, and the lane of each.

_BYTE_SECONDS = 2e-9  # Moving a byte of state takes about this long, with the bookkeeping of its lane.
_COMPILE_SECONDS = 3.0  # A narrower tile is compiled only once it would have saved this long.


class Group:
    """The stages may run in any thread, once `compile` has been called for them."""

    def __init__(self, job: Job, index: int, machine: Machine) -> None:
        self.job, self.index, self.machine, self.problem = job, index, machine, job.problems[index]
        self._on_devices: dict[int, tuple[object, dict[jax.Device, jax.Array]]] = {}
        self._by_kind = {} if (window := self.problem.objective.window) is None else {_kind(window): self.problem}
        self.programs = self._first = self._bind(self.problem, None)
        self.lanes = machine.share(job.lanes(index))
        size, workers = max(len(self.lanes), 1), machine.workers
        free_bytes, epoch = machine.free_bytes(), self.problem.objective.epoch * self.problem.has_minibatches
        self.plan = strategy.choose(self.programs.profile, size, machine.platform, workers, free_bytes, epoch)
        self.run_bytes = byte_count(self.programs.run)
        # A sweep that would crowd its devices waits in the host's memory, and visits them a batch at a time.
        self.spills = machine.platform != "cpu" and 3 * len(job.problems) * size * self.run_bytes > workers * free_bytes
        # Swept data that many lanes have in common takes far more memory by lane than it does by axis.
        self.swept_bytes = byte_count(self.programs.signature.per_lane)
        room = self.run_bytes if machine.platform == "cpu" else workers * free_bytes // (4 * len(job.problems) * size)
        self.keeps_swept_data = not self.spills and self.swept_bytes <= room
        self.batches: list[Batch] = []
        self._forgone = 0.0
        self.pace = 0.0  # The seconds for one step of one tile in the last chunk, or 0 before the first.

    def show(self, problem: Problem) -> None:
        """Hand the stages a variant of the problem: with other items of a stream, or another pass over the data."""
        self.programs = self._bind(problem, self._first)

    def on_window(self, window: Window) -> Problem:
        """Items of a new shape, as in a short batch, need the functions to be traced again."""
        if (kind := _kind(window)) not in self._by_kind:
            self._by_kind[kind] = self.job.problems_for(window)[self.index]
        problem = self._by_kind[kind]
        streams = [window if isinstance(stream, Window) else stream for stream in problem.objective.streams]
        return replace(problem, objective=replace(problem.objective, streams=streams))

    def on_sample(self, parts: list[tuple[Window, int]]) -> Problem:
        """The problem whose loss is the mean over the first so many items of each window."""
        items = [
            Items(self.on_window(window).objective.loss.with_args([]), window.items, as_leaf(np.int32(count)))
            for window, count in parts
        ]
        return replace(self.problem, objective=replace(self.problem.objective, whole_data=Sample(items)))

    def _bind(self, problem: Problem, like: compiled.Programs | None) -> compiled.Programs:
        """Arrays that are on the devices already stay there."""
        definition, self._per_lane, leaves = take_apart(problem)
        new = [leaf for leaf in leaves if id(leaf) not in self._on_devices]
        placed = {device: jax.device_put(new, device) for device in self.machine.devices}
        known = {id(x): (x, {device: placed[device][i] for device in placed}) for i, x in enumerate(new)}
        self._on_devices = {id(leaf): known.get(id(leaf)) or self._on_devices[id(leaf)] for leaf in leaves}
        self._shared = {device: [self._on_devices[id(leaf)][1][device] for leaf in leaves] for device in placed}
        signature = Signature.of(definition, self._per_lane, self._shared[self.machine.devices[0]], self.job.x0)
        return compiled.programs(signature) if like is None else like.variant(signature)

    @property
    def first_review(self) -> list[Stage]:
        """With few parameters, nearly every call needs the quick review. With many, it would only add a compilation."""
        is_small = sum(leaf.size for leaf in self.programs.run.previous) <= MOST_DENSE
        return ["quick_review"] if self.problem.is_reviewed and is_small else []

    def deal(self) -> None:
        """Make this process's batches, which have no state yet."""
        machine = self.machine
        # A process that got no lane runs a spare one, so that it has the same things to exchange as the others.
        lanes = self.lanes if len(self.lanes) else self.job.lanes(self.index)[:1]
        plan = self.plan.for_lanes(math.ceil(len(lanes) / machine.workers))
        shares, devices = _interleave(lanes, plan, machine.workers), machine.devices
        self.batches = [
            Batch(plan, devices[index % len(devices)], share, self.job.max_steps) for index, share in enumerate(shares)
        ]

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
            now, closed = (
                _busiest(tiles, workers) for tiles in ([b.busy_tiles for b in old], np.ceil(np.divide(live, width)))
            )
            best = math.ceil(sum(live) / plan.width / workers) * plan.width / width
            gain = (now - best) * self.pace * length
            if best >= 0.9 * now or gain <= self.seconds_to_move(old):
                continue
            self._forgone += gain
            if self._forgone < _COMPILE_SECONDS and not self.programs.has("advance", plan, device):
                plan = old[0].plan
                if len(old) == 1:
                    continue
            if plan.on_gpu or self.problem.needs_clock or closed > 1.1 * best + (best > 4):
                self._regroup(old, plan, workers)
            else:
                for batch in old:
                    batch.close_gaps()

    def seconds_to_move(self, batches: list[Batch]) -> float:
        return _BYTE_SECONDS * self.run_bytes * sum(batch.plan.capacity for batch in batches)

    def narrow(self) -> bool:
        """After running out of memory, halve the batches and keep them on the host. Returns whether that was new."""
        if self.plan.capacity == 1 and self.spills:
            return False
        self.plan, self.spills = self.plan.halved(), True
        self.keeps_swept_data = False
        if not all(hasattr(batch, "run") for batch in self.batches):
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

    def compile(self, stage: Stage, chosen: list[Batch], pool: Executor, later: Sequence[Stage] = ()) -> None:
        """The `later` stages are not waited for."""
        for plan, device in dict.fromkeys((batch.plan, batch.device) for batch in chosen):
            self.programs.start([stage, *later], plan, device, pool)
            self.programs.wait(stage, plan, device, pool)

    def begin(self, batch: Batch) -> Rows | None:
        row = self._update("begin", batch, self._by_lane(self.job.x0, batch))[0]
        return row and (batch.lanes, batch.fetch(row))

    def advance(self, batch: Batch, until: int, length: int) -> Rows | None:
        before = batch.step
        rows, seconds = self._update("advance", batch, batch.current, np.int32(until), np.int32(length))
        if tile_steps := batch.by_tile(np.maximum, batch.step - before).sum():
            self.pace = seconds / tile_steps
        if (recorder := self.problem.recorder) is None:
            return None
        first, counts = before // recorder.every, batch.step // recorder.every - before // recorder.every
        lane, row = np.nonzero(np.arange(counts.max()) < counts[:, None])
        row = (first[lane] + row) % batch.plan.rows
        return batch.lanes[lane], jax.tree.map(lambda column: column[lane, row], batch.fetch(rows))

    def review(self, stage: Stage, batch: Batch) -> None:
        self._update(stage, batch, batch.current, self._by_lane(self.job.x0, batch))

    def score(self, batch: Batch, run: Run | None = None) -> np.ndarray:
        return batch.fetch(self._call("score", batch, run or batch.current)[0])

    def finish(self, stage: Stage, batch: Batch) -> tuple[np.ndarray, Report]:
        x0 = self._by_lane(self.job.x0, batch)
        return batch.lanes, batch.fetch(self._call(stage, batch, batch.current, x0)[0])

    def _update(self, stage: Stage, batch: Batch, *inputs: object) -> tuple[History | None, float]:
        """Run a stage that changes the state. Returns its rows of history, and its seconds without any copying."""
        started = time.perf_counter()
        (run, rows), progress = cast(tuple[tuple[Run, History | None], Progress], self._call(stage, batch, *inputs))
        seconds = time.perf_counter() - started
        batch.store(jax.device_get(run) if self.spills else run, progress)
        return rows, seconds

    def _by_lane(self, leaves: Leaves, batch: Batch) -> Leaves:
        with jax.enable_x64(self.programs.signature.x64):
            return self.job.grid.by_lane(leaves, batch.padded(batch.lanes))

    def _call(self, stage: Stage, batch: Batch, *inputs: object) -> tuple[T, Progress]:
        per_lane = batch.per_lane or self._by_lane(self._per_lane, batch)
        with jax.enable_x64(self.programs.signature.x64):
            if not batch.per_lane and self.keeps_swept_data:
                per_lane = batch.per_lane = jax.device_put(per_lane, batch.device)
            program = self.programs.get(stage, batch.plan, batch.device)
            output, _ = program(self._shared[batch.device], per_lane, *inputs)
        jax.block_until_ready(output[1] or output[0])
        return output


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
