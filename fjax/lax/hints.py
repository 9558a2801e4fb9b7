"""Functions with which JAX programs steer XLA, and which change no value."""

from collections.abc import Callable
from typing import Any, TypeVar

from fjax.compiler import promotion
from fjax.compiler.array import Array
from fjax.compiler.dtypes import DType
from fjax.operands import ArrayLike
from fjax.tree_util import tree_map

__all__ = ["composite", "dce_sink", "dtype", "optimization_barrier", "stage"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def optimization_barrier(operand: Any, /) -> Any:
    """A pytree with the same values. fjax never reassociates floats, and is still free to fuse across it."""
    return tree_map(promotion.to_array, operand)


def stage(x: ArrayLike, /) -> Array:
    """The value as an array."""
    return promotion.to_array(x)


def dtype(x: ArrayLike) -> DType:
    """The dtype that a value has as an array."""
    return promotion.dtype_and_weakness(x)[0]


def dce_sink(val: Any, *, prevent_mlir_dce: bool = False) -> None:
    """Does nothing: a value that no result needs is not computed."""


def composite(decomposition: _Function, name: str, version: int = 0) -> _Function:
    """The function itself. The name is a hint for a compiler with a version of its own."""
    return decomposition
