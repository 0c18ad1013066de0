"""For the same number of epochs, SGD's best rate grows with the size of the batch, until it meets the stable limit."""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import gdjax
from gdjax import over

images, labels = load_digits(return_X_y=True)
data, seeds = (images[:1536] / 16, labels[:1536]), jax.random.split(jax.random.key(0), 5)
random = np.random.default_rng(0)
start = {"hidden": random.normal(size=(5, 64, 32)) / 8, "out": random.normal(size=(5, 32, 10)) / 6}


def loss(p, batch):
    logits = jax.nn.relu(batch[0] @ p["hidden"]) @ p["out"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def sweep(size):
    batches, rates = gdjax.minibatches(data, size, over(seeds, "seed")), np.geomspace(3e-3, 3, 16)
    return gdjax.sweep(
        loss, over(start, "seed"), args=batches, learning_rate=rates, stop=None, max_steps=5 * 1536 // size
    )


study = gdjax.concat({size: sweep(size) for size in (2, 8, 32, 128)}, "batch size")
print(study)
gdjax.plot.sweep(study).figure.savefig("batch_size.png", dpi=130)
