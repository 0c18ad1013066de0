"""`record` and `keep_best`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

from gdjax import Record, Status, maximize, minimize, stop, sweep
from gdjax._tracing.trees import byte_count
from tests.helpers import bowl


@pytest.mark.parametrize("every, budget", [(1, 0), (1, 3), (2, 5), (3, 6), (50, 7), (1, 5000), (7, 900)])
@pytest.mark.slow
def test_the_start_every_nth_step_and_the_end(x64, every, budget):
    def solve():
        record = Record(every, params=True, metrics=lambda x: {"pair": jnp.stack([x, -x])})
        return minimize(bowl, 1, learning_rate=1e-3, max_steps=budget, record=record).history

    steps = np.unique([*range(0, budget, every), budget])
    for history in (solve(), jax.jit(solve)()):
        assert history.step.tolist() == steps.tolist()
        for found, power, factor in [(history.params, 1, 1), (history.loss, 2, 1), (history.grad_norm, 1, 2)]:
            np.testing.assert_allclose(found, factor * 0.998 ** (power * steps))
        np.testing.assert_allclose(history.metrics["pair"][:, 1], -history.params)


def test_under_jit_it_is_sized_by_the_budget():
    solve = jax.jit(jax.vmap(lambda rate: minimize(bowl, 1, learning_rate=rate, max_steps=4, record=True)))
    history = solve(jnp.array([0.5, 1e18])).history
    np.testing.assert_equal(np.asarray(history.loss[0]), [1, 0, np.nan, np.nan, np.nan])
    assert history.step.tolist() == [[0, 1, -1, -1, -1]] * 2


def test_memory_follows_the_steps_taken():
    rates = np.r_[1e-3, np.full(999, 0.5)]
    runs = sweep(bowl, 1, learning_rate=rates, stop=stop.grad_norm(1e-3), max_steps=1e9, record=True)
    assert len(runs[0].history.loss) == runs.steps[0] + 1 > 3000 and len(runs[1].history.loss) == 2
    assert byte_count(runs.curves) < 30 * np.sum(runs.steps + 1)


def test_a_diverged_run_ends_at_its_last_finite_point():
    history = minimize(bowl, 1, learning_rate=1.5, record=True).history
    assert history.loss.tolist() == [4.0**step for step in range(64)]


@pytest.mark.parametrize("solve, sign", [(minimize, 1), (maximize, -1)])
def test_keep_best(solve, sign):
    options = {"has_aux": True, "keep_best": True, "record": True, "max_steps": 6}
    result = solve(lambda x: (sign * bowl(x), x), 1, learning_rate=lambda step: jnp.where(step < 2, 0.25, 2), **options)
    assert (result.params, result.aux, result.loss, result.grad_norm) == (0.25, 0.25, sign / 16, 0.5)
    assert result.steps == 6 and result.history.loss[-1] == approx(sign * 81**2 / 16)


def test_keep_best_does_not_call_an_earlier_point_converged():
    """One long step leaves the deep well for the plateau, where the gradient vanishes."""
    result = minimize(lambda x: -jnp.exp(-(x**2)), 0.5, learning_rate=30, stop=stop.grad_norm(1e-5), keep_best=True)
    assert result.params == 0.5 and result.status == Status.STOPPED and "keep_best" in result.message
