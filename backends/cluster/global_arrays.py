"""Arrays whose pieces lie with several ranks, and how pieces are cut from other arrays and joined again."""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fjax.backends.cluster.grids import Ranks, ranks_of
from fjax.backends.memory.devices import Place
from fjax.backends.memory.placement import Remote, copy, hold, is_borrowed, place_of, put, settle
from fjax.compiler.array import Array, Concrete
from fjax.compiler.errors import ArgumentError, DistributedError, PlacementError
from fjax.compiler.ir import ArrayType
from fjax.compiler.partition import Split
from fjax.compiler.primitives.views import Slice
from fjax.compiler.symbolic.dims import static
from fjax.compiler.tracing import EAGER, concrete, using

Box = tuple[range, ...]  # Some elements of an array: a run along each axis.
Part = tuple[Box, Concrete]


class Global(Remote):
    """This process's pieces of an array on a mesh: one for each of its ranks, which belong to this object alone.

    The sharding of its place says how it is split.
    """

    __slots__ = ("pieces",)

    def __init__(self, place: Place, pieces: Sequence[Concrete]) -> None:
        self.place, self.pieces = place, pieces

    def parts(self, type: ArrayType) -> list[Part]:
        ranks = ranks_of(self.place.sharding.mesh)
        return list(zip(local_boxes(ranks, ranks.split(self.place.sharding, type.ndim), type), self.pieces))

    def can_fetch(self, type: ArrayType) -> bool:
        return _is_whole(self.parts(type), type)

    def fetch(self, type: ArrayType) -> np.ndarray:
        if self.pieces[0].shape == type.shape:
            return _read(self.pieces[0])
        _check_whole(parts := self.parts(type), type)
        return _joined(parts, all_of(type), type)

    @property
    def address(self) -> int:
        raise PlacementError("an array on several devices has no one address.", "Use one of `addressable_shards`.")

    @property
    def is_borrowed(self) -> bool:
        return any(map(is_borrowed, self.pieces))

    def is_ready(self) -> bool:
        return all(each.is_ready() for each in map(settle, self.pieces) if each)

    def wait(self) -> None:
        for each in filter(None, map(settle, self.pieces)):
            each.wait()


def all_of(type: ArrayType) -> Box:
    return tuple(map(range, static(type.shape)))


def box_of(index: Sequence[slice], type: ArrayType) -> Box:
    return tuple(run[each] for run, each in zip(all_of(type), index))


def within(inner: Box, outer: Box) -> Any:
    """The index of a box in an array that holds a larger one."""
    return *(slice(x.start - y.start, x.stop - y.start) for x, y in zip(inner, outer)), ...


def overlap(first: Box, second: Box) -> Box | None:
    box = tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(first, second))
    return box if all(box) else None


@lru_cache(maxsize=4096)
def local_boxes(ranks: Ranks, split: Split, type: ArrayType) -> list[Box]:
    return [box_of(ranks.grid.box(rank, static(type.shape), split), type) for rank, _ in ranks.local]


def is_shared(x: Array) -> bool:
    """Whether it is an array on a mesh of several processes."""
    return type(x) is Concrete and type(x.data) is Global and x.data.place.sharding.mesh.is_multi_process


def parts_of(x: Concrete) -> list[Part]:
    """What this process holds of any array."""
    data = x.live_data()
    return data.parts(x.type) if type(data) is Global else [(all_of(x.type), x)]


def _is_whole(parts: Sequence[Part], type: ArrayType) -> bool:
    return sum(x.size for x in dict(parts).values()) == type.size


def _check_whole(parts: Sequence[Part], type: ArrayType) -> None:
    if not _is_whole(parts, type):
        raise DistributedError(
            f"this array of type {type} spans non-addressable devices: other processes hold parts of it.",
            "Read its `addressable_shards`, or call `multihost_utils.process_allgather(x, tiled=True)` in all of them.",
        )


def _read(x: Concrete) -> np.ndarray:
    return x.data.read(x.type) if isinstance(x.data, Remote) else x.known_value()


def _joined(parts: Sequence[Part], box: Box, type: ArrayType) -> np.ndarray:
    """The elements in a box that the parts cover. Unless that is one of them, they are copied."""
    if (found := dict(reversed(parts)).get(box)) is not None:
        return _read(found)
    value = np.empty(list(map(len, box)), type.dtype)
    for own, x in dict(parts).items():
        if (shared := overlap(own, box)) is not None:
            value[within(shared, box)] = _read(x)[within(shared, own)]
    return value


