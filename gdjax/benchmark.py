"""gdjax beside `optax.sgd`, on your own objective."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from gdjax._api import entry
from gdjax._api.solve import solve
from gdjax._build.build import build
from gdjax._build.job import Job
from gdjax._build.options import Options
from gdjax._engine.machine import default_platform
from gdjax._lowering import compiled
from gdjax._lowering.tile import take_apart
from gdjax._results import analysis
from gdjax._results.outcome import Outcome
from gdjax._results.result import Result
from gdjax._results.runs import Sweep
from gdjax._solver.objective import Evaluation
from gdjax._solver.solver import Solver
from gdjax._tracing.trees import Leaves, cast_like
from gdjax._tracing.types import ArrayTree

T = TypeVar("T")
_Difference = Callable[[np.ndarray, Leaves], float]

_PYTHON_SECONDS = 2.0


class Timing(NamedTuple):
    """Seconds; the steps of all runs together; and the largest difference from gdjax's parameters."""

    compile: float
    run: float
    steps: int
    difference: float
    is_estimate: bool = False


@dataclass(frozen=True, repr=False)
class Comparison:
    gdjax: Timing
    compiled_loop: Timing
    python_loop: Timing

    def __repr__(self) -> str:
        rows = {"gdjax": self.gdjax, "optax, jit and vmap": self.compiled_loop, "optax, Python loop": self.python_loop}
        lines = [f"{'':20}{'compile':>10}{'run':>12}{'vs gdjax':>11}{'steps':>15}{'difference':>12}"]
        for name, row in rows.items():
            mark = "~" if row.is_estimate else ""
            lines.append(
                f"{name:20}{row.compile:8.2f} s{f'{mark}{row.run:.3g}':>10} s{row.run / self.gdjax.run:10,.1f}x"
                f"{f'{mark}{row.steps:,}':>15}{row.difference:12.2g}"
            )
        return "\n".join(lines + ["~ estimated from a sample of the steps"] * self.python_loop.is_estimate)


def against_optax(fun: Callable[..., object], x0: object, **options: object) -> Comparison:
    """Time a call of `sweep` or `minimize`, given by its arguments, beside two loops around `optax.sgd`.

    The loops use the same stopping rule, and `optimizer` if there is one. They end at a non-finite loss, and do
    not look for stalls. The Python loop gets 2 seconds. A run that failed or ended worse than it began
    counts in no difference.
    """
    for name in ("prune", "time_limit", "callback", "resume", "keep_best", "checkpoint", "monitor"):
        if options.get(name):
            raise TypeError(f"against_optax takes no {name}: the loops would not take the same steps.")
    call = Options.of(entry.sweep, fun, x0, **options)
    if call.learning_rate is None and call.optimizer is None:
        raise ValueError("against_optax needs a learning_rate or an optimizer for optax to use.")
    job = build(
        replace(call, optimizer=call.optimizer or optax.sgd), True, default_platform(), packs=False, may_freeze=()
    )
    kind: type[Outcome] = Sweep if job.grid.shape else Result
    compiled.programs.cache_clear()
    result, compile_time, run_time = _timed(lambda: solve(kind, call))
    ours = Timing(compile_time, run_time, int(np.sum(result.steps, dtype=np.int64)), 0.0)
    answers = analysis.as_rows(result.params, job.grid.size)
    # On batches, the start's loss is only that of the first one, so it gets some room.
    start = result.evidence.start_loss * result.sign
    is_fair = np.ravel(analysis.scores(result) <= start + 100 * np.abs(start) * (result.evidence.batches is not None))

    def difference(lanes: np.ndarray, params: Leaves) -> float:
        gaps = np.abs(analysis.as_rows(params, len(lanes)) - answers[lanes])[is_fair[lanes]]
        return float(gaps.max()) if gaps.size else np.nan

    loops = [_Loops(job, index) for index in range(len(job.solvers))]
    rows = [
        [loop.compiled(difference) for loop in loops],
        [loop.in_python(difference, np.ravel(result.steps), _PYTHON_SECONDS / len(loops)) for loop in loops],
    ]
    return Comparison(ours, _total(rows[0]), _total(rows[1]))


class _Carry(NamedTuple):
    point: Evaluation
    opt_state: Leaves
    stop_state: ArrayTree
    goes_on: Array


