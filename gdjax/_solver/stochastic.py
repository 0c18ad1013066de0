"""Descent on minibatches or on a stream. A step sees one batch, and the rule sees the data at the end of an epoch."""

import math
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._solver import report
from gdjax._solver.history import History
from gdjax._solver.objective import Evaluation, Place
from gdjax._solver.problem import Problem
from gdjax._solver.recorder import Logs
from gdjax._solver.run import Layer, Run, State
from gdjax._solver.solver import Answer, Cadence, Seen, Solver
from gdjax._solver.status import Cause
from gdjax._tracing.norms import all_finite, norm, plain_norm
from gdjax._tracing.trees import Leaves, node, select, static, widened

_FEWEST_STEPS = 32  # Where no rule needs them, shorter epochs are taken several at a time.
_LARGEST_FALLBACK = 2**20  # A model with more parameters holds no copy of them to fall back on.


class _Memory(NamedTuple):
    previous_step: Array
    row_means: Array | None  # The mean loss and gradient norm of the batches since the last row, if rows show that.
    # The last epoch's point, to return if the later ones are not finite on the whole data.
    fallback_params: Leaves | None
    fallback_model_state: Leaves | None
    fallback_step: Array | None

    @property
    def fallback(self) -> list[Place]:
        place = self.fallback_params, self.fallback_model_state, self.fallback_step
        return [] if self.fallback_step is None else [cast(Place, place)]


