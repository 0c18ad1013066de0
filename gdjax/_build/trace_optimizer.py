"""From the user's optax transformation, factory or schedule to programs."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, ShapeDtypeStruct
from jax.extend.core import ClosedJaxpr

from gdjax._build.adapters import Adapter, EvalParams, adapters_for, kinds_in
from gdjax._build.freezing import frozen_leaves
from gdjax._build.opt_state import StateLayout
from gdjax._build.parts import by_part
from gdjax._inputs.layout import Layout
from gdjax._solver.objective import STEP, Evaluation, Objective
from gdjax._solver.optimizers import Optax, Optimizer, Traits
from gdjax._solver.tolerance import tolerance_of
from gdjax._tracing.packing import Packing, on_packs
from gdjax._tracing.program import Program, trace
from gdjax._tracing.trees import Leaves, Structure, Swept, cast_like, common_type, example, is_numeric, split
from gdjax._tracing.types import ArrayTree


class Settings(NamedTuple):
    """What a factory gets. Leaf `i` of the user's parameters has `rates[owners[i]]`."""

    rates: list[object]
    hyperparams: dict[str, object]
    owners: tuple[int, ...]


class Traced(NamedTuple):
    optimizer: Optimizer
    layout: StateLayout = StateLayout()
    eval_params: tuple[EvalParams, ...] = ()  # What its adapters report, from the outermost in.


def trace_optimizer(
    optimizer: object, settings: Settings, objective: Objective, point: Evaluation, layout: Layout
) -> Traced:
    """Trace a transformation, or what a factory makes of `settings`. Swept settings are known only inside a lane."""
    bound, structure = split(settings, lambda leaf: isinstance(leaf, Swept))
    examples, inputs = jax.tree.flatten(
        jax.tree.map(example, (bound, objective, point._replace(aux=[], next_state=[])))
    )
    # Given plain numbers, one of optax's own factories captures nothing that could change, so it is traced only once.
    is_plain = all(isinstance(leaf, Swept | int | float) for leaf in jax.tree.leaves(settings))
    is_fixed = is_plain and optimizer is vars(optax).get(getattr(optimizer, "__name__", ""))
    key = tuple(map(type, structure.slots)), jax.enable_x64.value, jax.default_matmul_precision.value
    tracer = _trace_once if is_fixed else _trace
    traced = functools.partial(
        tracer, optimizer, structure, layout.params_structure, layout.packing, inputs, tuple(examples), key
    )
    try:
        made = _with_rate_as_number(traced) if any(map(callable, settings.rates)) else traced(False)
    except TypeError as error:
        if not bound or not isinstance(error.__cause__, jax.errors.JAXTypeError):
            raise
        raise TypeError(
            "optimizer needs a swept setting as a plain Python number. Build one optimizer for each value, and pass "
            "optimizer=over({label: optimizer}); or, for a schedule's peak, multiply a fixed schedule by the rate."
        ) from error
    rule = cast(Optax, made.optimizer)
    first, later = replace(rule.init_program, bound=bound), replace(rule.update_program, bound=bound)
    return made._replace(optimizer=Optax(first, later, rule.traits))


def _with_rate_as_number(traced: Callable[[bool], Traced]) -> Traced:
    """A factory gets a schedule as it is. One that computes with its rate is called anew with each step's."""
    try:
        return traced(False)
    except (TypeError, AttributeError) as error:
        try:
            return traced(True)
        except (TypeError, AttributeError):
            raise error from error.__cause__


