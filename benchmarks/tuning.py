"""`gdjax.tune` beside a grid of 64 rates over eight decades, and beside Optuna's TPE on the same range.

A search has succeeded once its best loss is within 25% of the grid's. Work is counted in runs of full length.
TPE's figure is the work that 9 of 10 seeds need, of at most 40 trials.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optuna

import gdjax
from benchmarks import kinds, networks, timing, workloads

GRID, MARGIN, TRIALS = np.geomspace(1e-6, 100, 64), 1.25, 40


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


def work_of_tpe(call: dict[str, Any], target: float) -> float:
    """The runs are looked up in a grid of 512 rates, so that ten searches cost no more than one sweep."""
    rates = np.geomspace(GRID[0], GRID[-1], 512)
    runs, needed = gdjax.sweep(**call, learning_rate=rates), []
    losses, shares = np.where(runs.failed, np.inf, runs.loss), runs.steps / call["max_steps"]
    for seed in range(10):
        study, spent = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), 0.0
        for _ in range(TRIALS):
            trial = study.ask()
            at = np.abs(np.log(rates / trial.suggest_float("rate", GRID[0], GRID[-1], log=True))).argmin()
            study.tell(trial, float(losses[at]))
            spent += shares[at]
            if losses[at] <= target:
                break
        needed.append(spent if losses[at] <= target else np.inf)
    return sorted(needed)[8]


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    print(timing.setting(), "\n\n| problem | tune's loss over the grid's | tune's work | TPE's work |\n|", "--- | " * 4)
    for name, problem in problems().items():
        call = problem | {"stop": None}
        lowest, tuned = gdjax.sweep(**call, learning_rate=GRID).best().loss, gdjax.tune(**call)
        cells = tuned.best().loss / lowest, tuned.steps.sum() / call["max_steps"], work_of_tpe(call, MARGIN * lowest)
        print("| {} | {:.2f} | {:.1f} | {:.1f} |".format(name, *cells), flush=True)


if __name__ == "__main__":
    main()
