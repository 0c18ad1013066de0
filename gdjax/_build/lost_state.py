"""Refusing a function whose changes to state would be lost, so that every step would see the start's.

Two kinds are lost: changes to `args`, and changes to the copy of an NNX module that `jax.jit` or its kin makes. To see
a write to a copy, each variable gets a hook, which NNX hands on to copies. The hook names the new value, so a trace
shows which variables were written, and whether the value came back out.
"""

import pickle
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from gdjax._inputs import models
from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves, by_path, is_traced, partition, path_name

_MARK = "gdjax: "
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_MOVES = "copy", "random_unwrap", "random_wrap", "transpose"  # NNX's transformations hand variables back through these.

Trees = dict[str, object]  # The arguments of a call, under the names "x0", "state" and "args".


@dataclass(frozen=True)
class _Mark:
    """A hook. Equal ones let `jax.jit` reuse its trace, which holds the marks too."""

    variable: str

    def __call__(self, _: object, value: Array) -> Array:
        return checkpoint_name(value, _MARK + self.variable)


def refuse_lost_state(name: str, call: Callable[[Trees], Trees], trees: Trees) -> None:
    """`call` runs the function `name` on `trees`, and returns those that the next step gets in their place."""
    named = {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(trees)}
    generators = {path: pickle.dumps(leaf) for path, leaf in named.items() if type(leaf) in _GENERATORS}
    watched = {path for path, variable in models.variables(trees).items() if _is_watched(path, variable)}
    in_args = models.nnx_leaves({"args": trees["args"]})
    if not (generators or watched or in_args):
        return
    try:
        program, inputs, outputs, changed = _probe(call, trees, watched, in_args)
    except Exception:  # Hooks are part of a tree's structure, which the function may compare with another's.
        program, inputs, outputs, changed = _probe(call, trees, set(), in_args)

    written = _marks_in(program.jaxpr.eqns)
    origins = dict(zip(outputs, jaxprs.propagate(program, inputs, _origin, ""), strict=True))
    changed += [path for path in sorted(written) if path.startswith("args")]
    changed += [path for path in inputs if path in in_args and origins.get(path) not in (path, None)]
    changed += [path for path, before in generators.items() if pickle.dumps(named[path]) != before]
    if changed:
        raise TypeError(
            f"{name} changes {changed[0]}, but every step gets args as they were given, so it would never advance. "
            "For random draws, pass gdjax.keys(key), and use jax.random or nnx.Rngs(key) inside. Call .eval() on a "
            "module that is frozen. Pass any other state as state=, and return (loss, new_state)."
        )
    reaching = jaxprs.propagate(program, [frozenset[str]()] * len(inputs), _marks_reaching, frozenset())
    kept = {mark for path, marks in zip(outputs, reaching, strict=True) for mark in marks if path.startswith(mark)}
    if lost := sorted(written - kept):
        raise TypeError(
            f"{name} changes {lost[0]} only in a copy of its module, such as jax.jit, jax.checkpoint and jax.vmap "
            "make, so it would never advance. Use nnx.jit, nnx.remat or nnx.vmap. "
            "Or leave jax.jit out, since gdjax compiles the function itself."
        )


def _is_watched(path: str, variable: models.Variable) -> bool:
    """What a function does to its parameters is part of the loss, and need not last."""
    return not (path.startswith("x0") and models.is_param(variable))


def _probe(
    call: Callable[[Trees], Trees], trees: Trees, watched: set[str], in_args: set[str]
) -> tuple[ClosedJaxpr, list[str | None], list[str], list[str]]:
    """The call's program, the names of its inputs and outputs, and those of the Python numbers that it changed."""
    (arrays,), structure = partition(trees, is_traced, raw_keys=False)
    before = by_path(trees)
    changed: list[str] = []

    def hooked(arrays: Leaves) -> dict[str, Array]:
        copies = structure.fill(arrays)
        for path, variable in models.variables(copies).items():
            if path in watched:
                models.add_hook(variable, _Mark(path))
        after = by_path(call(copies))
        plain = [path for path in sorted(in_args) if not is_traced((before[path], after.get(path)))]
        changed.extend(path for path in plain if not np.array_equal(before[path], after.get(path, before[path])))
        return {path: leaf for path, leaf in after.items() if is_traced(leaf)}

    program, outputs = jax.make_jaxpr(hooked, return_shape=True)(arrays)
    inputs: list[str | None] = [path_name(path) for path, leaf in jax.tree.leaves_with_path(trees) if is_traced(leaf)]
    return program, inputs, sorted(outputs), changed


def _origin(eqn: JaxprEqn, operands: Sequence[str | None]) -> str | None:
    """The input that a result is, or "" if it was computed. After a loop or a branch, only hooks can tell."""
    if eqn.primitive.name in _MOVES:
        return operands[0]
    return None if eqn.primitive.name in ("cond", "scan", "shard_map", "while") else ""


def _marks_reaching(eqn: JaxprEqn, operands: Sequence[frozenset[str]]) -> frozenset[str]:
    """A mark inside a loop or a branch may reach any of its results, unless nothing there reads the marked value."""
    inside = (inner for body in jaxprs_in_params(eqn.params) for inner in jaxprs.equations(body))
    return frozenset(filter(None, map(_mark_of, [eqn, *inside]))).union(*operands)


def _marks_in(equations: Iterable[JaxprEqn]) -> set[str]:
    """At any depth, and whether or not anything reads them."""
    found = set()
    for eqn in equations:
        if mark := _mark_of(eqn):
            found.add(mark)
        for body in jaxprs_in_params(eqn.params):
            found |= _marks_in(body.eqns)
    return found


def _mark_of(eqn: JaxprEqn) -> str | None:
    is_mark = eqn.primitive.name == "name" and eqn.params["name"].startswith(_MARK)
    return eqn.params["name"].removeprefix(_MARK) if is_mark else None
