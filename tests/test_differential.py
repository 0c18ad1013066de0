"""Seeded random objectives, through every strategy, against a plain optax loop."""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import gdjax
from gdjax import minimize, over, sweep
from gdjax._lowering import window
from tests.helpers import engine

pytestmark = pytest.mark.usefixtures("standard_promotion")

STEPS, RATES = 3, [0.03125, 0.0625, 0.125]
KEY = jax.random.key(0)


def _picked(h):
    labels = np.arange(len(h))[:, None] % h.shape[1]
    return h + jnp.take_along_axis(h, labels, axis=1)


def _convolved(h, p):
    return lax.conv(h[None, None], p["w"][None, None] / 2, (1, 1), "SAME")[0, 0]


def _over_two_axes(h, p, columns):
    rows = h.reshape(2, -1, h.shape[1])
    return h + jnp.einsum("abi,abj->ij", rows, rows[..., :columns]).sum(axis=1) / len(h)


# Each maps a batch of rows, and the parameters, to another such batch. A GPU's window can take these.
ARITHMETIC = [
    lambda h, p: h @ p["w"],
    lambda h, p: h @ p["w"].T + p["b"],
    lambda h, p: jnp.tanh(h * p["s"]),
    lambda h, p: h - h.mean(axis=0) / 2,
    lambda h, p: jax.nn.softplus(h)[:, ::-1],
    lambda h, p: jax.nn.softmax(h) + p["b"],
    lambda h, p: jnp.log1p(h**2) + jnp.prod(1 + p["b"]),
    lambda h, p: jnp.outer(h @ p["b"], p["w"][0]) + h,
]
OTHERS = [
    lambda h, p: _picked(h),
    lambda h, p: jnp.cumsum(h, axis=1) / 2,
    lambda h, p: h.at[:, 0].add(p["s"]),
    lambda h, p: lax.scan(lambda h, row: (jnp.sin(h + row), None), h, p["w"])[0],
    lambda h, p: lax.cond(p["s"] > 0, jnp.sin, jnp.cos, h),
    lambda h, p: jax.checkpoint(lambda h: jnp.tanh(h @ p["w"]))(h),
    lambda h, p: jnp.dot(h, p["w"], preferred_element_type="float32").astype(h.dtype),
    _convolved,
    functools.partial(_over_two_axes, columns=1),
]
EDGES = [
    functools.partial(_over_two_axes, columns=0),
    lambda h, p: h + h[:, :0] @ p["w"][:0],
    lambda h, p: h + (h[:0] @ p["w"]).sum(axis=0) + (h @ p["w"][:, :0]).sum(),
    lambda h, p: h * lax.dynamic_update_slice(p["b"][0], p["s"], ()),
    lambda h, p: h + lax.dynamic_slice(p["s"], (), ()),
]


def _clipped(learning_rate):
    return optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(learning_rate))


# All are smooth in the gradient, so that another rounding cannot flip a step.
OPTIMIZERS = [optax.sgd, functools.partial(optax.sgd, momentum=0.5), functools.partial(optax.adam, eps=0.5), _clipped]
PLAIN = {"width": 4, "tiles": 1, "elementwise": False, "one_kernel": False, "rows_last": False}


class Way(NamedTuple):
    """A strategy, and the kind of problem that it takes."""

    engine: dict
    rows: int = 600
    columns: int = 3
    layers: tuple = (ARITHMETIC, OTHERS, EDGES, ARITHMETIC + OTHERS)
    more_leaves: int = 0
    batch: int = 0
    call: str = "sweep"


TINY = {"rows": 2, "columns": 2, "layers": (ARITHMETIC,)}
WAYS = {
    "lanes last": Way(PLAIN | {"elementwise": True, "one_kernel": True, "library": False}, rows=40),
    "vmap": Way(PLAIN),
    "width 1": Way(PLAIN | {"width": 1, "tiles": 3}),
    "rows last": Way(PLAIN | {"rows_last": True}),
    "single run": Way({}, rows=4, call="minimize"),
    "single numbers": Way({}, call="minimize", **TINY),
    "GPU blocks": Way({"platform": "gpu"}),
    "GPU window": Way({"platform": "gpu", "window": True, "block": 2, "rewrites": ()}, **TINY),
    "packed leaves": Way({}, rows=40, more_leaves=8),
    "minibatches": Way({}, rows=1200, batch=600),
    "GPU minibatches": Way({"platform": "gpu", "unroll": 1}, rows=80, batch=40),
    "under jit": Way({}, call="jit"),
}


def _problem(way, dtype, random):
    layers = [choices[random.integers(len(choices))] for choices in way.layers]
    random.shuffle(layers)

    def fun(p, rows):
        h = rows.astype(dtype) @ p["w"] + p["b"]
        for layer in layers:
            h = layer(h, p)
        for leaf in p["more"]:
            h = h + leaf.sum() / 4
        return jnp.mean((h.astype("float32") - 2) ** 2)

    def draw(*shape):
        return jnp.asarray(random.normal(size=shape) / 4, dtype)

    more = [draw(*[(), (0,), (2,), (2, 1)][leaf % 4]) for leaf in range(way.more_leaves)]
    x0 = {"w": draw(way.columns, way.columns), "b": draw(way.columns), "s": draw() + 1, "more": more}
    data = jnp.asarray(random.normal(0.5, 1, (way.rows, way.columns)), "float32")
    return fun, x0, gdjax.minibatches(data, way.batch, KEY) if way.batch else data


