"""From the user's optax transformation, factory or schedule to programs."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, ShapeDtypeStruct
from jax.extend.core import ClosedJaxpr

from gdjax._build.freezing import frozen_leaves
from gdjax._build.parts import by_part
from gdjax._inputs.layout import Layout
from gdjax._solver.objective import STEP, Evaluation, Objective
from gdjax._solver.optimizers import Optax, Traits
from gdjax._solver.tolerance import tolerance_of
from gdjax._tracing.packing import Packing, on_packs
from gdjax._tracing.program import Program, trace
from gdjax._tracing.trees import Leaves, Structure, Swept, cast_like, common_type, example, is_numeric, split
from gdjax._tracing.types import ArrayTree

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

    def make(bound: Leaves) -> optax.GradientTransformation:
        if callable(optimizer):
            return _from_factory(optimizer, settings.fill(bound), point.loss.dtype)
        return cast(optax.GradientTransformation, optimizer)

    # A Python loop lets the state grow, as from the integer 0 to an array of floats. A compiled loop must start so.
    rule, searched = _OnPacks(make, params, packing), None
    while not rule.is_settled or (rule.searches and searched is None):
        searched = objective if rule.searches else None  # Only a line search needs the function and its data.
        seen = point if rule.searches else point._replace(model_state=[])
        first = trace("optimizer", rule.init, bound, point.params, lift_numbers=True)
        later = trace("optimizer", rule.update, bound, first.outputs, searched, seen, lift_numbers=True)

    counters, kinds, searches = _counters(first, later), rule.kinds, rule.searches
    first_param = len(jax.tree.leaves((first.outputs, searched, point.step)))
    read = set().union(*later.sources()[: len(point.params)])
    count = sum(map(len, packing.packs))
    if rule.on_leaves is None:
        first_gradient = len(bound) + first_param + len(jax.tree.leaves((point.params, point.loss)))
        update = later.code.jaxpr, first_gradient, len(bound)
    else:
        update = rule.on_leaves.jaxpr, count, 2 * count
    traits = Traits(
        may_pause=bool(first.outputs) and not searches,  # A line search that returns zero has given up.
        reads_step=bool(counters),
        searches=searches,
        may_freeze=not searches,
        has_schedule=bool(kinds & {"ScaleByScheduleState", "WrappedScheduleState"}) and "MultiStepsState" not in kinds,
        reads_params=not searches and not read.isdisjoint(range(first_param, first_param + len(point.params))),
        tolerance=tolerance_of(*update, packing),
        frozen=() if searches else frozen_leaves(*update, count),
        counters=counters,
    )
    return Optax(first, later, traits)


class _OnPacks:
    """A transformation as two functions of packs, and what tracing them has shown."""

    def __init__(
        self, make: Callable[[Leaves], optax.GradientTransformation], params: Structure[ArrayTree], packing: Packing
    ) -> None:
        self._make, self._params, self._packing = make, params, packing
        self._types: list[ShapeDtypeStruct] = []  # Those that hold every state so far.
        self.is_settled = False  # Whether the last update returned a state that its own types hold.
        self.kinds: set[str] = set()
        self.searches = False
        self.on_leaves: ClosedJaxpr | None = None  # The update before its leaves were packed, if any were.

    def init(self, bound: Leaves, packs: Leaves) -> Leaves:
        def on_leaves(leaves: Leaves) -> Leaves:
            state = self._make(bound).init(self._params.fill(leaves))
            self.kinds = _kinds_in(state)
            for kind in self.kinds & _REFUSED.keys():
                raise ValueError(
                    f"optimizer: {_REFUSED[kind]}, which gdjax does not support. Use it in a loop of your own."
                )
            leaves, self._state = split(state, is_numeric)
            leaves = [jnp.asarray(leaf, jnp.result_type(leaf)) for leaf in leaves]
            leaves = _as_types(leaves, self._types) if self._types else leaves
            self._state_packing = self._packing.for_state(leaves)
            return leaves

        return on_packs(on_leaves, packs, self._packing, lambda: self._state_packing)[0]

    def update(
        self, bound: Leaves, state: Leaves, objective: Objective | None, point: Evaluation
    ) -> tuple[Leaves, Leaves]:
        params, packing = self._params, self._packing
        count = sum(map(len, packing.packs))

        def value_fn(tree: ArrayTree) -> Array:
            self.searches = True
            return point.loss if objective is None else objective.value_fn(point)(packing.pack(jax.tree.leaves(tree)))

        def on_leaves(leaves: Leaves) -> Leaves:
            x, grad, old = leaves[:count], leaves[count : 2 * count], leaves[2 * count :]
            downhill = params.fill(g.conj() if jnp.iscomplexobj(g) else g for g in grad)
            extra = {"value": point.loss, "grad": params.fill(grad), "value_fn": value_fn}
            rule = optax.with_extra_args_support(self._make(bound))
            with jax.numpy_dtype_promotion("standard"):  # A Python 0 in the state has become an array of integers.
                updates, new = rule.update(downhill, self._state.fill(old), params.fill(x), **extra)
            new = list(map(jnp.asarray, split(new, is_numeric)[0]))
            self._types = _types_for(old, new)
            self.is_settled = self._types == [ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in old]
            return _to_add(jax.tree.leaves(updates), x, packing) + (_as_types(new, old) if self.is_settled else old)

        both = Packing(packing.packs + self._state_packing.packs)
        inputs = point.params + point.grad + state
        packs, self.on_leaves = on_packs(on_leaves, inputs, Packing(packing.packs + both.packs), lambda: both)
        return packs[: len(packing.packs)], packs[len(packing.packs) :]


def _types_for(old: Leaves, new: Leaves) -> list[ShapeDtypeStruct]:
    """The shapes and types that hold the state both before and after an update."""
    mend = "make its init return a state like the one that its update returns"
    if len(old) != len(new):
        raise TypeError(f"optimizer turns a state of {len(old)} arrays into one of {len(new)}: {mend}.")
    types = []
    for before, after in zip(old, new, strict=True):
        if before.shape not in (after.shape, ()):
            raise TypeError(f"optimizer turns a state of shape {before.shape} into one of {after.shape}: {mend}.")
        types.append(ShapeDtypeStruct(after.shape, common_type(before.dtype, after.dtype)))
    return types


def _to_add(updates: Leaves, params: Leaves, packing: Packing) -> Leaves:
    """Each update in the type in which optax adds it to its parameter. Those of one pack share the widest."""
    with jax.numpy_dtype_promotion("standard"):
        sums = [jnp.result_type(x, update) for x, update in zip(params, updates, strict=True)]
    widest = [dtype for pack in packing.group(sums) for dtype in [functools.reduce(common_type, pack)] * len(pack)]
    return _as_types(updates, [ShapeDtypeStruct(x.shape, dtype) for x, dtype in zip(params, widest, strict=True)])


def _as_types(leaves: Leaves, types: Sequence[Array | ShapeDtypeStruct]) -> Leaves:
    pairs = zip(cast_like(leaves, list(types)), types, strict=True)
    return [leaf if leaf.shape == like.shape else jnp.broadcast_to(leaf, like.shape) for leaf, like in pairs]


_trace_once = functools.lru_cache(32)(_trace)


def trace_schedule(schedule: Callable[[Array], Array]) -> Program[Array]:
    bound, structure = split(schedule, lambda leaf: isinstance(leaf, Swept))

    def rate(bound: Leaves, step: Array) -> Array:
        return jnp.reshape(structure.fill(bound)(step), ())

    return trace("learning_rate", rate, bound, STEP, lift_numbers=True)


def is_transformation(value: object) -> TypeGuard[optax.GradientTransformation]:
    return callable(getattr(value, "init", None)) and callable(getattr(value, "update", None)) and not callable(value)


def _from_factory(
    factory: Callable[..., object], settings: Settings, loss_type: np.dtype
) -> optax.GradientTransformation:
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
        return by_part(lambda rate: make(learning_rate=rate), rates, owners, loss_type)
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
