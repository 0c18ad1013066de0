"""gdjax beside `optax.sgd`, on your own objective."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from gdjax import analysis, api
from gdjax.call import Call, prepare
from gdjax.engine import compiled
from gdjax.engine.tile import take_apart
from gdjax.optimizers import Descent, SelfTuning
from gdjax.options import SweepOptions
from gdjax.problem import Problem
from gdjax.trees import Array, Leaves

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


def against_optax(fun: Callable[..., Any], x0: Any, **options: Any) -> Comparison:
    """Time a call of `sweep` or `minimize`, given by its arguments, beside two loops around `optax.sgd`.

    The loops use the same stopping rule, and `optimizer` if there is one. They end at a non-finite loss, and do
    not look for stalls. The Python loop gets 2 seconds. A run that failed or ended worse than it began
    counts in no difference.
    """
    for name in ("prune", "time_limit", "callback", "resume", "keep_best"):
        if options.get(name):
            raise TypeError(f"against_optax takes no {name}: the loops would not take the same steps.")
    settings = SweepOptions(fun, x0, **options)
    call = prepare(settings, -1 if settings.maximize else 1, is_sweep=True)
    if any(isinstance(problem.stepper, SelfTuning) for problem in call.problems):
        raise ValueError("against_optax needs a learning_rate or an optimizer for optax to use.")
    solve: Any = api.sweep if call.grid.shape else api.maximize if options.pop("maximize", False) else api.minimize
    compiled.stages.cache_clear()
    result, compile_time, run_time = _timed(lambda: solve(fun, x0, **options))
    ours = Timing(compile_time, run_time, int(np.sum(result.steps, dtype=np.int64)), 0.0)
    answers = analysis.as_rows(result.params, call.grid.size)
    is_fair = np.ravel(analysis.scores(result) <= result.evidence["start_loss"] * (-1 if result.maximized else 1))

    def difference(lanes: Array, params: Leaves) -> float:
        gaps = np.abs(analysis.as_rows(params, len(lanes)) - answers[lanes])[is_fair[lanes]]
        return float(gaps.max()) if gaps.size else np.nan

    loops = [_Loops(call, team) for team in range(len(call.problems))]
    rows = [
        [loop.compiled(difference) for loop in loops],
        [loop.in_python(difference, np.ravel(result.steps), _PYTHON_SECONDS / len(loops)) for loop in loops],
    ]
    return Comparison(ours, _total(rows[0]), _total(rows[1]))


class _Loops:
    """The loop that a user would write, over `(point, memory, rule's state, whether to go on)`."""

    def __init__(self, call: Call, team: int) -> None:
        self.max_steps, self.lanes = call.max_steps, call.lanes(team)
        self.form, shared, own = take_apart(call.problems[team])
        self.shared = jax.device_put(shared)
        self.inputs = call.grid.by_lane(own, self.lanes), call.grid.by_lane(call.x0, self.lanes)

    def compiled(self, difference: Callable[..., float]) -> Timing:
        def run(shared: Leaves, own: Leaves, x0: Leaves) -> tuple[Array, Leaves]:
            problem = self.form.problem(shared, own)
            here = lax.while_loop(
                lambda carry: carry[-1], lambda carry: self._step(problem, carry), self._start(problem, x0)
            )[0]
            return here.step, here.params

        def alone(shared: Leaves, *inputs: Leaves) -> Any:
            return jax.tree.map(lambda a: a[None], run(shared, *jax.tree.map(lambda a: a[0], inputs)))

        program, inputs = (
            jax.jit(jax.vmap(run, (None, 0, 0)) if len(self.lanes) > 1 else alone),
            jax.device_put(self.inputs),
        )
        (steps, params), *times = _timed(lambda: program(self.shared, *inputs))
        return Timing(
            times[0], times[1], int(np.sum(np.asarray(steps), dtype=np.int64)), difference(self.lanes, params)
        )

    def in_python(self, difference: Callable[..., float], all_steps: Array, seconds: float) -> Timing:
        start = jax.jit(lambda shared, own, x0: self._start(self.form.problem(shared, own), x0))
        step = jax.jit(lambda shared, own, carry: self._step(self.form.problem(shared, own), carry))
        own, x0 = jax.tree.map(lambda a: a[0], self.inputs)
        _, compile_time, _ = _timed(lambda: step(self.shared, own, start(self.shared, own, x0)))
        began, taken = time.perf_counter(), 0
        gaps: list[float] = []
        for index in np.random.default_rng(0).permutation(len(self.lanes)):
            own, x0 = jax.device_put(jax.tree.map(lambda a, index=index: a[index], self.inputs))
            carry = start(self.shared, own, x0)
            while (is_going := bool(carry[-1])) and time.perf_counter() < began + seconds:
                carry = step(self.shared, own, carry)
            taken += int(carry[0].step)
            if is_going:
                total = int(all_steps[self.lanes].sum(dtype=np.int64))
                elapsed = time.perf_counter() - began
                return Timing(compile_time, elapsed * total / max(taken, 1), total, _largest(gaps), is_estimate=True)
            gaps.append(difference(self.lanes[index : index + 1], carry[0].params))
        return Timing(compile_time, time.perf_counter() - began, taken, _largest(gaps))

    def _step(self, problem: Problem, carry: Any) -> Any:
        """Up to the next point that the rule judges: one step, or an epoch of minibatches."""

        def one(_: Any, moving: Any) -> Any:
            here, memory, _ = moving
            updates, memory = _optax_update(problem, here, memory)
            params = problem.objective.project(optax.apply_updates(here.params, updates))
            return problem.objective.evaluate(params, here.step + 1), memory, updates

        here, memory, rule_state, _ = carry
        moving, epoch = (here, memory, here.grad), problem.objective.epoch
        here, memory, updates = (
            one(0, moving)
            if epoch == 1
            else lax.fori_loop(0, jnp.minimum(epoch, self.max_steps - here.step), one, moving)
        )
        point = problem.point(problem.on_whole_data(here), updates)
        rule_state = None if problem.rule is None else problem.rule.update(rule_state, point)
        return here, memory, rule_state, self._goes_on(problem, rule_state, point)

    def _start(self, problem: Problem, x0: Leaves) -> Any:
        here = problem.objective.evaluate(problem.objective.project(x0), jnp.int32(0))
        point = problem.point(problem.on_whole_data(here), list(map(jnp.zeros_like, x0)))
        rule_state = None if problem.rule is None else problem.rule.init(point)
        return (
            here,
            problem.stepper.init(problem.objective, here.params),
            rule_state,
            self._goes_on(problem, rule_state, point),
        )

    def _goes_on(self, problem: Problem, rule_state: Any, point: Any) -> Array:
        return (point.step < self.max_steps) & jnp.isfinite(point.loss) & (problem.verdict(rule_state, point) == 0)


def _optax_update(problem: Problem, here: Any, memory: Leaves) -> tuple[Leaves, Leaves]:
    stepper = problem.stepper
    if not isinstance(stepper, Descent):
        return stepper.update(problem.objective, here, memory)
    sgds = [optax.sgd(rate) for rate in stepper.rates_at(here)]
    return [sgd.update(g.conj(), sgd.init(g))[0] for sgd, g in zip(sgds, here.grad, strict=True)], memory


def _timed(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """The answer, what the first call took more than a later one, and a later one."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 6 and sum(times[1:]) < 1):
        began = time.perf_counter()
        answer = jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return answer, max(times[0] - min(times[1:]), 0), min(times[1:])


def _largest(gaps: Any) -> float:
    return float(np.fmax.reduce(gaps, initial=np.nan))


def _total(parts: list[Timing]) -> Timing:
    compile_times, runs, steps, gaps, estimates = zip(*parts, strict=True)
    return Timing(sum(compile_times), sum(runs), sum(steps), _largest(gaps), any(estimates))
