"""The entry points."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from gdjax import differentiate, storage
from gdjax.assemble import assemble
from gdjax.call import Call, prepare
from gdjax.engine import resume, traced
from gdjax.engine.host import Run
from gdjax.engine.machine import Machine
from gdjax.engine.monitor import Monitor
from gdjax.options import Options, SweepOptions
from gdjax.prune import Halving
from gdjax.result import Interrupted, Result, on_device
from gdjax.runs import Sweep
from gdjax.status import Cause
from gdjax.trees import Tree

P = ParamSpec("P")
T = TypeVar("T")


def _takes(options: Callable[P, Options]) -> Callable[[Callable[[Any], T]], Callable[P, T]]:
    """Give an entry point the fields of `options` as its arguments, so that they are written once."""

    def decorate(entry: Callable[[Any], T]) -> Callable[P, T]:
        signature = inspect.signature(options).replace(return_annotation=entry.__annotations__["return"])

        @functools.wraps(entry)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                keywords = ", ".join(list(signature.parameters)[2:])
                raise TypeError(f"{entry.__name__}: {error}. It takes fun, x0 and the keywords {keywords}.") from None
            return entry(options(*args, **kwargs))

        wrapper.__signature__ = signature  # type: ignore[attr-defined]
        return wrapper

    return decorate


@_takes(Options)
def minimize(options: Options) -> Result:
    """Descend from `x0` on `fun(params, *args)` until `stop` fires or `max_steps` are taken.

    With `learning_rate`, the step is that of `optax.sgd`; with `optimizer`, any from optax; with neither, gdjax
    picks its own. How the run ended is the result's `status` and `message`, never an exception.

    >>> import gdjax
    >>> result = gdjax.minimize(lambda x: (x - 3) ** 2, 0, learning_rate=0.5)
    >>> result.status.name, float(result.params)
    ('CONVERGED', 3.0)
    """
    return _solve(options, prepare(options, sign=1, is_sweep=False))


@_takes(Options)
def maximize(options: Options) -> Result:
    """Like `minimize`, uphill. The result's `loss` is the value of `fun` as it is written."""
    return _solve(options, prepare(options, sign=-1, is_sweep=False))


@_takes(SweepOptions)
def sweep(options: SweepOptions) -> Sweep:
    """Run `minimize` at every point of the grid that the `over` arguments span.

    >>> import gdjax
    >>> runs = gdjax.sweep(lambda x: x**2, 1, learning_rate=gdjax.over([0.25, 0.5, 2]))
    >>> runs.converged.tolist(), float(runs.best(by="steps").setting["learning_rate"])
    ([True, True, False], 0.5)
    """
    if not isinstance(options.prune, Halving | None):
        raise TypeError(f"prune must be a gdjax.Halving(...) or None, not {options.prune!r}.")
    if options.differentiate is not None:
        raise TypeError("sweep takes no differentiate: use jax.vmap over gdjax.minimize(..., differentiate=...).")
    call = prepare(options, sign=-1 if options.maximize else 1, is_sweep=True)
    if not call.grid.shape:
        raise ValueError("sweep has no axis: wrap the values to try in gdjax.over(...), or call gdjax.minimize.")
    return _solve(options, call, options.prune, options.devices)


def load(path: str | os.PathLike[str], like: Tree = None) -> Any:
    """Read a `Result` or a `Sweep` that `save` wrote.

    Parameters of a class of their own, such as a model, come back in the structure of `like`; without it, as a
    dict of arrays by path.
    """
    kind, fields = storage.read(path)
    if like is not None:
        fields["params"] = storage.shaped_like(like, fields["params"], np.ndim(fields["cause"]))
    return Sweep(**fields) if kind == "Sweep" else Result(**fields | {"params": on_device(fields["params"])})


def _solve(options: Options, call: Call, prune: Halving | None = None, devices: Any = None) -> Any:
    differentiate.check(options, call)
    if not traced.is_tracing():
        return _solve_on_host(options, call, prune, devices)
    for name in ("progress", "callback", "time_limit", "resume", "prune", "devices"):
        if getattr(options, name, None) is not None and getattr(options, name) is not False:
            raise TypeError(f"{name} needs the host, so it cannot be used under jax.jit, jax.vmap or jax.grad.")
    return assemble(call, *differentiate.solve(call, options.differentiate), Cause.BUDGET, None)


def _solve_on_host(options: Options, call: Call, prune: Halving | None, devices: Any) -> Any:
    machine = Machine(devices, call.grid.is_sweep)
    with Monitor(options, call.max_steps) as monitor, Run(call, machine, monitor) as run:

        def outcome(ending: Cause = Cause.RUNNING) -> Any:
            report = run.report()
            return assemble(call, report, run.log(report), ending, resume.checkpoint(run, copy=not ending))

        run.begin()
        if options.resume is not None:
            resume.restore(run, options.resume)
        ending = run.descend(prune, outcome)
        result = outcome(ending)
    if monitor.was_interrupted or ending == Cause.INTERRUPT:
        raise Interrupted(result)
    return result
