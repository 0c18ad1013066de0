"""4,096 learning rates on the line fit, beside optax.sgd."""

import numpy as np
from line_fit import X, loss, y

import gdjax

rates = np.geomspace(1e-4, 1, 4096)
call = {"args": (X, y), "learning_rate": gdjax.over(rates), "stop": gdjax.stop.grad_norm(1e-3)}

runs = gdjax.sweep(loss, [1, 1], **call)
print(runs)
print(f"\nBest rate, by steps to converge: {runs.best(by='steps').setting['learning_rate']:.6f}")
print(f"Divergence begins at:            {rates[runs.loss > loss(np.ones(2), X, y)].min():.6f}")
print(f"Theory, 2/L:                     {2 / gdjax.sharpness(loss, [1, 1], args=(X, y)):.6f}")

print("\nTiming the same sweep beside optax.sgd...", flush=True)
print(gdjax.benchmark.against_optax(loss, [1, 1], **call))
