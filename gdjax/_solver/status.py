"""How a run ended. The numbers are part of the file format."""

from enum import IntEnum

import numpy as np


class Status(IntEnum):
    """The verdict on a run. Where several rules fire at once, the highest number stands."""

    RUNNING = 0
    STALLED = 1
    STOPPED = 2
    CONVERGED = 3
    DIVERGED = 4
    MAX_STEPS = 5
    INVALID_START = 6


class Cause(IntEnum):
    """The reason behind a status. A rule's verdict has the number of its `Status`."""

    RUNNING = 0
    RULE_STALLED = 1
    RULE_STOPPED = 2
    RULE_CONVERGED = 3
    RULE_DIVERGED = 4
    BUDGET = 5
    BAD_START = 6
    BAD_LOSS = 7
    BAD_GRADIENT = 8
    NON_FINITE = 9
    REPEAT = 10
    KEPT_EARLIER = 11
    TIME_LIMIT = 12
    CALLBACK = 13
    INTERRUPT = 14
    PRUNED = 15
    MEMORY = 16
    PENDING = 17  # The run showed a sign of convergence, and waits for a review.
    PENDING_REPEAT = 18  # It is caught in a cycle, and waits for its last review.
    # These end a call. Like the time limit, they stand in a result and never in a run's state.
    END_OF_STREAM = 19
    ERROR = 20
    TERMINATED = 21
    NARROWED = 22  # The run converged, but on data that 32 bits have spoilt.
    SHORT = 23  # It was one of `tune`'s short runs.


_NOT_STOPPED = {
    **{Cause(status): status for status in Status},
    Cause.BAD_LOSS: Status.INVALID_START,
    Cause.BAD_GRADIENT: Status.INVALID_START,
    Cause.NON_FINITE: Status.DIVERGED,
    Cause.REPEAT: Status.STALLED,
    Cause.PENDING: Status.RUNNING,
    Cause.PENDING_REPEAT: Status.RUNNING,
}
STATUS_OF = np.array([_NOT_STOPPED.get(cause, Status.STOPPED) for cause in Cause], np.int32)
_BY_ITSELF = Cause.RULE_STOPPED, Cause.KEPT_EARLIER
WAS_CUT_SHORT = np.isin(STATUS_OF, (Status.RUNNING, Status.MAX_STEPS, Status.STOPPED)) & ~np.isin(
    list(Cause), _BY_ITSELF
)
HAS_FAILED = np.isin(STATUS_OF, (Status.DIVERGED, Status.INVALID_START))  # By cause.
WAS_DROPPED = np.isin(list(Cause), (Cause.PRUNED, Cause.SHORT))  # Such a run never wins over one that went further.
