"""Everything about a run that stays the same from step to step, and the one step that every solver takes."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._solver.history import History
from gdjax._solver.objective import Evaluation, Objective
from gdjax._solver.optimizers import Optimizer
from gdjax._solver.recorder import Recorder
from gdjax._solver.rules import Point, Rule
from gdjax._solver.run import Run
from gdjax._solver.status import Cause
from gdjax._tracing.norms import all_finite, norm
from gdjax._tracing.trees import Leaves, cast_like, node, widened
from gdjax._tracing.types import ArrayTree


@node
class Problem:
    objective: Objective
    optimizer: Optimizer
    rule: Rule | None
    recorder: Recorder | None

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
        return Run(
            point,
            opt_state=self.optimizer.init(point.params),
            stop_state=() if self.rule is None else self.rule.init(view),
            cause=jnp.int32(Cause.RUNNING),
            previous=point.params,
            previous_state=point.model_state,
            start_loss=point.loss,
            start_grad_norm=norm(view.grad),
        )

    def _unless_bad_start(self, run: Run, x0: Leaves) -> Run:
        given = x0 if self.objective.projection is None else (x0, run.point.params)
        return run.ended_if(~all_finite(given), Cause.BAD_START)

    def move(self, point: Evaluation, opt_state: Leaves) -> tuple[Leaves, Leaves, Leaves]:
        """One step from `point`: the new parameters, the updates that led there, and the optimizer's new state."""
        updates, opt_state = self.optimizer.update(self.objective, point, opt_state)
        return self.apply_updates(point.params, updates), updates, opt_state

    def apply_updates(self, params: Leaves, updates: Leaves) -> Leaves:
        return self.objective.project(list(map(_added, params, updates)))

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

    def row(self, point: Evaluation, is_wanted: Array | None = None) -> History | None:
        """A row of the history. The metrics are computed only if the row `is_wanted`."""
        if self.recorder is None:
            return None
        view = self.view(point)
        return self.recorder.row(point.place, view.loss, norm(view.grad), is_wanted)


def _added(x: Array, update: Array) -> Array:
    """As in optax, an update of a wider type is added in that type, and only the sum is rounded."""
    total = x.astype(widened(update.dtype)) + update.astype(widened(update.dtype))
    if (
        widened(x.dtype) != x.dtype
    ):  # XLA may skip a rounding to half precision, and evaluate a point that is never held.
        total = lax.reduce_precision(total, jnp.finfo(total.dtype).nexp, jnp.finfo(x.dtype).nmant)
    return total.astype(x.dtype)
