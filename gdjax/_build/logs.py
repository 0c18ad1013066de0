"""From `Record(log=...)` and the numbers in `aux` to the program that logs a step."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from gdjax._build.opt_state import StateLayout, is_clock
from gdjax._build.rates import Rate
from gdjax._inputs.layout import Layout
from gdjax._solver.history import Step
from gdjax._solver.objective import Evaluation
from gdjax._tracing.program import Program, trace
from gdjax._tracing.trees import Leaves, Structure, Swept, by_path, merged, split, widened, zeros_like
from gdjax._tracing.types import ArrayTree


def trace_logs(
    log: Callable[[Step], ArrayTree] | None,
    point: Evaluation,
    opt_state: Leaves,
    sign: int,
    layouts: tuple[Layout, Structure[ArrayTree], StateLayout],
    rates: tuple[list[Rate], ArrayTree],
) -> Program[dict[str, Array]]:
    """The program takes the point, the updates, and the optimizer's state before and after. It gives numbers by name.

    `layouts` are those of the parameters, of `aux` and of the optimizer's state. `rates` comes with each leaf's owner.
    """
    layout, aux, state_layout = layouts
    clocks = [place.pack for name, place in state_layout.places().items() if is_clock(name)]
    swept, rate_structure = split(rates[0], lambda leaf: isinstance(leaf, Swept))

    def logs(bound: Leaves, point: Evaluation, updates: Leaves, before: Leaves, after: Leaves) -> dict[str, Array]:
        fixed, extra = bound[len(swept) :], aux.fill(point.aux)
        found = {name or "aux": leaf for name, leaf in by_path(extra).items() if not jnp.ndim(leaf)}
        if log is not None:
            # Under `optax.MultiSteps`, a schedule counts the updates and not the steps.
            count = before[clocks[0]] if clocks else point.step
            step = Step(
                step=point.step,
                params=layout.trees(point.params, point.model_state, fixed)[0],
                loss=sign * point.loss,
                grad=_like_params(layout, [sign * leaf for leaf in point.grad], fixed),
                aux=extra,
                updates=_like_params(layout, updates, fixed),
                learning_rate=_rate_at(count, rate_structure.fill(bound[: len(swept)]), rates[1]),
                opt_state=state_layout.tree(after),
            )
            found |= {name or "log": leaf for name, leaf in by_path(log(step)).items()}
        return {name: _as_float(jnp.asarray(leaf)) for name, leaf in found.items()}

    bound = swept + layout.fixed if log else []
    return trace("log", logs, bound, point, point.params, opt_state, opt_state, lift_numbers=True)


def _like_params(layout: Layout, packs: Leaves, fixed: Leaves) -> ArrayTree:
    """Frozen leaves are zeros."""
    if layout.is_frozen:
        packs = merged(layout.is_frozen, zeros_like(fixed[-sum(layout.is_frozen) :]), packs)
    return layout.params_tree(packs)


def _rate_at(count: Array, rates: list[Rate], owners: ArrayTree) -> ArrayTree:
    values = [jnp.asarray(rate(count) if callable(rate) else rate, float).reshape(()) for rate in rates]
    if len(values) > 1:
        return jax.tree.map(lambda owner: values[owner], owners)
    return values[0] if values else jnp.array(jnp.nan, float)


def _as_float(value: Array) -> Array:
    """Rows with no update hold NaN."""
    return value.astype(widened(value.dtype) if jnp.issubdtype(value.dtype, jnp.inexact) else float)
