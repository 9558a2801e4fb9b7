"""One equation on a rank's pieces, whose factors are split alike in all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.ir import ArrayType
from fjax.compiler.partition.crossing import (
    across,
    first_sorted,
    identity,
    slice_term,
    update_runs,
    widened,
    without_padding,
)
from fjax.compiler.partition.factors import Choice, Rule
from fjax.compiler.partition.grid import Axes, Grid, Split
from fjax.compiler.partition.halos import with_halos
from fjax.compiler.partition.resharding import as_partial, own_start
from fjax.compiler.partition.shifting import Line
from fjax.compiler.partition.windows import gather_own, scatter_own
from fjax.compiler.primitive import Primitive, replaced
from fjax.compiler.primitives import elementwise, ranks, reductions, views
from fjax.compiler.primitives.contractions import Bilinear, Convolve
from fjax.compiler.primitives.indexing import Gather, Scatter
from fjax.compiler.primitives.ordering import Sort
from fjax.compiler.primitives.transfer import Transfer
from fjax.compiler.primitives.windows import Fold
from fjax.compiler.symbolic.dims import Shape, static


class Piece(NamedTuple):
    """What a rank holds of an array. If it is a `partial` sum, it is one term along those axes, in 32 bits or more."""

    array: Array
    split: Split
    partial: Axes = ()
    is_picked: bool = False  # Whether one of the terms is the element itself, as in a gather, so that the sum is exact.


def _combined(x: Array, split: Split, operation: str, grid: Grid, axes: Axes) -> Piece:
    """From each rank's term along the axes. A sum waits, since what follows may make it cheaper."""
    if not axes or operation == "add":
        return Piece(x, split, axes)
    if operation == "mul":
        return Piece(reductions.reduce("mul", ranks.gather(x, grid.rank_count, grid.groups(axes)), [0]), split)
    return Piece(ranks.reduce(operation, x, grid.rank_count, grid.groups(axes)), split)


def _reshaped(x: Array, rule: Rule, chosen: Choice, shape: Shape, grid: Grid) -> Array:
    """If a factor has padding, the pieces of an axis that it is only part of end elsewhere than its own."""
    ends, padded = [], shape
    for factor, axes in zip(rule.factors, chosen):
        if factor.size % grid.size(axes):
            (_, old), (_, new) = factor.places
            before, after = static([rule.shapes[0][old], rule.shapes[1][new]])
            rows = -(-factor.size // grid.size(axes))
            x = Line(old, grid, axes).recut(x, rows * before // factor.size, before)
            padded = replaced(padded, [new], [rows * after // factor.size])
            ends.append((Line(new, grid, axes), after))
    x = views.Reshape(padded)(x)
    for line, length in ends:
        x = line.recut(x, static([shape[line.axis]])[0], length)
    return x


def on_pieces(primitive: Primitive, operands: Sequence[Array], rule: Rule, chosen: Choice, grid: Grid) -> list[Piece]:
    """The pieces of the results."""
    splits, count = rule.splits(chosen, grid), len(operands)
    split, shape = splits[count], grid.piece_shape(rule.shapes[count], splits[count])
    cut = [(factor, axes) for factor, axes in zip(rule.factors, chosen) if axes]
    summed = [(factor, axes) for factor, axes in cut if all(array < count for array, _ in factor.places)]
    reduced = tuple(name for _, axes in summed for name in axes)
    padded = [(factor, axes) for factor, axes in summed if factor.size % grid.size(axes)]
    crossed = [Line(factor.places[-1][1], grid, axes) for factor, axes in cut if factor.crosses]

    def masked(array: int, x: Array, operation: str = "add") -> Array:
        """An operand whose padding changes no reduction."""
        for factor, axes in padded:
            line = Line(dict(factor.places)[array], grid, axes)
            x = without_padding(x, line, factor.size, identity(operation, x.dtype))
        return x

    local: Any = primitive
    match primitive:
        case Transfer():
            return [Piece(operands[0], split)]
        case views.Slice(starts, sizes, steps):
            x = operands[0]
            for factor, axes in summed:
                axis = factor.places[0][1]
                first, size = static([starts[axis], sizes[axis]])
                x = slice_term(x, Line(axis, grid, axes), first, size, steps[axis])
                starts, steps = replaced(starts, [axis], [0]), replaced(steps, [axis], [1])
            x = across(views.Slice(starts, sizes, steps), [x], rule.shapes, crossed, shape)
            return [Piece(x, split, reduced, bool(reduced))]
        case Scatter() if crossed:
            return [Piece(update_runs(primitive, operands, rule, crossed, split), split)]
        case _ if crossed:
            return [Piece(across(primitive, operands, rule.shapes, crossed, shape), split)]
        case Sort() if reduced:
            return [Piece(first_sorted(primitive, operands, Line(len(shape) - 1, grid, reduced)), split)]
        case views.Reshape():
            return [Piece(_reshaped(operands[0], rule, chosen, shape, grid), split)]
        case views.Broadcast() | Fold():
            local = replace(primitive, shape=shape)
        case views.Uninitialized(type):
            local = views.Uninitialized(ArrayType(shape, type.dtype, type.weak))
        case views.Iota(_, dtype) if split[0]:
            start = own_start(grid, split[0], *static(shape))
            return [Piece(elementwise.convert(views.Iota(shape[0], start.dtype)() + start, dtype), split)]
        case reductions.Reduce(operation) if reduced:
            x = widened(operands[0]) if operation in ("add", "mul") else operands[0]
            return [_combined(primitive(masked(0, x, operation)), split, operation, grid, reduced)]
        case Bilinear():
            if isinstance(primitive, Convolve):
                local, operands = with_halos(primitive, operands, shape, splits[0], grid)
            dtype = primitive.accumulator or operands[0].dtype
            if reduced and dtype in (dtypes.FLOAT16, dtypes.BFLOAT16):
                local = local.with_types(dtypes.FLOAT32, primitive.precision)
                operands = [elementwise.convert(x, dtype) for x in operands]
            return [Piece(local(*map(masked, (0, 1), operands)), split, reduced)]
        case Gather():
            return [Piece(gather_own(primitive, operands, rule, splits[0], grid), split, reduced, bool(reduced))]
        case Scatter(operation):
            if padded:  # Its indices may be any, and so may repeat.
                primitive = replace(primitive, unique=False)
                operands = replaced(operands, [1], [masked(1, operands[1], operation)])
            if reduced and operation == "add":
                operands = [as_partial(widened(operands[0]), grid, reduced), widened(operands[1]), *operands[2:]]
            return [_combined(scatter_own(primitive, operands, rule, splits[0], grid), split, operation, grid, reduced)]
    return list(map(Piece, local.bind(*operands), splits[count:]))
