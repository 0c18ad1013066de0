"""Convolutions as slices and one product. Inside a loop, XLA's own are over ten times slower on the CPU."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves

_MOST_SLICES = 64
_MOST_BYTES = 2**28  # The slices hold the input many times over.


def convolve(eqn: JaxprEqn, operands: Leaves) -> Leaves | None:
    if eqn.primitive.name != "conv_general_dilated":
        return None
    params, result = eqn.params, jaxprs.aval(eqn.outvars[0])
    image_axes, kernel_axes, out_axes = params["dimension_numbers"]
    image, kernel = operands[0].transpose(image_axes), operands[1].transpose(kernel_axes)  # (n, c, ...) and (o, c, ...)
    taps, places = kernel.shape[2:], tuple(result.shape[axis] for axis in out_axes[2:])
    slices = min(math.prod(taps), math.prod(places))
    if not (image.size and 0 < slices <= _MOST_SLICES and slices * image.size * image.dtype.itemsize <= _MOST_BYTES):
        return None
    spacing = [(low, high, gap - 1) for (low, high), gap in zip(params["padding"], params["lhs_dilation"], strict=True)]
    strides, dilation = params["window_strides"], params["rhs_dilation"]

    def one_group(image: Array, kernel: Array) -> Array:
        def product(rows: Array, columns: Array, axis: int) -> Array:
            return lax.dot_general(rows, columns, (((axis,), (0,)), ((), ())), params["precision"], result.dtype)

        count, features = len(image), len(kernel)
        if slices == math.prod(taps):
            patches = _patches(jnp.moveaxis(image, 1, -1), spacing, taps, dilation, places, strides)
            out = product(patches, jnp.moveaxis(kernel, (1, 0), (-2, -1)).reshape(-1, features), 1)
            return jnp.moveaxis(out.reshape(count, *places, features), -1, 1)
        # In a kernel's gradient, the kernel is the large one. The same patches serve, with the roles swapped.
        patches = _patches(jnp.moveaxis(image, 0, -1), spacing, places, strides, taps, dilation)
        out = product(patches, jnp.moveaxis(kernel, 0, -1).reshape(-1, features), 0)
        return jnp.moveaxis(out.reshape(*places, count, features), (-2, -1), (0, 1))

    if (groups := params["feature_group_count"] * params["batch_group_count"]) == 1:
        out = one_group(image, kernel)
    else:
        axis = 0 if params["batch_group_count"] > 1 else 1
        out = jax.vmap(one_group, out_axes=1)(
            jnp.stack(jnp.split(image, groups, axis)), jnp.stack(jnp.split(kernel, groups))
        )
        out = out.reshape(len(out), -1, *places)
    return [out.transpose(np.argsort(out_axes))]


def _patches(
    image: Array,
    spacing: Sequence[tuple[int, int, int]],
    shifts: Sequence[int],
    between: Sequence[int],
    sizes: Sequence[int],
    within: Sequence[int],
) -> Array:
    """A matrix with a row for each place in a slice of `sizes`, and the image's last axis once for each shift."""
    padded = lax.pad(image, jnp.zeros((), image.dtype), [(0, 0, 0), *spacing, (0, 0, 0)])
    extent = (np.array(sizes) - 1) * within + 1
    starts = (np.multiply(shift, between) for shift in np.ndindex(*shifts))
    ends = len(padded), padded.shape[-1]
    parts = [lax.slice(padded, (0, *at, 0), (ends[0], *(at + extent), ends[1]), (1, *within, 1)) for at in starts]
    return jnp.concatenate(parts, axis=-1).reshape(len(padded) * math.prod(sizes), -1)
