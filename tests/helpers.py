import contextlib
import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gdjax._api import snapshots
from gdjax._engine.chunks import ChunkSizer
from gdjax._lowering import strategy

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
X = np.c_[np.ones(20), np.arange(1.0, 21)]
Y = np.array([3.0, 4, 5, 5, 2, 4, 7, 8, 11, 8, 12, 11, 13, 13, 16, 17, 18, 17, 19, 21])


def bowl(x):
    return jnp.sum(x**2)


def line_fit(theta, X, y):
    return jnp.mean((X @ theta - y) ** 2) / 2


def rosenbrock(p):
    return (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2


def himmelblau(p):
    return (p[0] ** 2 + p[1] - 11) ** 2 + (p[0] + p[1] ** 2 - 7) ** 2


def batch_mean(w, batch):
    return jnp.mean((batch - w) ** 2)


def by_hand(fun, x0, optimizer, steps):
    """The loop from optax's own documentation."""
    optimizer, x = optax.with_extra_args_support(optimizer), jax.tree.map(jnp.asarray, x0)

    @jax.jit
    def step(x, state):
        value, grad = jax.value_and_grad(fun)(x)
        updates, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=fun)
        return optax.apply_updates(x, updates), state

    state = optimizer.init(x)
    for _ in range(steps):
        x, state = step(x, state)
    return x


@contextlib.contextmanager
def engine(platform="cpu", chunk=None, **overrides):
    """Run with another platform's strategy, with fields of it replaced, or with chunks of one length."""
    choose, paced = strategy.choose, ChunkSizer.length

    def forced(profile, lanes, _, *rest):
        return dataclasses.replace(choose(profile, lanes, platform, *rest), **overrides)

    def length(sizer, now):
        usual = paced(sizer, now)
        return usual if chunk is None else min(usual, chunk)

    with (
        mock.patch.object(strategy, "choose", forced),
        mock.patch.object(ChunkSizer, "length", length),
        mock.patch.object(snapshots, "_CHEAP_SECONDS", np.inf),  # No callback is skipped on a slow machine.
        mock.patch.multiple(
            "gdjax._engine.group", _BYTE_SECONDS=0, _COMPILE_SECONDS=0
        ),  # Lanes move whenever they can.
    ):
        yield


def start_python(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "Agg"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes, **options)


def output_of(process):
    with process:
        try:
            out, errors = process.communicate(timeout=600)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return out


def run_python(*arguments, **options):
    return output_of(start_python(*arguments, **options))
