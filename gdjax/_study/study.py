"""The runs of a search so far, round by round, and their checkpoint."""

import contextlib
import time
from dataclasses import replace

import numpy as np

from gdjax._api.solve import solve
from gdjax._build.options import Options
from gdjax._engine.peers import Peers
from gdjax._results import analysis, joining, pieces, ragged, settings, storage
from gdjax._results.joining import Listing
from gdjax._results.outcome import Searched, Table
from gdjax._results.runs import Sweep
from gdjax._resume.autosave import Autosave
from gdjax._solver.status import Cause
from gdjax._study.concat import labelled


class Stopped(Exception):
    """The callback or the time limit ended a round."""


class Study:
    """A round that `resume` or the checkpoint holds is resumed, which checks it and takes no steps."""

    def __init__(self, call: Options, axis: str | None, peers: Peers, file: Autosave | None) -> None:
        """`axis` is that of the optimizers, if there are several."""
        self._axis, self._peers, self._file, self._keep_params = axis, peers, file, call.keep_params
        self._earlier = file.load() if file and file.path.exists() else call.resume
        self._deadline = None if call.time_limit is None else time.monotonic() + call.time_limit
        self._rounds = 0
        self.parts: dict[str, Table] = {}  # By optimizer.
        self.searched: list[Searched] = []

    @property
    def runs(self) -> Sweep:
        table = labelled(self.parts, self._axis) if self._axis else Listing.of(self.parts[""])
        return _arranged(table._replace(goal=table.goal._replace(searched=tuple(self.searched))))

    def round(self, label: str, call: Options, axis: str, values: np.ndarray, is_short: bool) -> Sweep:
        """`values` are those of the `axis` along which `call` has its trials."""
        part, self._rounds = None, self._rounds + 1
        if isinstance(self._earlier, Table):
            with contextlib.suppress(ValueError):
                part = Sweep.of(self._earlier).select(**{axis: values}, **{self._axis: label} if self._axis else {})
        if self._earlier is not None and part is None and self._rounds == 1:
            raise ValueError("resume or checkpoint does not fit this call: it holds no runs of the same gdjax.tune.")
        # The round in progress has a file of its own, until it joins the others.
        path = self._file.path.with_name(f"{self._file.path.name}.round-{self._rounds}") if self._file else None
        left = self._deadline and max(self._deadline - time.monotonic(), 0)
        try:
            runs = solve(Sweep, replace(call, resume=part, checkpoint=path, time_limit=left))
        except BaseException as error:
            if isinstance(vars(error).get("result"), Sweep):
                self._add(label, vars(error)["result"])
            raise
        runs = _marked_short(runs, call) if is_short else runs
        self._add(label, runs)
        if self._file and path:
            if part is None or not np.array_equal(np.sort(part.steps, None), np.sort(runs.steps, None)):
                self.save()
            if self._peers.rank == 0:
                storage.remove(path)
        if np.isin(runs.cause, (Cause.TIME_LIMIT, Cause.CALLBACK)).any():
            raise Stopped
        return runs

    def save(self) -> None:
        """The file also keeps the runs that this call has not come to, and may never."""
        if self._file is None:
            return
        table = Listing.of(self.runs)
        if isinstance(self._earlier, Table):
            table = joining.join([table, Listing.of(self._earlier)], by_position=False)
        self._file.save(Sweep.of(joining.arrange(table, np.unique(table.numbers, return_index=True)[1])))

    def _add(self, label: str, runs: Table) -> None:
        if label in self.parts:
            runs = _arranged(joining.join([Listing.of(self.parts[label]), Listing.of(runs)], by_position=False))
        self.parts[label] = runs if self._keep_params is None else _only_best(runs, self._keep_params)


def _arranged(table: Listing) -> Sweep:
    return Sweep.of(joining.arrange(table, np.arange(table.size)))


def _marked_short(runs: Sweep, call: Options) -> Sweep:
    """A run that ended by itself is as good as a full one, unless its schedule was compressed."""
    has_ended = (call.schedule is not None) & ~runs.failed & ~runs.was_cut_short
    return runs.with_columns(
        cause=np.where((runs.cause == Cause.PRUNED) | has_ended, np.int32(Cause.SHORT), runs.cause)
    )


def _only_best(runs: Table, count: int) -> Table:
    """Each round has kept the parameters of its own best settings. Of all those, only `count` keep them."""
    found = settings.medians(runs, analysis.without_pruned(runs, analysis.scores(runs)), settings.seeds(runs))
    is_kept, table = np.isin(found.group, np.argsort(found.median, kind="stable")[:count]), Listing.of(runs)
    if is_kept.all() or table.checkpoint is None:
        return runs
    kept = []
    for piece in table.checkpoint["pieces"]:
        rows = is_kept[piece["runs"]]
        if rows.any():
            kept.append(pieces.rows_of(piece, np.flatnonzero(rows)))
        if not rows.all():
            dropped = pieces.rows_of(piece, np.flatnonzero(~rows))
            state = {name: dropped["state"][name] for name in ("step", "cause")}
            kept.append(dropped | {"state": state, "responses": np.zeros((len(dropped["runs"]), 2, 0, 2))})
    columns = table.columns._replace(
        params=ragged.only(table.columns.params, is_kept), state=ragged.only(table.columns.state, is_kept)
    )
    return _arranged(table._replace(columns=columns, checkpoint=table.checkpoint | {"pieces": kept}))
