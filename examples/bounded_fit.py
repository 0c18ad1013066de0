"""A decay curve whose level may not fall below zero, fitted with no learning rate."""

import jax.numpy as jnp
import optax

import gdjax

t = jnp.linspace(0, 4, 50)
measured = 2 * jnp.exp(-1.3 * t) - 0.05  # The instrument reads a little low, so the bound binds.


def misfit(p):
    return jnp.sum((p["height"] * jnp.exp(-p["rate"] * t) + p["level"] - measured) ** 2)


start = {"height": 1, "rate": 1, "level": 1}
print(gdjax.minimize(misfit, start, project=optax.projections.projection_non_negative))
