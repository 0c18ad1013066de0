"""The migration from format 1, which held a result's fields and the kernel's state as release 0.1.0 had them."""

import itertools
import re
from collections.abc import Mapping
from typing import cast

import numpy as np

from gdjax._results.pieces import Checkpoint, Piece
from gdjax._solver.status import Cause

_Fields = dict[str, list[np.ndarray]]
_Settings = dict[str, np.ndarray]

_CHANGE_RULES = ("loss_delta", "param_delta", "no_improvement")
_COLUMNS = ("step", "loss", "grad_norm", "params", "metrics")


def migrate(fields: dict[str, object]) -> dict[str, object]:
    """The content in format 2."""
    renamed = {"curves": "history", "lanes": "run_numbers"}
    content: dict[str, object] = dict.fromkeys(("state", "metrics", "monitor")) | {"ragged": []}
    content |= {renamed.get(name, name): value for name, value in fields.items()}
    if axes := cast(dict[str, object], content.get("axes")):
        content |= {"settings": {name: {name: values} for name, values in axes.items()}, "places": None}
    else:
        content["shown"] = tuple(
            zip(cast(list[str], content["setting"]), cast(list[int], content["index"]), strict=True)
        )
    if isinstance(curves := content["history"], tuple):
        content["history"] = _history(curves)
    if isinstance(saved := content["checkpoint"], dict):
        change_rules = sum(name in _CHANGE_RULES for name in cast(tuple[str, ...], content["rules"]))
        pieces = []
        for old, settings, runs in zip(saved["states"], saved["settings"], _runs_by_optimizer(content), strict=True):
            state, call = _state(old, change_rules), _call(settings)
            if _is_self_tuning(state["optimizer"]):
                call.pop("optimizer constants", None)  # They were that rule's own, and some are gone.
            pieces.append(Piece(call=call, runs=runs, values={}, state=state, responses=None))
        content["checkpoint"] = Checkpoint(pieces=pieces, is_part=False)
    return content


def under_the_new_default(piece: Piece) -> Piece:
    """Let a call without `stop` resume what it saved under its old default. Runs that it ended get a review."""
    call, (cause,) = piece["call"], piece["state"]["cause"]
    if call.get("stop rules") != "grad_norm 2" or not np.array_equal(call["stop numbers"], [1e-5]):
        return piece
    cause = np.where(np.isin(cause, (Cause.RULE_CONVERGED, Cause.REPEAT)), np.int32(Cause.PENDING), cause)
    state = {name: arrays for name, arrays in piece["state"].items() if name != "stop"} | {"cause": [cause]}
    return piece | {"call": {key: value for key, value in call.items() if not key.startswith("stop")}, "state": state}


def _runs_by_optimizer(content: Mapping[str, object]) -> list[np.ndarray]:
    cause, roles = np.asarray(content["cause"]), dict(cast(list[tuple[str, str]], content.get("roles", ())))
    runs = np.arange(cause.size).reshape(cause.shape)
    for place, axis in enumerate(cast(list[str], content.get("axes", ()))):
        if roles[axis] == "optimizer":
            return list(map(np.ravel, np.moveaxis(runs, place, 0)))
    return [runs.ravel()]


def _history(curves: tuple[object, ...]) -> dict[str, object]:
    def table(rows: object) -> dict[str, object]:
        return dict(zip(_COLUMNS, cast(tuple[object, ...], rows), strict=True))

    if len(curves) == len(_COLUMNS):
        return {"rows": table(curves)}
    return {"logs": [{"run_numbers": curves[0], "rows": table(curves[1]), "ends": table(curves[2])}]}


def _state(old: _Fields, change_rules: int) -> _Fields:
    """The snapshot for finding cycles is left out, which delays a stall by one search at most."""
    count = len(old["previous"])

    def point(prefix: str, leaves: list[np.ndarray]) -> _Fields:
        step, params, loss = leaves[:1], leaves[1 : count + 1], leaves[count + 1 : count + 2]
        return {f"{prefix}step": step, f"{prefix}params": params, f"{prefix}loss": loss}

    _, start_grad_norm, first_loss = old["origin"]
    state = point("", old["here"]) | {
        "gradient": old["here"][count + 2 : 2 * count + 2],
        "aux": old["here"][2 * count + 2 :],
        "optimizer": _optimizer_state(old["memory"]),
        "stop": _stop_state(old["rule_state"], change_rules),
        "cause": old["cause"],
        "previous_params": old["previous"],
        "start_loss": [first_loss],
        "start_grad_norm": [start_grad_norm],
    }
    return state | point("best_", old["kept"]) | point("fallback_", old["kept"]) if old["kept"] else state


def _is_self_tuning(leaves: list[np.ndarray]) -> bool:
    return [leaf.ndim - 1 for leaf in leaves] == [1, 1, 2, 2, 1, 0, 0, 1, 0, 0, 0]


def _optimizer_state(leaves: list[np.ndarray]) -> list[np.ndarray]:
    """The rule with no rate kept a rate for each parameter, where it now keeps the root."""
    return [*leaves[:4], np.sqrt(leaves[4]), *leaves[5:]] if _is_self_tuning(leaves) else leaves


def _stop_state(leaves: list[np.ndarray], change_rules: int) -> list[np.ndarray]:
    """A change rule had two floats, its count of quiet steps, and four floats for a guard that is gone."""
    kinds = "".join(leaf.dtype.kind if leaf.ndim == 1 else "?" for leaf in leaves)
    matches = itertools.islice(re.finditer("ffi(ffff)", kinds), change_rules)
    gone = {index for match in matches for index in range(*match.span(1))}
    return [leaf for index, leaf in enumerate(leaves) if index not in gone]


def _call(settings: _Settings) -> dict[str, str | np.ndarray]:
    """What format 1 knew of the call. Any of its entries may be missing."""
    call: dict[str, str | np.ndarray] = {}
    for name, numbers in settings.items():
        if name == "keep_best or maximize":
            call |= {"keep_best": str(numbers[0] > 0), "maximize": str(numbers[1] < 0)}
        elif name in ("record", "the size of the minibatches"):
            call["record every" if name == "record" else "args epoch"] = str(int(numbers[0]))
        elif name == "the kind of stop":
            call["stop rules"] = numbers.astype(np.uint8).tobytes().decode()
        elif name == "stop":
            call["stop numbers"] = numbers
        elif name == "project":
            call["project given"] = str(numbers[0] > 0)
        elif name == "optimizer or learning_rate" and numbers[0]:  # This marked plain descent at fixed rates.
            call["learning_rate numbers"] = settings["learning_rate or hyperparams"]
        elif " of jax " in name:
            key = "project constants" if name.startswith("project") else "optimizer constants"
            call[key] = np.unique(numbers)
    return call
