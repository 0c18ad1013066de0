"""Steps to a gradient norm of 1e-5 in float64, for each step rule: python -m benchmarks.step_rules

Rules that need a rate get the best of 60. Line searches also evaluate the loss at least once more in each step.
"""

import jax
import numpy as np
import optax

import gdjax
from benchmarks import workloads
from gdjax import steps

RATES = gdjax.over(np.geomspace(1e-4, 100, 60))
RULES = {
    "fixed rate, tuned": {"learning_rate": RATES},
    "`silver`, tuned": {
        "optimizer": lambda learning_rate: optax.sgd(steps.silver(1 / learning_rate)),
        "learning_rate": RATES,
    },
    "`nesterov_restart`, tuned": {"optimizer": steps.nesterov_restart, "learning_rate": RATES},
    "Armijo (optax)": {
        "optimizer": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(50, max_learning_rate=100))
    },
    "`malitsky_mishchenko`": {"optimizer": steps.malitsky_mishchenko()},
    "`barzilai_borwein`": {"optimizer": steps.barzilai_borwein()},
    "no rate (`self_tuning`)": {},
    "`optax.lbfgs`": {"optimizer": optax.lbfgs()},
}


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    suite = workloads.load()
    starts = {"line fit": [1, 1], "Rosenbrock, 2-D": [-1.2, 1], "decay fit": [1, 1, 1], "logistic": np.zeros(30)}
    print("| rule |", " | ".join(starts), "|\n|", " ".join(["--- |"] * (len(starts) + 1)))
    for label, rule in RULES.items():
        cells = []
        for name, x0 in starts.items():
            runs = gdjax.sweep(
                suite[name].fun,
                gdjax.over(np.array([x0])),
                args=suite[name].data,
                stop=gdjax.stop.grad_norm(1e-5),
                max_steps=30_000,
                **rule,
            )
            cells.append(f"{runs.best(by='steps').steps:,}" if runs.converged.any() else "over 30,000")
        print(f"| {label} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
