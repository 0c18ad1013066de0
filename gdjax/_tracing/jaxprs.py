"""Reading, running and comparing traced programs."""

import functools
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from hashlib import blake2b
from operator import attrgetter
from types import SimpleNamespace
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from gdjax._tracing.trees import Leaves, is_array, is_key

T = TypeVar("T")

SMALL_PRODUCT = 4096  # Up to this many multiplications, plain arithmetic beats a call to a library.
_CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}
POINTWISE = """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite
    le lgamma digamma log log1p logistic lt max min mul ne neg nextafter not one_minus_square or pow real rem round
    reduce_precision rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square
    stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
_CALLS = {"jit", "closed_call", "remat2", "checkpoint", *_CUSTOM_DERIVATIVES}


def aval(atom: Var | Literal) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def callee(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The program that an equation merely calls, or None."""
    return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"] if eqn.primitive.name in _CALLS else None


def scan_carry(eqn: JaxprEqn) -> tuple[int, int]:
    """Where the carry starts and ends among a scan's operands. What is scanned over has one more axis outside."""
    inner = unpack(eqn.params["jaxpr"])[0]
    end, length = (
        sum(aval(a).ndim == aval(b).ndim for a, b in zip(*atoms, strict=True))
        for atoms in ((eqn.invars, inner.invars), (eqn.outvars, inner.outvars))
    )
    return end - length, end


def has_foreign_derivative(eqn: JaxprEqn) -> bool:
    """Whether the equation has a custom derivative rule that may change, unlike those of `jax.nn.relu` and its kin."""
    if eqn.primitive.name not in _CUSTOM_DERIVATIVES:
        return False
    inner = unpack(eqn.params["call_jaxpr"])[0]
    # A user's rule around one of JAX's functions has that function's name too, but then JAX's own rule is inside it.
    is_nested = any(nested.primitive.name in _CUSTOM_DERIVATIVES for nested in equations(inner))
    return is_nested or not _has_rule_in_jax(inner.debug_info.func_src_info)


@functools.lru_cache(128)
def _has_rule_in_jax(source: str) -> bool:
    """Whether JAX itself gives a rule to the function at `source`, which reads "name at file:line"."""
    name, _, file = source.rpartition(":")[0].partition(" at ")
    modules = [m for key, m in sys.modules.copy().items() if key.startswith("jax.") and vars(m).get("__file__") == file]
    return any(isinstance(vars(module).get(name), jax.custom_jvp) for module in modules)


def unpack(program: Jaxpr | ClosedJaxpr) -> tuple[Jaxpr, Leaves]:
    """The equations and the constants of a jaxpr, closed or not."""
    return cast(Jaxpr, getattr(program, "jaxpr", program)), getattr(program, "consts", [])


