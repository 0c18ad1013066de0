"""Minibatches and keys."""

import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import gdjax
from gdjax import Status, minimize, over, stop, sweep
from gdjax._engine.group import Group
from tests.helpers import batch_mean, engine, run_python

KEY = jax.random.key(0)


@pytest.mark.parametrize("rows, size", [(1, 1), (2, 1), (64, 8), (103, 8), (1000, 999), (5, 50)])
def test_every_row_is_used_in_every_epoch(rows, size):
    stream = gdjax.minibatches(np.arange(rows), size, KEY)
    epochs = jax.vmap(lambda step: jax.tree.map(jnp.asarray, stream).at(step))(jnp.arange(3 * stream.epoch)).reshape(
        3, -1
    )
    assert all(sorted(epoch[:rows].tolist()) == list(range(rows)) for epoch in epochs)
    assert rows < 10 or not np.array_equal(epochs[0], epochs[1])


def test_the_shuffle_is_uniform():
    stream = gdjax.minibatches(jnp.arange(7), 7, KEY)
    orders = np.asarray(jax.vmap(stream.at)(jnp.arange(8400)))
    pairs = np.bincount(orders[:, 0] * 7 + orders[:, 1], minlength=49).reshape(7, 7)[~np.eye(7, dtype=bool)]
    assert np.sum((pairs - 200) ** 2 / 200) < 75  # The 99.9th percentile of chi-square with 41 degrees of freedom.


def test_steps_equal_a_loop_over_the_same_batches(x64):
    data = jnp.arange(21.0) ** 2
    stream, w = gdjax.minibatches(data, 4, KEY), 0.0
    for step in range(15):
        w -= 0.1 * jax.grad(batch_mean)(w, stream.at(jnp.int32(step)))
    result = minimize(
        batch_mean, 0, args=stream, learning_rate=0.1, max_steps=15, record=gdjax.Record(every=6, params=True)
    )
    assert result.params == approx(w) and result.grad_norm == approx(abs(2 * (w - data.mean())))
    assert result.history.loss == approx([float(batch_mean(w, data)) for w in result.history.params])


def test_a_lucky_batch_is_no_convergence():
    data = np.r_[np.zeros(500), 100]
    result = minimize(batch_mean, 0, args=gdjax.minibatches(data, 2, KEY), learning_rate=0.01, max_steps=600)
    assert result.status == Status.MAX_STEPS and result.loss == approx(float(batch_mean(result.params, data)), rel=1e-5)


def test_a_lucky_key_is_no_convergence():
    def fun(x, key):
        return jnp.where(jax.random.uniform(key) < 0.7, 0, (x - 1) ** 2)

    result = minimize(fun, 0, args=gdjax.keys(KEY), learning_rate=0.01, stop=stop.grad_norm(1e-3))
    assert result.converged and result.params == approx(1, abs=1e-3)


def test_rules_are_judged_once_an_epoch():
    stream = gdjax.minibatches(np.full(20, 3.0), 3, KEY)
    result = minimize(batch_mean, 0, args=stream, learning_rate=0.25, stop=stop.grad_norm(1e-2))
    assert result.converged and result.steps == 14


def test_divergence_on_minibatches_keeps_a_point_that_is_finite_on_all_data():
    def fun(w, batch):
        return jnp.mean(batch - w + 0 * jnp.log(batch - w))

    stream = gdjax.minibatches(np.r_[np.full(39, 1000.0), 50], 2, KEY)
    result = minimize(fun, 0, args=stream, learning_rate=1, record=gdjax.Record(every=7))
    assert result.status == Status.DIVERGED and 40 <= result.params < 50
    assert np.isfinite(result.history.loss).all() and result.history.step[-1] == result.steps


def test_lanes_with_one_key_see_one_stream():
    def fun(x, key):
        return x * jax.random.normal(key)

    keys = jnp.stack([KEY, jax.random.key(1), KEY])
    runs = sweep(fun, 0, args=gdjax.keys(over(keys, "seed")), learning_rate=1, stop=None, max_steps=9)
    expected = -sum(jax.random.normal(jax.random.fold_in(KEY, step)) for step in range(9))
    assert runs.params[0] == runs.params[2] == approx(expected) != runs.params[1]


def test_data_is_held_once(monkeypatch):
    begin, sizes = Group.begin, []
    monkeypatch.setattr(Group, "begin", lambda g, b: begin(g, b) or sizes.extend(a[0].size for a in b.per_lane))
    stream = gdjax.minibatches(np.ones((5000, 3)), 8, over(jax.random.split(KEY, 50)))
    sweep(batch_mean, 0, args=stream, learning_rate=[0.1, 0.2], max_steps=1)
    assert max(sizes) == 2


def _count_rows(rows):
    def fun(w, batch):
        jax.debug.callback(lambda: rows.append(len(batch)))
        return batch_mean(w, batch)

    return fun


