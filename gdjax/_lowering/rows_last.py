"""Narrow networks on the CPU, with the rows of the batch on the last axis.

XLA vectorises along the last axis, and 10 classes or 32 units fill its vectors badly. Here a product of a batch
and a weight matrix is computed transposed, and what follows from it stays transposed for as long as it can.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gdjax._descent.loss import Loss, Value
from gdjax._descent.objective import Objective
from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves, node

_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min"}


class _Flipped(NamedTuple):
    """A matrix, held as its transpose."""

    transpose: Array


_Value = Array | _Flipped


@node
class _RowsLastLoss(Loss):
    def __call__(self, params: Leaves, model_state: Leaves, draws: Sequence[ArrayTree]) -> tuple[Value, Leaves]:
        program, shapes = jax.make_jaxpr(lambda: Loss.__call__(self, params, model_state, draws), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), map(_plain, _run(program, [])))


def with_rows_last(objective: Objective) -> Objective:
    """The same objective, up to rounding."""

    def is_loss(part: object) -> bool:
        return isinstance(part, Loss)

    return jax.tree.map(
        lambda x: _RowsLastLoss(x.program, x.has_gradient) if is_loss(x) else x, objective, is_leaf=is_loss
    )


def is_layer(eqn: JaxprEqn) -> bool:
    """Whether the equation multiplies each row of a matrix by another matrix."""
    if eqn.primitive.name != "dot_general":
        return False
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    return tuple(summed) == (1,) and not batch and all(jaxprs.aval(atom).ndim == 2 for atom in eqn.invars)


def _run(program: ClosedJaxpr, args: list[_Value]) -> list[_Value]:
    return jaxprs.interpret(*jaxprs.unpack(program), args, _apply)


def _apply(eqn: JaxprEqn, operands: list[_Value]) -> list[_Value]:
    name, is_flipped = eqn.primitive.name, [isinstance(value, _Flipped) for value in operands]
    if (callee := jaxprs.callee(eqn)) is not None:
        return _run(callee, operands)
    if name == "dot_general" and not eqn.params["dimension_numbers"][1][0] and (is_layer(eqn) or any(is_flipped)):
        arrays = [value.transpose if isinstance(value, _Flipped) else value for value in operands]
        summed = [
            tuple(1 - a if flip else a for a in axes)
            for axes, flip in zip(eqn.params["dimension_numbers"][0], is_flipped, strict=True)
        ]
        if is_layer(eqn):
            return [_Flipped(_bind(eqn, arrays[::-1], dimension_numbers=(tuple(summed[::-1]), ((), ()))))]
        if all(summed):
            return [_bind(eqn, arrays, dimension_numbers=(tuple(summed), ((), ())))]
    if any(is_flipped) and name in jaxprs.POINTWISE:
        return [_Flipped(_bind(eqn, list(map(_transposed, operands))))]
    if any(is_flipped) and name in _REDUCTIONS and eqn.params["axes"]:
        return [_bind(eqn, [_transposed(operands[0])], axes=tuple(sorted(1 - axis for axis in eqn.params["axes"])))]
    return list(jaxprs.bind(eqn, list(map(_plain, operands))))


def _bind(eqn: JaxprEqn, operands: list[Array], **params: object) -> Array:
    return jaxprs.bind(eqn.replace(params=eqn.params | params), operands)[0]


def _plain(value: _Value) -> Array:
    return value.transpose.T if isinstance(value, _Flipped) else value


def _transposed(value: _Value) -> Array:
    return value.transpose if isinstance(value, _Flipped) else jnp.transpose(value) if jnp.ndim(value) else value
