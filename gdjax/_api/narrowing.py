"""Refusing data that JAX's types would spoil: 32 bits where NumPy has 64, and fixed widths where Python has none.

Where the data looks at risk, the start is evaluated twice: as a run sees it, and on the values as they were given.
"""

import functools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._api import eager
from gdjax._api.options import Options
from gdjax._engine.job import Job
from gdjax._inputs.data import Minibatches, is_stream
from gdjax._tracing import jaxprs
from gdjax._tracing.program import Code
from gdjax._tracing.trees import Swept, is_traced, map_arrays

_SAMPLE = 4096  # The rows that stand for a longer array.
_AGREEMENT = 1e-3
_GROWING = {"mul", "integer_pow", "square", "dot_general", "shift_left", "reduce_prod", "cumprod"}


def check(options: Options, job: Job) -> None:
    objective = job.problems[0].objective
    grows = _multiplies_integers(objective.loss.program.code)
    leaves = jax.tree.leaves(job.arguments["args"])
    risky = [leaf for leaf in leaves if _is_at_risk(leaf, grows)]
    if not risky or is_traced((objective, job.x0, [leaf.values for leaf in leaves if isinstance(leaf, Swept)])):
        return
    with jax.core.eval_context():
        for lane in _extreme_lanes(job, risky):
            if _disagrees(options, job, lane, objective.loss.program.is_random):
                raise ValueError(
                    "fun gives another result on args in JAX's types than on the values as they were given, because "
                    "they are rounded or overflow. Shift and scale the data towards 1, give floats for integers "
                    "(10.0 ** n, not 10 ** n), or set jax_enable_x64."
                )


def _is_at_risk(leaf: object, grows: bool) -> bool:
    """`grows` says whether the function multiplies integers."""
    values = leaf.values if isinstance(leaf, Swept) else np.asarray(leaf) if isinstance(leaf, float) else leaf
    if not isinstance(values, np.ndarray) or not values.size:
        return False
    is_narrowed = jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype
    if values.dtype.kind in "iu":  # Whoever chose a narrow type for an array gets its arithmetic.
        is_large = is_narrowed and max(int(values.max()), -int(values.min())) * values.size >= 2**31
        return is_large or (grows and (is_narrowed or isinstance(leaf, Swept)))
    if not is_narrowed:
        return False
    rows = np.atleast_1d(values)
    rows = np.abs(rows[:: math.ceil(len(rows) / _SAMPLE)])
    largest, smallest = np.fmax.reduce(rows), np.fmin.reduce(rows)
    is_far_from_one = (largest > 2**24) | ((largest > 0) & (largest < 1e-15))
    is_offset = (largest > smallest) & (smallest > largest * 0.999)  # Rounding then hides the differences.
    return bool(np.any(is_far_from_one | is_offset))


@functools.lru_cache(32)
def _multiplies_integers(code: Code) -> bool:
    products = (eqn.outvars[0] for eqn in jaxprs.equations(code.jaxpr) if eqn.primitive.name in _GROWING)
    return any(jnp.issubdtype(jaxprs.aval(var).dtype, jnp.signedinteger) for var in products)


def _extreme_lanes(job: Job, risky: list[object]) -> list[int]:
    """The first run, and those with the least and the greatest of each swept leaf at risk."""
    lanes = {0}
    for leaf in risky:
        if isinstance(leaf, Swept):
            rows = np.asarray(leaf.values).reshape(len(leaf.values), -1)
            places = rows.min(axis=1).argmin(), rows.max(axis=1).argmax()
            lanes |= {int(place) * job.grid.stride(leaf.axis) for place in places}
    return sorted(lanes)


def _disagrees(options: Options, job: Job, lane: int, is_random: bool) -> bool:
    """At a start of zeros the data may not show, and at an exact fit all is rounding. So a second point counts too."""
    start, given = eager.start_of(job, lane), jax.tree.map(_sampled, eager.args_of(job, lane), is_leaf=is_stream)
    points = start, job.problems[0].objective.project([jnp.where(x == 0, 0.618, 1.237 * x) for x in start])

    def results(args: tuple[object, ...]) -> list[np.ndarray]:
        """The loss and the gradient, each with a row for each point."""
        both = zip(*(eager.evaluate(options, job, lane, params, args) for params in points), strict=True)
        return [np.array([np.hstack(list(map(np.ravel, jax.tree.leaves(x)))) for x in xs], complex) for xs in both]

    try:
        narrow = results(eager.as_traced(job, given))
    except TypeError:  # JAX refuses a negative power of an integer once it sees the value. Traced, it gives zero.
        return True
    # x64 would change random draws. Without it, only what NumPy and Python compute themselves is wide.
    with (
        jax.enable_x64(jax.enable_x64.value or not is_random),
        jax.numpy_dtype_promotion("standard"),
        np.errstate(all="ignore"),
    ):
        try:
            wide = results(map_arrays(lambda array: array.copy(), given))
        except (TypeError, ArithmeticError):  # The function may hold only for the types that it was written for.
            return False
        for ours, theirs in zip(narrow, wide, strict=True):
            # Only the start must be finite, since the second point may lie outside the function's domain.
            counts = np.isfinite(theirs).all(axis=1) & (np.isfinite(ours).all(axis=1) | [True, False])
            if not np.linalg.norm((ours - theirs)[counts]) <= _AGREEMENT * np.linalg.norm(theirs[counts]):
                return True
    return False


def _sampled(arg: object) -> object:
    """Minibatches with a few of their rows, so that memory still follows the batch."""
    if not isinstance(arg, Minibatches):
        return arg
    rows = np.linspace(0, arg.rows - 1, arg.size).astype(int)
    return replace(arg, data=jax.tree.map(lambda leaf: leaf[rows], arg.data))