@pytest.mark.parametrize("options, passes", [({}, 1), ({"stop": None}, 1), ({"stop": stop.grad_norm(1e-5)}, 22)])
def test_the_default_rule_passes_over_the_data_only_at_a_sign_of_convergence(options, passes):
    rows, stream = [], gdjax.minibatches(np.arange(40.0), 4, KEY)
    minimize(_count_rows(rows), 0, args=stream, learning_rate=0.1, max_steps=200, **options)
    assert rows == [4] * (200 + 10 * passes)


@pytest.mark.parametrize("steps, batches", [(5, 32), (70, 70)])
def test_less_than_an_epoch_passes_over_no_more_than_it_trains_on(steps, batches):
    rows, stream = [], gdjax.minibatches(jnp.arange(1000.0), 4, KEY)
    result = minimize(_count_rows(rows), 0, args=stream, learning_rate=0.1, max_steps=steps)
    seen = jax.vmap(stream.at)(jnp.arange(batches))
    assert len(rows) == steps + batches and result.loss == approx(float(batch_mean(result.params, seen)), rel=1e-5)


@pytest.mark.parametrize("strategy", [{}, {"platform": "gpu"}, {"width": 1}], ids=str)
@pytest.mark.slow
def test_runs_that_wait_for_a_check_equal_their_single_runs(strategy):
    def solve(call, rate):
        stream = gdjax.minibatches(np.full(20, 3.0), 3, KEY)
        return call(batch_mean, 0, args=stream, learning_rate=rate, max_steps=900, record=gdjax.Record(every=5))

    rates = [1e-4, 0.01, 0.02, 0.05, 0.3]
    with engine(chunk=50, **strategy):
        runs = solve(sweep, rates)
    assert runs.converged[-2:].all() and not runs.converged[0]
    traced = jax.jit(lambda: solve(sweep, rates))()
    for index, rate in enumerate(rates):
        alone = solve(minimize, rate)
        for run in (runs[index], traced[index]):
            assert (run.status, run.steps) == (alone.status, alone.steps)
            np.testing.assert_allclose(run.history.loss[: len(alone.history.loss)], alone.history.loss, 1e-3, 1e-9)


def _first_epoch(stream):
    order = np.concatenate([stream.rows_at(jnp.int32(step)) for step in range(stream.epoch)])[: stream.rows]
    return [stream.data[order[first : first + stream.size]] for first in range(0, stream.rows, stream.size)]


@pytest.mark.parametrize("rows", [40, 43])
@pytest.mark.parametrize("reduce", [jnp.mean, jnp.sum, lambda errors: jnp.sqrt(errors.mean()) + 3 / len(errors)])
@pytest.mark.slow
def test_the_loss_is_the_mean_over_batches_by_their_rows(x64, standard_promotion, rows, reduce):
    stream = gdjax.minibatches(np.random.default_rng(0).normal(size=(rows, 3)), 8, KEY)

    def fun(w, batch):
        errors = (batch @ w - 1) ** 2
        return reduce(errors) + w @ w, {"numbers": (errors.max(), jnp.sum(errors > 1), 7, w), "by row": errors}

    def mean(w):
        results = [(fun(w, batch)[0], fun(w, batch)[1]["numbers"]) for batch in _first_epoch(stream)]
        weights = np.array([len(batch) for batch in _first_epoch(stream)]) / rows
        return jax.tree.map(lambda *values: weights @ jnp.array(values), *results)

    result = minimize(fun, np.ones(3), args=stream, learning_rate=1e-3, max_steps=7, has_aux=True)
    (loss, numbers), grad = jax.value_and_grad(mean, has_aux=True)(result.params)
    chex.assert_trees_all_close(
        (result.loss, result.aux, result.grad_norm),
        (loss, {"numbers": numbers, "by row": fun(result.params, stream.data)[1]["by row"]}, jnp.linalg.norm(grad)),
    )


def test_each_data_set_gets_its_own_mean(x64):
    many, few = np.arange(103.0) ** 2, np.sqrt(np.arange(17.0))
    streams = [gdjax.minibatches(data, size, KEY) for data, size in ((many, 10), (many, 10), (few, 5))]

    def fun(w, x, paired, y):
        return jnp.mean(x * paired) / 1e7 + batch_mean(w, y), y

    result = minimize(fun, 0, args=tuple(streams), learning_rate=0, max_steps=1, has_aux=True)
    assert result.loss == approx(np.mean(many**2) / 1e7 + np.mean(few**2)) and result.aux == approx(few)


def test_a_last_batch_that_is_too_short_for_the_function_is_filled_up():
    stream = gdjax.minibatches(jnp.arange(9.0), 4, KEY)
    result = minimize(lambda w, batch: w**2 + batch.var(ddof=1), 0, args=stream, learning_rate=0.1, max_steps=3)
    variances = [stream.at(jnp.int32(step)).var(ddof=1) for step in range(3)]
    assert result.loss == approx(np.average(variances, weights=[4, 4, 1]), rel=1e-5)


