"""Arrays: the base class that users see, concrete arrays, and the conversion of Python and NumPy values."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.dtypes import DType
from fjax.compiler.errors import DeletedArrayError, DTypeError, ShapeError
from fjax.compiler.ir import ArrayType
from fjax.compiler.narrowing import narrowed, out_of_range, refuse_masked
from fjax.compiler.symbolic.dims import Dim, Shape


class _JaxArray:
    """Keras knows an array by an ancestor in a module of JAX's. `Array` keeps its own module, which pickles name."""

    __slots__ = ()
    __module__ = "jax"


class JaxProbe:
    """An attribute that JAX itself reads of any value that it is given. For all other readers it is not there."""

    def __set_name__(self, owner: object, name: str) -> None:
        self._name = name

    def __get__(self, value: object, owner: object = None) -> Any:
        if value is not None and (frame := sys._getframe(1)).f_globals.get("__name__", "").startswith("jax."):
            from fjax.compiler.foreign import refuse_mixing

            refuse_mixing(isinstance(value, Concrete), frame)
        raise AttributeError(f"{type(value).__name__!r} object has no attribute {self._name!r}")


def advice_on(value: Any, usual: str) -> str:
    """For an error about a value that is not an array. It may be one of JAX itself."""
    from fjax.compiler.foreign import switching_advice

    return switching_advice(value) or usual


class Array(_JaxArray):
    """An immutable n-dimensional array, either concrete or standing for one while a function is traced.

    `compiler.operators` attaches the arithmetic operators, and `fjax.numpy` the NumPy-style methods.
    """

    __slots__ = ("__weakref__", "type")
    __array_priority__ = 100  # Makes `ndarray + Array` call our `__radd__`.
    __hash__ = None  # type: ignore[assignment]
    __jax_array__ = JaxProbe()
    type: ArrayType

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        dtype = self.type.dtype
        return dtypes.SHOWN_KEY if dtype is dtypes.KEY else dtype

    @property
    def weak_type(self) -> bool:
        return self.type.weak

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def size(self) -> Dim:
        return self.type.size

    def known_value(self, use: str) -> np.ndarray:
        """The elements, for Python to `use` as a "bool", an "index", a "number" or an "array". Do not write to them."""
        raise NotImplementedError

    def _scalar(self, use: str) -> Any:
        value = self.known_value(use)
        if value.size != 1 or (value.ndim and use != "bool"):
            raise ShapeError(
                f"an array of type {self.type} cannot be used as one Python {use}.",
                "Reduce it first, as in `x.any()`, `x.all()` or `x.sum()`, or pick one element.",
            )
        return value.item()

    def __bool__(self) -> bool:
        return bool(self._scalar("bool"))

    def __int__(self) -> int:
        return int(self._scalar("number"))

    def __float__(self) -> float:
        return float(self._scalar("number"))

    def __complex__(self) -> complex:
        return complex(self._scalar("number"))

    def __index__(self) -> int:
        if dtypes.kind(self.dtype) not in "iu":
            raise DTypeError(f"an array of type {self.type} is not an integer.", "Convert it with `.astype(int)`.")
        return int(self._scalar("index"))

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError("an array with no axes has no length.", "Use `x.size`, or give it an axis: `x[None]`.")
        return self.shape[0]  # type: ignore[return-value]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """A read-only view, which keeps the memory alive and unchanged, unless a copy is asked for or needed."""
        if self.dtype == dtypes.KEY:
            raise DTypeError("an array of random keys is not numbers.", "Get its bits with `random.key_data(key)`.")
        view = self.known_value("array").view()
        view.flags.writeable = False
        return np.array(view, dtype=dtype, copy=copy)

    if TYPE_CHECKING:

        def __add__(self, other: Any) -> Array: ...
        def __radd__(self, other: Any) -> Array: ...
        def __sub__(self, other: Any) -> Array: ...
        def __rsub__(self, other: Any) -> Array: ...
        def __mul__(self, other: Any) -> Array: ...
        def __rmul__(self, other: Any) -> Array: ...
        def __truediv__(self, other: Any) -> Array: ...
        def __rtruediv__(self, other: Any) -> Array: ...
        def __floordiv__(self, other: Any) -> Array: ...
        def __mod__(self, other: Any) -> Array: ...
        def __pow__(self, other: Any) -> Array: ...
        def __rpow__(self, other: Any) -> Array: ...
        def __matmul__(self, other: Any) -> Array: ...
        def __and__(self, other: Any) -> Array: ...
        def __or__(self, other: Any) -> Array: ...
        def __xor__(self, other: Any) -> Array: ...
        def __lshift__(self, other: Any) -> Array: ...
        def __rshift__(self, other: Any) -> Array: ...
        def __lt__(self, other: Any) -> Array: ...
        def __le__(self, other: Any) -> Array: ...
        def __gt__(self, other: Any) -> Array: ...
        def __ge__(self, other: Any) -> Array: ...
        def __eq__(self, other: Any) -> Array: ...  # type: ignore[override]
        def __ne__(self, other: Any) -> Array: ...  # type: ignore[override]
        def __neg__(self) -> Array: ...
        def __invert__(self) -> Array: ...
        def __abs__(self) -> Array: ...
        def __getitem__(self, index: Any) -> Array: ...
        def __iter__(self) -> Iterator[Array]: ...
        def __getattr__(self, name: str) -> Any: ...

        # The most used of what `fjax.numpy` attaches, so that editors can complete them.
        T: Array
        real: Array
        imag: Array
        at: Any
        all: Callable[..., Array]
        any: Callable[..., Array]
        argmax: Callable[..., Array]
        argmin: Callable[..., Array]
        astype: Callable[..., Array]
        block_until_ready: Callable[..., Array]
        clip: Callable[..., Array]
        cumsum: Callable[..., Array]
        dot: Callable[..., Array]
        flatten: Callable[..., Array]
        max: Callable[..., Array]
        mean: Callable[..., Array]
        min: Callable[..., Array]
        prod: Callable[..., Array]
        ravel: Callable[..., Array]
        reshape: Callable[..., Array]
        squeeze: Callable[..., Array]
        std: Callable[..., Array]
        sum: Callable[..., Array]
        swapaxes: Callable[..., Array]
        transpose: Callable[..., Array]
        var: Callable[..., Array]


