"""Saved files."""

import enum
import json
import os
import pickle
import stat
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax
from gdjax import minimize, over, stop, sweep
from tests import saved_calls
from tests.helpers import ROOT, bowl, start_python


def _saved_call(**more):
    """The call that wrote format-1.npz, with max_steps=7. Neither may change."""
    return sweep(
        lambda p, batch: (jnp.mean((p["w"] - batch) ** 2), {"w": p["w"]}),
        {"w": over([0, 1])},
        args=gdjax.minibatches(np.arange(10.0), 4, jax.random.key(0)),
        learning_rate=over([0.125, 0.25]),
        optimizer=over({"sgd": optax.sgd, "adam": optax.adam}),
        stop=stop.grad_norm(1e-6) | stop.no_improvement(50),
        has_aux=True,
        record=gdjax.Record(every=2, params=True),
        **more,
    )


def test_format_1_opens_and_resumes(standard_promotion):
    saved = gdjax.load(ROOT / "tests" / "data" / "format-1.npz")
    assert saved.axes["optimizer"] == ["sgd", "adam"] and saved[1, 0, "adam"].history.step.tolist() == [0, 2, 4, 6, 7]
    assert saved[0, 0, 0].history.loss[0] == 28.5 and "budget of 7 steps" in saved.best().message
    np.testing.assert_allclose(saved.aux["w"], _saved_call(max_steps=7).params["w"], rtol=1e-5)
    resumed, whole = _saved_call(max_steps=12, resume=saved), _saved_call(max_steps=12)
    np.testing.assert_allclose(resumed.history.params["w"], whole.history.params["w"], rtol=1e-5)


@pytest.mark.parametrize("name", saved_calls.CALLS)
@pytest.mark.parametrize("version", [1, 2])
def test_files_of_every_format_open_and_resume(standard_promotion, name, version):
    call, saved = saved_calls.CALLS[name], gdjax.load(ROOT / "tests" / "data" / f"format-{version}-{name}.npz")
    assert np.max(saved.steps) == saved_calls.STEPS and str(saved)
    resumed, whole = call(max_steps=60, resume=saved), call(max_steps=60)
    np.testing.assert_allclose(resumed.loss, whole.loss, rtol=1e-3, atol=1e-7)
    if whole.history is not None:
        first = 4 if name == "network" else 0  # Its saved rows hold a pass over the data, and new ones do not.
        np.testing.assert_allclose(resumed.history.loss[..., first:], whole.history.loss[..., first:], rtol=1e-3)
    with pytest.raises(ValueError, match="resume does not fit"):
        call(max_steps=60, resume=saved, scale=2)


def test_saving_keeps_the_mode_and_syncs_the_folder(tmp_path, monkeypatch):
    path, synced, fsync = tmp_path / "run.npz", [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(stat.S_ISDIR(os.fstat(file).st_mode)) or fsync(file))
    path.touch()
    path.chmod(0o640)
    minimize(bowl, 1, learning_rate=0.1).save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640 and synced == [False, True] and list(tmp_path.iterdir()) == [path]


def test_round_trip_keeps_types_and_structure(tmp_path):
    x0 = {"half": jnp.ones(2, jnp.bfloat16), 3: (np.ones(1), [np.array(1j)]), 4: None, 5: jax.random.key(3), 6: "text"}
    x0 = {"half": x0.pop("half"), "rest": x0}
    with jax.enable_x64(True):
        result = minimize(lambda p: bowl(p["rest"][3][0] - 0.1), x0, learning_rate=0.1, max_steps=3, record=True)
    result.save(tmp_path / "no suffix")
    loaded = gdjax.load(tmp_path / "no suffix")
    assert jax.tree.structure(loaded.params) == jax.tree.structure(result.params) and str(loaded) == str(result)
    assert loaded.params["half"].dtype == jnp.bfloat16 and loaded.params["rest"][5] == x0["rest"][5]
    assert loaded.params["rest"][3][0].tolist() == result.params["rest"][3][0].tolist()
    assert loaded.history.loss.tolist() == result.history.loss.tolist()


def test_labels_of_any_kind_of_string_survive(tmp_path, standard_promotion):
    class Name(str, enum.Enum):  # noqa: UP042
        ADAM = "adam"

    optimizers = over({np.str_("sgd"): optax.sgd, Name.ADAM: optax.adam}, np.str_("rule"))
    call = {"learning_rate": 0.1, "optimizer": optimizers, "max_steps": 2, "checkpoint": tmp_path / "f"}
    for _ in range(2):
        runs = sweep(lambda p: p["w"] ** 2, {np.str_("w"): 1}, **call)
    loaded = gdjax.load(tmp_path / "f")
    assert loaded.axes == {"rule": ["sgd", "adam"]} and loaded[Name.ADAM].params == runs["adam"].params
    assert loaded.select(rule=Name.ADAM).loss.tolist() == [runs.loss[1]]


def test_a_tilde_is_the_home_and_an_address_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    result = minimize(bowl, 1, learning_rate=0.1, checkpoint="~/run.npz")
    assert gdjax.load("~/run.npz").steps == result.steps and os.listdir(tmp_path) == ["run.npz"]
    for wrong in (result.save, gdjax.load, lambda path: minimize(bowl, 1, checkpoint=Path(path))):
        with pytest.raises(ValueError, match="must be a local file"):
            wrong("nosuch://bucket/run.npz")


def test_a_kill_during_save_leaves_the_earlier_file(tmp_path):
    code = """
import os, signal, sys, gdjax
solve = lambda steps: gdjax.minimize(lambda x: x**2, 1, learning_rate=0.1, max_steps=steps)
solve(3).save(sys.argv[1])
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
solve(9).save(sys.argv[1])"""
    with start_python("-c", code, tmp_path / "run.npz") as child:
        assert child.wait() == -9
    assert gdjax.load(tmp_path / "run.npz").steps == 3


def test_bad_files_get_clear_errors(tmp_path):
    path = tmp_path / "run.npz"
    minimize(bowl, 1, learning_rate=0.1).save(path)
    whole = path.read_bytes()
    with np.load(path) as archive:
        arrays = dict(archive)
    flipped = bytes(byte ^ (index % 300 == 299) for index, byte in enumerate(whole))
    for content in (b"", whole[:100], whole[: len(whole) // 2], whole[:-1], flipped, pickle.dumps([1])):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged, truncated, or no file that gdjax saved"):
            gdjax.load(path)
    for foreign in ({"x": np.ones(3)}, {"manifest": np.array([print])}):
        np.savez(path, **foreign)
        with pytest.raises(ValueError, match="no file that gdjax saved"):
            gdjax.load(path)
    manifest = json.loads(arrays["manifest"].tobytes()) | {"version": 4}
    np.savez(path, **arrays | {"manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8)})
    with pytest.raises(ValueError, match="upgrade gdjax"):
        gdjax.load(path)
