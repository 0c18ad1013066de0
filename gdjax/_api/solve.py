"""From a call to its result: on the host's scheduler, or inside the caller's JAX transformation."""

import contextlib
import functools
from dataclasses import replace
from typing import TypeVar, cast

import jax
import numpy as np

from gdjax._api import assemble, differentiate, eager, narrowing
from gdjax._api.snapshots import Snapshots
from gdjax._build.build import build
from gdjax._build.job import Job
from gdjax._build.options import Options
from gdjax._engine import traced
from gdjax._engine.feed import Feeds
from gdjax._engine.machine import Machine
from gdjax._engine.monitor import Monitor
from gdjax._engine.scheduler import Policy, Scheduler
from gdjax._inputs.data import Window
from gdjax._lowering.tiling import Stage
from gdjax._results.outcome import Later, Outcome
from gdjax._results.result import Interrupted
from gdjax._results.runs import Sweep
from gdjax._resume import call_record, identity
from gdjax._resume.autosave import Autosave, autosave
from gdjax._resume.checkpoint import Keeper
from gdjax._resume.restore import restore
from gdjax._resume.rows import inherit_rows
from gdjax._solver.status import Cause

R = TypeVar("R", bound=Outcome)


def solve(kind: type[R], options: Options) -> R:
    debugs_nans, is_eager = jax.debug_nans.value, jax.config.jax_disable_jit  # type: ignore[attr-defined]
    is_traced, is_sweep = traced.is_tracing(), kind is Sweep
    machine = Machine(options.devices, may_share=is_sweep and not is_traced)
    # The guards compute with NaN on purpose, and the loops exist only compiled. So JAX's debugging switches are off
    # inside, and apply to calls of the user's function before and after. Each run lives on one device, not on a mesh.
    no_mesh = contextlib.nullcontext() if is_traced else jax.set_mesh(None)
    with jax.debug_nans(False), jax.disable_jit(False), no_mesh, machine.peers.closing():
        if is_traced:
            return cast(R, _traced(_job(options, is_sweep, machine), options))
        job, result = _on_host(options, is_sweep, machine, is_eager)
    if debugs_nans:
        eager.replay_failure(options, job, result)
    return cast(R, result)


def _job(
    options: Options, is_sweep: bool, machine: Machine, window: Window | None = None, earlier: Outcome | None = None
) -> Job:
    job = build(options, is_sweep, machine.platform, window, may_freeze=call_record.frozen_in(earlier))
    if is_sweep and not job.grid.shape:
        raise ValueError("sweep has no axis: wrap the values to try in gdjax.over(...), or call gdjax.minimize.")
    differentiate.check(job, options.differentiate)
    if window is None:
        narrowing.check_start(options, job)
    return job


def _traced(job: Job, options: Options) -> Outcome:
    if job.trunk is not None:
        raise TypeError("A result as x0 needs the host. Under jax.jit, jax.vmap or jax.grad, give its params instead.")
    for name in ("progress", "callback", "time_limit", "resume", "checkpoint", "prune", "keep_params", "devices"):
        if getattr(options, name) is not None and getattr(options, name) is not False:
            raise TypeError(f"{name} needs the host, so it cannot be used under jax.jit, jax.vmap or jax.grad.")
    return assemble.outcome(job, *assemble.of_report(job, *differentiate.solve(job, options.differentiate)), None)


def _on_host(options: Options, is_sweep: bool, machine: Machine, is_eager: bool) -> tuple[Job, Outcome]:
    max_steps, has_file = options.checked_max_steps, options.checkpoint is not None
    monitor = Monitor(max_steps, options.progress, options.time_limit, catches_sigterm=has_file)
    with contextlib.ExitStack() as held:
        file = held.enter_context(autosave(options.checkpoint, machine.peers))
        earlier = file.load() if file and file.path.exists() else options.resume
        feeds = None if options.loader is None else Feeds(options.loader, max_steps, monitor.cause)
        if feeds:
            held.callback(feeds.close)
        job = _job(options, is_sweep, machine, feeds.first_window if feeds else None, earlier)
        if feeds:
            feeds.check = narrowing.ItemCheck(options, job)
            feeds.check([feeds.first_item])
        if is_eager:
            with jax.disable_jit():
                eager.evaluate_start(options, job)
        scheduler = Scheduler(job, machine, monitor, feeds, Policy(options.prune, options.keep_params, has_file))
        # The monitor may hand on a signal that ends the process, so the file's lock is freed before it.
        with monitor, held.pop_all(), scheduler:
            result = _descend(options, scheduler, file, earlier)
    if (error := monitor.error) is not None:
        if result is not None:
            vars(error)["result"] = result
            error.add_note("This exception's `result` holds gdjax's work so far.")
        raise error
    if result is None:
        raise KeyboardInterrupt
    if monitor.was_interrupted or np.any((result.cause == Cause.INTERRUPT) | (result.cause == Cause.TERMINATED)):
        raise Interrupted(result)
    return job, result


def _descend(options: Options, scheduler: Scheduler, file: Autosave | None, earlier: Outcome | None) -> Outcome | None:
    """The result, if any run has begun. Once the runs have, the monitor keeps any error."""
    job, machine, monitor = scheduler.job, scheduler.machine, scheduler.monitor
    identity.check_peers(machine, job, options.prune, earlier)
    keeper = Keeper(job, machine.platform, options.prune)
    if earlier is not None:
        restore(scheduler, keeper, earlier, file.path if file and earlier is not options.resume else None)
    inherit_rows(scheduler)
    if file and job.grid.is_sweep:  # Results then refer to frozen leaves on disk, which no save writes again.
        job = replace(job, layout=replace(job.layout, fixed=file.store_once(job.layout.fixed)))
    so_far = functools.partial(_result, options, job, scheduler, keeper)
    if options.callback is not None:
        monitor.listeners.append(Snapshots(scheduler, keeper, options.callback))
    if file:
        monitor.listeners.append(file.listener(functools.partial(so_far, "finish", Cause.RUNNING)))
        scheduler.store = file.store
    ending, result = Cause.ERROR, None
    with monitor.keeping_errors():
        ending = scheduler.descend()
    is_whole = monitor.error is None or not scheduler.drop_lost_runs()  # Otherwise the last save has more.
    with monitor.keeping_errors():
        result = so_far("finish", ending) if scheduler.has_begun else None
    with monitor.keeping_errors():
        if result is None and scheduler.has_begun:
            result = so_far("salvage", ending)
        if file and is_whole and result is not None:
            file.save(result)
        if result is not None and np.any(result.cause == Cause.NARROWED):
            raise ValueError(narrowing.REFUSAL)
    with monitor.keeping_errors():
        machine.peers.close(monitor.error)
    return result


def _result(options: Options, job: Job, scheduler: Scheduler, keeper: Keeper, stage: Stage, ending: Cause) -> Outcome:
    """An answer that will be refused must never stand in a file as converged."""
    parts = scheduler.all_parts(stage)
    findings = assemble.of_parts(job, parts, scheduler.history(), ending)
    result = assemble.outcome(job, *findings, Later(keeper.capture(parts)))
    if narrowing.is_answer_spoilt(options, job, result):
        return result.with_columns(cause=np.where(result.converged, np.int32(Cause.NARROWED), result.cause)[()])
    return result
