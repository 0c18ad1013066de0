"""Pictures of runs and sweeps, with matplotlib (the `plot` extra). Each takes `ax=` and returns the Axes."""

from gdjax.plot._grid import sweep
from gdjax.plot._lines import curves
from gdjax.plot._space import basins, path

__all__ = ["basins", "curves", "path", "sweep"]
