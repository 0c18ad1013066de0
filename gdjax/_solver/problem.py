"""Everything about a run that stays the same from step to step, and the one step that every solver takes."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._solver.history import History, unknown
from gdjax._solver.objective import Evaluation, Objective, Place
from gdjax._solver.optimizers import Optimizer, WithEvalParams
from gdjax._solver.recorder import Logs, Recorder
from gdjax._solver.rules import Point, Rule
from gdjax._solver.run import Run
from gdjax._solver.status import Cause
from gdjax._tracing.norms import all_finite, norm
from gdjax._tracing.program import Program
from gdjax._tracing.trees import Leaves, cast_like, node, static, widened
from gdjax._tracing.types import ArrayTree


class Move(NamedTuple):
    params: Leaves
    updates: Leaves
    opt_state: Leaves
    logs: Logs


@node
class Inherited:
    """The optimizer's state that a run takes over from its trunk."""

    packs: dict[int, Array]
    is_kept: Array
    always: tuple[int, ...] = static()  # The packs that count even if the rest is not kept.

    def over(self, fresh: Leaves) -> Leaves:
        state = list(fresh)
        for place, pack in self.packs.items():
            state[place] = jnp.where(
                self.is_kept | (place in self.always), pack.astype(fresh[place].dtype), fresh[place]
            )
        return state


@node
class Problem:
    objective: Objective
    optimizer: Optimizer
    rule: Rule | None
    recorder: Recorder | None
    logger: Program[Logs] | None
    inherited: Inherited | None

    def start(self, point: Evaluation, x0: Leaves) -> Run:
        """The run at `point`, with the rule's verdict on it."""
        view, unmended = self.view(point), self.unmended(point)
        run = self._run_at(point, view)
        run = run.with_cause(self.verdict(run.stop_state, view))
        run = run.ended_if(~all_finite(unmended.grad), Cause.BAD_GRADIENT)
        run = run.ended_if(~all_finite(unmended.loss), Cause.BAD_LOSS)
        return self._unless_bad_start(run, x0)

    def start_unseen(self, blank: Evaluation, x0: Leaves) -> Run:
        """The run at a point that has not been evaluated. One zero of each type stands for its gradient."""
        zeros = [jnp.zeros((), dtype) for dtype in dict.fromkeys(leaf.dtype for leaf in blank.grad)]
        return self._unless_bad_start(self._run_at(blank, replace(self.view(blank), grad=zeros)), x0)

    def _run_at(self, point: Evaluation, view: Point) -> Run:
        opt_state = self.optimizer.init(point.params)
        return Run(
            point,
            opt_state=opt_state if self.inherited is None else self.inherited.over(opt_state),
            stop_state=() if self.rule is None else self.rule.init(view),
            cause=jnp.int32(Cause.RUNNING),
            previous=point.params,
            previous_state=point.model_state,
            start_loss=point.loss,
            start_grad_norm=norm(view.grad),
            logs={} if self.logger is None else unknown(self.logger.outputs),
        )

    def _unless_bad_start(self, run: Run, x0: Leaves) -> Run:
        given = x0 if self.objective.projection is None else (x0, run.point.params)
        return run.ended_if(~all_finite(given), Cause.BAD_START)

    def trained(self, run: Run) -> Place:
        """Where the next gradient is taken. Under `eval_params`, that is not the run's own point."""
        if not isinstance(self.optimizer, WithEvalParams):
            return run.point.place
        return self.optimizer.trained(run.opt_state), run.point.model_state, run.point.step

    def move(self, run: Run, at: Evaluation) -> Move:
        """One step, by the gradient `at` the trained point."""
        updates, opt_state = self.optimizer.update(self.objective, at, run.opt_state)
        params, logs = self.objective.project(list(map(_added, at.params, updates))), {}
        if self.logger is not None:
            logs = self.logger(at._replace(next_state=[]), cast_like(updates, at.params), run.opt_state, opt_state)
        if isinstance(self.optimizer, WithEvalParams):
            params, opt_state = self.optimizer.moved_to(params, opt_state)
        return Move(self.accepted(params, run.point.params), updates, opt_state, lax.stop_gradient(logs))

    def accepted(self, new: Leaves, old: Leaves) -> Leaves:
        """The parameters after a step. A driver may hold a run back here."""
        return new

    def unmended(self, point: Evaluation) -> Evaluation:
        """`point` without the values that are not finite and that the optimizer may mend."""
        return self.optimizer.traits.tolerance.unmended(point, self.objective.is_noisy)

    def is_sound(self, point: Evaluation) -> Array:
        """Whether the run can go on from `point`."""
        return self.unmended(point).is_finite

    def view(self, point: Evaluation, updates: Leaves | None = None) -> Point:
        """`point` as rules see it, after a step by `updates`."""
        sign = self.objective.sign
        loss, grad = jax.tree.map(lambda x: x if sign > 0 else -x, (point.loss, self.objective.free_gradient(point)))
        update_norm = None
        if self.optimizer.traits.may_pause:
            update_norm = norm(updates or [jnp.zeros((), x.dtype) for x in point.params])
        view = Point(point.step, point.params, loss, grad, point.aux, point.model_state, update_norm, None, sign)
        return lax.stop_gradient(view)

    def update_rule(self, stop_state: ArrayTree, point: Evaluation, updates: Leaves) -> tuple[ArrayTree, Array]:
        view = self.view(point, cast_like(updates, point.params))
        stop_state = () if self.rule is None else self.rule.update(stop_state, view)
        return stop_state, self.verdict(stop_state, view)

    def verdict(self, stop_state: ArrayTree, view: Point) -> Array:
        return jnp.int32(Cause.RUNNING) if self.rule is None else self.rule.check(stop_state, view).verdict

    def row(self, point: Evaluation, logs: Logs, wants_metrics: Array | bool = True) -> History | None:
        if self.recorder is None:
            return None
        view = self.view(point)
        return self.recorder.row(point.place, view.loss, norm(view.grad), logs, wants_metrics)


def _added(x: Array, update: Array) -> Array:
    """As in optax, an update of a wider type is added in that type, and only the sum is rounded."""
    total = x.astype(widened(update.dtype)) + update.astype(widened(update.dtype))
    # XLA may skip a rounding to half precision, and evaluate a point that is never held.
    if widened(x.dtype) != x.dtype:
        total = lax.reduce_precision(total, jnp.finfo(total.dtype).nexp, jnp.finfo(x.dtype).nmant)
    return total.astype(x.dtype)
