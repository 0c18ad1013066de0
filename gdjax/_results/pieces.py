"""What a result keeps for `resume`: pieces, each with runs of one call and optimizer. See `docs/files.md`."""

from typing import NotRequired, TypedDict

import jax
import numpy as np

from gdjax._results import ragged
from gdjax._solver.response import Responses
from gdjax._tracing.trees import Structure

CallRecord = dict[str, str | np.ndarray]
Values = dict[str, list[np.ndarray]]  # For each argument, a digest of each leaf; of a swept one, a row for each run.


class Piece(TypedDict):
    call: CallRecord
    runs: np.ndarray  # The flat index of the run in each row.
    values: Values
    state: dict[str, list[np.ndarray]]  # Runs that did not keep their parameters have only `step` and `cause`.
    responses: Responses | np.ndarray | None  # Formats 1 and 2 have none.
    opt_structure: NotRequired[Structure[object]]  # optax's tree for the optimizer's state. A file cannot hold it.


class Checkpoint(TypedDict):
    pieces: list[Piece]
    is_part: bool  # Whether the runs were picked from a larger sweep.


def take(checkpoint: Checkpoint | None, chosen: np.ndarray, count: int) -> Checkpoint | None:
    """The checkpoint of the `chosen` ones of `count` runs, which are numbered in that order."""
    if checkpoint is None or not all(piece["values"] for piece in checkpoint["pieces"]):
        return None  # Format 1 does not say what each run was given.

    def part(piece: Piece) -> Piece:
        order = np.searchsorted(piece["runs"], chosen).clip(max=len(piece["runs"]) - 1)
        runs = np.flatnonzero(piece["runs"][order] == chosen)
        return rows_of(piece, order[runs]) | {"runs": runs}

    pieces = [found for found in map(part, checkpoint["pieces"]) if len(found["runs"])]
    return Checkpoint(pieces=pieces, is_part=checkpoint["is_part"] or len(chosen) < count)


def rows_of(piece: Piece, rows: np.ndarray) -> Piece:
    values = jax.tree.map(lambda leaf: leaf[rows] if leaf.ndim > 1 else leaf, piece["values"])
    state, responses = ragged.pick(piece["state"], rows), piece["responses"]
    responses = None if responses is None else responses[rows]
    return piece | {"runs": piece["runs"][rows], "values": values, "state": state, "responses": responses}


def computed(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with nothing but plain data."""
    pieces = [piece.copy() for piece in checkpoint["pieces"]]
    for piece in pieces:
        piece["responses"] = None if piece["responses"] is None else np.asarray(piece["responses"])
        piece.pop("opt_structure", None)
    return Checkpoint(pieces=pieces, is_part=checkpoint["is_part"])


def join(checkpoints: list[Checkpoint | None], sizes: list[int]) -> Checkpoint | None:
    pieces = []
    for checkpoint, first in zip(checkpoints, np.cumsum([0, *sizes]), strict=False):
        if checkpoint is None:
            return None
        pieces += [piece | {"runs": piece["runs"] + first} for piece in checkpoint["pieces"]]
    return Checkpoint(pieces=pieces, is_part=False)
