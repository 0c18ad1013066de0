"""How many steps to take before the host looks again. No result depends on it, only the time."""

import math

from gdjax.engine.team import Team
from gdjax.trees import byte_count

_CALL_SECONDS = 0.25  # The longest that Ctrl-C should wait for a device.
_STRETCH_SECONDS = 0.5  # Between two looks of the progress bar and the callback.
_LOOK_SECONDS = 1e-3  # What a look costs, besides the bytes that it moves.
_BYTE_SECONDS = 1e-9
_OPERATION_SECONDS = 1e-9  # A cautious guess for the first stretch.


class Pacer:
    def __init__(self, team: Team) -> None:
        self.team = team
        operations = team.profile.work * team.plan.width / (8 if team.plan.elementwise else 1)
        self.pace = math.inf if team.profile.has_loop else operations * _OPERATION_SECONDS  # Of one tile's step.
        self._last: tuple[int, int] | None = None  # The step and the live lanes at the last look.

    def stretch(self, now: int, lanes: int) -> int:
        team, plan = self.team, self.team.plan
        tiles = math.ceil(lanes / plan.width / (team.machine.workers * team.machine.processes))  # For each worker.
        look = _LOOK_SECONDS + _BYTE_SECONDS * lanes * byte_count(team.lane_state)
        look_steps = look / (self.pace * tiles)
        limits = [
            _CALL_SECONDS / (self.pace * min(tiles, plan.tiles)),
            max(_STRETCH_SECONDS / (self.pace * tiles), 10 * look_steps),
            1024 if self._last is None else max(16 * (now - self._last[0]), now),
        ]
        if plan.width > 1 and (tiles > 1 or plan.shrinks):
            limits.append(self._until_waste_outweighs_a_look(now, lanes, look_steps))
        if recorder := team.problem.recorder:
            limits.append(plan.rows * recorder.every - now % recorder.every)
        self._last = now, lanes
        return max(int(min(limits)), 1)

    def _until_waste_outweighs_a_look(self, now: int, lanes: int, look_steps: float) -> float:
        """Lanes that end keep their places until the next look, which wastes about `hazard * length**2 / 2` steps."""
        if self._last is None or self._last[0] == now:
            return max(3 * look_steps, 16)
        then, lanes_then = self._last
        hazard = max(math.log(lanes_then / lanes), 0.01) / (now - then)
        return max(min(math.sqrt(2 * look_steps / hazard), max(2 * now, 8 * look_steps)), now / 4, 16)
