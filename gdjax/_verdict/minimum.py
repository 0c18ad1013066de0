"""The costly check: whether a point is a local minimum, and how far it is from one, in any units.

The Newton step gives the distance. A few more evaluations test the cases in which a quadratic model can mislead.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdjax._tracing.norms import norm
from gdjax._tracing.trees import select
from gdjax._verdict import newton
from gdjax._verdict.finding import Finding, Shape
from gdjax._verdict.landscape import Landscape
from gdjax._verdict.newton import Newton

_OVERSHOOT = 8  # This many Newton steps pass the minimum of up to an eighth power.
_VALLEY_PROBES = (-0.9, 0.9, -32, 32)  # These are multiples of the parameters' size.


class Past(NamedTuple):
    """What the check needs to know of the run so far."""

    most_products: Array  # Its budget of products with the Hessian. It is zero for a lane that wants no check.
    has_rested: Array  # Whether the run has stopped making progress, as it does at a kink.
    was_far: Array  # Whether the last check saw no minimum nearby. Then a loss of zero is an underflow, not a hinge.
    searches: bool  # Whether it searches along lines, and so lands on a kink where other runs hop across it.


def examine(around: Landscape, rtol: Array | None, past: Past, thorough: bool) -> Finding:
    """`rtol` replaces both tolerances. The caller fills in the finding's `progress`, and `is_stuck` but at a kink.

    Flat directions and kinks are rare, and slow to compile. Unless it is `thorough`, the check finds them `UNCHECKED`.
    """
    x, grad, limits = around.x, around.grad, around.limits
    tight, loose = (limits.tight, limits.loose) if rtol is None else (rtol.astype(x.dtype),) * 2
    sizes, shift = jnp.abs(jnp.stack([x, around.start])), limits.loose**2
    if x.size <= newton.MOST_DENSE:
        model = newton.dense(around.map(around.hessian_times, jnp.eye(x.size, dtype=x.dtype)), grad, sizes, shift)
    else:
        model = newton.iterative(around.hessian_times, grad, sizes, shift, past.most_products)
    step = model.across if thorough else model.step
    loss, offset, (coupled, start_size) = jnp.abs(around.loss.astype(x.dtype)), around.offset(step), model.coupled
    is_linear = model.diagonal * limits.tight / around.unit < jnp.finfo(x.dtype).tiny  # Or its gradient underflows.
    is_tiny = jnp.abs(x) <= tight * start_size

    # No parameter can be placed better than the rounding of the others, and of the loss's own terms, allows.
    reach = lax.rsqrt(jnp.where(is_linear, jnp.inf, model.diagonal))  # A move of this length changes the loss by 1/2.
    rounding = 4 * limits.eps * (coupled + jnp.sqrt(loss) * reach)
    noise = jnp.minimum(model.amplification * rounding, limits.loose / 10 * coupled + rounding)
    # Orthogonal terms still share their rounding, so an entry that has come to rest within it is at zero.
    dust = 8 * limits.eps * norm(jnp.sqrt(model.diagonal) * x) * reach
    noise = jnp.maximum(noise, jnp.where(past.has_rested & (jnp.abs(x) < jnp.minimum(dust, 0.999 * coupled)), dust, 0))
    # Look well beyond the Newton step, at zero, and across the tolerance.
    is_leading, overshoot = _leaders(step, model.diagonal, grad, jnp.abs(x), noise + around.blur * jnp.abs(x))
    is_small = jnp.abs(x) <= tight * jnp.maximum(sizes[1], model.coupled.max(axis=0))
    box = jnp.where(is_small, 2 * jnp.abs(x) + limits.eps * coupled, loose * jnp.abs(x))
    across = jnp.where((grad == 0).all(), loose * (jnp.abs(x) + jnp.sqrt(loss) * reach), box * jnp.sign(grad))
    moves = jnp.stack([overshoot * step, jnp.where(is_tiny, around.centre, 0), across])
    losses, (grad_beyond, grad_at_zero, grad_across) = around.map(around.evaluate, around.centre[None] - moves)

    # A minimum at zero has no size, so the start's stands in for it.
    is_zero = is_tiny & (grad_at_zero == 0)
    excess = jnp.abs(offset) - noise
    error = jnp.max(jnp.where(excess > 0, excess / jnp.where(is_zero, start_size, jnp.abs(x)), 0))
    gain, resolution = jnp.abs(jnp.sum(grad * model.step)) / 2, jnp.sum(model.diagonal * jnp.square(rounding))
    is_hinge = (losses[0] == 0) & (grad_beyond == 0) & ~past.was_far
    is_exact = loss <= resolution / 8  # Then the step is rounding, which may point along a valley and never turn.
    has_turned = (jnp.sign(grad_beyond) * jnp.sign(grad) < 0) | is_hinge | (is_exact & model.has_null & thorough)
    is_slope = model.is_cut_short | jnp.any((is_linear & (grad != 0)) | (is_leading & ~has_turned))
    is_singular, is_flat = model.is_singular, is_linear & (grad == 0) & around.is_free
    # Cancellation can round a gradient away, as that of a Huber loss on tiny data. The loss then changes without it.
    is_felt = jnp.abs(losses[2] - around.loss).astype(x.dtype) > jnp.sum(model.diagonal * jnp.square(across)) / 4
    is_numb = (grad_across == grad).all() & is_felt & ~is_linear.all()
    is_unresolved = (~model.is_solved & ~model.is_cut_short) | is_numb
    is_dead = no = jnp.bool_(False)
    if thorough:
        is_dead, is_lower, is_tilted = _probe_flat_directions(around, model, is_flat, past)
        # Along a direction without curvature, the Newton step understates the way that is left.
        is_slope |= is_lower | (is_singular & (gain > 1e-3 * loss + resolution) & ~is_zero.any())
        is_blurred = model.has_null & (16 * resolution < loss) & (loss < 1e4 * resolution)  # That hides a tilt.
        is_unresolved |= (model.is_graded | is_tilted | is_blurred) & ~is_exact
    shape = jnp.where(is_unresolved, Shape.UNRESOLVED.value, jnp.where(is_slope, Shape.SLOPE.value, Shape.BOWL.value))
    shape = jnp.where(is_dead, Shape.PLATEAU.value, shape)
    turning_point = jnp.where(model.is_concave, Shape.MAXIMUM.value, Shape.SADDLE.value)
    shape = jnp.where(model.is_bent, jnp.where(error > 0.1, Shape.SLOPE.value, turning_point), shape).astype(jnp.int32)
    error = jnp.where(shape == Shape.BOWL.value, error, jnp.inf)
    finding = Finding(shape, error, norm(offset * around.unit), gain + resolution, jnp.zeros_like(gain), no)

    # At a kink, the gradient changes across the tolerance by far more than the Hessian explains, and is not
    # itself near zero, as it is on the floor of a valley that bends.
    smooth = model.diagonal * (loose * coupled + box)
    jumps = jnp.where((grad == 0).all(), 0, jnp.abs(grad_across - grad))
    may_be_kink = past.has_rested & (error > loose) & jnp.any((jumps > 4 * smooth) & (jnp.abs(grad) >= smooth / 100))
    if not thorough:
        is_unclear = (
            may_be_kink
            | (~model.is_bent & is_singular & (gain <= loss / 100 + resolution))
            | ((shape == Shape.BOWL.value) & (is_singular | is_flat.any()))
        )
        return finding._replace(shape=jnp.where(is_unclear, Shape.UNCHECKED.value, shape))
    at_kink = jnp.int32(Shape.BOWL), jnp.full_like(error, loose), norm(box * around.unit), jnp.sum(jnp.abs(grad) * box)
    box = jnp.where(is_small, box, box / 10) if past.searches else box
    is_kink = _is_kink(around, box, jnp.maximum(smooth, jumps), may_be_kink & ~is_dead)
    return select(is_kink, Finding(*at_kink, finding.progress, is_stuck=~no), finding)


def _leaders(step: Array, diagonal: Array, grad: Array, size: Array, noise: Array) -> tuple[Array, Array]:
    """The entries that move most for a reason of their own, and the multiple of the step that is beyond their noise.

    If such an entry's gradient has not turned round there, it is on a tail or at an inflection.
    """
    length = jnp.abs(step)
    share = jnp.where(length > 0, length / jnp.maximum(size, noise), 0)
    is_leading = (share > share.max() / 100) & (jnp.abs(grad) >= diagonal * length / 2)
    return is_leading, _OVERSHOOT * jnp.max(jnp.where(is_leading, 2 * noise / length, 0), initial=1)


def _probe_flat_directions(around: Landscape, model: Newton, is_flat: Array, past: Past) -> tuple[Array, ...]:
    """Whether flat entries are stranded, whether the loss is lower along a singular valley, and whether that tilts."""
    w, loss, (eps, _, loose) = around.centre, around.loss, around.limits
    root = jnp.sqrt(model.diagonal)
    size = jnp.maximum(norm(root * w), jnp.sqrt(jnp.abs(loss)).astype(w.dtype))
    valley = jnp.where(is_flat, 0, model.valley) * size / norm(root * model.valley)
    lengths, nudge = jnp.array(_VALLEY_PROBES, w.dtype), loose * jnp.maximum(jnp.abs(w), loose)
    elsewhere: list[Array | int] = [w + nudge, w - nudge, around.start, 0, -w, 1, -1]
    points = jnp.stack([*(w + length * valley for length in lengths), *(jnp.where(is_flat, x, w) for x in elsewhere)])

    def visit(needed: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.cond(needed[0], around.evaluate, lambda w: (loss, jnp.zeros_like(w)), needed[1])

    is_needed = jnp.stack([model.is_singular] * len(lengths) + [is_flat.any()] * len(elsewhere))
    losses, grads = lax.map(visit, (is_needed & (past.most_products > 0), points))
    along, (above, below) = losses[: len(lengths)], grads[len(lengths) :][:2]
    is_unused = jnp.all(losses[len(lengths) :] == loss)
    is_half_cup = (above > below) & (above >= 0) & (below <= 0) & ~past.was_far  # A bound may flatten one side.
    is_cup = jnp.all(~is_flat | ((above > 0) & (below < 0)) | is_half_cup)
    is_floor = (loss == 0) & ~jnp.any(losses < 0) & ~past.was_far  # A hinge that has reached zero can go no lower.
    # The loss's rounding grows with the parameters. Near an exact fit, any move may lower it by a share of nothing.
    blur = eps * (1 + jnp.abs(lengths)) * size
    margin = 64 * eps * jnp.abs(loss) + (
        blur * jnp.sqrt(jnp.abs(loss)).astype(w.dtype) + jnp.square(16 * eps * size)
    ).astype(loss.dtype)
    # Straight probes leave a valley that curves, but its floor then has a slope that rounding does not explain.
    tilt, explained = jnp.abs(around.grad @ valley), jnp.abs(around.grad @ model.across) + margin[0].astype(w.dtype)
    return ~(is_unused | is_cup | is_floor), jnp.any(along < loss - margin), model.has_null & (tilt > 4 * explained)


def _is_kink(around: Landscape, box: Array, jumps: Array, is_wanted: Array) -> Array:
    """Whether a mix of the gradients within `box` of the point is zero. It is sought by the Frank-Wolfe method.

    `jumps` is about how much each entry of the gradient changes across the box.
    """
    size, scale = jnp.abs(around.x), jnp.maximum(jnp.abs(around.grad), jumps)
    scale = jnp.where(scale > 0, scale, 1)
    dust = 100 * around.limits.eps * jnp.max(scale * size) / scale
    box = jnp.where(size < dust, jnp.maximum(box, 2 * dust), box)
    is_at_zero = box >= size

    def along(way: Array) -> Array:
        """A move to the box's edge. Entries at zero go to their own edges, which are too near to limit the others."""
        longest = jnp.max(jnp.where(is_at_zero, 0, jnp.abs(way) / box))
        return jnp.where(is_at_zero, box * jnp.sign(way), way / jnp.where(longest > 0, longest, 1))

    def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, mix, _ = carry
        move = along(mix / scale)
        grad = around.evaluate(around.centre - move)[1]
        change = grad / scale - mix
        # The point's own gradient is dropped: on a kink it is arbitrary, and the method would be slow to cancel it.
        share = jnp.where(count == 0, 1, jnp.clip(-jnp.sum(mix * change) / jnp.sum(change * change), 0, 1))
        return count + 1, mix + share * change, (share > 0) & (jnp.sum(grad * move) <= 0)

    def is_zero(mix: Array) -> Array:
        return jnp.max(jnp.abs(mix)) <= 1e-4

    first, most = (jnp.int32(0), around.grad / scale, is_wanted), 4000 if size.size <= newton.MOST_DENSE else 200
    _, mix, _ = lax.while_loop(lambda c: c[2] & (c[0] < most) & ~is_zero(c[1]), improve, first)
    return is_wanted & is_zero(mix)
