"""Compiled stages, and the bounded cache that holds them. It holds programs and shapes, never arrays."""

import copy
import functools
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import replace
from typing import NamedTuple, cast

import jax
from jax import Array, ShapeDtypeStruct

from gdjax._descent import guarded
from gdjax._descent.objective import STEP
from gdjax._descent.run import Run
from gdjax._lowering import window, xla_options
from gdjax._lowering.one_kernel import as_one_kernel
from gdjax._lowering.profile import Profile
from gdjax._lowering.strategy import Strategy
from gdjax._lowering.tile import ProblemDef
from gdjax._lowering.tiling import CHANGES_STATE, Stage, over_tiles
from gdjax._tracing.precision import precision
from gdjax._tracing.program import programs_in
from gdjax._tracing.trees import Leaves, byte_count, example

CACHED_PROBLEMS = 32
_SHORT_STEP = 100


class Signature(NamedTuple):
    """All that a problem's compilations depend on. Each array stands as its shape and type in one lane."""

    definition: ProblemDef
    per_lane: tuple[ShapeDtypeStruct, ...]
    shared: tuple[ShapeDtypeStruct, ...]
    x0: tuple[ShapeDtypeStruct, ...]
    x64: bool
    random_bits: bool

    @classmethod
    def of(cls, definition: ProblemDef, per_lane: Leaves, shared: Leaves, x0: Leaves) -> "Signature":
        first, second, third = (tuple(map(example, leaves)) for leaves in (per_lane, shared, x0))
        return cls(definition, first, second, third, jax.enable_x64.value, jax.threefry_partitionable.value)


class Progress(NamedTuple):
    """All that the scheduler needs to know of each lane."""

    cause: Array
    step: Array
    loss: Array


class Programs:
    """One problem's stages, compiled for each strategy and device that asks for them.

    A stage takes `(shared, per_lane, *inputs)`, with `plan.capacity` lanes in front of all but `shared` and scalars.
    It returns `(output, progress), witness`, where the witness is that of `as_one_kernel` and may be dropped.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self._compiled: dict[tuple[Stage, Strategy, jax.Device], Future[jax.stages.Compiled]] = {}
        self._variants: dict[Signature, Programs] = {}
        # Only leaves go in as arguments, since JAX's own caches would keep the problem's programs alive.
        fill, leaves = signature.definition.fill, (list(signature.per_lane), list(signature.shared))
        self.run, self._row = jax.eval_shape(
            lambda leaves, x0: guarded.start(fill(*leaves), x0), leaves, list(signature.x0)
        )
        self._has_minibatches = fill(*leaves).has_minibatches
        step = jax.make_jaxpr(lambda leaves, run: guarded.step(fill(*leaves), run))(leaves, self.run)
        differs = [True] * len(signature.per_lane) + [False] * len(signature.shared)
        differs += [leaf is not self.run.step for leaf in jax.tree.leaves(self.run)]
        self.profile = replace(
            Profile.of(step, differs),
            calls_host=any(program.calls_host for program in programs_in(fill(*leaves))),
            row_bytes=byte_count(self._row),
            sync_period=guarded.sync_period(fill(*leaves)),
            in_window=functools.cache(lambda: window.size(fill, self.run, *cast(tuple[Leaves, Leaves], leaves))),
        )

    def variant(self, signature: Signature) -> "Programs":
        """The stages of the same runs on other items of a stream, or with another pass over the data."""
        if signature != self.signature and signature not in self._variants:
            self._variants[signature] = variant = copy.copy(self)
            variant.signature, variant._compiled, variant._variants = signature, {}, {}
        return self._variants.get(signature, self)

    def get(self, stage: Stage, plan: Strategy, device: jax.Device) -> jax.stages.Compiled:
        return self._compiled[stage, plan, device].result()

    def has(self, stage: Stage, plan: Strategy, device: jax.Device) -> bool:
        return (stage, plan, device) in self._compiled

    def start(self, stages: list[Stage], plan: Strategy, device: jax.Device, pool: Executor) -> None:
        """Lower the stages here, where the caller's JAX settings hold. The `pool` compiles them meanwhile."""
        for stage in (stage for stage in stages if not self.has(stage, plan, device)):
            with precision(is_exact=True, platform=device.platform):  # These are gdjax's own products.
                self._compiled[stage, plan, device] = pool.submit(self._compiler(stage, plan, device))

    def wait(self, stage: Stage, plan: Strategy, device: jax.Device, pool: Executor) -> None:
        """After this, any thread can `get` a stage that was started."""
        if isinstance(self._compiled[stage, plan, device].exception(), jax.errors.JaxRuntimeError):
            # XLA drops options in time. Without them, the code is only slower.
            with precision(is_exact=True, platform=device.platform):
                plain = self.trace(stage, replace(plan, one_kernel=False), device).lower()
            self._compiled[stage, plan, device] = pool.submit(plain.compile)

    def _compiler(self, stage: Stage, plan: Strategy, device: jax.Device) -> Callable[[], jax.stages.Compiled]:
        # A review is many times as long as a step, and XLA compiles a long program far sooner as separate kernels.
        if stage == "review" or (stage == "quick_review" and self.profile.equations > _SHORT_STEP):
            plan = replace(plan, one_kernel=False)
        traced, options = self.trace(stage, plan, device), {}
        if device.platform == "cpu":
            options = xla_options.for_cpu(stage, plan, traced.jaxpr.jaxpr, self._has_minibatches)
        return functools.partial(traced.lower().compile, cast(dict[str, str | bool], options))

    def trace(self, stage: Stage, plan: Strategy, device: jax.Device) -> jax.stages.Traced:
        def widen(leaf: ShapeDtypeStruct) -> ShapeDtypeStruct:
            return ShapeDtypeStruct((plan.capacity, *leaf.shape), leaf.dtype)

        signature, place = self.signature, jax.sharding.make_single_device_sharding(device)
        per_lane, x0, run = jax.tree.map(widen, (list(signature.per_lane), list(signature.x0), self.run))
        inputs = {"begin": (x0,), "advance": (run, STEP, STEP), "score": (run,)}.get(stage, (run, x0))
        if "review" in stage:  # These differentiate the gradient, which the rewrites do not allow.
            plan = replace(plan, rewrites=(), rows_last=False)
        layout = plan if stage in CHANGES_STATE else plan.for_one_pass()

        def run_stage(shared: Leaves, per_lane: Leaves, *inputs: object) -> tuple[object, Progress | None]:
            output = over_tiles(stage, signature.definition, layout, self._row, shared, per_lane, *inputs)
            return output, _progress(jax.tree.leaves(output, is_leaf=lambda part: isinstance(part, Run))[0])

        fun = as_one_kernel(run_stage) if plan.one_kernel else lambda *inputs: (run_stage(*inputs), None)
        # A callback may raise, and the state must outlive that.
        donated = (2,) if stage in CHANGES_STATE and not self.profile.calls_host else ()
        program = jax.jit(fun, in_shardings=place, out_shardings=place, donate_argnums=donated)
        return program.trace(list(signature.shared), per_lane, *inputs)


programs = functools.lru_cache(CACHED_PROBLEMS)(Programs)


def _progress(run: object) -> Progress | None:
    """As outputs of their own, these can be read without keeping the run's buffers from being donated."""
    return Progress(run.state.cause, run.step, (run.best or run.state.point).loss) if isinstance(run, Run) else None
