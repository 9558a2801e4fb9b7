"""Meshes: grids of devices whose axes have names."""

import enum
import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ContextDecorator
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from fjax.backends.cluster.topology import topology
from fjax.backends.memory.devices import Device, Place
from fjax.backends.memory.placement import meshes, spanning_meshes
from fjax.compiler.config import changed
from fjax.compiler.errors import ArgumentError

__all__ = ["AbstractDevice", "AbstractMesh", "AxisType", "Mesh"]


class AxisType(enum.Enum):
    """Who decides how arrays are split along an axis: the compiler, their types, or the body of a `shard_map`."""

    Auto = enum.auto()
    Explicit = enum.auto()
    Manual = enum.auto()

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class AbstractDevice:
    """A kind of device."""

    device_kind: str
    num_cores: int | None
    platform: str


AxisTypes = AxisType | Sequence[AxisType] | None


class _Grid:
    """The axes of a mesh. It is immutable, and equal to any other of its class with the same `_key`."""

    _spans_ranks = False  # Whether its devices are several GPUs, or belong to several processes.

    def __init__(self, sizes: Sequence[int], names: Sequence[Hashable] | str, types: AxisTypes, rest: Hashable) -> None:
        self.axis_sizes, self.axis_names = tuple(sizes), (names,) if isinstance(names, str) else tuple(names)
        types = [AxisType.Auto] * len(sizes) if types is None else [types] if isinstance(types, AxisType) else types
        self.axis_types = tuple(types)
        if len(self.axis_names) != len(sizes) or len(set(self.axis_names) - {None}) != len(sizes):
            raise ArgumentError(
                f"a mesh of shape {self.axis_sizes} cannot have the axis names {self.axis_names}.",
                "Give each axis one name of its own.",
            )
        if len(types) != len(sizes) or not all(isinstance(each, AxisType) for each in types):
            raise ArgumentError(
                f"a mesh with the axes {self.axis_names} cannot have the `axis_types` {types}.",
                "Give one `sharding.AxisType` for each axis.",
            )
        self._key = (self.axis_sizes, self.axis_names, self.axis_types, rest)
        self._hash = hash(self._key)
        if sizes:
            meshes.add(self)

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    @property
    def shape_tuple(self) -> tuple[tuple[Hashable, int], ...]:
        return tuple(zip(self.axis_names, self.axis_sizes))

    @property
    def shape(self) -> OrderedDict[Hashable, int]:
        return OrderedDict(self.shape_tuple)

    @property
    def size(self) -> int:
        return math.prod(self.axis_sizes) if self.axis_sizes else 0

    @property
    def empty(self) -> bool:
        return self.size == 0

    def _axes_of(self, type: AxisType) -> tuple[Hashable, ...]:
        return tuple(name for name, each in zip(self.axis_names, self.axis_types) if each is type)

    auto_axes = property(lambda self: self._axes_of(AxisType.Auto))
    explicit_axes = property(lambda self: self._axes_of(AxisType.Explicit))
    manual_axes = property(lambda self: self._axes_of(AxisType.Manual))
    are_all_axes_auto = property(lambda self: set(self.axis_types) == {AxisType.Auto})
    are_all_axes_explicit = property(lambda self: set(self.axis_types) == {AxisType.Explicit})
    are_all_axes_manual = property(lambda self: set(self.axis_types) == {AxisType.Manual})

    def _axes_text(self) -> str:
        sizes = ", ".join(f"{name!r}: {size}" for name, size in self.shape_tuple)
        return f"{sizes or ()}, axis_types={self.axis_types}"


class AbstractMesh(_Grid):
    """The names, sizes and types of a mesh's axes, without its devices."""

    def __init__(
        self,
        axis_sizes: Sequence[int],
        axis_names: Sequence[Hashable],
        axis_types: AxisTypes = None,
        *,
        abstract_device: AbstractDevice | None = None,
    ) -> None:
        super().__init__(axis_sizes, axis_names, axis_types, abstract_device)
        self.abstract_device = abstract_device

    @property
    def abstract_mesh(self) -> "AbstractMesh":
        return self

    def update(self, **changes: Any) -> "AbstractMesh":
        """A copy with other values for some of the constructor's arguments."""
        names = ("axis_sizes", "axis_names", "axis_types", "abstract_device")
        return AbstractMesh(**{name: getattr(self, name) for name in names} | changes)

    def update_axis_types(self, name_to_type: Mapping[Hashable, AxisType]) -> "AbstractMesh":
        return self.update(axis_types=tuple(map(name_to_type.get, self.axis_names, self.axis_types)))

    def _has_no_devices(self) -> NoReturn:
        raise ArgumentError("an AbstractMesh has no devices.", "Use a `Mesh`, as `fjax.make_mesh` gives.")

    devices = device_ids = is_multi_process = local_devices = local_mesh = property(_has_no_devices)

    def __reduce__(self) -> tuple[Any, ...]:
        return _abstract_mesh, self._key

    def __repr__(self) -> str:
        kind = "".join(f", {name}={value}" for name, value in getattr(self.abstract_device, "__dict__", {}).items())
        return f"AbstractMesh({self._axes_text()}{kind})"


