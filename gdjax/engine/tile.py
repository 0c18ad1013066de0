"""The kernel mapped over one tile of lanes, in three stages: begin, advance, finish."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gdjax import kernel, report
from gdjax.engine.elementwise import LanesLast
from gdjax.engine.strategy import Strategy
from gdjax.history import History
from gdjax.optimizers import Optax
from gdjax.problem import Problem, State
from gdjax.trees import Array, Leaves, Swept, Tree

_LOWEST = -(2**31)


@dataclass(frozen=True)
class Form:
    """How a problem is put together from the leaves that all lanes share and a lane's own."""

    treedef: Any
    is_own: tuple[bool, ...]

    def problem(self, shared: Leaves, own: Leaves) -> Problem:
        sources = iter(shared), iter(own)
        return self.treedef.unflatten(next(sources[is_own]) for is_own in self.is_own)


def take_apart(problem: Problem) -> tuple[Form, Leaves, list[Swept]]:
    leaves, treedef = jax.tree.flatten(problem)
    is_own = tuple(isinstance(leaf, Swept) for leaf in leaves)
    shared = [leaf for leaf in leaves if not isinstance(leaf, Swept)]
    return Form(treedef, is_own), shared, [leaf for leaf in leaves if isinstance(leaf, Swept)]


class Tile:
    """Every argument and result of a stage has its `plan.width` lanes in front."""

    def __init__(self, form: Form, shared: Leaves, own: Leaves, plan: Strategy) -> None:
        self.form, self.shared, self.plan = form, shared, plan
        # How to map a function over the lanes, and the axis where it wants them.
        self.across: Callable[..., Any] = jax.vmap
        self.axis: int | None = 0
        if plan.elementwise:
            self.across, self.axis = LanesLast(shared, plan.width), -1
        elif plan.width == 1:
            self.across, self.axis = lambda fun: fun, None
        self.own = self._inward(own)
        problem = form.problem(shared, own)
        self.recorder = problem.recorder
        self.counters = problem.stepper.counters() if isinstance(problem.stepper, Optax) else []

    def begin(self, x0: Leaves) -> tuple[State, History | None]:
        state = self._each(kernel.start)(self._inward(x0))
        row = None if self.recorder is None else self._each(report.current_row)(state)
        return self._outward((state, row))

    def advance(self, state: State, now: Array, until: Array) -> tuple[State, History | None]:
        """Also returns `plan.rows` rows of history after step `now`, valid as far as each lane got."""
        state, plan = self._inward(state), self.plan
        note, notes = self._notebook(state, now)
        step, watch = self._step, self._each(kernel.watch)
        _, state, notes = kernel.descend(step, watch, note, (now, state, notes), until, plan.block, plan.eager)
        return self._outward(state), self._outward(notes, depth=1)

    def finish(self, state: State) -> report.Report:
        return self._outward(self._each(report.report)(self._inward(state)))

    def _step(self, state: State, now: Array, is_due: Array) -> State:
        if self.plan.width == self.plan.block == 1:  # A lone run leaves the loop as soon as it ends.
            return self._each(kernel.step)(state, now)
        # Live lanes agree on the optimizer's counters, so what follows from them, like Adam's powers, is computed once.
        counters = {i: jnp.max(state.memory[i], where=state.running, initial=_LOWEST) for i in self.counters}

        def masked(problem: Problem, state: State) -> State:
            memory = [counters.get(i, leaf) for i, leaf in enumerate(state.memory)]
            return kernel.step(problem, state._replace(memory=memory), now, state.running & is_due)

        return self._each(masked)(state)

    def _each(self, fun: Callable[..., Tree]) -> Callable[..., Tree]:
        def mapped(state: Tree, *clock: Array) -> Tree:
            def lane(own: Leaves, state: Tree) -> Tree:
                return fun(self.form.problem(self.shared, own), state, *clock)

            return self.across(lane)(self.own, state)

        return mapped

    def _inward(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: leaf[0] if self.axis is None else jnp.moveaxis(leaf, 0, self.axis), tree)

    def _outward(self, tree: Tree, depth: int = 0) -> Tree:
        """Lanes in front again. `depth` counts the axes that were put before all others since."""
        axis = depth if self.axis == 0 else self.axis
        return jax.tree.map(lambda leaf: leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0), tree)

    def _notebook(self, state: State, first: Array) -> tuple[Callable[..., Tree], Tree]:
        if self.recorder is None:
            return lambda *_: None, None
        every, read = self.recorder.every, self._each(report.current_row)
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(read, state))

        def note(notes: Tree, state: State, now: Array) -> Tree:
            # Steps between two rows leave a blank where the next row will go.
            row = read(state) if every == 1 else lax.cond(now % every == 0, read, lambda _: blank, state)
            index = (now - 1) // every - first // every
            return jax.tree.map(
                lambda column, cell: lax.dynamic_update_index_in_dim(column, cell, index, 0), notes, row
            )

        return note, jax.tree.map(lambda cell: jnp.broadcast_to(cell, (self.plan.rows, *cell.shape)), blank)
