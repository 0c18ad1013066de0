"""Under plain descent, a network's sharpness rises until it meets 2 / rate, and stays there (Cohen et al., 2021)."""

import jax.numpy as jnp
import numpy as np

import gdjax

x = np.linspace(-1, 1, 20)[:, None]
y = 8 * x**4 - 8 * x**2 + 1
random = np.random.default_rng(0)
start = {"w": random.normal(size=(1, 50)), "b": random.normal(size=50), "out": random.normal(size=(50, 1)) / 7}


def loss(p):
    return jnp.mean((jnp.tanh(x @ p["w"] + p["b"]) @ p["out"] / 3 - y) ** 2) / 2


record = gdjax.Record(every=50, metrics=lambda p: {"sharpness": gdjax.sharpness(loss, p)})
runs = gdjax.sweep(loss, start, learning_rate=[0.65, 0.75, 0.85], stop=None, max_steps=3000, record=record)
ax = gdjax.plot.curves(runs, "sharpness")
for run, line in zip(runs, list(ax.lines), strict=True):
    edge = 2 / run.setting["learning_rate"]
    ax.axhline(edge, color=line.get_color(), linestyle=":")
    print(f"2 / rate is {edge:.2f}, and the sharpness rose from {run.history.metrics['sharpness'][0]:.2f}", end=" ")
    print(f"to {run.history.metrics['sharpness'].max():.2f}")
ax.set_title("Each dotted line is 2 / rate")
ax.figure.savefig("edge_of_stability.png", dpi=130)
