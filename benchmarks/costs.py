"""What scale and features cost: python -m benchmarks.costs"""

import resource
from collections.abc import Callable

import jax
import numpy as np

import gdjax
from benchmarks import rivals, timing, workloads


def many_lanes() -> None:
    for lanes in (10**5, 10**6):
        starts = np.random.default_rng(0).uniform(-5, 5, (lanes, 2))
        work = workloads.Workload(workloads.four_wells, (), starts, np.array([2e-3]), 1e-3, 2000)
        runs = work.sweep()
        times = timing.best_times({"sweep": work.sweep, "minima": runs.minima}, rounds=2)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{lanes:,} lanes: {times['sweep']:.3f} s, minima {times['minima']:.3f} s, process peak {peak:.2f} GB")


def tenfold() -> None:
    """Least squares by a fixed number of steps, with one size at a time made ten times larger."""

    def sweep(steps: int = 300, parameters: int = 50, rows: int = 2000) -> Callable[[], gdjax.Sweep]:
        data = jax.device_put((np.random.default_rng(0).normal(size=(rows, parameters)), np.ones(rows)))
        work = workloads.Workload(workloads.least_squares, data, np.zeros((1, parameters)), np.full(16, 1e-3), 0, steps)
        work.sweep(stop=None, record=True)
        return lambda: work.sweep(stop=None, record=True)

    calls = {
        "usual": sweep(),
        "steps": sweep(steps=3000),
        "parameters": sweep(parameters=500),
        "rows": sweep(rows=20_000),
    }
    times = timing.best_times(calls, rounds=2)
    print("ten times the", ", ".join(f"{name}: {times[name] / times['usual']:.1f}x" for name in list(calls)[1:]))


def short_call() -> None:
    def call() -> gdjax.Result:
        return gdjax.minimize(workloads.valley, [-1.2, 1], learning_rate=1e-3, max_steps=5)

    call()
    print(f"a warm minimize of 5 steps: {timing.best_times({'call': call})['call'] * 1e3:.1f} ms")


def long_run(work: workloads.Workload) -> None:
    work = work._replace(tol=0.0, budget=1_000_000)
    x0, loop = work.starts[0], jax.jit(rivals.optax_loop(work))
    options = {"learning_rate": 1e-8, "stop": gdjax.stop.grad_norm(0), "max_steps": work.budget}
    calls = {
        "ours": lambda: gdjax.minimize(work.fun, x0, args=work.data, **options),
        "loop": lambda: loop(x0, 1e-8, work.data),
    }
    steps = {"ours": int(calls["ours"]().steps), "loop": int(calls["loop"]()[0])}
    paces = {name: seconds / steps[name] * 1e9 for name, seconds in timing.best_times(calls).items()}
    print(f"one long line fit: {paces['ours']:.0f} ns a step; the bare loop {paces['loop']:.0f} ns")


def recording(work: workloads.Workload) -> None:
    calls = {"off": work.sweep, "on": lambda: work.sweep(record=True)}
    for call in calls.values():
        call()
    times = timing.best_times(calls, rounds=8)
    print(f"record=True on the MLP: {times['on'] / times['off'] - 1:+.1%}")


def pruning(work: workloads.Workload, first: int) -> None:
    calls = {
        "full": lambda: work.sweep(stop=None, max_steps=600),
        "pruned": lambda: work.sweep(stop=None, max_steps=600, prune=gdjax.Halving(first)),
    }
    best = {name: call().best().loss for name, call in calls.items()}
    times = timing.best_times(calls, rounds=5)
    saving, change = times["full"] / times["pruned"], best["pruned"] / best["full"] - 1
    print(f"Halving({first}) on the MLP: {saving:.1f}x less time, best loss {change:+.0%}")


if __name__ == "__main__":
    print(timing.setting())
    many_lanes()
    short_call()
    tenfold()
    suite = workloads.load()
    long_run(suite["line fit"])
    recording(suite["MLP"])
    for first in (5, 10):
        pruning(suite["MLP"], first)
