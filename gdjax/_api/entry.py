"""The entry points."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Literal, ParamSpec, TypeAlias, TypeVar

import jax
import optax

from gdjax._api.solve import solve
from gdjax._build.adapters import EvalParams
from gdjax._build.options import DEFAULT_RULE, Options
from gdjax._build.pruning import Halving
from gdjax._inputs.axes import Over
from gdjax._results import files, storage
from gdjax._results.outcome import Table
from gdjax._results.result import Result
from gdjax._results.runs import Sweep
from gdjax._solver.history import Record
from gdjax._solver.rules import Rule
from gdjax._tracing.types import ArrayTree

P = ParamSpec("P")
T = TypeVar("T")
Rates: TypeAlias = optax.ScalarOrSchedule | Sequence[object] | dict[str, object] | ArrayTree
Optimizer: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]


def _lists_keywords(entry: Callable[P, T]) -> Callable[P, T]:
    """Make the error for a misspelt argument name the right ones."""
    signature = inspect.signature(entry)

    @functools.wraps(entry)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            keywords = ", ".join(list(signature.parameters)[2:])
            raise TypeError(f"{entry.__name__}: {error}. It takes fun, x0 and the keywords {keywords}.") from None
        return entry(*args, **kwargs)

    return checked


@_lists_keywords
def minimize(
    fun: Callable[..., object],
    x0: object,
    *,
    args: object = (),
    state: object = None,
    learning_rate: Rates | None = None,
    schedule: optax.Schedule | None = None,
    optimizer: Optimizer | None = None,
    hyperparams: dict[str, object] | None = None,
    eval_params: EvalParams | None = None,
    stop: Rule | None = DEFAULT_RULE,
    max_steps: int | float | jax.Array = 10_000,
    has_aux: bool = False,
    grad: Callable[..., object] | None = None,
    project: Callable[..., object] | None = None,
    record: bool | Record | None = False,
    monitor: str | None = None,
    keep_best: bool = False,
    progress: bool | None = None,
    callback: Callable[[Result], object] | None = None,
    time_limit: float | None = None,
    resume: Result | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    differentiate: Literal["implicit", "unrolled"] | None = None,
) -> Result:
    """Descend from `x0` on `fun(params, *args)` until `stop` fires or `max_steps` are taken.

    With a `learning_rate`, the step is that of `optax.sgd`: `params -= learning_rate * gradient`. With an
    `optimizer` it is that optimizer's, and with neither gdjax picks its own steps.

    >>> import gdjax
    >>> result = gdjax.minimize(lambda x: (x - 3) ** 2, 0, learning_rate=0.5)
    >>> result.status.name, float(result.params)
    ('CONVERGED', 3.0)

    Args:
        fun: `fun(params, *args)`, which returns a real scalar and is written with `jax.numpy`.
        x0: The start: a number, a list of numbers, an array, or a pytree such as a model. Or a `Result`, to go on from
            there with anything changed.
        args: Passed on to `fun`. Anything but a tuple is one argument. It may hold `gdjax.minibatches`,
            `gdjax.stream` and `gdjax.keys`.
        state: Model state, such as batch statistics, which advances once a step. `fun(params, state, *args)` then
            returns `(loss, new_state)`, or with `has_aux` `(loss, (new_state, aux))`. An NNX module needs none.
        learning_rate: A number, an optax schedule, or a pytree with one for each part of `x0`.
        schedule: An optax schedule that multiplies `learning_rate`.
        optimizer: An optax transformation, such as `optax.adam(1e-3)`, or a factory, such as `optax.adam`.
        hyperparams: The keywords that a factory gets besides `learning_rate`.
        eval_params: `eval_params(params, opt_state)`, the point that results, metrics and rules see, such as an average
            that the optimizer keeps. For optax's schedule-free optimizers and lookahead it is known.
        stop: A rule from `gdjax.stop`, by default `at_minimum()`, or None to take all the steps.
        max_steps: The most updates that a run may take. With `resume` or a result as `x0`, it is the total.
        has_aux: Whether `fun` returns `(loss, aux)`. The result's `aux` is that of the returned point.
        grad: `grad(params, *args)`, to use in place of `jax.grad(fun)`.
        project: `project(params)`, which returns the nearest allowed point. It follows the start and every step.
        record: True, or a `gdjax.Record`, to keep curves in the result's `history`.
        monitor: The name of a metric of `record`, such as "val", or "-accuracy" if higher is better. `keep_best`,
            `stop.no_improvement`, and a sweep's pruning, winner and plots then go by it in place of the loss.
        keep_best: Whether to return the best point, and not the last.
        progress: Whether to show a bar. By default one appears in a terminal or a notebook after 2 seconds.
        callback: `callback(snapshot)` gets the result so far, a few times a second. Returning true stops the call.
        time_limit: The seconds after which the call stops, compilation included.
        resume: The result of the same call with a smaller `max_steps`, or of one that was stopped, to carry on. It may
            also be a part of a sweep, if this call gives its runs the same values.
        checkpoint: A file that is saved now and then, and however the call ends. The call carries on from it.
        differentiate: How JAX is to differentiate the call: "implicit" at the solution, "unrolled" through the steps.

    Returns:
        A `Result`. How the run ended is its `status` and `message`, and never an exception.
    """
    return solve(Result, Options(**locals()))


@_lists_keywords
def maximize(
    fun: Callable[..., object],
    x0: object,
    *,
    args: object = (),
    state: object = None,
    learning_rate: Rates | None = None,
    schedule: optax.Schedule | None = None,
    optimizer: Optimizer | None = None,
    hyperparams: dict[str, object] | None = None,
    eval_params: EvalParams | None = None,
    stop: Rule | None = DEFAULT_RULE,
    max_steps: int | float | jax.Array = 10_000,
    has_aux: bool = False,
    grad: Callable[..., object] | None = None,
    project: Callable[..., object] | None = None,
    record: bool | Record | None = False,
    monitor: str | None = None,
    keep_best: bool = False,
    progress: bool | None = None,
    callback: Callable[[Result], object] | None = None,
    time_limit: float | None = None,
    resume: Result | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    differentiate: Literal["implicit", "unrolled"] | None = None,
) -> Result:
    """Climb from `x0` on `fun(params, *args)`. The arguments are those of `minimize`, which describes each.

    Returns:
        A `Result`, whose `loss` is the value of `fun` as it is written.
    """
    return solve(Result, Options(**locals(), maximize=True))


@_lists_keywords
def sweep(
    fun: Callable[..., object],
    x0: object,
    *,
    args: object = (),
    state: object = None,
    learning_rate: Rates | Over | None = None,
    schedule: optax.Schedule | Over | None = None,
    optimizer: Optimizer | Over | None = None,
    hyperparams: dict[str, object] | None = None,
    eval_params: EvalParams | None = None,
    stop: Rule | None = DEFAULT_RULE,
    max_steps: int | float | jax.Array = 10_000,
    has_aux: bool = False,
    grad: Callable[..., object] | None = None,
    project: Callable[..., object] | None = None,
    record: bool | Record | None = False,
    monitor: str | None = None,
    keep_best: bool = False,
    progress: bool | None = None,
    callback: Callable[[Sweep], object] | None = None,
    time_limit: float | None = None,
    resume: Sweep | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    maximize: bool = False,
    prune: Halving | None = None,
    keep_params: int | None = None,
    devices: Sequence[jax.Device] | None = None,
) -> Sweep:
    """Run `minimize` at every point of the grid that the `gdjax.over` arguments span.

    >>> import gdjax
    >>> runs = gdjax.sweep(lambda x: x**2, 1, learning_rate=gdjax.over([0.25, 0.5, 2]))
    >>> runs.converged.tolist(), float(runs.best(by="steps").setting["learning_rate"])
    ([True, True, False], 0.5)

    Args:
        fun: `fun(params, *args)`, which returns a real scalar and is written with `jax.numpy`.
        x0: The start: a number, a list of numbers, an array, or a pytree such as a model. It may be or hold an `over`.
            Or a `Result` or a `Sweep`, to go on from there with anything changed.
        args: Passed on to `fun`. Anything but a tuple is one argument. It may hold `over`, `gdjax.minibatches`,
            `gdjax.stream` and `gdjax.keys`.
        state: Model state, such as batch statistics, as in `minimize`. It may be or hold an `over`.
        learning_rate: The rates to try, as a list, an array or an `over`. It may also be one number, an optax
            schedule, or a pytree with one of these for each part of `x0`. With no rate and no optimizer, gdjax picks
            its own steps.
        schedule: An optax schedule that multiplies `learning_rate`, or an `over` of a dict of them by label.
        optimizer: An optax transformation, a factory such as `optax.adam`, or an `over` of a dict of them by label.
        hyperparams: The keywords that a factory gets besides `learning_rate`. Each may be an `over`. Of several
            optimizers, each gets those that it takes.
        eval_params: `eval_params(params, opt_state)`, the point that results, metrics and rules see, such as an average
            that the optimizer keeps. For optax's schedule-free optimizers and lookahead it is known.
        stop: A rule from `gdjax.stop`, by default `at_minimum()`, or None to take all the steps. Its thresholds may
            be `over`s.
        max_steps: The most updates that a run may take. With `resume` or a result as `x0`, it is the total.
        has_aux: Whether `fun` returns `(loss, aux)`. The result's `aux` is that of the returned point.
        grad: `grad(params, *args)`, to use in place of `jax.grad(fun)`.
        project: `project(params)`, which returns the nearest allowed point. It follows the start and every step.
        record: True, or a `gdjax.Record`, to keep curves in the result's `history`.
        monitor: The name of a metric of `record`, such as "val", or "-accuracy" if higher is better. `keep_best`,
            `stop.no_improvement`, and a sweep's pruning, winner and plots then go by it in place of the loss.
        keep_best: Whether to return the best point, and not the last.
        progress: Whether to show a bar. By default one appears in a terminal or a notebook after 2 seconds.
        callback: `callback(snapshot)` gets the result so far, a few times a second. Returning true stops the call.
        time_limit: The seconds after which the call stops, compilation included.
        resume: The result of the same call with a smaller `max_steps`, or of one that was stopped, to carry on. It may
            also be a part of a sweep, if this call gives its runs the same values.
        checkpoint: A file that is saved now and then, and however the call ends. The call carries on from it.
        maximize: Whether to climb.
        prune: A `gdjax.Halving`, to end the poorer runs early.
        keep_params: Only so many of the best runs keep their parameters and can be resumed, which saves memory. With
            seeds it counts settings. By default all do.
        devices: The devices to use. By default these are all the accelerators, or else all the CPU's cores.

    Returns:
        A `Sweep`, which has the fields of a `Result` with the grid's shape in front.
    """
    return solve(Sweep, Options(**locals()))


def load(path: str | os.PathLike[str], like: object = None, state_like: object = None) -> Result | Sweep:
    """Read a `Result` or a `Sweep` that `save` wrote, in this release or an earlier one.

    Args:
        path: The file.
        like: A model with the structure of the saved parameters. Without it, parameters of a class of their own
            come back as a dict of arrays by path.
        state_like: The same for the saved model state.
    """
    found = files.load(path)
    for name, model in {"params": like, "state": state_like}.items():
        if model is not None:
            shaped = storage.shaped_like(model, getattr(found.columns, name), len(found.shape))
            found = found.with_columns(**{name: shaped})
    return Sweep.of(found) if isinstance(found, Table) else Result.of(found)
