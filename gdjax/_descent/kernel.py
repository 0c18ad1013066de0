"""Gradient descent: the start, and one step."""

from typing import NamedTuple

from chex import ArrayTree
from jax import Array

from gdjax._descent.objective import Evaluation
from gdjax._descent.problem import Problem
from gdjax._tracing.trees import Leaves, cast_like


class State(NamedTuple):
    point: Evaluation
    opt_state: Leaves
    stop_state: ArrayTree
    cause: Array  # Why the run ended. It is zero while the run goes on.


def start(problem: Problem, x0: Leaves) -> State:
    point = problem.objective.evaluate_whole(*problem.objective.first_place(x0))
    return State(point, problem.optimizer.init(point.params), *problem.start_rule(point))


def step(problem: Problem, state: State) -> State:
    updates, opt_state = problem.optimizer.update(problem.objective, state.point, state.opt_state)
    params = problem.apply_updates(state.point.params, updates)
    point = problem.objective.evaluate(params, state.point.next_state, state.point.step + 1)
    stop_state, cause = problem.update_rule(state.stop_state, point, cast_like(updates, params))
    return State(point, opt_state, stop_state, cause)
