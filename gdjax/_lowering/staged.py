"""A stage that the host runs piece by piece. Where a step takes milliseconds, it can afford to.

An array is dropped after its last use, and gives its buffer to a result if nothing else refers to it. Choosing an
array, or handing it on, copies nothing. So a run holds no more than its state and one gradient.
"""

import collections
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from gdjax._inputs.checks import as_leaf
from gdjax._lowering import outlining, splitting
from gdjax._lowering.interpreted import Interpreted
from gdjax._lowering.outlining import Atom, variables
from gdjax._lowering.segments import Remembering, Segment, Target
from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves


@dataclass(slots=True)
class _Buffer:
    array: Array
    is_own: bool = False  # Whether nothing else refers to the array, so that it may be donated.
    lender: "_Buffer | None" = None  # The buffer that it is on loan from, for the time of one operation.


_Run = Callable[[list[_Buffer]], list[_Buffer]]  # It empties its list, so that no frame keeps an array alive.


class _Operation(NamedTuple):
    inputs: Sequence[Atom]
    outputs: Sequence[Var]
    run: _Run
    segments: Callable[[], Iterator[Segment]] = lambda: iter(())  # Those that it is sure to need.


class Staged:
    def __init__(self, traced: jax.stages.Traced, target: Target, remembering: Remembering) -> None:
        self._tree = traced.out_tree
        self._block = _Block(traced.jaxpr, _Context(target, remembering))

    def start(self, pool: Executor) -> None:
        """Begin to compile all but the branches, which may never be taken. The longest segments go first."""
        for segment in sorted(self._block.segments(), key=lambda segment: not segment.is_outlined):
            segment.start(pool)

    def __call__(self, inputs: Leaves, donated: Collection[int]) -> object:
        """It empties `inputs`. Those whose ids are `donated` may be overwritten."""
        buffers = _given(inputs, donated)
        inputs.clear()
        return self._tree.unflatten([buffer.array for buffer in self._block(buffers)])


def _given(inputs: Leaves, donated: Collection[int]) -> list[_Buffer]:
    counts = collections.Counter(map(id, inputs))
    return [_Buffer(array, id(array) in donated and counts[id(array)] == 1) for array in inputs]


class _Context(NamedTuple):
    target: Target
    remembering: Remembering


