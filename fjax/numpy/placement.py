"""The members of `Array` that say where it is. Every array is whole, computed, and in the memory of the one CPU."""

from typing import Any, NamedTuple

from fjax._api.devices import Device, check_placement, devices
from fjax._api.shapes import typeof
from fjax._operands import reject
from fjax.compiler.array import Array


def check_place(function: str, device: Any, out_sharding: Any = None) -> None:
    """Accepts any device for a new array, since all of them share one memory."""
    if device is not None or out_sharding is not None:
        check_placement((device, out_sharding), function)


class Shard(NamedTuple):
    """The part of an array that one device holds, which is all of it."""

    device: Device
    index: tuple[slice, ...]  # type: ignore[assignment]
    replica_id: int
    data: Array


def _shards(self: Array) -> list[Shard]:
    """The array as its only shard."""
    return [Shard(devices()[0], (slice(None),) * self.ndim, 0, self.block_until_ready())]


def _to_device(self: Array, device: Any, /, *, stream: Any = None) -> Array:
    """The array itself, which every device can read."""
    reject("to_device", stream=stream)
    check_placement(device, "to_device")
    return self


def _copy_to_host_async(self: Array) -> None:
    """Does nothing: the array is in the host's memory already."""
    self.block_until_ready()


def _is_ready(self: Array) -> bool:
    """True, since a call returns only once its results are computed."""
    self.block_until_ready()
    return True


MEMBERS: dict[str, Any] = {
    "addressable_data": lambda self, index: _shards(self)[index].data,
    "addressable_shards": property(_shards),
    "aval": property(typeof),
    "committed": False,
    "copy_to_host_async": _copy_to_host_async,
    "global_shards": property(_shards),
    "is_fully_addressable": True,
    "is_fully_replicated": True,
    "is_ready": _is_ready,
    "on_device_size_in_bytes": lambda self: self.nbytes,
    "platform": lambda self: Device.platform,
    "to_device": _to_device,
    "unsafe_buffer_pointer": lambda self: self.known_value("array").ctypes.data,
}
