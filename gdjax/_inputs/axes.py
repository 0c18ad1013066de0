"""`over` marks an axis; a `Grid` collects the axes of one call."""

import collections
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TypeGuard, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._inputs.arrays import as_array, is_numbers, with_arrays
from gdjax._tracing.trees import Leaves, Swept, example, is_array, is_key, is_traced, map_arrays, values_of
from gdjax._tracing.types import ArrayTree

T = TypeVar("T")
Settings = dict[str, dict[str, np.ndarray]]  # For each axis, all values along it by name: arrays, labels or pytrees.

DATA_ROLES = ("start", "state", "args", "record")  # The arguments whose axes hold data, and not a choice of method.
_TRUNK = "<trunk>"
_REPEAT_WORDS = {"seed", "seeds", "fold", "repeat"}


@dataclass(frozen=True, eq=False)
class Over:
    values: object
    name: str | None = None


class Between(Over):
    """A value for `tune` to find. Its `values` are the ends of its range."""

    @property
    def ends(self) -> tuple[float, float]:
        low, high = cast(np.ndarray, self.values).tolist()
        return low, high


def over(values: object, name: str | None = None) -> Over:
    """Mark an axis of a sweep. The axes of a call form a grid, with one run at each point.

    Args:
        values: A list, an array, or a pytree whose leaves have the axis in front. For `optimizer` and
            `schedule`, a dict by label.
        name: What to call the axis in results. Axes that are given one name move together.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"over takes all its values first, then a name: write over([{values!r}, {name!r}]).")
    return Over(list(values) if isinstance(values, range) else values, name and as_label(name))


class Grid:
    """The axes of a call, in the order that they were met. Lanes are numbered in row-major order.

    Where an optimizer does not take an axis's setting, only one lane stands for all its values, and the grid is flat.
    """

    def __init__(self, is_sweep: bool) -> None:
        self.is_sweep = is_sweep
        self.sizes: dict[str, int] = {}
        self._members: dict[str, list[tuple[str, object]]] = {}  # The default name and the values of each `over`.
        self._unnamed: set[str] = set()
        self._inherited: tuple[Settings, dict[str, str]] = {}, {}  # A trunk's settings and their roles.
        self._flat: tuple[np.ndarray, dict[str, np.ndarray]] | None = None  # The points that are run, and `places`.

    @property
    def axes(self) -> dict[str, object]:
        if self._flat is not None:
            return {"run": np.arange(self.size)}
        return {axis: members[axis] for axis, members in self.settings()[0].items()}

    @property
    def is_flat(self) -> bool:
        return self._flat is not None

    @property
    def counts(self) -> collections.Counter[str]:
        """How many arguments move along each axis."""
        return collections.Counter([*self._inherited[0], *(a for a, own in self._members.items() for _ in own)])

    def settings(self) -> tuple[Settings, dict[str, str]]:
        """All swept values, and the argument that each name stands for. An axis's own name shows its first values."""
        settings: Settings = {axis: dict(self._inherited[0].get(axis, {})) for axis in self.sizes}
        roles = {axis: members[0][0].split(".")[0] for axis, members in self._members.items()}
        for axis, (first, *others) in self._members.items():
            settings[axis][axis] = cast(np.ndarray, first[1])
            # On a named axis that several settings share, the first goes by its own name too.
            has_second_name = others and first[0] != axis and roles[axis] not in DATA_ROLES
            for name, values in [first, *others] if has_second_name else others:
                role = name.split(".")[0]
                while name in roles:
                    name += "'"
                settings[axis][name], roles[name] = cast(np.ndarray, values), role
        return settings, self._inherited[1] | roles

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values()) if self._flat is None else self._flat[0].shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def position(self, axis: str, lanes: np.ndarray) -> np.ndarray:
        if axis == _TRUNK:
            return self.number(list(self._inherited[0]), lanes)
        points = lanes if self._flat is None else self._flat[0][lanes]
        stride = math.prod(list(self.sizes.values())[list(self.sizes).index(axis) + 1 :])
        return points // stride - points // (stride * self.sizes[axis]) * self.sizes[axis]  # NumPy's % is far slower.

    def number(self, axes: Iterable[str], lanes: np.ndarray) -> np.ndarray:
        """For each lane, its row-major number on those axes alone."""
        numbers = np.zeros_like(lanes)
        for axis in axes:
            numbers = numbers * self.sizes[axis] + self.position(axis, lanes)
        return numbers

    def places(self) -> dict[str, np.ndarray]:
        """Each lane's position on each axis, which is -1 where its optimizer does not take that setting."""
        if self._flat is not None:
            return self._flat[1]
        return {axis: self.position(axis, np.arange(self.size)).astype(np.int32) for axis in self.sizes}

    def without_seeds(self, lanes: np.ndarray) -> np.ndarray:
        """A number for each lane, which the seeds of one setting share. With no other axis, each seed has its own."""
        seeds = seed_axes(self.settings()[0])
        return self.number([axis for axis in self.sizes if axis not in seeds] or seeds, lanes)

    def inherit(self, settings: Settings, shape: tuple[int, ...], roles: dict[str, str]) -> str:
        """Begin with a trunk's axes. Returns the name of an axis that runs through all its runs."""
        if not self.is_sweep:
            raise TypeError("x0 is a Sweep, but this call makes one run: call gdjax.sweep, or pick one of its runs.")
        names = {name for members in settings.values() for name in members}
        self.sizes = dict(zip(settings, shape, strict=True))
        self._inherited = settings, {name: role for name, role in roles.items() if name in names}
        return _TRUNK

    def leave_out(self, axis: str, unused: list[set[str]]) -> None:
        """At position `i` of `axis`, the axes `unused[i]` make no difference. This comes after all axes are added."""
        if not any(unused):
            return
        places, is_run = self.places(), np.ones(self.size, bool)
        for position, others in enumerate(unused):
            is_here = places[axis] == position
            for other in others:
                is_run &= ~is_here | (places[other] == 0)
                places[other][is_here] = -1
        self._flat = np.flatnonzero(is_run), {name: at[is_run] for name, at in places.items()}

    def by_lane(self, leaves: Leaves, lanes: np.ndarray) -> Leaves:
        """Each leaf's value in each of `lanes`."""

        def values(leaf: Array | Swept) -> Array:
            xp = jnp if is_traced(values_of(leaf)) else np
            if not isinstance(leaf, Swept):
                return xp.broadcast_to(leaf, (*lanes.shape, *leaf.shape))
            return xp.asarray(leaf.values).take(self.position(leaf.axis, lanes), axis=0).astype(example(leaf).dtype)

        return list(map(values, leaves))

    def values_at(self, tree: T, lane: int) -> T:
        """A marked tree with one lane's values, as the user gave them. A swept number is Python's."""

        def value(leaf: object) -> object:
            if not isinstance(leaf, Swept):
                return leaf
            picked = leaf.values[self.position(leaf.axis, np.array(lane))]
            return picked.item() if isinstance(picked, np.generic) else picked

        return jax.tree.map(value, tree)

    def mark(self, tree: T, default: str) -> T:
        """`tree` with each `over` replaced by its values, as `Swept` leaves."""
        if isinstance(tree, Between):
            raise TypeError(f"{default} is a `between`, which only gdjax.tune takes. To try values, give gdjax.over.")
        if isinstance(tree, Over):
            values = _columns(default, tree.values)
            size = next(len(leaf) for leaf in jax.tree.leaves(values) if is_array(leaf))
            axis = self.add(tree.name, default, values, size)
            return cast(T, map_arrays(lambda leaf: Swept(leaf, axis), values))
        if not any(isinstance(leaf, Over) for leaf in jax.tree.leaves(tree)):
            return tree
        if type(tree) is dict:  # Axes keep the order in which they were written, where JAX would sort the keys.
            items = cast(dict[str, object], tree).items()
            return cast(T, {key: self.mark(value, f"{default}.{key}".lstrip(".")) for key, value in items})
        children, treedef = jax.tree.flatten_with_path(tree, is_leaf=lambda child: child is not tree)
        names = (f"{default}.{jax.tree_util.keystr(path, simple=True)}".lstrip(".") for path, _ in children)
        return jax.tree.unflatten(treedef, map(self.mark, (child for _, child in children), names))

    def choices(self, default: str, value: object, sample: str) -> tuple[list[object], str | None]:
        """The functions or objects that an argument offers, and their axis if it is an `over` of them by label."""
        if not isinstance(value, Over):
            return [value], None
        if not isinstance(value.values, dict) or not all(isinstance(label, str | Enum) for label in value.values):
            raise TypeError(f"{default}: `over` takes a dict of labels, such as {sample}.")
        labels = list(map(as_label, value.values))
        return list(value.values.values()), self.add(value.name, default, labels, len(labels))

    def add(self, name: str | None, default: str, values: object, size: int) -> str:
        if not self.is_sweep:
            raise TypeError(f"{default} is an `over`, but this call makes one run: call gdjax.sweep instead.")
        if size == 0:
            raise ValueError(f"The axis for {default} is empty: give `over` at least one value.")
        if name is None:
            name = default
            while name in self._unnamed:
                name += "'"
            self._unnamed.add(name)
        if self.sizes.setdefault(name, size) != size:
            raise ValueError(
                f"Axes named {name!r} move together, but have {self.sizes[name]} and {size} values: "
                "give them one length, or different names to form a grid."
            )
        old = self._inherited[0].get(name, {}).get(name)
        if is_labels(values) and is_labels(old) and old != values and set(old) == set(values):
            raise ValueError(f"The axis {name!r} of x0 has the order {old}: give its labels in that order.")
        members = self._members.setdefault(name, [])
        members.insert(0 if is_labels(values) else len(members), (default, values))  # Labels say the most.
        return name


