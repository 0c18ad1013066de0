"""The default rule: a minimum is called one in any units, and nothing else is."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax.scipy.special import gammaln
from optax import projections
from pytest import approx
from scipy import optimize

import gdjax
from benchmarks.verdicts import can_improve
from gdjax import Status, maximize, minimize, over, stop, sweep
from tests.helpers import bowl, engine, himmelblau, rosenbrock

pytestmark = pytest.mark.usefixtures("standard_promotion")

RANDOM = np.random.default_rng(0)
T = np.linspace(0, 1, 30)
A = RANDOM.normal(size=(40, 5))
B = A @ [1, 0, -2, 0, 3] + RANDOM.normal(size=40) / 3
WIDE = RANDOM.normal(size=(200, 80))
MODELS = {
    "decay": lambda p: p[0] * jnp.exp(-3 * p[1] * T) + p[2],
    "peak": lambda p: p[0] * jnp.exp(-(((T - p[1] / 2) * 6 * p[2]) ** 2)),
    "wave": lambda p: p[0] * jnp.sin(9 * p[1] * T + p[2]),
}


def _fit(name):
    def loss(z, y, loss_unit, units):
        return loss_unit * bowl(MODELS[name](z * units) - y)

    return loss


def _data(name, seed):
    return np.asarray(MODELS[name](np.ones(3))) + np.random.default_rng(seed).normal(size=len(T)) / 50


@pytest.mark.parametrize("name", MODELS)
@settings(phases=[Phase.generate])
@given(seed=st.integers(0, 99), power=st.integers(-40, 40), powers=st.tuples(*[st.integers(-25, 25)] * 3))
@pytest.mark.slow
def test_powers_of_two_change_no_verdict(name, seed, power, powers):
    starts, units = np.exp(np.random.default_rng(seed).normal(size=(8, 3)) / 8), 2.0 ** np.array(powers)
    plain = sweep(_fit(name), over(starts), args=(_data(name, seed), 1.0, np.ones(3)))
    scaled = sweep(_fit(name), over(starts / units), args=(_data(name, seed), 2.0**power, units))
    assert np.array_equal(plain.status, scaled.status) and plain.converged.any()
    np.testing.assert_allclose((scaled.params * units)[plain.converged], plain.params[plain.converged], 1e-2, 1e-3)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rate", [None, 0.02])
@settings(max_examples=4, phases=[Phase.generate])
@given(seed=st.integers(0, 99))
@pytest.mark.slow
def test_converged_means_that_a_polish_in_float64_finds_nothing_better(name, rate, seed):
    starts, y = np.exp(np.random.default_rng(seed).normal(size=(16, 3))), _data(name, seed)
    runs = sweep(_fit(name), over(starts), args=(y, 1.0, np.ones(3)), learning_rate=rate)
    with jax.enable_x64():
        residuals = jax.jit(lambda p: MODELS[name](p) - y)
        ends, jacobian = runs.params[runs.converged].astype(float), jax.jit(jax.jacfwd(residuals))
        assert len(ends) and not any(can_improve(residuals, jacobian, end, np.ones(3)) for end in ends)
        assert can_improve(residuals, jacobian, np.array([2.0, 1, 1]), np.ones(3))


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "fun, x0, right",
    [
        (lambda p: bowl(p[0] + p[1] * T - (1e-7 + 4.7e-7 * T)), [1, 1], [1e-7, 4.7e-7]),
        (lambda p: bowl(p[1] * jnp.exp(-T * p[0] / 2e-17) - 2500 * np.exp(-3 * T)), [5e-17, 2e3], [6e-17, 2500]),
        (lambda p: bowl(np.vander(T, 3) @ p - T**2), [0, 0, 0], [1, 0, 0]),
        (lambda x: jnp.sum(x**4), [1, 2], [0, 0]),
        (lambda x: 2 * x**2 + 2, 1, 0),
        (lambda p: (p[0] - 1) ** 2, [3, 2], [1, 2]),
        (lambda x: abs(x - 3), 0, 3),
        (lambda p: bowl(p - np.array([3, 0.2])) + jnp.sum(abs(p)), [1, 1], [2.5, 0]),
    ],
    ids=["tiny", "1e-17", "zeros", "quartic", "offset", "unused", "kink", "lasso"],
)  # fmt: skip
@pytest.mark.slow
def test_awkward_minima(fun, x0, right, x64):
    with jax.enable_x64(x64):
        result = minimize(fun, x0)
    assert result.converged and "local minimum" in result.message
    np.testing.assert_allclose(result.params, right, 1e-2, 1e-3 * (0 in np.ravel(right)))


def fit_each(loss, designs, targets):
    """Linear models with default settings, from zeros."""
    data = tuple(over(jnp.asarray(values), name="case") for values in (designs, targets))
    return sweep(lambda w, design, y: loss(design @ w - y, w), np.zeros(np.shape(designs)[-1]), args=data)


@pytest.mark.parametrize(
    "columns, right",
    [([T**0, 10 * T], [0, 3]), ([T**0, np.sin(6 * T), np.cos(6 * T), np.sin(12 * T), T], [2, 0, -1, 0, 0])],
)
@pytest.mark.slow
def test_exact_fits_whose_parameters_start_and_end_at_zero(columns, right):
    designs = np.stack(columns, axis=1) * np.arange(1, 41)[:, None, None]
    runs = fit_each(lambda error, _: jnp.mean(error**2), designs, designs @ right)
    assert runs.converged.all()
    np.testing.assert_allclose(runs.params, np.tile(right, (40, 1)), atol=1e-3)


def test_exact_factorisations_converge():
    left, right, *starts = np.random.default_rng(0).normal(size=(4, 100, 4))
    x0, products = over(tuple(starts), name="case"), over(left[:, :, None] * right[:, None], name="case")
    runs = sweep(lambda p, product: bowl(jnp.outer(*p) - product), x0, args=products)
    assert runs.converged.all() and runs.loss.max() < 1e-5


def test_median_regression_converges_where_linear_programming_does():
    random = np.random.default_rng(1)
    designs = random.uniform([1, 0], [1, 10], (20, 40, 2))
    targets = designs @ [2, 1] + random.normal(size=(20, 40)) / 3
    runs = fit_each(lambda error, _: jnp.mean(jnp.abs(error)), designs, targets)
    assert runs.converged.all()
    for found, design, y in zip(runs.params, designs, targets, strict=True):
        slack = np.hstack([design, np.eye(40), -np.eye(40)])
        assert found == approx(optimize.linprog([0, 0] + [1] * 80, A_eq=slack, b_eq=y).x[:2], rel=5e-3)


def test_a_gradient_that_is_rounded_away_is_no_minimum():
    """optax's Huber loss adds each error to 1 on the way back, so its gradient is zero for those under 1e-7."""
    sizes = np.geomspace(1e-12, 1, 13)
    runs = fit_each(lambda error, _: jnp.mean(optax.huber_loss(error)), [A] * 13, np.outer(sizes, A.sum(axis=1)))
    is_right = np.abs(runs.params / sizes[:, None] - 1).max(axis=1) < 1e-2
    assert not (runs.converged & ~is_right).any() and runs.converged[-3:].all() and not is_right[0]


