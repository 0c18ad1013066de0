"""From the user's `fun`, `grad`, `project` and `args` to an `Objective`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._build.lost_state import Trees, refuse_lost_state
from gdjax._inputs.arrays import is_rows, refuse_masked
from gdjax._inputs.data import Keys, Minibatches, Stream, Window, is_stream
from gdjax._inputs.layout import Layout
from gdjax._inputs.loaders import Loader
from gdjax._solver.loss import Loss, Value
from gdjax._solver.objective import Objective
from gdjax._solver.whole_data import plan_pass
from gdjax._tracing.program import trace
from gdjax._tracing.trees import Leaves, Structure, cast_like, example, fresh, is_array, is_numeric, split
from gdjax._tracing.types import ArrayTree


def trace_objective(
    fun: Callable[..., object],
    params: Leaves,
    layout: Layout,
    args: tuple[object, ...],
    *,
    has_aux: bool = False,
    grad: Callable[..., object] | None = None,
    project: Callable[..., object] | None = None,
    sign: int = 1,
) -> tuple[Objective, Structure[ArrayTree]]:
    """The objective, and the structure of `aux`."""
    inputs, streams, unpack = take_args(args, layout)
    aux_structures: list[Structure[ArrayTree]] = []

    def value(inputs: Leaves, params: Leaves, state: Leaves, draws: list[ArrayTree]) -> Value:
        arguments = unpack(inputs, params, state, draws)
        if not aux_structures:  # One look is enough, however often this is traced.
            _check_state(fun, grad, arguments, layout.takes_state, has_aux)
        loss, new_state, aux = read_returned(fun(*arguments), layout.takes_state, has_aux)
        aux_leaves, aux_structure = split(aux, is_numeric)
        aux_structures.append(aux_structure)
        return loss if sign > 0 else -loss, (aux_leaves, layout.state_in((arguments[0], new_state)))

    def both(inputs: Leaves, params: Leaves, state: Leaves, draws: list[ArrayTree]) -> tuple[Value, Leaves]:
        if grad is None:
            return jax.value_and_grad(value, argnums=1, has_aux=True)(inputs, params, state, draws)
        given = like_params("grad", grad(*unpack(inputs, params, state, draws)), params, layout)
        return value(inputs, params, state, draws), [sign * leaf for leaf in given]

    def trace_rows(sizes: list[int]) -> Loss:
        rows = iter(sizes)
        examples = inputs, params, layout.state, [example_draw(stream, rows) for stream in streams]
        program = trace("fun", value, *examples)
        if grad is None and not program.has_foreign_derivative:
            return Loss(program, "derived")
        return Loss(trace("fun" if grad is None else "grad", both, *examples), "traced")

    def projected(_: Leaves, params: Leaves) -> Leaves:
        assert project is not None
        return like_params("project", project(layout.params_tree(params)), params, layout)

    sizes = [stream.size for stream in streams if isinstance(stream, Minibatches)]
    loss = trace_rows(sizes)
    while (settled := layout.with_state_like(loss.outputs[1][1])) is not layout:
        layout = settled
        loss = trace_rows(sizes)
    has_loader = any(isinstance(stream, Window) for stream in streams)
    whole_data = plan_pass(loss, streams, trace_rows) if sizes and not has_loader else None
    projection = None if project is None else trace("project", projected, [], params)
    state, places = list(map(fresh, layout.state)), range(len(params), len(params) + len(layout.state))
    reads_state = bool(state) and not loss.program.sources()[0].isdisjoint(places)
    return Objective(loss, streams, whole_data, projection, state, None, sign, reads_state), aux_structures[-1]


def take_args(args: tuple[object, ...], layout: Layout) -> tuple[Leaves, list[Stream], Callable[..., list[object]]]:
    """The arrays to trace, the streams, and a function that makes the user's arguments of them again."""
    parts, args_def = jax.tree.flatten(_with_data_arrays(args), is_leaf=is_stream)
    inputs, structure = split((layout.fixed, [None if is_stream(part) else part for part in parts]), _is_data)

    def unpack(inputs: Leaves, params: Leaves, state: Leaves, draws: list[ArrayTree]) -> list[object]:
        (fixed, filled), drawn = structure.fill(inputs), iter(draws)
        values = (next(drawn) if arg is None else arg.array if isinstance(arg, _Concrete) else arg for arg in filled)
        return [*layout.trees(params, state, fixed), *jax.tree.unflatten(args_def, values)]

    return inputs, [jax.tree.map(fresh, part) for part in parts if is_stream(part)], unpack


