"""Sums, extremes and statistics over axes."""

import builtins
import math
from typing import Any

import numpy as np

from fjax._derivatives import with_derivatives
from fjax._operands import ArrayLike, Axes, DTypeLike, reject, to_axes, to_axis
from fjax.backends.replays import replayed
from fjax.compiler import dtypes, expr, promotion
from fjax.compiler.array import Array, scalar
from fjax.compiler.dims import Dim, Polynomial, at_most, product
from fjax.compiler.dtypes import DType
from fjax.compiler.errors import ArgumentError, DTypeError, ShapeError
from fjax.compiler.primitive import replaced
from fjax.compiler.primitives import elementwise, maths, reductions, views
from fjax.compiler.primitives.complex_parts import is_complex, real, squared_magnitude
from fjax.compiler.primitives.elementwise import convert
from fjax.compiler.promotion import to_array
from fjax.lax.elementwise import as_bound
from fjax.lax.shapes import broadcast_in_dim
from fjax.numpy import logic

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "average", "count_nonzero", "max", "mean", "min", "prod", "ptp",
    "std", "sum", "var",
]  # fmt: skip


# Where a length or a deviation is zero its derivative is zero, the least of its subgradients.
root_of_squares = with_derivatives(
    maths.sqrt, lambda t, root, _: t * (0.5 / elementwise.select(root == 0, scalar(math.inf, root.dtype), root))
)


def _keeping(result: Array, x: Array, axes: tuple[int, ...]) -> Array:
    return views.reshape(result, replaced(x.shape, axes, [1] * len(axes)))


def to_mask(where: ArrayLike, x: Array) -> Array:
    mask = to_array(where)
    if mask.dtype != dtypes.BOOL:
        raise DTypeError(f"`where` must be boolean, and is {mask.type}.", "Compare it, as in `mask != 0`.")
    return views.broadcast_to(mask, x.shape)


def _reduce(
    operation: str, x: Array, axis: Axes, keepdims: bool, initial: ArrayLike | None, where: ArrayLike | None
) -> Array:
    """A reduction in x's own dtype."""
    axes = to_axes(axis, x.ndim)
    if where is not None:
        x = elementwise.select(to_mask(where, x), x, scalar(expr.identity(operation, x.dtype), x.dtype))
    result = reductions.reduce(operation, x, axes)
    if initial is not None:
        start = promotion.cast(initial, x.dtype)
        if start.ndim:
            raise ShapeError(f"a reduction cannot start from {start.type}.", "`initial` must be a scalar.")
        result = elementwise.COMBINERS[operation](start, result)
    return convert(_keeping(result, x, axes) if keepdims else result, x.dtype)


def accumulator(dtype: DType) -> DType:
    """16-bit floats are too coarse to hold a running total."""
    return dtypes.FLOAT32 if dtype.itemsize == 2 and dtypes.is_inexact(dtype) else dtype


def _accumulate(operation: str, a: ArrayLike, dtype: DTypeLike, promote_integers: bool, *options: Any) -> Array:
    x = to_array(a)
    if dtype is not None:
        dtype = dtypes.canonical(dtype)
    elif (kind := dtypes.kind(x.dtype)) == "b" or (kind in "iu" and promote_integers):
        dtype = dtypes.default("u" if kind == "u" else "i")
    else:
        dtype = x.dtype
    return convert(_reduce(operation, convert(x, accumulator(dtype)), *options), dtype)


@replayed
def sum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
) -> Array:
    """The sum over some axes, by default all. Booleans and narrow integers widen to the default integer."""
    reject("sum", out=out)
    return _accumulate("add", a, dtype, promote_integers, axis, keepdims, initial, where)


@replayed
def prod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
) -> Array:
    """The product over some axes, by default all. Booleans and narrow integers widen to the default integer."""
    reject("prod", out=out)
    return _accumulate("mul", a, dtype, promote_integers, axis, keepdims, initial, where)


def _extreme(name: str, a: ArrayLike, axis: Axes, keepdims: bool, initial: Any, where: ArrayLike | None) -> Array:
    x = to_array(a)
    if initial is None and where is not None:
        raise ArgumentError(f"{name} with `where` may have nothing to choose from.", "Pass `initial` too.")
    if initial is None and not at_most(1, x.size) and builtins.any(x.shape[i] < 1 for i in to_axes(axis, x.ndim)):
        raise ShapeError(f"{name} of {x.type} has nothing to choose from.", "Pass `initial`, for an empty axis.")
    return _reduce(name, x, axis, keepdims, as_bound(name, initial, x), where)


