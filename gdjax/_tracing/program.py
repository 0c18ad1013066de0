"""Users' functions, traced afresh on every call so that no answer is stale.

A `Program` is a pytree. Its leaves are the arrays that the function captured, and its static part compares equal
exactly where the computation is the same. So it is all that a cache of compilations needs for a key.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, errors
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.tree_util import PyTreeDef

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves, example, fresh, is_too_wide, node, static

T = TypeVar("T")
_Captured = tuple[Leaves, Array | None, Leaves]

_FEW_NUMBERS = 64


class Code:
    """A jaxpr that compares by what it computes."""

    def __init__(self, jaxpr: Jaxpr, out_tree: PyTreeDef, places: tuple[int, ...] | None) -> None:
        """If the floats in the jaxpr are lifted out, `places` has the position of each among the program's numbers."""
        jaxprs.copy_constants(jaxpr)  # A cache must not keep JAX's conversions of the user's arrays: see `fresh`.
        # From JAX 0.12 on, a jaxpr holds its constants, which a cache must not keep alive.
        self.jaxpr = jaxprs.of_equations(jaxpr.eqns, jaxpr.invars, jaxpr.outvars, jaxpr.constvars)
        self.out_tree = out_tree
        self.places = places or ()
        self._key = jaxprs.fingerprint(jaxpr, places is not None), out_tree, places
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self._key == other._key

    # Under `jit`, JAX traces each of these two once, however many stages call it.

    @functools.cached_property
    def value(self) -> jax.stages.Wrapped:
        return jax.jit(lambda *inputs: self._run(*inputs))

    @functools.cached_property
    def value_and_grad(self) -> jax.stages.Wrapped:
        return jax.jit(jax.value_and_grad(self._run, argnums=1, has_aux=True))

    def _run(self, captured: _Captured, *args: object) -> object:
        consts, numbers, bound = captured
        places = iter(self.places)

        @functools.cache
        def number(place: int, dtype: np.dtype) -> Array:
            return jax.lax.index_in_dim(cast(Array, numbers), place, keepdims=False).astype(dtype)

        def literal(atom: Literal) -> Array:
            is_lifted = numbers is not None and jaxprs.is_number(atom)
            return number(next(places), jaxprs.aval(atom).dtype) if is_lifted else atom.val

        outputs = jaxprs.interpret(self.jaxpr, consts, jax.tree.leaves((bound, args)), jaxprs.bind, literal)
        return self.out_tree.unflatten(map(jnp.asarray, outputs))


@node
class Program(Generic[T]):
    """A traced function that returns a `T`."""

    consts: Leaves  # The arrays that the function captured.
    numbers: Array | None  # The floats that were written into it, if they were lifted out.
    bound: Leaves  # Its first argument.
    code: Code = static()

    def __call__(self, *args: object) -> T:
        return self.code.value((self.consts, self.numbers, self.bound), *args)

    def value_and_grad(self, params: Leaves, *args: object) -> tuple[T, Leaves]:
        """For a program that returns `(loss, aux)`: that pair, and the gradient of the loss."""
        return self.code.value_and_grad((self.consts, self.numbers, self.bound), params, *args)

    @property
    def outputs(self) -> T:
        """The shapes and types of what it returns."""
        avals = map(jaxprs.aval, self.code.jaxpr.outvars)
        return self.code.out_tree.unflatten(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)

    @property
    def has_foreign_derivative(self) -> bool:
        return any(map(jaxprs.has_foreign_derivative, jaxprs.equations(self.code.jaxpr)))

    @property
    def is_random(self) -> bool:
        return any(eqn.primitive.name == "random_bits" for eqn in jaxprs.equations(self.code.jaxpr))

    @property
    def calls_host(self) -> bool:
        return any("callback" in eqn.primitive.name for eqn in jaxprs.equations(self.code.jaxpr))

    def sources(self) -> list[set[int]]:
        """For each output leaf, the argument leaves that it may depend on. Bound leaves count below zero."""
        return [{position - len(self.bound) for position in found} for found in jaxprs.sources(self.code.jaxpr)]


def programs_in(tree: object) -> list[Program[object]]:
    return [x for x in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Program)) if isinstance(x, Program)]


