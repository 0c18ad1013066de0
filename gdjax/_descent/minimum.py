"""The costly check: whether a point is a local minimum, and how far it is from one, in any units.

The Newton step gives the distance. A few more evaluations test the cases in which a quadratic model can mislead.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdjax._descent import newton
from gdjax._descent.finding import Finding, Shape, Tolerances
from gdjax._descent.landscape import Landscape
from gdjax._descent.newton import Newton
from gdjax._tracing.norms import norm

_OVERSHOOT = 8  # A gradient that has not turned round after this many Newton steps belongs to a tail or an inflection.
_KINK_PROBES = 200


def examine(around: Landscape, limits: Tolerances, rtol: Array | None, most_products: Array) -> Finding:
    """`rtol` replaces both tolerances. The finding's `progress` and `is_stuck` are left to the caller."""
    x, eps, shift = around.x, limits.eps, limits.loose**2
    tight, loose = (limits.tight, limits.loose) if rtol is None else (rtol.astype(x.dtype),) * 2
    sizes = jnp.abs(jnp.stack([x, around.start]))
    if x.size <= newton.MOST_DENSE:
        model = newton.dense(around.hessian_times, around.grad, x, sizes, shift)
    else:
        model = newton.iterative(around.hessian_times, around.grad, sizes, shift, most_products)
    loss, offset = jnp.abs(around.loss.astype(x.dtype)), around.offset(model.step)

    # No parameter can be placed better than the rounding of the others, and of the loss's own terms, allows.
    is_flat = model.diagonal == 0
    scale = model.coupled[0] + jnp.sqrt(loss) / jnp.sqrt(jnp.where(is_flat, jnp.inf, model.diagonal))
    noise = jnp.minimum(4 * eps * model.amplification * scale, limits.loose / 10 * model.coupled[0] + 4 * eps * scale)
    is_tiny = jnp.abs(x) <= tight * model.coupled[1]
    is_singular = jnp.max(model.amplification) * shift > 0.05
    probes = _probe(around, model, is_tiny, is_flat & around.is_free, is_singular, limits)
    size = jnp.where(probes.is_zero, model.coupled[1], jnp.abs(x))  # A minimum at zero has only the start's scale.
    excess = jnp.abs(offset) - noise
    error = jnp.max(jnp.where(excess > 0, excess / size, 0))

    gain = jnp.abs(jnp.sum(around.grad * model.step)) / 2
    resolution = jnp.sum(model.diagonal * jnp.square(4 * eps * scale))
    # Along a direction without curvature, the Newton step understates the way that is left.
    is_vague = is_singular & (gain > 1e-3 * loss + resolution) & ~probes.is_zero.any()
    is_leading = (jnp.abs(model.step) > 16 * noise) & (jnp.abs(around.grad) >= model.diagonal * jnp.abs(model.step) / 2)
    is_tail = jnp.any(is_leading & ~probes.has_turned)
    is_slope = ~model.is_solved | jnp.any(is_flat & (around.grad != 0)) | is_vague | is_tail | probes.is_lower
    is_bent = ~model.is_convex & jnp.isfinite(model.diagonal).all()
    shape = jnp.select(
        [is_bent & (error > 0.1), is_bent & model.is_concave, is_bent, probes.is_dead, is_slope],
        [jnp.int32(s) for s in (Shape.SLOPE, Shape.MAXIMUM, Shape.SADDLE, Shape.PLATEAU, Shape.SLOPE)],
        jnp.int32(Shape.BOWL),
    )
    is_near = (shape == Shape.BOWL.value) & (error <= loose)
    box = jnp.where(jnp.abs(x) <= tight * jnp.maximum(sizes[1], model.coupled[1]), 2, loose) * jnp.abs(x)
    is_kink = _is_kink(around, box, model.diagonal * (loose * model.coupled[0] + box), ~is_near & ~probes.is_dead)
    return Finding(
        shape=jnp.where(is_kink, Shape.BOWL.value, shape),
        error=jnp.where(is_kink, loose, jnp.where(shape == Shape.BOWL.value, error, jnp.inf)),
        distance=jnp.where(is_kink, norm(box * around.unit), norm(offset * around.unit)),
        gain=jnp.where(is_kink, jnp.sum(jnp.abs(around.grad) * box), gain + resolution),
        progress=jnp.zeros_like(gain),
        is_stuck=jnp.bool_(False),
    )


