"""`learning_rate` and `schedule` as users type them."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._build.trace_optimizer import is_transformation
from gdjax._inputs import checks
from gdjax._inputs.arrays import is_numbers
from gdjax._inputs.axes import Grid, Over
from gdjax._tracing.trees import Swept, node
from gdjax._tracing.types import ArrayTree

Schedule = Callable[[Array], Array]
Rate = Array | Schedule


@node
class _Scheduled:
    """A rate times one of several schedules. All are computed, so that runs with any of them share a program."""

    rate: Rate
    schedules: list[Schedule]
    choice: Array | int
    pace: np.ndarray  # As data, so that short and full runs share a program too.

    def __call__(self, step: Array) -> Array:
        speed, first = jnp.asarray(self.pace)
        factors = [
            jnp.asarray(schedule(first + (step - first) * speed), float).reshape(()) for schedule in self.schedules
        ]
        rate = jnp.asarray(self.rate(step) if callable(self.rate) else self.rate, float)
        return rate * jax.lax.select_n(self.choice, *factors)


def scheduled(rates: list[Rate], schedule: object, pace: tuple[int, int], grid: Grid) -> list[Rate]:
    if schedule is None:
        return rates
    if not rates:
        raise TypeError("schedule multiplies learning_rate: give one, and optimizer as a factory such as optax.adam.")
    schedules, axis = grid.choices("schedule", schedule, "{'constant': ..., 'cosine': ...}")
    if not all(map(callable, schedules)):
        raise TypeError("schedule must be a function of the step, such as optax.cosine_decay_schedule(1, steps).")
    checked = [cast(Schedule, _checked(schedule, "schedule")) for schedule in schedules]
    choice = 0 if axis is None else checks.as_leaf(Swept(checks.as_leaf(np.arange(len(schedules))), axis))
    paces = np.array(pace if pace[0] > 1 else (1, 0), np.int32)
    return [_Scheduled(rate, checked, choice, paces) for rate in rates]


def rates_of(rate: object, params: ArrayTree, grid: Grid) -> tuple[list[Rate], ArrayTree]:
    """The distinct rates, and the tree of parameters with each leaf's index among them."""
    if rate is None:
        return [], ()
    if is_transformation(rate):
        raise TypeError("learning_rate is an optimizer: pass it as optimizer=.")
    fits_x0 = (
        type(rate) is type(params) and isinstance(rate, list | tuple) and len(rate) == len(cast(list[object], params))
    )
    is_vector = is_numbers(rate) or (isinstance(rate, list | range) and not rate) or getattr(rate, "ndim", 0) > 0
    if grid.is_sweep and is_vector:
        if fits_x0:
            raise ValueError(
                "learning_rate may be an axis or one rate for each part of x0. For an axis, write over([...]); "
                "for a rate for each part, make x0 and learning_rate dicts."
            )
        rate = Over(rate)
    whole = is_vector and not fits_x0
    rates, treedef = jax.tree.flatten(rate, is_leaf=lambda _: whole)
    checked = jax.tree.unflatten(treedef, map(_checked, rates))
    if type(rate) is dict:
        checked = {key: checked[key] for key in rate}
    try:
        numbered = jax.tree.unflatten(treedef, range(len(rates)))
        owners = jax.tree.map(lambda index, part: jax.tree.map(lambda _: index, part), numbered, params)
    except ValueError as error:
        wanted = jax.tree.structure(params)
        raise ValueError(f"learning_rate needs one number for each leaf or subtree of x0, {wanted}.") from error
    return jax.tree.leaves(grid.mark(checked, "learning_rate")), owners


def _checked(rate: object, name: str = "learning_rate") -> Rate:
    if isinstance(rate, Over) and any(map(callable, jax.tree.leaves(rate.values))):
        raise TypeError("learning_rate: to compare schedules, write schedule=over({'a': ..., 'b': ...}).")
    if not callable(rate):
        return checks.real("learning_rate", rate)
    if is_transformation(first := rate(np.int32(0))):
        raise TypeError(f"{name} is an optimizer's factory: pass it as optimizer=, with a number for the rate.")
    checks.real(f"{name} at step 0", first)
    return rate
