"""A trace for passes that look back at how their operands were made."""

from __future__ import annotations

from collections.abc import Sequence

from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.primitive import Primitive
from fjax.compiler.primitives import views
from fjax.compiler.symbolic.dims import estimate
from fjax.compiler.tracing import ProgramTrace


class Remembering(ProgramTrace):
    def __init__(self) -> None:
        super().__init__("the optimiser")
        self._made: dict[int, tuple[Array, Primitive, Sequence[Array]]] = {}  # By the id of the result.

    def remember(self, primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
        results = self.record(primitive, operands)
        self._made |= {id(result): (result, primitive, operands) for result in results}
        return results

    def maker(self, x: Array) -> tuple[Primitive | None, Sequence[Array]]:
        return self._made[id(x)][1:] if id(x) in self._made else (None, ())

    def counted_axis(self, x: Array) -> int | None:
        """The axis along which an array holds each element's position, if that is all it holds."""
        primitive, operands = self.maker(x)
        if isinstance(primitive, views.Iota):
            return 0 if x.dtype.itemsize >= 4 and dtypes.kind(x.dtype) in "iu" and estimate(x.size) < 2**31 else None
        if not isinstance(primitive, views.Broadcast | views.Reshape | views.Transpose):
            return None
        if (axis := self.counted_axis(small := operands[0])) is None or small.shape[axis] == 1:
            return None
        if isinstance(primitive, views.Broadcast):
            return axis + x.ndim - small.ndim
        if isinstance(primitive, views.Transpose):
            return primitive.order.index(axis)
        old, new = ([n for n, extent in enumerate(each.shape) if extent != 1] for each in (small, x))
        return new[old.index(axis)] if [small.shape[n] for n in old] == [x.shape[n] for n in new] else None