class Resident:
    """Elements that have a place of their own, which a back end manages: a device, and whether it is `committed`."""

    __slots__ = ("place",)
    place: Any

    def fetch(self, type: ArrayType) -> np.ndarray:
        """The elements in the host's memory."""
        raise NotImplementedError

    def can_fetch(self, type: ArrayType) -> bool:
        """Whether this process has all of them."""
        return True


class Concrete(Array):
    """An array whose elements are in memory. The native entry point reads and fills these slots directly."""

    __slots__ = ("data",)

    def __init__(self, data: np.ndarray | Resident, type: ArrayType) -> None:
        """An ndarray belongs to the process's default device, uncommitted. `data` is None once deleted.

        It may be a view with any strides, but nothing that a user can write to.
        """
        self.data: np.ndarray | Resident | None = data
        self.type = type

    def live_data(self) -> np.ndarray | Resident:
        if self.data is None:
            raise DeletedArrayError(
                f"this array of type {self.type} was donated to a jitted function, or deleted.",
                "Use the array that the function returned, or take it out of `donate_argnums`.",
            )
        return self.data

    def known_value(self, use: str = "array") -> np.ndarray:
        if type(data := self.data) is np.ndarray:
            return data
        data = self.live_data()
        return data.fetch(self.type) if isinstance(data, Resident) else data

    def __repr__(self) -> str:
        details = f"dtype={self.dtype.name}" + ", weak_type=True" * self.weak_type
        if self.data is None or not self.size:
            return f"Array({'deleted' if self.data is None else '[]'}, shape={self.shape}, {details})"
        if self._is_partly_elsewhere():
            return f"Array(shape={self.shape}, {details})"
        value = self.known_value()
        if self.dtype == dtypes.KEY:
            return f"Array({self.shape}, {details}) overlaying:\n{value[..., None].view(dtypes.UINT32)}"
        text = np.array2string(value, separator=", ", prefix="Array(", suffix=",")
        # JAX widens this gap where NumPy would start a line, and users' doctests record it.
        is_long = len(text.rpartition("\n")[2]) + len(details) + 4 > np.get_printoptions()["linewidth"]
        return f"Array({text},{' ' * (6 if is_long else 1)}{details})"

    def __str__(self) -> str:
        has_no_numbers = self.data is None or self.dtype == dtypes.KEY or self._is_partly_elsewhere()
        return repr(self) if has_no_numbers else str(self.known_value())

    def _is_partly_elsewhere(self) -> bool:
        return isinstance(self.data, Resident) and not self.data.can_fetch(self.type)

    def __format__(self, spec: str) -> str:
        return format(self._scalar("number"), spec) if spec else str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Concrete, (np.array(self.known_value()), self.type)


def committed_place(x: object) -> Any:
    """The place that an array is committed to, or None."""
    if type(x) is Concrete and isinstance(data := x.data, Resident) and data.place.committed:
        return data.place
    return None


@cache
def _scalar_type(dtype: DType, weak: bool) -> ArrayType:
    return ArrayType((), dtype, weak)


def scalar(value: Any, dtype: DType, weak: bool = False) -> Concrete:
    """A number as an array with no axes. A Python integer must fit."""
    if isinstance(value, (float, int)) and abs(value) > 6e4 and dtype in dtypes.INEXACT:  # It may round to infinity.
        with np.errstate(over="ignore"):
            return Concrete(np.array(value, dtype), _scalar_type(dtype, weak))
    if type(value) in (int, float) and dtype in dtypes.EMULATED_INTEGERS:  # ml_dtypes would wrap it round.
        low, high = dtypes.limits(dtype)
        if not low <= (value := int(value)) <= high:
            raise out_of_range(value, dtype)
    try:
        return Concrete(np.array(value, dtype), _scalar_type(dtype, weak))
    except OverflowError:
        if isinstance(value, int):
            raise out_of_range(value, dtype) from None
        raise


def as_array(value: Any) -> Array:
    """An array as it is, a Python scalar as a weakly typed array, a copy of a NumPy value, or a `__jax_array__`."""
    if isinstance(value, Array):
        return value
    if isinstance(value, np.ndarray | np.generic):
        if type(value) is not np.ndarray:
            refuse_masked(value)
        dtype = dtypes.canonical(value.dtype)
        return Concrete(narrowed(value, dtype), ArrayType(value.shape, dtype))
    for python_type, kind in dtypes.PYTHON_KINDS.items():
        if isinstance(value, python_type):
            return scalar(value, dtypes.default(kind), weak=kind != "b")
    if getattr(value, "__jax_array__", None) is not None and not isinstance(value, type):
        return as_array(value.__jax_array__())
    advice = "Convert it with `fjax.numpy.array`." if isinstance(value, list | tuple) else "Pass an array or a number."
    raise DTypeError(f"a value of type {type(value).__name__} is not an array: {value!r:.80}", advice_on(value, advice))
