"""The options, the hint and the rewrites change only the time, so these tests look at the programs themselves."""

import hashlib
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gdjax import minibatches, minimize, over, stop, sweep
from gdjax._lowering import compiled, xla_options
from tests.helpers import engine, himmelblau, rosenbrock, run_python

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
    bare_loop = re.compile(r" while\(|to_apply=%while")  # Newer XLA makes a function of the loop alone by itself.
    assert not bare_loop.search(entry(hinted)) and "xla_cpu_small_call" in entry(hinted)
    assert bare_loop.search(entry(plain))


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


def test_a_small_job_compiles_only_its_steps(compiled_programs):
    compiled.programs.cache_clear()
    assert sweep(rosenbrock, [0.9, 0.8], learning_rate=[1e-3, 1.5e-3], max_steps=50_000).converged.all()
    assert len(compiled_programs) == 1


def test_stages_in_numpy_equal_the_compiled_ones():
    starts = over(np.random.default_rng(0).uniform(-5, 5, (40, 2)))
    ours = sweep(himmelblau, starts, learning_rate=0.01, record=True)
    with engine(brief_ends=False):
        theirs = sweep(himmelblau, starts, learning_rate=0.01, record=True)
    assert ours.converged.all() and np.abs(ours.steps - theirs.steps).max() <= 1
    np.testing.assert_allclose(ours.params, theirs.params, rtol=1e-4)
    np.testing.assert_allclose(ours.history.grad_norm[:, :3], theirs.history.grad_norm[:, :3], rtol=1e-4)


def test_tiles_under_jit_equal_the_host_and_keep_custom_derivatives():
    @jax.custom_jvp
    def doubled(shift):
        return shift

    doubled.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))

    def run(shift):
        rates = np.geomspace(1e-3, 2, 300)
        return sweep(
            lambda x: (x - doubled(shift)) ** 2, 0, learning_rate=rates, stop=stop.grad_norm(1e-2), max_steps=999
        )

    on_host, traced = run(3.0), jax.jit(run)(3.0)
    assert "stablehlo.scatter" in jax.jit(run).lower(3.0).as_text() and len(set(on_host.status)) > 2
    np.testing.assert_array_equal(traced.status, on_host.status)
    np.testing.assert_allclose(traced.steps, on_host.steps, atol=1)
    slopes = jax.jvp(lambda shift: run(shift).params, (3.0,), (1.0,))[1]
    np.testing.assert_allclose(slopes[on_host.converged], 2, rtol=1e-2)


def test_data_on_the_device_is_read_once():
    data = jnp.ones(10**5)
    with mock.patch("hashlib.sha256", wraps=hashlib.sha256) as hashed:
        for _ in range(3):
            minimize(lambda x, data: (x - data[0]) ** 2, 0, args=data, learning_rate=0.1, max_steps=2)
    assert hashed.call_args_list.count(mock.call(b"float32(100000,)")) == 1


SECOND_PROCESS = """
import sys, jax, jax.numpy as jnp, numpy as np, optax, gdjax
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
batches = gdjax.minibatches(np.ones((64, 3)), 8, jax.random.key(0))
gdjax.sweep(lambda w, x: jnp.mean((x @ w - 1) ** 2), np.zeros(3), args=batches, optimizer=optax.adam,
            learning_rate=[0.01, 0.1], max_steps=20)
gdjax.minimize(lambda x: jnp.cosh(x - 1), 0)
print(events.count("cache_hits"), events.count("cache_misses"))
"""


@pytest.mark.slow
def test_a_second_process_finds_all_programs_in_the_persistent_cache(tmp_path):
    first, second = (tuple(map(int, run_python("-c", SECOND_PROCESS, tmp_path).split())) for _ in range(2))
    assert first[1] >= 3 and second == (sum(first), 0)
