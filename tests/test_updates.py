"""Optimizers that mend a gradient which is not finite, and those whose updates are wider than the parameters."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax
from gdjax import Status, minimize, sweep
from tests.helpers import by_hand

pytestmark = pytest.mark.usefixtures("standard_promotion")

SGD = optax.sgd(0.1)
OWN = optax.stateless(lambda grad, _: jax.tree.map(lambda g: jnp.nan_to_num(g, posinf=0), grad))
BAD = {"nan": lambda x: jnp.sqrt(x**2), "inf": lambda x: jnp.sqrt(jnp.abs(x))}  # These are the slopes at 0.


def _problem(kind, leaves):
    def fun(p):
        return BAD[kind](p["bad"]) + sum((x - 1) ** 2 for x in p["good"])

    return fun, {"bad": np.float32(0), "good": [np.zeros((), np.float32)] * leaves}


def _only_bad(rule):
    return optax.masked(rule, {"bad": True, "good": False})


@pytest.mark.parametrize("leaves", [1, 8], ids=["apart", "packed"])
@pytest.mark.parametrize(
    "kind, first",
    [
        ("nan", optax.zero_nans()),
        ("nan", OWN),
        ("nan", _only_bad(optax.set_to_zero())),
        ("nan", optax.chain(_only_bad(optax.zero_nans()), optax.clip_by_global_norm(1))),
        ("inf", optax.clip(1)),
    ],
)
def test_the_optimizer_sees_what_it_can_mend(kind, first, leaves):
    rule, (fun, x0) = optax.chain(first, SGD), _problem(kind, leaves)
    result = minimize(fun, x0, optimizer=rule, stop=None, max_steps=4)
    assert result.status == Status.MAX_STEPS
    chex.assert_trees_all_close(result.params, by_hand(fun, x0, rule, 4), rtol=1e-5)


@pytest.mark.parametrize(
    "kind, rule",
    [
        ("nan", optax.chain(optax.clip(1), SGD)),
        ("nan", optax.MultiSteps(SGD, 2)),
        ("nan", optax.rprop(0.1)),
        ("inf", optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1))),
        ("inf", optax.lbfgs()),
    ],
)
@pytest.mark.slow
def test_what_it_cannot_mend_ends_the_run_at_once(kind, rule):
    result = minimize(*_problem(kind, 1), optimizer=rule)
    assert result.status == Status.INVALID_START


def test_a_mended_gradient_is_no_minimum_and_a_loss_must_stay_finite():
    rule = optax.chain(optax.zero_nans(), SGD)
    result = minimize(*_problem("nan", 1), optimizer=rule, max_steps=500)
    assert not result.converged and not result.failed and result.params["good"][0] == pytest.approx(1, abs=1e-5)
    result = minimize(jnp.log, 0.5, optimizer=rule)
    assert result.status == Status.DIVERGED and np.isfinite(result.loss)


@pytest.mark.parametrize("bad, first", [(np.nan, optax.zero_nans()), (np.inf, optax.clip(0.5))])
def test_bad_rows_in_minibatches(bad, first):
    def fun(w, batch):
        return jnp.mean((w - batch) ** 2)

    def factory(learning_rate):
        return optax.chain(first, optax.sgd(learning_rate))

    batches = gdjax.minibatches(jnp.ones(8).at[3].set(bad), 2, jax.random.key(0))
    run = sweep(fun, 0.0, args=batches, optimizer=factory, learning_rate=[0.01, 0.1], stop=None, max_steps=9)[1]
    w, rule = jnp.zeros(()), factory(0.1)
    for step in range(9):
        w += rule.update(jax.grad(fun)(w, batches.at(jnp.int32(step))), rule.init(w))[0]
    assert run.steps == 9 and run.params == pytest.approx(w)


def test_a_wider_update_is_added_before_it_is_rounded():
    # The update alone would round to 2**-8, and the sum, a tie, to 1.
    rule = optax.stateless(lambda grad, _: jnp.full(grad.shape, 2**-8 + 2**-20, np.float32))
    assert minimize(jnp.sum, jnp.ones(1, jnp.bfloat16), optimizer=rule, stop=None, max_steps=1).params == 1 + 2**-7


def test_rules_take_updates_that_are_wider_than_the_parameters(x64):
    call = {"optimizer": optax.adam, "learning_rate": [0.1, 0.2], "stop": gdjax.stop.param_delta(1e-4)}
    runs = sweep(lambda x: (x - 1) ** 2, np.float32(0), **call)
    assert runs.converged.all() and runs.params.dtype == np.float32
