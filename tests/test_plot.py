"""What the pictures hold."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from matplotlib.collections import QuadMesh
from pytest import approx

from gdjax import Record, minimize, over, plot, stop, sweep
from tests.helpers import bowl, himmelblau, rosenbrock


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close(figure)


def _legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def _mesh(ax):
    return next(item for item in ax.collections if isinstance(item, QuadMesh)).get_array()


def test_curves_stay_readable_beside_a_diverged_run(ax):
    runs = sweep(bowl, 1, learning_rate=[0.25, 9], record=True)
    assert plot.curves(runs, ax=ax) is ax
    assert ax.lines[0].get_ydata().tolist() == [0.25**step for step in range(18)] and ax.lines[1].get_linestyle() == ":"
    assert ax.get_yscale() == "log" and ax.get_ylim()[1] < 1e3


def test_curves_of_thousands_of_runs_and_of_metrics(ax):
    runs = sweep(
        bowl, 1, learning_rate=np.geomspace(1e-3, 1, 3000), max_steps=9, record=Record(metrics=lambda x: {"x": x})
    )
    plot.curves(runs, "x", ax=ax)
    assert len(ax.lines) == 300 and ax.figure.axes[1].get_ylabel() == "learning_rate"
    assert ax.lines[0].get_ydata()[1] == approx(0.998, abs=1e-3)


def test_sweep_has_a_line_for_each_optimizer_and_a_band_across_starts(ax, standard_promotion):
    optimizers = over({r"$\broken{$": optax.sgd, "_adam": optax.adam})
    runs = sweep(bowl, over([1, 2, 3]), learning_rate=[0.25, 0.125], optimizer=optimizers, max_steps=1)
    plot.sweep(runs, ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[0.125, 2.25], [0.25, 1]] and ax.get_xscale() == "log"
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == (0.25, 9 * 0.75**2)
    assert _legend(ax)[:2] == [r"\$\broken{\$", "_adam"] and "best run" in _legend(ax)


def test_sweep_of_steps_leaves_out_what_did_not_converge(ax):
    plot.sweep(sweep(bowl, 1, learning_rate=[0.25, 0.5, 9]), "steps", ax=ax)
    np.testing.assert_equal(ax.lines[0].get_ydata(), [17, 1, np.nan])
    assert (
        ax.get_xlim()[1] > 9 and "diverged" in _legend(ax) and ax.collections[-1].get_offsets().tolist() == [[0.5, 1]]
    )


def test_heat_map(ax):
    runs = sweep(lambda x, c: c * x**2, 1, args=over([2.0, 1], "c"), learning_rate=[0.25, 0.5, 9])
    plot.sweep(runs, "steps", ax=ax)
    assert _mesh(ax).tolist() == [[17, 1, None], [1, None, None]] and ax.get_ylabel() == "c"


def test_path_in_two_dimensions(ax):
    result = minimize(rosenbrock, [-1, 1], learning_rate=1e-3, max_steps=50, record=Record(params=True))
    plot.path(rosenbrock, result, ax=ax)
    assert np.array_equal(ax.lines[0].get_xydata(), result.history.params) and len(ax.collections[0].levels) > 10


def test_path_in_one_dimension(ax):
    def fun(p, c):
        return (p["x"] - c) ** 2

    solve = jax.jit(
        lambda: minimize(fun, {"x": 0}, args=2.0, learning_rate=0.5, max_steps=5, record=Record(params=True))
    )
    plot.path(fun, solve(), args=2.0, ax=ax)
    x, y = ax.lines[0].get_data()
    assert y == approx((x - 2) ** 2, abs=1e-5) and ax.lines[1].get_xydata().tolist() == [[0, 4], [2, 0]]


def test_basins(ax):
    starts = {"y": over([-3, 0.5, 3]), "x": over([-3, 3])}
    runs = sweep(lambda p: himmelblau([p["x"], p["y"]]), starts, learning_rate=0.005, stop=stop.grad_norm(1e-3))
    image = _mesh(plot.basins(runs, ax=ax))
    assert image.shape == (3, 2, 3) and len(np.unique(image.reshape(-1, 3), axis=0)) == 4
    assert np.array_equal(image[1, 1], image[2, 1]) and "(3, 2)" in _legend(ax)


@pytest.mark.parametrize(
    "draw, word",
    [(plot.curves, "record=True"), (lambda runs: plot.path(bowl, runs), "params=True"), (plot.basins, "starts of two")],
)
def test_what_is_missing_is_named(draw, word):
    with pytest.raises(ValueError, match=word):
        draw(sweep(bowl, 1, learning_rate=[0.1, 0.2]))
