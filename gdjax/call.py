"""From a user's arguments to problems for the kernel. Every wrong call is refused here, before anything compiles."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gdjax import checks, optimizers, rules
from gdjax.axes import Grid, Over
from gdjax.history import Record, Recorder
from gdjax.layout import Layout, lay_out
from gdjax.objective import STEP, Evaluation, Objective, as_tuple, make_objective
from gdjax.optimizers import Descent, SelfTuning, Stepper
from gdjax.options import Options
from gdjax.problem import Problem
from gdjax.program import trace
from gdjax.rules import Point, Rule
from gdjax.trees import Array, Leaves, Skeleton, Tree, example, fresh, is_array, is_numbers, is_traced, split


@dataclass(frozen=True)
class Call:
    x0: Leaves
    problems: list[Problem]  # One for each optimizer.
    optimizer_axis: str | None
    grid: Grid
    max_steps: int
    layout: Layout
    aux: Skeleton
    metrics: Skeleton | None

    def lanes(self, team: int) -> Array:
        """The lanes that solve `problems[team]`."""
        every = np.arange(self.grid.size)
        return every if self.optimizer_axis is None else every[self.grid.position(self.optimizer_axis, every) == team]


def prepare(options: Options, sign: int, is_sweep: bool) -> Call:
    _check_kinds(options)
    may_be_traced = is_traced(options.max_steps) and not options.record and options.differentiate != "unrolled"
    max_steps: Any = options.max_steps if may_be_traced else checks.count("max_steps", options.max_steps)
    grid = Grid(is_sweep)  # Axes come in the order that they are marked.
    x0, layout = lay_out(grid.mark(options.x0, "start"))
    args = grid.mark(as_tuple(options.args), "args")
    rates, owners = _rates(options.learning_rate, layout.tree(x0), grid)
    candidates, optimizer_axis = _optimizers(options.optimizer, grid)
    hyperparams = grid.mark(dict(options.hyperparams or {}), "")
    rule = _mark_thresholds(options.stop, grid)

    functions: dict[str, Any] = {"has_aux": options.has_aux, "grad": options.grad, "project": options.project}
    objective, aux = make_objective(options.fun, x0, layout, args, sign=sign, **functions)
    params = list(map(example, x0))
    loss, aux_leaves = objective.loss.outputs
    here = Evaluation(STEP, params, loss, params, aux_leaves)
    recorder, metrics = _recorder(options.record, params, layout)

    def problem(optimizer: Any) -> Problem:
        stepper = _stepper(optimizer, rates, owners, hyperparams, objective, here, layout)
        ready = None if rule is None else _ready_rule(rule, objective, here, layout, aux)
        return Problem(objective, stepper, ready, recorder, bool(options.keep_best))

    return Call(x0, list(map(problem, candidates)), optimizer_axis, grid, max_steps, layout, aux, metrics)


def _check_kinds(options: Options) -> None:
    if not callable(options.fun):
        raise TypeError(f"fun must be a function, fun(params, *args), not {type(options.fun).__name__}.")
    checks.function("grad", options.grad, "grad(params, *args)")
    checks.function("project", options.project, "project(params)")
    checks.function("callback", options.callback, "callback(snapshot)")
    if not isinstance(options.stop, Rule | None):
        raise TypeError(f"stop must be a rule, such as gdjax.stop.grad_norm(1e-5), or None; not {options.stop!r}.")
    if not isinstance(options.record, bool | Record | None):
        raise TypeError(f"record must be True or a gdjax.Record(every=...), not {options.record!r}.")
    if not isinstance(options.hyperparams, dict | None):
        raise TypeError("hyperparams must be a dict of keywords for the optimizer, such as {'momentum': 0.9}.")
    for name in ("has_aux", "keep_best", "maximize", "progress"):
        if not isinstance(getattr(options, name, None), int | np.bool_ | None):
            raise TypeError(f"{name} must be True or False, not {getattr(options, name)!r}.")
    if options.resume is not None and getattr(options.resume, "checkpoint", None) is None:
        raise TypeError(
            "resume must be a whole Result or Sweep from an earlier call, or from gdjax.load(path). "
            "A part of a sweep, or a result from under jax.jit, cannot be resumed."
        )
    if options.time_limit is not None:
        checks.real("time_limit", options.time_limit, finite=False)


def _rates(rate: Any, params: Tree, grid: Grid) -> tuple[list[Any], Tree]:
    """The distinct rates, and the tree of parameters with each leaf's index among them."""
    if rate is None:
        return [], None
    if optimizers.is_transformation(rate):
        raise TypeError("learning_rate is an optimizer: pass it as optimizer=.")
    fits_x0 = type(rate) is type(params) and isinstance(rate, list | tuple) and len(rate) == len(params)
    is_vector = is_numbers(rate) or (isinstance(rate, list | range) and not rate) or getattr(rate, "ndim", 0) > 0
    if grid.is_sweep and is_vector:
        if fits_x0:
            raise ValueError(
                "learning_rate may be an axis or one rate for each part of x0. For an axis, write over([...]); "
                "for a rate for each part, make x0 and learning_rate dicts."
            )
        rate = Over(rate)
    whole = is_vector and not fits_x0
    rates, treedef = jax.tree.flatten(rate, is_leaf=lambda _: whole)
    checked = jax.tree.unflatten(treedef, map(_checked_rate, rates))
    if type(rate) is dict:
        checked = {key: checked[key] for key in rate}
    try:
        numbered = jax.tree.unflatten(treedef, range(len(rates)))
        owners = jax.tree.map(lambda index, part: jax.tree.map(lambda _: index, part), numbered, params)
    except ValueError as error:
        wanted = jax.tree.structure(params)
        raise ValueError(f"learning_rate needs one number for each leaf or subtree of x0, {wanted}.") from error
    return jax.tree.leaves(grid.mark(checked, "learning_rate")), owners


