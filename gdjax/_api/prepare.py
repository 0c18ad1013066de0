"""From a user's arguments to problems for the kernel. Every wrong call is refused here, before anything compiles."""

from dataclasses import replace

import jax
import numpy as np
from chex import ArrayTree

from gdjax._api import narrowing
from gdjax._api.options import Options
from gdjax._api.rates import Rate, rates_of, scheduled
from gdjax._api.recording import by_metric, trace_record
from gdjax._descent import rules
from gdjax._descent.criteria import AtMinimum, EarlyStopping
from gdjax._descent.newton import MOST_DENSE
from gdjax._descent.objective import STEP, Evaluation, Objective
from gdjax._descent.optimizers import Descent, Optimizer, SelfTuning
from gdjax._descent.problem import Problem
from gdjax._descent.projection import check_projection
from gdjax._descent.rules import Point, Rule
from gdjax._descent.trace_objective import as_tuple, trace_objective
from gdjax._descent.trace_optimizer import Settings, is_transformation, trace_optimizer, trace_schedule
from gdjax._engine.job import Job
from gdjax._inputs import checks, models
from gdjax._inputs.arrays import is_rows
from gdjax._inputs.axes import Grid, Over
from gdjax._inputs.data import Minibatches, Window, is_stream
from gdjax._inputs.layout import Layout, lay_out, packed
from gdjax._inputs.loaders import Loader
from gdjax._tracing.precision import precision
from gdjax._tracing.trees import Leaves, example, fresh, is_traced

_MANY_LEAVES = 8  # With fewer leaves and no minibatches, packing slows a step more than it speeds up compiling.


def prepare(options: Options, is_sweep: bool, platform: str, window: Window | None = None, packs: bool = True) -> Job:
    """`window` stands in for the `gdjax.stream` in `args`."""
    max_steps, monitor = options.checked_max_steps(), None if options.monitor == "loss" else options.monitor
    grid = Grid(is_sweep)  # Axes come in the order that they are marked.
    models.refuse_state(options.x0)
    x0, layout = lay_out(grid.mark(options.x0, "start"), grid.mark(options.state, "state"))
    args = grid.mark(as_tuple(options.args), "args")
    args = args if window is None else jax.tree.map(lambda arg: window if isinstance(arg, Loader) else arg, args)
    peaks, owners = rates_of(options.learning_rate, layout.params_tree(x0), grid)
    candidates, optimizer_axis = options.optimizers(grid)
    rates = scheduled(peaks, options.schedule, grid)
    hyperparams = grid.mark(dict(options.hyperparams or {}), "")
    rule = _mark_thresholds(options.stop, grid)

    lists_as_arrays = jax.tree.map(lambda arg: np.asarray(arg) if is_rows(arg) else arg, args, is_leaf=is_rows)
    arguments = {"x0": (x0, layout.fixed), "args": lists_as_arrays, "learning_rate": peaks, "hyperparams": hyperparams}
    arguments["optimizer"] = candidates
    has_batches = any(isinstance(arg, Minibatches | Window) for arg in jax.tree.leaves(args, is_leaf=is_stream))
    if packs and ((has_batches and platform == "cpu") or len(x0) >= _MANY_LEAVES):
        x0, layout = packed(x0, layout, jax.tree.leaves(owners) or [0] * len(x0))

    rule = by_metric(rule) if monitor and rule is not None else rule
    with precision(_needs_exact_products(x0, rule, has_batches), platform):
        functions = {"grad": options.grad, "project": options.project}
        sign = -1 if options.maximize else 1
        objective, aux = trace_objective(options.fun, x0, layout, args, has_aux=options.has_aux, sign=sign, **functions)
        objective = objective if is_traced(max_steps) else objective.within(max_steps)
        (params, state), (loss, (extra, _)) = jax.tree.map(example, (x0, objective.initial_state)), objective.outputs
        point = Evaluation(checks.as_leaf(STEP), params, loss, params, extra, state, state)
        recorder, metrics = trace_record(options.record, monitor, objective, params, layout, grid)
        if rule is not None:
            view = Point(point.step, params, loss, params, extra, state, None, None, sign)
            rule = rules.traced(rule, view, layout, aux)
        optimizers = [_optimizer(c, rates, owners, hyperparams, objective, point, layout) for c in candidates]
    problems = [_confirmed(Problem(objective, o, rule, recorder, bool(options.keep_best))) for o in optimizers]

    def problems_for(window: Window) -> list[Problem]:
        return prepare(options, is_sweep, platform, window).problems

    job = Job(x0, problems, problems_for, optimizer_axis, grid, max_steps, layout, aux, metrics, monitor, arguments)
    if window is None:  # The items of a stream are checked as they come.
        narrowing.check_start(options, job)
    if objective.projection is not None:
        check_projection(objective.projection, grid.by_lane(x0, np.array(0)))
    return job


def _needs_exact_products(x0: Leaves, rule: Rule | None, has_batches: bool) -> bool:
    """A large model needs them only for a tolerance. On batches the default rule sets none that noise lets it reach."""
    lenient = (EarlyStopping, AtMinimum) if has_batches else EarlyStopping
    is_small = sum(example(leaf).size for leaf in x0) <= MOST_DENSE
    return is_small or not all(isinstance(part, lenient) for part, _ in rules.parts(rule))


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
        if objective.streams or (objective.reads_state and objective.loss.program.is_random):
            raise ValueError(
                "gdjax cannot choose its own steps on batches or random draws, whose noise misleads the choice: "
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


def _confirmed(problem: Problem) -> Problem:
    if problem.rule is None or not problem.objective.stays_noisy:
        return problem
    # A pass over the whole data, or a review after a calm stretch, is worth many single draws.
    return replace(
        problem, rule=rules.Confirmed(problem.rule, 8 if problem.objective.whole_data or problem.is_lazy else 100)
    )
