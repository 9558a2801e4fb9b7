"""Boxes, which are a range along each axis of an array: those that ranks hold, and where they lie in a file."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fjax.backends.cluster.global_arrays import Box, box_of, overlap, within
from fjax.backends.cluster.topology import topology
from fjax.backends.memory.devices import Device
from fjax.compiler.array import Array
from fjax.compiler.config import settings
from fjax.compiler.ir import ArrayType
from fjax.compiler.tracing import Tracer
from fjax.sharding import NamedSharding
from fjax.sharding._mesh import Mesh
from fjax.tree_util import tree_leaves


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def span(box: Box, shape: Sequence[int]) -> range:
    """The row-major positions from its first element to its last."""
    position = lambda end: sum(each[end] * math.prod(shape[axis + 1 :]) for axis, each in enumerate(box))
    return range(position(0), position(-1) + 1) if all(box) else range(0)


def fill(target: np.ndarray, box: Box, shape: Sequence[int], first: int, run: np.ndarray) -> None:
    """Copies what lies in the box of a row-major run of an array's elements, which starts at the position `first`."""
    row = math.prod(shape[1:])
    while len(run):
        index, offset = divmod(first, row)
        rows = 0 if offset else len(run) // row
        taken = rows * row or min(row - offset, len(run))
        if not rows and index in box[0]:
            fill(target[index - box[0].start], box[1:], shape[1:], offset, run[:taken])
        elif rows and (common := overlap(box, given := (range(index, index + rows), *map(range, shape[1:])))):
            target[within(common, box)] = run[:taken].reshape(shape_of(given))[within(common, given)]
        first, run = first + taken, run[taken:]


def slabs(shape: Sequence[int], most: int, pieces: Iterable[Box]) -> Iterator[Box]:
    """Boxes of at most so many elements that lie end to end. Where it can, a slab ends with one of the `pieces`."""
    if 0 in shape:
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = most // math.prod(shape[axis + 1 :])
    stretches = sorted({piece[axis] for piece in pieces}, key=lambda stretch: stretch.start)
    for outer in itertools.product(*map(range, shape[:axis])):
        for stretch in stretches:
            for start in range(0, len(stretch), step):
                yield *(range(i, i + 1) for i in outer), stretch[start : start + step], *map(range, shape[axis + 1 :])


def sharding_of(leaf: Any) -> NamedSharding | None:
    """That of an array, or of its description, if it is on a mesh of devices."""
    if isinstance(leaf, Tracer) or (isinstance(leaf, Array) and leaf.is_deleted()):
        return None
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    if isinstance(sharding.mesh, Mesh):
        return sharding
    mesh = settings().mesh
    return sharding.update(mesh=mesh) if mesh and mesh.shape_tuple == sharding.mesh.shape_tuple else None


def is_split(leaf: Any) -> bool:
    """Whether a leaf is on a mesh of several processes, and not whole on each device."""
    if topology.count == 1 or (sharding := sharding_of(leaf)) is None:
        return False
    return not (sharding.is_fully_addressable or sharding.is_fully_replicated)


def holds_split(tree: Any) -> bool:
    return any(map(is_split, tree_leaves(tree)))


def owners(x: Any) -> dict[Box, Device]:
    """The distinct pieces of an array, each with the first device that holds it."""
    found: dict[Box, Device] = {}
    for device, index in x.sharding.devices_indices_map(x.shape).items():
        found.setdefault(box_of(index, x.type), device)
    return found


def owned_pieces(x: Any) -> dict[Box, Array]:
    """Those of which this process is the owner."""
    held = {shard.device: shard.data for shard in x.addressable_shards}
    return {box: held[device] for box, device in owners(x).items() if device in held}


def needed(leaf: Any) -> Box | None:
    """The least box around all that this process holds of a leaf. None stands for all of it."""
    if not is_split(leaf) or (sharding := sharding_of(leaf)) is None:
        return None
    type = ArrayType(leaf.shape, leaf.dtype)
    own = [box_of(index, type) for index in sharding.addressable_devices_indices_map(leaf.shape).values()]
    ends = lambda axis, end: (getattr(box[axis], end) for box in own)
    return tuple(range(min(ends(i, "start")), max(ends(i, "stop"))) for i in range(leaf.ndim))
