"""The optimizer's state, as a checkpoint holds it."""

import json
import math
from typing import NamedTuple

import numpy as np

from gdjax._results import ragged
from gdjax._results.pieces import Checkpoint, Piece


class Place(NamedTuple):
    """Where an array lies among the packs of a state."""

    pack: int
    offset: int
    shape: tuple[int, ...]


def by_name(piece: Piece) -> dict[str, np.ndarray] | None:
    """Each array has a row for each run. It is None if the runs kept no state, or their file does not name it."""
    if "optimizer" not in piece["state"] or "places" not in piece["call"]:
        return None
    packs, found = [pack.reshape(len(pack), -1) for pack in piece["state"]["optimizer"]], {}
    for name, (pack, offset, shape) in json.loads(str(piece["call"]["places"])).items():
        found[name] = packs[pack][:, offset : offset + math.prod(shape)].reshape(len(piece["runs"]), *shape)
    return found


def of_runs(checkpoint: Checkpoint | None, shape: tuple[int, ...]) -> object:
    """The state with `shape` in front of each array. Without its structure, as from a file, it is a dict by name."""
    if checkpoint is None or any(by_name(piece) is None for piece in checkpoint["pieces"]):
        return None
    pieces = checkpoint["pieces"]
    trees = [_tree(piece) for piece in pieces]
    if not all(ragged.are_alike(trees[0], tree) for tree in trees):
        raise ValueError("These runs' optimizers have different states: select the runs of one optimizer first.")
    order = np.argsort(np.concatenate([piece["runs"] for piece in pieces]))
    if len(order) < math.prod(shape):
        return None
    return ragged.pick(ragged.concatenate(trees), order.reshape(shape)[()])


def _tree(piece: Piece) -> object:
    named, structure = by_name(piece) or {}, piece.get("opt_structure")
    if structure is None:
        return {name: array for name, array in named.items() if not name.startswith("trained")}
    return structure.fill(named.values())
