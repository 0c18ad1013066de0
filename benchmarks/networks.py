"""Learning-rate sweeps of networks on minibatches, with gdjax's default settings, and the same sweeps in optax."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from sklearn import datasets

import gdjax


def cross_entropy(params, batch):
    activations, labels = batch
    for depth, (weights, bias) in enumerate(params):
        activations = (jax.nn.relu(activations) if depth else activations) @ weights + bias
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(activations, labels))


class Network(NamedTuple):
    params: Any
    data: tuple[jax.Array, jax.Array]
    batch: int
    epochs: int
    optimizer: Callable[..., optax.GradientTransformation]
    rates: np.ndarray

    def contenders(self) -> dict[str, Callable[[], Any]]:
        """Each returns the runs' last losses on the whole data."""
        lockstep = jax.jit(jax.vmap(self.train, (0, None)))
        in_turn = jax.jit(lambda rates, data: lax.map(lambda rate: self.train(rate, data), rates))
        calls = {"gdjax": self._sweep, "vmap": lambda: lockstep(self.rates, self.data)}
        return calls | {"lax.map": lambda: in_turn(self.rates, self.data)} if jax.default_backend() == "cpu" else calls

    @property
    def steps(self) -> int:
        return self.epochs * len(self.data[1]) // self.batch

    def _sweep(self) -> np.ndarray:
        batches = gdjax.minibatches(self.data, self.batch, jax.random.key(1))
        options = {"optimizer": self.optimizer, "learning_rate": self.rates, "max_steps": self.steps}
        return gdjax.sweep(cross_entropy, self.params, args=batches, **options).loss

    def train(self, rate, data):
        optimizer, rows = self.optimizer(rate), jnp.arange(len(data[1]))
        shuffles = jax.random.permutation(jax.random.key(1), jnp.tile(rows, (self.epochs, 1)), 1, independent=True)

        def update(carry, chosen):
            grad = jax.grad(cross_entropy)(carry[0], (data[0][chosen], data[1][chosen]))
            change, opt_state = optimizer.update(grad, carry[1], carry[0])
            return (optax.apply_updates(carry[0], change), opt_state), None

        batches = shuffles.ravel()[: self.steps * self.batch].reshape(self.steps, -1)
        (params, _), _ = lax.scan(update, (self.params, optimizer.init(self.params)), batches)
        return cross_entropy(params, data)


def agreement(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The share of runs whose last losses are within a factor of 2. The contenders shuffle differently."""
    return float(np.mean(np.abs(np.log2(ours / np.asarray(theirs))) < 1))


def load() -> dict[str, Network]:
    random = np.random.default_rng(0)

    def layers(*widths: int) -> Any:
        shapes = itertools.pairwise(widths)
        return [(jnp.float32(random.normal(0, (2 / m) ** 0.5, (m, n))), jnp.zeros(n)) for m, n in shapes]

    def teacher(rows: int, features: int) -> tuple[jax.Array, jax.Array]:
        inputs = jnp.float32(random.normal(size=(rows, features)))
        return inputs, jnp.argmax(inputs @ jnp.float32(random.normal(size=(features, 10))), axis=1)

    images, labels = datasets.load_digits(return_X_y=True)
    digits, span = (jnp.float32(images / 16), jnp.asarray(labels)), np.geomspace
    return {
        "network, digits": Network(layers(64, 48, 10), digits, 32, 20, optax.sgd, span(1e-3, 0.1, 48)),
        "network, wide": Network(layers(784, 256, 10), teacher(10_000, 784), 100, 4, optax.adam, span(1e-5, 3e-4, 8)),
        "network, deep": Network(layers(*[48] * 10, 10), teacher(4096, 48), 64, 10, optax.adam, span(1e-5, 1e-3, 12)),
    }
