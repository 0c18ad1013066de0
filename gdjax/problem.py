"""What the kernel works on: a `Problem` that stays, and a `State` that changes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gdjax import rules
from gdjax.history import Recorder
from gdjax.norms import norm
from gdjax.objective import Evaluation, Objective
from gdjax.optimizers import Descent, Stepper
from gdjax.rules import Point, Rule
from gdjax.status import Cause
from gdjax.trees import Array, Leaves, Tree, node, static


class State(NamedTuple):
    here: Evaluation
    previous: Leaves  # The parameters one step earlier, to fall back on.
    memory: Leaves  # The optimizer's.
    rule_state: Tree
    cause: Array
    kept: Evaluation | None  # The best point; or, with minibatches, the last that was finite on the whole data.
    anchor: Leaves | None  # The position at the last look for a repeat.
    origin: Any  # The start's loss, gradient norm and first batch's loss.

    @property
    def running(self) -> Array:
        return self.cause == Cause.RUNNING.value

    def without_origin(self) -> "State":
        """What a step needs."""
        return self._replace(origin=None)

    @property
    def position(self) -> Leaves:
        """All that decides the run's future."""
        return jax.tree.leaves((self.here.params, self.memory, self.rule_state))


@node
class Problem:
    objective: Objective
    stepper: Stepper
    rule: Rule | None
    recorder: Recorder | None
    keep_best: bool = static()

    @property
    def can_repeat(self) -> bool:
        """Whether a repeated position proves a stall: only if nothing depends on the step number."""
        scheduled = isinstance(self.stepper, Descent) and self.stepper.may_pause
        return not (self.rule is None or self.objective.is_noisy or scheduled or rules.reads_step(self.rule))

    def on_whole_data(self, here: Evaluation) -> Evaluation:
        objective = self.objective
        return here if objective.whole_loss is None else objective.evaluate(here.params, here.step, whole=True)

    def point(self, here: Evaluation, updates: Leaves) -> Point:
        """`here` as rules see it."""
        sign = self.objective.sign
        loss, grad = jax.tree.map(lambda x: x if sign > 0 else -x, (here.loss, self.objective.free_gradient(here)))
        push = norm(updates) if self.stepper.may_pause else None
        return lax.stop_gradient(Point(here.step, here.params, loss, grad, here.aux, push, sign))

    def verdict(self, rule_state: Tree, point: Point) -> Array:
        return jnp.int32(Cause.RUNNING) if self.rule is None else self.rule.check(rule_state, point).verdict
