"""Norms over all the leaves of a tree that neither overflow nor underflow."""

import functools
import math
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax._tracing.trees import Leaves


def norm(tree: object, ord: float = 2) -> Array:
    leaves = _magnitudes(tree)
    if ord == math.inf:
        return functools.reduce(jnp.maximum, (jnp.max(leaf, initial=0) for leaf in leaves))
    size = total(leaves)
    if ord == 1:
        return size
    unit = power_of_two(size)
    # Finite values never reach the cap of 4. It keeps XLA from squaring a constant scale first, which overflows.
    length = jnp.sqrt(total(jnp.square(jnp.minimum(leaf * (1 / unit), 4)) for leaf in leaves)) * unit
    return jnp.where(size == 0, 0, length)  # The root's derivative at 0 is not finite.


def plain_norm(tree: object) -> Array:
    """The 2-norm in one pass, where `norm` takes two. In float32 it holds from 1e-19 to 1e19."""
    return jnp.sqrt(total(map(jnp.square, _magnitudes(tree))))


def norm_within(tree: object, radius: Array, ord: float = 2) -> Array:
    """`norm(tree, ord) <= radius` in one pass, which is cheap enough for every step.

    Measured in units of the radius, the squares overflow only far outside it and underflow only far inside.
    """
    leaves = _magnitudes(tree)
    radius = jnp.asarray(radius).astype(leaves[0].dtype)
    if ord != 2:
        return norm(leaves, ord) <= radius
    scale = 1 / power_of_two(radius)
    return total(jnp.square(leaf * scale) for leaf in leaves) <= jnp.square(radius * scale)


def all_finite(tree: object) -> Array:
    """Whether there is no NaN or inf. Zero times either is NaN, and floats sum faster than booleans."""
    sums = _sums(0 * leaf for leaf in jax.tree.leaves(tree))
    return functools.reduce(operator.and_, (value == 0 for value in sums))


def total(leaves: Iterable[Array]) -> Array:
    """The sum of all entries of arrays of one type."""
    return functools.reduce(operator.add, _sums(leaves))


def _sums(leaves: Iterable[Array]) -> Leaves:
    """One sum for each shape and type. XLA adds like arrays in one kernel, but needs several for each reduction."""
    groups: dict[object, Leaves] = {}
    for leaf in leaves:
        groups.setdefault((leaf.shape, leaf.dtype), []).append(leaf)
    return [jnp.sum(functools.reduce(operator.add, group)) for group in groups.values()]


def _magnitudes(tree: object) -> Leaves:
    """Absolute values in one type, no narrower than float32."""
    leaves = [jnp.abs(leaf) for leaf in jax.tree.leaves(tree)]
    dtype = np.float64 if any(leaf.dtype == np.float64 for leaf in leaves) else np.float32
    return [leaf.astype(dtype) for leaf in leaves]


def power_of_two(x: Array) -> Array:
    """A power of two near `x` whose reciprocal is a normal number too. Scaling by it is exact."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(jnp.clip(lax.stop_gradient(x), info.tiny, 1 / info.tiny), f"int{info.bits}")
    return lax.bitcast_convert_type(bits & -(1 << info.nmant), x.dtype)
