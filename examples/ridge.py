"""Tune a ridge penalty on held-out data, by differentiating through the fit."""

import jax
import jax.numpy as jnp
import numpy as np

import gdjax

jax.config.update("jax_enable_x64", True)

random = np.random.default_rng(0)
X = random.normal(size=(240, 30))
y = X @ random.normal(size=30) / 4 + random.normal(size=240)


def training_loss(w, penalty):
    return jnp.mean((X[:40] @ w - y[:40]) ** 2) + penalty * w @ w


def validation_loss(log_penalty):
    rule = gdjax.stop.grad_norm(1e-9)
    fit = gdjax.minimize(training_loss, np.zeros(30), args=jnp.exp(log_penalty), stop=rule, differentiate="implicit")
    return jnp.mean((X[40:] @ fit.params - y[40:]) ** 2)


tuned = gdjax.minimize(validation_loss, -4.0)
print(f"{tuned.status.name}: penalty {jnp.exp(tuned.params):.4f}, validation loss {tuned.loss:.4f}")
