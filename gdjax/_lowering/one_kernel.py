"""A whole stage as one function on the CPU, loops and all."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import split

T = TypeVar("T")

# These name the axes that they work on, so one more at the end changes nothing.
ON_LEADING_AXES = """argmax argmin concatenate cumsum reduce_and reduce_max reduce_min reduce_or reduce_prod rev split
    squeeze stack unstack""".split()  # noqa: SIM905
_OTHER_SIMPLE = """bitcast_convert_type broadcast_in_dim cond dynamic_slice dynamic_update_slice gather iota pad
    platform_index optimization_barrier reduce_sum reshape scan slice tile transpose while""".split()  # noqa: SIM905


def as_one_kernel(fun: Callable[..., T]) -> Callable[..., tuple[T, Array]]:
    """Ask XLA:CPU to emit `fun` as one function, where it otherwise dispatches each operation.

    It does so by itself only below a size limit. It cannot for library calls, so those leave `fun` as it is.
    XLA aborts if such a function ignores an argument. So a second result reads them all, and must be kept.
    """

    def with_witness(*args: object) -> tuple[T, Array]:
        firsts = [leaf[(0,) * leaf.ndim].astype(bool) for leaf in split(args)[0] if leaf.size]
        return fun(*args), functools.reduce(jnp.logical_xor, firsts)

    def fused(*args: object) -> tuple[T, Array]:
        program, shapes = jax.make_jaxpr(jax.jit(with_witness), return_shape=True)(*args)
        (eqn,) = program.jaxpr.eqns
        is_simple = all(map(needs_no_library, jaxprs.equations(program.jaxpr))) and all(
            jaxprs.aval(v).size for v in eqn.invars
        )

        def call(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
            with set_xla_metadata(**({"xla_cpu_small_call": "true", "inlineable": "false"} if is_simple else {})):
                return eqn.primitive.bind(*operands, **eqn.params)

        return jax.tree.unflatten(
            jax.tree.structure(shapes), jaxprs.interpret(*jaxprs.unpack(program), jax.tree.leaves(args), call)
        )

    return fused


def needs_no_library(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return not eqn.effects and (
        name in (*jaxprs.POINTWISE, *ON_LEADING_AXES, *_OTHER_SIMPLE) or jaxprs.callee(eqn) is not None
    )
