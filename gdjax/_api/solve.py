"""From a call to its result: on the host's scheduler, or inside the caller's JAX transformation."""

import contextlib
from typing import TypeVar

import jax

from gdjax._api import differentiate, eager, narrowing
from gdjax._api.assemble import fields_of_job, fields_of_report
from gdjax._api.listeners import Autosave, Snapshots
from gdjax._api.options import Options
from gdjax._api.prepare import prepare
from gdjax._descent.status import Cause
from gdjax._engine import call_record, checkpoint, traced
from gdjax._engine.feed import Feed
from gdjax._engine.job import Job
from gdjax._engine.machine import Machine
from gdjax._engine.monitor import Monitor
from gdjax._engine.scheduler import Scheduler
from gdjax._inputs.data import Loader
from gdjax._results.result import Interrupted, Outcome
from gdjax._results.runs import Sweep

R = TypeVar("R", bound=Outcome)


def solve(kind: type[R], options: Options) -> R:
    debugs_nans, is_eager = jax.debug_nans.value, jax.config.jax_disable_jit  # type: ignore[attr-defined]
    is_traced = traced.is_tracing()
    machine = Machine(options.devices, may_share=kind is Sweep and not is_traced)
    # The guards compute with NaN on purpose, and the loops exist only compiled. So JAX's debugging switches are off
    # inside, and apply to calls of the user's function before and after. Each run lives on one device, not on a mesh.
    no_mesh = contextlib.nullcontext() if is_traced else jax.set_mesh(None)
    with jax.debug_nans(False), jax.disable_jit(False), no_mesh, machine.peers.closing(), _feed(options) as feed:
        job = prepare(options, kind is Sweep, machine.platform, feed.window if feed else None)
        if kind is Sweep and not job.grid.shape:
            raise ValueError("sweep has no axis: wrap the values to try in gdjax.over(...), or call gdjax.minimize.")
        differentiate.check(job, options.differentiate)
        if is_traced:
            return _traced(kind, job, options)
        if is_eager:
            with jax.disable_jit():
                eager.evaluate_start(options, job)
        result = _on_host(kind, job, options, machine, feed)
        narrowing.check_answer(options, job, result)
    if debugs_nans:
        eager.replay_failure(options, job, result)
    return result


def _feed(options: Options) -> Feed | contextlib.nullcontext[None]:
    loaders = [leaf for leaf in jax.tree.leaves(options.args) if isinstance(leaf, Loader)]
    if len(loaders) > 1:
        raise TypeError("args holds more than one gdjax.stream: zip the iterables, and stream that.")
    if loaders and not traced.is_tracing():
        return Feed(loaders[0], options.checked_max_steps())
    return contextlib.nullcontext()


def _traced(kind: type[R], job: Job, options: Options) -> R:
    for name in ("progress", "callback", "time_limit", "resume", "checkpoint", "prune", "devices"):
        if getattr(options, name) is not None and getattr(options, name) is not False:
            raise TypeError(f"{name} needs the host, so it cannot be used under jax.jit, jax.vmap or jax.grad.")
    fields = fields_of_report(job, *differentiate.solve(job, options.differentiate), Cause.BUDGET)
    return kind.of(fields_of_job(job) | fields | {"checkpoint": None})


def _on_host(kind: type[R], job: Job, options: Options, machine: Machine, feed: Feed | None) -> R:
    file = None if options.checkpoint is None else Autosave(options.checkpoint, machine.peers)
    monitor = Monitor(job.max_steps, options.progress, options.time_limit, catches_sigterm=file is not None)
    saved = file.load() if file else None
    earlier = options.resume if saved is None else saved
    call_record.check_peers(machine.peers, job, options.prune, earlier)
    with monitor, Scheduler(job, machine, monitor, feed) as scheduler:
        keeper = checkpoint.Keeper(scheduler)

        def result_by(ending: Cause) -> R:
            fields = fields_of_job(job) | fields_of_report(job, *scheduler.report(), ending)
            in_order = keeper.capture()
            return kind.of(fields, lambda _: {"checkpoint": in_order()})

        scheduler.begin()
        if earlier is not None:
            keeper.restore(earlier, file.path if file and earlier is saved else None, options.prune is not None)
        if options.callback is not None:
            monitor.listeners.append(Snapshots(kind, scheduler, keeper, options.callback))
        if file:
            monitor.listeners.append(file.listener(lambda: result_by(Cause.RUNNING)))
        ending, result = Cause.ERROR, None
        with monitor.keeping_errors():
            ending = scheduler.descend(options.prune)
        with monitor.keeping_errors():
            result = result_by(ending)
            if file:
                file.save(result)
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
