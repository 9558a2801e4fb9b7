"""Moves an array to a device."""

from collections.abc import Sequence
from typing import Any

from fjax.compiler.array import Array, committed_place
from fjax.compiler.primitive import Flags, Identity, Tangent, Tangents, primitive
from fjax.compiler.symbolic.dims import Dim
from fjax.compiler.transforms.forward import Dual


@primitive
class Transfer(Identity):
    """Commits its operand to a place, if it is run on its own. A compiled program runs in one place, and drops it."""

    place: Any
    origin: Any = None  # Where a cotangent goes back to, if the primal was committed.
    cost = 0

    def jvp(self, result: Array, primals: Sequence[Array], tangents: Tangents) -> Tangent:
        primal = primals[0]
        while isinstance(primal, Dual):
            primal = primal.primal
        return None if tangents[0] is None else Transfer(self.place, committed_place(primal))(tangents[0])

    def batch(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> Array:
        return Transfer(self.place.stacked(), self.origin and self.origin.stacked())(*operands)

    def transpose(self, cotangent: Array, operands: Sequence[Any]) -> Tangents:
        if self.origin is not None:
            return [Transfer(self.origin, self.place)(cotangent)]
        return [self(cotangent) if hasattr(self.place.sharding, "mesh") else cotangent]  # It is split as its primal.
