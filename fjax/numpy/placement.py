"""The members of `Array` that say where it is, and move it."""

from typing import Any

import numpy as np

from fjax._api.config.devices import Shard, placed
from fjax._api.shapes import typeof
from fjax._base.operands import reject
from fjax.backends.memory import placement
from fjax.backends.memory.devices import Device, defaults
from fjax.compiler.array import Array, Concrete, committed_place
from fjax.compiler.tracing import concrete
from fjax.compiler.transforms.forward import Dual
from fjax.sharding import Sharding, SingleDeviceSharding


def _device(self: Array) -> Device:
    """The device that holds the array. Inside `jit`, it is the default one."""
    return _device(self.primal) if isinstance(self, Dual) else placement.place_of(self).device


def _sharding(self: Array) -> Sharding:
    if isinstance(self, Dual):
        return _sharding(self.primal)
    place = placement.place_of(self)
    return place.sharding or SingleDeviceSharding(place.device)


def _format(self: Array) -> Any:
    """Its sharding and its layout in memory."""
    from fjax.sharding._layout import format_of

    return format_of(_sharding(self), self.ndim)


def _settle(self: Array) -> placement.Remote | None:
    if type(self) is Concrete:
        return placement.settle(self)
    self.known_value("array")  # A tracer has no memory, and explains that.
    return None


def _block_until_ready(self: Array) -> Array:
    """The array, once it has been computed and is on its device."""
    if type(self) is Concrete and type(self.data) is np.ndarray and defaults().is_host:
        return self
    if resident := _settle(self):
        resident.wait()
    return self


def _is_ready(self: Array) -> bool:
    """Whether the array has been computed. On a GPU, that is known only once all work given to it is done."""
    resident = _settle(self)
    return resident is None or resident.is_ready()


def _copy_to_host_async(self: Array) -> None:
    """A hint. An array is copied to the host when it is first read there."""
    _settle(self)


def _addressable_shards(self: Array) -> list[Shard]:
    """The part on each device of this process."""
    return [shard for shard in _shards(self) if shard.data is not None]


def _shards(self: Array) -> list[Shard]:
    """The part on each device. An array on one device is its only shard."""
    _settle(self)
    if (sharding := placement.place_of(self).sharding) is not None:
        from fjax._api.meshes.assembly import shards_of

        return shards_of(concrete(self), sharding)
    return [Shard(_device(self), (slice(None),) * self.ndim, 0, self)]


def _to_device(self: Array, device: Any, /, *, stream: Any = None) -> Array:
    """The array, committed to a device."""
    reject("to_device", stream=stream)
    return placed(self, device, "to_device")


def _address(self: Array) -> int:
    """Where the elements start in their device's memory."""
    resident = placement.settle(self) if type(self) is Concrete else None
    return self.known_value("array").ctypes.data if resident is None else resident.address


MEMBERS: dict[str, Any] = {
    "addressable_data": lambda self, index: _addressable_shards(self)[index].data,
    "addressable_shards": property(_addressable_shards),
    "aval": property(typeof),
    "block_until_ready": _block_until_ready,
    "committed": property(
        lambda self: committed_place(self) is not None, doc="Whether computations on the array must run on its device."
    ),
    "copy_to_host_async": _copy_to_host_async,
    "device": property(lambda self: sharding if (sharding := _sharding(self)).num_devices > 1 else _device(self)),
    "devices": lambda self: _sharding(self).device_set,
    "format": property(_format),
    "global_shards": property(_shards),
    "is_fully_addressable": property(lambda self: _sharding(self).is_fully_addressable),
    "is_fully_replicated": property(lambda self: _sharding(self).is_fully_replicated),
    "is_ready": _is_ready,
    "on_device_size_in_bytes": lambda self: self.nbytes,
    "platform": lambda self: _device(self).platform,
    "sharding": property(_sharding),
    "to_device": _to_device,
    "unsafe_buffer_pointer": _address,
}
