"""Where the elements of arrays are, how they move, and where a computation on them runs."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fjax.backends.memory.devices import Place, defaults
from fjax.compiler.array import Array, Concrete, Resident, committed_place
from fjax.compiler.errors import PlacementError
from fjax.compiler.ir import ArrayType
from fjax.compiler.symbolic.dims import static

# NumPy does any operation on this many elements in about the time that it takes to launch one kernel.
SMALL_SIZE = 4096


# Every mesh that has been made. While there is none, nothing needs to follow shardings.
meshes: set[Any] = set()
spanning_meshes: set[Any] = set()  # Those over several processes or GPUs.


class OnHost(Resident):
    """Elements on a CPU device. `array` holds them as compiled code takes them, and belongs to this object alone."""

    __slots__ = ("array",)

    def __init__(self, place: Place, array: Concrete) -> None:
        self.place, self.array = place, array

    def fetch(self, type: ArrayType) -> np.ndarray:
        return self.array.known_value()


class Remote(Resident):
    """Elements outside the host's memory, which their device may still be computing."""

    __slots__ = ()

    def read(self, type: ArrayType) -> np.ndarray:
        """As `fetch`, but the copy on the host is not kept."""
        return self.fetch(type)

    @property
    def address(self) -> int:
        raise NotImplementedError

    @property
    def is_borrowed(self) -> bool:
        raise NotImplementedError

    def is_ready(self) -> bool:
        raise NotImplementedError

    def wait(self) -> None:
        raise NotImplementedError


def place_of(x: Array) -> Place:
    if type(x) is Concrete:
        return x.data.place if isinstance(x.data, Resident) else defaults().home
    return defaults().place


def is_bare(x: Array) -> bool:
    """Whether the array is an ndarray on the host, with no place of its own."""
    return type(x) is Concrete and type(x.data) is np.ndarray


def stays_on_host(x: Array) -> bool:
    """Whether NumPy may compute with the array, and its results be bare ndarrays too."""
    return is_bare(x) and (defaults().is_host or (defaults().is_home and x.size <= SMALL_SIZE))


def common_place(operands: Sequence[Array], where: str, names: Callable[[], Sequence[str]] | None = None) -> Place:
    """Where a computation runs: on the device that its operands are committed to, if any is."""
    first: Concrete | None = None
    for x in operands:
        if type(x) is Concrete and isinstance(x.data, Resident) and x.data.place.committed:
            if first is None:
                first, place = x, x.data.place
            elif x.data.place.device is place.device and (not spanning_meshes or _may_mix(x.data.place, place)):
                place = place if hasattr(place.sharding, "mesh") else x.data.place
            else:
                labels = dict(zip(map(id, operands), names() if names else ()))
                one, other = [
                    f"{labels.get(id(y), 'an operand')} ({y.type}) on {_described(place_of(y))}" for y in (first, x)
                ]
                raise PlacementError(
                    f"{where} received incompatible devices: {one}, and {other}.",
                    "Move one of them with `fjax.device_put`, to the other's device or sharding.",
                )
    if first is None:
        return defaults().place
    return place if place.sharding is None else unsplit(place)


def _may_mix(*places: Place) -> bool:
    """What one process has committed to its own devices is no part of an array that all share."""
    return len({place.is_global and place.sharding.mesh.is_multi_process for place in places}) == 1


def _described(place: Place) -> str:
    if not hasattr(place.sharding, "mesh"):
        return str(place.device)
    devices = place.sharding._device_assignment
    return f"a mesh of {', '.join(map(str, devices[:8]))}{', ...' * (len(devices) > 8)}"


@lru_cache(maxsize=256)
def unsplit(place: Place) -> Place:
    """The place on the same devices that suits an array of any shape."""
    is_mesh = hasattr(place.sharding, "mesh")
    return Place(place.device, place.committed, place.sharding._with_splits(()) if is_mesh else None)


def platform_of(arguments: Sequence[Array]) -> str:
    """That of the first argument which is committed, or else the default one."""
    place: Place = next(filter(None, map(committed_place, arguments)), None) or defaults().place
    return place.device.platform


def hold(value: np.ndarray, type: ArrayType, place: Place) -> Concrete:
    """An array in a place, from elements on the host that no user can write to."""
    if place.is_global:
        return put(Concrete(value, type), place)
    return Concrete(value if place == defaults().home else place.device.backend.upload(value, type, place), type)


def settle(x: Concrete) -> Remote | None:
    """The array's elements on its device, uploaded if they were still waiting; or None if that is the host."""
    x.live_data()
    if not (place := place_of(x)).is_global:
        place.device.backend.settle(x, place.device)
    return x.data if isinstance(x.data, Remote) else None


def is_borrowed(x: Concrete) -> bool:
    """Whether the elements lie in another library's memory, on any device."""
    if isinstance(x.data, Remote):
        return x.data.is_borrowed
    owner: Any = x.known_value()
    while (base := getattr(owner, "base", None)) is not None:
        owner = base
    return type(owner).__name__ == "PyCapsule" and "dltensor" in repr(owner)


def densify(x: Concrete) -> np.ndarray:
    """The elements of an array on a CPU device, row-major. If that takes a copy, the array keeps it."""
    holder = x.data.array if type(x.data) is OnHost else x
    holder.data = value = np.require(holder.known_value(), requirements=["C", "A"])
    return value


def put(x: Concrete, place: Place, type: ArrayType | None = None) -> Concrete:
    """The elements in a place, as another array, of `type` if that is given. Within a device, memory is shared."""
    type = type or x.type
    if place.is_global or place_of(x).is_global:
        from fjax.backends.cluster.global_arrays import put_globally

        return put_globally(x, place, type)
    if place_of(x).device is place.device and (shared := place.device.backend.share(x, type, place)):
        return Concrete(shared, type)
    return hold(x.known_value().reshape(static(type.shape)), type, place)


def whole_value(x: Array, use: str) -> np.ndarray:
    """The elements, for an operation that all ranks call. If processes share the array, they gather it."""
    if type(x) is Concrete and (place := place_of(x)).is_global and place.sharding.mesh.is_multi_process:
        x = put(x, unsplit(place))
    return x.known_value(use)


def moved(x: Concrete, place: Place) -> Concrete:
    """`put`, unless the array is there already."""
    x.live_data()
    return x if place_of(x) == place else put(x, place)


def copy(x: Concrete, place: Place) -> Concrete:
    """An equal array with memory of its own."""
    if place.is_global or place_of(x).is_global:
        from fjax.backends.cluster.global_arrays import copy_globally

        return copy_globally(x, place)
    if place_of(x).device is place.device and (copied := place.device.backend.duplicate(x, place)):
        return Concrete(copied, x.type)
    return hold(np.array(x.known_value(), order="C"), x.type, place)
