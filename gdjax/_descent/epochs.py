"""Descent on minibatches. A step sees one batch, and rules see the whole data at the end of an epoch.

No rule reads a batch's gradient. So a step draws and uses its own, and the state carries none.
"""

import jax.numpy as jnp
from jax import Array

from gdjax._descent import reviews
from gdjax._descent.kernel import State
from gdjax._descent.newton import MOST_DENSE
from gdjax._descent.objective import Evaluation
from gdjax._descent.problem import Problem
from gdjax._descent.run import Epochs, Iterate, Run
from gdjax._descent.status import Cause
from gdjax._tracing.norms import norm
from gdjax._tracing.trees import Leaves, select, widened

_SETTLED = 1e-3  # An epoch that covers this share of the fastest epoch's distance is a sign of convergence.
_SETTLED_BY_SCHEDULE = 1e-5  # A decaying rate slows any run, and the review of a large model costs many epochs.
_FEWEST_STEPS = 32  # Where no rule needs them, shorter epochs are taken several at a time.


def judges_every_epoch(problem: Problem) -> bool:
    return problem.keeps_best_loss or (bool(problem.judges) and not problem.is_lazy)


def period(problem: Problem) -> int:
    """The steps between two calls of `end_epoch`."""
    epoch = problem.objective.epoch
    return epoch if judges_every_epoch(problem) else -(-_FEWEST_STEPS // epoch) * epoch


def start(problem: Problem, run: Run) -> Run:
    point = run.state.point
    row = jnp.zeros(2, widened(point.loss.dtype)) if problem.has_batch_rows else None
    epochs = Epochs(Iterate.of(point), jnp.zeros_like(run.initial_grad_norm), row)
    return run._replace(state=run.state._replace(point=point._replace(grad=[], aux=[], next_state=[])), epochs=epochs)


def step(problem: Problem, run: Run) -> Run:
    """The kernel's step with the evaluation first. The state's loss is that of the last batch."""
    point = problem.objective.evaluate(*run.state.point.place)
    updates, opt_state = problem.optimizer.update(problem.objective, point, run.state.opt_state)
    # Reading every gradient would cost a tenth of a network's step. One that is not finite shows in the next loss.
    is_finite = jnp.isfinite(problem.unmended(point).loss)
    params = problem.apply_updates(point.params, updates)
    moved = Evaluation(point.step + is_finite.astype(jnp.int32), params, point.loss, [], [], point.next_state, [])
    return run._replace(
        state=State(moved, opt_state, run.state.stop_state, run.state.cause),
        previous=select(is_finite, point.params, run.previous),
        previous_state=select(is_finite, point.model_state, run.previous_state),
        initial_loss=jnp.where(point.step == 0, point.loss, run.initial_loss),
        epochs=_with_batch(problem, run.epochs, point),
    ).ended_if(~is_finite, Cause.NON_FINITE)


def _with_batch(problem: Problem, epochs: Epochs | None, batch: Evaluation) -> Epochs | None:
    """Take a batch into the mean that the next row shows."""
    if epochs is None or epochs.row is None or problem.recorder is None:
        return epochs
    view, earlier = problem.view(batch), (batch.step % problem.recorder.every).astype(epochs.row.dtype)
    new = jnp.stack([value.astype(epochs.row.dtype) for value in (view.loss, norm(view.grad))])
    return epochs._replace(row=jnp.where(earlier == 0, new, epochs.row + (new - epochs.row) / (earlier + 1)))


def end_epoch(problem: Problem, run: Run, whole: Evaluation) -> Run:
    """Judge the run. `whole` is its point on the whole data if `judges_every_epoch`, and otherwise is not read."""
    assert run.epochs is not None
    velocity = _velocity(run)
    speed = norm(velocity, ord=1)
    is_finite, epochs = jnp.isfinite(speed), run.epochs._replace(top_speed=jnp.maximum(speed, run.epochs.top_speed))
    if judges_every_epoch(problem):
        is_finite = problem.is_sound(whole)
        stop_state, cause = problem.update_rule(run.state.stop_state, whole, velocity)
        run = run._replace(state=run.state._replace(stop_state=stop_state, cause=cause))
        run = run.having_seen(whole, is_finite)
    if problem.seeks_minimum:
        is_slowed = problem.optimizer.traits.has_schedule and sum(x.size for x in velocity) > MOST_DENSE
        share = _SETTLED_BY_SCHEDULE if is_slowed else _SETTLED
        run = reviews.ask_if(run._replace(epochs=epochs), speed <= share * epochs.top_speed)
    run = run.ended_if(~is_finite, Cause.NON_FINITE)
    # A row of the history vouches for its point on the whole data, so it makes the better fallback.
    return run if problem.has_whole_rows and not judges_every_epoch(problem) else remember(run, is_finite)


def remember(run: Run, is_finite: Array) -> Run:
    """Make the current point the fallback, if it is finite."""
    assert run.epochs is not None
    fallback = select(is_finite, Iterate.of(run.state.point), run.epochs.fallback)
    return run._replace(epochs=run.epochs._replace(fallback=fallback))


def _velocity(run: Run) -> Leaves:
    """The mean step since the fallback."""
    assert run.epochs is not None
    earlier, point = run.epochs.fallback, run.state.point
    steps = jnp.maximum(point.step - earlier.step, 1)
    return [(x - old) / steps.astype(x.dtype) for x, old in zip(point.params, earlier.params, strict=True)]
