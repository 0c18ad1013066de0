"""Networks, whose leaves are packed and whose batches may be transposed, against hand-written loops."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gdjax
from gdjax import Record, minimize, over, stop, sweep
from tests.helpers import by_hand, engine

pytestmark = pytest.mark.usefixtures("x64", "standard_promotion")

RANDOM = np.random.default_rng(0)
DATA = RANDOM.normal(size=(48, 6)), RANDOM.integers(0, 3, 48)
LAYERS = [{"w": RANDOM.normal(size=(m, n)) / 2, "b": np.zeros(n)} for m, n in [(6, 5), (5, 5), (5, 5), (5, 3)]]
OPTIMIZERS = {
    "adam": optax.adam(0.05),
    "clipped": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, momentum=0.9)),
    "masked decay": optax.adamw(0.05, weight_decay=1.0, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
    "by label": optax.partition({1: optax.sgd(0.3), 2: optax.lion(0.01)}, lambda p: jax.tree.map(jnp.ndim, p)),
    "by leaf": optax.lamb(0.05),
    "factored": optax.adafactor(0.05, min_dim_size_to_factor=2),
    "accumulated": optax.MultiSteps(optax.rmsprop(0.01), 2),
    "searching": optax.lbfgs(),
}


def loss(layers, batch=DATA):
    hidden = batch[0]
    for layer in layers[:-1]:
        hidden = jax.nn.relu(hidden @ layer["w"] + layer["b"])
    logits = hidden @ layers[-1]["w"] + layers[-1]["b"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_packed_leaves_take_the_steps_of_optax(name):
    result = minimize(loss, LAYERS, optimizer=OPTIMIZERS[name], stop=None, max_steps=5)
    chex.assert_trees_all_close(result.params, by_hand(loss, LAYERS, OPTIMIZERS[name], 5), rtol=1e-6, atol=1e-12)


@pytest.mark.slow
def test_users_functions_see_their_own_tree():
    options = {
        "grad": jax.grad(loss),
        "project": lambda layers: jax.tree.map(lambda x: jnp.clip(x, -x.ndim / 4, x.ndim / 4), layers),
        "stop": stop.when(lambda point: (point.step == 3) & (point.grad[3]["w"].shape == (5, 3))),
        "record": Record(params=True, metrics=lambda layers: layers[3]["b"]),
    }
    starts = [{"w": over(np.stack([LAYERS[0]["w"]] * 2)), "b": LAYERS[0]["b"]}, *LAYERS[1:]]
    run = sweep(loss, starts, learning_rate=[{"w": 0.1, "b": 0.0}] * 3 + [0.2], **options)[1]
    expected = options["project"](LAYERS)
    for _ in range(3):
        rates = [{"w": 0.1, "b": 0.0}] * 3 + [{"w": 0.2, "b": 0.2}]
        expected = options["project"](
            jax.tree.map(lambda x, r, g: x - r * g, expected, rates, jax.grad(loss)(expected))
        )
    chex.assert_trees_all_close(run.params, expected, jax.tree.map(lambda rows: rows[3], run.history.params))
    np.testing.assert_array_equal(run.history.metrics, run.history.params[3]["b"])


@pytest.mark.parametrize("strategy", [{}, {"width": 2, "rows_last": False}, {"width": 1}, {"platform": "gpu"}], ids=str)
@pytest.mark.slow
def test_a_sweep_on_minibatches_equals_a_hand_written_loop(tmp_path, strategy):
    stream = gdjax.minibatches(jax.tree.map(jnp.asarray, DATA), 10, jax.random.key(0))
    call = {"args": stream, "optimizer": optax.adam, "learning_rate": [0.01, 0.03, 0.1]}
    with engine(chunk=7, **strategy):
        sweep(loss, LAYERS, max_steps=13, **call).save(tmp_path / "runs.npz")
        run = sweep(loss, LAYERS, max_steps=40, resume=gdjax.load(tmp_path / "runs.npz"), **call)[1]
    rule = optax.adam(0.03)

    def step(carry, count):
        updates, state = rule.update(jax.grad(loss)(carry[0], stream.at(count)), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (expected, _), _ = jax.lax.scan(step, (LAYERS, rule.init(LAYERS)), jnp.arange(40, dtype=jnp.int32))
    chex.assert_trees_all_close((run.params, run.loss), (expected, loss(expected)), rtol=1e-7, atol=1e-12)


SQUARE = RANDOM.normal(size=(4, 4))
# Each maps a 4 by 4 batch and a weight matrix to another batch, so that a lost transpose would raise no error.
OPERATIONS = [
    lambda h, w: h @ w,
    lambda h, w: h @ w.T,
    lambda h, w: h.T @ h,
    lambda h, w: w @ h + SQUARE,
    lambda h, w: jnp.einsum("ij,ij->i", h, w) * h,
    lambda h, w: jnp.outer(h @ w[0], w[1] @ h),
    lambda h, w: jax.nn.softmax(h) - h.mean(axis=0) + h.max(),
    lambda h, w: jnp.where(h > 0, jnp.sqrt(h), w[:1]),
    lambda h, w: jax.nn.gelu(h)[::-1] * jnp.cumsum(h, axis=1),
]


@given(operations=st.lists(st.sampled_from(OPERATIONS), min_size=1, max_size=4))
@pytest.mark.slow
def test_rows_last_equals_the_plain_gradient(operations):
    def fun(w):
        h = SQUARE @ w
        for operation in operations:
            h = operation(h, w)
        return jnp.sum(h * SQUARE)

    starts = np.random.default_rng(1).normal(size=(2, 4, 4))
    with engine(width=2, tiles=1, elementwise=False, one_kernel=False, rows_last=True):
        runs = sweep(fun, over(starts), learning_rate=1e-6, stop=None, max_steps=1)
    moved = starts - 1e-6 * jax.vmap(jax.grad(fun))(starts)
    is_finite = np.isfinite(moved).all(axis=(1, 2))
    assert np.array_equal(runs.failed, ~is_finite)
    np.testing.assert_allclose(runs.params[is_finite], moved[is_finite], rtol=1e-10)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.slow
def test_a_wide_first_layer_trains_as_in_a_hand_written_loop(width):
    random = np.random.default_rng(2)
    data = jnp.asarray(random.normal(size=(160, 20))), jnp.asarray(random.integers(0, 3, 160))
    layers = [{"w": random.normal(size=(m, n)) / 4, "b": np.zeros(n)} for m, n in [(20, 70), (70, 3)]]
    stream = gdjax.minibatches(data, 40, jax.random.key(0))
    with engine(width=width):
        run = sweep(loss, layers, args=stream, learning_rate=[0.1, 0.2, 0.3], max_steps=6)[1]
    for count in range(6):
        grad = jax.grad(loss)(layers, stream.at(jnp.int32(count)))
        layers = jax.tree.map(lambda x, g: x - 0.2 * g, layers, grad)
    expected = layers, loss(layers, data), optax.tree.norm(jax.grad(loss)(layers, data))
    chex.assert_trees_all_close((run.params, run.loss, run.grad_norm), expected, rtol=1e-9, atol=1e-12)
