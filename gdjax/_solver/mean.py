"""A weighted mean of trees, taken one tree at a time."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from gdjax._tracing.trees import cast_like, widened
from gdjax._tracing.types import ArrayTree

T = TypeVar("T")


class Mean(NamedTuple):
    """`mean += (x - mean) * weight / total` cannot overflow as a sum can, and leaves a constant exactly as it is."""

    total: Array
    tree: ArrayTree

    @staticmethod
    def shape_of(leaf: Array | ShapeDtypeStruct) -> ShapeDtypeStruct:
        """The mean of whole numbers is a float."""
        is_float = jnp.issubdtype(leaf.dtype, jnp.inexact)
        return ShapeDtypeStruct(leaf.shape, leaf.dtype if is_float else jax.dtypes.canonicalize_dtype(float))

    @classmethod
    def of_nothing(cls, like: object) -> "Mean":
        return cls(jnp.zeros((), float), jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, widened(leaf.dtype)), like))

    def add(self, tree: object, weight: Array) -> "Mean":
        total = self.total + weight
        share = weight / jnp.where(total > 0, total, 1)

        def moved(mean: Array, new: Array) -> Array:
            return mean + (jnp.asarray(new).astype(mean.dtype) - mean) * share.astype(mean.dtype)

        return Mean(total, jax.tree.map(moved, self.tree, tree))

    def value(self, like: T) -> T:
        """The mean in the types of `like`, the tree that it was begun with."""
        return cast_like(jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(self.tree)), like)
