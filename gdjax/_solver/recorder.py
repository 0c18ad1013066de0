"""A `Record` whose metrics have been traced, and the rows that it makes."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from gdjax._inputs.data import Stream
from gdjax._solver.history import History, unknown
from gdjax._solver.loss import Loss
from gdjax._solver.objective import Place
from gdjax._solver.whole_data import WholeData
from gdjax._tracing.norms import all_finite
from gdjax._tracing.trees import Leaves, node, static
from gdjax._tracing.types import ArrayTree

Logs = dict[str, Array]


@node
class Metrics:
    """The user's function has the form of a loss with no gradient, whose `aux` is the metrics."""

    function: Loss
    batches: list[Stream]
    whole_data: WholeData | None  # Present with batches.

    @property
    def outputs(self) -> Leaves:
        if self.whole_data is None:
            return self.function.outputs[1][0]
        return self.whole_data.aux_shapes(self.function, self.batches)

    def __call__(self, params: Leaves, model_state: Leaves, is_wanted: Array | None = None) -> Leaves:
        if self.function.program.calls_host:
            # Code on the host knows neither of lanes nor of NaN, so it gets one finite point at a time.
            is_wanted = all_finite(params) & (True if is_wanted is None else is_wanted)
            return sequential_vmap(Metrics._if_wanted)(self, params, model_state, is_wanted)
        if is_wanted is None:
            return self._measure(params, model_state)
        return self._if_wanted(params, model_state, is_wanted)

    def _if_wanted(self, params: Leaves, model_state: Leaves, is_wanted: Array) -> Leaves:
        return lax.cond(is_wanted, lambda: self._measure(params, model_state), lambda: unknown(self.outputs))

    def _measure(self, params: Leaves, model_state: Leaves) -> Leaves:
        if self.whole_data is None:
            return list(map(jnp.asarray, self.function(params, model_state, [])[0][1][0]))
        return self.whole_data(self.function, params, model_state, self.batches, jnp.int32(0))[1]


@node
class Recorder:
    metrics: Metrics | None
    every: int = static()
    metrics_every: int = static()
    params: bool = static()
    whole_data: bool = static()
    monitor: tuple[int, int] | None = static()  # The place among the metrics, and the sign that makes lower better.

    def row(self, place: Place, loss: Array, grad_norm: Array, logs: Logs, wants_metrics: Array | bool) -> History:
        params, model_state, step = place
        if self.metrics is None or wants_metrics is False:
            metrics = None if self.metrics is None else unknown(self.metrics.outputs)
        else:
            metrics = self.metrics(params, model_state, None if isinstance(wants_metrics, bool) else wants_metrics)
        return History(step, loss, grad_norm, params if self.params else None, metrics, logs or None)

    def period(self, has_quick_rows: bool) -> int:
        """The steps between two rows that need a sync."""
        return self.metrics_every if has_quick_rows else self.every

    def has_metrics_at(self, step: Array) -> Array:
        return step % self.metrics_every == 0

    def score(self, metrics: ArrayTree | None) -> Array:
        """The monitored metric, signed so that lower is better. NaN is the worst."""
        assert self.monitor is not None
        score = self.monitor[1] * jax.tree.leaves(metrics)[self.monitor[0]].astype(float).reshape(())
        return jnp.where(jnp.isnan(score), jnp.inf, score)
