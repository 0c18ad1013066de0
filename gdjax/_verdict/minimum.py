"""Whether a point is a local minimum, and how far it is from one, in any units. `docs/minimum.md` has the formulas.

1. The curvature is nowhere negative.
2. The Newton step is short, or lost in rounding. Its length is the error.
3. Each parameter's slope turns round within a few such steps.
4. Where the Hessian says nothing, in a valley, on a plateau or at a kink, other points are tried.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gdjax._tracing.norms import norm
from gdjax._tracing.trees import select
from gdjax._verdict import newton, probes, slopes
from gdjax._verdict.finding import Finding, Shape
from gdjax._verdict.landscape import Landscape
from gdjax._verdict.newton import Newton


class Past(NamedTuple):
    """What the check needs to know of the run so far."""

    most_products: Array  # Its budget of products with the Hessian. It is zero for a lane that wants no check.
    has_rested: Array  # Whether the run has stopped making progress, as it does at a kink.
    searches: bool  # Whether it searches along lines, and so lands on a kink where other runs hop across it.


def examine(around: Landscape, rtol: Array | None, past: Past, thorough: bool) -> Finding:
    """`rtol` replaces both tolerances. Unless it is `thorough`, a point that needs the probes stays `UNCHECKED`."""
    x, grad, limits = around.x, around.grad, around.limits
    tight, loose = (limits.tight, limits.loose) if rtol is None else (rtol.astype(x.dtype),) * 2
    model = newton.model_of(around, past.most_products)
    step, is_tiny = model.step - model.along, jnp.abs(x) <= tight * jnp.abs(around.start)
    near, offset = slopes.measure(around, model, step, is_tiny), around.offset(step)

    size = jnp.abs(jnp.where(near.belongs_at_zero, around.start, x))  # A minimum at zero has no size of its own.
    excess = jnp.abs(offset) - _rounding(around, model, past.has_rested)
    error = jnp.max(jnp.where(excess > 0, excess / size, 0))

    loss, gain = jnp.abs(around.loss), jnp.abs(jnp.sum(grad * model.step)) / 2
    floor = jnp.square(16 * limits.eps * norm(model.root * x))  # What rounding leaves of an exact fit's loss.
    is_exact, vanishes = jnp.maximum(loss, gain) <= floor, loss <= 4 * gain + floor
    in_valley = model.is_singular & (loss > 4 * gain + floor / 16)  # A valley may hide a fit that is more exact still.
    is_tilted, has_slid = _valley(around, model)
    falls = (near.falls & ~(is_exact & (model.root > 0))) | (in_valley & has_slid)
    is_steep = model.is_cut_short | jnp.any((model.root == 0) & (grad != 0))
    descends = is_steep | (in_valley & (is_tilted | (gain > loss / 1000)))
    is_blurred = in_valley & (model.is_graded | (loss < 625 * floor))
    is_unresolved = (~model.is_solved & ~model.is_cut_short) | is_blurred | (near.is_noise & (error <= loose))

    is_due = ~model.is_bent & (past.most_products > 0)
    is_level = is_due & (near.is_level | (vanishes & (near.loss_beyond <= around.loss) & (x != 0) & around.is_inside))
    walks = is_due & model.is_singular & (error <= loose) & ~is_exact
    is_stranded, fades = jnp.bool_(False), jnp.zeros_like(is_level)
    if thorough:
        is_used, is_negative, fades = probes.plateau(around, is_level)
        is_stranded = is_negative | (is_used & ~vanishes & jnp.any(is_level & ~near.rises))
        descends |= probes.valley_descends(around, model, size, walks)

    has_levelled = ~is_steep & (gain <= jnp.abs(around.start_loss - around.loss) / 1000)
    runs_away = (fades | (falls & (has_slid | (grad * x <= 0)))) & (jnp.abs(x) > jnp.abs(around.start))
    shape = _first_of(
        (model.is_bent & (error > 0.1), Shape.SLOPE),
        (model.is_bent & model.is_concave, Shape.MAXIMUM),
        (model.is_bent, Shape.SADDLE),
        (runs_away.any() & has_levelled, Shape.RUNAWAY),
        (is_stranded, Shape.PLATEAU),
        (is_unresolved, Shape.UNRESOLVED),
        (descends | jnp.any(falls | fades), Shape.SLOPE),
    )
    error = jnp.where(shape == Shape.BOWL.value, error, jnp.inf)
    runaway = _largest(x * around.unit, runs_away)
    finding = Finding(shape, error, norm(offset * around.unit), gain + floor / 16, runaway, jnp.bool_(False))

    may_be_kink = past.has_rested & (error > loose) & ~is_stranded & ~fades.any() & near.jumps
    if not thorough:
        return finding._replace(shape=jnp.where(is_level.any() | walks | may_be_kink, Shape.UNCHECKED.value, shape))
    box = jnp.where(is_tiny, 2, loose / 10 if past.searches else loose) * jnp.abs(x)
    extent = jnp.full_like(error, loose), norm(box * around.unit), jnp.sum(jnp.abs(grad) * box)
    at_kink = Finding(jnp.int32(Shape.BOWL), *extent, runaway, is_stuck=jnp.bool_(True))
    return select(probes.is_kink(around, box, near.change, may_be_kink), at_kink, finding)


def _rounding(around: Landscape, model: Newton, has_rested: Array) -> Array:
    """How far rounding may move each entry of the Newton step.

    Terms share their rounding, so the largest parameter's may limit all. That counts once the run has come to rest.
    """
    eps, _, loose = around.limits
    scaled = model.root * jnp.abs(around.x)
    scaled = jnp.where(has_rested, scaled.max(), scaled)
    blur = 4 * eps * (scaled + jnp.sqrt(jnp.abs(around.loss)))
    return jnp.minimum(model.amplification * blur, loose / 10 * scaled + blur) * model.reach


def _valley(around: Landscape, model: Newton) -> tuple[Array, Array]:
    """Whether the slope along a valley is more than rounding, and which parameters have slid far down it.

    Those have grown a hundredfold, to a size at which they would spoil the fit if they did not cancel each other.
    """
    eps, _, loose = around.limits
    scaled, start = model.root * jnp.abs(around.x), jnp.abs(around.start)
    slope = loose**2 * jnp.max(jnp.abs(model.root * model.along))
    has_grown = (jnp.abs(around.x) > 100 * start) & (start > 0)
    is_tilted = slope > 4 * eps * (scaled.max() + jnp.sqrt(jnp.abs(around.loss)))
    return is_tilted, has_grown & (scaled > 4 * jnp.sqrt(jnp.abs(around.start_loss)))


def _first_of(*cases: tuple[Array, Shape]) -> Array:
    shape = jnp.int32(Shape.BOWL)
    for holds, named in reversed(cases):
        shape = jnp.where(holds, named.value, shape)
    return shape


def _largest(values: Array, is_candidate: Array) -> Array:
    sizes = jnp.where(is_candidate, jnp.abs(values), -1)
    return jnp.max(jnp.where(sizes == sizes.max(), values, -jnp.inf))
