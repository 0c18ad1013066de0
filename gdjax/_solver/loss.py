"""The user's function on one batch, as a program."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self, cast

from jax import Array

from gdjax._tracing.program import Program
from gdjax._tracing.trees import Leaves, node, static
from gdjax._tracing.types import ArrayTree

Value = tuple[Array, tuple[Leaves, Leaves]]  # The loss, the leaves of `aux`, and the next model state.


@node
class Loss:
    """`(params, model_state, draws) -> (value, grad)`, where `draws` has a batch or a key for each stream.

    Tracing a gradient costs several times as much as tracing the function. So the gradient is "derived" when it is
    needed, and is "traced" with the function only where the function's own equations do not determine it.
    """

    program: Program[Value] | Program[tuple[Value, Leaves]]
    gradient: Literal["derived", "traced", "none"] = static()  # Metrics have none.

    def __call__(self, params: Leaves, model_state: Leaves, draws: Sequence[ArrayTree]) -> tuple[Value, Leaves]:
        if self.gradient == "none":
            return cast(Value, self.program(params, model_state, draws)), []
        both = self.program if self.gradient == "traced" else self.program.value_and_grad
        return cast(tuple[Value, Leaves], both(params, model_state, draws))

    @property
    def outputs(self) -> Value:
        return cast(Value, self.program.outputs[0] if self.gradient == "traced" else self.program.outputs)

    def with_args(self, args: Leaves) -> Self:
        """The same function of other arrays in `args`. Its traces for batches of other shapes share one copy."""
        return replace(self, program=replace(self.program, bound=args))
