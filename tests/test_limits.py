"""Memory and cores: what a call takes, and what it may take."""

import sys

import pytest

from gdjax._engine import limits
from tests.helpers import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="These limits and measures are Linux's.")

PEAK = """
import gdjax, jax, jax.numpy as jnp, numpy as np
def peak():  # getrusage would count the parent's peak too.
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
"""


@pytest.mark.slow
def test_what_cannot_fit_is_refused_under_a_memory_cap():
    code = """
import resource, gdjax, jax, numpy as np
resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
axis = gdjax.over(np.linspace(0, 1, 20_000))
for call in (
    lambda: gdjax.sweep(lambda x: x**2, axis, learning_rate=axis),
    lambda: gdjax.minimize(lambda x: x**2, 1, learning_rate=0.1, stop=None, max_steps=1e9, record=True),
    jax.jit(lambda: gdjax.minimize(lambda x: x**2, 1, learning_rate=0.1, max_steps=1e9, record=True)),
):
    try:
        call()
    except ValueError as error:
        print(error)"""
    grid, history, traced = run_python("-c", code).splitlines()
    assert "400,000,000 runs" in grid and "in parts" in grid
    assert all("GB" in message and "every" in message for message in (history, traced))


@pytest.mark.parametrize("size, lanes", [(1, 2_000_000), (100, 100_000)])
@pytest.mark.slow
def test_the_guards_estimate_covers_the_peak(size, lanes):
    code = f"""{PEAK}
from gdjax._engine import limits
limits.check_grid = lambda shape, demand, *_: print(demand.total(shape[0], shape[0]))
def solve(lanes):
    gdjax.sweep(lambda x: x @ x, np.ones({size}), learning_rate=np.linspace(1e-3, 0.6, lanes), max_steps=60).checkpoint
solve(20_000)
before = peak()
solve({lanes})
print(peak() - before)"""
    *_, estimate, used = map(int, run_python("-c", code).split())
    assert estimate / 3 < used < estimate


@pytest.mark.parametrize(
    "call",
    [
        "lambda w, d: jnp.sum((w - d[:4]) ** 2), np.zeros(4), args=gdjax.over(np.ones((3, 10**6), 'f4'))",
        "lambda w, rows: jnp.mean(jnp.tanh(w * rows[:, :, None] * rows[:, None])), 1, record=True, "
        "args=gdjax.minibatches(np.ones((10_007, 128), 'f4'), 8, jax.random.key(0))",
    ],
    ids=["swept data", "minibatches"],
)
def test_a_few_megabytes_of_data_do_not_take_a_gigabyte(call):
    code = f"{PEAK}gdjax.sweep({call}, learning_rate=[0.1], max_steps=2)\nprint(peak())"
    assert int(run_python("-c", code)) < 6e8


@pytest.mark.parametrize(
    "membership, files",
    [
        ("0::/job/step", {"job/memory.max": "1000", "job/step/memory.max": "max", "job/step/cpu.max": "50000 100000"}),
        (
            "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            {
                "memory/memory.limit_in_bytes": "1000",
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_a_containers_limits_count(monkeypatch, tmp_path, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "_cgroup_limits", limits._cgroup_limits.__wrapped__)
    assert (limits.host_bytes(), limits.cores()) == (1000, 1)


@pytest.mark.parametrize("memory", [{"MEM_PER_NODE": "6"}, {"MEM_PER_CPU": "2", "CPUS_ON_NODE": "3"}])
def test_slurms_limits_count(monkeypatch, memory):
    for name, value in (memory | {"CPUS_PER_TASK": "1"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (limits.host_bytes(), limits.cores()) == (6 * 2**20, 1)
