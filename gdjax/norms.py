"""Norms over all the leaves of a tree that neither overflow nor underflow."""

import functools
import math
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gdjax.trees import Array, Leaves, Tree


def norm(tree: Tree, ord: float = 2) -> Array:
    leaves = _magnitudes(tree)
    if ord == math.inf:
        return functools.reduce(jnp.maximum, (jnp.max(leaf, initial=0) for leaf in leaves))
    total = functools.reduce(operator.add, map(jnp.sum, leaves))
    if ord == 1:
        return total
    unit = _power_of_two(total)
    # The cap is never reached by finite values. It keeps XLA from squaring a constant scale first, which overflows.
    length = jnp.sqrt(_sum_of_squares(jnp.minimum(leaf * (1 / unit), 4) for leaf in leaves)) * unit
    return jnp.where(total == 0, 0, length)  # The root's derivative at 0 is not finite.


def norm_within(tree: Tree, radius: Array, ord: float = 2) -> Array:
    """`norm(tree, ord) <= radius`, cheap enough for every step.

    Measured in units of the radius, the squares overflow only far outside it and underflow only far inside.
    """
    leaves = _magnitudes(tree)
    radius = jnp.asarray(radius).astype(leaves[0].dtype)
    if ord != 2:
        return norm(leaves, ord) <= radius
    scale = 1 / _power_of_two(radius)
    return _sum_of_squares(leaf * scale for leaf in leaves) <= jnp.square(radius * scale)


def all_finite(tree: Tree) -> Array:
    """Zero times anything else is NaN, and a sum of floats vectorises better than one of booleans."""
    return functools.reduce(operator.and_, (jnp.sum(0 * leaf) == 0 for leaf in jax.tree.leaves(tree)))


def _magnitudes(tree: Tree) -> Leaves:
    """Absolute values in one type, no narrower than float32."""
    leaves = [jnp.abs(leaf) for leaf in jax.tree.leaves(tree)]
    dtype = np.float64 if any(leaf.dtype == np.float64 for leaf in leaves) else np.float32
    return [leaf.astype(dtype) for leaf in leaves]


def _sum_of_squares(leaves: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, (jnp.sum(jnp.square(leaf)) for leaf in leaves))


def _power_of_two(x: Array) -> Array:
    """A power of two near `x` whose reciprocal is a normal number too. Scaling by it is exact."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(jnp.clip(lax.stop_gradient(x), info.tiny, 1 / info.tiny), f"int{info.bits}")
    return lax.bitcast_convert_type(bits & -(1 << info.nmant), x.dtype)