def test_rows_within_an_epoch_show_the_mean_of_their_batches(x64):
    stream, w, seen = gdjax.minibatches(jnp.arange(40.0), 4, KEY), 0.0, []
    for step in range(9):
        seen.append(jax.value_and_grad(batch_mean)(w, stream.at(jnp.int32(step))))
        w -= 0.1 * seen[-1][1]
    call = {"args": stream, "learning_rate": 0.1, "record": gdjax.Record(every=3)}
    history = minimize(batch_mean, 0, max_steps=10, resume=minimize(batch_mean, 0, max_steps=4, **call), **call).history
    expected = np.vstack([np.abs(seen[0]), np.abs(seen).reshape(3, 3, 2).mean(axis=1)])
    np.testing.assert_allclose(np.c_[history.loss, history.grad_norm][:-1], expected)


def test_a_budget_that_grows_past_an_epoch_judges_all_points_alike():
    data = gdjax.minibatches(np.random.default_rng(0).normal(size=400), 2, KEY)
    call = {"args": data, "learning_rate": 0.01, "keep_best": True, "stop": stop.no_improvement(1)}
    resumed = minimize(batch_mean, 0.1, resume=minimize(batch_mean, 0.1, max_steps=3, **call), **call)
    whole = minimize(batch_mean, 0.1, **call)
    assert (resumed.steps, resumed.params, resumed.loss) == (whole.steps, whole.params, whole.loss)


@pytest.mark.parametrize("options", [{}, {"stop": None}, {"record": True}])
def test_a_bad_row_anywhere_is_an_invalid_start(options):
    stream = gdjax.minibatches(np.r_[np.ones(99), np.nan], 2, KEY)
    result = minimize(batch_mean, 0, args=stream, learning_rate=0.1, **options)
    assert (result.status, result.steps, result.params) == (Status.INVALID_START, 0, 0)


def test_a_run_that_explodes_on_minibatches_ends_at_its_last_finite_point():
    result = minimize(batch_mean, 1, args=gdjax.minibatches(np.zeros(6), 1, KEY), learning_rate=2.5)
    assert result.status == Status.DIVERGED and (result.steps, result.params) == (31, -(4.0**31))


def test_a_lucky_first_batch_is_not_the_start_that_the_end_is_compared_with():
    stream = gdjax.minibatches(np.r_[np.zeros(500), 100], 2, KEY)
    assert "too large" not in minimize(batch_mean, 0, args=stream, learning_rate=1e-3, max_steps=600).message


def test_with_projection_and_keep_best():
    stream = gdjax.minibatches(np.arange(-30.0, 10), 4, KEY)
    options = {"project": optax.projections.projection_non_negative, "keep_best": True}
    result = minimize(batch_mean, 9, args=stream, learning_rate=0.05, **options)
    assert result.converged and result.params == 0


@pytest.mark.parametrize(
    "make, word",
    [
        (lambda: gdjax.minibatches((np.ones(3), np.ones(4)), 2, KEY), "same number of rows"),
        (lambda: gdjax.minibatches(np.ones(0), 2, KEY), "at least one row"),
        (lambda: gdjax.minibatches(np.ones(3), 0, KEY), "size"),
        (
            lambda: minimize(
                lambda w, x: (w, jnp.outer(x, x)), 0, args=gdjax.minibatches(np.ones(9), 3, KEY), has_aux=True
            ),
            "depends on the size of the batch",
        ),
        (lambda: gdjax.keys(0), "jax.random.key"),
        (lambda: gdjax.keys(over([0, 1])), "jax.random.split"),
        (lambda: minimize(batch_mean, 0, args=gdjax.minibatches(np.ones(3), 1, KEY)), "give a learning_rate"),
    ],
)
def test_wrong_streams_are_refused(make, word):
    with pytest.raises((TypeError, ValueError), match=word):
        make()


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak memory from /proc.")
def test_a_pass_over_many_batches_takes_the_memory_of_one():
    """One call on all the rows would take 2 GB."""
    code = """
import gdjax, jax, numpy as np
rows = np.random.default_rng(0).normal(size=(12_000, 100)).astype("float32")
def loss(w, batch):
    return (jax.nn.softmax(w * batch[:, None] * batch[..., None]) @ batch[..., None]).mean()
gdjax.sweep(loss, 1, args=gdjax.minibatches(rows, 10, jax.random.key(0)), learning_rate=[0.1, 1], max_steps=3)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(run_python("-c", code)) < 900_000


def test_a_long_sum_in_a_batch_keeps_its_digits():
    data = gdjax.minibatches(np.full((4, 2**20), 0.1, np.float32), 2, jax.random.key(0))
    result = minimize(lambda w, batch: jnp.mean(jnp.abs(batch - w)), 0, args=data, learning_rate=0, max_steps=1)
    assert result.loss == approx(0.1, rel=1e-5)
