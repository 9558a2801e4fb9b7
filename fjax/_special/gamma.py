"""Ratios of gamma functions, the incomplete gamma and beta functions, and Hurwitz's zeta function."""

import math

import numpy as np

from fjax._special.tools import (
    cases,
    continued_fraction,
    differentiable,
    erfc,
    exp,
    floor,
    inf,
    is_pole,
    log,
    log1p,
    maximum,
    minimum,
    nan,
    on_floats,
    partial_derivative,
    polynomial,
    series,
    special,
    sqrt,
    weighted_sum,
    where,
)
from fjax.compiler.array import Array
from fjax.compiler.primitives.gamma import BERNOULLI, digamma, lgamma

_STIRLING = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(BERNOULLI, 1)]
_ASYMPTOTIC_SHAPE = 1e4  # From here on, three of Temme's terms reach float64, and the series would need hundreds.
# The Taylor coefficients of c0, c1 and c2 in Temme, "The asymptotic expansion of the incomplete gamma functions".
_TEMME = (
    (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515, -571 / 261273600, -281 / 151559100),
    (-1 / 540, -1 / 288, 1 / 378, -77 / 77760, 1 / 4860),
    (25 / 6048, -139 / 51840),
)
# `log_quantile_slope` solves (a - x) g + x g' = digamma(a) - log(x). These expand it in 1 / a, and then in x / a - 1.
_QUANTILE_SLOPE = (
    [(-1) ** k / (k + 1) for k in range(16)],
    [(-1) ** k / ((k + 2) * (k + 3)) for k in range(11)],
    [1 / 60, 0, -1 / 210, 1 / 168, -1 / 168, 1 / 180],
    [-1 / 105, 1 / 120, -1 / 168],
)


def stirling_remainder(x: Array, terms: int = 3) -> Array:
    """`lgamma(x)` less `(x - 1/2) log(x) - x + log(2 pi) / 2`, for large x."""
    inverse = 1 / x
    return inverse * polynomial(inverse * inverse, _STIRLING[:terms])


def log_rising(z: Array, m: Array) -> Array:
    """`lgamma(z + m) - lgamma(z)`, also where z is so large that the two would cancel."""
    end = z + m
    large = (z - 0.5) * log1p(m / z) + m * (log(end) - 1) + (stirling_remainder(end) - stirling_remainder(z))
    return where((z > 100) & (end > 100) & (end < inf), large, lgamma(end) - lgamma(z))


def gamma_sign(x: Array) -> Array:
    """The sign of the gamma function between its poles."""
    return where((x < 0) & (floor(x) != 2 * floor(x / 2)), -1.0, 1.0)


def _weighted(x: Array, y: Array, logarithm: Array) -> Array:
    return where((x == 0) & (y == y), 0, x * logarithm)


def _share(tangent_factor: Array, divisor: Array) -> Array:
    """A ratio that is 0 where both parts are, since the function is constant along that line."""
    return tangent_factor / where((tangent_factor == 0) & (divisor == 0), 1, divisor)


_xlogy = differentiable(lambda x, y: _weighted(x, y, log(y)), lambda x, y: log(y), _share)
_xlog1py = differentiable(lambda x, y: _weighted(x, y, log1p(y)), lambda x, y: log1p(y), lambda x, y: _share(x, 1 + y))


@on_floats
def xlogy(x: Array, y: Array) -> Array:
    """`x * log(y)`, and 0 where x is 0."""
    return _xlogy(x, y)


@on_floats
def xlog1py(x: Array, y: Array) -> Array:
    """`x * log1p(y)`, and 0 where x is 0."""
    return _xlog1py(x, y)


@special()
def betaln(a: Array, b: Array) -> Array:
    """`log(abs(beta(a, b)))`."""
    small, large = where(a < b, a, b), where(a < b, b, a)
    return where((large == inf) & (small > 0), -inf, lgamma(small) - log_rising(large, small))


