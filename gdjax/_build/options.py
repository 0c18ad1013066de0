"""The arguments of an entry point, as one value. `minimize` and `sweep` document them."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, cast

import jax
import numpy as np

from gdjax._build.adapters import EvalParams
from gdjax._build.pruning import Halving
from gdjax._inputs import checks
from gdjax._inputs.axes import Grid
from gdjax._inputs.loaders import Loader, refuse_iterators
from gdjax._results.outcome import Outcome
from gdjax._solver.criteria import AtMinimum
from gdjax._solver.history import Record
from gdjax._solver.rules import Rule
from gdjax._tracing.trees import is_traced

DEFAULT_RULE = AtMinimum(rtol=None)


@dataclass(frozen=True, kw_only=True)
class Options:
    fun: Callable[..., object]
    x0: object
    args: object
    state: object
    learning_rate: object
    schedule: object
    optimizer: object
    hyperparams: dict[str, object] | None
    eval_params: EvalParams | None
    stop: Rule | None
    max_steps: int | float | jax.Array
    has_aux: bool
    grad: Callable[..., object] | None
    project: Callable[..., object] | None
    record: bool | Record | None
    monitor: str | None
    keep_best: bool
    progress: bool | None
    callback: Callable[..., object] | None
    time_limit: float | None
    resume: Outcome | None
    checkpoint: str | os.PathLike[str] | None
    differentiate: Literal["implicit", "unrolled"] | None = None
    maximize: bool = False
    prune: Halving | None = None
    keep_params: int | None = None
    devices: Sequence[jax.Device] | None = None
    pace: tuple[int, int] = 1, 0  # `schedule` runs so many times as fast, from this step on. `tune` compresses it so.

    @classmethod
    def of(cls, entry: Callable[..., object], *args: object, **keywords: object) -> "Options":
        """The options of a call of `entry`, with its defaults."""
        call = inspect.signature(entry).bind(*args, **keywords)
        call.apply_defaults()
        return cls(**call.arguments)

    def __post_init__(self) -> None:
        """Refuse arguments of the wrong kind."""
        if not callable(self.fun):
            raise TypeError(f"fun must be a function, fun(params, *args), not {type(self.fun).__name__}.")
        refuse_iterators(self.args)
        checks.function("grad", self.grad, "grad(params, *args)")
        checks.function("project", self.project, "project(params)")
        checks.function("eval_params", self.eval_params, "eval_params(params, opt_state)")
        checks.function("callback", self.callback, "callback(snapshot)")
        if not isinstance(self.stop, Rule | None):
            raise TypeError(f"stop must be a rule, such as gdjax.stop.grad_norm(1e-5), or None; not {self.stop!r}.")
        if not isinstance(self.record, bool | Record | None):
            raise TypeError(f"record must be True or a gdjax.Record(every=...), not {self.record!r}.")
        if not isinstance(self.monitor, str | None):
            raise TypeError(f"monitor must be the name of a metric, such as 'val', not {self.monitor!r}.")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise TypeError(f"checkpoint must be the path of a file, not a {type(self.checkpoint).__name__}.")
        if not isinstance(self.hyperparams, dict | None):
            raise TypeError("hyperparams must be a dict of keywords for the optimizer, such as {'momentum': 0.9}.")
        if not isinstance(self.prune, Halving | None):
            raise TypeError(f"prune must be a gdjax.Halving(...) or None, not {self.prune!r}.")
        for name in ("has_aux", "keep_best", "maximize", "progress"):
            if not isinstance(getattr(self, name), int | np.bool_ | None):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.resume is not None and getattr(self.resume, "checkpoint", None) is None:
            raise TypeError(
                "resume must be a Result or a Sweep from an earlier call, or from gdjax.load(path). A result from "
                "under jax.jit, or a part of a sweep that release 0.1.0 saved, cannot be resumed."
            )
        if self.keep_params is not None:
            object.__setattr__(self, "keep_params", checks.count("keep_params", self.keep_params))
        if self.time_limit is not None:
            checks.real("time_limit", self.time_limit, finite=False)

    def optimizers(self, grid: Grid) -> tuple[list[object], str | None]:
        """Those to try, and their axis, which this adds to `grid`."""
        return grid.choices("optimizer", self.optimizer, "{'sgd': optax.sgd, 'adam': optax.adam}")

    @functools.cached_property
    def loader(self) -> Loader | None:
        loaders = [leaf for leaf in jax.tree.leaves(self.args) if isinstance(leaf, Loader)]
        if len(loaders) > 1:
            raise TypeError("args holds more than one gdjax.stream: zip the iterables, and stream that.")
        return loaders[0] if loaders else None

    @functools.cached_property
    def checked_max_steps(self) -> int:
        """The budget may be traced, unless it sizes a history or an unrolled loop."""
        if is_traced(self.max_steps) and not self.record and self.differentiate != "unrolled":
            return cast(int, self.max_steps)
        return checks.count("max_steps", self.max_steps)
