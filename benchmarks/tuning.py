"""The loss that `gdjax.tune` finds with no range, over that of a grid of 64 rates across eight decades."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gdjax
from benchmarks import kinds, networks, timing, workloads

GRID, BUDGETS = np.geomspace(1e-6, 100, 64), (10, 6)


def problems() -> dict[str, dict[str, Any]]:
    classics, others, nets = workloads.load(), kinds.load(), networks.load()

    def full_batch(work: workloads.Workload, optimizer: Any, steps: int) -> dict[str, Any]:
        start = jax.tree.map(lambda leaf: leaf[0], work.starts)
        return {"fun": work.fun, "x0": start, "args": work.data, "optimizer": optimizer, "max_steps": steps}

    def on_batches(work: networks.Network, optimizer: Any, steps: int, **more: Any) -> dict[str, Any]:
        batches = gdjax.minibatches(work.data, work.batch, jax.random.key(0))
        return {
            "fun": networks.cross_entropy,
            "x0": work.params,
            "args": batches,
            "optimizer": optimizer,
            "max_steps": steps,
        } | more

    cosine = optax.warmup_cosine_decay_schedule(0, 1, 40, 400)
    rosenbrock = full_batch(classics["Rosenbrock, 2-D"], optax.sgd, 2000) | {"x0": jnp.array([-1.2, 1])}
    return {
        "digits, SGD": on_batches(nets["network, digits"], optax.sgd, 500),
        "digits, Adam": on_batches(nets["network, digits"], optax.adam, 500),
        "deep network, Adam, cosine": on_batches(nets["network, deep"], optax.adam, 400, schedule=cosine),
        "deep network, SGD": on_batches(nets["network, deep"], optax.sgd, 400),
        "attention, Adam": full_batch(others["attention"], optax.adam, 100),
        "MLP, full batch, SGD": full_batch(classics["MLP"], optax.sgd, 400),
        "line fit, SGD": full_batch(classics["line fit"], optax.sgd, 300),
        "Rosenbrock, SGD": rosenbrock,
        "pendulum, Adam": full_batch(others["ODE fit"], optax.adam, 60),
    }


def main() -> None:
    print(timing.setting(), "\n\n| problem |", " | ".join(f"budget {n}" for n in BUDGETS), "|\n| --- | --- | --- |")
    for name, problem in problems().items():
        call = problem | {"stop": None}
        lowest = gdjax.sweep(**call, learning_rate=GRID).best().loss
        ratios = (gdjax.tune(**call, budget=budget).best().loss / lowest for budget in BUDGETS)
        print("| {} | {:.2f} | {:.2f} |".format(name, *ratios), flush=True)


if __name__ == "__main__":
    main()
