"""From `optimizer`, `learning_rate`, `hyperparams` and `eval_params` to a solver's optimizer."""

import functools
import inspect
from typing import NamedTuple

import jax
import numpy as np

from gdjax._build.adapters import EvalParams
from gdjax._build.opt_state import StateLayout
from gdjax._build.rates import Rate
from gdjax._build.trace_objective import like_params
from gdjax._build.trace_optimizer import Settings, Traced, is_transformation, trace_optimizer, trace_schedule
from gdjax._inputs.axes import Grid
from gdjax._inputs.layout import Layout
from gdjax._solver.objective import Evaluation, Objective
from gdjax._solver.optimizers import Descent, SelfTuning, WithEvalParams, WithFrozen
from gdjax._solver.quasinewton import self_tuning
from gdjax._tracing.packing import Packing
from gdjax._tracing.program import trace
from gdjax._tracing.trees import Leaves, example, fresh, split
from gdjax._tracing.types import ArrayTree


class Candidate(NamedTuple):
    """One optimizer as the user gave it, with the settings that it takes."""

    optimizer: object
    rates: list[Rate]
    owners: ArrayTree  # The parameters' tree, with each leaf's place among the rates.
    hyperparams: dict[str, object]
    eval_params: EvalParams | None


def share_hyperparams(
    optimizers: list[object], hyperparams: dict[str, object], grid: Grid
) -> tuple[list[dict[str, object]], dict[str, dict[str, int]]]:
    """Mark their axes. Returns those of each optimizer, and for each name the `over`s that it put on each axis."""
    marked, added = {}, {}
    for name, value in hyperparams.items():
        before = grid.counts
        marked[name], added[name] = grid.mark(value, name), dict(grid.counts - before)
    return shares_of(optimizers, marked), added


def shares_of(optimizers: list[object], given: dict[str, object]) -> list[dict[str, object]]:
    """Each of several optimizers gets the hyperparameters that it takes. A lone one gets all."""
    if len(optimizers) == 1:
        return [given]
    shares = [{name: value for name, value in given.items() if _takes(optimizer, name)} for optimizer in optimizers]
    for name in given.keys() - set().union(*shares):
        raise TypeError(f"hyperparams: none of the optimizers takes {name!r}.")
    return shares


def unused_axes(share: dict[str, object], added: dict[str, dict[str, int]], grid: Grid) -> set[str]:
    """The axes along which nothing moves but settings that an optimizer does not take."""
    left = grid.counts
    for name in added.keys() - share.keys():
        left.subtract(added[name])
    return {axis for axis, count in left.items() if not count}


def _takes(factory: object, name: str) -> bool:
    if not callable(factory):
        return False
    parameters = inspect.signature(factory).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def optimizer_for(candidate: Candidate, objective: Objective, point: Evaluation, layout: Layout) -> Traced:
    """`point` has all parameters, the frozen ones too."""
    traced = _plain(candidate, objective, point, layout)
    if layout.is_frozen:
        frozen = list(map(fresh, layout.fixed[-sum(layout.is_frozen) :]))
        return traced._replace(optimizer=WithFrozen(traced.optimizer, frozen, layout.is_frozen))
    if not (reports := (candidate.eval_params,) if candidate.eval_params else traced.eval_params):
        return traced

    def reported(_: Leaves, params: Leaves, state: Leaves) -> Leaves:
        tree = layout.params_tree(params)
        for eval_params in reports:
            tree = eval_params(tree, traced.layout.tree(state))
        return like_params("eval_params", tree, params, layout)

    state = jax.eval_shape(
        lambda rule, params: rule.init(params), jax.tree.map(example, traced.optimizer), point.params
    )
    optimizer = WithEvalParams(
        traced.optimizer, trace("eval_params", reported, [], point.params, state), len(point.params)
    )
    return Traced(optimizer, traced.layout._replace(trained=layout.packing))


def _plain(candidate: Candidate, objective: Objective, point: Evaluation, layout: Layout) -> Traced:
    optimizer, rates, owners, hyperparams, _ = candidate
    if optimizer is None:
        if hyperparams:
            raise TypeError("hyperparams need a factory to go to, such as optimizer=optax.sgd.")
        if rates:
            traced = [trace_schedule(rate) if callable(rate) else rate for rate in rates]
            return Traced(Descent(traced, tuple(first for first, *_ in layout.packing.group(jax.tree.leaves(owners)))))
        if objective.streams or (objective.reads_state and objective.loss.program.is_random):
            raise ValueError(
                "gdjax cannot choose its own steps on batches or random draws, whose noise misleads the choice: "
                "give a learning_rate, or sweep over several."
            )
        return Traced(SelfTuning(), _self_tuning_layout(tuple(point.params)))
    is_built = is_transformation(optimizer)
    if not is_built and not callable(optimizer):
        raise TypeError(f"optimizer must be like optax.adam(1e-3) or optax.adam, not {optimizer!r}.")
    if is_built and (rates or hyperparams):
        raise TypeError(
            "optimizer is already built, so learning_rate and hyperparams cannot reach it: "
            "leave them out, or pass a factory, such as optimizer=optax.adam."
        )
    plain: list[object] = [float(rate) if isinstance(rate, np.ndarray) else rate for rate in rates]
    settings = Settings(plain, hyperparams, tuple(jax.tree.leaves(owners)))
    return trace_optimizer(optimizer, settings, objective, point, layout)


@functools.lru_cache(32)
def _self_tuning_layout(params: tuple[jax.ShapeDtypeStruct, ...]) -> StateLayout:
    leaves, structure = split(jax.eval_shape(self_tuning().init, params), lambda _: True)
    return StateLayout(structure, Packing(tuple((leaf.shape,) for leaf in leaves)))