class _Loops:
    """The loops that a user would write."""

    def __init__(self, job: Job, index: int) -> None:
        self.max_steps, self.lanes = job.max_steps, job.lanes(index)
        self.definition, per_lane, shared = take_apart(job.solvers[index])
        self.shared, cadence = jax.device_put(shared), job.solvers[index].cadence
        self._is_lazy = cadence.batches > 0 and not cadence.judges_epochs
        self.inputs = job.grid.by_lane(per_lane, self.lanes), job.grid.by_lane(job.x0, self.lanes)

    def compiled(self, difference: _Difference) -> Timing:
        def run(shared: Leaves, per_lane: Leaves, x0: Leaves) -> tuple[Array, Leaves]:
            solver = self.definition.fill(per_lane, shared)
            point = lax.while_loop(
                lambda carry: carry.goes_on, lambda carry: self._step(solver, carry), self._start(solver, x0)
            ).point
            return point.step, point.params

        def alone(shared: Leaves, *inputs: Leaves) -> tuple[Array, Leaves]:
            return jax.tree.map(lambda a: a[None], run(shared, *jax.tree.map(lambda a: a[0], inputs)))

        program, inputs = (
            jax.jit(jax.vmap(run, (None, 0, 0)) if len(self.lanes) > 1 else alone),
            jax.device_put(self.inputs),
        )
        (steps, params), *times = _timed(lambda: program(self.shared, *inputs))
        return Timing(
            times[0], times[1], int(np.sum(np.asarray(steps), dtype=np.int64)), difference(self.lanes, params)
        )

    def in_python(self, difference: _Difference, all_steps: np.ndarray, seconds: float) -> Timing:
        start = jax.jit(lambda shared, per_lane, x0: self._start(self.definition.fill(per_lane, shared), x0))
        step = jax.jit(lambda shared, per_lane, carry: self._step(self.definition.fill(per_lane, shared), carry))
        per_lane, x0 = jax.tree.map(lambda a: a[0], self.inputs)
        _, compile_time, _ = _timed(lambda: step(self.shared, per_lane, start(self.shared, per_lane, x0)))
        began, taken = time.perf_counter(), 0
        gaps: list[float] = []
        for index in np.random.default_rng(0).permutation(len(self.lanes)):
            per_lane, x0 = jax.device_put(jax.tree.map(lambda a, index=index: a[index], self.inputs))
            carry = start(self.shared, per_lane, x0)
            while (is_going := bool(carry.goes_on)) and time.perf_counter() < began + seconds:
                carry = step(self.shared, per_lane, carry)
            taken += int(carry.point.step)
            if is_going:
                total = int(all_steps[self.lanes].sum(dtype=np.int64))
                elapsed = time.perf_counter() - began
                return Timing(compile_time, elapsed * total / max(taken, 1), total, _largest(gaps), is_estimate=True)
            gaps.append(difference(self.lanes[index : index + 1], carry.point.params))
        return Timing(compile_time, time.perf_counter() - began, taken, _largest(gaps))

    def _step(self, solver: Solver, carry: _Carry) -> _Carry:
        """Up to the next point that the rule may judge: one step, or an epoch of minibatches."""
        objective = solver.problem.objective

        def one(_: int, moving: tuple[Evaluation, Leaves, Leaves]) -> tuple[Evaluation, Leaves, Leaves]:
            point, opt_state, _updates = moving
            updates, opt_state = solver.problem.optimizer.update(objective, point, opt_state)
            params = objective.project(jax.tree.leaves(optax.apply_updates(point.params, updates)))
            return objective.evaluate(params, point.next_state, point.step + 1), opt_state, cast_like(updates, params)

        moving, steps = (carry.point, carry.opt_state, carry.point.grad), self.max_steps - carry.point.step
        if objective.epoch == 1:
            point, opt_state, updates = one(0, moving)
        else:
            point, opt_state, updates = lax.fori_loop(0, jnp.minimum(objective.epoch, steps), one, moving)
        stop_state, cause = solver.problem.update_rule(carry.stop_state, _judged(solver, point), updates)
        return _Carry(point, opt_state, stop_state, self._goes_on(point, cause))

    def _start(self, solver: Solver, x0: Leaves) -> _Carry:
        point = solver.problem.objective.evaluate(*solver.problem.objective.first_place(x0))
        run = solver.problem.start(_judged(solver, point), x0)
        return _Carry(point, run.opt_state, run.stop_state, self._goes_on(point, run.cause))

    def _goes_on(self, point: Evaluation, cause: Array) -> Array:
        """On minibatches, a rule that waits for a review has seen only one batch, which ends nothing."""
        return (point.step < self.max_steps) & jnp.isfinite(point.loss) & ((cause == 0) | self._is_lazy)


def _judged(solver: Solver, point: Evaluation) -> Evaluation:
    """The loops pass over the whole data only where gdjax must too."""
    return solver.problem.objective.evaluate_whole(*point.place) if solver.cadence.judges_epochs else point


def _timed(call: Callable[[], T]) -> tuple[T, float, float]:
    """The answer, what the first call took more than a later one, and a later one."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 6 and sum(times[1:]) < 1):
        began = time.perf_counter()
        answer = call()
        jax.block_until_ready(getattr(answer, "params", answer))
        times.append(time.perf_counter() - began)
    return answer, max(times[0] - min(times[1:]), 0), min(times[1:])


def _largest(gaps: Sequence[float]) -> float:
    return float(np.fmax.reduce(gaps, initial=np.nan))


def _total(parts: list[Timing]) -> Timing:
    compile_times, runs, steps, gaps, estimates = zip(*parts, strict=True)
    return Timing(sum(compile_times), sum(runs), sum(steps), _largest(gaps), any(estimates))
