"""Makes a sharded array from its parts, and takes one apart."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fjax._api.arguments import leaf_names, map_leaves
from fjax._api.config.devices import Shard, placed, to_device
from fjax._api.meshes.constraints import on_current_mesh, place_for
from fjax.backends.cluster.global_arrays import Box, Global, assemble, box_of, cut, parts_of
from fjax.backends.cluster.grids import ranks_of
from fjax.backends.cluster.topology import topology
from fjax.backends.memory.devices import Device, Place
from fjax.backends.memory.placement import place_of, put
from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete, as_array
from fjax.compiler.errors import ArgumentError, ShapeError
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitives import views
from fjax.compiler.symbolic.dims import Shape, static
from fjax.compiler.tracing import concrete
from fjax.sharding._base import Index, Sharding
from fjax.sharding._layout import Format
from fjax.sharding._named import PartitionSpec
from fjax.tree_util import tree_flatten
from fjax.tree_util._mapping import repeat_prefix


def shards_of(x: Concrete, sharding: Sharding) -> list[Shard]:
    """Each device's part, committed to it. Those of other processes have no data."""
    shards, seen, parts = [], Counter[Box](), parts_of(x)
    for device, index in sharding.devices_indices_map(x.shape).items():
        box, is_own = box_of(index, x.type), device.process_index == topology.rank
        data: Any = cut(parts, box, x.type, Place(device, True), may_view=True) if is_own else None
        shards.append(Shard(device, index, seen[box], data))
        seen[box] += 1
    return shards


def filled_in_pieces(value: Array, shape: Shape, target: Any, where: str) -> Array:
    """A scalar, broadcast and placed. No rank makes more than its own piece."""
    if (place := place_for(value, shape, target, where)) is None or not place.is_global:
        return placed(views.broadcast_to(value, shape), target, where)
    sharding, ranks = place.sharding._imposed_on(None, shape), ranks_of(place.sharding.mesh)
    own = ranks.grid.piece_shape(shape, ranks.split(sharding, len(shape)))
    pieces = [views.broadcast_to(put(concrete(value), Place(device, True)), own) for _, device in ranks.local]
    return Concrete(Global(sharding._place(), list(map(concrete, pieces))), value.type.with_shape(shape))


def _usable(sharding: Any, where: str) -> Sharding:
    if isinstance(sharding, Format):
        sharding = sharding._row_major_sharding(where)
    if isinstance(sharding, PartitionSpec):
        sharding = on_current_mesh(sharding, where)
    if not isinstance(sharding, Sharding):
        raise ArgumentError(f"{where} needs a sharding, and got {sharding!r:.60}.", "Pass a `NamedSharding`.")
    to_device(sharding, where)
    return sharding


def _assembled(
    shape: Sequence[int], sharding: Sharding, parts: Sequence[tuple[Index, Any]], dtype: Any, where: str
) -> Array:
    """From the parts of this process's devices."""
    shape, first = tuple(shape), parts[0][1]
    wanted = first.type.dtype if dtype is None else dtypes.canonical(dtype)
    for _, part in parts:
        if part.shape != sharding.shard_shape(shape) or part.type.dtype != wanted:
            raise ShapeError(
                f"{where} got a part that is {part.type}, for an array of shape {shape} with {sharding}.",
                f"Each part must have the shape {sharding.shard_shape(shape)} and the dtype {wanted.name}.",
            )
    type = first.type.with_shape(shape)
    return _from_parts(type, sharding, [(box_of(index, type), part) for index, part in parts], where)


def _from_parts(type: ArrayType, sharding: Sharding, parts: Sequence[tuple[Box, Array]], where: str) -> Array:
    if all(x.shape == type.shape for _, x in parts) and not sharding._spans_ranks:
        return placed(parts[0][1], sharding, where)
    for _, x in parts:
        if not isinstance(x, Concrete):
            x.known_value("array")  # A tracer has no memory, and explains that.
    place = Place(to_device(sharding, where), True, sharding)
    return assemble(type, place, [(box, concrete(x)) for box, x in parts])


def _own(part: Any) -> Array:
    """Under `set_mesh`, what a process computes for itself counts as replicated. This is its own copy."""
    x = as_array(part)
    return (
        put(concrete(x), place._replace(sharding=None))
        if (place := place_of(x)).is_global and type(x) is Concrete
        else x
    )


def make_array_from_callback(
    shape: Sequence[int], sharding: Any, data_callback: Callable[[Index], Any], dtype: Any = None
) -> Array:
    """An array with this sharding, each of whose local parts `data_callback` gives for its index, a tuple of slices."""
    sharding, type = _usable(sharding, where := "make_array_from_callback"), ArrayType(tuple(shape), dtypes.BOOL)
    distinct = {box_of(index, type): index for index in sharding.addressable_devices_indices_map(type.shape).values()}
    return _assembled(
        shape, sharding, [(index, _own(data_callback(index))) for index in distinct.values()], dtype, where
    )


