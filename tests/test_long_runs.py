"""The bar, the callback, the time limit, Ctrl-C and resuming."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdjax
from gdjax import Halving, Status, minimize, over, stop, sweep
from gdjax._engine.group import Group
from tests.helpers import batch_mean, bowl, engine, output_of, rosenbrock, start_python

pytestmark = pytest.mark.usefixtures("standard_promotion")

FOREVER = {"learning_rate": 1e-3, "stop": None, "max_steps": 2e9}


def _noisy(w, batch, key):
    return batch_mean(w + jax.random.normal(key) / 100, batch)


STREAMS = gdjax.minibatches(np.arange(50.0), 8, jax.random.key(1)), gdjax.keys(jax.random.key(2))
CALLS = {
    "minibatches": {"fun": _noisy, "x0": 0, "args": STREAMS, "optimizer": over({"a": optax.adam, "s": optax.sgd})},
    "pruning": {"fun": bowl, "x0": over([1, 2, 3]), "prune": Halving(4, 1 / 2), "keep_best": True},
    "patience": {"fun": bowl, "x0": over([1, 2]), "stop": stop.loss_delta(1e-3, patience=20)},
    "schedule": {"fun": rosenbrock, "x0": over([[0, 1], [1, 0]]), "learning_rate": optax.linear_schedule(0, 2e-3, 50)},
    "no rate": {"fun": rosenbrock, "x0": over([[-1, 1], [9, 0]]), "learning_rate": None, "project": jnp.abs},
}


def _call(name, **more):
    return sweep(**{"learning_rate": [0.02, 0.3, 1], "record": gdjax.Record(3, params=True)} | CALLS[name] | more)


def _assert_same(first, second):
    fields = ("params", "loss", "steps", "status", "history")
    for name in fields:
        jax.tree.map(np.testing.assert_array_equal, getattr(first, name), getattr(second, name))


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=5)
@given(first=st.sampled_from([0, 1, 4, 8, 17, 32, 64, 70]))
@pytest.mark.slow
def test_resumed_from_a_file_equals_uninterrupted(tmp_path, name, first):
    _call(name, max_steps=first).save(tmp_path / "runs.npz")
    _assert_same(_call(name, max_steps=70, resume=gdjax.load(tmp_path / "runs.npz")), _call(name, max_steps=70))


@pytest.mark.parametrize("name", ["minibatches", "pruning"])
@pytest.mark.parametrize("batches", [1, 4, 14])
def test_an_interrupt_within_a_chunk_loses_nothing(monkeypatch, name, batches):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts without it.
    advance, calls = Group.advance, []

    def interrupting(group, batch, *clock):
        calls.append(1)
        if len(calls) == batches:
            signal.raise_signal(signal.SIGINT)
        return advance(group, batch, *clock)

    monkeypatch.setattr(Group, "advance", interrupting)
    monkeypatch.setattr("gdjax._engine.limits.cores", lambda: 1)
    with engine(chunk=4, width=1, tiles=1):
        with pytest.raises(gdjax.Interrupted) as caught:
            _call(name, max_steps=400)
        assert Status.STOPPED in caught.value.result.status
        _assert_same(_call(name, max_steps=400, resume=caught.value.result), _call(name, max_steps=400))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_snapshots_stay_as_they_were_and_can_be_resumed():
    snapshots = []
    with engine(chunk=10):
        whole = _call("schedule", max_steps=30, callback=snapshots.append)
    assert [snapshot.steps.tolist() for snapshot in snapshots] == [[10, 10], [20, 20], [30, 30]]
    assert snapshots[0][0].status == Status.RUNNING and snapshots[0][0].history.step.tolist() == [0, 3, 6, 9, 10]
    _assert_same(_call("schedule", max_steps=30, resume=snapshots[0]), whole)


def test_callback_stops_the_run():
    result = minimize(jnp.sin, 0, callback=lambda so_far: so_far.steps > 5000, **FOREVER)
    assert result.status == Status.STOPPED and "callback" in result.message and result.steps > 5000


def test_an_error_in_the_callback_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        sweep(jnp.sin, over(np.zeros(1000)), callback=lambda _: 1 / 0, **FOREVER)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gdjax")]


def test_time_limit():
    result = minimize(lambda x: jnp.sum(jnp.sin(x)), np.zeros(5000), time_limit=1, **FOREVER)
    assert result.status == Status.STOPPED and "time limit" in result.message


def test_progress_bar(capsys):
    sweep(bowl, 1, learning_rate=[0.25, 1e-3], max_steps=100)
    assert capsys.readouterr().err == ""
    sweep(lambda x: 7 - bowl(x), 1, learning_rate=[0.5, 1e-3], max_steps=100, maximize=True, progress=True)
    assert "2/2 runs finished, best loss 7]" in capsys.readouterr().err


def test_ctrl_c_from_outside():
    code = """
