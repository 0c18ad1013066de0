"""Pytree helpers. Users hand in any tree; the kernel sees only flat lists of plain arrays."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

Tree = Any
Array = Any  # A NumPy array on the host, a JAX array or a tracer on the device.
Leaves = list[Array]
T = TypeVar("T")


def static(**options: Any) -> Any:
    """Mark a field of a `node` as part of the program, not as data."""
    return field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def node(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False)(cls))


@dataclass(frozen=True, eq=False)
class Swept:
    """A leaf that differs by lane: a lane at position `i` of `axis` gets `values[i]`."""

    values: Array
    axis: str

    @property
    def dtype(self) -> Any:
        return self.values.dtype


def on_values(change: Callable[[Array], Array], leaf: Any) -> Any:
    return Swept(change(leaf.values), leaf.axis) if isinstance(leaf, Swept) else change(leaf)


def example(leaf: Any) -> jax.ShapeDtypeStruct:
    """The shape and type that one lane sees of a leaf."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if isinstance(leaf, Swept):
        return jax.ShapeDtypeStruct(leaf.values.shape[1:], jax.dtypes.canonicalize_dtype(leaf.dtype))
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def byte_count(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.core.Tracer | Swept)


def is_key(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_numbers(value: Any) -> bool:
    """Whether `value` is a list or tuple of plain numbers, nested or not."""
    plain = int | float | complex | np.number
    return (
        type(value) in (list, tuple)
        and len(value) > 0
        and all(isinstance(item, plain) or is_numbers(item) for item in value)
    )


def fresh(leaf: Any) -> Any:
    """A NumPy array as a new object, on the same memory.

    JAX converts an array object only once for as long as anyone holds the conversion, even if the array's values
    or the x64 setting have changed since. So gdjax neither reuses nor keeps a conversion of an array that lives on.
    """
    return np.asarray(leaf).view() if isinstance(leaf, np.ndarray) else leaf


def as_array(name: str, value: Any) -> Array:
    """A number, a list of numbers or a pandas column as an array; a JAX array stays as it is."""
    if is_array(value):
        return value
    try:
        return jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths: give a dict or a list of arrays.") from None


def with_arrays(name: str, tree: Tree) -> Tree:
    """`tree` with each list of numbers, and each array-like of another library, as one array."""

    def convert(leaf: Any) -> Any:
        return as_array(name, leaf) if is_numbers(leaf) or hasattr(leaf, "__array__") else leaf

    return jax.tree.map(convert, tree, is_leaf=is_numbers)


@dataclass(frozen=True)
class _Hole:
    key_impl: Any = None

    def fill(self, array: Array) -> Array:
        return array if self.key_impl is None else jax.random.wrap_key_data(array, impl=self.key_impl)


@dataclass(frozen=True)
class Skeleton:
    """What is left of a tree when its arrays are taken out."""

    treedef: Any
    slots: tuple[Any, ...]

    def fill(self, arrays: Iterable[Array]) -> Tree:
        rest = iter(arrays)
        return self.treedef.unflatten(s.fill(next(rest)) if isinstance(s, _Hole) else s for s in self.slots)

    def blank(self) -> "Skeleton":
        """The same holes, with None for every other leaf."""
        return Skeleton(self.treedef, tuple(_Hole() if isinstance(s, _Hole) else None for s in self.slots))


def split(tree: Tree, take: Callable[[Any], bool] = is_array, raw_keys: bool = True) -> tuple[Leaves, Skeleton]:
    """Take the arrays out of a tree. PRNG keys come out as integers, which NumPy can hold."""
    leaves, treedef = jax.tree.flatten(tree)
    arrays, slots = [], []
    for leaf in leaves:
        if not take(leaf):
            slots.append(leaf)
        elif raw_keys and is_key(leaf):
            arrays.append(on_values(jax.random.key_data, leaf))
            slots.append(_Hole(jax.random.key_impl(leaf.values if isinstance(leaf, Swept) else leaf)))
        else:
            arrays.append(leaf)
            slots.append(_Hole())
    return arrays, Skeleton(treedef, tuple(slots))


def map_arrays(change: Callable[[Array], Any], tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: change(leaf) if is_array(leaf) else leaf, tree)


def select(condition: Array, yes: T, no: T) -> T:
    """`jnp.where` over trees. A leaf that both share passes untouched, so loops need not carry it."""
    return jax.tree.map(lambda a, b: a if a is b or condition is True else jax.lax.select(condition, a, b), yes, no)


def cast_like(tree: T, model: Tree) -> T:
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf).astype(like.dtype), tree, model)


def as_real_vector(tree: Tree) -> tuple[Array, Callable[[Array], Tree]]:
    """All the numbers of `tree` as one real vector, no narrower than float32, and the way back."""
    leaves, skeleton = split(jax.tree.map(jnp.asarray, tree))
    dtype = np.float64 if any(leaf.real.dtype == np.float64 for leaf in leaves) else np.float32
    parts = [jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf for leaf in leaves]
    vector, unravel = ravel_pytree([part.astype(dtype) for part in parts])

    def back(vector: Array) -> Tree:
        pairs = zip(unravel(vector), leaves, strict=True)
        return skeleton.fill(
            (jax.lax.complex(*part) if jnp.iscomplexobj(leaf) else part).astype(leaf.dtype) for part, leaf in pairs
        )

    return vector, back
