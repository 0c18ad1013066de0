"""Model state, against each library's own training loop."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax
from gdjax import Halving, Record, Status, minimize, over, stop, sweep
from tests.helpers import engine

pytestmark = pytest.mark.usefixtures("standard_promotion")

INPUTS = np.float32(5 + 2 * np.random.default_rng(0).normal(size=(24, 3)))
DATA = INPUTS, INPUTS @ np.float32([1, -1, 0.5])
RULE = optax.adamw(0.02, weight_decay=0.3)


def _close(*trees):
    chex.assert_trees_all_close(*trees, rtol=2e-3, atol=1e-5)


def _trail(x, state):
    """The state counts the steps, and sums the points that they were taken from."""
    return x**2, {"count": state["count"] + 1, "sum": state["sum"] + x}


START = {"count": 0, "sum": 0}


@pytest.mark.parametrize("strategy", [{}, {"platform": "gpu"}], ids=str)
def test_state_goes_with_the_returned_point(strategy):
    rates = np.array([0.25, 0.5, 1.5, 1e9])
    call = {"state": START, "learning_rate": rates, "stop": stop.grad_norm(1e-3), "max_steps": 20}
    with engine(chunk=3, **strategy):
        runs = sweep(_trail, 1, **call)
    assert runs.steps.tolist() == runs.state["count"].tolist() == [11, 1, 20, 2] and runs[3].status == Status.DIVERGED
    np.testing.assert_allclose(runs.state["sum"], (1 - (1 - 2 * rates) ** runs.steps) / (2 * rates), rtol=1e-5)


def test_state_with_keep_best_pruning_and_jit():
    call = {"state": START, "learning_rate": [0.25, 0.1, 1.5], "stop": None, "max_steps": 6, "keep_best": True}
    assert sweep(_trail, 1, prune=Halving(2, 1 / 3), **call).state["count"].tolist() == [6, 2, 0]
    assert jax.jit(lambda: sweep(_trail, 1, **call).state["count"])().tolist() == [6, 6, 0]


def test_state_of_a_run_that_diverges_on_minibatches():
    batches = gdjax.minibatches(np.ones(8), 2, jax.random.key(0))
    result = minimize(lambda x, s, b: _trail(x * b.mean(), s), 1, args=batches, state=START, learning_rate=1e6)
    assert result.status == Status.DIVERGED and result.state["count"] == result.steps == 3


def test_rules_metrics_aux_and_a_gradient_see_the_state():
    result = minimize(
        lambda x, state: (x**2, ([state[0] + 1, state[1]], 2 * state)),
        1,
        state=[0, 7],
        has_aux=True,
        grad=lambda x, state: state[1] / 7,
        learning_rate=0.25,
        stop=stop.when(lambda point: point.state[0] == 3),
        record=Record(metrics=lambda x, state: state[0]),
    )
    assert (result.params, result.aux.tolist(), result.history.metrics.tolist()) == (0.25, [6, 14], [0, 1, 2, 3])


def test_a_minimum_that_moves_with_the_state_is_not_called_converged():
    def fun(x, count):
        return (x - count // 50) ** 2, count + 1

    assert minimize(fun, 0, state=0, learning_rate=0.5, stop=stop.grad_norm(1e-6), max_steps=300).steps == 300


def test_linen_on_minibatches_through_a_file(tmp_path):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(nn.Dropout(0.2, deterministic=False)(nn.BatchNorm(False, momentum=0.8)(x)))[:, 0]

    def loss(params, stats, batch, key):
        out, new = Net().apply({"params": params, **stats}, batch[0], rngs={"dropout": key}, mutable="batch_stats")
        return jnp.mean((out - batch[1]) ** 2), new

    variables = Net().init(jax.random.key(0), INPUTS)
    params, stats = variables["params"], {"batch_stats": variables["batch_stats"]}
    streams = gdjax.minibatches(jax.device_put(DATA), 8, jax.random.key(1)), gdjax.keys(jax.random.key(2))
    call = {"state": stats, "args": streams, "optimizer": optax.adamw, "learning_rate": [0.1, 0.02]}
    for steps in (7, 20):
        runs = sweep(
            loss, params, hyperparams={"weight_decay": 0.3}, max_steps=steps, checkpoint=tmp_path / "f", **call
        )

    def step(carry, count):
        params, stats, memory = carry
        grad, stats = jax.grad(loss, has_aux=True)(params, stats, *(stream.at(count) for stream in streams))
        updates, memory = RULE.update(grad, memory, params)
        return (optax.apply_updates(params, updates), stats, memory), None

    expected = jax.lax.scan(step, (params, stats, RULE.init(params)), jnp.arange(20))[0]
    saved = gdjax.load(tmp_path / "f")[1]
    _close((runs[1].params, runs[1].state), (saved.params, saved.state), expected[:2])
    with pytest.raises(TypeError, match=r"state=variables\['batch_stats'\]"):
        minimize(loss, variables)


def test_equinox(tmp_path):
    class Net(eqx.Module):
        norm: eqx.nn.BatchNorm
        out: eqx.nn.Linear

        def __init__(self):
            self.norm, self.out = eqx.nn.BatchNorm(3, "rows", mode="batch"), eqx.nn.Linear(3, 1, key=jax.random.key(0))

        def __call__(self, x, state):
            x, state = self.norm(x, state)
            return self.out(x)[0], state

    def loss(model, state):
        out, state = jax.vmap(model, (0, None), (0, None), axis_name="rows")(INPUTS, state)
        return jnp.mean((out - DATA[1]) ** 2), state

    @eqx.filter_jit
    def step(model, state, memory):
        grad, state = eqx.filter_grad(loss, has_aux=True)(model, state)
        updates, memory = RULE.update(grad, memory, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, memory

    model, state = eqx.nn.make_with_state(Net)()
    minimize(loss, model, state=state, optimizer=RULE, stop=None, max_steps=12).save(tmp_path / "run.npz")
    ours = gdjax.load(tmp_path / "run.npz", like=model, state_like=state)
    with pytest.raises(TypeError, match="Pass it as state="):
        minimize(loss, (model, state))
    carry = model, state, RULE.init(eqx.filter(model, eqx.is_array))
    for _ in range(12):
        carry = step(*carry)
    _close(*(jax.tree.leaves(eqx.filter(pair, eqx.is_array)) for pair in ((ours.params, ours.state), carry[:2])))


def test_nnx_modules_over_seeds(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax 0.12.12 fails to import on JAX 0.12.2.

    def make(key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs))

    def loss(model):
        return jnp.mean((model(INPUTS)[:, 0] - DATA[1]) ** 2)

    def validation(model):
        model.eval()
        return {"val": loss(model)}

    keys = jax.random.split(jax.random.key(0), 2)
    call = {"optimizer": RULE, "stop": None, "record": Record(4, metrics=validation), "checkpoint": tmp_path / "f"}
    for steps in (5, 12):
        run = sweep(loss, over(jax.vmap(make)(keys), "seed"), max_steps=steps, **call)[1]
    theirs = make(keys[1])
    optimizer = nnx.Optimizer(theirs, RULE, wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(loss)(model)))
    for _ in range(12):
        step(theirs, optimizer)
    saved = gdjax.load(tmp_path / "f", like=make(keys[0]))[1].params
    _close(*(jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey))) for model in (run.params, saved, theirs)))
    _close(run.metrics, validation(theirs))

    with pytest.raises(TypeError, match="Pass the module itself"):
        minimize(loss, nnx.split(theirs)[1])
    with pytest.raises(TypeError, match="two places"):
        minimize(loss, nnx.Sequential(theirs, theirs))
    with pytest.raises(ValueError, match="give a learning_rate"):
        minimize(loss, make(keys[0]))


@pytest.mark.parametrize(
    "fun, words",
    [
        (lambda x, state: x**2, r"\(loss, new_state\)"),
        (lambda x, state: (x**2, {"count": 0}), "structure of state"),
        (lambda x, state: (x**2, state | {"more": 1}), "structure of state"),
        (lambda x, state: (x**2, state | {"sum": jnp.ones(2)}), "shape of state.sum"),
    ],
)
def test_a_wrong_new_state_is_refused(fun, words):
    with pytest.raises(TypeError, match=words):
        minimize(fun, 1, state=START, learning_rate=0.1)


@pytest.mark.parametrize("start", [0, False, jnp.bfloat16(0), np.float16(0)], ids=repr)
def test_state_takes_the_types_that_it_comes_to_have(start):
    def fun(x, state):
        return x**2, {"first": state["first"] + x / 1000, "second": state["first"]}  # The second widens a step later.

    result = minimize(fun, 1.0, state={"first": start, "second": start}, learning_rate=0, stop=None, max_steps=1000)
    assert (result.state["first"], result.state["second"]) == pytest.approx((1, 0.999), rel=1e-4)


def test_integers_in_an_equinox_module_are_not_trained(tmp_path):
    class Masked(eqx.Module):
        weight: jax.Array
        mask: jax.Array
        order: np.ndarray

    def loss(model):
        return jnp.sum((model.weight[model.order] * model.mask - 2) ** 2)

    model = Masked(jnp.zeros(3), jnp.array([1, 0, 1]), np.array([2, 0, 1], np.uint8))
    minimize(loss, model, optimizer=optax.sgd(0.25), stop=None, max_steps=2).save(tmp_path / "run.npz")
    expected = Masked(jnp.array([0, 1.5, 1.5]), model.mask, model.order)
    chex.assert_trees_all_equal(gdjax.load(tmp_path / "run.npz", like=model).params, expected, strict=True)
    models = over(jax.tree.map(lambda leaf: np.stack([leaf, leaf]), {"model": model, "bias": np.int32(1)}))
    run = sweep(lambda p: loss(p["model"]) + p["bias"], models, learning_rate=0.25, stop=None, max_steps=2)[1]
    chex.assert_trees_all_equal(run.params, {"model": expected, "bias": 0.5})


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax 0.12.12 fails to import on JAX 0.12.2.


def _normed(nnx):
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
    return nnx.Sequential(norm, nnx.Dropout(0.3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs))


def _size(model):
    return jnp.mean(model(INPUTS) ** 2)


FEW_STEPS = {"learning_rate": 0.25, "stop": None, "max_steps": 2}


def test_state_that_changes_in_args_is_refused(nnx):
    def noisy(w, rngs):
        return (w - jax.random.normal(rngs.noise())) ** 2

    def averaged(w, teacher):
        nnx.update(teacher, jax.tree.map(lambda leaf: (leaf + w) / 2, nnx.state(teacher)))
        return w * _size(teacher)

    def counted(w, count):
        count.set_raw_value(count.get_value() + 1)
        return w * count.get_value()

    for fun in (noisy, jax.jit(noisy), jax.checkpoint(noisy), nnx.jit(noisy)):
        with pytest.raises(TypeError, match=r"fun changes args.0.noise.count.*gdjax.keys"):
            minimize(fun, 0.0, args=nnx.Rngs(noise=1), **FEW_STEPS)
    with pytest.raises(TypeError, match=r"grad changes args.0.noise.count"):
        minimize(lambda w, _: w**2, 0.0, grad=noisy, args=nnx.Rngs(noise=1), **FEW_STEPS)
    with pytest.raises(TypeError, match=r"fun changes args.0.layers.0.mean.*\.eval\(\)"):
        minimize(lambda w, teacher: w * _size(teacher), 0.0, args=_normed(nnx), **FEW_STEPS)
    for fun, arg in [(averaged, nnx.Linear(3, 1, rngs=nnx.Rngs(0))), (counted, nnx.Variable(0))]:
        with pytest.raises(TypeError, match=r"fun changes args.0"):
            minimize(fun, 0.0, args=arg, **FEW_STEPS)

    def with_state(w, rngs):
        return noisy(w, rngs), rngs

    assert minimize(with_state, 0.0, state=nnx.Rngs(noise=1), **FEW_STEPS).state.noise.count[...] == 2


def test_a_numpy_generator_in_args_is_refused():
    with pytest.raises(TypeError, match=r"fun changes args.0,.*gdjax.keys"):
        minimize(lambda w, random: (w - random.normal()) ** 2, 0.0, args=np.random.default_rng(0), **FEW_STEPS)


def test_a_frozen_module_in_args_is_a_constant(nnx):
    teacher = _normed(nnx)
    teacher.eval()
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), teacher)
    sizes = [
        *(wrap(_size) for wrap in (lambda f: f, jax.jit, jax.checkpoint, nnx.jit, nnx.remat)),
        lambda model: _size(jax.tree.map(lambda leaf, _: leaf, model, teacher)),
    ]
    over_layers = [
        lambda stack: nnx.vmap(_size)(stack)[0],
        lambda stack: nnx.scan(lambda _, model: _size(model), out_axes=nnx.Carry)(jnp.float32(0), stack),
    ]
    for size, arg in [(size, teacher) for size in sizes] + [(size, stack) for size in over_layers]:
        result = minimize(lambda w, model, size=size: (w - size(model)) ** 2, 0.0, args=arg, **FEW_STEPS)
        assert result.params == pytest.approx(0.75 * float(_size(teacher)), rel=1e-5)


def test_state_that_changes_only_in_a_copy_is_refused(nnx):
    def mapped(model):
        return jax.vmap(lambda model, _: _size(model), (None, 0))(model, jnp.ones(2)).sum()

    jitted = jax.jit(_size)
    for fun in (jitted, jitted, jax.checkpoint(_size), nnx.jit(jax.checkpoint(_size)), mapped):
        with pytest.raises(TypeError, match=r"fun changes x0.layers.0.mean only in a copy.*nnx.jit"):
            minimize(fun, _normed(nnx), **FEW_STEPS)


def test_modules_under_transformations_that_lose_nothing(nnx):
    for wrap in (nnx.jit, nnx.remat):
        norm = minimize(wrap(_size), _normed(nnx), **FEW_STEPS).params.layers[0]
        np.testing.assert_allclose(norm.mean[...], 0.75 * INPUTS.mean(axis=0), rtol=1e-5)
    frozen = _normed(nnx)
    frozen.eval()
    for model in (frozen, nnx.Linear(3, 1, rngs=nnx.Rngs(0))):
        losses = [minimize(fun, model, **FEW_STEPS).loss for fun in (_size, jax.jit(_size), jax.checkpoint(_size))]
        assert losses == pytest.approx([losses[0]] * 3, rel=1e-4)
