"""The summary, the table, minima, sharpness and the comparison with optax."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import gdjax
from gdjax import over, sharpness, stop, sweep
from tests.helpers import X, Y, batch_mean, bowl, himmelblau, line_fit


def _summary(runs):
    return " ".join(str(runs).split())


@pytest.mark.parametrize(
    "rates, present, absent",
    [
        ([0.01, 0.1, 0.4, 0.9, 2, 3], ["4 CONVERGED, 2 DIVERGED", "at learning_rate=0.4", "from 2 to 3"], ["note"]),
        ([0.1, 0.01, 0.03], ["0.1, is at the upper edge"], ["diverged"]),
        ([0.6, 0.7, 0.9], ["0.6, is at the lower edge"], []),
        ([0.01, 0.4, 2], ["0.4, is next to divergence"], ["edge"]),
        ([1e-5, 1e-4], ["Nothing converged", "ran out", "upper edge"], ["quickest"]),
        ([2, 3], ["every run failed", "smaller"], ["best"]),
    ],
)
def test_summary(rates, present, absent):
    text = _summary(sweep(bowl, 1, learning_rate=over(rates)))
    assert [part for part in present if part not in text] == [] == [part for part in absent if part in text]


def test_the_median_counts_failed_runs_against_a_rate():
    runs = sweep(
        lambda x: x**4, over([1, 3, 4]), learning_rate=over([0.01, 0.25], "step size"), stop=None, max_steps=20
    )
    assert runs.best().setting["step size"] == 0.25
    assert f"loss {np.median(runs.loss[:, 0]):.6g} across start" in _summary(runs)
    assert "), at step size=0.01" in _summary(runs)


def test_a_large_summary_fits_on_a_screen():
    runs = sweep(
        bowl,
        over(np.random.default_rng(0).normal(size=(300, 9))),
        learning_rate=np.geomspace(1e-3, 9, 300),
        max_steps=70,
    )
    lines = str(runs).splitlines()
    assert len(lines) < 15 and max(map(len, lines)) <= 100 and "start=#" in str(runs)


def test_html_keeps_labels_as_text():
    html = sweep(bowl, over([1, 2], "<b>"), optimizer=over({"<script>&": optax.sgd(0.1)}))._repr_html_()
    assert "&lt;script&gt;&amp;" in html and "<script>" not in html and "<b>" not in html


def test_table():
    runs = sweep(
        lambda x, c: (bowl(x - c), {"first": x[0]}),
        over([[1, 2], [3, 4]]),
        args=over([0.0], "loss"),
        learning_rate=[0.5, 9],
        optimizer=over({"sgd": optax.sgd}),
        has_aux=True,
    )
    table = runs.to_pandas()
    assert table.status.tolist() == ["CONVERGED", "DIVERGED"] * 2 and table.learning_rate.tolist() == [0.5, 9] * 2
    row = table.iloc[2].to_dict()
    assert row == {
        **{"start": 1, "start.0": 3, "start.1": 4, "loss_axis": 0, "learning_rate": 0.5, "optimizer": "sgd"},
        **{"loss": 0, "grad_norm": 0, "steps": 1, "converged": True, "status": "CONVERGED"},
        **{"params.0": 0, "params.1": 0, "aux.first": 0},
    }


def test_a_missing_extra_says_what_to_install(monkeypatch):
    runs = sweep(bowl, 1, learning_rate=[0.1, 0.2])
    monkeypatch.setitem(sys.modules, "pandas", None)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        runs.to_pandas()
    with pytest.raises(ImportError, match="pip install matplotlib"):
        gdjax.plot.sweep(runs)


def test_himmelblau_has_four_minima():
    starts = np.random.default_rng(0).uniform(-5, 5, (400, 2))
    runs = sweep(himmelblau, over(starts), learning_rate=[0.005, 1], stop=stop.grad_norm(1e-3))
    minima = runs.minima(1e-2)
    known = [[-3.779310, -3.283186], [-2.805118, 3.131312], [3, 2], [3.584428, -1.848126]]
    np.testing.assert_allclose(sorted(minimum.params.tolist() for minimum in minima), known, atol=1e-3)
    assert sum(minimum.count for minimum in minima) == 400 and all(runs.converged[m.index].all() for m in minima)


def test_minima_come_best_first_and_do_not_split_at_round_numbers():
    starts = over([[-1e-9, 6], [1e-9, 6], [0, 0], [0, -6], [0, 6.5]])
    runs = sweep(lambda p: jnp.cos(p[1]) + p[1] / 10, starts, learning_rate=0.5, maximize=True)
    assert [(round(float(m.params[1])), m.count) for m in runs.minima()] == [(6, 3), (0, 1), (-6, 1)]
    assert sweep(bowl, 1, learning_rate=[2, 3]).minima() == []


def test_sharpness_of_the_line_fit():
    assert sharpness(line_fit, [1, 1], args=(X, Y)) == approx(144.2695, rel=1e-5)


@pytest.mark.parametrize("shift", [0, -30])
@pytest.mark.slow
def test_sharpness_equals_the_dense_hessian(x64, shift):
    random = np.random.default_rng(0)
    inputs, params = random.normal(size=(30, 8)), {"a": random.normal(size=(8, 20)), "b": random.normal(size=20)}
    flat, unravel = jax.flatten_util.ravel_pytree(params)

    def fun(p):
        return jnp.mean(jnp.tanh(inputs @ p["a"]) @ p["b"]) ** 2 + shift * sum(map(bowl, p.values()))

    assert sharpness(fun, params) == approx(np.linalg.eigvalsh(jax.hessian(lambda x: fun(unravel(x)))(flat))[-1])


def test_sharpness_at_the_edges():
    assert sharpness(jnp.sum, [1, 2]) == 0 and np.isnan(sharpness(jnp.sqrt, -1))


@pytest.mark.parametrize(
    "call, steps",
    [
        ({"learning_rate": 0.25}, 17),
        ({"learning_rate": [0.25, 0.5], "stop": stop.loss_below(0.1)}, 3),
        ({"learning_rate": 0.1, "optimizer": over({"a": optax.adam, "s": optax.sgd}), "max_steps": 9}, 18),
        (
            {
                "fun": batch_mean,
                "args": gdjax.minibatches(np.arange(9.0), 2, jax.random.key(0)),
                "learning_rate": 0.1,
                "max_steps": 12,
            },
            12,
        ),
    ],
)
def test_against_optax_takes_the_same_steps(standard_promotion, call, steps):
    comparison = gdjax.benchmark.against_optax(**{"fun": bowl, "x0": 1} | call)
    for row in (comparison.gdjax, comparison.compiled_loop, comparison.python_loop):
        assert row.steps == steps and row.difference < 1e-5
    assert "optax, Python loop" in str(comparison)


def test_the_summary_tells_rates_that_always_diverge_from_those_that_sometimes_do():
    rates = {"a": over([0.1, 0.4, 2]), "b": over([0.01, 4])}
    runs = sweep(lambda p: p["a"] ** 2 + p["b"] ** 2, {"a": 1, "b": 1}, learning_rate=rates)
    assert "learning_rate.a 2; and from 0.1 to 0.4, in some runs" in str(runs)


def test_no_advice_on_the_grid_before_any_step():
    assert "edge" not in str(sweep(lambda x: x**2, 1, learning_rate=[0.1, 0.2], max_steps=0))
