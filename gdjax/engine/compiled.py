"""Compiled stages, and the bounded cache that holds them. It holds programs and shapes, never arrays."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax import lax

from gdjax import kernel, report
from gdjax.engine import elementwise
from gdjax.engine.profile import Profile
from gdjax.engine.strategy import Strategy
from gdjax.engine.tile import Form, Tile
from gdjax.objective import STEP
from gdjax.problem import State
from gdjax.program import full_precision
from gdjax.trees import Array, Leaves, Tree, byte_count, example

_CACHED = 32
# No library fusions, which one kernel cannot call and which are slow along lanes; wide vectors where the CPU has them.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_cpu_prefer_vector_width": 512}


class Signature(NamedTuple):
    """All that a compilation depends on. Each array stands as its shape and type in one lane."""

    form: Form
    shared: tuple[Any, ...]
    own: tuple[Any, ...]
    x0: tuple[Any, ...]
    x64: bool
    random_bits: bool

    @classmethod
    def of(cls, form: Form, shared: Leaves, own: Leaves, x0: Leaves) -> "Signature":
        config: Any = jax.config
        shapes = [tuple(map(example, leaves)) for leaves in (shared, own, x0)]
        return cls(form, shapes[0], shapes[1], shapes[2], config.jax_enable_x64, config.jax_threefry_partitionable)


class Stages(NamedTuple):
    begin: Callable[..., Any]
    advance: Callable[..., Any]
    finish: Callable[..., Any]


@functools.lru_cache(_CACHED)
def survey(signature: Signature) -> tuple[Profile, State]:
    """What a step costs, and the shapes of a lane's state."""
    # Only leaves go in as arguments: JAX's own caches would keep the problem's programs alive.
    form, leaves = signature.form, (list(signature.shared), list(signature.own))
    state = jax.eval_shape(lambda leaves, x0: kernel.start(form.problem(*leaves), x0), leaves, list(signature.x0))

    def step(leaves: tuple[Leaves, Leaves], state: State, now: Array) -> Tree:
        problem = form.problem(*leaves)
        return kernel.step(problem, state, now), problem.recorder and report.current_row(problem, state)

    program, (_, row) = jax.make_jaxpr(step, return_shape=True)(leaves, state, STEP)
    differs = [False] * len(signature.shared) + [True] * len(jax.tree.leaves((signature.own, state))) + [False]
    return Profile.of(program, differs, byte_count(row)), state


@functools.lru_cache(_CACHED)
def stages(signature: Signature, plan: Strategy, device: Any) -> Stages:
    """Compile ahead of time, so that the caller's JAX settings hold whichever thread runs the result."""
    place, state = jax.sharding.make_single_device_sharding(device), survey(signature)[1]
    options = _CPU_OPTIONS if device.platform == "cpu" and (plan.one_kernel or plan.width > 1) else {}
    brief = {"xla_backend_optimization_level": 0} if plan.brief_ends else {}

    with ThreadPoolExecutor(2) as pool, full_precision():

        def build(stage: Callable[..., Tree], plan: Strategy, options: Any, lanes: Tree, *clock: Any) -> Future[Any]:
            def tiled(leaf: Any) -> Any:
                return jax.ShapeDtypeStruct((plan.tiles, plan.width, *leaf.shape), leaf.dtype)

            program = jax.jit(_over_tiles(stage, signature.form, plan), in_shardings=place, out_shardings=place)
            inputs = jax.tree.map(tiled, (list(signature.own), lanes))
            return pool.submit(program.lower(list(signature.shared), *inputs, *clock).compile, options)

        advance = build(Tile.advance, plan, options, state.without_origin(), STEP, STEP)
        begin = build(Tile.begin, plan.untiled(), options | brief, list(signature.x0))
        finish = build(Tile.finish, plan.untiled(), options | brief, state)
        return Stages(begin.result(), advance.result(), finish.result())


def _over_tiles(stage: Callable[..., Tree], form: Form, plan: Strategy) -> Callable[..., Tree]:
    def run(shared: Leaves, own: Leaves, lanes: Tree, *clock: Array) -> Tree:
        def one(inputs: Tree) -> Tree:
            return stage(Tile(form, shared, inputs[0], plan), inputs[1], *clock)

        if plan.tiles > 1:
            return lax.map(one, (own, lanes))
        return jax.tree.map(lambda leaf: leaf[None], one(jax.tree.map(lambda leaf: leaf[0], (own, lanes))))

    return elementwise.as_one_kernel(run) if plan.one_kernel else lambda *inputs: (run(*inputs), None)
