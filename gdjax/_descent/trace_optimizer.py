"""From the user's optax transformation, factory or schedule to programs."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeGuard, cast

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree
from jax import Array, ShapeDtypeStruct

from gdjax._descent.objective import STEP, Evaluation, Objective
from gdjax._descent.optimizers import Optax, Traits
from gdjax._inputs.layout import Layout
from gdjax._tracing.packing import Packing, on_packs
from gdjax._tracing.program import Program, trace
from gdjax._tracing.trees import Leaves, Structure, Swept, cast_like, example, is_numeric, split

_OTHER_POINT = "reports another point than the one it differentiates"
_REFUSED = {
    "ScheduleFreeState": f"schedule_free {_OTHER_POINT}",
    "LookaheadState": f"lookahead {_OTHER_POINT}",
    "SAMState": f"sam {_OTHER_POINT}",
    "HutchinsonState": "sophia needs the objective as a keyword of its own, obj_fn",
    "DifferentiallyPrivateAggregateState": "dpsgd needs one gradient for each example",
}


class Settings(NamedTuple):
    """What a factory gets. Leaf `i` of the user's parameters has `rates[owners[i]]`."""

    rates: list[object]
    hyperparams: dict[str, object]
    owners: tuple[int, ...]


def trace_optimizer(
    optimizer: object, settings: Settings, objective: Objective, point: Evaluation, layout: Layout
) -> Optax:
    """Trace a transformation, or what a factory makes of `settings`. Swept settings are known only inside a lane."""
    bound, structure = split(settings, lambda leaf: isinstance(leaf, Swept))
    examples, inputs = jax.tree.flatten(
        jax.tree.map(example, (bound, objective, point._replace(aux=[], next_state=[])))
    )
    # Given plain numbers, one of optax's own factories captures nothing that could change, so it is traced only once.
    is_plain = all(isinstance(leaf, Swept | int | float) for leaf in jax.tree.leaves(settings))
    is_fixed = is_plain and optimizer is vars(optax).get(getattr(optimizer, "__name__", ""))
    key = tuple(map(type, structure.slots)), jax.enable_x64.value, jax.default_matmul_precision.value
    try:
        tracer = _trace_once if is_fixed else _trace
        made = tracer(optimizer, structure, layout.params_structure, layout.packing, inputs, tuple(examples), key)
    except TypeError as error:
        if not bound or not isinstance(error.__cause__, jax.errors.JAXTypeError):
            raise
        raise TypeError(
            "optimizer needs a swept setting as a plain Python number. Build one optimizer for each value, and pass "
            "optimizer=over({label: optimizer}); or, for a schedule's peak, multiply a fixed schedule by the rate."
        ) from error
    return Optax(replace(made.init_program, bound=bound), replace(made.update_program, bound=bound), made.traits)


