"""The user's function, with its arguments, its gradient and its constraint, as the kernel sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from gdjax import integers
from gdjax.data import Keys, Minibatches, is_stream
from gdjax.layout import Layout
from gdjax.norms import norm
from gdjax.program import Program, trace
from gdjax.trees import Array, Leaves, Skeleton, Tree, cast_like, is_array, is_numbers, node, split, static

STEP = jax.ShapeDtypeStruct((), np.int32)


class Evaluation(NamedTuple):
    """Parameters with their loss and gradient, signed so that lower is better."""

    step: Array
    params: Leaves
    loss: Array
    grad: Leaves
    aux: Leaves


@node
class Loss:
    """`(params, step) -> ((loss, aux), grad)`.

    Tracing a gradient costs several times as much as tracing the function. So the gradient is part of the
    program only where the function's own equations do not determine it.
    """

    program: Program
    has_gradient: bool = static()

    def __call__(self, params: Leaves, step: Array) -> tuple[tuple[Array, Leaves], Leaves]:
        both: Any = self.program if self.has_gradient else jax.value_and_grad(self.program, has_aux=True)
        return both(params, step)

    @property
    def outputs(self) -> tuple[Array, Leaves]:
        return self.program.outputs[0] if self.has_gradient else self.program.outputs


@node
class Objective:
    loss: Loss
    whole_loss: Loss | None  # With minibatches: on all the data.
    projection: Program | None
    sign: int = static()
    epoch: int = static()
    has_keys: bool = static()

    @property
    def is_noisy(self) -> bool:
        return self.has_keys or self.whole_loss is not None

    def evaluate(self, params: Leaves, step: Array, whole: bool = False) -> Evaluation:
        (loss, aux), grad = (self.whole_loss if whole and self.whole_loss else self.loss)(params, step)
        return Evaluation(step, params, loss, grad, aux)

    def value_fn(self, step: Array) -> Callable[[Leaves], Array]:
        """The loss alone, for line searches. Its derivative is this objective's, also under `grad=`."""

        @jax.custom_jvp
        def value(params: Leaves, objective: Objective, step: Array) -> Array:
            return objective.evaluate(params, step).loss

        @value.defjvp
        def slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
            params, objective, step = primals
            here = objective.evaluate(params, step)
            terms = (jnp.sum(g * t).real.astype(here.loss.dtype) for g, t in zip(here.grad, tangents[0], strict=True))
            return here.loss, sum(terms)

        return lambda params: value(params, self, step)

    def project(self, params: Leaves) -> Leaves:
        return params if self.projection is None else self.projection(params)

    def move(self, params: Leaves, updates: Leaves) -> Leaves:
        return self.project([x + update for x, update in zip(params, updates, strict=True)])

    def free_gradient(self, here: Evaluation) -> Leaves:
        """The part of the gradient that the constraint lets act: `(x - project(x - t * grad)) / t`."""
        if self.projection is None:
            return here.grad

        def at(t: Array) -> Leaves:
            tried = probe(here.params, here.grad, t)
            # Where the projection does nothing, the difference would round a small gradient away.
            parts = zip(here.params, here.grad, tried, self.project(tried), strict=True)
            return [jnp.where(kept == free, g, (x - kept).conj() / t.astype(x.dtype)) for x, g, free, kept in parts]

        # Large parameters round a short step's direction away, and a long step sees a narrow set as a point.
        short, size = probe_rate(here), norm(here.grad)
        resolved = float(jnp.finfo(size.dtype).eps) ** 0.5 * norm(here.params) / jnp.where(size > 0, size, 1)
        long = jax.lax.stop_gradient(jnp.maximum(short, resolved))
        return [jnp.where(jnp.abs(b) > jnp.abs(a), b, a) for a, b in zip(at(short), at(long), strict=True)]


def probe(params: Leaves, grad: Leaves, rate: Array) -> Leaves:
    """One plain step, before any projection. It is never lost in rounding, so a bound in its way always shows."""

    def moved(x: Array, g: Array) -> Array:
        step = rate.astype(x.dtype) * g.conj()
        least = float(jnp.finfo(x.dtype).eps) * jnp.abs(x).astype(x.dtype) * jnp.sign(step)
        return x - (step + jax.lax.stop_gradient(jnp.where(x - step == x, least, 0)))

    return list(map(moved, params, grad))


def probe_rate(here: Evaluation) -> Array:
    """A rate of 1, so that the learning rate plays no part; less, where that would leap across the set."""
    reach = jnp.maximum(norm(here.params) / 2, 1e-3)
    return jax.lax.stop_gradient(jnp.minimum(reach / norm(here.grad), 1))


