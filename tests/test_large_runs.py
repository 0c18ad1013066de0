"""Models of real size: steps that the host sequences, runs in turn, frozen leaves, and what is kept and saved."""

import contextlib
import itertools
import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx
from sklearn.metrics import roc_auc_score

import gdjax
from gdjax import Record, Status, minibatches, minimize, over, stream, sweep
from gdjax._engine import limits
from gdjax._lowering import segments
from tests.helpers import batch_mean, by_hand, engine, run_python

pytestmark = pytest.mark.usefixtures("standard_promotion")

KEY, RATES, SIZE = jax.random.key(0), [0.003, 0.01, 0.03, 0.1, 0.3], 70_000
ITEMS = list(np.random.default_rng(0).normal(1, 0.1, (40, 4)).astype(np.float32))
START = {"w": np.linspace(-1, 1, SIZE, dtype=np.float32), "b": np.float32(0)}


def loss(params, batch):
    return jnp.mean((params["w"] + params["b"] - batch.mean()) ** 2)


@contextlib.contextmanager
def as_large():
    """The host sequences the steps, and one run is in flight at a time."""
    with (
        mock.patch("gdjax._lowering.strategy._STAGED_WORK", 0),
        mock.patch("gdjax._lowering.strategy._for_cpu", lambda *_, **__: gdjax._lowering.strategy.Strategy(1)),
        mock.patch("gdjax._engine.group._TURN_BYTES", 0),
    ):
        yield


def call(data="stream", **options):
    args = {"stream": stream(lambda: ITEMS), "batches": minibatches(np.hstack(ITEMS), 16, KEY), "whole": ITEMS[0]}[data]
    record = Record(every=4, metrics=lambda params: {"val": loss(params, ITEMS[1])})
    usual = {"optimizer": optax.adam, "learning_rate": RATES, "max_steps": 12, "record": record, "monitor": "val"}
    return sweep(loss, START, args=args, **usual | options)


def assert_alike(ours, theirs, rtol=0):
    for name in ("params", "loss", "grad_norm", "metrics", "steps", "status", "history"):
        pair = getattr(ours, name), getattr(theirs, name)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol, rtol / 10), *pair)


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("stream", {}),
        ("batches", {"prune": gdjax.Halving(4, 0.5), "keep_best": True}),
        ("batches", {"keep_best": True, "monitor": None, "learning_rate": [0.01, 0.1, 1e20]}),
        ("whole", {"stop": gdjax.stop.no_improvement(1)}),
    ],
)
def test_runs_in_turn_equal_those_in_one_program(data, options):
    plain = call(data, **options)
    with as_large():
        assert_alike(call(data, **options), plain, rtol=1e-3)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.1, 0, 9))),
        optax.lamb(0.1),
        optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 2).gradient_transformation(),
    ],
)
def test_a_large_model_takes_the_steps_of_optax_and_leaves_its_start_alone(optimizer):
    def fun(params):
        return sum(jnp.sum(jnp.sin(leaf) ** 2) for leaf in params.values())

    start = {f"layer {n}": jnp.linspace(-1, n, size) for n, size in enumerate([2**20] * 4 + [2**17, 5])}
    result = minimize(fun, start, optimizer=optimizer, stop=None, max_steps=5)
    for name, expected in by_hand(fun, start, optimizer, 5).items():
        np.testing.assert_allclose(result.params[name], expected, atol=1e-4)


def test_like_layers_share_the_compilation_of_their_update(compiled_programs):
    start = [np.ones(2**20 + 1, "f4")] * 6
    minimize(lambda leaves: sum(map(jnp.mean, leaves)), start, optimizer=optax.adagrad(0.1), stop=None, max_steps=2)
    assert [text.count("= stablehlo.rsqrt") for text, _ in compiled_programs if "rsqrt" in text] == [1]


def test_one_more_rate_or_metric_does_not_compile_the_model_again(compiled_programs):
    def run(rates, metrics):
        args, record = stream(ITEMS), Record(every=2, metrics=metrics)
        fun = lambda params, batch: jnp.mean(jnp.arctan2(params["w"], batch.sum())) + params["b"] ** 2  # noqa: E731
        sweep(fun, START, args=args, optimizer=optax.adam, learning_rate=rates, max_steps=4, record=record)
        return sum("atan2" in text for text, _ in compiled_programs)

    with as_large():
        assert run(RATES[:3], lambda params: {"b": params["b"]}) == 1
        assert run(RATES[:4], lambda params: {"b": params["b"], "top": params["w"].max()}) == 1


