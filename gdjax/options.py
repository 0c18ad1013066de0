"""The arguments of the entry points, with their defaults. `docs/reference.md` describes each."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from gdjax.history import Record
from gdjax.prune import Halving
from gdjax.rules import Rule
from gdjax.stop import grad_norm
from gdjax.trees import Tree

_DEFAULT_RULE = grad_norm(1e-5)


@dataclass(frozen=True)
class Options:
    fun: Callable[..., Any]
    x0: Tree
    _: KW_ONLY
    args: Any = ()
    learning_rate: Any = None
    optimizer: Any = None
    hyperparams: dict[str, Any] | None = None
    stop: Rule | None = _DEFAULT_RULE
    max_steps: int | float = 10_000
    has_aux: bool = False
    grad: Callable[..., Tree] | None = None
    project: Callable[[Tree], Tree] | None = None
    record: bool | Record | None = False
    keep_best: bool = False
    progress: bool | None = None
    callback: Callable[[Any], Any] | None = None
    time_limit: float | None = None
    resume: Any = None
    differentiate: Literal["implicit", "unrolled"] | None = None


@dataclass(frozen=True, kw_only=True)
class SweepOptions(Options):
    maximize: bool = False
    prune: Halving | None = None
    devices: Sequence[Any] | None = None
