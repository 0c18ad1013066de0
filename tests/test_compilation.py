"""Never a stale answer, and no compilation that is not needed."""

import functools
import gc
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

from gdjax import Record, minimize, over, stop, sweep
from gdjax._lowering import compiled, strategy
from tests.helpers import X, Y, bowl, line_fit, run_python


def _with_custom_gradient(value):
    fun = jax.custom_jvp(lambda x: 0 * x)
    fun.defjvp(lambda primals, tangents: (0 * primals[0], 2 * (primals[0] - value) * tangents[0]))
    return fun


def _with_a_rule_around_relu(value):
    fun = jax.custom_jvp(jax.nn.relu)
    fun.defjvp(lambda primals, tangents: (fun(*primals), 2 * (primals[0] - value) * tangents[0]))
    return fun


def _through_a_callback(value):
    def fun(x):
        centre = jax.pure_callback(lambda: np.float32(value), jax.ShapeDtypeStruct((), np.float32))
        return (x - centre) ** 2

    return fun


@pytest.mark.parametrize(
    "make",
    [
        lambda value: lambda x: (x - value) ** 2,
        lambda value: lambda x: bowl(x - np.full(1, value)),
        lambda value: jax.jit(lambda x: bowl(x - np.full(1, value))),
        lambda value: lambda x: jax.lax.cond(x < 99, jax.jit(lambda x: bowl(x - np.full(1, value))), bowl, x),
        _with_custom_gradient,
        _with_a_rule_around_relu,
        _through_a_callback,
    ],
)
@pytest.mark.slow
def test_captured_values_are_never_stale(make):
    assert [float(minimize(make(value), 0, learning_rate=0.5).params) for value in (1.0, 2.0)] == [1, 2]


def _across_an_edit_and_a_change_of_precision(solve, centre):
    found = [solve()]
    centre[...] = 2.1
    found.append(solve())
    with jax.enable_x64():
        found.append(solve())
    return [float(result.params) for result in found]


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.cond(x < 99, jax.jit(f), bowl, x)]
)
@pytest.mark.slow
def test_a_captured_array_may_be_edited_in_place(wrap, shape):
    centre = np.ones(shape)

    def solve():
        return minimize(wrap(lambda x: bowl(x - centre)), 0, learning_rate=0.5)

    assert _across_an_edit_and_a_change_of_precision(solve, centre) == [1, float(np.float32(2.1)), 2.1]


def test_a_kept_traceback_does_not_freeze_a_captured_array():
    centre, errors = np.ones(1), []

    def solve():
        options = {"fun": lambda x: bowl(x - centre), "x0": 0, "learning_rate": 0.5}
        with pytest.raises(ZeroDivisionError) as error:
            minimize(**options, stop=None, max_steps=1e9, callback=lambda _: 1 / 0)
        errors.append(error)
        return minimize(**options)

    assert _across_an_edit_and_a_change_of_precision(solve, centre) == [1, float(np.float32(2.1)), 2.1]


def test_args_and_thresholds_are_read_anew_though_a_jit_has_seen_them():
    centre, rule = np.ones(1), stop.grad_norm(1e-5)

    def solve():
        return minimize(lambda x, c: bowl(x - c), 0, args=centre, learning_rate=0.5, stop=rule)

    holder = jax.jit(lambda x: (solve(), x + centre))
    holder(0.0)
    assert _across_an_edit_and_a_change_of_precision(solve, centre) == [1, float(np.float32(2.1)), 2.1]


def test_every_user_function_is_traced_afresh():
    held = {}
    options = {
        "learning_rate": lambda step: held["rate"],
        "project": lambda x: jnp.maximum(x, held["floor"]),
        "stop": stop.when(lambda point: point.step >= held["steps"]),
        "record": Record(metrics=lambda x: x * held["floor"]),
    }
    for values, metrics in [((0.25, 1.0, 2), [8, 4, 2]), ((0.5, 3.0, 1), [24, 9])]:
        held.update(zip(("rate", "floor", "steps"), values, strict=True))
        assert minimize(bowl, 8, **options).history.metrics.tolist() == metrics


def test_new_numbers_and_fresh_functions_do_not_compile(standard_promotion, no_compilation):
    def solve(scale, lanes):
        y = Y * scale
        fun = jax.jit(lambda theta, shift: line_fit(theta, X, y) + shift + jax.nn.relu(theta[0] - 99))
        options = {"args": scale, "stop": stop.grad_norm(scale * 1e-2), "max_steps": int(5000 * scale)}
        minimize(fun, [1, 1], optimizer=optax.adam(scale * 1e-3), **options)
        minimize(fun, [1, 1], learning_rate=optax.exponential_decay(scale * 1e-3, 100, 0.9), **options)
        return sweep(fun, [1, 1], learning_rate=over(np.linspace(1e-3, 5e-3, lanes) * scale), **options)

    solve(1.0, 5)
    with no_compilation():
        runs = solve(2.0, 9)
    assert runs.best().params[1] == approx(2 * 0.9699, abs=0.01)


def test_the_objective_is_traced_once_a_call():
    chex.clear_trace_counter()
    fun = chex.assert_max_traces(lambda x: bowl(jax.nn.relu(x + 1) - 1), n=1)
    assert sweep(fun, 1, learning_rate=[0.1, 0.2]).converged.all()


def test_no_compilation_under_an_unjitted_vmap(no_compilation):
    solve = jax.vmap(lambda rate: minimize(lambda x: bowl(x), 1, learning_rate=rate).steps)
    first, second = jnp.array([0.1, 0.2]), jnp.array([0.5, 0.25])
    solve(first)
    with no_compilation():
        assert solve(second).tolist() == [1, 17]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_the_cache_keeps_no_data_alive(wrap):
    def solve():
        data = jnp.arange(1000.0)
        minimize(wrap(lambda x: bowl(x - data)), 0, learning_rate=1e-4, max_steps=2)
        return weakref.ref(data)

    reference = solve()
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_the_cache_is_bounded_by_problems_whatever_their_widths(monkeypatch, no_compilation):
    made = []
    cache = functools.lru_cache(2)(lambda signature: made.append(compiled.Programs(signature)) or made[-1])
    monkeypatch.setattr(compiled, "programs", cache)

    def solve(power):
        for lanes in (1, 9, 300):
            sweep(lambda x: x**power, 1, learning_rate=np.full(lanes, 0.1), max_steps=1)

    solve(2), solve(4)
    with no_compilation():
        solve(2)
    oldest = weakref.ref(made[1])
    solve(6), made.clear(), gc.collect()
    assert oldest() is None


def test_the_program_does_not_grow_with_the_leaves_but_for_the_objective(standard_promotion, monkeypatch):
    sizes, choose = [], strategy.choose
    monkeypatch.setattr(strategy, "choose", lambda *given: sizes.append(given[0].equations) or choose(*given))
    for count in (10, 50):
        minimize(lambda p: bowl(p[0]), [np.ones(3)] * count, optimizer=optax.adam(0.1), max_steps=1)
    assert sizes[1] - sizes[0] <= 40


def test_import_starts_no_back_end_and_loads_no_extra():
    code = """
import sys, gdjax, jax
jax.config.update("jax_num_cpu_devices", 3)
print(len(jax.devices("cpu")), "matplotlib" in sys.modules, "pandas" in sys.modules)"""
    assert run_python("-c", code).split() == ["3", "False", "False"]
