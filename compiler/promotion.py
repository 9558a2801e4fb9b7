"""Brings operands to one dtype and one shape, which the IR never does implicitly."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fjax.compiler import dtypes, strictness
from fjax.compiler.array import Array, Concrete, as_array, scalar
from fjax.compiler.config import settings
from fjax.compiler.dims import Dim, Polynomial, Shape
from fjax.compiler.dtypes import DType
from fjax.compiler.errors import ShapeError
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitives import elementwise, views


def to_array(value: Any) -> Array:
    """`as_array`, which also takes a symbolic dimension."""
    return views.DimValue(value, dtypes.default("i"))() if isinstance(value, Polynomial) else as_array(value)


def dtype_and_weakness(value: Any) -> tuple[DType, bool]:
    if kind := dtypes.PYTHON_KINDS.get(type(value)):
        return dtypes.default(kind), kind != "b"
    if type(value) is Polynomial:
        return dtypes.default("i"), True
    array_type = (value if isinstance(value, Array) else to_array(value)).type
    return array_type.dtype, array_type.weak


def cast(value: Any, dtype: DType, weak: bool = False) -> Array:
    """A value as an array of `dtype`. A Python number is rounded once, and an integer that does not fit wraps."""
    if type(value) is int and dtypes.kind(dtype) in "iu":
        low, high = dtypes.limits(dtype)
        if not low <= value <= high:
            return Concrete(np.asarray(as_array(value).known_value("array")).astype(dtype), ArrayType((), dtype, weak))
    if type(value) in (int, bool) or (type(value) is float and dtypes.is_inexact(dtype)):
        return scalar(value, dtype, weak)
    if type(value) is Polynomial:  # A number of elements may not fit the default integer.
        return elementwise.convert(views.DimValue(value, dtypes.INT64)(), dtype, weak)
    return elementwise.convert(to_array(value), dtype, weak)


def promote_dtypes(*values: Any, inexact: bool = False) -> list[Array]:
    """The values as arrays of their common dtype, which is a floating-point one if `inexact`."""
    if settings.modes.dtype_promotion == "strict":
        strictness.check_dtypes(values, list(map(dtype_and_weakness, values)))
    values = tuple([x if type(x) in dtypes.PYTHON_KINDS or type(x) is Polynomial else to_array(x) for x in values])
    dtype, weak = dtypes.promote(*map(dtype_and_weakness, values))
    if inexact:
        dtype = dtypes.to_inexact(dtype)
    # Weakness alone needs no conversion: a result is weak only if all its operands are.
    return [
        x if isinstance(x, Array) and x.type.dtype == dtype and (x.type.weak or not weak) else cast(x, dtype, weak)
        for x in values
    ]


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Dim] = []
    for back in range(max(map(len, shapes), default=0), 0, -1):
        sizes = {shape[-back] for shape in shapes if len(shape) >= back} - {1}
        if len(sizes) > 1:
            raise ShapeError(
                f"the shapes {' and '.join(map(str, shapes))} cannot be broadcast together.",
                "Counting from the last axis, sizes must be equal or 1. Add axes with `x[:, None]`, or reshape."
                if all(isinstance(size, int) for size in sizes)
                else "Symbolic sizes must be equal whatever their values. Give equal axes one name; and for a size "
                "such as that of `table[:n]`, declare the constraint that n is at most the table's length.",
            )
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def promote_shapes(arrays: Sequence[Array]) -> Sequence[Array]:
    """Broadcasts all but scalars, which elementwise primitives take as they are."""
    shapes = [x.type.shape for x in arrays if x.type.shape]
    if len(set(shapes)) <= 1:
        return arrays
    shape = broadcast_shapes(*shapes)
    return [views.broadcast_to(x, shape) if x.type.shape else x for x in arrays]


def _is_strong_float(value: Any) -> bool:
    return isinstance(value, Array) and not value.type.weak and value.type.dtype in dtypes.INEXACT


def promote(*values: Any, inexact: bool = False) -> Sequence[Array]:
    """The values as the operands of one elementwise primitive."""
    first = values[0]
    if isinstance(first, Array) and (not inexact or first.type.dtype in dtypes.INEXACT):
        if len(values) == 1:
            return values
        if len(values) == 2 and isinstance(values[1], Array) and values[1].type is first.type:
            return values
    if len(values) == 2:  # A float array with a Python number is common enough in eager code to skip the lattice.
        second = values[1]
        if type(second) in (float, int) and _is_strong_float(first):
            return first, scalar(second, first.type.dtype)
        if type(first) in (float, int) and _is_strong_float(second):
            return scalar(first, second.type.dtype), second
    if settings.modes.rank_promotion != "allow":
        strictness.check_ranks(values)
    return promote_shapes(promote_dtypes(*values, inexact=inexact))
