"""Step rules against theory, descent with no rate, and projection."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import projections
from pytest import approx

from gdjax import Record, Status, maximize, minimize, over, steps, stop, sweep
from gdjax._tracing.trees import byte_count
from tests.helpers import X, Y, bowl, by_hand, line_fit, rosenbrock

pytestmark = pytest.mark.usefixtures("x64")

CURVATURES = np.geomspace(1e-3, 1, 30)


def quadratic(x):
    return jnp.sum(CURVATURES * x**2) / 2


def _trail(optimizer, count):
    return np.asarray(
        minimize(
            quadratic, np.ones(30), optimizer=optimizer, stop=None, max_steps=count, record=Record(params=True)
        ).history.params
    )


def _rates(trail):
    return -np.diff(trail, axis=0)[:, 0] / (CURVATURES[0] * trail[:-1, 0])


def test_silver_steps_and_their_bound():
    assert [4 * steps.silver(4)(t) for t in range(7)] == approx(
        [1.414214, 2, 1.414214, 3.414214, 1.414214, 2, 1.414214]
    )
    for k in (3, 6, 9):
        bound = 1 / (1 + np.sqrt(4 * (1 + np.sqrt(2)) ** (2 * k) - 3))
        result = minimize(optax.huber_loss, 1, learning_rate=steps.silver(1), stop=None, max_steps=2**k - 1)
        assert result.loss <= bound


def test_barzilai_borwein_rate_is_the_inverse_rayleigh_quotient():
    trail = _trail(steps.barzilai_borwein(), 5)
    moves = np.diff(trail, axis=0)[:-1]
    assert _rates(trail)[1:] == approx(np.sum(moves**2, axis=1) / np.sum(CURVATURES * moves**2, axis=1))


def test_barzilai_borwein_is_guarded():
    def fun(x):
        return jnp.sqrt(1 + x**2)  # Unguarded secant steps fly off from here.

    result = minimize(fun, 20, optimizer=steps.barzilai_borwein(), record=True)
    assert result.converged and result.history.loss.max() == result.history.loss[0]


def test_malitsky_mishchenko_rates_obey_both_limits():
    trail = _trail(steps.malitsky_mishchenko(1e-3), 40)
    rates, moves = _rates(trail), np.diff(trail, axis=0)[:-1]
    local = np.linalg.norm(moves, axis=1) / (2 * np.linalg.norm(CURVATURES * moves, axis=1))
    growth = np.r_[np.inf, rates[1:-1] / rates[:-2]]
    assert rates[1:] == approx(np.minimum(local, np.sqrt(1 + growth) * rates[:-1]))


def test_nesterov_restart_needs_about_the_root_of_the_condition_number():
    rule = stop.grad_norm(1e-10)
    fast = minimize(quadratic, np.ones(30), optimizer=steps.nesterov_restart, learning_rate=1, stop=rule)
    plain = minimize(quadratic, np.ones(30), learning_rate=1, stop=rule, max_steps=1e5)
    assert fast.converged and fast.steps < 2 * np.sqrt(1e3) * np.log(1e7) < plain.steps / 10


@pytest.mark.parametrize(
    "rule", [steps.barzilai_borwein(), steps.malitsky_mishchenko(), steps.nesterov_restart(1e-3), steps.self_tuning()]
)
@pytest.mark.slow
def test_rules_work_outside_gdjax_and_in_sweeps(rule):
    def fun(p):
        return rosenbrock([p["x"], p["y"]])

    expected = by_hand(fun, {"x": -1.2, "y": 1.0}, rule, 10)
    runs = sweep(fun, {"x": over([-1.2, 0.5]), "y": 1}, optimizer=rule, max_steps=10)
    chex.assert_trees_all_close(runs[0].params, expected)
    assert fun(expected) < 5


@pytest.mark.parametrize("x0", [[-1.2, 1], [0, 0], [1e-9, 3], [1e-11, 1e-11], [1e-300, 1], [30, -30]])
def test_no_rate_on_rosenbrock(x0):
    result = minimize(rosenbrock, x0)
    assert result.converged and result.steps < 300 and result.params.tolist() == approx([1, 1], abs=1e-3)


@pytest.mark.parametrize(
    "dtype, scale", [(np.float64, 1e-100), (np.float64, 1e100), (np.float32, 1e-20), (np.float32, 1e20)]
)
@pytest.mark.slow
def test_no_rate_at_any_scale(dtype, scale):
    def fun(x):
        return scale * jnp.sum(jnp.arange(1, 11, dtype=dtype) * (x - 2) ** 2)

    result = minimize(fun, np.zeros(10, dtype), stop=stop.grad_norm(0, rtol=1e-5))
    assert result.converged and result.steps < 50


def test_no_rate_on_a_badly_scaled_fit():
    x = np.linspace(50, 800, 14)
    result = minimize(lambda b: bowl(b[0] * (1 - jnp.exp(-b[1] * x)) - 240 * (1 - np.exp(-5e-4 * x))), [500, 1e-4])
    assert result.converged and result.params.tolist() == approx([240, 5e-4], rel=1e-4)


def test_no_rate_on_a_network_in_a_few_vectors_of_memory():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(60, 4))
    net = {"in": random.normal(size=(4, 20)) / 2, "bias": np.zeros(20), "out": random.normal(size=20) / 100}
    result = minimize(
        lambda p: jnp.mean((jnp.tanh(inputs @ p["in"] + p["bias"][None]) @ p["out"] - np.sin(inputs.sum(1))) ** 2),
        net,
        max_steps=500,
    )
    assert result.loss < 1e-4 and byte_count(steps.self_tuning().init(net)) < 10 * byte_count(net)


def test_no_rate_backs_out_of_nan_and_stalls_at_the_floor():
    assert minimize(lambda x: 100 * x - jnp.log(x), 5).params == approx(0.01)
    result = minimize(line_fit, np.float32([1, 1]), args=(np.float32(X), np.float32(Y)), stop=stop.grad_norm(1e-12))
    assert result.status == Status.STALLED and result.params.tolist() == approx([0.51579, 0.96992], abs=1e-4)


def test_no_rate_does_not_leap_onto_a_plateau():
    result = minimize(lambda x: (jax.nn.sigmoid(x) - 0.4) ** 2, -5)
    assert result.converged and result.params == approx(np.log(2 / 3), abs=1e-3)


def test_an_unbounded_loss_never_converges():
    assert not minimize(lambda x: x, 0).converged and not maximize(bowl, [1, 2]).converged


@pytest.mark.parametrize("rate", [0.1, None])
@pytest.mark.parametrize(
    "project",
    [
        projections.projection_non_negative,
        projections.projection_simplex,
        projections.projection_l2_ball,
        projections.projection_l1_ball,
    ],
)
@pytest.mark.slow
def test_the_nearest_point_of_a_set_is_its_projection(standard_promotion, project, rate):
    targets = np.random.default_rng(0).normal(size=(5, 4)) * 2
    runs = sweep(
        lambda x, t: bowl(x - t),
        np.full(4, 9),
        args=over(targets),
        learning_rate=rate,
        project=project,
        stop=stop.grad_norm(1e-8),
    )
    assert runs.converged.all() and runs.grad_norm.max() <= 1e-8
    np.testing.assert_allclose(runs.params, jax.vmap(project)(targets), atol=1e-7)


def test_no_rate_in_a_box_equals_scipy():
    from scipy.optimize import minimize as reference

    starts = np.random.default_rng(0).uniform(-2, 2, (16, 2))
    runs = sweep(rosenbrock, over(starts), project=lambda p: jnp.clip(p, -2, 0.5))
    expected = reference(rosenbrock, [0, 0], bounds=[(-2, 0.5)] * 2, tol=1e-14).x
    assert (
        runs.converged.all() and runs.steps.max() < 300 and runs.params == approx(np.tile(expected, (16, 1)), abs=1e-4)
    )


def test_the_start_is_projected_and_maximize_climbs_to_the_bound():
    result = maximize(
        lambda x: x, -5, learning_rate=0.5, project=lambda x: jnp.clip(x, 0, 1), record=Record(params=True)
    )
    assert result.converged and result.history.params.tolist() == [0, 0.5, 1]


@pytest.mark.parametrize("rule", [stop.grad_norm(1e-5), stop.param_delta(1e-6), stop.loss_delta(1e-3)])
@pytest.mark.parametrize("width", [1e-2, 5e-6])
def test_a_narrow_box_does_not_hide_the_gradient(rule, width):
    options = {"project": lambda x: jnp.clip(x, 0, width), "learning_rate": 1e-20, "stop": rule}
    assert not minimize(lambda x: (2 * x / width - 1) ** 2, 0, max_steps=5, **options).converged


@pytest.mark.parametrize("rate", [0.05, None])
def test_the_lowest_eigenvector_on_the_sphere(rate):
    result = minimize(
        lambda x: x**2 @ np.array([1.0, 2, 5]), [1, 1, 1], learning_rate=rate, project=lambda x: x / jnp.linalg.norm(x)
    )
    assert result.converged and np.abs(result.params) == approx([1, 0, 0], abs=1e-4)


def test_rounding_under_projection_is_no_convergence():
    project = projections.projection_non_negative
    assert minimize(lambda x: (x + 1) ** 2, 2, learning_rate=1e-20, project=project).status == Status.STALLED
    assert minimize(lambda x: x * 1e-3, np.float32(1e6), learning_rate=1, project=project).status == Status.STALLED


def test_no_rate_backs_out_of_a_point_with_no_finite_gradient():
    runs = sweep(lambda x: x - 2 * jnp.sqrt(x), over(np.arange(1.0, 101)))
    assert runs.converged.all()
    np.testing.assert_allclose(runs.params, 1, atol=1e-4)


@pytest.mark.slow
def test_large_parameters_neither_hide_a_bound_nor_a_slope_along_it(standard_promotion):
    with jax.enable_x64(False):
        result = minimize(lambda x: 1e-3 * x, 1e6, project=lambda x: jnp.maximum(x, 1e5))
        assert result.converged and result.params == 1e5
        for slope in ([1e-3, 2e-3], [0.03, 0.04]):
            options = {"project": lambda x: projections.projection_simplex(x, 1e6), "args": slope, "max_steps": 0}
            assert not minimize(jnp.dot, [5e5, 5e5], **options).converged
