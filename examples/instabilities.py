"""Loss spikes and update norms against the rate for a small transformer, with and without warm-up."""

import matplotlib.pyplot as plt
import numpy as np
import optax
from transformer import batches, loss, start

import gdjax

STEPS = 300


def log(step):
    return {"update norm": optax.tree.norm(step.updates), "training loss": step.loss}


runs = gdjax.sweep(
    loss,
    start,
    args=gdjax.stream(batches),
    optimizer=optax.adam,
    learning_rate=[0.003, 0.01, 0.03, 0.1, 0.3],
    schedule=gdjax.over({"no warm-up": optax.constant_schedule(1), "warm-up": optax.linear_schedule(0, 1, 100)}),
    stop=None,
    max_steps=STEPS,
    record=gdjax.Record(log=log),
)

# A spike is how far the loss rises above the lowest that it has been.
losses = runs.history.logs["training loss"][..., 1:]
spikes = np.max(losses / np.minimum.accumulate(losses, axis=-1), axis=-1)
figure, axes = plt.subplots(2, 3, figsize=(13, 6.4), layout="constrained")
for column, schedule in enumerate(runs.axes["schedule"]):
    own = runs.select(schedule=schedule)
    for row, name in enumerate(["training loss", "update norm"]):
        gdjax.plot.curves(own, name, ax=axes[row, column]).set(title=schedule, yscale="log")
        axes[row, column].get_legend().set_visible(column == 1)
    peaks = np.nanmax(own.history.logs["update norm"], axis=-1)
    axes[0, 2].loglog(own.axes["learning_rate"], spikes[:, column], "o-", label=schedule)
    axes[1, 2].loglog(own.axes["learning_rate"], peaks, "o-", label=schedule)
    print(f"{schedule}: largest spike {spikes[:, column].max():.1f}x")
for row, (name, limits) in enumerate(
    {"largest spike (factor)": (0.4, 3000), "largest update norm": (3e-3, 60)}.items()
):
    axes[row, 2].set(xlabel="learning_rate", ylabel=name)
    axes[row, 2].legend(frameon=False)
    for ax in axes[row, :2]:
        ax.set_ylim(limits)
figure.savefig("instabilities.png", dpi=130)
