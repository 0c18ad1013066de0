"""Programs that run in NumPy give what XLA gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gdjax._lowering import numpy_rules
from gdjax._lowering.interpreted import Interpreted

pytestmark = pytest.mark.usefixtures("standard_promotion")

FLOATS = np.array([[-2.5, -1, -0.0, 0.3], [0.9, 7, np.inf, np.nan], [1e-20, 1e20, -np.inf, 1]], np.float32)
WHOLE = np.array([[-7, 7, 0, 3], [2**31 - 1, -9, 1, -1], [4, 5, -6, 8]], np.int32)
CUBE = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


def interpreted(fun, *args):
    """It also checks the results, and their types, against XLA's."""
    program = Interpreted(jax.make_jaxpr(fun)(*args))
    for ours, theirs in zip(program(args), jax.tree.leaves(jax.jit(fun)(*args)), strict=True):
        np.testing.assert_allclose(ours, np.asarray(theirs), rtol=1e-5, atol=1e-36, strict=True)
    return program


def test_functions_of_one_number():
    names = [*numpy_rules._SAME_NAME, "is_finite", "logistic", "neg", "rsqrt", "stop_gradient"]
    functions = [
        getattr(jnp if name in ("conj", "real") else lax, name)
        for name in names
        if name not in ("add", "atan2", "imag")
    ]
    functions += [lambda x, n=n: x**n for n in (-3, 0, 1, 2, 5)]
    assert not interpreted(lambda x: [function(x) for function in functions], FLOATS).foreign


def test_functions_of_two_numbers():
    both = lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge

    def fun(x, y, i, j):
        floats = [function(x, y) for function in (*both, lax.atan2, lax.pow)]
        bits = i & j, i | j, i ^ j, ~i, ~(x > y), lax.bitcast_convert_type(x, np.int32), i.astype(float), x.astype(bool)
        return floats, [function(i, j) for function in both], bits, lax.clamp(-1.0, x, 1.0), lax.pow(x, j)

    assert not interpreted(fun, FLOATS, FLOATS[::-1, ::-1], WHOLE, WHOLE % 5 * 2 - 3).foreign


def test_moves_sums_and_products():
    def fun(x, at):
        moves = x.T, x[::-1, 1:, ::2], x.reshape(6, 4), x[0, 1], jnp.split(x, [1], 2), jnp.unstack(x, axis=1)
        joins = jnp.stack([x, -x], 1), jnp.concatenate([x, x], 2), lax.pad(x, 9.0, [(1, 0, 0), (0, 2, 1), (1, 1, 2)])
        windows = lax.dynamic_slice_in_dim(x, at, 2, 2), lax.dynamic_update_slice_in_dim(x, x[:, :1], at, 1)
        sums = x.sum((0, 2)), x.max(1), x.min(), x.prod(2), (x > 0).all(0), (x > 0).any(1)
        products = x @ x[0].T, jnp.einsum("abc,abd->dbc", x, x), x[0, 0] @ x[1, 1]
        return moves, joins, windows, sums, products, jnp.eye(3), lax.select_n(at % 3, x, -x, 2 * x)

    for at in (1, 5):
        assert not interpreted(fun, CUBE, np.int32(at)).foreign


def test_loops_and_branches_also_with_a_condition_for_each_lane():
    def fun(x):
        doubled = lax.while_loop(lambda y: jnp.abs(y).sum() < 20, lambda y: 2 * y, x)
        scanned = lax.scan(lambda total, row: (total / 2 + row, total), x[0], x, reverse=True)
        return doubled, scanned, lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x), jax.grad(lambda x: jax.nn.relu(x).sum())(x)

    assert not interpreted(fun, CUBE[0]).foreign
    assert not interpreted(jax.vmap(fun), CUBE * np.float32([[[1]], [[0.01]]])).foreign


def test_the_rest_is_left_to_jax():
    def fun(x):
        return (1e10 * x).astype(np.int32), x.astype(jnp.bfloat16).sum().astype(float), jnp.sort(x), lax.erf(x)

    assert {eqn.primitive.name for eqn in interpreted(fun, CUBE).foreign} >= {"convert_element_type", "sort", "erf"}
