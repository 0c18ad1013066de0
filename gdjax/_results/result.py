"""What a call returns. Plain data: it pickles, and passes through `jit` and `vmap`."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree

from gdjax._descent.history import History
from gdjax._descent.status import STATUS_OF, WAS_CUT_SHORT, Status
from gdjax._results import curves, files, messages
from gdjax._results.curves import Curves
from gdjax._results.pieces import Checkpoint
from gdjax._tracing.trees import Leaves, Structure, is_array, is_traced, map_arrays, partition

T = TypeVar("T")
PER_RUN = "params", "state", "loss", "grad_norm", "aux", "metrics", "steps", "cause", "evidence"
_ORDERED = "axes", "setting", "settings", "places"
SHARED = "rules", "maximized", "monitor"
_Static = tuple[Structure[dict[str, object]], tuple[tuple[str, tuple[str, ...]], ...]]


@dataclass(frozen=True, eq=False, repr=False)
class Outcome:
    """The fields that one run and a sweep share. Those from `params` to `metrics` describe one point.

    The numbers are NumPy's, except under a JAX transformation.
    """

    params: ArrayTree
    state: ArrayTree
    loss: np.ndarray
    grad_norm: np.ndarray
    aux: ArrayTree
    metrics: ArrayTree
    steps: np.ndarray
    cause: np.ndarray  # A `Cause`, which is finer than the status.
    evidence: dict[str, np.ndarray]  # The numbers behind the message.
    rules: tuple[str, ...]
    maximized: bool
    monitor: str | None
    curves: Curves | None
    checkpoint: Checkpoint | None  # What `resume` needs.

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    @classmethod
    def of(cls, fields: Mapping[str, object], fetch: Callable[[str], Mapping[str, object]] | None = None) -> Self:
        """An outcome with these fields. When any other is first read, `fetch(name)` gives it, and perhaps more."""
        outcome = object.__new__(cls)
        vars(outcome).update(fields, _fetch=fetch)
        return outcome

    if not TYPE_CHECKING:  # Type checkers should go on reporting a misspelt field.

        def __getattr__(self, name):
            if name in self.__dataclass_fields__ and (fetch := vars(self).get("_fetch")):
                vars(self).update(fetch(name))
                if vars(self).keys() >= self.__dataclass_fields__.keys():
                    vars(self).pop("_fetch", None)
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, object]:
        """All fields by name. This fetches any that were left for later."""
        fields = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        vars(self).pop("_fetch", None)
        return fields

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cause.shape

    @property
    def sign(self) -> int:
        """The factor on the loss that makes lower better."""
        return -1 if self.maximized else 1

    @property
    def _status_numbers(self) -> np.ndarray:
        return cast(np.ndarray, jnp.asarray(STATUS_OF)[self.cause] if is_traced(self.cause) else STATUS_OF[self.cause])

    @property
    def converged(self) -> np.ndarray:
        return self._status_numbers == Status.CONVERGED.value

    @property
    def failed(self) -> np.ndarray:
        """Whether the run diverged, or had an invalid start."""
        status = self._status_numbers
        return (status == Status.DIVERGED.value) | (status == Status.INVALID_START.value)

    @property
    def was_cut_short(self) -> np.ndarray:
        """Whether the budget, pruning or the like ended the run, so that its loss depends on the step of that."""
        return WAS_CUT_SHORT[self.cause]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one `.npz` file, atomically. `gdjax.load` reads it, and the result can be resumed."""
        files.save(path, self.__getstate__())

    def tree_flatten(self) -> tuple[Leaves, _Static]:
        # Axes keep their order, and leaves that are no arrays, such as a model's activation, ride along.
        fields = self.__getstate__()
        order = tuple((name, tuple(getattr(self, name))) for name in _ORDERED if fields.get(name))
        (arrays,), structure = partition(fields, is_array, raw_keys=False)
        return arrays, (structure, order)

    @classmethod
    def tree_unflatten(cls, static: _Static, arrays: Leaves) -> Self:
        fields = static[0].fill(arrays)
        named = cast(dict[str, dict[str, object]], fields)
        return cls.of(fields | {name: {key: named[name][key] for key in keys} for name, keys in static[1]})


@dataclass(frozen=True, eq=False, repr=False)
class Result(Outcome):
    """One run. From a sweep, `setting` has all its swept values and `index` its place."""

    setting: dict[str, ArrayTree] = field(default_factory=dict)
    index: tuple[int, ...] = ()
    shown: tuple[tuple[str, int], ...] = ()  # The settings to print, each with its position on its axis.

    @property
    def status(self) -> Status:
        """How the run ended. Under `jit` or `vmap` it is an array of the statuses' numbers."""
        numbers = self._status_numbers
        return cast(Status, numbers) if numbers.ndim or is_traced(numbers) else Status(int(numbers))

    @property
    def history(self) -> History | None:
        return curves.history(self.curves, np.array(0)) if isinstance(self.curves, list) else self.curves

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

    def __init__(self, result: Outcome) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return "gdjax was interrupted; this exception's `result` holds the work so far."


def on_device(params: T) -> T:
    """The parameters as JAX arrays, which objectives expect. float64 stays with NumPy where JAX would round it."""

    def put(leaf: jax.Array) -> jax.Array:
        is_exact = isinstance(leaf, np.ndarray | np.generic) and jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype
        return jax.device_put(np.array(leaf)) if is_exact else leaf

    return map_arrays(put, params)
