"""The examples, and the code in the manual. Those that train a network must match the library's own loop."""

import itertools
import re
import runpy
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from pytest import approx

import gdjax
from benchmarks import scripts
from tests.helpers import PAGES, ROOT

EXPECTED = {
    "ascent": ["mean 5.000, standard deviation 2.000"],
    "bounded_fit": ["CONVERGED", "level: 0,"],
    "batch_size": ["4 batch size"],
    "cnn": ["8 runs", "median accuracy 0.9"],
    "cooldowns": ["1200 steps, where separate runs take 3000"],
    "instabilities": ["no warm-up: largest spike"],
    "demo": ["2/L:                     0.013863", "begins at:            0.01387", "optax, jit and vmap"],
    "digits": ["128 runs", "median validation 0."],
    "edge_of_stability": ["2 / rate is 2.67"],
    "fractal": ["DIVERGED"],
    "himmelblau": ["( 3.000,  2.000)", "(-2.805,  3.131)", "(-3.779, -3.283)", "( 3.584, -1.848)"],
    "line_fit": ["CONVERGED after 4,035 steps", "[0.515833, 0.969922]"],
    "minilm": ["lora: Sweep of 4 runs", "full: Sweep of 4 runs"],
    "optimizers": ["optimizer=momentum"],
    "mup": ["standard, width 512", "muP, width 512"],
    "parabola": ["CONVERGED after 204 steps"],
    "ridge": ["CONVERGED: penalty 0."],
    "rosenbrock": ["CONVERGED after 26,033 steps"],
    "three_rates": ["learning_rate=0.15"],
    "transformer": ["3 MAX_STEPS"],
    "tuned_optimizers": ["schedule-free val"],
}
NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?(?:e[+-]\d+)?")
CODE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


@pytest.fixture(autouse=True)
def as_a_user_runs_it(standard_promotion, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x64 = jax.enable_x64.value
    yield
    jax.config.update("jax_enable_x64", x64)
    plt.close("all")


def _cnn_matches_flax(example):
    seed, peak = example.seeds[1], example.runs.axes["learning_rate"][1]
    stats = example.CNN().init(seed, example.images[:1], False)
    rule = optax.adamw(optax.warmup_cosine_decay_schedule(0, peak, 25, example.steps))
    state = TrainState.create(apply_fn=None, params=stats.pop("params"), tx=rule)
    streams = gdjax.minibatches(jax.device_put(example.train), 56, seed), gdjax.keys(seed)

    @jax.jit
    def step(state, stats):
        grads, stats = jax.grad(example.loss, has_aux=True)(state.params, stats, *(s.at(state.step) for s in streams))
        return state.apply_gradients(grads=grads), stats

    for _ in range(example.steps):
        state, stats = step(state, stats)
    run = example.runs[1, 1]
    assert run.metrics["accuracy"] == approx(float(example.metrics(state.params, stats)["accuracy"]), abs=0.01)
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, 0.02, 0.02), run.state, stats)


def _transformer_matches_flax(example):
    rule = optax.adam(optax.warmup_cosine_decay_schedule(0, 3e-3, 30, example.STEPS))
    state, batches = TrainState.create(apply_fn=None, params=example.start, tx=rule), example.batches()
    step = jax.jit(lambda state, batch: state.apply_gradients(grads=jax.grad(example.loss)(state.params, batch)))
    for batch in itertools.islice(batches, example.STEPS):
        state = step(state, batch)
    unseen = [jax.jit(example.loss)(state.params, batch) for batch in itertools.islice(batches, example.STEPS // 10)]
    assert example.runs.loss[1] == approx(np.mean(unseen), rel=0.01)


def _sharpness_matches_the_hessian(example):
    run = example.runs[1]
    point, unravel = jax.flatten_util.ravel_pytree(run.params)
    hessian = jax.jit(jax.hessian(lambda x: example.loss(unravel(x))))(point)
    assert run.metrics["sharpness"] == approx(float(jnp.linalg.eigvalsh(hessian)[-1]), rel=1e-3)
    assert run.history.metrics["sharpness"][0] < 2.2 and np.median(run.history.metrics["sharpness"][-9:]) == approx(
        2 / 0.75, rel=0.05
    )


def _minilm_matches_its_loop(example):
    """The encoder's own weights must be at work, or the new nouns could not be told apart."""
    for method, runs in example.results.items():
        assert runs.best().metrics["accuracy"] > 0.85 and sum(run.params is not None for run in runs) == 1
        assert gdjax.load(f"minilm-{method}.npz").best().loss == runs.best().loss
    assert example.results["lora"].best().metrics["val"] == approx(scripts.by_hand("lora"), rel=0.05)


CHECKS = {
    "minilm": _minilm_matches_its_loop,
    "cnn": _cnn_matches_flax,
    "transformer": _transformer_matches_flax,
    "edge_of_stability": _sharpness_matches_the_hessian,
}


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_example(path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    names = runpy.run_path(str(path), run_name="__main__")
    output = capsys.readouterr().out
    assert [text for text in EXPECTED[path.stem] if text not in output] == [], output
    if path.stem in CHECKS:
        CHECKS[path.stem](SimpleNamespace(**names))


@pytest.mark.parametrize("page", [page for page in PAGES if CODE.search(page.read_text())], ids=lambda page: page.name)
@pytest.mark.slow
def test_code_in_the_manual(page, capsys):
    """A page's blocks run as one script. Shown numbers must match to 5%, since rounding may move a step or a rate."""
    names = {}
    for code, shown in CODE.findall(page.read_text()):
        exec(code, names)
        output = capsys.readouterr().out
        pattern = NUMBER.sub("#", " ".join(shown.split()))
        pattern = re.escape(pattern).replace(r"\.\.\.", ".*?").replace(r"\#", f"({NUMBER.pattern})")
        found = re.fullmatch(pattern or ".*", " ".join(output.split()))
        assert found and _floats(found.groups()) == approx(_floats(NUMBER.findall(shown)), rel=0.05), output


def _floats(texts):
    return [float(text.replace(",", "")) for text in texts]
