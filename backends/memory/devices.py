"""The devices of this process, and which of them is the default."""

from __future__ import annotations

import os
import sys
import warnings
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from fjax.backends.backend import Backend, backends_in_use, find_backend
from fjax.backends.cluster.topology import topology
from fjax.compiler.config import scope, settings, update
from fjax.compiler.errors import ArgumentError, BackendError

if TYPE_CHECKING:
    from fjax.backends.cuda.runtime import Gpu

PLATFORMS = {"cpu": "cpu", "cuda": "gpu", "gpu": "gpu"}  # From each name that is accepted to `Device.platform`.
_IDS_PER_PROCESS = 2048


class Device:
    """A GPU, or one of the CPU devices, which all share the processor and its memory."""

    def __init__(self, backend: Backend, number: int, gpu: Gpu | None) -> None:
        self.backend, self.number, self.gpu = backend, number, gpu  # Its number among its platform's in its process.
        self.platform, self.device_kind = str(backend.platform), gpu.name if gpu else backend.name

    @property
    def process_index(self) -> int:
        """The process that it belongs to."""
        return topology.rank

    @property
    def host_id(self) -> int:
        """An older name for `process_index`."""
        return self.process_index

    @property
    def id(self) -> int:
        """Unique among the devices of its platform in the whole job."""
        return self.process_index * _IDS_PER_PROCESS + self.number

    task_id = host_id

    @property
    def local_hardware_id(self) -> int:
        """Its number among its platform's in its process."""
        return self.number

    @property
    def client(self) -> Client:
        """Its platform."""
        return Client(self.backend)

    def addressable_memories(self) -> list[Memory]:
        """The memories that can hold its arrays. A CPU device's are three names for the host's."""
        kinds = ("device", "pinned_host", "unpinned_host") if self.backend.is_host else ("device",)
        return [Memory(self, kind) for kind in kinds]

    def default_memory(self) -> Memory:
        """The memory that holds its arrays unless their sharding names another."""
        return Memory(self, "device")

    def memory(self, kind: str) -> Memory:
        """Its memory of this kind."""
        if (found := Memory(self, kind)) not in (memories := self.addressable_memories()):
            kinds = ", ".join(repr(each.kind) for each in memories)
            raise ArgumentError(f"{self} has no memory of the kind {kind!r}.", f"It has {kinds}.")
        return found

    def memory_stats(self) -> dict[str, int] | None:
        """How much of a GPU's memory is in use, in bytes. None for a CPU device, which has no memory of its own."""
        return None if self.gpu is None else self.gpu.memory_stats()

    def __repr__(self) -> str:
        return f"{self.backend.name.capitalize()}Device(id={self.id})"

    def __str__(self) -> str:
        return f"{self.backend.name}:{self.id}"

    def __reduce__(self) -> tuple[Any, ...]:
        return find_device, (self.backend.name, self.number)


@dataclass(frozen=True)
class Memory:
    """One kind of memory of a device."""

    device: Device
    kind: str
    platform = property(lambda self: self.device.platform)
    process_index = property(lambda self: self.device.process_index)

    def addressable_by_devices(self) -> list[Device]:
        return [self.device]


@dataclass(frozen=True)
class Client:
    """A platform, as the libraries that list its devices know it."""

    backend: Backend
    platform = platform_version = property(lambda self: self.backend.platform)
    runtime_type = "fjax"

    def local_devices(self) -> list[Device]:
        return self.backend.devices()

    def devices(self) -> list[Device]:
        return [in_process(device, rank) for rank in range(topology.count) for device in self.local_devices()]

    def local_device_count(self) -> int:
        return len(self.local_devices())

    def device_count(self) -> int:
        return len(self.devices())

    def process_index(self) -> int:
        return topology.rank


class RemoteDevice(Device):
    """One of another process, which has the same devices as this one. It is only listed, or part of a mesh."""

    def __init__(self, like: Device, rank: int) -> None:
        vars(self).update(vars(like), gpu=None)
        self._like, self._rank = like, rank

    @property
    def process_index(self) -> int:
        return self._rank

    def __reduce__(self) -> tuple[Any, ...]:
        return in_process, (self._like, self._rank)


@cache
def in_process(device: Device, rank: int) -> Device:
    return device if rank == topology.rank else RemoteDevice(device, rank)


