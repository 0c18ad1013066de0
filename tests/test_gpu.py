"""The GPU's strategies. Without a card they run on the CPU, and `make gpu` runs them on one."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdjax
from gdjax import Record, over, stop, sweep
from gdjax._api import entry
from gdjax._build.build import build
from gdjax._build.options import Options
from gdjax._engine.group import Group
from gdjax._lowering import window
from gdjax._lowering.profile import Profile
from gdjax._lowering.strategy import choose
from tests.helpers import X, Y, batch_mean, bowl, engine, himmelblau, line_fit, run_python

pytestmark = pytest.mark.usefixtures("x64", "standard_promotion")

RATES = [0, 2e-3, 1e-2, 0.5]
IN_WINDOWS = {
    "the default rule": {},
    "momentum in a box": {
        "optimizer": functools.partial(optax.sgd, momentum=0.7),
        "project": lambda x: jnp.clip(x, -2, 2.5),
        "stop": stop.grad_norm(1e-3) | stop.loss_above(1e4),
        "keep_best": True,
        "learning_rate": [0, 1e-3, 4e-3],
    },
    "Adam on schedules": {
        "optimizer": optax.adam,
        "learning_rate": RATES[:3],
        "schedule": over({"cosine": optax.cosine_decay_schedule(9, 200), "flat": optax.constant_schedule(1)}),
        "stop": stop.loss_delta(1e-4, patience=3) & stop.param_delta(1e-2),
        "record": Record(every=7, params=True),
    },
    "swept data": {"fun": line_fit, "args": (X[:6], over(np.stack([Y[:6], Y[6:12]]))), "stop": stop.grad_norm(0.1)},
}
PLAIN = {"width": 4, "tiles": 1, "elementwise": False, "one_kernel": False}


@contextlib.contextmanager
def _plans():
    """The plan and the length of each chunk."""
    with mock.patch.object(Group, "advance", autospec=True, side_effect=Group.advance) as spy:
        yield lambda: [(call.args[1].plan, call.args[3]) for call in spy.call_args_list]


def _assert_same(runs, plain):
    assert np.array_equal(runs.status, plain.status) and np.array_equal(runs.steps, plain.steps)
    compared = ((r.params, r.loss, r.history) for r in (runs, plain))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-9), *compared)


@pytest.mark.parametrize("name", IN_WINDOWS)
@settings(max_examples=5)
@given(seed=st.integers(0, 99), chunk=st.sampled_from([37, 300, 10_000]), budget=st.integers(1, 700))
@pytest.mark.slow
def test_steps_in_one_kernel_equal_the_plain_path(name, seed, chunk, budget):
    starts = np.random.default_rng(seed).uniform(-4, 4, (2, 2))
    call = {"fun": himmelblau, "x0": over(starts), "learning_rate": RATES, "max_steps": budget} | IN_WINDOWS[name]
    with engine("gpu", chunk), _plans() as plans:
        runs = sweep(**call)
    assert all(plan.window for plan, _ in plans())
    with engine(**PLAIN):
        _assert_same(runs, sweep(**call))


def test_the_order_of_reduction_changes_only_the_speed(monkeypatch):
    def as_a_tree(reducer, columns, identity, _):
        combine, identity = (
            jax.vmap(reducer),
            [jnp.full_like(c, value) for c, value in zip(columns, identity, strict=True)],
        )
        return list(
            combine(combine(combine(identity, identity), columns), combine(combine(columns, columns), identity))
        )

    monkeypatch.setattr(window, "reduce_copies", as_a_tree)
    rates = np.array([0.02, 0.1, 0.4])
    with engine("gpu"), _plans() as plans:
        runs = sweep(lambda x: 1.25 * x**2, 1, learning_rate=rates / 1.25, stop=stop.grad_norm(2.5e-6))
    assert plans()[0][0].window and np.array_equal(runs.steps, np.ceil(np.log(1e-6) / np.log(1 - 2 * rates)))


@pytest.mark.parametrize(
    "call",
    [
        {"fun": lambda x: bowl(jnp.sort(x) - np.arange(2)), "record": True},
        {"fun": lambda x: bowl(jnp.convolve(x, x))},
        {"fun": batch_mean, "args": gdjax.minibatches(np.ones((22, 2)), 2, over(jax.random.split(jax.random.key(0))))},
    ],
    ids=["sort", "convolution", "minibatches"],
)
@pytest.mark.slow
def test_anything_else_goes_in_blocks(call):
    call = {"x0": [0.5, -0.3], "learning_rate": [0.01, 0.1, 30], "stop": stop.grad_norm(1e-3), "max_steps": 90} | call
    with engine("gpu"), _plans() as plans:
        runs = sweep(**call)
    assert all(plan.block > 1 and not plan.window for plan, _ in plans())
    with engine(**PLAIN):
        _assert_same(runs, sweep(**call))


def test_runs_that_ended_keep_their_values_though_sums_do_not_repeat():
    random = np.random.default_rng(0)

    def grad(x):
        noise = jax.pure_callback(
            lambda x: random.uniform(0.5, 2, x.shape), jax.typeof(x), x, vmap_method="expand_dims"
        )
        return 2 * x * noise

    with engine("gpu"):
        runs = sweep(bowl, 1, grad=grad, learning_rate=np.geomspace(0.02, 0.2, 64), stop=stop.grad_norm(1e-3))
    assert runs.converged.all() and runs.grad_norm.max() <= 1e-3


def test_the_plan_follows_the_card():
    card = "gpu", 1, 60 * 2**30
    recording = choose(Profile(100, 500, 50, row_bytes=12), 100_000, *card)
    assert recording.rows > 4 * recording.block > 4
    convolving = choose(Profile(10**7, 10**7, 200, has_convolution=True), 10, *card)
    assert (convolving.width, convolving.tiles) == (1, 10)
    assert choose(Profile(10**7, 10**7, 200, sync_period=22), 256, *card, 22).block == 22
    assert not choose(Profile(2000, 8000, 50, in_window=lambda: (300, 2000)), 10**5, *card).window


@pytest.mark.parametrize("error", [jax.errors.JaxRuntimeError, ValueError])
def test_running_out_of_memory_retries_narrower(monkeypatch, error):
    advance, widths = Group.advance, []

    def fussy(group, batch, *clock):
        widths.append(batch.plan.width)
        if batch.plan.width > limit:
            raise error("RESOURCE_EXHAUSTED: out of memory")
        return advance(group, batch, *clock)

    monkeypatch.setattr(Group, "advance", fussy)
    call = functools.partial(sweep, bowl, over(np.ones(13)), learning_rate=0.25, stop=stop.grad_norm(2**-16))
    with engine("gpu", width=8):
        limit = 4
        assert call().steps.tolist() == [17] * 13 and (widths[0], widths[-1]) == (8, 4)
        limit = 0
        with pytest.raises(error, match="RESOURCE_EXHAUSTED"):
            call()


@pytest.mark.slow
def test_a_gpu_narrows_its_batch_as_lanes_end():
    rates = np.random.default_rng(0).permutation(np.geomspace(1e-2, 0.45, 5000))
    with engine("gpu", chunk=32), _plans() as plans:
        runs = sweep(bowl, 1, learning_rate=rates, stop=stop.grad_norm(1e-6))
    assert np.array_equal(runs.steps, np.ceil(np.log(5e-7) / np.log(1 - 2 * rates)))
    assert plans()[0][0].width >= 8 * plans()[-1][0].width


@pytest.mark.parametrize(
    "size, call, expected",
    [
        (100, {}, "highest"),
        (100, {"stop": None}, "default"),
        (3, {"stop": None}, "highest"),
        (100, {"args": gdjax.minibatches(np.ones(9), 3, jax.random.key(0))}, "default"),
        (100, {"args": gdjax.minibatches(np.ones(9), 3, jax.random.key(0)), "stop": stop.grad_norm(1e-6)}, "highest"),
    ],
)
def test_products_are_exact_where_the_run_needs_it(size, call, expected):
    seen = []

    def fun(x, *_):
        seen.append(jax.default_matmul_precision.value)
        return x @ x

    options = Options.of(entry.sweep, fun, np.ones(size), learning_rate=[0.1], **call)
    build(options, True, "gpu")
    with jax.default_matmul_precision("bfloat16"):
        build(options, True, "gpu")
    assert (seen[0], seen[-1]) == (expected, "bfloat16")


def test_under_a_mesh_and_with_replicated_arrays():
    code = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import gdjax, jax.numpy as jnp, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
for kind in (AxisType.Explicit, AxisType.Auto):
    mesh = jax.make_mesh((2,), ("rows",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        centre, key, rows = jnp.ones(2), jax.random.key(0), jax.device_put(np.full((8, 2), 2.0), P("rows"))
        loss = lambda x, scale, batch: jnp.mean((x - scale * centre - batch) ** 2)
        args = jnp.float32(3), gdjax.minibatches(rows, 4, key)
        runs = gdjax.sweep(loss, jnp.zeros(2), args=args, learning_rate=jnp.array([1, 0.5]), stop=None, max_steps=1)
        print(runs.params.tolist(), float(loss(runs.best().params, 3, rows)))"""
    assert run_python("-c", code).splitlines() == ["[[5.0, 5.0], [2.5, 2.5]] 0.0"] * 2
