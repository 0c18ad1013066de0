"""A plain record of a call, which a checkpoint keeps so that only the same call can resume it.

Its keys and values are part of the file format. Each key is the argument that it describes, and then what it holds.
"""

import functools
import json
import zlib
from collections.abc import Callable
from importlib.metadata import version

import jax
import numpy as np

from gdjax._build.job import Job
from gdjax._build.opt_state import StateLayout
from gdjax._inputs import digest
from gdjax._inputs.checks import as_leaf
from gdjax._inputs.data import Minibatches, Window, is_stream
from gdjax._results.outcome import Outcome
from gdjax._results.pieces import CallRecord, Values
from gdjax._results.version import __version__
from gdjax._resume import wiring
from gdjax._solver import rules
from gdjax._solver.criteria import GradNorm
from gdjax._solver.solver import Solver
from gdjax._tracing import jaxprs
from gdjax._tracing.program import Program, programs_in
from gdjax._tracing.trees import Swept, example, is_array, is_key, is_numeric, values_of


def describe(job: Job, platform: str) -> list[CallRecord]:
    """A record for each optimizer. Its `proof` is a hash of all programs and bytes, and is empty if it cannot be."""
    problem, arguments = job.problem, _arguments(job)
    objective, rule, args = problem.objective, problem.rule, jax.tree.leaves(job.arguments.args, is_leaf=is_stream)
    swept = [f"{name}{i}" for name, leaves in arguments.items() for i, x in enumerate(leaves) if isinstance(x, Swept)]
    record: CallRecord = {
        "libraries": f"{_libraries()}, {platform}",
        "swept": " ".join(swept + ["schedule"] * ("schedule" in job.grid.settings()[1].values())),
        "optimizer frozen": " ".join(map(str, sorted(job.frozen))),
        "maximize": str(objective.sign < 0),
        "keep_best": str(job.keep_best),
        "monitor": str(job.monitor),
        "record every": str(problem.recorder.every if problem.recorder else 0),
        "record stride": str(problem.recorder.metrics_every if problem.recorder else 0),
        "record whole": str(bool(problem.recorder and problem.recorder.whole_data)),
        "x0 shapes": _checksum([example(leaf).shape for leaf in arguments["x0"]]),
        "args checksum": _checksum(
            [arg.size if isinstance(arg, Minibatches) else arg for arg in args if isinstance(arg, Minibatches | str)]
        ),
        "args epoch": str(objective.epoch),
        "stop rules": _spelling(rule),
        "project given": str(objective.projection is not None),
    }
    for name in ("x0", "state", "args", "record"):
        record[f"{name} arrays columns"] = digest.of_columns([x for x in arguments[name] if not isinstance(x, Swept)])
    parts = {"project": objective.projection, "stop": rule, "fun": objective.loss, "record": problem.recorder}
    for name, part in parts.items():
        record |= _describe_programs(name, part)
    given = [leaf for leaves in arguments.values() for leaf in leaves]
    axes = job.grid.sizes, [leaf.axis for leaf in given if isinstance(leaf, Swept)]
    proof = _proof(list(parts.values()), (axes, digest.hash_of(list(map(values_of, given)))))

    def for_optimizer(optimizer: object, solver: Solver, layout: StateLayout) -> CallRecord:
        traced = solver.problem.optimizer
        own = {"optimizer name": _name(optimizer), "proof": proof and _proof(traced, proof)}
        own["places"] = json.dumps(layout.places())
        return record | own | _describe_programs("optimizer", traced)

    return list(map(for_optimizer, job.arguments.optimizers, job.solvers, job.opt_layouts))


def frozen_in(earlier: Outcome | None) -> set[int] | None:
    """The leaves that a saved call left out of its runs' states. Formats 1 and 2 left out none."""
    if earlier is None or earlier.checkpoint is None or not (pieces := earlier.checkpoint["pieces"]):
        return None
    return set(map(int, str(pieces[0]["call"].get("optimizer frozen", "")).split()))


