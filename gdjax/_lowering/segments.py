"""Straight runs of equations, each compiled by itself. Equal ones share a compilation, whatever stage they are from."""

import collections
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

import jax
from jax import Array, ShapeDtypeStruct
from jax.extend.core import Jaxpr, JaxprEqn, Var

from gdjax._lowering.xla_options import Options, compile_with
from gdjax._tracing import jaxprs
from gdjax._tracing.trees import Leaves

_CACHED = 512
_REMEMBERED_CALLS = 8

_lock = threading.Lock()
_compiled: collections.OrderedDict[Hashable, Future[jax.stages.Compiled]] = collections.OrderedDict()


class Target(NamedTuple):
    device: jax.Device
    options: Callable[[Jaxpr, bool], Options]  # For a program, and whether it is an outlined call.
    donates: bool
    interpreted_work: int  # A segment that computes no more numbers than this is left to NumPy.


class Segment:
    """The first `donated` inputs give their buffers to the outputs at the same places."""

    def __init__(
        self,
        eqns: list[JaxprEqn],
        inputs: list[Var],
        outputs: list[Var],
        donated: int,
        target: Target,
        is_outlined: bool = False,
    ) -> None:
        self.inputs, self.donated, self.is_outlined, self._target = inputs, donated, is_outlined, target
        self._jaxpr = jaxprs.of_equations(eqns, inputs, outputs)
        self._program: Future[jax.stages.Compiled] | None = None

    def __call__(self, operands: Leaves) -> Leaves:
        return self.start(None).result()(*operands)

    def start(self, pool: Executor | None) -> Future[jax.stages.Compiled]:
        """Lower it here. It is compiled in the `pool`, or without one here too."""
        if self._program is not None:
            return self._program
        device, options = self._target.device, self._target.options(self._jaxpr, self.is_outlined)
        key = jaxprs.fingerprint(self._jaxpr), self.donated, device, tuple(options.items()), jax.enable_x64.value
        with _lock:
            is_new = key not in _compiled
            self._program = future = _compiled.setdefault(key, Future())
            _compiled.move_to_end(key)
            if len(_compiled) > _CACHED:
                _compiled.popitem(last=False)
        if is_new:
            self._compile(future, key, options, pool)
        return future

    def _compile(
        self, future: Future[jax.stages.Compiled], key: Hashable, options: Options, pool: Executor | None
    ) -> None:
        def settle(work: Callable[[], jax.stages.Compiled | None]) -> None:
            """Other threads wait for the future, so it must get any failure, and a later call must try anew."""
            try:
                if (program := work()) is not None:
                    future.set_result(program)
            except BaseException as error:
                self._program = None
                _compiled.pop(key, None)
                future.set_exception(error)
                raise

        def lower() -> jax.stages.Compiled | None:
            lowered = self._traced().lower()
            if pool is None:
                return compile_with(lowered, options)
            pool.submit(settle, lambda: compile_with(lowered, options))
            return None

        settle(lower)

    def _traced(self) -> jax.stages.Traced:
        def segment(*operands: Array) -> Leaves:
            return jaxprs.interpret(self._jaxpr, [], operands, jaxprs.bind)

        place = jax.sharding.make_single_device_sharding(self._target.device)
        program = jax.jit(segment, in_shardings=place, out_shardings=place, donate_argnums=range(self.donated))
        avals = map(jaxprs.aval, self.inputs)
        return program.trace(*(ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals))


class Remembering:
    """A pure function that knows its last few operands again. All runs' metrics at one start then cost one call."""

    def __init__(self) -> None:
        self._calls: collections.OrderedDict[tuple[int, ...], tuple[list[weakref.ref[Array]], Leaves]]
        self._calls, self._lock = collections.OrderedDict(), threading.Lock()

    def __call__(self, segment: Segment, operands: Sequence[Array]) -> Leaves:
        if not all(isinstance(operand, Array) for operand in operands):  # A NumPy array may have been edited.
            return segment(list(operands))
        key = id(segment.start(None)), *map(id, operands)
        references, results = self._calls.get(key, (None, []))
        if references is None or any(reference() is None for reference in references):
            references, results = list(map(weakref.ref, operands)), segment(list(operands))
        with self._lock:
            self._calls[key] = references, results
            self._calls.move_to_end(key)
            if len(self._calls) > _REMEMBERED_CALLS:
                self._calls.popitem(last=False)
        return results
