"""optax optimizers, and models from Equinox and Flax."""

import inspect

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import gdjax
from gdjax import minimize, over, sweep
from tests.helpers import by_hand, rosenbrock

pytestmark = pytest.mark.usefixtures("standard_promotion")

START = {"w": np.array([[0.5, -0.3], [0.2, 0.9]]), "b": np.array([0.1, -0.4])}
INPUTS = jnp.linspace(-1, 1, 16)[:, None]


def fun(p):
    return jnp.sum(jnp.tanh(p["w"] @ p["w"]) ** 2) + rosenbrock(p["b"]) / 50


def _is_optimizer(value):
    """A factory that takes a rate and gives a whole optimizer, not a piece of one."""
    is_piece = getattr(value, "__name__", "").startswith("scale_by")
    return inspect.isfunction(value) and not is_piece and "learning_rate" in inspect.signature(value).parameters


FACTORIES = {
    name: value
    for module in (optax, optax.contrib)
    for name, value in vars(module).items()
    if _is_optimizer(value) and name[0] != "_"
}
NEEDS = {
    "noisy_sgd": {"key": 0},
    "dpsgd": {"l2_norm_clip": 1.0, "noise_multiplier": 1.0, "key": 0},
    "schedule_free": {"base_optimizer": optax.sgd(0.1)},
}
WRAPPED = {
    "polyak_sgd": optax.polyak_sgd(),
    "lookahead": optax.lookahead(optax.sgd(0.1), 2, 0.5),
    "sam": optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)),
    "mechanize": optax.contrib.mechanize(optax.adam(1.0)),
    "reduce_on_plateau": optax.chain(optax.adam(0.3), optax.contrib.reduce_on_plateau(patience=1)),
    "MultiSteps": optax.MultiSteps(optax.adam(0.1), 2),
    "apply_if_finite": optax.apply_if_finite(optax.adam(0.1), 2),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(0.1),
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9, store_grad=True)),
    "masked": optax.partition({"w": optax.adam(0.1), "b": optax.set_to_zero()}, {"w": "w", "b": "b"}),
}
REFUSED = ("schedule_free", "lookahead", "sam", "sophia", "dpsgd")


@pytest.mark.filterwarnings("ignore::DeprecationWarning:optax")
@pytest.mark.filterwarnings("ignore:.*optimistic_adam:DeprecationWarning")
@pytest.mark.parametrize("name", sorted(FACTORIES | WRAPPED))
def test_every_optimizer_equals_a_hand_written_loop_or_is_refused(x64, name):
    if name in WRAPPED:
        built, options = WRAPPED[name], {"optimizer": WRAPPED[name]}
    else:
        built = FACTORIES[name](learning_rate=0.01, **NEEDS.get(name, {}))
        options = {"optimizer": FACTORIES[name], "learning_rate": over([0.01]), "hyperparams": NEEDS.get(name)}
    starts = over(jax.tree.map(lambda leaf: np.stack([leaf, leaf / 2]), START))
    if reason := next((refused for refused in REFUSED if name.startswith(refused)), None):
        with pytest.raises(ValueError, match=f"optimizer: {reason} "):
            sweep(fun, starts, **options)
    else:
        runs = sweep(fun, starts, stop=None, max_steps=6, **options)
        chex.assert_trees_all_close(runs[(0,) * len(runs.shape)].params, by_hand(fun, START, built, 6), rtol=1e-5)


def test_the_contract_covers_what_optax_exports():
    assert {"adam", "lbfgs", "adafactor", "muon", "prodigy", "sophia"} <= set(FACTORIES) and len(FACTORIES) > 35


def test_hyperparams_and_optimizers_are_axes(x64):
    optimizers = over({"sgd": optax.sgd, "rmsprop": optax.rmsprop})
    hyperparams = {"nesterov": True, "momentum": over([0.0, 0.5, 0.9])}
    runs = sweep(fun, START, learning_rate=[0.01, 0.02], optimizer=optimizers, hyperparams=hyperparams, max_steps=9)
    assert list(runs.axes) == ["learning_rate", "optimizer", "momentum"]
    for name, factory in optimizers.values.items():
        expected = by_hand(fun, START, factory(0.02, momentum=0.9, nesterov=True), 9)
        chex.assert_trees_all_close(runs[1, name, 2].params, expected, rtol=1e-6)


