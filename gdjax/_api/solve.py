"""From a call to its result: on the host's scheduler, or inside the caller's JAX transformation."""

import functools
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax

from gdjax._api import differentiate, eager
from gdjax._api.assemble import fields_of_job, fields_of_report
from gdjax._api.options import Options
from gdjax._api.prepare import prepare
from gdjax._descent.status import Cause
from gdjax._engine import call_record, checkpoint, traced
from gdjax._engine.call_record import CallRecord
from gdjax._engine.job import Job
from gdjax._engine.machine import Machine
from gdjax._engine.monitor import Monitor
from gdjax._engine.scheduler import Scheduler
from gdjax._results.result import Interrupted, Outcome
from gdjax._results.runs import Sweep

R = TypeVar("R", bound=Outcome)

_CHEAP_SECONDS = 0.1  # After a snapshot that took longer to fetch, the callback waits four times as long.


def solve(kind: type[R], options: Options) -> R:
    debugs_nans, is_eager = jax.debug_nans.value, jax.config.jax_disable_jit  # type: ignore[attr-defined]
    # The guards compute with NaN on purpose, and the loops exist only compiled. So JAX's debugging switches are off
    # inside, and apply to calls of the user's function before and after.
    with jax.debug_nans(False), jax.disable_jit(False):
        job = prepare(options, is_sweep=kind is Sweep)
        if kind is Sweep and not job.grid.shape:
            raise ValueError("sweep has no axis: wrap the values to try in gdjax.over(...), or call gdjax.minimize.")
        differentiate.check(job, options.differentiate)
        if traced.is_tracing():
            return _traced(kind, job, options)
        if is_eager:
            with jax.disable_jit():
                eager.evaluate(options, job, 0, eager.start_of(job, 0), eager.as_traced(job, eager.args_of(job, 0)), 0)
        result = _on_host(kind, job, options)
    if debugs_nans:
        eager.replay_failure(options, job, result)
    return result


def _traced(kind: type[R], job: Job, options: Options) -> R:
    for name in ("progress", "callback", "time_limit", "resume", "prune", "devices"):
        if getattr(options, name) is not None and getattr(options, name) is not False:
            raise TypeError(f"{name} needs the host, so it cannot be used under jax.jit, jax.vmap or jax.grad.")
    fields = fields_of_report(job, *differentiate.solve(job, options.differentiate), Cause.BUDGET)
    return kind.of(fields_of_job(job) | fields | {"checkpoint": None})


def _on_host(kind: type[R], job: Job, options: Options) -> R:
    machine, monitor = (
        Machine(options.devices, job.grid.is_sweep),
        Monitor(job.max_steps, options.progress, options.time_limit),
    )
    with monitor, Scheduler(job, machine, monitor) as scheduler:
        record = call_record.describe(job)
        scheduler.begin()
        if options.resume is not None:
            checkpoint.restore(scheduler, record, options.resume)
        if options.callback is not None:
            monitor.callback = _Snapshots(kind, scheduler, record, options.callback).offer
        ending = scheduler.descend(options.prune)
        fields = fields_of_job(job) | fields_of_report(job, *scheduler.report(), ending)
        saved = checkpoint.capture(scheduler, record)
    result = kind.of(fields, lambda _: {"checkpoint": saved()})
    if monitor.was_interrupted or ending == Cause.INTERRUPT:
        raise Interrupted(result)
    return result


class _Snapshots:
    """Hands the callback the result so far, which leaves the device only as far as it is read."""

    def __init__(
        self, kind: type[Outcome], scheduler: Scheduler, record: CallRecord, callback: Callable[..., object]
    ) -> None:
        self._kind, self._scheduler, self._record, self._callback = kind, scheduler, record, callback
        self._next_time = 0.0

    def offer(self, is_last: bool) -> object:
        is_shared = self._scheduler.machine.processes > 1
        if time.monotonic() < self._next_time and not (is_last or is_shared):
            return False
        lock, fetch_once = threading.Lock(), functools.cache(self._fetch)

        def fetch(name: str) -> Mapping[str, object]:
            """The callback may read the snapshot in another thread, or inside a JAX transformation."""
            with lock, jax.core.eval_context():
                return fetch_once(name == "checkpoint")

        snapshot = self._kind.of(fields_of_job(self._scheduler.job), fetch)
        if is_shared:  # Fetching takes every process, whichever of them reads.
            snapshot.__getstate__()
        reference = weakref.ref(snapshot)
        try:
            return self._callback(snapshot)
        finally:
            del snapshot
            if (kept := reference()) is not None:  # The next chunk will overwrite the state that it refers to.
                kept.__getstate__()

    def _fetch(self, is_checkpoint: bool) -> Mapping[str, object]:
        if is_checkpoint:
            return {"checkpoint": checkpoint.capture(self._scheduler, self._record)()}
        started = time.monotonic()
        fields = fields_of_report(self._scheduler.job, *self._scheduler.report(), Cause.RUNNING)
        if (seconds := time.monotonic() - started) > _CHEAP_SECONDS:
            self._next_time = time.monotonic() + 4 * seconds
        return fields
