"""When a run gets the costly check for a minimum, and what follows from it.

A run asks for a review by pausing as `PENDING`: when its rule sees a sign of convergence, when it has settled, or when
it is caught in a cycle. The driver then calls `review`, which ends the run or lets it go on.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdjax._solver import rules
from gdjax._solver.criteria import AtMinimum
from gdjax._solver.objective import Evaluation
from gdjax._solver.problem import Problem
from gdjax._solver.run import Layer, Run, State
from gdjax._solver.solver import Answer, Cadence, Solver, Wrapper
from gdjax._solver.status import Cause
from gdjax._tracing.trees import Leaves, as_real_vector, node, select, static
from gdjax._verdict import minimum
from gdjax._verdict.finding import Shape, Tolerances
from gdjax._verdict.landscape import Landscape, Site

_LATER_STEPS = (0, 1, 1000, 1_000_000)  # A parameter is frozen if the optimizer would not move it this much later.


class _LastReview(NamedTuple):
    review_shape: Array
    review_error: Array
    review_gain: Array
    review_runaway: Array
    next_review: Array  # Until this step, only a sign from the rule itself leads to another.


@node
class Reviewed(Wrapper[_LastReview]):
    inner: Solver
    updates_rule: bool = static()  # Whether the rule sees the whole data only in reviews.

    @property
    def cadence(self) -> Cadence:
        return self.inner.cadence._replace(is_reviewed=True)

    def start(self, state: State) -> _LastReview:
        unknown = jnp.full_like(state.run.start_grad_norm, jnp.inf)
        return _LastReview(jnp.int32(Shape.UNCHECKED), unknown, jnp.zeros_like(unknown), unknown, jnp.int32(0))

    def ask_if(self, state: State, has_settled: Array) -> State:
        """Pause a run that `has_settled`, unless its last review was too recent."""
        return state.ended_if(has_settled & (state.step >= self.layer(state).memory.next_review), Cause.PENDING)

    def review(self, state: State, x0: Leaves, thorough: bool = True) -> State:
        """A run that needs a `thorough` check may stay pending."""
        solver, constant, x0 = lax.stop_gradient((self, self.layer(state), x0))
        run, memory = solver._reviewed(constant, x0, thorough)
        reviewed = Layer(self.layer(state).inner, memory)
        reviewed = reviewed.with_run(replace(state.run, stop_state=run.stop_state, cause=run.cause))
        return select(state.is_pending & (memory.review_shape != Shape.UNCHECKED.value), reviewed, state)

    def answer(self, state: State, x0: Leaves, differentiable: bool = False) -> Answer:
        answer, last = Wrapper.answer(self, state, x0, differentiable), lax.stop_gradient(self.layer(state).memory)
        evidence = answer.evidence._replace(shape=last.review_shape, error=last.review_error, gain=last.review_gain)
        return answer._replace(evidence=evidence._replace(runaway=last.review_runaway))

    def _reviewed(self, state: Layer[_LastReview], x0: Leaves, thorough: bool) -> tuple[Run, _LastReview]:
        problem, objective, run, last = self.problem, self.problem.objective, state.run, state.memory
        assert problem.rule is not None
        point, x0 = self.whole_point(state), objective.project(x0)
        limits = Tolerances.of(point.params, point.loss)
        default_rules = [rule for rule, _ in rules.parts(problem.rule) if isinstance(rule, AtMinimum)]
        is_free = _is_free(problem, run, point, x0)
        here, start = Site(point.params, point.loss, point.grad), Site(x0, run.start_loss, [])
        around = Landscape(objective.around(point), here, start, is_free, limits)

        is_cycle, was_reviewed = run.cause == Cause.PENDING_REPEAT.value, last.review_shape != Shape.UNCHECKED.value
        is_repeat = was_reviewed & (run.step >= last.next_review)
        past = minimum.Past(
            most_products=jnp.where(run.is_pending, 100 + run.step // objective.epoch, 0),  # About the run's own cost.
            has_rested=run.is_pending & (is_cycle | is_repeat | (not default_rules)),
            searches=problem.optimizer.traits.searches,
        )
        finding = minimum.examine(around, default_rules[0].rtol if default_rules else None, past, thorough)

        is_stuck = is_cycle | finding.is_stuck | (is_repeat & (finding.error >= last.review_error / 2))
        progress = (run.start_loss - point.loss).astype(finding.gain.dtype)
        view = replace(problem.view(point), finding=finding._replace(progress=progress, is_stuck=is_stuck))
        stop_state = problem.rule.update(run.stop_state, view) if self.updates_rule else run.stop_state
        cause = problem.verdict(stop_state, view)
        # A run that stays where there is no gradient will not leave, whatever its optimizer counts.
        is_stranded = is_stuck & (around.grad == 0).all() & (not objective.is_noisy)
        cause = jnp.where((cause == Cause.RUNNING.value) & (is_cycle | is_stranded), Cause.REPEAT.value, cause)
        # A run that is far from any minimum waits longer for its next review.
        wait = jnp.where(finding.error <= 10 * limits.loose, run.step // 2 + 1, 3 * jnp.minimum(run.step, 2**29))
        next_review = run.step + jnp.minimum(wait, 2**31 - 1 - run.step)
        memory = _LastReview(finding.shape, finding.error, finding.gain, finding.runaway, next_review)
        return replace(run, stop_state=problem.rule.revise(stop_state, view), cause=cause), memory


def _is_free(problem: Problem, run: Run, point: Evaluation, x0: Leaves) -> Array:
    """For each entry, whether it is judged. It is not if it has never moved, and the optimizer moves only others."""
    has_moved, traits = as_real_vector(point.params)[0] != as_real_vector(x0)[0], problem.optimizer.traits
    if not traits.may_freeze:
        return jnp.ones_like(has_moved)

    def would_move(later: Array) -> Array:
        state = [leaf + later if i in traits.counters else leaf for i, leaf in enumerate(run.opt_state)]
        pushed = point._replace(
            step=point.step + later, grad=[jnp.full_like(g, 1 + 1j if jnp.iscomplexobj(g) else 1) for g in point.grad]
        )
        return as_real_vector(problem.optimizer.update(problem.objective, pushed, state)[0])[0] != 0

    if traits.reads_step:
        is_free = has_moved | lax.map(would_move, jnp.array(_LATER_STEPS, jnp.int32)).any(axis=0)
    else:
        is_free = has_moved | would_move(jnp.int32(0))
    return is_free | ~is_free.any()
