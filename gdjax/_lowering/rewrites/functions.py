"""Functions that XLA's CPU back end computes in a slow way."""

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves


def covers(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "log1p" and jaxprs.aval(eqn.outvars[0]).dtype in (np.float32, np.float64)


def log1p(eqn: JaxprEqn, operands: Leaves) -> Leaves | None:
    """The logarithm of the rounded sum, corrected for that rounding (Kahan). Every logistic loss has one."""
    if not covers(eqn):
        return None
    (x,) = operands
    rounded = jnp.maximum(1 + x, -1)  # The maximum changes no result, but keeps XLA from cancelling the ones.
    return [jnp.where((rounded == 1) | (rounded == jnp.inf), x, jnp.log(rounded) * (x / (rounded - 1)))]
