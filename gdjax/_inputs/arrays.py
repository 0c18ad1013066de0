"""Lists of numbers, and the arrays of other libraries, as arrays."""

from collections.abc import Mapping
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._tracing.trees import is_array, is_traced
from gdjax._tracing.types import ArrayTree


def is_numbers(value: object) -> bool:
    """Whether `value` is a list or tuple of plain numbers, nested or not."""
    if not (type(value) is list or type(value) is tuple):
        return False
    plain = int | float | complex | np.number
    return len(value) > 0 and all(isinstance(item, plain) or is_numbers(item) for item in value)


def is_rows(value: object) -> bool:
    """Whether `value` is a list of numbers, or of equally long lists of them."""
    return isinstance(value, list) and is_numbers(value) and len({np.shape(row) for row in value}) == 1


def refuse_masked(name: str, value: object) -> None:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} holds a masked array, whose mask JAX would drop: pass .filled() and the mask apart.")


def as_array(name: str, value: object) -> Array:
    """A number, a list of numbers or a pandas column as a NumPy array. A JAX array stays as it is."""
    refuse_masked(name, value)
    if is_array(value):
        return value
    try:
        return jnp.asarray(value) if is_traced(value) else cast(Array, np.asarray(value))
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths: give a dict or a list of arrays.") from None


def with_arrays(name: str, tree: object) -> ArrayTree:
    """`tree` with each list of numbers, and each array-like of another library, as one array."""

    def convert(leaf: object) -> object:
        return as_array(name, leaf) if is_numbers(leaf) or hasattr(leaf, "__array__") else leaf

    return jax.tree.map(convert, tree, is_leaf=is_numbers)


def with_dicts(tree: object) -> object:
    """`tree` with a dict for each mapping that JAX would take for one leaf, such as a tokenizer's output."""
    return jax.tree.map(lambda leaf: with_dicts(dict(leaf)) if isinstance(leaf, Mapping) else leaf, tree)
