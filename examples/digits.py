"""16 rates x 4 seeds x {sgd, adam} for an MLP on minibatches. Stop it at any time, and run it again to carry on."""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import gdjax
from gdjax import over

images, labels = load_digits(return_X_y=True)
train, held_out = (images[:1400] / 16, labels[:1400]), (images[1400:] / 16, labels[1400:])


def init(key):
    first, second = jax.random.split(key)
    return {"hidden": jax.random.normal(first, (64, 32)) / 8, "out": jax.random.normal(second, (32, 10)) / 6}


def loss(p, batch):
    logits = jax.nn.relu(batch[0] @ p["hidden"]) @ p["out"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


seeds = jax.random.split(jax.random.key(0), 4)
runs = gdjax.sweep(
    loss,
    over(jax.vmap(init)(seeds), "seed"),
    args=gdjax.minibatches(train, 64, over(seeds, "seed")),
    learning_rate=over(np.geomspace(1e-4, 10, 16)),
    optimizer=over({"sgd": optax.sgd, "adam": optax.adam}),
    max_steps=660,
    record=gdjax.Record(every=22, metrics=lambda p: {"validation": loss(p, held_out)}),
    monitor="validation",
    checkpoint="digits.npz",
)
print(runs)
gdjax.plot.sweep(runs).figure.savefig("digits.png", dpi=130)
