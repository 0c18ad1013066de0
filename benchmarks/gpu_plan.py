"""Compile the workloads for an H100, with no card, and count what gdjax and a vmapped optax loop would launch.

The counts are for a chunk of about 2,048 steps. The compile time is that of the stepping program, with its tracing.
The exit status is 1 if a target is missed.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import gdjax
from benchmarks import h100, networks, rivals, workloads
from gdjax._build.build import build
from gdjax._build.options import Options
from gdjax._engine.group import Group
from gdjax._engine.machine import Machine
from gdjax._tracing.trees import byte_count, example

LANES, CHUNK = 2**17, 2048
SMALL = ("line fit", "Rosenbrock, 2-D", "Himmelblau", "decay fit")


class Plan(NamedTuple):
    kernels: float
    waits: float
    lanes: int
    seconds: float
    to_host: int = 0
    from_host: int = 0
    moves_state: bool = False


def plan_of_gdjax(fun: Callable[..., Any], x0: Any, **options: Any) -> Plan:
    """The engine decides as it would with a card, and its stepping stage goes to the H100's compiler."""
    machine = Machine(None, may_share=False)
    machine.platform, machine.workers, machine.free_bytes = "gpu", 1, lambda: h100.MEMORY_BYTES * 3 // 4
    started = time.perf_counter()
    group = Group(build(Options.of(gdjax.sweep, fun, x0, **options), True, "gpu"), 0, machine, False, False)
    plan, period = group.plan, group.solver.cadence.sync_period or (CHUNK if group.plan.window else 32)
    program = group.programs.trace("advance", plan, h100.device()).lower().compile(h100.OPTIONS)
    seconds, passes = time.perf_counter() - started, (max(CHUNK // period, 1), -(-period // plan.block))
    kernels, waits = (count / (passes[0] * period * plan.tiles) for count in h100.launches(program, passes))
    ((run, rows), progress), _ = program.out_info
    # A state that XLA does not update in place, or that waits on the host, is copied in every chunk.
    moves_state = group.spills or program.memory_analysis().alias_size_in_bytes < 0.9 * byte_count(run)
    state, data = byte_count(run) * group.spills, plan.capacity * group.swept_bytes * (not group.keeps_swept_data)
    to_host, from_host = byte_count((progress, rows)) + state, byte_count(run.run.cause) + state + data
    return Plan(kernels, waits, plan.capacity, seconds, to_host, from_host, moves_state)


def plan_of_loop(run: Callable[..., Any], lanes: int, steps: int, *inputs: Any) -> Plan:
    place, started = jax.sharding.make_single_device_sharding(h100.device()), time.perf_counter()
    program = jax.jit(run, in_shardings=place).lower(*jax.tree.map(example, inputs)).compile(h100.OPTIONS)
    kernels, waits = h100.launches(program, [steps])
    return Plan(kernels / steps, waits / steps, lanes, time.perf_counter() - started)


def small_cases() -> Iterator[tuple[str, Plan, Plan, bool]]:
    suite = workloads.load()
    for work, name in ((suite[name], name) for name in SMALL):
        starts, rates = np.resize(work.starts, (LANES, work.starts.shape[1])), np.resize(work.rates, LANES)
        for label, factory in {"SGD": optax.sgd, "Adam": optax.adam}.items():
            loop = jax.vmap(rivals.optax_loop(work, factory), (0, 0, None))
            theirs = plan_of_loop(loop, LANES, CHUNK, starts, rates, work.data)
            for rule in (gdjax.stop.grad_norm(work.tol), gdjax.stop.at_minimum()):
                options = {"args": work.data, "optimizer": factory, "learning_rate": gdjax.over(rates, "run")}
                ours = plan_of_gdjax(work.fun, gdjax.over(starts, "run"), stop=rule, **options)
                holds = ours.kernels <= 0.05 and ours.waits <= 0.01
                yield f"{name}, {label}, {rule.name}", ours, theirs, holds


def network_cases() -> Iterator[tuple[str, Plan, Plan, bool]]:
    params = [(np.zeros((m, n), np.float32), np.zeros(n, np.float32)) for m, n in ((784, 128), (128, 10))]
    data, rates = (np.zeros((60_000, 784), np.float32), np.zeros(60_000, np.int32)), np.geomspace(1e-4, 1, 256)
    for label, factory in {"SGD": optax.sgd, "Adam": optax.adam}.items():
        work = networks.Network(params, data, 128, 4, factory, rates)
        batches = gdjax.minibatches(data, work.batch, jax.random.key(0))
        ours = plan_of_gdjax(networks.cross_entropy, params, args=batches, optimizer=factory, learning_rate=rates)
        theirs = plan_of_loop(jax.vmap(work.train, (0, None)), len(rates), work.steps, rates, data)
        yield f"784-128-10, {label}", ours, theirs, ours.lanes >= 64 and ours.kernels <= theirs.kernels + 2


def main() -> None:
    print(f"JAX {jax.__version__}. Each cell has gdjax's figure, and then the loop's.\n")
    columns = "kernels a step", "host waits a step", "lanes", "compile, s", "kB to and from the host a chunk", "target"
    print("| workload |", " | ".join(columns), "|\n|", "--- | " * (len(columns) + 1))
    missed = 0
    for cases in (small_cases, network_cases):
        for name, ours, theirs, holds in cases():
            holds &= not ours.moves_state
            cells = [
                f"{a:{form}}; {b:{form}}" for a, b, form in zip(ours, theirs, (".3g", ".2g", ",", ".1f"), strict=False)
            ]
            cells += [f"{ours.to_host / 1e3:,.0f} and {ours.from_host / 1e3:,.0f}", "holds" if holds else "MISSED"]
            print(f"| {name} |", " | ".join(cells), "|", flush=True)
            missed += not holds
    raise SystemExit(missed > 0)


if __name__ == "__main__":
    main()
