"""Adam's best rate falls as a network gets wider. Under muP (Yang et al., 2022) it hardly moves."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits

import gdjax
from gdjax import over

images, labels = load_digits(return_X_y=True)
seeds, widths = jax.random.split(jax.random.key(0), 3), (32, 128, 512)


def loss(p, batch, shrink):
    """Scaling a matrix here, and its start inversely, scales Adam's rate for it. Under muP, `shrink` is 32 / width."""
    hidden = jax.nn.relu(jax.nn.relu(batch[0] @ p["in"]) @ p["hidden"] * shrink)
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ p["out"] * shrink, batch[1]).mean()


def sweep(width, shrink):
    random = np.random.default_rng(width)
    start = {
        "in": random.normal(size=(len(seeds), 64, width)) / 8,
        "hidden": random.normal(size=(len(seeds), width, width)) / width**0.5 / shrink,
        "out": np.zeros((len(seeds), width, 10)),
    }
    args = gdjax.minibatches((images / 16, labels), 32, over(seeds, "seed")), shrink
    rates = np.geomspace(3e-4, 0.3, 10)
    return gdjax.sweep(loss, over(start, "seed"), args=args, optimizer=optax.adam, learning_rate=rates, max_steps=60)


figure, axes = plt.subplots(1, 2, figsize=(12, 4), sharey=True, layout="constrained")
for ax, name in zip(axes, ("standard", "muP"), strict=True):
    study = gdjax.concat({width: sweep(width, 32 / width if name == "muP" else 1.0) for width in widths}, "width")
    gdjax.plot.sweep(study, ax=ax).set_title(name)
    for width in widths:
        print(f"{name}, width {width}: {study.select(width=width).best(across='seed').setting['learning_rate']:.2g}")
axes[0].get_legend().remove()
figure.savefig("mup.png", dpi=130)
