"""Cutting a program around its calls of the user's functions, so that each of those is compiled only once.

The host runs those calls, the loops and branches that hold them, and the choices between large arrays, which then cost
no copy. Everything in between forms segments.
"""

import collections
from collections.abc import Iterable, Sequence

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from gdjax._tracing import jaxprs
from gdjax._tracing.trees import byte_count

PREFIX = "outlined_"  # A jitted function whose name begins so is compiled by itself.
LARGE = 2**16  # Fewer bytes than this are not worth a choice on the host, or a donation.

Atom = Var | Literal


def is_outlined(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"].startswith(PREFIX)


def bodies(eqn: JaxprEqn) -> list[ClosedJaxpr]:
    """The programs inside an equation that the host can run."""
    name = eqn.primitive.name
    if name == "while":  # Under `vmap`, a loop may have a condition for each lane.
        programs = [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
        return [] if jaxprs.aval(jaxprs.unpack(programs[0])[0].outvars[0]).shape else programs
    if name == "scan":
        first, end = jaxprs.scan_carry(eqn)
        return [eqn.params["jaxpr"]] if len(eqn.outvars) == end - first else []
    if name == "cond":
        return [] if eqn.params.get("branches_platforms") else list(eqn.params["branches"])
    inner = jaxprs.callee(eqn)
    return [] if inner is None or is_outlined(eqn) else [inner]


def holds_outlined(eqn: JaxprEqn) -> bool:
    return is_outlined(eqn) or any(holds_outlined(x) for body in bodies(eqn) for x in jaxprs.unpack(body)[0].eqns)


def phases(jaxpr: Jaxpr) -> tuple[list[tuple[list[JaxprEqn], list[JaxprEqn]]], list[Atom]]:
    """Pairs of the equations of a segment and those that the host then runs; and the program's results.

    Each equation of a segment goes as late as it can, and so stays with its users. XLA could not fuse them otherwise.
    """
    eqns, results = _without_identities(jaxpr)
    on_host = _host_equations(eqns)
    producers = {var: eqn for eqn in eqns for var in eqn.outvars}
    needs: dict[int, list[JaxprEqn]] = {}
    effect: list[JaxprEqn] = []
    for eqn in eqns:
        needs[id(eqn)] = [producers[var] for var in variables(eqn.invars) if var in producers]
        if eqn.effects:
            needs[id(eqn)] += effect
            effect = [eqn]

    def lag(earlier: JaxprEqn, later: JaxprEqn) -> int:
        return id(earlier) in on_host and id(later) not in on_host

    earliest: dict[int, int] = {}
    for eqn in eqns:
        earliest[id(eqn)] = max((earliest[id(need)] + lag(need, eqn) for need in needs[id(eqn)]), default=0)
    last = max(earliest.values(), default=0)
    last += any(earliest[place] == last for place in on_host)
    phase = {id(eqn): earliest[id(eqn)] if id(eqn) in on_host else last for eqn in eqns}
    for eqn in reversed(eqns):
        for need in needs[id(eqn)]:
            phase[id(need)] = min(phase[id(need)], phase[id(eqn)] - lag(need, eqn))
    found: list[tuple[list[JaxprEqn], list[JaxprEqn]]] = [([], []) for _ in range(last + 1)]
    for eqn in eqns:
        found[phase[id(eqn)]][id(eqn) in on_host].append(eqn)
    return found, results


def pair_buffers(outputs: list[Var], spare: list[Var], successors: dict[Var, Var]) -> dict[Var, Var]:
    """For some large outputs, a spare input whose buffer it takes: its own last value, or else the first that fits."""
    outputs, spare = ([var for var in group if size(var) >= LARGE // 16] for group in (outputs, spare))
    is_wanted = set(outputs)
    pairs = {successors[var]: var for var in spare if successors.get(var) in is_wanted}
    taken = set(pairs.values())
    free: dict[object, collections.deque[Var]] = collections.defaultdict(collections.deque)
    for var in spare:
        if var not in taken:
            free[_type(var)].append(var)
    return pairs | {var: free[_type(var)].popleft() for var in outputs if var not in pairs and free[_type(var)]}


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def size(atom: Atom) -> int:
    return byte_count(jaxprs.aval(atom))


def _type(var: Var) -> tuple[object, ...]:
    return jaxprs.aval(var).shape, jaxprs.aval(var).dtype


def _host_equations(eqns: Sequence[JaxprEqn]) -> set[int]:
    choices = [eqn for eqn in eqns if eqn.primitive.name == "select_n" and not jaxprs.aval(eqn.invars[0]).shape]
    chosen_bytes: collections.Counter[int] = collections.Counter()
    for eqn in choices:
        chosen_bytes[id(eqn.invars[0])] += size(eqn.outvars[0])
    large = [eqn for eqn in choices if chosen_bytes[id(eqn.invars[0])] >= LARGE]
    return set(map(id, [*large, *filter(holds_outlined, eqns)]))


def _without_identities(jaxpr: Jaxpr) -> tuple[list[JaxprEqn], list[Atom]]:
    """A segment would copy an array that it only hands on."""
    same: dict[Var, Atom] = {}
    kept = []

    def resolved(atoms: Sequence[Atom]) -> list[Atom]:
        return [same.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

    for eqn in jaxprs.live(jaxpr):
        if eqn.primitive.name == "stop_gradient":
            (same[eqn.outvars[0]],) = resolved(eqn.invars)
        else:
            kept.append(eqn.replace(invars=resolved(eqn.invars)))
    return kept, resolved(jaxpr.outvars)
