"""What the costly check says of a point, and the tolerances that it is held to."""

from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Shape(IntEnum):
    """The loss around a point. The numbers are part of the file format."""

    UNCHECKED = 0
    BOWL = 1  # There is a minimum nearby, at the finding's distance.
    SLOPE = 2  # The loss still descends, with no bottom in sight.
    SADDLE = 3
    MAXIMUM = 4
    PLATEAU = 5  # The gradient of a parameter that the loss does depend on has vanished.
    UNRESOLVED = 6  # The curvature is not finite, or too ill-conditioned for the type to tell.
    RUNAWAY = 7  # The loss levels off, with no minimum, as a parameter grows.


class Finding(NamedTuple):
    shape: Array
    error: Array  # The largest distance of a parameter from the minimum, relative to its size.
    distance: Array  # The Euclidean distance from the minimum.
    gain: Array  # How much lower the loss is there.
    runaway: Array  # The value of the parameter that runs away, if one does.
    is_stuck: Array  # Whether the run has come no nearer since the last check.
    progress: Array | float = 0  # How much lower the loss already is than at the start.

    @property
    def is_bowl(self) -> Array:
        return self.shape == Shape.BOWL.value


class Tolerances(NamedTuple):
    """Relative errors in the parameters."""

    eps: float
    tight: float  # A run goes on until it is this near to the minimum.
    loose: float  # This is near enough for a run that cannot get nearer.

    @classmethod
    def of(cls, *trees: object) -> "Tolerances":
        """What the coarsest type in `trees` can deliver."""
        eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(trees))
        return cls(eps, max(eps ** (1 / 3) / 50, 2 * eps), eps ** (1 / 3))
