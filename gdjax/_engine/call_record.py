"""A plain record of a call, which a checkpoint keeps so that only the same call can resume it.

Its keys and values are part of the file format. Each key begins with the argument that it describes.
"""

import functools
import zlib
from collections.abc import Callable
from importlib.metadata import version
from typing import TypedDict, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from gdjax._descent import rules
from gdjax._descent.criteria import GradNorm
from gdjax._engine import digest
from gdjax._engine.job import Job
from gdjax._engine.peers import Peers
from gdjax._engine.prune import Halving
from gdjax._inputs.data import Minibatches, Window, is_stream
from gdjax._results.pieces import Piece
from gdjax._results.result import Outcome
from gdjax._results.version import __version__
from gdjax._tracing import jaxprs
from gdjax._tracing.program import Code, Program
from gdjax._tracing.trees import Leaves, Swept, example, is_array, is_key, is_numeric

CallRecord = dict[str, str | np.ndarray]
Values = dict[str, list[np.ndarray]]

# Libraries write such numbers into the programs that they trace, and a new version may write others.
_COMMON = np.array([0, 0.5, -0.5, 1, -1, 2, np.inf, -np.inf])


def describe(job: Job) -> list[CallRecord]:
    """A record for each optimizer, of all but the numbers in the arguments."""
    problem, arguments = job.problems[0], _arguments(job)
    objective, rule, args = problem.objective, problem.rule, jax.tree.leaves(job.arguments["args"], is_leaf=is_stream)
    swept = [f"{name}{i}" for name, leaves in arguments.items() for i, x in enumerate(leaves) if isinstance(x, Swept)]
    record: CallRecord = {
        "libraries": _libraries(),
        "swept": " ".join(swept + ["schedule"] * ("schedule" in job.grid.settings()[1].values())),
        "maximize": str(objective.sign < 0),
        "keep_best": str(problem.keep_best),
        "monitor": str(job.monitor),
        "record every": str(problem.recorder.every if problem.recorder else 0),
        "record whole": str(problem.has_whole_rows),
        "x0 shapes": _checksum([example(leaf).shape for leaf in arguments["x0"]]),
        "args checksum": _checksum(
            [arg.size if isinstance(arg, Minibatches) else arg for arg in args if isinstance(arg, Minibatches | str)]
        ),
        "args epoch": str(objective.epoch),
        "stop rules": _spelling(rule),
        "project given": str(objective.projection is not None),
    }
    for name, part in {
        "project": objective.projection,
        "stop": rule,
        "fun": objective.loss,
        "record": problem.recorder,
    }.items():
        record |= _programs(name, part)
    names = map(_name, cast(list[object], job.arguments["optimizer"]))
    return [
        record | {"optimizer name": name} | _programs("optimizer", p.optimizer)
        for p, name in zip(job.problems, names, strict=True)
    ]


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


def difference(saved: CallRecord, current: CallRecord) -> str | None:
    """The first argument that differs, of those that `saved` describes."""
    is_alike, is_resliced = (
        saved.get("libraries") == current["libraries"],
        saved.get("swept", current["swept"]) != current["swept"],
    )
    # A value that is no longer swept is written into the programs, so they can be compared only loosely.
    skipped = {"libraries", "swept", *(() if is_resliced else ["optimizer name"])}
    skipped |= {"optimizer constants"} if is_resliced and "schedule" in saved["swept"] else set()
    for key in sorted(current.keys() & saved.keys() - skipped, key=list(current).index):
        if not _agree(key.split()[-1], saved[key], current[key], is_alike and not is_resliced):
            return key.split()[0]
    return None


def difference_in_values(saved: Values, current: Values) -> str | None:
    for name, now in current.items():
        if name in saved and not (len(saved[name]) == len(now) and all(map(digest.agree, saved[name], now))):
            return name
    return None


def between_calls(first: Piece, second: Piece, but_optimizers: bool) -> str | None:
    """The first argument in which two calls differ, other than by the values that they swept."""
    shared = (jax.tree.map(lambda leaf: leaf if leaf.ndim == 1 else None, piece["values"]) for piece in (first, second))
    calls = (
        {k: v for k, v in p["call"].items() if not (but_optimizers and k.startswith("optimizer"))}
        for p in (first, second)
    )
    if not (first["values"] and second["values"]):
        return None
    one, other = ({name: jax.tree.leaves(leaves) for name, leaves in found.items()} for found in shared)
    return difference_in_values(one, other) or difference(*calls)