@replayed
def max(
    a: ArrayLike,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The greatest element, or NaN if there is one. Tied elements share the gradient."""
    reject("max", out=out)
    return _extreme("max", a, axis, keepdims, initial, where)


@replayed
def min(
    a: ArrayLike,
    axis: Axes = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The least element, or NaN if there is one. Tied elements share the gradient."""
    reject("min", out=out)
    return _extreme("min", a, axis, keepdims, initial, where)


amax, amin = max, min


def ptp(a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Array:
    """The distance from the least element to the greatest."""
    return max(a, axis, out, keepdims) - min(a, axis, out, keepdims)


@replayed
def any(
    a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: ArrayLike | None = None
) -> Array:
    """Whether some element is not zero."""
    reject("any", out=out)
    return _reduce("max", logic.truth(a), axis, keepdims, None, where)


@replayed
def all(
    a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: ArrayLike | None = None
) -> Array:
    """Whether no element is zero."""
    reject("all", out=out)
    return _reduce("min", logic.truth(a), axis, keepdims, None, where)


def count_nonzero(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    return sum(logic.truth(a), axis, keepdims=keepdims)


def _position(operation: str, a: ArrayLike, axis: int | None, keepdims: bool | None) -> Array:
    x = to_array(a)
    axes = tuple(range(x.ndim)) if axis is None else (to_axis(axis, x.ndim),)
    dtype = dtypes.default("i")
    result = reductions.ArgReduce(operation, axes, dtype)(x) if axes else scalar(0, dtype)
    return _keeping(result, x, axes) if keepdims else result


@replayed
def argmax(a: ArrayLike, axis: int | None = None, out: Any = None, keepdims: bool | None = None) -> Array:
    """The position of the first maximum or NaN, along an axis or in the flattened array."""
    reject("argmax", out=out)
    return _position("max", a, axis, keepdims)


@replayed
def argmin(a: ArrayLike, axis: int | None = None, out: Any = None, keepdims: bool | None = None) -> Array:
    """The position of the first minimum or NaN, along an axis or in the flattened array."""
    reject("argmin", out=out)
    return _position("min", a, axis, keepdims)


def _count(x: Array, axis: Axes, keepdims: bool, where: ArrayLike | None) -> Array | Dim:
    """How many elements each result stands for."""
    if where is None:
        return product(x.shape[i] for i in to_axes(axis, x.ndim))
    return sum(to_mask(where, x), axis, x.dtype, keepdims=keepdims)


def _mean(x: Array, axis: Axes, keepdims: bool, where: ArrayLike | None) -> Array:
    return _reduce("add", x, axis, keepdims, None, where) / _count(x, axis, keepdims, where)


@replayed
def mean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """The arithmetic mean, by default in floating point."""
    reject("mean", out=out)
    x = to_array(a)
    dtype = dtypes.to_inexact(x.dtype) if dtype is None else dtypes.canonical(dtype)
    return convert(_mean(convert(x, accumulator(dtype)), axis, keepdims, where), dtype)


def _variance(
    x: Array, axis: Axes, dtype: DType, ddof: Any, keepdims: bool, where: ArrayLike | None, mean: ArrayLike | None
) -> Array:
    """The variance, not yet rounded to `dtype` if that is a 16-bit float."""
    wide = dtypes.to_complex(dtype) if is_complex(x) else accumulator(dtypes.to_inexact(dtype))
    if mean is None and dtypes.kind(x.dtype) in "iu" and x.size != 0:  # Floats cannot tell large integers apart.
        least = _reduce("min", x, axis, True, None, where)
        x = convert(x - least, np.dtype(f"u{x.dtype.itemsize}"))
    x = convert(x, wide)
    count = _count(real(x), axis, keepdims, where)
    distances = x - (_mean(x, axis, True, where) if mean is None else promotion.cast(mean, wide))
    total = _reduce("add", squared_magnitude(distances), axis, keepdims, None, where)
    if mean is None:  # The distances add up to the mean's rounding error, which matters beside a small spread.
        drift = _reduce("add", elementwise.stop_gradient(distances), axis, keepdims, None, where)
        excess = squared_magnitude(drift / count) * count
        total = total - logic.where(total < math.inf, elementwise.minimum(excess, elementwise.stop_gradient(total)), 0)
    freedom = count - ddof
    if isinstance(freedom, Array | Polynomial):
        return logic.where(logic.greater(freedom, 0), total / freedom, math.nan)
    return total / (freedom if freedom > 0 else math.nan)


def _spread_options(name: str, x: Array, dtype: DTypeLike, out: Any, ddof: int, correction: Any) -> tuple[DType, Any]:
    """The result's dtype, and how many degrees of freedom are lost."""
    reject(name, out=out)
    if correction is not None and not (isinstance(ddof, int) and ddof == 0):
        raise ArgumentError("`ddof` and `correction` are two names for one argument.", "Pass only one of them.")
    dtype = dtypes.to_real(dtypes.to_inexact(x.dtype)) if dtype is None else dtypes.canonical(dtype)
    return dtype, ddof if correction is None else correction


@replayed
def var(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> Array:
    """The sum of squared distances from the mean, over the count less `ddof`, which `correction` also names."""
    x = to_array(a)
    dtype, lost = _spread_options("var", x, dtype, out, ddof, correction)
    return convert(_variance(x, axis, dtype, lost, keepdims, where, mean), dtype)


@replayed
def std(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    out: Any = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> Array:
    """The standard deviation: the square root of `var`."""
    x = to_array(a)
    dtype, lost = _spread_options("std", x, dtype, out, ddof, correction)
    return convert(root_of_squares(_variance(x, axis, dtype, lost, keepdims, where, mean)), dtype)


def average(
    a: ArrayLike, axis: Axes = None, weights: ArrayLike | None = None, returned: bool = False, keepdims: bool = False
) -> Any:
    """The weighted mean; if `returned`, also the sum of the weights. These have the shape of `a` or of its `axis`."""
    x = to_array(a)
    x, shares = promotion.promote_dtypes(
        x, views.full(x.shape, True, dtypes.BOOL) if weights is None else weights, inexact=True
    )
    if shares.shape != x.shape:
        axes = to_axes(axis, x.ndim)
        if axis is None or shares.shape != tuple(x.shape[i] for i in axes):
            raise ShapeError(
                f"the weights {shares.type} do not fit {x.type} along the axis {axis}.",
                "Give them the array's shape, or name the axes that they run along.",
            )
        shares = broadcast_in_dim(shares, x.shape, axes)
    dtype, (x, shares) = x.dtype, (convert(each, accumulator(each.dtype)) for each in (x, shares))
    total = sum(shares, axis, keepdims=keepdims)
    result = convert(sum(x * shares, axis, keepdims=keepdims) / total, dtype)
    return (result, convert(total, dtype)) if returned else result
