"""From `record` and `monitor` to a recorder."""

from chex import ArrayTree

from gdjax._descent.criteria import EarlyStopping, NoImprovement
from gdjax._descent.history import Record, Recorder, find_metric
from gdjax._descent.objective import Objective
from gdjax._descent.rules import Pair, Rule
from gdjax._descent.trace_objective import as_tuple, take_args
from gdjax._inputs.axes import Grid
from gdjax._inputs.layout import Layout
from gdjax._tracing.program import trace
from gdjax._tracing.trees import Leaves, Structure, is_numeric, split


def trace_record(
    record: bool | Record | None, monitor: str | None, objective: Objective, params: Leaves, layout: Layout, grid: Grid
) -> tuple[Recorder | None, Structure[ArrayTree] | None]:
    """The recorder, and the structure of its metrics."""
    wanted = record if isinstance(record, Record) else Record()
    if monitor is not None and wanted.metrics is None:
        raise TypeError("monitor names a metric, so it needs record=gdjax.Record(metrics=...), which returns a dict.")
    if not record:
        return None, None
    settings = wanted.every, bool(wanted.params), _has_whole_rows(wanted, objective)
    if (metrics := wanted.metrics) is None:
        return Recorder(None, *settings, None), None
    inputs, streams, unpack = take_args(grid.mark(as_tuple(wanted.args), "record.args"), layout)
    if streams:
        raise TypeError("record: args must hold plain data, not gdjax.minibatches or gdjax.keys.")
    structures: list[Structure[ArrayTree]] = []

    def measure(inputs: Leaves, params: Leaves, state: Leaves) -> Leaves:
        leaves, structure = split(metrics(*unpack(inputs, params, state, [])), is_numeric)
        structures.append(structure)
        return leaves

    program = trace("metrics", measure, inputs, params, objective.initial_state)
    if monitor is None:
        return Recorder(program, *settings, None), structures[0]
    places = structures[0].fill(range(len(program.outputs)))
    place, sign = find_metric("monitor", monitor, places, lambda place: program.outputs[place].size == 1)
    return Recorder(program, *settings, (int(place), sign)), structures[0]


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
