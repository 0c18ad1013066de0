"""Derivatives of a whole descent: at its solution, or through its steps."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gdjax import kernel, rules
from gdjax.call import Call
from gdjax.engine import traced
from gdjax.history import History
from gdjax.linear import solve_or_nan
from gdjax.objective import Evaluation, Objective, probe, probe_rate
from gdjax.optimizers import Optax, SelfTuning
from gdjax.options import Options
from gdjax.problem import Problem, State
from gdjax.report import Report, report
from gdjax.status import Cause
from gdjax.stop import LossLevel
from gdjax.trees import Array, Leaves, Tree, as_real_vector


def check(options: Options, call: Call) -> None:
    mode, problem = options.differentiate, call.problems[0]
    if mode not in (None, "implicit", "unrolled"):
        raise ValueError(f"differentiate must be 'implicit', 'unrolled' or None, not {mode!r}.")
    if mode == "implicit":
        has_target = any(
            isinstance(r, LossLevel) and r.side == problem.objective.sign for r, _ in rules.parts(problem.rule)
        )
        if problem.rule is None or has_target or problem.objective.has_keys:
            raise ValueError(
                "differentiate='implicit' holds only at a stationary point, which stop=None, a target loss and "
                "gdjax.keys cannot show: use stop.grad_norm, or differentiate='unrolled'."
            )
    if mode == "unrolled":
        stepper = problem.stepper
        if isinstance(stepper, SelfTuning) or (isinstance(stepper, Optax) and stepper.searches):
            raise ValueError(
                "differentiate='unrolled' cannot go through a line search: give a learning_rate, "
                "or use differentiate='implicit'."
            )


def solve(call: Call, mode: str | None) -> tuple[Report, History | None]:
    """Like `traced.solve`, with the derivatives that `mode` asks for."""
    if mode is None:
        return jax.tree.map(_forward_only, traced.solve(call))
    problem = call.problems[0]
    found, history = traced.solve(call, constant=True) if mode == "implicit" or problem.recorder else (None, None)
    if mode == "implicit":
        answer = _implicit(problem, jax.tree.map(lambda leaf: leaf[0], found))
    else:
        answer = _unrolled(problem, call.x0, call.max_steps)
    return jax.tree.map(lambda leaf: leaf[None], answer), history


def _unrolled(problem: Problem, x0: Leaves, max_steps: int) -> Report:
    """The kernel's steps in two nested scans, so that the backward pass holds about 2 sqrt(max_steps) states."""
    span = math.isqrt(max_steps) + 1

    def while_running(advance: Callable[[State, Array], State]) -> Callable[[State, Array], tuple[State, None]]:
        @jax.checkpoint
        def body(state: State, now: Array) -> tuple[State, None]:
            return lax.cond(state.running & (now < max_steps), advance, lambda state, _: state, state, now), None

        return body

    def step(state: State, now: Array) -> State:
        state = kernel.step(problem, state, now)
        return state if state.anchor is None else kernel.watch(problem, state, now + 1)

    def stretch(state: State, first: Array) -> State:
        return lax.scan(while_running(step), state, first + jnp.arange(span, dtype=jnp.int32))[0]

    firsts = jnp.arange(0, max_steps, span, dtype=jnp.int32)
    return report(
        problem, lax.scan(while_running(stretch), kernel.start(problem, list(map(jnp.asarray, x0))), firsts)[0]
    )


def _implicit(problem: Problem, found: Report) -> Report:
    """Give the solution the derivative that keeps its projected gradient at zero; NaN if it is no solution."""
    objective = problem.objective
    solution, unravel = as_real_vector(found.params)
    poison = jnp.where(found.cause == Cause.RULE_CONVERGED.value, 1, jnp.nan).astype(solution.dtype)

    def evaluate(vector: Array) -> Evaluation:
        return objective.evaluate(unravel(vector), found.steps, whole=True)

    rate = probe_rate(evaluate(solution))

    def residual(point: Array, slope_at: Array) -> Array:
        """Of a projected step from `point` along the gradient at `slope_at`."""
        grad = evaluate(slope_at).grad
        if objective.projection is None:
            return as_real_vector([g.conj() for g in grad])[0]
        return point - as_real_vector(objective.project(probe(unravel(point), grad, rate)))[0]

    def tangent_solve(matvec: Any, rhs: Array) -> Array:
        # The solver takes the two terms of `matvec` apart, since the point's would round a short step's away.
        terms = lambda x: residual(x, solution), lambda x: residual(solution, x)
        forward = [jax.linearize(term, solution)[1] for term in terms]
        backward = [lambda u, part=part: jax.linear_transpose(part, solution)(u)[0] for part in forward]

        def solver(parts: Any) -> Any:
            return lambda _, rhs: solve_or_nan(lambda v: parts[0](v) + parts[1](v), rhs, not objective.projection)

        return poison * lax.custom_linear_solve(matvec, rhs, solver(forward), transpose_solve=solver(backward))

    moving = evaluate(lax.custom_root(lambda x: residual(x, x), solution, lambda _, x: x, tangent_solve))
    loss = _stationary_loss(objective, moving.params, found.steps, poison)
    return found._replace(params=moving.params, loss=objective.sign * loss, aux=moving.aux)


@jax.custom_jvp
def _stationary_loss(objective: Objective, params: Leaves, step: Array, poison: Array) -> Array:
    return objective.evaluate(params, step, whole=True).loss


@_stationary_loss.defjvp
def _stationary_loss_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """To first order the loss feels the solution move only as a constraint pushes it, so this needs no Hessian."""
    (objective, params, step, poison), d_objective = primals, tangents[0]
    here = objective.evaluate(params, step, whole=True)
    tried = probe(params, here.grad, probe_rate(here))
    _, d_params = jax.jvp(lambda objective: objective.project(tried), (objective,), (d_objective,))

    def loss(objective: Objective, params: Leaves) -> Array:
        return objective.evaluate(params, step, whole=True).loss

    _, slope = jax.jvp(loss, (objective, params), (d_objective, d_params))
    return _stationary_loss(*primals), poison.astype(slope.dtype) * slope


def _forward_only(value: Array) -> Array:
    return _guard.bind(value) if jnp.issubdtype(value.dtype, jnp.inexact) else value


def _refuse_reverse(*_: Tree) -> Tree:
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
