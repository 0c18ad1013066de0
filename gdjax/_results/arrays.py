"""The arrays of a file. The same numbers are written once, however many runs or fields hold them."""

import functools
from collections.abc import Mapping
from typing import TypedDict

import jax.numpy as jnp
import numpy as np

from gdjax._results.blobs import Blobs, Reference

_SHARED_BYTES = 2**14  # Smaller arrays are not worth comparing.


class Entry(TypedDict, total=False):
    """An array in the manifest. It is an `array` of the archive, or lies in a `blob`."""

    array: str
    blob: str
    offset: int
    strides: tuple[int, ...]
    dtype: str
    stored: tuple[int, ...]  # The shape to give the archive's array,
    shape: tuple[int, ...]  # and that to broadcast it to.


class ArrayWriter:
    def __init__(self, blobs: Blobs | None) -> None:
        self.entries: dict[str, np.ndarray] = {}
        self.used_blobs: set[str] = set()
        self._blobs = blobs
        self._by_sample: dict[tuple[np.dtype, int, bytes], list[str]] = {}

    def add(self, array: np.ndarray) -> Entry:
        if found := self._blobs and self._blobs.find(array):
            self.used_blobs.add(found.blob)
            return Entry(
                blob=found.blob, offset=found.offset, strides=found.strides, dtype=array.dtype.name, shape=array.shape
            )
        # NumPy's own format has no bfloat16 and the like.
        plain = array if array.dtype.isbuiltin == 1 else array.view(f"u{array.dtype.itemsize}")
        if array.nbytes < _SHARED_BYTES:
            return Entry(array=self._new(plain), dtype=array.dtype.name)
        stored = np.ascontiguousarray(plain[tuple(slice(None if stride else 1) for stride in plain.strides)])
        return Entry(array=self._once(stored), dtype=array.dtype.name, stored=stored.shape, shape=array.shape)

    def _new(self, array: np.ndarray) -> str:
        self.entries[name := f"array{len(self.entries)}"] = array
        return name

    def _once(self, array: np.ndarray) -> str:
        own = _bytes(array)
        alike = self._by_sample.setdefault((array.dtype, array.size, own[:: len(own) // 64 | 1].tobytes()), [])
        for name in alike:
            if self.entries[name].ctypes.data == array.ctypes.data or np.array_equal(_bytes(self.entries[name]), own):
                return name
        alike.append(self._new(array))
        return alike[-1]


class ArrayReader:
    def __init__(self, archive: Mapping[str, np.ndarray], blobs: Blobs | None) -> None:
        self._read, self._blobs = functools.cache(archive.__getitem__), blobs

    def get(self, entry: Entry) -> np.ndarray:
        """An array that may share its numbers is read-only."""
        dtype = jnp.dtype(entry["dtype"])
        if "blob" in entry and self._blobs:
            return self._blobs.view(Reference(entry["blob"], entry["offset"], entry["strides"]), entry["shape"], dtype)
        array = self._read(entry["array"]).view(dtype)
        return np.broadcast_to(array.reshape(entry["stored"]), entry["shape"]) if "stored" in entry else array


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
