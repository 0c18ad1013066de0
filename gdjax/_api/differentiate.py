"""Derivatives of a whole descent: at its solution, or through its steps."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gdjax._build.job import Job
from gdjax._engine import traced
from gdjax._solver import rules
from gdjax._solver.criteria import LossLevel
from gdjax._solver.history import History
from gdjax._solver.objective import Evaluation, Objective, probe_rate
from gdjax._solver.problem import Problem
from gdjax._solver.report import Report, report
from gdjax._solver.run import State
from gdjax._solver.solver import Solver
from gdjax._solver.status import Cause
from gdjax._tracing.linear import solve_or_nan
from gdjax._tracing.trees import Leaves, as_real_vector
from gdjax._verdict.landscape import probe

Linear = Callable[[Array], Array]
_Rest = tuple[Leaves, Array]  # The model state and the step.
_Inputs = tuple[Objective, Leaves, _Rest, Array]


def check(job: Job, mode: str | None) -> None:
    problem = job.problem
    if mode not in (None, "implicit", "unrolled"):
        raise ValueError(f"differentiate must be 'implicit', 'unrolled' or None, not {mode!r}.")
    if mode == "implicit":
        levels = [rule for rule, _ in rules.parts(problem.rule) if isinstance(rule, LossLevel)]
        has_target = any(level.side == problem.objective.sign for level in levels)
        if problem.rule is None or has_target or problem.objective.stays_noisy:
            raise ValueError(
                "differentiate='implicit' holds only at a stationary point, which stop=None, a target loss and "
                "noise cannot show: use the default rule, or differentiate='unrolled'."
            )
    if mode == "unrolled" and problem.optimizer.traits.searches:
        raise ValueError(
            "differentiate='unrolled' cannot go through a line search: give a learning_rate, "
            "or use differentiate='implicit'."
        )


def solve(job: Job, mode: str | None) -> tuple[Report, History | None]:
    """Like `traced.solve`, with the derivatives that `mode` asks for."""
    if mode is None:
        return jax.tree.map(_forward_only, traced.solve(job))
    problem = job.problem
    found, history = traced.solve(job, constant=True) if mode == "implicit" or problem.recorder else (None, None)
    if mode == "implicit":
        answer = _implicit(problem, jax.tree.map(lambda leaf: leaf[0], found))
    else:
        answer = _unrolled(jax.tree.map(jnp.asarray, job.solvers[0]), list(map(jnp.asarray, job.x0)), job.max_steps)
    return jax.tree.map(lambda leaf: leaf[None], answer), history


def _unrolled(solver: Solver, x0: Leaves, max_steps: int) -> Report:
    """The run's steps in two nested scans, so that the backward pass holds about 2 sqrt(max_steps) states."""
    span = math.isqrt(max_steps) + 1

    def while_running(advance: Callable[[State, Array], State]) -> Callable[[State, Array], tuple[State, None]]:
        @jax.checkpoint
        def body(state: State, now: Array) -> tuple[State, None]:
            return lax.cond(state.running & (now < max_steps), advance, lambda state, _: state, state, now), None

        return body

    def settled(state: State) -> State:
        if not solver.cadence.is_reviewed:
            return state
        return lax.cond(state.is_pending, lambda state: solver.review(state, x0), lambda state: state, state)

    def chunk(state: State, first: Array) -> State:
        step = while_running(lambda state, _: settled(solver.step_and_sync(state)))
        return lax.scan(step, state, first + jnp.arange(span, dtype=jnp.int32))[0]

    state, _ = lax.scan(while_running(chunk), settled(solver.init(x0)[0]), jnp.arange(0, max_steps, span, jnp.int32))
    return report(solver, state, x0, differentiable=True)


def _implicit(problem: Problem, found: Report) -> Report:
    """Give the solution the derivative that keeps its projected gradient at zero; NaN if it is no solution."""
    objective, rest = problem.objective, (found.model_state, found.steps)
    solution, unravel = as_real_vector(found.params)
    poison = jnp.where(found.cause == Cause.RULE_CONVERGED.value, 1, jnp.nan).astype(solution.dtype)

    def evaluate(vector: Array) -> Evaluation:
        return objective.evaluate_whole(unravel(vector), *rest)

    rate = probe_rate(evaluate(solution))

    def residual(point: Array, slope_at: Array) -> Array:
        """Of a projected step from `point` along the gradient at `slope_at`."""
        grad = evaluate(slope_at).grad
        if objective.projection is None:
            return as_real_vector([g.conj() for g in grad])[0]
        return point - as_real_vector(objective.project(probe(unravel(point), grad, rate)))[0]

    def transposed(part: Linear) -> Linear:
        return lambda u: jax.linear_transpose(part, solution)(u)[0]

    def tangent_solve(matvec: Linear, rhs: Array) -> Array:
        # The solver takes the two terms of `matvec` apart, since the point's would round a short step's away.
        terms = lambda x: residual(x, solution), lambda x: residual(solution, x)
        forward: list[Linear] = [jax.linearize(term, solution)[1] for term in terms]
        backward = list(map(transposed, forward))

        def solver(parts: list[Linear]) -> Callable[[Linear, Array], Array]:
            return lambda _, rhs: solve_or_nan(lambda v: parts[0](v) + parts[1](v), rhs, not objective.projection)

        return poison * lax.custom_linear_solve(matvec, rhs, solver(forward), transpose_solve=solver(backward))

    moving = evaluate(lax.custom_root(lambda x: residual(x, x), solution, lambda _, x: x, tangent_solve))
    loss = _stationary_loss(objective, moving.params, rest, poison)
    return found._replace(params=moving.params, loss=objective.sign * loss, aux=moving.aux)


@jax.custom_jvp
def _stationary_loss(objective: Objective, params: Leaves, rest: _Rest, poison: Array) -> Array:
    return objective.evaluate_whole(params, *rest).loss


@_stationary_loss.defjvp
def _stationary_loss_jvp(primals: _Inputs, tangents: _Inputs) -> tuple[Array, Array]:
    """To first order the loss feels the solution move only as a constraint pushes it, so this needs no Hessian."""
    (objective, params, rest, poison), d_objective = primals, tangents[0]
    point = objective.evaluate_whole(params, *rest)
    tried = probe(params, point.grad, probe_rate(point))
    _, d_params = jax.jvp(lambda objective: objective.project(tried), (objective,), (d_objective,))

    def loss(objective: Objective, params: Leaves) -> Array:
        return objective.evaluate_whole(params, *rest).loss

    _, slope = jax.jvp(loss, (objective, params), (d_objective, d_params))
    return _stationary_loss(*primals), poison.astype(slope.dtype) * slope


def _forward_only(value: Array) -> Array:
    return _guard.bind(value) if jnp.issubdtype(value.dtype, jnp.inexact) else value


def _refuse_reverse(*_: object) -> None:
    raise TypeError(
        "Reverse mode cannot go through a descent by itself. Pass differentiate='implicit' for the derivative "
        "of the solution, or differentiate='unrolled' to go through the steps."
    )


# The identity, except that it cannot be transposed: JAX's own error would speak of while_loop.
_guard = Primitive("gdjax_forward_only")
_guard.def_impl(lambda value: value)
_guard.def_abstract_eval(lambda aval: aval)
ad.deflinear2(_guard, _refuse_reverse)
batching.defvectorized(_guard)
mlir.register_lowering(_guard, lambda _, value: [value])