def is_labels(values: object) -> TypeGuard[list[str]]:
    return isinstance(values, list) and all(isinstance(label, str) for label in values)


def is_scalars(values: object) -> TypeGuard[np.ndarray]:
    """Whether an axis has one real number for each position."""
    return is_array(values) and not is_key(values) and values.ndim == 1 and values.dtype.kind in "fiub"


def is_plain(values: object) -> bool:
    return is_labels(values) or is_scalars(values)


def seed_axes(settings: Settings) -> list[str]:
    """The axes whose runs repeat one setting: those with a word for that in their name, or with only PRNG keys."""

    def is_seeds(axis: str, members: dict[str, np.ndarray]) -> bool:
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", axis)}
        has_keys = any(is_key(leaf) or _is_raw_keys(leaf) for leaf in jax.tree.leaves(members))
        return bool(words & _REPEAT_WORDS) or (has_keys and not any(map(is_plain, members.values())))

    return [axis for axis, members in settings.items() if is_seeds(axis, members)]


def as_label(value: object) -> str:
    """A label as plain text, which a file can hold. NumPy's strings and string enums are their characters."""
    return "".join(value) if isinstance(value, str) else str(value)


def _is_raw_keys(leaf: object) -> bool:
    """Whether the leaf is a column of keys as `jax.random.PRNGKey` makes them."""
    return is_array(leaf) and leaf.dtype == np.uint32 and leaf.shape[1:] == (2,)


