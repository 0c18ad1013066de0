"""Which leaves of `x0` are parameters and which are state, and how the user's trees are put together again."""

import functools
import itertools
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._inputs import models
from gdjax._inputs.arrays import as_array, is_numbers, is_rows, with_arrays
from gdjax._tracing.packing import Packing, join
from gdjax._tracing.trees import (
    Leaves,
    Structure,
    by_path,
    common_type,
    example,
    is_array,
    is_key,
    is_numeric,
    is_traced,
    merged,
    partition_by,
    split,
    values_of,
    with_values,
)
from gdjax._tracing.types import ArrayTree

_LARGEST_TO_PACK = 2**14  # Copying a larger leaf in and out of a pack would cost more than its own kernels do.


@dataclass(frozen=True)
class Layout:
    """How the solver's parameters, which are packed, and its model state form the user's trees."""

    structure: Structure[tuple[ArrayTree, ...]]  # Of `(x0,)`, or of `(x0, state)`.
    packing: Packing
    fixed: Leaves  # The arrays that never change, such as masks.
    state: Leaves  # The model state at the start: that inside `x0`, and then `state`.
    is_frozen: tuple[bool, ...] = ()  # For each pack, if any is frozen. Those are the last of `fixed`.

    def trees(self, params: Iterable[Array], state: Leaves, fixed: Leaves) -> tuple[ArrayTree, ...]:
        """What `fun` gets before `args`: `x0` as the user gave it, and `state` if there is one."""
        if self.is_frozen:
            params = merged(self.is_frozen, fixed[-sum(self.is_frozen) :], params)
        return self.structure.fill(self.packing.unpack(params), state, fixed)

    def leaves_of(self, trees: tuple[ArrayTree, ...]) -> tuple[Leaves, Leaves]:
        """The parameters and the model state that `trees` were made of, which may have axes in front."""
        params, state = self.structure.groups_of(split(trees)[0], 3)[:2]
        packs = zip(self.packing.group(params), self.packing.packs, self.is_frozen or itertools.repeat(False))  # noqa: B905
        return [join(leaves, shapes) for leaves, shapes, is_frozen in packs if not is_frozen], state

    def model_and_state(
        self, params: Iterable[Array], state: Leaves, fixed: Leaves
    ) -> tuple[ArrayTree, ArrayTree | None]:
        trees = self.trees(params, state, fixed)
        return trees[0], trees[1] if self.takes_state else None

    def params_tree(self, params: Iterable[Array]) -> ArrayTree:
        """The user's tree with None for all that is no parameter, as optax needs it."""
        return self.params_structure.fill(self.packing.unpack(params))

    @property
    def takes_state(self) -> bool:
        return len(self.structure.treedef.children()) > 1

    @functools.cached_property
    def params_structure(self) -> Structure[ArrayTree]:
        return self.structure.only(0).first()

    def state_in(self, trees: tuple[object, ...]) -> Leaves:
        """The model state after a call of `fun`, from the `x0` that it may have changed and the state it returned."""
        if not self.state and not self.takes_state:
            return []
        wanted = by_path(self.structure.only(1).fill(self.state))
        # A list of numbers became one array, and so does a list that comes back in its place.
        found = by_path(trees) | ({"1": jnp.asarray(trees[1])} if "1" in wanted and type(trees[1]) is list else {})
        extra = [path for path in by_path(trees[1:]) if f"1{path[1:]}" not in wanted and "1" not in found]
        if extra or wanted.keys() - found.keys():
            raise TypeError("fun must return a new state with the structure of state, and keep that of a model.")
        leaves, _ = split([jnp.asarray(found[path]) for path in wanted])
        for path, new, old in zip(wanted, leaves, map(example, self.state), strict=True):
            if new.shape != old.shape:
                name = ("x0" if path[0] == "0" else "state") + path[1:]
                raise TypeError(f"fun must keep the shape of {name}, {old.shape}, but made it {new.shape}.")
        return leaves

    def with_state_like(self, returned: Leaves) -> "Layout":
        """The layout whose state starts in types that also hold what `fun` returns for it. It may be `self`."""

        def promoted(old: Array, new: Array) -> Array:
            dtype = common_type(example(old).dtype, new.dtype)
            return old if dtype == example(old).dtype else with_values(old, values_of(old).astype(dtype))

        state = list(map(promoted, self.state, returned))
        return self if all(map(operator.is_, state, self.state)) else replace(self, state=state)


