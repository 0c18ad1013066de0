"""The stages of a descent, mapped over one tile of lanes. A lane is one run, and a tile's lanes step together."""

import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax._lowering import draws, masking, scalars, window
from gdjax._lowering.elementwise import LanesLast
from gdjax._lowering.rewrites import products
from gdjax._lowering.rewrites.losses import rewritten
from gdjax._lowering.strategy import Strategy
from gdjax._solver import report
from gdjax._solver.history import History
from gdjax._solver.report import Report
from gdjax._solver.run import State
from gdjax._solver.solver import Solver
from gdjax._tracing.trees import Leaves, Structure, Swept, merged, partition, zeros_like

T = TypeVar("T")
SolverDef = Structure[Solver]  # `definition.fill(per_lane, shared)` is one lane's solver.
_Carry = tuple[Array, State, History | None]

_LOWEST = -(2**31)


def take_apart(solver: Solver) -> tuple[SolverDef, Leaves, Leaves]:
    """The solver without its arrays, the arrays that differ by lane, and those that all lanes share."""
    (per_lane, shared), definition = partition(solver, lambda leaf: isinstance(leaf, Swept), lambda _: True)
    return definition, per_lane, shared


class Tile:
    """The driver: it sequences a solver's steps, syncs and reviews.

    Every argument and result of a stage has its `plan.width` lanes in front, unless the plan is bare.
    """

    def __init__(self, definition: SolverDef, per_lane: Leaves, shared: Leaves, plan: Strategy) -> None:
        self.definition, self.shared, self.plan = definition, shared, plan
        self.solver = definition.fill(per_lane, shared)  # Only its static parts may be read.
        self.cadence, self.recorder = self.solver.cadence, self.solver.problem.recorder
        self.lanes_last = LanesLast(shared, plan.width, plan.is_inlined) if plan.elementwise else None
        self.rules = plan.rewrites
        if plan.rewrites and plan.library and not (plan.elementwise or plan.outlines_loss):
            self.rules += (partial(products.vector_first, products.transposes(shared)),)
        # This is where the lanes are within a stage.
        self.axis = -1 if plan.elementwise else None if plan.width == 1 and not plan.window else 0
        self.per_lane = self._inward(per_lane)

    def begin(self, x0: Leaves) -> tuple[State, History | None]:
        def one(solver: Solver, x0: Leaves) -> tuple[State, History | None]:
            state, seen = solver.init(x0)
            return state, seen.row

        return self._stage(one, x0)

    def quick_review(self, state: State, x0: Leaves) -> tuple[State, None]:
        return self.review(state, x0, thorough=False)

    def review(self, state: State, x0: Leaves, thorough: bool = True) -> tuple[State, None]:
        """Only the few leaves that a review changes go through the branch."""
        changed: list[bool] = []

        def one(solver: Solver, old: State, x0: Leaves) -> Leaves:
            new = jax.tree.leaves(solver.review(old, x0, thorough))
            changed[:] = map(operator.is_not, new, jax.tree.leaves(old))
            return list(itertools.compress(new, changed))

        def as_it_is(state: State, _: Leaves) -> Leaves:
            return list(itertools.compress(jax.tree.leaves(state), changed))

        # The branch also has XLA move the lanes once, and not anew in each kernel that reads them.
        is_idle = (~state.is_pending.any()).astype(jnp.int32)
        found = lax.switch(is_idle, [partial(self._each, one), as_it_is], *self._inward((state, x0)))
        leaves, treedef = jax.tree.flatten(state)
        kept = [leaf for leaf, is_changed in zip(leaves, changed, strict=True) if not is_changed]
        return jax.tree.unflatten(treedef, merged(changed, self._outward(found), kept)), None

    def score(self, state: State) -> Array:
        return self._stage(report.score, state)

    def finish(self, state: State, x0: Leaves) -> Report:
        return self._stage(report.report, state, x0)

    def recheck(self, state: State, x0: Leaves) -> Report:
        """The report with no loss taken from the state, which may be that of another function."""
        return self._stage(lambda solver, state, x0: report.report(solver, solver.refreshed(state), x0), state, x0)

    def remeasure(self, state: State, x0: Leaves) -> tuple[State, None]:
        return self._stage(report.remeasured, state, x0), None

    def salvage(self, state: State, _: Leaves) -> Report:
        return self._stage(report.salvage, state)

    def descend(self, state: State, x0: Leaves, until: Array) -> tuple[State, History | None]:
        """Take every live lane to step `until`, with the reviews that lanes wait for on the way."""
        if not self.cadence.is_reviewed:
            return self.advance(state, until, until)

        def one_round(carry: tuple[State, History | None]) -> tuple[State, History | None]:
            before = carry[0].step
            state, rows = self.advance(carry[0], until, until)
            state, _ = self.review(state, x0)

            def newer(new: Array, old: Array) -> Array:
                assert rows is not None
                is_new = (rows.step > before[:, None]) & (rows.step <= state.step[:, None])
                return jnp.where(jnp.expand_dims(is_new, range(2, new.ndim)), new, old)

            return state, jax.tree.map(newer, rows, carry[1])

        def goes_on(carry: tuple[State, History | None]) -> Array:
            return jnp.any(carry[0].is_pending | carry[0].running & (carry[0].step < until))

        return lax.while_loop(
            goes_on, one_round, (state, zeros_like(jax.eval_shape(self.advance, state, until, until)[1]))
        )

    def advance(self, state: State, until: Array, length: Array) -> tuple[State, History | None]:
        """Take up to `length` steps, but none beyond step `until`.

        The tile's clock starts at the live lane that is furthest behind. Where schedules, batches or rows go by it,
        lanes that are ahead wait for it. Step `k`'s row is at `(k // every - 1) % plan.rows` of the history.
        """
        state, cadence, recorder = self._inward(state), self.cadence, self.recorder
        now = jnp.minimum(jnp.min(state.step, where=state.running, initial=2**31 - 1), until)
        last = now + jnp.minimum(length, until - now)
        has_quick_rows = cadence.has_quick_rows

        def next_sync(step: Array, limit: Array) -> Array:
            return step + jnp.minimum(self.solver.steps_to_sync(step), limit - step)

        def sync(state: State, now: Array, steps_before: Array) -> tuple[State, History | None]:
            def one(solver: Solver, state: State, before: Array) -> tuple[State, History | None]:
                step = now if cadence.needs_clock else state.step
                state, seen = solver.sync(state, step, has_arrived=(state.step == step) & (before < step))
                return state, seen.row

            return self._each(one, state, steps_before)

        def block(carry: _Carry) -> _Carry:
            now, old, rows = carry
            end = next_sync(now, last)
            own_ends = None if cadence.needs_clock else next_sync(old.step, until)
            now, state, quick_rows = self._steps((now, old, rows if has_quick_rows else None), end, own_ends)
            state, row = sync(state, now, old.step)
            rows = quick_rows if has_quick_rows else rows
            has_more = not has_quick_rows or (recorder and recorder.metrics and not cadence.has_quick_metrics)
            return now, state, self._write(rows, row, now) if has_more else rows

        def block_in_windows(carry: _Carry) -> _Carry:
            now, state, rows = carry
            every = recorder.every if recorder else None
            now = now + jnp.minimum(every - now % every, last - now) if every else last
            ends = jnp.full_like(state.step, now) if every else state.step + jnp.minimum(length, until - state.step)
            state = window.advance(self.definition.fill, state, ends, self.per_lane, self.shared, self.plan.block)
            return (
                now,
                state,
                self._write(rows, self._row(state, recorder.has_metrics_at(now) if recorder else False), now),
            )

        rows = None
        if recorder:
            row = zeros_like(jax.eval_shape(sync, state, now, state.step)[1])
            rows = jax.tree.map(lambda cell: jnp.broadcast_to(cell, (self.plan.rows, *cell.shape)), row)

        def goes_on(carry: _Carry) -> Array:
            return (carry[0] < last) & jnp.any(carry[1].running & (carry[1].step < until))

        _, state, rows = lax.while_loop(goes_on, block_in_windows if self.plan.window else block, (now, state, rows))
        return self._outward(state), self._outward(rows, depth=1)

    def _steps(self, carry: _Carry, end: Array, own_ends: Array | None) -> _Carry:
        """Step until the clock reads `end`. If the carry has a history, each step adds a row.

        With `own_ends`, each lane goes by its own count of steps, and stops at its end.
        """
        plan = self.plan
        is_lone = plan.width == plan.block == 1  # Such a run is its own clock, and the loop ends when it does.

        def clock(carry: _Carry) -> Array:
            return carry[1].step.reshape(()) if is_lone else carry[0]

        def step(carry: _Carry) -> _Carry:
            now, state, rows = carry
            if is_lone:
                state = self._each(lambda solver, state: solver.step(state)[0], state)
            elif own_ends is None:
                state = self._step_by_clock(state, state.running & (state.step == now), now)
            else:
                state = self._each(
                    partial(masking.step, repeats=not plan.on_gpu), state, state.running & (state.step < own_ends)
                )
            if plan.is_inlined:
                # XLA would make this loop one slow function, unless it holds a sort. This one leaves `now` as it is.
                now = lax.sort(jnp.stack([now, end]))[0]
            carry = now if is_lone else now + 1, state, rows
            if rows is None:
                return carry
            return carry[0], state, self._write(rows, self._row(state, self.cadence.has_quick_metrics), clock(carry))

        def block(carry: _Carry) -> _Carry:
            now, state, rows = carry
            steps = now + jnp.arange(plan.block, dtype=now.dtype)
            state, new = self._each(
                partial(masking.block, steps=steps, end=end, has_rows=rows is not None, unroll=plan.unroll),
                state,
                own_ends,
            )
            if rows is not None:  # The rows of steps that were not due fall off the end.
                places = jnp.where(steps < end, steps % plan.rows, plan.rows)
                new = jax.tree.map(lambda cells: cells.swapaxes(0, 1) if self.axis == 0 else cells, new)
                rows = jax.tree.map(lambda column, cells: column.at[places].set(cells, mode="drop"), rows, new)
            return now + jnp.minimum(plan.block, end - now), state, rows

        carry = (scalars.while_loop if is_lone else lax.while_loop)(
            lambda carry: (clock(carry) < end) & (carry[1].running.any() if plan.eager or is_lone else True),
            step if plan.block == 1 else block,
            carry,
        )
        return clock(carry), *carry[1:]

    def _step_by_clock(self, state: State, moves: Array, now: Array) -> State:
        # Lanes that move agree on the optimizer's counters, so what follows from them is computed once.
        counters = {
            i: jnp.max(state.run.opt_state[i], where=moves, initial=_LOWEST)
            for i in self.solver.problem.optimizer.traits.counters
        }
        return self._each(partial(masking.step, now=now, counters=counters, repeats=not self.plan.on_gpu), state, moves)

    def _row(self, state: State, wants_metrics: Array | bool) -> History | None:
        return self._each(lambda solver, state: solver.row(state, wants_metrics), state)

    def _write(self, rows: History | None, row: History | None, now: Array) -> History | None:
        """Between two rows, this writes where the next one will go."""
        if self.recorder is None:
            return None
        index = (now - 1) // self.recorder.every % self.plan.rows
        return jax.tree.map(lambda column, cell: lax.dynamic_update_index_in_dim(column, cell, index, 0), rows, row)

    def _stage(self, fun: Callable[..., T], *args: object) -> T:
        return self._outward(self._each(fun, *self._inward(args)))

    def _each(self, fun: Callable[..., T], *args: object) -> T:
        """`fun(solver, *args)` in every lane."""

        def lane(per_lane: Leaves, *args: object) -> T:
            solver, plan = self.definition.fill(per_lane, self.shared), self.plan
            objective = rewritten(solver.problem.objective, self.rules, plan.rows_last, plan.outlines_loss)
            recorder = rewritten(solver.problem.recorder, (), False, plan.outlines_metrics)
            return fun(solver.with_problem(replace(solver.problem, objective=objective, recorder=recorder)), *args)

        if self.axis is None:
            return lane(self.per_lane, *args)
        return (self.lanes_last or draws.vmap_for(self.solver))(lane)(self.per_lane, *args)

    def _inward(self, tree: T) -> T:
        if self.plan.is_bare:
            return tree
        return jax.tree.map(lambda leaf: leaf[0] if self.axis is None else jnp.moveaxis(leaf, 0, self.axis), tree)

    def _outward(self, tree: T, depth: int = 0) -> T:
        """Put the lanes in front again. `depth` counts the axes that were put before all others since `_inward`."""
        if self.plan.is_bare:
            return tree
        axis = depth if self.axis == 0 else self.axis
        return jax.tree.map(lambda leaf: leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0), tree)
