"""Pytree helpers. Users hand in any tree, and a solver sees only flat lists of arrays."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeGuard, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import PyTreeDef

from gdjax._tracing.types import ArrayTree

# Until the engine puts them on a device, NumPy arrays and `Swept` leaves stand in for the arrays that they become.
Leaves = list[Array]
T = TypeVar("T")

LARGE_RUN = 2**18  # The arrays of runs whose parameters take so many bytes are not stacked unless someone reads them.


def static() -> T:  # type: ignore[type-var]
    """Mark a field of a `node` as part of the program, not as data."""
    return cast(T, field(metadata={"static": True}))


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
    def dtype(self) -> np.dtype:
        return self.values.dtype


def values_of(leaf: Array | Swept) -> Array:
    return leaf.values if isinstance(leaf, Swept) else leaf


def with_values(leaf: Array | Swept, values: Array) -> Array:
    """`values`, on the same axis as `leaf` if that is swept."""
    return cast(Array, Swept(values, leaf.axis)) if isinstance(leaf, Swept) else values


def example(leaf: object) -> jax.ShapeDtypeStruct:
    """The shape and type that one lane sees of a leaf."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if isinstance(leaf, Swept):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.values.shape[1:], dtype)
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def byte_count(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def is_array(leaf: object) -> TypeGuard[Array]:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, Array | jax.core.Tracer | Swept)


def is_numeric(leaf: object) -> bool:
    return is_array(leaf) or isinstance(leaf, int | float)


def is_key(leaf: object) -> TypeGuard[Array]:
    return isinstance(leaf, Array | Swept) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def memory_of(leaf: object) -> Hashable:
    """A key that large views of the same numbers share, for as long as one of them is alive."""
    if isinstance(leaf, np.ndarray) and leaf.size > 64:
        return leaf.ctypes.data, leaf.shape, leaf.strides, leaf.dtype
    return id(leaf)


def fresh(leaf: T) -> T:
    """A NumPy array as a new object, on the same memory; and an array on a mesh as this process's own copy.

    JAX converts an array object only once for as long as anyone holds the conversion, even if the array's values
    or the x64 setting have changed since. So gdjax neither reuses nor keeps a conversion of an array that lives on.
    """
    if isinstance(leaf, Array) and not is_traced(leaf) and len(leaf.sharding.device_set) > 1:
        return cast(T, leaf.addressable_data(0) if leaf.is_fully_replicated else jax.device_get(leaf))
    return cast(T, np.asarray(leaf).view()) if isinstance(leaf, np.ndarray) or is_too_wide(leaf) else leaf


def is_too_wide(leaf: object) -> bool:
    """Whether it is a JAX array of 64 bits while x64 is off. As NumPy's, JAX narrows it."""
    is_numbers = isinstance(leaf, Array) and not is_key(leaf) and not is_traced(leaf)
    return is_numbers and jax.dtypes.canonicalize_dtype(cast(Array, leaf).dtype) != cast(Array, leaf).dtype


@dataclass(frozen=True)
class _Hole:
    group: int
    key_impl: str | None = None

    def fill(self, array: Array) -> Array:
        return array if self.key_impl is None else jax.random.wrap_key_data(array, impl=self.key_impl)


@dataclass(frozen=True)
class Structure(Generic[T]):
    """What is left of a tree when `partition` has taken arrays out. It is the one way back from leaves to trees."""

    treedef: PyTreeDef
    slots: tuple[object, ...]

    def fill(self, *groups: Iterable[object]) -> T:
        """The tree, with the leaves of each group in their places."""
        sources = [iter(cast(Leaves, group)) for group in groups]
        return self.treedef.unflatten(s.fill(next(sources[s.group])) if isinstance(s, _Hole) else s for s in self.slots)

    @property
    def are_holes(self) -> list[bool]:
        return [isinstance(slot, _Hole) for slot in self.slots]

    def groups_of(self, leaves: Leaves, count: int) -> list[Leaves]:
        """The groups that `fill` was given, from the arrays of the tree that it made."""
        groups: list[Leaves] = [[] for _ in range(count)]
        for hole, leaf in zip((slot for slot in self.slots if isinstance(slot, _Hole)), leaves, strict=True):
            groups[hole.group].append(leaf)
        return groups

    def only(self, group: int) -> "Structure[T]":
        """The structure that has holes for one group, and None for every other leaf."""
        slots = (_Hole(0) if isinstance(slot, _Hole) and slot.group == group else None for slot in self.slots)
        return Structure(self.treedef, tuple(slots))

    def first(self) -> "Structure[ArrayTree]":
        """The structure of a tuple's first item."""
        treedef = self.treedef.children()[0]
        return Structure(treedef, self.slots[: treedef.num_leaves])


