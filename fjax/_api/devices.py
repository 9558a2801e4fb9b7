"""The devices of one process. All are the same CPU and share its memory, so placing an array never moves it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np

from fjax._api.arguments import flatten_arrays
from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete
from fjax.compiler.config import settings
from fjax.compiler.errors import ArgumentError, BackendError
from fjax.compiler.primitives import views
from fjax.compiler.promotion import promote_dtypes
from fjax.sharding import SingleDeviceSharding
from fjax.tree_util import tree_leaves, tree_map


@dataclass(frozen=True)
class Device:
    """One of the CPU devices that `devices` lists."""

    id: int
    platform: ClassVar[str] = "cpu"
    device_kind: ClassVar[str] = "cpu"
    process_index: ClassVar[int] = 0
    host_id: ClassVar[int] = 0

    def memory_stats(self) -> None:
        """None, since a CPU device has no memory of its own."""

    def __repr__(self) -> str:
        return f"CpuDevice(id={self.id})"

    def __str__(self) -> str:
        return f"cpu:{self.id}"


_device = cache(Device)


def _count() -> int:
    if settings.device_count > 0:
        return settings.device_count
    flag = re.search(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return max(int(os.environ.get("JAX_NUM_CPU_DEVICES") or (flag[1] if flag else 1)), 1)


def devices(backend: str | None = None) -> list[Device]:
    """Every device: one, unless `config.update("jax_num_cpu_devices", n)` asked for more."""
    if backend not in (None, "cpu"):
        raise BackendError(f"there are no devices of the kind {backend!r}.", "The one platform is 'cpu'.")
    return [_device(number) for number in range(_count())]


def local_devices(
    process_index: int | None = None, backend: str | None = None, host_id: int | None = None
) -> list[Device]:
    """The devices of this process, which are all of them."""
    if process_index or host_id:
        raise ArgumentError(f"there is no process {process_index or host_id}.", "The one process has index 0.")
    return devices(backend)


def device_count(backend: str | None = None) -> int:
    """The number of devices."""
    return len(devices(backend))


def local_device_count(backend: str | None = None) -> int:
    """The number of devices of this process."""
    return len(devices(backend))


def default_backend() -> str:
    """The platform that computations run on: "cpu"."""
    return "cpu"


def process_index(backend: str | None = None) -> int:
    """The number of this process: 0."""
    return devices(backend)[0].process_index


def process_indices(backend: str | None = None) -> list[int]:
    """The numbers of all processes: [0]."""
    return [process_index(backend)]


def process_count(backend: str | None = None) -> int:
    """The number of processes: 1."""
    return len(process_indices(backend))


def check_placement(placement: Any, where: str) -> None:
    """Accepts None, devices and shardings, or a pytree of them."""
    for leaf in tree_leaves(placement):
        if not isinstance(leaf, Device) and not hasattr(leaf, "device_set"):
            raise ArgumentError(f"{where} cannot place an array on {leaf!r:.60}.", "Pass one of `fjax.devices()`.")


def device_put(x: Any, device: Any = None, *, src: Any = None, donate: Any = False, may_alias: Any = None) -> Any:
    """The leaves of a pytree as arrays. Arrays are immutable and devices share memory, so the options are hints."""
    check_placement((device, src), "device_put")
    arrays, structure = flatten_arrays(x, "x", "device_put")
    return structure.unflatten(arrays)


def device_put_sharded(shards: Sequence[Any], devices: Sequence[Device]) -> Any:
    """Stacks one pytree for each device along a new first axis, as `pmap` takes them."""
    check_placement(devices, "device_put_sharded")
    if len(shards) != len(devices) or not shards:
        raise ArgumentError(f"there are {len(shards)} shards for {len(devices)} devices.", "Pass one for each device.")
    stack = lambda *parts: views.Concatenate(0)(*(views.reshape(x, (1, *x.shape)) for x in promote_dtypes(*parts)))
    return tree_map(stack, *shards)


def device_put_replicated(x: Any, devices: Sequence[Device]) -> Any:
    """Repeats each leaf once for each device, along a new first axis."""
    return device_put_sharded([x] * len(devices), devices)


def device_get(x: Any) -> Any:
    """The pytree with each array as a read-only NumPy array. Other leaves, keys and tracers stay as they are."""
    is_numbers = lambda leaf: isinstance(leaf, Concrete) and leaf.dtype != dtypes.KEY
    return tree_map(lambda leaf: np.asarray(leaf) if is_numbers(leaf) else leaf, x)


def copy_to_host_async(x: Any) -> Any:
    """Returns its argument, whose arrays are in the host's memory already."""
    return x


def effects_barrier() -> None:
    """Waits for callbacks. There is nothing to wait for: a call returns only after all of its callbacks have run."""


Array.device = property(lambda self: _device(0), doc="The first device, whose memory all devices share.")  # type: ignore[attr-defined]
Array.sharding = property(lambda self: SingleDeviceSharding(_device(0)))  # type: ignore[attr-defined]
Array.devices = lambda self: {_device(0)}  # type: ignore[attr-defined]