def make_array_from_single_device_arrays(
    shape: Sequence[int], sharding: Any, arrays: Sequence[Array], *, dtype: Any = None
) -> Array:
    """An array with this sharding, from one part on each of its devices in this process, in any order."""
    sharding = _usable(sharding, where := "make_array_from_single_device_arrays")
    parts = {place_of(x).device: x for x in arrays if isinstance(x, Array)}
    if len(parts) != len(arrays) or parts.keys() != sharding.addressable_devices:
        raise ArgumentError(
            f"{where} needs one array on each local device of {sharding}, and got {len(arrays)}, on {list(parts)}.",
            "Put each part on its device with `fjax.device_put`.",
        )
    indices = sharding.addressable_devices_indices_map(tuple(shape))
    return _assembled(
        shape, sharding, [(index, _own(parts[device])) for device, index in indices.items()], dtype, where
    )


def _local_positions(sharding: Sharding, ndim: int) -> list[list[int]]:
    """Along each axis, which of the parts this process holds."""
    pairs = zip(sharding._device_assignment, sharding._positions(ndim))
    own = [position for device, position in pairs if device.process_index == topology.rank]
    return [sorted(set(along)) for along in zip(*own)]


def _local_boxes(sharding: Sharding, type: ArrayType) -> dict[Device, tuple[Box, Box]]:
    """Where each local device's part lies: in the array, and among this process's parts when those are joined."""
    held, sizes = _local_positions(sharding, type.ndim), static(sharding.shard_shape(type.shape))
    box = lambda position: tuple(range(at * size, (at + 1) * size) for at, size in zip(position, sizes))
    return {
        device: (box(position), box(map(list.index, held, position)))
        for device, position in zip(sharding._device_assignment, sharding._positions(type.ndim))
        if device.process_index == topology.rank
    }


def from_local(x: Array, sharding: Sharding, shape: Sequence[int] | None, where: str) -> Array:
    """The array of which this process has `x`: along each axis its own parts in order, or with `shape` perhaps all."""
    if sharding.is_fully_addressable and (shape is None or tuple(shape) == x.shape):
        return placed(x, sharding, where)
    held, counts = list(map(len, _local_positions(sharding, x.ndim))), sharding._counts(x.ndim)
    joined = tuple(size // own * count for size, own, count in zip(x.shape, held, counts))
    type = x.type.with_shape(joined if shape is None else tuple(shape))
    is_local = lambda size, whole, own, count: size * count == whole * own
    are_local = list(map(is_local, x.shape, type.shape, held, counts))
    if x.ndim != type.ndim or not all(each or n == m for each, n, m in zip(are_local, x.shape, type.shape)):
        raise ShapeError(
            f"{where} got {x.type}, for an array{'' if shape is None else f' of shape {shape}'} with {sharding}.",
            f"Along its axes, this process holds {held} of {list(counts)} equal parts. Pass just those.",
        )
    if not isinstance(x := _own(x), Concrete):
        x.known_value("array")  # A tracer has no memory, and explains that.
    parts, source = [], parts_of(concrete(x))
    for device, (box, local) in _local_boxes(sharding, type).items():
        within = tuple(own if each else run for each, own, run in zip(are_local, local, box))
        parts.append((box, cut(source, within, x.type, Place(device, True), may_view=all(are_local))))
    return _from_parts(type, sharding, parts, where)


def to_local(x: Concrete, sharding: Any) -> Array:
    """The inverse of `from_local`, on this process's block of the mesh."""
    local, source = sharding.update(mesh=sharding.mesh.local_mesh), parts_of(x)
    held = map(len, _local_positions(sharding, x.ndim))
    type = x.type.with_shape(tuple(size * own for size, own in zip(sharding.shard_shape(x.shape), held)))
    boxes = _local_boxes(sharding, x.type).items()
    parts = [(own, cut(source, box, x.type, Place(device, True), may_view=True)) for device, (box, own) in boxes]
    return assemble(type, local._place(), parts)


def make_array_from_process_local_data(sharding: Any, local_data: Any, global_shape: Any = None) -> Any:
    """Arrays with this sharding, from the parts that this process's devices hold of each, joined in order.

    Processes whose devices hold the same part must pass the same values. With `global_shape`, an axis may be whole.
    """
    leaves, structure = tree_flatten(local_data)
    where, arrays = "make_array_from_process_local_data", list(map(as_array, leaves))
    is_shape = isinstance(global_shape, tuple) and all(isinstance(size, int | np.integer) for size in global_shape)
    shapes = [global_shape] * len(leaves) if is_shape or global_shape is None else structure.flatten_up_to(global_shape)
    targets = [_usable(each, where) for each in repeat_prefix(sharding, local_data, "`sharding`", "`local_data`")]
    join, names = partial(from_local, where=where), lambda: leaf_names(local_data, "local_data")
    return structure.unflatten(map_leaves(join, names, arrays, targets, shapes))
