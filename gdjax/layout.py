"""Which leaves of `x0` are parameters, and how the user's tree is put together again."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.trees import Leaves, Skeleton, Tree, example, is_key, is_numbers, is_traced, on_values, split, with_arrays


@dataclass(frozen=True)
class Layout:
    """`fixed` holds the arrays that are no parameters: masks, PRNG keys and their counters."""

    skeleton: Skeleton
    is_param: tuple[bool, ...]
    fixed: Leaves

    def build(self, params: Leaves, fixed: Leaves) -> Tree:
        """The tree as the user gave it."""
        moving, still = iter(params), iter(fixed)
        return self.skeleton.fill([next(moving if is_param else still) for is_param in self.is_param])

    def tree(self, params: Leaves) -> Tree:
        """The user's tree with None for all that is no parameter, as optax needs it."""
        rest = iter(params)
        return self.skeleton.blank().fill([next(rest) if is_param else None for is_param in self.is_param])


def lay_out(x0: Tree) -> tuple[Leaves, Layout]:
    def convert(leaf: Any) -> Any:
        if _is_equinox(leaf):
            return leaf
        if isinstance(leaf, int | float | complex) and not isinstance(leaf, bool):
            return np.asarray(leaf if isinstance(leaf, complex) else float(leaf))
        return with_arrays("x0", leaf)

    arrays, skeleton = split(jax.tree.map(convert, x0, is_leaf=lambda x: _is_equinox(x) or is_numbers(x)))
    is_param = tuple(array.dtype not in (bool, np.uint32) for array in arrays)
    if not any(is_param) and not any(map(is_key, jax.tree.leaves(x0))):
        is_param = tuple(array.dtype != bool for array in arrays)  # With no model around them, no keys either.
    params = [on_values(_as_float, array) for array, wanted in zip(arrays, is_param, strict=True) if wanted]
    if not any(example(leaf).size for leaf in params):
        raise TypeError(
            "x0 holds no numbers: give a number, an array, or a pytree of them. "
            "A dataclass needs jax.tree_util.register_dataclass."
        )
    fixed = [array for array, wanted in zip(arrays, is_param, strict=True) if not wanted]
    return params, Layout(skeleton, is_param, fixed)


def _as_float(array: Any) -> Any:
    dtype = array.dtype if jnp.issubdtype(array.dtype, jnp.inexact) else float
    return (array if is_traced(array) else np.asarray(array)).astype(jax.dtypes.canonicalize_dtype(dtype))


def _is_equinox(value: Any) -> bool:
    """In an Equinox module, Python numbers are settings, such as a dropout rate, and not parameters."""
    return any(base.__module__.startswith("equinox.") for base in type(value).__mro__)
