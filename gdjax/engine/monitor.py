"""What watches a long call: the progress bar, the callback, the time limit and Ctrl-C."""

import math
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from gdjax.engine.team import Team
from gdjax.options import Options
from gdjax.status import HAS_FAILED, Cause

_QUIET_SECONDS = 2.0


class Monitor:
    """Use it in a `with` block, during which Ctrl-C asks for a stop and a second one forces it."""

    def __init__(self, options: Options, max_steps: int) -> None:
        self._callback, self._max_steps = options.callback, max_steps
        started = time.monotonic()
        self._deadline = started + (math.inf if options.time_limit is None else float(options.time_limit))
        if options.progress is None:
            has_viewer = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
            self._bar_time = started + (_QUIET_SECONDS if has_viewer else math.inf)
        else:
            self._bar_time = -math.inf if options.progress else math.inf
        self._bar: Any = None
        self._asked = Cause.RUNNING

    def __enter__(self) -> "Monitor":
        # Raised at just any line, KeyboardInterrupt would leave states half written.
        is_main = threading.current_thread() is threading.main_thread()
        self._owns_signal = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self._owns_signal:
            signal.signal(signal.SIGINT, self._on_interrupt)
        return self

    def __exit__(self, *_: object) -> None:
        if self._owns_signal:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._bar is not None:
            self._bar.close()

    @property
    def was_interrupted(self) -> bool:
        return self._asked == Cause.INTERRUPT

    def cause(self) -> Cause:
        """Why to stop now; `RUNNING`, which is false, for no reason."""
        return self._asked or (Cause.TIME_LIMIT if time.monotonic() >= self._deadline else Cause.RUNNING)

    def look(self, step: int, teams: list[Team], snapshot: Callable[[], Any]) -> None:
        if time.monotonic() >= self._bar_time:
            self._show(step, teams)
        if self._callback is not None:
            try:
                if self._callback(snapshot()):
                    self._asked = self._asked or Cause.CALLBACK
            except KeyboardInterrupt:
                self._asked = Cause.INTERRUPT

    def _on_interrupt(self, *_: object) -> None:
        if self.was_interrupted:
            raise KeyboardInterrupt
        self._asked = Cause.INTERRUPT

    def _show(self, step: int, teams: list[Team]) -> None:
        with warnings.catch_warnings(action="ignore"):  # That a notebook without widgets gets a bar of text.
            from tqdm.auto import tqdm  # Slow to import, and most calls never show a bar.

        states = [team.state for team in teams]
        cause = np.concatenate([state.cause for state in states])
        loss = np.concatenate([(state.kept or state.here).loss for state in states]).astype(float)
        best = teams[0].problem.objective.sign * loss[~HAS_FAILED[cause]].min(initial=math.inf)
        finished = len(cause) if step == self._max_steps else np.count_nonzero(cause)
        text = f"{finished:,}/{len(cause):,} runs finished, best loss {best:.4g}"
        step = min(step, max(int(state.here.step.max()) for state in states))
        if self._bar is None:
            self._bar = tqdm(total=self._max_steps, initial=step, unit="step", unit_scale=True, postfix=text)
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(step - self._bar.n)
