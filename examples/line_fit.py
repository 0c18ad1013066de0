"""A line through 20 points, stopped when every entry of the gradient is within 1e-5."""

import jax
import jax.numpy as jnp
import numpy as np

import gdjax

X = np.c_[np.ones(20), np.arange(1, 21)]
y = np.array([3, 4, 5, 5, 2, 4, 7, 8, 11, 8, 12, 11, 13, 13, 16, 17, 18, 17, 19, 21])


def loss(theta, X, y):
    return jnp.mean((X @ theta - y) ** 2) / 2


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print(gdjax.minimize(loss, [1, 1], args=(X, y), learning_rate=0.01, stop=gdjax.stop.grad_norm(1e-5, ord=np.inf)))