def partition(tree: T, *tests: Callable[[object], object], raw_keys: bool = True) -> tuple[list[Leaves], Structure[T]]:
    """Take a group of leaves out of `tree` for each test. A leaf goes to the first test that it passes.

    With `raw_keys`, PRNG keys come out as integers, which NumPy can hold.
    """
    labels = [next((i for i, test in enumerate(tests) if test(leaf)), None) for leaf in jax.tree.leaves(tree)]
    return partition_by(tree, labels, len(tests), raw_keys)


def partition_by(
    tree: T, labels: Sequence[int | None], count: int, raw_keys: bool = True
) -> tuple[list[Leaves], Structure[T]]:
    """`partition` into `count` groups, given each leaf's group."""
    leaves, treedef = jax.tree.flatten(tree)
    groups: list[Leaves] = [[] for _ in range(count)]
    slots = []
    for leaf, group in zip(leaves, labels, strict=True):
        if group is None:
            slots.append(leaf)
        elif raw_keys and is_key(leaf):
            groups[group].append(with_values(leaf, jax.random.key_data(values_of(leaf))))
            slots.append(_Hole(group, cast(str, jax.random.key_impl(values_of(leaf)))))
        else:
            groups[group].append(leaf)
            slots.append(_Hole(group))
    return groups, Structure(treedef, tuple(slots))


def split(tree: T, test: Callable[[object], object] = is_array) -> tuple[Leaves, Structure[T]]:
    """`partition` with one group."""
    (leaves,), structure = partition(tree, test)
    return leaves, structure


def merged(is_first: Iterable[bool], first: Iterable[T], second: Iterable[T]) -> list[T]:
    """The items of two lists in one, each in its own order."""
    sources = iter(second), iter(first)
    return [next(sources[flag]) for flag in is_first]


def by_path(tree: object) -> dict[str, Array]:
    """The numbers and arrays in `tree`, under names like "layer.0.bias"."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if is_numeric(leaf)}


def path_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def map_arrays(change: Callable[[Array], object], tree: T) -> T:
    return jax.tree.map(lambda leaf: change(leaf) if is_array(leaf) else leaf, tree)


def select(condition: Array, yes: T, no: T) -> T:
    """`jnp.where` over trees. A leaf that both trees share passes untouched, so a loop does not copy it."""
    return jax.tree.map(lambda a, b: a if a is b else jax.lax.select(condition, a, b), yes, no)


def zeros_like(tree: T) -> T:
    """Zeros for a tree of arrays, or of their shapes and types."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


def cast_like(tree: T, model: object) -> T:
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf).astype(like.dtype), tree, model)


def widened(dtype: np.dtype) -> np.dtype:
    """float32 in place of half precision, which would round sums and thresholds away."""
    return np.dtype(np.float32) if dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating) else dtype


def common_type(old: np.dtype, new: np.dtype) -> np.dtype:
    """The type for a value that starts as `old` and that a step makes `new`, so that a loop loses nothing of it."""
    if old == new or (old.kind, new.kind, old.itemsize) == ("i", "u", new.itemsize):
        return new  # No signed type of this size holds an unsigned one, and a start of 0 is signed only by default.
    with jax.numpy_dtype_promotion("standard"):
        return jax.dtypes.canonicalize_dtype(jnp.promote_types(old, new))


def as_real_vector(tree: T) -> tuple[Array, Callable[[Array], T]]:
    """All the numbers of `tree` as one real vector, no narrower than float32, and the way back."""
    leaves, structure = split(jax.tree.map(jnp.asarray, tree))
    dtype = np.float64 if any(leaf.real.dtype == np.float64 for leaf in leaves) else np.float32
    parts: list[ArrayTree] = [
        (jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf).astype(dtype) for leaf in leaves
    ]
    vector, unravel = ravel_pytree(parts)

    def back(vector: Array) -> T:
        pairs = zip(unravel(vector), leaves, strict=True)
        return structure.fill(
            (jax.lax.complex(*part) if jnp.iscomplexobj(leaf) else part).astype(leaf.dtype) for part, leaf in pairs
        )

    return vector, back
