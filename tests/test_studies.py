"""Sweeps as tables of runs: joining, selecting, seeds, and parts that carry on by themselves."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import gdjax
from gdjax import Halving, Record, Status, concat, minimize, over, stop, sweep
from tests.helpers import batch_mean, bowl

pytestmark = pytest.mark.usefixtures("standard_promotion")

STEP = {"stop": None, "max_steps": 1}


def _grid(rates, seeds=(1.0, 2.0), size=1, **more):
    """After one step, the loss is size * seed**2 * (1 - 2 * rate)**2."""
    starts = over(np.outer(seeds, np.ones(size)), "seed")
    return sweep(bowl, starts, learning_rate=list(rates), **{"record": Record(params=True)} | STEP | more)


def _text(runs):
    return " ".join(str(runs).split())


PARTS = st.lists(
    st.tuples(st.sampled_from([0.0625, 0.125, 0.25]), st.sampled_from([1.0, 2.0])), min_size=1, unique=True
)


@given(parts=PARTS)
def test_any_runs_join_save_and_resume(tmp_path, parts):
    concat([_grid([rate], [seed]) for rate, seed in parts]).save(tmp_path / "runs.npz")
    runs = gdjax.load(tmp_path / "runs.npz")
    rates, seeds = map(set, zip(*parts, strict=True))
    assert runs.shape == ((len(seeds), len(rates)) if len(parts) == len(seeds) * len(rates) else (len(parts),))
    table = runs.to_pandas()
    assert sorted(zip(table["learning_rate"], table["seed.0"], strict=True)) == sorted(parts)
    assert table["loss"].tolist() == ((table["seed.0"] * (1 - 2 * table["learning_rate"])) ** 2).tolist()
    assert runs.history.loss.reshape(-1, 2).tolist() == np.c_[table["seed.0"] ** 2, table["loss"]].tolist()
    rate, seed = parts[-1]
    run = next(r for r in runs.select(learning_rate=rate) if r.setting["seed"] == seed)
    longer = minimize(bowl, [seed], learning_rate=rate, record=Record(params=True), stop=None, max_steps=3, resume=run)
    assert longer.history.params[:, 0].tolist() == [seed * (1 - 2 * rate) ** step for step in range(4)]


def test_a_joined_sweep_resumes_as_the_larger_call():
    call = {"optimizer": over({"adam": optax.adam, "sgd": optax.sgd}), "max_steps": 4}
    joined = concat([_grid([0.3, 0.1], **call), _grid(np.float32([0.2]), **call | {"max_steps": 2})])
    call["max_steps"] = 9
    resumed, whole = _grid([0.1, 0.2, 0.3], resume=joined, **call), _grid([0.1, 0.2, 0.3], **call)
    jax.tree.map(np.testing.assert_allclose, resumed.history, whole.history)


def test_models_of_several_widths(tmp_path):
    concat({size: _grid([0.125, 0.25], size=size) for size in (4, 2)}, "width").save(tmp_path / "runs.npz")
    runs = gdjax.load(tmp_path / "runs.npz")
    assert list(runs.axes) == ["width", "seed", "learning_rate"] and runs.loss[:, 1, 1].tolist() == [4, 2]
    assert runs[0].params.shape == (2, 2, 4) and runs[1, 0, 0].history.params.tolist() == [[1, 1], [0.75, 0.75]]
    assert runs.history.params is None and runs.history.loss[:, 0, 1].tolist() == [[4, 1], [2, 0.5]]
    assert "at width=2, learning_rate=0.25" in _text(runs) and len(runs.to_pandas()) == 8
    more = concat([runs, concat({3: _grid([0.125, 0.25], size=3)}, "width")])
    assert [more.select(width=size).params.shape[-1] for size in more.axes["width"]] == [2, 3, 4]
    data = runs.to_xarray()
    assert data["loss_curve"].sel(width=4, seed=1, learning_rate=0.25).values.tolist() == [16, 4]


def test_parts_with_other_grids_are_flat():
    momentum = _grid([0.5], optimizer=optax.sgd, hyperparams={"momentum": over([0.0, 0.5])})
    runs = concat({"plain": _grid([0.125, 0.25, 0.375]), "heavy": momentum}, "method")
    assert runs.shape == (10,) and runs[0].setting.keys() == {"method", "seed", "learning_rate"}
    assert runs.select(method="heavy").shape == (2, 1, 2) and runs[6:].best().setting["momentum"] == 0
    assert runs.to_pandas()["momentum"].isna().sum() == runs.to_xarray()["momentum"].isnull().sum() == 6
    with pytest.raises(ValueError, match=r"No run has learning_rate=0\.3"):
        runs.select(learning_rate=0.3)


def test_every_value_of_a_random_search_is_a_setting():
    momenta = {"momentum": over([0, 0.8], "trial")}
    runs = sweep(
        bowl, 1, optimizer=optax.sgd, learning_rate=over([0.01, 0.01], "trial"), hyperparams=momenta, max_steps=9
    )
    assert runs.best().setting == approx({"trial": 0.01, "learning_rate": 0.01, "momentum": 0.8})
    assert "at learning_rate=0.01, momentum=0.8" in _text(runs) and "trial=" not in str(runs.best())
    assert runs.to_xarray()["momentum"].dims == ("trial",)


@pytest.mark.parametrize(
    "join, words",
    [
        (lambda: concat([_grid([0.1, 0.2]), _grid(np.float32([0.2]))]), "same run twice, at seed=.*learning_rate=0.2"),
        (lambda: concat([_grid([0.1]), _grid([0.2], optimizer=optax.adam)]), "differ in optimizer"),
        (lambda: concat([sweep(bowl, x, learning_rate=[x], **STEP) for x in (0.1, 0.2)]), "differ in x0"),
        (
            lambda: concat([_grid([0.1]), sweep(bowl, 1, learning_rate=[0.2], record=True, **STEP)]),
            "different settings",
        ),
        (lambda: concat({1: _grid([0.1]), 2: _grid([0.1], maximize=True)}, "n"), "differ in maximize"),
        (lambda: concat({1: _grid([0.1])}, "seed"), "another name"),
        (lambda: concat({1: _grid([0.1])}), "takes a name"),
        (lambda: concat(_grid([0.1])), "list of sweeps"),
    ],
)
def test_sweeps_that_cannot_be_joined(join, words):
    with pytest.raises((TypeError, ValueError), match=words):
        join()


@pytest.mark.parametrize(
    "change, word",
    [
        ({"learning_rate": 0.2}, "learning_rate"),
        ({"optimizer": optax.adamw}, "optimizer"),
        ({"x0": 2}, "x0"),
        ({}, None),
    ],
)
def test_a_pruned_run_carries_on_alone_only_as_it_began(change, word):
    def batches(key):
        return gdjax.minibatches(np.arange(12.0), 4, key)

    keys, rates = jax.random.split(jax.random.key(0)), [0.1, 0.3]
    optimizers = over({"sgd": optax.sgd, "adam": optax.adam})
    runs = sweep(
        batch_mean,
        0,
        args=batches(over(keys)),
        learning_rate=rates,
        optimizer=optimizers,
        prune=Halving(4),
        max_steps=6,
    )
    run = runs[1, 0, "adam"]
    call = {"x0": 0, "args": batches(keys[1]), "learning_rate": 0.1, "optimizer": optax.adam, "max_steps": 11}
    if word:
        with pytest.raises(ValueError, match=f"{word} differs"):
            minimize(batch_mean, resume=run, **call | change)
    else:
        alone = float(minimize(batch_mean, **call).params)
        assert run.steps == 4 and float(minimize(batch_mean, resume=run, **call).params) == approx(alone, rel=1e-5)


def _table(losses, **more):
    args = over(range(len(losses)), "setting"), over(range(len(losses[0])), "seed")
    return sweep(lambda x, i, j: x + jnp.array(losses)[i, j], 0, args=args, learning_rate=0, **STEP | more)


def test_the_winner_across_seeds():
    runs = _table([[0.0, 9, 9], [1, 2, 5], [np.nan, 3, 4]])
    best = runs.best(across="seed")
    assert best.loss.tolist() == [1, 2, 5] and best.setting == {"setting": 1} and best[0].setting["setting"] == 1
    assert "median loss 2 across seed (1 to 5), at setting=1" in _text(runs)
    assert "runner-up, setting=2, has a median of 4, which is within" in _text(runs)
    assert "runner-up" not in _text(_table([[0.0, 9, 9], [1, 2, 3]]))


def test_a_median_never_mixes_step_counts():
    runs = concat([_grid([0.125, 0.25]), _grid([0.25], [3.0], max_steps=9), _grid([0.125], [3.0])])
    assert runs.best(across="seed").setting == {"learning_rate": 0.125}
    with pytest.raises(ValueError, match="different steps"):
        runs.select(learning_rate=0.25).best(across="seed")


def test_halving_keeps_seeds_together_and_counts_failures():
    runs = _table([[0.0, 9, 9], [1, 2, 5], [np.nan, np.nan, 0]], max_steps=5, prune=Halving(2))
    assert runs.steps.tolist() == [[2] * 3, [5] * 3, [0, 0, 2]] and runs.status[2, 0] == Status.INVALID_START


@pytest.mark.parametrize(
    "name, is_repeat", [("fold", True), ("dataSeed", True), ("repeat 2", True), ("seeding_density", False)]
)
def test_repeats_go_by_whole_words(name, is_repeat):
    runs = sweep(lambda x, floor: x**2 + floor, 1, args=over([0.0, 1.0], name), learning_rate=[0.1, 0.2], **STEP)
    assert ("median" in str(runs)) == is_repeat


def test_old_style_keys_are_repeats():
    keys = gdjax.keys(over(jax.random.split(jax.random.PRNGKey(0), 2)))
    assert "median" in str(sweep(lambda x, key: x**2, 1, args=keys, learning_rate=[0.1, 0.2], **STEP))


def test_a_run_that_lost_a_cut_never_wins():
    def call(name):
        options = {"learning_rate": np.geomspace(1e-4, 0.1, 10), "prune": Halving(), "stop": None, "max_steps": 100}
        return sweep(lambda w, floor: (w - 1) ** 2 + floor, 0, args=over([0, 0.3, 0.6], name), **options)

    assert call("fold").best(across="fold").setting["learning_rate"] == approx(0.1)
    with pytest.raises(ValueError, match="were pruned"):
        call("split").best(across="split")
    # The survivor overshoots after the cut, and ends worse than the other had got.
    runs = sweep(
        bowl, 1, learning_rate=[0.1, 0.2], schedule=lambda step: 1 + 9 * (step > 1), prune=Halving(2), max_steps=4
    )
    assert runs.loss[0] < runs.loss[1] and runs.best().index == (1,) and "learning_rate=0.2" in _text(runs)


def test_select_takes_rates_as_they_are_printed():
    rates = np.geomspace(1e-4, 0.019, 3000)
    runs = sweep(bowl, 1, learning_rate=rates, **STEP)
    picked = runs.select(learning_rate=[float(f"{rate:.6g}") for rate in rates[::2]])
    assert picked.axes["learning_rate"].tolist() == rates[::2].tolist()


def test_a_million_runs_join_and_select():
    halves = np.random.default_rng(0).permutation(np.linspace(0, 0.4, 1000)).reshape(2, -1)
    runs = concat([sweep(bowl, over(np.arange(1.0, 1001), "seed"), learning_rate=rates, **STEP) for rates in halves])
    assert runs.shape == (1000, 1000) and runs.select(seed=3).loss == approx(9 * np.linspace(1, 0.2, 1000) ** 2, 1e-5)
    assert runs.best(across="seed").setting["learning_rate"] == 0.4


def test_curves_in_xarray_keep_to_the_stride():
    record = Record(4, metrics=lambda x: {"x": x})
    data = sweep(bowl, 1, learning_rate=[0.25, 0.5], stop=stop.grad_norm(2**-8), record=record).to_xarray()
    np.testing.assert_equal(data["x_curve"].values, [[1, 2**-4, 2**-8, 2**-9], [1, np.nan, np.nan, np.nan]])
    assert data["step"].values.tolist() == [0, 4, 8, 9] and data["x"].values.tolist() == [2**-9, 0]


def test_an_index_keeps_the_setting_that_it_takes_out_of_the_shape():
    runs = _grid([0.125, 0.25])
    assert concat([runs[:, 1], runs[:, 0]]).select(learning_rate=0.25).loss == approx([0.25, 1])


def test_parts_with_one_label_must_be_of_one_problem():
    def part(rate, scale=1.0, rule=optax.sgd):
        runs = sweep(lambda x, c: c * x**2, 1, args=scale, optimizer=over({"a": rule}), learning_rate=[rate], **STEP)
        return concat({8: runs}, "width")

    assert concat([part(0.1), part(0.2)]).loss.size == 2
    for other, name in ((part(0.2, scale=2.0), "args"), (part(0.2, rule=optax.adam), "optimizer")):
        with pytest.raises(ValueError, match=f"differ in {name}"):
            concat([part(0.1), other])


def test_a_labelled_part_resumes_and_checks_its_starts():
    study = concat({size: _grid([0.125, 0.25], size=size) for size in (2, 3)}, "size")
    longer = _grid([0.125, 0.25], size=3, max_steps=2, resume=study.select(size=3))
    assert longer.loss == approx(3 * np.outer([1, 4], [0.75**4, 0.5**4]))
    with pytest.raises(ValueError, match="x0 differs"):
        _grid([0.125, 0.25], (1.0, 3.0), size=3, max_steps=2, resume=study.select(size=3))


def test_starts_that_cannot_be_compared_are_not_taken_for_the_same(tmp_path):
    class Model(NamedTuple):
        w: jax.Array

    def part(seeds, rate):
        return sweep(lambda model: model.w**2, over(Model(jnp.array(seeds)), "seed"), learning_rate=[rate], **STEP)

    part([1.0, 2.0], 0.1).save(tmp_path / "runs.npz")
    with pytest.raises(ValueError, match="like="):
        concat([gdjax.load(tmp_path / "runs.npz"), part([3.0, 4.0], 0.2)])


@pytest.mark.parametrize("keys", [(True, False), (None, 0.5), ((8, 2), (4,))])
def test_select_finds_the_keys_that_concat_was_given(keys):
    study = concat({key: _grid([0.25], [seed]) for key, seed in zip(keys, (1.0, 2.0), strict=True)}, "kind")
    assert [study.select(kind=key).loss.item() for key in keys] == approx([0.25, 1])
    assert study.select(kind=list(keys)).loss.size == 2
