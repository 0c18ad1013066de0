"""Many small arrays as one vector.

XLA compiles and launches a kernel for each operation on each array. So a solver works on packs of neighbouring
leaves, and an optimizer that treats all leaves alike is run once for each pack.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves, is_traced

T = TypeVar("T")
Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Packing:
    """Packs keep the order of the leaves, and a pack of one leaf is that leaf. Any leading axes are kept."""

    packs: tuple[Shapes, ...]  # The shapes of each pack's leaves.

    def group(self, leaves: Iterable[T]) -> list[list[T]]:
        rest = iter(leaves)
        return [list(itertools.islice(rest, len(shapes))) for shapes in self.packs]

    def pack(self, leaves: Iterable[Array]) -> Leaves:
        return list(map(join, self.group(leaves), self.packs))

    def unpack(self, packs: Iterable[Array]) -> Leaves:
        return [leaf for pack, shapes in zip(packs, self.packs, strict=True) for leaf in _cut(pack, shapes)]

    def for_state(self, leaves: Leaves) -> "Packing":
        """The packing of other leaves, which makes a pack wherever they repeat the shapes of one of these."""
        packs: list[Shapes] = []
        while rest := leaves[sum(map(len, packs)) :]:
            like = tuple(leaf.shape for leaf in itertools.takewhile(lambda leaf: leaf.dtype == rest[0].dtype, rest))
            packs.append(max((s for s in self.packs if like[: len(s)] == s), key=len, default=like[:1]))
        return Packing(tuple(packs))


def join(leaves: Leaves, shapes: Shapes) -> Array:
    if len(leaves) == 1:
        return leaves[0]
    leading, xp = leaves[0].shape[: leaves[0].ndim - len(shapes[0])], jnp if is_traced(leaves) else np
    return xp.concatenate([a.reshape(*leading, math.prod(s)) for a, s in zip(leaves, shapes, strict=True)], axis=-1)


def _cut(pack: Array, shapes: Shapes) -> Leaves:
    if len(shapes) == 1:
        return [pack]
    sizes = list(map(math.prod, shapes))
    xp: ModuleType = jnp if is_traced(pack) else np
    parts = xp.split(pack, np.cumsum(sizes[:-1]), axis=-1)
    return [part.reshape(pack.shape[:-1] + shape) for part, shape in zip(parts, shapes, strict=True)]


class _View(NamedTuple):
    """A leaf that is part of a pack."""

    pack: Array
    shapes: Shapes
    place: int


class _Uniform(NamedTuple):
    """An array that holds one value throughout."""

    scalar: Array
    shape: tuple[int, ...]


_Value = Array | _View | _Uniform


def on_packs(
    fun: Callable[[Leaves], Leaves], packs: Leaves, packing: Packing, results: Callable[[], Packing]
) -> tuple[Leaves, ClosedJaxpr | None]:
    """`fun` on the leaves of `packs`. What it does alike to all the leaves of a pack is done to the pack.

    Once `fun` has been called, `results()` says how to pack what it returned. With the packed results comes
    the program of `fun` on the leaves, unless they are the packs themselves and `fun` was simply called.
    """
    if all(len(shapes) == 1 for shapes in packing.packs):
        return fun(packs), None
    pairs = list(zip(packs, packing.packs, strict=True))
    examples = [jax.ShapeDtypeStruct(shape, pack.dtype) for pack, shapes in pairs for shape in shapes]
    inputs = [_View(pack, shapes, i) if len(shapes) > 1 else pack for pack, shapes in pairs for i in range(len(shapes))]
    interpreter, program = _Interpreter(), jax.make_jaxpr(fun)(examples)
    outputs, packed = interpreter.run(program, inputs), results()
    return list(map(interpreter.pack, packed.group(outputs), packed.packs)), program


class _Interpreter:
    def __init__(self) -> None:
        self._done: dict[Hashable, tuple[Leaves, object]] = {}  # Each entry holds its operands, so that ids stay valid.

    def run(self, program: ClosedJaxpr, args: Sequence[_Value]) -> list[_Value]:
        return jaxprs.interpret(*jaxprs.unpack(program), args, self._apply)

    def pack(self, values: list[_Value], shapes: Shapes) -> Array:
        first = values[0]
        if isinstance(first, _View) and all(
            isinstance(value, _View) and value.pack is first.pack and value[1:] == (shapes, place)
            for place, value in enumerate(values)
        ):
            return first.pack
        scalars = {_identity(value.scalar) if isinstance(value, _Uniform) else None for value in values}
        if isinstance(first, _Uniform) and len(scalars) == 1 < len(values):
            return jnp.broadcast_to(first.scalar, sum(map(math.prod, shapes)))
        return join([jnp.asarray(self._array(value)) for value in values], shapes)

    def _apply(self, eqn: JaxprEqn, operands: list[_Value]) -> Sequence[_Value]:
        name, views = eqn.primitive.name, [value for value in operands if isinstance(value, _View)]
        if name == "jit":
            return self.run(eqn.params["jaxpr"], operands)
        is_scalar = [not isinstance(value, _View | _Uniform) and not jnp.ndim(value) for value in operands]
        if name == "broadcast_in_dim" and all(is_scalar):
            return [_Uniform(self._array(operands[0]), eqn.params["shape"])]
        others = [v for v, scalar in zip(operands, is_scalar, strict=True) if not (scalar or isinstance(v, _Uniform))]
        is_alike = len(others) == len(views) and len({view[1:] for view in views}) <= 1
        # A result that is larger than its leaf, as when a scalar leaf is broadcast, does not fit the pack.
        fits = all(view.shapes[view.place] == jaxprs.aval(var).shape for view in views for var in eqn.outvars)
        if name not in jaxprs.POINTWISE or not (is_alike and fits):
            return jaxprs.bind(eqn, list(map(self._array, operands)))
        # The first leaf of a pack to get here computes for all, and the others find its result.
        arrays = [value[0] if isinstance(value, _View | _Uniform) else value for value in operands]
        shape = views[0].pack.shape if views else ()
        key = eqn.primitive, tuple(eqn.params.items()), *map(_identity, arrays)
        (result,) = self._once(
            key, arrays, lambda: jaxprs.bind(eqn, [jnp.broadcast_to(a, shape) if views else a for a in arrays])
        )
        if views:
            return [views[0]._replace(pack=result)]
        return [result if all(is_scalar) else _Uniform(result, jaxprs.aval(eqn.outvars[0]).shape)]

    def _array(self, value: _Value) -> Array:
        if isinstance(value, _View):
            pack, shapes, place = value
            return self._once((id(pack), shapes), pack, lambda: _cut(pack, shapes))[place]
        return jnp.broadcast_to(*value) if isinstance(value, _Uniform) else value

    def _once(self, key: Hashable, operands: object, compute: Callable[[], Leaves]) -> Leaves:
        if key not in self._done:
            self._done[key] = compute(), operands
        return self._done[key][0]


def _identity(array: Array) -> Hashable:
    """Numbers that are written into a program are known by their value."""
    return id(array) if isinstance(array, Array) else (jax.typeof(array), np.asarray(array).tobytes())
