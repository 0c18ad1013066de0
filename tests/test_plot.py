"""What the pictures hold."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest
from matplotlib.collections import QuadMesh
from pytest import approx

from gdjax import Record, concat, minimize, over, plot, stop, sweep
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
    assert _legend(ax)[:2] == [r"\$\broken{\$", "_adam"] and "best median" in _legend(ax)


def test_sweep_of_steps_leaves_out_what_did_not_converge(ax):
    plot.sweep(sweep(bowl, 1, learning_rate=[0.25, 0.5, 9]), "steps", ax=ax)
    np.testing.assert_equal(ax.lines[0].get_ydata(), [17, 1, np.nan])
    assert (
        ax.get_xlim()[1] > 9 and "diverged" in _legend(ax) and ax.collections[-1].get_offsets().tolist() == [[0.5, 1]]
    )


def test_heat_map(ax):
    scales, rates = np.arange(9.0, 0, -1), np.geomspace(1e-3, 1e-2, 10)
    runs = sweep(lambda x, c: c * x**2, 1, args=over(scales, "c"), learning_rate=rates, stop=None, max_steps=1)
    plot.sweep(runs, ax=ax)
    c = scales[::-1, None]
    assert _mesh(ax).data == approx(c * (1 - 2 * c * rates) ** 2) and ax.get_ylabel() == "c"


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


def _seeded(size=1, **more):
    """After each step, the loss is size * seed**2 * (1 - 2 * rate)**(2 * step)."""
    starts = over(np.outer([1, 2, 9], np.ones(size)), "seed")
    return sweep(bowl, starts, **{"learning_rate": [0.125, 0.25], "stop": None, "max_steps": 2, "record": True} | more)


def test_curves_across_seeds_have_a_band_and_a_legend_beside_them(ax):
    plot.curves(_seeded(), ax=ax).figure.canvas.draw()
    assert [line.get_ydata().tolist() for line in ax.lines] == [[4, 2.25, 1.265625], [4, 1, 0.25]]
    band = ax.collections[1].get_paths()[0].vertices[:, 1]
    assert (
        (band.min(), band.max()) == (1 / 16, 81) and _legend(ax)[:2] == ["0.125", "0.25"] and "range" in _legend(ax)[2]
    )
    assert ax.get_legend().get_window_extent().x0 >= ax.get_window_extent().x1


def test_a_line_for_each_width_with_a_star_at_its_best_median(ax):
    plot.sweep(concat({size: _seeded(size) for size in (1, 4)}, "width"), ax=ax)
    assert _legend(ax)[:2] == ["1", "4"] and ax.get_legend().get_title().get_text() == "width"
    assert ax.collections[-1].get_offsets().tolist() == [[0.25, 0.25], [0.25, 1]]


def test_an_overlay_hides_nothing(ax):
    ax.plot([1e-3, 1e-2], [500, 900], label="theory")
    plot.sweep(_seeded(), label="narrow", ax=ax)
    plot.sweep(_seeded(4), label="wide", ax=ax)
    assert _legend(ax)[:3] == ["theory", "narrow", "wide"] and len({line.get_color() for line in ax.lines}) == 3
    assert ax.get_ylim()[0] < 0.25 and ax.get_ylim()[1] > 900 and ax.get_xlim()[0] < 1e-3


def test_a_random_search_is_a_scatter(ax, standard_promotion):
    call = {
        "optimizer": optax.sgd,
        "hyperparams": {"momentum": over([0, 0.5, 0.9], "trial")},
        "stop": None,
        "max_steps": 1,
    }
    plot.sweep(sweep(bowl, 1, learning_rate=over([0.25, 0.125, 0.5], "trial"), **call), ax=ax)
    assert ax.lines[0].get_linestyle() == "None" and ax.figure.axes[1].get_ylabel() == "momentum"
    assert ax.collections[0].get_offsets().tolist() == [[0.125, 0.5625], [0.25, 0.25], [0.5, 0]]
