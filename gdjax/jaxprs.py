"""Reading, running and comparing traced programs."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from hashlib import blake2b
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from gdjax.trees import is_array, is_key

SMALL_PRODUCT = 4096  # Multiplications up to which a product is best left to plain arithmetic, not to a library.
CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}
_CALLS = {"jit", "closed_call", "remat2", "checkpoint", *CUSTOM_DERIVATIVES}


def callee(eqn: Any) -> Any:
    """The program that an equation merely calls, or None."""
    return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"] if eqn.primitive.name in _CALLS else None


def unpack(program: Any) -> tuple[Any, Sequence[Any]]:
    """The equations and the constants of a jaxpr, closed or not."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every live equation, at any depth."""
    for eqn in live(jaxpr):
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def literals(jaxpr: Any) -> list[Any]:
    """The numbers written into its live equations, at any depth."""
    return [atom.val for eqn in equations(jaxpr) for atom in eqn.invars if isinstance(atom, core.Literal)]


def live(jaxpr: Any) -> list[Any]:
    """The equations that an output or an effect needs."""
    needed, kept = {id(atom) for atom in jaxpr.outvars}, []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or any(id(var) in needed for var in eqn.outvars):
            needed.update(map(id, eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def interpret(
    jaxpr: Any,
    consts: Sequence[Any],
    args: Sequence[Any],
    apply: Callable[[Any, list[Any]], list[Any]] = bind,
    literal: Callable[[Any], Any] = lambda atom: atom.val,
) -> list[Any]:
    """Run a jaxpr, with `apply(eqn, operands)` for each equation."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return literal(atom) if isinstance(atom, core.Literal) else values[atom]

    for eqn in live(jaxpr):
        values.update(zip(eqn.outvars, apply(eqn, [read(atom) for atom in eqn.invars]), strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def copy_constants(jaxpr: Any) -> None:
    """Swap the NumPy arrays that are written into a jaxpr, at any depth, for equal copies."""
    for atom in [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]:
        if isinstance(atom, core.Literal) and isinstance(atom.val, np.ndarray):
            atom.val = atom.val.copy()
    for eqn in jaxpr.eqns:
        if consts := getattr(callee(eqn), "consts", None):
            consts[:] = [const.copy() if isinstance(const, np.ndarray) else const for const in consts]
        for inner in core.jaxprs_in_params(eqn.params):
            copy_constants(inner)


def sources(jaxpr: Any) -> list[set[int]]:
    """For each output, the positions of the inputs that it may depend on."""

    def apply(eqn: Any, operands: list[set[int]]) -> list[set[int]]:
        return [set().union(*operands)] * len(eqn.outvars)

    inputs = [{position} for position in range(len(jaxpr.invars))]
    return interpret(jaxpr, [set()] * len(jaxpr.constvars), inputs, apply, lambda _: set())


def multiplications(eqn: Any) -> int:
    """In a product or a convolution."""
    numbers, (left, right) = eqn.params["dimension_numbers"], (var.aval for var in eqn.invars)
    if eqn.primitive.name == "dot_general":
        return eqn.outvars[0].aval.size * math.prod(left.shape[axis] for axis in numbers[0][0])
    return eqn.outvars[0].aval.size * right.size // right.shape[numbers.rhs_spec[0]]


def is_number(atom: Any) -> bool:
    aval = atom.aval
    return isinstance(atom, core.Literal) and not aval.shape and jnp.issubdtype(aval.dtype, jnp.floating)


def fingerprint(jaxpr: Any, skip_numbers: bool = False) -> Hashable:
    """Equal only for jaxprs that compute the same values. Custom derivative rules are not compared."""
    names = {var: index for index, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    inputs = tuple(var.aval for var in names)

    def name(atom: Any) -> Hashable:
        if not isinstance(atom, core.Literal):
            return names[atom]
        return atom.aval, None if skip_numbers and is_number(atom) else _describe(atom.val)

    lines = []
    for eqn in live(jaxpr):
        params = callee(eqn) if eqn.primitive.name in CUSTOM_DERIVATIVES else tuple(eqn.params.items())
        operands = tuple(map(name, eqn.invars))
        lines.append((eqn.primitive, operands, _describe((eqn.ctx, params))))
        names.update({var: (len(lines), index) for index, var in enumerate(eqn.outvars)})
    return inputs, tuple(lines), tuple(map(name, jaxpr.outvars))


def _describe(value: Any) -> Hashable:
    if value is None or type(value) in (int, bool, str):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        jaxpr, consts = unpack(value)
        return fingerprint(jaxpr), _describe(consts)
    if isinstance(value, jax.core.Tracer):
        return object()
    if is_array(value) or isinstance(value, float | complex):
        with jax.ensure_compile_time_eval():
            array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
        return array.dtype, array.shape, blake2b(array.tobytes()).digest()
    try:
        hash(value)
    except TypeError:
        return object()  # Equal to nothing: in doubt, compile.
    return value
