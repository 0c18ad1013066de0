"""SGD, momentum, Adam and Muon on the digits, each at its own best rate, with the spread of five seeds."""

import functools

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits

import gdjax
from gdjax import over

data, seeds, random = load_digits(return_X_y=True), jax.random.split(jax.random.key(0), 5), np.random.default_rng(0)
start = {"hidden": random.normal(size=(5, 64, 32)) / 8, "out": random.normal(size=(5, 32, 10)) / 6}


def loss(p, batch):
    logits = jax.nn.relu(batch[0] / 16 @ p["hidden"]) @ p["out"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


momentum = functools.partial(optax.sgd, momentum=0.9)
optimizers = {"SGD": optax.sgd, "momentum": momentum, "Adam": optax.adam, "Muon": optax.contrib.muon}
runs = gdjax.tune(
    loss,
    over(start, "seed"),
    args=gdjax.minibatches(data, 64, over(seeds, "seed")),
    optimizer=over(optimizers),
    schedule=optax.cosine_decay_schedule(1, 300),
    stop=None,
    max_steps=300,
    record=gdjax.Record(every=10),
)
winners = {name: runs.select(optimizer=name).best(across="seed") for name in optimizers}
for name, best in winners.items():
    print(f"{name}: rate {best.setting['learning_rate']:.2g}, loss {best.loss.mean():.2g} +- {best.loss.std():.1g}")

figure, (left, right) = plt.subplots(1, 2, figsize=(13, 4.2), layout="constrained")
gdjax.plot.sweep(runs, ax=left)
gdjax.plot.curves(gdjax.concat(list(winners.values())), ax=right)
figure.savefig("tuned_optimizers.png", dpi=130)
