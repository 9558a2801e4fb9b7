"""Functions that relate the elements along an axis: softmax and its kin, standardising, and one-hot vectors."""

import math
from functools import partial
from typing import Any

from fjax import numpy as fnp
from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.dims import Dim
from fjax.compiler.primitives import maths, views
from fjax.compiler.primitives.elementwise import convert, stop_gradient
from fjax.compiler.promotion import promote, to_array
from fjax.lax.shapes import expand_dims
from fjax.operands import ArrayLike, Axes, DTypeLike, check_choice, to_axis, to_dim

__all__ = ["log_softmax", "logmeanexp", "logsumexp", "one_hot", "softmax", "standardize"]


def _masked(x: Array, where: ArrayLike | None, fill: float) -> Array:
    return x if where is None else fnp.where(where, x, fill)


def _peak(x: Array, axis: Axes) -> Array:
    """What to subtract so that `exp` cannot overflow. It cancels out, so it needs no derivative."""
    return fnp.max(stop_gradient(x), axis, keepdims=True, initial=-math.inf if x.size == 0 else None)


def _shifted(x: ArrayLike, axis: Axes, where: ArrayLike | None) -> Array:
    logits = _masked(promote(x, inexact=True)[0], where, -math.inf)
    return logits - _peak(logits, axis)


def softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """`exp(x)`, scaled to add up to 1 along an axis. Elements outside `where` are left out, and become 0."""
    weights = fnp.exp(_shifted(x, axis, where))
    return _masked(weights / fnp.sum(weights, axis, keepdims=True, where=where), where, 0)


def log_softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """`log(softmax(x))`, accurate where that is tiny. Elements outside `where` are left out, and become -inf."""
    shifted = _shifted(x, axis, where)
    return _masked(shifted - fnp.log(fnp.sum(fnp.exp(shifted), axis, keepdims=True, where=where)), where, -math.inf)


def logsumexp(
    a: ArrayLike,
    axis: Axes = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
) -> Any:
    """`log(sum(b * exp(a)))`, without overflow. With `return_sign`, the log of the sum's magnitude, and its sign."""
    x, *scales = promote(*([a] if b is None else [a, b]), inexact=True)
    x = _masked(_masked(x, where, -math.inf), scales[0] != 0 if scales else None, -math.inf)
    peak = _peak(fnp.real(x) if dtypes.kind(x.dtype) == "c" else x, axis)
    peak = fnp.where(fnp.isfinite(peak), peak, 0)
    terms = fnp.exp(x - peak)
    total = fnp.sum(terms * scales[0] if scales else terms, axis, keepdims=keepdims, where=where)
    result = fnp.log(abs(total) if return_sign else total) + views.reshape(peak, total.shape)
    return (result, fnp.sign(total)) if return_sign else result


def logmeanexp(x: ArrayLike, axis: Axes = None, where: ArrayLike | None = None, keepdims: bool = False) -> Array:
    """`log(mean(exp(x)))`, without overflow."""
    total: Array = logsumexp(x, axis, keepdims=keepdims, where=where)
    count = fnp.sum(fnp.broadcast_to(True if where is None else where, to_array(x).shape), axis, keepdims=keepdims)
    return total - convert(fnp.log(count), total.dtype)


def standardize(
    x: ArrayLike,
    axis: Axes = -1,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike | None = None,
    *,
    algorithm: str = "fast",
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon)`. The "fast" variance takes one pass; the "stable" one centres first."""
    check_choice("standardize's algorithm", algorithm, ("fast", "stable"))
    x = to_array(x)
    average = partial(fnp.mean, axis=axis, keepdims=True, where=where)
    centre = average(x) if mean is None else to_array(mean)
    if variance is None:
        variance = fnp.maximum(average(x**2) - centre**2, 0) if algorithm == "fast" else average((x - centre) ** 2)
    return (x - centre) * maths.rsqrt(*promote(fnp.add(variance, epsilon), inexact=True))


def one_hot(x: Any, num_classes: Dim, *, dtype: DTypeLike = None, axis: int = -1) -> Array:
    """Along a new axis, 1 at each index and 0 elsewhere. An index that is out of range gives only zeros."""
    indices = fnp.asarray(x)
    axis = to_axis(axis, indices.ndim + 1)
    shape = (*indices.shape[:axis], to_dim(num_classes, "the number of classes"), *indices.shape[axis:])
    return convert(expand_dims(indices, (axis,)) == views.iota(shape, axis), dtypes.canonical(dtype))
