"""Derivatives of a descent, against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads
from pytest import approx

from gdjax import maximize, minimize, stop
from tests.helpers import X, Y, bowl, line_fit

pytestmark = pytest.mark.usefixtures("x64")

TIGHT = stop.grad_norm(1e-11)


@pytest.mark.parametrize("transform", [jax.jacrev, jax.jacfwd, lambda f: jax.jit(jax.jacrev(f))])
@pytest.mark.slow
def test_implicit_ridge_by_args_and_captured_values(transform):
    def fitted(inputs):
        penalty, y = inputs
        result = minimize(
            lambda w, y: line_fit(w, X, y) + penalty * bowl(w) / 2, [0, 0], args=y, stop=TIGHT, differentiate="implicit"
        )
        return result.params, result.loss

    def exact(inputs):
        w = jnp.linalg.solve(X.T @ X / 20 + inputs[0] * jnp.eye(2), X.T @ inputs[1] / 20)
        return w, line_fit(w, X, inputs[1]) + inputs[0] * bowl(w) / 2

    found, expected = (jax.tree.leaves(transform(f)((0.3, Y))) for f in (fitted, exact))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("project", [optax.projections.projection_non_negative, optax.projections.projection_l2_ball])
@pytest.mark.slow
def test_implicit_under_projection(standard_promotion, project):
    @jax.jit
    def fitted(target):
        def fun(x):
            return -bowl(jnp.cumsum(x - target)), jnp.sum(x**3)

        result = maximize(fun, np.zeros(3), has_aux=True, project=project, stop=TIGHT, differentiate="implicit")
        return result.params, result.loss, result.aux

    check_grads(fitted, (jnp.array([2.0, -0.7, 1.5]),), order=1, eps=1e-5)


def test_implicit_with_complex_parameters(standard_promotion):
    def fitted(a):
        return minimize(
            lambda z: jnp.abs(z - a * (1 + 2j)) ** 2 + jnp.abs(z) ** 2,
            1j,
            learning_rate=0.1,
            stop=TIGHT,
            differentiate="implicit",
        ).params.imag

    assert jax.grad(fitted)(3.0) == approx(1)


@pytest.mark.slow
def test_no_derivative_passes_for_right_where_it_is_not():
    def fitted(centre, rate, field):
        return getattr(
            minimize(lambda x: (x - centre) ** 2, 0, learning_rate=rate, max_steps=50, differentiate="implicit"), field
        )

    for field, right in [("params", 1), ("loss", 0)]:
        found = jax.vmap(jax.grad(fitted), (None, 0, None))(2.0, jnp.array([0.5, 1e-3]), field)
        assert found[0] == right and np.isnan(found[1])


@pytest.mark.parametrize("project", [None, lambda x: jnp.maximum(x, 0)])
@pytest.mark.slow
def test_a_singular_hessian_still_gives_the_loss_its_derivative(project):
    def lowest(a):
        options = {"project": project, "stop": TIGHT, "differentiate": "implicit"}
        return minimize(lambda x: (x[0] * x[1] - a) ** 2 + a**2, [1, 2], **options).loss

    assert jax.grad(lowest)(3.0) == approx(6) and jax.jacfwd(lowest)(3.0) == approx(6)


def test_second_derivatives_of_the_loss():
    def lowest(a):  # 9 a / (1 + a)
        return minimize(lambda x: (x - 3) ** 2 + a * x**2, 0, stop=TIGHT, differentiate="implicit").loss

    assert jax.jit(jax.hessian(lowest))(1.0) == approx(-2.25)


@pytest.mark.slow
def test_implicit_by_a_bound_too_large_to_feel_the_gradient():
    def highest(bound):
        result = maximize(jnp.log, 1, project=lambda x: jnp.clip(x, 1, bound), differentiate="implicit")
        return result.params, result.loss

    with jax.enable_x64(False):
        assert jax.jit(jax.jacrev(highest))(1e4) == approx((1, 1e-4))


@pytest.mark.slow
def test_implicit_under_vmap_with_a_projection_that_branches(standard_promotion):
    def first(centre):
        options = {"project": optax.projections.projection_l1_ball, "learning_rate": 0.5, "differentiate": "implicit"}
        return minimize(lambda x: bowl(x - centre), np.ones(2), **options).params[0]

    found = jax.jit(jax.vmap(jax.grad(first)))(jnp.array([[1.0, -0.8], [0.1, 0.2]]))
    np.testing.assert_allclose(found, [[0.5, 0.5], [1, 0]], atol=1e-9)


def test_implicit_by_the_constraint():
    def lowest(radius):  # (5 - radius)^2
        def project(x):
            return x * jnp.minimum(1, radius / jnp.linalg.norm(x))

        options = {"project": project, "learning_rate": 0.25, "stop": TIGHT, "differentiate": "implicit"}
        return minimize(lambda x: bowl(x - np.array([3.0, 4])), [1, 1], **options).loss

    assert jax.jit(jax.value_and_grad(jax.grad(lowest)))(2.0) == approx((-6, 2))


@pytest.mark.parametrize("project", [None, lambda x: jnp.clip(x, 0, 10)])
@pytest.mark.slow
def test_badly_scaled_parameters_keep_their_derivatives_in_float32(project):
    def solution(centre, weights):
        options = {"project": project, "differentiate": "implicit"}
        return minimize(lambda x: jnp.sum(weights * (x - centre) ** 2), np.ones(3), **options).params

    with jax.enable_x64(False):
        slope = jax.jit(jax.jacfwd(solution))
        for weights in ([1.37e10, 3.1e5, 1], [1, 1e-4, 1e-8]):
            np.testing.assert_allclose(slope(1.0, jnp.array(weights)), 1, rtol=1e-5)


@pytest.mark.parametrize("rule, taken", [(None, 10), (stop.grad_norm(1.5), 5)])
def test_unrolled_by_rate_start_and_args(rule, taken):
    def end(rate, x0, centre):
        return minimize(
            lambda x, c: (x - c) ** 2,
            x0,
            args=centre,
            learning_rate=rate,
            stop=rule,
            max_steps=10,
            record=True,
            differentiate="unrolled",
        ).params

    expected = -4 * taken * 0.8 ** (taken - 1), 0.8**taken, 1 - 0.8**taken
    assert jax.grad(end, (0, 1, 2))(0.1, 3.0, 1.0) == approx(expected)


@pytest.mark.slow
def test_unrolled_through_an_optimizer_and_a_projection():
    @jax.jit
    def end(rate, momentum):
        options = {"hyperparams": {"momentum": momentum}, "project": lambda x: jnp.maximum(x, 0.6), "max_steps": 7}
        return minimize(
            line_fit, [1, 2], args=(X, Y), optimizer=optax.sgd, learning_rate=rate, differentiate="unrolled", **options
        ).loss

    check_grads(end, (1e-3, 0.5), order=1, eps=1e-7)


@pytest.mark.slow
def test_unrolled_memory_grows_with_the_root_of_the_steps():
    def memory(steps):
        def loss(rate):
            return minimize(
                lambda x: jnp.sum(jnp.cosh(x)),
                np.ones(500),
                learning_rate=rate,
                max_steps=steps,
                differentiate="unrolled",
            ).loss

        return jax.jit(jax.grad(loss)).lower(1e-3).compile().memory_analysis().temp_size_in_bytes

    assert memory(10_000) < 12 * memory(100)


@pytest.mark.slow
def test_with_neither_only_forward_mode_works():
    def end(rate):
        return minimize(bowl, 1, learning_rate=rate, max_steps=3).params

    assert jax.jacfwd(end)(0.1) == approx(-3.84)
    assert jax.jacfwd(lambda c: minimize(lambda x: (x - 3) ** 2 + c * x**2, 0).params)(1.0) == approx(-0.75)
    for reverse in (jax.grad(end), jax.grad(jax.jit(end))):
        with pytest.raises(TypeError, match=r"implicit.*unrolled"):
            reverse(0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"differentiate": "implicit", "stop": None},
        {"differentiate": "implicit", "stop": stop.loss_below(1)},
        {"differentiate": "unrolled"},
        {"differentiate": "unrolled", "optimizer": optax.lbfgs()},
    ],
)
def test_what_cannot_be_differentiated_is_refused(standard_promotion, options):
    with pytest.raises(ValueError, match="differentiate="):
        minimize(bowl, 1, **options)
