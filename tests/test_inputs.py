"""Input as people type it, and wrong calls."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import gdjax
from gdjax import minimize, over, sweep
from tests.helpers import bowl


@pytest.mark.parametrize(
    "x0",
    [
        [4, 2],
        (4.0, 2),
        [np.int8(4), np.float32(2)],
        np.array([4, 2]),
        np.uint32([4, 2]),
        jnp.array([4, 2]),
        pd.Series([4, 2]),
    ],
)
def test_spellings_of_a_vector(x0):
    result = minimize(lambda x: (x @ x).reshape(1, 1), x0, learning_rate=np.array([0.25]), max_steps=1.0)
    assert isinstance(result.params, jax.Array) and result.params.tolist() == [2, 1]


def test_each_leaf_keeps_its_type(x64):
    x0 = {"a": jnp.ones(2, jnp.bfloat16), "b": np.float32(1), "c": 1, "mask": np.array([True, False]), "name": "model"}
    result = minimize(
        lambda p: bowl(jnp.where(p["mask"], p["a"], 0)).astype(float) + p["b"].astype(float) ** 2 + p["c"] ** 2,
        x0,
        learning_rate=np.float64(0.25),
        max_steps=1,
    )
    assert [result.params[key].dtype for key in "abc"] == [jnp.bfloat16, np.float32, np.float64]
    assert result.params["a"].tolist() == [0.5, 1] and result.params["name"] == "model"


def test_python_args_stay_python(standard_promotion):
    def fun(x, size, options, counts, weights):
        assert options["kind"] == "square" and options["on"] is True
        return bowl((x - jnp.arange(size) - counts) * weights) + bowl(jnp.zeros(counts[0]))

    args = 2, {"kind": "square", "on": True}, [3, 4], [1.0, 1]
    assert minimize(fun, [0, 0], args=args, learning_rate=0.5).params.tolist() == [3, 5]


def test_anything_but_a_tuple_is_one_argument():
    assert minimize(lambda x, pair: (x - pair[0] - pair[1]) ** 2, 0, args=[1.0, 2.0], learning_rate=0.5).params == 3


def test_the_callers_arrays_are_not_aliased():
    x0, rates = np.ones(2, np.float32), np.array([0.1, 0.2])
    runs = sweep(bowl, x0, learning_rate=rates, max_steps=0)
    x0[:], rates[:] = 7, 7
    assert runs.params.tolist() == [[1, 1], [1, 1]] and runs.axes["learning_rate"].tolist() == [0.1, 0.2]


@pytest.mark.parametrize(
    "starts",
    [
        [{"a": 2, "b": [4, 6]}, {"a": 4, "b": [8, 2]}],
        {"a": [2, 4], "b": [[4, 6], [8, 2]]},
        {"a": (2, 4), "b": np.array([[4, 6], [8, 2]])},
    ],
)
def test_spellings_of_an_axis(starts):
    runs = sweep(lambda p: p["a"] ** 2 + bowl(p["b"]), over(starts), learning_rate=0.25, max_steps=1)
    assert runs.params["a"].tolist() == [1, 2] and runs.params["b"].tolist() == [[2, 3], [4, 1]]


@pytest.mark.parametrize(
    "options, word",
    [
        ({"fun": lambda x: x**2}, "scalar"),
        ({"fun": lambda x: (bowl(x), x)}, "has_aux"),
        ({"fun": lambda x: None}, "scalar"),
        ({"fun": lambda x: jnp.sum(x > 0, dtype=int)}, "floating"),
        ({"fun": lambda x: np.exp(x).sum()}, "jax.numpy"),
        ({"fun": lambda x: math.exp(x[0])}, "jax.numpy"),
        ({"fun": lambda x: max(x[0], x[1])}, "jnp.where"),
        ({"fun": 3}, "fun must be a function"),
        ({"has_aux": True}, "pair"),
        ({"x0": []}, "x0"),
        ({"x0": "1.0"}, "x0"),
        ({"x0": [[1, 2], [3]]}, "x0 has rows"),
        ({"x0": over([1, 2])}, "gdjax.sweep"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"learning_rate": np.inf}, "learning_rate"),
        ({"learning_rate": "0.1"}, "learning_rate"),
        ({"learning_rate": [0.1, 0.2]}, "gdjax.sweep"),
        ({"learning_rate": {"a": 0.1}}, "each leaf"),
        ({"learning_rate": lambda step: -0.1}, "learning_rate"),
        ({"learning_rate": optax.adam}, "optimizer="),
        ({"learning_rate": optax.adam(0.1)}, "optimizer="),
        ({"max_steps": 1.5}, "whole"),
        ({"max_steps": 2**31}, "2,147,483,647"),
        ({"max_steps": np.inf}, "max_steps"),
        ({"stop": gdjax.stop.grad_norm}, "stop must be a rule"),
        ({"grad": lambda x: x[0]}, "grad must return"),
        ({"project": lambda x: (x, x, x)}, "project must return"),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"optimizer": optax.adam(0.1)}, "already built"),
        ({"optimizer": optax.adam, "learning_rate": None}, "learning_rate"),
        ({"optimizer": optax.adam, "hyperparams": {"momentum": 0.9}}, "momentum"),
        ({"hyperparams": {"momentum": 0.9}}, "factory"),
        ({"record": 10}, "Record"),
        ({"time_limit": -1}, "time_limit"),
        ({"resume": "runs.npz"}, "gdjax.load"),
        ({"differentiate": True}, "implicit"),
        ({"lr": 0.1}, "learning_rate"),
    ],
)
def test_wrong_calls_name_the_cause_before_compiling(options, word, no_compilation):
    with no_compilation(), pytest.raises((TypeError, ValueError), match=word):
        minimize(**{"fun": bowl, "x0": [1, 2], "learning_rate": 0.1} | options)


@pytest.mark.parametrize(
    "options, word",
    [
        ({"learning_rate": 0.1}, "no axis"),
        ({"learning_rate": over([])}, "empty"),
        ({"learning_rate": []}, "empty"),
        ({"learning_rate": over([0.1, -0.1])}, "learning_rate"),
        ({"learning_rate": over(0.1)}, "flat list"),
        ({"x0": over([1, 2, 3], "a"), "learning_rate": over([0.1, 0.2], "a")}, "3 and 2"),
        ({"x0": over({"a": np.ones(2), "b": np.ones(3)})}, "leading length"),
        ({"x0": over([np.ones(2), np.ones(2)])}, "ambiguous"),
        ({"x0": [np.ones(2), np.ones(3)]}, "may be an axis"),
        ({"args": over(["a", "b"])}, "numbers or arrays"),
        ({"optimizer": over([optax.sgd])}, "dict of labels"),
        ({"max_steps": over([1, 2])}, "max_steps"),
        ({"prune": True}, "Halving"),
        ({"devices": "gpu"}, "jax.devices"),
        ({"devices": []}, "at least one"),
    ],
)
def test_wrong_sweeps_name_the_cause(options, word):
    with pytest.raises((TypeError, ValueError), match=word):
        sweep(**{"fun": bowl, "x0": 1, "learning_rate": [0.1, 0.2]} | options)


def test_host_features_are_refused_under_jit():
    with pytest.raises(TypeError, match="time_limit needs the host"):
        jax.jit(lambda x: minimize(bowl, x, time_limit=1))(1.0)


@pytest.mark.parametrize(
    "centre, numbers",
    [
        (lambda n: n / 1e9, [1, 10**10]),
        (lambda n: 10**-n, [1, 2]),
        (jax.jit(lambda n: 2 ** (n + 1) / 1e12), [1, 40]),
        (lambda n: n**2 / 1e10, [1, 10**5]),
        (lambda n: (1 << n) / 1e12, [2, 40]),
        (lambda pair: pair[0] * pair[1] / 1e10, [(1, 2), (10**5, 10**5)]),
    ],
)
def test_swept_integers_that_jax_would_get_wrong_are_refused(standard_promotion, centre, numbers):
    with pytest.raises(ValueError, match="rounded or overflow"):
        sweep(lambda x, n: bowl(x - centre(n)), 0, args=over(numbers), learning_rate=0.5)


def test_a_negative_power_of_an_integer_is_refused_with_x64_too(x64, standard_promotion):
    with pytest.raises(ValueError, match=r"10\.0 \*\* n"):
        sweep(lambda x, n: bowl(x - 10**-n), 0, args=over([1, 2]), learning_rate=0.5)


@pytest.mark.parametrize(
    "centre, data, right",
    [
        (lambda t: jnp.mean(t - t[0]), 1.7e9 + np.arange(60.0), 29.5),
        (lambda y: jnp.mean(y * 1e25 * 1e25), np.full(3, 2e-50), 2),
        (lambda n: jnp.dot(n, n) / 1e10, np.array([60000, 70000, 80000]), 1.49),
        (lambda n: jnp.sum(n) / 1e9, np.full(3, 10**9), 3),
        (lambda t: jnp.mean(t**3) / 1e9, np.array([2000, 3000]), 17.5),
        (lambda ms: jnp.mean(jnp.asarray(ms) / 1e12), [1_700_000_000_000, 1_700_000_001_000], 1.7),
        (lambda t: jnp.mean(t - 1.7e9), gdjax.minibatches(1.7e9 + np.arange(60.0), 60, jax.random.key(0)), 29.5),
    ],
)
@pytest.mark.slow
def test_data_that_32_bits_would_spoil_is_refused_and_right_with_x64(standard_promotion, centre, data, right):
    def solve():
        return minimize(lambda x, data: (x - centre(data)) ** 2, 0, args=(data,), learning_rate=0.5, max_steps=2)

    with pytest.raises(ValueError, match="jax_enable_x64"):
        solve()
    with jax.enable_x64():
        assert float(solve().params) == pytest.approx(right)


def line(p, x, y):
    return jnp.mean((p[0] + p[1] * x - y) ** 2)


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("x_offset, y_offset", [(1.7e9, 0), (0, 1e9)])
@pytest.mark.slow
def test_an_offset_that_spoils_only_the_answer_is_refused(standard_promotion, x_offset, y_offset, is_captured):
    x, y = x_offset + np.arange(100.0), y_offset + np.arange(100.0) / 20
    with pytest.raises(ValueError, match="jax_enable_x64"):
        minimize(lambda p: line(p, x, y), [0, 0]) if is_captured else minimize(line, [0, 0], args=(x, y))


@pytest.mark.parametrize("intercept, bound, right", [(0, None, [0, 3]), (-1, 0, [0, 3 - 3 / 19])])
@pytest.mark.slow
def test_a_harmless_offset_is_not_refused(standard_promotion, intercept, bound, right):
    widths, x = np.diff(np.linspace(0, 1, 11)), np.arange(10.0)  # The widths differ in their last digits.
    project = None if bound is None else lambda p: jnp.maximum(p, bound)
    result = minimize(lambda p, w: line(p, x, 3 * x + intercept) * w.sum(), [0, 0], args=widths, project=project)
    assert result.converged and result.params == pytest.approx(right, abs=1e-3)


def test_sound_data_is_not_refused(standard_promotion):
    runs = sweep(lambda x, bits: (x - 2**bits) ** 2, 0, args=over([2, 8]), learning_rate=0.5)
    assert runs.params.tolist() == [4, 256]
    times = 1.7e9 + np.arange(60.0)
    for x0 in (0, 1.7):
        assert minimize(lambda x, t: (x - jnp.mean(t) / 1e9) ** 2, x0, args=times).params == pytest.approx(1.7)


@pytest.mark.parametrize("name", ["x0", "args"])
@pytest.mark.parametrize("wrap", [over, lambda array: array])
def test_masked_arrays_are_refused(name, wrap):
    call = {"x0": np.ones(2), "args": np.ones(2), name: wrap(np.ma.masked_equal([1.0, -999], -999))}
    with pytest.raises(TypeError, match="masked array"):
        sweep(lambda x, data: bowl(x - data), learning_rate=[0.1], **call)


def test_a_soft_threshold_is_no_projection():
    with pytest.raises(ValueError, match="project is no projection"):
        minimize(bowl, 0, project=lambda x: jnp.sign(x) * jax.nn.relu(abs(x) - 0.09))


def test_swept_integers_index_seed_and_raise_floats(standard_promotion):
    def centre(n):
        jax.debug.callback(lambda _: None, n)  # An equation with no result.
        return 10.0**-n + jnp.arange(5.0)[n * n - 1] + jax.random.randint(jax.random.key(n), (), 0, n)

    runs = sweep(lambda x, n: bowl(x - centre(n)), 0, args=over([1, 2]), learning_rate=0.5)
    np.testing.assert_allclose(runs.params, [centre(1), centre(2)], rtol=1e-6)


def test_integers_that_stay_in_range_are_not_refused(standard_promotion):
    def fun(x, year, stamp, labels):
        return bowl(x - (year - 2000) ** 3 - (stamp - 1_700_000_000) - jnp.sum((-1) ** labels))

    args = over([2001, 2010]), np.array([1_700_000_005]), np.array([0, 1, 1])
    assert sweep(fun, 0, args=args, learning_rate=0.5).params.tolist() == [5, 1004]


def test_a_setting_that_optax_cannot_trace_is_named(standard_promotion):
    def warmed_up(learning_rate):
        return optax.adam(optax.warmup_cosine_decay_schedule(0, learning_rate, 5, 30))

    with pytest.raises(TypeError, match="swept setting as a plain Python number"):
        sweep(bowl, 1, optimizer=warmed_up, learning_rate=[0.1, 0.2])


def test_a_product_of_booleans():
    def fun(x):
        return bowl(x - jnp.where((x > 0) @ np.array([[False, True], [False, False]]), 2.0, 1.0))

    runs = sweep(fun, over(np.ones((3, 2))), learning_rate=0.5)
    assert runs.params.tolist() == [[1, 2]] * 3


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_arrays_of_64_bits_from_when_x64_was_on(standard_promotion):
    with jax.enable_x64(True):
        target, order = jnp.arange(3.0), jnp.array([2, 1, 0])
    captured = minimize(lambda x: jnp.sum((x[order] - target) ** 2), np.zeros(3), learning_rate=0.5)
    given = minimize(lambda x, target: jnp.sum((x - target) ** 2), np.zeros(3), args=target, learning_rate=0.5)
    assert captured.params.tolist() == [2, 1, 0] and given.params.tolist() == [0, 1, 2]
