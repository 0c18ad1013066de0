"""The built-in stopping rules. `gdjax.stop` makes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

from gdjax._descent.rules import Builtin, Check, Point, Rule
from gdjax._descent.status import Status
from gdjax._tracing.norms import norm, norm_within
from gdjax._tracing.trees import node, select, static, widened


@node
class GradNorm(Builtin):
    tol: Array
    rtol: Array | None
    ord: float = static()
    is_default: bool = static()
    name = "grad_norm"

    @property
    def is_lazy(self) -> bool:
        return self.is_default

    def init(self, point: Point) -> ArrayTree:
        if self.rtol is None:
            return None
        start = norm(point.grad, self.ord)
        return self.rtol.astype(start.dtype) * jnp.minimum(start, jnp.finfo(start.dtype).max)

    def check(self, state: ArrayTree, point: Point) -> Check:
        measure = norm(point.grad, self.ord)
        limit = self.tol.astype(measure.dtype) if state is None else self.tol.astype(measure.dtype) + state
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
    start_norm: Array
    last_norm: Array
    factor: Array
    flat_below: Array
    largest_update: Array | None


@node
class SmallChange(Builtin):
    """The rules that watch a change. A small change is convergence only where the gradient is small too."""

    tol: Array
    rtol: Array
    patience: Array

    def reference(self, point: Point) -> ArrayTree:
        """What the next point is compared with."""
        return point.sign * _wide(point.loss)

    def compare(self, reference: ArrayTree, point: Point) -> tuple[Array, Array, ArrayTree]:
        """The change, the size that `rtol` refers to, and the next reference."""
        raise NotImplementedError

    def init(self, point: Point) -> ArrayTree:
        reference = self.reference(point)
        unknown = jnp.full_like(self.compare(reference, point)[0], jnp.nan)
        # After Gill, Murray and Wright: near a minimum, a change of tol goes with a gradient of about tol^(1/3).
        size = norm(point.grad)
        tol = jnp.maximum(self.tol.astype(size.dtype), self.rtol.astype(size.dtype))
        factor = jnp.minimum(jnp.cbrt(jnp.maximum(tol, float(jnp.finfo(point.loss.dtype).eps))), 0.1)
        return _Memory(reference, unknown, unknown, jnp.int32(0), size, size, factor, factor, point.update_norm)

    def update(self, state: ArrayTree, point: Point) -> ArrayTree:
        change, size, reference = self.compare(state.reference, point)
        limit = self.tol.astype(change.dtype) + self.rtol.astype(change.dtype) * size
        quiet_steps = jnp.where(change <= limit, jnp.minimum(state.quiet_steps + 1, self.patience), 0)
        # A steep start excuses a large gradient only while that shrinks so fast that little is left to gain.
        slope = norm(point.grad)
        is_crawling = slope >= (1 - state.factor / 10) * state.last_norm
        loss_scale = jnp.where(is_crawling, jnp.sqrt(jnp.abs(point.loss).astype(slope.dtype)), jnp.inf)
        flat_below = state.factor * jnp.maximum(1, jnp.minimum(state.start_norm, loss_scale))
        if point.update_norm is not None:
            # Steps that are zero or still growing are an optimizer's pause or warm-up, and say nothing yet.
            waiting = ((point.update_norm == 0) | (point.update_norm > state.largest_update)) & (slope > 0)
            quiet_steps = jnp.where(waiting, jnp.minimum(quiet_steps, state.quiet_steps), quiet_steps)
            state = state._replace(largest_update=jnp.maximum(state.largest_update, point.update_norm))
        return state._replace(
            reference=reference,
            change=change,
            limit=limit,
            quiet_steps=quiet_steps,
            last_norm=slope,
            flat_below=flat_below,
        )

    def check(self, state: ArrayTree, point: Point) -> Check:
        status = jnp.where(norm_within(point.grad, state.flat_below), Status.CONVERGED.value, Status.STALLED.value)
        return Check(state.quiet_steps >= self.patience, status, state.change, state.limit)


@node
class LossDelta(SmallChange):
    name = "loss_delta"

    def compare(self, reference: ArrayTree, point: Point) -> tuple[Array, Array, ArrayTree]:
        loss = self.reference(point)
        return jnp.abs(_difference(loss, reference)), jnp.abs(loss), loss


@node
class NoImprovement(SmallChange):
    name = "no_improvement"

    def compare(self, reference: ArrayTree, point: Point) -> tuple[Array, Array, ArrayTree]:
        loss = self.reference(point)
        gain = _difference(reference, loss)
        return gain, jnp.zeros_like(gain), select(gain > self.tol.astype(gain.dtype), loss, reference)


@node
class ParamDelta(SmallChange):
    name = "param_delta"

    def reference(self, point: Point) -> ArrayTree:
        return point.params

    def compare(self, reference: ArrayTree, point: Point) -> tuple[Array, Array, ArrayTree]:
        step = list(map(_difference, point.params, reference))
        return norm(step), norm(point.params), point.params


def _difference(a: Array, b: Array) -> Array:
    """Zero for equal numbers. A bare subtraction may be fused with the product behind one, and see it unrounded."""
    return jnp.where(a == b, 0, a - b)


def _wide(loss: Array) -> Array:
    return loss.astype(widened(loss.dtype))