class _Probes(NamedTuple):
    has_turned: Array  # For each entry, whether the gradient points back from well beyond the Newton step.
    is_zero: Array  # For each entry, whether its minimum is at zero.
    is_dead: Array  # Whether the flat entries are stranded, and neither unused nor at a minimum.
    is_lower: Array  # Whether the loss is clearly lower along a valley.


def _probe(
    around: Landscape, model: Newton, is_tiny: Array, is_flat: Array, is_singular: Array, limits: Tolerances
) -> _Probes:
    w, grad, loss = around.centre, around.grad, around.loss
    nudge = limits.loose * jnp.maximum(jnp.abs(w), limits.loose)
    elsewhere = [w + nudge, w - nudge, around.start, 0, -w, 1, -1]
    valley = jnp.where(is_flat, 0, model.valley)
    points = jnp.stack(
        [w - _OVERSHOOT * model.step, jnp.where(is_tiny, 0, w), w - 0.9 * valley, w + valley]
        + [jnp.where(is_flat, other, w) for other in elsewhere]
    )

    def visit(index: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        loss, grad = around.evaluate(points[index])
        return found[0].at[index].set(loss), found[1].at[index].set(grad)

    count = jnp.where(is_flat.any(), len(points), jnp.where(is_singular, 4, jnp.where(is_tiny.any(), 2, 1)))
    losses, grads = lax.fori_loop(0, count, visit, (jnp.full(len(points), loss), jnp.zeros_like(points)))
    is_unused = jnp.all(losses[4:] == loss)
    is_cup = jnp.all(~is_flat | (grads[4] > grads[5]) & (grads[4] >= 0) & (grads[5] <= 0))
    is_floor = (loss == 0) & ~jnp.any(losses < 0)  # A hinge that has reached zero can go no lower.
    return _Probes(
        has_turned=(jnp.sign(grads[0]) * jnp.sign(grad) < 0) | (losses[0] == 0),
        is_zero=is_tiny & (jnp.abs(grads[1]) <= 16 * limits.eps * jnp.abs(grad)),
        is_dead=~(is_unused | is_cup | is_floor),
        is_lower=jnp.any(losses[2:4] < loss - 64 * limits.eps * jnp.abs(loss))
        & (loss > jnp.sum(model.diagonal * jnp.square(limits.tight * w))),
    )


def _is_kink(around: Landscape, box: Array, smooth: Array, is_wanted: Array) -> Array:
    """Whether the gradient jumps within `box` of the point, and a mix of the gradients there is zero.

    `smooth` bounds the change of the gradient without a jump. The mix is sought by the Frank-Wolfe method.
    """
    scale = jnp.maximum(jnp.abs(around.grad), smooth)
    scale = jnp.where(scale > 0, scale, 1)

    def improve(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, mix, has_jumped, _ = carry
        grad = around.evaluate(around.centre - box * mix / jnp.max(jnp.abs(mix)))[1]
        change = grad / scale - mix
        share = jnp.clip(-jnp.sum(mix * change) / jnp.sum(change * change), 0, 1)
        has_jumped |= jnp.any(jnp.abs(grad - around.grad) > 4 * smooth)
        return count + 1, mix + share * change, has_jumped, (share > 0) & (has_jumped | (count < 2))

    def goes_on(carry: tuple[Array, ...]) -> Array:
        return carry[3] & (carry[0] < _KINK_PROBES) & (jnp.max(jnp.abs(carry[1])) > 1e-3)

    _, mix, has_jumped, _ = lax.while_loop(
        goes_on, improve, (jnp.int32(0), around.grad / scale, jnp.bool_(False), is_wanted)
    )
    return has_jumped & (jnp.max(jnp.abs(mix)) <= 1e-3)
