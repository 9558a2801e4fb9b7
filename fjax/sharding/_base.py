"""What every sharding can say, and the sharding of an array that is whole on one device."""

from typing import Any

from fjax.backends.cluster.topology import topology
from fjax.backends.memory.devices import Device
from fjax.compiler.array import JaxProbe
from fjax.compiler.errors import ArgumentError
from fjax.compiler.symbolic.dims import Shape

__all__ = ["Sharding", "SingleDeviceSharding", "make_single_device_sharding"]

Index = tuple[slice, ...]


class Sharding:
    """Says which part of an array each device holds."""

    memory_kind: str | None
    _is_concrete = JaxProbe()  # It is all that JAX's `zeros_like` looks at.
    _spans_ranks = False  # Whether its devices are several GPUs, or belong to several processes.

    @property
    def _device_assignment(self) -> tuple[Device, ...]:
        """Its devices, in order. Orbax reads this and the next."""
        raise NotImplementedError

    @property
    def _addressable_device_assignment(self) -> tuple[Device, ...]:
        return tuple(device for device in self._device_assignment if device.process_index == topology.rank)

    def _counts(self, ndim: int) -> tuple[int, ...]:
        """Into how many parts each axis is cut."""
        return (1,) * ndim

    def _positions(self, ndim: int) -> list[tuple[int, ...]]:
        """For each device, which part along each axis it holds."""
        return [(0,) * ndim] * self.num_devices

    def with_memory_kind(self, kind: str) -> "Sharding":
        raise NotImplementedError

    @property
    def device_set(self) -> set[Device]:
        return set(self._device_assignment)

    @property
    def addressable_devices(self) -> set[Device]:
        """Those of this process."""
        return set(self._addressable_device_assignment)

    @property
    def num_devices(self) -> int:
        return len(self._device_assignment)

    @property
    def has_addressable_devices(self) -> bool:
        return bool(self._addressable_device_assignment)

    @property
    def is_fully_addressable(self) -> bool:
        return self._addressable_device_assignment == self._device_assignment

    @property
    def is_fully_replicated(self) -> bool:
        """Whether each device holds all of the array."""
        return True

    def shard_shape(self, global_shape: Shape) -> Shape:
        """The shape of each device's part."""
        counts = self._counts(len(global_shape))
        for axis, (size, count) in enumerate(zip(global_shape, counts)):
            if size % count != 0:
                raise ArgumentError(
                    f"{self} cuts axis {axis} of the shape {tuple(global_shape)} into {count} parts, "
                    f"and {size} is not divisible by {count}.",
                    "Pad that axis, or split another one.",
                )
        return tuple(size // count for size, count in zip(global_shape, counts))

    def devices_indices_map(self, global_shape: Shape) -> dict[Device, Index]:
        """Each device's part, as an index into the array."""
        sizes, counts = self.shard_shape(global_shape), self._counts(ndim := len(global_shape))
        part = lambda at, size, count: slice(None) if count == 1 else slice(at * size, (at + 1) * size)
        indices = (tuple(map(part, position, sizes, counts)) for position in self._positions(ndim))
        return dict(zip(self._device_assignment, indices))

    def addressable_devices_indices_map(self, global_shape: Shape) -> dict[Device, Index]:
        own = self.addressable_devices
        return {device: index for device, index in self.devices_indices_map(global_shape).items() if device in own}

    def is_equivalent_to(self, other: "Sharding", ndim: int) -> bool:
        """Whether both put the same parts of an array with `ndim` axes in the same memories."""
        layout = lambda x: (x.memory_kind, x._device_assignment, x._positions(ndim))
        return layout(self) == layout(other)

    def check_compatible_aval(self, aval_shape: Shape) -> None:
        """Raises an error if it speaks of more axes than the shape has."""
        self._counts(len(aval_shape))


class SingleDeviceSharding(Sharding):
    """The whole array on one device."""

    def __init__(self, device: Device, *, memory_kind: str | None = None) -> None:
        if not isinstance(device, Device):
            raise ArgumentError(f"{device!r:.60} is not a device.", "Pass one of `fjax.devices()`.")
        self.device, self.memory_kind = device, "device" if memory_kind is None else device.memory(memory_kind).kind

    @property
    def _device_assignment(self) -> tuple[Device, ...]:
        return (self.device,)

    def with_memory_kind(self, kind: str) -> "SingleDeviceSharding":
        return SingleDeviceSharding(self.device, memory_kind=kind)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, SingleDeviceSharding) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.device, self.memory_kind))

    def __repr__(self) -> str:
        return f"SingleDeviceSharding(device={self.device!r}, memory_kind={self.memory_kind})"


def make_single_device_sharding(device: Device, *, memory_kind: str | None = None) -> SingleDeviceSharding:
    """The sharding of an array that is whole on `device`."""
    return SingleDeviceSharding(device, memory_kind=memory_kind)
