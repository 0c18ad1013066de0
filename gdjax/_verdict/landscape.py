"""The loss around a point as an unconstrained function of one real vector, in units of the parameters' sizes."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._tracing.norms import norm, power_of_two
from gdjax._tracing.trees import Leaves, as_real_vector
from gdjax._verdict.finding import Tolerances

T = TypeVar("T")


class Function(NamedTuple):
    value_and_grad: Callable[[Leaves], tuple[Array, Leaves]]
    project: Callable[[Leaves], Leaves] | None
    is_differentiable: bool  # If its gradient is not, second derivatives come from differences of that.


class Site(NamedTuple):
    params: Leaves
    loss: Array
    grad: Leaves


def probe(params: Leaves, grad: Leaves, rate: Array) -> Leaves:
    """One plain step, before any projection. It is never lost in rounding, so a bound in its way always shows."""

    def moved(x: Array, g: Array) -> Array:
        step = rate.astype(x.dtype) * g.conj()
        least = float(jnp.finfo(x.dtype).eps) * jnp.abs(x).astype(x.dtype) * jnp.sign(step)
        return x - (step + jax.lax.stop_gradient(jnp.where(x - step == x, least, 0)))

    return list(map(moved, params, grad))


class Landscape:
    """Under a projection P, the function is `loss(P(w))`, around a `centre` just outside the bounds that hold `x`.

    Its Hessian there is that of the loss along the boundary, with the boundary's own curvature. Across the boundary it
    would be flat, so a spring holds `w - P(w)` in place.
    """

    def __init__(self, function: Function, point: Site, start: Site, is_free: Array, limits: Tolerances) -> None:
        self._function, self.limits, self.is_free = function, limits, is_free
        (x, self._unravel), x0 = as_real_vector(point.params), as_real_vector(start.params)[0]
        # An entry that starts at zero and returns there ends so small that its curvature would underflow in that unit.
        least = jnp.where((x0 == 0) & (x != 0), float(jnp.finfo(x.dtype).tiny) ** (1 / 3), jnp.abs(x0))
        size = jnp.maximum(jnp.abs(x), least)
        self.unit = jnp.where(size > 0, power_of_two(size), 1)  # Scaling by it is exact, and keeps products in range.
        self.x, self.start, self.start_loss = x / self.unit, x0 / self.unit, start.loss.astype(x.dtype)
        if function.project is None:
            self.centre, self.blur, self.is_inside = self.x, 0.0, is_free
            self.loss, self.grad = point.loss.astype(x.dtype), self._in_units(point.grad)
        else:
            self._step_outside(point)

    def evaluate(self, w: Array) -> tuple[Array, Array]:
        """The loss and its gradient."""
        if self._function.project is None:
            loss, grad = self._function.value_and_grad(self._unravel(w * self.unit))
            return loss.astype(w.dtype), self._in_units(grad)
        inside, pull_back = jax.vjp(self._project, w)
        loss, grad = self._function.value_and_grad(self._unravel(inside * self.unit))
        force = self._stiffness * (w - inside - self._gap)
        return loss.astype(w.dtype), jnp.where(self.is_free, pull_back(self._in_units(grad) - force)[0] + force, 0)

    def map(self, fun: Callable[[Array], T], vectors: Array) -> T:
        """A few vectors go at once, which compiles sooner than a loop. Callbacks may not allow that."""
        are_few = len(vectors) <= 7 and self._function.is_differentiable
        return jax.vmap(fun)(vectors) if are_few else jax.lax.map(fun, vectors)

    def hessian_times(self, vector: Array) -> Array:
        vector = jnp.where(self.is_free, vector, 0)
        if not self._function.is_differentiable:
            sizes = jnp.maximum(jnp.abs(self.x), self.limits.loose)
            span = self.limits.loose / jnp.max(jnp.abs(vector) / sizes, initial=self.limits.eps)
            ahead, behind = self.map(self.evaluate, jnp.stack([self.centre + s * vector for s in (span, -span)]))[1]
            return (ahead - behind) / (2 * span)
        image = jax.jvp(lambda w: self.evaluate(w)[1], (self.centre,), (vector,))[1]
        if self._function.project is None:
            return image
        # At its bound, a parameter may have an infinite curvature, as in `x ** 1.5`.
        return jnp.where((self._stiffness > 0) & ~jnp.isfinite(image), self._stiffness * vector, image)

    def offset(self, step: Array) -> Array:
        """How far the point is from where `step`, subtracted from the centre, leads."""
        if self._function.project is None:
            return step
        inside, along = jax.jvp(self._project, (self.centre,), (step,))
        return self.x - inside + along

    def _project(self, w: Array) -> Array:
        assert self._function.project is not None
        return as_real_vector(self._function.project(self._unravel(w * self.unit)))[0] / self.unit

    def _in_units(self, grad: Leaves) -> Array:
        """Some back ends round subnormal numbers to zero, so here all do."""
        vector = as_real_vector([g.conj() for g in grad])[0]
        subnormal = jnp.where(jnp.abs(vector) < jnp.finfo(vector.dtype).tiny, vector, 0)
        return jnp.where(self.is_free, (vector - jax.lax.stop_gradient(subnormal)) * self.unit, 0)

    def _step_outside(self, point: Site) -> None:
        """Push the entries that a bound holds outwards, and nudge the others downhill, off any bound they touch."""
        eps, _, loose = self.limits
        reach, slope, grad = loose * norm(point.params), norm(point.grad), self._in_units(point.grad)
        rate = jnp.where(reach > 0, reach, loose) / jnp.where(slope > 0, slope, 1)
        tried = as_real_vector(probe(point.params, point.grad, rate))[0] / self.unit
        inside = self._project(tried)
        is_held = (inside != tried) & (jnp.abs(inside - self.x) <= loose * jnp.abs(self.x))
        nudged = self.x - jnp.sign(grad) * jnp.maximum(2 * eps * jnp.abs(self.x), eps**2)
        self.centre, self.is_inside = jnp.where(is_held, tried, nudged), self.is_free & ~is_held
        self._gap = self.centre - self._project(self.centre)
        self._stiffness = jnp.where(is_held, jnp.square(self.unit / jnp.max(self.unit)) * norm(grad), 0)
        self.blur = eps / loose  # The derivatives of some projections lose this much, so near to their set.
        self.loss, along = self.evaluate(self.centre)
        # Of a gradient that points straight out of a curved set, the projection leaves only rounding.
        self.grad = jnp.where(jnp.abs(along) <= 4 * eps * jnp.abs(grad), 0, along)
