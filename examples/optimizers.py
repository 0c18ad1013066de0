"""SGD against momentum and Adam on Rosenbrock's function, each at its own best rate."""

import functools

import matplotlib.pyplot as plt
import numpy as np
import optax

import gdjax
from gdjax import over


def rosenbrock(p):
    return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2


optimizers = {"sgd": optax.sgd, "momentum": functools.partial(optax.sgd, momentum=0.9), "adam": optax.adam}
call = {"optimizer": over(optimizers), "stop": gdjax.stop.grad_norm(1e-3), "max_steps": 30_000}
runs = gdjax.sweep(rosenbrock, [-1.2, 1], learning_rate=over(np.geomspace(1e-4, 3, 46)), **call)
print(runs)

# An axis with the optimizers' name moves with them: one run each.
rates = [runs[:, name].best(by="steps").setting["learning_rate"] for name in optimizers]
winners = gdjax.sweep(rosenbrock, [-1.2, 1], learning_rate=over(rates, "optimizer"), record=True, **call)

figure, (left, right) = plt.subplots(1, 2, figsize=(13, 4.2), layout="constrained")
gdjax.plot.sweep(runs, "steps", ax=left)
gdjax.plot.curves(winners, ax=right).set(xscale="log", xlim=(1, None))
figure.savefig("optimizers.png", dpi=130)