@pytest.mark.slow
def test_the_floor_of_a_valley_that_bends_is_no_kink():
    """Two large exponentials that nearly cancel lead towards a fit that no finite parameters reach."""

    def model(p):
        return p[0] + p[1] * jnp.exp(-p[3] * 320 * T) + p[2] * jnp.exp(-p[4] * 320 * T)

    y, start = model([0.4, 2, -1.5, 0.013, 0.022]), [2.83, 114.9, -116.7, 9.9e-4, 9.5e-4]
    units = over(np.geomspace(1, 1e10, 64))
    runs = sweep(lambda p, unit: unit * bowl(model(p) - y), start, args=units)
    assert not np.any(runs.converged & (runs.loss > 1e-3 * np.geomspace(1, 1e10, 64)))


def test_a_well_that_is_narrower_than_the_tolerance():
    assert minimize(lambda x: -jnp.exp(-(((x - 656) / 0.05) ** 2)), 656).converged


@pytest.mark.parametrize(
    "fun, x0", [(lambda p: (p[0] * p[1] - 1) ** 2, [3, 2]), (lambda x: bowl(jax.nn.relu(1 - x)), [-3, 0])]
)
@pytest.mark.slow
def test_minima_that_are_not_single_points(fun, x0):
    result = minimize(fun, x0)
    assert result.converged and result.loss < 1e-6


@pytest.mark.parametrize(
    "fun, x0, word",
    [
        (jnp.cos, 0, "a maximum"),
        (lambda x: (x - 2) ** 3, 2, "still descends"),
        (lambda p: p[0] ** 2 - p[1] ** 2, [1, 0], "saddle"),
        (lambda w: bowl(w[1:] - 1) - w[0] ** 2, np.zeros(80), "saddle"),
        (lambda x: (jax.nn.relu(x) - 1) ** 2, -1, "dead plateau"),
        (lambda x: jnp.exp(-x) + 1, 1, "params, now"),
        (lambda w: jnp.mean(jax.nn.softplus(-np.sign(A @ np.arange(5)) * (A @ w))), np.zeros(5), "runs away"),
        (lambda x: (x - 2) ** 3 + 1, 2.5, "unbounded"),
        (lambda p: abs(p[0] - p[1]) + p[0] / 100, [1, 2], "still descends|budget"),
    ],
)
@pytest.mark.slow
def test_what_is_no_minimum_is_named(fun, x0, word):
    result = minimize(fun, x0)
    assert not result.converged and any(part in result.message for part in word.split("|"))


