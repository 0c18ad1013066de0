"""One run: its steps, its result and its status."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import gdjax
from gdjax import Status, maximize, minimize, stop
from tests.helpers import X, Y, bowl, by_hand, line_fit, rosenbrock


@pytest.mark.parametrize("rate", [1e-3, optax.cosine_decay_schedule(1e-3, 40)])
def test_steps_equal_optax_sgd(x64, standard_promotion, rate):
    result = minimize(rosenbrock, [-1.2, 1], learning_rate=rate, stop=None, max_steps=37)
    assert result.steps == 37 and result.status is Status.MAX_STEPS
    chex.assert_trees_all_close(
        result.params, by_hand(rosenbrock, np.array([-1.2, 1]), optax.sgd(rate), 37), rtol=1e-12
    )


def test_line_fit_reaches_least_squares(x64):
    result = minimize(line_fit, [1, 1], args=(X, Y), learning_rate=0.01, stop=stop.grad_norm(1e-9), max_steps=1e5)
    assert result.converged and np.asarray(result.params) == approx(np.linalg.lstsq(X, Y)[0], abs=1e-8)


@pytest.mark.parametrize("steps", [0, 1, 33])
def test_all_fields_describe_one_point(x64, steps):
    result = minimize(
        lambda x: (x**2, {"twice": 2 * x, "tag": "a"}), 1, learning_rate=0.05, has_aux=True, max_steps=steps
    )
    x = 0.9**steps
    assert (result.params, result.loss, result.grad_norm, result.aux["twice"]) == approx((x, x * x, 2 * x, 2 * x))
    assert result.aux["tag"] == "a"


def test_maximize_reports_the_value_as_written():
    result = maximize(lambda x: 5 - (x - 2) ** 2, 0, learning_rate=0.25, record=True)
    assert result.converged and (result.params, result.loss, result.history.loss[0]) == approx((2, 5, 1), abs=1e-4)


@pytest.mark.parametrize("solve, sign", [(minimize, 1), (maximize, -1)])
@pytest.mark.parametrize("rate", [0.25, None])
def test_given_gradient_replaces_autodiff(solve, sign, rate):
    def fun(x):
        return sign * jax.lax.stop_gradient(bowl(x - 3))

    result = solve(fun, [0, 0], grad=lambda x: [sign * 2 * (x[0] - 3), sign * 2 * (x[1] - 3)], learning_rate=rate)
    assert result.converged and result.params.tolist() == approx([3, 3], abs=1e-4)


@pytest.mark.parametrize(
    "options", [{"learning_rate": 0.25}, {}, {"optimizer": optax.sgd(0.25)}, {"optimizer": optax.lbfgs()}]
)
@pytest.mark.slow
def test_complex_parameters(standard_promotion, options):
    target = jnp.array([1 + 2j, -3j])
    result = minimize(lambda z: jnp.sum(jnp.real((z - target) * jnp.conj(z - target))), [0j, 1], **options)
    assert result.converged and np.asarray(result.params) == approx(np.asarray(target), abs=1e-4)


def test_rates_for_subtrees_may_be_numbers_or_schedules():
    x0 = {"body": {"w": 1.0, "b": 2.0}, "head": [4.0, 8.0]}
    rates = {"head": optax.constant_schedule(0.25), "body": 0.125}
    result = minimize(lambda p: sum(map(bowl, jax.tree.leaves(p))), x0, learning_rate=rates, max_steps=1)
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(result.params)) == {
        "body": {"w": 0.75, "b": 1.5},
        "head": [2, 4],
    }


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_divergence_keeps_the_last_finite_point(transform):
    result = transform(lambda: minimize(lambda x: (x**2, x), 1, learning_rate=1.5, has_aux=True))()
    assert result.status == Status.DIVERGED and result.steps == 63 and "smaller" in result.message
    assert (result.params, result.aux, result.loss, result.grad_norm) == (-(2.0**63), -(2.0**63), 2.0**126, 2.0**64)


def test_a_nan_loss_with_a_finite_gradient_is_divergence():
    result = minimize(lambda x: x - jnp.log(x), 3, learning_rate=10)
    assert result.status == Status.DIVERGED and (result.steps, result.params) == (0, 3)


def test_an_infinite_parameter_with_a_flat_loss_is_divergence():
    assert minimize(lambda x: 1e10 * jnp.tanh(x), 0, learning_rate=1e30).status == Status.DIVERGED


@pytest.mark.parametrize(
    "fun, x0, word",
    [(jnp.tanh, np.inf, "x0"), (jnp.log, -1, "loss"), (jnp.linalg.norm, [0, 0], "gradient")],
)
def test_invalid_start_says_what_is_not_finite(fun, x0, word):
    result = minimize(fun, x0, learning_rate=0.1)
    assert result.status == Status.INVALID_START and result.steps == 0 and word in result.message


@pytest.mark.parametrize(
    "rule", [stop.grad_norm(1e-6), stop.loss_delta(1e-6), stop.param_delta(1e-7), stop.no_improvement(3)]
)
@pytest.mark.parametrize("rate, word", [(1, "two-cycle"), (1e-9, "too small"), (0, "too small")])
def test_stalls_are_never_convergence(rule, rate, word):
    result = minimize(bowl, 1, learning_rate=rate, stop=rule)
    assert result.status == Status.STALLED and result.steps <= 64 and word in result.message


def test_floor_of_float32():
    result = minimize(lambda x: (x - 1000) ** 2, 0, learning_rate=0.1, stop=stop.grad_norm(1e-6))
    assert result.status == Status.STALLED and "too small for float32" in result.message


def test_a_loss_too_large_to_show_its_change():
    result = minimize(lambda x: x**2 + 1e8, 1, learning_rate=0.01, stop=stop.loss_delta(1e-6))
    assert result.status == Status.STALLED and "too large for float32" in result.message


def test_a_rising_loss_is_no_divergence_but_gets_advice():
    result = minimize(bowl, 1, learning_rate=1.1, max_steps=30)
    assert result.status == Status.MAX_STEPS and "rate is too large" in result.message


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    "scale, tol, fires",
    [(1e25, 6e25, True), (1e25, 4e25, False), (1e-25, 4e-25, False), (1e-25, 0, False), (0, 0, True)],
)
def test_norms_neither_overflow_nor_underflow(transform, scale, tol, fires):
    slope = np.float32([3, 4]) * np.float32(scale)
    result = transform(
        lambda x: minimize(lambda x: slope @ x, x, learning_rate=1, max_steps=0, stop=stop.grad_norm(tol))
    )(jnp.zeros(2))
    assert result.converged == fires and float(result.grad_norm) == approx(5 * scale, rel=1e-6, abs=0)


def test_under_jit_and_vmap():
    solve = jax.jit(jax.vmap(lambda x, rate: minimize(bowl, x, learning_rate=rate, stop=stop.grad_norm(1e-3))))
    results = solve(jnp.array([1.0, 1, 0, 1]), jnp.array([0.25, 0.5, 0.1, 3]))
    assert results.steps.tolist()[:3] == [11, 1, 0] and results.converged.tolist() == [True, True, True, False]
    assert "smaller" in jax.tree.map(lambda leaf: leaf[3], results).message


def test_the_budget_may_be_traced():
    solve = jax.vmap(lambda budget: minimize(bowl, 1, learning_rate=0.25, max_steps=budget).params)
    assert solve(jnp.arange(3)).tolist() == [1, 0.5, 0.25]


def test_result_is_plain_data():
    result = minimize(lambda x: bowl(x), [1, 2], learning_rate=0.25, stop=stop.when(lambda p: p.step == 2), record=True)
    for copy in (pickle.loads(pickle.dumps(result)), jax.jit(lambda r: r)(result)):
        assert isinstance(copy, gdjax.Result) and str(copy) == str(result)
        assert copy.history.loss.tolist() == [5, 1.25, 0.3125]
    assert str(result).startswith("STOPPED after 2 steps") and len(str(result).splitlines()) == 5
