"""A small program as operations on single numbers, which a GPU's thread needs and a CPU keeps in registers."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import is_traced, widened

T = TypeVar("T")
Cells = np.ndarray  # An array of objects, each of which is one traced or plain number.

_TINY_CARRY, _TINY_WORK = 32, 128
_MOVES = {
    "broadcast_in_dim",
    "concatenate",
    "pad",
    "reshape",
    "rev",
    "slice",
    "split",
    "squeeze",
    "stack",
    "tile",
    "transpose",
    "unstack",
}
_FOLDS: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


def covers(eqn: JaxprEqn) -> bool:
    name, avals = eqn.primitive.name, [jaxprs.aval(atom) for atom in (*eqn.invars, *eqn.outvars)]
    if eqn.effects or not all(aval.size and isinstance(aval.dtype, np.dtype) for aval in avals):
        return False
    if name == "dot_general":
        return avals[-1].dtype != bool
    return name in (*jaxprs.POINTWISE, *_MOVES, *_FOLDS, "iota") or _keeps_bits(eqn) or jaxprs.callee(eqn) is not None


def cells(items: Iterable[object], shape: tuple[int, ...]) -> Cells:
    return np.fromiter(items, object, math.prod(shape)).reshape(shape)


def run(program: ClosedJaxpr, args: Sequence[Cells]) -> list[Cells]:
    jaxpr, consts = jaxprs.unpack(program)
    return jaxprs.interpret(
        jaxpr,
        list(map(_constant, consts)),
        args,
        _apply,
        lambda atom: _constant(np.asarray(atom.val, jaxprs.aval(atom).dtype)),
    )


def while_loop(goes_on: Callable[[T], Array], body: Callable[[T], T], first: T) -> T:
    """`lax.while_loop`, on single numbers if it is tiny. A CPU stalls on copying an array that it has just written."""
    leaves = jax.tree.leaves(first)
    if sum(leaf.size for leaf in leaves) > _TINY_CARRY:
        return lax.while_loop(goes_on, body, first)
    programs = jax.make_jaxpr(goes_on)(first), jax.make_jaxpr(body)(first)
    # Under the user's own transformations, a custom derivative must stay in place.
    equations = (eqn for program in programs for eqn in jaxprs.equations(program.jaxpr))
    is_covered = all(covers(eqn) and "custom" not in eqn.primitive.name for eqn in equations)
    # A step may read a few numbers of a large array, which must not be taken apart.
    data = sum(np.size(const) for program in programs for const in jaxprs.unpack(program)[1])
    if not is_covered or max(jaxprs.cost(programs[1].jaxpr).work, data) > _TINY_WORK:
        return lax.while_loop(goes_on, body, first)

    def apply(program: ClosedJaxpr, numbers: list[list[Array]]) -> list[list[Array]]:
        results = run(program, [cells(part, leaf.shape) for part, leaf in zip(numbers, leaves, strict=True)])
        return [list(map(jnp.asarray, result.flat)) for result in results]

    start = [list(_constant(leaf).flat) for leaf in leaves]
    last = lax.while_loop(
        lambda numbers: apply(programs[0], numbers)[0][0], functools.partial(apply, programs[1]), start
    )
    return jax.tree.unflatten(
        jax.tree.structure(first),
        (jnp.array(part, leaf.dtype).reshape(leaf.shape) for part, leaf in zip(last, leaves, strict=True)),
    )


def _constant(value: Array | np.ndarray) -> Cells:
    return cells(jnp.unstack(value.ravel()) if is_traced(value) else np.asarray(value).flat, np.shape(value))


def _keeps_bits(eqn: JaxprEqn) -> bool:
    return (
        eqn.primitive.name == "bitcast_convert_type"
        and jaxprs.aval(eqn.invars[0]).shape == jaxprs.aval(eqn.outvars[0]).shape
    )


def _apply(eqn: JaxprEqn, operands: list[Cells]) -> list[Cells]:
    if (callee := jaxprs.callee(eqn)) is not None:
        return run(callee, operands)
    name, result = eqn.primitive.name, jaxprs.aval(eqn.outvars[0])
    if name == "iota":
        return [_constant(np.indices(result.shape, result.dtype)[eqn.params["dimension"]])]
    if name in _MOVES:
        return _move(eqn, operands)
    if name in _FOLDS:
        rows = _last(operands[0], eqn.params["axes"]).reshape(result.size, -1)
        return [cells((_fold(_FOLDS[name], row, result.dtype) for row in rows), result.shape)]
    if name == "dot_general":
        return [_dot(eqn, *operands)]
    # The sum of two cotangents has no lowering of its own inside a reducer.
    one = lax.add if name == "add_any" else lambda *numbers: jaxprs.bind(eqn, numbers)[0]
    return [cells(map(one, *(np.broadcast_to(x, result.shape).flat for x in operands)), result.shape)]


def _move(eqn: JaxprEqn, operands: list[Cells]) -> list[Cells]:
    """An operation that only moves numbers about is run on their positions."""
    pool, ends = np.concatenate([x.ravel() for x in operands]), np.cumsum([x.size for x in operands])
    places = [
        np.arange(end - x.size, end, dtype=np.int32).reshape(x.shape) for x, end in zip(operands, ends, strict=True)
    ]
    with jax.core.eval_context(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        return [pool[np.ravel(moved)].reshape(moved.shape) for moved in jaxprs.bind(eqn, jax.device_put(places))]


def _dot(eqn: JaxprEqn, left: Cells, right: Cells) -> Cells:
    (summed, batch), result = eqn.params["dimension_numbers"], jaxprs.aval(eqn.outvars[0])
    length, count = (math.prod(left.shape[axis] for axis in axes[0]) for axes in (summed, batch))
    rows, columns = (
        _last(side, (*batch[i], *summed[i])).reshape(-1, count, length).swapaxes(0, 1)
        for i, side in enumerate((left, right))
    )

    def product(a: Array, b: Array) -> Array:
        return lax.mul(*(lax.convert_element_type(x, widened(result.dtype)) for x in (a, b)))

    pairs = ((row, column) for a, b in zip(rows, columns, strict=True) for row in a for column in b)
    return cells((_fold(lax.add, map(product, *pair), result.dtype) for pair in pairs), result.shape)


def _fold(combine: Callable[[Array, Array], Array], numbers: Iterable[Array], dtype: np.dtype) -> Array:
    wide = (lax.convert_element_type(number, widened(dtype)) for number in numbers)
    return lax.convert_element_type(functools.reduce(combine, wide), dtype)


def _last(array: Cells, axes: Sequence[int]) -> Cells:
    return np.moveaxis(array, axes, range(-len(axes), 0))
