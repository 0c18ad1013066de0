"""How often gdjax's defaults, and SciPy's, give a wrong verdict on NIST's certified fits in many units.

    python -m benchmarks.verdicts FOLDER

FOLDER holds NIST's .dat files. Each fit runs from both starts, in float32 and float64, with the loss in three units
and the parameters in two. It is solved if every parameter is within 0.1% of the certified one. A failure is false if
the fit is solved. A success is false if least_squares, in float64 from where the run ended, lowers the loss by 1%
and moves a parameter by 1%.
"""

import argparse
import itertools
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import gdjax
from benchmarks import nist, timing

LOSS_UNITS, PARAMETER_UNITS = (1e-10, 1.0, 1e10), (1.0, 1e-4)
KINDS = ["fits", "solved", "false successes", "false failures"]


def can_improve(residuals, jacobian, end: np.ndarray, size: np.ndarray) -> bool:
    """Whether an independent solver finds a clearly better point. Call it with x64 on."""
    loss = np.sum(np.square(residuals(end)))
    if not (np.isfinite(loss) and np.isfinite(jacobian(end)).all()):
        return True
    functions = [lambda b, fun=fun: np.asarray(fun(b)) for fun in (residuals, jacobian)]
    with np.errstate(all="ignore"):
        polished = optimize.least_squares(functions[0], end, functions[1], x_scale="jac", gtol=None, max_nfev=500)
    moved = np.abs(polished.x - end) / np.maximum(np.abs(end), size)
    return 2 * polished.cost < 0.99 * loss and moved.max() > 0.01


def score(fit: nist.Fit, counts: dict[str, Counter], verbose: bool) -> None:
    residuals, jacobian = jax.jit(fit.residuals), jax.jit(jax.jacfwd(fit.residuals))

    def loss(z, loss_unit, unit):
        return loss_unit * jnp.sum(fit.residuals(z * unit) ** 2)

    def with_gdjax(start, units):
        result = gdjax.minimize(loss, start, args=units)
        return result.params, result.converged

    def with_scipy(start, units, both=jax.jit(jax.value_and_grad(loss))):  # noqa: B008
        with np.errstate(all="ignore"):
            result = optimize.minimize(lambda z: jax.tree.map(np.float64, both(z, *units)), start, jac=True)
        return result.x, result.success

    solvers = {"gdjax": with_gdjax, "SciPy's BFGS": with_scipy}
    for name, x64, start, *units in itertools.product(solvers, (False, True), fit.starts, LOSS_UNITS, PARAMETER_UNITS):
        with jax.enable_x64(x64):
            end, succeeded = solvers[name](start / units[1], tuple(units))
        end = np.asarray(end, float) * units[1]
        is_solved = np.allclose(end, fit.params, rtol=1e-3, atol=0)
        with jax.enable_x64(True):
            is_false = succeeded and not is_solved and can_improve(residuals, jacobian, end, np.abs(fit.params))
        found = dict(zip(KINDS, map(int, (True, is_solved, is_false, is_solved and not succeeded)), strict=True))
        counts.setdefault(name, Counter()).update(found)
        if verbose and name == "gdjax" and (found["false successes"] or found["false failures"]):
            print(fit.name, start, f"x64={x64}", units, "false success" if is_false else "false failure", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-v", "--verbose", action="store_true", help="list gdjax's wrong verdicts")
    options = parser.parse_args()
    counts: dict[str, Counter] = {}
    for path in sorted(options.folder.glob("*.dat")):
        score(nist.read(path), counts, options.verbose)
    print(timing.setting(), "\n\n| solver |", " | ".join(KINDS), "|\n|", "--- | " * (len(KINDS) + 1))
    for name, count in counts.items():
        print(f"| {name} |", " | ".join(str(count[kind]) for kind in KINDS), "|")


if __name__ == "__main__":
    main()