@node
class Stochastic(Solver):
    """It evaluates a batch first, and then moves. So its state holds no gradient, and the loss of the last batch."""

    problem: Problem
    judges_epochs: bool = static()  # Whether each epoch ends with a pass over the data, for the rule or `keep_best`.

    @property
    def cadence(self) -> Cadence:
        objective, recorder = self.problem.objective, self.problem.recorder
        return Cadence(
            sync_period=math.gcd(self._period, self._row_period),
            has_quick_rows=self._has_quick_rows,
            needs_clock=True,
            batches=objective.pass_length or 1,
            judges_epochs=self.judges_epochs,
            passes=self.judges_epochs + (objective.epoch / recorder.every if recorder and recorder.whole_data else 0),
        )

    def init(self, x0: Leaves) -> tuple[State, Seen]:
        """Unless something needs it, there is no pass over the data. A bad start then shows in the first epoch."""
        objective, recorder = self.problem.objective, self.problem.recorder
        point = (objective.evaluate_whole if self._passes else objective.blank)(*objective.first_place(x0))
        run = (self.problem.start if self._passes else self.problem.start_unseen)(point, x0)
        run = replace(run, point=point._replace(grad=[], aux=[], next_state=[]))
        # No batch has led to the first row. It is unknown until the first step, whose batch it then shows.
        means = jnp.full(2, jnp.nan, widened(point.loss.dtype)) if recorder and not recorder.whole_data else None
        is_small = sum(leaf.size for leaf in point.params) <= _LARGEST_FALLBACK
        memory = _Memory(point.step, means, *(point.place if is_small else (None, None, None)))
        return Layer(run, memory), Seen(row=self._row(point, means, run.logs, True), is_row=jnp.bool_(True))

    def step(self, state: State) -> tuple[State, Seen]:
        problem, run, memory = self.problem, state.run, _memory(state)
        batch = problem.objective.evaluate(*problem.trained(run))
        params, _, opt_state, logs = problem.move(run, batch)
        # Reading every gradient would cost a tenth of a network's step. One that is not finite shows in the next loss.
        is_finite, is_first = jnp.isfinite(problem.unmended(batch).loss), batch.step == problem.objective.start
        run = replace(
            run,
            point=Evaluation(
                batch.step + is_finite.astype(jnp.int32), params, batch.loss, [], [], batch.next_state, []
            ),
            opt_state=opt_state,
            logs=logs,
            previous=select(is_finite, run.point.params, run.previous),
            previous_state=select(is_finite, batch.model_state, run.previous_state),
            start_loss=jnp.where(is_first, batch.loss, run.start_loss),
        )
        memory = memory._replace(previous_step=jnp.where(is_finite, batch.step, memory.previous_step))
        if problem.recorder and (means := memory.row_means) is not None:
            view, earlier = problem.view(batch), batch.step % problem.recorder.every
            if problem.objective.first_step is not None:
                earlier = jnp.minimum(earlier, batch.step - problem.objective.first_step)
            earlier, grad_norm = earlier.astype(means.dtype), plain_norm(view.grad)
            new = jnp.stack([view.loss.astype(means.dtype), grad_norm.astype(means.dtype)])
            memory = memory._replace(row_means=jnp.where(earlier == 0, new, means + (new - means) / (earlier + 1)))
            run = replace(run, start_grad_norm=jnp.where(is_first, grad_norm, run.start_grad_norm))
        return Layer(run.ended_if(~is_finite, Cause.NON_FINITE), memory), Seen()

    def steps_to_sync(self, now: Array) -> Array:
        steps, period = self._period - now % self._period, self._row_period
        return jnp.minimum(steps, period - now % period) if period else steps

    def sync(self, state: State, now: Array, has_arrived: Array) -> tuple[State, Seen]:
        problem, objective, run, memory = self.problem, self.problem.objective, state.run, _memory(state)
        is_row = jnp.bool_(False) if problem.recorder is None else now % problem.recorder.every == 0
        is_end, is_active = now % self._period == 0, has_arrived & run.running
        place = run.point.params, run.point.model_state, now
        point = objective.blank(*place)
        if self._passes:
            is_passed = (is_row & self._has_whole_rows) | (is_end & self.judges_epochs)
            point = lax.cond(is_passed, objective.evaluate_whole, objective.blank, *place)
            is_safe = is_active & is_passed & problem.is_sound(point)
        else:
            is_safe = is_active & is_end & all_finite(point.params)
        has_metrics = is_row if problem.recorder is None else problem.recorder.has_metrics_at(now)
        seen = Seen(row=self._row(point, memory.row_means, run.logs, has_metrics), is_row=has_arrived & has_metrics)
        if self.judges_epochs:
            run = select(is_active & is_end, self._judged(run, point), run)
            seen = seen._replace(judged=point, is_judged=is_safe & is_end)
        if memory.fallback:
            memory = _Memory(
                memory.previous_step, memory.row_means, *select(is_safe, run.point.place, memory.fallback[0])
            )
        return Layer(run, memory), seen._replace(is_milestone=has_arrived & is_end)

    def row(self, state: State, wants_metrics: Array | bool) -> History | None:
        run = state.run
        return self._row(run.point, _memory(state).row_means, run.logs, wants_metrics)

    def whole_point(self, state: State) -> Evaluation:
        return self.problem.objective.evaluate_whole(*state.run.point.place)

    def answer(self, state: State, x0: Leaves, differentiable: bool = False) -> Answer:
        """Batches can stay finite where the whole data is not, so it tries ever earlier points until one is."""
        objective, run = self.problem.objective, state.run
        candidates = [
            run.point.place,
            (run.previous, run.previous_state, _memory(state).previous_step),
            *_memory(state).fallback,
            objective.first_place(x0),
        ]
        found, last, start_loss = self._first_finite(run, candidates)
        start, is_valid = len(candidates) - 1, run.cause != Cause.BAD_START.value
        run = replace(run, start_loss=start_loss).ended_if(is_valid & (found > 0), Cause.NON_FINITE)
        run = run.ended_if(is_valid & (found > start), Cause.BAD_GRADIENT)
        run = run.ended_if(is_valid & (found > start) & ~jnp.isfinite(last.loss), Cause.BAD_LOSS)
        if differentiable:
            last = objective.evaluate_whole(*_choose(jnp.minimum(found, start), candidates))
        answer = report.answer_at(self.problem, run, last)
        return answer._replace(evidence=answer.evidence._replace(batches=jnp.int32(objective.pass_length)))

    @property
    def _period(self) -> int:
        """The steps between two milestones."""
        epoch = self.problem.objective.epoch
        return epoch if self.judges_epochs else -(-_FEWEST_STEPS // epoch) * epoch

    @property
    def _has_whole_rows(self) -> bool:
        return self.problem.recorder is not None and self.problem.recorder.whole_data

    @property
    def _passes(self) -> bool:
        """Whether it passes over the data before the end."""
        return self.judges_epochs or self._has_whole_rows

    @property
    def _has_quick_rows(self) -> bool:
        """A sync costs a tenth of a small network's step, and a row that shows the last batch needs none."""
        recorder = self.problem.recorder
        if recorder is None or recorder.every > 1 or recorder.whole_data:
            return False
        return recorder.metrics is None or recorder.metrics_every > 1

    @property
    def _row_period(self) -> int:
        """The steps between two rows that need a sync, or 0 if none does."""
        recorder = self.problem.recorder
        if recorder is None or (self._has_quick_rows and recorder.metrics is None):
            return 0
        return recorder.period(self._has_quick_rows)

    def _row(self, whole: Evaluation, means: Array | None, logs: Logs, wants_metrics: Array | bool) -> History | None:
        if self.problem.recorder is None or means is None:
            return self.problem.row(whole, logs, wants_metrics)
        loss, grad_norm = means[0].astype(whole.loss.dtype), means[1].astype(jax.eval_shape(norm, whole.params).dtype)
        return self.problem.recorder.row(whole.place, loss, grad_norm, logs, wants_metrics)

    def _judged(self, run: Run, whole: Evaluation) -> Run:
        last_step = [new - old for new, old in zip(run.point.params, run.previous, strict=True)]
        stop_state, cause = self.problem.update_rule(run.stop_state, whole, last_step)
        run = replace(run, stop_state=stop_state, cause=cause)
        return run.ended_if(~self.problem.is_sound(whole), Cause.NON_FINITE)

    def _first_finite(self, run: Run, candidates: list[Place]) -> tuple[Array, Evaluation, Array]:
        """The number of the first candidate that is finite, its evaluation, and the loss at the start.

        The start is the last candidate. It is also evaluated if the loss seems to have doubled, since the first batch
        may have been lucky.
        """
        objective, start = self.problem.objective, len(candidates) - 1

        def attempt(carry: tuple[Array, Array, Evaluation, Array]) -> tuple[Array, Array, Evaluation, Array]:
            index, found, last, start_loss = carry
            tried = lax.stop_gradient(objective.evaluate_whole(*lax.stop_gradient(_choose(index, candidates))))
            is_wanted = found > start
            found = jnp.where(is_wanted & self.problem.is_sound(tried), index, found)
            last, start_loss = (
                select(is_wanted, tried, last),
                jnp.where(tried.step == objective.start, tried.loss, start_loss),
            )
            needs_start = (
                (index < start) & (last.step > objective.start) & (last.loss > start_loss + jnp.abs(start_loss))
            )
            index = jnp.where(found > start, index + 1, jnp.where(needs_start, start, start + 1))
            return index, found, last, start_loss

        # A run that ended at a batch that is not finite has taken that step too, so its current point is spoilt.
        first = (run.cause == Cause.NON_FINITE.value).astype(jnp.int32)
        nothing = objective.blank(*candidates[0])._replace(grad=run.point.params)  # Only its shapes matter.
        carry = lax.stop_gradient((first, jnp.int32(start + 1), nothing, run.start_loss))
        return lax.while_loop(lambda carry: carry[0] <= start, attempt, carry)[1:]


def _memory(state: State) -> _Memory:
    return cast(Layer[_Memory], state).memory


def _choose(index: Array, candidates: list[Place]) -> Place:
    return jax.tree.map(lambda *leaves: lax.select_n(index, *leaves), *candidates)
