"""When a run gets the costly check, and what follows from it.

A run asks for a review by pausing as `PENDING`: when its rule sees a sign of convergence, when its loss has stopped
falling, or when it is caught in a cycle. The scheduler then calls `review`, which ends the run or lets it go on.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from gdjax._descent import minimum, rules
from gdjax._descent.criteria import AtMinimum
from gdjax._descent.finding import Shape, Tolerances
from gdjax._descent.landscape import Landscape
from gdjax._descent.objective import Evaluation
from gdjax._descent.problem import Problem
from gdjax._descent.run import Reviews, Run
from gdjax._descent.status import Cause
from gdjax._tracing.norms import norm_within
from gdjax._tracing.trees import Leaves, as_real_vector, select

_LATER_STEPS = (0, 1, 1000, 1_000_000)  # A parameter is frozen if the optimizer would not move it this much later.


def start(run: Run) -> Run:
    unknown = jnp.full_like(run.initial_grad_norm, jnp.inf)
    reviews = Reviews(jnp.int32(Shape.UNCHECKED), unknown, jnp.zeros_like(unknown), jnp.int32(0), run.initial_loss)
    return run._replace(reviews=reviews)


def ask_if(run: Run, has_settled: Array) -> Run:
    """Pause a run that `has_settled`, unless its last review was too recent."""
    assert run.reviews is not None
    return run.ended_if(run.running & has_settled & (run.step >= run.reviews.next_step), Cause.PENDING)


def ask_if_level(problem: Problem, run: Run) -> Run:
    """Pause a run whose loss is as it was at the last call, or has stopped falling where the gradient is small."""
    assert run.reviews is not None
    point, earlier = run.state.point, run.reviews.loss
    rounding = 4 * float(jnp.finfo(point.loss.dtype).eps) * jnp.abs(point.loss)
    is_small = norm_within(problem.view(point).grad, run.initial_grad_norm / 100)
    is_level = (earlier <= point.loss) & (is_small | (point.loss <= earlier + rounding))
    return ask_if(run._replace(reviews=run.reviews._replace(loss=point.loss)), is_level)


def review(problem: Problem, run: Run, x0: Leaves, thorough: bool = True) -> Run:
    """Check a run that is pending, and leave any other as it is. One that needs a `thorough` check may stay pending."""
    original, (problem, run, x0) = run, lax.stop_gradient((problem, run, x0))
    assert run.reviews is not None and problem.rule is not None
    objective, state, last = problem.objective, run.state, run.reviews
    point = objective.evaluate_whole(*state.point.place) if problem.has_minibatches else state.point
    limits, x0 = Tolerances.of(point.params, point.loss), objective.project(x0)
    rtol = next((rule.rtol for rule, _ in rules.parts(problem.rule) if isinstance(rule, AtMinimum)), None)
    around = Landscape(objective, point, x0, _is_free(problem, run, point, x0), limits)
    is_cycle = state.cause == Cause.PENDING_REPEAT.value
    is_repeat = (last.shape != Shape.UNCHECKED.value) & (run.step >= last.next_step)
    has_rested = is_cycle | is_repeat | (not problem.seeks_minimum)
    most_products = jnp.where(run.is_pending, 100 + run.step // objective.epoch, 0)  # About the run's own cost.
    was_far = (last.shape != Shape.UNCHECKED.value) & (last.error > limits.loose)
    past = minimum.Past(most_products, run.is_pending & has_rested, was_far, problem.optimizer.traits.searches)
    finding = minimum.examine(around, rtol, past, thorough)

    is_stuck = is_cycle | finding.is_stuck | (is_repeat & (finding.error >= last.error / 2))
    progress = (run.initial_loss - point.loss).astype(finding.gain.dtype)
    view = dataclasses.replace(problem.view(point), finding=finding._replace(progress=progress, is_stuck=is_stuck))
    stop_state = problem.rule.update(state.stop_state, view) if problem.is_lazy else state.stop_state
    cause = problem.verdict(stop_state, view)
    # A run that stays where there is no gradient will not leave, whatever its optimizer counts.
    is_stranded = is_stuck & (around.grad == 0).all() & (not objective.is_noisy)
    cause = jnp.where((cause == Cause.RUNNING.value) & (is_cycle | is_stranded), Cause.REPEAT.value, cause)
    # A run that is far from any minimum waits longer for its next review.
    wait = jnp.where(finding.error <= 10 * limits.loose, run.step // 2 + 1, 3 * jnp.minimum(run.step, 2**29))
    next_step = run.step + jnp.minimum(wait, 2**31 - 1 - run.step)
    reviewed = original._replace(
        state=original.state._replace(stop_state=problem.rule.revise(stop_state, view), cause=cause),
        reviews=Reviews(finding.shape, finding.error, finding.gain, next_step, last.loss),
    )
    return select(run.is_pending & (finding.shape != Shape.UNCHECKED.value), reviewed, original)


def _is_free(problem: Problem, run: Run, point: Evaluation, x0: Leaves) -> Array:
    """For each entry, whether it is judged. It is not if it has never moved, and the optimizer moves only others."""
    has_moved, traits = as_real_vector(point.params)[0] != as_real_vector(x0)[0], problem.optimizer.traits
    if not traits.may_freeze:
        return jnp.ones_like(has_moved)

    def would_move(later: Array) -> Array:
        state = [leaf + later if i in traits.counters else leaf for i, leaf in enumerate(run.state.opt_state)]
        pushed = point._replace(
            step=point.step + later, grad=[jnp.full_like(g, 1 + 1j if jnp.iscomplexobj(g) else 1) for g in point.grad]
        )
        return as_real_vector(problem.optimizer.update(problem.objective, pushed, state)[0])[0] != 0

    if traits.reads_step:
        is_free = has_moved | lax.map(would_move, jnp.array(_LATER_STEPS, jnp.int32)).any(axis=0)
    else:
        is_free = has_moved | would_move(jnp.int32(0))
    return is_free | ~is_free.any()
