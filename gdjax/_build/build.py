"""From a user's arguments to solvers. Every wrong call is refused here, before anything compiles."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import jax
import numpy as np

from gdjax._build.branches import Trunk
from gdjax._build.choose_optimizer import Candidate, optimizer_for, share_hyperparams, unused_axes
from gdjax._build.job import Arguments, Job
from gdjax._build.logs import trace_logs
from gdjax._build.opt_state import StateLayout
from gdjax._build.options import Options
from gdjax._build.projection import check_projection
from gdjax._build.rates import rates_of, scheduled
from gdjax._build.recording import by_metric, trace_record
from gdjax._build.solvers import solver_for
from gdjax._build.trace_objective import as_tuple, trace_objective
from gdjax._build.trace_optimizer import Traced
from gdjax._inputs import checks, models
from gdjax._inputs.arrays import is_rows
from gdjax._inputs.axes import Grid, Over
from gdjax._inputs.data import Minibatches, Window, is_stream
from gdjax._inputs.layout import Layout, lay_out, packed, with_frozen
from gdjax._inputs.loaders import Loader
from gdjax._results.outcome import Outcome
from gdjax._solver import rules
from gdjax._solver.criteria import AtMinimum, EarlyStopping
from gdjax._solver.history import Record
from gdjax._solver.objective import STEP, Evaluation
from gdjax._solver.optimizers import Descent, Optimizer
from gdjax._solver.problem import Problem
from gdjax._solver.recorder import Logs
from gdjax._solver.rules import Point, Rule
from gdjax._solver.solver import Solver
from gdjax._tracing.precision import precision
from gdjax._tracing.program import Program
from gdjax._tracing.trees import Leaves, Structure, example, fresh, is_traced
from gdjax._tracing.types import ArrayTree
from gdjax._verdict.newton import MOST_DENSE

_MANY_LEAVES = 8  # With fewer leaves and no minibatches, packing slows a step more than it speeds up compiling.


def build(
    options: Options,
    is_sweep: bool,
    platform: str,
    window: Window | None = None,
    packs: bool = True,
    may_freeze: Collection[int] | None = None,
) -> Job:
    """`window` stands in for the `gdjax.stream` in `args`. If `may_freeze` is given, no other leaves are frozen."""
    grid = Grid(is_sweep)  # Axes come in the order that they are marked.
    trunk = Trunk(options.x0, grid, options.checked_max_steps) if isinstance(options.x0, Outcome) else None
    x0, layout = _start(options, trunk, grid)
    args = grid.mark(as_tuple(options.args), "args")
    loader_args = grid.mark(options.loader.args, "args.stream") if options.loader else ()
    peaks, owners = rates_of(options.learning_rate, layout.params_tree(x0), grid)
    optimizers, optimizer_axis = options.optimizers(grid)
    rates = scheduled(peaks, options.schedule, options.pace, grid)
    shares, added = share_hyperparams(optimizers, options.hyperparams or {}, grid)
    rule = _mark_thresholds(options.stop, grid)
    record = options.record if isinstance(options.record, Record) else Record() if options.record else None
    record_args = grid.mark(as_tuple(record.args), "record.args") if record and record.metrics else ()
    monitor = None if options.monitor == "loss" else options.monitor

    if optimizer_axis is not None:
        grid.leave_out(optimizer_axis, [unused_axes(share, added, grid) for share in shares])
    call = _Call(
        options,
        platform,
        packs,
        x0,
        layout,
        args,
        [
            Candidate(rule, rates, owners, share, options.eval_params)
            for rule, share in zip(optimizers, shares, strict=True)
        ],
        trunk,
        rule=by_metric(rule) if monitor and rule is not None else rule,
        record=record and replace(record, args=record_args),
        monitor=monitor,
    )
    traced = call.trace(window)
    frozen = call.frozen_by(traced) & set(range(len(x0)) if may_freeze is None else may_freeze)
    if 0 < len(frozen) < len(x0):
        call = replace(call, frozen=frozenset(frozen))
        traced = call.trace(window)
    if (projection := traced.solvers[0].problem.objective.projection) is not None:
        check_projection(projection, grid.by_lane(traced.x0, np.array(0)))

    given = jax.tree.map(lambda arg: np.asarray(arg) if is_rows(arg) else arg, call.args_with(window), is_leaf=is_rows)
    hyperparams = {name: value for share in shares for name, value in share.items()}
    return Job(
        x0=traced.x0,
        solvers=traced.solvers,
        solvers_for=lambda window: call.trace(window).solvers,
        optimizer_axis=optimizer_axis,
        grid=grid,
        max_steps=options.checked_max_steps,
        layout=traced.layout,
        aux=traced.aux,
        metrics=traced.metrics,
        monitor=monitor,
        keep_best=bool(options.keep_best),
        frozen=call.frozen,
        arguments=Arguments(x0 + layout.fixed, given, record_args, loader_args, peaks, hyperparams, optimizers),
        opt_layouts=traced.opt_layouts,
        trunk=trunk,
    )


def _start(options: Options, trunk: Trunk | None, grid: Grid) -> tuple[Leaves, Layout]:
    if trunk is not None:
        return lay_out(trunk.params, grid.mark(options.state, "state") if trunk.state is None else trunk.state)
    models.refuse_state(options.x0)
    return lay_out(grid.mark(options.x0, "start"), grid.mark(options.state, "state"))


class _Traced(NamedTuple):
    x0: Leaves
    layout: Layout
    solvers: list[Solver]
    aux: Structure[ArrayTree]
    metrics: Structure[ArrayTree] | None
    opt_layouts: list[StateLayout]


@dataclass(frozen=True)
class _Call:
    """The arguments once they are checked and their axes are marked."""

    options: Options
    platform: str
    packs: bool
    x0: Leaves
    layout: Layout
    args: tuple[object, ...]
    candidates: list[Candidate]
    trunk: Trunk | None
    rule: Rule | None
    record: Record | None
    monitor: str | None
    frozen: frozenset[int] = frozenset()

    def args_with(self, window: Window | None) -> tuple[object, ...]:
        return jax.tree.map(lambda arg: window if window and isinstance(arg, Loader) else arg, self.args)

    def trace(self, window: Window | None) -> _Traced:
        options, args, rule = self.options, self.args_with(window), self.rule
        has_batches = any(isinstance(arg, Minibatches | Window) for arg in jax.tree.leaves(args, is_leaf=is_stream))
        is_frozen = [leaf in self.frozen for leaf in range(len(self.x0))]
        x0, layout = self.x0, self.layout
        if self.packs and ((has_batches and self.platform == "cpu") or len(x0) >= _MANY_LEAVES):
            owners = jax.tree.leaves(self.candidates[0].owners) or [0] * len(x0)
            x0, layout = packed(x0, layout, list(zip(owners, is_frozen, strict=True)))
        all_params = list(map(example, x0))
        if self.frozen:
            x0, layout = with_frozen(x0, layout, is_frozen)

        with precision(_needs_exact_products(self.x0, rule, has_batches), self.platform):
            sign, max_steps = -1 if options.maximize else 1, options.checked_max_steps
            objective, aux = trace_objective(
                options.fun,
                x0,
                layout,
                args,
                has_aux=options.has_aux,
                grad=options.grad,
                project=options.project,
                sign=sign,
            )
            objective = objective if is_traced(max_steps) else objective.within(max_steps)
            if self.trunk is not None:
                objective = replace(objective, first_step=checks.as_leaf(self.trunk.steps))
            params, state = jax.tree.map(example, (x0, objective.initial_state))
            loss, (extra, _) = objective.outputs
            recorder, metrics = trace_record(self.record, self.monitor, objective, params, layout)
            step = checks.as_leaf(STEP)
            if rule is not None:
                rule = rules.traced(
                    rule, Point(step, params, loss, params, extra, state, None, None, sign), layout, aux
                )
            point = Evaluation(step, cast(Leaves, all_params), loss, cast(Leaves, all_params), extra, state, state)
            optimizers = [optimizer_for(candidate, objective, point, layout) for candidate in self.candidates]
            point = point._replace(params=params, grad=params, next_state=[])
            loggers = [self._logger(traced, point, layout, aux) for traced in optimizers]
        if len({jax.tree.structure(logger and logger.outputs) for logger in loggers}) > 1:
            raise TypeError("record: log must return the same names for every optimizer.")
        solvers = []
        for traced, logger in zip(optimizers, loggers, strict=True):
            inherited = None if self.trunk is None else self.trunk.inherited(traced.layout)
            problem = Problem(objective, traced.optimizer, rule, recorder, logger, inherited)
            solvers.append(solver_for(problem, bool(options.keep_best)))
        return _Traced(x0, layout, solvers, aux, metrics, [traced.layout for traced in optimizers])

    def frozen_by(self, traced: _Traced) -> set[int]:
        """The leaves that every optimizer freezes. Functions that get a whole tree of parameters need them all."""
        has_own_rule = not all(isinstance(rule, rules.Builtin) for rule, _ in rules.parts(self.rule))
        wants_all = self.options.grad or self.options.project or self.options.eval_params
        if has_own_rule or wants_all or (self.record and self.record.params):
            return set()

        def frozen(optimizer: Optimizer) -> set[int]:
            if not isinstance(optimizer, Descent):
                return {leaf for leaf, is_frozen in enumerate(optimizer.traits.frozen) if is_frozen}
            rates = [self.candidates[0].rates[owner] for owner in jax.tree.leaves(self.candidates[0].owners)]
            return {leaf for leaf, rate in enumerate(rates) if isinstance(rate, np.ndarray) and rate == 0}

        return set.intersection(*(frozen(solver.problem.optimizer) for solver in traced.solvers))

    def _logger(
        self, traced: Traced, point: Evaluation, layout: Layout, aux: Structure[ArrayTree]
    ) -> Program[Logs] | None:
        if self.record is None or (self.record.log is None and all(leaf.ndim for leaf in point.aux)):
            return None
        state = jax.eval_shape(lambda rule, x: rule.init(x), jax.tree.map(example, traced.optimizer), point.params)
        sign, rates = -1 if self.options.maximize else 1, (self.candidates[0].rates, self.candidates[0].owners)
        return trace_logs(self.record.log, point, state, sign, (layout, aux, traced.layout), rates)


def _needs_exact_products(x0: Leaves, rule: Rule | None, has_batches: bool) -> bool:
    """A large model needs them only for a tolerance. On batches the default rule sets none that noise lets it reach."""
    lenient = (EarlyStopping, AtMinimum) if has_batches else EarlyStopping
    is_small = sum(example(leaf).size for leaf in x0) <= MOST_DENSE
    return is_small or not all(isinstance(part, lenient) for part, _ in rules.parts(rule))


def _mark_thresholds(rule: Rule | None, grid: Grid) -> Rule | None:
    def mark(path: jax.tree_util.KeyPath, leaf: object) -> object:
        return grid.mark(leaf, jax.tree_util.keystr(path[-1:], simple=True)) if isinstance(leaf, Over) else fresh(leaf)

    return jax.tree.map_with_path(mark, rule)
