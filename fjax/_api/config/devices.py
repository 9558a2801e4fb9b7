"""Lists the devices of the job, and puts arrays on them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fjax._api.arguments import check_not_deleted, flatten_arrays, leaf_names, map_leaves
from fjax.backends.backend import backends_in_use
from fjax.backends.cluster.topology import topology
from fjax.backends.memory import placement
from fjax.backends.memory.devices import Device, Place, defaults, devices_of, in_process
from fjax.backends.memory.placement import spanning_meshes
from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete, committed_place
from fjax.compiler.config import settings
from fjax.compiler.errors import ArgumentError, UnsupportedError
from fjax.compiler.primitives import views
from fjax.compiler.primitives.transfer import Transfer
from fjax.compiler.promotion import promote_dtypes, to_array
from fjax.compiler.symbolic.dims import Shape
from fjax.compiler.tracing import EAGER, Tracer, concrete, state
from fjax.sharding import Sharding, SingleDeviceSharding
from fjax.tree_util import tree_leaves, tree_map
from fjax.tree_util._mapping import repeat_prefix


class Shard(NamedTuple):
    """The part of an array that one device holds."""

    device: Device
    index: tuple[slice, ...]  # type: ignore[assignment]
    replica_id: int
    data: Array


def devices(backend: str | None = None) -> list[Device]:
    """The devices of all processes on a platform, "cpu" or "cuda" (also "gpu"), or on the default one.

    The CPU is one device in each process, unless `config.update("jax_num_cpu_devices", n)` asked for more.
    """
    return [device for rank in range(topology.count) for device in local_devices(rank, backend)]


def local_devices(
    process_index: int | None = None, backend: str | None = None, host_id: int | None = None
) -> list[Device]:
    """The devices of one process, by default this one. Only its own can hold its arrays."""
    rank = next(each for each in (process_index, host_id, topology.rank) if each is not None)
    if rank not in range(topology.count):
        raise ArgumentError(f"there is no process {rank}.", f"The last one has index {topology.count - 1}.")
    own = devices_of(default_backend() if backend is None else backend)
    return own if rank == topology.rank else [in_process(device, rank) for device in own]


def device_count(backend: str | None = None) -> int:
    """The number of devices of all processes."""
    return topology.count * local_device_count(backend)


def local_device_count(backend: str | None = None) -> int:
    """The number of devices of this process."""
    return len(local_devices(backend=backend))


def default_backend() -> str:
    """The platform that computations run on by default: "gpu" if there is a working one, and otherwise "cpu".

    The environment variable `FJAX_PLATFORM`, set to "cpu" or "cuda", overrides that.
    """
    return defaults().home.device.platform


def process_index(backend: str | None = None) -> int:
    """The number of this process: its MPI rank after `distributed.initialize`, and otherwise 0."""
    return topology.rank


def process_indices(backend: str | None = None) -> list[int]:
    """The numbers of all processes."""
    return list(range(topology.count))


def process_count(backend: str | None = None) -> int:
    """The number of processes: that of the MPI job after `distributed.initialize`, and otherwise 1."""
    return topology.count


def to_device(placement: Any, where: str) -> Device:
    """A device, or the one of this process that stands for those of a sharding."""
    device = placement
    if isinstance(placement, Sharding):
        mesh = getattr(placement, "mesh", None)
        device = mesh._first_device() if placement._spans_ranks and mesh else placement._device_assignment[0]
    if not isinstance(device, Device):
        raise ArgumentError(f"{where} cannot place an array on {placement!r:.60}.", "Pass one of `fjax.devices()`.")
    if device.process_index != topology.rank:
        raise ArgumentError(
            f"{where} cannot place an array of process {topology.rank} on {device}, of process {device.process_index}.",
            "Pass one of `fjax.local_devices()`.",
        )
    return device


def named_devices(placements: Any, where: str) -> list[Device]:
    """The distinct devices in a pytree of devices, shardings and None."""
    return list(dict.fromkeys([to_device(leaf, where) for leaf in tree_leaves(placements)]))


def one_device(placements: Any, where: str) -> Device | None:
    found = named_devices(placements, where)
    if len(found) > 1:
        raise UnsupportedError(
            f"{where} runs on one device, and was given {' and '.join(map(str, found))}.",
            "Name one, and move the results with `device_put`.",
        )
    return found[0] if found else None


def placed(x: Array, placement: Any, where: str) -> Array:
    """The array, committed to a device, a sharding or a spec over the current mesh, unless that is None."""
    if placement is None:
        return x
    if is_one_device(placement):
        return Transfer(Place(to_device(placement, where), True))(x)
    from fjax._api.meshes.constraints import place_for

    place = place_for(x, x.shape, placement, where)
    return x if place is None else Transfer(place)(x)


def filled(value: Array, shape: Shape, placement: Any, where: str) -> Array:
    """The value, broadcast to a shape and `placed`. On one device, it is made there."""
    if placement is None or is_one_device(placement):
        return views.broadcast_to(placed(value, placement, where), shape)
    if spanning_meshes and state.trace is EAGER and not value.ndim:
        from fjax._api.meshes.assembly import filled_in_pieces

        return filled_in_pieces(value, shape, placement, where)
    return placed(views.broadcast_to(value, shape), placement, where)


def is_one_device(placement: Any) -> bool:
    """Whether it is a device, or a sharding that says no more than one."""
    is_single = isinstance(placement, SingleDeviceSharding) and placement.memory_kind == "device"
    return is_single or isinstance(placement, Device)


def beside(x: Array, other: Any) -> Array:
    """The array, on the device that another one is committed to, if any. In `shard_map` it varies as that does."""
    if isinstance(other, Tracer) and settings().checked_axes:
        from fjax.compiler.primitives.variance import following

        return following(x, other)
    place = committed_place(other)
    return x if place is None else Transfer(placement.unsplit(place))(x)


def adopted(x: Array) -> Array:
    """An array that was just made from values on the host, where `set_mesh` or `default_device` says."""
    if defaults().is_home or state.trace is not EAGER or type(x) is not Concrete or committed_place(x):
        return x
    return placement.moved(x, defaults().place)


def _put(leaf: Any, array: Array, target: Any) -> Array:
    if target is not None or isinstance(leaf, Array) or settings().mesh is not None:
        return placed(array, target, "device_put")
    if type(array := adopted(array)) is Concrete and state.trace is EAGER:
        placement.settle(array)
    return array


def device_put(x: Any, device: Any = None, *, src: Any = None, donate: Any = False, may_alias: Any = None) -> Any:
    """The leaves of a pytree as arrays, committed to `device`: a device, a sharding, or a prefix tree of these.

    Whatever is computed from a committed array runs on its device. With no device, arrays stay where they are, and
    other leaves go to the default device, uncommitted. For a sharding over several processes, all of them pass the
    same whole array. Inside `jit` a sharding is a constraint, and nothing else moves. The other options are hints.
    """
    named_devices([each for each in tree_leaves((device, src)) if is_one_device(each)], "device_put")
    (given, structure), names = flatten_arrays(x, "x", "device_put"), lambda: leaf_names(x, "x")
    check_not_deleted(given, names, "device_put")
    targets = repeat_prefix(device, x, "`device`", "`x`")
    arrays = map_leaves(_put, names, tree_leaves(x), given, targets)
    if spanning_meshes and topology.count > 1:
        from fjax.backends.cluster.global_arrays import check_same_everywhere, is_shared

        if wholes := [concrete(old) for old, new in zip(given, arrays) if is_shared(new) and not is_shared(old)]:
            check_same_everywhere(wholes, "device_put")
    return structure.unflatten(arrays)


def device_put_sharded(shards: Sequence[Any], devices: Sequence[Device]) -> Any:
    """Stacks one pytree for each device along a new first axis, as `pmap` takes them. Each GPU holds its own."""
    named = named_devices(devices, "device_put_sharded")
    if len(shards) != len(devices) or not shards:
        raise ArgumentError(f"there are {len(shards)} shards for {len(devices)} devices.", "Pass one for each device.")
    # Like the arguments of `pmap`, which may be anywhere on its platform, it is committed only if it has to be.
    first = to_device(devices[0], "device_put_sharded")
    is_committed = first.platform != defaults().place.device.platform
    gather = Transfer(Place(first, is_committed))
    is_spread = state.trace is EAGER and 1 < len(devices) == sum(not device.backend.is_host for device in named)

    def stack(*leaves: Any) -> Array:
        if is_spread:
            from fjax._api.meshes import slices

            return slices.stack(list(map(concrete, promote_dtypes(*map(to_array, leaves)))), named)
        parts = promote_dtypes(*(gather(to_array(leaf)) for leaf in leaves))
        return views.Concatenate(0)(*(views.reshape(x, (1, *x.shape)) for x in parts))

    return tree_map(stack, *shards)


def device_put_replicated(x: Any, devices: Sequence[Device]) -> Any:
    """Repeats each leaf once for each device, along a new first axis."""
    return device_put_sharded([x] * len(devices), devices)


def device_get(x: Any) -> Any:
    """The pytree with each array as a read-only NumPy array. Other leaves, keys and tracers stay as they are."""
    is_numbers = lambda leaf: isinstance(leaf, Concrete) and leaf.dtype != dtypes.KEY
    return tree_map(lambda leaf: np.asarray(leaf) if is_numbers(leaf) else leaf, x)


def copy_to_host_async(x: Any) -> Any:
    """Returns its argument. It is a hint: an array is copied to the host when it is first read there."""
    return x


def effects_barrier() -> None:
    """Waits for all work on the GPUs. A call returns only after all of its callbacks have run."""
    for backend in backends_in_use():
        backend.synchronize()
