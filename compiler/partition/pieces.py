"""One equation on a rank's pieces, whose factors are split alike in all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fjax.compiler import dtypes
from fjax.compiler.array import Array, scalar
from fjax.compiler.ir import ArrayType
from fjax.compiler.partition.factors import Choice, Rule
from fjax.compiler.partition.grid import Axes, Grid, Split
from fjax.compiler.partition.halos import with_halos
from fjax.compiler.partition.resharding import as_partial, nothing, own_start
from fjax.compiler.primitive import Primitive, replaced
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


def _indexed(
    primitive: Gather | Scatter, operands: Sequence[Array], rule: Rule, splits: Sequence[Split], grid: Grid
) -> Array:
    """A rank reads or writes the elements that it holds. For the others it reads nothing, and drops the write."""
    first, table = len(operands) - len(primitive.axes), rule.shapes[0]
    x, indices, sizes = operands[0], list(operands[first:]), list(primitive.sizes)
    if not any(splits[0][axis] for axis in primitive.axes):
        return primitive(*operands)
    points, is_gather = indices[0].shape, isinstance(primitive, Gather)
    window = list(replaced(x.shape, primitive.axes, sizes))
    conditions: list[Array] = []
    cut: list[int] = []  # The indexed axes on which a window may lie on other ranks.
    starts = Scatter("set", primitive.axes, primitive.sizes).clamped(table, indices)
    for n, axis in enumerate(primitive.axes):
        places = rule.factors[rule.along[0, axis][0]].places if splits[0][axis] else ()
        if tied := [own for array, own in places if array == first]:
            indices[n] = views.iota(points, tied[0], indices[n].dtype)
            continue
        if isinstance(primitive, Scatter) and not primitive.clamps:
            conditions.append(starts[n] == indices[n])
        indices[n] = starts[n]
        if places and sizes[n] == table[axis]:
            sizes[n] = window[axis] = x.shape[axis]
        elif places:
            cut.append(n)
    # Such windows become single elements, along new axes of the indices.
    spread = [n for n in cut if sizes[n] != 1]
    shape = (*points, *(sizes[n] for n in spread))
    stretched = lambda y: views.broadcast_to(views.reshape(y, (*points, *[1] * len(spread))), shape)
    indices, conditions = list(map(stretched, indices)), list(map(stretched, conditions))
    for n in cut:
        (extent,) = static([x.shape[primitive.axes[n]]])
        start = own_start(grid, splits[0][primitive.axes[n]], extent)
        indices[n] = elementwise.convert(indices[n], start.dtype) - start
        if n in spread:
            indices[n], sizes[n] = indices[n] + views.iota(shape, len(points) + spread.index(n), start.dtype), 1
        conditions += [indices[n] >= 0, indices[n] < extent]
    is_own = conditions[0] if conditions else None
    for condition in conditions[1:]:
        is_own = is_own & condition
    # Exchanging each new axis with the window's axis that it came from is its own inverse.
    pairs = [(len(points) + i, len(shape) + primitive.axes[n]) for i, n in enumerate(spread)]
    order = replaced(range(len(shape) + x.ndim), sum(pairs, ()), sum((pair[::-1] for pair in pairs), ()))
    local = replace(primitive, sizes=tuple(sizes))
    if is_gather:
        values = replace(local, unique=False)(x, *indices)
        if is_own is not None:
            is_own = views.broadcast_to(views.reshape(is_own, (*shape, *[1] * x.ndim)), values.shape)
            values = elementwise.select(is_own, values, nothing(x.dtype))
        return views.reshape(views.transpose(values, order), (*points, *window))
    assert isinstance(local, Scatter)
    values = views.transpose(views.reshape(operands[1], (*points, *[1] * len(spread), *window)), order)
    if is_own is not None:
        n = cut[0] if cut else 0
        index = elementwise.convert(indices[n], dtypes.INT32 if x.shape[primitive.axes[n]] < 2**31 else dtypes.INT64)
        indices[n] = elementwise.select(is_own, index, scalar(-1, index.dtype))
    return replace(local, clamps=is_own is None)(x, values, *indices)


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
            return [Piece(_indexed(primitive, operands, rule, splits, grid), split, reduced)]
        case Scatter(operation):
            if reduced and operation == "add":
                operands = [as_partial(widened(operands[0]), grid, reduced), widened(operands[1]), *operands[2:]]
            return [_combined(_indexed(primitive, operands, rule, splits, grid), split, operation, grid, reduced)]
    return list(map(Piece, local.bind(*operands), splits[count:]))
