"""Metrics, `monitor` and `schedule`. The loss is least at 0, and the validation loss at 0.5."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import gdjax
from gdjax import Halving, Record, Status, minimize, over, stop, sweep
from tests.helpers import batch_mean, bowl, by_hand, engine

pytestmark = pytest.mark.usefixtures("standard_promotion")


def _metrics(x):
    return {"val": (x - 0.5) ** 2, "score": -((x - 0.5) ** 2), "loss": x, "pair": jnp.stack([x, x])}


@pytest.mark.parametrize("monitor", ["val", "-score"])
@pytest.mark.parametrize("data", [(), gdjax.minibatches(np.zeros(12), 4, jax.random.key(0))], ids=["whole", "batches"])
def test_early_stopping_counts_evaluations_and_keeps_the_best(tmp_path, monitor, data):
    rates, call = np.array([0.02, 0.06, 0.4]), {"args": data, "record": Record(3, metrics=_metrics), "monitor": monitor}
    call |= {"stop": stop.no_improvement(2), "keep_best": True, "checkpoint": tmp_path / "runs.npz"}
    for steps in (8, 100):
        with engine(chunk=4):
            runs = sweep(lambda x, batch=0: batch_mean(x, batch), 1, learning_rate=rates, max_steps=steps, **call)
    path = (1 - 2 * rates[:, None]) ** np.arange(0, 100, 3)
    best = np.abs(path - 0.5).argmin(axis=1)
    assert runs.steps.tolist() == (3 * (best + 2)).tolist() and (runs.status == Status.STOPPED).all()
    assert runs.params == approx(path[range(3), best], rel=1e-5) and "no_improvement fired" in runs[0].message
    assert runs.metrics["val"] == approx((runs.params - 0.5) ** 2) and runs.loss == approx(runs.params**2)


def test_the_winner_the_summary_pruning_and_plots_go_by_the_monitor():
    call = {"learning_rate": [0.01, 0.08, 0.4], "stop": None, "max_steps": 4, "record": Record(metrics=_metrics)}
    runs = sweep(bowl, 1, monitor="-score", prune=Halving(3, 1 / 3), **call)
    assert runs.steps.tolist() == [3, 4, 3] and "best       score -" in str(runs)
    picks = [
        sweep(bowl, 1, monitor="-score", **call | {"max_steps": 3}).best(by).index
        for by in (None, "score", "val", "loss", "-val", "-metrics.loss")
    ]
    assert picks == [(1,), (1,), (1,), (2,), (2,), (0,)]
    assert runs.to_pandas()[["metrics.loss", "pair.1"]].to_numpy().T.tolist() == [runs.params.tolist()] * 2
    assert gdjax.plot.sweep(runs).get_ylabel() == "final score" and gdjax.plot.curves(runs).get_ylabel() == "score"
    with pytest.raises(ValueError, match=r"'pair' is none of .*'val'"):
        runs.best(by="pair")


def test_a_metric_that_is_nan_never_wins_and_early_stopping_works_under_jit():
    def run(rate):
        record = Record(metrics=lambda x: {"val": jnp.sqrt(x - 0.3)})
        rule = stop.no_improvement(2) | stop.loss_below(1e-9)
        return minimize(
            bowl, 1, learning_rate=rate, record=record, monitor="val", stop=rule, keep_best=True, max_steps=9
        )

    result = jax.jit(run)(0.25)
    assert (result.params, result.steps) == (0.5, 3)


def test_cross_validation_is_one_sweep():
    folds = np.arange(6.0).reshape(3, 2) ** 2
    rest = np.stack([np.delete(folds, fold, axis=0).ravel() for fold in range(3)])
    record = Record(metrics=lambda w, held: {"val": batch_mean(w, held)}, args=over(folds, "fold"))
    runs = sweep(batch_mean, 0, args=over(rest, "fold"), learning_rate=0.5, record=record, stop=None, max_steps=1)
    assert runs.metrics["val"] == approx(((folds - rest.mean(axis=1, keepdims=True)) ** 2).mean(axis=1))


@pytest.mark.parametrize("every, whole_data, is_whole", [(3, None, True), (2, True, True), (3, False, False)])
def test_rows_an_epoch_apart_get_a_pass_unless_told_otherwise(every, whole_data, is_whole):
    batches = gdjax.minibatches(jnp.arange(12.0), 4, jax.random.key(0))
    record = Record(every, params=True, metrics=_metrics, whole_data=whole_data)
    history = minimize(
        batch_mean, 0, args=batches, learning_rate=0.1, record=record, monitor="val", max_steps=7
    ).history
    on_all_rows = [float(batch_mean(w, batches.data)) for w in history.params]
    assert (history.loss == approx(on_all_rows, rel=1e-5)) == is_whole


def test_sharpness_inside_the_metrics_of_a_sweep():
    def fun(x):
        return jnp.sum(jnp.arange(1, 31) * x**4)

    record = Record(2, params=True, metrics=lambda x: gdjax.sharpness(fun, x))
    history = sweep(fun, np.ones(30), learning_rate=[1e-3, 5e-3], stop=None, max_steps=4, record=record).history
    np.testing.assert_allclose(history.metrics, (12 * np.arange(1, 31) * history.params**2).max(axis=-1), rtol=1e-4)


@pytest.mark.parametrize("optimizer", [None, optax.adam])
def test_schedules_and_their_peaks_are_axes(optimizer):
    shapes = {"flat": optax.constant_schedule(1), "cosine": optax.warmup_cosine_decay_schedule(0, 1, 3, 12)}
    call = {"optimizer": optimizer, "learning_rate": [0.01, 0.1], "stop": None, "max_steps": 12}
    runs = sweep(bowl, 1, schedule=over(shapes), **call)
    for label, shape in shapes.items():
        rule = (optimizer or optax.sgd)(lambda step, shape=shape: 0.1 * shape(step))
        assert float(runs[1, label].params) == approx(float(by_hand(bowl, 1.0, rule, 12)), rel=1e-4)
    with pytest.raises(ValueError, match="resume does not fit"):
        sweep(bowl, 1, schedule=over(shapes | {"flat": optax.constant_schedule(0.7)}), resume=runs, **call)


@pytest.mark.parametrize(
    "call, words",
    [
        ({"monitor": "val"}, "needs record="),
        ({"monitor": "vall", "record": Record(metrics=_metrics)}, "monitor: 'vall' is none of"),
        ({"schedule": optax.constant_schedule(1), "optimizer": optax.adam(0.1)}, "schedule multiplies learning_rate"),
        ({"schedule": 0.5, "learning_rate": 0.1}, "schedule must be a function"),
    ],
)
def test_wrong_calls(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        minimize(bowl, 1, **call)
