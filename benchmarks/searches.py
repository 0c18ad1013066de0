"""Whole scripts that tune several settings: `gdjax.tune` with the steps of 20 runs, and Optuna's TPE with 40.

Each is a fresh process. Optuna drives a compiled loop that takes the settings as arguments, and searches on the same
scales. A cell is the median of three seeds.
"""

import subprocess
import sys
import time

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

STEPS, BATCH, BUDGET, SEEDS = 1000, 64, 20, 3
RATE, BETA = (1e-5, 10), (0.3, 0.999)
ADAMW = {"b1": BETA, "b2": (0.8, 0.9999), "eps": (1e-10, 1), "eps_root": (1e-12, 1), "weight_decay": (1e-3, 100)}
SEARCHES = {"sgd": {"learning_rate": RATE, "momentum": BETA}, "adamw": {"learning_rate": RATE} | ADAMW}
SHAPE = optax.warmup_cosine_decay_schedule(0, 1, STEPS // 10, STEPS)


def loss(params, batch):
    logits = jax.nn.gelu(jax.nn.gelu(batch[0] @ params[0]) @ params[1]) @ params[2]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def problem(seed: int):
    """A start, rows for training with a tenth of the labels wrong, and rows for validation."""
    (x, y), random = load_digits(return_X_y=True), np.random.default_rng(seed)
    x, noisy = np.float32(x / 8 - 1), np.where(random.random(len(y)) < 0.1, random.integers(0, 10, len(y)), y)
    start = [np.float32(random.normal(size=(m, n)) / m**0.5) for m, n in ((64, 128), (128, 128), (128, 10))]
    return start, (x[:1280], noisy[:1280]), (x[1280:], y[1280:])


def with_gdjax(name: str, seed: int) -> float:
    import gdjax

    start, rows, held_out = problem(seed)
    ranges = {setting: gdjax.between(*ends) for setting, ends in SEARCHES[name].items()}
    runs = gdjax.tune(
        loss,
        start,
        args=gdjax.minibatches(rows, BATCH, jax.random.key(seed)),
        optimizer=getattr(optax, name),
        learning_rate=ranges.pop("learning_rate"),
        hyperparams=ranges,
        schedule=SHAPE,
        record=gdjax.Record(STEPS // 4, metrics=lambda params, rows: {"val": loss(params, rows)}, args=(held_out,)),
        monitor="val",
        stop=None,
        max_steps=STEPS,
        budget=BUDGET,
    )
    return float(runs.best().metrics["val"])


def with_optuna(name: str, seed: int) -> float:
    import optuna

    (start, rows, held_out), random = problem(seed), np.random.default_rng(seed)
    epochs = [random.permutation(len(rows[0])) for _ in range(STEPS * BATCH // len(rows[0]))]
    order = np.reshape(epochs, (STEPS, BATCH))

    @jax.jit
    def train(start, rows, order, learning_rate, **settings):
        optimizer = getattr(optax, name)(lambda step: learning_rate * SHAPE(step), **settings)

        def step(carry, chosen):
            grad = jax.grad(loss)(carry[0], (rows[0][chosen], rows[1][chosen]))
            updates, memory = optimizer.update(grad, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), memory), None

        return loss(jax.lax.scan(step, (start, optimizer.init(start)), order)[0][0], held_out)

    def suggest(trial, setting, low, high):
        if high >= 1:
            return trial.suggest_float(setting, low, high, log=True)
        odds = trial.suggest_float(setting, low / (1 - low), high / (1 - high), log=True)
        return odds / (1 + odds)

    def objective(trial):
        values = {setting: suggest(trial, setting, *ends) for setting, ends in SEARCHES[name].items()}
        return np.nan_to_num(float(train(start, rows, order, **values)), nan=np.inf)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, n_trials=2 * BUDGET)
    return study.best_value


SIDES = {"gdjax": with_gdjax, "Optuna": with_optuna}


def in_process(side: str, name: str, seed: int) -> tuple[float, float]:
    started = time.perf_counter()
    answer = subprocess.check_output([sys.executable, "-m", "benchmarks.searches", side, name, str(seed)])
    return float(answer), time.perf_counter() - started


def main() -> None:
    print(f"JAX {jax.__version__}\n\n| search |", " | ".join(SIDES), "|\n| --- | --- | --- |")
    for name, ranges in SEARCHES.items():
        cells = np.median([[in_process(side, name, seed) for side in SIDES] for seed in range(SEEDS)], axis=0)
        print(f"| {name}, {len(ranges)} settings |", *("{:.3f} in {:.1f} s |".format(*cell) for cell in cells))


if __name__ == "__main__":
    if sys.argv[1:]:
        print(SIDES[sys.argv[1]](sys.argv[2], int(sys.argv[3])))
    else:
        main()
