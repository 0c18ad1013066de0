"""At a minimum, each parameter's slope turns round close by. On a tail it does not, however short the Newton step."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._verdict.landscape import Landscape
from gdjax._verdict.newton import Newton

_OVERSHOOT = 8  # This many Newton steps pass the minimum of up to an eighth power.
_MULTIPLES = np.array([[1], [1.5], [-1], [-1.5]])  # Noise would pass a test on one pair of points too often.


class Slopes(NamedTuple):
    """What seven evaluations near the point show. The first fields have an entry for each parameter."""

    rises: Array  # Its slope leads back, on at least one side.
    falls: Array  # It leads further away, on at least one side.
    is_level: Array  # It is zero, on at least one side.
    belongs_at_zero: Array
    change: Array  # About how much it changes across the tolerance.
    jumps: Array  # Whether any does so as at a kink.
    is_noise: Array  # Whether the loss changes by more than its slopes and its rounding explain.
    loss_beyond: Array  # The loss where all parameters are a little larger.


def measure(around: Landscape, model: Newton, step: Array, is_tiny: Array) -> Slopes:
    """Move the parameters that no bound holds, both ways at once, beyond the Newton step and beyond rounding."""
    x, grad, (eps, _, loose) = around.x, around.grad, around.limits
    scaled, diagonal = model.root * jnp.abs(x), jnp.square(model.root)
    hidden = 4 * jnp.sqrt(eps * jnp.abs(around.loss)) + 64 * eps * scaled.max()
    length = _OVERSHOOT * jnp.abs(step) + hidden * model.reach + (64 * eps + around.blur) * jnp.abs(x)
    length = jnp.where((model.root == 0) | (length == 0), loose * jnp.maximum(jnp.abs(x), loose), length)
    move = jnp.where(around.is_inside, jnp.where(step < 0, -length, length), 0)
    box = jnp.where(is_tiny, 2, loose) * jnp.abs(x)
    multiples = _MULTIPLES.astype(x.dtype)
    moves = jnp.vstack([multiples * move[None], jnp.where(is_tiny, -around.centre, 0), x / 32, -box * jnp.sign(grad)])
    losses, grads = around.map(around.evaluate, around.centre[None] + moves)

    # What the other parameters add to a slope, by being off their own minima, is taken out again.
    sides = grads[:4]
    coupling = (grad - diagonal * step)[None] + multiples * (model.times(move) - diagonal * move)[None]
    is_level = (sides == 0) & around.is_inside[None]
    rises = ((sides - coupling) * jnp.sign(moves[:4]) > 0) & (sides != grad[None]) & ~is_level
    falls = ~rises & ~is_level & around.is_inside[None]

    rounding = 64 * eps * (jnp.abs(around.loss) + jnp.abs(around.start_loss) + jnp.sum(jnp.square(scaled)) / 4)
    explained = jnp.sum(jnp.abs(sides * moves[:4]), axis=1)
    is_noise = jnp.any(jnp.abs(losses[:2] + losses[2:4] - 2 * around.loss) > explained[:2] + explained[2:] + rounding)

    # At a kink, the slope jumps by far more than the Hessian explains. On the floor of a valley that bends it does too,
    # but there it is near zero to begin with.
    smooth, jumps = model.root * loose * scaled.max() + diagonal * box, jnp.abs(grads[6] - grad)
    return Slopes(
        rises=rises.any(axis=0),
        falls=falls.any(axis=0),
        is_level=is_level.any(axis=0),
        belongs_at_zero=is_tiny & (grads[4] == 0),
        change=jnp.maximum(smooth, jumps),
        jumps=jnp.any((jumps > 4 * smooth) & (jnp.abs(grad) >= smooth / 100) & (grad != 0)),
        is_noise=is_noise,
        loss_beyond=losses[5],
    )
