"""Collectives: operations across the slices of an axis that `vmap`, `pmap` or `shard_map` has named.

Each takes a pytree, and one name or a tuple of names, which count as one axis with the last varying fastest.
`axis_index_groups` divides the positions along the axis into groups that each communicate among themselves.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from fjax._api.arguments import flatten_arrays
from fjax._api.pmap import require_same_number, spans_processes
from fjax._base.operands import check_choice, to_axis
from fjax.compiler import dtypes
from fjax.compiler.array import Array, as_array, scalar
from fjax.compiler.config import settings
from fjax.compiler.errors import ArgumentError, ShapeError, user_source
from fjax.compiler.primitives import elementwise, reductions, views
from fjax.compiler.primitives.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    AxisIndex,
    Permute,
    SumScatter,
    rows_at,
    unbound,
)
from fjax.compiler.primitives.variance import Vary
from fjax.compiler.promotion import to_array
from fjax.compiler.symbolic.dims import Dim, product, static
from fjax.compiler.tracing import Tracer, state
from fjax.tree_util import tree_map

__all__ = [
    "all_gather",
    "all_to_all",
    "axis_index",
    "axis_size",
    "pbroadcast",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "pshuffle",
    "psum",
    "psum_scatter",
    "pswapaxes",
]

Groups = Sequence[Sequence[int]] | None
_LARGEST_RING = 8  # A group that is no larger passes its values round. In any other, each slice picks from all values.

_whole_batch = ContextVar[tuple[Hashable, int] | None]("whole_batch", default=None)


@contextmanager
def standing_for_devices(axis_name: Hashable, count: int) -> Iterator[None]:
    """Within it, the one slice of this axis is the batch of so many devices, so a collective over it warns.

    A mean of the devices' means is that of the batch, so `pmean` does not.
    """
    token = _whole_batch.set((axis_name, count) if count > 1 else None)
    try:
        yield
    finally:
        _whole_batch.reset(token)


class _Axis:
    """Named axes taken as one, from the side of one slice."""

    def __init__(self, axis_name: Hashable, groups: Groups = None, *, warns: bool = True) -> None:
        names, sizes = axis_name if isinstance(axis_name, tuple | list) else [axis_name], dict(state.axes)
        for name in names:
            if name not in sizes:
                raise unbound(name)
        self.parts = [(name, sizes[name]) for name in names]
        if warns and (whole := _whole_batch.get()) and (whole[0], 1) in self.parts:
            warnings.warn(
                f"at {user_source()}, the axis {whole[0]!r} has one slice and not {whole[1]}, since `train.run` gives "
                "its functions the whole batch. Leave the collective out, or use `shard_map` for each device's part.",
                RuntimeWarning,
                stacklevel=3,
            )
        self.size: Dim = product([size for _, size in self.parts])
        self.groups = None if groups is None else [list(map(int, group)) for group in groups]
        if self.groups is not None and sorted(i for group in self.groups for i in group) != list(self.positions):
            raise ArgumentError(
                f"the groups {groups} do not divide up an axis of size {self.size}.", "List each position once."
            )

    @property
    def positions(self) -> range:
        return range(*static([self.size]))

    @property
    def group_size(self) -> int:
        if self.groups is None:
            return len(self.positions)
        if len(set(map(len, self.groups))) != 1:
            raise ArgumentError(f"the groups {self.groups} differ in size.", "Only psum, pmax and pmin allow that.")
        return len(self.groups[0])

    def index(self) -> Array:
        total = None
        for name, size in self.parts:
            total = AxisIndex(name, size)() if total is None else total * size + AxisIndex(name, size)()
        return scalar(0, dtypes.INT32) if total is None else total

    def look_up(self, entry: Callable[[int], Any]) -> Array:
        """`entry` of this slice's position."""
        return rows_at(as_array(np.array([entry(position) for position in self.positions])), self.index())

    def group_of(self, position: int) -> list[int]:
        return next(group for group in self.groups or () if position in group)

    def place_of(self, position: int) -> int:
        return self.group_of(position).index(position)

    def gather_all(self, x: Array) -> Array:
        shape = (self.size, *x.shape)
        for name, size in reversed(self.parts):
            x = AllGather(name, size)(x)
        return views.reshape(x, shape)

    def sent(self, x: Array, pairs: Sequence[tuple[int, int]]) -> Array:
        """`ppermute`. Over several names, the pairs that go the same way along each share their shifts."""
        if len(self.parts) == 1:
            return Permute(*self.parts[0], tuple(sorted(pairs)))(x)
        sizes, sources = static([size for _, size in self.parts]), {to: source for source, to in pairs}
        point = lambda position: np.array(np.unravel_index(position, sizes), int)
        ways = {to: tuple(((point(to) - point(source)) % sizes).tolist())[::-1] for source, to in pairs}
        steps = sorted({way[: n + 1] for way in ways.values() for n in range(len(way))})
        result = views.zeros(x.type)
        if sum(step[-1] != 0 for step in steps) >= self.size - 1:
            value = rows_at(self.gather_all(x), self.look_up(lambda own: sources.get(own, own)))
            return elementwise.select(self.look_up(sources.__contains__), value, result)
        moved = {tuple[int, ...](): x}
        for step in steps:
            (name, _), size, value = self.parts[-len(step)], sizes[-len(step)], moved[step[:-1]]
            ring = tuple((n, (n + step[-1]) % size) for n in range(size))
            moved[step] = Permute(name, size, ring)(value) if step[-1] else value
        for way in sorted(set(ways.values())):
            result = elementwise.select(
                self.look_up([ways.get(n) == way for n in self.positions].__getitem__), moved[way], result
            )
        return result

    @property
    def _has_rings(self) -> bool:
        lengths = set(map(len, self.groups or ()))
        return len(self.parts) == len(lengths) == 1 and 1 < max(lengths) <= _LARGEST_RING

    def _passed_round(self, value_for: Callable[[int], Array]) -> Array:
        """What each one of its group sends this slice. `value_for(n)` goes to the member that is n places on."""
        count, groups = self.group_size, self.groups or ()
        ring = lambda n: [(group[at], group[(at + n) % count]) for group in groups for at in range(count)]
        parts = [self.sent(value_for(n), ring(n)) if n else value_for(n) for n in range(count)]
        rows = views.Concatenate(0)(*(views.reshape(part, (1, *part.shape)) for part in parts))
        return rows_at(rows, self.look_up(lambda own: (self.place_of(own) - np.arange(count)) % count))

    def gather(self, x: Array) -> Array:
        """The values of this slice's group, along a new first axis."""
        if self.groups is None or not self.group_size:
            return self.gather_all(x)
        if self._has_rings:
            return self._passed_round(lambda _: x)
        return rows_at(self.gather_all(x), self.look_up(self.group_of))

    def reduce(self, operation: str, x: Array) -> Array:
        if self.groups is None:
            for name, size in self.parts:
                x = AllReduce(name, size, operation)(x)
            return x
        if self._has_rings:
            return reductions.reduce(operation, self.gather(x), [0])
        values = self.gather_all(x)
        is_member = self.look_up(lambda own: [other in self.group_of(own) for other in self.positions])
        neutral = views.broadcast_to(views.zeros(x.type) if operation == "add" else x, values.shape)
        values = elementwise.select(views.broadcast_mapped(is_member, x.shape), values, neutral)
        return reductions.reduce(operation, values, [0])

    def shares(self, x: Array, axis: int, tiled: bool, operation: str) -> Array:
        """Along a first axis, the entry along `axis` for each slice of a group, or with `tiled` a run of entries."""
        axis = to_axis(axis, x.ndim)
        count, length = self.group_size, x.shape[axis]
        if length % count if tiled else length != count:
            raise ShapeError(
                f"{operation} cannot share out an axis of size {length} among {count} slices.",
                "The sizes must be equal, or with `tiled=True` the first must be a multiple of the second.",
            )
        if tiled:
            x = views.reshape(x, (*x.shape[:axis], count, length // count, *x.shape[axis + 1 :]))
        return views.move_axis(x, axis, 0)

    def scatter(self, shares: Array) -> Array:
        """The sum over the group of this slice's share."""
        if self._has_rings:
            return reductions.reduce("add", self.deal(shares), [0])
        if self.groups is not None:
            return self.own_share(self.reduce("add", shares))
        shares = views.reshape(shares, (*(size for _, size in self.parts), *shares.shape[1:]))
        for name, size in self.parts:
            shares = SumScatter(name, size)(shares)
        return shares

    def deal(self, shares: Array) -> Array:
        """This slice's share from each one of its group."""
        if self._has_rings:
            return self._passed_round(lambda n: rows_at(shares, (self.look_up(self.place_of) + n) % self.group_size))
        if self.groups is not None:
            return self.own_share(views.move_axis(self.gather(shares), 1, 0))
        x = views.reshape(shares, (*(size for _, size in self.parts), *shares.shape[1:]))
        for axis, (name, size) in enumerate(self.parts):
            x = views.move_axis(AllToAll(name, size)(views.move_axis(x, axis, 0)), 0, axis)
        return views.reshape(x, shares.shape)

    def own_share(self, shares: Array) -> Array:
        return rows_at(shares, self.look_up(self.place_of))


def _each(function: Callable[[Array], Array], tree: Any, operation: str) -> Any:
    arrays, structure = flatten_arrays(tree, "x", operation)
    return structure.unflatten(list(map(function, arrays)))


def _joined(parts: Array, axis: int, tiled: bool) -> Array:
    """Stacks the parts, which lie along the first axis, at `axis`; or with `tiled` concatenates them there."""
    axis = to_axis(axis, parts.ndim - tiled)
    x = views.move_axis(parts, 0, axis)
    return views.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])) if tiled else x


