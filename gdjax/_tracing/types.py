"""chex's types. They are needed only by a type checker, and importing chex takes a tenth of a second."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chex import Array as AnyArray
    from chex import ArrayTree, Numeric
else:
    AnyArray = ArrayTree = Numeric = object

__all__ = ["AnyArray", "ArrayTree", "Numeric"]
