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
from gdjax._build import parts
from tests.helpers import bowl, by_hand, rosenbrock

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
WRAPPED["opaque sam"] = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True)
WRAPPED["sam between its steps"] = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), sync_period=4)


def as_its_docs_say(name, optimizer, steps):
    """The loops of the optimizers that need more than a gradient."""
    x = jax.tree.map(jnp.asarray, START)
    x = optax.LookaheadParams.init_synced(x) if name == "lookahead" else x
    extra = {"sophia": {"obj_fn": fun}, "opaque sam": {"grad_fn": lambda x, _: jax.grad(fun)(x)}}.get(name, {})

    @jax.jit
    def step(x, state):
        updates, state = optimizer.update(jax.grad(fun)(getattr(x, "fast", x)), state, x, **extra)
        return optax.apply_updates(x, updates), state

    state = optimizer.init(x)
    for _ in range(4 if name == "sam between its steps" else steps):
        x, state = step(x, state)
    return optax.contrib.schedule_free_eval_params(state, x) if "free" in name else getattr(x, "slow", x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:optax")
@pytest.mark.filterwarnings("ignore:.*optimistic_adam:DeprecationWarning")
@pytest.mark.parametrize("name", sorted(FACTORIES | WRAPPED))
@pytest.mark.slow
def test_every_optimizer_equals_a_hand_written_loop_or_is_refused(x64, name):
    if name in WRAPPED:
        built, options = WRAPPED[name], {"optimizer": WRAPPED[name]}
    else:
        built = FACTORIES[name](learning_rate=0.01, **NEEDS.get(name, {}))
        options = {"optimizer": FACTORIES[name], "learning_rate": over([0.01]), "hyperparams": NEEDS.get(name)}
    starts = over(jax.tree.map(lambda leaf: np.stack([leaf, leaf / 2]), START))
    if name == "dpsgd":
        with pytest.raises(ValueError, match="optimizer: dpsgd "):
            sweep(fun, starts, **options)
        return
    is_adapted = any(word in name for word in ("schedule_free", "lookahead", "sam", "sophia"))
    expected = as_its_docs_say(name, built, 6) if is_adapted else by_hand(fun, START, built, 6)
    runs = sweep(fun, starts, stop=None, max_steps=6, **options)
    chex.assert_trees_all_close(runs[(0,) * len(runs.shape)].params, expected, rtol=1e-5)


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


@pytest.mark.slow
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


def _steps(count):
    return {"stop": None, "max_steps": count}


@pytest.mark.parametrize("start", [0, False, jnp.bfloat16(0), np.zeros(2, np.float16)], ids=repr)
def test_state_grows_to_the_types_that_the_update_returns(start):
    def update(grad, state, params=None):
        total, before = state  # The second widens only when the first has.
        return -0.1 * grad / jnp.sqrt(0.1 + grad**2 + before.astype(grad.dtype)), (total + grad**2, total)

    rule = optax.GradientTransformation(lambda _: (start, start), update)
    x0 = np.float32([0.3, 0.4])
    np.testing.assert_allclose(minimize(bowl, x0, optimizer=rule, **_steps(6)).params, by_hand(bowl, x0, rule, 6), 1e-5)


@pytest.mark.parametrize("new, words", [((0, 0), "1 arrays into one of 2"), (np.ones(3), r"shape \(2,\) into one of")])
def test_a_state_that_no_loop_can_hold_is_refused(new, words):
    rule = optax.GradientTransformation(lambda _: np.zeros(2), lambda grad, *_: (grad, new))
    with pytest.raises(TypeError, match=f"optimizer turns a state of {words}"):
        minimize(bowl, 1.0, optimizer=rule)


def test_a_scalar_leaf_in_a_pack_may_be_broadcast():
    def update(grad, state, params=None):
        return [-0.1 * g * jnp.sum(jnp.ones(3) * grad[0]) for g in grad], state

    def total(leaves):
        return sum(map(bowl, leaves))

    rule, x0 = optax.GradientTransformation(lambda _: (), update), [np.float32(0.5), *np.ones((8, 2), np.float32)]
    chex.assert_trees_all_close(minimize(total, x0, optimizer=rule, **_steps(2)).params, by_hand(total, x0, rule, 2))


def _by_definition(fun, x0, factory, rates, steps):
    """A whole optimizer for each part, which sees the whole gradient and moves only that part."""
    rules, x = {part: factory(rate) for part, rate in rates.items()}, jax.tree.map(jnp.asarray, x0)

    @jax.jit
    def step(x, states):
        value, grad = jax.value_and_grad(fun)(x)
        extra = {"value": value, "grad": grad, "value_fn": fun}
        moved = {p: optax.with_extra_args_support(rules[p]).update(grad, states[p], x, **extra) for p in rules}
        return optax.apply_updates(x, {p: moved[p][0][p] for p in rules}), {p: moved[p][1] for p in rules}

    states = {part: rule.init(x) for part, rule in rules.items()}
    for _ in range(steps):
        x, states = step(x, states)
    return x


CLIP = optax.clip_by_global_norm(0.05)
BY_PART = {
    "clip first": lambda rate: optax.chain(CLIP, optax.sgd(rate, momentum=0.9)),
    "clip between": lambda rate: optax.chain(optax.scale_by_adam(), CLIP, optax.sgd(rate)),
    "clip last": lambda rate: optax.chain(optax.sgd(rate), optax.trace(0.9), CLIP),
    "in a branch": lambda rate: optax.apply_if_finite(optax.chain(CLIP, optax.adam(rate)), 2),
    "injected": lambda rate: optax.inject_hyperparams(optax.adamw)(rate),
    "whole mask": lambda rate: optax.adamw(rate, weight_decay=1.0, mask={"w": True, "b": False, "c": True}),
    "noisy": lambda rate: optax.noisy_sgd(rate, key=0),
    "searching": lambda rate: optax.chain(optax.sgd(rate), optax.scale_by_backtracking_linesearch(5)),
    "plain number": lambda rate: optax.chain(CLIP, optax.sgd(rate if callable(rate) else float(rate))),
}


@pytest.mark.parametrize("name", BY_PART)
@pytest.mark.parametrize("has_schedules", [False, True])
@pytest.mark.slow
def test_each_part_moves_as_under_the_factory_at_its_rate(x64, name, has_schedules):
    def loss(p):
        return fun(p) + (p["c"] - p["b"][0]) ** 2

    rates, x0 = {"w": 0.1, "b": 0.02, "c": 0.3}, START | {"c": np.array(1.0)}
    if has_schedules:
        rates |= {"b": optax.linear_schedule(0.02, 0.2, 4), "c": optax.constant_schedule(0.3)}
    call = {"optimizer": lambda learning_rate: BY_PART[name](learning_rate), "learning_rate": rates}
    expected = _by_definition(loss, x0, BY_PART[name], rates, 4)
    chex.assert_trees_all_close(minimize(loss, x0, **call, **_steps(4)).params, expected, rtol=1e-6)


def test_the_rate_of_a_part_can_be_swept(x64):
    call = {"optimizer": lambda learning_rate: BY_PART["clip last"](learning_rate), **_steps(4)}
    run = sweep(fun, START, learning_rate={"w": over([0.01, 0.3]), "b": 0.02}, **call)[1]
    chex.assert_trees_all_close(run.params, _by_definition(fun, START, BY_PART["clip last"], {"w": 0.3, "b": 0.02}, 4))


def _by_part(factory, count):
    params = [jnp.full(2, leaf, float) for leaf in range(count)]
    return parts.by_part(factory, [0.1 + leaf for leaf in range(count)], range(count), np.dtype("f4")), params


@pytest.mark.parametrize("name", ["clip first", "clip between", "in a branch"])
def test_a_rate_for_each_leaf_makes_a_program_that_is_linear_in_the_leaves(name):
    def size(count):
        rule, x = _by_part(BY_PART[name], count)
        program = jax.make_jaxpr(lambda state: rule.update(x, state, x, value=0.0, grad=x, value_fn=None))(rule.init(x))
        return np.array([len(program.eqns), len(program.in_avals)])

    assert all(size(24) <= 2 * size(12))


@pytest.mark.parametrize("factory", [optax.adam, optax.adafactor, BY_PART["in a branch"], BY_PART["injected"]])
def test_the_parts_hold_their_state_in_the_order_of_older_files(factory):
    rule, params = _by_part(factory, 3)
    older = optax.partition({leaf: factory(0.1 + leaf) for leaf in range(3)}, [0, 1, 2])
    chex.assert_trees_all_equal(jax.tree.leaves(rule.init(params)), jax.tree.leaves(older.init(params)))
