"""How many steps to take before the host syncs again. No result depends on it, only the time."""

import math

import numpy as np

from gdjax._engine.group import Group

_CALL_SECONDS = 0.25  # Ctrl-C should wait no longer than this for a device.
_CHUNK_SECONDS = 0.5  # The progress bar and the callback should wait no longer than this.
_SYNC_SECONDS = 1.5e-3  # A sync costs about this, besides moving lanes.
_OPERATION_SECONDS = 1e-9  # This cautious guess sizes the first chunk.


class ChunkSizer:
    def __init__(self, group: Group) -> None:
        self.group = group
        self._last: tuple[int, int] | None = None  # The length of the last chunk, and its live lanes.

    def length(self, now: int) -> int:
        group, plan = self.group, self.group.plan
        lanes = sum(int(np.count_nonzero(batch.live)) for batch in group.batches)
        busy = [batch.busy_tiles for batch in group.batches]
        pace, tiles = group.pace or self._guess_pace(), math.ceil(sum(busy) / group.machine.workers)
        sync_seconds = _SYNC_SECONDS + group.seconds_to_move([batch for batch in group.batches if batch.busy_tiles])
        sync_steps = sync_seconds / (pace * tiles)
        limits = [
            _CALL_SECONDS / (pace * max(busy)),
            max(_CHUNK_SECONDS / (pace * tiles), 10 * sync_steps if group.spills else 0),
            1024 if self._last is None else max(16 * self._last[0], now),
        ]
        if group.programs.profile.calls_host:  # A callback that raises takes the whole chunk with it.
            limits.append(now // 4)
        if plan.width > 1 and (tiles > 1 or plan.on_gpu):
            limits.append(self._until_waste_outweighs_a_sync(now, lanes, sync_steps))
        length = max(int(min(limits)) // plan.block, 1) * plan.block  # Part of a block takes as long as all of it.
        if recorder := group.solver.problem.recorder:
            length = min(length, (plan.rows - 1) * recorder.every)
        self._last = length, lanes
        return self._last[0]

    def _guess_pace(self) -> float:
        profile, plan, solver = self.group.programs.profile, self.group.plan, self.group.solver
        if profile.has_loop:
            return math.inf
        passes = solver.cadence.passes  # A pass over the whole data costs as much as an epoch of steps.
        at_once = 1000 if plan.on_gpu else 8 if plan.elementwise else 1
        return (1 + passes) * profile.work * plan.width / at_once * _OPERATION_SECONDS

    def _until_waste_outweighs_a_sync(self, now: int, lanes: int, sync_steps: float) -> float:
        """Lanes that end keep their places until the next sync, which wastes about `hazard * length**2 / 2` steps."""
        if self._last is None:
            return max(3 * sync_steps, 16)
        length, lanes_before = self._last
        hazard = max(math.log(lanes_before / lanes), 0.01) / length
        return max(min(math.sqrt(2 * sync_steps / hazard), max(2 * now, 8 * sync_steps)), now / 4, 16)