@pytest.mark.parametrize("is_large", [False, True])
def test_only_the_best_keep_their_parameters(is_large, tmp_path):
    with as_large() if is_large else contextlib.nullcontext():
        every, few = call(), call(keep_params=2)
        few.save(tmp_path / "few.npz")
        longer, resumed = call(max_steps=16), call(max_steps=16, resume=gdjax.load(tmp_path / "few.npz"))
    best = np.argsort(every.metrics["val"])[:2]
    for runs in (few, gdjax.load(tmp_path / "few.npz"), pickle.loads(pickle.dumps(few))):
        assert [run.params is not None for run in runs] == [number in best for number in range(5)]
        np.testing.assert_array_equal(runs.best().params["w"], every.best().params["w"])
        np.testing.assert_array_equal(runs.history.loss, every.history.loss)
        assert len(runs.to_pandas()) == 5 and "not kept" in str(runs[0]) and "best" in str(runs)
    assert_alike(resumed, longer)


def test_keep_params_counts_settings():
    starts = over(np.array([1.0, 2, 3]), "seed")
    runs = sweep(lambda x: x**2, starts, learning_rate=[0.01, 0.3, 0.1], stop=None, max_steps=3, keep_params=1)
    assert runs.best(across="seed").params == approx(np.array([1, 2, 3]) * 0.4**3) and runs[0, 2].params is None


def test_a_stream_is_made_for_each_seed():
    def loader(seed):
        return np.random.default_rng(seed).normal(size=40)

    def run(**options):
        args = stream(loader, over([3, 4], "seed"))
        return sweep(lambda w, item: -w * item, 0, args=args, learning_rate=[1, 2], stop=None, **options)

    expected = np.outer([loader(3)[:30].sum(), loader(4)[:30].sum()], [1, 2])
    assert run(max_steps=30).params == approx(expected, rel=1e-4)
    assert run(max_steps=30, resume=run(max_steps=10)).params == approx(expected, rel=1e-4)


def test_frozen_leaves_are_saved_once_and_get_no_gradient(tmp_path):
    @jax.custom_jvp
    def opaque(base):
        return base

    @opaque.defjvp
    def _(primals, tangents):
        return primals[0], jnp.nan * tangents[0]

    def optimizer(learning_rate):
        return optax.selective_transform(optax.adam(learning_rate), freeze_mask={"base": True, "head": False})

    def fun(params):
        return jnp.mean((opaque(params["base"])[:8] @ params["head"] - 1) ** 2)

    start = {"base": np.random.default_rng(0).normal(size=(500, 500)).astype("f4"), "head": np.zeros(500, "f4")}
    options = {"optimizer": optimizer, "learning_rate": RATES, "stop": None}
    runs = sweep(fun, start, max_steps=2, **options)
    runs.select(learning_rate=[0.003, 0.03, 0.3]).save(tmp_path / "runs.npz")
    assert megabytes(tmp_path) < 1.2 and np.isfinite(runs.grad_norm).all()
    np.testing.assert_array_equal(gdjax.load(tmp_path / "runs.npz")[1].params["base"], start["base"])
    sweep(fun, start, max_steps=2, checkpoint=tmp_path / "kept.npz", **options)
    assert (tmp_path / "kept.npz").stat().st_size < 2e5  # That is all that each save writes.
    np.testing.assert_array_equal(gdjax.load(tmp_path / "kept.npz")[1].params["base"], start["base"])
    head = by_hand(lambda head: fun(start | {"head": head}), start["head"], optax.adam(0.01), 4)
    np.testing.assert_allclose(
        sweep(fun, start, max_steps=4, resume=runs, **options)[1].params["head"], head, atol=1e-5
    )


def test_a_checkpoint_writes_each_ended_run_once_and_resumes_at_any_point(tmp_path):
    path, folder = tmp_path / "runs.npz", tmp_path / "runs.npz.runs"
    with as_large(), engine(chunk=4):
        whole = call()
        first = call(checkpoint=path, callback=lambda runs: runs.steps[2] > 0)
        written = set(folder.iterdir())
        assert first.status.tolist() == [Status.MAX_STEPS] * 2 + [Status.STOPPED] * 3 and np.isnan(first.loss[4])
        assert_alike(call(checkpoint=path), whole)
        assert len(written) == 2 and written < set(folder.iterdir())
        assert_alike(call(checkpoint=path), whole)
        assert megabytes(tmp_path) < 5 * 3.2 * 4 * SIZE / 1e6  # The parameters, and Adam's two moments.
        assert_alike(gdjax.load(path), whole)
        assert_alike(call(checkpoint=path, max_steps=16), call(max_steps=16))
    assert len(list(folder.iterdir())) == 5
    gdjax.load(path).save(tmp_path / "copy.npz")
    folder.rename(tmp_path / "elsewhere")
    assert gdjax.load(tmp_path / "copy.npz").params["w"].shape == (5, SIZE)
    with pytest.raises(ValueError, match="must go with it"):
        gdjax.load(path)


