"""Compiled stages, and the bounded cache that holds them. It holds programs and shapes, never arrays."""

import copy
import functools
from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future
from dataclasses import replace
from typing import NamedTuple, cast

import jax
from jax import Array, ShapeDtypeStruct
from jax.extend.core import Jaxpr
from jax.tree_util import PyTreeDef

from gdjax._lowering import window, xla_options
from gdjax._lowering.interpreted import Interpreted
from gdjax._lowering.one_kernel import as_one_kernel
from gdjax._lowering.profile import Profile
from gdjax._lowering.segments import Remembering, Target
from gdjax._lowering.staged import Staged
from gdjax._lowering.strategy import Strategy
from gdjax._lowering.tile import SolverDef
from gdjax._lowering.tiling import CHANGES_STATE, Stage, over_tiles
from gdjax._solver.history import History
from gdjax._solver.objective import STEP
from gdjax._solver.run import State
from gdjax._tracing.precision import precision
from gdjax._tracing.program import programs_in
from gdjax._tracing.trees import Leaves, byte_count, example

CACHED_PROBLEMS = 32
_SHORT_STEP = 100
_BLANK_WORK = 2**22
_INTERPRETED_STEP, _INTERPRETED_END = 2**16, 2**25  # The numbers that NumPy may compute at each step, and once a run.

_Key = tuple[Stage, Strategy, jax.Device]


class Signature(NamedTuple):
    """All that a solver's compilations depend on. Each array stands as its shape and type in one lane."""

    definition: SolverDef
    per_lane: tuple[ShapeDtypeStruct, ...]
    shared: tuple[ShapeDtypeStruct, ...]
    x0: tuple[ShapeDtypeStruct, ...]
    x64: bool
    random_bits: bool

    @classmethod
    def of(cls, definition: SolverDef, per_lane: Leaves, shared: Leaves, x0: Leaves) -> "Signature":
        first, second, third = (tuple(map(example, leaves)) for leaves in (per_lane, shared, x0))
        return cls(definition, first, second, third, jax.enable_x64.value, jax.threefry_partitionable.value)


class Progress(NamedTuple):
    """All that the scheduler needs to know of each lane."""

    cause: Array
    step: Array
    loss: Array


class _InNumPy(NamedTuple):
    program: Interpreted
    out_tree: PyTreeDef

    def __call__(self, inputs: Leaves, _donated: Collection[int]) -> object:
        return self.out_tree.unflatten(self.program(inputs))


_Program = Future[jax.stages.Compiled] | Staged | _InNumPy


