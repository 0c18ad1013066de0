"""Several devices, and real processes on the loopback interface."""

import socket

import pytest

from tests.helpers import output_of, run_python, start_python

SWEEP = """
import gdjax, numpy as np
from gdjax._engine.group import Group
advance, work = Group.advance, {}
def counted(group, batch, *clock):
    before = batch.step.sum()
    rows = advance(group, batch, *clock)
    work.setdefault(batch.device.id, []).append(int(batch.step.sum() - before))
    return rows
Group.advance = counted
rates = np.geomspace(1e-3, 0.4, 3000)
exact = np.ceil(np.log(5e-4) / np.log(1 - 2 * rates))
def solve(**options):
    work.clear()
    with jax.enable_x64(True):
        return gdjax.sweep(lambda x: x**2, 1, learning_rate=rates, stop=gdjax.stop.grad_norm(1e-3), **options)
def shares():
    return [sum(steps) / exact.sum() for steps in work.values()]
"""


def test_several_devices_share_a_sorted_grid():
    code = f"""
import jax
jax.config.update("jax_num_cpu_devices", 3)
{SWEEP}
assert np.array_equal(solve(devices=jax.devices("cpu")).steps, exact)
print(*shares())
with jax.default_device(jax.devices("cpu")[2]):
    assert np.array_equal(solve().steps, exact) and list(work) == [2]"""
    shares = list(map(float, run_python("-c", code).split()))
    assert len(shares) == 3 and min(shares) > 0.2


@pytest.mark.slow
def test_two_processes_with_unequal_devices(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = f"""
import pickle, sys, jax, pytest
rank = int(sys.argv[1])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 1 + 2 * rank)
jax.distributed.initialize("{address}", 2, rank, coordinator_bind_address="{address}")
{SWEEP}
gdjax._engine.limits.cores, pickle.loads = lambda: 1, None
runs = solve(record=gdjax.Record(every=100), devices=jax.devices())
assert np.array_equal(runs.steps, exact) and runs[0].history.step[-1] == exact[0]
share = sum(shares())
stopped = solve(callback=lambda _: rank == 1, checkpoint=r"{tmp_path}/runs.npz")
assert np.array_equal(solve(checkpoint=r"{tmp_path}/runs.npz").steps, exact) and not stopped.converged.all()
assert np.sum(solve(prune=gdjax.Halving(1)).steps == 1) == 2000

def one_run(fun=lambda x, c: (x - c) ** 2, args=1.0, **options):
    return gdjax.sweep(fun, 0, args=args, learning_rate=[0.25], stop=None, **{{"max_steps": 2}} | options)
everywhere = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices(), "all"), jax.P())
replicated = jax.make_array_from_callback((), everywhere, lambda _: np.float32(1))
assert one_run(args=replicated, record=True).history.loss.tolist() == [[1, 0.25, 0.0625]]
with pytest.raises(ValueError, match="args differs between processes 0 and 1"):
    one_run(args=float(rank))
with pytest.raises(ValueError, match="args differs between processes 0 and 1"):
    one_run(args=gdjax.stream([1.0, float(rank), 1.0]))
with pytest.raises((RuntimeError, ZeroDivisionError)[rank], match="division"):
    one_run(fun=lambda x, c: x**2 * (1 / (1 - rank)))
with pytest.raises((RuntimeError, ZeroDivisionError)[rank], match="division") as caught:
    one_run(callback=lambda _: not 1 / (1 - rank), max_steps=10**6)
assert 0 < caught.value.result.steps[0] < 10**6
Group.advance = lambda *given: 1 / 0 if rank else advance(*given)
with pytest.raises((RuntimeError, ZeroDivisionError)[rank]):
    solve()
Group.advance = advance
assert one_run().params == 0.75
tuned = gdjax.tune(lambda x: 50 * x**2, 1, stop=None, max_steps=4, checkpoint=r"{tmp_path}/tuned.npz")
assert tuned.best().setting["learning_rate"] == pytest.approx(0.01, rel=0.2)
print(share)"""
    processes = [start_python("-c", code, rank) for rank in range(2)]
    try:
        shares = [float(output_of(process).split()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert shares == pytest.approx([0.25, 0.75], abs=0.03)
