"""Cauchy's distribution, with the standard density `1 / (pi * (1 + x * x))`."""

import math

from fjax._special.tools import inf, log1p, sin, where
from fjax.compiler.array import Array, scalar
from fjax.compiler.primitives import maths
from fjax.scipy.stats._families import Family

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


def _lower(z: Array) -> Array:
    return maths.Atan2()(scalar(1, z.dtype, weak=True), -z) / math.pi


def _quantile(q: Array) -> Array:
    tail = where(q < 0.5, q, 1 - q)
    size = where(tail == 0, inf, sin(math.pi * (0.5 - tail)) / sin(math.pi * tail))
    return where(q < 0.5, -size, size)


_family = Family()
logpdf, pdf = _family.densities(lambda z: -math.log(math.pi) - log1p(z * z))
cdf, sf = _family.tails(_lower, lambda z: _lower(-z))
logcdf, logsf = _family.logs_of(_lower, lambda z: _lower(-z))
ppf, isf = _family.quantile(_quantile), _family.quantile(lambda q: -_quantile(q), "isf")
