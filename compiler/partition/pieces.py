"""One equation on a rank's pieces, whose factors are split alike in all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.ir import ArrayType
from fjax.compiler.partition.factors import Choice, Rule
from fjax.compiler.partition.grid import Axes, Grid, Split
from fjax.compiler.partition.halos import with_halos
from fjax.compiler.partition.resharding import as_partial, own_start
from fjax.compiler.partition.windows import gather_own, scatter_own
from fjax.compiler.primitive import Primitive
from fjax.compiler.primitives import elementwise, ranks, reductions, views
from fjax.compiler.primitives.contractions import Bilinear, Convolve
from fjax.compiler.primitives.indexing import Gather, Scatter
from fjax.compiler.primitives.transfer import Transfer
from fjax.compiler.primitives.windows import Fold
from fjax.compiler.symbolic.dims import static


class Piece(NamedTuple):
    """What a rank holds of an array. If it is a `partial` sum, it is one term along those axes, in 32 bits or more."""

    array: Array
    split: Split
    partial: Axes = ()


def widened(x: Array) -> Array:
    """Sums of 16-bit floats are made in float32, and rounded once."""
    return elementwise.convert(x, dtypes.FLOAT32) if x.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else x


def _combined(x: Array, split: Split, operation: str, grid: Grid, axes: Axes) -> Piece:
    """From each rank's term along the axes. A sum waits, since what follows may make it cheaper."""
    if not axes or operation == "add":
        return Piece(x, split, axes)
    if operation == "mul":
        return Piece(reductions.reduce("mul", ranks.gather(x, grid.rank_count, grid.groups(axes)), [0]), split)
    return Piece(ranks.reduce(operation, x, grid.rank_count, grid.groups(axes)), split)


def on_pieces(primitive: Primitive, operands: Sequence[Array], rule: Rule, chosen: Choice, grid: Grid) -> list[Piece]:
    """The pieces of the results."""
    splits, count = rule.splits(chosen, grid), len(operands)
    split, shape = splits[count], grid.piece_shape(rule.shapes[count], splits[count])
    is_reduced = lambda factor: all(array < count for array, _ in factor.places)
    reduced = tuple(name for factor, axes in zip(rule.factors, chosen) if is_reduced(factor) for name in axes)
    local: Any = primitive
    match primitive:
        case Transfer():
            return [Piece(operands[0], split)]
        case views.Broadcast() | views.Reshape() | Fold():
            local = replace(primitive, shape=shape)
        case views.Slice():
            local = replace(primitive, sizes=shape)
        case views.Uninitialized(type):
            local = views.Uninitialized(ArrayType(shape, type.dtype, type.weak))
        case views.Iota(_, dtype) if split[0]:
            start = own_start(grid, split[0], *static(shape))
            return [Piece(elementwise.convert(views.Iota(shape[0], start.dtype)() + start, dtype), split)]
        case reductions.Reduce(operation) if reduced:
            x = widened(operands[0]) if operation in ("add", "mul") else operands[0]
            return [_combined(primitive(x), split, operation, grid, reduced)]
        case Bilinear():
            if isinstance(primitive, Convolve):
                local, operands = with_halos(primitive, operands, shape, splits[0], grid)
            dtype = primitive.accumulator or operands[0].dtype
            if reduced and dtype in (dtypes.FLOAT16, dtypes.BFLOAT16):
                local = local.with_types(dtypes.FLOAT32, primitive.precision)
                operands = [elementwise.convert(x, dtype) for x in operands]
            return [Piece(local(*operands), split, reduced)]
        case Gather():
            return [Piece(gather_own(primitive, operands, rule, splits[0], grid), split, reduced)]
        case Scatter(operation):
            if reduced and operation == "add":
                operands = [as_partial(widened(operands[0]), grid, reduced), widened(operands[1]), *operands[2:]]
            return [_combined(scatter_own(primitive, operands, rule, splits[0], grid), split, operation, grid, reduced)]
    return list(map(Piece, local.bind(*operands), splits[count:]))
