"""A result in words: what happened, by which measure, and what to try."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._results import advice
from gdjax._results.outcome import Row
from gdjax._solver.status import Cause
from gdjax._tracing.trees import is_array, is_key
from gdjax._verdict.finding import Shape

_RESUME = "Pass resume=result to carry on."
_NAN_IN_ARGS = (
    "The {} at the start is not finite, and args holds NaN. Drop or fill the missing values beforehand: "
    "inside fun, jnp.nanmean and jnp.where keep them out of the loss, but not out of its gradient."
)
_BAD_ITEM = (
    "On item {:,} of the stream the loss or gradient is not finite, at the start's parameters too, so the result holds "
    "the last finite point. Mend that item, or wrap the optimizer in optax.apply_if_finite to skip such steps."
)
_FIXED = {
    Cause.RUNNING: "Still running.",
    Cause.BAD_START: "The start is not finite: x0, or its projection, holds NaN or inf.",
    Cause.BAD_LOSS: "The loss at the start is not finite. Start inside the function's domain.",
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
    Cause.TERMINATED: f"SIGTERM ended the run. {_RESUME}",
    Cause.ERROR: f"An exception ended the run. {_RESUME}",
    Cause.END_OF_STREAM: "The stream has no more items. For more epochs, give it a generator that repeats the data.",
    Cause.NARROWED: (
        "The run converged, but on data that rounding to 32 bits has changed. Shift and scale the data, or set "
        "jax_enable_x64."
    ),
    Cause.PRUNED: "Pruned: other runs were doing better at this step.",
    Cause.SHORT: "A short run, with which tune mapped the settings. Any schedule was compressed to fit.",
    Cause.MEMORY: "The history filled the memory. Record less often with gdjax.Record(every=...).",
}


_SHAPES = {
    Shape.SLOPE: "the loss still descends here",
    Shape.UNRESOLVED: "the curvature here is too ill-conditioned, noisy or large to tell whether this is a minimum",
    Shape.SADDLE: "this is a saddle point",
    Shape.MAXIMUM: "this is a maximum",
    Shape.PLATEAU: "this is a dead plateau, on which some parameters have no gradient",
}


def explain(result: Row, advises: bool = True) -> str:
    """Unless it `advises`, a run that came to no verdict gets only the facts."""
    cause = Cause(int(result.cause))
    if cause in (Cause.BAD_LOSS, Cause.BAD_GRADIENT) and result.evidence.nan_in_args:
        return _NAN_IN_ARGS.format("loss" if cause == Cause.BAD_LOSS else "gradient")
    if cause == Cause.NON_FINITE and (item := int(result.evidence.bad_item or 0)):
        return _BAD_ITEM.format(item)
    if cause in _FIXED:
        return _FIXED[cause]
    fired = _measures(result, "", only_fired=True)
    if cause == Cause.BUDGET:
        facts = f"The budget of {steps(result)} ran out{_measures(result, ': ')}"
        if advice.was_trained(result) and result.goal.rules in ((), ("at_minimum",)):
            facts = f"The run took its {steps(result)}"
        elif result.evidence.shape == Shape.RUNAWAY:
            facts += _finding(result)
        return f"{facts}. {advice.on_budget(result) if advises else ''}".strip()
    if cause in (Cause.REPEAT, Cause.RULE_STALLED):
        facts = f"Nothing changes any more{_measures(result, ', and ')}" if cause == Cause.REPEAT else fired
        return f"{facts or 'The rule fired'}{_finding(result)}. {advice.on_stall(result) if advises else ''}".strip()
    if cause == Cause.RULE_CONVERGED and not fired and "at_minimum" in result.goal.rules:
        kind, error = "maximum" if result.goal.maximized else "minimum", float(result.evidence.error or 0)
        return f"This is a local {kind}, to {f'a relative error of about {error:.1g}' if error else 'within rounding'}."
    fired = fired or "The rule fired"
    return f"{fired}. Try a smaller learning rate." if cause == Cause.RULE_DIVERGED else f"{fired}."


def _finding(result: Row) -> str:
    """Why the last review saw no convergence."""
    shape, goal = Shape(int(result.evidence.shape or 0)), "maximum" if result.goal.maximized else "minimum"
    if shape == Shape.BOWL:
        error = float(result.evidence.error or 0)
        return f", but a parameter is {f'{error:.2g} of its size' if error < 1 else 'far'} from the {goal}"
    if shape == Shape.RUNAWAY:
        return f", and there is no {goal} this way: {_runaway(result)} runs away, while the loss levels off"
    if result.goal.maximized and shape in (Shape.SLOPE, Shape.MAXIMUM):
        return ", but the value still rises here" if shape == Shape.SLOPE else ", but this is a minimum"
    return f", but {_SHAPES[shape]}" if shape else ""


def _runaway(result: Row) -> str:
    """The last review kept the parameter's value. It may have moved a little since, so the nearest one is named."""
    value, nearest = float(result.evidence.runaway or 0), []
    for path, leaf in jax.tree.leaves_with_path(result.params):
        if is_array(leaf) and leaf.size and jnp.issubdtype(leaf.dtype, jnp.floating):
            entries = np.asarray(leaf).astype(float)
            at = np.unravel_index(np.abs(entries - value).argmin(), entries.shape)
            name = f"params{jax.tree_util.keystr(path)}{list(map(int, at)) or ''}"
            nearest.append((abs(entries[at] - value), f"{name}, now {entries[at]:.3g},"))
    return min(nearest)[1] if nearest else "a parameter"


def describe(result: Row) -> str:
    lines = {
        "loss": f"{float(result.loss):.6g}",
        "grad_norm": f"{float(result.grad_norm):.3g}",
        "params": "not kept" if result.params is None else brief(result.params),
        **({"metrics": brief(result.metrics)} if result.metrics is not None else {}),
        **({"setting": describe_setting(result.setting, result.shown)} if result.setting else {}),
    }
    table = [f"  {name:<10} {text}" for name, text in lines.items()]
    message = textwrap.fill(explain(result), 100, initial_indent="  ", subsequent_indent="  ")
    return "\n".join([f"{result.status.name} after {steps(result)}", *table, message])


def steps(result: Row) -> str:
    return "1 step" if result.steps == 1 else f"{int(result.steps):,} steps"


def describe_setting(setting: Mapping[str, object], shown: Sequence[tuple[str, int]]) -> str:
    """A value that is too large to show goes by its position on its axis."""
    return ", ".join(f"{name}={brief(setting[name], f'#{at}')}" for name, at in shown)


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


def _measures(result: Row, prefix: str, only_fired: bool = False) -> str:
    texts = []
    for name, reading in zip(result.goal.rules, result.evidence.readings, strict=True):
        if reading.fired is None:  # `at_minimum` has a finding instead.
            continue
        fired, measure, limit = np.array(reading, float)
        if fired or not only_fired:
            comparison = (
                ""
                if math.isnan(measure) or limit == measure == math.inf
                else f" ({measure:.3g} {'<=' if measure <= limit else '>'} {limit:.3g})"
            )
            texts.append(f"stop.{name} {'fired' if fired else 'has not fired'}{comparison}")
    return prefix + "; ".join(texts) if texts else ""
