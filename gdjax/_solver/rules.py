"""The protocol of stopping rules, and the ways that rules are put together."""

import dataclasses
import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._inputs.layout import Layout
from gdjax._solver.status import Cause, Status
from gdjax._tracing.program import Program, trace
from gdjax._tracing.trees import Leaves, Structure, cast_like, node, split, static
from gdjax._tracing.types import ArrayTree, Numeric
from gdjax._verdict.finding import Finding


@node
class Point:
    """What a rule sees. `loss` and `grad` are those of the function as the user wrote it."""

    step: Array
    params: ArrayTree
    loss: Array
    grad: ArrayTree
    aux: ArrayTree
    state: ArrayTree
    update_norm: Array | None  # The last update's length. Only built-in rules get it, if the optimizer may pause.
    finding: Finding | None  # What the costly check found. Only built-in rules get it, in a review.
    sign: int = static()  # -1 under maximize.


class Check(NamedTuple):
    """Whether a rule fires, with which status, and for the message, its measure against its limit."""

    fired: Array
    status: Numeric = Status.STOPPED
    measure: Numeric = math.nan
    limit: Numeric = math.nan

    @property
    def verdict(self) -> Array:
        return jnp.where(self.fired, jnp.asarray(self.status, jnp.int32), 0)


class Rule:
    """A stopping rule: three pure functions over a state of its own, which may be any pytree of arrays.

    `init` sees the start and `update` each later point. `check` follows both.
    """

    def init(self, point: Point) -> ArrayTree:
        return ()

    def update(self, state: ArrayTree, point: Point) -> ArrayTree:
        return state

    def check(self, state: ArrayTree, point: Point) -> Check:
        raise TypeError(f"stop: {type(self).__name__} must define check(self, state, point).")

    @property
    def name(self) -> str:
        return type(self).__name__

    def revise(self, state: ArrayTree, point: Point) -> ArrayTree:
        """The state after a review. Only built-in rules ask for one."""
        return state

    def observe(self, state: ArrayTree, score: Array) -> tuple[ArrayTree, Array]:
        """The state after an evaluation of the monitored metric, and whether that alone ends the run."""
        return state, jnp.bool_(False)

    def __or__(self, other: "Rule") -> "Rule":
        return Pair(self, other, needs_both=False) if isinstance(other, Rule) else NotImplemented

    def __and__(self, other: "Rule") -> "Rule":
        return Pair(self, other, needs_both=True) if isinstance(other, Rule) else NotImplemented

    def __bool__(self) -> bool:
        raise TypeError("Combine stop rules with | and &, not with `or` and `and`.")


class Builtin(Rule):
    """A rule that is a pytree of its thresholds and captures nothing, so it needs no tracing."""


@node
class Pair(Builtin):
    first: Rule
    second: Rule
    needs_both: bool = static()

    def init(self, point: Point) -> ArrayTree:
        return self.first.init(point), self.second.init(point)

    def update(self, state: ArrayTree, point: Point) -> ArrayTree:
        first, second = _pair(state)
        return self.first.update(first, point), self.second.update(second, point)

    def revise(self, state: ArrayTree, point: Point) -> ArrayTree:
        first, second = _pair(state)
        return self.first.revise(first, point), self.second.revise(second, point)

    def observe(self, state: ArrayTree, score: Array) -> tuple[ArrayTree, Array]:
        (first, a), (second, b) = (
            self.first.observe(_pair(state)[0], score),
            self.second.observe(_pair(state)[1], score),
        )
        return (first, second), a & b if self.needs_both else a | b

    def check(self, state: ArrayTree, point: Point) -> Check:
        first, second = _pair(state)
        a, b = self.first.check(first, point), self.second.check(second, point)
        return Check(a.fired & b.fired if self.needs_both else a.fired | b.fired, jnp.maximum(a.verdict, b.verdict))


@node
class Confirmed(Builtin):
    """Under noise one draw proves nothing: convergence or a stall must hold `times` times in a row."""

    rule: Rule
    times: int = static()

    def init(self, point: Point) -> ArrayTree:
        return self._count(self.rule.init(point), jnp.int32(0), point)

    def update(self, state: ArrayTree, point: Point) -> ArrayTree:
        inner, streak = _pair(state)
        return self._count(self.rule.update(inner, point), streak, point)

    def check(self, state: ArrayTree, point: Point) -> Check:
        inner, streak = _pair(state)
        check = self.rule.check(inner, point)
        return check._replace(fired=check.fired & (~_may_be_luck(check) | (streak >= self.times)))

    def revise(self, state: ArrayTree, point: Point) -> ArrayTree:
        inner, streak = _pair(state)
        return self.rule.revise(inner, point), streak

    def observe(self, state: ArrayTree, score: Array) -> tuple[ArrayTree, Array]:
        inner, ends = self.rule.observe(_pair(state)[0], score)
        return (inner, _pair(state)[1]), ends

    def _count(self, inner: ArrayTree, streak: Array, point: Point) -> ArrayTree:
        return inner, jnp.where(_may_be_luck(self.rule.check(inner, point)), streak + 1, 0)


