"""Data loaders."""

import collections
import itertools
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import gdjax
from gdjax import Halving, Record, Status, minimize, stream, sweep
from gdjax._engine import feed
from tests.helpers import batch_mean, engine

pytestmark = pytest.mark.usefixtures("standard_promotion")

# Three epochs, each of which ends with a short batch.
BATCHES = [np.sin(np.arange(size) + 3.0 * step) for step, size in enumerate(([4] * 7 + [2]) * 3)]


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(feed, "_WINDOW_ITEMS", 5)
    yield
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gdjax")]


def _by_hand(rate, batches):
    rule, x = optax.adam(rate), jnp.zeros(())
    memory = rule.init(x)
    for batch in batches:
        update, memory = rule.update(2 * (x - batch.mean()), memory)
        x += update
    return float(x)


def _call(source, **more):
    return sweep(batch_mean, 0, args=stream(source), optimizer=optax.adam, learning_rate=[0.01, 0.1], **more)


def test_every_item_trains_once_and_the_end_stops_the_runs():
    def reusing_a_buffer():
        buffer = np.zeros(4)
        for batch in BATCHES:
            buffer[: len(batch)] = batch
            yield buffer[: len(batch)]

    runs = _call(reusing_a_buffer())
    assert runs.params.tolist() == approx([_by_hand(rate, BATCHES) for rate in (0.01, 0.1)], rel=1e-4)
    assert runs.steps.tolist() == [24, 24] and runs[0].status == Status.STOPPED and "no more items" in runs[0].message


@pytest.mark.parametrize("first", [0, 4, 8, 13])
def test_a_resumed_call_skips_the_items_that_were_used(first):
    options = {"record": Record(2, params=True), "prune": Halving(8, 1 / 2)}
    with engine(chunk=3):
        resumed = _call(iter(BATCHES), max_steps=18, resume=_call(BATCHES, max_steps=first, **options), **options)
    whole = _call(BATCHES, max_steps=18, **options)
    jax.tree.map(np.testing.assert_array_equal, *((runs.params, runs.loss, runs.history) for runs in (resumed, whole)))
    assert sorted(whole.steps) == [8, 18]


@pytest.mark.parametrize("steps, judged", [(5, [5]), (18, [18]), (22, [22, 23]), (24, [22, 23])])
def test_the_loss_is_the_mean_over_the_next_items_or_else_the_last(steps, judged):
    runs = sweep(
        lambda w, x: (batch_mean(w, x), len(x)),
        0,
        args=stream(BATCHES),
        learning_rate=[0.1, 0.2],
        max_steps=steps,
        has_aux=True,
    )
    assert runs.loss == approx([np.mean([np.mean((w - BATCHES[at]) ** 2) for at in judged]) for w in runs.params], 1e-5)
    assert runs.aux.tolist() == [np.mean([len(BATCHES[at]) for at in judged])] * 2


def test_keep_best_does_not_report_a_lucky_item():
    items = [np.full(4, 0.0 if step == 3 else 2.0 * (-1) ** step) for step in range(60)]
    assert minimize(batch_mean, 0, args=stream(items), learning_rate=1e-3, keep_best=True, max_steps=50).loss > 3.9


def test_other_items_are_refused_unless_the_loader_shuffles_anew():
    items = iter(BATCHES)
    earlier = _call(items, max_steps=6)
    for source in (items, BATCHES[::-1], [*BATCHES[:5], BATCHES[0], *BATCHES[6:]]):
        with pytest.raises(ValueError, match="the stream begins with other items"):
            _call(source, max_steps=9, resume=earlier)
    with pytest.raises(ValueError, match="items of the stream"):
        gdjax.concat([earlier[:1], _call(BATCHES[1:], max_steps=6)[1:]])
    shuffled = stream(BATCHES[1:], same_items=False)
    call = {"optimizer": optax.adam, "learning_rate": [0.01, 0.1], "max_steps": 9}
    assert sweep(batch_mean, 0, args=shuffled, resume=earlier, **call).steps.tolist() == [9, 9]


def test_skipping_the_used_items_does_not_count_towards_the_time_limit(monkeypatch):
    monkeypatch.setattr(feed, "_KNOWN_ITEMS", 4)  # The slow items are then read only once they are skipped.
    now, monotonic = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + now[0])

    def slow():
        for step, batch in enumerate(BATCHES):
            now[0] += 400 * (12 < step < 19)
            yield batch

    earlier = _call(BATCHES, max_steps=20)
    assert _call(slow(), resume=earlier, max_steps=24, time_limit=1000).steps.tolist() == [24, 24]


@pytest.mark.parametrize("has_length", [False, True])
def test_a_loader_of_slices_ends(has_length):
    class Slices:
        def __getitem__(self, index):
            return collections.UserDict(rows=np.arange(10.0)[4 * index : 4 * index + 4])

    if has_length:
        Slices.__len__ = lambda _: 2
    result = minimize(lambda w, item: -w * item["rows"].sum(), 0, args=stream(Slices()), learning_rate=1, stop=None)
    assert result.params == (28 if has_length else 45)


