"""A CNN with BatchNorm and dropout on the digits, over peak rate and seed, picked by validation accuracy."""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import gdjax
from gdjax import over


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(nn.Conv(8, (3, 3), use_bias=False)(x)))
        return nn.Dense(10)(nn.Dropout(0.2, deterministic=not train)(x.reshape(len(x), -1)))


images, labels = load_digits(return_X_y=True)
images = np.float32(images.reshape(-1, 8, 8, 1))
train, held_out, steps = (images[:1400], labels[:1400]), (images[1400:], labels[1400:]), 8 * 25


def loss(params, stats, batch, key):
    logits, stats = CNN().apply({"params": params, **stats}, batch[0], True, rngs=key, mutable="batch_stats")
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), stats


def metrics(params, stats):
    return {"accuracy": (CNN().apply({"params": params, **stats}, held_out[0], False).argmax(1) == held_out[1]).mean()}


seeds = jax.random.split(jax.random.key(0), 2)
variables = jax.vmap(lambda key: CNN().init(key, images[:1], False))(seeds)
runs = gdjax.sweep(
    loss,
    over(variables["params"], "seed"),
    state=over({"batch_stats": variables["batch_stats"]}, "seed"),
    args=(gdjax.minibatches(train, 56, over(seeds, "seed")), gdjax.keys(over(seeds, "seed"))),
    optimizer=optax.adamw,
    learning_rate=over(np.geomspace(1e-3, 1, 4)),
    schedule=optax.warmup_cosine_decay_schedule(0, 1, 25, steps),
    max_steps=steps,
    record=gdjax.Record(every=25, metrics=metrics),
    monitor="-accuracy",
    checkpoint="cnn.npz",
)
print(runs)
