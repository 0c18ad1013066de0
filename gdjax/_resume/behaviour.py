"""Whether a call behaves as a saved one did, where no hash proves that the two are the same."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._results import ragged
from gdjax._results.outcome import Columns
from gdjax._results.pieces import CallRecord
from gdjax._solver.problem import Problem
from gdjax._solver.report import Report
from gdjax._solver.run import Fields
from gdjax._solver.status import HAS_FAILED
from gdjax._tracing import jaxprs
from gdjax._tracing.trees import is_array

_TF32 = 1e-3  # The rounding of a GPU's quick products.
_GRADIENTS = 0.05  # At a kink, one rounding changes a gradient by a whole term. So only gross changes count.


def tolerance(problem: Problem, calls: list[CallRecord]) -> float:
    """How far two evaluations of one function may differ: half the loss's digits, or twice its coarsest rounding."""
    equations = jaxprs.equations(problem.objective.loss.program.code.jaxpr)
    types = {getattr(var.aval, "dtype", None) for eqn in equations for var in eqn.outvars}
    roundings = [float(jnp.finfo(dtype).eps) for dtype in types if dtype and jnp.issubdtype(dtype, jnp.inexact)]
    own = float(jnp.finfo(problem.objective.loss.outputs[0].dtype).eps)
    has_accelerator = any(str(call.get("libraries")).endswith(("gpu", "tpu")) for call in calls)
    return max(own**0.5, 2 * max(roundings, default=0), 10 * _TF32 * has_accelerator)


def start_differs(saved: Fields, fresh: Fields, first_steps: np.ndarray, has_batches: bool, rtol: float) -> bool:
    """On batches, a run learns the loss at its start only from its first step."""

    def differs(name: str, rtol: float) -> np.ndarray:
        return ~np.isclose(saved[name][0].astype(float), fresh[name][0].astype(float), rtol, 0, equal_nan=True)

    is_other, has_moved = differs("start_loss", rtol), saved["step"][0] > first_steps
    if has_batches:
        return bool(np.any(is_other & has_moved & (fresh["step"][0] > first_steps)))
    # A start that was the answer has a gradient that is all rounding.
    return bool(np.any(is_other | (has_moved & differs("start_grad_norm", _GRADIENTS))))


class Differences(NamedTuple):
    """The runs in which each argument behaves in another way."""

    fun: np.ndarray
    record: np.ndarray


def at_answer(earlier: Columns, report: Report, rtol: float) -> Differences:
    """Set `report` against what the saved call said of the same points."""

    def flat(values: object) -> np.ndarray:
        return np.asarray(values).astype(float).reshape(earlier.cause.size, -1)

    loss, slope, start = flat(earlier.loss), flat(earlier.grad_norm), np.abs(flat(earlier.evidence.start_loss))
    size = np.sqrt(sum(np.sum(flat(np.abs(leaf)) ** 2, axis=1, keepdims=True) for leaf in report.params))
    with np.errstate(all="ignore"):  # Runs that failed hold NaN and inf.
        # Near an exact fit, the loss is all rounding of the parameters and of its own terms.
        rounding = rtol * (np.abs(loss) + slope * size) + rtol**1.8 * start
        fun = np.abs(flat(report.loss) - loss) > rounding
        fun |= np.abs(flat(report.grad_norm) - slope) > _GRADIENTS * (slope + (np.abs(loss) + start) / size)
        record = np.zeros_like(fun)
        for then, now in _metrics(earlier, report):
            record |= np.any(np.abs(flat(now) - flat(then)) > _metric_rounding(flat(then), rounding), 1, keepdims=True)
    is_known = ~HAS_FAILED[earlier.cause] & (earlier.steps == report.steps)
    return Differences(fun[:, 0] & is_known, record[:, 0] & is_known)


def _metrics(earlier: Columns, report: Report) -> list[tuple[jax.Array, jax.Array]]:
    if isinstance(earlier.metrics, ragged.Ragged):
        return []
    pairs = zip(filter(is_array, jax.tree.leaves(earlier.metrics)), jax.tree.leaves(report.metrics), strict=False)
    return [(then, now) for then, now in pairs if then.size == now.size and not jnp.iscomplexobj(now)]


def _metric_rounding(values: np.ndarray, of_loss: np.ndarray) -> np.ndarray:
    """A metric may count rows, and then one rounding can change it by a whole row."""
    return 0.02 * np.abs(values).max(axis=1, keepdims=True, initial=0) + of_loss
