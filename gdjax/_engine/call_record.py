"""A plain record of a call, which a checkpoint keeps so that only the same call can resume it.

Its keys and values are part of the file format. Each key begins with the argument that it describes.
"""

import functools
import zlib
from importlib.metadata import version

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
from gdjax._results.result import Outcome
from gdjax._results.version import __version__
from gdjax._tracing import jaxprs
from gdjax._tracing.program import Code, Program
from gdjax._tracing.trees import Swept, example, is_array, is_key

CallRecord = dict[str, str | np.ndarray]

# Libraries write such numbers into the programs that they trace, and a new version may write others.
_COMMON = np.array([0, 0.5, -0.5, 1, 2, np.inf, -np.inf])


def describe(job: Job) -> CallRecord:
    problem, args = job.problems[0], job.arguments["args"]
    objective, rule, metrics = problem.objective, problem.rule, problem.recorder and problem.recorder.metrics
    args = jax.tree.map(lambda arg: None if isinstance(arg, Window) else arg, args, is_leaf=is_stream)
    sizes = [arg.size for arg in jax.tree.leaves(args, is_leaf=is_stream) if isinstance(arg, Minibatches)]
    record: CallRecord = {
        "libraries": _libraries(),
        "maximize": str(objective.sign < 0),
        "keep_best": str(problem.keep_best),
        "record every": str(problem.recorder.every if problem.recorder else 0),
        "learning_rate numbers": _numbers(job.arguments["learning_rate"]),
        "hyperparams numbers": _numbers(job.arguments["hyperparams"]),
        "x0 digests": digest.digests(job.arguments["x0"]),
        "x0 shapes": _checksum([example(leaf).shape for leaf in jax.tree.leaves(job.arguments["x0"])]),
        "state digests": digest.digests(objective.initial_state),
        "monitor": str(job.monitor),
        "record whole": str(problem.has_whole_rows),
        "record digests": digest.digests(metrics.bound[len(job.layout.fixed) :] if metrics else []),
        "args digests": digest.digests(args),
        "args checksum": _checksum(
            [sizes, *(leaf for leaf in jax.tree.leaves(args) if type(leaf) in (int, bool, str))]
        ),
        "args epoch": str(objective.epoch),
        "stop rules": _spelling(rule),
        "stop numbers": _numbers([leaf for leaf in jax.tree.leaves(rule, is_leaf=_is_program) if is_array(leaf)]),
        "project given": str(objective.projection is not None),
    }
    parts = {"optimizer": [p.optimizer for p in job.problems], "project": objective.projection, "stop": rule}
    for name, part in (parts | {"fun": objective.loss, "record": problem.recorder}).items():
        programs = list(filter(_is_program, jax.tree.leaves(part, is_leaf=_is_program)))
        captured = [program.consts for program in programs]
        numbers = [(_floats(program.code, program.numbers is not None), program.numbers) for program in programs]
        if name == "project":  # Its bounds are settings, where what other functions capture is data.
            numbers += [(_numbers((captured, jaxprs.literals(program.code.jaxpr))), None) for program in programs]
        record[f"{name} constants"] = np.unique(_numbers(numbers))
        record[f"{name} captured"] = digest.digests(captured)
        record[f"{name} operations"] = " ".join(_operations(program.code) for program in programs)
    return record


def difference(saved: CallRecord, current: CallRecord) -> str | None:
    """The first argument that differs, of those that `saved` describes."""
    is_alike = saved.get("libraries") == current["libraries"]
    for key, now in current.items():
        if key != "libraries" and key in saved and not _agree(key.split()[-1], saved[key], now, is_alike):
            return key.split()[0]
    return None


def check_peers(peers: Peers, record: CallRecord, job: Job, prune: Halving | None, earlier: Outcome | None) -> None:
    """Refuse a sweep whose processes were given different calls, which would mix their problems in one result."""
    if peers.count == 1:
        return
    window = job.problems[0].objective.window
    record = record | {
        "axes": _checksum(job.grid.sizes),
        "max_steps": str(job.max_steps),
        "prune": repr(prune),
        "resume or checkpoint": _checksum(earlier and np.asarray(earlier.steps).tobytes()),
        "args first digests": digest.digests(window and [leaf[0] for leaf in jax.tree.leaves(window.items)]),
    }
    first, *others = peers.trees("call", record)
    for rank, other in enumerate(others, 1):
        if argument := difference(first, other):
            raise ValueError(f"{argument} differs between processes 0 and {rank}: make the same call in all.")


def _agree(kind: str, then: str | np.ndarray, now: str | np.ndarray, same_libraries: bool) -> bool:
    """Other versions of the libraries trace other programs, so of those only the user's own numbers must remain."""
    if isinstance(then, str) or isinstance(now, str):
        return then == now or (kind == "operations" and not same_libraries)
    if kind in ("digests", "captured"):
        return digest.agree(then, now) or (kind == "captured" and not same_libraries and len(then) != len(now))
    if kind == "constants" and not same_libraries:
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
