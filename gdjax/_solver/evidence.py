"""The numbers behind a result's message."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gdjax._tracing.types import AnyArray as Array


class Reading(NamedTuple):
    """What one part of the rule measured at the last point."""

    fired: Array | None = None
    measure: Array | None = None
    limit: Array | None = None


class Evidence(NamedTuple):
    """The names are part of the file format. What a kind of run does not know is None. Losses have the user's sign."""

    start_loss: Array  # On batches it is that of the first one.
    last_loss: Array
    readings: tuple[Reading, ...]  # One for each part of the rule.
    previous_loss: Array | None = None
    stride: Array | None = None  # The last step's length, which tells a cycle from a step that is lost in rounding.
    shape: Array | None = None  # What the last review found.
    error: Array | None = None
    gain: Array | None = None
    runaway: Array | None = None  # The value of the parameter that runs away.
    is_spent: Array | None = None  # Whether the schedule no longer moves the parameters.
    is_noisy: Array | None = None
    has_schedule: Array | None = None
    searches: Array | None = None
    decays: Array | None = None  # Whether weight decay holds the parameters where they are.
    nan_in_args: Array | None = None
    batches: Array | None = None  # The loss is the mean over so many batches or items,
    first_item: Array | None = None  # from this item of a stream on.
    bad_item: Array | None = None

    def by_name(self) -> dict[str, Array]:
        """What is known, with the readings under names like "measure0"."""
        named = self._asdict()
        for place, reading in enumerate(named.pop("readings")):
            named |= {f"{name}{place}": value for name, value in reading._asdict().items()}
        return {name: value for name, value in named.items() if value is not None}

    @classmethod
    def of(cls, named: Mapping[str, Array], rules: int) -> "Evidence":
        readings = (Reading._make(named.get(f"{name}{place}") for name in Reading._fields) for place in range(rules))
        return cls._make(map(named.get, cls._fields))._replace(readings=tuple(readings))


def aligned(parts: Sequence[Evidence]) -> list[Evidence]:
    """The same, so that they can be joined: what only others know is NaN or zero."""
    named = [part.by_name() for part in parts]
    types = {name: value.dtype for own in named for name, value in own.items()}

    def filled(part: Evidence, own: dict[str, Array]) -> Evidence:
        for name in types.keys() - own.keys():
            own[name] = np.full(part.last_loss.shape, 0 if types[name].kind in "iub" else np.nan, types[name])
        return Evidence.of(own, len(part.readings))

    return list(map(filled, parts, named))
