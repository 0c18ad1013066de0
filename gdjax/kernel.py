"""One descent: start, step, loop. Pure functions that know nothing of lanes, threads or the host."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gdjax.norms import all_finite, norm
from gdjax.objective import Evaluation
from gdjax.problem import Problem, State
from gdjax.status import Cause
from gdjax.trees import Array, Leaves, Tree, select


def start(problem: Problem, x0: Leaves) -> State:
    objective = problem.objective
    here = objective.evaluate(objective.project(x0), jnp.int32(0))
    whole = problem.on_whole_data(here)
    point = problem.point(whole, [jnp.zeros_like(x) for x in x0])
    rule_state = None if problem.rule is None else problem.rule.init(point)
    cause = problem.verdict(rule_state, point)
    cause = jnp.where(all_finite((here.grad, whole.grad)), cause, Cause.BAD_GRADIENT.value)
    cause = jnp.where(all_finite((here.loss, whole.loss)), cause, Cause.BAD_LOSS.value)
    cause = jnp.where(all_finite((x0, here.params)), cause, Cause.BAD_START.value)
    memory = problem.stepper.init(objective, here.params)
    kept = whole if problem.keep_best or objective.whole_loss else None
    state = State(here, here.params, memory, rule_state, cause, kept, None, (whole.loss, norm(point.grad), here.loss))
    return state._replace(anchor=state.position if problem.can_repeat else None)


def step(problem: Problem, state: State, now: Array, moves: Array = True) -> State:
    """From step `now` to the next. Unless `moves`, the state stays as it is."""
    objective, here = problem.objective, state.here._replace(step=now)
    updates, memory = problem.stepper.update(objective, here, state.memory)
    there = objective.evaluate(select(moves, objective.move(here.params, updates), here.params), now + 1)
    moved = state._replace(here=there, previous=here.params, memory=memory)
    if objective.whole_loss is None:
        moved = _judge(problem, moved, updates)
    else:
        moved = lax.cond((now + 1) % objective.epoch == 0, lambda: _judge(problem, moved, updates), lambda: moved)
    moved = moved._replace(cause=jnp.where(is_finite(there), moved.cause, Cause.NON_FINITE.value))
    if not objective.is_noisy:  # A point that stayed has just got the same values again, which saves selecting them.
        state = state._replace(here=there._replace(step=state.here.step))
    return select(moves, moved, state)


def _judge(problem: Problem, state: State, updates: Leaves) -> State:
    whole = problem.on_whole_data(state.here)
    point = problem.point(whole, updates)
    rule_state = None if problem.rule is None else problem.rule.update(state.rule_state, point)
    cause, kept = problem.verdict(rule_state, point), state.kept
    if whole is not state.here:
        cause = jnp.where(is_finite(whole), cause, Cause.NON_FINITE.value)
    if kept is not None:
        kept = select(is_finite(whole) & ((whole.loss <= kept.loss) | (not problem.keep_best)), whole, kept)
    return state._replace(rule_state=rule_state, cause=cause, kept=kept)


def watch(problem: Problem, state: State, now: Array) -> State:
    """A run that is exactly where it was, memory and all, will never get anywhere else."""
    due = state.running & (_steps_to_watch(now - 1) == 1)
    same = [jnp.all(a == b) for a, b in zip(state.position, state.anchor or (), strict=True)]
    cause = jnp.where(jax.tree.reduce(jnp.logical_and, same, due), Cause.REPEAT.value, state.cause)
    return state._replace(cause=cause, anchor=select(due, state.position, state.anchor))


def _steps_to_watch(now: Array) -> Array:
    """Watches come every 32 steps, and later 16 times per doubling. They find each cycle whose length divides that."""
    period = 1 << jnp.maximum(27 - lax.clz(now), 5)
    return period - (now & (period - 1))


def is_finite(here: Evaluation) -> Array:
    return all_finite((here.params, here.loss, here.grad))


def descend(
    step: Callable[[State, Array, Array], State],
    watch: Callable[[State, Array], State],
    note: Callable[[Tree, State, Array], Tree],
    carry: tuple[Array, State, Tree],
    until: Array,
    block: int = 1,
    is_eager: bool = True,
) -> tuple[Array, State, Tree]:
    """Take `(now, state, notes)` to step `until`, or until nothing runs. `note` adds each state to the notes.

    `step(state, now, is_due)` and `watch` may be mapped over many runs, which then share this loop and its clock.
    The loop tests its condition once every `block` steps; unless `is_eager`, it looks for a live run only at a watch.
    """

    def up_to_watch(carry: Any) -> Any:
        end = carry[0] + jnp.minimum(_steps_to_watch(carry[0]), until - carry[0])

        def one(_: Any, carry: Any) -> Any:
            now, state, notes = carry
            is_due = block == 1 or now < end
            state, now = step(state, now, is_due), now + jnp.int32(is_due)
            return now, state, note(notes, state, now)

        now, state, notes = lax.while_loop(
            lambda carry: (carry[0] < end) & (carry[1].running.any() if is_eager else True),
            lambda carry: one(0, carry) if block == 1 else lax.fori_loop(0, block, one, carry),
            carry,
        )
        return now, state if state.anchor is None else watch(state, now), notes

    return lax.while_loop(lambda carry: (carry[0] < until) & carry[1].running.any(), up_to_watch, carry)
