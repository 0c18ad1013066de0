"""What watches a long call: the progress bar, the callback, the time limit and Ctrl-C."""

import math
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from gdjax._descent.status import Cause

if TYPE_CHECKING:
    from tqdm import tqdm

_QUIET_SECONDS = 2.0


class Summary(NamedTuple):
    step: int
    finished: int
    runs: int
    best_loss: float


class Monitor:
    """Use it in a `with` block, during which Ctrl-C asks for a stop and a second one forces it."""

    def __init__(self, max_steps: int, progress: bool | None, time_limit: float | None) -> None:
        self.callback: Callable[[bool], object] | None = None  # It is told whether the chunk was the last.
        self._max_steps, started = max_steps, time.monotonic()
        self._deadline = started + (math.inf if time_limit is None else float(time_limit))
        if progress is None:
            has_viewer = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
            self._bar_time = started + (_QUIET_SECONDS if has_viewer else math.inf)
        else:
            self._bar_time = -math.inf if progress else math.inf
        self._bar: tqdm | None = None
        self._asked = Cause.RUNNING

    def __enter__(self) -> "Monitor":
        # Raised at just any line, KeyboardInterrupt would leave states half written.
        is_main = threading.current_thread() is threading.main_thread()
        self._owns_signal = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self._owns_signal:
            signal.signal(signal.SIGINT, self._on_interrupt)
        return self

    def __exit__(self, *_: object) -> None:
        self.callback = None  # It refers to the scheduler, whose buffers should not wait for the garbage collector.
        if self._owns_signal:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._bar is not None:
            self._bar.close()

    @property
    def was_interrupted(self) -> bool:
        return self._asked == Cause.INTERRUPT

    def cause(self) -> Cause:
        """Why to stop now. With no reason it is `RUNNING`, which is false."""
        return self._asked or (Cause.TIME_LIMIT if time.monotonic() >= self._deadline else Cause.RUNNING)

    def sync(self, summary: Callable[[], Summary], is_last: bool) -> None:
        if time.monotonic() >= self._bar_time:
            self._show(summary())
        if self.callback is not None:
            try:
                if self.callback(is_last or bool(self.cause())):
                    self._asked = self._asked or Cause.CALLBACK
            except KeyboardInterrupt:
                self._asked = Cause.INTERRUPT

    def _on_interrupt(self, *_: object) -> None:
        if self.was_interrupted:
            raise KeyboardInterrupt
        self._asked = Cause.INTERRUPT

    def _show(self, summary: Summary) -> None:
        with warnings.catch_warnings(action="ignore"):  # tqdm warns that a notebook without widgets gets a text bar.
            from tqdm.auto import tqdm  # It is slow to import, and most calls never show a bar.

        text = f"{summary.finished:,}/{summary.runs:,} runs finished, best loss {summary.best_loss:.4g}"
        if self._bar is None:
            self._bar = tqdm(total=self._max_steps, initial=summary.step, unit="step", unit_scale=True, postfix=text)
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(summary.step - self._bar.n)
