"""Shares memory with other array libraries, without a copy.

Whoever holds an exported buffer holds a reference to its NumPy array, and an imported one has a foreign owner. Either
keeps the runtime from overwriting it as a donation, and from handing it to the pool.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from fjax._api.devices import named_devices
from fjax._namespaces import explain_missing_names
from fjax._operands import DTypeLike
from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete
from fjax.compiler.errors import ArgumentError, DTypeError
from fjax.compiler.ir import ArrayType
from fjax.compiler.tracing import concrete

__all__ = ["from_dlpack", "is_supported_dtype"]

CPU = (1, 0)  # DLPack's device type and number.
_UNSIGNED_CODE, _BFLOAT_CODE = 1, 4
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # In the structure behind a capsule of each name.

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: Any) -> ctypes.c_uint8:
    """A tensor's kind of element, in place. NumPy knows no bfloat16, which therefore passes through it as uint16."""
    name = _capsule_name(capsule)
    if name not in _TYPE_CODE_OFFSETS:
        raise ArgumentError("`__dlpack__` did not give an unused tensor.", "Each capsule can be imported only once.")
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name])


class _Exported(NamedTuple):
    """Hands NumPy a capsule that is already made."""

    capsule: Any

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule


def is_supported_dtype(dtype: DTypeLike) -> bool:
    """Whether arrays of a dtype can be exchanged."""
    found = np.dtype(dtype)
    return found == dtypes.BFLOAT16 or (found.kind in "biufc" and found.isbuiltin == 1 and found.char not in "gG")


def export(
    x: Array, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
) -> Any:
    """A DLPack capsule of the array's memory, marked read-only where the consumer's version allows it."""
    x.known_value("array")
    if not is_supported_dtype(x.dtype):
        raise DTypeError(f"DLPack cannot describe {x.type}.", "For keys, export `random.key_data(key)`.")
    array = concrete(x)
    # Consumers misread the negative and zero strides of views. The array keeps the copy, so that both share it.
    array.data = np.require(array.known_value(), requirements=["C", "A"])
    view = array.data.view(dtypes.UINT16 if x.dtype == dtypes.BFLOAT16 else x.dtype)
    if max_version is not None and max_version >= (1, 0):
        view.flags.writeable = False
    elif not view.flags.writeable:  # The first version has no such mark, and NumPy will not drop it.
        view = view.copy()
    capsule = view.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)
    if x.dtype == dtypes.BFLOAT16:
        _type_code(capsule).value = _BFLOAT_CODE
    return capsule


def from_dlpack(external_array: Any, device: Any = None, copy: bool | None = None) -> Array:
    """An array over another library's memory, which must not be written afterwards unless `copy` is true.

    A 64-bit dtype is narrowed, and so copied, unless x64 is on.
    """
    named_devices(device, "from_dlpack")
    if not hasattr(external_array, "__dlpack__"):
        raise DTypeError(f"a {type(external_array).__name__} has no `__dlpack__`.", "Use `fjax.numpy.asarray`.")
    try:
        capsule = external_array.__dlpack__(max_version=(1, 0))
    except TypeError:  # A producer from before the protocol had versions.
        capsule = external_array.__dlpack__()
    code = _type_code(capsule)
    if is_bfloat := code.value == _BFLOAT_CODE:
        code.value = _UNSIGNED_CODE
    shared = np.from_dlpack(_Exported(capsule))
    shared = shared.view(dtypes.BFLOAT16) if is_bfloat else shared
    dtype = dtypes.canonical(shared.dtype)
    if copy is False and dtype != shared.dtype:
        raise ArgumentError(f"{shared.dtype} cannot become {dtype} without a copy.", "Turn x64 on, or allow the copy.")
    with np.errstate(over="ignore"):
        return Concrete(shared.astype(dtype, copy=bool(copy)), ArrayType(shared.shape, dtype))


explain_missing_names(__name__)
