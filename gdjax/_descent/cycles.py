"""The search for cycles. A run whose whole state repeats exactly will never get anywhere else."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._descent.kernel import State
from gdjax._descent.run import Run
from gdjax._descent.status import Cause
from gdjax._tracing.norms import total
from gdjax._tracing.trees import Leaves


def snapshot(state: State) -> Leaves:
    """All that decides the run's future."""
    return jax.tree.leaves((state.point.params, state.opt_state, state.stop_state))


def steps_to_search(step: Array) -> Array:
    """Searches come every 32 steps, and later 16 times per doubling. Each finds the cycles that divide its period."""
    period = 1 << jnp.maximum(27 - lax.clz(step), 5)
    return period - (step & (period - 1))


def detect_cycle(run: Run, cause: Cause) -> Run:
    assert run.cycle_snapshot is not None
    current = snapshot(run.state)
    changes = total((a != b).astype(jnp.float32) for a, b in zip(current, run.cycle_snapshot, strict=True))
    return run._replace(cycle_snapshot=current).ended_if(changes == 0, cause)
