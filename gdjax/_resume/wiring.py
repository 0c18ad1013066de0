"""A program as hashes and numbers that are the same in every process. Names, prints and dead code do not count."""

import functools
import itertools
from enum import Enum
from hashlib import blake2b
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from gdjax._tracing import jaxprs
from gdjax._tracing.program import Code, Program
from gdjax._tracing.trees import is_array, is_key

_ON_THE_HOST = {"pure_callback", "io_callback"}


class Wiring(NamedTuple):
    graph: str  # A hash of the operations and of what feeds each, with only the places of the floats.
    operations: str  # A hash of the operations alone, in any order.
    floats: np.ndarray  # In the order of their places.
    calls_host: bool  # Whether it calls Python, which no hash can see into.


def of(programs: list[Program[object]]) -> Wiring:
    parts = [_of_code(program.code, program.numbers is not None) for program in programs]
    lifted = [np.asarray(x.numbers, float)[list(x.code.places)] for x in programs if x.numbers is not None]
    return Wiring(
        graph=hashed([part.graph for part in parts]),
        operations=hashed([part.operations for part in parts]),
        floats=np.concatenate([np.zeros(0), *lifted, *(part.floats for part in parts)]),
        calls_host=any(part.calls_host for part in parts),
    )


def hashed(value: object) -> str:
    return blake2b(repr(value).encode(), digest_size=16).hexdigest()


@functools.lru_cache(128)
def _of_code(code: Code, are_lifted: bool) -> Wiring:
    """Lifted floats are no part of `code`, but those in the programs that it calls are."""
    reader = _Reader()
    inputs = [f"input {place}" for place in range(len(code.jaxpr.invars))]
    consts = [f"captured {place}" for place in range(len(code.jaxpr.constvars))]
    outputs = reader.read(code.jaxpr, consts, inputs, keeps_floats=not are_lifted)
    calls_host = any(eqn.primitive.name in _ON_THE_HOST and eqn.outvars for eqn in jaxprs.equations(code.jaxpr))
    return Wiring(hashed(outputs), hashed(sorted(reader.operations)), np.array(reader.floats, float), calls_host)


class _Reader:
    """Runs a jaxpr on text: each value stands as the hash of all that it was computed from."""

    def __init__(self) -> None:
        self.operations: list[str] = []
        self.floats: list[float] = []
        self._places = itertools.count()

    def read(self, jaxpr: Jaxpr, consts: list[str], inputs: list[str], keeps_floats: bool = True) -> list[str]:
        def literal(atom: Literal) -> str:
            if not jaxprs.is_number(atom):
                self.operations.append(self._text(atom.val))
                return self.operations[-1]
            self.floats += [float(atom.val)] * keeps_floats
            return f"float {next(self._places)}"

        return jaxprs.interpret(jaxpr, consts, inputs, self._apply, literal)

    def _call(self, program: Jaxpr | ClosedJaxpr, inputs: list[str]) -> list[str]:
        jaxpr, consts = jaxprs.unpack(program)
        return self.read(jaxpr, list(map(self._text, consts)), inputs)

    def _apply(self, eqn: JaxprEqn, operands: list[str]) -> list[str]:
        if not eqn.outvars:
            return []
        if (callee := jaxprs.callee(eqn)) is not None:
            return self._call(callee, operands)
        types = [str(getattr(var.aval, "dtype", "")) for var in eqn.outvars]
        self.operations.append(f"{eqn.primitive.name}{self._text(sorted(eqn.params.items()))}{types}")
        result = hashed((self.operations[-1], operands))
        return [f"{result}.{place}" for place in range(len(eqn.outvars))]

    def _text(self, value: object) -> str:
        """An object whose text may hold an address goes by its class."""
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return hashed(self._call(value, [f"input {i}" for i in range(len(jaxprs.unpack(value)[0].invars))]))
        if isinstance(value, tuple | list):
            return f"({', '.join(map(self._text, value))})"
        if is_array(value):
            array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
            return f"{array.shape}{blake2b(array.tobytes(), digest_size=16).hexdigest()}"
        if value is None or isinstance(value, int | float | complex | str | Enum | jnp.dtype):
            return str(value)
        return type(value).__name__
