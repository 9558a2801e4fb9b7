"""Matrix products and their relatives. `precision` is a hint throughout: fjax always computes at the highest."""

from collections.abc import Sequence
from typing import Any

from fjax.compiler import promotion
from fjax.compiler.array import Array
from fjax.compiler.errors import ShapeError
from fjax.compiler.primitives import views
from fjax.compiler.primitives.contractions import Dot
from fjax.compiler.promotion import to_array
from fjax.lax.products import PrecisionLike, as_preferred, dot_general, factors
from fjax.numpy import reductions
from fjax.numpy.arithmetic import conjugate
from fjax.numpy.shapes import diagonal, moveaxis, ravel
from fjax.numpy.subscripts import Term, contract
from fjax.operands import ArrayLike, DTypeLike, is_sequence, reject, to_axes, to_int

__all__ = ["dot", "inner", "matmul", "outer", "tensordot", "trace", "vdot", "vecdot"]


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:
    """`a @ b`: the product of matrices or vectors, broadcast over any leading axes."""
    reject("matmul", out_sharding=out_sharding)
    (left, right), dtype = factors((a, b), preferred_element_type)
    if not left.ndim or not right.ndim:
        raise ShapeError(f"matmul cannot multiply {left.type} by {right.type}.", "To scale by a number, use `*`.")
    plain = Dot(((left.ndim - 1,), (max(right.ndim - 2, 0),)))
    if right.ndim <= 2 or left.ndim == 1:
        return as_preferred(plain(left, right), dtype)
    plain.infer(left.type, right.type)  # The inner sizes must be equal, where `contract` would stretch a 1.
    batch = list(range(len(promotion.broadcast_shapes(left.shape[:-2], right.shape[:-2]))))
    terms = [
        Term(x, (*batch[len(batch) + 2 - x.ndim :], *labels))
        for x, labels in ((left, ("row", "inner")), (right, ("inner", "column")))
    ]
    return as_preferred(contract(terms, (*batch, "row", "column")), dtype)


def dot(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:
    """Contracts the last axis of `a` with the last but one of `b`, or with its only one. A scalar multiplies."""
    left, right = to_array(a), to_array(b)
    axes = ((left.ndim - 1,), (max(right.ndim - 2, 0),)) if left.ndim and right.ndim else ((), ())
    return dot_general(left, right, (axes, ((), ())), precision, preferred_element_type, out_sharding=out_sharding)


def tensordot(
    a: ArrayLike,
    b: ArrayLike,
    axes: int | Sequence[int] | Sequence[Sequence[int]] = 2,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:
    """Contracts a pair of axis lists or, given a number, that many last axes of `a` with the first of `b`."""
    left, right = to_array(a), to_array(b)
    pair: Any = axes
    if not is_sequence(axes):
        count = to_int(axes, "the number of axes")
        pair = range(-count, 0), range(count)
    if len(pair) != 2:
        raise ShapeError(f"tensordot cannot contract the axes {axes}.", "Give a number, or the axes of each operand.")
    numbers = (to_axes(pair[0], left.ndim), to_axes(pair[1], right.ndim)), ((), ())
    return dot_general(left, right, numbers, precision, preferred_element_type, out_sharding=out_sharding)


def inner(
    a: ArrayLike, b: ArrayLike, *, precision: PrecisionLike = None, preferred_element_type: DTypeLike = None
) -> Array:
    """Contracts the last axes. A scalar multiplies."""
    left, right = to_array(a), to_array(b)
    axes = (-1, -1) if left.ndim and right.ndim else 0
    return tensordot(left, right, axes, precision=precision, preferred_element_type=preferred_element_type)


def vdot(
    a: ArrayLike, b: ArrayLike, *, precision: PrecisionLike = None, preferred_element_type: DTypeLike = None
) -> Array:
    """The dot product of the flattened arrays."""
    return dot(conjugate(ravel(a)), ravel(b), precision=precision, preferred_element_type=preferred_element_type)


def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    axis: int = -1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike = None,
) -> Array:
    """The dot products of the vectors along an axis, broadcast over the others."""
    left, right = moveaxis(conjugate(x1), axis, -1), moveaxis(x2, axis, -1)
    rows, columns = views.reshape(left, (*left.shape[:-1], 1, left.shape[-1])), views.reshape(right, (*right.shape, 1))
    result = matmul(rows, columns, precision=precision, preferred_element_type=preferred_element_type)
    return views.reshape(result, result.shape[:-2])


def outer(a: ArrayLike, b: ArrayLike, out: Any = None) -> Array:
    """The matrix of all products of an element of `a` and one of `b`."""
    reject("outer", out=out)
    left = to_array(a)
    return views.reshape(left, (left.size, 1)) * ravel(b)


def trace(
    a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None, out: Any = None
) -> Array:
    """The sum along a diagonal."""
    return reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype, out)