def upper_fraction(a: Array, x: Array) -> Array:
    """Legendre's continued fraction for the upper incomplete gamma function over `x**a * exp(-x)`."""
    start = x + 1 - a
    return continued_fraction(start, lambda k: (k * (a - k), start + 2 * k))


def _temme_tail(a: Array, x: Array) -> Array:
    """The lower tail where x < a, and the upper one elsewhere."""
    excess = minimum((x - a) / a, 1.0)
    near = polynomial(-excess, [2 / k for k in range(2, 11)])
    eta = excess * sqrt(where(abs(excess) < 0.02, near, 2 * (excess - log1p(excess)) / (excess * excess)))
    first, second, third = (polynomial(eta, terms) for terms in _TEMME)
    remainder = exp(-0.5 * a * eta * eta) / sqrt(2 * math.pi * a) * (first + (second + third / a) / a)
    side = where(x < a, -1.0, 1.0)
    return where(abs(excess) > 0.5, 0, 0.5 * erfc(side * eta * sqrt(a / 2)) + side * remainder)


def _scaled_tail(a: Array, x: Array, wanted: Array) -> Array:
    """The lower tail where x < a + 1, and the upper one elsewhere, over `x**a * exp(-x) / gamma(a + 1)`."""
    lower, ordinary = x < a + 1, wanted & (a > 0) & (x > 0) & (x < inf)
    # Elements that another method serves get operands that converge at once.
    summed, fractional = ordinary & lower, ordinary & ~lower
    total = series(lambda k, a, x: x / (a + k), where(summed, a, 1), where(summed, x, 0))
    return where(lower, total, a * upper_fraction(where(fractional, a, 1), where(fractional, x, 1e6)))


def _incomplete_gamma(a: Array, x: Array, upper: bool) -> Array:
    """Computes whichever tail converges, and the other as its complement."""
    huge = a > _ASYMPTOTIC_SHAPE
    lower = x < where(huge, a, a + 1)
    tail = where(huge, _temme_tail(a, x), exp(a * log(x) - x - lgamma(a + 1)) * _scaled_tail(a, x, ~huge))
    return cases(
        ((a < 0) | (x < 0) | ((a == x) & ((a == 0) | (a == inf))), nan),
        ((x == 0) | (a == inf), float(upper)),
        ((a == 0) | (x == inf), float(not upper)),
        otherwise=where(lower == upper, 1 - tail, tail),
    )


def _gamma_density(a: Array, x: Array) -> Array:
    return where(x == inf, 0, exp(xlogy(a - 1, x) - x - lgamma(a)))


@special(None, _gamma_density)
def gammainc(a: Array, x: Array) -> Array:
    """The regularised lower incomplete gamma function: the share of the integral for `gamma(a)` that lies below x."""
    return _incomplete_gamma(a, x, False)


@special(None, lambda a, x: -_gamma_density(a, x))
def gammaincc(a: Array, x: Array) -> Array:
    """`1 - gammainc(a, x)`, accurate where it is tiny."""
    return _incomplete_gamma(a, x, True)


@special()
def gammainc_slope(a: Array, x: Array) -> Array:
    """The derivative of `gammainc` in a."""
    return where((a <= 0) | (x < 0), nan, partial_derivative(lambda a, x: _incomplete_gamma(a, x, False), 0)(a, x))


@special()
def log_quantile_slope(a: Array, logarithm: Array) -> Array:
    """How fast the logarithm of a gamma value moves with the shape a, when its quantile stays the same."""
    x = exp(logarithm)
    excess = (x - a) / a
    central = (a > _ASYMPTOTIC_SHAPE) & (abs(excess) < 0.1)
    first, second, third, fourth = (polynomial(excess, terms) for terms in _QUANTILE_SLOPE)
    expansion = (first + (second + (third + fourth / a) / a) / a) / a
    # A tail's slope over the density. The factor that they share is left out, since it may underflow.
    tail = lambda a: _scaled_tail(a, x, ~central)
    ratio = (tail(a) * (logarithm - digamma(a + 1)) + partial_derivative(tail, 0)(a)) / a
    return cases(((a <= 0) | (x == inf), nan), (central, expansion), (x < a + 1, -ratio), otherwise=ratio)


