"""Kummer's and Gauss's hypergeometric functions."""

from typing import Any

from fjax._special.gamma import gamma_sign
from fjax._special.tools import (
    anywhere,
    cases,
    exp,
    inf,
    is_pole,
    log,
    maximum,
    minimum,
    nan,
    repeat_while,
    series,
    special,
    where,
)
from fjax.compiler.array import Array, scalar
from fjax.compiler.primitives.gamma import lgamma

__all__ = ["hyp1f1", "hyp2f1"]

_LAST_SUMMED = 0.75  # Up to here, Gauss's series needs about 130 terms.


def _ends_before(a: Array, c: Array) -> Array:
    """Whether a series with `a + k` above and `c + k` below ends before it divides by 0."""
    return is_pole(a) & (a >= c)


def _ratio(above: Array, below: Array) -> Array:
    return where(below == 0, 0, above / below)


@special()
def hyp1f1(a: Array, b: Array, x: Array) -> Array:
    """Kummer's confluent hypergeometric function."""
    # Kummer's transformation keeps the terms from alternating. At a pole of b it does not hold.
    turned = (x < 0) & ~is_pole(b)
    p, y = where(turned, b - a, a), where(turned, -x, x)
    far = (y > 300) & ~is_pole(p) & (abs((1 - p) * (b - p)) < 5 * y)
    scale = where(turned & ~far & ~is_pole(p), y / 2, 0)  # Half of the factor exp(x) goes first, to delay overflow.
    summed, first = where(far, 0, y), exp(-scale)
    total = series(
        lambda k, p, b, y: _ratio((p + (k - 1)) * y, (b + (k - 1)) * k),
        p,
        b,
        summed,
        first=first,
        least=maximum(-b, 0) + 5,
    )
    total = total * exp(scale - where(turned, y, 0))
    tail = series(lambda k, p, b, y: (k - p) * (b - p + (k - 1)) / (k * y), p, b, where(far, y, inf))
    size = exp(lgamma(b) - lgamma(p) + where(turned, 0, y) + (p - b) * log(y))
    total = where(far, gamma_sign(b) * gamma_sign(p) * where(x == inf, inf, size) * tail, total)
    return where(is_pole(b) & ~_ends_before(a, b), inf, total)


def _gauss_series(a: Array, b: Array, c: Array, x: Array, last: Any = inf) -> Array:
    ratio = lambda k, a, b, c, x: where(k > last, 0, _ratio((a + (k - 1)) * (b + (k - 1)) * x, (c + (k - 1)) * k))
    return series(ratio, a, b, c, x, least=maximum(-c, 0) + 5)


def _continued(a: Array, b: Array, c: Array, value: Array, slope: Array, target: Array) -> Array:
    """Follows the differential equation until `1 - x` is `target`, with a Taylor series for each third of the way left.

    Unlike the formulas in `1 - x`, this needs no special form where `c - a - b` is a whole number.
    """

    def leg(state: Any) -> Any:
        gap, value, rise, _ = state  # `rise` is the slope times the gap, which does not overflow.
        share = minimum(1 - target / gap, 1 / 3)
        x = 1 - gap

        def step(inner: Any) -> Any:
            k, term, following, value, rise = inner
            after = (k + a) * (k + b) * gap * term - (k + 1) * ((2 * gap - 1) * k + c - (a + b + 1) * x) * following
            after = after * share / (x * (k + 1) * (k + 2))
            return k + 1, following * share, after, value + after * share, rise + (k + 2) * after

        start = (scalar(0, gap.dtype), value, rise, value + rise * share, rise)
        *_, value, rise = repeat_while(lambda inner: anywhere(inner[0] < 40 + 2 * abs(c - a - b)), step, start)
        return gap * (1 - share), value, rise * (1 - share), share >= 1 / 3

    gap = 0 * target + (1 - _LAST_SUMMED)
    return repeat_while(lambda state: anywhere(state[3]), leg, (gap, value, slope * gap, target < gap))[1]


@special()
def hyp2f1(a: Array, b: Array, c: Array, x: Array) -> Array:
    """Gauss's hypergeometric function, for x up to 1."""
    # A polynomial is summed as it stands where the differential equation is singular, or has a larger solution.
    ends = (is_pole(a) | is_pole(b)) & ((x >= 1) | is_pole(c) | ((x > _LAST_SUMMED) & (c < a + b)))
    degree = minimum(where(ends & is_pole(a), -a, inf), where(ends & is_pole(b), -b, inf))
    turned = (x < -0.5) & ~ends  # Pfaff's transformation, with the lesser parameter outside, brings x between 0 and 1.
    p, q = where(turned, minimum(a, b), a), where(turned, c - where(a > b, a, b), b)
    y, gap = where(turned, x / (x - 1), x), where(turned, 1 / (1 - x), 1 - x)
    excess = c - p - q
    # A large excess makes the terms fall fast whatever x is.
    summed = ends | ((gap > 0) & ((y <= _LAST_SUMMED) | (excess > 20)))
    followed = ~summed & (gap > 0) & (abs(excess) < 1000)
    value = _gauss_series(p, q, c, where(summed, y, where(followed, _LAST_SUMMED, 0)), degree)
    p_, q_, c_ = (where(followed, parameter, 1) for parameter in (p, q, c))
    slope = p_ * q_ / c_ * _gauss_series(p_ + 1, q_ + 1, c_ + 1, where(followed, _LAST_SUMMED, 0))
    value = where(followed, _continued(p_, q_, c_, value, slope, where(followed, gap, 1 - _LAST_SUMMED)), value)
    at_one = exp(lgamma(c) + lgamma(excess) - lgamma(c - p) - lgamma(c - q))
    at_one = where(excess > 0, at_one * gamma_sign(c) * gamma_sign(c - p) * gamma_sign(c - q), inf)
    value = cases((summed | followed, value), (gap == 0, at_one), otherwise=where(gap < 0, inf, nan))
    value = where(turned, value * gap**p, value)
    return where(is_pole(c) & ~_ends_before(a, c) & ~_ends_before(b, c), inf, value)
