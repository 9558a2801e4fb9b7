"""Where the elements of arrays are, how they move, and where a computation on them runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from fjax.backends.devices import Device, Place, defaults
from fjax.compiler.array import Array, Concrete, Resident
from fjax.compiler.dims import static
from fjax.compiler.errors import PlacementError
from fjax.compiler.ir import ArrayType

if TYPE_CHECKING:
    from fjax.backends.cuda.runtime import Gpu, Memory

# NumPy does any operation on this many elements in about the time that it takes to launch one kernel.
SMALL_SIZE = 4096


class OnHost(Resident):
    """Elements on a CPU device. `array` holds them as compiled code takes them, and belongs to this object alone."""

    __slots__ = ("array",)

    def __init__(self, place: Place, array: Concrete) -> None:
        self.place, self.array = place, array

    def fetch(self, type: ArrayType) -> np.ndarray:
        return self.array.known_value()


class OnGpu(Resident):
    """Elements in a GPU's memory, dense and row-major.

    `is_shared` is set for good once anything else may reach the memory, which must then never be overwritten.
    """

    __slots__ = ("fetched", "gpu", "is_shared", "memory")

    def __init__(self, place: Place, gpu: Gpu, memory: Memory, is_shared: bool = False) -> None:
        self.place, self.gpu, self.memory, self.is_shared = place, gpu, memory, is_shared
        self.fetched: np.ndarray | None = None

    def fetch(self, type: ArrayType) -> np.ndarray:
        value = self.fetched
        if value is None:
            value = self.gpu.read(self.memory.ptr, static(type.shape), type.dtype)
            if not self.is_shared:  # Another library can write to what it shares.
                self.fetched = value
        return value

    def is_ready(self) -> bool:
        """Whether all the work that its GPU has been given so far has ended."""
        return self.gpu.is_idle()

    def wait(self) -> None:
        self.gpu.synchronize()

    def share(self) -> Memory:
        self.is_shared, self.fetched = True, None
        return self.memory


class Spread(Resident):
    """Elements on several GPUs, as `pmap` leaves them: on each, one slice along `axis`, or with None, all of them.

    Its place is where any other computation finds it whole.
    """

    __slots__ = ("axis", "devices", "gathered", "shards")

    def __init__(self, place: Place, devices: tuple[Device, ...], shards: Sequence[OnGpu], axis: int | None) -> None:
        self.place, self.devices, self.shards, self.axis = place, devices, shards, axis
        self.gathered: OnGpu | None = None

    def fetch(self, type: ArrayType) -> np.ndarray:
        shape, axis = static(type.shape), self.axis
        if axis is None:
            return self.shards[0].gpu.read(self.shards[0].memory.ptr, shape, type.dtype)
        part = (*shape[:axis], *shape[axis + 1 :])
        return np.stack([shard.gpu.read(shard.memory.ptr, part, type.dtype) for shard in self.shards], axis)

    def whole(self, type: ArrayType, device: Device) -> OnGpu:
        """All elements on one GPU. If they have to be gathered for its own, it keeps them."""
        assert device.gpu is not None
        if self.axis is None and device in self.devices:
            return self.shards[self.devices.index(device)]
        if device is not self.place.device:
            return _upload(self.fetch(type), Place(device, False), device.gpu)
        if self.gathered is None:
            self.gathered = _upload(self.fetch(type), self.place, device.gpu)
        return self.gathered

    def is_ready(self) -> bool:
        return all(shard.is_ready() for shard in self.shards)

    def wait(self) -> None:
        for shard in self.shards:
            shard.wait()


def place_of(x: Array) -> Place:
    if type(x) is Concrete:
        return x.data.place if isinstance(x.data, Resident) else defaults.home
    return defaults.place


def is_bare(x: Array) -> bool:
    """Whether the array is an ndarray on the host, with no place of its own."""
    return type(x) is Concrete and type(x.data) is np.ndarray


def stays_on_host(x: Array) -> bool:
    """Whether NumPy may compute with the array, and its results be bare ndarrays too."""
    return is_bare(x) and (defaults.is_host or (defaults.is_home and x.size <= SMALL_SIZE))


def common_place(operands: Sequence[Array], where: str, names: Callable[[], Sequence[str]] | None = None) -> Place:
    """Where a computation runs: on the device that its operands are committed to, if any is."""
    first: Concrete | None = None
    for x in operands:
        if type(x) is Concrete and isinstance(x.data, Resident) and x.data.place.committed:
            if first is None:
                first, place = x, x.data.place
            elif x.data.place != place:
                labels = dict(zip(map(id, operands), names() if names else ()))
                one, other = [
                    f"{labels.get(id(y), 'an operand')} ({y.type}) on {place_of(y).device}" for y in (first, x)
                ]
                raise PlacementError(
                    f"{where} received incompatible devices: {one}, and {other}.",
                    "Move one of them with `fjax.device_put(x, device)`.",
                )
    return defaults.place if first is None else place


def hold(value: np.ndarray, type: ArrayType, place: Place) -> Concrete:
    """An array in a place, from elements on the host that no user can write to."""
    array, gpu = Concrete(value, type), place.device.gpu
    if place == defaults.home:
        return array
    return Concrete(OnHost(place, array) if gpu is None else _upload(value, place, gpu), type)


def _upload(value: np.ndarray, place: Place, gpu: Gpu) -> OnGpu:
    if value.ndim:
        resident = OnGpu(place, gpu, gpu.upload(value))
    else:
        resident = OnGpu(place, gpu, uploaded_scalar(gpu, value.tobytes()), is_shared=True)
    if value.size <= SMALL_SIZE:
        resident.fetched = value
    return resident


@lru_cache(maxsize=1024)
def uploaded_scalar(gpu: Gpu, bits: bytes) -> Memory:
    """The Python numbers in a loop's body, such as a learning rate, are sent once."""
    return gpu.upload(np.frombuffer(bits, np.uint8))


