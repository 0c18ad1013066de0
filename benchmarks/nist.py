"""How many NIST StRD nonlinear regression fits each step rule solves.

    python -m benchmarks.nist FOLDER [RULE ...]

FOLDER holds NIST's .dat files. Each problem runs from both of its starts, in float64, with the default rule.
A fit counts if it converges, and its residual sum of squares, or else every parameter, is certified to 4 digits.
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.numpy import exp, pi

import gdjax


def _rational(b: Any, x: Any) -> Any:
    top, bottom = jnp.split(b, [len(b) // 2 + 1])
    return jnp.polyval(top[::-1], x) / (1 + x * jnp.polyval(bottom[::-1], x))


def _enso(b: Any, x: Any) -> Any:
    waves = [(12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])]
    return b[0] + sum(c * jnp.cos(2 * pi * x / period) + s * jnp.sin(2 * pi * x / period) for period, c, s in waves)


# By the start of the file's name.
MODELS: dict[str, Callable[[Any, Any], Any]] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss": lambda b, x: b[0] * exp(-b[1] * x) + sum(b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5)),
    "Hahn1": _rational,
    "Kirby2": _rational,
    "Lanczos": lambda b, x: sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4)),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / pi,
    "Thurber": _rational,
}


class Fit(NamedTuple):
    name: str
    residuals: Callable[[Any], Any]
    starts: np.ndarray
    params: np.ndarray
    certified: float

    def loss(self, b: Any) -> Any:
        return jnp.sum(self.residuals(b) ** 2)


def read(path: Path) -> Fit:
    text = path.read_text()
    *starts, params = np.array(re.findall(r"^\s*b\d+\s*=\s+(\S+)\s+(\S+)\s+(\S+)", text, re.MULTILINE), float).T
    certified = float(re.findall(r"Residual Sum of Squares:\s+(\S+)", text)[0])
    y, *xs = np.loadtxt(text.rsplit("Data:", 1)[1].splitlines()[1:]).T
    x, y = (np.array(xs), np.log(y)) if path.stem == "Nelson" else (xs[0], y)
    model = next(model for prefix, model in MODELS.items() if path.stem.startswith(prefix))
    # JAX would keep its conversion of the data across a switch of x64.
    return Fit(path.stem, lambda b: model(b, x.copy()) - y.copy(), np.array(starts), params, certified)


def main() -> None:
    rules = {
        "default": None,
        "barzilai_borwein": gdjax.steps.barzilai_borwein(),
        "malitsky_mishchenko": gdjax.steps.malitsky_mishchenko(),
        "optax.lbfgs": optax.lbfgs(),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rules", nargs="*", metavar="RULE", help=f"of {', '.join(rules)}; all by default")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    fits = [read(path) for path in sorted(options.folder.glob("*.dat"))]
    for name in options.rules or rules:
        missed = []
        for fit in fits:
            for number, start in enumerate(fit.starts, 1):
                result = gdjax.minimize(fit.loss, start, optimizer=rules[name])
                is_right = np.isclose(result.loss, fit.certified, 1e-4, 0) or np.allclose(
                    result.params, fit.params, 1e-4, 0
                )
                if not (result.converged and is_right):
                    missed.append(f"{fit.name}/{number}")
        print(f"{name}: {2 * len(fits) - len(missed)} of {2 * len(fits)}; missed {' '.join(missed)}", flush=True)


if __name__ == "__main__":
    main()
