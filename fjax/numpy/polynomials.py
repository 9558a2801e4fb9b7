"""Polynomials, as vectors of coefficients with the highest power first."""

from typing import Any

import numpy as np

from fjax._base.operands import ArrayLike, check_choice, to_int
from fjax.backends.memory.placement import whole_value
from fjax.compiler import dtypes, promotion
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError, ShapeError
from fjax.compiler.primitives import maths, views
from fjax.compiler.primitives.elementwise import convert
from fjax.compiler.promotion import to_array
from fjax.compiler.symbolic.dims import maximum, static
from fjax.lax.control_flow import scan
from fjax.numpy.conversion import asarray
from fjax.numpy.logic import where
from fjax.numpy.sampled import convolve
from fjax.numpy.selection import take
from fjax.numpy.shapes import ravel
from fjax.numpy.sorting import argsort

__all__ = ["poly", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul", "polysub", "polyval", "roots"]

_LONGEST_UNROLLED = 64  # Coefficients. Horner's rule for more is a loop, which keeps the trace short.


def _vectors(name: str, *values: ArrayLike) -> list[Array]:
    arrays = promotion.promote_dtypes(*values, inexact=True)
    if any(x.ndim > 1 for x in arrays):
        raise ShapeError(f"{name} does not accept {', '.join(str(x.type) for x in arrays)}.", "Pass vectors.")
    return [ravel(x) for x in arrays]


def _order(value: int, role: str) -> int:
    if (order := to_int(value, role)) < 0:
        raise ArgumentError(f"{role} cannot be {order}.", "Pass 0 or more.")
    return order


def _trimmed(p: Array, tolerance: float = 0) -> Array:
    """Without its leading zeros."""
    found = np.flatnonzero(~whole_value(abs(p) <= tolerance, "index"))
    return p[found[0] if found.size else len(p) :]


def polyval(p: ArrayLike, x: ArrayLike, *, unroll: int = 16) -> Array:
    """The polynomial at each x. Further axes of p broadcast with x. `unroll` is a hint."""
    p, x = promotion.promote_dtypes(p, x)
    if not p.ndim:
        raise ShapeError("polyval cannot take a scalar for the coefficients.", "Pass a vector.")
    shape = promotion.broadcast_shapes(p.shape[1:], x.shape)
    if p.shape[0] < 1:
        return views.full(shape, 0, x.dtype)
    total: Array = views.broadcast_to(convert(p[0], p.dtype, p.weak_type and x.weak_type), shape)
    if not isinstance(p.shape[0], int) or len(p) > _LONGEST_UNROLLED:
        total, _ = scan(lambda total, coefficient: (total * x + coefficient, None), total, p[1:])
    else:
        for position in range(1, len(p)):
            total = total * x + p[position]
    return total


def polyadd(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The sum of two polynomials."""
    terms = [x if x.ndim else ravel(x) for x in promotion.promote_dtypes(a1, a2)]
    length = maximum(terms[0].shape[0], terms[1].shape[0])
    first, second = (views.pad(x, [(length - x.shape[0], 0, 0), *[(0, 0, 0)] * (x.ndim - 1)]) for x in terms)
    return first + second


def polysub(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The difference of two polynomials."""
    first, second = promotion.promote_dtypes(a1, a2)
    return polyadd(first, -second)


def polymul(a1: ArrayLike, a2: ArrayLike, *, trim_leading_zeros: bool = False) -> Array:
    """The product of two polynomials. Leading zeros can be trimmed only from coefficients that are not traced."""
    factors = [_trimmed(p) if trim_leading_zeros else p for p in _vectors("polymul", a1, a2)]
    first, second = (p if p.size else views.full((1,), 0, p.dtype) for p in factors)
    return convolve(first, second)


def polydiv(u: ArrayLike, v: ArrayLike, *, trim_leading_zeros: bool = False) -> tuple[Array, Array]:
    """The quotient and the remainder of two polynomials. The remainder is as long as u, unless it is trimmed."""
    rest, divisor = _vectors("polydiv", u, v)
    if not divisor.size:
        raise ShapeError("polydiv has no polynomial to divide by.", "Pass at least one coefficient.")
    steps, digits = len(rest) - len(divisor) + 1, []
    for step in range(steps):
        digits.append(rest[step : step + 1] / divisor[0])
        rest = rest - views.pad(digits[-1] * divisor, [(step, steps - 1 - step, 0)])
    quotient = views.Concatenate(0)(*digits) if digits else views.full((1,), 0, rest.dtype)
    return quotient, _trimmed(rest, float(dtypes.float_info(rest.dtype).eps) ** 0.5) if trim_leading_zeros else rest


def _falling_powers(length: int, order: int, like: Array) -> Array:
    """The factor that each of the first `length - order` coefficients gains by `order` derivatives."""
    powers = np.arange(length - 1, order - 1, -1.0)
    return asarray((powers[:, None] - np.arange(order)).prod(1), like.dtype)


def polyder(p: ArrayLike, m: int = 1) -> Array:
    """The mth derivative of a polynomial."""
    (p,), order = _vectors("polyder", p), _order(m, "the order of a derivative")
    return p[: max(len(p) - order, 0)] * _falling_powers(len(p), order, p)


def polyint(p: ArrayLike, m: int = 1, k: ArrayLike | None = None) -> Array:
    """The mth integral of a polynomial. `k` is the constant of each integration, by default 0."""
    (p, constants), order = _vectors("polyint", p, 0 if k is None else k), _order(m, "the order of an integral")
    if len(constants) not in (1, order):
        raise ShapeError(f"{len(constants)} constants do not fit {order} integrations.", "Give one, or one for each.")
    for constant in views.broadcast_to(constants, (order,)):
        p = views.Concatenate(0)(p / _falling_powers(len(p) + 1, 1, p), constant[None])
    return p


def poly(seq_of_zeros: ArrayLike) -> Array:
    """The polynomial with these roots and a leading 1, or a square matrix's characteristic polynomial."""
    (zeros,) = promotion.promote_dtypes(seq_of_zeros, inexact=True)
    if zeros.ndim == 2 and zeros.shape[0] == zeros.shape[1] != 0:
        from fjax.numpy import linalg

        zeros = linalg.eigvals(zeros)
    (zeros,) = _vectors("poly", zeros)
    result = views.full((1,) if zeros.size else (), 1, zeros.dtype)
    for zero in zeros:
        result = views.pad(result, [(0, 1, 0)]) - views.pad(result * zero, [(1, 0, 0)])
    return result


def roots(p: ArrayLike, *, strip_zeros: bool = True) -> Array:
    """The complex roots of a polynomial. If traced it needs `strip_zeros=False`, and a leading zero gives a NaN."""
    from fjax.numpy import linalg

    (p,) = _vectors("roots", p)
    p = _trimmed(p) if strip_zeros else p
    degree = len(p) - 1
    if degree < 1:
        return views.full((0,), 0, dtypes.promote((p.dtype, False), (dtypes.COMPLEX64, False))[0])
    # Moving leading zeros to the end adds as many roots at 0, which are then replaced.
    leading = where((p == 0).all(), degree, (p != 0).argmax())
    p = take(p, views.iota(p.shape, 0) + leading, mode="wrap")
    top = -p[None, 1:] / where(p[0] == 0, 1, p[0])
    found = linalg.eigvals(views.Concatenate(0)(top, asarray(np.eye(degree - 1, degree), p.dtype)))
    if strip_zeros:
        return found
    return where(views.iota(found.shape, 0) < degree - leading, found[argsort(found == 0)], complex(np.nan, np.nan))


def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike | None = None,
    cov: bool | str = False,
) -> Any:
    """The polynomial of a degree that fits the points (x, y) by least squares, with residuals weighted by `w`.

    With `full`, also `lstsq`'s residuals, rank and singular values, and `rcond`. With `cov`, also the coefficients'
    covariance, scaled by the residuals unless it is "unscaled".
    """
    from fjax.numpy import linalg

    check_choice("polyfit's cov", cov, (False, True, "unscaled"))
    x, y, weights = promotion.promote_dtypes(x, y, 1 if w is None else w, inexact=True)
    if x.ndim != 1 or x.size == 0 or y.ndim > 2 or y.shape[:1] != x.shape or weights.shape not in ((), x.shape):
        raise ShapeError(
            f"polyfit cannot fit {y.type} at {x.type} with the weights {weights.type}.",
            "Pass a vector x, and a value or a row of y and a weight for each of its elements.",
        )
    terms, (count,), per_row = _order(deg, "the degree") + 1, static(x.shape), (..., *[None] * (y.ndim - 1))
    rcond = count * float(dtypes.float_info(x.dtype).eps) if rcond is None else rcond
    design = views.Concatenate(1)(*((x**power * weights)[:, None] for power in reversed(range(terms))))
    scale = maths.sqrt((abs(design) ** 2).sum(0))  # Columns of one length make the problem better conditioned.
    design = design / scale
    solution, residuals, rank, singular = linalg.lstsq(design, y * weights[per_row], rcond)
    coefficients = solution / scale[per_row]
    if full:
        return coefficients, residuals, rank, singular, to_array(rcond)
    if not cov:
        return coefficients
    covariance = linalg.inv(design.T @ design) / (scale[:, None] * scale)
    if cov == "unscaled":
        return coefficients, covariance[per_row]
    if count <= terms:
        raise ArgumentError(f"{count} points leave no residuals to scale by.", 'Pass more, or `cov="unscaled"`.')
    return coefficients, covariance[per_row] * (residuals if y.ndim == 2 else residuals[0]) / (count - terms)