class Place(NamedTuple):
    """Where an array is. If it is `committed` there, so is all that is computed from it; if not, it may be fetched."""

    device: Device
    committed: bool
    # What the array reports, if that is more than its device, which is then the first of this process. Its CPU devices
    # share their memory, so an array that is split only over them is one buffer.
    sharding: Any = None

    @property
    def is_global(self) -> bool:
        """Whether an array here is in pieces, on several processes or GPUs."""
        return self.sharding is not None and self.sharding._spans_ranks

    def stacked(self) -> Place:
        """That of a stack of such arrays, which may be split as it likes along its first axis."""
        if not hasattr(self.sharding, "mesh"):
            return self
        spec = self.sharding.spec
        return self._replace(sharding=self.sharding.update(spec=(spec.UNCONSTRAINED, *spec)))


_listed: dict[tuple[str, int, Gpu | None], Device] = {}  # Devices are equal only if they are one object.


def listed_device(backend: str, number: int, gpu: Gpu | None = None) -> Device:
    return _listed.get(key := (backend, number, gpu)) or _listed.setdefault(
        key, Device(find_backend(backend), number, gpu)
    )


def cpu_device(number: int) -> Device:
    return listed_device("cpu", number)


def find_device(backend: str, number: int) -> Device:
    return find_backend(backend).device(number)


def devices_of(platform: str) -> list[Device]:
    if platform not in PLATFORMS and platform not in [each.name for each in backends_in_use() if each.platform]:
        raise BackendError(f"there is no platform called {platform!r}.", "Choose 'cpu' or 'cuda'.")
    return find_backend(platform).devices()


def _known(platforms: str | None) -> list[str]:
    names = [name.strip().lower() for name in (platforms or "cuda,cpu").split(",")]
    return [PLATFORMS[name] for name in names if name in PLATFORMS]


def gpu_identities() -> tuple[str, ...]:
    """Of all the GPUs that this process sees. One that keeps to the CPU does not start CUDA for this."""
    if "gpu" not in _known(settings().platforms) and not sys.modules.get("cupy"):
        return ()
    from fjax.backends.cuda import runtime

    return tuple(gpu.identity() for gpu in runtime.gpus()) if runtime.has_gpu() else ()


def first_device(platforms: str | None) -> Device:
    """The first device of the first of a list of platforms that has one, as in "cuda,cpu", which is the default."""
    if not (known := _known(platforms)):
        raise BackendError(
            f"there is no platform called {platforms!r}.", "Set FJAX_PLATFORM (or JAX_PLATFORMS) to cpu or cuda."
        )
    if known[0] == "cpu" or "cpu" not in known:
        return devices_of(known[0])[0]
    from fjax.backends.cuda import runtime

    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and runtime.driver_loads():
        try:
            return devices_of("gpu")[0]
        except BackendError as error:
            warnings.warn(
                f"fjax runs on the CPU, though NVIDIA's driver is here: {error.problem}\n{error.advice}\n"
                "Run `fjax doctor` for more, or set FJAX_PLATFORM=cpu to choose the CPU.",
                RuntimeWarning,
                stacklevel=2,
            )
    return cpu_device(0)


@cache
def _home(platforms: str | None) -> Place:
    """Kept, so that a warning is given once."""
    return Place(first_device(platforms), False)


class Defaults:
    """The places that follow from the settings."""

    def __init__(self, platforms: str | None, chosen: Device | str | None, mesh: Any) -> None:
        # The place of every array that is a bare ndarray. If it is on a GPU, they are uploaded at their first use.
        self.home = _home(platforms)
        # Where a computation runs if none of its operands is committed.
        device = devices_of(chosen)[0] if isinstance(chosen, str) else chosen
        self.place = self.home if device is None else Place(device, False)
        self.place = (mesh and mesh._place()) or self.place
        self.is_home = self.place == self.home
        # Whether bare ndarrays are all that a computation on bare ndarrays involves.
        self.is_host = self.is_home and self.home.device.backend.is_host


def defaults() -> Defaults:
    """Worked out when first needed, so that importing fjax looks for no GPU."""
    try:
        return scope().settings.memo["defaults"]  # type: ignore[no-any-return]
    except KeyError:
        now = settings()
    found = now.memo["defaults"] = Defaults(now.platforms, now.default_device, now.mesh)
    return found


def forget_defaults() -> None:
    """For when the devices may have changed."""
    _home.cache_clear()
    update()
