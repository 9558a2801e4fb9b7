"""Operations across the examples of a named axis. The `vmap` that names the axis turns them into plain ones."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.dims import Dim
from fjax.compiler.errors import UnboundAxisError
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitive import Flags, Interpreter, Primitive, Tangents, Unknown, primitive
from fjax.compiler.primitives import elementwise, reductions, views
from fjax.compiler.primitives.indexing import Gather
from fjax.compiler.tracing import state


def unbound(axis_name: Hashable) -> UnboundAxisError:
    return UnboundAxisError(
        f"no enclosing vmap or pmap has an axis named {axis_name!r}.", f"Pass `axis_name={axis_name!r}` to one."
    )


class Collective(Primitive):
    """Every one with an operand is linear in it."""

    axis_name: Hashable
    size: Dim

    def __call__(self, *operands: Array) -> Array:
        return self.bind(*operands)[0]

    def named_axes(self) -> frozenset[Hashable]:
        return frozenset([self.axis_name])

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        raise unbound(self.axis_name)

    def expand(self, *operands: Array) -> Sequence[Array]:
        raise unbound(self.axis_name)

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        assert tangents[0] is not None
        return self.bind(*primals), self.bind(tangents[0])


@primitive
class AxisIndex(Collective):
    """Each example's position along the axis."""

    axis_name: Hashable
    size: Dim

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return [ArrayType((), dtypes.INT32)]

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        return [views.iota((size,), 0)], (True,)


@primitive
class AllSum(Collective):
    """The sum over all examples, which each of them receives."""

    axis_name: Hashable
    size: Dim

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return types

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        assert cotangents[0] is not None
        return self.bind(cotangents[0])

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        (x,) = operands
        if state.batched_axis != self.axis_name:
            return self.bind(x), mapped
        if mapped[0]:
            return [reductions.reduce("add", x, [0])], (False,)
        return [elementwise.mul(x, elementwise.convert(views.DimValue(size, dtypes.INT32)(), x.dtype, True))], mapped


@primitive
class AllGather(Collective):
    """The values of all examples along a new first axis, which each of them receives."""

    axis_name: Hashable
    size: Dim

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return [types[0].with_shape((self.size, *types[0].shape))]

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        assert cotangents[0] is not None
        return [rows_at(AllSum(self.axis_name, self.size)(cotangents[0]), AxisIndex(self.axis_name, self.size)())]

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        if state.batched_axis != self.axis_name:
            return [views.move_axis(self(*operands), 1, 0)], mapped
        return [views.with_batch_axis(operands[0], mapped[0], size)], (False,)


def rows_at(x: Array, index: Array) -> Array:
    """`x[index]`, for positions that are in bounds."""
    return views.reshape(Gather((0,), (1,))(x, index), (*index.shape, *x.shape[1:]))
