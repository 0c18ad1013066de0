"""Running a jaxpr in NumPy. XLA takes longer to compile a brief program than NumPy takes to run it a few times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from gdjax._lowering.numpy_rules import VIEWS, Function, rule_for
from gdjax._tracing import jaxprs
from gdjax._tracing.trees import is_key

Arrays = list[np.ndarray]


class _Operation(NamedTuple):
    """Its operands and results are places in a list of values."""

    function: Function
    operands: list[int]
    results: list[int]
    has_several: bool
    eqn: JaxprEqn


class Interpreted:
    """A jaxpr as a list of NumPy calls. What NumPy cannot do is left to JAX, which compiles each such equation."""

    def __init__(self, program: Jaxpr | ClosedJaxpr) -> None:
        jaxpr = jaxprs.unpack(program)[0]
        self._first: list[np.ndarray | None] = [None] * len(jaxpr.invars)
        self._operations: list[_Operation] = []
        self._parts: dict[int, list[Interpreted]] = {}  # The bodies of each loop and branch, by the id of its equation.
        self._outputs = self._add(program, list(range(len(jaxpr.invars))))

        needed, plan = set(self._outputs), []
        for operation in reversed(self._operations):
            if operation.eqn.effects or not needed.isdisjoint(operation.results):
                plan.append((operation, set(operation.operands) - needed))
                needed.update(operation.operands)
        self._plan = plan[::-1]  # Each live operation, with the values that nothing reads after it.

    def __call__(self, inputs: Sequence[object]) -> Arrays:
        with np.errstate(all="ignore"):
            return list(map(np.asarray, self._run(list(map(np.asarray, inputs)))))

    @property
    def work(self) -> int:
        """The numbers that it computes, if each loop goes round once."""
        return sum(map(self._work, (operation for operation, _ in self._plan)))

    @property
    def foreign(self) -> list[JaxprEqn]:
        """The equations that are left to JAX."""
        own = [operation.eqn for operation, _ in self._plan if isinstance(operation.function, _ByJax)]
        return own + [eqn for parts in self._parts.values() for part in parts for eqn in part.foreign]

    def _work(self, operation: _Operation) -> int:
        eqn = operation.eqn
        if parts := self._parts.get(id(eqn)):
            return eqn.params.get("length", 1) * sum(part.work for part in parts)
        return 0 if eqn.primitive.name in VIEWS else jaxprs.work(eqn)

    def _run(self, inputs: Arrays) -> Arrays:
        values: list = [*inputs, *self._first[len(inputs) :]]
        for (function, operands, results, has_several, _), dead in self._plan:
            found = function(*[values[place] for place in operands])
            for place in dead:
                values[place] = None
            if has_several:
                for place, value in zip(results, cast(Arrays, found), strict=True):
                    values[place] = value
            else:
                values[results[0]] = found
        return [values[place] for place in self._outputs]

    def _add(self, program: Jaxpr | ClosedJaxpr, inputs: list[int]) -> list[int]:
        def literal(atom: Literal) -> int:
            return self._place(np.asarray(atom.val, jaxprs.aval(atom).dtype))

        jaxpr, consts = jaxprs.unpack(program)
        places = [self._place(np.asarray(const)) for const in consts]
        return jaxprs.interpret(jaxpr, places, inputs, self._add_equation, literal)

    def _add_equation(self, eqn: JaxprEqn, operands: list[int]) -> list[int]:
        if (callee := jaxprs.callee(eqn)) is not None:
            return self._add(callee, operands)
        if eqn.primitive.name == "optimization_barrier":
            return operands
        results = [self._place(None) for _ in eqn.outvars]
        function = self._control(eqn) or (rule_for(eqn) if results else None) or _ByJax(eqn)
        self._operations.append(_Operation(function, operands, results, eqn.primitive.multiple_results, eqn))
        return results

    def _place(self, value: np.ndarray | None) -> int:
        self._first.append(value)
        return len(self._first) - 1

    def _control(self, eqn: JaxprEqn) -> Function | None:
        name, params = eqn.primitive.name, eqn.params
        if name == "cond" and not params.get("branches_platforms"):
            branches = self._parts[id(eqn)] = list(map(Interpreted, params["branches"]))
            return lambda index, *operands: branches[int(index)]._run(list(operands))
        if name == "while":
            test, body = self._parts[id(eqn)] = [Interpreted(params[key]) for key in ("cond_jaxpr", "body_jaxpr")]
            return _while(test._run, body._run, params["cond_nconsts"], params["body_nconsts"])
        if name == "scan" and params["length"]:
            (body,) = self._parts[id(eqn)] = [Interpreted(params["jaxpr"])]
            return _scan(body._run, *jaxprs.scan_carry(eqn), params["length"], params["reverse"])
        return None


@dataclass(frozen=True)
class _ByJax:
    eqn: JaxprEqn

    def __call__(self, *operands: jax.Array) -> object:
        with jax.core.eval_context():
            results = [x if is_key(x) else np.asarray(x) for x in jaxprs.bind(self.eqn, operands)]
        return results if self.eqn.primitive.multiple_results else results[0]


def _while(test: Callable[[Arrays], Arrays], body: Callable[[Arrays], Arrays], tested: int, given: int) -> Function:
    def loop(*operands: np.ndarray) -> Arrays:
        test_consts, consts, carry = operands[:tested], operands[tested : tested + given], operands[tested + given :]
        while (goes_on := test([*test_consts, *carry])[0]).any():
            new = body([*consts, *carry])
            if not goes_on.all():  # Under `vmap`, each lane has its own condition.
                masks = (np.expand_dims(goes_on, tuple(range(goes_on.ndim, leaf.ndim))) for leaf in new)
                new = list(map(np.where, masks, new, carry))
            carry = tuple(new)
        return list(carry)

    return loop


def _scan(body: Callable[[Arrays], Arrays], first: int, end: int, length: int, reverse: bool) -> Function:
    def loop(*operands: np.ndarray) -> Arrays:
        carry, rows, order = list(operands[first:end]), [], -1 if reverse else 1
        for index in range(length)[::order]:
            results = body([*operands[:first], *carry, *(x[index] for x in operands[end:])])
            carry = results[: len(carry)]
            rows.append(results[len(carry) :])
        return carry + [np.stack(column) for column in zip(*rows[::order], strict=True)]

    return loop