def packed(params: Leaves, layout: Layout, labels: Sequence[Hashable]) -> tuple[Leaves, Layout]:
    """Pack neighbouring small leaves that have the same type, axis and label."""
    sizes = [example(leaf).size for leaf in params]
    largest = min(max(sum(sizes) // 2, 1024), _LARGEST_TO_PACK)  # Nor does it pay for a leaf that is most of the model.

    def kind(index: int) -> Hashable:
        leaf = params[index]
        return (leaf.dtype, getattr(leaf, "axis", None), labels[index]) if sizes[index] <= largest else index

    runs = itertools.groupby(range(len(params)), kind)
    packing = Packing(tuple(tuple(example(params[index]).shape for index in run) for _, run in runs))
    packs = zip(packing.group(params), packing.pack(map(values_of, params)), strict=True)
    return [with_values(leaves[0], pack) for leaves, pack in packs], replace(layout, packing=packing)


def with_frozen(params: Leaves, layout: Layout, frozen_leaves: Sequence[bool]) -> tuple[Leaves, Layout]:
    """The packs that are trained, and the layout that has the others among its fixed arrays."""
    is_frozen = tuple(map(all, layout.packing.group(frozen_leaves)))
    frozen = list(itertools.compress(params, is_frozen))
    trained = [pack for pack, flag in zip(params, is_frozen, strict=True) if not flag]
    return trained, replace(layout, fixed=layout.fixed + frozen, is_frozen=is_frozen)


def lay_out(x0: object, state: object = None) -> tuple[Leaves, Layout]:
    """The parameters of `x0` as floating-point leaves, and the way back."""

    def convert(leaf: object) -> object:
        if models.is_equinox(leaf):  # Its Python numbers are settings, such as a dropout rate, and not parameters.
            return leaf
        if isinstance(leaf, int | float | complex) and not isinstance(leaf, bool):
            return np.asarray(leaf if isinstance(leaf, complex) else float(leaf))
        return with_arrays("x0", leaf)

    tree = jax.tree.map(convert, x0, is_leaf=lambda part: models.is_equinox(part) or is_numbers(part))
    state = jax.tree.map(_as_state, state, is_leaf=is_rows)
    # Beside other numbers, uint32 arrays are old-style PRNG keys or their counters.
    is_model = any(is_key(a) or a.dtype not in (bool, np.uint32) for a in jax.tree.leaves(tree) if is_array(a))
    fixed_types = (bool, np.uint32) if is_model else (bool,)

    def group(leaf: object, is_state: bool, is_in_equinox: bool) -> int | None:
        if not is_array(leaf):
            return None
        if is_state:
            return 1
        if is_in_equinox:  # Equinox trains only floating-point arrays.
            return 0 if jnp.issubdtype(leaf.dtype, jnp.inexact) else 2
        return 2 if is_key(leaf) or leaf.dtype in fixed_types else 0

    trees = (tree,) if state is None else (tree, state)
    is_state = itertools.chain(models.carried_leaves(tree), itertools.repeat(True))
    groups = list(map(group, jax.tree.leaves(trees), is_state, models.equinox_leaves(trees)))
    (params, carried, fixed), structure = partition_by(trees, groups, 3)
    if not any(example(leaf).size for leaf in params):
        raise TypeError(
            "x0 holds no numbers: give a number, an array, or a pytree of them. "
            "A dataclass needs jax.tree_util.register_dataclass."
        )
    packing = Packing(tuple((example(leaf).shape,) for leaf in params))
    layout = Layout(structure, packing, fixed, carried)
    return [with_values(leaf, _as_float(values_of(leaf))) for leaf in params], layout


def _as_state(leaf: object) -> object:
    if not (is_numeric(leaf) or is_rows(leaf)) or is_key(leaf):
        return leaf
    array = values_of(as_array("state", leaf))
    return with_values(cast(Array, leaf), array.astype(jax.dtypes.canonicalize_dtype(array.dtype)))


def _as_float(array: Array) -> Array:
    dtype = array.dtype if jnp.issubdtype(array.dtype, jnp.inexact) else float
    return cast(Array, array if is_traced(array) else np.asarray(array)).astype(jax.dtypes.canonicalize_dtype(dtype))
