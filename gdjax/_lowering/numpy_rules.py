"""JAX's plainest primitives as NumPy functions. `rule_for` gives one that takes an equation's operands."""

import functools
import math
from collections.abc import Callable

import numpy as np
from jax.extend.core import JaxprEqn

from gdjax._tracing import jaxprs

Function = Callable[..., object]

_SAME_NAME = """abs acos acosh add asin asinh atan atan2 atanh cbrt ceil conj cos cosh exp exp2 expm1 floor imag log
    log1p real sign sin sinh sqrt square tan tanh""".split()  # noqa: SIM905
_POINTWISE: dict[str, Function] = {name: getattr(np, name) for name in _SAME_NAME} | {
    "add_any": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "copy": np.asarray,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "or": np.bitwise_or,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "stop_gradient": np.asarray,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
_REDUCTIONS: dict[str, np.ufunc] = {
    "reduce_and": np.bitwise_and,
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_or": np.bitwise_or,
    "reduce_prod": np.multiply,
    "reduce_sum": np.add,
}
VIEWS = {"broadcast_in_dim", "copy", "reshape", "rev", "slice", "split", "squeeze", "stop_gradient", "transpose"}


def rule_for(eqn: JaxprEqn) -> Function | None:
    """None where NumPy lacks the operation or the type, or would give another answer than XLA beyond rounding."""
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not all(isinstance(dtype := getattr(aval, "dtype", None), np.dtype) and _is_plain(dtype) for aval in avals):
        return None
    if jaxprs.has_empty_operand(eqn) or eqn.params.get("out_dtype") is not None:
        return None
    return _POINTWISE.get(eqn.primitive.name) or _arithmetic(eqn) or _movement(eqn)


def _is_plain(dtype: np.dtype) -> bool:
    """XLA computes half precision in float32, and rounds less often than NumPy would."""
    return dtype.isbuiltin == 1 and dtype.kind in "biufc" and dtype != np.float16


def _arithmetic(eqn: JaxprEqn) -> Function | None:
    name, params, dtype = eqn.primitive.name, eqn.params, jaxprs.aval(eqn.outvars[0]).dtype
    given = jaxprs.aval(eqn.invars[0]).dtype if eqn.invars else dtype
    match name:
        case "div":  # XLA rounds a quotient of integers towards zero.
            return np.divide if dtype.kind in "fc" else lambda x, y: (x - np.fmod(x, y)) // y
        case "pow":
            return lambda x, y: np.power(x, y.astype(dtype))
        case "integer_pow":
            return functools.partial(_integer_power, params["y"])
        case "select_n":
            return (lambda yes, a, b: np.where(yes, b, a)) if given.kind == "b" and len(eqn.invars) == 3 else _choose
        case "convert_element_type" if (given.kind not in "fc" or dtype.kind in "bfc") and given.kind != "c":
            return lambda x: x.astype(dtype)  # XLA would saturate where a float overflows an integer.
        case "bitcast_convert_type" if given.itemsize == dtype.itemsize:
            return lambda x: np.asarray(x).view(dtype)
        case "dot_general" if all(jaxprs.aval(atom).dtype == dtype for atom in eqn.invars):
            return _product(eqn)
        case _ if name in _REDUCTIONS:
            return functools.partial(_REDUCTIONS[name].reduce, axis=tuple(params["axes"]), dtype=dtype)
    return None


def _movement(eqn: JaxprEqn) -> Function | None:
    params, result = eqn.params, jaxprs.aval(eqn.outvars[0])
    match eqn.primitive.name:
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], jaxprs.aval(eqn.invars[0]).shape, strict=True))
            shape = tuple(sizes.get(axis, 1) for axis in range(result.ndim))
            if shape == result.shape:
                return lambda x: x.reshape(shape)
            return lambda x: np.broadcast_to(x.reshape(shape), result.shape)
        case "reshape" | "squeeze" if params.get("dimensions") is None or eqn.primitive.name == "squeeze":
            return lambda x: x.reshape(result.shape)
        case "transpose":
            return lambda x: x.transpose(params["permutation"])
        case "rev":
            return lambda x: np.flip(x, params["dimensions"])
        case "slice":
            strides = params["strides"] or (1,) * result.ndim
            index = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
            return lambda x: x[index]
        case "dynamic_slice":
            return lambda x, *starts: x[_window(x, result.shape, starts)]
        case "dynamic_update_slice":
            return _updated
        case "concatenate":
            return lambda *parts: np.concatenate(parts, params["dimension"])
        case "stack":
            return lambda *parts: np.stack(parts, params["axis"])
        case "split":
            ends = np.cumsum(params["sizes"][:-1], dtype=int)
            return lambda x: np.split(x, ends, params["axis"])
        case "unstack":
            return lambda x: np.moveaxis(x, params["axis"], 0)
        case "pad" if all(low >= 0 and high >= 0 for low, high, _ in params["padding_config"]):
            return functools.partial(_padded, result.shape, params["padding_config"])
        case "iota":
            numbers = np.indices(result.shape, result.dtype, sparse=True)[params["dimension"]]
            return lambda: np.broadcast_to(numbers, result.shape)
    return None


def _integer_power(exponent: int, x: np.ndarray) -> np.ndarray:
    if exponent < 0:
        return 1 / _integer_power(-exponent, x)
    if exponent < 2:
        return x if exponent else np.ones_like(x)
    square = np.square(_integer_power(exponent // 2, x))
    return square * x if exponent % 2 else square


def _choose(index: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.select([index == place for place in range(len(cases))], cases, cases[-1])


def _product(eqn: JaxprEqn) -> Function:
    """As `matmul` of arrays with the axes (batch, own, summed) and (batch, summed, own)."""
    (summed, batch), (left, right) = eqn.params["dimension_numbers"], map(jaxprs.aval, eqn.invars)
    count, length = (math.prod(left.shape[axis] for axis in axes[0]) for axes in (batch, summed))
    own_left = [axis for axis in range(left.ndim) if axis not in (*summed[0], *batch[0])]
    own_right = [axis for axis in range(right.ndim) if axis not in (*summed[1], *batch[1])]
    shape = jaxprs.aval(eqn.outvars[0]).shape

    def product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        rows = x.transpose(*batch[0], *own_left, *summed[0]).reshape(count, -1, length)
        columns = y.transpose(*batch[1], *summed[1], *own_right).reshape(count, length, -1)
        return np.matmul(rows, columns).reshape(shape)

    return product


def _window(x: np.ndarray, shape: tuple[int, ...], starts: tuple[np.ndarray, ...]) -> tuple[slice, ...]:
    """XLA moves a window that would stick out back inside."""
    firsts = (min(max(int(start), 0), whole - part) for start, whole, part in zip(starts, x.shape, shape, strict=True))
    return tuple(slice(first, first + size) for first, size in zip(firsts, shape, strict=True))


def _updated(x: np.ndarray, part: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    x = np.array(x)
    x[_window(x, part.shape, starts)] = part
    return x


def _padded(
    shape: tuple[int, ...], config: tuple[tuple[int, int, int], ...], x: np.ndarray, value: np.ndarray
) -> np.ndarray:
    padded = np.full(shape, value)
    padded[tuple(slice(low, size - high, gap + 1) for size, (low, high, gap) in zip(shape, config, strict=True))] = x
    return padded
