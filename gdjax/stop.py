"""Stopping rules. Combine them with `|` and `&`; in a sweep, any threshold may be an `over`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gdjax import checks
from gdjax.axes import Over
from gdjax.norms import norm, norm_within
from gdjax.rules import Builtin, Check, Point, Rule
from gdjax.status import Status
from gdjax.trees import Array, Tree, node, select, static

__all__ = [
    "Check",
    "Point",
    "Rule",
    "grad_norm",
    "loss_above",
    "loss_below",
    "loss_delta",
    "no_improvement",
    "param_delta",
    "when",
]


def grad_norm(tol: Any, *, rtol: Any = 0, ord: float = 2) -> Rule:
    """Converged when the gradient's norm is at most `tol + rtol * the start's norm`. `ord` is 1, 2 or inf."""
    if ord not in (1, 2, math.inf):
        raise ValueError(f"ord must be 1, 2 or inf, not {ord!r}.")
    relative = None if isinstance(rtol, int | float) and rtol == 0 else checks.real("rtol", rtol)
    return GradNorm(checks.real("tol", tol), relative, ord)


def loss_delta(tol: Any, *, rtol: Any = 0, patience: Any = 1) -> Rule:
    """Fires when the loss changes by at most `tol + rtol * abs(loss)`, `patience` steps in a row."""
    return LossDelta(checks.real("tol", tol), checks.real("rtol", rtol), _patience(patience))


def param_delta(tol: Any, *, rtol: Any = 0, patience: Any = 1) -> Rule:
    """Fires when a step is no longer than `tol + rtol * norm(params)`, `patience` steps in a row."""
    return ParamDelta(checks.real("tol", tol), checks.real("rtol", rtol), _patience(patience))


def no_improvement(patience: Any, *, min_delta: Any = 0) -> Rule:
    """Fires when the best loss has not improved by more than `min_delta` for `patience` steps."""
    return NoImprovement(checks.real("min_delta", min_delta), np.zeros(()), _patience(patience))


def loss_below(target: Any) -> Rule:
    """Converged when the loss is at most `target`. Under `maximize`, diverged when it falls below."""
    return LossLevel(checks.real("target", target, -math.inf, finite=False), side=1)


def loss_above(limit: Any) -> Rule:
    """Diverged when the loss passes `limit`. Under `maximize`, converged when it reaches it."""
    return LossLevel(checks.real("limit", limit, -math.inf, finite=False), side=-1)


def when(predicate: Callable[[Point], Any]) -> Rule:
    """Stopped when `predicate(point)` holds. The point has `step`, `params`, `loss`, `grad` and `aux`."""
    checks.function("predicate", predicate, "predicate(point)")
    return When(predicate)


def _patience(patience: Any) -> Any:
    if isinstance(patience, Over):
        return Over(np.array([checks.count("patience", n, 1) for n in patience.values], np.int32), patience.name)
    return np.int32(checks.count("patience", patience, minimum=1))


@node
class GradNorm(Builtin):
    tol: Array
    rtol: Array | None
    ord: float = static()
    name = "grad_norm"

    def init(self, point: Point) -> Tree:
        if self.rtol is None:
            return None
        start = norm(point.grad, self.ord)
        return self.rtol.astype(start.dtype) * jnp.minimum(start, jnp.finfo(start.dtype).max)

    def check(self, state: Tree, point: Point) -> Check:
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

    def check(self, state: Tree, point: Point) -> Check:
        loss = _wide(point.loss)
        level = self.level.astype(loss.dtype)
        if self.side == point.sign:
            return Check(self.side * loss <= self.side * level, Status.CONVERGED, loss, level)
        return Check(self.side * loss < self.side * level, Status.DIVERGED, loss, level)


@dataclass(frozen=True)
class When(Rule):
    predicate: Callable[[Point], Any]
    name = "when"

    def check(self, state: Tree, point: Point) -> Check:
        return Check(self.predicate(point))


class _Memory(NamedTuple):
    reference: Tree
    change: Array
    limit: Array
    quiet_steps: Array
    start_norm: Array
    last_norm: Array
    factor: Array
    flat_below: Array
    largest_push: Array | None


@node
class SmallChange(Builtin):
    """The rules that watch a change. A small change is convergence only where the gradient is small too."""

    tol: Array
    rtol: Array
    patience: Array

    def reference(self, point: Point) -> Tree:
        """What the next point is compared with."""
        return point.sign * _wide(point.loss)

    def compare(self, reference: Tree, point: Point) -> tuple[Array, Array, Tree]:
        """The change, the size that `rtol` refers to, and the next reference."""
        raise NotImplementedError

    def init(self, point: Point) -> Tree:
        reference = self.reference(point)
        unknown = jnp.full_like(self.compare(reference, point)[0], jnp.nan)
        # After Gill, Murray and Wright: near a minimum, a change of tol goes with a gradient of about tol^(1/3).
        size = norm(point.grad)
        tol = jnp.maximum(self.tol.astype(size.dtype), self.rtol.astype(size.dtype))
        factor = jnp.minimum(jnp.cbrt(jnp.maximum(tol, float(jnp.finfo(point.loss.dtype).eps))), 0.1)
        return _Memory(reference, unknown, unknown, jnp.int32(0), size, size, factor, factor, point.push)

    def update(self, state: Tree, point: Point) -> Tree:
        change, size, reference = self.compare(state.reference, point)
        limit = self.tol.astype(change.dtype) + self.rtol.astype(change.dtype) * size
        quiet_steps = jnp.where(change <= limit, jnp.minimum(state.quiet_steps + 1, self.patience), 0)
        # A steep start excuses a large gradient only while that shrinks so fast that little is left to gain.
        slope = norm(point.grad)
        is_crawling = slope >= (1 - state.factor / 10) * state.last_norm
        loss_scale = jnp.where(is_crawling, jnp.sqrt(jnp.abs(point.loss).astype(slope.dtype)), jnp.inf)
        flat_below = state.factor * jnp.maximum(1, jnp.minimum(state.start_norm, loss_scale))
        if point.push is not None:
            # Steps that are zero or still growing are an optimizer's pause or warm-up, and say nothing yet.
            waiting = ((point.push == 0) | (point.push > state.largest_push)) & (slope > 0)
            quiet_steps = jnp.where(waiting, jnp.minimum(quiet_steps, state.quiet_steps), quiet_steps)
            state = state._replace(largest_push=jnp.maximum(state.largest_push, point.push))
        return state._replace(
            reference=reference,
            change=change,
            limit=limit,
            quiet_steps=quiet_steps,
            last_norm=slope,
            flat_below=flat_below,
        )

    def check(self, state: Tree, point: Point) -> Check:
        status = jnp.where(norm_within(point.grad, state.flat_below), Status.CONVERGED.value, Status.STALLED.value)
        return Check(state.quiet_steps >= self.patience, status, state.change, state.limit)


@node
class LossDelta(SmallChange):
    name = "loss_delta"

    def compare(self, reference: Tree, point: Point) -> tuple[Array, Array, Tree]:
        loss = self.reference(point)
        return jnp.abs(_difference(loss, reference)), jnp.abs(loss), loss


@node
class NoImprovement(SmallChange):
    name = "no_improvement"

    def compare(self, reference: Tree, point: Point) -> tuple[Array, Array, Tree]:
        loss = self.reference(point)
        gain = _difference(reference, loss)
        return gain, jnp.zeros_like(gain), select(gain > self.tol.astype(gain.dtype), loss, reference)


@node
class ParamDelta(SmallChange):
    name = "param_delta"

    def reference(self, point: Point) -> Tree:
        return point.params

    def compare(self, reference: Tree, point: Point) -> tuple[Array, Array, Tree]:
        step = list(map(_difference, point.params, reference))
        return norm(step), norm(point.params), point.params


def _difference(a: Array, b: Array) -> Array:
    """Zero for equal numbers. A bare subtraction may be fused with the product behind one, and see it unrounded."""
    return jnp.where(a == b, 0, a - b)


def _wide(loss: Array) -> Array:
    """Half precision would round the thresholds away."""
    return loss.astype(jnp.float32) if loss.dtype.itemsize < 4 else loss
