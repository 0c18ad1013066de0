"""Users' functions, traced afresh on every call so that no answer is stale.

A `Program` is a pytree. Its leaves are the arrays that the function captured; its static part compares equal
exactly where the computation is the same. So it is all that a cache of compilations needs for a key.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax import errors
from jax.lax import Precision

from gdjax import jaxprs
from gdjax.trees import Array, Leaves, Tree, example, fresh, node, static


class Code:
    """A jaxpr that compares by what it computes."""

    def __init__(self, jaxpr: Any, out_tree: Any, lifts_numbers: bool) -> None:
        jaxprs.copy_constants(jaxpr)  # A cache must not keep JAX's conversions of the user's arrays: see `fresh`.
        # From JAX 0.12 on, a jaxpr holds its constants, which a cache must not keep alive.
        parts = {name: getattr(jaxpr, name) for name in ("constvars", "invars", "outvars", "eqns")}
        self.jaxpr, self.out_tree = SimpleNamespace(**parts), out_tree
        self._key = jaxprs.fingerprint(jaxpr, lifts_numbers), out_tree
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self._key == other._key


@node
class Program:
    consts: Leaves
    numbers: Array | None
    bound: Leaves
    code: Code = static()

    def __call__(self, *args: Tree) -> Tree:
        position = iter(range(0 if self.numbers is None else len(self.numbers)))

        def literal(atom: Any) -> Any:
            if self.numbers is None or not jaxprs.is_number(atom):
                return atom.val
            return jax.lax.index_in_dim(self.numbers, next(position), keepdims=False).astype(atom.aval.dtype)

        inputs = jax.tree.leaves((self.bound, args))
        outputs = jaxprs.interpret(self.code.jaxpr, self.consts, inputs, _bind, literal)
        return self.code.out_tree.unflatten(map(jax.numpy.asarray, outputs))

    @property
    def outputs(self) -> Tree:
        """The shapes and types of what it returns."""
        avals = (atom.aval for atom in self.code.jaxpr.outvars)
        return self.code.out_tree.unflatten(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)

    @property
    def has_custom_derivative(self) -> bool:
        return any(eqn.primitive.name in jaxprs.CUSTOM_DERIVATIVES for eqn in jaxprs.equations(self.code.jaxpr))

    def sources(self) -> list[set[int]]:
        """For each output leaf, the argument leaves that it may depend on. Bound leaves count below zero."""
        return [{position - len(self.bound) for position in found} for found in jaxprs.sources(self.code.jaxpr)]


def trace(name: str, fun: Callable[..., Tree], bound: Leaves, *args: Tree, lift_numbers: bool = False) -> Program:
    """Trace `fun(bound, *args)` into a program of `*args`. `name` is the argument to blame for an error.

    With `lift_numbers`, Python floats become data too, so that `optax.adam(0.1)` and `optax.adam(0.2)` are one
    program. Objectives keep theirs, which lets XLA simplify `x ** 2.0` and the like.
    """
    inputs, in_tree = jax.tree.flatten((bound, *args))
    examples, out_trees = list(map(example, inputs)), []

    def flat(*leaves: Array) -> Leaves:
        outputs, out_tree = jax.tree.flatten(fun(*jax.tree.unflatten(in_tree, leaves)))
        out_trees.append(out_tree)
        return outputs

    try:
        with full_precision():
            closed = jax.make_jaxpr(flat)(*examples)
    except errors.TracerBoolConversionError as error:
        mend = "use jnp.where or jax.lax.cond"
        raise TypeError(f"{name} has a Python `if`, `while`, `min` or `max` on a traced value: {mend}.") from error
    except (errors.TracerArrayConversionError, errors.ConcretizationTypeError) as error:
        mend = "use jax.numpy, give pandas data as .to_numpy(), and give sizes as Python ints"
        raise TypeError(f"{name} hands a traced value to NumPy, pandas, `math` or `float`: {mend}.") from error
    except errors.TracerIntegerConversionError as error:
        raise TypeError(f"{name} uses a traced value as a size or an index: give it as a Python int.") from error
    if any(map(_hides_constants, closed.jaxpr.eqns)):
        nested = closed
        closed = jax.make_jaxpr(lambda *leaves: _inline(nested, leaves))(*examples)
    numbers = _numbers(closed.jaxpr) if lift_numbers else None
    code = Code(closed.jaxpr, out_trees[0], lift_numbers)
    return Program(list(map(fresh, closed.consts)), numbers, list(map(fresh, bound)), code)


def full_precision() -> Any:
    """A GPU's default, TF32, leaves a floor in the gradient norm far above the usual tolerances."""
    return jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest")  # type: ignore[attr-defined]


def _bind(eqn: Any, operands: Leaves) -> Leaves:
    """A CPU always multiplies at full precision, but asking for it makes XLA sum a long product in slow order."""
    is_strict = eqn.primitive.name == "dot_general" and eqn.params["precision"] == (Precision.HIGHEST,) * 2
    if is_strict and jaxprs.multiplications(eqn) > jaxprs.SMALL_PRODUCT and jax.default_backend() == "cpu":
        eqn = eqn.replace(params=eqn.params | {"precision": (Precision.DEFAULT,) * 2})
    return jaxprs.bind(eqn, operands)


def _numbers(jaxpr: Any) -> Array:
    atoms = [*(atom for eqn in jaxprs.live(jaxpr) for atom in eqn.invars), *jaxpr.outvars]
    return np.array([atom.val for atom in atoms if jaxprs.is_number(atom)], jax.dtypes.canonicalize_dtype(float))


def _hides_constants(eqn: Any) -> bool:
    """Whether this is an inner `jit` that captured arrays, which would be compiled into the program."""
    if eqn.primitive.name != "jit":
        return False
    jaxpr, consts = jaxprs.unpack(jaxprs.callee(eqn))
    return bool(consts) or any(map(_hides_constants, jaxpr.eqns))


def _inline(program: Any, args: Any) -> Leaves:
    def apply(eqn: Any, operands: Leaves) -> Leaves:
        return _inline(jaxprs.callee(eqn), operands) if _hides_constants(eqn) else jaxprs.bind(eqn, operands)

    return jaxprs.interpret(*jaxprs.unpack(program), args, apply)
