"""The messages and slices that turn a rank's piece under one split into that under another."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable
from itertools import takewhile

from fjax.compiler import dtypes
from fjax.compiler.array import Array, scalar
from fjax.compiler.dtypes import DType
from fjax.compiler.partition.grid import Axes, Grid, Split
from fjax.compiler.partition.shifting import Line, joined
from fjax.compiler.primitive import replaced
from fjax.compiler.primitives import elementwise, ranks, views
from fjax.compiler.primitives.indexing import Gather
from fjax.compiler.symbolic.dims import Shape


def nothing(dtype: DType) -> Array:
    """What changes no value that it is added to. Zero would change -0."""
    return scalar({"f": -0.0, "c": complex(-0.0, -0.0)}.get(dtypes.kind(dtype), 0), dtype, weak=True)


def as_partial(x: Array, grid: Grid, axes: Axes) -> Array:
    """This rank's term of a sum along the axes that comes to x, which all of them hold."""
    return elementwise.select(grid.own_position(axes) == 0, x, nothing(x.dtype)) if axes else x


def own_start(grid: Grid, axes: Axes, size: int) -> Array:
    """Where this rank's part begins, if each has `size` elements."""
    position = grid.own_position(axes)
    return (position if size * grid.size(axes) < 2**31 else elementwise.convert(position, dtypes.INT64)) * size


def _as_rows(x: Array, axis: int, count: int) -> Array:
    """Equal parts of an axis, along a new first one."""
    shape = (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
    return views.move_axis(views.reshape(x, shape), axis, 0)


def _leading(axes: Axes, allowed: Container[Hashable]) -> Axes:
    return tuple(takewhile(allowed.__contains__, axes))


def _swapped(x: Array, grid: Grid, old: Split, new: Split) -> Array:
    """Between splits into the same boxes, each rank gets its new one from a rank that has it."""
    holders = defaultdict[tuple[int, ...], list[int]](list)
    box = lambda rank, split: tuple(grid.position(rank, axes) for axes in split)
    pairs = [(rank, rank) for rank in grid.ranks if box(rank, old) == box(rank, new)]
    moving = [rank for rank in grid.ranks if box(rank, old) != box(rank, new)]
    for rank in moving:
        holders[box(rank, old)].append(rank)
    pairs += [(holders[box(rank, new)].pop(), rank) for rank in moving]
    return ranks.RankSend(grid.rank_count, tuple(sorted(pairs)))(x)


def _step(x: Array, grid: Grid, old: Split, new: Split, partial: Axes) -> tuple[Array, Split, Axes]:
    """The cheapest move towards `new`: first those that shrink the piece, and last those that grow it."""
    count = grid.rank_count
    shared = [len(list(takewhile(lambda pair: pair[0] == pair[1], zip(a, b)))) for a, b in zip(old, new)]
    excess = {axis: old[axis][n:] for axis, n in enumerate(shared) if old[axis][n:]}
    lacking = {axis: new[axis][n:] for axis, n in enumerate(shared) if axis not in excess}
    grown = lambda axis, axes: replaced(old, [axis], [old[axis] + axes])
    for axis, wanted in lacking.items():
        if axes := _leading(wanted, set(grid.names).difference(partial, *old)):
            size = x.shape[axis] // grid.size(axes)
            assert isinstance(size, int)
            return Gather((axis,), (size,))(x, own_start(grid, axes, size)), grown(axis, axes), partial
    for axis, wanted in lacking.items():
        if axes := _leading(wanted, partial):
            x = ranks.sum_scatter(_as_rows(x, axis, grid.size(axes)), count, grid.groups(axes))
            return x, grown(axis, axes), tuple(name for name in partial if name not in axes)
    if partial:
        return ranks.reduce("add", x, count, grid.groups(tuple(sorted(partial, key=grid.names.index)))), old, ()
    if list(map(grid.size, old)) == list(map(grid.size, new)):
        return _swapped(x, grid, old, new), new, ()
    for source, spare in excess.items():
        for axis, wanted in lacking.items():
            if axes := next((spare[n:] for n in range(len(spare)) if spare[n:] == wanted[: len(spare) - n]), ()):
                rows = ranks.exchange(_as_rows(x, axis, grid.size(axes)), count, grid.groups(axes))
                return joined(rows, source), replaced(grown(axis, axes), [source], [old[source][: -len(axes)]]), ()
    axis, axes = next(iter(excess.items()))
    return (
        joined(ranks.gather(x, count, grid.groups(axes)), axis),
        replaced(old, [axis], [old[axis][: shared[axis]]]),
        (),
    )


def reshard(x: Array, grid: Grid, old: Split, new: Split, partial: Axes = (), shape: Shape | None = None) -> Array:
    """This rank's piece under `new`, from that under `old`, which is one term of a sum along the axes `partial`.

    The whole array's `shape` is needed if either has padding.
    """
    if old == new and not partial:
        return x
    real = lambda axes: tuple(name for name in axes if grid.size([name]) > 1)
    old, new, partial = tuple(map(real, old)), tuple(map(real, new)), real(partial)
    shape = shape or tuple(n * grid.size(axes) for n, axes in zip(x.shape, old))
    if old != new and (x.size == 0 or x.dtype == dtypes.FLOAT0):
        return views.zeros(grid.piece_type(x.type.with_shape(shape), new))
    changed = [(axis, n) for axis, n in enumerate(shape) if old[axis] != new[axis] and isinstance(n, int)]
    for axis, n in changed:  # On the way, the axis has a length that both splits divide.
        line, common = Line(axis, grid, old[axis]), math.lcm(grid.size(old[axis]), grid.size(new[axis]))
        x = line.recut(x, -(-n // common) * common // line.parts, n)
    while old != new or partial:
        x, old, partial = _step(x, grid, old, new, partial)
    for axis, n in changed:
        x = Line(axis, grid, new[axis]).recut(x, -(-n // grid.size(new[axis])), n)
    return x
