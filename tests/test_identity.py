"""A saved run resumes the same call, and no other."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax
from gdjax import Halving, minimize, over, sweep
from tests.helpers import bowl, run_python

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = np.random.default_rng(0).normal(size=(64, 3)).astype("f4") * [1, 1, 1e6]
OTHER_X = np.c_[np.abs(X[:, 0]), X[:, 1:]]
ADAM, CLIP = optax.adam(0.1), optax.clip_by_global_norm(0.01)


def _elastic(ratio):
    return lambda w: bowl(w - 3) + ratio * jnp.abs(w).sum() + (1 - ratio) * bowl(w)


def _standardised(w, x):
    return jnp.mean((x / x.std(axis=0) @ w - 1) ** 2)


def _batches(data):
    return gdjax.minibatches(data, 16, jax.random.key(0))


def _warm_up(steps):
    return optax.join_schedules([optax.constant_schedule(0.25), optax.constant_schedule(1)], [steps])


def _chained(*order):
    return lambda learning_rate: optax.chain(*(optax.adam(learning_rate) if x is ADAM else x for x in order))


CHANGES = {
    "order": ({"optimizer": _chained(ADAM, CLIP)}, {"optimizer": _chained(CLIP, ADAM)}),
    "decay": (
        {"optimizer": optax.adamw},
        {"optimizer": lambda learning_rate: optax.adamw(learning_rate, weight_decay=1)},
    ),
    "schedule": ({"schedule": _warm_up(3)}, {"schedule": _warm_up(9)}),
    "ratio": ({}, {"fun": _elastic(0.75)}),
    "gradient": ({}, {"grad": lambda w: 2 * jax.grad(_elastic(0.25))(w)}),
    "bound": ({"project": lambda w: jnp.minimum(w, 7)}, {"project": lambda w: jnp.maximum(w, -7)}),
    "metric": (
        {"record": gdjax.Record(metrics=lambda w: w[0] + 1)},
        {"record": gdjax.Record(metrics=lambda w: 1 - w[0])},
    ),
    "column": ({"fun": _standardised, "args": X}, {"args": OTHER_X}),
    "column in batches": ({"fun": _standardised, "args": _batches(X)}, {"args": _batches(OTHER_X)}),
    "captured column": (
        {"fun": lambda w: _standardised(w, jnp.asarray(X))},
        {"fun": lambda w: _standardised(w, jnp.asarray(OTHER_X))},
    ),
}


def _upgraded(result):
    """As if other libraries had saved it, which traced other programs."""
    result = pickle.loads(pickle.dumps(result))
    for piece in result.checkpoint["pieces"]:
        piece["call"] |= {key: "older" for key in piece["call"] if key.endswith(("libraries", "graph", "proof"))}
    return result


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.slow
def test_another_call_is_refused_however_it_comes_back(name):
    given, change = CHANGES[name]
    call = {
        "fun": _elastic(0.25),
        "x0": np.zeros(3),
        "learning_rate": [0.01, 0.02],
        "stop": None,
        "max_steps": 12,
    } | given
    earlier = sweep(**call)
    assert sweep(**call | {"max_steps": 14}, resume=_upgraded(earlier)).steps.tolist() == [14, 14]
    for wrong in (
        lambda: sweep(**call | change, resume=earlier),
        lambda: sweep(**call | change, resume=_upgraded(earlier)),
        lambda: gdjax.concat([earlier, sweep(**call | change | {"learning_rate": [0.03, 0.04]})]),
    ):
        with pytest.raises(ValueError, match="differ"):
            wrong()


def test_one_run_of_a_sweep_keeps_its_schedule(tmp_path):
    call = {"optimizer": optax.adam, "stop": None}
    schedules = {"short": _warm_up(3), "long": _warm_up(9)}
    sweep(bowl, 1, learning_rate=0.01, schedule=over(schedules), max_steps=12, **call).save(tmp_path / "f")
    call |= {"learning_rate": 0.01, "max_steps": 13, "resume": gdjax.load(tmp_path / "f")["long"]}
    assert minimize(bowl, 1, schedule=schedules["long"], **call).steps == 13
    with pytest.raises(ValueError, match="schedule or optimizer differs"):
        minimize(bowl, 1, schedule=schedules["short"], **call)


@pytest.mark.parametrize("before, after", [(Halving(2), None), (None, Halving(2)), (Halving(2), Halving(2, 0.5))])
def test_other_cuts_are_refused(before, after):
    call = {"learning_rate": [0.01, 0.02, 0.03], "stop": None, "max_steps": 5}
    with pytest.raises(ValueError, match="prune differs"):
        sweep(bowl, 1, prune=after, resume=sweep(bowl, 1, prune=before, **call), **call)


def test_picking_a_run_compiles_nothing(no_compilation):
    runs = sweep(bowl, 1, optimizer=optax.nadamw, learning_rate=[0.01, 0.02], stop=None, max_steps=2)
    with no_compilation():
        assert jax.block_until_ready(runs.best()).index == (1,)


def test_another_process_resumes_even_if_it_sums_in_another_order(tmp_path, monkeypatch):
    code = """
import sys, gdjax, jax, optax
weights = {name: 1.5 + at for at, name in enumerate("abcdef")}
def fun(p):
    return sum(weights[name] * jax.nn.softplus(p[name]) for name in set(weights))
call = {"optimizer": optax.adam(0.1), "stop": None, "checkpoint": sys.argv[1], "max_steps": int(sys.argv[2])}
print(gdjax.minimize(fun, dict.fromkeys(weights, 0), **call).steps)"""
    for steps in ("3", "5"):
        monkeypatch.setenv("PYTHONHASHSEED", steps)
        assert run_python("-c", code, tmp_path / "f", steps).split() == [steps]
