"""How the packs of an optimizer's state form optax's tree, and what each of its arrays is called."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import optax

from gdjax._results.opt_states import Place
from gdjax._tracing.packing import Packing
from gdjax._tracing.trees import Leaves, Structure, split

_CLOCKS = "ScaleByScheduleState.count", "WrappedScheduleState.count"  # These count the steps of a schedule.


class StateLayout(NamedTuple):
    """After these packs, a state may hold the parameters that are trained, where other ones are reported."""

    structure: Structure[optax.OptState] = split(())[1]
    packing: Packing = Packing(())
    trained: Packing = Packing(())

    def tree(self, state: Leaves) -> optax.OptState:
        return self.structure.fill(self.packing.unpack(state[: len(self.packing.packs)]))

    def places(self) -> dict[str, Place]:
        """By names like "ScaleByAdamState.mu['w']", which stay the same if the chain around that state changes."""
        names, seen = [], collections.Counter[str]()
        for name in _names(self.structure.treedef.unflatten(self.structure.are_holes)):
            names.append(f"{name} #{seen[name]}" if seen[name] else name)
            seen[name] += 1
        names += [f"trained {leaf}" for leaf in range(sum(map(len, self.trained.packs)))]
        places = []
        for pack, shapes in enumerate(self.packing.packs + self.trained.packs):
            offset = 0
            for shape in shapes:
                places.append(Place(pack, offset, shape))
                offset += math.prod(shape)
        return dict(zip(names, places, strict=True))


def is_clock(name: str) -> bool:
    return name.startswith(_CLOCKS)


def _names(tree: object) -> Iterator[str]:
    """Of the leaves that are true: the class of the innermost state, and the path within it."""

    def is_state(part: object) -> bool:
        return part is not tree and type(part).__name__.endswith("State")

    for path, part in jax.tree.leaves_with_path(tree, is_leaf=is_state):
        if is_state(part):
            yield from _names(part)
        elif part:
            yield type(tree).__name__ + jax.tree_util.keystr(path)
