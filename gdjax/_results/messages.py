"""A result in words: what happened, by which measure, and what to try."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._descent.status import Cause
from gdjax._tracing.trees import is_array, is_key

if TYPE_CHECKING:
    from gdjax._results.result import Result

_RESUME = "Pass resume=result to carry on."
_FIXED = {
    Cause.RUNNING: "Still running.",
    Cause.BAD_START: "The start is not finite: x0, or its projection, holds NaN or inf.",
    Cause.BAD_LOSS: "The loss at the start is not finite. Start inside the function's domain, and check args for NaN.",
    Cause.BAD_GRADIENT: (
        "The gradient at the start is not finite. Look for a square root, a norm or a logarithm at 0, or a NaN in "
        "the unused branch of jnp.where; or start elsewhere."
    ),
    Cause.NON_FINITE: (
        "The next step led to a loss, gradient or parameter that is not finite, so the result holds the last "
        "finite point. Try a smaller learning rate."
    ),
    Cause.KEPT_EARLIER: (
        "The run converged, but keep_best returned an earlier, better point at which the rule does not hold. "
        "Start again from these params with a smaller learning rate."
    ),
    Cause.TIME_LIMIT: f"The time limit ended the run. {_RESUME}",
    Cause.CALLBACK: f"The callback ended the run. {_RESUME}",
    Cause.INTERRUPT: f"Ctrl-C ended the run. {_RESUME}",
    Cause.PRUNED: "Pruned: other runs had a better loss at this step.",
    Cause.MEMORY: "The history filled the memory. Record less often with gdjax.Record(every=...).",
}


def explain(result: "Result") -> str:
    cause = Cause(int(result.cause))
    if cause in _FIXED:
        return _FIXED[cause]
    if cause == Cause.BUDGET:
        return f"The budget of {steps(result)} ran out{_measures(result, ': ')}. {_budget_advice(result)}".strip()
    if cause == Cause.REPEAT:
        return f"Nothing changes any more{_measures(result, ', and ')}. {_stall_advice(result)}"
    fired = _measures(result, "", only_fired=True) or "The rule fired"
    if cause == Cause.RULE_STALLED:
        return f"{fired}, but the gradient norm is still {float(result.grad_norm):.3g}. {_stall_advice(result)}"
    return f"{fired}. Try a smaller learning rate." if cause == Cause.RULE_DIVERGED else f"{fired}."


def describe(result: "Result") -> str:
    lines = {
        "loss": f"{float(result.loss):.6g}",
        "grad_norm": f"{float(result.grad_norm):.3g}",
        "params": brief(result.params),
        **({"setting": settings(result.setting, result.index)} if result.setting else {}),
    }
    table = [f"  {name:<10} {text}" for name, text in lines.items()]
    message = textwrap.fill(result.message, 100, initial_indent="  ", subsequent_indent="  ")
    return "\n".join([f"{result.status.name} after {steps(result)}", *table, message])


def steps(result: "Result") -> str:
    return "1 step" if result.steps == 1 else f"{int(result.steps):,} steps"


def settings(setting: Mapping[str, object], index: Sequence[int] = ()) -> str:
    """A value that is too large to show goes by its place on the axis."""
    places = dict(zip(setting, index, strict=False))
    texts = {name: brief(value, f"#{places[name]}" if name in places else None) for name, value in setting.items()}
    return ", ".join(f"{name}={text}" for name, text in texts.items())


def brief(tree: object, too_large: str | None = None) -> str:
    """A value on one short line."""
    if isinstance(tree, str):
        return tree
    if is_key(tree):
        return too_large or f"key{brief(jax.random.key_data(tree))}"
    leaves = [leaf for leaf in jax.tree.leaves(tree) if is_array(leaf)]
    if (size := sum(leaf.size for leaf in leaves)) <= 6:
        if is_array(tree):
            return f"{tree.item():.6g}" if tree.ndim == 0 else f"[{', '.join(map(brief, np.asarray(tree)))}]"
        if type(tree) is dict:
            return f"{{{', '.join(f'{key}: {brief(value)}' for key, value in tree.items())}}}"
    return too_large or f"<{size:,} numbers>"


def _measures(result: "Result", prefix: str, only_fired: bool = False) -> str:
    texts = []
    for index, name in enumerate(result.rules):
        fired, measure, limit = (float(result.evidence[f"{part}{index}"]) for part in ("fired", "measure", "limit"))
        if fired or not only_fired:
            comparison = (
                "" if math.isnan(measure) else f" ({measure:.3g} {'<=' if measure <= limit else '>'} {limit:.3g})"
            )
            texts.append(f"stop.{name} {'fired' if fired else 'has not fired'}{comparison}")
    return prefix + "; ".join(texts) if texts else ""


def _rise(result: "Result") -> float:
    """How much worse than the start the last loss is, relative to the start's."""
    start, last = float(result.evidence["start_loss"]), float(result.evidence["last_loss"])
    return (start - last if result.maximized else last - start) / (abs(start) or 1)


def _budget_advice(result: "Result") -> str:
    if _rise(result) > 1:
        return "The loss ended far worse than it began: the learning rate is too large."
    return "Raise max_steps and pass resume=result, or try another learning rate." if result.rules else ""


def _stall_advice(result: "Result") -> str:
    arrays = [leaf for leaf in jax.tree.leaves(result.params) if is_array(leaf) and not is_key(leaf)]
    leaves = [np.asarray(leaf) for leaf in arrays if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    coarsest = max((jnp.finfo(leaf.dtype) for leaf in leaves), key=lambda info: float(info.eps))
    size = math.hypot(*(np.linalg.norm(np.abs(leaf).astype(float)) for leaf in leaves))
    stride, start_norm = float(result.evidence["stride"]), float(result.evidence["start_norm"])
    norm, loss, eps = float(result.grad_norm), abs(float(result.evidence["last_loss"])), float(coarsest.eps)
    wider = "" if coarsest.bits == 64 else ", or use float64, with jax_enable_x64 set at the program's start"
    is_moving, promised = (
        stride > max(1e-3, 16 * eps) * size,
        stride * norm,
    )  # The loss change of a step, to first order.
    changes = [result.evidence[f"measure{i}"] for i in range(len(result.rules)) if result.evidence[f"fired{i}"]]
    if norm == 0:
        return "The gradient is zero, so descent cannot get further from here: try another start."
    if _rise(result) > 1:
        return "The loss is far worse than at the start: the learning rate is too large."
    if loss > float(coarsest.max) / 1e3:
        return "The loss has run to the end of its type's range: it is likely unbounded."
    if is_moving and changes and promised < eps * loss:
        return f"The loss is too large for {coarsest.dtype} to show its change: use stop.grad_norm{wider}."
    if is_moving and any(change > promised / 10 for change in changes):
        return "The run was still making progress: tighten the rule, or try a larger learning rate."
    if is_moving:
        return "Likely a two-cycle around a minimum or a kink, or noise: try a smaller learning rate."
    if math.isnan(stride) and (changes or norm >= 1e-3 * start_norm):
        return f"Likely a kink, noise, an unsuitable learning rate or the floor of {coarsest.dtype}."
    if norm < max(1e-3, 4 * eps) * start_norm and not changes:
        return f"Likely the floor of {coarsest.dtype}: loosen the tolerance{wider}."
    return f"Likely the learning rate is too small for {coarsest.dtype} or for this part of the loss: try a larger one."