def separable(draws):
    def loss(b, x):
        z = b["bias"] + b["slope"] * x
        return jnp.mean(jnp.logaddexp(0, z) - (x > 0.2) * z)

    return loss, {"bias": 0, "slope": 0}, draws.normal(size=(20, 100)), "params['slope'], now"


def flattening_peak(draws):
    def loss(p, y):
        return jnp.mean((p[0] * jnp.exp(-((x - p[1]) ** 2) / (2 * p[2] ** 2)) - y) ** 2)

    x, height = np.arange(100.0), 3e16 if jax.enable_x64.value else 3e6
    return loss, [1, 1, 1], height * np.exp(-((x - 50) ** 2) / 288) * draws.normal(1, 0.01, (20, 100)), "runs away"


def falling_dispersion(draws):
    """The counts vary less than a Poisson's, which a negative binomial reaches only in the limit."""

    def loss(p, counts):
        mean, k = jnp.exp(p[0]), jnp.exp(-p[1])
        terms = gammaln(counts + k) - gammaln(k) + k * jnp.log(k / (k + mean)) + counts * jnp.log(mean / (k + mean))
        return -jnp.mean(terms)

    return loss, [0, 0], draws.binomial(10, 0.5, (20, 100)) * 1.0, "params[1], now"


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("case", [separable, flattening_peak, falling_dispersion])
@pytest.mark.slow
def test_no_minimum_at_infinity(case, x64):
    with jax.enable_x64(x64):
        loss, x0, data, words = case(np.random.default_rng(0))
        runs = sweep(loss, x0, args=over(data))
    has_found_peak = case is flattening_peak and np.abs(runs.params[:, 1] - 50) < 1
    assert not np.any(runs.converged & ~np.asarray(has_found_peak))
    assert case is flattening_peak or any(words in message for message in runs.message)


def _dead_unit(p):
    return jnp.mean((jax.nn.relu(A[:20, :4] @ p[:4] + p[4]) @ p[5] - B[:20]) ** 2)


@pytest.mark.parametrize(
    "fun, x0, project, least",
    [
        (_dead_unit, WIDE[:6, :40] / 2 - 10 * np.outer(np.arange(6) == 4, np.arange(40) == 0), None, 0),
        (lambda p: (p[0] + p[1] - 3) ** 2 + (p[0] - 2 * p[1]) ** 4 + 1, [0, 3], None, 1),
        (lambda p: (p[0] + 10 * p[1]) ** 2 + (p[1] - 2 * p[2]) ** 4 + (p[0] - p[2]) ** 4, [3, -1, 1], None, 0),
        (lambda p: bowl(p[0] * p[1] - np.array([1, 3])), np.ones(4), None, 2),
        (lambda p: p[0] + (p[1] - 2) ** 2, [3, 0], lambda p: jnp.clip(p, 0, 9), 0),
        (lambda p: p[0] - 2 * p[1], [3, 2], lambda p: jnp.clip(p, 1, 9), -17),
    ],
    ids=["dead unit", "degenerate", "degenerate at zero", "unused and singular", "linear on a bound", "a corner"],
)
@pytest.mark.slow
def test_no_false_failure(x64, fun, x0, project, least):
    result = minimize(fun, x0, project=project)
    assert result.converged and result.loss == approx(least, abs=1e-12)


@pytest.mark.parametrize("optimizer", [None, optax.adamw])
def test_updates_that_bfloat16_rounds_away(optimizer):
    start = jnp.ones(3, jnp.bfloat16)
    result = minimize(lambda w: bowl(w.astype("f4") - 3), start, optimizer=optimizer, learning_rate=1e-4, max_steps=99)
    assert result.loss == 12 and "bfloat16" in result.message and "weight decay" not in result.message


def test_a_summary_advises_one_way():
    text = str(
        sweep(lambda x: abs(x - 3) + 1, 0.1, learning_rate=[1e-4, 1e-3, 0.07], max_steps=101, stop=stop.grad_norm(0))
    )
    assert "try larger rates" in text and "smaller" not in text


