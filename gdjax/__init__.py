"""Gradient descent on JAX: fast sweeps, and verdicts that can be trusted."""

from gdjax import benchmark, plot, steps, stop
from gdjax._api.entry import load, maximize, minimize, sweep
from gdjax._api.sharpness import sharpness
from gdjax._build.pruning import Halving
from gdjax._inputs.axes import over
from gdjax._inputs.data import keys, minibatches
from gdjax._inputs.loaders import stream
from gdjax._inputs.ranges import between
from gdjax._results.result import Interrupted, Result
from gdjax._results.runs import Sweep
from gdjax._results.version import __version__ as __version__
from gdjax._solver.history import History, Record, Step
from gdjax._solver.status import Status
from gdjax._study.concat import concat
from gdjax._study.tune import tune

__all__ = [
    "Halving",
    "History",
    "Interrupted",
    "Record",
    "Result",
    "Status",
    "Step",
    "Sweep",
    "benchmark",
    "between",
    "concat",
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
    "stream",
    "sweep",
    "tune",
]