def _pair(state: ArrayTree) -> tuple[Array, Array]:
    return cast(tuple[Array, Array], state)


def _may_be_luck(check: Check) -> Array:
    verdict = check.verdict
    return (verdict == Status.CONVERGED.value) | (verdict == Status.STALLED.value) | (verdict == Cause.PENDING.value)


@node
class Traced(Builtin):
    """A user's rule, as programs."""

    programs: tuple[Program[Leaves], Program[Leaves], Program[Check]]
    title: str = static()

    def init(self, point: Point) -> ArrayTree:
        return self.programs[0](dataclasses.replace(point, update_norm=None, finding=None))

    def update(self, state: ArrayTree, point: Point) -> ArrayTree:
        return self.programs[1](dataclasses.replace(point, update_norm=None, finding=None), state)

    def check(self, state: ArrayTree, point: Point) -> Check:
        return self.programs[2](dataclasses.replace(point, update_norm=None, finding=None), state)

    @property
    def name(self) -> str:
        return self.title


def parts(rule: Rule | None, state: ArrayTree = ()) -> list[tuple[Rule, ArrayTree]]:
    """The single rules inside `rule`, each with its share of `state`."""
    first, second = _pair(state) if isinstance(rule, Pair | Confirmed) and state else ((), ())
    if isinstance(rule, Pair):
        return parts(rule.first, first) + parts(rule.second, second)
    if isinstance(rule, Confirmed):
        return parts(rule.rule, first)
    return [] if rule is None else [(rule, state)]


def reads_step(rule: Rule | None) -> bool:
    """Whether the rule may fire later at a point that no longer changes."""
    programs = [program for part, _ in parts(rule) if isinstance(part, Traced) for program in part.programs]
    return any(0 in found for program in programs for found in program.sources())  # `step` is a point's first leaf.


def traced(rule: Rule, point: Point, layout: Layout, aux: Structure[ArrayTree]) -> Rule:
    """`rule` with users' own rules as programs, which see the point in the user's structure."""
    if isinstance(rule, Pair):
        return Pair(traced(rule.first, point, layout, aux), traced(rule.second, point, layout, aux), rule.needs_both)
    if isinstance(rule, Builtin):
        return rule
    bound, structure = split((rule, layout.fixed))
    states: list[Structure[ArrayTree]] = []

    def restore(bound: Leaves, point: Point) -> tuple[Rule, Point]:
        rule, fixed = structure.fill(bound)
        params, grad, extra, state = map(jax.tree.leaves, (point.params, point.grad, point.aux, point.state))
        tree, state_tree = layout.model_and_state(params, state, fixed)
        trees = {"params": tree, "grad": layout.params_tree(grad), "aux": aux.fill(extra), "state": state_tree}
        return rule, Point(step=point.step, loss=point.loss, **trees, update_norm=None, finding=None, sign=point.sign)

    def init(bound: Leaves, point: Point) -> Leaves:
        rule, point = restore(bound, point)
        leaves, state_structure = split(jax.tree.map(jnp.asarray, rule.init(point)))
        states.append(state_structure)
        return cast_like(leaves, leaves)

    def update(bound: Leaves, point: Point, state: Leaves) -> Leaves:
        rule, point = restore(bound, point)
        leaves, _ = split(jax.tree.map(jnp.asarray, rule.update(states[0].fill(state), point)))
        if [(x.shape, jnp.issubdtype(x.dtype, jnp.inexact)) for x in leaves] != [
            (x.shape, jnp.issubdtype(x.dtype, jnp.inexact)) for x in state
        ]:
            raise TypeError(f"stop: {rule.name}.update must return a state with the shapes and types of init's.")
        return cast_like(leaves, state)

    def check(bound: Leaves, point: Point, state: Leaves) -> Check:
        rule, point = restore(bound, point)
        return _as_check(rule.name, rule.check(states[0].fill(state), point))

    first = trace("stop", init, bound, point)
    inputs = bound, point, first.outputs
    return Traced((first, trace("stop", update, *inputs), trace("stop", check, *inputs)), rule.name)


def _as_check(name: str, answer: Check | Array) -> Check:
    check = answer if isinstance(answer, Check) else Check(answer)
    if check.fired is None or jnp.result_type(check.fired) != jnp.bool_ or any(jnp.size(field) != 1 for field in check):
        raise TypeError(f"stop: {name} must give one boolean; reduce an array with .all() or .any().")
    types = bool, jnp.int32, float, float
    return Check(*(jnp.asarray(field).astype(dtype).reshape(()) for field, dtype in zip(check, types, strict=True)))
