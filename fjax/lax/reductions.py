"""Reductions over whole axes and over sliding windows."""

from collections.abc import Callable, Sequence
from typing import Any

from fjax.compiler import dtypes, expr, promotion
from fjax.compiler.array import Array, scalar
from fjax.compiler.dims import Dim, product, static
from fjax.compiler.errors import DTypeError, ShapeError, UnsupportedError
from fjax.compiler.primitive import without
from fjax.compiler.primitives import reductions, views
from fjax.compiler.primitives.reductions import ArgReduce, Reduce
from fjax.compiler.primitives.windows import Unfold, Window
from fjax.compiler.promotion import to_array
from fjax.lax import elementwise
from fjax.operands import (
    ArrayLike,
    DTypeLike,
    check_choice,
    known_number,
    named,
    reject,
    to_axes,
    to_axis,
    to_ints,
    to_shape,
)

__all__ = [
    "argmax", "argmin", "padtype_to_pads", "reduce", "reduce_max", "reduce_min", "reduce_prod", "reduce_sum",
    "reduce_window",
]  # fmt: skip

Computation = Callable[[Any, Any], Any]
Padding = str | Sequence[tuple[Dim, Dim]]

_OPERATIONS: dict[Computation, str] = {
    elementwise.add: "add", elementwise.mul: "mul", elementwise.max: "max", elementwise.min: "min"
}  # fmt: skip
_BOOLEAN_OPERATIONS: dict[Computation, str] = {elementwise.bitwise_or: "max", elementwise.bitwise_and: "min"}


def _reduction(name: str, operation: str, doc: str) -> Callable[[ArrayLike, Sequence[int]], Array]:
    def function(operand: ArrayLike, axes: Sequence[int]) -> Array:
        x = to_array(operand)
        return reductions.reduce(operation, x, to_axes(axes, x.ndim))

    return named(function, name, doc)


reduce_sum = _reduction("reduce_sum", "add", "The sum over some axes, in the operand's dtype.")
reduce_prod = _reduction("reduce_prod", "mul", "The product over some axes, in the operand's dtype.")
reduce_max = _reduction("reduce_max", "max", "The maximum over some axes.")
reduce_min = _reduction("reduce_min", "min", "The minimum over some axes.")


