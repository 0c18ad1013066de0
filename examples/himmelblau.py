"""Many starts on a function with four minima, and which start leads where."""

import numpy as np

import gdjax


def himmelblau(p):
    return (p[0] ** 2 + p[1] - 11) ** 2 + (p[0] + p[1] ** 2 - 7) ** 2


side = np.linspace(-6, 6, 512)
starts = np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2)
runs = gdjax.sweep(himmelblau, gdjax.over(starts), learning_rate=0.01, stop=gdjax.stop.grad_norm(1e-4))
for minimum in runs.minima(tol=0.01):
    print(f"({minimum.params[0]:6.3f}, {minimum.params[1]:6.3f}) from {minimum.count:,} starts")

ax = gdjax.plot.basins(runs, tol=0.01)
ax.set(title="Himmelblau's basins, 512 x 512 starts", aspect="equal")
ax.figure.savefig("himmelblau.png", dpi=130)
