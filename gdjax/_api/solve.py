"""From a call to its result: on the host's scheduler, or inside the caller's JAX transformation."""

import contextlib
from typing import TypeVar

import jax
import numpy as np

from gdjax._api import differentiate, eager, narrowing
from gdjax._api.assemble import fields_of_job, fields_of_report
from gdjax._api.listeners import Snapshots, autosave
from gdjax._api.options import Options
from gdjax._api.prepare import prepare
from gdjax._descent.history import Log
from gdjax._descent.report import Report
from gdjax._descent.status import Cause
from gdjax._engine import traced
from gdjax._engine.feed import Feed
from gdjax._engine.job import Job
from gdjax._engine.machine import Machine
from gdjax._engine.monitor import Monitor
from gdjax._engine.scheduler import Scheduler
from gdjax._inputs.data import Window
from gdjax._inputs.loaders import Loader
from gdjax._results.result import Interrupted, Outcome
from gdjax._results.runs import Sweep
from gdjax._resume import identity
from gdjax._resume.checkpoint import Keeper
from gdjax._resume.restore import restore

R = TypeVar("R", bound=Outcome)


def solve(kind: type[R], options: Options) -> R:
    debugs_nans, is_eager = jax.debug_nans.value, jax.config.jax_disable_jit  # type: ignore[attr-defined]
    is_traced, loader = traced.is_tracing(), _loader(options)
    machine = Machine(options.devices, may_share=kind is Sweep and not is_traced)
    # The guards compute with NaN on purpose, and the loops exist only compiled. So JAX's debugging switches are off
    # inside, and apply to calls of the user's function before and after. Each run lives on one device, not on a mesh.
    no_mesh = contextlib.nullcontext() if is_traced else jax.set_mesh(None)
    with (
        jax.debug_nans(False),
        jax.disable_jit(False),
        no_mesh,
        machine.peers.closing(),
        contextlib.ExitStack() as held,
    ):
        if is_traced:
            return _traced(kind, _job(kind, options, machine), options)
        max_steps = options.checked_max_steps()
        monitor = Monitor(
            max_steps, options.progress, options.time_limit, catches_sigterm=options.checkpoint is not None
        )
        feed = None if loader is None else held.enter_context(Feed(loader, max_steps))
        job = _job(kind, options, machine, feed.first_window(monitor.cause) if feed else None)
        if feed:
            feed.check = narrowing.ItemCheck(options, job)
            feed.check([feed.first])
        if is_eager:
            with jax.disable_jit():
                eager.evaluate_start(options, job)
        result = _on_host(kind, options, Scheduler(job, machine, monitor, feed))
    if debugs_nans:
        eager.replay_failure(options, job, result)
    return result


def _loader(options: Options) -> Loader | None:
    loaders = [leaf for leaf in jax.tree.leaves(options.args) if isinstance(leaf, Loader)]
    if len(loaders) > 1:
        raise TypeError("args holds more than one gdjax.stream: zip the iterables, and stream that.")
    return loaders[0] if loaders else None


def _job(kind: type[Outcome], options: Options, machine: Machine, window: Window | None = None) -> Job:
    job = prepare(options, kind is Sweep, machine.platform, window)
    if kind is Sweep and not job.grid.shape:
        raise ValueError("sweep has no axis: wrap the values to try in gdjax.over(...), or call gdjax.minimize.")
    differentiate.check(job, options.differentiate)
    return job


def _traced(kind: type[R], job: Job, options: Options) -> R:
    for name in ("progress", "callback", "time_limit", "resume", "checkpoint", "prune", "devices"):
        if getattr(options, name) is not None and getattr(options, name) is not False:
            raise TypeError(f"{name} needs the host, so it cannot be used under jax.jit, jax.vmap or jax.grad.")
    fields = fields_of_report(job, *differentiate.solve(job, options.differentiate), Cause.BUDGET)
    return kind.of(fields_of_job(job) | fields | {"checkpoint": None})


def _on_host(kind: type[R], options: Options, scheduler: Scheduler) -> R:
    job, machine, monitor = scheduler.job, scheduler.machine, scheduler.monitor
    with monitor, scheduler, autosave(options.checkpoint, machine.peers) as file:
        saved = file.load() if file else None
        earlier = options.resume if saved is None else saved
        identity.check_peers(machine, job, options.prune, earlier)
        keeper = Keeper(scheduler, options.prune)

        def result_of(report: tuple[Report, Log | None], ending: Cause) -> R:
            """An answer that will be refused must never stand in a file as converged."""
            fields, in_order = fields_of_job(job) | fields_of_report(job, *report, ending), keeper.capture()
            result = kind.of(fields, lambda _: {"checkpoint": in_order()})
            if not narrowing.is_answer_spoilt(options, job, result):
                return result
            cause = np.where(result.converged, np.int32(Cause.NARROWED), result.cause)[()]
            return kind.of(fields | {"cause": cause, "checkpoint": result.checkpoint})

        scheduler.begin()
        if earlier is not None:
            restore(keeper, earlier, file.path if file and earlier is saved else None)
        if options.callback is not None:
            monitor.listeners.append(Snapshots(kind, scheduler, keeper, options.callback))
        if file:
            monitor.listeners.append(file.listener(lambda: result_of(scheduler.report(), Cause.RUNNING)))
        ending, result = Cause.ERROR, None
        with monitor.keeping_errors():
            ending = scheduler.descend(options.prune)
        with monitor.keeping_errors():
            result = result_of(scheduler.report(), ending)
        with monitor.keeping_errors():
            result = result_of(scheduler.salvage(), ending) if result is None else result
            if file:
                file.save(result)
            if np.any(result.cause == Cause.NARROWED):
                raise ValueError(narrowing.REFUSAL)
        with monitor.keeping_errors():
            machine.peers.close(monitor.error)
    if (error := monitor.error) is not None:
        if result is not None:
            vars(error)["result"] = result
            error.add_note("This exception's `result` holds gdjax's work so far.")
        raise error
    assert result is not None
    if monitor.was_interrupted or ending in (Cause.INTERRUPT, Cause.TERMINATED):
        raise Interrupted(result)
    return result
