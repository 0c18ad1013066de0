"""Grids, indexing, picking and pruning."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

from gdjax import Halving, Status, over, stop, sweep
from tests.helpers import X, Y, bowl, engine, line_fit


@pytest.fixture(scope="module")
def grid():
    """One step from x towards c: x + 2 * rate * (c - x)."""
    rates = over([0.125, 0.25])
    return sweep(
        lambda x, c: (x - c) ** 2,
        over([0, 8]),
        args=over([0.0, 4, 8], "c"),
        learning_rate=rates,
        max_steps=1,
        record=True,
    )


def test_axes_form_a_grid(grid):
    assert grid.shape == (2, 3, 2) and list(grid.axes) == ["start", "c", "learning_rate"]
    assert grid.params.tolist() == [[[0, 0], [1, 2], [2, 4]], [[6, 4], [7, 6], [8, 8]]]


def test_indexing(grid):
    run = grid[1, 0, -1]
    assert run.setting == {"start": 8, "c": 0, "learning_rate": 0.25} and run.history.loss.tolist() == [64, 16]
    part = grid[..., 1][1, :2]
    assert list(part.axes) == ["c"] and [float(run.params) for run in part] == [4, 6]
    assert part.history.loss.tolist() == [[64, 16], [16, 4]]
    assert part.best().setting == {"start": 8, "c": 4, "learning_rate": 0.25}
    for index in [2, (0, 0, 0, 0), "adam", grid.converged, slice(0)]:
        with pytest.raises(IndexError):
            grid[index]


def test_sweep_is_plain_data(grid):
    for copy in (pickle.loads(pickle.dumps(grid)), jax.jit(lambda runs: runs)(grid)):
        assert list(copy.axes) == list(grid.axes) and str(copy) == str(grid)
        assert copy[1, 0, 1].history.loss.tolist() == [64, 16]


def test_a_vmapped_sweep_prints_and_can_be_taken_apart():
    many = jax.vmap(lambda x: sweep(bowl, x, learning_rate=[0.25, 0.5], max_steps=1))(jnp.array([2.0, 4, 6]))
    assert str(many) == "Sweep(shape=(3, 2))" and jax.tree.map(lambda a: a[1], many).params.tolist() == [2, 0]
    with pytest.raises(TypeError, match="pick one sweep"):
        many.best()


def test_axes_of_one_name_move_together():
    runs = sweep(bowl, over([4, 8], "trial"), learning_rate=over([0.125, 0.25], "trial"), max_steps=1)
    assert runs.params.tolist() == [3, 4]


def test_a_rate_for_each_leaf_in_the_order_written():
    rates = {"w": over([0.25, 0.5]), "b": over([0.0, 0.125, 0.25])}
    runs = sweep(lambda p: p["w"] ** 2 + p["b"] ** 2, {"w": 4, "b": 4}, learning_rate=rates, max_steps=1)
    assert list(runs.axes) == ["learning_rate.w", "learning_rate.b"]
    assert runs.params["w"].tolist() == [[2] * 3, [0] * 3] and runs.params["b"].tolist() == [[4, 3, 2]] * 2


@pytest.mark.parametrize("lanes", [1, 129, 9001])
def test_steps_follow_the_closed_form(x64, lanes):
    rates = np.random.default_rng(lanes).uniform(0.002, 0.45, lanes)
    runs = sweep(bowl, 1, learning_rate=rates, stop=stop.grad_norm(1e-6))
    assert np.array_equal(runs.steps, np.ceil(np.log(5e-7) / np.log(1 - 2 * rates)))


def test_stability_ends_at_two_over_the_largest_curvature(x64):
    rates = np.linspace(0.0135, 0.0142, 71)
    runs = sweep(line_fit, [1, 1], args=(X, Y), learning_rate=rates, max_steps=50_000)
    assert np.array_equal(runs.converged, rates < 2 / np.linalg.eigvalsh(X.T @ X / 20)[-1])


def test_bad_lanes_cost_no_other_and_are_never_best():
    runs = sweep(lambda x: x - jnp.log(x), over([np.nan, -1, 3]), learning_rate=[0.5, 0.9, 50])
    assert runs.status[:2].tolist() == [[Status.INVALID_START] * 3] * 2
    assert runs.status[2].tolist() == [Status.CONVERGED, Status.CONVERGED, Status.DIVERGED]
    assert runs.best(by="steps").index == runs.best(by=lambda run: -run.setting["learning_rate"]).index == (2, 1)
    for by in ("loss", "steps", lambda run: 0):
        with pytest.raises(ValueError, match="no best run"):
            runs[:2].best(by=by)


def test_best_under_maximize():
    runs = sweep(lambda x: -bowl(x), 1, learning_rate=[0.1, 0.4, 0.2], max_steps=1, maximize=True)
    assert runs.best().index == (1,) and runs.best().loss == approx(-0.04)


@pytest.mark.slow
def test_under_jit_equals_the_host(standard_promotion):
    def solve(rates):
        optimizers = over({"sgd": optax.sgd, "adam": optax.adam})
        return sweep(bowl, over([1, 2]), learning_rate=over(rates), optimizer=optimizers, max_steps=150, record=True)

    rates = jnp.array([0.05, 0.25, 3])
    jitted, plain = jax.jit(solve)(rates), solve(rates)
    assert np.array_equal(jitted.steps, plain.steps) and np.array_equal(jitted.status, plain.status)
    np.testing.assert_allclose(jitted.history.loss, plain.history.loss, rtol=1e-2, atol=1e-5)
    assert jitted[0, 1, "sgd"].history.step[16:19].tolist() == [16, 17, -1]


@pytest.mark.parametrize("sign", [1, -1])
def test_halving_keeps_the_best_third(sign):
    rates = np.random.default_rng(0).permutation(np.linspace(1e-3, 2e-2, 27))
    runs = sweep(lambda x: sign * bowl(x), 1, learning_rate=rates, max_steps=100, maximize=sign < 0, prune=Halving(5))
    assert runs.steps[np.argsort(rates)].tolist() == [5] * 18 + [15] * 6 + [45] * 2 + [100]
    assert np.sum(runs.status == Status.STOPPED) == 26 and "Pruned" in runs[rates.argmin()].message


def test_pruned_lanes_cost_no_more_work():
    calls = []

    def fun(x):
        jax.debug.callback(lambda: calls.append(1))
        return bowl(x)

    with engine(width=1):
        runs = sweep(fun, 1, learning_rate=np.linspace(1e-3, 1e-2, 9), max_steps=100, prune=Halving(4))
    assert runs.steps.sum() <= len(calls) <= runs.steps.sum() + 40 < 9 * 100
