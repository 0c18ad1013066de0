"""`keep_best` and early stopping: solvers that watch the loss, or the monitored metric."""

from dataclasses import replace
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from gdjax._solver.objective import Evaluation, Place
from gdjax._solver.recorder import Logs
from gdjax._solver.run import Layer, State
from gdjax._solver.solver import Answer, Seen, Solver, Wrapper
from gdjax._solver.status import Cause
from gdjax._tracing.trees import Leaves, node, select

_TIE = 64  # Losses within this many roundings count as equal.


class _Best(NamedTuple):
    best_params: Leaves
    best_model_state: Leaves
    best_step: Array
    best_loss: Array
    best_score: Array | None  # The monitored metric there, signed so that lower is better.

    @classmethod
    def of(cls, point: Evaluation, score: Array | None = None) -> "_Best":
        return cls(*point.place, point.loss, score)

    @property
    def place(self) -> Place:
        return self.best_params, self.best_model_state, self.best_step


class _KeepsBest(Wrapper[_Best]):
    def progress(self, state: State) -> Array:
        return self.layer(state).memory.best_loss

    def _evaluated(self, best: _Best, answer: Answer) -> Answer:
        """The answer at the best point."""

        def at_best() -> Answer:
            point = self.problem.objective.evaluate_whole(*best.place)
            logs = cast(Logs, answer.row and answer.row.logs)  # Only the last row's are ever shown.
            return answer._replace(point=point, row=self.problem.row(point, logs))

        return lax.cond(best.best_step == answer.last.step, lambda: answer, at_best)

    def _loses_verdict(self, state: State, at_best: Answer) -> Array:
        verdict = self.problem.verdict(state.run.stop_state, self.problem.view(at_best.point))
        return (at_best.cause == Cause.RULE_CONVERGED.value) & (verdict != Cause.RULE_CONVERGED.value)

    def _better_of(self, answer: Answer, at_best: Answer, is_better: Array, loses_verdict: Array) -> Answer:
        """The best point is called converged only if the rule holds there too."""
        at_best = at_best._replace(cause=jnp.where(loses_verdict, Cause.KEPT_EARLIER.value, answer.cause))
        return select(is_better & (at_best.point.step != answer.last.step), at_best, answer)


@node
class BestByLoss(_KeepsBest):
    inner: Solver

    def start(self, state: State) -> _Best:
        return _Best.of(state.run.point)

    def see(self, state: Layer[_Best], seen: Seen) -> Layer[_Best]:
        if seen.judged is None or seen.is_judged is None:
            return state
        is_better = seen.is_judged & (seen.judged.loss <= state.memory.best_loss)
        return replace(state, memory=select(is_better, _Best.of(seen.judged), state.memory))

    def answer(self, state: State, x0: Leaves, differentiable: bool = False) -> Answer:
        answer, best = Wrapper.answer(self, state, x0, differentiable), self.layer(state).memory
        at_best = self._evaluated(best, answer)
        if not self.problem.objective.window:  # A second evaluation may round differently, but one item may be lucky.
            at_best = at_best._replace(point=at_best.point._replace(loss=best.best_loss))
        loss, loses_verdict = at_best.point.loss, self._loses_verdict(state, at_best)
        margin = _TIE * float(jnp.finfo(loss.dtype).eps) * jnp.abs(loss)
        if answer.evidence.gain is not None:  # A point no lower than the bottom of the bowl is the same minimum.
            margin += 2 * answer.evidence.gain.astype(margin.dtype)
        is_better = loss + jnp.where(loses_verdict, margin, 0) < answer.last.loss
        return self._better_of(answer, at_best, is_better, loses_verdict)

    def refreshed(self, state: State) -> State:
        layer = self.layer(Wrapper.refreshed(self, state))
        loss = self.problem.objective.evaluate_whole(*layer.memory.place).loss
        return replace(layer, memory=layer.memory._replace(best_loss=loss))


@node
class BestByMetric(_KeepsBest):
    inner: Solver

    def start(self, state: State) -> _Best:
        return _Best.of(state.run.point, jnp.array(jnp.inf, float))

    def see(self, state: Layer[_Best], seen: Seen) -> Layer[_Best]:
        if (scored := _score(self, state, seen)) is None:
            return state
        score, is_new = scored
        assert state.memory.best_score is not None
        is_better = is_new & (score < state.memory.best_score)
        return replace(state, memory=select(is_better, _Best.of(state.run.point, score), state.memory))

    def answer(self, state: State, x0: Leaves, differentiable: bool = False) -> Answer:
        answer, best = Wrapper.answer(self, state, x0, differentiable), self.layer(state).memory
        assert self.problem.recorder and answer.last_row and best.best_score is not None
        is_better = best.best_score < self.problem.recorder.score(answer.last_row.metrics)
        at_best = self._evaluated(best, answer)
        return self._better_of(answer, at_best, is_better, self._loses_verdict(state, at_best))


class _Nothing(NamedTuple):
    pass


@node
class StopsEarly(Wrapper[_Nothing]):
    """It shows each evaluation of the monitored metric to the rule, which keeps the count."""

    inner: Solver

    def start(self, state: State) -> _Nothing:
        return _Nothing()

    def see(self, state: Layer[_Nothing], seen: Seen) -> Layer[_Nothing]:
        if (scored := _score(self, state, seen)) is None or self.problem.rule is None:
            return state
        score, is_new = scored
        stop_state, ends = self.problem.rule.observe(state.run.stop_state, score)
        observed = state.with_run(replace(state.run, stop_state=stop_state)).ended_if(ends, Cause.RULE_STOPPED)
        return select(is_new, observed, state)


def _score(solver: Solver, state: State, seen: Seen) -> tuple[Array, Array] | None:
    """The monitored metric, and whether it is new. A run that waits for a review may go on, so it misses none."""
    if seen.row is None or seen.is_row is None or solver.problem.recorder is None:
        return None
    return solver.problem.recorder.score(seen.row.metrics), seen.is_row & (state.running | state.is_pending)
