"""A rate that is too small, one that is right, and one that is too large."""

import matplotlib.pyplot as plt

import gdjax


def parabola(x):
    return 2 * x**2


runs = gdjax.sweep(parabola, -1, learning_rate=[0.01, 0.15, 0.53], max_steps=12, record=gdjax.Record(params=True))
print(runs)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
gdjax.plot.path(parabola, runs, ax=left).get_legend().remove()
gdjax.plot.curves(runs, ax=right)
figure.savefig("three_rates.png", dpi=130)