def test_the_loader_runs_under_the_callers_settings(x64):
    items = (jnp.array(1 + 1e-12) for _ in range(3))
    assert minimize(lambda w, x: -w * (x - 1), 0, args=stream(items), learning_rate=1e12).params == approx(3, 1e-3)


def test_a_late_item_that_32_bits_would_spoil_is_refused():
    items = [np.array([step if step < 12 else 2**40]) for step in range(20)]
    with pytest.raises(ValueError, match="jax_enable_x64") as caught:
        minimize(batch_mean, 0, args=stream(items), learning_rate=0.1)
    assert 0 < caught.value.result.steps <= 12


def test_few_items_are_held():
    read, leads = itertools.count(1), []

    def endless():
        while True:
            leads.append(next(read))
            yield np.ones(4)

    def callback(so_far):
        time.sleep(0.02)
        assert len(leads) - so_far.steps.min() <= 32 + 1

    assert _call(endless(), max_steps=60, stop=None, callback=callback).steps.min() == 60 and len(leads) == 66


@pytest.mark.parametrize(
    "bad, error, words",
    [
        (lambda: 1 / 0, ZeroDivisionError, "zero"),
        (lambda: "file.png", TypeError, "item 11 of the stream"),
        (lambda: signal.default_int_handler(signal.SIGINT, None), gdjax.Interrupted, "interrupted"),
    ],
)
def test_a_failing_loader_loses_no_work(bad, error, words):
    with pytest.raises(error, match=words) as caught:
        _call(BATCHES[step] if step < 11 else bad() for step in range(24))
    assert caught.value.result.steps.tolist() == [11, 11]
    assert _call(BATCHES, resume=caught.value.result).params.tolist() == _call(BATCHES).params.tolist()


def test_a_blocked_loader_does_not_outlast_the_time_limit():
    release = threading.Event()

    def blocked(count):
        yield from BATCHES[:count]
        release.wait()

    assert "time limit" in _call(blocked(3), time_limit=0.5)[0].message
    with pytest.raises(TimeoutError, match="no item within time_limit"):
        _call(blocked(0), time_limit=0.1)
    release.set()
    for thread in threading.enumerate():
        if thread.name == "gdjax-feed":
            thread.join()


def test_a_minimum_of_some_batches_is_no_convergence():
    def call(items):
        return minimize(batch_mean, 0, args=stream(items), learning_rate=0.25, max_steps=3000)

    assert call(itertools.repeat(np.ones(4))).converged
    assert not call(np.full(4, 1.0 + (step % 20 == 0)) for step in itertools.count()).converged


def test_wrong_streams():
    def call(args):
        return minimize(batch_mean, 0, args=args, learning_rate=0.1, max_steps=0)

    used = stream(iter(BATCHES))
    call(used)
    for wrong, words in [
        (lambda: call(used), "read by an earlier call"),
        (lambda: call(stream([])), "stream is empty"),
        (lambda: call(iter(BATCHES)), "wrap it in gdjax.stream"),
        (lambda: call((stream(BATCHES), stream(BATCHES))), "zip"),
        (lambda: stream(BATCHES, 1), "only for a function"),
        (lambda: stream(3), "a function that makes one"),
        (lambda: jax.jit(lambda: call(stream(BATCHES)))(), "outside jax.jit"),
        (lambda: gdjax.sharpness(batch_mean, 0, args=stream(BATCHES)), "one batch"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            wrong()


@pytest.mark.parametrize("at", [1, 4, 5, 6, 13])
def test_a_bad_item_ends_the_runs_with_their_work_and_is_named(at):
    good = [batch for batch in BATCHES if len(batch) == 4]
    items = [*good[:at], np.full(4, np.nan), *good]
    runs = sweep(batch_mean, 0, args=stream(items), optimizer=optax.adam, learning_rate=[0.1, 0.2])
    assert (runs.status == Status.DIVERGED).all() and f"item {at} of the stream" in runs[0].message
    assert runs.params == approx([_by_hand(rate, good[: at - 1]) for rate in (0.1, 0.2)], rel=1e-4)


@pytest.mark.parametrize(
    "call", [{"max_steps": 7, "optimizer": optax.adam(0.1)}, {"optimizer": optax.apply_if_finite(optax.adam(0.1), 3)}]
)
def test_a_bad_item_that_is_not_trained_on_does_not_judge_the_run(call):
    result = minimize(batch_mean, 0, args=stream([*BATCHES[:7], np.full(4, np.nan)]), **call)
    assert result.params == approx(_by_hand(0.1, BATCHES[:7]), rel=1e-4) and np.isfinite(result.loss)


def test_an_empty_item_is_skipped():
    result = minimize(batch_mean, 0, args=stream([*BATCHES[:3], np.zeros(0)]), optimizer=optax.adam(0.1))
    assert result.status == Status.STOPPED and result.params == approx(_by_hand(0.1, BATCHES[:3]), rel=1e-4)
