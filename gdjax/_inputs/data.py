"""Arguments that change at every step. Each is a pure function of the step number, so a resumed run needs no state."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax._inputs import checks
from gdjax._inputs.arrays import with_arrays, with_dicts
from gdjax._inputs.axes import Over
from gdjax._tracing.trees import example, is_array, is_key, node, static
from gdjax._tracing.types import ArrayTree

_SHUFFLE_ROUNDS = 24


@node
class Keys:
    key: Array

    def at(self, step: Array) -> Array:
        return jax.random.fold_in(self.key, step)


@node
class Minibatches:
    data: ArrayTree
    key: Array
    size: int = static()

    @property
    def rows(self) -> int:
        return int(example(jax.tree.leaves(self.data)[0]).shape[0])

    @property
    def epoch(self) -> int:
        """The steps in one pass over the data."""
        return -(-self.rows // self.size)

    def at(self, step: Array) -> ArrayTree:
        return self.take(self.rows_at(step))

    def take(self, rows: Array) -> ArrayTree:
        return jax.tree.map(lambda leaf: leaf[rows], self.data)

    def rows_at(self, step: Array, unrolls: bool = False) -> Array:
        return self.rows_of(*jnp.divmod(step, self.epoch), self.size, unrolls)

    def rows_of(self, epoch: Array, batch: Array, count: int, unrolls: bool = False) -> Array:
        """The first `count` rows of a batch. An epoch's last batch fills up from the front of that epoch's order."""
        places = (batch * self.size + jnp.arange(count, dtype=batch.dtype)) % self.rows
        return _shuffle(places, self.rows, jax.random.fold_in(self.key, epoch), unrolls)


@node
class Window:
    """The items of a loader that are at hand. Any step outside `first` to `last` gets the nearest of those."""

    items: ArrayTree  # Each leaf has a row for each step, from step `first` on.
    first: Array
    last: Array

    def at(self, step: Array) -> ArrayTree:
        return jax.tree.map(lambda leaf: leaf[jnp.clip(step, self.first, self.last) - self.first], self.items)

    @classmethod
    def of(cls, items: ArrayTree, first: int, count: int) -> "Window":
        return cls(items, checks.as_leaf(np.int32(first)), checks.as_leaf(np.int32(first + count - 1)))


Stream = Keys | Minibatches | Window


def minibatches(data: object, size: int, key: Array | Over) -> Minibatches:
    """Inside `args`: hand `fun` a batch of `data` at each step, reshuffled each epoch.

    The reported loss is the mean of `fun` over one epoch's batches, and rules are judged once an epoch.

    Args:
        data: An array, or a pytree of arrays, with the rows on the first axis.
        size: The rows in a batch.
        key: The PRNG key of the shuffle, or an `over` of keys.
    """
    arrays, size = with_arrays("data", with_dicts(data)), checks.count("size", size, minimum=1)
    leaves = jax.tree.leaves(arrays)
    if not leaves or not all(is_array(leaf) and leaf.ndim and len(leaf) for leaf in leaves):
        raise TypeError("data must be an array, or a pytree of arrays, with at least one row.")
    if len(lengths := {len(leaf) for leaf in leaves}) > 1:
        raise ValueError(f"The arrays in data need the same number of rows, but have {sorted(lengths)}.")
    return Minibatches(arrays, _checked_key(key), min(size, *lengths))


def keys(key: Array | Over) -> Keys:
    """Inside `args`: hand `fun` a fresh PRNG key at every step.

    Args:
        key: The PRNG key that they are derived from, or an `over` of keys.
    """
    return Keys(_checked_key(key))


def is_stream(value: object) -> bool:
    return isinstance(value, Stream)


def _checked_key(key: Array | Over) -> Array:
    if not isinstance(key, Over):
        is_raw = is_array(key) and key.dtype == np.uint32 and key.shape == (2,)
        if not is_raw and not (is_key(key) and key.ndim == 0):
            raise TypeError("key must be one PRNG key, such as jax.random.key(0), or an `over` of keys.")
    elif not all(is_key(k) or getattr(k, "dtype", None) == np.uint32 for k in jax.tree.leaves(key.values)):
        raise TypeError("key must be an `over` of PRNG keys, such as over(jax.random.split(key, 4)).")
    return checks.as_leaf(key)


def _shuffle(places: Array, rows: int, key: Array, unrolls: bool) -> Array:
    """Where a random permutation of `rows` sends `places`, in time and memory for those places alone.

    This is the swap-or-not shuffle: each round pairs the rows by a reflection, and each pair tosses one coin.
    Saved runs resume on the same batches, so the order that it gives must never change.
    """
    bits = jax.random.bits(key, (_SHUFFLE_ROUNDS, 2), jnp.uint32)

    def one_round(place: Array, random: Array) -> tuple[Array, None]:
        pivot = random[0] % rows
        partner = jnp.where(place <= pivot, pivot - place, pivot + rows - place)
        coin = (jnp.maximum(place, partner) ^ random[1]) * np.uint32(0x9E3779B1)
        coin = (coin ^ (coin >> 15)) * np.uint32(0x85EBCA6B)
        return jnp.where(coin >> 31 == 1, partner, place), None

    return lax.scan(one_round, places.astype(jnp.uint32), bits, unroll=unrolls)[0]
