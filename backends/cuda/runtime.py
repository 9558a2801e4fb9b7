"""The GPUs, through CuPy: their memory, copies to and from it, and their modules.

All work goes to a device's legacy default stream. So it runs in the order of its calls from any thread, and
memory may go back to the pool while kernels that use it are still queued.
"""

import ctypes
import importlib.util
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, Protocol, TypeVar

import numpy as np

from fjax.backends.cache import kept
from fjax.backends.cuda.cudnn import frontend
from fjax.backends.cuda.graphs import driver as graphs
from fjax.backends.cuda.graphs.spares import Spares
from fjax.backends.cuda.graphs.stopping import Stopper, stopping_on_interrupt
from fjax.backends.cuda.launches import STREAM as STREAM
from fjax.backends.cuda.launches import Limits
from fjax.backends.cuda.libraries import INSTALL, NO_START, NOT_READY, cupy, explain, library, out_of_memory
from fjax.backends.cuda.nvrtc import compile_source, oldest_architecture
from fjax.compiler.errors import BackendError
from fjax.compiler.schedule.gpu.target import GpuTarget, Path

_CACHED_MODULES = 256
_PIECE_BYTES = 8 << 20  # An upload goes in pieces, so that the host copies one while the GPU fetches the last.
_PINNED_BYTES = 128 << 20  # The most pinned memory that queued uploads hold. Beyond it, an upload waits.
_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100
_finding = threading.RLock()
_Result = TypeVar("_Result")


class Memory(Protocol):
    """Keeps the device memory at `ptr` alive."""

    @property
    def ptr(self) -> int: ...


class CudaModule:
    """Compiled source on one GPU. Its kernels' handles last as long as it does."""

    def __init__(self, loaded: Any) -> None:
        self._loaded, self._dynamic_bytes = loaded, dict[str, int]()

    def kernel(self, name: str, dynamic_bytes: int = 0) -> int:
        """Its launches may then ask for that much shared memory. Without leave, a block has at most 48 KiB."""
        handle = int(self._loaded.get_function(name).ptr)
        if dynamic_bytes > self._dynamic_bytes.get(name, 0):
            driver = cupy().cuda.driver
            driver.funcSetAttribute(handle, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_bytes)
            self._dynamic_bytes[name] = dynamic_bytes
        return handle


