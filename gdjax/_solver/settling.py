"""Solvers that ask for a review when a run seems to have settled, though its rule has seen no sign of that."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdjax._solver.reviews import Reviewed
from gdjax._solver.run import Layer, State
from gdjax._solver.solver import Seen, Wrapper
from gdjax._tracing.norms import norm, norm_within
from gdjax._tracing.trees import Leaves, as_real_vector, node, select
from gdjax._verdict.newton import MOST_DENSE

_SLOW = 1e-3  # An epoch that covers this share of the fastest epoch's distance is a sign of convergence.
_SLOW_BY_SCHEDULE = 1e-5  # A decaying rate slows any run, and the review of a large model costs many epochs.
_WATCHED = 256  # The speed is that of so many entries of each array, at even distances.


class _Level(NamedTuple):
    sync_loss: Array  # The loss at the last milestone.


@node
class WhenLevel(Wrapper[_Level]):
    """The loss is as it was at the last milestone, or has stopped falling where the gradient is small."""

    inner: Reviewed

    def start(self, state: State) -> _Level:
        return _Level(state.run.start_loss)

    def see(self, state: Layer[_Level], seen: Seen) -> Layer[_Level]:
        if seen.is_milestone is None:
            return state
        point, earlier = state.run.point, state.memory.sync_loss
        rounding = 4 * float(jnp.finfo(point.loss.dtype).eps) * jnp.abs(point.loss)
        is_small = norm_within(self.problem.view(point).grad, state.run.start_grad_norm / 100)
        is_level = (earlier <= point.loss) & (is_small | (point.loss <= earlier + rounding))
        asked = Layer(self.inner.ask_if(state.inner, is_level), _Level(point.loss))
        return select(seen.is_milestone & state.running, asked, state)


class _Speed(NamedTuple):
    watched: Array  # Some of the parameters, at the last milestone.
    top_speed: Array  # The longest way that they have gone between two milestones.


@node
class WhenSlow(Wrapper[_Speed]):
    """On batches, the parameters have hardly moved since the last milestone."""

    inner: Reviewed

    def start(self, state: State) -> _Speed:
        watched = _watched(state.run.point.params)
        return _Speed(watched, jnp.zeros((), watched.dtype))

    def see(self, state: Layer[_Speed], seen: Seen) -> Layer[_Speed]:
        if seen.is_milestone is None:
            return state
        params, watched = state.run.point.params, _watched(state.run.point.params)
        speed = norm(watched - state.memory.watched, ord=1)
        top_speed = jnp.fmax(speed, state.memory.top_speed)
        is_slowed = self.problem.optimizer.traits.has_schedule and sum(x.size for x in params) > MOST_DENSE
        is_slow = speed <= (_SLOW_BY_SCHEDULE if is_slowed else _SLOW) * top_speed
        asked = replace(state, inner=self.inner.ask_if(state.inner, is_slow), memory=_Speed(watched, top_speed))
        return select(seen.is_milestone & state.running, asked, state)


def _watched(params: Leaves) -> Array:
    """An odd stride does not fall in with the columns of a matrix, whose length is mostly a power of two."""
    return as_real_vector([lax.slice(x.ravel(), (0,), (x.size,), (x.size // _WATCHED | 1,)) for x in params])[0]