def axis_size(axis_name: Hashable) -> Dim:
    """The number of slices along a named axis, as a Python integer."""
    return _Axis(axis_name).size


def axis_index(axis_name: Hashable) -> Array:
    """This slice's position along a named axis."""
    return _Axis(axis_name).index()


def psum(x: Any, axis_name: Hashable, *, axis_index_groups: Groups = None) -> Any:
    """An all-reduce sum over a named axis. Booleans are counted, and a Python number sums to a Python number."""
    return _summed(x, _Axis(axis_name, axis_index_groups))


def _summed(x: Any, axis: _Axis) -> Any:
    is_even = len(set(map(len, axis.groups or ()))) <= 1
    is_in_job = spans_processes(dict(axis.parts))

    def total(leaf: Any) -> Any:
        if isinstance(leaf, int | float | complex) and is_even:
            if is_in_job and leaf != 1:  # `psum(1)` is how programs ask for the size, which needs no other rank.
                require_same_number(leaf)
            return leaf * axis.group_size
        array = to_array(leaf)
        array = elementwise.convert(array, dtypes.INT32) if array.dtype == dtypes.BOOL else array
        is_known = is_even and not is_in_job and not isinstance(array, Tracer)
        return array * axis.group_size if is_known else axis.reduce("add", array)

    return tree_map(total, x)