def values(job: Job) -> Callable[[np.ndarray], Values]:
    """Digests of the numbers in the arguments. The function that is returned gives them for some lanes."""

    def unless_swept(leaf: object) -> np.ndarray | Swept:
        """A shared array is digested now, since the user may edit it later. Swept values are gdjax's own copies."""
        return leaf if isinstance(leaf, Swept) else digest.of_one(leaf)

    def for_lanes(lanes: np.ndarray) -> Values:
        return jax.tree.map(
            lambda x: digest.of_rows(x.values)[grid.position(x.axis, lanes)] if isinstance(x, Swept) else x, found
        )

    grid, found = job.grid, jax.tree.map(unless_swept, _arguments(job))
    return for_lanes


def in_format_1(job: Job) -> CallRecord:
    """What that format has in place of `values`."""
    arguments = _arguments(job)
    return {f"{name} numbers": _numbers(arguments[name]) for name in ("learning_rate", "stop")}


def _arguments(job: Job) -> dict[str, list[jax.Array]]:
    """The numbers and arrays that a call was given. A stream's items are not known yet."""
    problem, arguments = job.problem, job.arguments
    metrics = problem.recorder and problem.recorder.metrics
    given = {
        "x0": arguments.x0,
        "args": arguments.args,
        "learning_rate": arguments.learning_rate,
        "hyperparams": arguments.hyperparams,
        "state": problem.objective.initial_state,
        "stop": problem.rule,
        "record": (metrics.function.program.bound[len(job.layout.fixed) :], metrics.batches) if metrics else [],
        "stream": [leaf for leaf in jax.tree.leaves(arguments.loader_args) if isinstance(leaf, Swept)],
    }
    leaves = {
        name: jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Program | Window)) for name, tree in given.items()
    }
    return {
        name: [leaf for leaf in found if is_numeric(leaf) or isinstance(leaf, complex)]
        for name, found in leaves.items()
    }


def _describe_programs(name: str, part: object) -> CallRecord:
    programs = programs_in(part)
    captured, wired = [const for program in programs for const in program.consts], wiring.of(programs)
    constants = wired.floats
    if name == "project":  # Its bounds are settings, where what other functions capture is data.
        constants = _numbers((constants, captured, [jaxprs.literals(program.code.jaxpr) for program in programs]))
    return {
        f"{name} constants": np.unique(constants),
        f"{name} captured": digest.digests(captured),
        f"{name} columns": digest.of_columns(list(captured)),
        f"{name} operations": wired.operations,
        f"{name} graph": wired.graph,
        f"{name} floats": wired.floats,
    }


def _proof(part: object, rest: object) -> str:
    programs = programs_in(part)
    wired = wiring.of(programs)
    numbers = digest.hash_of([wired.floats, *(const for program in programs for const in program.consts)])
    return "" if wired.calls_host else wiring.hashed((wired.graph, numbers, rest))


def _name(optimizer: object) -> str:
    return str(getattr(getattr(optimizer, "func", optimizer), "__name__", ""))


def _numbers(tree: object) -> np.ndarray:
    leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, int | float) or is_array(leaf)]
    arrays = (np.asarray(values_of(as_leaf(leaf))) for leaf in leaves if not is_key(leaf))
    return np.concatenate([np.zeros(0), *(array.ravel().real.astype(float) for array in arrays)])


def _spelling(rule: rules.Rule | None) -> str:
    """A rule without its thresholds."""
    if isinstance(rule, rules.Pair):
        return f"({_spelling(rule.first)} {'&' if rule.needs_both else '|'} {_spelling(rule.second)})"
    if isinstance(rule, rules.Confirmed):
        return _spelling(rule.rule)
    return "" if rule is None else f"{rule.name} {rule.ord:g}" if isinstance(rule, GradNorm) else rule.name


def _checksum(values: object) -> str:
    return f"{zlib.crc32(repr(values).encode()):08x}"


@functools.cache
def _libraries() -> str:
    return f"gdjax {__version__}, jax {jax.__version__}, optax {version('optax')}"