class _Block:
    """A jaxpr as a list of operations. `carry` has the places of a loop's carry among its inputs."""

    def __init__(self, program: Jaxpr | ClosedJaxpr, context: _Context, carry: slice = slice(0)) -> None:
        jaxpr, self._consts = jaxprs.unpack(program)
        phases, self._results = outlining.phases(jaxpr)
        self._inputs, self._context = [*jaxpr.constvars, *jaxpr.invars], context
        results = zip(jaxpr.invars[carry], self._results, strict=False)
        successors = {old: new for old, new in results if isinstance(new, Var)}

        # Going backwards, `needed` has the variables that something later reads.
        needed = set(variables(self._results))
        handed_on = {
            var
            for _, eqns in phases
            for eqn in eqns
            if eqn.primitive.name == "select_n"
            for var in variables(eqn.invars)
        }
        self._operations: list[tuple[_Operation, set[Var]]] = []
        for straight, on_host in reversed(phases):
            for eqn in reversed(on_host):
                self._add(self._on_host(eqn), needed)
            for eqns in reversed(splitting.by_array(straight)):
                if any(eqn.effects or not needed.isdisjoint(eqn.outvars) for eqn in eqns):
                    self._add(self._straight(eqns, needed, handed_on, successors), needed)
        self._operations.reverse()
        self._unread = [var for var in self._inputs if var not in needed]

    def __call__(self, buffers: list[_Buffer]) -> list[_Buffer]:
        values = dict(zip(self._inputs, [*map(_Buffer, self._consts), *buffers], strict=True))
        buffers.clear()
        for var in self._unread:
            del values[var]
        for operation, dead in self._operations:
            operands = _operands(operation.inputs, values, dead)
            values.update(zip(operation.outputs, map(_returned, operation.run(operands)), strict=True))
            for var in dead:
                values.pop(var, None)
        return list(map(_returned, _operands(self._results, values, set(values))))

    def segments(self) -> Iterator[Segment]:
        for operation, _ in self._operations:
            yield from operation.segments()

    def _add(self, operation: _Operation, needed: set[Var]) -> None:
        touched = {*variables(operation.inputs), *operation.outputs}
        self._operations.append((operation, touched - needed))
        needed.update(variables(operation.inputs))

    def _straight(
        self, eqns: list[JaxprEqn], needed: set[Var], handed_on: set[Var], successors: dict[Var, Var]
    ) -> _Operation:
        made = [var for eqn in eqns for var in eqn.outvars]
        read = dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars)).keys()
        is_made = set(made)
        inputs, outputs = [var for var in read if var not in is_made], [var for var in made if var in needed]
        if (brief := _interpreted(eqns, inputs, outputs, self._context.target)) is not None:
            return _Operation(inputs, outputs, brief)
        spare = [var for var in inputs if var not in needed and var not in handed_on]
        pairs = outlining.pair_buffers(outputs, spare, successors) if self._context.target.donates else {}
        inputs, outputs = list(dict.fromkeys([*pairs.values(), *inputs])), list(dict.fromkeys([*pairs, *outputs]))
        segment = Segment(eqns, inputs, outputs, len(pairs), self._context.target)

        def run(buffers: list[_Buffer]) -> list[_Buffer]:
            arrays = [_to_donate(buffer) if at < len(pairs) else buffer.array for at, buffer in enumerate(buffers)]
            buffers.clear()
            return [_Buffer(array, is_own=True) for array in segment(arrays)]

        return _Operation(inputs, outputs, run, lambda: iter([segment]))

    def _on_host(self, eqn: JaxprEqn) -> _Operation:
        if outlining.is_outlined(eqn):
            return self._call(eqn)
        name, bodies = eqn.primitive.name, outlining.bodies(eqn)
        if name == "select_n":
            return _Operation(eqn.invars, eqn.outvars, lambda buffers: [_pick(buffers)])
        if name == "cond":
            branches = [_Block(body, self._context) for body in bodies]
            return _Operation(eqn.invars, eqn.outvars, lambda buffers: branches[_number(buffers.pop(0))](buffers))
        if name == "while":
            return self._while(eqn)
        if name == "scan":
            return self._scan(eqn)
        block = _Block(bodies[0], self._context)
        return _Operation(eqn.invars, eqn.outvars, block, block.segments)

    def _call(self, eqn: JaxprEqn) -> _Operation:
        """It is the same segment wherever it is called, since it has all its operands and results as variables."""
        body, consts = jaxprs.unpack(eqn.params["jaxpr"])
        inputs = [*body.constvars, *body.invars]
        outputs = list(dict.fromkeys(var for var in variables(body.outvars) if var not in inputs))
        segment = Segment(jaxprs.live(body), inputs, outputs, 0, self._context.target, is_outlined=True)
        remembers = not eqn.effects and sum(map(outlining.size, outputs)) < outlining.LARGE

        def run(buffers: list[_Buffer]) -> list[_Buffer]:
            values = dict(zip(inputs, [*map(_Buffer, consts), *buffers], strict=True))
            buffers.clear()
            arrays = [buffer.array for buffer in values.values()]
            results = self._context.remembering(segment, arrays) if remembers else segment(arrays)
            values |= {var: _Buffer(array, not remembers) for var, array in zip(outputs, results, strict=True)}
            return list(map(_returned, _operands(body.outvars, values, set(values))))

        return _Operation(eqn.invars, eqn.outvars, run, lambda: iter([segment]))

    def _while(self, eqn: JaxprEqn) -> _Operation:
        tested, given = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        test = _Block(eqn.params["cond_jaxpr"], self._context)
        body = _Block(eqn.params["body_jaxpr"], self._context, slice(given, None))

        def run(buffers: list[_Buffer]) -> list[_Buffer]:
            test_consts, consts, carry = buffers[:tested], buffers[tested : tested + given], buffers[tested + given :]
            buffers.clear()
            while _number(test(_lent(test_consts + carry))[0]):
                carry[:0] = _lent(consts)
                carry = list(map(_returned, body(carry)))
            return carry

        return _Operation(eqn.invars, eqn.outvars, run, lambda: itertools.chain(test.segments(), body.segments()))

    def _scan(self, eqn: JaxprEqn) -> _Operation:
        first, end = jaxprs.scan_carry(eqn)
        body = _Block(eqn.params["jaxpr"], self._context, slice(first, end))
        order = range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]

        def run(buffers: list[_Buffer]) -> list[_Buffer]:
            consts, carry, xs = buffers[:first], buffers[first:end], [np.asarray(x.array) for x in buffers[end:]]
            buffers.clear()
            for index in order:
                carry[:] = [*_lent(consts), *carry, *(_Buffer(x[index]) for x in xs)]
                carry = list(map(_returned, body(carry)))
            return carry

        return _Operation(eqn.invars, eqn.outvars, run, body.segments)


def _interpreted(eqns: list[JaxprEqn], inputs: list[Var], outputs: list[Var], target: Target) -> _Run | None:
    program = Interpreted(jaxprs.of_equations(eqns, inputs, outputs))
    if program.foreign or program.work > target.interpreted_work:
        return None

    def run(buffers: list[_Buffer]) -> list[_Buffer]:
        arrays = [buffer.array for buffer in buffers]
        buffers.clear()
        # A view would keep XLA from overwriting the array behind it.
        return [_Buffer(as_leaf(x if x.flags.owndata else x.copy()), is_own=True) for x in program(arrays)]

    return run


def _operands(atoms: Sequence[Atom], values: dict[Var, _Buffer], dead: set[Var]) -> list[_Buffer]:
    """A variable that is read here for the last time gives its buffer away. Any other reading borrows it."""
    operands: list[_Buffer] = []
    given: dict[Var, _Buffer] = {}
    for atom in atoms:
        if isinstance(atom, Literal):
            operands.append(_Buffer(as_leaf(np.asarray(atom.val, jaxprs.aval(atom).dtype))))
        elif atom in given:
            given[atom].is_own = False
            operands.append(given[atom])
        elif atom in dead:
            operands.append(given.setdefault(atom, values.pop(atom)))
        else:
            operands += _lent([values[atom]])
    return operands


def _lent(buffers: list[_Buffer]) -> list[_Buffer]:
    return [_Buffer(buffer.array, lender=buffer.lender or buffer) for buffer in buffers]


def _returned(buffer: _Buffer) -> _Buffer:
    """A loan that comes back as a result outlasts its operation, so its lender no longer has the array alone."""
    if buffer.lender is not None:
        buffer.lender.is_own = False
    return buffer


def _pick(buffers: list[_Buffer]) -> _Buffer:
    chosen = buffers[1 + _number(buffers[0])]
    buffers.clear()
    return chosen


def _number(buffer: _Buffer) -> int:
    return int(np.asarray(buffer.array))


def _to_donate(buffer: _Buffer) -> Array:
    return buffer.array if buffer.is_own else jax.device_put(buffer.array, may_alias=False)
