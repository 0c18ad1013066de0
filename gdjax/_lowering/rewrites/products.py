"""Products in the forms that XLA's CPU back end is quick with."""

import math

from jax import lax
from jax.extend.core import JaxprEqn

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves


def vector_first(eqn: JaxprEqn, operands: Leaves) -> Leaves | None:
    """A data matrix times each lane's vector, as one product that leaves the data's rows on the last axis."""
    if eqn.primitive.name != "dot_general" or [x.ndim for x in operands] != [2, 1]:
        return None
    (left, right), batch = eqn.params["dimension_numbers"]
    if not left or batch[0]:
        return None
    return jaxprs.bind(eqn.replace(params=eqn.params | {"dimension_numbers": ((right, left), batch)}), operands[::-1])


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
