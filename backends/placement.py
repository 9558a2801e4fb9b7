"""Where the elements of arrays are, how they move, and where a computation on them runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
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
_NOT_READY = 600  # CUDA's status of a stream with work left.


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
        with self.gpu.current():
            return bool(self.gpu.cuda.runtime.streamQuery(0) != _NOT_READY)

    def share(self) -> Memory:
        self.is_shared, self.fetched = True, None
        return self.memory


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
    assert device.gpu is not None
    resident = _upload(x.known_value(), Place(device, False), device.gpu)
    if x.type.shape and not isinstance(data, Resident) and resident.place == defaults.home:
        x.data = resident
    return resident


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