def _trace(
    optimizer: object,
    settings: Structure[Settings],
    params: Structure[ArrayTree],
    packing: Packing,
    inputs: jax.tree_util.PyTreeDef,
    examples: tuple[ShapeDtypeStruct, ...],
    _key: object,
) -> Optax:
    bound, objective, point = jax.tree.unflatten(inputs, examples)
    states: list[tuple[Structure[optax.OptState], Packing]] = []
    kinds: set[str] = set()
    searches = []

    def make(bound: Leaves) -> optax.GradientTransformation:
        if callable(optimizer):
            return _from_factory(optimizer, settings.fill(bound), params)
        return cast(optax.GradientTransformation, optimizer)

    def init(bound: Leaves, packs: Leaves) -> Leaves:
        def on_leaves(leaves: Leaves) -> Leaves:
            state = make(bound).init(params.fill(leaves))
            kinds.update(_kinds_in(state))
            for kind in kinds & _REFUSED.keys():
                raise ValueError(
                    f"optimizer: {_REFUSED[kind]}, which gdjax does not support. Use it in a loop of your own."
                )
            leaves, structure = split(state, is_numeric)
            leaves = [jnp.asarray(leaf, jnp.result_type(leaf)) for leaf in leaves]
            states.append((structure, packing.for_state(leaves)))
            return leaves

        return on_packs(on_leaves, packs, packing, lambda: states[0][1])

    def update(bound: Leaves, state: Leaves, objective: Objective, point: Evaluation) -> tuple[Leaves, Leaves]:
        (state_structure, state_packing), count = states[0], sum(map(len, packing.packs))

        def value_fn(tree: ArrayTree) -> Array:
            searches.append(True)
            return objective.value_fn(point)(packing.pack(jax.tree.leaves(tree)))

        def on_leaves(leaves: Leaves) -> Leaves:
            x, grad, old = leaves[:count], leaves[count : 2 * count], leaves[2 * count :]
            downhill = params.fill(g.conj() if jnp.iscomplexobj(g) else g for g in grad)
            extra = {"value": point.loss, "grad": params.fill(grad), "value_fn": value_fn}
            rule = optax.with_extra_args_support(make(bound))
            updates, new = rule.update(downhill, state_structure.fill(old), params.fill(x), **extra)
            return cast_like(jax.tree.leaves(updates) + split(new, is_numeric)[0], x + old)

        both = Packing(packing.packs + state_packing.packs)
        packs = on_packs(
            on_leaves, point.params + point.grad + state, Packing(packing.packs + both.packs), lambda: both
        )
        return packs[: len(packing.packs)], packs[len(packing.packs) :]

    first = trace("optimizer", init, bound, point.params, lift_numbers=True)
    later = trace("optimizer", update, bound, first.outputs, objective, point, lift_numbers=True)
    counters = _counters(first, later)
    first_param = len(jax.tree.leaves((first.outputs, objective, point.step)))
    read = set().union(*later.sources()[: len(point.params)])
    traits = Traits(
        may_pause=bool(first.outputs) and not searches,  # A line search that returns zero has given up.
        reads_step=bool(counters),
        searches=bool(searches),
        may_freeze=not searches,
        has_schedule=bool(kinds & {"ScaleByScheduleState", "WrappedScheduleState"}) and "MultiStepsState" not in kinds,
        reads_params=not searches and not read.isdisjoint(range(first_param, first_param + len(point.params))),
        skips_non_finite="ApplyIfFiniteState" in kinds,
        counters=counters,
    )
    return Optax(first, later, traits)


_trace_once = functools.lru_cache(32)(_trace)


def trace_schedule(schedule: Callable[[Array], Array]) -> Program[Array]:
    bound, structure = split(schedule, lambda leaf: isinstance(leaf, Swept))

    def rate(bound: Leaves, step: Array) -> Array:
        return jnp.reshape(structure.fill(bound)(step), ())

    return trace("learning_rate", rate, bound, STEP, lift_numbers=True)


def is_transformation(value: object) -> TypeGuard[optax.GradientTransformation]:
    return callable(getattr(value, "init", None)) and callable(getattr(value, "update", None)) and not callable(value)


def _from_factory(
    factory: Callable[..., object], settings: Settings, params: Structure[ArrayTree]
) -> optax.GradientTransformation:
    """The factory's transformation. With a rate for each part of `x0`, each part gets its own."""
    rates, hyperparams, owners = settings

    def make(**rate: object) -> optax.GradientTransformation:
        name = getattr(factory, "__name__", "the factory")
        try:
            inspect.signature(factory).bind(**rate, **hyperparams)
        except TypeError as error:
            raise TypeError(f"optimizer: learning_rate and hyperparams do not fit {name}: {error}.") from None
        if not is_transformation(made := factory(**rate, **hyperparams)):
            raise TypeError(f"optimizer: {name} must return an optax transformation, not {type(made).__name__}.")
        return made

    if len(rates) > 1:
        return optax.partition(
            {i: make(learning_rate=rate) for i, rate in enumerate(rates)}, lambda _: params.fill(owners)
        )
    return make(learning_rate=rates[0]) if rates else make()


def _counters(init: Program[Leaves], update: Program[tuple[Leaves, Leaves]]) -> tuple[int, ...]:
    counts = [i for i, leaf in enumerate(init.outputs) if leaf.shape == () and leaf.dtype == jnp.int32]
    at_first, later = init.sources(), update.sources()[len(update.outputs[0]) :]
    return tuple(i for i in counts if not at_first[i] and later[i] <= {i})


def _kinds_in(state: optax.OptState) -> set[str]:
    """The names of the classes that the state is made of, which tell what the transformation does."""
    kinds: set[str] = set()
    jax.tree.leaves(state, is_leaf=lambda part: bool(kinds.add(type(part).__name__)))  # type: ignore[func-returns-value]
    return kinds
