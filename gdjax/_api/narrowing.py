"""Refusing data that JAX's types would spoil: 32 bits where NumPy has 64, and fixed widths where Python has none.

Where the data looks at risk, the start is evaluated twice: as a run sees it, and on the values as they were given.
A far start can hide that an offset has swallowed the data's variation, so the answer is checked too.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._api import eager
from gdjax._build.job import Job
from gdjax._build.options import Options
from gdjax._inputs.data import Minibatches, Window, is_stream
from gdjax._inputs.loaders import Item
from gdjax._results.outcome import Outcome
from gdjax._tracing import jaxprs
from gdjax._tracing.program import Code
from gdjax._tracing.trees import Leaves, Swept, as_real_vector, example, is_traced, map_arrays
from gdjax._verdict.newton import MOST_DENSE

_SAMPLE = 4096  # The rows that stand for a longer array.
_AGREEMENT = 1e-3
_TOLERANCE = 5e-3  # The default rule places a parameter no better than this in float32.
_RIDGE = 1e-12  # This share of its diagonal makes a singular Hessian solvable.
_BITS_ALIKE = 2  # Numbers whose exponents differ by less are at the same risk.
_GROWING = {"mul", "integer_pow", "square", "dot_general", "shift_left", "reduce_prod", "cumprod"}
REFUSAL = (
    "fun gives another result on its data in JAX's types than on the values as they were given, because they are "
    "rounded or overflow. Shift and scale the data towards 1, give floats for integers (10.0 ** n, not 10 ** n), or "
    "set jax_enable_x64."
)


def check_start(options: Options, job: Job) -> None:
    objective = job.problem.objective
    grows = _multiplies_integers(objective.loss.program.code)
    leaves = jax.tree.leaves(job.arguments.args)
    risky = [leaf for leaf in leaves if _is_at_risk(leaf, grows)] + list(filter(_is_extreme, _captured(job)))
    if not risky or is_traced((objective, job.x0, [leaf.values for leaf in leaves if isinstance(leaf, Swept)])):
        return
    with jax.core.eval_context():
        if any(_disagrees(options, job, lane) for lane in _extreme_lanes(job, risky)):
            raise ValueError(REFUSAL)


class ItemCheck:
    """`check_start` for a stream, on each item whose numbers are of a size that no earlier one had."""

    def __init__(self, options: Options, job: Job) -> None:
        self._options, self._job = options, job
        self._seen: set[tuple[int, int]] = set()

    def __call__(self, items: list[Item]) -> None:
        chosen = set() if self._seen else {0}
        for place, leaves in enumerate(zip(*map(jax.tree.leaves, items), strict=True)):
            if jax.dtypes.canonicalize_dtype(leaves[0].dtype) != leaves[0].dtype:
                largest = np.abs(np.stack(leaves)).reshape(len(leaves), -1).max(axis=1, initial=0)
                sizes, firsts = np.unique(np.frexp(largest)[1] // _BITS_ALIKE, return_index=True)
                chosen |= {at for size, at in zip(sizes, firsts, strict=True) if (place, size) not in self._seen}
                self._seen |= {(place, size) for size in sizes}
        self._seen.add((-1, 0))
        for at in sorted(chosen):
            self._check(items[at])

    def _check(self, item: Item) -> None:
        arguments = self._job.arguments
        args = jax.tree.map(lambda arg: item if isinstance(arg, Window) else arg, arguments.args, is_leaf=is_stream)
        check_start(self._options, replace(self._job, arguments=arguments._replace(args=args)))


def is_answer_spoilt(options: Options, job: Job, result: Outcome) -> bool:
    """Of the runs that converged, the one with the lowest loss stands for all."""
    objective = job.problem.objective
    is_small = sum(example(leaf).size for leaf in job.x0) <= MOST_DENSE
    if not is_small or objective.stays_noisy or objective.loss.program.is_random:
        return False
    given = map(_narrowed_floats, jax.tree.leaves(job.arguments.args))
    if any(map(_has_offset, [*given, *_captured(job)])) and np.any(result.converged):
        lane = int(np.argmin(np.where(result.converged, objective.sign * result.loss, np.inf)))
        end = eager.end_of(result, lane)
        return end is not None and _would_move(options, job, lane, *end[:2])
    return False


def _captured(job: Job) -> list[np.ndarray]:
    """Tracing has narrowed these already, so any of them may have been wider."""
    consts = [] if jax.enable_x64.value else job.problem.objective.loss.program.consts
    return [np.asarray(leaf) for leaf in consts if isinstance(leaf, np.ndarray) and leaf.dtype == np.float32]


def _is_at_risk(leaf: object, grows: bool) -> bool:
    """`grows` says whether the function multiplies integers."""
    values = leaf.values if isinstance(leaf, Swept) else leaf
    if not (isinstance(values, np.ndarray) and values.size and values.dtype.kind in "iu"):
        return _is_extreme(_narrowed_floats(leaf))
    # Whoever chose a narrow type for an array gets its arithmetic.
    is_narrowed = jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype
    is_large = is_narrowed and max(int(values.max()), -int(values.min())) * values.size >= 2**31
    return is_large or (grows and (is_narrowed or isinstance(leaf, Swept)))


def _narrowed_floats(leaf: object) -> np.ndarray:
    """The leaf's numbers if JAX narrows them, and otherwise none."""
    values = leaf.values if isinstance(leaf, Swept) else np.asarray(leaf) if isinstance(leaf, float) else leaf
    is_narrowed = isinstance(values, np.ndarray) and jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype
    return np.asarray(values) if is_narrowed else np.zeros(0)


