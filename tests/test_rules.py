"""Stopping rules. On `bowl` at a rate of 1/4, x halves at every step."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gdjax import Status, maximize, minimize, over, stop, sweep
from tests.helpers import bowl, rosenbrock


@pytest.mark.parametrize(
    "rule, steps, status",
    [
        (stop.grad_norm(10 / 8), 3, Status.CONVERGED),
        (stop.grad_norm(10 / 8, ord=1), 4, Status.CONVERGED),
        (stop.grad_norm(1, ord=np.inf), 3, Status.CONVERGED),
        (stop.grad_norm(0, rtol=0.04), 5, Status.CONVERGED),
        (stop.grad_norm(10), 0, Status.CONVERGED),
        (stop.loss_delta(1e-3), 9, Status.CONVERGED),
        (stop.loss_delta(1e-3, patience=3), 11, Status.CONVERGED),
        (stop.loss_delta(10), 2, Status.CONVERGED),
        (stop.param_delta(1e-2), 9, Status.CONVERGED),
        (stop.param_delta(0, rtol=1), 1, Status.CONVERGED),
        (stop.no_improvement(1, min_delta=1e-3), 9, Status.CONVERGED),
        (stop.loss_below(1), 3, Status.CONVERGED),
        (stop.loss_above(20), 0, Status.DIVERGED),
        (stop.when(lambda point: point.grad[0] < 1), 3, Status.STOPPED),
        (stop.when(lambda point: point.step == 2) | stop.loss_below(1), 2, Status.STOPPED),
        (stop.when(lambda point: point.step >= 5) & stop.loss_below(1), 5, Status.CONVERGED),
        (stop.loss_delta(10) | stop.grad_norm(2.5), 2, Status.CONVERGED),
        (stop.loss_delta(1e-3, patience=3) & stop.loss_below(1e-4), 11, Status.CONVERGED),
    ],
)
@pytest.mark.slow
def test_fires_at_the_right_step(rule, steps, status):
    result = minimize(bowl, [3, 4], learning_rate=0.25, stop=rule)
    assert (result.steps, result.status) == (steps, status)


def test_message_has_the_rule_its_measure_and_its_limit():
    result = minimize(bowl, 1, learning_rate=0.25, stop=stop.loss_below(-1) | stop.grad_norm(0.3))
    assert result.message == "stop.grad_norm fired (0.25 <= 0.3)."


@pytest.mark.parametrize("rule", [stop.loss_delta(1e-6), stop.param_delta(1e-6)])
def test_a_crawl_after_a_steep_start_is_no_convergence(rule):
    t = jnp.arange(10.0)
    crawl = minimize(
        lambda p: bowl(p[0] * jnp.exp(p[1] * t) - 2 * jnp.exp(0.3 * t)) / 10, [1, 1], learning_rate=1e-8, stop=rule
    )
    assert crawl.status == Status.STALLED and crawl.loss > 100 and "still descends" in crawl.message
    assert minimize(lambda x: 1e6 * x**2, 1, learning_rate=1e-7, stop=rule).converged


def test_slow_progress_is_not_called_a_cycle():
    result = minimize(bowl, [3, 3, 3], learning_rate=0.01, stop=stop.no_improvement(3, min_delta=0.5))
    assert result.status == Status.STALLED and "still making progress" in result.message


def test_levels_swap_roles_under_maximize():
    assert maximize(lambda x: -bowl(x), 4, learning_rate=0.25, stop=stop.loss_above(-1)).converged
    assert maximize(lambda x: -bowl(x), 4, learning_rate=2, stop=stop.loss_below(-100)).status == Status.DIVERGED
    assert maximize(lambda x: -bowl(x), 4, learning_rate=0.25, stop=stop.no_improvement(1, min_delta=1e-3)).steps == 8


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": optax.warmup_constant_schedule(0.0, 0.1, 500)},
        {"learning_rate": lambda step: jnp.where(step < 100, 0.0, 0.1)},
        {"optimizer": optax.rprop(0.1)},
        {"optimizer": optax.MultiSteps(optax.sgd(0.1), 70)},
    ],
)
@pytest.mark.parametrize("rule", [stop.grad_norm(1e-2), stop.param_delta(1e-3), stop.loss_delta(1e-4)])
@pytest.mark.slow
def test_steps_of_zero_are_no_stall(standard_promotion, options, rule):
    result = minimize(bowl, 1, stop=rule, **options)
    assert result.converged and abs(result.params) < 0.05


def test_a_fixed_point_waits_for_rules_that_will_still_fire():
    assert minimize(bowl, 1, learning_rate=0.5, stop=stop.loss_delta(0, patience=100)).steps == 101
    assert minimize(bowl, 1, learning_rate=0.5, stop=stop.when(lambda point: point.step == 200)).steps == 200
    assert minimize(bowl, 1, learning_rate=0.5, stop=None, max_steps=200).steps == 200
    assert minimize(bowl, 1, learning_rate=0.5, stop=stop.loss_below(-1)).status == Status.STALLED


class Travelled(stop.Rule):
    def __init__(self, distance):
        self.distance = distance

    def init(self, point):
        return {"at": point.params["x"], "so_far": 0.0}

    def update(self, state, point):
        return {"at": point.params["x"], "so_far": state["so_far"] + abs(point.params["x"] - state["at"])}

    def check(self, state, point):
        return stop.Check(state["so_far"] > self.distance, Status.STOPPED, state["so_far"], self.distance)


def test_a_users_stateful_rule():
    runs = sweep(
        lambda p: p["x"] ** 2, {"x": over([8, 16])}, learning_rate=0.25, stop=Travelled(6.5) | stop.grad_norm(0)
    )
    assert runs.steps.tolist() == [3, 1] and runs[0].message == "stop.Travelled fired (7 > 6.5)."


def test_thresholds_can_be_swept():
    runs = sweep(
        bowl, 1, learning_rate=0.25, stop=stop.grad_norm(over([0.5, 0.125])) & stop.loss_delta(1, patience=over([1, 3]))
    )
    assert list(runs.axes) == ["tol", "patience"] and runs.steps.tolist() == [[2, 3], [4, 4]]


@pytest.mark.parametrize(
    "make, word",
    [
        (lambda: stop.grad_norm(-1), "tol"),
        (lambda: stop.grad_norm(1, ord=3), "ord"),
        (lambda: stop.loss_delta(1, patience=0), "patience"),
        (lambda: stop.loss_below(np.nan), "target"),
        (lambda: stop.when(True), "predicate"),
        (lambda: stop.grad_norm(1) or stop.loss_below(0), "`or`"),
        (lambda: minimize(bowl, [1, 2], learning_rate=1, stop=stop.when(lambda p: p.params > 0)), "one boolean"),
    ],
)
def test_wrong_rules_are_refused(make, word):
    with pytest.raises((TypeError, ValueError), match=word):
        make()


def test_a_steep_start_does_not_excuse_a_slow_valley():
    result = minimize(rosenbrock, [-1.2, 1], learning_rate=1e-3, stop=stop.loss_delta(1e-3))
    assert result.status == Status.STALLED and result.params[0] < 0.5 and "still making progress" in result.message


def test_a_large_loss_does_not_excuse_a_badly_scaled_fit():
    X = np.c_[np.ones(20), np.arange(20) * 100.0]
    options = {"learning_rate": 5e-7, "stop": stop.loss_delta(2e-3, patience=9)}  # The rate suits only the slope.
    result = minimize(lambda w: jnp.mean((X @ w - X @ [50, 0.1]) ** 2), [0, 0], **options)
    assert result.status == Status.STALLED and result.loss > 100


def test_a_loss_that_stands_still_shows_no_change():
    random = np.random.default_rng(9)
    X = random.normal(size=(50, 3))  # A mean of 50 ends in an inexact product.
    y = X @ [1, -2, 3] + random.normal(size=50)
    options = {"args": (X, y), "learning_rate": np.linspace(0.05, 0.4, 64), "stop": stop.no_improvement(10)}
    assert sweep(lambda w, X, y: jnp.mean((X @ w - y) ** 2), np.zeros(3), **options).converged.all()
