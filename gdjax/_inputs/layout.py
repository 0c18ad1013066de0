"""Which leaves of `x0` are parameters, and how the user's tree is put together again."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax import Array

from gdjax._inputs.arrays import is_numbers, with_arrays
from gdjax._tracing.packing import Packing
from gdjax._tracing.trees import (
    Leaves,
    Structure,
    example,
    is_array,
    is_key,
    is_traced,
    partition,
    values_of,
    with_values,
)

_LARGEST_TO_PACK = 2**14  # Copying a larger leaf in and out of a pack would cost more than its own kernels do.


@dataclass(frozen=True)
class Layout:
    """How the kernel's parameters, which are packed, form the user's tree."""

    structure: Structure[ArrayTree]
    packing: Packing
    fixed: Leaves  # The arrays that are no parameters: masks, PRNG keys and their counters.

    def tree(self, params: Iterable[Array], fixed: Leaves) -> ArrayTree:
        """The tree as the user gave it."""
        return self.structure.fill(self.packing.unpack(params), fixed)

    def params_tree(self, params: Iterable[Array]) -> ArrayTree:
        """The user's tree with None for all that is no parameter, as optax needs it."""
        return self.params_structure.fill(self.packing.unpack(params))

    @functools.cached_property
    def params_structure(self) -> Structure[ArrayTree]:
        return self.structure.only(0)


def packed(params: Leaves, layout: Layout, labels: Sequence[int]) -> tuple[Leaves, Layout]:
    """Pack neighbouring small leaves that have the same type, axis and label."""

    def kind(index: int) -> Hashable:
        leaf = params[index]
        return (
            (leaf.dtype, getattr(leaf, "axis", None), labels[index])
            if example(leaf).size <= _LARGEST_TO_PACK
            else index
        )

    runs = itertools.groupby(range(len(params)), kind)
    packing = Packing(tuple(tuple(example(params[index]).shape for index in run) for _, run in runs))
    packs = zip(packing.group(params), packing.pack(map(values_of, params)), strict=True)
    return [with_values(leaves[0], pack) for leaves, pack in packs], replace(layout, packing=packing)


def lay_out(x0: object) -> tuple[Leaves, Layout]:
    """The parameters of `x0` as floating-point leaves, and the way back."""

    def convert(leaf: object) -> object:
        if _is_equinox(leaf):
            return leaf
        if isinstance(leaf, int | float | complex) and not isinstance(leaf, bool):
            return np.asarray(leaf if isinstance(leaf, complex) else float(leaf))
        return with_arrays("x0", leaf)

    tree = jax.tree.map(convert, x0, is_leaf=lambda part: _is_equinox(part) or is_numbers(part))
    # Beside other numbers, uint32 arrays are old-style PRNG keys or their counters.
    is_model = any(is_key(a) or a.dtype not in (bool, np.uint32) for a in jax.tree.leaves(tree) if is_array(a))
    fixed_types = (bool, np.uint32) if is_model else (bool,)

    def is_param(leaf: object) -> bool:
        return is_array(leaf) and not is_key(leaf) and leaf.dtype not in fixed_types

    (params, fixed), structure = partition(tree, is_param, is_array)
    if not any(example(leaf).size for leaf in params):
        raise TypeError(
            "x0 holds no numbers: give a number, an array, or a pytree of them. "
            "A dataclass needs jax.tree_util.register_dataclass."
        )
    packing = Packing(tuple((example(leaf).shape,) for leaf in params))
    return [with_values(leaf, _as_float(values_of(leaf))) for leaf in params], Layout(structure, packing, fixed)


def _as_float(array: Array) -> Array:
    dtype = array.dtype if jnp.issubdtype(array.dtype, jnp.inexact) else float
    return cast(Array, array if is_traced(array) else np.asarray(array)).astype(jax.dtypes.canonicalize_dtype(dtype))


def _is_equinox(value: object) -> bool:
    """In an Equinox module, Python numbers are settings, such as a dropout rate, and not parameters."""
    return any(base.__module__.startswith("equinox.") for base in type(value).__mro__)
