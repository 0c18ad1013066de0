"""What watches a long call: the progress bar, the callback, the time limit, signals and errors."""

import contextlib
import math
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from gdjax._solver.status import Cause

if TYPE_CHECKING:
    from tqdm import tqdm

_Handler = Callable[[int, FrameType | None], object] | int | None
_QUIET_SECONDS = 2.0


class Summary(NamedTuple):
    step: int
    finished: int
    runs: int
    best_loss: float


class Monitor:
    """Use it in a `with` block, during which Ctrl-C asks for a stop and a second one forces it.

    If it `catches_sigterm`, that asks for a stop too, and is raised again when the block ends.
    """

    def __init__(self, max_steps: int, progress: bool | None, time_limit: float | None, catches_sigterm: bool) -> None:
        self.listeners: list[Callable[[bool], object]] = []  # Each is told whether the chunk was the last.
        self.error: BaseException | None = None
        self._max_steps, started = max_steps, time.monotonic()
        self.time_limit = math.inf if time_limit is None else float(time_limit)
        self._deadline = started + self.time_limit
        if progress is None:
            has_viewer = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
            self._bar_time = started + (_QUIET_SECONDS if has_viewer else math.inf)
        else:
            self._bar_time = -math.inf if progress else math.inf
        self._bar: tqdm | None = None
        self._asked = Cause.RUNNING
        self._handlers: dict[int, _Handler] = {}  # The earlier handlers of the signals that are caught.
        if threading.current_thread() is threading.main_thread():
            # Raised at just any line, KeyboardInterrupt would leave states half written.
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self._handlers[signal.SIGINT] = signal.default_int_handler
            if catches_sigterm and (handler := signal.getsignal(signal.SIGTERM)) not in (signal.SIG_IGN, None):
                self._handlers[signal.SIGTERM] = handler

    def __enter__(self) -> "Monitor":
        for number in self._handlers:
            signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        self.listeners = []  # They refer to the scheduler, whose buffers should not wait for the garbage collector.
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._bar is not None:
            self._bar.close()
        if self._asked == Cause.TERMINATED:
            if self.error is not None:  # The signal is about to end the process, and the failure must not go unseen.
                traceback.print_exception(self.error)
            signal.raise_signal(signal.SIGTERM)

    @property
    def was_interrupted(self) -> bool:
        return self._asked in (Cause.INTERRUPT, Cause.TERMINATED)

    @contextlib.contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """An error inside asks for an orderly stop. The first is kept, to be raised once the work is safe."""
        try:
            yield
        except KeyboardInterrupt:
            if self.was_interrupted:  # A second one gives the work up.
                raise
            self._asked = Cause.INTERRUPT
        except BaseException as error:
            if self.error is None:
                self.error, self._asked = error, self._asked or Cause.ERROR
            else:
                self.error.add_note(f"After it, gdjax also met {error!r}.")

    def patience(self) -> Callable[[], bool]:
        """Whether to give up a wait that begins now: once it has taken a whole time limit, or at a signal."""
        deadline = time.monotonic() + max(self.time_limit, 1)
        return lambda: self.was_interrupted or time.monotonic() > deadline

    def extend(self, seconds: float) -> None:
        self._deadline += seconds

    def cause(self) -> Cause:
        """Why to stop now. With no reason it is `RUNNING`, which is false."""
        return self._asked or (Cause.TIME_LIMIT if time.monotonic() >= self._deadline else Cause.RUNNING)

    def sync(self, summary: Callable[[], Summary], is_last: bool) -> None:
        if time.monotonic() >= self._bar_time:
            self._show(summary())
        for listener in self.listeners:
            with self.keeping_errors():
                if listener(is_last or bool(self.cause())):
                    self._asked = self._asked or Cause.CALLBACK

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self.was_interrupted:
            raise KeyboardInterrupt
        self._asked = Cause.INTERRUPT if number == signal.SIGINT else Cause.TERMINATED

    def _show(self, summary: Summary) -> None:
        with warnings.catch_warnings(action="ignore"):  # tqdm warns that a notebook without widgets gets a text bar.
            from tqdm.auto import tqdm  # It is slow to import, and most calls never show a bar.

        text = f"{summary.finished:,}/{summary.runs:,} runs finished, best loss {summary.best_loss:.4g}"
        if self._bar is None:
            self._bar = tqdm(total=self._max_steps, initial=summary.step, unit="step", unit_scale=True, postfix=text)
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(summary.step - self._bar.n)
