"""Whether the records of two calls differ, for `resume`, for `concat` and between processes."""

from collections.abc import Collection
from typing import TypedDict, cast

import numpy as np

from gdjax._build.job import Job
from gdjax._build.pruning import Halving
from gdjax._engine.machine import Machine
from gdjax._inputs import digest
from gdjax._results.outcome import Outcome
from gdjax._results.pieces import CallRecord, Piece, Values
from gdjax._resume import call_record, wiring

# These say how to compare, or have checks of their own.
_NOT_COMPARED = "libraries", "swept", "proof", "prune", "items", "places"
_PROBED = "optimizer", "project"
_ROUNDING = 1e-5
# Libraries write such numbers into the programs that they trace, and a new version may write others.
_COMMON = np.array([0, 0.5, -0.5, 1, -1, 2, np.inf, -np.inf])


def is_proven(saved: CallRecord, current: CallRecord) -> bool:
    return bool(current["proof"]) and saved.get("proof") == current["proof"]


def difference(saved: CallRecord, current: CallRecord, tried: Collection[str] | None = None) -> str | None:
    """The first argument that the records prove to differ.

    With `tried`, the caller goes on to try whether those arguments behave alike. Without it the records must decide
    alone, and are held to more.
    """
    is_upgraded, was_swept = saved.get("libraries") != current["libraries"], saved.get("swept", current["swept"])
    # Other libraries trace other programs, and a value that is no longer swept is written into the programs.
    is_resliced = was_swept != current["swept"]
    are_traced_alike = not (is_upgraded or is_resliced)

    def agrees(argument: str, kind: str, then: str | np.ndarray, now: str | np.ndarray) -> bool:
        if isinstance(then, str) or isinstance(now, str):
            counts = {
                "name": is_resliced,
                "operations": are_traced_alike,
                "graph": are_traced_alike and (tried is None or (argument in _PROBED and argument not in tried)),
            }
            return then == now or not counts.get(kind, True)
        if kind == "columns" and tried is not None:
            return True
        if kind in ("captured", "columns"):
            return digest.agree(then, now) if len(then) == len(now) else not are_traced_alike
        if kind == "floats" and saved[f"{argument} graph"] != current[f"{argument} graph"]:
            return True
        if kind == "constants" and not are_traced_alike:
            lost_schedules = is_resliced and argument == "optimizer" and "schedule" in was_swept
            return lost_schedules or (is_upgraded and argument in (tried or ())) or _remain(then, now)
        return then.shape == now.shape and np.allclose(then, now, rtol=_ROUNDING, atol=0, equal_nan=True)

    for key in current:
        argument, kind = key.split()[0], key.split()[-1]
        if key in saved and key not in _NOT_COMPARED and not agrees(argument, kind, saved[key], current[key]):
            return argument
    return None


def difference_in_values(saved: Values, current: Values) -> str | None:
    for name, now in current.items():
        if name in saved and not (len(saved[name]) == len(now) and all(map(digest.agree, saved[name], now))):
            return name
    return None


def items_differ(saved: CallRecord, first_digests: list[np.ndarray] | np.ndarray, used: int) -> bool:
    """Whether a stream begins with other items than it did, of the `used` ones that both calls have read."""
    pairs = zip(saved.get("items", ())[:used], first_digests, strict=False)
    return not all(np.shape(then) == now.shape and digest.agree(np.asarray(then), now) for then, now in pairs)


def between_calls(first: Piece, second: Piece, but_optimizers: bool) -> str | None:
    """The first argument in which two calls differ, other than by the values that they swept."""
    if not (first["values"] and second["values"]):
        return None

    def shared(piece: Piece) -> Values:
        return {name: [leaf for leaf in leaves if leaf.ndim == 1] for name, leaves in piece["values"].items()}

    def record(piece: Piece) -> CallRecord:
        return {key: x for key, x in piece["call"].items() if not (but_optimizers and key.startswith("optimizer"))}

    items = np.asarray(second["call"].get("items", ()))
    has_other_items = not first["values"].get("stream") and items_differ(first["call"], items, len(items))
    stream = "the items of the stream" if has_other_items else None
    return difference_in_values(shared(first), shared(second)) or difference(record(first), record(second)) or stream


def check_peers(machine: Machine, job: Job, prune: Halving | None, earlier: Outcome | None) -> None:
    """Refuse a sweep whose processes were given different calls, which would mix their problems in one result."""
    if machine.peers.count == 1:
        return
    more: CallRecord = {
        "axes": wiring.hashed(job.grid.sizes),
        "max_steps": str(job.max_steps),
        "prune given": repr(prune),
        "resume or checkpoint": wiring.hashed(earlier and np.asarray(earlier.steps).tobytes()),
    }
    calls = [more | record for record in call_record.describe(job, machine.platform)]
    mine = {"calls": calls, "values": call_record.values(job)(np.arange(job.grid.size))}
    first, *others = cast(list[_Claim], machine.peers.plain("call", mine))
    for rank, other in enumerate(others, 1):
        found = difference_in_values(first["values"], other["values"]), *map(difference, first["calls"], other["calls"])
        for argument in filter(None, found):
            raise ValueError(f"{argument} differs between processes 0 and {rank}: make the same call in all.")


class _Claim(TypedDict):
    calls: list[CallRecord]
    values: Values


def _remain(then: np.ndarray, now: np.ndarray) -> bool:
    """Whether the user's own numbers are still among the sorted ones `now`."""
    then, now = then[~np.isin(then, _COMMON) & ~np.isnan(then)], np.append(now[~np.isnan(now)], np.inf)
    return np.allclose(then, now[np.searchsorted(now, then - _ROUNDING * np.abs(then))], rtol=_ROUNDING, atol=0)