def test_a_model_that_took_its_steps_gets_no_lecture():
    batches = gdjax.minibatches(WIDE, 20, jax.random.key(0))
    runs = sweep(
        lambda w, rows: bowl(rows @ w - 1), np.zeros(80), args=batches, learning_rate=[1e-5, 1e-3], max_steps=20
    )
    assert runs.best().message == "The run took its 20 steps." and "converge" not in str(runs)


@pytest.mark.parametrize("x64", [False, True])
def test_a_curved_valley_that_float32_cannot_resolve_is_no_minimum(x64):
    x = np.linspace(7.5, 12.5, 150)
    y = -2500 * (47 + x) ** (-1 / 0.93) + np.random.default_rng(0).normal(size=150) / 2000

    with jax.enable_x64(x64):
        result = minimize(lambda b: bowl(b[0] * (b[1] + x) ** (-1 / b[2]) - y), [-1000, 35, 1.1])
    assert result.converged == x64 and (x64 or "float64" in result.message)


def test_maximize_seeks_a_maximum():
    runs = sweep(jnp.cos, over([0.5, np.pi]), maximize=True, learning_rate=0.5)
    assert runs.converged.tolist() == [True, False] and "local maximum" in runs[0].message
    assert "this is a minimum" in maximize(bowl, 0).message


@pytest.mark.parametrize("strategy", [{}, {"platform": "gpu"}], ids=str)
def test_himmelblau_has_four_minima_in_float32(strategy):
    with engine(**strategy):
        runs = sweep(himmelblau, over(np.random.default_rng(0).uniform(-5, 5, (300, 2))), learning_rate=[3e-3, 1e-2])
    assert runs.converged.all() and len(runs.minima()) == 4


def test_rtol_is_the_error_that_is_left(x64):
    rtols = np.array([1e-2, 1e-5, 1e-10])
    runs = sweep(lambda x: (x - 7) ** 2, 1, learning_rate=0.01, stop=stop.at_minimum(over(rtols)))
    errors = np.abs(runs.params / 7 - 1)
    assert runs.converged.all() and np.all((errors <= rtols) & (errors > rtols / 100))


def test_under_jit_and_vmap_equals_the_host():
    def solve(rate):
        return minimize(himmelblau, [0, 0], learning_rate=rate, max_steps=3000)

    rates = jnp.array([1e-4, 1e-2, 0.03, 1])
    traced = jax.jit(jax.vmap(solve))(rates)
    assert traced.status.tolist() == [solve(rate).status for rate in rates] and traced.converged[1]
    assert traced.steps[1] == approx(solve(rates[1]).steps, abs=1)


@pytest.mark.parametrize("size", [5, 80])
@pytest.mark.slow
def test_bounds_equal_scipy(size):
    matrix, target = (A, B) if size == 5 else (WIDE, np.ones(200))
    result = minimize(lambda w: bowl(matrix @ w - target), np.ones(size), project=projections.projection_non_negative)
    assert result.converged
    np.testing.assert_allclose(result.params, optimize.nnls(matrix, target)[0], atol=1e-3)


def test_the_boundarys_own_curvature_counts():
    runs = sweep(lambda x: x**2 @ np.array([1.0, 2, 5]), over(np.eye(3)), project=lambda x: x / jnp.linalg.norm(x))
    assert runs.converged.tolist() == [True, False, False]


def test_many_parameters_in_mixed_units():
    units = 10 ** np.random.default_rng(1).uniform(-3, 3, 80)
    result = minimize(lambda w: bowl(WIDE @ (w * units) - 1), 1 / units)
    assert result.converged
    np.testing.assert_allclose(result.params * units, np.linalg.lstsq(WIDE, np.ones(200))[0], atol=1e-4)


@pytest.mark.slow
def test_a_million_parameters():
    weights = np.geomspace(1, 10, 10**6, dtype=np.float32)
    result = minimize(lambda w: weights @ (w - 1) ** 2, np.zeros(10**6), learning_rate=0.09)
    assert result.converged and np.abs(result.params - 1).max() < 2e-4


def test_a_gradient_with_no_derivative():
    def outside(fun, x, shape):
        return jax.pure_callback(lambda x: np.float32(fun(np.asarray(x))), jax.ShapeDtypeStruct(shape, x.dtype), x)

    options = {"grad": lambda x: outside(lambda x: -np.sin(x), x, (2,))}
    results = [minimize(lambda x: outside(lambda x: np.cos(x).sum(), x, ()), x0, **options) for x0 in ([1, 2], [0, 2])]
    assert results[0].converged and results[0].params.tolist() == approx([np.pi] * 2, rel=1e-4)
    assert "saddle" in results[1].message