import signal, threading, gdjax, jax.numpy as jnp
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    gdjax.sweep(lambda x: jnp.sum(jnp.sin(x)), jnp.zeros(5000), learning_rate=[1e-3, 1e-2], stop=None, max_steps=2e9,
                callback=lambda _: print("running", flush=True))
except KeyboardInterrupt as interrupt:
    print(interrupt.result.steps.min() > 0, threading.active_count())"""
    child = start_python("-c", code)
    child.stdout.readline()
    child.send_signal(signal.SIGINT)
    assert output_of(child).split()[-2:] == ["True", "1"]


def _ridge(w, batch, penalty):
    return batch_mean(w, batch) + penalty * bowl(w)


@pytest.mark.parametrize(
    "change, word",
    [
        ({"learning_rate": [0.1, 0.3]}, "learning_rate"),
        ({"x0": gdjax.over(np.array([0.0, 1]))}, "axes"),
        ({"hyperparams": {"b1": 0.5}}, "hyperparams"),
        ({"optimizer": optax.sgd}, "optimizer"),
        ({"x0": [0]}, "x0"),
        ({"x0": 1}, "x0"),
        ({"args": (np.arange(5.0) + 1, 0.1)}, "args"),
        ({"args": (np.arange(5.0), 0.2)}, "args"),
        ({"stop": stop.grad_norm(1e-3)}, "stop"),
        ({"stop": None}, "stop"),
        ({"stop": stop.loss_below(1e-5)}, "stop"),
        ({"stop": stop.grad_norm(1e-5, ord=1)}, "stop"),
        ({"project": lambda x: jnp.minimum(x, 99)}, "project"),
        ({"record": True}, "record"),
        ({"keep_best": True}, "keep_best"),
        ({"max_steps": 4}, "max_steps"),
    ],
)
@pytest.mark.slow
def test_a_call_that_does_not_fit_is_refused(change, word):
    call = {"fun": _ridge, "x0": 0, "args": (np.arange(5.0), 0.1), "optimizer": optax.adam, "learning_rate": [0.1, 0.2]}
    earlier = sweep(**call, max_steps=5)
    with pytest.raises(ValueError, match=f"resume does not fit this call: [^.]*{word}"):
        sweep(**call | change, resume=earlier)


@pytest.mark.parametrize(
    "change, word",
    [
        ({"project": lambda x: jnp.clip(x, -5, 0.75)}, "project"),
        ({"project": None}, "project"),
        ({"stop": stop.grad_norm(1e-5) & stop.loss_below(0)}, "stop"),
        ({"args": 0.2}, "args"),
    ],
)
def test_a_verdict_is_not_carried_over_to_another_problem(change, word):
    rule = stop.grad_norm(1e-5) | stop.loss_below(0)
    call = {"x0": 0, "args": 0.1, "learning_rate": 0.01, "stop": rule, "project": lambda x: jnp.clip(x, -5, 0.5)}
    call["fun"] = lambda x, penalty: (x - 0.25) ** 2 + penalty * x**2
    earlier = minimize(**call)
    assert earlier.converged and minimize(**call, resume=earlier).params == earlier.params
    with pytest.raises(ValueError, match=f"resume does not fit this call: [^.]*{word}"):
        minimize(**call | change, resume=earlier)


def test_resume_takes_only_the_missing_steps():
    calls = []

    def fun(x):
        jax.debug.callback(lambda: calls.append(1))
        return x**2

    options = {"learning_rate": 1e-4, "stop": None}
    earlier = minimize(fun, 1, max_steps=500, **options)
    calls.clear()
    assert minimize(fun, 1, max_steps=510, resume=earlier, **options).steps == 510 and 10 <= len(calls) <= 14


def _noisy_ridge(penalties=(0.0, 0.01), ties=(1.0, 2.0), data=None, power=2, weight=1.25, rate=0.01, **more):
    """At x0 = 0, neither the loss nor its gradient shows a change in any argument but the data."""
    return sweep(
        lambda w, batch, penalty, tie: batch_mean(w, batch) + weight * tie * penalty * w**power,
        0,
        args=(
            gdjax.minibatches(np.arange(5000.0) / 7 if data is None else data, 8, jax.random.key(0)),
            over(list(penalties), "penalty"),
            over(list(ties), "penalty"),
        ),
        optimizer=optax.adam(rate),
        **{"max_steps": 9} | more,
    )


@pytest.mark.parametrize("upgraded", [False, True])
@pytest.mark.parametrize(
    "change, word",
    [
        ({"penalties": (5.0, 10.0)}, "axis penalty"),
        ({"ties": (1.0, 3.0)}, "args"),
        ({"data": np.r_[np.arange(4999.0) / 7, 0]}, "args"),
        ({"data": np.arange(5000.0)[::-1] / 7}, "args"),
        ({"weight": 1.5}, "fun"),
        ({"rate": 1.0}, "optimizer"),
    ],
)
def test_the_record_shows_what_the_loss_does_not(upgraded, change, word):
    earlier = _noisy_ridge()
    if upgraded:
        earlier.checkpoint["pieces"][0]["call"] |= {"libraries": "older", "proof": "older"}
    assert _noisy_ridge(resume=earlier, max_steps=12).steps.tolist() == [12, 12]
    with pytest.raises(ValueError, match=f"resume does not fit this call: [^.]*{word}"):
        _noisy_ridge(resume=earlier, **change)


def test_other_operations_are_refused_and_rounded_data_is_not():
    earlier = _noisy_ridge()
    with pytest.raises(ValueError, match="fun differs"):
        _noisy_ridge(resume=earlier, power=4)
    rounded = np.nextafter(np.float32(np.arange(5000.0) / 7), np.float32(np.inf))
    assert _noisy_ridge(resume=earlier, data=jnp.asarray(rounded), max_steps=12).steps.tolist() == [12, 12]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"optimizer": optax.apply_if_finite(optax.adam(0.01 * n), 3)},
        lambda n: {"optimizer": optax.MultiSteps(optax.sgd(0.1), 2 * n)},
        lambda n: {"learning_rate": optax.piecewise_constant_schedule(0.1, {300 * n: 0.1})},
        lambda n: {"learning_rate": 0.1, "fun": lambda x: bowl(x - 1) + bowl(x[:n])},
    ],
)
@pytest.mark.slow
def test_numbers_deep_inside_a_program_are_compared(make):
    def call(n, **more):
        return minimize(**{"fun": lambda x: bowl(x - 1), "x0": np.zeros(3), "max_steps": 4} | make(n) | more)

    with pytest.raises(ValueError, match="resume does not fit"):
        call(2, resume=call(1))


def test_after_an_upgrade_the_saved_point_shows_another_penalty():
    def call(penalty, **more):
        return minimize(lambda x: bowl(x - 1) + penalty * bowl(x), 0, learning_rate=0.1, max_steps=4, **more)

    earlier = call(1.0)
    earlier.checkpoint["pieces"][0]["call"] |= {"libraries": "older", "proof": "older", "fun graph": "older"}
    assert call(1.0, resume=earlier).steps == 4
    with pytest.raises(ValueError, match="the saved point has another loss"):
        call(2.0, resume=earlier)


def test_a_snapshot_may_be_read_under_jit_and_in_another_thread():
    with ThreadPoolExecutor(1) as pool, engine(chunk=1):
        futures = []

        def callback(so_far):
            if len(futures) % 2:
                jax.jit(lambda: so_far.params + 1)()
            futures.append(
                pool.submit(lambda: (float(so_far.params), so_far.checkpoint["pieces"][0]["state"]["step"][0][0]))
            )

        minimize(bowl, 1, learning_rate=0.25, stop=None, max_steps=40, callback=callback)
    assert [future.result() for future in futures] == [(0.5**step, step) for step in range(1, 41)]


def test_another_stream_is_refused():
    def call(seed, **more):
        stream = gdjax.minibatches(np.arange(50.0), 8, jax.random.key(seed))
        return minimize(batch_mean, 0, args=stream, learning_rate=0.1, max_steps=5, **more)

    chex.assert_trees_all_equal(call(0, resume=call(0)).params, call(0).params)
    with pytest.raises(ValueError, match="args"):
        call(1, resume=call(0))


def test_rounding_near_an_exact_fit_is_no_other_problem():
    random = np.random.default_rng(1)
    A, w = random.normal(size=(60, 12)), random.normal(size=12) * 10

    def call(**more):
        options = {"args": (A, A @ w), "learning_rate": np.geomspace(1e-3, 0.3, 4)}
        return sweep(lambda x, A, b: jnp.mean((A @ x - b) ** 2), w + 1e-3, **options, **more)

    _assert_same(call(max_steps=200, resume=call(max_steps=100)), call(max_steps=200))
