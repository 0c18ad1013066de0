"""The folder beside a checkpoint, where large runs wait. Each file there is written once, and then mapped."""

import contextlib
import os
import re
import uuid
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from gdjax._tracing.trees import memory_of

T = TypeVar("T")

_NAME = re.compile(r"[0-9a-f]{32}\.bin")
_SMALLEST = 2**12  # Smaller arrays stay in memory, and are saved in the checkpoint itself.
_ALIGNMENT = 64


class Reference(NamedTuple):
    """Where the numbers of an array lie."""

    blob: str
    offset: int
    strides: tuple[int, ...]


class Blobs:
    def __init__(self, checkpoint: Path) -> None:
        self.folder, self._checkpoint = checkpoint.with_name(f"{checkpoint.name}.runs"), checkpoint
        self._mapped: dict[str, np.memmap] = {}

    def keep(self, tree: T) -> T:
        """The tree with its large arrays in a new file, so that they take no memory until they are read."""

        def is_due(leaf: object) -> bool:
            return isinstance(leaf, np.ndarray) and leaf.nbytes >= _SMALLEST and self.find(leaf) is None

        arrays = {memory_of(leaf): leaf for leaf in jax.tree.leaves(tree) if is_due(leaf)}
        if not arrays:
            return tree
        self.folder.mkdir(exist_ok=True)
        path, offsets = self.folder / f"{uuid.uuid4().hex}.bin", dict[Hashable, int]()
        path.touch(self._checkpoint.stat().st_mode & 0o666 if self._checkpoint.exists() else 0o666)
        with path.open("wb") as file:
            for key, array in arrays.items():
                offsets[key] = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(self.folder)
        mapped = np.memmap(path, mode="r")
        views = {key: np.ndarray(array.shape, array.dtype, mapped, offsets[key]) for key, array in arrays.items()}
        return jax.tree.map(lambda leaf: views.get(memory_of(leaf), leaf), tree)

    def find(self, array: np.ndarray) -> Reference | None:
        owner = array.base
        while isinstance(owner, np.ndarray) and not isinstance(owner, np.memmap):
            owner = owner.base
        if not isinstance(owner, np.memmap) or (path := Path(str(owner.filename))).parent != self.folder:
            return None
        return Reference(path.name, array.ctypes.data - owner.ctypes.data, array.strides) if path.exists() else None

    def view(self, reference: Reference, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if not _NAME.fullmatch(reference.blob):
            raise KeyError(reference.blob)
        if reference.blob not in self._mapped:
            self._mapped[reference.blob] = np.memmap(self.folder / reference.blob, mode="r")
        return np.ndarray(shape, dtype, self._mapped[reference.blob], reference.offset, reference.strides)

    def remove_all_but(self, used: Collection[str]) -> None:
        """Arrays that are mapped stay valid. Windows refuses to remove their files, which then go at a later save."""
        for path in self.folder.glob("*.bin"):
            if _NAME.fullmatch(path.name) and path.name not in used:
                with contextlib.suppress(OSError):
                    path.unlink()
        with contextlib.suppress(OSError):
            self.folder.rmdir()


def sync_folder(folder: Path) -> None:
    """Until its folder is synced, a loss of power can undo a new name."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
