"""The normal distribution, given that its standard value lies between a and b."""

import math

from fjax._special.tools import cases, exp, expm1, inf, log, log1p, minimum, special, where
from fjax.compiler.array import Array
from fjax.scipy.special import log_ndtr
from fjax.scipy.stats._families import Family

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


@special()
def _log_mass(a: Array, b: Array) -> Array:
    """Of the standard normal distribution from a to b. It works in the lower tail, where nothing cancels."""
    low, high = where(a > 0, -b, a), where(a > 0, -a, b)
    top = log_ndtr(high)
    gap = log_ndtr(low) - top
    rest = where(gap > -0.5, log(-expm1(gap)), log1p(-exp(gap)))
    return where(low == high, -inf, where(low == -inf, top, top + rest))


def _log_share(z: Array, a: Array, b: Array, upper: bool) -> Array:
    empty, full = (z >= b, z <= a) if upper else (z <= a, z >= b)
    inner = where(empty | full, where(a > -inf, minimum(a + 1, (a + b) / 2), minimum(b - 1, 0)), z)
    share = (_log_mass(inner, b) if upper else _log_mass(a, inner)) - _log_mass(a, b)
    return cases((empty, -inf), (full, 0), otherwise=share)


def _exact(own: Array, other: Array) -> Array:
    """The logarithm of a tail near 1 has lost the digits that the other's still holds."""
    return where(own > -0.5, log1p(-exp(where(own > -0.5, other, -1))), own)


def _log_density(z: Array, a: Array, b: Array) -> Array:
    return where((z < a) | (z > b), -inf, -0.5 * (z * z + math.log(2 * math.pi)) - _log_mass(a, b))


_lower, _upper = lambda z, a, b: _log_share(z, a, b, False), lambda z, a, b: _log_share(z, a, b, True)
_family = Family("a", "b", wide=True, valid=lambda a, b: a < b)
logpdf, pdf = _family.densities(_log_density)
cdf, sf = _family.tails(lambda *values: exp(_lower(*values)), lambda *values: exp(_upper(*values)))
logcdf, logsf = _family.log_tails(lambda *x: _exact(_lower(*x), _upper(*x)), lambda *x: _exact(_upper(*x), _lower(*x)))
