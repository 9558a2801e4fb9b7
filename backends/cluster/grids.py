"""From a mesh to a grid of ranks. A rank has memory of its own: it is a GPU, or a process with all its CPU devices."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fjax.backends.cluster.topology import topology
from fjax.backends.memory.devices import Device
from fjax.compiler.errors import PlacementError, UnsupportedError
from fjax.compiler.partition import Grid, Split, whole

_COPIES = ("copies",)  # The axis of ranks that hold the same pieces. No spec can name a tuple.


def grid_of(mesh: Any, owners: Sequence[int]) -> Grid:
    """The mesh, cut into the smallest equal blocks that keep each rank's devices together. `owners` are their ranks."""
    owner, sizes = np.reshape(owners, mesh.axis_sizes), []
    points = np.indices(mesh.axis_sizes)
    count = len(set(owners))
    for along, length in zip(points, mesh.axis_sizes):
        keeps = lambda block: len(set(zip(owners, (along // block).flat))) == count  # noqa: B023
        sizes.append(length // next(block for block in range(1, length + 1) if length % block == 0 and keeps(block)))
    cells = {int(owner[at]): tuple(np.multiply(at, sizes) // mesh.axis_sizes) for at in np.ndindex(mesh.axis_sizes)}
    if len(crowds := set(Counter(cells.values()).values())) > 1:
        return Grid((*mesh.axis_names, _COPIES), (*[1] * len(sizes), count), tuple(range(count)))
    ranks, copies = tuple(sorted(cells, key=lambda rank: (cells[rank], rank))), crowds.pop()
    extra = copies > 1
    return Grid((*mesh.axis_names, *[_COPIES] * extra), (*sizes, *[copies] * extra), ranks)


def _check(mesh: Any, are_processes: bool) -> None:
    devices: Sequence[Device] = mesh._flat
    if len({device.platform for device in devices}) > 1:
        raise PlacementError(f"{mesh} has devices of several platforms.", "Make it of CPU devices, or of GPUs.")
    counts = Counter(device.process_index for device in devices)
    if len(counts) != topology.count and counts.keys() != {topology.rank}:
        raise UnsupportedError(
            f"{mesh} has devices of only the processes {sorted(counts)}, of {topology.count}.",
            "Make it of devices of all processes, or of `fjax.local_devices()`.",
        )
    if not are_processes and len(set(counts.values())) > 1:
        raise UnsupportedError(
            f"{mesh} has {' and '.join(map(str, counts.values()))} GPUs of the processes.", "Take as many from each."
        )


class Ranks:
    """Those of a mesh. They are numbered by process, and within one by device."""

    def __init__(self, mesh: Any) -> None:
        self.mesh, self.is_host = mesh, mesh._flat[0].backend.is_host
        self.is_shared: bool = mesh.is_multi_process  # With other processes.
        self._are_processes = self.is_host and self.is_shared
        _check(mesh, self._are_processes)
        self.members = tuple(sorted(set(map(self._member, mesh._flat))))  # Equal for meshes with the same ranks.
        self._numbers = {member: number for number, member in enumerate(self.members)}
        self.grid = grid_of(mesh, list(map(self.rank_of, mesh._flat)))
        # This process's ranks, each with the device that stands for it.
        self.local = sorted({self.rank_of(device): device for device in reversed(mesh.local_devices)}.items())

    def _member(self, device: Device) -> tuple[str, int, int]:
        if self.is_host:
            return device.platform, device.process_index, -1 if self._are_processes else device.number
        listed = [each.number for each in device.backend.devices()]  # Each process numbers GPUs in its own way.
        return device.platform, device.process_index, listed.index(device.number)

    def rank_of(self, device: Device) -> int:
        return self._numbers[self._member(device)]

    def has(self, sharding: Any) -> bool:
        """Whether a sharding is over the same ranks, in whatever arrangement."""
        return bool(sharding and sharding._spans_ranks and ranks_of(sharding.mesh).members == self.members)

    def split(self, sharding: Any, ndim: int) -> Split:
        """The finest one under which each rank's piece covers the parts that the sharding gives its devices."""
        return _for_sharding(self, sharding, ndim) if self.has(sharding) else whole(ndim)

    def matching(self, other: "Ranks", split: Split) -> Split:
        """The finest one under which each rank's piece covers what it holds under a split over another grid."""
        if other.members != self.members:
            return whole(len(split))
        if (grid := other.grid) == self.grid:
            return split
        needs = [(rank, [grid.position(rank, axes) for axes in split]) for rank in grid.ranks]
        return _covering(self.grid, list(map(grid.size, split)), needs)

    def holds_more(self, sharding: Any, ndim: int) -> bool:
        """Whether some rank's piece is more than its devices' parts, since those make no box."""
        return _holds_more(self, sharding, ndim)


@lru_cache(maxsize=256)
def ranks_of(mesh: Any) -> Ranks:
    return Ranks(mesh)


@lru_cache(maxsize=4096)
def _for_sharding(ranks: Ranks, sharding: Any, ndim: int) -> Split:
    owners = map(ranks.rank_of, sharding.mesh._flat)
    return _covering(ranks.grid, sharding._counts(ndim), list(zip(owners, sharding._positions(ndim))))


@lru_cache(maxsize=4096)
def _holds_more(ranks: Ranks, sharding: Any, ndim: int) -> bool:
    parts = Counter(rank for rank, _ in set(zip(map(ranks.rank_of, ranks.mesh._flat), sharding._positions(ndim))))
    pieces = ranks.grid.size(sum(ranks.split(sharding, ndim), ()))
    return bool(min(parts.values()) * pieces != np.prod(sharding._counts(ndim)))


def _covering(grid: Grid, counts: Sequence[int], needs: Sequence[tuple[int, Sequence[int]]]) -> Split:
    """An array is cut into `counts` parts along its axes, and each of `needs` is a rank and the position of a part."""
    free, split = [name for name, size in zip(grid.names, grid.sizes) if size > 1], []

    def covers(axes: tuple[Hashable, ...], axis: int) -> bool:
        each, rest = divmod(counts[axis], grid.size(axes))
        held = {rank: at for group in grid.groups(axes) for at, rank in enumerate(group)}
        return not rest and all(position[axis] // each == held[rank] for rank, position in needs)

    for axis in range(len(counts)):
        axes: tuple[Hashable, ...] = ()
        while found := [name for name in free if covers((*axes, name), axis)]:
            axes += (found[0],)
            free.remove(found[0])
        split.append(axes)
    return tuple(split)
