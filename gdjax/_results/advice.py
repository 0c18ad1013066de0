"""What to try after a run that did not converge. Each piece of advice rests on the run's evidence."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._results.outcome import Row
from gdjax._solver.status import Cause
from gdjax._tracing.trees import is_array, is_key
from gdjax._tracing.types import AnyArray
from gdjax._verdict.finding import Shape
from gdjax._verdict.newton import MOST_DENSE

_FAR_WORSE = "The loss ended far worse than it began: the learning rate is too large, so try a smaller one."
_SPENT = "The schedule's rate is too small here to move the parameters, so more steps help only with a longer schedule."
_RUNAWAY = "Bound or penalise that parameter, or try another start."
_ROUNDED_AWAY = "The updates are too small for {}, which rounds them away: keep the parameters in float32."
_DECAY = (
    "The optimizer's weight decay holds the parameters away from the minimum of fun. "
    "To have the penalty judged too, add it to fun instead."
)


def was_trained(result: Row) -> bool:
    """Whether the run is that of a model, which its user trains for a number of steps and not to a minimum."""
    is_large = result.params is None or sum(leaf.size for leaf in _floats(result)) > MOST_DENSE
    has_batches = result.evidence.batches is not None
    return result.cause == Cause.BUDGET and (is_large or has_batches) and not result.evidence.searches


def on_budget(result: Row) -> str:
    evidence = result.evidence
    if _rise(result, evidence.start_loss) > 1:
        return _FAR_WORSE
    if _is_rounded_away(result):
        return _ROUNDED_AWAY.format(_precision(result).dtype)
    if not result.goal.rules or was_trained(result):
        return ""
    if evidence.shape == Shape.RUNAWAY:
        return _RUNAWAY
    if evidence.searches:
        return "Raise max_steps and pass resume=result."
    if evidence.is_spent:
        return _SPENT
    has_settled = evidence.shape or _rise(result, evidence.previous_loss) == 0  # Only such a run gets a review.
    if evidence.decays and has_settled:
        return _DECAY
    if evidence.batches is None and _rise(result, evidence.start_loss) > 0:  # A first batch may have been an easy one.
        return "The loss ended worse than it began: try a smaller learning rate."
    if evidence.is_noisy and not evidence.has_schedule:
        return "Only a decaying rate gets below the noise."
    if evidence.is_noisy:
        return ""
    if _rise(result, evidence.previous_loss) > 16 * _precision(result).eps:
        return "The last step made the loss worse: a smaller or decaying learning rate may let the run settle."
    if evidence.stride == 0 and result.steps:
        return "The last step did not move the parameters: the learning rate may be too small."
    return "Raise max_steps and pass resume=result, or try another learning rate."


def on_stall(result: Row) -> str:
    evidence, info = result.evidence, _precision(result)
    shape, stride = Shape(int(evidence.shape or 0)), math.nan if evidence.stride is None else float(evidence.stride)
    slope, loss, eps = float(result.grad_norm), abs(float(evidence.last_loss)), float(info.eps)
    size = math.hypot(*(np.linalg.norm(np.abs(leaf).astype(float)) for leaf in _floats(result)))
    wider = "" if info.bits == 64 else ", or use float64, with jax_enable_x64 set at the program's start"
    changes = [float(x.measure) for x in evidence.readings if x.fired and x.measure is not None]
    is_moving, promised = stride > max(1e-3, 16 * eps) * size, stride * slope  # A step's gain, to first order.
    if _rise(result, evidence.start_loss) > 1:
        return _FAR_WORSE
    if shape == Shape.RUNAWAY:
        return _RUNAWAY
    if slope == 0 or shape in (Shape.SADDLE, Shape.MAXIMUM, Shape.PLATEAU):
        return "Descent cannot get further from here: try another start."
    if loss > float(info.max) / 1e3:
        return "The loss has run to the end of its type's range: it is likely unbounded."
    if evidence.is_spent:
        return _SPENT
    if evidence.decays:
        return _DECAY
    if _is_rounded_away(result):
        return _ROUNDED_AWAY.format(info.dtype)
    if shape == Shape.UNRESOLVED:
        return f"Centre and scale the data, or drop parameters that nearly repeat others{wider}."
    if evidence.searches and not changes:
        tell = "" if shape else " The default rule, stop.at_minimum(), tells whether this is a minimum."
        return (
            f"The line search finds no way on, as at a kink, at the floor of {info.dtype}, or with a wrong grad.{tell}"
        )
    if changes and stride > 0 and promised < eps * loss:
        return f"The loss is too large for {info.dtype} to show its change: use the default rule{wider}."
    if stride > 0 and any(change > promised / 10 for change in changes):
        return "The run was still making progress: tighten the rule, or try a larger learning rate."
    if is_moving:
        return "Likely a two-cycle around a minimum or a kink, or noise: try a smaller learning rate."
    if math.isnan(stride):
        return "Likely noise, or an unsuitable learning rate."
    if shape:
        return f"The steps are too small for {info.dtype}: give a larger learning rate, or none{wider}."
    return (
        f"The steps are too small for {info.dtype}, either at its floor or far from the minimum. "
        "The default rule, stop.at_minimum(), tells which."
    )


def _is_rounded_away(result: Row) -> bool:
    is_still = result.evidence.stride == 0 and result.steps > 0 and result.grad_norm > 0
    has_other_cause = result.evidence.decays or result.evidence.has_schedule or result.evidence.searches
    return bool(is_still and not has_other_cause) and _precision(result).bits < 32


def _rise(result: Row, since: AnyArray | None) -> float:
    """How much worse the last loss is than an earlier one, relative to that."""
    last = float(result.evidence.last_loss)
    earlier = last if since is None else float(since)
    return result.sign * (last - earlier) / (abs(earlier) or 1)


def _floats(result: Row) -> list[np.ndarray]:
    arrays = [leaf for leaf in jax.tree.leaves(result.params) if is_array(leaf) and not is_key(leaf)]
    return [np.asarray(leaf) for leaf in arrays if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def _precision(result: Row) -> np.finfo:
    return max((jnp.finfo(leaf.dtype) for leaf in _floats(result) or [result.loss]), key=lambda info: float(info.eps))