def cut(parts: Sequence[Part], box: Box, type: ArrayType, place: Place, may_view: bool = False) -> Concrete:
    """The elements in a box that the parts cover, on one device. A part that is just that shares its memory.

    With `may_view`, so does a larger one on the host, all of which then stays alive.
    """
    type = type.with_shape(tuple(map(len, box)))
    around = [(own, x) for own, x in parts if overlap(own, box) == box]
    if not around or not type.size:
        return hold(_joined(parts, box, type), type, place)
    own, x = min(around, key=lambda part: place_of(part[1]).device is not place.device)
    if own == box:
        return put(x, place, type)
    if isinstance(x.data, Remote):
        x = put(x, Place(place_of(x).device, True))  # So that the slice is taken there, whatever mesh is current.
        with using(EAGER):
            x = concrete(Slice(tuple(each.start for each in within(box, own)[:-1]), type.shape, (1,) * len(box))(x))
        return put(x, place, type)
    view = x.known_value()[within(box, own)]
    return hold(view if may_view else view.copy(), type, place)


def _cut_all(parts: Sequence[Part], type: ArrayType, ranks: Ranks, split: Split) -> list[Concrete]:
    boxes = local_boxes(ranks, split, type)
    return [cut(parts, box, type, Place(device, True)) for box, (_, device) in zip(boxes, ranks.local)]


def _gathered(parts: Sequence[Part], type: ArrayType) -> list[Part]:
    from fjax.backends.cluster import mpi

    own = [(box, x.known_value()) for box, x in dict(parts).items()]
    every = mpi.gather_objects(own, f"shares its parts of {type}")
    return [(box, Concrete(value, type.with_shape(value.shape))) for each in every for box, value in each]


def assemble(type: ArrayType, place: Place, parts: Sequence[Part]) -> Concrete:
    """An array in any place, from parts that cover what this process's devices are to hold."""
    if not place.is_global:
        return cut(parts, all_of(type), type, place)
    ranks = ranks_of(place.sharding.mesh)
    if ranks.is_shared and ranks.holds_more(place.sharding, type.ndim):
        parts = _gathered(parts, type)
    return Concrete(Global(place, _cut_all(parts, type, ranks, ranks.split(place.sharding, type.ndim))), type)


def pieces_of(x: Concrete, ranks: Ranks, split: Split) -> Sequence[Concrete]:
    """New pieces of any array, for this process's ranks. If other ranks hold what they need, all send messages."""
    if type(data := x.live_data()) is not Global:
        return _cut_all(parts_of(x), x.type, ranks, split)
    own = ranks_of(data.place.sharding.mesh)
    return recut(data.pieces, x.type, own, own.split(data.place.sharding, x.ndim), ranks, split)


def recut(
    pieces: Sequence[Concrete], type: ArrayType, ranks: Ranks, split: Split, to_ranks: Ranks, to_split: Split
) -> Sequence[Concrete]:
    """The pieces of one split as those of another, which may be over other ranks."""
    if ranks.members == to_ranks.members or ranks.is_shared:
        needed = ranks.matching(to_ranks, to_split)
        if any(new[: len(old)] != old for old, new in zip(split, needed)):
            from fjax.backends.cluster.partitioned import resharding

            run, split = resharding(type, ranks, split, needed), needed
            (pieces,) = run([pieces])
    return _cut_all(list(zip(local_boxes(ranks, split, type), pieces)), type, to_ranks, to_split)


def put_globally(x: Concrete, place: Place, type: ArrayType) -> Concrete:
    """`put`, to or from a place on several ranks."""
    if not place.is_global:
        _check_whole(parts := parts_of(x), x.type)
        return put(cut(parts, all_of(x.type), x.type, place), place, type)
    ranks = ranks_of(place.sharding.mesh)
    return Concrete(Global(place, pieces_of(x, ranks, ranks.split(place.sharding, x.ndim))), type)


def copy_globally(x: Concrete, place: Place) -> Concrete:
    """`copy`, likewise."""
    if type(data := (there := put_globally(x, place, x.type)).data) is not Global:
        return copy(there, place)
    return Concrete(Global(place, [copy(piece, place_of(piece)) for piece in data.pieces]), x.type)


def check_same_everywhere(arrays: Sequence[Concrete], where: str) -> None:
    """Each process is about to take its part of these, so all must have the same."""
    from fjax.backends.cluster import mpi

    own = [zlib.crc32(x.known_value().ravel().view(np.uint8).data) for x in arrays]
    types = ", ".join(str(x.type) for x in arrays[:8])
    first, *others = mpi.gather_objects(own, f"passes {len(arrays)} whole arrays to {where}: {types}")
    for rank, each in enumerate(others, 1):
        if differing := [x for x, one, other in zip(arrays, first, each) if one != other]:
            raise ArgumentError(
                f"{where} got an array of type {differing[0].type} that is not the same in processes 0 and {rank}.",
                "If each process has a part of its own, join them with `fjax.make_array_from_process_local_data`.",
            )
