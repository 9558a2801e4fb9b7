"""Moves an array to a device."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fjax.compiler.array import Array, committed_place
from fjax.compiler.dims import Dim
from fjax.compiler.expr import Operand
from fjax.compiler.index import At, Expr
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitive import Flags, Operation, Tangent, Tangents, primitive
from fjax.compiler.transforms.forward import Dual


@primitive
class Transfer(Operation):
    """Commits its operand to a place, if it is run on its own. A compiled program runs in one place, and drops it."""

    place: Hashable
    origin: Hashable = None  # Where a cotangent goes back to, if the primal was committed.
    cost = 0

    def infer(self, x: ArrayType) -> ArrayType:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def jvp(self, result: Array, primals: Sequence[Array], tangents: Tangents) -> Tangent:
        primal = primals[0]
        while isinstance(primal, Dual):
            primal = primal.primal
        return None if tangents[0] is None else Transfer(self.place, committed_place(primal))(tangents[0])

    def transpose(self, cotangent: Array, operands: Sequence[Any]) -> Tangents:
        return [cotangent if self.origin is None else Transfer(self.origin, self.place)(cotangent)]

    def batch(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> Array:
        return self(operands[0])

    def expand(self, *operands: Array) -> Sequence[Array]:
        return operands

    def element(self, at: At, x: Operand) -> Expr:
        return x[at]
