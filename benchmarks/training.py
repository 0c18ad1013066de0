"""A whole experiment beside the hand-written loop that does the same, and a stream beside minibatches.

The experiment is an MLP with BatchNorm and dropout on the digits, at 16 rates of Adam for 20 epochs. Both contenders
find the validation accuracy once an epoch, and write the parameters and the optimizer's state to a file at the end.
"""

import itertools
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
from jax import lax
from sklearn import datasets

import gdjax
from benchmarks import networks, timing

RATES, EPOCHS, BATCHES, SIZE = np.geomspace(1e-4, 1e-1, 16), 20, 22, 64


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for _ in range(2):
            x = nn.Dropout(0.1, deterministic=not train)(
                nn.relu(nn.BatchNorm(not train, momentum=0.9)(nn.Dense(64)(x)))
            )
        return nn.Dense(10)(x)


def loss(params, stats, batch, key):
    logits, stats = Net().apply({"params": params, **stats}, batch[0], True, rngs=key, mutable="batch_stats")
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), stats


def accuracy(params, stats, data):
    return {"accuracy": (Net().apply({"params": params, **stats}, data[0], False).argmax(axis=1) == data[1]).mean()}


def experiment(path: Path) -> dict[str, float]:
    images, labels = datasets.load_digits(return_X_y=True)
    data, rows, key = jax.device_put((np.float32(images), labels)), BATCHES * SIZE, jax.random.key(0)
    train, held_out = (tuple(column[part] for column in data) for part in (slice(rows), slice(rows, None)))
    stats = Net().init(key, data[0][:1], False)
    params = stats.pop("params")

    def ours():
        path.unlink(missing_ok=True)
        return gdjax.sweep(
            loss,
            params,
            state=stats,
            args=(gdjax.minibatches(train, SIZE, key), gdjax.keys(key)),
            optimizer=optax.adam,
            learning_rate=RATES,
            max_steps=EPOCHS * BATCHES,
            record=gdjax.Record(BATCHES, metrics=accuracy, args=(held_out,)),
            monitor="-accuracy",
            checkpoint=path,
        ).metrics["accuracy"]

    def one_run(rate):
        optimizer = optax.adam(rate)

        def step(carry, draw):
            params, stats, memory = carry
            grad, stats = jax.grad(loss, has_aux=True)(params, stats, (train[0][draw[0]], train[1][draw[0]]), draw[1])
            updates, memory = optimizer.update(grad, memory, params)
            return (optax.apply_updates(params, updates), stats, memory), None

        def epoch(carry, key):
            draws = jax.random.permutation(key, rows).reshape(BATCHES, SIZE), jax.random.split(key, BATCHES)
            carry, _ = lax.scan(step, carry, draws)
            return carry, accuracy(*carry[:2], held_out)["accuracy"]

        return lax.scan(epoch, (params, stats, optimizer.init(params)), jax.random.split(key, EPOCHS))

    def saving(program):
        def call():
            carry, curves = program(RATES)
            np.savez(path.with_name("by hand"), curves, *jax.tree.leaves(carry))
            return curves[:, -1]

        return call

    loops = {"vmap": jax.vmap(one_run), "lax.map": lambda rates: lax.map(one_run, rates)}
    calls = {"gdjax": ours} | {name: saving(jax.jit(loop)) for name, loop in loops.items()}
    (found, _), *others = firsts = [timing.once(call) for call in calls.values()]
    if any(np.median(np.abs(found - theirs)) > 0.02 for theirs, _ in others):
        raise SystemExit("The accuracies differ from those of the hand-written loops.")
    times = timing.best_times(calls)
    warm, first = min(times["vmap"], times["lax.map"]) / times["gdjax"], min(t for _, t in others) / firsts[0][1]
    return {"warm": warm, "first call": first}


def stream_over_minibatches(work: networks.Network) -> float:
    data = jax.device_get(work.data)
    picks = np.random.default_rng(0).permutation(len(data[1]))[: len(data[1]) // work.batch * work.batch]
    ready = [(data[0][rows], data[1][rows]) for rows in picks.reshape(-1, work.batch)]

    def streamed():
        options = {"optimizer": work.optimizer, "learning_rate": work.rates, "max_steps": work.steps}
        return gdjax.sweep(
            networks.cross_entropy, work.params, args=gdjax.stream(itertools.cycle(ready)), **options
        ).loss

    calls = {"stream": streamed, "minibatches": work.contenders()["gdjax"]}
    for call in calls.values():
        call()
    times = timing.best_times(calls, rounds=5)
    return times["stream"] / times["minibatches"]


def main() -> None:
    print(timing.setting())
    with tempfile.TemporaryDirectory() as folder:
        for name, ratio in experiment(Path(folder) / "runs.npz").items():
            print(f"The quicker loop's time over gdjax's, {name}: {ratio:.2f}x")
    for name, work in networks.load().items():
        print(f"A stream's time over that of minibatches, {name}: {stream_over_minibatches(work):.2f}x")


if __name__ == "__main__":
    main()
