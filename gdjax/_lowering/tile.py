"""The stages of a descent, mapped over one tile of lanes. A lane is one run, and a tile's lanes step together."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array, lax

from gdjax._descent import guarded, report, reviews
from gdjax._descent.history import History
from gdjax._descent.problem import Problem
from gdjax._descent.report import Report
from gdjax._descent.run import Reviews, Run
from gdjax._lowering import draws, masking, scalars, window
from gdjax._lowering.elementwise import LanesLast
from gdjax._lowering.rewrites import products
from gdjax._lowering.rewrites.losses import rewritten
from gdjax._lowering.strategy import Strategy
from gdjax._tracing.trees import Leaves, Structure, Swept, partition, zeros_like

T = TypeVar("T")
ProblemDef = Structure[Problem]  # `definition.fill(per_lane, shared)` is one lane's problem.
_Carry = tuple[Array, Run, History | None]

_LOWEST = -(2**31)


def take_apart(problem: Problem) -> tuple[ProblemDef, Leaves, Leaves]:
    """The problem without its arrays, the arrays that differ by lane, and those that all lanes share."""
    (per_lane, shared), definition = partition(problem, lambda leaf: isinstance(leaf, Swept), lambda _: True)
    return definition, per_lane, shared


class Tile:
    """Every argument and result of a stage has its `plan.width` lanes in front."""

    def __init__(self, definition: ProblemDef, per_lane: Leaves, shared: Leaves, plan: Strategy) -> None:
        self.definition, self.shared, self.plan = definition, shared, plan
        self.problem = definition.fill(per_lane, shared)  # Only its static parts may be read.
        self.lanes_last = LanesLast(shared, plan.width) if plan.elementwise else None
        self.rules = plan.rewrites
        if plan.rewrites and plan.library and not plan.elementwise:
            self.rules += (partial(products.vector_first, products.transposes(shared)),)
        # This is where the lanes are within a stage.
        self.axis = -1 if plan.elementwise else None if plan.width == 1 and not plan.window else 0
        self.per_lane = self._inward(per_lane)

    def begin(self, x0: Leaves) -> tuple[Run, History | None]:
        return self._outward(self._each(guarded.start, self._inward(x0)))

    def quick_review(self, run: Run, x0: Leaves) -> tuple[Run, None]:
        return self.review(run, x0, thorough=False)

    def review(self, run: Run, x0: Leaves, thorough: bool = True) -> tuple[Run, None]:
        def verdict(run: Run) -> tuple[ArrayTree, Array, Reviews | None]:
            return run.state.stop_state, run.state.cause, run.reviews

        def reviewed(run: Run, x0: Leaves) -> tuple[ArrayTree, Array, Reviews | None]:
            return verdict(self._each(partial(reviews.review, thorough=thorough), run, x0))

        # The branch also has XLA move the lanes once, and not anew in each kernel that reads them.
        found = lax.cond(run.is_pending.any(), reviewed, lambda run, _: verdict(run), *self._inward((run, x0)))
        stop_state, cause, memory = self._outward(found)
        return run._replace(state=run.state._replace(stop_state=stop_state, cause=cause), reviews=memory), None

    def score(self, run: Run) -> Array:
        """The monitored metric, or else the loss on the whole data."""

        def one(problem: Problem, run: Run) -> Array:
            point, recorder = run.state.point, problem.recorder
            if recorder and recorder.metrics and problem.is_monitored:
                return recorder.score(recorder.metrics(point.params, point.model_state))
            return problem.objective.evaluate_whole(*point.place).loss

        return self._outward(self._each(one, self._inward(run)))

    def finish(self, run: Run, x0: Leaves) -> Report:
        return self._outward(self._each(report.report, *self._inward((run, x0))))

    def recheck(self, run: Run, x0: Leaves) -> Report:
        return self._outward(self._each(report.recheck, *self._inward((run, x0))))

    def salvage(self, run: Run, _: Leaves) -> Report:
        return self._outward(self._each(report.salvage, self._inward(run)))

    def advance(self, run: Run, until: Array, length: Array) -> tuple[Run, History | None]:
        """Take up to `length` steps, but none beyond step `until`.

        The tile's clock starts at the live lane that is furthest behind. Where schedules, batches or rows go by it,
        lanes that are ahead wait for it. Step `k`'s row is at `(k // every - 1) % plan.rows` of the history.
        """
        run, problem = self._inward(run), self.problem
        now = jnp.minimum(jnp.min(run.step, where=run.running, initial=2**31 - 1), until)
        last = now + jnp.minimum(length, until - now)
        has_quick_rows = guarded.has_quick_rows(problem)

        def next_sync(step: Array, limit: Array) -> Array:
            return step + jnp.minimum(guarded.steps_to_sync(problem, step), limit - step)

        def sync(run: Run, now: Array, steps_before: Array) -> tuple[Run, History | None]:
            def one(problem: Problem, run: Run, before: Array) -> tuple[Run, History | None]:
                step = now if problem.needs_clock else run.step
                return guarded.sync(problem, run, step, has_arrived=(run.step == step) & (before < step))

            return self._each(one, run, steps_before)

        def block(carry: _Carry) -> _Carry:
            now, old, rows = carry
            end = next_sync(now, last)
            own_ends = None if problem.needs_clock else next_sync(old.step, until)
            now, run, quick_rows = self._steps((now, old, rows if has_quick_rows else None), end, own_ends)
            run, row = sync(run, now, old.step)
            return now, run, quick_rows if has_quick_rows else self._write(rows, row, now)

        def block_in_windows(carry: _Carry) -> _Carry:
            now, run, rows = carry
            every = problem.recorder.every if problem.recorder else None
            now = now + jnp.minimum(every - now % every, last - now) if every else last
            ends = jnp.full_like(run.step, now) if every else run.step + jnp.minimum(length, until - run.step)
            run = window.advance(self.definition.fill, run, ends, self.per_lane, self.shared, self.plan.block)
            return now, run, self._write(rows, self._row(run), now)

        rows = None
        if problem.recorder:
            row = zeros_like(jax.eval_shape(sync, run, now, run.step)[1])
            rows = jax.tree.map(lambda cell: jnp.broadcast_to(cell, (self.plan.rows, *cell.shape)), row)

        def goes_on(carry: _Carry) -> Array:
            return (carry[0] < last) & jnp.any(carry[1].running & (carry[1].step < until))

        _, run, rows = lax.while_loop(goes_on, block_in_windows if self.plan.window else block, (now, run, rows))
        return self._outward(run), self._outward(rows, depth=1)

    def _steps(self, carry: _Carry, end: Array, own_ends: Array | None) -> _Carry:
        """Step until the clock reads `end`. If the carry has a history, each step adds a row.

        With `own_ends`, each lane goes by its own count of steps, and stops at its end.
        """
        plan = self.plan
        is_lone = plan.width == plan.block == 1  # Such a run is its own clock, and the loop ends when it does.

        def clock(carry: _Carry) -> Array:
            return carry[1].step.reshape(()) if is_lone else carry[0]

        def step(carry: _Carry) -> _Carry:
            now, run, rows = carry
            if is_lone:
                run = self._each(guarded.step, run)
            elif own_ends is None:
                run = self._step_by_clock(run, run.running & (run.step == now), now)
            else:
                run = self._each(
                    partial(masking.step, repeats=not plan.on_gpu), run, run.running & (run.step < own_ends)
                )
            carry = now if is_lone else now + 1, run, rows
            return carry if rows is None else (carry[0], run, self._write(rows, self._row(run), clock(carry)))

        def block(carry: _Carry) -> _Carry:
            now, run, rows = carry
            steps = now + jnp.arange(plan.block, dtype=now.dtype)
            run, new = self._each(
                partial(masking.block, steps=steps, end=end, has_rows=rows is not None, unroll=plan.unroll),
                run,
                own_ends,
            )
            if rows is not None:  # The rows of steps that were not due fall off the end.
                places, new = (
                    jnp.where(steps < end, steps % plan.rows, plan.rows),
                    jax.tree.map(lambda cells: cells.swapaxes(0, 1) if self.axis == 0 else cells, new),
                )
                rows = jax.tree.map(lambda column, cells: column.at[places].set(cells, mode="drop"), rows, new)
            return now + jnp.minimum(plan.block, end - now), run, rows

        carry = (scalars.while_loop if is_lone else lax.while_loop)(
            lambda carry: (clock(carry) < end) & (carry[1].running.any() if plan.eager or is_lone else True),
            step if plan.block == 1 else block,
            carry,
        )
        return clock(carry), *carry[1:]

    def _step_by_clock(self, run: Run, moves: Array, now: Array) -> Run:
        # Lanes that move agree on the optimizer's counters, so what follows from them is computed once.
        counters = {
            i: jnp.max(run.state.opt_state[i], where=moves, initial=_LOWEST)
            for i in self.problem.optimizer.traits.counters
        }
        return self._each(partial(masking.step, now=now, counters=counters, repeats=not self.plan.on_gpu), run, moves)

    def _row(self, run: Run) -> History | None:
        return self._each(lambda problem, run: report.row(problem, run.state.point), run)

    def _write(self, rows: History | None, row: History | None, now: Array) -> History | None:
        """Between two rows, this writes where the next one will go."""
        if self.problem.recorder is None:
            return None
        index = (now - 1) // self.problem.recorder.every % self.plan.rows
        return jax.tree.map(lambda column, cell: lax.dynamic_update_index_in_dim(column, cell, index, 0), rows, row)

    def _each(self, fun: Callable[..., T], *args: object) -> T:
        """`fun(problem, *args)` in every lane."""

        def lane(per_lane: Leaves, *args: object) -> T:
            problem = self.definition.fill(per_lane, self.shared)
            problem = replace(problem, objective=rewritten(problem.objective, self.rules, self.plan.rows_last))
            return fun(problem, *args)

        if self.axis is None:
            return lane(self.per_lane, *args)
        return (self.lanes_last or draws.vmap_for(self.problem))(lane)(self.per_lane, *args)

    def _inward(self, tree: T) -> T:
        return jax.tree.map(lambda leaf: leaf[0] if self.axis is None else jnp.moveaxis(leaf, 0, self.axis), tree)

    def _outward(self, tree: T, depth: int = 0) -> T:
        """Put the lanes in front again. `depth` counts the axes that were put before all others since `_inward`."""
        axis = depth if self.axis == 0 else self.axis
        return jax.tree.map(lambda leaf: leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0), tree)
