"""Which solvers a problem needs. Each is there only if the call uses it, so a feature that is off costs nothing."""

from dataclasses import replace

from gdjax._solver import criteria, rules
from gdjax._solver.best import BestByLoss, BestByMetric, StopsEarly
from gdjax._solver.cycles import FindsCycles
from gdjax._solver.full_batch import FullBatch
from gdjax._solver.problem import Problem
from gdjax._solver.reviews import Reviewed
from gdjax._solver.settling import WhenLevel, WhenSlow
from gdjax._solver.solver import Solver
from gdjax._solver.status import Cause
from gdjax._solver.stochastic import Stochastic


def solver_for(problem: Problem, keep_best: bool) -> Solver:
    objective, parts = problem.objective, [rule for rule, _ in rules.parts(problem.rule)]
    has_batches = objective.whole_data is not None or objective.window is not None
    is_monitored = problem.recorder is not None and problem.recorder.monitor is not None
    judges = [rule for rule in parts if not isinstance(rule, criteria.EarlyStopping)]
    is_reviewed = any(isinstance(rule, criteria.Reviewed) for rule in parts)
    seeks_minimum = any(isinstance(rule, criteria.AtMinimum) for rule in parts)
    keeps_best_loss = keep_best and not is_monitored
    # On batches, the default rule by itself sees the whole data only in reviews.
    is_lazy = has_batches and seeks_minimum and len(judges) == 1 and not keeps_best_loss

    if problem.rule is not None and objective.stays_noisy:
        # A pass over the whole data, or a review after a calm stretch, is worth many single draws.
        problem = replace(problem, rule=rules.Confirmed(problem.rule, 8 if objective.whole_data or is_lazy else 100))
    solver: Solver = FullBatch(problem)
    if has_batches:
        solver = Stochastic(problem, judges_epochs=keeps_best_loss or (bool(judges) and not is_lazy))
    if _can_cycle(problem):
        solver = FindsCycles(solver, Cause.PENDING_REPEAT if is_reviewed else Cause.REPEAT)
    if is_reviewed:
        solver = reviewed = Reviewed(solver, updates_rule=is_lazy)
        if seeks_minimum and has_batches:
            solver = WhenSlow(reviewed)
        elif seeks_minimum and not objective.is_noisy:
            solver = WhenLevel(reviewed)
    if keep_best:
        solver = BestByMetric(solver) if is_monitored else BestByLoss(solver)
    return StopsEarly(solver) if len(judges) < len(parts) else solver


def _can_cycle(problem: Problem) -> bool:
    """Whether a state that repeats proves a stall, which it does only if nothing depends on the step number."""
    objective = problem.objective
    reads_step = objective.streams or problem.optimizer.traits.reads_step or rules.reads_step(problem.rule)
    return problem.rule is not None and not reads_step and not objective.initial_state
