"""Four optimizers on the digits, each with all its settings tuned, and with the spread of three seeds."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits

import gdjax
from gdjax import between, over

(x, y), random = load_digits(return_X_y=True), np.random.default_rng(0)
start = {"hidden": random.normal(size=(3, 64, 32)) / 8, "out": random.normal(size=(3, 32, 10)) / 6}
seeds = jax.random.split(jax.random.key(0), 3)


def loss(p, batch):
    logits = jax.nn.relu(batch[0] / 16 @ p["hidden"]) @ p["out"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def search(optimizers, schedule, **hyperparams):
    return gdjax.tune(
        loss,
        over(start, "seed"),
        args=gdjax.minibatches((x[::2], y[::2]), 64, over(seeds, "seed")),
        optimizer=over(optimizers),
        hyperparams=hyperparams,
        schedule=schedule,
        record=gdjax.Record(14, metrics=lambda p, rows: {"val": loss(p, rows)}, args=((x[1::2], y[1::2]),)),
        monitor="val",
        stop=None,
        max_steps=280,
        budget=12,
    )


adam = {"b1": between(0.1, 0.99), "b2": between(0.8, 0.9999), "weight_decay": between(1e-3, 10)}
optimizers = {"SGD": optax.sgd, "AdamW": optax.adamw, "Muon": optax.contrib.muon}
cosine = optax.cosine_decay_schedule(1, 280)
scheduled = search(optimizers, cosine, momentum=between(0.1, 0.99), beta=between(0.1, 0.99), **adam)
free = search({"schedule-free": optax.contrib.schedule_free_adamw}, None, **adam)
runs = gdjax.concat({"cosine": scheduled, "none": free}, "decay")
print(runs)
winners = runs.best(per="optimizer", across="seed")

top, bottom = plt.figure(figsize=(14, 7.5), layout="constrained").subfigures(2)
gdjax.plot.sweep(runs, ax=top.subplots())
gdjax.plot.curves(winners, y="val", ax=bottom.subplots())
plt.savefig("tuned_optimizers.png", dpi=110)
