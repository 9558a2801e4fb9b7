"""Shares memory with other array libraries, on the CPU or on a GPU, without a copy.

Memory that has been shared is never overwritten as a donation, and is not reused while the other library holds it.
"""

from types import ModuleType
from typing import Any

import numpy as np

from fjax._api.config.devices import to_device
from fjax._base.namespaces import explain_missing_names
from fjax._base.operands import DTypeLike
from fjax.backends.memory import dlpack_abi, placement
from fjax.backends.memory.devices import Place, cpu_device, find_device
from fjax.backends.memory.dlpack_abi import CPU, CUDA, CUDA_MANAGED, UnsharableDTypeError, UnsharableError
from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete
from fjax.compiler.errors import ArgumentError, DTypeError
from fjax.compiler.ir import ArrayType
from fjax.compiler.narrowing import narrowed
from fjax.compiler.symbolic.dims import static
from fjax.compiler.tracing import concrete

__all__ = ["from_dlpack", "is_supported_dtype"]


def _on_gpus() -> ModuleType:
    from fjax.backends.cuda import dlpack

    return dlpack


def is_supported_dtype(dtype: DTypeLike) -> bool:
    """Whether arrays of a dtype can be exchanged."""
    found = np.dtype(dtype)
    return found == dtypes.BFLOAT16 or (found.kind in "biufc" and found.isbuiltin == 1 and found.char not in "gG")


def device_of(x: Array) -> tuple[int, int]:
    """DLPack's type and number of the array's device."""
    device = placement.place_of(x).device
    return (CPU, 0) if device.backend.is_host else (CUDA, device.number)


def export(
    x: Array, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
) -> Any:
    """A DLPack capsule of the array's memory, marked read-only where the consumer's version allows it."""
    if not isinstance(x, Concrete):
        x.known_value("array")  # A tracer has no memory, and explains that.
    if not is_supported_dtype(x.dtype):
        raise UnsharableDTypeError(f"DLPack cannot describe {x.type}.", "For keys, export `random.key_data(key)`.")
    array, own = concrete(x), device_of(x)
    if (place := placement.place_of(array)).is_global:
        array = placement.put(array, place._replace(sharding=None))
    device = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
    if device != own and (copy is False or device != (CPU, 0)):
        raise UnsharableError(
            f"an array on {x.device} cannot be exported to the DLPack device {device}{' uncopied' * (copy is False)}.",
            "Move it with `fjax.device_put` first.",
        )
    owner: Any
    strides = None
    if device[0] == CPU:
        if stream not in (None, -1):
            raise ArgumentError(f"memory on the CPU cannot be exported for the stream {stream!r}.", "Pass None.")
        is_copy = bool(copy) or device != own
        if is_copy:
            owner = np.array(array.known_value(), order="C")
        else:
            owner = _as_it_lies(array) if copy is False else placement.densify(array)
        # The first version has no such mark.
        if not owner.flags.writeable and not dlpack_abi.is_versioned(max_version):
            if copy is False:
                raise UnsharableError(
                    "DLPack cannot mark memory as read-only before version 1, so this array needs a copy.",
                    "Pass `max_version=(1, 0)`, or allow the copy.",
                )
            owner, is_copy = owner.copy(), True
        address, strides = owner.ctypes.data, None if owner.flags.c_contiguous else owner.strides
    else:
        owner = _on_gpus().lend(array, stream, is_copy := bool(copy))
        address = owner.ptr
    return dlpack_abi.wrap(owner, address, static(x.shape), x.dtype, device, max_version, is_copy, strides)


def _as_it_lies(x: Concrete) -> np.ndarray:
    """The elements of an array on the CPU, where they are. Those of `zeros` and the like get their memory now."""
    value = x.known_value()
    if not value.size or (not any(value.strides) and not placement.is_borrowed(x)):
        return placement.densify(x)
    # DLPack counts strides in elements, and PyTorch takes no negative one.
    if not value.flags.aligned or any(
        n > 1 and (s < 0 or s % x.dtype.itemsize) for n, s in zip(value.shape, value.strides)
    ):
        raise UnsharableError("a reversed or misaligned array cannot be exported without a copy.", "Allow the copy.")
    return value


