"""A `vmap` for small programs on the CPU, whose every operation is elementwise across lanes.

`jax.vmap` puts lanes first, so XLA vectorises along the tiny axes of the problem, or not at all. Here lanes are
the last axis of every array, and products become multiplications and sums of whole rows of lanes.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gdjax._lowering.draws import Lanes, Value, in_each_lane
from gdjax._lowering.one_kernel import ON_LEADING_AXES, needs_no_library
from gdjax._lowering.rewrites import functions, indexing, linalg, products
from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves, widened

T = TypeVar("T")

_LONGEST_CHAIN = 48
_LIBRARY_SUM = 4096  # Unless told otherwise, XLA hands a sum of so many numbers to a library that is slow along lanes.


class LanesLast:
    """Like `jax.vmap(fun, in_axes=-1, out_axes=-1)`. Make it outside the loop, with the arrays that lanes share."""

    def __init__(self, shared: Leaves, width: int, avoids_library: bool) -> None:
        self.width, self.avoids_library = width, avoids_library
        self.transposes = products.transposes(shared)
        self._chains: dict[int, tuple[int, Array]] = {}  # By id. Each entry keeps its array, and so the id, alive.

    def __call__(self, fun: Callable[..., T]) -> Callable[..., T]:
        def mapped(*args: object) -> T:
            one_lane = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), args)
            program, shapes = jax.make_jaxpr(fun, return_shape=True)(*one_lane)
            outputs = self._run(program, list(map(Lanes, jax.tree.leaves(args))))
            return jax.tree.unflatten(jax.tree.structure(shapes), map(self._spread, outputs))

        return mapped

    def _run(self, program: ClosedJaxpr, args: list[Value]) -> list[Value]:
        return jaxprs.interpret(*jaxprs.unpack(program), args, self._apply)

    def _apply(self, eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        if (callee := jaxprs.callee(eqn)) is not None:
            return self._run(callee, operands)
        arrays = list(map(_array, operands))
        if not any(isinstance(value, Lanes) for value in operands):
            return jaxprs.bind(eqn, arrays)
        control = {"scan": self._scan, "while": self._while, "cond": self._cond}.get(eqn.primitive.name)
        if control is not None and not eqn.effects and self.width > 1:
            return control(eqn, operands)
        if self.width > 1 and (results := self._expand(eqn, operands)) is not None:
            return results
        if eqn.primitive.name in ON_LEADING_AXES:
            return list(map(Lanes, jaxprs.bind(eqn, list(map(self._spread, operands)))))
        if (array := self._rewrite(eqn, operands)) is not None:
            return [Lanes(array)]
        return in_each_lane(eqn, operands, -1)

    def _expand(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value] | None:
        """Run an equation as a program of simpler ones, if there is a rule for it."""
        if eqn.primitive.name == "custom_linear_solve":
            _, vecmat, solve, transpose = itertools.accumulate(eqn.params["const_lengths"])
            return self._run(eqn.params["jaxprs"].solve, operands[vecmat:solve] + operands[transpose:])
        rules = [(linalg.covers, linalg.in_loops), (functions.covers, functions.log1p)]
        rules += [(indexing.covers, indexing.by_comparison)] * any(isinstance(index, Lanes) for index in operands[1:2])
        if (rule := next((rule for covers, rule in rules if covers(eqn)), None)) is None:
            return None
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in map(jaxprs.aval, eqn.invars)]
        return self._run(jax.make_jaxpr(functools.partial(rule, eqn))(shapes), operands)

    def _scan(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        body, (start, end) = eqn.params["jaxpr"], jaxprs.scan_carry(eqn)
        consts, first, xs = operands[:start], operands[start:end], operands[end:]
        first = self._carry(body, consts, first, xs)

        def step(carry: list[Value], x: list[Value]) -> tuple[list[Value], list[Value]]:
            results = self._run(body, consts + carry + x)
            return self._like(first, results[: len(first)]), results[len(first) :]

        last, ys = lax.scan(step, first, xs, eqn.params["length"], eqn.params["reverse"], eqn.params["unroll"])
        return last + ys

    def _while(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        test, body, tested = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"], eqn.params["cond_nconsts"]
        test_consts, consts = operands[:tested], operands[tested : tested + eqn.params["body_nconsts"]]
        first = self._carry(body, consts, operands[tested + len(consts) :], [])
        if isinstance(self._run(test, test_consts + first)[0], Lanes):
            first = [Lanes(self._spread(value)) for value in first]

        def step(state: tuple[Value, list[Value]]) -> tuple[Value, list[Value]]:
            goes_on, carry = state
            new = self._like(first, self._run(body, consts + carry))
            carry = self._choose(goes_on, [carry, new]) if isinstance(goes_on, Lanes) else new
            return self._run(test, test_consts + carry)[0], carry

        state = self._run(test, test_consts + first)[0], first
        return lax.while_loop(lambda state: jnp.any(_array(state[0])), step, state)[1]

    def _cond(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        index, inputs = operands[0], [isinstance(value, Lanes) for value in operands[1:]]
        differs = np.any([_differs(program, inputs) for program in eqn.params["branches"]], axis=0)
        differs |= isinstance(index, Lanes)

        def branch(program: ClosedJaxpr) -> Callable[[], list[Value]]:
            def run() -> list[Value]:
                pairs = zip(self._run(program, operands[1:]), differs, strict=True)
                return [Lanes(self._spread(value)) if does else value for value, does in pairs]

            return run

        def skipped() -> list[Value]:
            return [Lanes(jnp.zeros((*a.shape, self.width), a.dtype)) for a in map(jaxprs.aval, eqn.outvars)]

        branches = list(map(branch, eqn.params["branches"]))
        if platforms := eqn.params.get("branches_platforms"):  # This is `lax.platform_dependent`.
            return next(b for b, names in zip(branches, platforms, strict=True) if not names or "cpu" in names)()
        if not isinstance(index, Lanes):
            return lax.switch(index, branches)
        return self._choose(index, [lax.cond(jnp.any(index.array == i), b, skipped) for i, b in enumerate(branches)])

    def _carry(self, body: ClosedJaxpr, consts: list[Value], first: list[Value], xs: list[Value]) -> list[Value]:
        """The first carry of a loop, spread over the lanes wherever it will come to differ by lane."""
        for _ in first:
            after = _differs(body, [isinstance(value, Lanes) for value in consts + first + xs])
            if all(isinstance(value, Lanes) or not will for value, will in zip(first, after, strict=False)):
                break
            first = [Lanes(self._spread(value)) if will else value for value, will in zip(first, after, strict=False)]
        return first

    def _like(self, model: list[Value], values: list[Value]) -> list[Value]:
        return [Lanes(self._spread(v)) if isinstance(m, Lanes) else v for m, v in zip(model, values, strict=True)]

    def _choose(self, index: Lanes, options: list[list[Value]]) -> list[Value]:
        cases = (list(map(_array, values)) for values in zip(*options, strict=True))
        return [Lanes(lax.select_n(_broadcast(index.array, arrays[0].shape), *arrays)) for arrays in cases]

    def _rewrite(self, eqn: JaxprEqn, operands: list[Value]) -> Array | None:
        """Rules for the operations where `jax.vmap` would move the lanes to the front."""
        name, params = eqn.primitive.name, eqn.params
        shape = (*jaxprs.aval(eqn.outvars[0]).shape, self.width) if len(eqn.outvars) == 1 else ()
        if name in jaxprs.POINTWISE:
            result = jaxprs.bind(eqn, [_broadcast(self._spread(_pinned(value, shape)), shape) for value in operands])[0]
            return self._bounded(result, operands)
        if name == "dot_general" and jaxprs.aval(eqn.outvars[0]).dtype != bool:
            return self._dot(eqn, *operands)
        if name == "reduce_sum":
            return self._sum(_array(operands[0]), params["axes"])
        if name == "broadcast_in_dim":
            return lax.broadcast_in_dim(
                _array(_pinned(operands[0], shape)), shape, (*params["broadcast_dimensions"], len(shape) - 1)
            )
        if name == "reshape" and params["dimensions"] is None:
            return lax.reshape(_array(operands[0]), shape)
        if name == "pad" and not isinstance(operands[1], Lanes):
            return lax.pad(_array(operands[0]), operands[1], (*params["padding_config"], (0, 0, 0)))
        if name == "transpose":
            return lax.transpose(_array(operands[0]), (*params["permutation"], len(shape) - 1))
        if name in ("gather", "scatter-add") and not isinstance(operands[1], Lanes):
            return self._at_shared_indices(eqn, operands)
        if name == "dynamic_slice" and (starts := _shared_starts(operands[1:])):
            return lax.dynamic_slice(_array(operands[0]), starts, shape, allow_negative_indices=False)
        if name == "dynamic_update_slice" and (starts := _shared_starts(operands[2:])):
            return lax.dynamic_update_slice(
                self._spread(operands[0]), self._spread(operands[1]), starts, allow_negative_indices=False
            )
        return None

    def _at_shared_indices(self, eqn: JaxprEqn, operands: list[Value]) -> Array:
        """A gather or a scatter that moves whole rows of lanes."""
        params, (operand, indices, *updates) = dict(eqn.params), operands
        numbers, rank = params["dimension_numbers"], jaxprs.aval([*eqn.invars[2:], *eqn.outvars][0]).ndim
        params["dimension_numbers"] = type(numbers)((*numbers[0], rank), *numbers[1:])
        if not updates:
            params["slice_sizes"] = (*params["slice_sizes"], self.width)
        return jaxprs.bind(
            eqn.replace(params=params), [self._spread(operand), _array(indices), *map(self._spread, updates)]
        )[0]

    def _bounded(self, result: Array, operands: list[Value]) -> Array:
        """XLA computes a chain of cheap operations anew for each of its users, so a long one is stored."""
        length = (4 if jnp.iscomplexobj(result) else 1) + sum(
            self._chains.get(id(_array(v)), (0,))[0] for v in operands
        )
        if length > _LONGEST_CHAIN:
            return lax.optimization_barrier(result)
        self._chains[id(result)] = length, result
        return result

    def _dot(self, eqn: JaxprEqn, left: Value, right: Value) -> Array | None:
        (summed, batch), dtype = eqn.params["dimension_numbers"], jaxprs.aval(eqn.outvars[0]).dtype
        if jaxprs.multiplications(eqn) > jaxprs.SMALL_PRODUCT:
            matrix, lanes, i = (left, right, 0) if isinstance(right, Lanes) else (right, left, 1)
            if isinstance(matrix, Lanes) or matrix.ndim != 2 or len(summed[i]) != 1 or batch[0]:
                return self._batched_dot(eqn, left, right)
            rows = matrix if summed[i][0] == 1 else self.transposes.get(id(matrix), matrix.T)
            columns = jnp.moveaxis(_array(lanes), summed[1 - i][0], 0)
            product = lax.dot_general(rows, columns, (((1,), (0,)), ((), ())), eqn.params["precision"], dtype)
            return jnp.moveaxis(product, 0, -2) if i else product
        # Line both sides up as (summed, batch, left's own, right's own, lanes), multiply, and sum.
        sides, common = [self._spread(left), self._spread(right)], len(summed[0]) + len(batch[0])
        own = [side.ndim - 1 - common for side in sides]
        gaps = range(common + own[0], common + sum(own)), range(common, common + own[0])
        first, second = (
            jnp.expand_dims(jnp.moveaxis(side.astype(widened(dtype)), (*summed[i], *batch[i]), range(common)), gaps[i])
            for i, side in enumerate(sides)
        )
        # XLA would store a large product whole before it summed it. It fuses the sum of a few slabs.
        is_large = self.width > 1 and summed[0] and jaxprs.multiplications(eqn) > jaxprs.SMALL_PRODUCT // 4
        slabs = max(count for count in range(1, 9) if len(first) % count == 0) if is_large else 1
        parts = zip(*(jnp.split(side, slabs) if is_large else [side] for side in (first, second)), strict=True)
        return self._sum(functools.reduce(lax.add, (a * b for a, b in parts)), range(len(summed[0]))).astype(dtype)

    def _batched_dot(self, eqn: JaxprEqn, left: Value, right: Value) -> Array | None:
        if self.width > 1:
            return None
        sides = [side.array[..., 0] if isinstance(side, Lanes) else side for side in (left, right)]
        return jaxprs.bind(eqn, sides)[0][..., None]

    def _sum(self, array: Array, axes: Iterable[int]) -> Array:
        """By halves. LLVM vectorises a sum across lanes only if it unrolls it, and it unrolls only short ones."""
        dtype, array = array.dtype, array.astype(widened(array.dtype))
        if self.width == 1:
            return lax.reduce_sum(array, tuple(axes)).astype(dtype)
        for axis in sorted(axes, reverse=True):
            leftovers = []
            while (length := array.shape[axis]) >= 8:
                low, high = (lax.slice_in_dim(array, at, at + length // 2, axis=axis) for at in (0, length // 2))
                leftovers += [lax.index_in_dim(array, length - 1, axis, keepdims=False)] if length % 2 else []
                array = low + high
            is_written_out = self.avoids_library and array.size >= _LIBRARY_SUM
            terms = jnp.unstack(array, axis=axis) if is_written_out else [lax.reduce_sum(array, (axis,))]
            array = functools.reduce(lax.add, [*terms, *leftovers])
        return array.astype(dtype)

    def _spread(self, value: Value) -> Array:
        if isinstance(value, Lanes):
            return value.array
        return lax.broadcast_in_dim(value, (*jnp.shape(value), self.width), range(jnp.ndim(value)))


def covers(eqn: JaxprEqn) -> bool:
    """Whether `LanesLast` keeps the lanes last in this operation."""
    return (
        needs_no_library(eqn)
        or eqn.primitive.name in ("dot_general", "scatter-add", "custom_linear_solve")
        or linalg.covers(eqn)
    )


def _differs(program: ClosedJaxpr, inputs: list[bool]) -> list[bool]:
    """Which results may differ by lane, given which inputs do."""
    return jaxprs.propagate(program, inputs, lambda _, operands: any(operands), False)


def _shared_starts(starts: list[Value]) -> Leaves | None:
    """The starts of a slice of whole rows of lanes, unless they differ by lane. A scalar has none of its own."""
    if any(isinstance(start, Lanes) for start in starts):
        return None
    arrays = list(map(_array, starts))
    return [*arrays, jnp.zeros_like(arrays[0]) if arrays else jnp.int32(0)]


def _pinned(value: Value, shape: tuple[int, ...]) -> Value:
    """A value that is about to be repeated many times, kept apart so that XLA does not compute it for each copy."""
    is_repeated = isinstance(value, Lanes) and math.prod(shape) >= 8 * value.array.size
    return lax.optimization_barrier(value) if is_repeated else value


def _array(value: Value) -> Array:
    return value.array if isinstance(value, Lanes) else value


def _broadcast(array: Array, shape: tuple[int, ...]) -> Array:
    return lax.broadcast_in_dim(array, shape, range(len(shape) - array.ndim, len(shape)))
