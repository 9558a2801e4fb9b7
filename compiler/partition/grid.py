"""Ranks arranged along named axes, and how an array is split over them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete, scalar
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitives import views
from fjax.compiler.primitives.indexing import Gather
from fjax.compiler.primitives.ranks import RankIndex
from fjax.compiler.symbolic.dims import Dim, Shape

Axes = tuple[Hashable, ...]  # Of a grid. Where they split one axis of an array, the first changes slowest.
Split = tuple[Axes, ...]  # For each axis of an array, those of the grid that it is cut along, into equal parts.
Wish = tuple[Axes | None, ...]  # A split, in which None leaves an axis to the partitioner.
Constraint = Callable[[Any, ArrayType], Wish | None]  # What the place of a `Transfer` asks of an array of a type.


def whole(ndim: int) -> Split:
    return ((),) * ndim


class Grid(NamedTuple):
    """Named axes with sizes, and the rank at each position, in row-major order."""

    names: Axes
    sizes: tuple[int, ...]
    ranks: tuple[int, ...]

    @property
    def rank_count(self) -> int:
        return len(self.ranks)

    def size(self, axes: Sequence[Hashable]) -> int:
        size = 1
        for name in axes:
            size *= self.sizes[self.names.index(name)]
        return size

    def groups(self, axes: Axes) -> tuple[tuple[int, ...], ...]:
        """The sets of ranks that differ only along the axes, each in order of position."""
        return _groups(self, axes)

    def position(self, rank: int, axes: Axes) -> int:
        """Which part a rank holds, of an array's axis that is cut along these."""
        return next(group.index(rank) for group in self.groups(axes) if rank in group)

    def own_position(self, axes: Axes) -> Array:
        """`position`, for the rank that runs the program, as an int32 scalar."""
        if self.size(axes) == 1:
            return scalar(0, dtypes.INT32)
        rank = RankIndex(self.rank_count)()
        table = np.empty(self.rank_count, np.int32)
        table[np.array(self.groups(axes))] = np.arange(self.size(axes))
        stride = int(np.argmax(table == 1))
        if stride and (table == np.arange(self.rank_count) // stride % self.size(axes)).all():
            return rank // stride % self.size(axes)
        return views.reshape(Gather((0,), (1,))(Concrete(table, ArrayType(table.shape, dtypes.INT32)), rank), ())

    def piece_shape(self, shape: Shape, split: Split) -> Shape:
        """Where the parts do not divide an axis, the last ones end in padding, which may hold anything."""
        return tuple(-(-n // self.size(axes)) if axes else n for n, axes in zip(shape, split, strict=True))

    def piece_type(self, type: ArrayType, split: Split) -> ArrayType:
        return type.with_shape(self.piece_shape(type.shape, split))

    def box(self, rank: int, shape: Sequence[int], split: Split) -> tuple[slice, ...]:
        """Where a rank's piece lies in the whole array."""
        parts = [(self.position(rank, axes), n // self.size(axes)) for n, axes in zip(shape, split, strict=True)]
        return tuple(slice(position * size, (position + 1) * size) for position, size in parts)

    def parts(self, name: Hashable) -> Axes:
        """The axes of `factored` that make up one of these."""
        return tuple((name, number) for number in range(len(_primes(self.size([name])))))

    def factored(self) -> Grid:
        """The same ranks along axes of prime sizes, so that a reshape can share one of these between two axes."""
        names = (part for name in self.names for part in self.parts(name))
        return Grid(tuple(names), tuple(prime for size in self.sizes for prime in _primes(size)), self.ranks)

    def refine(self, wish: Wish) -> Wish:
        """The same over `factored`."""
        return tuple(axes and tuple(part for name in axes for part in self.parts(name)) for axes in wish)

    def coarsen(self, split: Split, shape: Shape) -> Split:
        """As much of a split over `factored` as whole axes make up, and as needs no padding."""

        def complete(parts: Any) -> Axes:
            own = self.parts(parts[0][0]) if parts else None
            return (parts[0][0], *complete(parts[len(own) :])) if own and parts[: len(own)] == own else ()

        return tuple(map(self.dividing, map(complete, split), shape))

    def dividing(self, axes: Axes, size: Dim) -> Axes:
        """As many of the first axes as cut a size into equal parts."""
        return next(axes[:n] for n in range(len(axes), -1, -1) if size % self.size(axes[:n]) == 0)


@lru_cache(maxsize=256)
def _primes(n: int) -> tuple[int, ...]:
    least = next((factor for factor in range(2, n) if n % factor == 0), None)
    return (n,) if least is None else (least, *_primes(n // least))


@lru_cache(maxsize=256)
def _groups(grid: Grid, axes: Axes) -> tuple[tuple[int, ...], ...]:
    table = np.moveaxis(np.reshape(grid.ranks, grid.sizes), list(map(grid.names.index, axes)), range(-len(axes), 0))
    return tuple(map(tuple, table.reshape(-1, grid.size(axes)).tolist()))