def _trace(
    optimizer: object,
    settings: Structure[Settings],
    params: Structure[ArrayTree],
    packing: Packing,
    inputs: jax.tree_util.PyTreeDef,
    examples: tuple[ShapeDtypeStruct, ...],
    _key: object,
    evaluates_rates: bool,
) -> Traced:
    bound, objective, point = jax.tree.unflatten(inputs, examples)

    def make(bound: Leaves, step: Array) -> optax.GradientTransformation:
        if not callable(optimizer):
            return cast(optax.GradientTransformation, optimizer)
        given = settings.fill(bound)
        rates = [rate(step) if evaluates_rates and callable(rate) else rate for rate in given.rates]
        if len(rates) > 1 and rule.adapters:
            raise ValueError(
                "optimizer: schedule-free, SAM, lookahead and Sophia take one rate, not one for each part."
            )
        return _from_factory(optimizer, given._replace(rates=rates), point.loss.dtype)

    # A Python loop lets the state grow, as from the integer 0 to an array of floats. A compiled loop must start so.
    rule, searched = _OnPacks(make, params, packing), None
    while not rule.is_settled or (rule.evaluates and searched is None):
        searched = objective if rule.evaluates else None  # Few optimizers need the function and its data.
        seen = point if rule.evaluates else point._replace(model_state=[])
        first = trace("optimizer", rule.init, bound, point.params, lift_numbers=True)
        later = trace("optimizer", rule.update, bound, first.outputs, searched, seen, lift_numbers=True)
    counters, kinds, searches = _counters(first, later), rule.kinds, rule.searches
    reported = tuple(adapter.eval_params for adapter in rule.adapters or () if adapter.eval_params)
    first_param = len(jax.tree.leaves((first.outputs, searched, point.step)))
    read = set().union(*later.sources()[: len(point.params)])
    count = sum(map(len, packing.packs))
    if rule.on_leaves is None:
        first_gradient = len(bound) + first_param + len(jax.tree.leaves((point.params, point.loss)))
        update = later.code.jaxpr, first_gradient, len(bound)
    else:
        update = rule.on_leaves.jaxpr, count, 2 * count
    counts_steps = bool(kinds & {"ScaleByScheduleState", "WrappedScheduleState"}) and "MultiStepsState" not in kinds
    traits = Traits(
        may_pause=(bool(first.outputs) or evaluates_rates) and not searches,  # A search that returns zero has given up.
        reads_step=bool(counters) or evaluates_rates,
        searches=searches,
        evaluates=rule.evaluates,
        may_freeze=not rule.evaluates,
        has_schedule=counts_steps or evaluates_rates,
        reads_params=not rule.evaluates and not read.isdisjoint(range(first_param, first_param + len(point.params))),
        tolerance=tolerance_of(*update, packing),
        frozen=() if rule.evaluates or reported else frozen_leaves(*update, count),
        counters=counters,
    )
    return Traced(Optax(first, later, traits), rule.layout, reported)


class _OnPacks:
    """A transformation as two functions of packs, and what tracing them has shown."""

    def __init__(
        self,
        make: Callable[[Leaves, Array], optax.GradientTransformation],
        params: Structure[ArrayTree],
        packing: Packing,
    ) -> None:
        self._make, self._params, self._packing = make, params, packing
        self._types: list[ShapeDtypeStruct] = []  # Those that hold every state so far.
        self.is_settled = False  # Whether the last update returned a state that its own types hold.
        self.kinds: set[str] = set()
        self.searches = self.evaluates = False
        self.adapters: list[Adapter] | None = None
        self.on_leaves: ClosedJaxpr | None = None  # The update before its leaves were packed, if any were.

    @property
    def layout(self) -> StateLayout:
        return StateLayout(self._state, self._state_packing)

    def init(self, bound: Leaves, packs: Leaves) -> Leaves:
        def on_leaves(leaves: Leaves) -> Leaves:
            params = self._params.fill(leaves)
            if self.adapters is None:
                self.adapters, state = adapters_for(self._make(bound, jnp.int32(0)), params)
            if self.adapters or self._types:
                state = self._adapted(self._make(bound, jnp.int32(0))).init(params)
            self.kinds = kinds_in(state)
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

        def loss(tree: ArrayTree) -> Array:
            self.evaluates = True
            return point.loss if objective is None else objective.value_fn(point)(packing.pack(jax.tree.leaves(tree)))

        def value_fn(tree: ArrayTree) -> Array:
            self.searches = True
            return loss(tree)

        def on_leaves(leaves: Leaves) -> Leaves:
            x, grad, old = leaves[:count], leaves[count : 2 * count], leaves[2 * count :]
            downhill = params.fill(g.conj() if jnp.iscomplexobj(g) else g for g in grad)
            extra = {"value": point.loss, "grad": params.fill(grad), "value_fn": value_fn}
            if own := [adapter.keywords(loss) for adapter in self.adapters or () if adapter.keywords]:
                extra = functools.reduce(operator.or_, own)  # SAM takes no others.
            rule = optax.with_extra_args_support(self._adapted(self._make(bound, point.step)))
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

    def _adapted(self, rule: optax.GradientTransformation) -> optax.GradientTransformation:
        for adapter in self.adapters or ():
            if adapter.refusal:
                raise ValueError(f"optimizer: {adapter.refusal}, which gdjax does not compute. Use a loop of your own.")
            rule = adapter.wrap(rule)
        return rule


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
