"""What the default rule and many leaves cost, compiling included: python -m benchmarks.first_calls"""

import functools
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import gdjax
from benchmarks import rivals, timing, workloads
from gdjax._lowering import compiled


def first_times(calls: dict[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    """The contenders take turns, each without gdjax's compilations, and each keeps its best."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            compiled.programs.cache_clear()
            times[name].append(timing.once(call)[1])
    return {name: min(found) for name, found in times.items()}


def default_rule(name: str, work: workloads.Workload) -> tuple[float, float]:
    calls = {"grad_norm": work.sweep, "default": functools.partial(work.sweep, stop=gdjax.stop.at_minimum())}
    first = first_times(calls)
    steps = {rule: int(call().steps.sum()) for rule, call in calls.items()}
    paces = {rule: seconds / steps[rule] for rule, seconds in timing.best_times(calls).items()}
    ratio, extra = paces["default"] / paces["grad_norm"], first["default"] - first["grad_norm"]
    print(f"{name}: the default rule takes {ratio:.2f}x the time per step, and {extra:.2f} s more on the first call")
    return ratio, extra


def many_leaves(count: int) -> None:
    def fun(leaves):
        return sum(jnp.sum((leaf - index) ** 2) for index, leaf in enumerate(leaves))

    starts, rates = [np.ones((1, 3), np.float32)] * count, np.array([0.01, 0.03, 0.1], np.float32)
    work = workloads.Workload(fun, (), tuple(starts), rates, 1e-3, 100)

    def plain() -> object:
        return jax.jit(jax.vmap(rivals.optax_loop(work), (None, 0, None)))(tuple(x[0] for x in starts), rates, ())

    times = first_times({"gdjax": work.sweep, "vmap": plain}, rounds=1)
    print(f"{count} leaves: the first call takes {times['gdjax']:.1f} s, and a vmapped loop's {times['vmap']:.1f} s")


if __name__ == "__main__":
    print(timing.setting())
    small = list(workloads.load().items())[:5]
    ratios, extras = zip(*(default_rule(*item) for item in small), strict=True)
    print(f"medians: {statistics.median(ratios):.2f}x, {statistics.median(extras):.2f} s")
    for count in (25, 100, 200):
        many_leaves(count)