def _by_hand(fun, x, rule, draw):
    @jax.jit
    def step(x, state, count):
        updates, state = rule.update(jax.grad(fun)(x, draw(count)), state, x)
        return optax.apply_updates(x, updates), state

    state = rule.init(x)
    for count in range(STEPS):
        x, state = step(x, state, np.int32(count))
    return x


def _last_lane(way, fun, x0, **call):
    call |= {"stop": None, "max_steps": STEPS}
    spy = mock.patch.object(window, "advance", side_effect=window.advance)
    with engine(**way.engine), spy if way.engine.get("window") else contextlib.nullcontext() as in_window:
        if way.call == "minimize":
            return minimize(fun, x0, learning_rate=RATES[-1], **call).params

        def swept(x0):
            return sweep(fun, x0, learning_rate=over(RATES), **call).params

        params = (jax.jit(swept) if way.call == "jit" else swept)(x0)
    assert in_window is None or in_window.called
    return jax.tree.map(lambda leaf: leaf[-1], params)


def check(name, dtype, seed):
    way, random = WAYS[name], np.random.default_rng([seed, list(WAYS).index(name), np.dtype(dtype).itemsize])
    (fun, x0, args), factory = _problem(way, dtype, random), OPTIMIZERS[random.integers(len(OPTIMIZERS))]
    ours = _last_lane(way, fun, x0, args=args, optimizer=factory)
    theirs = _by_hand(fun, x0, factory(RATES[-1]), args.at if way.batch else lambda _: args)
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    start, ours, theirs = (
        np.concatenate([np.float64(x).ravel() for x in jax.tree.leaves(p)]) for p in (x0, ours, theirs)
    )
    # Sums round in another order, and each step rounds the parameters once more.
    eps = float(jnp.finfo(dtype).eps)
    allowed = min(256 * eps, 0.1) * np.abs(theirs - start).max() + STEPS * eps * np.abs(theirs)
    np.testing.assert_array_less(np.abs(ours - theirs), allowed)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", WAYS)
@pytest.mark.slow
def test_a_random_objective_takes_the_steps_of_optax(name, dtype):
    check(name, dtype, seed=0)


@pytest.mark.parametrize("name", ["lanes last", "rows last"])
def test_empty_axes_and_slices_of_scalars(name):
    way = WAYS[name]._replace(rows=4, layers=[[edge] for edge in EDGES])
    with mock.patch.dict(WAYS, {name: way}):
        check(name, jnp.float32, seed=0)


def test_a_long_sum_in_half_precision_keeps_growing():
    def fun(bias, rows):
        return jnp.mean(((rows + bias.astype(jnp.bfloat16)).astype("float32") - 1) ** 2)

    batches = gdjax.minibatches(jnp.zeros((1024, 4), jnp.bfloat16), 1024, KEY)
    result = minimize(
        lambda bias, rows: fun(bias[:, None], rows.T), np.zeros(4), args=batches, learning_rate=1, max_steps=1
    )
    np.testing.assert_allclose(result.params, 0.5, rtol=0.02)


@pytest.mark.parametrize(
    "name, kind, source",
    [
        ("lanes last", "rbg", "args"),
        ("vmap", "unsafe_rbg", "state"),
        ("vmap", "rbg", "seed"),
        ("GPU blocks", "rbg", "keys"),
        ("GPU minibatches", "unsafe_rbg", "minibatches"),
        ("minibatches", "rbg", "minibatches"),
        ("under jit", "unsafe_rbg", "keys"),
    ],
)
@pytest.mark.slow
def test_each_lane_draws_from_its_own_key(name, kind, source):
    def noisy(w, key):
        return (w - lax.scan(lambda _, key: (None, jax.random.normal(key)), None, jax.random.split(key))[1].sum()) ** 2

    def with_state(w, key):
        return noisy(w, key), jax.random.fold_in(key, 1)

    def of_seed(w, seed):
        return noisy(w, jax.random.key(seed, impl=kind))

    def call(key, seed):
        return {
            "args": {"fun": noisy, "args": key},
            "state": {"fun": with_state, "state": key},
            "seed": {"fun": of_seed, "args": seed},
            "keys": {"fun": noisy, "args": gdjax.keys(key)},
            "minibatches": {"fun": lambda w, rows: (w - rows.sum()) ** 2, "args": gdjax.minibatches(rows, 2, key)},
        }[source] | {"x0": 0.0, "learning_rate": 0.125, "stop": None, "max_steps": STEPS}

    rows, keys = jnp.sin(jnp.arange(50.0)), jnp.stack([jax.random.key(seed, impl=kind) for seed in range(3)])
    draws = {
        "keys": lambda step: jax.random.fold_in(keys[2], step),
        "state": lambda step: lax.fori_loop(0, step, lambda _, key: jax.random.fold_in(key, 1), keys[2]),
        "minibatches": gdjax.minibatches(rows, 2, keys[2]).at,
    }
    fun = call(keys[2], 2)["fun"] if source == "minibatches" else noisy
    expected = _by_hand(fun, jnp.zeros(()), optax.sgd(0.125), draws.get(source, lambda _: keys[2]))

    def swept():
        return sweep(**call(over(keys), over(np.arange(3)))).params

    with engine(**WAYS[name].engine):
        params = (jax.jit(swept) if WAYS[name].call == "jit" else swept)()
    np.testing.assert_allclose(params[2], expected, rtol=1e-5)
