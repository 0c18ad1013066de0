"""The calls that wrote `data/format-N-name.npz`, with `max_steps=STEPS`. Neither calls nor files may change.

Each takes a `scale`, which makes it another call.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gdjax
from gdjax import minimize, over, stop, sweep

STEPS = 9
LAYERS = [np.cos(np.arange(4.0) + index).reshape(2, 2) for index in range(8)]


def _ring(p):
    return (p[0] ** 2 + p[1] ** 2 - 4) ** 2 + p[0]


def _network(layers, batch):
    hidden = batch
    for layer in layers:
        hidden = hidden + jnp.tanh(hidden @ layer) / 4
    return jnp.mean((hidden - batch[:, ::-1]) ** 2)


def plain(scale=1, **more):
    return minimize(_ring, [1, 2], learning_rate=0.01 * scale, record=gdjax.Record(every=2), **more)


def no_rate(scale=1, **more):
    return minimize(_ring, [1, 2], project=lambda p: jnp.clip(p, -1.5 * scale, 3), stop=stop.grad_norm(1e-4), **more)


def rules(scale=1, **more):
    rule = stop.param_delta(1e-7, patience=3) | stop.grad_norm(0, rtol=1e-6) | stop.no_improvement(20)
    optimizer = optax.sgd(optax.linear_schedule(0.01 * scale, 0.001, 99), momentum=0.5)
    return sweep(_ring, over([[1, 2], [3, 0.5]]), optimizer=optimizer, stop=rule, keep_best=True, **more)


def network(scale=1, **more):
    data = gdjax.minibatches(np.sin(np.arange(60.0)).reshape(30, 2) * scale, 4, jax.random.key(0))
    record = gdjax.Record(every=4, params=True)
    return sweep(_network, LAYERS, args=data, optimizer=optax.adam, learning_rate=[0.003, 0.01], record=record, **more)


CALLS = {call.__name__: call for call in (plain, no_rate, rules, network)}
