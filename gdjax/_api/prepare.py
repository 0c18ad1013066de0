"""From a user's arguments to problems for the kernel. Every wrong call is refused point, before anything compiles."""

from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from chex import ArrayTree

from gdjax._api import narrowing
from gdjax._api.options import Options
from gdjax._descent import rules
from gdjax._descent.history import Record, Recorder
from gdjax._descent.objective import STEP, Evaluation, Objective
from gdjax._descent.optimizers import Descent, Optimizer, SelfTuning
from gdjax._descent.problem import Problem
from gdjax._descent.projection import check_projection
from gdjax._descent.rules import Point, Rule
from gdjax._descent.trace_objective import as_tuple, trace_objective
from gdjax._descent.trace_optimizer import Settings, is_transformation, trace_optimizer, trace_schedule
from gdjax._engine.job import Job
from gdjax._inputs import checks
from gdjax._inputs.arrays import is_numbers, is_rows
from gdjax._inputs.axes import Grid, Over
from gdjax._inputs.data import Minibatches, is_stream
from gdjax._inputs.layout import Layout, lay_out, packed
from gdjax._tracing.program import trace
from gdjax._tracing.trees import Leaves, Structure, example, fresh, is_numeric, split

_MANY_LEAVES = 8  # With fewer leaves and no minibatches, packing slows a step more than it speeds up compiling.

Rate = jax.Array | Callable[[jax.Array], jax.Array]


def prepare(options: Options, is_sweep: bool, packs: bool = True) -> Job:
    max_steps = options.checked_max_steps()
    grid = Grid(is_sweep)  # Axes come in the order that they are marked.
    x0, layout = lay_out(grid.mark(options.x0, "start"))
    args = grid.mark(as_tuple(options.args), "args")
    rates, owners = _rates(options.learning_rate, layout.params_tree(x0), grid)
    candidates, optimizer_axis = _optimizers(options.optimizer, grid)
    hyperparams = grid.mark(dict(options.hyperparams or {}), "")
    rule = _mark_thresholds(options.stop, grid)

    lists_as_arrays = jax.tree.map(lambda arg: np.asarray(arg) if is_rows(arg) else arg, args, is_leaf=is_rows)
    arguments = {"x0": (x0, layout.fixed), "args": lists_as_arrays, "learning_rate": rates, "hyperparams": hyperparams}
    has_minibatches = any(isinstance(arg, Minibatches) for arg in jax.tree.leaves(args, is_leaf=is_stream))
    if packs and (has_minibatches or len(x0) >= _MANY_LEAVES):
        x0, layout = packed(x0, layout, jax.tree.leaves(owners) or [0] * len(x0))

    objective, aux = trace_objective(
        options.fun,
        x0,
        layout,
        args,
        has_aux=options.has_aux,
        grad=options.grad,
        project=options.project,
        sign=-1 if options.maximize else 1,
    )
    params, (loss, aux_leaves) = jax.tree.map(example, x0), (objective.whole_data or objective.loss).outputs
    point = Evaluation(checks.as_leaf(STEP), params, loss, params, aux_leaves)
    recorder, metrics = _recorder(options.record, params, layout)
    rule = None if rule is None else _ready_rule(rule, objective, point, layout, aux)

    def problem(candidate: object) -> Problem:
        optimizer = _optimizer(candidate, rates, owners, hyperparams, objective, point, layout)
        return Problem(objective, optimizer, rule, recorder, bool(options.keep_best))

    job = Job(x0, list(map(problem, candidates)), optimizer_axis, grid, max_steps, layout, aux, metrics, arguments)
    narrowing.check(options, job)
    if objective.projection is not None:
        check_projection(objective.projection, grid.by_lane(x0, np.array(0)))
    return job


def _rates(rate: object, params: ArrayTree, grid: Grid) -> tuple[list[Rate], ArrayTree]:
    """The distinct rates, and the tree of parameters with each leaf's index among them."""
    if rate is None:
        return [], ()
    if is_transformation(rate):
        raise TypeError("learning_rate is an optimizer: pass it as optimizer=.")
    fits_x0 = (
        type(rate) is type(params) and isinstance(rate, list | tuple) and len(rate) == len(cast(list[object], params))
    )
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


