"""Short summaries of arrays, by which a saved run knows its data again without holding them.

Equal hashes prove that data is the same. Digests forgive rounding, and so prove that it is not.
"""

import functools
import hashlib
import weakref
import zlib
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._tracing.trees import is_array, is_key, widened

T = TypeVar("T")

_ROW = 1024
_FEW = 32  # A vector this short holds several quantities, and a longer one a column of data.
_ROUNDINGS = 100  # Data that was computed on another machine may differ by a few.


def _once_on_device(summarise: Callable[[object], T]) -> Callable[[object], T]:
    """A JAX array never changes, so a large one is read only once for as long as it lives."""
    known: dict[tuple[int, bool], T] = {}

    @functools.wraps(summarise)
    def remembering(leaf: object) -> T:
        if not isinstance(leaf, jax.Array) or leaf.size < _ROW:
            return summarise(leaf)
        if (key := (id(leaf), jax.enable_x64.value)) not in known:
            known[key] = summarise(leaf)
            weakref.finalize(leaf, known.pop, key, None)
        return known[key]

    return remembering


def hash_of(leaves: list[object]) -> str:
    """Of the shapes, types and bytes of numbers and arrays."""
    return hashlib.sha256(b"".join(map(_hash, leaves))).hexdigest()


@_once_on_device
def _hash(leaf: object) -> bytes:
    array = _as_numpy(leaf)
    hashed = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    hashed.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hashed.digest()


def of_columns(leaves: list[object]) -> np.ndarray:
    """A digest of each array with its columns brought to one size, so that a large one cannot hide a small one."""
    return digests(list(map(_evened, leaves)))


@_once_on_device
def _evened(leaf: object) -> np.ndarray | None:
    array = _as_numpy(leaf)
    if not (array.size and jnp.issubdtype(array.dtype, jnp.floating)):
        return None
    width = array.shape[-1] if array.ndim > 1 else array.size if array.size <= _FEW else 1
    columns = array.astype(widened(array.dtype), copy=False).reshape(-1, width)
    with np.errstate(all="ignore"):
        squares = np.einsum("ij,ij->j", columns, columns).astype(float) + np.finfo(np.float32).tiny
        along_rows = np.einsum("ij,i->j", columns, np.resize(_weights(0, columns.dtype), len(columns)))
        return np.nan_to_num(np.concatenate([along_rows / np.sqrt(squares), np.log(squares) / 2]).astype(np.float32))


def digests(tree: object) -> np.ndarray:
    """A row `(value, tolerance)` for each array or float in `tree`."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if is_array(leaf) or isinstance(leaf, float | complex)]
    return np.array(list(map(_digest, leaves)), np.float64).reshape(-1, 2)


def of_rows(array: jax.Array | np.ndarray) -> np.ndarray:
    """A digest of each row, which does not depend on the other rows."""
    rows = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    rows = rows.reshape(len(rows), -1)
    if rows.shape[1] >= _ROW or rows.dtype.kind == "c":
        return digests(list(rows))
    dtype, numbers = (
        jax.dtypes.canonicalize_dtype(rows.dtype),
        np.nan_to_num(rows.astype(float), nan=0.618, posinf=1e99, neginf=-1e99),
    )
    rounding = _ROUNDINGS * float(jnp.finfo(widened(dtype)).eps) if jnp.issubdtype(dtype, jnp.floating) else 1e-15
    weights = _weights(0, numbers.dtype)[: rows.shape[1]]
    return np.stack(
        [np.einsum("ij,j", numbers, weights), rounding * np.abs(numbers).sum(axis=1) / max(rows.shape[1], 1) ** 0.5],
        axis=1,
    )


@_once_on_device
def of_one(leaf: object) -> np.ndarray:
    """The digest that a number or an array would have as a row."""
    return of_rows(_as_numpy(leaf)[None])[0]


def agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Of digests that broadcast against each other."""
    return bool(np.all(np.abs(first - second)[..., 0] <= (first + second)[..., 1]))


def _as_numpy(leaf: object) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else float(leaf) if isinstance(leaf, int) else leaf)


@_once_on_device
def _digest(leaf: object) -> tuple[float, float]:
    """For finite floats this is a fixed random projection, which forgives rounding. Anything else gets a checksum."""
    array = np.ascontiguousarray(jax.random.key_data(leaf) if is_key(leaf) else np.asarray(leaf)).ravel()
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        numbers = array.view(array.real.dtype).astype(widened(array.real.dtype), copy=False)
        size = float(np.einsum("i,i", numbers, numbers)) ** 0.5
        if np.isfinite(size):
            return _project(numbers), _ROUNDINGS * float(jnp.finfo(widened(dtype)).eps) * size
    with np.errstate(over="ignore"):
        return zlib.crc32(array.astype(dtype, copy=False).view(np.uint8).data), 0


def _project(numbers: np.ndarray, level: int = 0) -> float:
    # einsum does not wake the threads of NumPy's BLAS, which would then spin on the cores that the sweep needs.
    weights, whole = _weights(level, numbers.dtype), len(numbers) // _ROW * _ROW
    rest = np.einsum("i,i", numbers[whole:], weights[: len(numbers) - whole])
    if not whole:
        return float(rest)
    return _project(
        np.append(np.einsum("ij,j", numbers[:whole].reshape(-1, _ROW), weights), rest).astype(float), level + 1
    )


@functools.cache
def _weights(level: int, dtype: np.dtype) -> np.ndarray:
    """They are part of the file format, and NumPy keeps `RandomState`'s stream fixed. None is near zero."""
    uniform = np.random.RandomState(level).uniform(-1, 1, _ROW)
    return (uniform + np.sign(uniform) / 2).astype(np.float32).astype(dtype)
