"""The search, on quadratics whose best settings are known."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import gdjax
from gdjax import Record, Status, between, over, sweep, tune
from gdjax._inputs import ranges
from gdjax._study import study
from gdjax._study import tune as tuning

pytestmark = pytest.mark.usefixtures("standard_promotion")

CALL = {"stop": None, "max_steps": 200}


def _valley(x, scale=1.0):
    return scale * jnp.array([1.0, 10, 100]) @ x**2 / 2


def _near_best(steps=200):
    """The loss at a rate 20% under the best, which is 2 / 101."""
    curvatures = np.array([1, 10, 100])
    return curvatures @ (1 - 0.8 * 2 / 101 * curvatures) ** (2 * steps) / 2


@pytest.mark.parametrize("scale", [1e-12, 3e-4, 1, 7e9])
def test_any_scale_within_the_budget(scale):
    runs = tune(_valley, np.ones(3), args=scale, **CALL)
    assert runs.best().loss / scale <= _near_best() and runs.steps.sum() <= 10 * 200


def test_wide_rounds_where_lanes_are_cheap(monkeypatch):
    rounds, make, solve = [], tuning._Search.__init__, study.solve
    monkeypatch.setattr(tuning._Search, "__init__", lambda *given, is_wide: make(*given, is_wide=True))
    monkeypatch.setattr(study, "solve", lambda *given: rounds.append(1) or solve(*given))
    assert tune(_valley, np.ones(3), args=1.0, **CALL).best().loss <= _near_best() and len(rounds) <= 12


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
    found = tune(_valley, np.ones(3), schedule=schedule, **CALL).best()
    assert found.setting["learning_rate"] == approx(grid.best().setting["learning_rate"], rel=0.3)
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
    call = {"fun": lambda w, x: jnp.mean((x - w) ** 2), "x0": 0, "args": gdjax.stream(list(rows)), "max_steps": 320}
    best, grid = tune(**call).best(), sweep(**call, learning_rate=np.geomspace(1e-3, 1, 16))
    assert best.steps == 320 and best.loss == approx(grid.best().loss, rel=0.02)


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


def _bowl(x, near, unused):
    """The least loss that descent can reach is 1 + log(near / 3) ** 2."""
    return (x - 1) ** 2 + 1 + jnp.log(near / 3) ** 2 + 0 * unused


@pytest.fixture(scope="module")
def searched():
    return tune(_bowl, 0, args=(between(0.1, 100), between(-1, 1)), stop=None, max_steps=40, budget=15)


def test_several_settings_and_which_mattered(searched):
    best, shares = searched.best(), {one.name: one.importance for one in searched.goal.searched}
    assert best.steps == 40 and best.loss < 1.05 and searched.steps.sum() <= 15 * 40
    assert shares["args.1"] < 0.1 < shares["args.0"] and "mattered" in str(searched)
    table = searched.to_pandas()
    assert table["args.0"].between(0.0999, 100.01).all() and table["args.1"].between(-1, 1).all()
    assert table.is_short.any() and (table.steps[table.is_short] <= 10).all()


def test_the_search_is_deterministic_and_keeps_only_the_best_params(searched, tmp_path):
    again = tune(_bowl, 0, args=(between(0.1, 100), between(-1, 1)), stop=None, max_steps=40, budget=15, keep_params=1)
    assert again.loss.tolist() == searched.loss.tolist() and again.best().params == searched.best().params
    assert sum(run.params is not None for run in again) == 1
    searched.save(tmp_path / "f")
    assert gdjax.load(tmp_path / "f").goal.searched == searched.goal.searched


def test_the_plot_has_a_panel_for_each_setting(searched):
    panels = gdjax.plot.sweep(searched).figure.axes
    assert [panel.get_xlabel() for panel in panels] == ["args.0", "args.1", "learning_rate"]
    assert len(panels[0].collections[0].get_offsets()) == np.sum(searched.to_pandas().is_short)


def test_the_summary_names_a_range_that_is_too_narrow():
    runs = tune(_valley, np.ones(3), learning_rate=between(1e-5, 1e-3), **CALL)
    assert runs.best().setting["learning_rate"] == approx(1e-3, rel=0.05) and "edge" in str(runs)


def test_a_rate_for_each_part():
    rates = {"flat": between(1e-4, 10), "steep": between(1e-4, 10)}
    call = {"learning_rate": rates, "stop": None, "max_steps": 8, "budget": 30}
    best = tune(lambda p: p["flat"] ** 2 + 100 * p["steep"] ** 2, {"flat": 1, "steep": 1}, **call).best()
    assert best.loss < 1e-2  # One rate for both leaves 0.7.


def test_short_runs_compress_the_schedule_and_share_the_compilation(compiled_programs):
    call = {"learning_rate": between(0.1, 1), "schedule": lambda step: step / 16, "stop": None, "max_steps": 16}
    tune(lambda x: 3 * x, 0, budget=4, **call)
    count, runs = len(compiled_programs), tune(lambda x: 3 * x, 0, budget=9, **call)
    shares = runs.params / (-3 * runs.axes["learning_rate"])
    assert shares == approx(np.where(runs.steps == 4, (0 + 4 + 8 + 12) / 16, 120 / 16), rel=1e-5)
    assert set(runs.steps) == {4, 16} and len(compiled_programs) == count > 0


@pytest.mark.parametrize("ends, middle", [((0.5, 0.9), 0.75), ((0.01, 100), 1), ((-1, 3), 1)])
def test_the_scale_of_a_range(ends, middle):
    assert ranges.value_at(0.5, *ends) == approx(middle) and ranges.share_of(middle, *ends) == approx(0.5)


def test_a_range_is_for_tune_alone():
    with pytest.raises(ValueError, match="low < high"):
        between(1, 1)
    with pytest.raises(TypeError, match="tune"):
        sweep(abs, 1, learning_rate=between(0.1, 1))


def test_optimizers_with_different_settings_keep_their_seeds_together():
    keys, starts = over(jax.random.split(jax.random.key(0), 2), "seed"), over(np.array([1.0, 2]), "seed")
    call = {"optimizer": over({"sgd": optax.sgd, "adam": optax.adam}), "stop": None, "max_steps": 8, "budget": 3}
    ranges = {"momentum": between(0.1, 0.9), "b1": between(0.1, 0.9)}
    runs = tune(lambda x, key: (x - jax.random.normal(key)) ** 2, starts, args=keys, hyperparams=ranges, **call)
    assert runs.best(per="optimizer", across="seed").to_pandas().optimizer.tolist() == ["sgd"] * 2 + ["adam"] * 2


def test_a_search_that_ran_out_of_time_goes_on_to_the_same_answer():
    call = {"fun": _valley, "x0": np.ones(3), "args": 1.0} | CALL
    cut, whole = tune(**call, time_limit=0), tune(**call)
    assert len(cut) < len(whole) and tune(**call, resume=cut).loss.tolist() == whole.loss.tolist()