def _position(operation: str, operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Array:
    x, dtype = to_array(operand), dtypes.canonical(index_dtype)
    if dtypes.kind(dtype) not in "iu":
        raise DTypeError(f"arg{operation} cannot give positions as {dtype}.", "Pass an integer dtype.")
    return ArgReduce(operation, (to_axis(axis, x.ndim),), dtype)(x)


def argmax(operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Array:
    """The position of the first maximum, or of the first NaN, along an axis."""
    return _position("max", operand, axis, index_dtype)


def argmin(operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Array:
    """The position of the first minimum, or of the first NaN, along an axis."""
    return _position("min", operand, axis, index_dtype)


def _operands(name: str, operand: Any, initial: Any, computation: Computation) -> tuple[Array, Array, str | None]:
    """The array, the initial value, and the `Reduce` operation that does the computation, if there is one."""
    if isinstance(operand, tuple | list | dict):
        raise UnsupportedError(f"{name} does not support several operands at once.", "Reduce them one by one.")
    x = to_array(operand)
    start = promotion.cast(initial, x.dtype, x.weak_type)
    if start.ndim:
        raise ShapeError(f"{name} cannot start from {start.type}.", "The initial value must be a scalar.")
    return x, start, (_BOOLEAN_OPERATIONS if x.dtype == dtypes.BOOL else _OPERATIONS).get(computation)


def _combine(
    x: Array, axes: tuple[int, ...], start: Array, computation: Computation, operation: str | None, first_wins: bool
) -> Array:
    if operation is not None:
        result = Reduce(operation, axes, first_wins and operation in ("max", "min"))(x) if axes else x
        return result if known_number(start) == expr.identity(operation, x.dtype) else computation(start, result)
    # Any other computation is associative too, so neighbours can be combined, all at once, until one is left.
    kept, (count,) = without(x.shape, axes), static([product(x.shape[axis] for axis in axes)])
    x = views.reshape(views.transpose(x, axes + without(range(x.ndim), axes)), (count, *kept))
    x = views.Concatenate(0)(views.broadcast_to(start, (1, *kept)), x)
    while (length := len(x)) > 1:
        pairs = to_array(computation(*(views.slice_along(x, 0, first, length // 2, 2) for first in (0, 1))))
        x = views.Concatenate(0)(pairs, views.slice_along(x, 0, length - 1, 1)) if length % 2 else pairs
    return views.reshape(x, kept)


def reduce(
    operands: ArrayLike,
    init_values: ArrayLike,
    computation: Computation,
    dimensions: Sequence[int],
    out_sharding: Any = None,
) -> Array:
    """Combines the elements along some axes with an associative, elementwise function of two arrays."""
    reject("reduce", out_sharding=out_sharding)
    x, start, operation = _operands("reduce", operands, init_values, computation)
    return _combine(x, tuple(sorted(to_axes(dimensions, x.ndim))), start, computation, operation, first_wins=False)


def padtype_to_pads(
    in_shape: Sequence[Dim], window_shape: Sequence[Dim], window_strides: Sequence[int], padding: str
) -> list[tuple[Dim, Dim]]:
    """The widths that "VALID", "SAME" (an odd cell goes last) or "SAME_LOWER" (it goes first) stand for."""
    padding = padding.upper()
    check_choice("the padding", padding, ("VALID", "SAME", "SAME_LOWER"))
    widths: list[tuple[Dim, Dim]] = []
    for extent, window, stride in zip(in_shape, window_shape, window_strides):
        if stride < 1:
            raise ShapeError(f"windows cannot have the strides {tuple(window_strides)}.", "They must be positive.")
        total = 0 if padding == "VALID" else max((extent - 1) // stride * stride + window - extent, 0)
        less, more = total // 2, total - total // 2
        widths.append((more, less) if padding == "SAME_LOWER" else (less, more))
    return widths


def per_axis(values: Sequence[int] | None, count: int, role: str) -> tuple[int, ...]:
    """One stride or dilation for each of `count` axes, by default 1."""
    found = (1,) * count if values is None else to_ints(values, role)
    if len(found) != count or min(found, default=1) < 1:
        raise ShapeError(f"{role} cannot be {found}.", f"Give {count} positive numbers, one for each axis.")
    return found


def explicit_padding(padding: Padding, extents: Sequence[Dim], windows: Sequence[Window]) -> list[tuple[Dim, Dim]]:
    """(before, after) for each window's axis."""
    if isinstance(padding, str):
        spans = [(window.size - 1) * window.dilation + 1 for window in windows]
        return padtype_to_pads(extents, spans, [window.stride for window in windows], padding)
    pairs = [to_shape(pair) for pair in padding] if isinstance(padding, Sequence) or hasattr(padding, "shape") else []
    if len(pairs) != len(windows) or any(len(pair) != 2 for pair in pairs):
        raise ShapeError(
            f"the padding cannot be {padding}.", f'Pass "SAME", "VALID" or {len(windows)} pairs of (before, after).'
        )
    return [(low, high) for low, high in pairs]


def reduce_window(
    operand: ArrayLike,
    init_value: ArrayLike,
    computation: Computation,
    window_dimensions: Sequence[Dim],
    window_strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Array:
    """Combines the elements of each window: pooling. Of tied extremes, the first gets the gradient."""
    x, start, operation = _operands("reduce_window", operand, init_value, computation)
    sizes = to_shape(window_dimensions)
    if len(sizes) != x.ndim:
        raise ShapeError(f"a window of sizes {sizes} cannot slide over {x.type}.", "Give a size for each axis.")
    strides = per_axis(window_strides, x.ndim, "window_strides")
    windows = list(map(Window, range(x.ndim), sizes, strides, per_axis(window_dilation, x.ndim, "window_dilation")))
    pairs, gaps = explicit_padding(padding, x.shape, windows), per_axis(base_dilation, x.ndim, "base_dilation")
    fill = start if operation is None else scalar(expr.identity(operation, x.dtype), x.dtype, x.weak_type)
    padded = views.pad(x, [(low, high, gap - 1) for (low, high), gap in zip(pairs, gaps)], fill)
    sliding = tuple(window for window in windows if (window.size, window.stride) != (1, 1))
    taps = Unfold(sliding)(padded) if sliding else padded
    return _combine(taps, tuple(range(x.ndim, taps.ndim)), start, computation, operation, first_wins=True)
