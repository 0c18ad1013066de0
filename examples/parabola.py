"""y = 2x^2 + 2, stopped when the loss no longer changes."""

import jax

import gdjax

jax.config.update("jax_enable_x64", True)

result = gdjax.minimize(lambda x: 2 * x**2 + 2, 1, learning_rate=0.01, stop=gdjax.stop.loss_delta(1e-8))
print(result)
