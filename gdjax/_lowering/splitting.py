"""Splitting a segment by its large arrays, as an optimizer's update splits by the leaves of the model.

Like layers then share one compilation. And XLA's scratch space is that of one leaf, which stays in the cache, where
for all leaves at once the system would map it anew at each step.
"""

import collections
from collections.abc import Iterator, Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from gdjax._lowering.outlining import Atom, size, variables
from gdjax._tracing import jaxprs

_LARGE_ARRAY = 2**18  # The work on so many bytes repays a call of its own.
_LARGE_SEGMENT = 2**24


def by_array(eqns: list[JaxprEqn]) -> list[list[JaxprEqn]]:
    """First all that leads to a small result, such as a global norm; then each group of large arrays."""
    if sum(size(var) for eqn in eqns for var in eqn.outvars if _is_large(var)) < _LARGE_SEGMENT:
        return [eqns]
    eqns = list(map(_in_two_stages, _inlined(eqns)))
    is_first, read_first = set[int](), set[Var]()
    for eqn in reversed(eqns):
        if eqn.effects or any(var in read_first or not _is_large(var) for var in eqn.outvars):
            is_first.add(id(eqn))
            read_first.update(variables(eqn.invars))
    rest = [eqn for eqn in eqns if id(eqn) not in is_first]
    return [part for part in ([eqn for eqn in eqns if id(eqn) in is_first], *_components(rest)) if part]


def _in_two_stages(eqn: JaxprEqn) -> JaxprEqn:
    """A sum over a whole large matrix, as that of the sums of its rows. Plain loops then round little."""
    if eqn.primitive.name != "reduce_sum" or jaxprs.aval(eqn.outvars[0]).ndim or size(eqn.invars[0]) < _LARGE_ARRAY:
        return eqn
    terms = jaxprs.aval(eqn.invars[0])
    (call,) = jax.make_jaxpr(_sum_of_rows)(jax.ShapeDtypeStruct(terms.shape, terms.dtype)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


@jax.jit
def _sum_of_rows(terms: jax.Array) -> jax.Array:
    rows = jax.lax.optimization_barrier(jax.lax.reduce_sum(terms, [terms.ndim - 1]))  # XLA would merge the two.
    return jax.lax.reduce_sum(rows, range(rows.ndim))


def _components(eqns: list[JaxprEqn]) -> list[list[JaxprEqn]]:
    """The groups of equations that use none of each other's results, by union-find."""
    parents, producers = list(range(len(eqns))), dict[Var, int]()

    def root(place: int) -> int:
        while parents[place] != place:
            parents[place] = parents[parents[place]]
            place = parents[place]
        return place

    for place, eqn in enumerate(eqns):
        for var in producers.keys() & variables(eqn.invars):
            parents[root(producers[var])] = place
        producers |= dict.fromkeys(eqn.outvars, place)
    groups = collections.defaultdict(list)
    for place, eqn in enumerate(eqns):
        groups[root(place)].append(eqn)
    return list(groups.values())


def _inlined(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
    """The equations, with the body of each call that has several results in its place."""
    for eqn in eqns:
        callee = jaxprs.callee(eqn)
        if callee is None or len(eqn.outvars) < 2 or jaxprs.unpack(callee)[1]:
            yield eqn
        else:
            yield from _inlined(list(_body_of(eqn, jaxprs.unpack(callee)[0])))


def _body_of(call: JaxprEqn, body: Jaxpr) -> Iterator[JaxprEqn]:
    names: dict[Var, Atom] = dict(zip(body.invars, call.invars, strict=True))
    results = {inner: outer for inner, outer in zip(body.outvars, call.outvars, strict=True) if isinstance(inner, Var)}

    def renamed(atom: Atom) -> Atom:
        return names[atom] if isinstance(atom, Var) else atom

    for eqn in jaxprs.live(body):
        outputs = [results[var] if var in results else Var(var.aval) for var in eqn.outvars]
        names |= zip(eqn.outvars, outputs, strict=True)
        yield eqn.replace(invars=list(map(renamed, eqn.invars)), outvars=outputs)
    for inner, outer in zip(body.outvars, call.outvars, strict=True):
        if renamed(inner) is not outer:  # It is an input, a literal, or returned twice.
            (identity,) = jax.make_jaxpr(jax.lax.stop_gradient)(0.0).eqns
            yield identity.replace(invars=[renamed(inner)], outvars=[outer])


def _is_large(var: Var) -> bool:
    return size(var) >= _LARGE_ARRAY
