"""The boundary between training and diverging, over one rate for each layer of a small tanh network.

The experiment is from Sohl-Dickstein, "The boundary of neural network trainability is fractal", arXiv 2402.06184.
Give a side length, such as 512, for a finer picture.
"""

import sys

import jax.numpy as jnp
import numpy as np

import gdjax
from gdjax import over

WIDTH = 4
random = np.random.default_rng(1)
X, y = random.normal(size=(WIDTH**2 + WIDTH, WIDTH)), random.normal(size=WIDTH**2 + WIDTH)
weights = {"hidden": random.normal(size=(WIDTH, WIDTH)), "output": random.normal(size=WIDTH)}


def loss(w):
    return jnp.mean((jnp.tanh(X @ w["hidden"] / WIDTH**0.5) @ w["output"] / WIDTH - y) ** 2)


side = int(sys.argv[1]) if len(sys.argv) > 1 else 128
rates = {"hidden": over(np.geomspace(0.3, 30, side)), "output": over(np.geomspace(10, 30, side))}
runs = gdjax.sweep(loss, weights, learning_rate=rates, stop=None, max_steps=500)
print(runs)

ax = gdjax.plot.sweep(runs)
ax.set_title("Loss after 500 steps")
ax.figure.savefig("fractal.png", dpi=150)