class _Current:
    """Every call enters one, and a generator would take three times as long."""

    __slots__ = ("_device", "_gpu", "_stream")

    def __init__(self, gpu: "Gpu") -> None:
        self._gpu = gpu

    def __enter__(self) -> None:
        gpu = self._gpu
        try:
            self._device = gpu.runtime.getDevice()
            gpu.runtime.setDevice(gpu.number)  # Even if it is current: this gives a new thread its context.
            self._stream = stream = gpu.cuda.get_current_stream()
            if stream.ptr != STREAM:
                gpu.cuda.Stream.null.use()  # A `with` block would forget a stream that the user chose by `use`.
        except RuntimeError as error:
            self._explain(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._stream.ptr != STREAM:
                self._stream.use()
            if self._device != self._gpu.number:
                self._gpu.runtime.setDevice(self._device)
        finally:
            if error is not None:
                self._explain(error)

    def _explain(self, error: BaseException) -> None:
        if isinstance(error, RuntimeError | MemoryError) and (explained := explain(error, self._gpu)):
            raise explained from None


class Gpu:
    """One device. Addresses are of its own memory, and only `read` and `synchronize` wait for its kernels."""

    def __init__(self, number: int, image: Callable[[str, int], bytes]) -> None:
        self.number, self._image = number, image  # CUDA's own number, and what compiles for an architecture.
        self.watchers: list[Callable[[Gpu], None]] = []  # They wait first, since messages may leave a stream stuck.
        self.cuda, self.runtime = cupy().cuda, cupy().cuda.runtime
        self.is_in_use = False  # Until it is, this process may have no context on it.
        self._pool = cupy().get_default_memory_pool()
        properties = self.runtime.getDeviceProperties(number)
        self.name: str = properties["name"].decode(errors="replace")
        self.architecture: int = 10 * properties["major"] + properties["minor"]
        self.target = _target(properties)  # What it has. `verdicts.target_for` gives what may be used.
        self.limits = Limits(
            properties["maxGridSize"][0],
            properties["maxThreadsPerBlock"],
            properties["sharedMemPerBlock"],
            all_shared_bytes=properties["sharedMemPerBlockOptin"],
        )
        if self.runtime.driverGetVersion() < 12010 or library("nvrtc").getVersion() < (12, 1):
            self.limits = self.limits._replace(argument_bytes=4096)
        self.spares, self.stopper = Spares(self.allocate_all, properties["totalGlobalMem"]), Stopper(self.cuda)
        self.load = lru_cache(_CACHED_MODULES)(self._load)
        self._retired: list[Any] = []  # Modules that nothing refers to, but whose kernels may still be queued.
        self._pinned: deque[tuple[Any, Any, int]] = deque()  # An event, and the pinned bytes in use until it.
        self._pinned_bytes = 0
        self._pinning = threading.RLock()

    def __repr__(self) -> str:
        return f"cuda:{self.number} ({self.name})"

    def identity(self) -> str:
        """The same in every process, whatever number each knows it by.

        CuPy reads the UUID as a C string, which ends at a zero byte or runs on. The PCI address makes up for the first.
        """
        runtime = self.runtime
        uuid = runtime.getDeviceProperties(self.number)["uuid"][:16]
        return f"{uuid.hex()} at {runtime.deviceGetPCIBusId(self.number)}"

    def current(self) -> _Current:
        """Makes this device and its default stream CuPy's current ones, and turns CUDA's errors into ours."""
        return _Current(self)

    def allocate(self, bytes: int) -> Memory:
        with self.current():
            return self.allocate_all([bytes])[0]

    def allocate_all(self, sizes: Sequence[int]) -> list[Memory]:
        """All of these or none, in whole 32-bit words. This GPU must be current."""
        malloc, self.is_in_use = self._pool.malloc, True
        try:
            return [malloc((size + 3) & ~3 or 4) for size in sizes]
        except (MemoryError, OverflowError):
            pass  # The traceback holds what was allocated so far, so our error is raised once that is gone.
        if self.spares.release():
            return self.allocate_all(sizes)
        free, total = self.runtime.memGetInfo()
        limit = f", of the {_size(most)} that CuPy's pool is limited to" if (most := self._pool.get_limit()) else ""
        raise out_of_memory(
            f"{self} is out of memory: {_size(sum(sizes))} ({sum(sizes):,} bytes) more are needed. Arrays hold "
            f"{_size(self._pool.used_bytes())}{limit}, and {_size(free)} of the device's {_size(total)} are free."
        )

    def trim(self) -> None:
        """Gives the driver back all memory that no array holds. Only the pool would otherwise get it."""
        with self.current():
            self.spares.release()
            self._watch()  # Freeing waits for the device.
            self._pool.free_all_blocks()

    def with_room(self, attempt: Callable[[], _Result]) -> _Result:
        """For what the driver or a library allocates: modules, graphs and handles. If that fails, tries once more."""
        try:
            return attempt()
        except (RuntimeError, MemoryError) as error:
            if not isinstance(explain(error, self) or error, MemoryError):
                raise
        self.trim()
        return attempt()

    def upload(self, array: np.ndarray) -> Memory:
        """A row-major copy. The array may change as soon as this returns."""
        with self.current():
            (memory,) = self.allocate_all([array.nbytes])
            self._write(memory.ptr, array)
        return memory

    def write(self, address: int, array: np.ndarray) -> None:
        with self.current():
            self._write(address, array)

    def _write(self, address: int, array: np.ndarray) -> None:
        """Goes through pinned memory of our own, since a copy from any other may wait for the stream."""
        array, runtime = np.ascontiguousarray(array), self.runtime
        for offset in range(0, array.nbytes, _PIECE_BYTES):
            source, size = array.ctypes.data + offset, min(_PIECE_BYTES, array.nbytes - offset)
            with self._pinning:
                while self._pinned and (self._pinned_bytes + size > _PINNED_BYTES or self._pinned[0][0].done):
                    if not self._pinned[0][0].done:
                        self.stopper.wait()
                    self._pinned[0][0].synchronize()
                    self._pinned_bytes -= self._pinned.popleft()[2]
                try:
                    pinned = self.cuda.alloc_pinned_memory(size)
                except runtime.CUDARuntimeError:  # The system pins no more. A fault is raised again by the copy.
                    runtime.memcpy(address + offset, source, size, runtime.memcpyHostToDevice)
                    continue
                ctypes.memmove(pinned.ptr, source, size)
                event = self.cuda.Event(disable_timing=True)
                runtime.memcpyAsync(address + offset, pinned.ptr, size, runtime.memcpyHostToDevice, STREAM)
                event.record(self.cuda.Stream.null)
                self._pinned.append((event, pinned, size))
                self._pinned_bytes += size

    def read(self, address: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        array, runtime = np.empty(shape, dtype), self.runtime
        if array.nbytes:
            with self.current():
                self._watch()
                runtime.memcpy(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost)
        return array

    def copy(self, to_address: int, from_address: int, bytes: int) -> None:
        if bytes:
            with self.current():
                runtime = self.runtime
                runtime.memcpyAsync(to_address, from_address, bytes, runtime.memcpyDeviceToDevice, STREAM)

    def synchronize(self) -> None:
        with self.current():
            self._watch()
            self.runtime.streamSynchronize(STREAM)

    def is_idle(self) -> bool:
        with self.current():
            return bool(self.runtime.streamQuery(STREAM) != NOT_READY)

    def _watch(self) -> None:
        """Waits for all that may never end, in a way that Ctrl-C interrupts. CUDA's own waits are deaf to it."""
        if self.watchers:
            with stopping_on_interrupt():
                for watch in self.watchers:
                    watch(self)
        self.stopper.wait()

    def memory_stats(self) -> dict[str, int]:
        """In bytes. The pool is CuPy's default one, so CuPy's own arrays count too."""
        with self.current():
            self.spares.release()
            free, total = self.runtime.memGetInfo()
            return {
                "bytes_in_use": self._pool.used_bytes(),
                "pool_bytes": self._pool.total_bytes(),
                "bytes_free": free,
                "bytes_limit": self._pool.get_limit() or total,
            }

    def _load(self, source: str) -> CudaModule:
        image = self._image(source, self.architecture)
        with self.current():
            self.stopper.wait()  # Loading may wait for the device.
            if retired := len(self._retired):
                self.synchronize()
                del self._retired[:retired]
            loaded = self.cuda.Module()
            self.with_room(lambda: loaded.load(image))
        module = CudaModule(loaded)
        weakref.finalize(module, self._retired.append, loaded)
        return module


def _target(properties: dict[str, Any]) -> GpuTarget:
    architecture = 10 * properties["major"] + properties["minor"]
    paths = frozenset(Path) if frontend.is_installed() else GpuTarget.paths
    paths = paths - graphs.PATHS | graphs.usable_paths()
    return GpuTarget(architecture, properties["multiProcessorCount"], properties["sharedMemPerBlockOptin"], paths)


def common_target(gpus: Sequence[Gpu]) -> GpuTarget:
    """What all of them can run."""
    targets = [gpu.target for gpu in gpus]
    return replace(
        targets[0],
        architecture=min(target.architecture for target in targets),
        processors=min(target.processors for target in targets),
        shared_bytes=min(target.shared_bytes for target in targets),
        paths=frozenset.intersection(*(target.paths for target in targets)),
    )


def _image(source: str, architecture: int) -> bytes:
    key = f"sm_{architecture} NVRTC {library('nvrtc').getVersion()}\n{source}"
    return kept(key, lambda: compile_source(source, architecture))


def _size(bytes: int) -> str:
    return f"{bytes / 2**30:,.2f} GiB" if bytes >= 2**30 else f"{bytes / 2**20:.2f} MiB"


def _device_count() -> int:
    runtime = cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DEVICE:
            return 0
        if error.status != _INSUFFICIENT_DRIVER:
            raise BackendError(f"NVIDIA's driver does not start: {error}.", NO_START) from None
    if not (driver := runtime.driverGetVersion()):
        raise BackendError(
            "no NVIDIA driver is installed.", "Install one, until `nvidia-smi` works. A container needs `--gpus all`."
        )
    raise BackendError(
        f"NVIDIA's driver is too old: it runs CUDA {driver // 1000}.{driver % 1000 // 10}, "
        f"and this CuPy is built for CUDA {runtime.runtimeGetVersion() // 1000}.",
        f"Update the driver, or uninstall this CuPy and choose another. {INSTALL}",
    )


def gpus() -> tuple[Gpu, ...]:
    """The GPUs that can run our kernels. Where there is none, it raises the reason."""
    with _finding:  # Arrays are on one device only if they have the same `Gpu`, so two threads must not each make one.
        return _find_gpus()


def found_gpus() -> tuple[Gpu, ...]:
    """As `gpus`, if that has found any. It does not look."""
    return gpus() if _find_gpus.cache_info().currsize else ()


@cache
def _find_gpus() -> tuple[Gpu, ...]:
    if not (count := _device_count()):
        raise BackendError(
            "NVIDIA's driver finds no GPU.", "See `nvidia-smi`, and whether CUDA_VISIBLE_DEVICES is set."
        )
    image = lru_cache(count)(_image)  # GPUs that load one program in turn compile it once.
    oldest, found = oldest_architecture(), [Gpu(number, image) for number in range(count)]
    if not (usable := tuple(gpu for gpu in found if gpu.architecture >= oldest)):
        raise BackendError(
            f"the architecture of {found[0]} is sm_{found[0].architecture}, and this installation needs sm_{oldest}.",
            "fjax[cuda12] runs on sm_70 and later, and fjax[cuda13] on sm_75 and later.",
        )
    return usable


def driver_loads() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@cache
def has_gpu() -> bool:
    """Whether `gpus` finds one. CuPy is slow to import, so that comes last."""
    try:
        return importlib.util.find_spec("cupy") is not None and driver_loads() and bool(gpus())
    except RuntimeError:  # Ours, or CUDA's about a device that is broken.
        return False
