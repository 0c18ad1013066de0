"""Gathers and scatters along a short axis, such as that of the classes, as a comparison and a sum, which XLA fuses."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves

_LONGEST_AXIS = 32
_MOST_COMPARISONS = 2**15


def by_comparison(eqn: JaxprEqn, operands: Leaves) -> Leaves | None:
    if (found := _axes(eqn)) is None:
        return None
    (operand, indices, *updates), (axis, places, index_places), mode = operands, found, eqn.params["mode"]
    # All goes into one shape: that of the gathered values, and then the indexed axis.
    picked = updates[0].shape if updates else jaxprs.aval(eqn.outvars[0]).shape
    shape, length, indices = (*picked, operand.shape[axis]), operand.shape[axis], indices[..., 0].astype(int)
    drops = mode == lax.GatherScatterMode.FILL_OR_DROP or (updates and mode != lax.GatherScatterMode.CLIP)
    wanted = lax.broadcast_in_dim(indices if drops else jnp.clip(indices, 0, length - 1), shape, index_places)
    is_hit, order = wanted == lax.broadcasted_iota(wanted.dtype, shape, len(picked)), np.argsort(places)

    def masked(values: Array, places: list[int]) -> Array:
        return lax.select(is_hit, lax.broadcast_in_dim(values, shape, places), jnp.zeros(shape, values.dtype))

    if updates:
        others = tuple(place for place in range(len(shape)) if place not in places)
        sums = lax.reduce_sum(masked(updates[0], list(range(len(picked)))), others)
        return [operand + sums.transpose(np.argsort(order))]
    values = lax.reduce_sum(masked(operand.transpose(order), sorted(places)), (len(picked),))
    if not drops:
        return [values]
    is_inside = lax.broadcast_in_dim((indices >= 0) & (indices < length), picked, index_places)
    return [lax.select(is_inside, values, jnp.full(picked, eqn.params["fill_value"], values.dtype))]


def covers(eqn: JaxprEqn) -> bool:
    return _axes(eqn) is not None


def _axes(eqn: JaxprEqn) -> tuple[int, list[int], list[int]] | None:
    """The indexed axis, and where each axis of the operand and of the indices lies in the common shape."""
    if eqn.primitive.name not in ("gather", "scatter-add"):
        return None
    window, dropped, indexed, operand_batch, index_batch = eqn.params["dimension_numbers"]
    operand, picked = jaxprs.aval(eqn.invars[0]), jaxprs.aval([*eqn.invars[2:], *eqn.outvars][0])
    if len(indexed) != 1 or operand.shape[indexed[0]] > _LONGEST_AXIS or not jnp.issubdtype(operand.dtype, jnp.number):
        return None
    if picked.size * operand.shape[indexed[0]] > _MOST_COMPARISONS:
        return None
    index_places = [place for place in range(picked.ndim) if place not in window]
    sliced = [axis for axis in range(operand.ndim) if axis not in (*dropped, *operand_batch)]
    places = dict(zip(sliced, window, strict=True))
    if any(picked.shape[at] != (1 if axis in indexed else operand.shape[axis]) for axis, at in places.items()):
        return None
    places |= {axis: index_places[at] for axis, at in zip(operand_batch, index_batch, strict=True)}
    places[indexed[0]] = picked.ndim
    return (
        (indexed[0], [places[axis] for axis in range(operand.ndim)], index_places)
        if len(places) == operand.ndim
        else None
    )