def _columns(name: str, values: object) -> ArrayTree:
    """The values of an axis as a tree of arrays with the axis in front."""
    if isinstance(values, list | tuple) and not values:
        return np.zeros(0)
    if (type(values) is list or type(values) is tuple) and not is_numbers(values):
        values = _stack_if_rows(name, values)
    arrays = map_arrays(lambda a: a.copy() if isinstance(a, np.ndarray) else a, with_arrays(name, values))
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(arrays) if is_array(leaf)}
    if not lengths or () in lengths:
        raise TypeError(f"The axis for {name} needs numbers or arrays with a leading axis, such as over([1.0, 2.0]).")
    if len(lengths) > 1:
        found = sorted(length for (length,) in lengths)
        raise ValueError(f"The leaves of the axis for {name} need one leading length, but have {found}.")
    return map_arrays(_on_host, arrays)


def _stack_if_rows(name: str, items: Sequence[object]) -> object:
    """A list may hold one value for each run, or be a pytree whose leaves have the axis in front."""
    rows = [with_arrays(name, item) for item in items]
    forms = {(jax.tree.structure(row), tuple(map(np.shape, jax.tree.leaves(row)))) for row in rows}
    if len(forms) > 1 or not all(is_array(x) or isinstance(x, int | float | complex) for x in jax.tree.leaves(rows)):
        return items
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(rows)}
    if len(lengths) > 1 or () in lengths:  # The leaves have no common first axis, so the items must be the runs.
        return jax.tree.map(lambda *xs: jnp.stack(xs) if is_key(xs[0]) else as_array(name, list(xs)), *rows)
    if isinstance(items, tuple):
        return items
    raise ValueError(
        f"The axis for {name} is a list of equally shaped arrays, which is ambiguous. For one run per item, stack "
        "them, as in over(jnp.stack(items)). For a pytree with the axis in front of each leaf, make it a tuple."
    )


def _on_host(leaf: Array) -> Array | np.ndarray:
    return leaf if is_key(leaf) or isinstance(leaf, jax.core.Tracer) else np.asarray(leaf)
