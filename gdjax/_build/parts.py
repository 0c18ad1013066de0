"""A rate for each part of `x0`. Each part moves as it would under the factory at its rate, on the whole gradient.

So a global clip stays global. A whole optimizer for each part would cost parts times leaves. Here one trace serves
all the parts, each takes only the equations that it needs, and those that read no rate are evaluated once.
"""

import functools
from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.tree_util import PyTreeDef

from gdjax._tracing.graph import Computed, Graph, bits, union
from gdjax._tracing.trees import Leaves, example
from gdjax._tracing.types import ArrayTree

Factory = Callable[[object], optax.GradientTransformation]
_Held = dict[int, Array]  # The leaves of the factory's state that a part holds, by their positions.


class _Family(NamedTuple):
    """Parts that share a trace. Part `p` has the optimizer `make(keys[p])`."""

    make: Factory
    keys: dict[int, object]


class _Inputs(NamedTuple):
    """What an update gets, besides the state."""

    downhill: ArrayTree
    params: ArrayTree
    value: Array
    grad: ArrayTree


_ValueFn = Callable[[ArrayTree], Array]


def by_part(
    factory: Factory, rates: Sequence[object], owners: Sequence[int], loss_type: np.dtype
) -> optax.GradientTransformationExtraArgs:
    """Leaf `i` has `rates[owners[i]]`. The state has the factory's for each part, with None for what it lacks."""
    leaves_of: list[list[int]] = [[] for _ in rates]
    for leaf, part in enumerate(owners):
        leaves_of[part].append(leaf)

    def traces(inputs: _Inputs, value_fn: _ValueFn, states: Sequence[optax.OptState] = ()) -> list["_Trace"]:
        try:
            return [_Trace(family, inputs, value_fn, states) for family in _by_type(factory, rates)]
        except Exception:  # The factory may need its rate as a Python number. Any other error comes again.
            return [_Trace(family, inputs, value_fn, states) for family in _by_value(factory, rates)]

    def any_loss(params: ArrayTree) -> Array:
        return jnp.stack([jnp.sum(jnp.abs(x) ** 2).astype(loss_type) for x in jax.tree.leaves(params)]).sum()

    def init(params: ArrayTree) -> tuple[optax.OptState, ...]:
        states: dict[int, optax.OptState] = {}
        for trace in traces(_Inputs(params, params, jnp.zeros((), loss_type), params), any_loss):
            alone = {part: _paths_alone(factory(rates[part]), params, owners, part) for part in trace.keys}
            states |= trace.init(params, leaves_of, alone)
        return tuple(states[part] for part in range(len(rates)))

    def update(
        downhill: ArrayTree,
        states: tuple[optax.OptState, ...],
        params: ArrayTree,
        *,
        value: Array,
        grad: ArrayTree,
        value_fn: _ValueFn,
    ) -> tuple[ArrayTree, tuple[optax.OptState, ...]]:
        inputs = _Inputs(downhill, params, value, grad)
        updates: dict[int, Array] = {}
        new_states: dict[int, optax.OptState] = {}
        for trace in traces(inputs, value_fn, states):
            moves, moved = trace.update(inputs, leaves_of)
            updates |= moves
            new_states |= moved
        tree = jax.tree.unflatten(jax.tree.structure(params), [updates[leaf] for leaf in range(len(owners))])
        return tree, tuple(new_states[part] for part in range(len(rates)))

    return optax.GradientTransformationExtraArgs(init, cast(optax.TransformUpdateExtraArgsFn, update))


