"""A scatter of one element into each row, such as the gradient of a label's score, becomes a one-hot comparison.

That fuses with what makes the array and with what reads it, where a scatter needs all of it in memory in between.
The sum of such a row is its one element.
An array that is in memory anyway keeps its scatter, which needs no care for collisions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete, scalar
from fjax.compiler.ir import Program, all_equations
from fjax.compiler.passes.gpu.remembering import Remembering
from fjax.compiler.primitive import Primitive, replaced, without
from fjax.compiler.primitives import views
from fjax.compiler.primitives.elementwise import Add, And, Elementwise, Eq, Le, Lt, Max, Min, Mul, Neg, Select
from fjax.compiler.primitives.indexing import Indexed, Scatter
from fjax.compiler.primitives.reductions import Reduce
from fjax.compiler.symbolic.dims import Shape, estimate
from fjax.compiler.tracing import retrace

_COMBINERS: dict[str, Elementwise] = {"add": Add(), "mul": Mul(), "max": Max(), "min": Min()}


class _OneHot(Remembering):
    def __init__(self) -> None:
        super().__init__()
        self._row_sums: dict[int, tuple[Array, Reduce, Array]] = {}  # Of one-hot arrays, by their ids.

    def process(self, primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
        if isinstance(primitive, Scatter) and (rows := self._row_axes(primitive, operands[0], operands[2:])):
            if (result := self._compared(primitive, rows, *operands)) is not None:
                return [result]
            primitive = replace(primitive, unique=True)
        if isinstance(primitive, Select) and self._wraps_position(*operands):
            return [operands[2]]
        _, total, sums = self._row_sums.get(id(operands[0]) if operands else 0, (None, None, None))
        if sums is not None and primitive == total:
            return [sums]
        results = self.remember(primitive.map_programs(compare_instead_of_scattering), operands)
        if total and sums is not None and isinstance(primitive, Neg):
            self._row_sums[id(results[0])] = results[0], total, primitive(sums)
        return results

    def _wraps_position(self, is_negative: Array, _: Array, index: Array) -> bool:
        """Whether it wraps the negative ones among indices that have none, as in `x[arange(n), i]`."""
        test, operands = self.maker(is_negative)
        if not isinstance(test, Lt) or operands[0] is not index or self.counted_axis(index) is None:
            return False
        return isinstance(zero := operands[1], Concrete) and not zero.shape and zero.known_value() == 0

    def _row_axes(self, scatter: Scatter, x: Array, indices: Sequence[Array]) -> dict[int, int] | None:
        """If each window lands in a row of its own: for the axes of x that say which, the axis of the indices."""
        points, found = indices[0].shape, dict[int, int]()
        for axis, size, index in zip(scatter.axes, scatter.sizes, indices):
            along = self.counted_axis(index)
            if along is not None and along not in found.values() and size == 1 and points[along] == x.shape[axis]:
                found[axis] = along
        return found if all(extent == 1 or axis in found.values() for axis, extent in enumerate(points)) else None

    def _compared(
        self, scatter: Scatter, rows: dict[int, int], x: Array, values: Array, *indices: Array
    ) -> Array | None:
        points = indices[0].shape
        is_computed = isinstance(self.maker(x)[0], views.Broadcast | Elementwise)  # Or else it changes in place.
        if not is_computed or set(scatter.sizes) != {1} or dtypes.kind(x.dtype) not in "iuf" or 0 in x.shape:
            return None
        if len(rows) == len(indices) or any(index.dtype.itemsize < 4 for index in indices):
            return None
        if any(estimate(x.shape[axis]) >= 2**31 for axis in scatter.axes):
            return None
        starts = scatter.clamped(x.shape, indices) if scatter.clamps else indices
        chosen = [(axis, start) for axis, start in zip(scatter.axes, starts) if axis not in rows]
        sources = [rows.get(axis, len(points) + axis) for axis in range(x.ndim)]

        def spread(each: Array, shape: Shape = x.shape) -> Array:
            moved = views.transpose(each, [*sources, *without(range(each.ndim), sources)])
            return views.broadcast_to(views.reshape(moved, moved.shape[: x.ndim]), shape)

        padded = lambda index: views.reshape(index, (*points, *[1] * x.ndim))
        hits = (Eq()(spread(padded(index)), views.iota(x.shape, axis, index.dtype)) for axis, index in chosen)
        new = spread(values) if scatter.operation == "set" else _COMBINERS[scatter.operation](x, spread(values))
        result = Select()(reduce(And(), hits), new, x)
        if len(chosen) == 1 and scatter.operation in ("set", "add") and self._is_zero(x):
            ((axis, index),), zero = chosen, scalar(0, x.dtype)
            at = spread(padded(index), column := replaced(x.shape, [axis], [1]))
            is_inside = And()(Le()(scalar(0, at.dtype), at), Lt()(at, views.DimValue(x.shape[axis], at.dtype)()))
            sums = Select()(is_inside, spread(values, column), zero)
            self._row_sums[id(result)] = result, Reduce("add", (axis,)), views.reshape(sums, without(column, [axis]))
        return result

    def _is_zero(self, x: Array) -> bool:
        primitive, operands = self.maker(x)
        small = operands[0] if isinstance(primitive, views.Broadcast) else x
        return isinstance(small, Concrete) and not small.shape and small.known_value() == 0


def compare_instead_of_scattering(program: Program) -> Program:
    is_indexed = any(isinstance(equation.primitive, Indexed) for equation in all_equations(program))
    return retrace(program, _OneHot()) if is_indexed else program
