"""The messages and slices that turn a piece of one split into that of another."""

from fjax.compiler.array import Array
from fjax.compiler.partition.grid import Grid, Split
from fjax.compiler.primitives import views
from fjax.compiler.primitives.indexing import Gather
from fjax.compiler.primitives.ranks import RankGather


def reshard(x: Array, grid: Grid, old: Split, new: Split) -> Array:
    """This rank's piece under `new`, from that under `old`."""
    if old == new:
        return x
    for axis, axes in enumerate(old):
        if axes:
            rows = RankGather(grid.rank_count)(x)
            parts = [views.reshape(views.slice_along(rows, 0, rank, 1), x.shape) for rank in grid.groups(axes)[0]]
            if len(grid.groups(axes)) > 1:
                rest = tuple(name for name in grid.names if name not in axes)
                options = [[views.slice_along(rows, 0, rank, 1) for rank in group] for group in grid.groups(axes)]
                picked = [Gather((0,), (1,))(views.Concatenate(0)(*y), grid.own_position(rest)) for y in zip(*options)]
                parts = [views.reshape(y, x.shape) for y in picked]
            x = views.Concatenate(axis)(*parts)
    for axis, axes in enumerate(new):
        if axes:
            size = x.shape[axis] // grid.size(axes)
            x = Gather((axis,), (size,))(x, grid.own_position(axes) * size)
    return x