def test_a_factory_takes_a_rate_for_each_leaf(x64):
    result = minimize(
        fun, START, optimizer=optax.adam, learning_rate={"w": 0.1, "b": optax.constant_schedule(0.01)}, max_steps=5
    )
    expected = {key: by_hand(fun, START, optax.adam(rate), 5)[key] for key, rate in {"w": 0.1, "b": 0.01}.items()}
    chex.assert_trees_all_close(result.params, expected, rtol=1e-6)


def test_dropout_draws_a_new_mask_at_every_step():
    key, rule = jax.random.key(1), optax.adam(0.03)
    model = eqx.nn.Sequential([eqx.nn.Linear(1, 8, key=key), eqx.nn.Dropout(0.5), eqx.nn.Linear(8, 1, key=key)])

    def loss(model, key):
        outputs = jax.vmap(lambda x, key: model(x, key=key))(INPUTS, jax.random.split(key, len(INPUTS)))
        return jnp.mean((outputs - INPUTS) ** 2)

    @eqx.filter_jit
    def step(model, state, key):
        updates, state = rule.update(eqx.filter_grad(loss)(model, key), state)
        return eqx.apply_updates(model, updates), state

    theirs, state = model, rule.init(eqx.filter(model, eqx.is_array))
    for count in range(20):
        theirs, state = step(theirs, state, jax.random.fold_in(key, count))
    ours = minimize(loss, model, args=gdjax.keys(key), optimizer=rule, stop=None, max_steps=20).params
    chex.assert_trees_all_close(eqx.filter(ours, eqx.is_array), eqx.filter(theirs, eqx.is_array), rtol=1e-3, atol=1e-5)


def test_equinox_seeds_and_a_file(tmp_path):
    def make(key):
        return eqx.nn.Sequential([eqx.nn.MLP(1, 1, 8, 1, jnp.tanh, key=key), eqx.nn.Dropout(0.25, inference=True)])

    def loss(model):
        return jnp.mean((jax.vmap(model)(INPUTS) - INPUTS**2) ** 2)

    keys = jax.random.split(jax.random.key(0), 3)
    record = gdjax.Record(every=100, params=True, metrics=loss)
    runs = sweep(loss, over(eqx.filter_vmap(make)(keys)), optimizer=optax.adam(0.03), max_steps=300, record=record)
    best = runs.best()
    assert best.loss < 1e-3 and loss(best.params) == pytest.approx(best.loss, rel=1e-3) and best.params[1].p == 0.25
    assert runs.history.metrics[:, 0] == pytest.approx([float(loss(make(key))) for key in keys], rel=1e-5)
    assert jax.jit(lambda result: loss(result.params))(best) == pytest.approx(best.loss, rel=1e-3)
    runs.save(tmp_path / "runs.npz")
    assert eqx.tree_equal(gdjax.load(tmp_path / "runs.npz", like=make(keys[0])).best().params, best.params)
    again = {
        "optimizer": optax.adam(0.03),
        "max_steps": 301,
        "record": record,
        "resume": gdjax.load(tmp_path / "runs.npz"),
    }
    assert sweep(loss, over(eqx.filter_vmap(make)(keys)), **again).steps.tolist() == [301] * 3
    assert ".layers[0].layers[0].weight" in gdjax.load(tmp_path / "runs.npz").params
    with pytest.raises(ValueError, match="like does not fit"):
        gdjax.load(tmp_path / "runs.npz", like=eqx.nn.MLP(1, 1, 9, 1, key=keys[0]))


def test_the_split_state_of_a_flax_model(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax 0.12.12 fails to import on JAX 0.12.2.
    graph, state = nnx.split(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))

    def loss(state):
        return jnp.mean((nnx.merge(graph, state, copy=True)(INPUTS) - 3 * INPUTS) ** 2)

    minimize(loss, state, learning_rate=0.3, stop=gdjax.stop.grad_norm(1e-4)).save(tmp_path / "run.npz")
    assert gdjax.load(tmp_path / "run.npz", like=state).params["kernel"][0, 0] == pytest.approx(3, rel=1e-3)