def make_objective(
    fun: Callable[..., Any],
    params: Leaves,
    layout: Layout,
    args: tuple[Any, ...],
    *,
    has_aux: bool = False,
    grad: Callable[..., Tree] | None = None,
    project: Callable[[Tree], Tree] | None = None,
    sign: int = 1,
) -> tuple[Objective, Skeleton]:
    """Trace the user's functions. Also returns the skeleton of `aux`."""
    inputs, skeleton = split((layout.fixed, _with_data_arrays(args)), _is_data)
    aux_skeletons = []

    def arguments(inputs: Leaves, params: Leaves, step: Array, whole: bool) -> list[Any]:
        def draw(arg: Any) -> Any:
            if isinstance(arg, _Concrete):
                return arg.array
            if whole and isinstance(arg, Minibatches):
                return arg.data
            return arg.at(step) if is_stream(arg) else arg

        fixed, args = skeleton.fill(inputs)
        return [layout.build(params, fixed), *jax.tree.map(draw, args, is_leaf=is_stream)]

    def make_loss(whole: bool) -> Loss:
        def value(inputs: Leaves, params: Leaves, step: Array) -> tuple[Array, Leaves]:
            loss, aux = _loss_and_aux(fun(*arguments(inputs, params, step, whole)), has_aux)
            aux_leaves, aux_skeleton = split(aux, lambda leaf: is_array(leaf) or isinstance(leaf, int | float))
            aux_skeletons.append(aux_skeleton)
            return loss if sign > 0 else -loss, aux_leaves

        def both(inputs: Leaves, params: Leaves, step: Array) -> Any:
            if grad is None:
                return jax.value_and_grad(value, argnums=1, has_aux=True)(inputs, params, step)
            given = _like_params("grad", grad(*arguments(inputs, params, step, whole)), params, layout)
            return value(inputs, params, step), [sign * leaf for leaf in given]

        program = trace("fun", value, inputs, params, STEP)
        integers.check(program)
        if grad is None and not program.has_custom_derivative:
            return Loss(program, has_gradient=False)
        return Loss(trace("fun" if grad is None else "grad", both, inputs, params, STEP), has_gradient=True)

    def projected(_: Leaves, params: Leaves) -> Leaves:
        assert project is not None
        return _like_params("project", project(layout.tree(params)), params, layout)

    streams = [arg for arg in jax.tree.leaves(args, is_leaf=is_stream) if is_stream(arg)]
    epochs = [stream.epoch for stream in streams if isinstance(stream, Minibatches)]
    objective = Objective(
        loss=make_loss(whole=False),
        whole_loss=make_loss(whole=True) if epochs else None,
        projection=None if project is None else trace("project", projected, [], params),
        sign=sign,
        epoch=max(epochs, default=1),
        has_keys=any(isinstance(stream, Keys) for stream in streams),
    )
    return objective, aux_skeletons[-1]


def as_tuple(args: Any) -> tuple[Any, ...]:
    """Anything but a plain tuple is one argument."""
    return args if type(args) is tuple else (args,)


def _is_data(leaf: Any) -> bool:
    """Whole numbers stay Python's, so that they can size an array or steer an `if`."""
    return isinstance(leaf, float | complex) or (is_array(leaf) and not isinstance(leaf, np.integer | np.bool_))


def _with_data_arrays(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A list of numbers becomes an array. One of whole numbers may hold sizes, so it stays concrete."""

    def is_list(arg: Any) -> bool:
        return isinstance(arg, list) and is_numbers(arg) and len({np.shape(row) for row in arg}) == 1

    def convert(arg: Any) -> Any:
        if not is_list(arg):
            return arg
        array = np.asarray(arg)
        return array if array.dtype.kind in "fc" else _Concrete(array)

    return jax.tree.map(convert, args, is_leaf=is_list)


@dataclass(frozen=True, eq=False)
class _Concrete:
    """An array that is captured, not traced."""

    array: Array


def _loss_and_aux(returned: Any, has_aux: bool) -> tuple[Array, Tree]:
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if has_aux and not is_pair:
        raise TypeError("With has_aux=True, fun must return a pair, (loss, aux).")
    loss, aux = returned if has_aux else (returned, None)
    if not is_array(loss) and not isinstance(loss, int | float):
        mend = ": pass has_aux=True if the second item is extra output" if is_pair and not has_aux else ""
        raise TypeError(f"fun must return a real scalar, not {type(loss).__name__}{mend}.")
    loss = jnp.asarray(loss)
    if loss.size != 1:
        raise TypeError(f"fun must return a scalar, not shape {loss.shape}: reduce it with jnp.sum or jnp.mean.")
    if not jnp.issubdtype(loss.dtype, jnp.floating):
        mend = "take jnp.real or jnp.abs" if jnp.iscomplexobj(loss) else "a count has no gradient"
        raise TypeError(f"fun must return a real floating-point scalar, not {loss.dtype}: {mend}.")
    return loss.reshape(()), aux


def _like_params(name: str, tree: Tree, params: Leaves, layout: Layout) -> Leaves:
    """What `grad` or `project` returned, as leaves that match the parameters."""
    model = layout.tree(params)
    if is_array(model) and isinstance(tree, list | tuple):
        tree = jnp.asarray(tree)
    try:
        leaves = jax.tree.leaves(jax.tree.map(_matching, model, tree, is_leaf=lambda leaf: leaf is None))
        chex.assert_trees_all_equal_shapes(leaves, params)
    except (AssertionError, ValueError) as error:
        wanted = jax.tree.map(jnp.shape, model)
        raise TypeError(f"{name} must return a tree shaped like x0, {wanted}.") from error
    return cast_like(leaves, params)


def _matching(param: Array | None, leaf: Any) -> Array | None:
    return None if param is None else jnp.asarray(leaf)
