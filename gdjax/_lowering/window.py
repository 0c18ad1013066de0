"""Hundreds of steps in one GPU kernel, with a thread for each lane and no memory traffic in between.

XLA emits a loop inside a kernel only for a reduction. So a step is the reducer of a `lax.reduce_window` over copies
of the state. The reducer steps whichever of its two operands is further on, and a run counts its own steps. In any
order of reduction the result is therefore a point on the run's path, and only the speed rests on XLA going in turn.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from gdjax._lowering import scalars
from gdjax._solver.run import State
from gdjax._solver.solver import Solver
from gdjax._solver.status import Cause
from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves, example, select

Fill = Callable[[Leaves, Leaves], Solver]
Reducer = Callable[[Sequence[Array], Sequence[Array]], tuple[Array, ...]]


def trace_step(fill: Fill, runs: State, per_lane: Leaves, shared: Leaves) -> ClosedJaxpr:
    """One lane's step with all its guards, up to a last step. The first leaf of a run is its step."""

    def step(state: State, last: Array, per_lane: Leaves, shared: Leaves) -> State:
        solver = fill(per_lane, shared)
        moved = solver.with_problem(replace(solver.problem, recorder=None)).step_and_sync(state)
        return select(state.running & (state.step < last), moved, state)

    return jax.make_jaxpr(step)(*jax.tree.map(example, (runs, runs.step, per_lane, shared)))


def size(fill: Fill, runs: State, per_lane: Leaves, shared: Leaves) -> tuple[int, int] | None:
    """The numbers that a thread would hold and the operations of its step, or None if the problem cannot go in one."""
    solver = fill(per_lane, shared)
    if solver.problem.objective.streams or not solver.cadence.knows_score or solver.cadence.has_quick_rows:
        return None
    program = trace_step(fill, runs, per_lane, shared)
    inputs = [jaxprs.aval(var).size for var in program.jaxpr.invars]
    is_covered = all(map(scalars.covers, jaxprs.equations(program.jaxpr)))
    return (sum(inputs), jaxprs.cost(program.jaxpr).work) if is_covered else None


def advance(fill: Fill, runs: State, last: Array, per_lane: Leaves, shared: Leaves, length: int) -> State:
    """Take each lane to its `last` step, `length` steps in a kernel. Lanes are in front of all but `shared`."""
    one_run, one_lane = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), (runs, per_lane))
    program, leaves, lanes = trace_step(fill, one_run, one_lane, shared), jax.tree.leaves(runs), len(last)
    everywhere = [jnp.broadcast_to(leaf, (lanes, *leaf.shape)) for leaf in shared]
    state, constants = _columns(leaves), _columns([last, *per_lane, *everywhere])
    cause = sum(leaf[0].size for leaf in itertools.takewhile(lambda leaf: leaf is not runs.run.cause, leaves))

    def reducer(first: Sequence[Array], second: Sequence[Array]) -> tuple[Array, ...]:
        is_ahead = second[0] > first[0]
        numbers = [lax.select(is_ahead, b, a) for a, b in zip(first, second, strict=True)]
        rest = iter(numbers)
        inputs = [scalars.cells(rest, jaxprs.aval(var).shape) for var in program.jaxpr.invars]
        moved = [jnp.asarray(number) for cells in scalars.run(program, inputs) for number in cells.flat]
        return *moved, *numbers[len(state) :]

    # The reduction's identity is a run that has ended, and is behind all others.
    identity = [np.zeros((), column.dtype) for column in state + constants]
    identity[0], identity[cause] = np.array(-1, np.int32), np.array(Cause.BUDGET, np.int32)
    types = [column.dtype for column in state]

    # A loop copies each array of its carry that a kernel cannot update in place, so the columns of a type go as one.
    def join(columns: Leaves) -> dict[str, Array]:
        return {dtype.name: jnp.stack([column for column in columns if column.dtype == dtype]) for dtype in set(types)}

    def part(joined: dict[str, Array]) -> Leaves:
        rows = {name: iter(jnp.unstack(stack)) for name, stack in joined.items()}
        return [next(rows[dtype.name]) for dtype in types]

    def goes_on(joined: dict[str, Array]) -> Array:
        return jnp.any((part(joined)[cause] == Cause.RUNNING.value) & (part(joined)[0] < last))

    def one_kernel(joined: dict[str, Array]) -> dict[str, Array]:
        return join(reduce_copies(reducer, part(joined) + constants, identity, length)[: len(state)])

    state = part(lax.while_loop(goes_on, one_kernel, join(state)))
    rest = iter(state)
    leaves = [jnp.stack(list(itertools.islice(rest, leaf[0].size)), 1).reshape(leaf.shape) for leaf in leaves]
    return jax.tree.unflatten(jax.tree.structure(runs), leaves)


def reduce_copies(reducer: Reducer, columns: Leaves, identity: list[np.ndarray], count: int) -> Leaves:
    copies = tuple(jnp.broadcast_to(column, (count, len(column))) for column in columns)
    return [row[0] for row in lax.reduce_window(copies, tuple(identity), reducer, (count, 1), (1, 1), "VALID")]


def _columns(leaves: Leaves) -> Leaves:
    return [column for leaf in leaves for column in jnp.unstack(leaf.reshape(len(leaf), leaf[0].size), axis=1)]
