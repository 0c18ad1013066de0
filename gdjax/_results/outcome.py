"""The data of a result. It pickles, and passes through `jit` and `vmap`."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._inputs.axes import Settings
from gdjax._results import curves, opt_states, ragged
from gdjax._results.curves import Curves
from gdjax._results.pieces import Checkpoint
from gdjax._solver.evidence import Evidence
from gdjax._solver.history import History
from gdjax._solver.status import STATUS_OF, WAS_CUT_SHORT, Status
from gdjax._tracing.trees import Leaves, Structure, is_array, is_traced, partition
from gdjax._tracing.types import ArrayTree

T = TypeVar("T")
_Static = tuple[Structure[dict[str, object]], tuple[tuple[str, tuple[str, ...]], ...]]


class Searched(NamedTuple):
    """One setting that `tune` has searched."""

    optimizer: str  # Its label, if there were several.
    name: str
    ends: tuple[float, float] | None  # A rate may have had no range.
    importance: float  # Its share in how the score varies.


class Goal(NamedTuple):
    """What all the runs were after."""

    rules: tuple[str, ...]
    maximized: bool
    monitor: str | None
    searched: tuple[Searched, ...] = ()


class Columns(NamedTuple):
    """What is known of each run. The trees may be `Ragged`. Those from `params` to `metrics` describe one point."""

    params: ArrayTree
    state: ArrayTree
    loss: np.ndarray
    grad_norm: np.ndarray
    aux: ArrayTree
    metrics: ArrayTree
    steps: np.ndarray
    cause: np.ndarray  # A `Cause`, which is finer than the status.
    evidence: Evidence

    def map(self, change: Callable[[T], T]) -> "Columns":
        return Columns._make(change(cast(T, column)) for column in self)


class Later(Generic[T]):
    """A value that is computed when it is first read, which may be in another thread or under `jit`."""

    _lock = threading.RLock()

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute: Callable[[], T] | None = compute

    def get(self) -> T:
        with self._lock, jax.core.eval_context():
            if self._compute is not None:
                self._value, self._compute = self._compute(), None
        return self._value


def _now(value: T | Later[T]) -> T:
    return value.get() if isinstance(value, Later) else value


@dataclass(frozen=True, eq=False, repr=False)
class Outcome:
    """What one run and a sweep share. The numbers are NumPy's, except under a JAX transformation."""

    goal: Goal
    _columns: Columns | Later[Columns]
    _curves: Curves | Later[Curves | None] | None
    _checkpoint: Checkpoint | Later[Checkpoint] | None

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    @property
    def columns(self) -> Columns:
        return _now(self._columns)

    @property
    def curves(self) -> Curves | None:
        return cast(Curves | None, _now(self._curves))

    @property
    def checkpoint(self) -> Checkpoint | None:
        """What `resume` needs."""
        return None if self._checkpoint is None else _now(self._checkpoint)

    @functools.cached_property
    def params(self) -> ArrayTree:
        return ragged.stacked(self.columns.params)

    @functools.cached_property
    def state(self) -> ArrayTree:
        return ragged.stacked(self.columns.state)

    @functools.cached_property
    def opt_state(self) -> object:
        """The optimizer's last state. It is None under `jit`, and for runs that did not keep their parameters."""
        return opt_states.of_runs(self.checkpoint, self.shape)

    @property
    def loss(self) -> np.ndarray:
        return self.columns.loss

    @property
    def grad_norm(self) -> np.ndarray:
        return self.columns.grad_norm

    @property
    def aux(self) -> ArrayTree:
        return self.columns.aux

    @property
    def metrics(self) -> ArrayTree:
        return self.columns.metrics

    @property
    def steps(self) -> np.ndarray:
        return self.columns.steps

    @property
    def cause(self) -> np.ndarray:
        return self.columns.cause

    @property
    def evidence(self) -> Evidence:
        return self.columns.evidence

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cause.shape

    @property
    def sign(self) -> int:
        """The factor on the loss that makes lower better."""
        return -1 if self.goal.maximized else 1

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

    def with_columns(self, **changes: ArrayTree) -> Self:
        return dataclasses.replace(self, _columns=self.columns._replace(**changes))

    def __getstate__(self) -> dict[str, object]:
        """The constructor's arguments. This computes any that were left for later."""
        return {item.name: _now(getattr(self, item.name)) for item in dataclasses.fields(self)}

    def tree_flatten(self) -> tuple[Leaves, _Static]:
        # Axes keep their order, and leaves that are no arrays, such as a model's activation, ride along.
        fields = self.with_columns(params=self.params, state=self.state).__getstate__()
        order = tuple((name, tuple(value)) for name, value in fields.items() if isinstance(value, dict))
        (arrays,), structure = partition(fields, is_array, raw_keys=False)
        return arrays, (structure, order)

    @classmethod
    def tree_unflatten(cls, static: _Static, arrays: Leaves) -> Self:
        fields = static[0].fill(arrays)
        named = cast(dict[str, dict[str, object]], fields)
        ordered = {name: {key: named[name][key] for key in keys} for name, keys in static[1]}
        return cls(**fields | ordered)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False, repr=False)
class Row(Outcome):
    """One run."""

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


@dataclass(frozen=True, eq=False, repr=False)
class Table(Outcome):
    """Many runs, with the grid's shape in front of each column."""

    axes: dict[str, np.ndarray]  # Or a list of labels, or a pytree of arrays.
    settings: Settings
    places: dict[str, np.ndarray] | None  # If it is flat, each run's position on each axis of `settings`, or -1.
    roles: tuple[tuple[str, str], ...]  # Pairs of a setting and an argument that it stands for.
    lanes: np.ndarray  # Each run's number in `curves`.

    @property
    def status(self) -> np.ndarray:
        """The number of each run's `Status`."""
        return self._status_numbers

    @functools.cached_property
    def history(self) -> History | None:
        """Padded with NaN to the longest run."""
        return curves.history(self.curves, np.asarray(self.lanes)) if isinstance(self.curves, list) else self.curves
