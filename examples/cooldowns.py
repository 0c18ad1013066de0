"""Loss against training length: five lengths, each a cooldown that branches from one trunk."""

import matplotlib.pyplot as plt
import numpy as np
import optax
from transformer import batches, loss, start

import gdjax

LENGTHS, COOLDOWN = [200, 400, 600, 800, 1000], 50
held_out = np.concatenate([batch for batch, _ in zip(batches(seed=1), range(16), strict=False)])
call = {
    "args": gdjax.stream(batches),
    "optimizer": optax.adam,
    "learning_rate": 0.01,
    "stop": None,
    "record": gdjax.Record(
        every=10, metrics=lambda params, rows: {"validation loss": loss(params, rows)}, args=held_out
    ),
}


def cooldown(first_step):
    """A float can change without a new compilation, where an integer cannot."""
    return optax.linear_schedule(1, 0, COOLDOWN, transition_begin=float(first_step))


trunk, branches = start, {}
for length in LENGTHS:
    trunk = gdjax.minimize(loss, trunk, schedule=cooldown(10**6), max_steps=length - COOLDOWN, **call)
    branches[length] = gdjax.minimize(loss, trunk, schedule=cooldown(length - COOLDOWN), max_steps=length, **call)
study = gdjax.concat(branches, "length")
print(f"{trunk.steps + len(LENGTHS) * COOLDOWN} steps, where separate runs take {sum(LENGTHS)}")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
gdjax.plot.curves(study, "validation loss", ax=left).set(
    yscale="linear", ylim=(0.45, 0.66), title="Cooldowns from one trunk"
)
right.plot(LENGTHS, study.metrics["validation loss"], "o-", label="after the cooldown")
before = [run.history.metrics["validation loss"][-1 - COOLDOWN // 10] for run in study]
right.plot(LENGTHS, before, "o--", label="before it")
right.set(xlabel="training length, in steps", ylabel="validation loss")
right.legend(frameon=False)
figure.savefig("cooldowns.png", dpi=130)