def pmean(x: Any, axis_name: Hashable, *, axis_index_groups: Groups = None) -> Any:
    """The mean over a named axis."""
    count = _summed(1, axis := _Axis(axis_name, axis_index_groups, warns=False))
    return tree_map(lambda total: total / count, _summed(x, axis))


def mean_count(count: Dim, axis_name: Hashable) -> Dim:
    """How many values a `pmean` covers, of means of so many each."""
    return count * _Axis(axis_name, warns=False).size


def pmax(x: Any, axis_name: Hashable, *, axis_index_groups: Groups = None) -> Any:
    """The maximum over a named axis."""
    axis = _Axis(axis_name, axis_index_groups)
    return _each(lambda leaf: axis.reduce("max", leaf), x, "pmax")


def pmin(x: Any, axis_name: Hashable, *, axis_index_groups: Groups = None) -> Any:
    """The minimum over a named axis."""
    axis = _Axis(axis_name, axis_index_groups)
    return _each(lambda leaf: axis.reduce("min", leaf), x, "pmin")


def all_gather(
    x: Any,
    axis_name: Hashable,
    *,
    axis_index_groups: Groups = None,
    axis: int = 0,
    tiled: bool = False,
    to: str = "varying",
) -> Any:
    """Every slice's value, stacked along a new `axis`, or with `tiled` concatenated along an existing one."""
    check_choice("`to`", to, ["varying", "invarying"])
    named = _Axis(axis_name, axis_index_groups)
    gathered = _each(lambda leaf: _joined(named.gather(leaf), axis, tiled), x, "all_gather")
    for part in settings().checked_axes if to == "varying" else ():
        gathered = tree_map(Vary(*part), gathered) if part in named.parts else gathered
    return gathered


