"""The processes that share a sweep. They exchange numbers and arrays, in an order that all keep to."""

import contextlib
import functools
import io
import zlib
from collections.abc import Iterator, Mapping
from typing import TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gdjax._results import storage
from gdjax._solver.status import Cause

T = TypeVar("T")

_CLOSING = "closing"


class Peers:
    """Each exchange has a name. A process that fails goes straight to the closing one, which tells the others."""

    def __init__(self, devices: list[jax.Device]) -> None:
        """`devices` has one of each process, in the same order in all."""
        self._devices, self.count, self._has_closed = devices, len(devices), False
        self.rank = [device.process_index for device in devices].index(jax.process_index())

    def numbers(self, name: str, mine: int) -> list[int]:
        """Each process's number, by rank."""
        return [mine] if self.count == 1 else self._exchange(name, mine, b"")[0]

    def agreed(self, mine: Cause) -> Cause:
        """A reason to stop, if any process has one."""
        return Cause(max(self.numbers("cause", mine)))

    def plain(self, name: str, mine: Mapping[str, object]) -> list[dict[str, object]]:
        """Each process's dicts and lists of arrays and text, by rank."""
        storage.dump(file := io.BytesIO(), mine)
        return [storage.parse(io.BytesIO(data))[1] for data in self._exchange(name, 0, file.getvalue())[1]]

    def trees(self, name: str, mine: T) -> list[T]:
        """Each process's tree of arrays, by rank. The shapes may differ, but the structure may not."""
        leaves, treedef = jax.tree.flatten(mine)
        contents = self.plain(name, {"leaves": leaves})
        return [jax.tree.unflatten(treedef, cast(list[object], content["leaves"])) for content in contents]

    def close(self, error: BaseException | None) -> None:
        """Tell the others how this process's call ended, and raise if one of theirs failed."""
        if self.count > 1 and not self._has_closed:
            with contextlib.suppress(*() if error is None else (RuntimeError,)):
                self._exchange(_CLOSING, 0, b"" if error is None else repr(error).encode())

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.close(error)
            raise
        self.close(None)

    def _exchange(self, name: str, number: int, data: bytes) -> tuple[list[int], list[bytes]]:
        if self._has_closed:
            raise RuntimeError("The processes have ended the call.")
        headers = self._gather(np.array([_tag(name), number, len(data)], np.int64))
        tags, numbers, lengths = headers.T.tolist()
        found = [b""] * self.count
        if max(lengths):
            size = 1 << max(max(lengths) - 1, 2**10).bit_length()  # Few sizes, so few compilations.
            rows = self._gather(np.frombuffer(data.ljust(size), np.uint8))
            found = [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]
        self._has_closed = name == _CLOSING or len(set(tags)) > 1
        for rank, (tag, text) in enumerate(zip(tags, found, strict=True)):
            if tag == _tag(_CLOSING) and text:
                raise RuntimeError(f"The sweep failed in process {rank}: {text.decode()}")
        if len(set(tags)) > 1:
            raise RuntimeError("The sweep failed in one of its processes, which has fallen out of step.")
        return numbers, found

    def _gather(self, mine: np.ndarray) -> np.ndarray:
        """JAX's own `process_allgather` needs equally many devices in each process."""
        mesh, row = Mesh(np.array(self._devices), "rank"), mine.view(np.uint8)[None]
        whole = jax.make_array_from_single_device_arrays(
            (self.count, row.size),
            NamedSharding(mesh, PartitionSpec("rank")),
            [jax.device_put(row, self._devices[self.rank])],
        )
        return np.asarray(_replicate(mesh)(whole).addressable_data(0)).view(mine.dtype)


@functools.cache
def _replicate(mesh: Mesh) -> jax.stages.Wrapped:
    return jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, PartitionSpec()))


def _tag(name: str) -> int:
    return zlib.crc32(name.encode())
