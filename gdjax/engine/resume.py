"""Checkpoints: what a result keeps so that a call can carry on, and the test that the call is the same."""

import operator
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from gdjax import jaxprs, rules
from gdjax.engine.host import Run
from gdjax.engine.team import Batch, Team
from gdjax.history import History
from gdjax.objective import Evaluation
from gdjax.optimizers import Descent
from gdjax.program import Program
from gdjax.status import HAS_FAILED
from gdjax.stop import GradNorm
from gdjax.trees import Array, Swept, Tree, is_key


def checkpoint(run: Run, copy: bool) -> dict[str, Any]:
    """Plain dicts, lists and arrays, as the file format holds them."""
    lanes, rows = run.scroll.contents()
    states = [_by_name(team.state) for team in run.teams]
    return {
        "states": jax.tree.map(np.copy, states) if copy else states,
        "settings": [_settings(team) for team in run.teams],
        "lanes": lanes,
        "rows": rows and rows._asdict(),
    }


def restore(run: Run, earlier: Any) -> None:
    """Put the states of `earlier` in place of those that `run` has just begun with."""
    saved = jax.device_get(earlier.checkpoint)
    grid = run.call.grid
    same_axes = earlier.shape == grid.shape and list(getattr(earlier, "axes", ())) == list(grid.axes)
    _require(same_axes and len(saved["states"]) == len(run.teams), "the axes differ")
    if axis := run.call.optimizer_axis:
        _require(earlier.axes[axis] == grid.axes[axis], "the optimizers differ")
    _require(np.max(earlier.steps) <= run.call.max_steps, "max_steps, which is the total, is below the steps taken")
    _require(_forms(saved["rows"], 1) == _forms(checkpoint(run, copy=False)["rows"], 1), "record differs")
    for team, state, settings in zip(run.teams, saved["states"], saved["settings"], strict=True):
        for name, values in _settings(team).items():
            _require(_close(values, settings.get(name, values), 1e-6), f"{name.removesuffix(_LIBRARIES)} differs")
        _restore_team(run, team, state)
    if saved["rows"]:
        run.scroll.clear()
        run.scroll.append(saved["lanes"], History(**saved["rows"]))


def _restore_team(run: Run, team: Team, saved: dict[str, Any]) -> None:
    fresh = _by_name(team.state)
    culprits = {"here": "x0 or aux", "memory": "optimizer", "rule_state": "stop", "kept": "keep_best or the data"}
    for name in fresh:
        _require(_forms(saved[name]) == _forms(fresh[name]), f"{culprits.get(name, 'stop')} differs in shape or type")
    tolerance = float(jax.numpy.finfo(team.state.here.loss.dtype).eps) ** 0.6
    same_start = all(_close(a, b, tolerance) for a, b in zip(saved["origin"], fresh["origin"], strict=True))
    _require(same_start, "fun, args or x0 differs, since the start has another loss or gradient")
    for name in fresh:
        for target, values in zip(fresh[name], saved[name], strict=True):
            target[...] = values
    if not team.problem.objective.is_noisy:  # A change, such as a penalty's weight, may not show at the start.
        here, sound = team.state.here, np.flatnonzero(~HAS_FAILED[team.state.cause])
        for done in run.everywhere(team, Batch.begin, sound[:: len(sound) // 64 + 1], here.params):
            then, now = jax.tree.map(operator.itemgetter(done.members), here), done.output.here
            start_loss = np.abs(team.state.origin[0][done.members].astype(float))
            floor = tolerance**1.5 * start_loss + tolerance * (_sensitivity(then) + _sensitivity(now))
            same = _close(now.loss, then.loss, 10 * tolerance, floor)
            _require(same, "fun or args differs, since the saved point has another loss")


def _sensitivity(here: Evaluation) -> Array:
    """How far each lane's loss can move for a relative change of its parameters, such as a rounding."""
    terms = (np.abs(x).astype(float) * np.abs(g).astype(float) for x, g in zip(here.params, here.grad, strict=True))
    return sum(term.sum(axis=tuple(range(1, term.ndim))) for term in terms)


def _by_name(state: Any) -> dict[str, list[Array]]:
    return {name: jax.tree.leaves(part) for name, part in state._asdict().items()}


def _settings(team: Team) -> dict[str, Array]:
    """The numbers that steer a run without showing in its loss."""
    problem = team.problem
    is_plain = isinstance(problem.stepper, Descent) and not problem.stepper.may_pause
    parts = jax.tree.leaves(problem.stepper, is_leaf=lambda part: isinstance(part, Program))
    given = [part.bound if isinstance(part, Program) else part for part in parts]
    # The constants inside an optimizer can be compared only within one version of the libraries that trace it.
    constants = np.unique(_numbers([part.numbers for part in parts if isinstance(part, Program)]))
    projection = problem.objective.projection
    bounds = [*projection.consts, *jaxprs.literals(projection.code.jaxpr)] if projection else []
    return {
        "project": np.array([projection is not None], float),
        f"project{_LIBRARIES}": np.unique(_numbers([bound for bound in bounds if not is_key(bound)])),
        "the kind of stop": np.array(list(_spelling(problem.rule).encode()), float),
        "learning_rate or hyperparams": _numbers(given),
        "optimizer or learning_rate": np.array([is_plain], float),
        f"optimizer, learning_rate or hyperparams{_LIBRARIES}": constants,
        "stop": _numbers(jax.tree.leaves(problem.rule, is_leaf=lambda part: isinstance(part, Program))),
        "record": np.array([problem.recorder.every if problem.recorder else 0], float),
        "keep_best or maximize": np.array([problem.keep_best, problem.objective.sign], float),
        "the size of the minibatches": np.array([problem.objective.epoch], float),
    }


_LIBRARIES = f" of jax {jax.__version__} and optax {version('optax')}"


def _spelling(rule: rules.Rule | None) -> str:
    """A rule without its thresholds."""
    if isinstance(rule, rules.Pair):
        return f"({_spelling(rule.first)} {'&' if rule.needs_both else '|'} {_spelling(rule.second)})"
    if isinstance(rule, rules.Confirmed):
        return _spelling(rule.rule)
    return "" if rule is None else f"{rule.name} {rule.ord:g}" if isinstance(rule, GradNorm) else rule.name


def _numbers(tree: Tree) -> Array:
    leaves = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Program))
    arrays = [leaf.values if isinstance(leaf, Swept) else leaf for leaf in leaves if not isinstance(leaf, Program)]
    return np.concatenate([np.zeros(0), *(np.ravel(a).real.astype(float) for a in map(np.asarray, arrays))])


def _forms(tree: Tree, skip: int = 0) -> list[Any]:
    return [(leaf.shape[skip:], leaf.dtype) for leaf in jax.tree.leaves(tree)]


def _close(a: Array, b: Array, rtol: float, atol: Array = 0) -> bool:
    return a.shape == b.shape and np.allclose(a.astype(float), b.astype(float), rtol, atol, equal_nan=True)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(
            f"resume does not fit this call: {otherwise}. Repeat the earlier call with a larger max_steps, "
            "or start a new run from x0=earlier.params."
        )
