"""The container of a file: one `.npz` of arrays, with a JSON manifest of the tree that they form."""

import glob
import json
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import BinaryIO, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._inputs.axes import as_label
from gdjax._results.arrays import ArrayReader, ArrayWriter, Entry
from gdjax._results.blobs import Blobs, sync_folder
from gdjax._results.ragged import Ragged, are_alike
from gdjax._tracing.trees import is_array, is_key
from gdjax._tracing.types import ArrayTree

VERSION = 3
_Json: TypeAlias = "bool | int | float | str | list[_Json] | dict[str, _Json] | None"


@jax.tree_util.register_pytree_node_class
class Named(dict[str, Array]):
    """The arrays of a class that a file cannot rebuild, such as a model, by their paths within it."""

    def tree_flatten(self) -> tuple[list[Array], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], leaves: Iterable[Array]) -> "Named":
        return cls(zip(names, leaves, strict=True))


def local_path(argument: str, path: str | os.PathLike[str]) -> Path:
    """The file that `path` names. `Path` makes one slash of an address's two."""
    if re.match(r"[a-z][a-z0-9+.-]+:/", os.fspath(path), re.IGNORECASE):
        raise ValueError(f"{argument} must be a local file, not the address {path}: mount it, or copy the file there.")
    return Path(path).expanduser().resolve()


def write(path: str | os.PathLike[str], content: Mapping[str, object]) -> None:
    """Replace the file in one step, so that a crash leaves either the earlier file or the new one."""
    target = local_path("path", path)
    blobs = Blobs(target)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.touch(0o600 if target.exists() else 0o666)
        with partial.open("wb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            used = dump(file, content, blobs)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(target.parent)
    blobs.remove_all_but(used)


def remove(target: Path) -> None:
    target.unlink()
    Blobs(target).remove_all_but(())


def remove_partial_files(target: Path) -> None:
    """Remove what a process that was killed while it wrote `target` left behind."""
    for partial in target.parent.glob(f".{glob.escape(target.name)}.{'?' * 32}.partial"):
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[int, dict[str, object]]:
    """The file's format version, and its content."""
    blobs = Blobs(target := local_path("path", path))
    with target.open("rb") as file:
        try:
            version, content = parse(file, blobs)
        except FileNotFoundError as error:
            raise ValueError(f"{path} keeps its runs in the folder {blobs.folder}, which must go with it.") from error
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, TypeError, ValueError, NotImplementedError) as error:
            raise ValueError(f"{path} is damaged, truncated, or no file that gdjax saved.") from error
    if version > VERSION:
        raise ValueError(f"{path} has format version {version}, newer than {VERSION}: upgrade gdjax to open it.")
    return version, content


def dump(file: BinaryIO, content: Mapping[str, object], blobs: Blobs | None = None) -> set[str]:
    """Arrays that lie in `blobs` are only referred to. Returns the names of those files."""
    arrays = ArrayWriter(blobs)
    manifest = {"format": "gdjax", "version": VERSION, "content": _encode(content, arrays)}
    np.savez(
        file, allow_pickle=False, **arrays.entries, manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    )
    return arrays.used_blobs


def parse(file: BinaryIO, blobs: Blobs | None = None) -> tuple[int, dict[str, object]]:
    """The format version, and the content, which is empty if the version is from a later release."""
    archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
    manifest = json.loads(archive["manifest"].tobytes())
    if manifest["format"] != "gdjax":
        raise KeyError("format")
    if (version := manifest["version"]) > VERSION:
        return version, {}
    content = manifest["fields" if version == 1 else "content"]
    return version, cast(dict[str, object], _decode(content, ArrayReader(archive, blobs)))


def shaped_like(like: object, saved: object, leading: int) -> ArrayTree:
    """`saved` in the structure of `like`. Its arrays have `leading` more axes in front."""
    if isinstance(saved, Ragged):
        kept = [part for part in saved.parts if part is not None]
        if not all(are_alike(kept[0], part) for part in kept):
            raise ValueError("like cannot fit models of several shapes: select those of one, and save that part.")
        parts = [None if part is None else shaped_like(like, part, 1) for part in saved.parts]
        return cast(ArrayTree, Ragged(cast(list[ArrayTree], parts), saved.part, saved.rows))
    if isinstance(saved, Named):
        paths, treedef = jax.tree.flatten_with_path(like)
        wanted = {jax.tree_util.keystr(path): leaf for path, leaf in paths}
        for name in {*saved, *(name for name, leaf in wanted.items() if is_array(leaf))}:
            if name not in wanted:
                raise ValueError(f"like does not fit the file: it has no {name}.")
            shape = saved[name].shape[leading:] if name in saved else None
            if shape is not None and np.shape(wanted[name])[np.ndim(wanted[name]) - len(shape) :] != shape:
                raise ValueError(f"like does not fit the file, where {name} has shape {shape}.")
            if shape is None and not is_key(wanted[name]) and jnp.issubdtype(wanted[name].dtype, jnp.inexact):
                raise ValueError(f"like does not fit the file, which has no {name}.")
        return jax.tree.unflatten(treedef, [saved.get(name, leaf) for name, leaf in wanted.items()])
    try:
        return jax.tree.map(
            lambda part, model: shaped_like(model, part, leading) if isinstance(part, Named) else part,
            saved,
            like,
            is_leaf=lambda part: part is None or isinstance(part, Named),
        )
    except ValueError as error:
        raise ValueError(f"like does not fit the file: {error}") from None


def _encode(value: object, arrays: ArrayWriter) -> _Json:
    if value is None or type(value) in (bool, int, float, str):
        return cast(_Json, value)
    if isinstance(value, str | Enum):
        return as_label(value)
    if is_key(value):
        return {"key": _encode(jax.random.key_data(value), arrays), "impl": str(jax.random.key_impl(value))}
    if is_array(value):
        return cast(_Json, arrays.add(np.asarray(value)))
    if type(value) is list or type(value) is tuple:
        return {type(value).__name__: [_encode(item, arrays) for item in value]}
    if type(value) is dict and all(isinstance(key, str | int | np.integer | Enum) for key in value):
        return {"dict": [[_key(key), _encode(item, arrays)] for key, item in value.items()]}
    if not isinstance(value, Named):
        paths = jax.tree.leaves_with_path(value)
        value = Named((jax.tree_util.keystr(path), leaf) for path, leaf in paths if is_array(leaf))
    return {"named": [[name, _encode(leaf, arrays)] for name, leaf in value.items()]}


def _key(key: object) -> str | int:
    return int(key) if isinstance(key, int | np.integer) else as_label(key)


def _decode(entry: object, archive: ArrayReader) -> object:
    if not isinstance(entry, dict):
        return entry
    kind, content = next(iter(entry.items()))
    if kind == "key":
        return jax.random.wrap_key_data(cast(Array, _decode(content, archive)), impl=entry["impl"])
    if kind in ("array", "blob"):
        return archive.get(cast(Entry, entry))[()]
    if kind in ("dict", "named"):
        return (dict if kind == "dict" else Named)((key, cast(Array, _decode(item, archive))) for key, item in content)
    items = [_decode(item, archive) for item in content]
    return items if kind == "list" else tuple(items)
