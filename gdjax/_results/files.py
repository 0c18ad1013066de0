"""What a file holds, under keys that never change. `docs/files.md` describes them."""

import os
from typing import TypedDict, cast

import jax
import numpy as np

from gdjax._inputs.axes import Settings
from gdjax._results import format_1, format_2, pieces, ragged, storage
from gdjax._results.curves import Curves
from gdjax._results.outcome import Columns, Goal, Outcome, Row, Searched, Table
from gdjax._results.pieces import Checkpoint
from gdjax._results.ragged import Ragged
from gdjax._solver.evidence import Evidence
from gdjax._solver.history import History, Log
from gdjax._tracing.types import ArrayTree


class _Content(TypedDict):
    """Beside these, a file has each of the `Columns`. Only a sweep's has `axes` and the keys after it."""

    rules: tuple[str, ...]
    maximized: bool
    monitor: str | None
    searched: tuple[Searched, ...]
    evidence: dict[str, jax.Array]
    history: dict[str, object] | None
    checkpoint: Checkpoint | None
    ragged: list[str]
    setting: dict[str, ArrayTree]
    index: tuple[int, ...]
    shown: tuple[tuple[str, int], ...]
    axes: dict[str, np.ndarray]
    settings: Settings
    places: dict[str, np.ndarray] | None
    roles: tuple[tuple[str, str], ...]
    run_numbers: np.ndarray


def save(outcome: Outcome, path: str | os.PathLike[str]) -> None:
    """Write one `.npz` file, atomically. `gdjax.load` reads it, and the result can be resumed."""
    columns = outcome.columns._asdict()
    uneven = {name: vars(ragged.trimmed(column)) for name, column in columns.items() if isinstance(column, Ragged)}
    content = outcome.goal._asdict() | columns | uneven
    content |= {
        "searched": tuple(map(tuple, outcome.goal.searched)),
        "ragged": list(uneven),
        "evidence": outcome.evidence.by_name(),
        "history": outcome.curves and _history_to_save(outcome.curves),
        "checkpoint": outcome.checkpoint and pieces.computed(outcome.checkpoint),
    }
    if isinstance(outcome, Table):
        content |= {"axes": outcome.axes, "settings": outcome.settings, "places": outcome.places}
        content |= {"roles": outcome.roles, "run_numbers": outcome.lanes}
    elif isinstance(outcome, Row):
        content |= {"setting": outcome.setting, "index": outcome.index, "shown": outcome.shown}
    storage.write(path, content)


def load(path: str | os.PathLike[str]) -> Row | Table:
    version, found = storage.read(path)
    if version == 1:
        found = format_1.migrate(found)
    if version <= 2:
        found = format_2.migrate(found)
    content = cast(_Content, found)
    for name in content["ragged"]:
        found[name] = Ragged(**cast(dict[str, np.ndarray], found[name]))  # type: ignore[arg-type]
    goal = Goal(
        content["rules"],
        content["maximized"],
        content["monitor"],
        tuple(map(Searched._make, content.get("searched", ()))),
    )
    columns = Columns._make(found[name] for name in Columns._fields)
    columns = columns._replace(evidence=Evidence.of(content["evidence"], len(goal.rules)))
    curves, checkpoint = _saved_history(content["history"]), content["checkpoint"]
    if "axes" not in content:
        return Row(goal, columns, curves, checkpoint, content["setting"], content["index"], content["shown"])
    design = content["axes"], content["settings"], content["places"], content["roles"], content["run_numbers"]
    return Table(goal, columns, curves, checkpoint, *design)


def _history_to_save(curves: Curves) -> dict[str, object]:
    if isinstance(curves, History):
        return {"rows": curves._asdict()}
    return {
        "logs": [{"rows": log.rows._asdict(), "run_numbers": log.lanes, "ends": log.ends._asdict()} for log in curves]
    }


def _saved_history(saved: dict[str, object] | None) -> Curves | None:
    def rows(table: object) -> History:
        return History._make(map(cast(dict[str, np.ndarray], table).get, History._fields))

    if saved is None or "rows" in saved:
        return None if saved is None else rows(saved["rows"])
    logs = cast(list[dict[str, np.ndarray]], saved["logs"])
    return [Log(log["run_numbers"], rows(log["rows"]), rows(log["ends"])) for log in logs]
