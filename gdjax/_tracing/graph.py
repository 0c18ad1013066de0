"""A traced function whose results can be computed one by one, at the cost of only the equations that they need."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves, is_traced

_ARITHMETIC: dict[str, Callable[..., Array]] = {"mul": operator.mul, "div": operator.truediv, "neg": operator.neg}


@dataclass(frozen=True, eq=False)
class _Node:
    order: int  # A node comes after its operands. The inputs come first.
    reads: int  # Bit `i` is set if the node depends on input `i`.
    operands: Sequence["_Result"] = ()
    compute: Callable[[Leaves], Leaves] | None = None  # An input has none.


class _Result(NamedTuple):
    node: _Node
    place: int = 0


Computed = dict[_Node, Leaves]


class Graph:
    """Calls are opened, and a branch becomes a selection, so that their results do not depend on all their operands."""

    def __init__(self, program: ClosedJaxpr) -> None:
        count = len(program.in_avals)
        self._orders = itertools.count(count)
        self._effects: list[_Node] = []
        self._results = self._open(program, [_Result(_Node(i, 1 << i)) for i in range(count)])

    def reads(self, results: Iterable[int]) -> int:
        """The inputs that these results and the function's effects depend on, as bits."""
        return union(node.reads for node in self._roots(results))

    def evaluate(self, results: Sequence[int], inputs: Mapping[int, Array], varying: int, shared: Computed) -> Leaves:
        """What reads none of the inputs whose bits are in `varying` is kept in `shared`, for later evaluations."""
        own: Computed = {}

        def store(node: _Node) -> Computed:
            return own if node.reads & varying else shared

        def value(result: _Result) -> Array:
            return store(result.node)[result.node][result.place]

        due, unseen = set(), self._roots(results)
        while unseen:
            node = unseen.pop()
            if node not in due and node not in shared:
                due.add(node)
                unseen += [operand.node for operand in node.operands]
        for node in sorted(due, key=operator.attrgetter("order")):
            store(node)[node] = node.compute(list(map(value, node.operands))) if node.compute else [inputs[node.order]]
        return [value(self._results[index]) for index in results]

    def _roots(self, results: Iterable[int]) -> list[_Node]:
        return [self._results[index].node for index in results] + self._effects

    def _open(self, program: ClosedJaxpr, args: list[_Result]) -> list[_Result]:
        jaxpr, consts = jaxprs.unpack(program)
        constants = list(map(self._constant, consts))
        return jaxprs.interpret(jaxpr, constants, args, self._apply, lambda literal: self._constant(literal.val))

    def _apply(self, eqn: JaxprEqn, operands: list[_Result]) -> list[_Result]:
        if eqn.primitive.name == "jit":
            return self._open(eqn.params["jaxpr"], operands)
        if eqn.primitive.name == "cond" and not eqn.effects and not eqn.params.get("branches_platforms"):
            branches = [self._open(branch, operands[1:]) for branch in eqn.params["branches"]]
            return [_Result(self._node([operands[0], *cases], _select)) for cases in zip(*branches, strict=True)]
        node = self._node(operands, functools.partial(_compute, eqn))
        if eqn.effects:
            self._effects.append(node)
        return [_Result(node, place) for place in range(len(eqn.outvars))]

    def _constant(self, value: Array) -> _Result:
        return _Result(self._node([], lambda _: [value]))

    def _node(self, operands: list[_Result], compute: Callable[[Leaves], Leaves]) -> _Node:
        return _Node(next(self._orders), union(operand.node.reads for operand in operands), operands, compute)


def _compute(eqn: JaxprEqn, operands: Leaves) -> Leaves:
    """Python's numbers stay so, as if the function had been called with them. A saved call is known by the results."""
    if eqn.primitive.name in _ARITHMETIC and not is_traced(operands):
        result = jaxprs.aval(eqn.outvars[0])
        if result.weak_type and not result.shape and result.dtype.kind == "f":
            return [_ARITHMETIC[eqn.primitive.name](*map(float, operands))]
    return jaxprs.bind(eqn, operands)


def _select(operands: Leaves) -> Leaves:
    return [lax.select_n(*operands)]


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def bits(mask: int) -> Iterator[int]:
    """The positions of the bits that are set, from the lowest."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
