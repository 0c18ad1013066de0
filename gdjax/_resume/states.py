"""The state of runs under the names that the file format gives its parts, and the way back."""

import itertools
import math

import jax
import numpy as np

from gdjax._descent.run import Iterate, Run

Fields = dict[str, list[np.ndarray]]

_BLAMED = {
    "params": "x0",
    "model_state": "state",
    "aux": "aux",
    "optimizer": "optimizer",
    "stop": "stop",
    "record": "record",
}


def fields_of(run: Run) -> Fields:
    """The run's leaves in their order, grouped under the file's names. The names must never change."""
    (point, opt_state, stop_state, cause), epochs, reviews = run.state, run.epochs, run.reviews

    def iterate(prefix: str, kept: Iterate | None) -> dict[str, object]:
        names = (f"{prefix}_{name}" for name in ("step", "params", "loss", "model_state"))
        return dict(zip(names, kept, strict=True)) if kept else {}

    parts = {
        "step": point.step,
        "params": point.params,
        "loss": point.loss,
        "gradient": point.grad,
        "aux": point.aux,
        "model_state": point.model_state,
        "next_model_state": point.next_state,
        "optimizer": opt_state,
        "stop": stop_state,
        "cause": cause,
        "previous_params": run.previous,
        "previous_model_state": run.previous_state,
        "start_loss": run.initial_loss,
        "start_grad_norm": run.initial_grad_norm,
        **iterate("best", run.best),
        "best_score": run.best_score,
        "cycle": run.cycle_snapshot,
        **iterate("fallback", epochs.fallback if epochs else None),
        "top_speed": epochs and epochs.top_speed,
        "row_means": epochs and epochs.row,
        "review_shape": reviews and reviews.shape,
        "review_error": reviews and reviews.error,
        "review_gain": reviews and reviews.gain,
        "next_review": reviews and reviews.next_step,
        "sync_loss": reviews and reviews.loss,
    }
    return {name: jax.tree.leaves(part) for name, part in parts.items()}


def run_of(fields: Fields, like: Run) -> Run:
    return jax.tree.unflatten(jax.tree.structure(like), [leaf for part in fields.values() for leaf in part])


def shaped_like(model: list[np.ndarray], saved: list[np.ndarray], name: str) -> list[np.ndarray]:
    """Each run's numbers, in their order, in arrays like `model`'s. How a file divides them up does not matter."""

    def by_type(arrays: list[np.ndarray]) -> list[tuple[np.dtype, list[np.ndarray]]]:
        return [(dtype, list(run)) for dtype, run in itertools.groupby(arrays, lambda array: array.dtype)]

    def sizes(arrays: list[np.ndarray]) -> list[int]:
        return [math.prod(array.shape[1:]) for array in arrays]

    wanted, found = ([(dtype, sum(sizes(run))) for dtype, run in by_type(arrays)] for arrays in (model, saved))
    require(wanted == found, f"{_BLAMED.get(name, 'fun')} differs in shape or type")
    shaped = []
    for (_, likes), (_, arrays) in zip(by_type(model), by_type(saved), strict=True):
        numbers = np.hstack([array.reshape(len(array), -1) for array in arrays])
        parts = np.split(numbers, np.cumsum(sizes(likes))[:-1], axis=1)
        shaped += [part.reshape(len(part), *like.shape[1:]) for part, like in zip(parts, likes, strict=True)]
    return shaped


class Mismatch(Exception):
    """How the saved call differs from this one."""


def require(holds: bool | np.bool_, otherwise: str) -> None:
    if not holds:
        raise Mismatch(otherwise)
