"""Gives each rank a run of elements along a split axis, which other ranks may hold. Only those elements are sent."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete, scalar
from fjax.compiler.ir import ArrayType
from fjax.compiler.partition.grid import Axes, Grid
from fjax.compiler.primitive import replaced
from fjax.compiler.primitives import elementwise, ranks, views
from fjax.compiler.primitives.collectives import rows_at
from fjax.compiler.primitives.indexing import Gather
from fjax.compiler.symbolic.dims import static

_MOST_SENDS = 12  # One after another. Beyond that, one gather takes less time.


class _Move(NamedTuple):
    source: int
    to: int
    elements: range


def _rounds(moves: Sequence[_Move]) -> list[list[_Move]]:
    """In each, a rank sends and receives at most once. The longest go together, since all send the same length."""
    rounds: list[tuple[set[int], set[int], list[_Move]]] = []
    for move in sorted(moves, key=lambda move: (-len(move.elements), move.source - move.to)):
        free = next((each for each in rounds if move.source not in each[0] and move.to not in each[1]), None)
        if free is None:
            rounds.append(free := (set(), set(), []))
        free[0].add(move.source)
        free[1].add(move.to)
        free[2].append(move)
    return [each[2] for each in rounds]


class Line(NamedTuple):
    """An axis of arrays, and the axes of the grid that it is split over. `starts` have an entry for each position."""

    axis: int
    grid: Grid
    axes: Axes

    @property
    def parts(self) -> int:
        return self.grid.size(self.axes)

    def starts(self, step: int, first: int = 0) -> list[int]:
        return [first + position * step for position in range(self.parts)]

    def _own(self, values: Mapping[int, int]) -> Array:
        """This rank's entry, or else 0."""
        dtype = dtypes.INT32 if max(map(abs, values.values())) < 2**31 else dtypes.INT64
        table = np.array([values.get(position, 0) for position in range(self.parts)], dtype)
        if (table == table[0]).all():
            return scalar(int(table[0]), dtype)
        return rows_at(Concrete(table, ArrayType(table.shape, dtype)), self.grid.own_position(self.axes))

    def window(self, x: Array, starts: Mapping[int, int], size: int) -> Array:
        """Elements of this rank's own array, with zeros beyond its ends. A rank with no start gets any."""
        (extent,), least, most = static([x.shape[self.axis]]), min(starts.values()), max(starts.values())
        x = views.pad(x, replaced([(0, 0, 0)] * x.ndim, [self.axis], [(-least, most + size - extent, 0)]))
        if least == most:
            return x
        return Gather((self.axis,), (size,))(x, self._own({at: start - least for at, start in starts.items()}))

    def choose(self, runs: Mapping[int, range], inside: Array, outside: Array) -> Array:
        """`inside` within this rank's run of its elements, if it has one, and `outside` elsewhere."""
        (size,) = static([inside.shape[self.axis]])
        if len(runs) == self.parts and all(run.start <= 0 and run.stop >= size for run in runs.values()):
            return inside
        clipped = lambda n: min(max(n, 0), size)
        stop = self._own({at: clipped(run.stop) for at, run in runs.items()})
        positions = views.iota(inside.shape, self.axis, stop.dtype)
        is_inside = positions < stop
        if any(run.start > 0 for run in runs.values()):
            is_inside &= positions >= self._own({at: clipped(run.start) for at, run in runs.items()})
        return elementwise.select(is_inside, inside, outside)

    def masked(self, x: Array, starts: Sequence[int], length: int, fill: Array) -> Array:
        """A run from `starts`, with `fill` where it lies outside an array of this length."""
        return self.choose({at: range(-start, length - start) for at, start in enumerate(starts)}, x, fill)

    def _moves(self, extent: int, wanted: Mapping[int, range]) -> Iterator[_Move]:
        for to, run in wanted.items():
            for source in range(run.start // extent, (run.stop - 1) // extent + 1):
                yield _Move(source, to, range(max(run.start, source * extent), min(run.stop, (source + 1) * extent)))

    def fetch(self, x: Array, starts: Sequence[int], size: int, needed: range, is_whole: bool = False) -> Array:
        """`size` elements from this rank's start, of the array that x is a piece of, or all of if it `is_whole`.

        Those at positions that are not `needed` may be anything.
        """
        (extent,), grid = static([x.shape[self.axis]]), self.grid
        runs = (range(max(start, needed.start), min(start + size, needed.stop)) for start in starts)
        wanted = {at: run for at, run in enumerate(runs) if run}
        if not wanted or x.size == 0 or x.dtype == dtypes.FLOAT0:
            return views.zeros(x.type.with_shape(replaced(x.shape, [self.axis], [size])))
        if is_whole or self.parts == 1:
            return self.window(x, {at: starts[at] for at in wanted}, size)
        moves, groups = list(self._moves(extent, wanted)), grid.groups(self.axes)
        rounds = _rounds([move for move in moves if move.source != move.to])
        if len(rounds) > _MOST_SENDS:
            return self.fetch(joined(ranks.gather(x, grid.rank_count, groups), self.axis), starts, size, needed, True)
        kept = {move.to: starts[move.to] - move.to * extent for move in moves if move.source == move.to}
        result = self.window(x, kept, size) if kept else None
        for each in rounds:
            width = len(each[0].elements)
            first = {source: min(run.start, (source + 1) * extent - width) for source, _, run in each}
            sent = self.window(x, {source: start - source * extent for source, start in first.items()}, width)
            pairs = sorted((group[source], group[to]) for group in groups for source, to, _ in each)
            received = ranks.RankSend(grid.rank_count, tuple(pairs))(sent)
            part = self.window(received, {to: starts[to] - first[source] for source, to, _ in each}, size)
            places = {to: range(run.start - starts[to], run.stop - starts[to]) for _, to, run in each}
            result = part if result is None else self.choose(places, part, result)
        assert result is not None
        return result

    def recut(self, x: Array, size: int, length: int) -> Array:
        """The piece of an array of this length, if each rank is to have `size` elements."""
        return x if x.shape[self.axis] == size else self.fetch(x, self.starts(size), size, range(length))


def joined(rows: Array, axis: int) -> Array:
    """The concatenation of the rows along one of their axes."""
    count, *shape = rows.shape
    return views.reshape(views.move_axis(rows, 0, axis), replaced(shape, [axis], [count * shape[axis]]))