def cuda_interface(x: Array) -> dict[str, Any]:
    """The memory of an array on a GPU, for libraries that read CUDA's array interface. They must not write to it."""
    is_plain = is_supported_dtype(x.dtype) and x.dtype != dtypes.BFLOAT16
    if type(x) is not Concrete or device_of(x)[0] != CUDA or not is_plain:
        raise AttributeError(f"only numbers of NumPy's dtypes on a GPU have `__cuda_array_interface__`, not {x.type}.")
    address = _on_gpus().lend(x, None, False).ptr if x.size else 0
    return {  # PyTorch refuses memory that is marked read-only.
        "version": 3, "data": (address, False), "shape": x.shape, "strides": None, "typestr": x.dtype.str,
        "stream": _on_gpus().OUR_STREAM,
    }  # fmt: skip


def _capsule(producer: Any, may_copy: bool) -> Any:
    def ask(**options: Any) -> Any:
        for newer in [{"copy": False}] * (not may_copy) + [{}]:
            try:
                return producer.__dlpack__(max_version=(1, 0), **newer, **options)
            except BufferError:  # Ours are TypeErrors too.
                raise
            except TypeError:  # A producer from before the protocol had these arguments.
                pass
        return producer.__dlpack__(**options)

    kind, number = producer.__dlpack_device__() if hasattr(producer, "__dlpack_device__") else (CPU, 0)
    if kind not in (CUDA, CUDA_MANAGED):
        return ask()
    gpu = find_device("cuda", int(number)).gpu
    assert gpu is not None
    with gpu.current():  # The producer makes this device's stream wait for its own.
        return ask(stream=_on_gpus().OUR_STREAM)


def from_dlpack(external_array: Any, device: Any = None, copy: bool | None = None) -> Array:
    """An array over another library's memory, as the array API asks. With `copy=True` it has memory of its own.

    It is committed to the device of that memory, or to `device`. It is a copy if that is another one, if a 64-bit dtype
    is narrowed because x64 is off, or if it is on a GPU and is not row-major from a multiple of 16 bytes. With
    `copy=False` these raise `BufferError`. A value that does not fit the narrower dtype is refused.
    """
    target = None if device is None else to_device(device, "from_dlpack")
    if not hasattr(external_array, "__dlpack__"):
        raise DTypeError(f"a {type(external_array).__name__} has no `__dlpack__`.", "Use `fjax.numpy.asarray`.")
    tensor = dlpack_abi.Unwrapped(_capsule(external_array, may_copy=copy is not False))
    source = Place(cpu_device(0) if tensor.gpu_number is None else find_device("cuda", tensor.gpu_number), True)
    place = source if target is None else Place(target, True)
    result = ArrayType(tensor.view.shape, dtypes.canonical(tensor.view.dtype))
    if result.dtype != tensor.view.dtype:
        obstacle = f"{tensor.view.dtype} cannot become {result.dtype}", "Turn x64 on"
    elif place.device.gpu is not source.device.gpu:
        obstacle = f"an array on {source.device} cannot reach {place.device}", "Leave out `device`"
    elif tensor.gpu_number is not None and result.size and not _on_gpus().is_readable(tensor):
        obstacle = "kernels cannot read a strided or misaligned array", "Make it contiguous"
    else:
        obstacle = None
    if obstacle and copy is False:
        raise UnsharableError(f"{obstacle[0]} without a copy.", f"{obstacle[1]}, or allow the copy.")
    if tensor.gpu_number is None or not result.size:
        value = tensor.view if result.size else np.zeros(tensor.view.shape, result.dtype)
        if copy or value.dtype != result.dtype:
            value = narrowed(value, result.dtype)
        return placement.hold(value, result, place)
    array = _on_gpus().gather(tensor, source, result.dtype) if obstacle or copy else _on_gpus().borrow(tensor, source)
    return placement.moved(array, place)


explain_missing_names(__name__)
