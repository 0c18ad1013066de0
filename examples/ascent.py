"""Gradient ascent: the mean and the spread that make a sample most likely."""

import jax.numpy as jnp
from jax.scipy.stats import norm

import gdjax


def log_likelihood(p, sample):
    return jnp.mean(norm.logpdf(sample, p["mean"], jnp.exp(p["log_std"])))


sample = jnp.array([2.0, 4, 4, 4, 5, 5, 7, 9])
result = gdjax.maximize(log_likelihood, {"mean": 0, "log_std": 1}, args=sample, learning_rate=0.2)
print(result)
print(f"mean {result.params['mean']:.3f}, standard deviation {jnp.exp(result.params['log_std']):.3f}")
