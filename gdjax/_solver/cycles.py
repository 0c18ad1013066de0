"""The search for cycles. A run whose whole state repeats exactly will never get anywhere else."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gdjax._solver.run import Layer, State
from gdjax._solver.solver import Seen, Solver, Wrapper
from gdjax._solver.status import Cause
from gdjax._tracing.norms import total
from gdjax._tracing.trees import Leaves, node, select, static


class _Snapshot(NamedTuple):
    cycle: Leaves  # All that decides the run's future, at the last milestone.


@node
class FindsCycles(Wrapper[_Snapshot]):
    """Each milestone finds the cycles whose length divides the steps since the last one."""

    inner: Solver
    cause: Cause = static()  # What a run that is caught gets.

    def start(self, state: State) -> _Snapshot:
        run = state.run
        return _Snapshot(jax.tree.leaves((run.point.params, run.opt_state, run.stop_state)))

    def see(self, state: Layer[_Snapshot], seen: Seen) -> Layer[_Snapshot]:
        if seen.is_milestone is None:
            return state
        now = self.start(state)
        changes = total((a != b).astype(jnp.float32) for a, b in zip(now.cycle, state.memory.cycle, strict=True))
        searched = replace(state, memory=now).ended_if(changes == 0, self.cause)
        return select(seen.is_milestone & state.running, searched, state)
