"""The size of one lane's step, read off its jaxpr."""

from dataclasses import dataclass
from typing import Any

from jax.extend import core

from gdjax import jaxprs
from gdjax.engine import elementwise

_OPAQUE = {"while", "pure_callback", "io_callback"}


@dataclass(frozen=True)
class Profile:
    """One step of one lane."""

    work: int  # Arithmetic operations, roughly.
    footprint: int  # Bytes of all the values it computes.
    row_bytes: int  # Of a row of history; 0 with none.
    own_product: int  # Multiplications in the largest convolution, or product of two of a lane's own arrays.
    is_simple: bool  # Whether the elementwise rewrite covers it.
    has_loop: bool  # Whether it holds a loop of unknown length, so that `work` is only a floor.

    @classmethod
    def of(cls, program: Any, differs: list[bool], row_bytes: int) -> "Profile":
        """`differs` says which of the program's inputs differ by lane."""
        work, footprint = _measure(program.jaxpr)
        own = [var.aval for var, is_own in zip(program.jaxpr.invars, differs, strict=True) if is_own]
        return cls(
            work=work,
            footprint=footprint + sum(aval.size * aval.dtype.itemsize for aval in own),
            row_bytes=row_bytes,
            own_product=_largest_own_product(program, differs),
            is_simple=elementwise.covers(program.jaxpr),
            has_loop=any(eqn.primitive.name in _OPAQUE for eqn in jaxprs.equations(program.jaxpr)),
        )


def _measure(jaxpr: Any) -> tuple[int, int]:
    """The work and the footprint of a program."""
    work = footprint = 0
    for eqn in jaxprs.live(jaxpr):
        inner = [_measure(body) for body in core.jaxprs_in_params(eqn.params)]
        sizes = [getattr(var.aval, "size", 0) for var in eqn.outvars]
        if inner and eqn.primitive.name != "scatter-add":
            work += eqn.params.get("length", 1) * sum(cost for cost, _ in inner)
            footprint += sum(size for _, size in inner)
        elif eqn.primitive.name in ("dot_general", "conv_general_dilated"):
            work += jaxprs.multiplications(eqn)
        else:
            work += sum(sizes)
        if jaxprs.callee(eqn) is None:
            footprint += sum(
                size * var.aval.dtype.itemsize for size, var in zip(sizes, eqn.outvars, strict=True) if size
            )
    return work, footprint


def _largest_own_product(program: Any, differs: list[bool]) -> int:
    sizes = [0]

    def run(program: Any, inputs: list[bool]) -> list[bool]:
        jaxpr, consts = jaxprs.unpack(program)
        return jaxprs.interpret(jaxpr, [False] * len(consts), inputs, apply, lambda _: False)

    def apply(eqn: Any, inputs: list[bool]) -> list[bool]:
        if eqn.primitive.name == "conv_general_dilated" or (eqn.primitive.name == "dot_general" and all(inputs)):
            sizes.append(jaxprs.multiplications(eqn))
        callee = jaxprs.callee(eqn)
        return [any(inputs)] * len(eqn.outvars) if callee is None else run(callee, inputs)

    run(program, differs)
    return max(sizes)
