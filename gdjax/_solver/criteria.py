"""The built-in stopping rules. `gdjax.stop` makes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._solver.rules import Builtin, Check, Point, Rule
from gdjax._solver.status import Cause, Status
from gdjax._tracing.norms import norm, norm_within
from gdjax._tracing.trees import node, select, static, widened
from gdjax._tracing.types import ArrayTree
from gdjax._verdict.finding import Finding, Tolerances

_SLACK = 1000  # A change rule's run has converged if at most this many of its thresholds are left.


class Reviewed(Builtin):
    """A rule that fires as `PENDING`, and gives its verdict once the point has a finding."""


@node
class AtMinimum(Reviewed):
    """The state is the gradient norm at which to ask for the next review."""

    rtol: Array | None
    name = "at_minimum"

    def init(self, point: Point) -> ArrayTree:
        start = norm(point.grad)
        info = jnp.finfo(start.dtype)
        return jnp.clip(start * self._tolerances(point, start)[0] / 10, info.tiny, info.max)

    def check(self, state: ArrayTree, point: Point) -> Check:
        threshold = cast(Array, state)
        if (finding := point.finding) is None:
            return Check(norm_within(point.grad, threshold) & (threshold > 0), Cause.PENDING)
        tight, loose = self._tolerances(point, threshold)
        limit = jnp.where(finding.is_stuck, loose, tight)
        return Check(finding.error <= limit, Status.CONVERGED, finding.error, limit)

    def revise(self, state: ArrayTree, point: Point) -> ArrayTree:
        """Near a minimum, the gradient shrinks in proportion to the error."""
        threshold, finding = cast(Array, state), cast(Finding, point.finding)
        share = jnp.clip(self._tolerances(point, threshold)[0] / finding.error / 2, 1e-3, 0.5)
        return jnp.minimum(threshold, share * norm(point.grad))

    def _tolerances(self, point: Point, like: Array) -> tuple[Array, Array]:
        default = Tolerances.of(point.params, point.loss)
        tight, loose = (default.tight, default.loose) if self.rtol is None else (self.rtol, self.rtol)
        return jnp.asarray(tight).astype(like.dtype), jnp.asarray(loose).astype(like.dtype)


@node
class GradNorm(Builtin):
    tol: Array
    rtol: Array | None
    ord: float = static()
    name = "grad_norm"

    def init(self, point: Point) -> ArrayTree:
        if self.rtol is None:
            return None
        start = norm(point.grad, self.ord)
        return self.rtol.astype(start.dtype) * jnp.minimum(start, jnp.finfo(start.dtype).max)

    def check(self, state: ArrayTree, point: Point) -> Check:
        measure = norm(point.grad, self.ord)
        limit = self.tol.astype(measure.dtype) + (0 if state is None else cast(Array, state))
        return Check(norm_within(point.grad, limit, self.ord), Status.CONVERGED, measure, limit)


@node
class LossLevel(Builtin):
    level: Array
    side: int = static()

    @property
    def name(self) -> str:
        return "loss_below" if self.side > 0 else "loss_above"

    def check(self, state: ArrayTree, point: Point) -> Check:
        loss = _wide(point.loss)
        level = self.level.astype(loss.dtype)
        if self.side == point.sign:
            return Check(self.side * loss <= self.side * level, Status.CONVERGED, loss, level)
        return Check(self.side * loss < self.side * level, Status.DIVERGED, loss, level)


@dataclass(frozen=True)
class When(Rule):
    predicate: Callable[[Point], Array]
    name = "when"

    def check(self, state: ArrayTree, point: Point) -> Check:
        return Check(self.predicate(point))


class _Memory(NamedTuple):
    reference: ArrayTree
    change: Array
    limit: Array
    quiet_steps: Array
    largest_update: Array | None


@node
class SmallChange(Reviewed):
    """The rules that watch a change. A small change is convergence only near a minimum, and otherwise a stall."""

    tol: Array
    rtol: Array
    patience: Array

    def reference(self, point: Point) -> ArrayTree:
        """What the next point is compared with."""
        return point.sign * _wide(point.loss)

    def compare(self, reference: ArrayTree, point: Point) -> tuple[Array, Array, ArrayTree]:
        """The change, the size that `rtol` refers to, and the next reference."""
        raise NotImplementedError

    def remainder(self, finding: Finding) -> Array:
        """The change that is left until the minimum."""
        return finding.gain

    def init(self, point: Point) -> ArrayTree:
        reference = self.reference(point)
        unknown = jnp.full_like(self.compare(reference, point)[0], jnp.inf)
        return _Memory(reference, unknown, unknown, jnp.int32(0), point.update_norm)

    def update(self, state: ArrayTree, point: Point) -> ArrayTree:
        last = cast(_Memory, state)
        change, size, reference = self.compare(last.reference, point)
        limit = self.tol.astype(change.dtype) + self.rtol.astype(change.dtype) * size
        quiet_steps = jnp.where(change <= limit, jnp.minimum(last.quiet_steps + 1, self.patience), 0)
        if point.update_norm is None or last.largest_update is None:
            return _Memory(reference, change, limit, quiet_steps, None)
        # Steps that are zero or still growing are an optimizer's pause or warm-up, and say nothing yet.
        is_waiting = ((point.update_norm == 0) | (point.update_norm > last.largest_update)) & (norm(point.grad, 1) > 0)
        quiet_steps = jnp.where(is_waiting, jnp.minimum(quiet_steps, last.quiet_steps), quiet_steps)
        return _Memory(reference, change, limit, quiet_steps, jnp.maximum(last.largest_update, point.update_norm))

    def check(self, state: ArrayTree, point: Point) -> Check:
        last, finding = cast(_Memory, state), point.finding
        check = Check(last.quiet_steps >= self.patience, Cause.PENDING, last.change, last.limit)
        if finding is None:
            return check
        # A crawl also shows small changes, so most of the way must lie behind the run.
        left, limit = self.remainder(finding), last.limit.astype(finding.gain.dtype)
        is_near = (left <= limit) | ((left <= _SLACK * limit) & (finding.gain <= finding.progress / 100))
        is_near |= finding.error <= Tolerances.of(point.params, point.loss).loose
        return check._replace(status=jnp.where(finding.is_bowl & is_near, Status.CONVERGED.value, Status.STALLED.value))


@node
class LossDelta(SmallChange):
    name = "loss_delta"

    def compare(self, reference: ArrayTree, point: Point) -> tuple[Array, Array, ArrayTree]:
        loss = cast(Array, self.reference(point))
        return jnp.abs(_difference(loss, cast(Array, reference))), jnp.abs(loss), loss


@node
class NoImprovement(SmallChange):
    name = "no_improvement"

    def compare(self, reference: ArrayTree, point: Point) -> tuple[Array, Array, ArrayTree]:
        loss = cast(Array, self.reference(point))
        gain = _difference(cast(Array, reference), loss)
        return gain, jnp.zeros_like(gain), select(gain > self.tol.astype(gain.dtype), loss, reference)


@node
class EarlyStopping(Builtin):
    """`no_improvement` of the monitored metric. The state is its best value, and the evaluations since then."""

    tol: Array
    patience: Array
    name = "no_improvement"

    def init(self, point: Point) -> ArrayTree:
        return jnp.array(jnp.inf, float), jnp.int32(-1)

    def observe(self, state: ArrayTree, score: Array) -> tuple[ArrayTree, Array]:
        best, count = cast(tuple[Array, Array], state)
        is_better = score < best - self.tol.astype(best.dtype)
        count = jnp.where(is_better, 0, count + 1)
        return (jnp.where(is_better, score, best), count), count >= self.patience

    def check(self, state: ArrayTree, point: Point) -> Check:
        return Check(cast(tuple[Array, Array], state)[1] >= self.patience)


@node
class ParamDelta(SmallChange):
    name = "param_delta"

    def reference(self, point: Point) -> ArrayTree:
        return point.params

    def remainder(self, finding: Finding) -> Array:
        return finding.distance

    def compare(self, reference: ArrayTree, point: Point) -> tuple[Array, Array, ArrayTree]:
        step = jax.tree.map(_difference, point.params, reference)
        return norm(step), norm(point.params), point.params


def _difference(a: Array, b: Array) -> Array:
    """Zero for equal numbers. A bare subtraction may be fused with the product behind one, and see it unrounded."""
    return jnp.where(a == b, 0, a - b)


def _wide(loss: Array) -> Array:
    return loss.astype(widened(loss.dtype))
