"""Products in the forms that XLA's CPU back end is quick with."""

import math

import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves

_LARGEST_TRANSPOSE = 2**20


def transposes(shared: Leaves) -> dict[int, Array]:
    """Those of the data matrices, by their ids. Make them outside the loop, where XLA would form one at every step."""
    return {id(a): a.T for a in shared if a.ndim == 2 and a.size <= _LARGEST_TRANSPOSE}


def vector_first(transposed: dict[int, Array], eqn: JaxprEqn, operands: Leaves) -> Leaves | None:
    """A data matrix times each lane's vector, as one product that leaves the data's rows on the last axis."""
    if eqn.primitive.name != "dot_general" or sorted(x.ndim for x in operands) != [1, 2]:
        return None
    (summed, batch), side = eqn.params["dimension_numbers"], int(operands[1].ndim == 2)
    if not summed[0] or batch[0]:
        return None
    matrix, (axis,) = operands[side], summed[side]
    if len(matrix) > matrix.shape[1] and id(matrix) in transposed:
        matrix, axis = transposed[id(matrix)], 1 - axis
    numbers = ((0,), (axis,)), batch
    return jaxprs.bind(eqn.replace(params=eqn.params | {"dimension_numbers": numbers}), [operands[1 - side], matrix])


def sum_of_rows(eqn: JaxprEqn, operands: Leaves) -> Leaves | None:
    """As in a bias's gradient. XLA sums along a leading axis slowly, unless it makes several kernels of the sum."""
    if eqn.primitive.name != "reduce_sum" or operands[0].ndim != 2 or tuple(eqn.params["axes"]) != (0,):
        return None
    (rows,) = operands
    return [lax.full(rows.shape[:1], 1, rows.dtype) @ rows] if rows.dtype in (np.float32, np.float64) else None


def as_matrices(eqn: JaxprEqn, operands: Leaves) -> Leaves | None:
    """A sum over several leading axes, as in a weight's gradient, for which XLA would transpose a side slowly."""
    if eqn.primitive.name != "dot_general":
        return None
    (left, right), batch = eqn.params["dimension_numbers"]
    lead = tuple(range(len(left)))
    if batch[0] or len(left) < 2 or tuple(left) != lead or tuple(right) != lead:
        return None
    a, b = (x.reshape(math.prod(x.shape[: len(left)]), -1) for x in operands)
    out = jaxprs.aval(eqn.outvars[0])
    return [lax.dot_general(a, b, (((0,), (0,)), ((), ())), eqn.params["precision"], out.dtype).reshape(out.shape)]
