"""Arrays whose elements are in the memory of one GPU."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fjax.backends.cuda.runtime import Gpu, Memory
from fjax.backends.memory.devices import Device, Place, defaults
from fjax.backends.memory.placement import SMALL_SIZE, Remote
from fjax.compiler.array import Concrete, Resident
from fjax.compiler.ir import ArrayType
from fjax.compiler.symbolic.dims import static


class Borrowed(NamedTuple):
    """Stands for a `Memory` of another library's, and keeps its owner alive."""

    ptr: int
    owner: object


class OnGpu(Remote):
    """Elements in a GPU's memory, dense and row-major.

    `is_shared` is set for good once anything else may reach the memory, which must then never be overwritten.
    `epoch` tells whether an interrupt that stopped a loop has lost them. It is 0 for those that no kernel computed.
    """

    __slots__ = ("epoch", "fetched", "gpu", "is_shared", "memory")

    def __init__(self, place: Place, gpu: Gpu, memory: Memory, is_shared: bool = False) -> None:
        self.place, self.gpu, self.memory, self.is_shared = place, gpu, memory, is_shared
        self.fetched: np.ndarray | None = None
        self.epoch = gpu.stopper.epoch

    def check(self) -> None:
        self.gpu.stopper.check(self.epoch)

    def fetch(self, type: ArrayType) -> np.ndarray:
        value = self.fetched
        if value is None:
            value = self.read(type)
            if not self.is_shared:  # Another library can write to what it shares.
                self.fetched = value
        return value

    def read(self, type: ArrayType) -> np.ndarray:
        value = self.gpu.read(self.memory.ptr, static(type.shape), type.dtype)
        self.check()  # Afterwards, since another thread may stop the GPU meanwhile.
        return value

    @property
    def address(self) -> int:
        self.check()
        return self.memory.ptr

    @property
    def is_borrowed(self) -> bool:
        return type(self.memory) is Borrowed

    def is_ready(self) -> bool:
        """Whether all the work that its GPU has been given so far has ended."""
        return self.gpu.is_idle()

    def wait(self) -> None:
        self.gpu.synchronize()
        self.check()

    def share(self) -> Memory:
        self.check()
        self.is_shared, self.fetched = True, None
        return self.memory


def gpu_of(place: Place) -> Gpu:
    assert place.device.gpu is not None
    return place.device.gpu


def upload(value: np.ndarray, place: Place) -> OnGpu:
    gpu = gpu_of(place)
    if value.ndim:
        resident = OnGpu(place, gpu, gpu.upload(value))
    else:
        resident = OnGpu(place, gpu, uploaded_scalar(gpu, value.tobytes()), is_shared=True)
    resident.epoch = 0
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
    resident = upload(x.known_value(), Place(device, False))
    if x.type.shape and not isinstance(data, Resident) and resident.place == defaults().home:
        x.data = resident
    return resident


def duplicate(resident: OnGpu, type: ArrayType) -> Memory:
    """A copy of the elements that nothing else can reach."""
    size = static([type.size])[0] * type.dtype.itemsize
    memory = resident.gpu.allocate(size)
    resident.gpu.copy(memory.ptr, resident.address, size)
    return memory
