"""The problems. Each runs every start at every rate, until the gradient norm is within `tol`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets

import gdjax


class Workload(NamedTuple):
    fun: Callable[..., Any]
    data: tuple[Any, ...]
    starts: Any
    rates: np.ndarray
    tol: float
    budget: int

    def sweep(self, **options: Any) -> gdjax.Sweep:
        call = {"args": self.data, "stop": gdjax.stop.grad_norm(self.tol), "max_steps": self.budget} | options
        return gdjax.sweep(self.fun, gdjax.over(self.starts), learning_rate=gdjax.over(self.rates), **call)


def least_squares(theta, X, y):
    return jnp.mean(jnp.square(X @ theta - y)) / 2


def valley(x):
    head, tail = x[:-1], x[1:]
    return jnp.sum((head - 1) ** 2 + 100 * (tail - head**2) ** 2)


def four_wells(point):
    x, y = point
    return (x * x + y - 11) ** 2 + (x + y * y - 7) ** 2


def decay(p, t, y):
    height, rate, level = p
    return jnp.mean(jnp.square(height * jnp.exp(-rate * t) + level - y))


def logistic(w, X, side):
    return jax.nn.softplus(-side * (X @ w)).mean() + w @ w / 200


def network(layers, X, targets):
    return jnp.square(jnp.tanh(X @ layers[0]) @ layers[1] - targets).sum(axis=1).mean() / 2


def load(lanes_factor: int = 1) -> dict[str, Workload]:
    """Five small problems, two large ones, and one sweep that is too short for gdjax to win."""

    def box(half_width: float, count: int, *shape: int) -> np.ndarray:
        return np.float32(np.random.default_rng(0).uniform(-half_width, half_width, (count * lanes_factor, *shape)))

    heights = np.array([3, 4, 5, 5, 2, 4, 7, 8, 11, 8, 12, 11, 13, 13, 16, 17, 18, 17, 19, 21])
    line = np.vander(np.arange(1, 21), 2, increasing=True), heights
    t = np.linspace(0, 3, 32)
    tumours, is_benign = datasets.load_breast_cancer(return_X_y=True)
    cancer = (tumours - tumours.mean(0)) / tumours.std(0), 2 * is_benign - 1
    images, digit = datasets.load_digits(return_X_y=True)
    digits, layers = (images[:512] / 16, np.eye(10)[digit[:512]]), (box(0.2, 1, 64, 32), box(0.3, 1, 32, 10))
    span = np.geomspace
    table = {
        "line fit": (least_squares, line, box(0, 1, 2) + 1, span(1e-4, 1, 4096), 1e-3, 10_000),
        "Rosenbrock, 2-D": (valley, (), box(2, 4096, 2), np.array([1e-3]), 1e-2, 20_000),
        "Rosenbrock, 10-D": (valley, (), box(2, 4096, 10), np.array([5e-4]), 1e-2, 3000),
        "Himmelblau": (four_wells, (), box(5, 256, 2), span(1e-3, 0.1, 128), 1e-3, 2000),
        "decay fit": (decay, (t, 2 * np.exp(-1.3 * t) + 0.5), box(1, 64, 3) + 1, span(1e-2, 2, 64), 1e-4, 2000),
        "logistic": (logistic, cancer, box(0, 1, 30), span(1e-2, 100, 256), 1e-3, 2000),
        "MLP": (network, digits, layers, span(1e-2, 10, 32), 3e-2, 1000),
        "8 short runs": (four_wells, (), box(5, 1, 2), span(5e-3, 1e-2, 8), 1e-3, 100),
    }
    return {
        name: Workload(fun, tuple(jnp.asarray(array, jnp.float32) for array in data), *rest)
        for name, (fun, data, *rest) in table.items()
    }