def test_a_step_that_fails_loses_only_its_own_run_and_no_save(tmp_path):
    path, run, calls = tmp_path / "runs.npz", segments.Segment.__call__, itertools.count()

    def fails_later(segment, operands):
        if segment.is_outlined and next(calls) == 30:
            raise MemoryError
        return run(segment, operands)

    with as_large():
        call(max_steps=4, checkpoint=path)
        with mock.patch.object(segments.Segment, "__call__", fails_later), pytest.raises(MemoryError) as raised:
            call(checkpoint=path)
        assert raised.value.result.steps[0] == 12 and 0 in raised.value.result.steps
        assert gdjax.load(path).steps.min() == 4
        assert_alike(call(checkpoint=path), call())


def test_runs_in_turn_refuse_another_function(tmp_path):
    with as_large():
        options = {"args": stream(ITEMS), "learning_rate": RATES, "max_steps": 4, "checkpoint": tmp_path / "runs.npz"}
        sweep(loss, START, **options)
        with pytest.raises(ValueError, match="fun"):
            sweep(lambda params, batch: loss(params, batch) + params["b"], START, **options)


def test_a_large_model_refuses_another_optimizer():
    def adam(**flags):
        return lambda learning_rate: optax.adam(learning_rate, **flags)

    earlier = call(optimizer=adam(), max_steps=4)
    for other in (adam(b1=0.8), adam(nesterov=True)):
        with pytest.raises(ValueError, match="optimizer differs"):
            call(optimizer=other, resume=earlier)


def test_a_sweep_that_cannot_fit_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(limits, "host_bytes", lambda: 5e8)
    options = {"optimizer": optax.adam, "learning_rate": np.linspace(0.1, 1, 100)}
    for data, remedy in [(ITEMS, "keep_params=1 to keep"), (iter(ITEMS), "a function that makes the loader")]:
        with pytest.raises(ValueError, match=remedy):
            sweep(batch_mean, np.zeros((2**19, 4), "f4"), args=stream(data), **options)


@pytest.mark.slow
def test_memory_follows_the_runs_in_flight():
    """The model has 40 MB, so 24 runs of Adam would hold 2.9 GB."""
    code = """
import gdjax, jax, jax.numpy as jnp, numpy as np, optax
peak = lambda: next(int(line.split()[1]) / 1e3 for line in open("/proc/self/status") if "VmHWM" in line)
before, args = peak(), gdjax.minibatches(np.arange(64.0), 8, jax.random.key(0))
call = dict(optimizer=optax.adam, learning_rate=np.geomspace(1e-3, 1, 24), max_steps=6, keep_params=1)
gdjax.sweep(lambda w, rows: jnp.mean((w - rows.mean()) ** 2), np.zeros(10**7, "f4"), args=args, **call).best()
print(peak() - before)"""
    assert float(run_python("-c", code)) < 1000


def test_validation_in_batches():
    held_out, sizes = np.arange(100, dtype="f4"), []

    def metrics(w, rows):
        sizes.append(len(rows))
        return {"val": jnp.mean((rows - w) ** 2), "errors": rows - w}

    record = Record(every=5, metrics=metrics, args=minibatches(held_out, 16, KEY))
    runs = sweep(lambda w: (w - 3) ** 2, 0, learning_rate=[0.1, 0.2], record=record, stop=None, max_steps=10)
    errors = held_out - runs.params[:, None]
    assert runs.metrics["errors"] == approx(errors) and max(sizes) < 20
    assert runs.metrics["val"] == approx(np.mean(errors**2, axis=1), rel=1e-5)


def test_a_metric_from_scikit_learn_in_a_sweep():
    rows = np.random.default_rng(0).normal(size=(200, 3)).astype("f4")
    labels = rows @ [1, -1, 0.5] + np.random.default_rng(1).normal(size=200) > 0

    def auc(scores):
        return np.float32(roc_auc_score(labels, scores))

    def fun(w):
        return optax.sigmoid_binary_cross_entropy(rows @ w, labels).mean() + w @ w / 100

    record = Record(5, metrics=lambda w: {"auc": jax.pure_callback(auc, jax.ShapeDtypeStruct((), "f4"), rows @ w)})
    runs = sweep(fun, [0, 1, 0], learning_rate=[0.01, 1, 1e15], record=record, monitor="-auc", max_steps=20)
    assert runs.metrics["auc"][:2] == approx([auc(rows @ w) for w in runs.params[:2]], abs=1e-3)
    assert runs.best().index == (1,) and runs.failed[2]
