"""The options, the hint and the rewrites change only the time, so these tests look at the programs themselves."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gdjax import minibatches, sweep
from gdjax._lowering import compiled, xla_options
from tests.helpers import engine, rosenbrock

pytestmark = pytest.mark.usefixtures("standard_promotion")

ROWS = np.random.default_rng(0).normal(size=(2048, 6, 6)).astype("f4")


@pytest.fixture
def steps_of(compiled_programs):
    def run(fun, x0, **options):
        """The program that takes the steps, before and after XLA. Only that one takes two numbers after the state."""
        compiled.programs.cache_clear()
        compiled_programs.clear()
        sweep(fun, x0, **{"learning_rate": [1e-4, 2e-4], "stop": None, "max_steps": 2} | options)
        return max((pair for pair in compiled_programs if "stablehlo.while" in pair[0]), key=_is_advance)

    return run


def _is_advance(pair):
    signature = next(line for line in pair[0].splitlines() if "@main" in line).split("->")[0]
    return all("tensor<i32>" in argument for argument in signature.split("%arg")[-2:])


def test_the_hint_makes_one_function_of_a_small_loop(steps_of):
    def entry(text):
        return text[text.index("\nENTRY") :]

    _, hinted = steps_of(rosenbrock, [0, 0])
    with engine(one_kernel=False):
        _, plain = steps_of(rosenbrock, [0, 0])
    assert " while(" not in entry(hinted) and "xla_cpu_small_call" in entry(hinted)
    assert " while(" in entry(plain)


def test_xla_takes_the_options(steps_of):
    def run():
        batches = minibatches(ROWS.reshape(64, -1), 2, jax.random.key(0))
        return steps_of(lambda w, rows: jnp.sum(jnp.sin(w * rows), axis=-1).max(), 1, args=batches)[1]

    with mock.patch.object(xla_options, "for_cpu", lambda *_, **__: {"xla_cpu_experimental_ynn_fusion_type": ""}):
        assert "reduce-window(" in run()  # This is XLA's tree of partial sums.
    assert "reduce-window(" not in run()


@pytest.mark.parametrize(
    ("operation", "fun"),
    [
        ("convolution", lambda w, rows: jnp.mean(jax.lax.conv(rows[:, None], w[None, None], (1, 1), "SAME") ** 2)),
        ("log_plus_one", lambda w, rows: jnp.mean(jnp.log1p((rows[:, :3, :3] * w) ** 2))),
    ],
)
def test_a_rewrite_reaches_the_steps(steps_of, operation, fun):
    call = fun, np.ones((3, 3))
    batches = minibatches(ROWS, 16, jax.random.key(0))
    with engine(rewrites=()):
        assert f"stablehlo.{operation}" in steps_of(*call, args=batches)[0]
    assert f"stablehlo.{operation}" not in steps_of(*call, args=batches)[0]
