"""`checkpoint=`, and the work that an exception carries."""

import errno
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax
from gdjax import Status, minimize, sweep
from gdjax._resume import autosave
from tests.helpers import engine, line_fit, start_python

JOB = """
import sys, gdjax, jax.numpy as jnp
gdjax.sweep(lambda x: jnp.sum(jnp.sin(x)), jnp.zeros(5000), learning_rate=[1e-3, 1e-2], stop=None, max_steps=2e9,
            checkpoint=sys.argv[1], callback=lambda runs: print(int(runs.steps.min()), flush=True))"""


def _call(**more):
    return sweep(**{"fun": jnp.sin, "x0": 0, "learning_rate": [1e-3, 1e-2], "stop": None, "max_steps": 40} | more)


def test_a_job_survives_sigkill_and_sigterm(tmp_path):
    path = tmp_path / "new folder" / "runs.npz"
    with start_python("-c", JOB, path) as child:
        while child.stdout.readline() and not path.exists():
            pass
        child.kill()
    saved = gdjax.load(path).steps.min()
    path.with_name(f".runs.npz.{'0' * 32}.partial").touch()  # As if the kill had come in the middle of a save.
    with start_python("-c", JOB, path) as child:
        seen = int(child.stdout.readline())
        child.terminate()
        assert child.wait(60) == -signal.SIGTERM
    assert 0 < saved < seen <= gdjax.load(path).steps.min() and "SIGTERM" in gdjax.load(path)[0].message
    assert list(path.parent.iterdir()) == [path]


def test_a_handler_of_sigterm_runs_after_the_save(tmp_path):
    found = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: found.append((tmp_path / "f").exists()))
    with engine(chunk=5), pytest.raises(gdjax.Interrupted):
        _call(checkpoint=tmp_path / "f", callback=lambda _: signal.raise_signal(signal.SIGTERM))
    signal.signal(signal.SIGTERM, earlier)
    assert found == [True]


@pytest.mark.parametrize("error", [OSError, SystemExit])
def test_an_error_in_the_callback_is_saved_and_carries_the_work(tmp_path, error):
    def fail(so_far):
        if so_far.steps.min() >= 10:
            raise error

    with engine(chunk=5), pytest.raises(error) as caught:
        _call(checkpoint=tmp_path / "f", callback=fail)
    for runs in (caught.value.result, gdjax.load(tmp_path / "f")):
        assert runs.steps.tolist() == [10, 10] and runs[0].status == Status.STOPPED
    assert _call(checkpoint=tmp_path / "f").params.tolist() == _call().params.tolist()


def test_a_full_disk_leaves_the_earlier_file_and_loses_no_work(tmp_path, monkeypatch):
    def full(file, **_):
        file.write(b"half of it")
        raise OSError(errno.ENOSPC, "No space left on device")

    _call(checkpoint=tmp_path / "f", max_steps=10)
    monkeypatch.setattr(np, "savez", full)
    monkeypatch.setattr(autosave, "_FIRST_SAVE", 0)
    with engine(chunk=5), pytest.raises(OSError, match="No space") as caught:
        _call(checkpoint=tmp_path / "f")
    assert caught.value.result.steps.min() == 15 and gdjax.load(tmp_path / "f").steps.min() == 10
    assert [path.name for path in tmp_path.iterdir()] == ["f"]


def test_the_file_of_another_call_is_never_overwritten(tmp_path):
    _call(checkpoint=tmp_path / "f")
    (tmp_path / "notes").write_text("notes")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=r"checkpoint does not fit this call: x0 differs\. To start anew, delete"):
        _call(checkpoint=tmp_path / "f", x0=1)
    with pytest.raises(ValueError, match="no file that gdjax saved"):
        _call(checkpoint=tmp_path / "notes")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_second_job_on_one_file_is_refused(tmp_path):
    def second_job(_):
        with pytest.raises(BlockingIOError, match="in use by another call"):
            _call(checkpoint=tmp_path / "f")
        tried.append(True)

    tried = []
    assert _call(checkpoint=tmp_path / "f", callback=second_job).steps.tolist() == [40, 40] and tried


def test_an_answer_that_is_refused_is_not_saved_as_converged(tmp_path, standard_promotion):
    x = np.arange(100.0)
    for _ in range(2):
        with pytest.raises(ValueError, match="jax_enable_x64") as caught:
            minimize(line_fit, [0, 0], args=(np.c_[x**0, x], 1e9 + x / 20), checkpoint=tmp_path / "f")
        for result in (caught.value.result, gdjax.load(tmp_path / "f")):
            assert result.status == Status.STOPPED and "32 bits" in result.message


@pytest.mark.parametrize("raises_for_ever", [False, True])
def test_an_error_in_a_callback_inside_fun_carries_the_work(tmp_path, raises_for_ever):
    has_raised = []

    def check(x):
        if x > 100.5 or (has_raised and raises_for_ever):
            has_raised.append(True)
            raise ArithmeticError("out of range")
        return np.float32(0)

    def fun(x):
        return jax.pure_callback(check, jax.ShapeDtypeStruct((), x.dtype), jax.lax.stop_gradient(x)) - x

    with pytest.raises(Exception, match="out of range") as caught:
        minimize(fun, 0, learning_rate=1, stop=None, record=True, checkpoint=tmp_path / "f")
    for result in (caught.value.result, gdjax.load(tmp_path / "f")):
        assert 75 <= result.steps == float(result.params) == -result.loss <= 100 and "exception" in result.message
