"""The elementwise rewrite equals `jax.vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gdjax._lowering.elementwise import LanesLast
from gdjax._lowering.one_kernel import as_one_kernel

MATRIX = np.random.default_rng(0).normal(size=(12, 12)) / 3

# Each maps 12 numbers to 12 numbers.
LAYERS = [
    jnp.tanh,
    jnp.sqrt,
    jnp.cumsum,
    jnp.flip,
    jax.nn.softmax,
    jax.nn.softplus,
    jax.nn.relu,
    jax.checkpoint(jnp.sin),
    lambda x: x**3 / (1 + x**2),
    lambda x: MATRIX @ x,
    lambda x: x @ MATRIX,
    lambda x: jnp.roll(x, 5) * x,
    lambda x: jnp.pad(x[::2], (1, 5)),
    lambda x: jnp.pad(x[3:], (2, 1), constant_values=x[0]),
    lambda x: jnp.where(x > 0, x, jnp.exp(x)),
    lambda x: jnp.clip(x, -0.5, x[3]),
    lambda x: x - x[:11].mean() + x.max() * x[:3].prod(),
    lambda x: x.reshape(3, 4).T.ravel(),
    lambda x: x.reshape(3, 4, order="F").ravel(),
    lambda x: jnp.outer(x[:3], x[8:]).ravel(),
    lambda x: jnp.einsum("bij,bkj->kbi", x.reshape(3, 2, 2), x.reshape(3, 2, 2)[::-1]).ravel(),
    lambda x: jnp.concatenate([x[:4], np.ones(2), jnp.tile(x[9:], 2)]),
    lambda x: jnp.stack(jnp.split(x, 3)[::-1], axis=1).ravel(),
    lambda x: x.at[2].set(x[jnp.argmax(x)]),
    lambda x: jnp.abs(jax.lax.complex(x, 2 * x[::-1]) ** 2),
]


def _check(fun, lanes, shared=()):
    expected = jax.jit(jax.vmap(jax.value_and_grad(lambda x: fun(x, *shared)), in_axes=-1, out_axes=-1))(lanes)

    def rewritten(lanes, shared):
        lanes_last = LanesLast(shared, lanes.shape[-1], avoids_library=True)
        return lanes_last(jax.value_and_grad(lambda x: fun(x, *shared)))(lanes)

    options = {"xla_cpu_experimental_ynn_fusion_type": ""}
    found, _ = jax.jit(as_one_kernel(rewritten), compiler_options=options)(lanes, list(shared))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-10)


@settings(max_examples=20)
@given(layers=st.lists(st.sampled_from(LAYERS), min_size=1, max_size=5), seed=st.integers(0, 99))
@pytest.mark.slow
def test_random_objectives_also_at_nan_and_inf(x64, layers, seed):
    def fun(x):
        for layer in layers:
            x = layer(x)
        return jnp.sum(x * MATRIX[0])

    lanes = np.random.default_rng(seed).normal(size=(12, 8))
    lanes[seed % 12, :4] = np.nan, np.inf, -np.inf, 0
    lanes[:, 4] = np.abs(lanes[:, 4])
    _check(fun, lanes)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("product", ["ij,jk->ik", "ji,jk->ki", "ij,kj->ik", "ij,ij->i"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0), (1, 1)])
@pytest.mark.slow
def test_large_products_in_every_orientation(x64, width, product, order):
    def fun(x, data):
        return jnp.sum(jnp.tanh(jnp.einsum(product, *((data, x)[i] for i in order))) ** 3)

    random = np.random.default_rng(0)
    _check(fun, random.normal(size=(70, 70, width)) / 9, [random.normal(size=(70, 70))])