def psum_scatter(
    x: Any, axis_name: Hashable, *, scatter_dimension: int = 0, axis_index_groups: Groups = None, tiled: bool = False
) -> Any:
    """Reduce-scatter: of the sum, each slice gets an entry along `scatter_dimension`, or if `tiled` a run."""
    axis = _Axis(axis_name, axis_index_groups)
    return _each(
        lambda leaf: axis.scatter(axis.shares(leaf, scatter_dimension, tiled, "psum_scatter")), x, "psum_scatter"
    )


def all_to_all(
    x: Any,
    axis_name: Hashable,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: Groups = None,
    tiled: bool = False,
) -> Any:
    """Each slice deals its entries along `split_axis` out to all, and stacks those that it gets at `concat_axis`.

    With `tiled`, it deals out runs of entries, and concatenates them.
    """
    axis = _Axis(axis_name, axis_index_groups)
    received = lambda leaf: axis.deal(axis.shares(leaf, split_axis, tiled, "all_to_all"))
    return _each(lambda leaf: _joined(received(leaf), concat_axis, tiled), x, "all_to_all")


def pswapaxes(x: Any, axis_name: Hashable, axis: int, *, axis_index_groups: Groups = None) -> Any:
    """Exchanges a named axis with an ordinary one of the same size."""
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)


def ppermute(x: Any, axis_name: Hashable, perm: Sequence[tuple[int, int]]) -> Any:
    """Sends values along (source, destination) pairs of positions. A slice that is sent nothing gets zeros."""
    axis, pairs = _Axis(axis_name), [(int(source), int(destination)) for source, destination in perm]
    for ends in zip(*pairs):
        if len(set(ends)) != len(ends) or not set(ends) <= set(axis.positions):
            raise ArgumentError(
                f"ppermute cannot send along {pairs}, on an axis of size {axis.size}.",
                "Use each position at most once as a source, and at most once as a destination.",
            )
    return _each(lambda leaf: axis.sent(leaf, pairs), x, "ppermute")


def pshuffle(x: Any, axis_name: Hashable, perm: Sequence[int]) -> Any:
    """Gives slice `i` the value of slice `perm[i]`."""
    if sorted(perm) != list(range(len(perm))):
        raise ArgumentError(f"{perm} is not a permutation.", "List each position once.")
    return ppermute(x, axis_name, [(source, destination) for destination, source in enumerate(perm)])


def pbroadcast(x: Any, axis_name: Hashable, source: int) -> Any:
    """Gives every slice the value of the slice at position `source`."""
    axis = _Axis(axis_name)
    if source not in axis.positions:
        raise ArgumentError(f"an axis of size {axis.size} has no position {source}.", "Count from 0.")
    return _each(lambda leaf: rows_at(axis.gather_all(leaf), as_array(source)), x, "pbroadcast")
