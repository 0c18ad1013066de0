"""The threads of one call: those that run its stages, and those that compile them."""

import collections
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import jax

from gdjax._engine import limits
from gdjax._engine.batch import Batch
from gdjax._engine.group import Group
from gdjax._lowering.tiling import Stage

T = TypeVar("T")


class Workers:
    def __init__(self, count: int) -> None:
        self._count = count
        self._pool = ThreadPoolExecutor(count, "gdjax")
        self._compilers = ThreadPoolExecutor(limits.cores(), "gdjax")

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._compilers.shutdown()  # Later calls wait for these compilations too, so none is cancelled.

    def compile_ahead(self, group: Group, stages: Sequence[Stage]) -> None:
        group.start(stages, group.batches, self._compilers)

    def run(
        self, group: Group, stage: Stage, work: Callable[[Batch], T], is_due: Callable[[Batch], bool] = lambda _: True
    ) -> list[T]:
        """Do `work` on the group's due batches. If the device's memory runs out, try narrower batches."""
        while True:
            due = list(filter(is_due, group.batches))
            try:
                group.compile(stage, due, self._compilers)
                return self._in_threads(work, due)
            except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises the first only on a first call.
                if "RESOURCE_EXHAUSTED" not in str(error) or not group.narrow():
                    raise

    def _in_threads(self, work: Callable[[Batch], T], batches: list[Batch]) -> list[T]:
        """Each worker takes the next batch that is free. This thread is one of them, which saves waking another."""
        queue = iter(batches)

        def drain() -> list[T]:
            return [work(batch) for batch in queue]

        helpers = [self._pool.submit(drain) for _ in range(min(self._count, len(batches)) - 1)]
        try:
            results = drain()
        finally:
            collections.deque(queue, 0)  # After an error, the helpers take no further batch.
            wait(helpers)
        return results + [result for helper in helpers for result in helper.result()]
