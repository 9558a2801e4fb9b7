"""Gathers and scatters on a piece of a table. A rank reads or writes the elements that it holds, and no others."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import and_
from typing import NamedTuple

from fjax.compiler import dtypes
from fjax.compiler.array import Array, scalar
from fjax.compiler.partition.factors import Rule
from fjax.compiler.partition.grid import Grid, Split
from fjax.compiler.partition.resharding import nothing, own_start
from fjax.compiler.primitive import replaced
from fjax.compiler.primitives import elementwise, views
from fjax.compiler.primitives.indexing import Gather, Scatter
from fjax.compiler.symbolic.dims import Dim, Shape, static


class _Windows(NamedTuple):
    """Where windows lie in a piece. One that may span ranks becomes single elements, along a new axis of indices."""

    indices: list[Array]
    sizes: Shape
    is_own: Array | None  # Which of them to apply, unless all.
    shape: Shape  # Of one of the original windows, within the piece.
    order: tuple[int, ...]  # Exchanges each new axis with the window's axis that it came from, and so undoes itself.


def _locate(
    primitive: Gather | Scatter, x: Array, given: Sequence[Array], rule: Rule, split: Split, grid: Grid
) -> _Windows:
    table, points, axes = rule.shapes[0], given[0].shape, primitive.axes
    first = len(rule.shapes) - 1 - len(given)  # The first index, among the rule's arrays.
    indices, sizes = Scatter("set", axes, primitive.sizes).clamped(table, given), list[Dim](primitive.sizes)
    conditions, cut = list[Array](), list[int]()  # `cut` are the indices whose windows may lie on other ranks.
    for n, axis in enumerate(axes):
        places = rule.factors[rule.along[0, axis][0]].places if split[axis] else ()
        if tied := [own for array, own in places if array == first]:
            indices[n] = views.iota(points, tied[0], indices[n].dtype)
            continue
        if isinstance(primitive, Scatter) and not primitive.clamps:
            conditions.append(indices[n] == given[n])
        if places and sizes[n] == table[axis]:
            sizes[n] = x.shape[axis]
        elif places:
            cut.append(n)
    window, spread = replaced(x.shape, axes, sizes), [n for n in cut if sizes[n] != 1]
    shape = (*points, *(sizes[n] for n in spread))
    stretched = lambda y: views.broadcast_to(views.reshape(y, (*points, *[1] * len(spread))), shape)
    indices, conditions = list(map(stretched, indices)), list(map(stretched, conditions))
    for n in cut:
        (extent,) = static([x.shape[axes[n]]])
        start = own_start(grid, split[axes[n]], extent)
        indices[n] = elementwise.convert(indices[n], start.dtype) - start
        if n in spread:
            indices[n], sizes[n] = indices[n] + views.iota(shape, len(points) + spread.index(n), start.dtype), 1
        conditions += [indices[n] >= 0, indices[n] < extent]
    new, old = range(len(points), len(shape)), [len(shape) + axes[n] for n in spread]
    order = replaced(range(len(shape) + x.ndim), [*new, *old], [*old, *new])
    return _Windows(indices, tuple(sizes), reduce(and_, conditions) if conditions else None, window, order)


def gather_own(gather: Gather, operands: Sequence[Array], rule: Rule, split: Split, grid: Grid) -> Array:
    """This rank's term of the result, if the table is split along an axis that is indexed."""
    x, *given = operands
    if not any(split[axis] for axis in gather.axes):
        return gather(*operands)
    indices, sizes, is_own, window, order = _locate(gather, x, given, rule, split, grid)
    values = Gather(gather.axes, sizes)(x, *indices)
    if is_own is not None:
        is_own = views.broadcast_to(views.reshape(is_own, (*is_own.shape, *[1] * x.ndim)), values.shape)
        values = elementwise.select(is_own, values, nothing(x.dtype))
    return views.reshape(views.transpose(values, order), (*given[0].shape, *window))


def scatter_own(scatter: Scatter, operands: Sequence[Array], rule: Rule, split: Split, grid: Grid) -> Array:
    x, values, *given = operands
    if not any(split[axis] for axis in scatter.axes):
        return scatter(*operands)
    indices, sizes, is_own, window, order = _locate(scatter, x, given, rule, split, grid)
    new_axes = [1] * (indices[0].ndim - given[0].ndim)
    values = views.transpose(views.reshape(values, (*given[0].shape, *new_axes, *window)), order)
    if is_own is not None:  # A window that starts at -1 is dropped.
        index = elementwise.convert(indices[0], dtypes.INT32 if x.shape[scatter.axes[0]] < 2**31 else dtypes.INT64)
        indices[0] = elementwise.select(is_own, index, scalar(-1, index.dtype))
    return replace(scatter, sizes=sizes, clamps=is_own is None)(x, values, *indices)
