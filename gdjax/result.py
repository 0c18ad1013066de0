"""What a call returns. Plain data: it pickles, and passes through `jit` and `vmap`."""

import dataclasses
import os
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from gdjax import messages, storage
from gdjax.history import History, Log
from gdjax.status import STATUS_OF, Status
from gdjax.trees import Array, Skeleton, Tree, is_traced, map_arrays, split


@dataclass(frozen=True, eq=False, repr=False)
class Outcome:
    """The fields that one run and a sweep share. `params`, `loss`, `grad_norm` and `aux` describe one point."""

    params: Tree
    loss: Array
    grad_norm: Array
    aux: Tree
    steps: Array
    cause: Array
    evidence: dict[str, Array]
    rules: tuple[str, ...]
    maximized: bool
    curves: History | Log | None
    checkpoint: dict[str, Any] | None

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cause.shape

    @property
    def status(self) -> Any:
        """A `Status`; an array of their numbers for many runs, or under `jit`."""
        if is_traced(self.cause):
            return jnp.asarray(STATUS_OF)[self.cause]
        status = STATUS_OF[np.asarray(self.cause)]
        return status if status.ndim else Status(status)

    @property
    def converged(self) -> Array:
        return self.status == Status.CONVERGED.value

    @property
    def failed(self) -> Array:
        status = self.status
        return (status == Status.DIVERGED.value) | (status == Status.INVALID_START.value)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one `.npz` file, atomically. `gdjax.load` reads it, and the result can be resumed."""
        storage.write(path, type(self).__name__, self._fields())

    def _fields(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}

    def tree_flatten(self) -> tuple[list[Array], Any]:
        # Names keep their order, and leaves that are no arrays, such as a model's activation, ride along.
        fields = self._fields()
        named = tuple((name, tuple(fields[name])) for name in ("axes", "setting") if name in fields)
        arrays, skeleton = split(fields, raw_keys=False)
        return arrays, (skeleton, named)

    @classmethod
    def tree_unflatten(cls, static: tuple[Skeleton, Any], arrays: Any) -> Self:
        fields = static[0].fill(arrays)
        outcome = cls(**fields | {name: {key: fields[name][key] for key in keys} for name, keys in static[1]})
        return outcome


@dataclass(frozen=True, eq=False, repr=False)
class Result(Outcome):
    """One run. From a sweep, `setting` has its value on each axis and `index` its place."""

    setting: dict[str, Any] = field(default_factory=dict)
    index: tuple[int, ...] = ()

    @property
    def history(self) -> History | None:
        return self.curves.history(np.array(0)) if isinstance(self.curves, Log) else self.curves

    @property
    def message(self) -> str:
        """What happened, and what to try next."""
        if self.shape:
            raise TypeError("This result holds several runs: pick one with jax.tree.map(lambda a: a[i], result).")
        return messages.explain(self)

    def __repr__(self) -> str:
        if self.shape or is_traced(self.cause):
            return f"Result(params={self.params!r}, loss={self.loss!r}, steps={self.steps!r}, status={self.status!r})"
        return messages.describe(self)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C. `result` holds the work so far, and can be saved or resumed."""

    def __init__(self, result: Any) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return "gdjax was interrupted; this exception's `result` holds the work so far."


def on_device(params: Tree) -> Tree:
    """As JAX arrays, which objectives expect; float64 stays with NumPy where JAX would round it."""

    def put(leaf: Array) -> Array:
        is_exact = isinstance(leaf, np.ndarray | np.generic) and jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype
        return jax.device_put(np.array(leaf)) if is_exact else leaf

    return map_arrays(put, params)