class _Trace:
    """The factory's optimizer for a family, as two graphs.

    The update takes the state, the key and the `_Inputs`, and gives the state and the updates. So bit `j` of a mask
    stands for leaf `j` of the state, as an input and as a result.
    """

    def __init__(self, family: _Family, inputs: _Inputs, value_fn: _ValueFn, states: Sequence[optax.OptState]) -> None:
        def init(key: Array, params: ArrayTree) -> optax.OptState:
            return family.make(key).init(params)

        def update(state: Leaves, key: Array, inputs: _Inputs) -> tuple[optax.OptState, ArrayTree]:
            rule = optax.with_extra_args_support(family.make(key))
            extra = {"value": inputs.value, "grad": inputs.grad, "value_fn": value_fn}
            updates, new = rule.update(inputs.downhill, self._treedef.unflatten(state), inputs.params, **extra)
            return new, updates

        self.keys = cast(dict[int, Array], family.keys)
        key = next(iter(self.keys.values()))
        first, shapes = jax.make_jaxpr(init, return_shape=True)(key, inputs.params)
        named = jax.tree.leaves_with_path(shapes)
        self._treedef: PyTreeDef = jax.tree.structure(shapes)
        self._places = {path: place for place, (path, _) in enumerate(named)}
        self._size = len(named)
        self._held = {part: self._leaves_in(states[part]) for part in self.keys if states}
        # Any copy of a leaf that reads no rate will do, and all copies of a leaf have one type.
        self._copies = dict(ChainMap(*self._held.values()))
        state = [example(self._copies.get(place, shape)) for place, (_, shape) in enumerate(named)]
        self._init, self._update = Graph(first), Graph(jax.make_jaxpr(update)(state, key, inputs))
        self._reads = [self._update.reads([place]) for place in range(self._size)]
        self._varying = self._inputs_that_vary()

    def init(
        self, params: ArrayTree, leaves_of: list[list[int]], alone: dict[int, list[jax.tree_util.KeyPath]]
    ) -> dict[int, optax.OptState]:
        """A part holds the leaves that it would have `alone`, and those that it needs and that depend on its rate."""
        holds, needed = {}, 0
        for part in self.keys:
            own = union(1 << self._places[path] for path in alone[part] if path in self._places)
            needs = self._with_sources(own | self._update.reads(self._size + leaf for leaf in leaves_of[part]))
            holds[part] = own | (needs & self._varying)
            needed |= needs
        holds[min(holds)] |= needed & ~union(holds.values())

        shared: Computed = {}
        states, given = {}, dict(enumerate(jax.tree.leaves(params), 1))
        for part, key in self.keys.items():
            places = list(bits(holds[part]))
            leaves = self._init.evaluate(places, ChainMap({0: key}, given), 1, shared)
            states[part] = self._state_of(places, leaves)
        return states

    def update(self, inputs: _Inputs, leaves_of: list[list[int]]) -> tuple[dict[int, Array], dict[int, optax.OptState]]:
        """The updates by leaf, and the new states by part."""
        shared: Computed = {}
        given = self._copies | dict(enumerate(jax.tree.leaves(inputs), self._size + 1))
        updates: dict[int, Array] = {}
        states = {}
        for part, key in self.keys.items():
            held, leaves = self._held[part], leaves_of[part]
            wanted = [*held, *(self._size + leaf for leaf in leaves)]
            results = self._update.evaluate(wanted, ChainMap({self._size: key}, held, given), self._varying, shared)
            states[part] = self._state_of(list(held), results[: len(held)])
            updates.update(zip(leaves, results[len(held) :], strict=True))
        return updates, states

    def _inputs_that_vary(self) -> int:
        """The key, and the leaves of the state that it reaches in any number of steps."""
        varying = (1 << self._size) | union(1 << j for j in range(self._size) if self._init.reads([j]) & 1)
        while more := union(1 << j for j, reads in enumerate(self._reads) if reads & varying) & ~varying:
            varying |= more
        return varying

    def _with_sources(self, inputs: int) -> int:
        """The leaves of the state among `inputs`, and those that reach them in any number of steps."""
        state, found = (1 << self._size) - 1, 0
        while new := inputs & state & ~found:
            found |= new
            inputs = union(self._reads[place] for place in bits(new))
        return found

    def _leaves_in(self, state: optax.OptState) -> _Held:
        return {place: leaf for place, leaf in enumerate(self._treedef.flatten_up_to(state)) if leaf is not None}

    def _state_of(self, places: list[int], leaves: Leaves) -> optax.OptState:
        held = dict(zip(places, leaves, strict=True))
        return self._treedef.unflatten(map(held.get, range(self._size)))


def _by_type(factory: Factory, rates: Sequence[object]) -> list[_Family]:
    """Numbers of one type are their own keys. A schedule's key is its place among the schedules."""
    numbers: dict[Hashable, dict[int, object]] = {}
    schedules: dict[int, Callable[[Array], Array]] = {}
    for part, rate in enumerate(rates):
        if callable(rate):
            schedules[part] = rate
        else:
            numbers.setdefault(jax.typeof(rate), {})[part] = rate

    def chosen(place: object, step: Array) -> Array:
        values = jnp.stack([jnp.asarray(schedule(step), float).reshape(()) for schedule in schedules.values()])
        return lax.dynamic_index_in_dim(values, cast(Array, place), keepdims=False, allow_negative_indices=False)

    places: dict[int, object] = {part: np.int32(place) for place, part in enumerate(schedules)}
    scheduled = _Family(lambda place: factory(functools.partial(chosen, place)), places)
    return [_Family(factory, keys) for keys in numbers.values()] + [scheduled] * bool(schedules)


def _by_value(factory: Factory, rates: Sequence[object]) -> list[_Family]:
    """A family for each distinct rate, which ignores its key."""

    def make(rate: object, _key: object) -> optax.GradientTransformation:
        return factory(rate)

    families: dict[Hashable, _Family] = {}
    for part, rate in enumerate(rates):
        name = repr(rate) if isinstance(rate, float) else id(rate)
        families.setdefault(name, _Family(functools.partial(make, rate), {})).keys[part] = 0
    return list(families.values())


def _paths_alone(
    rule: optax.GradientTransformation, params: ArrayTree, owners: Sequence[int], part: int
) -> list[jax.tree_util.KeyPath]:
    """The leaves of the state that an optimizer of this part alone would have. Saved runs hold these, in this order."""
    mask = jax.tree.unflatten(jax.tree.structure(params), [owner == part for owner in owners])
    try:
        state = cast(optax.MaskedState, optax.masked(rule, lambda _: mask).init(params))
    except Exception:  # It cannot run on a part alone, and then the part holds just what it needs.
        return []
    return [path for path, _ in jax.tree.leaves_with_path(state.inner_state)]