def of_equations(
    eqns: Sequence[JaxprEqn], inputs: Sequence[Var], outputs: Sequence[Var | Literal], consts: Sequence[Var] = ()
) -> Jaxpr:
    """As much of a jaxpr as the functions here read."""
    return cast(Jaxpr, SimpleNamespace(constvars=consts, invars=inputs, outvars=outputs, eqns=eqns))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every live equation, at any depth."""
    for eqn in live(jaxpr):
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def literals(jaxpr: Jaxpr) -> Leaves:
    """The numbers that are written into its live equations, at any depth."""
    return [atom.val for eqn in equations(jaxpr) for atom in eqn.invars if isinstance(atom, Literal)]


def live(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations that an output or an effect needs."""
    needed, kept = {id(atom) for atom in jaxpr.outvars}, []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not needed.isdisjoint(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def bind(eqn: JaxprEqn, operands: Sequence[Array]) -> Leaves:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def interpret(
    jaxpr: Jaxpr,
    consts: Sequence[T],
    args: Sequence[T],
    apply: Callable[[JaxprEqn, list[T]], Sequence[T]],
    literal: Callable[[Literal], T] = attrgetter("val"),
) -> list[T]:
    """Run a jaxpr on values of any kind, with `apply(eqn, operands)` for each equation."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Var | Literal) -> T:
        return literal(atom) if isinstance(atom, Literal) else values[atom]

    for eqn in live(jaxpr):
        values.update(zip(eqn.outvars, apply(eqn, [read(atom) for atom in eqn.invars]), strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def propagate(
    program: Jaxpr | ClosedJaxpr, args: Sequence[T], rule: Callable[[JaxprEqn, list[T]], T], constant: T
) -> list[T]:
    """Follow a property from the inputs to the outputs, through calls. `rule` gives it for an equation's results."""

    def apply(eqn: JaxprEqn, operands: list[T]) -> list[T]:
        inner = callee(eqn)
        return [rule(eqn, operands)] * len(eqn.outvars) if inner is None else propagate(inner, operands, rule, constant)

    jaxpr = unpack(program)[0]
    return interpret(jaxpr, [constant] * len(jaxpr.constvars), args, apply, lambda _: constant)


def sources(jaxpr: Jaxpr) -> list[set[int]]:
    """For each output, the positions of the inputs that it may depend on."""
    inputs = [{position} for position in range(len(jaxpr.invars))]
    return propagate(jaxpr, inputs, lambda _, operands: set().union(*operands), set())


def copy_constants(jaxpr: Jaxpr) -> None:
    """Swap the NumPy arrays that are written into a jaxpr, at any depth, for equal copies."""
    for atom in [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]:
        if isinstance(atom, Literal) and isinstance(atom.val, np.ndarray):
            atom.val = atom.val.copy()
    for eqn in jaxpr.eqns:
        if consts := getattr(callee(eqn), "consts", None):
            consts[:] = [const.copy() if isinstance(const, np.ndarray) else const for const in consts]
        for inner in jaxprs_in_params(eqn.params):
            copy_constants(inner)


class Cost(NamedTuple):
    work: int  # The arithmetic operations, roughly.
    footprint: int  # The bytes of all the values that are computed, though fusion stores only some of them.


def cost(jaxpr: Jaxpr) -> Cost:
    operations = footprint = 0
    for eqn in live(jaxpr):
        inner = [cost(body) for body in jaxprs_in_params(eqn.params)]
        if inner and eqn.primitive.name != "scatter-add":
            operations += eqn.params.get("length", 1) * sum(body.work for body in inner)
            footprint += sum(body.footprint for body in inner)
        else:
            operations += work(eqn)
        if callee(eqn) is None:
            footprint += sum(result.size * result.dtype.itemsize for result in _results(eqn))
    return Cost(operations, footprint)


def work(eqn: JaxprEqn) -> int:
    """The arithmetic operations of an equation that calls no program."""
    if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
        return multiplications(eqn)
    is_cubic = eqn.primitive.name in ("cholesky", "lu", "triangular_solve", "eigh", "qr", "svd")
    return sum(result.size for result in _results(eqn)) * (aval(eqn.invars[0]).shape[-1] if is_cubic else 1)


def _results(eqn: JaxprEqn) -> list[ShapedArray]:
    return [aval(var) for var in eqn.outvars if getattr(var.aval, "size", 0)]


def multiplications(eqn: JaxprEqn) -> int:
    """The multiplications in a product or a convolution."""
    numbers, (left, right) = eqn.params["dimension_numbers"], map(aval, eqn.invars)
    if eqn.primitive.name == "dot_general":
        return aval(eqn.outvars[0]).size * math.prod(left.shape[axis] for axis in numbers[0][0])
    taps = math.prod(right.shape[axis] for axis in numbers.rhs_spec[1:])
    return aval(eqn.outvars[0]).size * taps


def has_empty_operand(eqn: JaxprEqn) -> bool:
    return any(0 in getattr(atom.aval, "shape", ()) for atom in eqn.invars)


def is_number(atom: Var | Literal) -> bool:
    """Whether the atom is one float that is written into the program."""
    return isinstance(atom, Literal) and not aval(atom).shape and jnp.issubdtype(aval(atom).dtype, jnp.floating)


def fingerprint(jaxpr: Jaxpr, skip_numbers: bool = False) -> Hashable:
    """A key that is equal only for jaxprs that compute the same values. Custom derivative rules are not compared."""
    names: dict[Var, Hashable] = {var: index for index, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    inputs = tuple(var.aval for var in names)

    def name(atom: Var | Literal) -> Hashable:
        if not isinstance(atom, Literal):
            return names[atom]
        return atom.aval, None if skip_numbers and is_number(atom) else _describe(atom.val)

    lines = []
    for eqn in live(jaxpr):
        params = _custom_call(eqn) if eqn.primitive.name in _CUSTOM_DERIVATIVES else tuple(eqn.params.items())
        operands = tuple(map(name, eqn.invars))
        lines.append((eqn.primitive, operands, _describe((eqn.ctx, params))))
        names.update({var: (len(lines), index) for index, var in enumerate(eqn.outvars)})
    return inputs, tuple(lines), tuple(map(name, jaxpr.outvars))


def _custom_call(eqn: JaxprEqn) -> Hashable:
    return has_foreign_derivative(eqn), eqn.params["call_jaxpr"]


def _describe(value: object) -> Hashable:
    if value is None or type(value) in (int, bool, str):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    if isinstance(value, Jaxpr | ClosedJaxpr):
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
        return object()  # This equals nothing, so a value that cannot be compared causes a new compilation.
    return value