def _checked_rate(rate: Any) -> Any:
    if isinstance(rate, Over) and any(map(callable, jax.tree.leaves(rate.values))):
        raise TypeError("learning_rate: to compare schedules, write optimizer=over({'a': optax.sgd(schedule), ...}).")
    if not callable(rate):
        return checks.real("learning_rate", rate)
    if optimizers.is_transformation(first := rate(np.int32(0))):
        raise TypeError("learning_rate is an optimizer's factory: pass it as optimizer=, with a number for the rate.")
    checks.real("learning_rate at step 0", first)
    return rate


def _optimizers(optimizer: Any, grid: Grid) -> tuple[list[Any], str | None]:
    if not isinstance(optimizer, Over):
        return [optimizer], None
    labelled = optimizer.values
    if not isinstance(labelled, dict) or not all(isinstance(label, str) for label in labelled):
        raise TypeError("optimizer: `over` takes a dict of labels, such as {'sgd': optax.sgd, 'adam': optax.adam}.")
    return list(labelled.values()), grid.add(optimizer.name, "optimizer", list(labelled), len(labelled))


def _stepper(
    optimizer: Any,
    rates: list[Any],
    owners: Tree,
    hyperparams: dict[str, Any],
    objective: Objective,
    here: Evaluation,
    layout: Layout,
) -> Stepper:
    if optimizer is None:
        if hyperparams:
            raise TypeError("hyperparams need a factory to go to, such as optimizer=optax.sgd.")
        if rates:
            traced = [optimizers.trace_schedule(rate) if callable(rate) else rate for rate in rates]
            return Descent(traced, tuple(jax.tree.leaves(owners)))
        if objective.is_noisy:
            raise ValueError(
                "gdjax cannot choose its own steps on minibatches or random keys, whose noise misleads the choice: "
                "give a learning_rate, or sweep over several."
            )
        return SelfTuning()
    is_built = optimizers.is_transformation(optimizer)
    if not is_built and not callable(optimizer):
        raise TypeError(f"optimizer must be like optax.adam(1e-3) or optax.adam, not {optimizer!r}.")
    if is_built and (rates or hyperparams):
        raise TypeError(
            "optimizer is already built, so learning_rate and hyperparams cannot reach it: "
            "leave them out, or pass a factory, such as optimizer=optax.adam."
        )

    def make(settings: Any) -> Any:
        return optimizer if is_built else optimizers.from_factory(optimizer, settings[0], owners, settings[1])

    plain = [float(rate) if isinstance(rate, np.ndarray) else rate for rate in rates]
    return optimizers.trace_optimizer(make, (plain, hyperparams), objective, here, layout)


def _mark_thresholds(rule: Rule | None, grid: Grid) -> Rule | None:
    def mark(path: Any, leaf: Any) -> Any:
        return grid.mark(leaf, jax.tree_util.keystr(path[-1:], simple=True)) if isinstance(leaf, Over) else fresh(leaf)

    return jax.tree.map_with_path(mark, rule)


def _ready_rule(rule: Rule, objective: Objective, here: Evaluation, layout: Layout, aux: Skeleton) -> Rule:
    rule = rules.traced(rule, Point(*here, None, objective.sign), layout, aux)
    # A look at the whole data is worth many single draws.
    return rules.Confirmed(rule, 8 if objective.whole_loss else 100) if objective.has_keys else rule


def _recorder(record: bool | Record | None, params: Leaves, layout: Layout) -> tuple[Recorder | None, Skeleton | None]:
    if not record:
        return None, None
    wanted = record if isinstance(record, Record) else Record()
    skeletons = []

    def measure(fixed: Leaves, params: Leaves) -> Leaves:
        assert wanted.metrics is not None
        values = wanted.metrics(layout.build(params, fixed))
        leaves, skeleton = split(values, lambda leaf: is_array(leaf) or isinstance(leaf, int | float))
        skeletons.append(skeleton)
        return leaves

    metrics = None if wanted.metrics is None else trace("metrics", measure, layout.fixed, params)
    return Recorder(metrics, wanted.every, bool(wanted.params)), skeletons[0] if skeletons else None
