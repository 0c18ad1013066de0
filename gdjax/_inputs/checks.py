"""Numbers as users type them, checked before anything compiles."""

import math
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax._inputs.arrays import as_array
from gdjax._inputs.axes import Over
from gdjax._tracing.trees import is_traced

LARGEST_COUNT = 2**31 - 1


def as_leaf(value: object) -> Array:
    """Let an `over` or a NumPy value stand for the array that one lane will see."""
    return cast(Array, value)


def real(name: str, value: object, minimum: float = 0, finite: bool = True) -> Array:
    """One real number as a float array, or an `over` of them."""
    if isinstance(value, Over):
        return as_leaf(type(value)(_reals(name, value.values, 1, minimum, finite), value.name))
    return _reals(name, value, 0, minimum, finite)


def count(name: str, value: object, minimum: int = 0) -> int:
    """One whole number that fits the step counter; `1e5` counts."""
    if isinstance(value, Over) or is_traced(value):
        raise TypeError(f"{name} must be one plain whole number, not an `over` or a traced value.")
    number = float(_reals(name, value, 0, minimum, finite=False))
    if number > LARGEST_COUNT:
        raise ValueError(f"{name} is {number:,.0f}, but the step counter ends at {LARGEST_COUNT:,}: give less.")
    if number != int(number):
        raise ValueError(f"{name} must be a whole number, not {value}.")
    return int(number)


def function(name: str, value: object, signature: str) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function, {signature}, not {type(value).__name__}.")


def _reals(name: str, value: object, ndim: int, minimum: float, finite: bool) -> Array:
    array = as_array(name, float(value) if type(value) is int else value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"{name} must be a real number, not {value!r}.")
    if ndim == 0 and array.size != 1:
        raise ValueError(f"{name} must be one number, not {array.size}: to try each, give over(...) to gdjax.sweep.")
    if ndim == 1 and (array.ndim == 0 or array.size != len(array)):
        raise ValueError(f"The axis for {name} must be a flat list of numbers, but has shape {array.shape}.")
    array = array.reshape(array.shape[:ndim])
    if is_traced(array):
        return array.astype(float)
    numbers = np.array(array, array.dtype if array.dtype.kind == "f" else float)
    wrong = ~(numbers >= minimum) | (finite & np.isinf(numbers))
    if wrong.any():
        kind = "a finite number" if finite else "a number"
        bound = "" if minimum == -math.inf else f" of at least {minimum}"
        raise ValueError(f"{name} must be {kind}{bound}, not {numbers[wrong][0]}.")
    return as_leaf(numbers)
