"""Finding the best settings with no grid, by rounds of `sweep`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from gdjax._api import entry
from gdjax._build.choose_optimizer import shares_of
from gdjax._build.options import Options
from gdjax._build.pruning import Halving
from gdjax._engine.machine import Machine
from gdjax._inputs import checks
from gdjax._inputs.axes import Between, Grid, Over
from gdjax._inputs.ranges import between
from gdjax._results.outcome import Outcome, Searched
from gdjax._results.runs import Sweep
from gdjax._resume.autosave import autosave
from gdjax._solver.status import Status
from gdjax._study import scale, scores, search
from gdjax._study.space import RATE, Space
from gdjax._study.study import Stopped, Study

_SHORT, _PROBE = 4, 32  # Those runs are so many times shorter than a full one.
_AROUND_PROBE = 0.006, 18  # Longer runs mostly want a smaller rate than the best probe's.
_FULL_SHARE = 0.6  # Of the budget, at least this much goes to full runs.
_BOLDNESS = 3  # A setting is judged by a score that is so many standard deviations better than predicted.
_WIDE_BUDGET = 48  # The default on an accelerator, where lanes are cheap.


def tune(fun: Callable[..., object], x0: object, *, budget: int | None = None, **options: object) -> Sweep:
    """Find the best learning rate, at any scale, and the best value of each `gdjax.between`.

    Short runs under a compressed schedule map the settings, and full runs then close in on the best. With an axis of
    seeds, a setting is judged by their median.

    >>> runs = tune(lambda x: 1000 * x**2, 1, stop=None, max_steps=10)
    >>> 4e-4 < float(runs.best().setting["learning_rate"]) < 6e-4
    True

    Args:
        fun: `fun(params, *args)`, as `sweep` takes it.
        x0: The start, which may be or hold an `over` of seeds.
        budget: The search takes the steps of at most so many full runs, for each optimizer and seed. By default that
            is 5 for each setting and at least 10, or on an accelerator 48.
        options: The keywords of `sweep`, but `prune`. Each optimizer of an `over` is tuned by itself. A number as
            `learning_rate` is a first guess. Along any other axis, a setting counts as good as its best run.

    Returns:
        The `Sweep` of all the runs that it tried.
    """
    call = Options.of(entry.sweep, fun, x0, **options)
    budget = None if budget is None else checks.count("budget", budget, minimum=1)
    _check_rate(call)
    grid = Grid(is_sweep=True)
    optimizers, axis = call.optimizers(grid)
    labels, machine = cast(list[str], grid.axes[axis]) if axis else [""], Machine(call.devices, may_share=True)
    shares = shares_of(optimizers, dict(call.hyperparams or {}))
    calls = [replace(call, optimizer=rule, hyperparams=share) for rule, share in zip(optimizers, shares, strict=True)]
    with autosave(call.checkpoint, machine.peers) as file:
        study = Study(call, axis, machine.peers, file)
        try:
            for label, own in zip(labels, calls, strict=True):
                _Search(study, label, own, budget, is_wide=machine.platform != "cpu").run()
            study.save()
        except Stopped:
            pass
        except BaseException as error:
            if study.parts:
                vars(error)["result"] = study.runs
            raise
        return study.runs


def _check_rate(call: Options) -> None:
    rate, has_range = call.learning_rate, _has_range(call.learning_rate)
    is_number = not (isinstance(rate, Over | dict) or callable(rate) or has_range or np.ndim(cast(float, rate)))
    if call.prune is not None or not (is_number or has_range):
        raise TypeError(
            "tune chooses the rates and prunes by itself: learning_rate may be one number, which is a guess, or a "
            "gdjax.between, or hold one for each part of x0."
        )


def _has_range(tree: object) -> bool:
    return any(isinstance(leaf, Between) for leaf in jax.tree.leaves(tree))


@dataclass(frozen=True)
class _Hopeless(Halving):
    """Ends the settings that are worse than `bar`. A small rate is slow, but never worse than its start."""

    bar: float = -math.inf

    def ends(self, medians: np.ndarray) -> np.ndarray:
        return medians > self.bar

    def describe(self) -> str:
        """A search may go on with more steps, which moves its cuts."""
        return "tune"


class _Search:
    """That of one optimizer. All its rounds have equally many runs, and so share a compilation."""

    def __init__(self, study: Study, label: str, call: Options, budget: int | None, is_wide: bool) -> None:
        self.study, self.label, self.guess = study, label, None
        if not _has_range(call.learning_rate):
            self.guess = math.log10(checks.real(RATE, call.learning_rate or 0.1))
            call = replace(call, learning_rate=between(*_AROUND_PROBE))
        self.call, self.space = call, Space(call)
        self.is_open = np.array([name == RATE and self.guess is not None for name in self.space.names])
        self.budget = budget or (_WIDE_BUDGET if is_wide else max(5 * len(self.space.names), 10))
        narrow = 1 if self.space.has_other_axes else min(2, self.budget)  # Two runs keep two cores busy.
        self.width = max(self.budget // 4, narrow) if is_wide else narrow
        self.first_step = int(np.max(call.x0.steps)) if isinstance(call.x0, Outcome) else 0
        self.length = max(call.checked_max_steps - self.first_step, 1)
        self.spent, self.bar = 0.0, math.inf
        self.tried: list[tuple[np.ndarray, int]] = []  # The values of each trial, and its length.

    def run(self) -> None:
        reserve = self.width * max(round(_FULL_SHARE * self.budget / self.width), 1)
        if self.guess is not None and not self._find_scale(self.guess, self.budget - reserve):
            return
        short, size = self.length // _SHORT, len(self.space.names)
        rounds = int((self.budget - reserve - self.spent) * _SHORT / self.width) if short else 0
        at_first = min(math.ceil(max(3 * size / self.width, rounds / 3)), max(rounds, 1))
        for points in np.split(search.spread_out(size, at_first * self.width), at_first):
            self._round(self.space.values(points), short if rounds else self.length)
        while rounds and self._has_room(short, reserve):
            self._round(self._proposed(is_short=True), short)
        openers = self._openers() if rounds else np.zeros((0, size))
        while self._has_room(self.length, 0):
            self._round(np.vstack([openers, self._proposed(is_short=False)])[: self.width], self.length)
            openers = openers[self.width :]
        for name, ends, is_open, share in zip(
            self.space.names, self.space.ranges, self.is_open, search.importance(self._trials()), strict=True
        ):
            self.study.searched.append(Searched(self.label, name, None if is_open else ends, float(share)))

    def _has_room(self, length: int, reserve: int) -> bool:
        """Runs that end early leave steps over, but a search of nothing but those must end too."""
        return (
            self.spent + self.width * length / self.length <= self.budget - reserve + 1e-9
            and len(self.tried) < 6 * self.budget + 72
        )

    def _find_scale(self, guess: float, most: float) -> bool:
        """Set the rate's range, with other settings in their middle. Returns whether there is anything to tune."""
        length, place = max(self.length // _PROBE, min(self.length, 4)), self.space.names.index(RATE)
        values = self.space.values(np.full((self.width, len(self.is_open)), 0.5))
        probes, rtol = dict[float, scale.Probe](), 0.0
        while (exponents := sorted(scale.next_probes(probes, guess, self.width, rtol))) and self._has_room(
            length, int(self.budget - most)
        ):
            values[:, place] = 10.0 ** np.array(exponents)
            runs = self._round(values, length)
            tried = np.array([row for row, _ in self.tried[-self.width :]])
            if (runs.steps == self.first_step).all() and (runs.status != Status.DIVERGED).all():
                return False  # The start is invalid, or is the answer.
            rtol = 16 * float(jnp.finfo(runs.loss.dtype).eps)
            probes |= zip(
                np.log10(tried[:, place]), scores.of_probes(runs, self.space.names[0], tried[:, 0]), strict=True
            )
        self.space.units[place] = 10 ** scale.best(probes, guess, rtol)
        return True

    def _proposed(self, is_short: bool) -> np.ndarray:
        """Exploring pays less with few settings, and when few rounds are left to use what it finds."""
        boldness = min(_BOLDNESS, 1 + len(self.is_open), (self.budget - self.spent) / self.width)
        return self.space.values(search.propose(self._trials(), self.width, is_short, self.is_open, boldness))

    def _openers(self) -> np.ndarray:
        """The first full runs show how those differ: the best short one, and a lone rate also at equal rate x steps."""
        best = self.tried[np.nan_to_num(self._trials().scores, nan=np.inf).argmin()][0]
        if self.space.names == [RATE] and (self.is_open[0] or best[0] / _SHORT >= self.space.ranges[0][0]):
            return np.array([best, best / _SHORT])
        return best[None]

    def _trials(self) -> search.Trials:
        values, lengths = (np.array(column) for column in zip(*self.tried, strict=True))
        found = scores.of_trials(self.study.parts[self.label], self.space.names[0], values[:, 0])
        is_probe = lengths < self.length // _SHORT
        return search.Trials(
            self.space.points(values), lengths < self.length, np.where(is_probe & (found < np.inf), np.nan, found)
        )

    def _round(self, values: np.ndarray, length: int) -> Sweep:
        values, is_short = self._distinct(values[np.argsort(values[:, 0])]), length < self.length
        call = self.space.call_at(values)
        if is_short:
            keep_params = None if call.keep_params is None else 0
            pace = self.length // length, self.first_step
            call = replace(call, prune=_Hopeless(self.first_step + length), pace=pace, keep_params=keep_params)
        else:  # A metric may get worse before it gets better, so it is given longer.
            call = replace(
                call, prune=_Hopeless(self.first_step + max(length // (2 if call.monitor else 8), 1), 1 / 2, self.bar)
            )
        runs = self.study.round(self.label, call, self.space.names[0], values[:, 0], is_short)
        self.tried += [(row, length) for row in values]
        self.spent += np.sum(runs.steps - self.first_step, dtype=np.int64) / self.length * len(values) / runs.cause.size
        self.bar = scores.bar(runs)
        return runs

    def _distinct(self, values: np.ndarray) -> np.ndarray:
        """A trial is known by its first value. One that repeats another, as at an end of a range, moves inwards."""
        taken, values = [row[0] for row, _ in self.tried], values.copy()
        low, high = self.space.ranges[0]
        for row in values:
            nudge = math.copysign(3e-5 * (abs(row[0]) or high - low), (low + high) / 2 - row[0])
            while np.isclose(row[0], taken, rtol=2e-5, atol=0).any():
                row[0] += nudge
            taken.append(row[0])
        return values[np.argsort(values[:, 0])]
