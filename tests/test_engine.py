"""Every fast path equals the plain one, on any device and under load."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdjax
from gdjax import Record, minimize, over, stop, sweep
from gdjax._engine.batch import Batch
from gdjax._engine.group import Group
from gdjax._lowering import xla_options
from gdjax._lowering.profile import Profile
from gdjax._lowering.strategy import choose
from tests.helpers import batch_mean, bowl, engine, himmelblau

STRATEGIES = [
    {},
    {"width": 8, "tiles": 3},
    {"width": 5, "tiles": 1, "one_kernel": False},
    {"width": 4, "tiles": 1, "elementwise": False, "one_kernel": False},
    {"width": 1, "tiles": 1, "elementwise": False, "one_kernel": False},
    {"platform": "gpu", "window": False},
]


@pytest.mark.parametrize("optimizer", [None, optax.adam])
@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
@settings(max_examples=4)
@given(seed=st.integers(0, 99), chunk=st.sampled_from([1, 7, 32, 1000]), budget=st.integers(0, 200))
@pytest.mark.slow
def test_a_lane_equals_its_single_run(x64, standard_promotion, optimizer, strategy, seed, chunk, budget):
    starts, rates = np.random.default_rng(seed).uniform(-4, 4, (3, 2)), [0, 2e-3, 1e-2, 0.5]
    rule = stop.grad_norm(1e-3) | stop.loss_delta(1e-9, patience=40)
    options = {"optimizer": optimizer, "stop": rule, "max_steps": budget, "record": Record(every=3)}
    with engine(chunk=chunk, **strategy):
        runs = sweep(himmelblau, over(starts), learning_rate=rates, **options)
    for i, j in np.ndindex(runs.shape):
        alone, lane = minimize(himmelblau, starts[i], learning_rate=rates[j], **options), runs[i, j]
        assert (lane.status, lane.steps) == (alone.status, alone.steps)
        np.testing.assert_allclose(lane.params, alone.params, rtol=1e-8)
        np.testing.assert_allclose(lane.history.loss, alone.history.loss, rtol=1e-6, atol=1e-12)


@given(seed=st.integers(0, 999), tol=st.floats(1e-9, 1), keep_best=st.booleans())
def test_converged_means_that_a_fresh_gradient_meets_the_tolerance(x64, seed, tol, keep_best):
    starts = np.random.default_rng(seed).uniform(-6, 6, (20, 2))
    runs = sweep(
        himmelblau,
        over(starts),
        learning_rate=np.geomspace(1e-3, 0.1, 12),
        stop=stop.grad_norm(tol),
        keep_best=keep_best,
    )
    norms = np.linalg.norm(jax.vmap(jax.grad(himmelblau))(runs.params.reshape(-1, 2))[runs.converged.ravel()], axis=1)
    assert len(norms) > 50 and norms.max() <= tol + 1e-12


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: jnp.sum(jnp.sort(x) ** 2 * jnp.arange(1.0, 5)),
        lambda x: jnp.linalg.slogdet(jnp.eye(4) + jnp.outer(x, x))[1],
        lambda x: bowl(jnp.convolve(x, x)) + bowl(x[np.array([0, 0, 3])]),
        lambda x: jax.lax.scan(lambda total, xi: (jnp.tanh(total) + xi**2, None), 0.0, x)[0],
        lambda x: jax.lax.cond(x[0] > 0, bowl, lambda x: bowl(np.ones((3, 4)) @ x), x),
        lambda x: jnp.mean(jax.nn.softplus(np.random.default_rng(0).normal(size=(1100, 4)) @ x)),
        lambda x: jnp.mean(jnp.tanh(np.ones((900, 2)) @ x.reshape(2, 2) @ jnp.tile(x, 10).reshape(2, 20)) ** 2),
        lambda x: bowl(x * jnp.linalg.norm(np.ones((80, 80)) @ np.ones((80, 80))) / 6400),
    ],
)
@pytest.mark.parametrize("lanes", [1, 70])
@pytest.mark.slow
def test_other_operations_equal_plain_vmap(x64, fun, lanes):
    starts = np.random.default_rng(0).normal(size=(lanes, 4))
    runs = sweep(fun, over(starts), learning_rate=1e-3, stop=None, max_steps=3)
    step = jax.jit(jax.vmap(lambda x: x - 1e-3 * jax.grad(fun)(x)))
    np.testing.assert_allclose(runs.params, step(step(step(starts))), rtol=1e-9)


def test_strategy_follows_the_problem_and_the_device():
    def profile(work, footprint, is_simple=True):
        return Profile(work, footprint, 50, uncovered=not is_simple)

    assert choose(profile(100, 500), 10**6, "cpu", 2, 2**30).one_kernel
    assert not choose(profile(100, 500, is_simple=False), 10**6, "cpu", 2, 2**30).elementwise
    assert choose(profile(10**7, 10**7), 10**6, "cpu", 2, 2**30).width == 1
    wide = choose(profile(100, 500), 10**6, "gpu", 1, 2**34)
    assert wide.width >= 10**6 and wide.block > 1 and wide.for_lanes(3000).width == 2**14
    assert choose(profile(100, 500), 10**6, "gpu", 1, 2**24).width * 500 < 2**24


def test_a_linear_model_on_large_data_steps_many_lanes_together(monkeypatch):
    plans = []
    monkeypatch.setattr("gdjax._lowering.strategy.choose", lambda *given: plans.append(choose(*given)) or plans[-1])
    data = np.ones((1000, 5000), np.float32) / 5000
    rates = np.linspace(0.1, 0.2, 256)
    runs = sweep(
        lambda w, x: (x @ w).mean() + w @ w, np.zeros(5000), args=data, learning_rate=rates, stop=None, max_steps=1
    )
    assert plans[0].width >= 8 and not plans[0].elementwise
    np.testing.assert_allclose(runs.params[:, 0], -rates / 5000, rtol=1e-4)


def test_states_stay_on_the_device_until_someone_reads_them(monkeypatch):
    fetch, advance, fetched, donated = Batch.fetch, Group.advance, [], []

    def spy(group, batch, *clock):
        (params,) = batch.state.run.point.params
        advance(group, batch, *clock)
        donated.append(params.is_deleted())

    monkeypatch.setattr(Batch, "fetch", lambda batch, tree: fetched.append(1) or fetch(batch, tree))
    monkeypatch.setattr(Group, "advance", spy)
    rates, counts = np.geomspace(1e-2, 0.4, 30), []
    with engine("gpu", chunk=8, width=4):
        runs = sweep(bowl, np.ones(5), learning_rate=rates, callback=lambda _: counts.append(len(fetched)))
        assert runs.converged.all() and len(counts) > 20 and set(counts) == {0} and all(donated)
        assert len(donated) < 0.6 * len(counts) * 8  # Ended lanes gave up their batches.
        sweep(bowl, np.ones(5), learning_rate=rates, callback=lambda so_far: counts.append(so_far.steps.max()))
    assert counts[-1] == runs.steps.max()


def test_a_pass_over_the_data_is_no_part_of_the_steps_cost(monkeypatch):
    seen = []
    monkeypatch.setattr("gdjax._lowering.strategy.choose", lambda *given: seen.append(given[0]) or choose(*given))
    for rows in (100, 100_000):
        data = gdjax.minibatches(np.ones(rows), 10, jax.random.key(0))
        minimize(batch_mean, 0, args=data, learning_rate=0.1, stop=stop.grad_norm(1), max_steps=1, record=True)
    assert seen[0] == replace(seen[1], sync_period=seen[0].sync_period)  # The epochs differ in length.


def test_an_option_that_xla_dropped_costs_only_speed(monkeypatch):
    monkeypatch.setattr(xla_options, "_LIBRARY", "xla_cpu_gone")
    runs = sweep(lambda x: 3.25 * x**2, 1, learning_rate=[1 / 6.5, 9])
    assert abs(runs.params[0]) < 1e-6 and runs.converged.tolist() == [True, False]


def test_an_error_in_a_worker_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(Group, "advance", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sweep(bowl, over(np.ones(1000)), learning_rate=0.25)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gdjax")]


def test_calls_from_several_threads_keep_their_own_settings():
    def solve(index):
        with jax.enable_x64(index % 2 == 1):
            runs = sweep(lambda x, c: (x - c) ** 2, over(np.zeros(600)), args=index + 0.1, learning_rate=0.5)
        return runs.params.dtype, set(runs.params.tolist())

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(solve, range(8)))
    types = [np.float32, np.float64] * 4
    assert found == [(dtype, {float(dtype(index + 0.1))}) for index, dtype in enumerate(types)]
