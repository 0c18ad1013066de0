"""What a file holds, under keys that never change. `docs/files.md` describes them."""

import os
from typing import cast

import numpy as np

from gdjax._descent.history import History, Log
from gdjax._results import format_1, format_2, pieces, storage
from gdjax._results.ragged import Ragged

# The file's key for each field of a result.
_KEYS = {
    "params": "params",
    "loss": "loss",
    "grad_norm": "grad_norm",
    "aux": "aux",
    "state": "state",
    "metrics": "metrics",
    "monitor": "monitor",
    "steps": "steps",
    "cause": "cause",
    "evidence": "evidence",
    "rules": "rules",
    "maximized": "maximized",
    "curves": "history",
    "checkpoint": "checkpoint",
    "setting": "setting",
    "index": "index",
    "axes": "axes",
    "roles": "roles",
    "settings": "settings",
    "places": "places",
    "shown": "shown",
    "lanes": "run_numbers",
}
_COLUMNS = ("step", "loss", "grad_norm", "params", "metrics")


def save(path: str | os.PathLike[str], fields: dict[str, object]) -> None:
    content = {_KEYS[name]: value for name, value in fields.items()}
    if isinstance(curves := content["history"], list):
        logs = [{"rows": _table(log.rows), "run_numbers": log.lanes, "ends": _table(log.ends)} for log in curves]
        content["history"] = {"logs": logs}
    elif isinstance(curves, History):
        content["history"] = {"rows": _table(curves)}
    content["checkpoint"] = content["checkpoint"] and pieces.computed(cast(pieces.Checkpoint, content["checkpoint"]))
    uneven = {key: vars(value) for key, value in content.items() if isinstance(value, Ragged)}
    storage.write(path, content | uneven | {"ragged": list(uneven)})


def load(path: str | os.PathLike[str]) -> dict[str, object]:
    """The fields of the result. Only a sweep has `axes`."""
    version, content = storage.read(path)
    if version == 1:
        content = format_1.migrate(content)
    if version <= 2:
        content = format_2.migrate(content)
    if isinstance(history := content["history"], dict):
        logs = [
            Log(log["run_numbers"], _history(log["rows"]), _history(log["ends"])) for log in history.get("logs", [])
        ]
        content["history"] = logs or _history(history["rows"])
    for key in cast(list[str], content["ragged"]):
        content[key] = Ragged(**cast(dict[str, np.ndarray], content[key]))  # type: ignore[arg-type]
    return {name: content[key] for name, key in _KEYS.items() if key in content}


def _table(rows: History) -> dict[str, object]:
    return dict(zip(_COLUMNS, (rows.step, rows.loss, rows.grad_norm, rows.params, rows.metrics), strict=True))


def _history(table: dict[str, object]) -> History:
    return History(*cast(History, [table[key] for key in _COLUMNS]))