class Programs:
    """One solver's stages, compiled for each strategy and device that asks for them.

    A stage takes `(shared, per_lane, *inputs)`, with `plan.capacity` lanes in front of all but `shared` and scalars.
    It returns its output, and the progress if it changes the state.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._compiled: dict[_Key, _Program] = {}
        self._variants: dict[Signature, Programs] = {}
        self._remembering = Remembering()
        # Only leaves go in as arguments, since JAX's own caches would keep the solver's programs alive.
        fill, leaves = signature.definition.fill, (list(signature.per_lane), list(signature.shared))

        def begin(leaves: tuple[Leaves, Leaves], x0: Leaves) -> tuple[State, History | None]:
            state, seen = fill(*leaves).init(x0)
            return state, seen.row

        self.state, self.row = jax.eval_shape(begin, leaves, list(signature.x0))
        solver = fill(*leaves)
        self._has_batches, recorder = solver.cadence.batches > 0, solver.problem.recorder
        step = jax.make_jaxpr(lambda leaves, state: fill(*leaves).step(state)[0])(leaves, self.state)
        has_streams = bool(solver.problem.objective.streams)
        differs = [True] * len(signature.per_lane) + [False] * len(signature.shared)
        differs += [leaf is not self.state.step for leaf in jax.tree.leaves(self.state)]
        self.profile = replace(
            Profile.of(step, differs),
            calls_host=any(program.calls_host for program in programs_in(solver)),
            is_plain=not Interpreted(step).foreign and not has_streams,
            searches=solver.problem.optimizer.traits.searches,
            row_bytes=byte_count(self.row),
            params_bytes=byte_count(signature.x0),
            has_metrics=recorder is not None and recorder.metrics is not None,
            sync_period=solver.cadence.sync_period,
            in_window=functools.cache(lambda: window.size(fill, self.state, *cast(tuple[Leaves, Leaves], leaves))),
        )

    def variant(self, signature: Signature) -> "Programs":
        """The stages of the same runs on other items of a stream, or with another pass over the data."""
        if signature != self.signature and signature not in self._variants:
            self._variants[signature] = variant = copy.copy(self)
            variant.signature, variant._compiled, variant._variants = signature, {}, {}
        return self._variants.get(signature, self)

    def plans(self, device: jax.Device) -> list[Strategy]:
        """Those whose steps have been compiled."""
        return [plan for stage, plan, place in self._compiled if (stage, place) == ("advance", device)]

    def start(self, stages: list[Stage], plan: Strategy, device: jax.Device, pool: Executor) -> None:
        """Lower the stages here, where the caller's JAX settings hold. The `pool` compiles them meanwhile."""
        for stage in stages:
            if (stage, plan, device) not in self._compiled:
                with precision(is_exact=True, platform=device.platform):  # These are gdjax's own products.
                    self._compiled[stage, plan, device] = self._start(stage, plan, device, pool)

    def wait(self, stage: Stage, plan: Strategy, device: jax.Device, pool: Executor) -> None:
        """After this, any thread can `call` a stage that was started."""
        program = self._compiled[stage, plan, device]
        if isinstance(program, Future) and isinstance(program.exception(), jax.errors.JaxRuntimeError):
            # XLA drops options and hints in time. Without them, the code is only slower.
            with precision(is_exact=True, platform=device.platform):
                plain = self.trace(stage, replace(plan, one_kernel=False), device).lower()
            self._compiled[stage, plan, device] = pool.submit(plain.compile)

    def call(self, key: _Key, inputs: list[object], protected: Collection[int]) -> tuple[object, Progress | None]:
        """It empties `inputs`, and may overwrite the state among them, but for the arrays whose ids are `protected`."""
        program = self._compiled[key]
        if isinstance(program, Future):
            return program.result()(*inputs)[0]
        donated = set(map(id, jax.tree.leaves(inputs[2]))).difference(protected) if self._donates(key[0]) else set()
        leaves = jax.tree.leaves(inputs)
        inputs.clear()
        return cast(tuple[tuple[object, Progress | None], None], program(leaves, donated))[0]

    def trace(self, stage: Stage, plan: Strategy, device: jax.Device) -> jax.stages.Traced:
        """Beside its result, the program returns the witness of `as_one_kernel`."""

        def widen(leaf: ShapeDtypeStruct) -> ShapeDtypeStruct:
            return ShapeDtypeStruct(leaf.shape if plan.is_bare else (plan.capacity, *leaf.shape), leaf.dtype)

        signature, place = self.signature, jax.sharding.make_single_device_sharding(device)
        per_lane, x0, state = jax.tree.map(widen, (list(signature.per_lane), list(signature.x0), self.state))
        inputs = {"begin": (x0,), "advance": (state, STEP, STEP), "score": (state,)}.get(stage, (state, x0))
        if "review" in stage:  # These differentiate the gradient, which the rewrites do not allow.
            plan = replace(plan, rewrites=(), rows_last=False)
        layout = plan if stage in CHANGES_STATE else plan.for_one_pass()

        def run_stage(shared: Leaves, per_lane: Leaves, *inputs: object) -> tuple[object, Progress | None]:
            output = over_tiles(stage, signature.definition, layout, self.row, shared, per_lane, *inputs)
            if stage != "begin" and stage not in CHANGES_STATE:
                return output, None
            # As outputs of their own, these can be read without keeping the state's buffers from being donated.
            new = cast(tuple[State, History | None], output)[0]
            return output, Progress(new.run.cause, new.step, signature.definition.fill(per_lane, shared).progress(new))

        fun = as_one_kernel(run_stage) if plan.one_kernel else lambda *inputs: (run_stage(*inputs), None)
        program = jax.jit(fun, in_shardings=place, out_shardings=place, donate_argnums=[2] * self._donates(stage))
        return program.trace(list(signature.shared), per_lane, *inputs)

    def _donates(self, stage: Stage) -> bool:
        """A callback may raise, and the state must outlive that."""
        return stage in CHANGES_STATE and not self.profile.calls_host

    def _start(self, stage: Stage, plan: Strategy, device: jax.Device, pool: Executor) -> _Program:
        if (brief := self._in_numpy(stage, plan, device)) is not None:
            return brief
        # A review is many times as long as a step, and XLA compiles a long program far sooner as separate kernels.
        if stage == "review" or (stage == "quick_review" and self.profile.equations > _SHORT_STEP):
            plan = replace(plan, one_kernel=False)
        traced, options = self.trace(stage, plan, device), self._options(stage, plan, device)
        if (plan.outlines_loss or plan.outlines_metrics) and "review" not in stage:
            work = _INTERPRETED_STEP if stage == "advance" else _INTERPRETED_END
            target = Target(device, self._options("advance", plan, device), not self.profile.calls_host, work)
            staged = Staged(traced, target, self._remembering)
            staged.start(pool)
            return staged
        return pool.submit(traced.lower().compile, cast(dict[str, str | bool], options(traced.jaxpr.jaxpr, False)))

    def _in_numpy(self, stage: Stage, plan: Strategy, device: jax.Device) -> _InNumPy | None:
        """The stage, if it is too brief to repay compiling. A start on batches may not evaluate anything."""
        is_blank = stage == "begin" and self._has_batches and device.platform == "cpu"
        if stage == "advance" or plan.outlines_metrics or not (is_blank or (plan.brief_ends and self.profile.is_plain)):
            return None
        traced = self.trace(stage, plan.plain(), device)
        program = Interpreted(traced.jaxpr)
        return (
            None if is_blank and (program.foreign or program.work > _BLANK_WORK) else _InNumPy(program, traced.out_tree)
        )

    def _options(
        self, stage: Stage, plan: Strategy, device: jax.Device
    ) -> Callable[[Jaxpr, bool], xla_options.Options]:
        if device.platform != "cpu":
            return lambda *_: {}
        return functools.partial(xla_options.for_cpu, stage, plan, self._has_batches)


programs = functools.lru_cache(CACHED_PROBLEMS)(Programs)
