"""Random numbers that `jax.vmap` would change.

Under `vmap`, XLA's own generator, which `rbg` and `unsafe_rbg` keys use, draws all lanes' numbers from the first
lane's key. So here the lanes take their turns at those equations, and are mapped as usual at all others.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from gdjax._tracing import jaxprs
from gdjax._tracing.program import Code, Program
from gdjax._tracing.trees import Leaves, is_key

T = TypeVar("T")

_THREEFRY = "key<fry>"  # Its numbers are plain arithmetic on the key, which `vmap` keeps.
_DRAWS = "random_bits", "random_fold_in", "random_gamma", "random_split"


class Lanes(NamedTuple):
    """A value that differs by lane. Any other value is shared."""

    array: Array


Value = Lanes | Array


def vmap_for(problem: object) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`jax.vmap`, or its slower stand-in if the tree `problem` has a program or a key that needs one."""
    leaves = jax.tree.leaves(problem, is_leaf=lambda part: isinstance(part, Program))
    has_keys = any(is_key(leaf) and leaf.dtype.name != _THREEFRY for leaf in leaves)
    has_draws = any(isinstance(leaf, Program) and _draws_in(leaf.code) for leaf in leaves)
    is_default = jax.config.values["jax_default_prng_impl"] == "threefry2x32"  # Old-style keys go by it.
    return _vmap if has_keys or has_draws or not is_default else jax.vmap


def in_each_lane(eqn: JaxprEqn, operands: Sequence[Value], axis: int) -> list[Value]:
    """The results of an equation whose operands have their lanes, if any, along `axis`."""

    def one(own: Leaves) -> Leaves:
        rest = iter(own)
        return jaxprs.bind(eqn, [next(rest) if isinstance(value, Lanes) else value for value in operands])

    own = [value.array for value in operands if isinstance(value, Lanes)]
    if not _draws(eqn):
        return list(map(Lanes, jax.vmap(one, axis, axis)(own)))
    results = lax.map(one, [jnp.moveaxis(array, axis, 0) for array in own])
    return [Lanes(jnp.moveaxis(result, 0, axis)) for result in results]


def _vmap(fun: Callable[..., T]) -> Callable[..., T]:
    def mapped(*args: object) -> T:
        leaves = jax.tree.leaves(args)
        one_lane = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), args)
        program, shapes = jax.make_jaxpr(fun, return_shape=True)(*one_lane)
        outputs = [
            value.array if isinstance(value, Lanes) else lax.broadcast(value, (len(leaves[0]),))
            for value in _run(program, list(map(Lanes, leaves)))
        ]
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return mapped


def _run(program: ClosedJaxpr, args: list[Value]) -> list[Value]:
    return jaxprs.interpret(*jaxprs.unpack(program), args, _apply)


def _apply(eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
    if len(shared := [value for value in operands if not isinstance(value, Lanes)]) == len(operands):
        return jaxprs.bind(eqn, shared)
    if eqn.primitive.name == "jit" and _draws(eqn):
        return _run(eqn.params["jaxpr"], operands)
    return in_each_lane(eqn, operands, 0)


def _draws(eqn: JaxprEqn) -> bool:
    """Whether the equation, or one inside it, may use XLA's generator."""
    if eqn.primitive.name in _DRAWS:
        return jaxprs.aval(eqn.invars[0]).dtype.name != _THREEFRY
    inside = (inner for body in jaxprs_in_params(eqn.params) for inner in body.eqns)
    return eqn.primitive.name == "rng_bit_generator" or any(map(_draws, inside))


@functools.lru_cache(128)
def _draws_in(code: Code) -> bool:
    return any(map(_draws, code.jaxpr.eqns))