def incomplete_beta(a: Array, b: Array, x: Array, upper: bool) -> Array:
    """Either tail of the beta distribution, by the continued fraction 8.17.22 of the NIST handbook."""
    flipped, ordinary = x > (a + 1) / (a + b + 2), (a > 0) & (b > 0) & (a + b < inf) & (x > 0) & (x < 1)
    p, q = where(ordinary, where(flipped, b, a), 1), where(ordinary, where(flipped, a, b), 1)
    y = where(ordinary, where(flipped, 1 - x, x), 0)

    def parts(k: Array) -> tuple[Array, float]:
        m = floor(k / 2)
        return where(k == 2 * m, m * (q - m), -(p + m) * (p + q + m)) * y / ((p + k - 1) * (p + k)), 1.0

    tail = exp(a * log(x) + b * log1p(-x) - betaln(a, b)) / p * continued_fraction(0 * y + 1, parts)
    at_zero, at_one = (a == 0) | (b == inf), (b == 0) | (a == inf)  # Where all the mass lies.
    return cases(
        ((a < 0) | (b < 0) | (x < 0) | (x > 1) | (at_zero & at_one), nan),
        ((x == 0) | (at_one & (x < 1)), float(upper)),
        ((x == 1) | at_zero, float(not upper)),
        otherwise=where(flipped == upper, tail, 1 - tail),
    )


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    return exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b))


@special(None, None, _beta_density)
def betainc(a: Array, b: Array, x: Array) -> Array:
    """The regularised incomplete beta function: the share of the integral for `beta(a, b)` that lies below x."""
    return incomplete_beta(a, b, x, False)


@special(None, None, lambda a, b, x: -_beta_density(a, b, x))
def betaincc(a: Array, b: Array, x: Array) -> Array:
    """`1 - betainc(a, b, x)`, accurate where it is tiny."""
    return incomplete_beta(a, b, x, True)


def _euler_maclaurin(s: Array, q: Array) -> Array:
    """Ten terms of the zeta series for a positive q, and an estimate of the rest."""
    head = weighted_sum(lambda k, s, q: (q + k) ** -s, np.arange(10), np.ones(10), s, q)
    end = q + 10
    square, correction = 1 / (end * end), 0 * s
    for k in range(8, 0, -1):
        correction = correction * ((s + (2 * k - 1)) * (s + 2 * k) * square) + BERNOULLI[k - 1] / math.factorial(2 * k)
    power = end ** (1 - s)
    return head + where(power == 0, 0, power * (1 / (s - 1) + 0.5 / end + s * square * correction))


@special(None, lambda s, q: -s * hurwitz_zeta(s + 1, q))
def hurwitz_zeta(s: Array, q: Array) -> Array:
    """The sum of `(q + k) ** -s` over k from 0."""
    fraction, negative = q - floor(q), q < 0
    # The terms with a negative base are the difference of two sums with positive ones.
    below = _euler_maclaurin(s, 1 - fraction) - _euler_maclaurin(s, 1 - minimum(q, 0))
    total = _euler_maclaurin(s, where(negative, fraction, q))
    total = where(negative, total + where(s == 2 * floor(s / 2), below, -below), total)
    return cases((s == 1, inf), (s < 1, nan), (is_pole(q), inf), (negative & (s != floor(s)), nan), otherwise=total)


@special(lambda m, x: 0 * x, lambda m, x: polygamma(m + 1, x))
def polygamma(m: Array, x: Array) -> Array:
    """Derivative number m of `digamma`."""
    odd = m != 2 * floor(m / 2)
    size = exp(lgamma(m + 1)) * hurwitz_zeta(maximum(m, 1) + 1, x)
    return cases(((m < 0) | (m != floor(m)), nan), (m == 0, digamma(x)), otherwise=where(odd, size, -size))
