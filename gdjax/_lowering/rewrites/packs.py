"""Cutting a pack into its leaves, with one kernel for each shape and not for each leaf."""

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gdjax._tracing.trees import Leaves

_MANY = 8


def cut_at_offsets(eqn: JaxprEqn, operands: Leaves) -> Leaves | None:
    """XLA compiles equal kernels once. Those of like layers are equal if their offsets are data, behind a barrier."""
    if eqn.primitive.name != "split" or len(eqn.outvars) < _MANY:
        return None
    sizes, axis = list(map(int, eqn.params["sizes"])), eqn.params["axis"]
    offsets = lax.optimization_barrier(list(np.cumsum([0, *sizes[:-1]], dtype=np.uint32)))
    return [lax.dynamic_slice_in_dim(operands[0], at, size, axis) for at, size in zip(offsets, sizes, strict=True)]
