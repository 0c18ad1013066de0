"""Each rewrite against the equation that it replaces, with gradients, NaN and inf."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from jax import lax

from gdjax import over, sweep
from gdjax._lowering.elementwise import LanesLast
from gdjax._lowering.rewrites import convolutions, functions, indexing, losses, packs, products

pytestmark = pytest.mark.usefixtures("x64", "standard_promotion")

SEEDS, SPOILS = st.integers(0, 999), st.sampled_from([None, np.nan, np.inf])


def _arrays(seed, spoil, *shapes):
    random = np.random.default_rng(seed)
    arrays = [random.normal(size=shape) for shape in shapes]
    if spoil is not None:
        arrays[0].flat[random.integers(arrays[0].size)] = spoil
    return arrays


def _with_gradients(fun):
    def both(*arrays):
        value, pull_back = jax.vjp(fun, *arrays)
        return value, *pull_back(jnp.cos(jnp.arange(value.size)).reshape(value.shape))

    return both


def _assert_same(ours, plain):
    """NaN and inf count alike, since a sum of infinite terms depends on their order."""
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(
            *(np.where(np.isfinite(x), x, np.nan) for x in (a, b)), rtol=1e-9, atol=1e-11, strict=True
        )


def _check(rule, replaced, fun, arrays):
    program = jax.make_jaxpr(_with_gradients(fun))(*arrays)
    rewritten = functools.partial(losses.run, (rule,), program)
    assert replaced in str(program) and replaced not in str(jax.make_jaxpr(rewritten)(arrays))
    _assert_same(jax.jit(rewritten)(arrays), jax.jit(_with_gradients(fun))(*arrays))


PAIRS = st.tuples(st.integers(1, 2), st.integers(1, 2))


@given(
    seed=SEEDS,
    spoil=SPOILS,
    taps=st.sampled_from([(3, 3), (1, 2), (5, 4)]),
    steps=st.tuples(PAIRS, PAIRS, PAIRS),
    padding=st.sampled_from([((0, 0), (0, 0)), ((1, 2), (2, 0)), ((-1, 1), (3, 3))]),
    groups=st.integers(1, 2),
    layout=st.sampled_from([("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "CWNH")]),
)
@pytest.mark.slow
def test_convolutions(seed, spoil, taps, steps, padding, groups, layout):
    sizes = {"N": 3, "C": 2 * groups, "H": 7, "W": 6}, {"I": 2, "O": 4, "H": taps[0], "W": taps[1]}
    shapes = [[size[letter] for letter in letters] for size, letters in zip(sizes, layout, strict=False)]

    def fun(image, kernel):
        return lax.conv_general_dilated(image, kernel, steps[0], padding, *steps[1:], layout, groups)

    arrays = _arrays(seed, spoil, *shapes)
    assume(jax.eval_shape(fun, *arrays).size)
    if spoil is not None:  # XLA skips some products with the zeros of padding and dilation, and not others.
        assume(steps == ((1, 1),) * 3 and not np.any(padding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolutions, "_MOST_SLICES", 200)
        _check(convolutions.convolve, "conv_general_dilated", fun, arrays)


INDEXINGS = [
    lambda x, at: x[at],
    lambda x, at: jnp.take(x, at, axis=1, fill_value=7.0),
    lambda x, at: jnp.take(x, at[0], axis=2, mode="clip"),
    lambda x, at: jnp.take_along_axis(x, jnp.broadcast_to(at[:, :1, None], (4, 3, 1)), axis=2),
    lambda x, at: jax.vmap(lambda row, i: row[i], (1, 1), 1)(x, at),
    lambda x, at: x.at[:, at[0]].add(x**2, mode="drop"),
]


@pytest.mark.parametrize("pick", INDEXINGS)
@pytest.mark.parametrize("spoil", [None, np.nan, np.inf])
def test_indexing_by_comparison(pick, spoil):
    at = np.random.default_rng(0).integers(-6, 7, (4, 3))
    at = at % 4 if pick in INDEXINGS[::4] else at  # Out of bounds, a plain index promises nothing.
    _check(indexing.by_comparison, "dimension_numbers", lambda x: pick(x, at), _arrays(1, spoil, (4, 3, 5)))


@given(seed=SEEDS, spoil=SPOILS)
def test_products(seed, spoil):
    def fun(a, b, v):
        return jnp.einsum("ijk,ijl->kl", a, b) @ v + (v @ b[0].T).sum()

    program, arrays = (
        jax.make_jaxpr(_with_gradients(fun))(*(given := _arrays(seed, spoil, (2, 3, 4), (2, 3, 5), 5))),
        given,
    )
    rewritten = losses.run(
        (products.as_matrices, functools.partial(products.vector_first, {})), program, list(map(jnp.asarray, arrays))
    )
    _assert_same(rewritten, _with_gradients(fun)(*arrays))


@pytest.mark.parametrize("spoil", [None, np.nan, np.inf])
def test_sums_of_rows(spoil):
    _check(products.sum_of_rows, "reduce_sum", lambda x: jnp.sin(x).sum(0), _arrays(2, spoil, (40, 3)))


def test_cuts_at_offsets():
    def fun(x):
        return jnp.stack([part.prod() for part in jnp.split(x, [1, 3, 6, 6, 7, 10, 14], axis=1)])

    program, (x,) = jax.make_jaxpr(fun)(np.ones((2, 15))), _arrays(3, None, (2, 15))
    rewritten = functools.partial(losses.run, (packs.cut_at_offsets,), program)
    assert "split" not in str(jax.make_jaxpr(rewritten)([x]))
    _assert_same(jax.jit(rewritten)([x]), [fun(x)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log1p(dtype):
    sizes = np.geomspace(1e-30, 1e30, 2000)
    x = np.r_[sizes, -sizes, 0, -1, -1 + 1e-6, np.inf, -np.inf, np.nan].astype(dtype)
    (ours,) = jax.jit(functools.partial(losses.run, (functions.log1p,), jax.make_jaxpr(jnp.log1p)(x)))([x])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(ours, np.log1p(x), rtol=4 * np.finfo(dtype).eps)


def _definite(a):
    return a @ a.T + jnp.eye(len(a))


ACROSS_LANES = {
    "cholesky": lambda a: jnp.linalg.cholesky(_definite(a)),
    "indefinite": lambda a: jnp.linalg.cholesky(a + 2 * jnp.eye(4)),
    "batched": lambda a: jax.scipy.linalg.cho_solve((jnp.stack([_definite(a)] * 2), True), jnp.stack([a, -a])),
    "upper": lambda a: lax.linalg.triangular_solve(a, a[:3], transpose_a=True, unit_diagonal=True),
    "lower": lambda a: lax.linalg.triangular_solve(a, a[:3], lower=True),
    "solve": lambda a: jnp.linalg.solve(a, a[0] + 1) + jnp.linalg.inv(a)[1],
    "determinant": lambda a: jnp.stack(jnp.linalg.slogdet(a)),
    "pairs": lambda a: a[np.array([0, 3, 3])] * a[np.array([1, 1, 2]), np.array([0, 2, 2])][:, None],
    "own indices": lambda a: a[jnp.argmax(a[:2], axis=1)],
    "moves": lambda a: jnp.stack(jnp.split(jnp.cumsum(a.T[::-1], axis=1), 2)).max(axis=1) + jnp.diag(a),
    "complex": lambda a: jnp.abs(jnp.exp(1j * a) @ (a + 1j)),
    "a loop": lambda a: lax.fori_loop(0, 4, lambda i, b: b.at[i].set(jnp.linalg.solve(_definite(b), a[i])), a),
}


@pytest.mark.parametrize("name", ACROSS_LANES)
@pytest.mark.slow
def test_lanes_last(name):
    (lanes,), fun = _arrays(0, None, (4, 4, 6)), _with_gradients(ACROSS_LANES[name])
    lanes[1, 0, 4], lanes[2, 1, 5] = np.nan, np.inf
    ours, plain = jax.jit(LanesLast([], 6, avoids_library=True)(fun)), jax.jit(jax.vmap(fun, -1, -1))
    assert "lapack" not in ours.lower(lanes).as_text()
    found = ours(lanes), plain(lanes)
    _assert_same(*(jax.tree.map(lambda x: x[..., :4], results) for results in found))
    # Where a solve spreads NaN is LAPACK's own affair, but the same lanes must be spoilt.
    is_finite = [np.all([np.isfinite(x).reshape(-1, 6).all(axis=0) for x in results], axis=0) for results in found]
    assert np.array_equal(*is_finite)


def test_a_sweep_of_a_convolutional_model_equals_plain_descent():
    images, kernels = _arrays(0, None, (5, 2, 12, 12), (3, 4, 2, 3, 3))

    def fun(kernel):
        return jnp.mean(jax.nn.softplus(lax.conv(images, kernel, (2, 1), "SAME")))

    runs = sweep(fun, over(kernels), learning_rate=0.5, stop=None, max_steps=1)
    np.testing.assert_allclose(runs.params, kernels - 0.5 * jax.vmap(jax.grad(fun))(kernels), rtol=1e-9)


def test_a_sum_over_an_empty_axis_is_left_alone():
    empty = np.ones((0, 2, 3))
    program = jax.make_jaxpr(lambda a: lax.dot_general(a, a, (((0, 1), (0, 1)), ((), ()))))(empty)
    _assert_same(losses.run((products.as_matrices,), program, [jnp.asarray(empty)]), np.zeros((3, 3)))
