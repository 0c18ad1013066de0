"""Logs of each update, metrics at their own stride, and the point that `eval_params` reports."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import gdjax
from gdjax import Record, minibatches, minimize, over, sweep
from tests.helpers import engine
from tests.test_large_runs import as_large

pytestmark = pytest.mark.usefixtures("standard_promotion")

START = {"a": jnp.array([1.0, -2]), "b": jnp.array(0.5)}
BATCHES = minibatches(np.random.default_rng(0).normal(size=(40, 2)).astype("f4"), 8, jax.random.key(0))
SHAPE = optax.linear_schedule(1, 0.1, 12)


def fun(p, rows=jnp.ones((1, 2))):  # noqa: B008
    return jnp.mean((rows @ p["a"] + p["b"] - 1) ** 2), {"bias": p["b"]}


def log(step):
    numbers = {"loss": step.loss, "rate": step.learning_rate, "step": step.step, "first": step.params["a"][0]}
    norms = {"grad": optax.tree.norm(step.grad), "update": optax.tree.norm(step.updates)}
    return numbers | norms | {"nu": optax.tree.get(step.opt_state, "nu")["b"]}


def logged_by_hand(rate, args, steps=12):
    rule, params, rows = optax.adam(lambda count: rate * SHAPE(count)), START, []
    state = rule.init(params)
    for count in range(steps):
        (loss, aux), grad = jax.value_and_grad(fun, has_aux=True)(params, *(arg.at(count) for arg in args))
        updates, state = rule.update(grad, state)
        rows.append(aux | log(gdjax.Step(count, params, loss, grad, aux, updates, rate * SHAPE(count), state)))
        params = optax.apply_updates(params, updates)
    return {name: np.array([np.nan, *(row[name] for row in rows)]) for name in rows[0]}


def logged(args, record, **options):
    call = {"optimizer": optax.adam, "learning_rate": [0.01, 0.1], "schedule": SHAPE, "stop": None, "max_steps": 12}
    return sweep(fun, START, args=args, has_aux=True, record=record, **call | options)


@pytest.mark.parametrize(
    ("args", "every", "path"),
    [((), 1, engine), ((BATCHES,), 1, engine), ((BATCHES,), 5, engine), ((BATCHES,), 1, as_large)]
    + [(args, 1, lambda: engine("gpu")) for args in [(), (BATCHES,)]],
)
def test_logs_equal_a_hand_written_loop(args, every, path):
    record = Record(every, log=log, metrics=lambda p: {"val": fun(p)[0]}, metrics_every=5)
    with path():
        history = logged(args, record)[1].history
    assert history.step[np.isfinite(history.metrics["val"])].tolist() == [0, 5, 10, 12]
    for name, values in logged_by_hand(0.1, args).items():
        np.testing.assert_allclose(history.logs[name], values[history.step], rtol=1e-4, err_msg=name)


def test_logs_reach_tables_files_and_plots_and_survive_a_resume(tmp_path):
    record = Record(log=log, metrics=lambda p: {"val": fun(p)[0]}, metrics_every=4)
    whole = logged((BATCHES,), record, monitor="val", keep_best=True)
    logged((BATCHES,), record, monitor="val", keep_best=True, max_steps=7).save(tmp_path / "runs.npz")
    runs = logged((BATCHES,), record, monitor="val", keep_best=True, resume=gdjax.load(tmp_path / "runs.npz"))
    jax.tree.map(np.testing.assert_array_equal, runs.history, whole.history)
    assert runs.to_pandas()["rate"].tolist() == runs.history.logs["rate"][:, -1].tolist()
    np.testing.assert_array_equal(runs.to_xarray()["logs.loss_curve"], runs.history.logs["loss"])
    assert [len(gdjax.plot.curves(runs, y).lines[0].get_xdata()) for y in ("update", "val")] == [12, 4]


def test_a_run_that_diverges_keeps_its_last_logs_and_jit_gives_the_same():
    def run(rate):
        record = Record(log=lambda step: {"before": step.loss})
        return minimize(lambda x: x**2, 1, learning_rate=rate, stop=None, max_steps=9, record=record).history

    history = run(1e4)
    assert len(history.step) < 10 and history.logs["before"][1:].tolist() == approx(history.loss[:-1].tolist())
    np.testing.assert_allclose(jax.jit(run)(0.1).logs["before"], run(0.1).logs["before"], rtol=1e-6)


def test_a_schedule_under_multisteps_counts_updates():
    def accumulating(learning_rate):
        return optax.MultiSteps(optax.sgd(learning_rate), 3)

    record = Record(log=lambda step: {"rate": step.learning_rate})
    run = logged((), record, optimizer=accumulating, max_steps=7)[1]
    assert run.history.logs["rate"][1:].tolist() == approx(0.1 * SHAPE(np.arange(7) // 3))


def test_strides_must_fit():
    with pytest.raises(ValueError, match="multiple of every"):
        Record(every=4, metrics_every=6)


@pytest.mark.parametrize("args", [(), (BATCHES,)])
def test_schedule_free_is_judged_at_its_average(args):
    rule, params = optax.contrib.schedule_free_adamw(0.1), START
    state = rule.init(params)
    for count in range(12):
        updates, state = rule.update(
            jax.grad(fun, has_aux=True)(params, *(x.at(count) for x in args))[0], state, params
        )
        params = optax.apply_updates(params, updates)
    average = optax.contrib.schedule_free_eval_params(state, params)
    record = Record(6, metrics=lambda p: {"b": p["b"]})
    run = logged(args, record, optimizer=optax.contrib.schedule_free_adamw, schedule=None)[1]
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), (run.params, run.opt_state), (average, state)
    )
    assert run.metrics["b"] == run.params["b"]


def test_the_rule_sees_eval_params():
    result = minimize(lambda x: (x - 2) ** 2, 0, learning_rate=0.1, eval_params=lambda x, _: x / 2, max_steps=200)
    assert not result.converged and result.params == approx(1) and result.loss == approx(1)


def test_the_optimizers_state_of_a_sweep_and_of_a_file(tmp_path):
    runs = logged((BATCHES,), None)
    assert runs.opt_state[0].mu["a"].shape == (2, 2) and runs[1].opt_state[0].count == 12
    runs.save(tmp_path / "runs.npz")
    np.testing.assert_array_equal(
        gdjax.load(tmp_path / "runs.npz")[1].opt_state["ScaleByAdamState.nu['a']"], runs[1].opt_state[0].nu["a"]
    )
    with pytest.raises(ValueError, match="one optimizer"):
        _ = logged((), None, optimizer=over({"sgd": optax.sgd, "adam": optax.adam})).opt_state


def test_a_factory_computes_with_the_scheduled_rate_of_each_part():
    def mine(learning_rate):
        return optax.chain(optax.scale_by_adam(), optax.scale(-learning_rate / 2))

    ours = logged((), None, optimizer=mine, learning_rate={"a": over([0.2]), "b": 0.02})
    theirs = logged((), None, learning_rate={"a": over([0.1]), "b": 0.01})
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), ours.params, theirs.params)
