"""What gdjax knows of the libraries that models are written in. It goes by class names, and imports none of them."""

from collections.abc import Callable
from typing import Protocol

import jax

from gdjax._inputs.axes import Over
from gdjax._tracing.trees import by_path, path_name

_SPLIT = "graph, params, rest = nnx.split(model, nnx.Param, ...), with x0=params and state=rest"
_RETURN = "Then fun(params, state, *args) returns (loss, new_state)."


class Variable(Protocol):
    """An `nnx.Variable`."""

    def get_metadata(self, name: str, default: object) -> object: ...

    def set_metadata(self, name: str, value: object) -> None: ...


def is_equinox(value: object) -> bool:
    return any(base.__module__.startswith("equinox.") for base in type(value).__mro__)


def equinox_leaves(tree: object) -> list[bool]:
    """For each leaf, whether it lies inside an Equinox module."""
    parts = jax.tree.leaves(tree, is_leaf=is_equinox)
    return [flag for part in parts for flag in [is_equinox(part)] * len(jax.tree.leaves(part))]


def carried_leaves(x0: object) -> list[bool]:
    """For each leaf of `x0`, whether it is the state of an NNX module, which `fun` updates and no optimizer does."""
    flags = []
    for part in jax.tree.leaves(x0, is_leaf=_is_module):
        if not _is_module(part):
            flags.append(False)
            continue
        for variable in jax.tree.leaves(part, is_leaf=_is_variable):
            flags += [not is_param(variable)] * len(jax.tree.leaves(variable))
    return flags


def refuse_state(x0: object) -> None:
    """Refuse a start that holds state which gdjax could not see change, and so would train or leave stale."""

    def is_whole(part: object) -> bool:
        return _is_module(part) or _is_variable(part) or _is_a(part, "equinox", "State")

    for path, part in jax.tree.leaves_with_path(x0, is_leaf=is_whole):
        if "batch_stats" in jax.tree_util.keystr(path, simple=True, separator="/").split("/"):
            call = "x0=variables['params'] and state=variables['batch_stats']"
            raise TypeError(f"x0 holds batch_stats, which must not be trained. Pass {call}. {_RETURN}")
        if _is_a(part, "equinox", "State"):
            raise TypeError(f"x0 holds an eqx.nn.State, which must not be trained. Pass it as state=. {_RETURN}")
        if _is_variable(part) and not is_param(part):
            raise TypeError(
                f"x0 holds an nnx.{type(part).__name__}, which must not be trained. Pass the module itself as x0; "
                f"or write {_SPLIT}. {_RETURN}"
            )
        if isinstance(part, Over):
            refuse_state(part.values)
    variables = list(filter(_is_variable, jax.tree.leaves(x0, is_leaf=_is_variable)))
    if len(set(map(id, variables))) < len(variables):
        raise TypeError(f"x0 holds one NNX variable in two places, which a pytree unties. Write {_SPLIT}. {_RETURN}")


def variables(tree: object) -> dict[str, Variable]:
    """The NNX variables in `tree`, by their paths."""
    parts = jax.tree.leaves_with_path(tree, is_leaf=_is_variable)
    return {path_name(path): part for path, part in parts if _is_variable(part)}


def nnx_leaves(tree: object) -> set[str]:
    """The paths of the numbers and arrays that lie in NNX objects, which a function can change in place."""

    def is_nnx(part: object) -> bool:
        return _is_variable(part) or _is_a(part, "flax.nnx", "Pytree")

    return set(by_path(jax.tree.map(lambda part: part if is_nnx(part) else None, tree, is_leaf=is_nnx)))


def add_hook(variable: Variable, hook: Callable[..., object]) -> None:
    """Have `hook(variable, value)` give the value that a write to the variable, or to a copy of it, stores."""
    earlier = variable.get_metadata("on_set_value", ())
    variable.set_metadata("on_set_value", (*earlier, hook) if isinstance(earlier, tuple) else (earlier, hook))


def is_param(value: object) -> bool:
    return _is_a(value, "flax.nnx", "Param")


def _is_module(value: object) -> bool:
    return _is_a(value, "flax.nnx", "Module")


def _is_variable(value: object) -> bool:
    return _is_a(value, "flax.nnx", "Variable")


def _is_a(value: object, library: str, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith(library) for base in type(value).__mro__)
