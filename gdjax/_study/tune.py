"""Finding the best learning rate with no grid, by rounds of `sweep`."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._api import entry
from gdjax._api.solve import solve
from gdjax._build.options import Options
from gdjax._build.pruning import Halving
from gdjax._engine.machine import Machine
from gdjax._inputs import checks
from gdjax._inputs.axes import Grid, Over
from gdjax._results import analysis, joining, settings, storage
from gdjax._results.outcome import Table
from gdjax._results.runs import Sweep
from gdjax._resume.autosave import Autosave, autosave
from gdjax._solver.status import Cause, Status
from gdjax._study import search
from gdjax._study.concat import concat

_RATE = "learning_rate"
_BUDGET = 10  # On a CPU, the search takes the steps of this many runs.
_PROBE = 32  # A probe is this many times shorter than a run.
_WIDE, _WIDE_ROUNDS = 16, 3  # Where lanes are cheap, it takes so many rounds of so many rates.


def tune(fun: Callable[..., object], x0: object, **options: object) -> Sweep:
    """Find the best learning rate, at any scale, for the steps of about 10 runs.

    Short probes a decade apart find the scale. Full runs then close in on the best rate, and any that is worse
    than its start is pruned. With an axis of seeds, the rate is judged by their median.

    >>> runs = tune(lambda x: 1000 * x**2, 1, stop=None, max_steps=10)
    >>> 4e-4 < float(runs.best().setting["learning_rate"]) < 6e-4
    True

    Args:
        fun: `fun(params, *args)`, as `sweep` takes it.
        x0: The start, which may be or hold an `over` of seeds.
        options: The keywords of `sweep`, but `prune`. Each optimizer of an `over` is tuned by itself. A
            `learning_rate` is a first guess. Along any other axis, a rate counts as good as its best run.

    Returns:
        The `Sweep` of all the runs that it tried.
    """
    call = Options.of(entry.sweep, fun, x0, **options)
    rate = 0.1 if call.learning_rate is None else call.learning_rate
    if call.prune is not None or isinstance(rate, Over | dict) or callable(rate) or np.ndim(cast(float, rate)):
        raise TypeError("tune chooses the rates and prunes by itself: learning_rate may only be one number, a guess.")
    guess = math.log10(checks.real("learning_rate", rate) or 0.1)
    grid = Grid(is_sweep=True)
    optimizers, axis = call.optimizers(grid)
    labels, machine = cast(list[str], grid.axes[axis]) if axis else [""], Machine(call.devices, may_share=True)
    with autosave(call.checkpoint, machine.peers) as file:
        return _search_each(_Study(call, axis, machine, file), call, dict(zip(labels, optimizers, strict=True)), guess)


def _search_each(study: "_Study", call: Options, optimizers: dict[str, object], guess: float) -> Sweep:
    try:
        for label, optimizer in optimizers.items():
            _search(study, label, replace(call, optimizer=optimizer), guess)
    except _Stopped:
        pass
    except BaseException as error:
        if isinstance(vars(error).get("result"), Sweep):
            study.add(study.label, vars(error)["result"])
        if study.parts:
            vars(error)["result"] = study.runs
        raise
    return study.runs


@dataclass(frozen=True)
class _Hopeless(Halving):
    """Ends the settings that are worse than `bar`. A small rate is slow, but never worse than its start."""

    bar: float = -math.inf

    def ends(self, medians: np.ndarray) -> np.ndarray:
        return medians > self.bar

    def describe(self) -> str:
        """A search may go on with more steps, which moves its cuts."""
        return "tune"


class _Stopped(Exception):
    """The callback or the time limit ended a round."""


class _Study:
    """The runs so far. A round that `resume` or the checkpoint holds is resumed, which checks it and takes no steps."""

    def __init__(self, call: Options, axis: str | None, machine: Machine, file: Autosave | None) -> None:
        self.is_wide, self._axis, self._peers = machine.platform != "cpu", axis, machine.peers
        self._file = file
        self._earlier = file.load() if file and file.path.exists() else call.resume
        self._deadline = None if call.time_limit is None else time.monotonic() + call.time_limit
        self.parts: dict[str, Sweep] = {}
        self.label, self._rounds = "", 0

    @property
    def runs(self) -> Sweep:
        return concat(self.parts, self._axis) if self._axis else self.parts[""]

    def add(self, label: str, runs: Sweep) -> None:
        self.parts[label] = concat([self.parts[label], runs]) if label in self.parts else runs

    def round(self, label: str, call: Options, exponents: list[float], prune: Halving) -> Sweep:
        rates, self.label, self._rounds = 10.0 ** np.array(exponents), label, self._rounds + 1
        part = None
        if isinstance(self._earlier, Table):
            with contextlib.suppress(ValueError):
                part = Sweep.of(self._earlier).select(**{_RATE: rates}, **{self._axis: label} if self._axis else {})
        if self._earlier is not None and part is None and self._rounds == 1:
            raise ValueError("resume or checkpoint does not fit this call: it holds no runs of the same gdjax.tune.")
        # The round in progress has a file of its own, until it joins the others.
        path = self._file.path.with_name(f"{self._file.path.name}.round-{self._rounds}") if self._file else None
        left = self._deadline and max(self._deadline - time.monotonic(), 0)
        call = replace(call, learning_rate=Over(rates), prune=prune, resume=part, checkpoint=path, time_limit=left)
        runs = solve(Sweep, call)
        self.add(label, runs)
        if self._file and path:
            if part is None or not np.array_equal(np.sort(part.steps, None), np.sort(runs.steps, None)):
                self._file.save(self._with_earlier())
            if self._peers.rank == 0:
                storage.remove(path)
        if np.isin(runs.cause, (Cause.TIME_LIMIT, Cause.CALLBACK)).any():
            raise _Stopped
        return runs

    def _with_earlier(self) -> Sweep:
        """The file also keeps the runs that this call has not come to, and may never."""
        if not isinstance(self._earlier, Table):
            return self.runs
        table = joining.join([joining.Listing.of(self.runs), joining.Listing.of(self._earlier)], by_position=False)
        return Sweep.of(joining.arrange(table, np.unique(table.numbers, return_index=True)[1]))


def _search(study: _Study, label: str, call: Options, guess: float) -> None:
    # All rounds have as many runs, and so share a compilation. Two runs keep two cores busy.
    steps, count = call.checked_max_steps, _WIDE if study.is_wide else 1 if _has_other_axes(call) else 2
    # A warm-up may keep every probe at its start, and then longer ones are tried, at rates between the earlier ones.
    length = max(steps // _PROBE, min(steps, 4), 1)
    probes = _probe(study, label, call, guess, count, length)
    while probes.best is None and probes.are_level and length < steps // 4:
        guess, length = guess + 0.3, 4 * length
        probes = _probe(study, label, call, guess, count, length)
    if (best := probes.best) is None:
        return

    # A metric may get worse before it gets better, so it is given longer.
    prune = _Hopeless(max(steps // (2 if call.monitor else 8), 1), 1 / 2, probes.bar)
    too_large = [x for x, loss in probes.losses.items() if x > best and loss > probes.start_loss]
    exponents, known = search.first_runs(best, count), []
    for rounds in range(1, 4 * _BUDGET):
        study.round(label, call, exponents, prune)
        known += exponents
        tried = _scores(study.parts[label], known) | dict.fromkeys(too_large, math.inf)
        spent = study.parts[label].steps.sum(dtype=np.int64) / probes.runs_for_each_rate / max(steps, 1)
        room = count * (rounds < _WIDE_ROUNDS) if study.is_wide else min(int(_BUDGET - spent), count)
        if room <= 0 or not (exponents := search.refinements(tried, room)):
            return


class _Probes(NamedTuple):
    losses: search.Scores
    start_loss: float
    bar: float  # The start's score, which a full run must beat.
    runs_for_each_rate: int

    @property
    def best(self) -> float | None:
        return search.best_probe(self.losses, self.start_loss)

    @property
    def are_level(self) -> bool:
        return set(self.losses.values()) == {self.start_loss}


def _probe(study: _Study, label: str, call: Options, guess: float, count: int, length: int) -> _Probes:
    """Runs of `length` steps. The start is judged by one that does not move, and so on the same batches."""
    cut, quiet = _Hopeless(length), replace(call, callback=None, resume=None, checkpoint=None, time_limit=None)
    start = solve(Sweep, replace(quiet, learning_rate=Over(np.full(count, 10.0**-search.LIMIT)), prune=cut))
    start_loss, start_score = (
        float(_by_rate(start, scores)[0]) for scores in (_last_losses(start), analysis.scores(start))
    )
    rounding = 16 * float(jnp.finfo(start.loss.dtype).eps) * abs(start_loss) if math.isfinite(start_loss) else 0

    probed: search.Scores = {}
    while exponents := sorted(search.probes(probed, start_loss, guess, count)):
        runs = study.round(label, call, exponents, cut)
        if (runs.steps == 0).all() and (runs.status != Status.DIVERGED).all():
            break  # The start is invalid, or is the answer.
        losses = _by_rate(runs, _last_losses(runs))
        probed |= zip(exponents, np.where(np.isclose(losses, start_loss, 0, rounding), start_loss, losses), strict=True)
    return _Probes(probed, start_loss, start_score + (0 if call.monitor else rounding), start.cause.size // count)


def _last_losses(runs: Sweep) -> np.ndarray:
    """Lower is better. Under `keep_best`, the loss of the result would hide that a run overshot."""
    return np.where(runs.failed, np.inf, runs.sign * np.asarray(runs.evidence.last_loss, float))


def _has_other_axes(call: Options) -> bool:
    given = call.x0, call.state, call.args, call.schedule, call.hyperparams, call.stop
    return any(isinstance(leaf, Over) for leaf in jax.tree.leaves(given))


def _by_rate(runs: Sweep, scores: np.ndarray) -> np.ndarray:
    """The score of each rate: the median across seeds, at the best of any other settings."""
    found, at = settings.medians(runs, scores, settings.seeds(runs)), settings.places(runs)[_RATE]
    lowest = np.full(at.max() + 1, np.inf)
    np.fmin.at(lowest, at[found.typical], found.median)
    return lowest


def _scores(runs: Sweep, exponents: list[float]) -> search.Scores:
    """Pruned runs count as failed. Of those that converged to the best loss, the quicker is the better."""
    scores, seeds = np.where(runs.cause == Cause.PRUNED, np.inf, analysis.scores(runs)), settings.seeds(runs)
    found = settings.medians(runs, scores, seeds)
    if (found.median < np.inf).any() and (is_tied := analysis.ties(runs, found)[found.group]).any():
        ranks = np.where(scores < np.inf, runs.steps.max() + 1.0 + np.unique(scores, return_inverse=True)[1], np.inf)
        scores = np.where(is_tied.reshape(runs.shape), runs.steps, ranks)
    by_rate, known = _by_rate(runs, scores), np.log10(settings.values_of(runs, _RATE))
    return {x: float(by_rate[np.abs(known - x).argmin()]) for x in exponents}
