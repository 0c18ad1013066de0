"""Numbers as users type them, checked before anything compiles."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from gdjax.axes import Over
from gdjax.trees import as_array, is_traced

LARGEST_COUNT = 2**31 - 1


def real(name: str, value: Any, minimum: float = 0, finite: bool = True) -> Any:
    """One real number as a float array, or an `over` of them."""
    if isinstance(value, Over):
        return Over(_reals(name, value.values, 1, minimum, finite), value.name)
    return _reals(name, value, 0, minimum, finite)


def count(name: str, value: Any, minimum: int = 0) -> int:
    """One whole number that fits the step counter; `1e5` counts."""
    if isinstance(value, Over) or is_traced(value):
        raise TypeError(f"{name} must be one plain whole number, not an `over` or a traced value.")
    number = float(_reals(name, value, 0, minimum, finite=False))
    if number > LARGEST_COUNT:
        raise ValueError(f"{name} is {number:,.0f}, but the step counter ends at {LARGEST_COUNT:,}: give less.")
    if number != int(number):
        raise ValueError(f"{name} must be a whole number, not {value}.")
    return int(number)


def function(name: str, value: Any, signature: str) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function, {signature}, not {type(value).__name__}.")


def _reals(name: str, value: Any, ndim: int, minimum: float, finite: bool) -> Any:
    array = np.asarray(float(value)) if type(value) is int else as_array(name, value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"{name} must be a real number, not {value!r}.")
    if ndim == 0 and array.size != 1:
        raise ValueError(f"{name} must be one number, not {array.size}: to try each, give over(...) to gdjax.sweep.")
    if ndim == 1 and (array.ndim == 0 or array.size != len(array)):
        raise ValueError(f"The axis for {name} must be a flat list of numbers, but has shape {array.shape}.")
    array = array.reshape(array.shape[:ndim])
    if is_traced(array):
        return array.astype(float)
    array = np.array(array, array.dtype if array.dtype.kind == "f" else float)
    wrong = ~(array >= minimum) | (finite & np.isinf(array))
    if wrong.any():
        kind = "a finite number" if finite else "a number"
        bound = "" if minimum == -math.inf else f" of at least {minimum}"
        raise ValueError(f"{name} must be {kind}{bound}, not {array[wrong][0]}.")
    return array
