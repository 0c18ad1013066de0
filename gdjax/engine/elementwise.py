"""A `vmap` for small programs on the CPU, whose every operation is elementwise across lanes.

`jax.vmap` puts lanes first, so XLA vectorises along the tiny axes of the problem, or not at all. Here lanes are
the last axis of every array, and products become multiplications and sums of whole rows of lanes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from gdjax import jaxprs
from gdjax.trees import Array, Tree

_POINTWISE = """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite
    le lgamma digamma log log1p logistic lt max min mul ne neg nextafter not one_minus_square or pow real rem round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub
    tan tanh xor""".split()  # noqa: SIM905
_OTHER_SIMPLE = """argmax argmin bitcast_convert_type broadcast_in_dim concatenate cond cumsum dynamic_slice
    dynamic_update_slice iota pad reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reshape rev scan
    slice split squeeze stack tile transpose unstack while gather""".split()  # noqa: SIM905


class Lanes(NamedTuple):
    """A value that differs by lane, along its last axis. Any other value is shared."""

    array: Array


def across_lanes(fun: Callable[..., Tree]) -> Callable[..., Tree]:
    """Like `jax.vmap(fun, in_axes=-1, out_axes=-1)`."""

    def mapped(*args: Tree) -> Tree:
        leaves = jax.tree.leaves(args)
        width = leaves[0].shape[-1]
        one_lane = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), args)
        program, shapes = jax.make_jaxpr(fun, return_shape=True)(*one_lane)
        outputs = _run(program, list(map(Lanes, leaves)), width)
        return jax.tree.structure(shapes).unflatten(_spread(value, width) for value in outputs)

    return mapped


def covers(jaxpr: Any) -> bool:
    return all(_is_simple(eqn) or eqn.primitive.name == "dot_general" for eqn in jaxprs.equations(jaxpr))


def as_one_kernel(fun: Callable[..., Tree]) -> Callable[..., Tree]:
    """Ask XLA:CPU to emit `fun`, loops and all, as one function, where it otherwise dispatches each operation.

    It does so by itself only below a size limit. It cannot for library calls, so those leave `fun` as it is.
    """

    def fused(*args: Tree) -> Tree:
        program, shapes = jax.make_jaxpr(jax.jit(fun), return_shape=True)(*args)
        is_simple = all(map(_is_simple, jaxprs.equations(program.jaxpr)))

        def call(eqn: Any, operands: list[Array]) -> list[Array]:
            with set_xla_metadata(**({"xla_cpu_small_call": "true", "inlineable": "false"} if is_simple else {})):
                return eqn.primitive.bind(*operands, **eqn.params)

        outputs = jaxprs.interpret(*jaxprs.unpack(program), jax.tree.leaves(args), call)
        return jax.tree.structure(shapes).unflatten(outputs)

    return fused


def _is_simple(eqn: Any) -> bool:
    name = eqn.primitive.name
    return not eqn.effects and (name in _POINTWISE or name in _OTHER_SIMPLE or jaxprs.callee(eqn) is not None)


def _run(program: Any, args: list[Any], width: int) -> list[Any]:
    return jaxprs.interpret(*jaxprs.unpack(program), args, functools.partial(_apply, width))


def _apply(width: int, eqn: Any, operands: list[Any]) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    if (callee := jaxprs.callee(eqn)) is not None:
        return _run(callee, operands, width)
    if name == "dot_general":
        return [_dot(eqn, *operands)]
    if not any(isinstance(value, Lanes) for value in operands):
        return jaxprs.bind(eqn, operands)
    shape = (*eqn.outvars[0].aval.shape, width) if eqn.outvars else ()
    if name in _POINTWISE:
        return [Lanes(*jaxprs.bind(eqn, [_broadcast(_spread(value, width), shape) for value in operands]))]
    if name == "broadcast_in_dim":
        return [
            Lanes(lax.broadcast_in_dim(operands[0].array, shape, (*params["broadcast_dimensions"], len(shape) - 1)))
        ]
    if name == "reshape" and params["dimensions"] is None:
        return [Lanes(lax.reshape(operands[0].array, shape))]
    if name == "pad" and not isinstance(operands[1], Lanes):
        return [Lanes(lax.pad(operands[0].array, operands[1], (*params["padding_config"], (0, 0, 0))))]
    if name == "concatenate":
        return [Lanes(lax.concatenate([_spread(value, width) for value in operands], params["dimension"]))]
    axes = [-1 if isinstance(value, Lanes) else None for value in operands]
    arrays = [value.array if isinstance(value, Lanes) else value for value in operands]
    return list(map(Lanes, jax.vmap(lambda *xs: jaxprs.bind(eqn, xs), axes, -1)(*arrays)))


def _dot(eqn: Any, left: Any, right: Any) -> Any:
    """Line both sides up as (summed, batch, left's own, right's own, lanes), multiply, and sum."""
    summed, batch = eqn.params["dimension_numbers"]
    dtype = eqn.outvars[0].aval.dtype
    wide = jnp.float32 if dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating) else dtype
    sides = [value.array if isinstance(value, Lanes) else jnp.asarray(value)[..., None] for value in (left, right)]
    shared = len(summed[0]) + len(batch[0])
    own = [side.ndim - 1 - shared for side in sides]
    gaps = range(shared + own[0], shared + sum(own)), range(shared, shared + own[0])
    first, second = (
        jnp.expand_dims(jnp.moveaxis(side.astype(wide), (*summed[i], *batch[i]), range(shared)), tuple(gaps[i]))
        for i, side in enumerate(sides)
    )
    product = jnp.sum(first * second, axis=tuple(range(len(summed[0])))).astype(dtype)
    return Lanes(product) if isinstance(left, Lanes) or isinstance(right, Lanes) else product[..., 0]


def _spread(value: Any, width: int) -> Array:
    if isinstance(value, Lanes):
        return value.array
    shape = jnp.shape(value)
    return lax.broadcast_in_dim(value, (*shape, width), range(len(shape)))


def _broadcast(array: Array, shape: tuple[int, ...]) -> Array:
    return lax.broadcast_in_dim(array, shape, range(len(shape) - array.ndim, len(shape)))
