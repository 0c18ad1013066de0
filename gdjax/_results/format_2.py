"""The migration from format 2, which release 0.2.0 wrote."""

from typing import cast

import numpy as np

from gdjax._results.pieces import Checkpoint
from gdjax._tracing.trees import widened


def migrate(content: dict[str, object]) -> dict[str, object]:
    """The content in format 3."""
    checkpoint = cast(Checkpoint | None, content["checkpoint"])
    for piece in checkpoint["pieces"] if checkpoint else []:
        piece["responses"] = None
        piece["call"].pop("record whole", None)  # Its default has changed.
        piece["state"]["previous_step"] = [np.maximum(piece["state"]["step"][0] - 1, 0)]
        piece["state"].pop("top_speed", None)  # It was that of all parameters, and is now that of some.
        # Of the batches since the last row of history, only the last one's loss is known.
        (loss,) = piece["state"]["loss"]
        signed = loss.astype(widened(loss.dtype)) * (-1 if content["maximized"] else 1)
        piece["state"]["row_means"] = [np.stack([signed, np.full_like(signed, np.nan)], axis=1)]
    return content