def on_gpu(x: Concrete, device: Device) -> OnGpu:
    """The array's elements on a GPU: its own if they are there, and otherwise a copy."""
    data = x.data
    if type(data) is OnGpu and data.place.device is device:
        return data
    if type(data) is Spread:
        return data.whole(x.type, device)
    assert device.gpu is not None
    resident = _upload(x.known_value(), Place(device, False), device.gpu)
    if x.type.shape and not isinstance(data, Resident) and resident.place == defaults.home:
        x.data = resident
    return resident


def scatter(x: Concrete, axis: int | None, devices: tuple[Device, ...]) -> Spread:
    """The array's elements, spread over GPUs. What is not yet on the right one goes through the host."""
    place, value = place_of(x), cache(x.known_value)

    def shard(number: int, device: Device) -> OnGpu:
        assert device.gpu is not None
        if axis is None and isinstance(x.data, Resident) and place.device is device:
            return on_gpu(x, device)
        part = value() if axis is None else np.moveaxis(value(), axis, 0)[number, ...]
        return _upload(part, Place(device, place.committed), device.gpu)

    return Spread(place, devices, [shard(*pair) for pair in enumerate(devices)], axis)


def stack(parts: Sequence[Concrete], devices: Sequence[Device], is_committed: bool) -> Concrete:
    """Arrays of one type along a new first axis, each on its own GPU. One that is there already shares its memory."""
    shards = []
    for x, device in zip(parts, devices, strict=True):
        resident = on_gpu(x, device)
        is_shared = resident.is_shared or resident is x.data or type(x.data) is Spread
        memory = resident.share() if is_shared else resident.memory
        shards.append(OnGpu(Place(device, is_committed), resident.gpu, memory, is_shared))
    whole = parts[0].type.with_shape((len(parts), *parts[0].shape))
    return Concrete(Spread(shards[0].place, tuple(devices), shards, 0), whole)


def settle(x: Concrete) -> OnGpu | None:
    """The elements of an array whose device is a GPU, uploaded if they were still on the host; otherwise None."""
    x.live_data()
    device = place_of(x).device
    if device.gpu is None:
        return None
    x.data = resident = on_gpu(x, device)
    return resident


def densify(x: Concrete) -> np.ndarray:
    """The elements of an array on a CPU device, row-major. If that takes a copy, the array keeps it."""
    holder = x.data.array if type(x.data) is OnHost else x
    holder.data = value = np.require(holder.known_value(), requirements=["C", "A"])
    return value


def put(x: Concrete, place: Place, type: ArrayType | None = None) -> Concrete:
    """The elements in a place, as another array, of `type` if that is given. Within a device, memory is shared."""
    type, gpu = type or x.type, place.device.gpu
    if isinstance(data := x.data, Spread) and data.place == place and type is x.type:
        shards = [OnGpu(shard.place, shard.gpu, shard.share(), is_shared=True) for shard in data.shards]
        return Concrete(Spread(place, data.devices, shards, data.axis), type)
    if gpu is None or place_of(x).device is not place.device or (not x.type.shape and is_bare(x)):
        return hold(x.known_value().reshape(static(type.shape)), type, place)
    return Concrete(OnGpu(place, gpu, on_gpu(x, place.device).share(), is_shared=True), type)


def moved(x: Concrete, place: Place) -> Concrete:
    """`put`, unless the array is there already."""
    x.live_data()
    return x if place_of(x) == place else put(x, place)


def duplicate(resident: OnGpu, type: ArrayType) -> Memory:
    """A copy of the elements that nothing else can reach."""
    size = static([type.size])[0] * type.dtype.itemsize
    memory = resident.gpu.allocate(size)
    resident.gpu.copy(memory.ptr, resident.memory.ptr, size)
    return memory


def copy(x: Concrete, place: Place) -> Concrete:
    """An equal array with memory of its own."""
    data = x.data
    if type(data) is OnGpu and data.place.device is place.device:
        return Concrete(OnGpu(place, data.gpu, duplicate(data, x.type)), x.type)
    return hold(np.array(x.known_value(), order="C"), x.type, place)