def _checked_rate(rate: object) -> Rate:
    if isinstance(rate, Over) and any(map(callable, jax.tree.leaves(rate.values))):
        raise TypeError("learning_rate: to compare schedules, write optimizer=over({'a': optax.sgd(schedule), ...}).")
    if not callable(rate):
        return checks.real("learning_rate", rate)
    if is_transformation(first := rate(np.int32(0))):
        raise TypeError("learning_rate is an optimizer's factory: pass it as optimizer=, with a number for the rate.")
    checks.real("learning_rate at step 0", first)
    return rate


def _optimizers(optimizer: object, grid: Grid) -> tuple[list[object], str | None]:
    if not isinstance(optimizer, Over):
        return [optimizer], None
    labelled = optimizer.values
    if not isinstance(labelled, dict) or not all(isinstance(label, str) for label in labelled):
        raise TypeError("optimizer: `over` takes a dict of labels, such as {'sgd': optax.sgd, 'adam': optax.adam}.")
    return list(labelled.values()), grid.add(optimizer.name, "optimizer", list(labelled), len(labelled))


def _optimizer(
    optimizer: object,
    rates: list[Rate],
    owners: ArrayTree,
    hyperparams: dict[str, object],
    objective: Objective,
    point: Evaluation,
    layout: Layout,
) -> Optimizer:
    if optimizer is None:
        if hyperparams:
            raise TypeError("hyperparams need a factory to go to, such as optimizer=optax.sgd.")
        if rates:
            traced = [trace_schedule(rate) if callable(rate) else rate for rate in rates]
            return Descent(traced, tuple(first for first, *_ in layout.packing.group(jax.tree.leaves(owners))))
        if objective.streams:
            raise ValueError(
                "gdjax cannot choose its own steps on minibatches or random keys, whose noise misleads the choice: "
                "give a learning_rate, or sweep over several."
            )
        return SelfTuning()
    is_built = is_transformation(optimizer)
    if not is_built and not callable(optimizer):
        raise TypeError(f"optimizer must be like optax.adam(1e-3) or optax.adam, not {optimizer!r}.")
    if is_built and (rates or hyperparams):
        raise TypeError(
            "optimizer is already built, so learning_rate and hyperparams cannot reach it: "
            "leave them out, or pass a factory, such as optimizer=optax.adam."
        )

    plain: list[object] = [float(rate) if isinstance(rate, np.ndarray) else rate for rate in rates]
    return trace_optimizer(
        optimizer, Settings(plain, hyperparams, tuple(jax.tree.leaves(owners))), objective, point, layout
    )


def _mark_thresholds(rule: Rule | None, grid: Grid) -> Rule | None:
    def mark(path: jax.tree_util.KeyPath, leaf: object) -> object:
        return grid.mark(leaf, jax.tree_util.keystr(path[-1:], simple=True)) if isinstance(leaf, Over) else fresh(leaf)

    return jax.tree.map_with_path(mark, rule)


def _ready_rule(rule: Rule, objective: Objective, point: Evaluation, layout: Layout, aux: Structure[ArrayTree]) -> Rule:
    rule = rules.traced(rule, Point(*point, None, None, objective.sign), layout, aux)
    # A pass over the whole data is worth many single draws.
    return rules.Confirmed(rule, 8 if objective.whole_data else 100) if objective.has_keys else rule


def _recorder(
    record: bool | Record | None, params: Leaves, layout: Layout
) -> tuple[Recorder | None, Structure[ArrayTree] | None]:
    if not record:
        return None, None
    wanted = record if isinstance(record, Record) else Record()
    structures = []

    def measure(fixed: Leaves, params: Leaves) -> Leaves:
        assert wanted.metrics is not None
        values = wanted.metrics(layout.tree(params, fixed))
        leaves, structure = split(values, is_numeric)
        structures.append(structure)
        return leaves

    metrics = None if wanted.metrics is None else trace("metrics", measure, layout.fixed, params)
    return Recorder(metrics, wanted.every, bool(wanted.params)), structures[0] if structures else None
