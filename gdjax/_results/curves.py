"""The histories of many runs, in one log for each call that made some. Their runs are numbered on from log to log."""

from collections.abc import Iterator

import jax
import numpy as np

from gdjax._results import ragged
from gdjax._solver.history import History, Log, padding

Curves = History | list[Log]  # Under `jit`, and for one run, they are a padded `History`.


def numbered(logs: list[Log], lanes: np.ndarray) -> Iterator[tuple[Log, np.ndarray, np.ndarray]]:
    """Each log that holds some of `lanes`, which of them it does, and their numbers within it."""
    first = 0
    for log in logs:
        is_here = (lanes >= first) & (lanes < first + len(log.ends.step))
        if is_here.any():
            yield log, is_here, lanes[is_here] - first
        first += len(log.ends.step)


def history(logs: list[Log], lanes: np.ndarray) -> History:
    """The curves of `lanes`, padded to the longest. Parameters that differ in shape are left out."""
    found = list(numbered(logs, lanes))
    if len(found) == 1:
        return found[0][0].history(found[0][2].reshape(lanes.shape))
    parts = [log.history(numbers) for log, _, numbers in found]
    if not all(ragged.are_alike(found[0][0].ends.params, log.ends.params) for log, _, _ in found):
        parts = [part._replace(params=None) for part in parts]

    def column(*values: np.ndarray) -> np.ndarray:
        shape = *lanes.shape, max(part.shape[1] for part in values), *values[0].shape[2:]
        whole = np.full(shape, padding(np.result_type(*values)))
        for (_, is_here, _), part in zip(found, values, strict=True):
            whole[is_here, : part.shape[1]] = part
        return whole

    return jax.tree.map(column, *parts)


def as_logs(curves: Curves, ndim: int) -> list[Log]:
    """`ndim` is the number of axes that the runs of a padded history take."""
    if not isinstance(curves, History):
        return curves
    padded = ragged.flat(jax.device_get(curves), ndim)
    lanes, rows = np.nonzero(padded.step >= 0)
    last = np.arange(len(padded.step)), np.bincount(lanes) - 1
    return [Log(lanes, ragged.pick(padded, (lanes, rows)), ragged.pick(padded, last))]


def ends(curves: Curves, lanes: np.ndarray) -> History:
    """The last row of each of `lanes`, without its parameters."""
    logs = as_logs(curves, lanes.ndim)
    numbers = lanes if isinstance(curves, list) else np.arange(lanes.size).reshape(lanes.shape)
    return ragged.pick(ragged.concatenate([log.ends._replace(params=None) for log in logs]), numbers)