def _abstract_mesh(sizes: Any, names: Any, types: Any, device: AbstractDevice | None) -> AbstractMesh:
    return AbstractMesh(sizes, names, types, abstract_device=device)


class _Entered(threading.local):
    blocks: tuple[AbstractContextManager[None], ...] = ()


_entered = _Entered()


class Mesh(_Grid, ContextDecorator):
    """An array of devices, with a name for each axis.

    Inside `with mesh:`, a `PartitionSpec` that is given as a constraint refers to it. `set_mesh` does that and more.
    """

    def __init__(self, devices: Any, axis_names: Sequence[Hashable] | str, axis_types: AxisTypes = None) -> None:
        self.devices = np.array(devices, dtype=object)
        self.devices.flags.writeable = False
        self._flat: tuple[Device, ...] = () if devices is None else tuple(self.devices.flat)
        if not all(isinstance(each, Device) for each in self._flat) or len(set(self._flat)) != len(self._flat):
            raise ArgumentError(f"a mesh cannot be made of {devices!r:.80}.", "Use distinct ones of `fjax.devices()`.")
        self._local = tuple(device for device in self._flat if device.process_index == topology.rank)
        are_apart = bool(topology.simulator) or not all(each.backend.is_host for each in self._flat)
        self._spans_ranks = self.is_multi_process or (self.size > 1 and are_apart)
        super().__init__(self.devices.shape, axis_names, axis_types, (self._flat, self._spans_ranks))
        if self._spans_ranks:
            spanning_meshes.add(self)
        kind = AbstractDevice(self._flat[0].device_kind, None, self._flat[0].platform) if self._flat else None
        self.abstract_mesh = _abstract_mesh(self.axis_sizes, self.axis_names, self.axis_types, kind)

    @property
    def size(self) -> int:
        return len(self._flat)

    @property
    def is_scalar(self) -> bool:
        return self.size == 1 and not self.axis_names

    @property
    def device_ids(self) -> np.ndarray:
        return np.reshape([device.id for device in self._flat], self.axis_sizes)

    @property
    def local_devices(self) -> list[Device]:
        return list(self._local)

    @property
    def is_multi_process(self) -> bool:
        return len(self._local) != self.size

    @property
    def local_mesh(self) -> "Mesh":
        """The block of it that belongs to this process."""
        if not self.is_multi_process:
            return self
        is_local = np.reshape([device.process_index == topology.rank for device in self._flat], self.axis_sizes)
        block = np.ix_(*map(np.unique, is_local.nonzero()))
        if not is_local[block].all():
            raise ArgumentError(f"the devices of this process are no block of {self}.", "Order the devices by process.")
        return self.update(devices=self.devices[block])

    def _place(self) -> Place:
        """That of an array which each device holds whole."""
        from fjax.sharding._named import NamedSharding, PartitionSpec  # It imports this module.

        return NamedSharding(self, PartitionSpec())._place()

    def _first_device(self) -> Device:
        """The first of this process, which stands for all. Raises an error if the mesh cannot hold arrays."""
        if self._spans_ranks:
            from fjax.backends.cluster.grids import ranks_of

            ranks_of(self)
        return self._local[0]

    def update(self, **changes: Any) -> "Mesh":
        """A copy with other `devices`, `axis_names` or `axis_types`."""
        return Mesh(**{name: getattr(self, name) for name in ("devices", "axis_names", "axis_types")} | changes)

    def __enter__(self) -> Self:
        (block := changed(entered_mesh=self)).__enter__()
        _entered.blocks += (block,)
        return self

    def __exit__(self, *error: object) -> None:
        block, _entered.blocks = _entered.blocks[-1], _entered.blocks[:-1]
        block.__exit__(None, None, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh, (self.devices if self._flat else None, self.axis_names, self.axis_types)

    def __str__(self) -> str:
        return f"Mesh({self._axes_text()})" if self._flat else "Mesh()"

    def __repr__(self) -> str:
        fields = f"axis_sizes={self.axis_sizes}, axis_names={self.axis_names}, axis_types={self.axis_types}"
        return f"Mesh({fields})" if self._flat else "Mesh()"


NO_MESH = Mesh(None, ())
