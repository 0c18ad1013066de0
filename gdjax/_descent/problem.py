"""Everything about a run that stays the same from step to step."""

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

from gdjax._descent import rules
from gdjax._descent.criteria import AtMinimum, EarlyStopping, Reviewed
from gdjax._descent.history import Recorder
from gdjax._descent.objective import Evaluation, Objective
from gdjax._descent.optimizers import Optimizer
from gdjax._descent.rules import Point, Rule
from gdjax._descent.status import Cause
from gdjax._tracing.norms import norm
from gdjax._tracing.trees import Leaves, node, static


@node
class Problem:
    objective: Objective
    optimizer: Optimizer
    rule: Rule | None
    recorder: Recorder | None
    keep_best: bool = static()

    @property
    def has_minibatches(self) -> bool:
        """Whether a step sees only a batch, of minibatches or of a loader."""
        return self.objective.whole_data is not None or self.objective.window is not None

    @property
    def is_monitored(self) -> bool:
        return self.recorder is not None and self.recorder.monitor is not None

    @property
    def keeps_best_loss(self) -> bool:
        return self.keep_best and not self.is_monitored

    @property
    def has_whole_rows(self) -> bool:
        return self.recorder is not None and self.recorder.whole_data

    @property
    def has_batch_rows(self) -> bool:
        """Whether a row shows the mean of the batches since the last one."""
        return self.recorder is not None and not self.recorder.whole_data

    @property
    def judges(self) -> list[Rule]:
        """The parts of the rule that read the loss or its gradient."""
        return [rule for rule, _ in rules.parts(self.rule) if not isinstance(rule, EarlyStopping)]

    @property
    def can_cycle(self) -> bool:
        """Whether a state that repeats proves a stall, which it does only if nothing depends on the step number."""
        reads_step = self.objective.streams or self.optimizer.traits.reads_step or rules.reads_step(self.rule)
        return self.rule is not None and not reads_step and not self.objective.initial_state

    @property
    def needs_clock(self) -> bool:
        """Whether runs that step together gain from being at the same step."""
        return bool(self.objective.streams or self.optimizer.traits.reads_step or self.recorder)

    @property
    def is_reviewed(self) -> bool:
        """Whether a run may pause for the costly check."""
        return any(isinstance(rule, Reviewed) for rule, _ in rules.parts(self.rule))

    @property
    def seeks_minimum(self) -> bool:
        """Whether a run that has settled gets a review, even if its rule has not asked for one."""
        return any(isinstance(rule, AtMinimum) for rule, _ in rules.parts(self.rule))

    @property
    def is_lazy(self) -> bool:
        """Whether the rule sees the whole data only in reviews."""
        return self.has_minibatches and self.seeks_minimum and len(self.judges) == 1 and not self.keeps_best_loss

    def unmended(self, point: Evaluation) -> Evaluation:
        """`point` without the values that are not finite and that the optimizer may mend."""
        return self.optimizer.traits.tolerance.unmended(point, self.objective.is_noisy)

    def is_sound(self, point: Evaluation) -> Array:
        """Whether the run can go on from `point`."""
        return self.unmended(point).is_finite

    def apply_updates(self, params: Leaves, updates: Leaves) -> Leaves:
        # As in optax, an update of a wider type is added in that type, and only the sum is rounded.
        pairs = zip(params, updates, strict=True)
        return self.objective.project([(x.astype(update.dtype) + update).astype(x.dtype) for x, update in pairs])

    def view(self, point: Evaluation, updates: Leaves | None = None) -> Point:
        """`point` as rules see it, after a step by `updates`."""
        sign = self.objective.sign
        loss, grad = jax.tree.map(lambda x: x if sign > 0 else -x, (point.loss, self.objective.free_gradient(point)))
        update_norm = None
        if self.optimizer.traits.may_pause:
            update_norm = norm(updates or [jnp.zeros((), x.dtype) for x in point.params])
        view = Point(point.step, point.params, loss, grad, point.aux, point.model_state, update_norm, None, sign)
        return lax.stop_gradient(view)

    def start_rule(self, point: Evaluation) -> tuple[ArrayTree, Array]:
        """The rule's first state, and its verdict on the start."""
        view = self.view(point)
        stop_state = () if self.rule is None else self.rule.init(view)
        return stop_state, self.verdict(stop_state, view)

    def update_rule(self, stop_state: ArrayTree, point: Evaluation, updates: Leaves) -> tuple[ArrayTree, Array]:
        view = self.view(point, updates)
        stop_state = () if self.rule is None else self.rule.update(stop_state, view)
        return stop_state, self.verdict(stop_state, view)

    def verdict(self, stop_state: ArrayTree, view: Point) -> Array:
        return jnp.int32(Cause.RUNNING) if self.rule is None else self.rule.check(stop_state, view).verdict
