"""Operations across the examples of a named axis. The `vmap` that names the axis turns them into plain ones.

Where the axis spans ranks, `partition.blocks` first takes out what passes between those.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.array import Array, as_array
from fjax.compiler.errors import UnboundAxisError
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitive import Communication, Flags, Interpreter, Tangents, primitive, shares_parameters
from fjax.compiler.primitives import elementwise, reductions, views
from fjax.compiler.primitives.indexing import Gather
from fjax.compiler.symbolic.dims import Dim, static
from fjax.compiler.tracing import state


def unbound(axis_name: Hashable) -> UnboundAxisError:
    return UnboundAxisError(
        f"no enclosing vmap, pmap or shard_map has an axis named {axis_name!r}.",
        f"Pass `axis_name={axis_name!r}` to one.",
    )


@shares_parameters
class Collective(Communication):
    """Every one with an operand is linear in it, unless it says otherwise."""

    axis_name: Hashable
    size: Dim

    def __call__(self, *operands: Array) -> Array:
        return self.bind(*operands)[0]

    def named_axes(self) -> frozenset[Hashable]:
        return frozenset([self.axis_name])

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return types

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        raise unbound(self.axis_name)

    def expand(self, *operands: Array) -> Sequence[Array]:
        raise unbound(self.axis_name)

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        (x,) = operands
        if state.batched_axis != self.axis_name:
            return [self.beside(x)], mapped
        if isinstance(size, int) and size != self.size:  # It is in a rule that runs after the messages were made.
            raise unbound(self.axis_name)
        result, is_mapped = self.across(views.with_batch_axis(x, mapped[0], size))
        return [result], (is_mapped,)

    def beside(self, x: Array) -> Array:
        """The result when some other axis is mapped, which stays first."""
        return self(x)

    across: ClassVar[Callable[..., tuple[Array, bool]]]  # From all examples' operands, the result, and if it is mapped.


@primitive
class AxisIndex(Collective):
    """Each example's position along the axis."""

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return [ArrayType((), dtypes.INT32)]

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        return [views.iota((size,), 0)], (True,)

    def across(self) -> tuple[Array, bool]:
        return views.iota((self.size,), 0), True


@primitive
class AllReduce(Collective):
    """The "add", "max" or "min" over all examples, which each of them receives."""

    operation: str = "add"

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        if self.operation == "add":
            return super().push_forward(primals, tangents)
        assert tangents[0] is not None
        result, total = self(*primals), replace(self, operation="add")
        is_chosen = elementwise.convert(primals[0] == result, result.dtype)  # Those that tie share alike.
        return [result], [total(tangents[0] * is_chosen) / total(is_chosen)]

    def across(self, x: Array) -> tuple[Array, bool]:
        return reductions.reduce(self.operation, x, [0]), False


@primitive
class AllGather(Collective):
    """The values of all examples along a new first axis, which each of them receives."""

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return [types[0].with_shape((self.size, *types[0].shape))]

    def transpose(self, cotangent: Array) -> Array:
        return SumScatter(self.axis_name, self.size)(cotangent)

    def beside(self, x: Array) -> Array:
        return views.move_axis(self(x), 1, 0)

    def across(self, x: Array) -> tuple[Array, bool]:
        return x, False


@primitive
class SumScatter(Collective):
    """Reduce-scatter: the sum over all examples, of which example `i` receives row `i`."""

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return [types[0].with_shape(types[0].shape[1:])]

    def transpose(self, cotangent: Array) -> Array:
        return AllGather(self.axis_name, self.size)(cotangent)

    def beside(self, x: Array) -> Array:
        return self(views.move_axis(x, 0, 1))

    def across(self, x: Array) -> tuple[Array, bool]:
        return reductions.reduce("add", x, [0]), True


@primitive
class AllToAll(Collective):
    """Row `i` of the operand goes to example `i`, and row `i` of the result comes from it."""

    def beside(self, x: Array) -> Array:
        return views.move_axis(self(views.move_axis(x, 0, 1)), 1, 0)

    def across(self, x: Array) -> tuple[Array, bool]:
        return views.move_axis(x, 1, 0), True


@primitive
class Permute(Collective):
    """Sends values along (source, destination) pairs of positions. An example that is sent nothing gets zeros."""

    pairs: tuple[tuple[int, int], ...]

    def transpose(self, cotangent: Array) -> Array:
        return replace(self, pairs=tuple(sorted((to, source) for source, to in self.pairs)))(cotangent)

    def across(self, x: Array) -> tuple[Array, bool]:
        (size,), sources = static(x.shape[:1]), {to: source for source, to in self.pairs}
        if len(sources) < size:
            x = views.Concatenate(0)(x, views.zeros(x.type.with_shape((1, *x.shape[1:]))))
        return rows_at(x, as_array(np.array([sources.get(to, size) for to in range(size)], np.int32))), True


def rows_at(x: Array, index: Array) -> Array:
    """`x[index]`, for positions that are in bounds."""
    return views.reshape(Gather((0,), (1,))(x, index), (*index.shape, *x.shape[1:]))
