"""The host's loop: advance all live lanes by a stretch, drop those that ended, and look up."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from gdjax.call import Call
from gdjax.engine import limits
from gdjax.engine.machine import Machine
from gdjax.engine.monitor import Monitor
from gdjax.engine.pacing import Pacer
from gdjax.engine.team import Batch, Done, Team, scatter
from gdjax.history import Log, Scroll
from gdjax.prune import Halving
from gdjax.report import Report
from gdjax.status import Cause
from gdjax.trees import Array, byte_count

_REPORT_BYTES = 64  # Of each lane, besides its last point.


class Run:
    """One call's lanes, and the threads that work on them. Use it in a `with` block."""

    def __init__(self, call: Call, machine: Machine, monitor: Monitor) -> None:
        self.call, self.machine, self.monitor = call, machine, monitor
        self.teams = [Team(call, index, machine) for index in range(len(call.problems))]
        lane_bytes = max(byte_count((team.lane_state, team.lane_state.here)) for team in self.teams) + _REPORT_BYTES
        limits.check_grid(call.grid.shape, call.grid.size * lane_bytes)
        problem = call.problems[0]
        if problem.recorder and problem.rule is None:  # With a rule, the budget says nothing of the steps to come.
            rows = call.grid.size * (call.max_steps // problem.recorder.every + 2)
            limits.check_history(rows * (self.teams[0].profile.row_bytes + 8))
        for team in self.teams:
            team.allocate()
        self.scroll = Scroll()
        self._pool = ThreadPoolExecutor(machine.workers, "gdjax")
        self._pacers = {team: Pacer(team) for team in self.teams}

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def begin(self) -> None:
        for team in self.teams:
            self._absorb(team, self.everywhere(team, Batch.begin, np.arange(team.size)))

    def descend(self, prune: Halving | None, snapshot: Callable[[], Any]) -> Cause:
        """Run to the end. Returns what ended the lanes that were still running."""
        while True:
            live = [np.flatnonzero(team.state.running) for team in self.teams]
            steps = [team.state.here.step[members] for team, members in zip(self.teams, live, strict=True)]
            ahead = np.concatenate(steps)
            now = int(ahead.min(initial=self.call.max_steps))
            if now == self.call.max_steps:
                return Cause.BUDGET
            if cause := max(self.machine.gather(self.monitor.cause() or self._history_is_full())):
                return cause
            if prune and prune.next_cut(now - 1) == now and self._cut(prune, now):
                continue
            # Lanes are ahead only after an interruption. The others catch up, so that all share one clock.
            until = int(ahead[ahead > now].min(initial=self.call.max_steps))
            until = min(until, now + self._stretch(now, live), prune.next_cut(now) if prune else until)
            for team, members, at in zip(self.teams, live, steps, strict=True):
                self._absorb(team, self.everywhere(team, Batch.advance, members[at == now], now, until))
            self.monitor.look(until, self.teams, snapshot)

    def report(self) -> Report:
        """Of all lanes, in the grid's order."""
        whole = None
        for team in self.teams:
            for done in self.everywhere(team, Batch.finish, np.arange(team.size)):
                if whole is None:
                    whole = jax.tree.map(lambda a: np.empty((self.call.grid.size, *a.shape[1:]), a.dtype), done.output)
                scatter(whole, team.lanes[done.members], done.output)
        assert whole is not None
        return whole

    def log(self, report: Report) -> Log | None:
        return None if report.end is None else Log(*self.scroll.contents(), report.end)

    def everywhere(self, team: Team, work: Callable[..., Done], members: Array, *args: Any) -> Iterable[Done]:
        """Run a stage on `members`, across threads, devices and processes."""
        machine = self.machine
        if machine.processes == 1:
            return self._here(team, work, members, *args)
        mine = np.sort(np.random.default_rng(0).permutation(members)[machine.rank :: machine.processes])
        return [done for share in machine.gather(list(self._here(team, work, mine, *args))) for done in share]

    def _here(self, team: Team, work: Callable[..., Done], members: Array, *args: Any) -> Iterator[Done]:
        """This process's share. Batches that find no memory on the device are tried again, narrower."""

        def attempt(batch: Batch) -> Done | None:
            return None if work is Batch.advance and self.monitor.cause() else work(batch, *args)

        finished = [members[:0]]
        try:
            batches = team.batches(members)
            for done in filter(None, (map if len(batches) == 1 else self._pool.map)(attempt, batches)):
                finished.append(done.members)
                yield done
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) or not team.narrow():
                raise
            yield from self._here(team, work, np.setdiff1d(members, np.concatenate(finished)), *args)

    def _absorb(self, team: Team, results: Iterable[Done]) -> None:
        paces = []
        for done in results:
            scatter(team.state, done.members, done.output)
            paces.append(done.pace)
            if done.rows:
                self.scroll.append(*done.rows)
        if any(paces):
            self._pacers[team].pace = max(paces)

    def _stretch(self, now: int, live: list[Array]) -> int:
        """The shortest that any team in any process asks for."""
        busy = [(team, len(members)) for team, members in zip(self.teams, live, strict=True) if len(members)]
        return min(self.machine.gather(min(self._pacers[team].stretch(now, count) for team, count in busy)))

    def _cut(self, prune: Halving, now: int) -> bool:
        """Prune, unless that was done at this step before an interruption. Returns whether any lane ended."""
        for team in self.teams:
            step = team.state.here.step
            if np.any((step > now) | ((step == now) & (team.state.cause == Cause.PRUNED))):
                return False
        live = [(team, np.flatnonzero(team.state.running)) for team in self.teams]
        losses = np.empty(self.call.grid.size)
        for team, members in live:
            losses[team.lanes[members]] = (team.state.kept or team.state.here).loss[members]
            if (objective := team.problem.objective).whole_loss:  # The state has only a batch's loss.
                for done in self.everywhere(team, Batch.finish, members):
                    losses[team.lanes[done.members]] = objective.sign * done.output.loss
        lanes = np.sort(np.concatenate([team.lanes[members] for team, members in live]))
        losers = lanes[prune.losers(losses[lanes])]
        for team in self.teams:
            team.state.cause[np.isin(team.lanes, losers)] = Cause.PRUNED
        return len(losers) > 0

    def _history_is_full(self) -> Cause:
        return Cause.MEMORY if self.scroll.bytes > limits.history_bytes() else Cause.RUNNING
