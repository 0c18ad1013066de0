"""A result as `x0`, a grid that grows, and comparisons of optimizers."""

import jax
import numpy as np
import optax
import pytest
from pytest import approx

import gdjax
from gdjax import Record, minibatches, minimize, over, stream, sweep
from tests.helpers import batch_mean, bowl, by_hand

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROWS, KEYS = np.random.default_rng(0).normal(1, 1, (50, 4)).astype("f4"), jax.random.split(jax.random.key(0), 2)


def cooldown(start):
    return optax.linear_schedule(1, 0, 10, transition_begin=start)


@pytest.mark.parametrize("data", ["batches", "stream", "keys"])
def test_a_cooldown_from_a_constant_trunk_equals_one_run(data, tmp_path):
    def loss(w, count, draw):
        return batch_mean(w, jax.random.normal(draw, 4) + count / 9 if data == "keys" else draw + count / 9), count + 1

    seeds = over(KEYS, "seed")
    args = {"batches": minibatches(ROWS, 8, seeds), "stream": stream(lambda: ROWS), "keys": gdjax.keys(seeds)}[data]
    call = {"args": args, "state": 0, "optimizer": optax.adam, "learning_rate": [0.01, 0.1, 0.3], "stop": None}
    call |= {"record": Record(every=5)}
    whole = sweep(loss, 0, schedule=cooldown(20), max_steps=30, **call)
    sweep(loss, 0, max_steps=20, **call).save(tmp_path / "trunk.npz")
    trunk = gdjax.load(tmp_path / "trunk.npz")
    half = sweep(loss, trunk, schedule=cooldown(20), max_steps=24, **call)
    branch = sweep(loss, trunk, schedule=cooldown(20), max_steps=30, resume=half, **call)
    assert list(branch.axes) == list(whole.axes) and np.all(branch.state == 30)
    np.testing.assert_allclose(branch.params, whole.params, rtol=1e-5)
    np.testing.assert_array_equal(branch.history.step, whole.history.step)
    np.testing.assert_array_equal(branch.history.loss[..., :5], trunk.history.loss)
    np.testing.assert_allclose(branch.history.loss[..., 5:], whole.history.loss[..., 5:], rtol=1e-4)


def test_another_optimizer_starts_afresh_but_its_schedule_goes_on():
    trunk = minimize(bowl, [1, 2], optimizer=optax.sgd(0.01, 0.9), stop=None, max_steps=20)
    call = {"optimizer": optax.adam, "schedule": cooldown(20), "stop": None, "max_steps": 25}
    branch = sweep(bowl, trunk, learning_rate=[0.01, 0.1], **call)
    expected = by_hand(bowl, trunk.params, optax.adam(lambda count: 0.1 * cooldown(0)(count)), 5)
    assert branch.steps.tolist() == [25, 25] and branch.params[1] == approx(np.asarray(expected), rel=1e-4)


def test_a_branch_adds_an_axis_and_a_metric():
    call = {"optimizer": optax.contrib.schedule_free_sgd, "learning_rate": [0.1, 0.2], "stop": None}
    trunk = sweep(lambda x, y: (x - y) ** 2, 0, args=1.0, max_steps=3, record=Record(params=True), **call)
    record = Record(params=True, metrics=lambda x: {"twice": 2 * x})
    branch = sweep(lambda x, y: (x - y) ** 2, trunk, args=over([1.0, 5, 9], "y"), max_steps=6, record=record, **call)
    whole = sweep(lambda x, y: (x - y) ** 2, 0, args=1.0, max_steps=6, record=record, **call)
    assert list(branch.axes) == ["learning_rate", "y"]
    np.testing.assert_allclose(branch.history.params[:, 0], whole.history.params, rtol=1e-5)
    assert np.isnan(branch[1, 2].history.metrics["twice"]).tolist() == [True] * 4 + [False] * 3


def test_branches_that_cannot_be_are_refused():
    trunk = sweep(bowl, 1, learning_rate=[0.1, 0.2], stop=None, max_steps=5, keep_params=1)
    with pytest.raises(ValueError, match="kept no parameters"):
        sweep(bowl, trunk, learning_rate=0.1)
    with pytest.raises(ValueError, match="total"):
        minimize(bowl, trunk.best(), max_steps=3)
    with pytest.raises(TypeError, match="x0 is a Sweep"):
        minimize(bowl, trunk)


def test_a_grid_that_grows_pays_only_for_its_new_runs(tmp_path):
    def grid(rates, names, seeds, **more):
        call = {"optimizer": over({name: getattr(optax, name) for name in names}), "stop": None, "max_steps": 9}
        call |= {"args": minibatches(ROWS, 8, over(KEYS[:seeds], "seed")), "record": Record(3)}
        return sweep(batch_mean, 0, learning_rate=rates, hyperparams={"b1": over([0.5, 0.9])}, **call, **more)

    first = grid([0.1, 0.3], ["adam", "sgd"], 1)
    first.save(tmp_path / "runs.npz")
    saved = gdjax.load(tmp_path / "runs.npz")
    saved.curves[0].rows.loss[:] += 100  # Rows that were computed again would lack this mark.
    larger = [0.01, 0.1, 0.2, 0.3], ["lion", "sgd", "adam"], 2
    grown, whole = grid(*larger, resume=saved), grid(*larger)
    np.testing.assert_allclose(grown.params, whole.params, rtol=1e-5)
    assert np.count_nonzero(grown.history.loss[:, 1] > 100) == len(first) == 6
    with pytest.raises(ValueError, match="learning_rate differ"):
        grid([0.1, 0.2, 0.4], ["adam", "sgd"], 1, resume=first)


def comparison():
    optimizers = over({"sgd": optax.sgd, "adam": optax.adam})
    hyperparams = {"momentum": over([0.0, 0.5]), "b2": over([0.9, 0.99, 0.999])}
    starts, rates = over(np.array([1.0, 1.1, 1.3]), "seed"), [1e-3, 1e-2, 0.03, 2]
    return sweep(
        bowl, starts, optimizer=optimizers, hyperparams=hyperparams, learning_rate=rates, stop=None, max_steps=4
    )


def test_each_optimizer_gets_its_own_settings():
    runs = comparison()
    assert len(runs) == 3 * 4 * (2 + 3) and "b2" not in runs.select(optimizer="sgd").setting
    run = runs.select(optimizer="adam", b2=0.99, learning_rate=0.03, seed=1.1).best()
    assert run.params == approx(by_hand(bowl, 1.1, optax.adam(0.03, b2=0.99), 4))
    labels = [text.get_text() for text in gdjax.plot.sweep(runs).get_legend().get_texts()]
    assert {"momentum 0.5", "b2 0.9"} <= set(labels) and "b2 0.5" not in labels


def test_the_winners_are_a_table_and_the_summary_names_the_undertuned():
    runs = comparison()
    winners = runs.best(per="optimizer", across="seed")
    sgd, adam = (runs.select(optimizer=name).best(across="seed").loss for name in ("sgd", "adam"))
    assert sorted(winners.loss.ravel()) == sorted([*sgd, *adam])
    lines = [" ".join(line.split()) for line in str(winners).splitlines()[2:]]
    assert lines[0] == f"sgd loss {sgd[1]:.4g} ({sgd[0]:.3g} to {sgd[2]:.3g}) at learning_rate=0.03, momentum=0.5"
    text = " ".join(str(runs).split())
    assert len(lines) == 2 and all(line in text for line in lines)
    assert "adam: The best learning_rate, 2, is at the upper edge" in text and "sgd: The best learning_rate" not in text
