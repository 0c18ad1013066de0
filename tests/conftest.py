import contextlib
import os

import jax
import matplotlib
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several workers and their children share one card.
matplotlib.use("Agg")
settings.register_profile(
    "quick", max_examples=12, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

_events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: _events.append(event))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def standard_promotion():
    """For optax and other libraries, which rely on it, and for objectives as users write them."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def no_compilation():
    @contextlib.contextmanager
    def guard():
        _events.clear()
        yield
        assert not [event for event in _events if "backend_compile" in event]

    return guard


@pytest.fixture
def compiled_programs(monkeypatch):
    """For each program that gdjax compiles, its text before and after XLA has worked on it."""
    programs, compile_ = [], jax.stages.Lowered.compile

    def spy(lowered, *options):
        program = compile_(lowered, *options)
        programs.append((lowered.as_text(), program.as_text()))
        return program

    monkeypatch.setattr(jax.stages.Lowered, "compile", spy)
    return programs
