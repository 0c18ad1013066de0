"""From `record` and `monitor` to a recorder."""

from collections.abc import Callable

import jax.numpy as jnp

from gdjax._build.trace_objective import as_tuple, example_draw, take_args
from gdjax._inputs.data import Minibatches
from gdjax._inputs.layout import Layout
from gdjax._solver.criteria import EarlyStopping, NoImprovement
from gdjax._solver.history import Record, find_metric
from gdjax._solver.loss import Loss, Value
from gdjax._solver.objective import Objective
from gdjax._solver.recorder import Metrics, Recorder
from gdjax._solver.rules import Pair, Rule
from gdjax._solver.whole_data import plan_pass
from gdjax._tracing.norms import all_finite
from gdjax._tracing.program import trace
from gdjax._tracing.trees import Leaves, Structure, is_numeric, split
from gdjax._tracing.types import ArrayTree


def trace_record(
    record: Record | None, monitor: str | None, objective: Objective, params: Leaves, layout: Layout
) -> tuple[Recorder | None, Structure[ArrayTree] | None]:
    """The recorder, and the structure of its metrics."""
    if monitor is not None and (record is None or record.metrics is None):
        raise TypeError("monitor names a metric, so it needs record=gdjax.Record(metrics=...), which returns a dict.")
    if record is None:
        return None, None
    stride = record.metrics_every if record.metrics and record.metrics_every else record.every
    settings = record.every, stride, bool(record.params), _has_whole_rows(record, objective)
    if record.metrics is None:
        return Recorder(None, *settings, None), None
    metrics, structure = _trace_metrics(record.metrics, as_tuple(record.args), params, objective.initial_state, layout)
    if monitor is None:
        return Recorder(metrics, *settings, None), structure
    places = structure.fill(range(len(metrics.outputs)))
    place, sign = find_metric("monitor", monitor, places, lambda place: metrics.outputs[place].size == 1)
    return Recorder(metrics, *settings, (int(place), sign)), structure


def _trace_metrics(
    function: Callable[..., ArrayTree], args: tuple[object, ...], params: Leaves, state: Leaves, layout: Layout
) -> tuple[Metrics, Structure[ArrayTree]]:
    inputs, streams, unpack = take_args(args, layout)
    sizes = [stream.size for stream in streams if isinstance(stream, Minibatches)]
    if len(sizes) < len(streams):
        raise TypeError("record: args may hold data and gdjax.minibatches, but not gdjax.keys. Give it one key.")
    structures: list[Structure[ArrayTree]] = []

    def measure(inputs: Leaves, params: Leaves, state: Leaves, draws: list[ArrayTree]) -> Value:
        leaves, structure = split(function(*unpack(inputs, params, state, draws)), is_numeric)
        structures.append(structure)
        # In place of a loss, a pass over the batches gets a number that is finite if all the metrics are.
        floats = [leaf for leaf in leaves if streams and jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)]
        return jnp.where(all_finite(floats), 0.0, jnp.nan) if floats else jnp.zeros(()), (leaves, [])

    def trace_rows(sizes: list[int]) -> Loss:
        rows = iter(sizes)
        return Loss(trace("metrics", measure, inputs, params, state, [example_draw(x, rows) for x in streams]), "none")

    traced = trace_rows(sizes)
    return Metrics(traced, streams, plan_pass(traced, streams, trace_rows) if sizes else None), structures[0]


def _has_whole_rows(record: Record, objective: Objective) -> bool:
    """Rows that are an epoch or more apart cost no more in passes over the data than the steps between them do."""
    if objective.whole_data is None:
        return objective.window is None
    return record.every >= objective.epoch if record.whole_data is None else bool(record.whole_data)


def by_metric(rule: Rule) -> Rule:
    """`rule` with `no_improvement` going by the monitored metric."""
    if isinstance(rule, Pair):
        return Pair(by_metric(rule.first), by_metric(rule.second), rule.needs_both)
    return EarlyStopping(rule.tol, rule.patience) if isinstance(rule, NoImprovement) else rule