def _check_state(
    fun: Callable[..., object],
    grad: Callable[..., object] | None,
    arguments: list[object],
    takes_state: bool,
    has_aux: bool,
) -> None:
    names = ("x0", "state") if takes_state else ("x0",)
    carried, args = dict(zip(names, arguments, strict=False)), arguments[len(names) :]

    def call_fun(trees: Trees) -> Trees:
        returned = fun(*(trees[name] for name in names), *cast(list[object], trees["args"]))
        return trees | {"state": read_returned(returned, takes_state, has_aux)[1]}

    def call_grad(trees: Trees) -> Trees:
        assert grad is not None
        copies = jax.tree.map(lambda leaf: leaf, [carried[name] for name in names])  # Only `fun` advances these.
        grad(*copies, *cast(list[object], trees["args"]))
        return trees

    refuse_lost_state("fun", call_fun, carried | {"args": args})
    if grad is not None:
        refuse_lost_state("grad", call_grad, {"args": args})


def as_tuple(args: object) -> tuple[object, ...]:
    """Anything but a plain tuple is one argument."""
    return args if type(args) is tuple else (args,)


def example_draw(stream: Stream, sizes: Iterator[int]) -> ArrayTree:
    """What `fun` gets of the stream. Minibatches take their number of rows from `sizes`."""
    if isinstance(stream, Keys):
        return stream.key
    rows, data = ((next(sizes),), stream.data) if isinstance(stream, Minibatches) else ((), stream.items)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*rows, *leaf.shape[1:]), example(leaf).dtype), data)


def _is_data(leaf: object) -> bool:
    """Whether to trace a leaf. Whole numbers stay Python's, so that they can size an array or steer an `if`."""
    return isinstance(leaf, float | complex) or (is_array(leaf) and not isinstance(leaf, np.integer | np.bool_))


def _with_data_arrays(args: tuple[object, ...]) -> tuple[object, ...]:
    """Turn each list of numbers into an array. A list of whole numbers may hold sizes, so it stays concrete."""

    def convert(arg: object) -> object:
        refuse_masked("args", arg)
        if isinstance(arg, Loader):
            raise TypeError("args: gdjax.stream feeds only the fun of a descent, outside jax.jit. Give one batch here.")
        if not is_rows(arg):
            return arg
        array = np.asarray(arg)
        return array if array.dtype.kind in "fc" else _Concrete(array)

    return jax.tree.map(convert, args, is_leaf=is_rows)


@dataclass(frozen=True, eq=False)
class _Concrete:
    """An array that is captured, not traced."""

    array: np.ndarray


def read_returned(returned: object, has_state: bool, has_aux: bool) -> tuple[Array, object, ArrayTree]:
    """What `fun` returned, as the loss, the new state and `aux`."""

    def is_pair(value: object) -> TypeGuard[tuple[object, ArrayTree]]:
        return isinstance(value, tuple | list) and len(value) == 2

    if not (has_state or has_aux):
        return (
            _as_loss(returned, ": pass has_aux=True if the second item is extra output" * is_pair(returned)),
            None,
            None,
        )
    if is_pair(returned) and has_state != has_aux:
        return _as_loss(returned[0]), returned[1] if has_state else None, returned[1] if has_aux else None
    if is_pair(returned) and is_pair(second := returned[1]):
        return _as_loss(returned[0]), *second
    given = " and ".join(["state"] * has_state + ["has_aux=True"] * has_aux)
    wanted = "(new_state, aux)" if has_state and has_aux else "aux" if has_aux else "new_state"
    raise TypeError(f"With {given}, fun must return a pair, (loss, {wanted}).")


def _as_loss(value: object, mend: str = "") -> Array:
    if not is_numeric(value):
        raise TypeError(f"fun must return a real scalar, not {type(value).__name__}{mend}.")
    loss = jnp.asarray(value)
    if loss.size != 1:
        raise TypeError(f"fun must return a scalar, not shape {loss.shape}: reduce it with jnp.sum or jnp.mean.")
    if not jnp.issubdtype(loss.dtype, jnp.floating):
        mend = "take jnp.real or jnp.abs" if jnp.iscomplexobj(loss) else "a count has no gradient"
        raise TypeError(f"fun must return a real floating-point scalar, not {loss.dtype}: {mend}.")
    return loss.reshape(())


def like_params(name: str, tree: object, params: Leaves, layout: Layout) -> Leaves:
    """What the function `name` returned, as leaves that match the parameters."""
    model = layout.params_tree(params)
    if is_array(model) and isinstance(tree, list | tuple):
        tree = jnp.asarray(tree)
    try:
        leaves = jax.tree.leaves(jax.tree.map(_matching, model, tree, is_leaf=lambda leaf: leaf is None))
    except ValueError as error:
        wanted = jax.tree.map(jnp.shape, model)
        raise TypeError(f"{name} must return a tree shaped like x0, {wanted}.") from error
    return layout.packing.pack(cast_like(leaves, jax.tree.leaves(model)))


def _matching(param: Array | None, leaf: object) -> Array | None:
    if param is not None and jnp.asarray(leaf).shape != param.shape:
        raise ValueError(f"A leaf of shape {param.shape} has become {jnp.asarray(leaf).shape}.")
    return None if param is None else jnp.asarray(leaf)
