"""Narrow networks on the CPU, with the rows of the batch on the last axis.

XLA vectorises along the last axis, and 10 classes or 32 units fill its vectors badly. Here a product of a batch
and a weight matrix is computed transposed, and what follows from it stays transposed for as long as it can.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves

_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min"}
_VECTOR = 16  # A product whose last axis is shorter than this takes twice as long.


class _Flipped(NamedTuple):
    """A matrix, held as its transpose."""

    transpose: Array


_Value = Array | _Flipped
_Apply = Callable[[JaxprEqn, Leaves], Leaves]


def run(program: ClosedJaxpr, otherwise: _Apply) -> Leaves:
    """The results of a program that has no inputs. Equations that cannot stay transposed go to `otherwise`."""
    return list(map(_plain, _run(program, [], otherwise)))


def is_layer(eqn: JaxprEqn) -> bool:
    """Whether the equation multiplies each row of a matrix by another matrix."""
    if eqn.primitive.name != "dot_general":
        return False
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    return tuple(summed) == (1,) and not batch and all(jaxprs.aval(atom).ndim == 2 for atom in eqn.invars)


def _run(program: ClosedJaxpr, args: list[_Value], otherwise: _Apply) -> list[_Value]:
    return jaxprs.interpret(*jaxprs.unpack(program), args, functools.partial(_apply, otherwise))


def _apply(otherwise: _Apply, eqn: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    name, is_flipped = eqn.primitive.name, [isinstance(value, _Flipped) for value in operands]
    if (callee := jaxprs.callee(eqn)) is not None:
        return _run(callee, operands, otherwise)
    if name == "dot_general" and not eqn.params["dimension_numbers"][1][0] and (is_layer(eqn) or any(is_flipped)):
        arrays = [value.transpose if isinstance(value, _Flipped) else value for value in operands]
        summed = [
            tuple(1 - a if flip else a for a in axes)
            for axes, flip in zip(eqn.params["dimension_numbers"][0], is_flipped, strict=True)
        ]
        if is_layer(eqn):
            return [_Flipped(_bind(eqn, arrays[::-1], dimension_numbers=(tuple(summed[::-1]), ((), ()))))]
        if all(summed):
            product = _bind(eqn, arrays, dimension_numbers=(tuple(summed), ((), ())))
            # The gradient of a last layer's weights is transposed next, and XLA would do that by swapping the operands.
            is_flat = product.ndim == 2 and len(product) < min(product.shape[1], _VECTOR)
            return [lax.optimization_barrier(product) if is_flat else product]
    if any(is_flipped) and name in jaxprs.POINTWISE:
        return [_Flipped(_bind(eqn, list(map(_transposed, operands))))]
    if any(is_flipped) and name in _REDUCTIONS and eqn.params["axes"]:
        return [_bind(eqn, [_transposed(operands[0])], axes=tuple(sorted(1 - axis for axis in eqn.params["axes"])))]
    return list(otherwise(eqn, list(map(_plain, operands))))


def _bind(eqn: JaxprEqn, operands: list[Array], **params: object) -> Array:
    return jaxprs.bind(eqn.replace(params=eqn.params | params), operands)[0]


def _plain(value: _Value) -> Array:
    return value.transpose.T if isinstance(value, _Flipped) else value


def _transposed(value: _Value) -> Array:
    return value.transpose if isinstance(value, _Flipped) else jnp.transpose(value) if jnp.ndim(value) else value
