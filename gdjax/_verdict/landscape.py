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


def probe(params: Leaves, grad: Leaves, rate: Array) -> Leaves:
    """One plain step, before any projection. It is never lost in rounding, so a bound in its way always shows."""

    def moved(x: Array, g: Array) -> Array:
        step = rate.astype(x.dtype) * g.conj()
        least = float(jnp.finfo(x.dtype).eps) * jnp.abs(x).astype(x.dtype) * jnp.sign(step)
        return x - (step + jax.lax.stop_gradient(jnp.where(x - step == x, least, 0)))

    return list(map(moved, params, grad))


class Landscape:
    """Under a projection P, the function is `loss(P(w))`, around a `w` just outside the bounds that hold the point.

    Its Hessian there is that of the loss along the boundary, with the boundary's own curvature.
    """

    def __init__(
        self,
        function: Function,
        params: Leaves,
        loss: Array,
        grad: Leaves,
        x0: Leaves,
        is_free: Array,
        limits: Tolerances,
    ) -> None:
        self._function, self.limits, self.is_free = function, limits, is_free
        (x, self._unravel), start = as_real_vector(params), as_real_vector(x0)[0]
        # An entry that starts at zero and returns there ends so small that its curvature would underflow in that unit.
        least = jnp.where((start == 0) & (x != 0), float(jnp.finfo(x.dtype).tiny) ** (1 / 3), jnp.abs(start))
        size = jnp.maximum(jnp.abs(x), least)
        self.unit = jnp.where(size > 0, power_of_two(size), 1)  # Scaling by it is exact, and keeps products in range.
        self.x, self.start = x / self.unit, start / self.unit
        self.centre, self._stiffness = self.x, jnp.zeros_like(x)
        # The derivatives of some projections lose this much, so near to their set.
        self.blur = 0 if function.project is None else limits.eps / limits.loose
        if function.project is None:
            self.loss, self.grad = loss, self._in_units(grad)
        else:
            self._step_outside(params, grad)
            self.loss, along = self.evaluate(self.centre)
            # Of a gradient that points straight out of a curved set, the projection leaves only rounding.
            self.grad = jnp.where(jnp.abs(along) <= 4 * limits.eps * jnp.abs(self._in_units(grad)), 0, along)

    def evaluate(self, w: Array) -> tuple[Array, Array]:
        """The loss and its gradient."""
        if self._function.project is None:
            loss, grad = self._function.value_and_grad(self._unravel(w * self.unit))
            return loss, self._in_units(grad)
        inside, pull_back = jax.vjp(self.project, w)
        loss, grad = self._function.value_and_grad(self._unravel(inside * self.unit))
        return loss, jnp.where(self.is_free, pull_back(self._in_units(grad))[0], 0)

    def map(self, fun: Callable[[Array], T], vectors: Array) -> T:
        """A few vectors go at once, which compiles sooner than a loop. Callbacks may not allow that."""
        return (
            jax.vmap(fun)(vectors)
            if len(vectors) <= 4 and self._function.is_differentiable
            else jax.lax.map(fun, vectors)
        )

    def project(self, w: Array) -> Array:
        assert self._function.project is not None
        return as_real_vector(self._function.project(self._unravel(w * self.unit)))[0] / self.unit

    def hessian_times(self, vector: Array) -> Array:
        vector = jnp.where(self.is_free, vector, 0)
        if self._function.is_differentiable:
            image = jax.jvp(lambda w: self.evaluate(w)[1], (self.centre,), (vector,))[1]
        else:
            sizes = jnp.maximum(jnp.abs(self.x), self.limits.loose)
            span = self.limits.loose / jnp.max(jnp.abs(vector) / sizes, initial=self.limits.eps)
            ends = jax.lax.map(
                lambda w: self.evaluate(w)[1], jnp.stack([self.centre + s * vector for s in (span, -span)])
            )
            image = (ends[0] - ends[1]) / (2 * span)
        if self._function.project is None:
            return image
        # The function is flat across the boundary. Some stiffness there keeps rounding from looking like a saddle.
        across = jax.linearize(lambda w: w - self.project(w), self.centre)[1]
        (stiff,) = jax.linear_transpose(across, vector)(self._stiffness * across(vector))
        image = jnp.where((self._stiffness > 0) & ~jnp.isfinite(image), 0, image)  # As for a root at its bound.
        return image + jnp.where(self.is_free, stiff, 0)

    def offset(self, step: Array) -> Array:
        """How far the point is from where `step`, subtracted from the centre, leads."""
        if self._function.project is None:
            return step
        inside, along = jax.jvp(self.project, (self.centre,), (step,))
        return self.x - inside + along

    def _in_units(self, grad: Leaves) -> Array:
        return jnp.where(self.is_free, as_real_vector([g.conj() for g in grad])[0] * self.unit, 0)

    def _step_outside(self, params: Leaves, gradient: Leaves) -> None:
        """Push the entries that a bound holds outwards, and nudge the others downhill, off any bound they touch."""
        eps, _, loose = self.limits
        reach, slope, grad = loose * norm(params), norm(gradient), self._in_units(gradient)
        rate = jnp.where(reach > 0, reach, loose) / jnp.where(slope > 0, slope, 1)
        tried = as_real_vector(probe(params, gradient, rate))[0] / self.unit
        inside = self.project(tried)
        is_held = (inside != tried) & (jnp.abs(inside - self.x) <= loose * jnp.abs(self.x))
        nudged = self.x - jnp.sign(grad) * jnp.maximum(2 * eps * jnp.abs(self.x), eps**2)
        self.centre = jnp.where(is_held, tried, nudged)
        self._stiffness = jnp.where(is_held, jnp.square(self.unit / jnp.max(self.unit)) * norm(grad), 0)
