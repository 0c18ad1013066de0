"""Gradient descent on JAX: fast sweeps, and verdicts that can be trusted."""

from gdjax import benchmark, plot, steps, stop
from gdjax.api import load, maximize, minimize, sweep
from gdjax.axes import over
from gdjax.curvature import sharpness
from gdjax.data import keys, minibatches
from gdjax.history import History, Record
from gdjax.prune import Halving
from gdjax.result import Interrupted, Result
from gdjax.runs import Sweep
from gdjax.status import Status

__version__ = "0.1.0"
__all__ = [
    "Halving",
    "History",
    "Interrupted",
    "Record",
    "Result",
    "Status",
    "Sweep",
    "benchmark",
    "keys",
    "load",
    "maximize",
    "minibatches",
    "minimize",
    "over",
    "plot",
    "sharpness",
    "steps",
    "stop",
    "sweep",
]
