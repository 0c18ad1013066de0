"""The search for a rate, on quadratics whose best rate is known."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import gdjax
from gdjax import Record, Status, over, sweep, tune
from gdjax._study import tune as tuning

pytestmark = pytest.mark.usefixtures("standard_promotion")

CALL = {"stop": None, "max_steps": 200}


def _valley(x, scale=1.0):
    return scale * jnp.array([1.0, 10, 100]) @ x**2 / 2


def _lowest(steps=200):
    rates = np.linspace(0, 0.02, 10_000)[:, None]
    return np.min(np.array([1, 10, 100]) @ ((1 - rates * [1, 10, 100]) ** (2 * steps)).T / 2)


@pytest.mark.parametrize("scale", [1e-12, 3e-4, 1, 7e9])
def test_any_scale_within_the_budget(scale):
    runs = tune(_valley, np.ones(3), args=scale, **CALL)
    assert runs.best().loss / scale <= 1.25 * _lowest() and runs.steps.sum() <= 10 * 200


def test_wide_rounds_where_lanes_are_cheap(monkeypatch):
    rounds, make, solve = [], tuning._Study.__init__, tuning.solve
    monkeypatch.setattr(
        tuning._Study, "__init__", lambda study, *given: make(study, *given) or setattr(study, "is_wide", True)
    )
    monkeypatch.setattr(tuning, "solve", lambda *given: rounds.append(1) or solve(*given))
    assert tune(_valley, np.ones(3), args=1.0, **CALL).best().loss <= 1.25 * _lowest() and len(rounds) <= 5


def test_each_optimizer_by_itself_across_seeds_and_by_the_monitor():
    optimizers = over({"sgd": optax.sgd, "slow": lambda learning_rate: optax.sgd(learning_rate / 1000)})
    record = Record(50, metrics=lambda x: {"score": -jnp.abs(x[0] - 0.5)})
    starts = over(np.outer([1, 1.05, 9], np.ones(3)), "seed")
    runs = tune(_valley, starts, optimizer=optimizers, record=record, monitor="-score", **CALL)
    rates = [runs.select(optimizer=name).best(across="seed").setting["learning_rate"] for name in ("sgd", "slow")]
    assert rates == approx([1 - 0.49**0.005, 1000 * (1 - 0.49**0.005)], rel=0.15)


def test_a_slow_start_is_not_lost_and_the_quickest_is_sought():
    schedule = optax.warmup_cosine_decay_schedule(0, 1, 80, 200)
    grid = sweep(_valley, np.ones(3), learning_rate=np.geomspace(1e-6, 100, 64), schedule=schedule, **CALL)
    assert tune(_valley, np.ones(3), schedule=schedule, **CALL).best().loss <= 1.25 * grid.best().loss
    quickest = tune(lambda x: 3 * x**2, 1, stop=gdjax.stop.grad_norm(1e-6), max_steps=200).best(by="steps")
    assert quickest.setting["learning_rate"] == approx(1 / 6, rel=0.05)


def test_an_interrupted_search_carries_on_from_its_checkpoint(tmp_path):
    calls, call = [], {"fun": _valley, "x0": np.ones(3), "args": 1.0} | CALL

    def fail(so_far):
        calls.append(1)
        return 1 / (9 - len(calls)) > 9

    with pytest.raises(ZeroDivisionError) as caught:
        tune(**call, checkpoint=tmp_path / "f", callback=fail)
    whole = tune(**call)
    assert 4 < len(caught.value.result) < len(whole)
    for runs in (
        tune(**call, checkpoint=tmp_path / "f"),
        tune(**call, checkpoint=tmp_path / "f"),
        gdjax.load(tmp_path / "f"),
    ):
        assert runs.loss.tolist() == whole.loss.tolist()
    with pytest.raises(ValueError, match="args differs"):
        tune(**call | {"args": 2.0}, checkpoint=tmp_path / "f")
    assert [path.name for path in tmp_path.iterdir()] == ["f"]


@pytest.mark.parametrize(
    "call",
    [
        {"optimizer": optax.adam, "keep_best": True},
        {"project": lambda w: jnp.clip(w, 0, 2e-4)},
        {"schedule": lambda step: jnp.where(step >= 10, 1, 0)},
    ],
    ids=["keep_best", "box", "warm-up"],
)
def test_a_probe_that_scores_as_the_start_may_have_overshot(call):
    assert tune(lambda w: (1e4 * w - 1) ** 2, 0, **CALL | call).best().loss < 1e-3


def test_on_a_stream_the_winner_is_a_good_run_of_full_length():
    rows = np.random.default_rng(0).normal(1, 0.5, size=(350, 4))
    best = tune(lambda w, x: jnp.mean((x - w) ** 2), 0, args=gdjax.stream(list(rows)), max_steps=320).best()
    assert best.steps == 320 and best.params == approx(1, abs=0.1)


def test_nothing_to_tune():
    assert (tune(_valley, np.full(3, np.nan), args=1.0, **CALL).status == Status.INVALID_START).all()
    with pytest.raises(TypeError, match="one number"):
        tune(_valley, np.ones(3), learning_rate=[0.1, 0.2])


@pytest.mark.slow
def test_the_checkpoint_keeps_the_runs_that_a_later_call_does_not_reach(tmp_path):
    def search(names, **more):
        rules = gdjax.over({name: getattr(optax, name) for name in names})
        gdjax.tune(lambda x: (x - 1) ** 2, 0, optimizer=rules, stop=None, checkpoint=tmp_path / "runs.npz", **more)
        table = gdjax.load(tmp_path / "runs.npz").to_pandas()
        return set(zip(table.optimizer, table.learning_rate, strict=True))

    first = search(["sgd", "adam"], max_steps=16)
    assert first < search(["sgd", "rmsprop"], max_steps=16) <= search(["sgd"], max_steps=200)


def test_a_grid_of_rates_is_refused():
    with pytest.raises(TypeError, match="one number"):
        gdjax.tune(abs, 1, learning_rate=np.array([0.1, 1]))