def trace(name: str, fun: Callable[..., T], bound: Leaves, *args: object, lift_numbers: bool = False) -> Program[T]:
    """Trace `fun(bound, *args)` into a program of `*args`. `name` is the argument to blame for an error.

    With `lift_numbers`, Python floats become data too, so that `optax.adam(0.1)` and `optax.adam(0.2)` are one
    program. Objectives keep theirs, which lets XLA simplify `x ** 2.0` and the like.
    """
    examples = jax.tree.map(example, (bound, *args))
    try:
        closed, shapes = jax.make_jaxpr(lambda *inputs: fun(*inputs), return_shape=True)(*examples)
    except errors.TracerBoolConversionError as error:
        mend = "use jnp.where or jax.lax.cond"
        raise TypeError(f"{name} has a Python `if`, `while`, `min` or `max` on a traced value: {mend}.") from error
    except (errors.TracerArrayConversionError, errors.ConcretizationTypeError) as error:
        mend = "use jax.numpy, give pandas data as .to_numpy(), and give sizes as Python ints"
        raise TypeError(f"{name} hands a traced value to NumPy, pandas, `math` or `float`: {mend}.") from error
    except errors.TracerIntegerConversionError as error:
        raise TypeError(f"{name} uses a traced value as a size or an index: give it as a Python int.") from error
    if any(map(_hides_constants, closed.jaxpr.eqns)) or any(map(is_too_wide, closed.consts)):
        closed = jax.make_jaxpr(functools.partial(_inline, closed))(jax.tree.leaves(examples))
    numbers, places = _numbers(closed.jaxpr) if lift_numbers else (None, None)
    code = Code(closed.jaxpr, jax.tree.structure(shapes), places)
    return Program(list(map(fresh, closed.consts)), numbers, list(map(fresh, bound)), code)


def _numbers(jaxpr: Jaxpr) -> tuple[Array, tuple[int, ...]]:
    """An optimizer repeats its numbers for each leaf. Where they are many, equal ones are one."""
    atoms = [*(atom for eqn in jaxprs.live(jaxpr) for atom in eqn.invars), *jaxpr.outvars]
    values = [cast(Literal, atom).val for atom in atoms if jaxprs.is_number(atom)]
    numbers = np.array(values, jax.dtypes.canonicalize_dtype(float))
    keys = [number.tobytes() for number in numbers] if len(numbers) > _FEW_NUMBERS else list(range(len(numbers)))
    slots: dict[object, int] = {}
    places = tuple(slots.setdefault(key, len(slots)) for key in keys)
    return cast(Array, numbers[np.unique(np.array(places, int), return_index=True)[1]]), places


def _hides_constants(eqn: JaxprEqn) -> bool:
    """Whether this is an inner `jit` that captured arrays, which would be compiled into the program."""
    if eqn.primitive.name != "jit":
        return False
    jaxpr, consts = jaxprs.unpack(eqn.params["jaxpr"])
    return bool(consts) or any(map(_hides_constants, jaxpr.eqns))


def _inline(program: ClosedJaxpr, args: Sequence[Array]) -> Leaves:
    """Bring all captured arrays to the top, in the types that JAX has now."""

    def apply(eqn: JaxprEqn, operands: Leaves) -> Leaves:
        is_narrowed = any(
            jaxprs.aval(atom).dtype != jax.typeof(x).dtype for atom, x in zip(eqn.invars, operands, strict=True)
        )
        if _hides_constants(eqn) or (is_narrowed and eqn.primitive.name == "jit"):
            return _inline(eqn.params["jaxpr"], operands)
        return jaxprs.bind(eqn, operands)

    def literal(atom: Literal) -> Array:
        dtype = jax.dtypes.canonicalize_dtype(jaxprs.aval(atom).dtype, allow_extended_dtype=True)
        return (
            atom.val
            if dtype == jaxprs.aval(atom).dtype
            else cast(Array, np.asarray(atom.val).astype(cast(np.dtype, dtype)))
        )

    jaxpr, consts = jaxprs.unpack(program)
    return jaxprs.interpret(jaxpr, list(map(fresh, consts)), args, apply, literal)
