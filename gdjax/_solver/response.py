"""How a run's optimizer and projection answer made-up inputs. Where programs cannot be compared, these numbers can."""

import functools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax._solver.objective import Evaluation
from gdjax._solver.optimizers import Optimizer
from gdjax._tracing.norms import norm, total
from gdjax._tracing.program import Program
from gdjax._tracing.trees import Leaves, Structure, node, select, static

Movers = tuple[Optimizer | None, Program[Leaves] | None]  # The optimizer, and the projection.

# Each probe is one update: by a gradient of this size, at this share of the steps taken. They are part of the file
# format. The first ones follow each other from the optimizer's start, and the rest from its saved state.
_SIZES = 0, 1e-6, 1e-3, 1, 1e3, 1, 1, 1, 1, 1, 1, 1
_SHARES = 0.5, 0.25, 0.75, 0.125, 0.875, 1, 0.0625, 0.03, 0.01, 0.003, 0.0005, 0
_FROM_THE_START = 5
_LEAST_RTOL = 2e-3  # Some optimizers iterate products of matrices, which magnifies rounding.
_AT_ONCE = 2**20  # Runs are probed together, up to this many parameters.


@node
class Responses:
    """An array with a row for each run, which is computed only when it is needed: most results are never resumed."""

    by_run: tuple[Leaves, Leaves, Leaves, Array]  # The swept values, parameters, optimizer's state and step.
    shared: Leaves
    movers: Structure[Movers] = static()
    loss_type: np.dtype = static()
    x64: bool = static()

    def __getitem__(self, rows: np.ndarray) -> "Responses":
        return replace(self, by_run=jax.tree.map(lambda leaf: leaf[rows], self.by_run))

    def __array__(self, dtype: None = None, copy: None = None) -> np.ndarray:
        """Its shape is (runs, movers, probes, 2): the length of each answer, and its part along a fixed direction."""
        count, size = len(self.by_run[3]), sum(leaf[0].size for leaf in self.by_run[1])
        if not any(self.movers.fill(self.by_run[0], self.shared)):
            return np.zeros((count, 2, 0, 2))
        width = min(max(_AT_ONCE // size, 1), count)
        groups = np.arange(math.ceil(count / width) * width).clip(max=count - 1).reshape(-1, width)
        with jax.enable_x64(self.x64), jax.debug_nans(False), jax.numpy_dtype_promotion("standard"):
            parts = [
                np.asarray(_program(self.movers, self.loss_type)(self.shared, *self[rows].by_run)) for rows in groups
            ]
        return np.concatenate(parts)[:count]

    def __reduce__(self) -> tuple[object, ...]:
        return np.asarray, (np.asarray(self),)


def difference(saved: np.ndarray, current: np.ndarray, rtol: float) -> str | None:
    """The first argument whose answers differ by more than `rtol` of their length."""
    if saved.shape != current.shape:
        return "optimizer"
    is_finite = np.isfinite(saved).all(axis=-1) & np.isfinite(current).all(axis=-1)
    with np.errstate(invalid="ignore"):
        differs = is_finite & (np.abs(saved - current).max(axis=-1) > max(rtol, _LEAST_RTOL) * saved[..., 0])
    return next((name for place, name in enumerate(("optimizer", "project")) if differs[:, place].any()), None)


@functools.lru_cache(32)
def _program(movers: Structure[Movers], loss_type: np.dtype) -> jax.stages.Wrapped:
    def of_run(shared: Leaves, swept: Leaves, params: Leaves, opt_state: Leaves, step: Array) -> Array:
        optimizer, projection = movers.fill(swept, shared)
        nothing = jnp.zeros((len(_SIZES), 2), float)
        updates = nothing if optimizer is None else _updates(optimizer, params, opt_state, step, loss_type)
        return jnp.stack([updates, nothing if projection is None else _projections(projection, params)])

    return jax.jit(jax.vmap(of_run, (None, 0, 0, 0, 0)))


def _updates(optimizer: Optimizer, params: Leaves, saved: Leaves, steps_taken: Array, loss_type: np.dtype) -> Array:
    def probe(state: Leaves, inputs: tuple[Array, Array, Array]) -> tuple[Leaves, Array]:
        number, size, share = inputs
        state = select(number == _FROM_THE_START, saved, state)
        step = (share * jnp.maximum(steps_taken - 1, 0)).astype(jnp.int32)
        for place in optimizer.traits.counters:  # Those that count every step are the clock of a schedule.
            state[place] = jnp.where(saved[place] == steps_taken, step, state[place])
        grad = [size.astype(leaf.dtype) * leaf for leaf in _noise(params, number + 1)]
        point = Evaluation(step, params, jnp.ones((), loss_type), grad, [], [], [])
        updates, state = optimizer.update(None, point, state)
        return state, _summary(updates)

    probes = jnp.arange(len(_SIZES)), jnp.array(_SIZES), jnp.array(_SHARES, jnp.float32)
    return lax.scan(probe, optimizer.init(params), probes)[1]


def _projections(projection: Program[Leaves], params: Leaves) -> Array:
    def probe(inputs: tuple[Array, Array]) -> Array:
        number, size = inputs
        moves = _noise(params, number + 1)
        return _summary(
            projection([x + size.astype(x.dtype) * (1 + abs(x)) * move for x, move in zip(params, moves, strict=True)])
        )

    return lax.map(probe, (jnp.arange(len(_SIZES)), jnp.array(_SIZES)))


def _summary(leaves: Leaves) -> Array:
    products = ((leaf * weights).real.astype(float) for leaf, weights in zip(leaves, _noise(leaves, 0), strict=True))
    return jnp.stack([norm(leaves).astype(float), total(products)])


def _noise(like: Leaves, seed: Array | int) -> Leaves:
    """Numbers from -1 to 1 that depend only on their place among all entries, however those are packed."""
    leaves, first = [], 0
    for leaf in like:
        places = jnp.arange(leaf.size, dtype=jnp.uint32) + np.uint32(first % 2**32)
        bits = (places + jnp.uint32(seed) * np.uint32(0x632BE5AB) + 1) * np.uint32(0x9E3779B1)
        bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)
        leaves.append(((bits >> 8).astype(jnp.float32) / 2**23 - 1).astype(leaf.dtype).reshape(leaf.shape))
        first += leaf.size
    return leaves