@pytest.mark.parametrize(
    "how",
    [
        {"optimizer": optax.partition({"on": optax.adam(0.1), "off": optax.set_to_zero()}, {"a": "on", "b": "off"})},
        {"learning_rate": {"a": 0.1, "b": 0.0}},
        {"learning_rate": {"a": 0.1, "b": lambda step: jnp.where(step < 500, 0, 0.1)}},
    ],
)
def test_frozen_parameters_are_not_judged_but_late_ones_are(how):
    result = minimize(lambda p: (p["a"] - 1) ** 2 + (p["b"] - 2) ** 2, {"a": 10, "b": 10}, **how)
    is_late = callable(how.get("learning_rate", {}).get("b"))
    assert result.converged and (result.params["a"], result.params["b"]) == approx((1, 2 if is_late else 10), rel=1e-2)


@pytest.mark.parametrize("noise", ["keys", "minibatches"])
def test_apply_if_finite_skips_bad_draws(noise):
    def fun(w, draw):
        is_bad = jax.random.uniform(draw) < 0.1 if noise == "keys" else jnp.any(draw == 0)
        return bowl(w - 1) * jnp.where(is_bad, jnp.nan, 1)

    key = jax.random.key(1)
    args = gdjax.keys(key) if noise == "keys" else gdjax.minibatches(np.arange(20), 2, key)
    options = {"args": args, "stop": None, "max_steps": 300}
    assert minimize(fun, 0, optimizer=optax.sgd(0.05), **options).failed
    result = minimize(fun, 0, optimizer=optax.apply_if_finite(optax.sgd(0.05), 9), **options)
    assert result.steps == 300 and result.params == approx(1, abs=1e-4)


def test_keep_best_keeps_the_verdict_at_the_floor():
    starts = np.random.default_rng(0).uniform(-2, 2, (40, 2))
    assert sweep(rosenbrock, over(starts), keep_best=True).converged.all()


@pytest.mark.parametrize(
    "call, present, absent",
    [
        ({"optimizer": optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1))}, "weight decay", "float32"),
        ({"optimizer": optax.adamw(0.01, weight_decay=1)}, "weight decay", "Raise max_steps"),
        ({"learning_rate": optax.cosine_decay_schedule(0.01, 50)}, "schedule", "Raise max_steps"),
        ({"optimizer": optax.adam(optax.linear_schedule(0.01, 0, 50))}, "schedule", "Raise max_steps"),
        ({"learning_rate": 1.001, "max_steps": 150}, "smaller", "Raise max_steps"),
        ({"learning_rate": 1e-4, "max_steps": 150}, "Raise max_steps", "smaller"),
        ({"learning_rate": 1e-9, "x0": 1}, "far from the minimum", "tolerance"),
        ({"fun": lambda x, y: jnp.nanmean((x - y) ** 2), "args": [np.nan, 1]}, "args holds NaN", "logarithm"),
        ({"fun": lambda x, y: jnp.sqrt(x * y[0]), "args": [2.0, 1]}, "square root", "args"),
    ],
)
@pytest.mark.slow
def test_advice_fits_the_run(call, present, absent):
    message = minimize(**{"fun": lambda x: (x - 3) ** 2 + 1000, "x0": 0} | call).message
    assert present in message and absent not in message


def test_a_dead_run_is_not_the_quickest_and_other_data_is_no_rival():
    def fun(x, floor):
        return (jax.nn.relu(x) - 1) ** 2 + floor

    runs = sweep(fun, 4, args=over([0.0, 5.0]), learning_rate=[0.1, 2], stop=stop.grad_norm(1e-3))
    assert runs.converged.all() and runs.steps[0].tolist() == [39, 1]
    assert runs.best(by="steps").index == (0, 0) and runs[1].best(by="steps").index == (0,)
    assert "4 CONVERGED (2 at a far worse loss)" in str(runs)
    labels = [text.get_text() for text in gdjax.plot.sweep(runs[0]).get_legend().get_texts()]
    assert "far worse loss" in labels


@pytest.mark.parametrize("switch", [jax.debug_nans, jax.disable_jit])
def test_jaxs_debugging_switches_on_a_healthy_run(switch):
    seen = []
    with switch(True):
        result = minimize(lambda x: seen.append(x) or (x - 3) ** 2, 1, record=True, stop=stop.loss_delta(1e-9))
    assert result.status == Status.CONVERGED and len(seen) == 1 + (switch is jax.disable_jit)


def test_debug_nans_points_at_the_operation():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        minimize(lambda x: x - jnp.log(x), 3, learning_rate=10)
