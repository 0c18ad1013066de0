"""The settings that `tune` is to find, as a cube in which each runs from 0 to 1."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import jax
import numpy as np

from gdjax._build.options import Options
from gdjax._build.trace_objective import as_tuple
from gdjax._inputs.axes import Between, Over
from gdjax._inputs.loaders import Loader
from gdjax._inputs.ranges import share_of, value_at
from gdjax._solver.history import Record
from gdjax._tracing.trees import path_name

RATE = "learning_rate"


class Space:
    """Settings have the names, and the order, that a sweep gives them. One `between` in two places is one setting."""

    def __init__(self, call: Options) -> None:
        self._call, found = call, dict[Between, str]()
        for name, leaf in _leaves(call):
            if isinstance(leaf, Between):
                found.setdefault(leaf, name)
        self._places = {leaf: place for place, leaf in enumerate(found)}
        self.names = list(found.values())
        self.ranges = [leaf.ends for leaf in found]
        self.units = np.ones(len(found))  # A rate that has no range gets one in units of its best probe.
        self.has_other_axes = any(isinstance(x, Over) and not isinstance(x, Between) for _, x in _leaves(call))

    def values(self, points: np.ndarray) -> np.ndarray:
        return self.units * np.stack(
            [value_at(x, *ends) for x, ends in zip(points.T, self.ranges, strict=True)], axis=1
        )

    def points(self, values: np.ndarray) -> np.ndarray:
        columns = (values / self.units).T
        return np.stack([share_of(x, *ends) for x, ends in zip(columns, self.ranges, strict=True)], axis=1)

    def call_at(self, values: np.ndarray) -> Options:
        """The call with a run for each row of `values`, on an axis that is named after the first setting."""

        def fill(leaf: object) -> object:
            if isinstance(leaf, Loader):
                return replace(leaf, args=jax.tree.map(fill, leaf.args))
            if isinstance(leaf, Record):
                return replace(leaf, args=jax.tree.map(fill, leaf.args))
            return Over(values[:, self._places[leaf]], self.names[0]) if isinstance(leaf, Between) else leaf

        def filled(tree: object) -> object:
            if not any(isinstance(leaf, Between | Loader | Record) for leaf in jax.tree.leaves(tree)):
                return tree
            if type(tree) is dict:  # The order of the keys is that of the axes.
                return {key: filled(value) for key, value in tree.items()}
            return jax.tree.map(fill, tree)

        names = "x0", "state", "args", RATE, "hyperparams", "stop", "record"
        return replace(self._call, **{name: filled(getattr(self._call, name)) for name in names})  # type: ignore[arg-type]


def _leaves(call: Options) -> Iterator[tuple[str, object]]:
    record = call.record.args if isinstance(call.record, Record) else ()
    yield from _named("start", call.x0)
    yield from _named("state", call.state)
    yield from _named("args", as_tuple(call.args))
    yield from _named("args.stream", call.loader.args if call.loader else ())
    yield from _named(RATE, call.learning_rate)
    yield "schedule", call.schedule
    yield from _named("", call.hyperparams)
    yield from ((name.rpartition(".")[2], leaf) for name, leaf in _named("", call.stop))
    yield from _named("record.args", as_tuple(record))


def _named(prefix: str, tree: object) -> Iterator[tuple[str, object]]:
    if type(tree) is dict:
        for key, value in cast(dict[str, object], tree).items():
            yield from _named(f"{prefix}.{key}".lstrip("."), value)
        return
    for path, leaf in jax.tree.leaves_with_path(tree):
        yield f"{prefix}.{path_name(path)}".strip("."), leaf