def _is_extreme(values: np.ndarray) -> bool:
    _, largest = _sizes(values)
    return bool(np.any((largest > 2**24) | ((largest > 0) & (largest < 1e-15)))) or _has_offset(values)


def _has_offset(values: np.ndarray) -> bool:
    """Whether a column varies by little of its size. A large one may have been rounded to a constant already."""
    smallest, largest = _sizes(values)
    may_vary = (largest > smallest) | ((largest > 2**24) & (values.size > 1))
    return bool(np.any(may_vary & (smallest > largest * 0.999)))


def _sizes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The smallest and the largest magnitude in each column."""
    rows = np.atleast_1d(values)
    rows = np.abs(rows[:: math.ceil(len(rows) / _SAMPLE)]) if rows.size else np.zeros(1)
    return np.fmin.reduce(rows), np.fmax.reduce(rows)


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
            at = job.grid.position(leaf.axis, np.arange(job.grid.size))
            lanes |= {int(np.argmax(at == place)) for place in places}
    return sorted(lanes)


def _disagrees(options: Options, job: Job, lane: int) -> bool:
    """At a start of zeros the data may not show, and at an exact fit all is rounding. So a second point counts too."""
    start, given = eager.start_of(job, lane), _args_of(job, lane)
    points = start, job.problem.objective.project([jnp.where(x == 0, 0.618, 1.237 * x) for x in start])

    def results(args: tuple[object, ...]) -> list[np.ndarray]:
        """The loss and the gradient, each with a row for each point."""
        both = zip(*(eager.evaluate(options, job, lane, params, args) for params in points), strict=True)
        return [np.array([np.hstack(list(map(np.ravel, jax.tree.leaves(x)))) for x in xs], complex) for xs in both]

    try:
        narrow = results(eager.as_traced(job, given))
    except TypeError:  # JAX refuses a negative power of an integer once it sees the value. Traced, it gives zero.
        return True
    with _in_wide_types(job):
        for ours, theirs in zip(narrow, results(given), strict=True):
            # Only the start must be finite, since the second point may lie outside the function's domain.
            counts = np.isfinite(theirs).all(axis=1) & (np.isfinite(ours).all(axis=1) | [True, False])
            if not np.linalg.norm((ours - theirs)[counts]) <= _AGREEMENT * np.linalg.norm(theirs[counts]):
                return True
    return False


def _would_move(options: Options, job: Job, lane: int, answer: Leaves, state: Leaves) -> bool:
    """Whether a Newton step in float64 moves the answer, and rounding is why: a bound or a loose rule would too."""

    def slope(params: Leaves, args: tuple[object, ...]) -> tuple[Array, Array]:
        loss, grad = eager.evaluate(options, job, lane, params, args, state=state)
        return as_real_vector([leaf.conj() for leaf in grad])[0], loss

    given = _args_of(job, lane)
    narrow = np.asarray(slope(answer, eager.as_traced(job, given))[0])
    with _in_wide_types(job):
        point, unravel = as_real_vector([leaf.astype(np.result_type(leaf.dtype, float)) for leaf in answer])
        found, times, loss = jax.linearize(lambda x: slope(unravel(x), given), point, has_aux=True)
        x, grad = jax.device_get((point, found))
        hessian = np.array([times(unit) for unit in np.eye(x.size)])  # In turn, so that memory is that of one gradient.
        own = np.diag(hessian)
        hessian = hessian + np.diag(np.where(own == 0, 1, _RIDGE * own))
        step, by_rounding = np.linalg.solve(hessian, np.stack([grad, grad - narrow], axis=1)).T
        weight, target = np.sqrt(np.abs(own)), np.abs(x - step)
        length, size = np.linalg.norm(weight * [step, x], axis=1)
        moves = np.abs([step, by_rounding]).min(axis=0) > _TOLERANCE * np.maximum(np.abs(x), target)
        # A parameter that belongs at zero is all rounding, and one that noise has put near zero gains little.
        has_size = weight * target > length / 100 + _RIDGE * size
        matters = abs(grad @ step) / 2 > abs(float(loss)) / 100 or length > _TOLERANCE * size
        return bool(matters and np.any(moves & has_size))
    return False


@contextlib.contextmanager
def _in_wide_types(job: Job) -> Iterator[None]:
    """The block ends quietly if it fails, since the function may hold only for the types that it was written for."""
    # x64 would change random draws. Without it, only what NumPy and Python compute themselves is wide.
    with (
        jax.enable_x64(jax.enable_x64.value or not job.problem.objective.loss.program.is_random),
        jax.numpy_dtype_promotion("standard"),
        np.errstate(all="ignore"),
        contextlib.suppress(TypeError, ValueError, ArithmeticError),
    ):
        yield


def _args_of(job: Job, lane: int) -> tuple[object, ...]:
    """Copies, since JAX may hold a narrow conversion of the user's own arrays."""
    return map_arrays(lambda array: array.copy(), jax.tree.map(_sampled, eager.args_of(job, lane), is_leaf=is_stream))


def _sampled(arg: object) -> object:
    """Minibatches with a few of their rows, so that memory still follows the batch."""
    if not isinstance(arg, Minibatches):
        return arg
    rows = np.linspace(0, arg.rows - 1, arg.size).astype(int)
    return replace(arg, data=jax.tree.map(lambda leaf: leaf[rows], arg.data))