def check_peers(peers: Peers, job: Job, prune: Halving | None, earlier: Outcome | None) -> None:
    """Refuse a sweep whose processes were given different calls, which would mix their problems in one result."""
    if peers.count == 1:
        return
    window, records = job.problems[0].objective.window, describe(job)
    more: CallRecord = {
        "axes": _checksum(job.grid.sizes),
        "max_steps": str(job.max_steps),
        "prune": repr(prune),
        "resume or checkpoint": _checksum(earlier and np.asarray(earlier.steps).tobytes()),
        "args captured": digest.digests(window and [leaf[0] for leaf in jax.tree.leaves(window.items)]),
    }
    mine = {"calls": [more | record for record in records], "values": values(job)(np.arange(job.grid.size))}
    first, *others = cast(list[_Claim], peers.plain("call", mine))
    for rank, other in enumerate(others, 1):
        found = difference_in_values(first["values"], other["values"]), *map(difference, first["calls"], other["calls"])
        for argument in filter(None, found):
            raise ValueError(f"{argument} differs between processes 0 and {rank}: make the same call in all.")


class _Claim(TypedDict):
    calls: list[CallRecord]
    values: Values


def _arguments(job: Job) -> dict[str, Leaves]:
    """The numbers and arrays that a call was given. A stream's items are not known."""
    problem = job.problems[0]
    metrics = problem.recorder and problem.recorder.metrics
    given = {name: job.arguments[name] for name in ("x0", "args", "learning_rate", "hyperparams")}
    given |= {"state": problem.objective.initial_state, "stop": problem.rule}
    given["record"] = metrics.bound[len(job.layout.fixed) :] if metrics else []
    leaves = {
        name: jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Program | Window)) for name, tree in given.items()
    }
    return {
        name: [leaf for leaf in found if is_numeric(leaf) or isinstance(leaf, complex)]
        for name, found in leaves.items()
    }


def _programs(name: str, part: object) -> CallRecord:
    programs = list(filter(_is_program, jax.tree.leaves(part, is_leaf=_is_program)))
    captured = [program.consts for program in programs]
    numbers = [(_floats(program.code, program.numbers is not None), program.numbers) for program in programs]
    if name == "project":  # Its bounds are settings, where what other functions capture is data.
        numbers += [(_numbers((captured, jaxprs.literals(program.code.jaxpr))), None) for program in programs]
    return {
        f"{name} constants": np.unique(_numbers(numbers)),
        f"{name} captured": digest.digests(captured),
        f"{name} operations": " ".join(_operations(program.code) for program in programs),
    }


def _name(optimizer: object) -> str:
    return str(getattr(getattr(optimizer, "func", optimizer), "__name__", ""))


def _agree(kind: str, then: str | np.ndarray, now: str | np.ndarray, is_strict: bool) -> bool:
    """Other versions of the libraries trace other programs, so of those only the user's own numbers must remain."""
    if isinstance(then, str) or isinstance(now, str):
        return then == now or (kind == "operations" and not is_strict)
    if kind == "captured":
        return digest.agree(then, now) if len(then) == len(now) else not is_strict
    if kind == "constants" and not is_strict:
        then, now = then[~np.isin(then, _COMMON) & ~np.isnan(then)], np.append(now[~np.isnan(now)], np.inf)
        now = now[np.searchsorted(now, then - 1e-6 * np.abs(then))]
    return then.shape == now.shape and np.allclose(then, now, rtol=1e-6, atol=0, equal_nan=True)


def _is_program(part: object) -> bool:
    return isinstance(part, Program)


def _numbers(tree: object) -> np.ndarray:
    leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, int | float) or is_array(leaf)]
    arrays = (np.asarray(leaf.values if isinstance(leaf, Swept) else leaf) for leaf in leaves if not is_key(leaf))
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


@functools.lru_cache(128)
def _floats(code: Code, are_lifted: bool) -> np.ndarray:
    """The floats that are written into a program. Lifted ones are no part of `code`, but those in its calls are."""
    inner = [body for eqn in jaxprs.live(code.jaxpr) for body in jaxprs_in_params(eqn.params)]
    literals = [value for jaxpr in (inner if are_lifted else [code.jaxpr]) for value in jaxprs.literals(jaxpr)]
    return np.unique(_numbers([value for value in literals if jnp.issubdtype(jnp.result_type(value), jnp.floating)]))


@functools.lru_cache(128)
def _operations(code: Code) -> str:
    """A checksum of what a program does, with all its whole numbers, in any order. Prints do not count."""

    def text(eqn: JaxprEqn) -> str:
        literals = [atom.val for atom in eqn.invars if isinstance(atom, Literal) and not jaxprs.is_number(atom)]
        numbers = [leaf for leaf in jax.tree.leaves(eqn.params) if type(leaf) is int]
        return f"{eqn.primitive.name}{numbers}{_numbers(literals).tolist()}"

    equations = (eqn for eqn in jaxprs.equations(code.jaxpr) if eqn.outvars and jaxprs.callee(eqn) is None)
    return _checksum(sorted(map(text, equations)))


@functools.cache
def _libraries() -> str:
    return f"gdjax {__version__}, jax {jax.__version__}, optax {version('optax')}"
