"""The chi-squared distribution with `df` degrees of freedom."""

import math

from fjax._special.gamma import gammainc, gammaincc, xlogy
from fjax.compiler.primitives.gamma import lgamma
from fjax.scipy.stats._families import Family

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


_lower, _upper = lambda z, df: gammainc(df / 2, z / 2), lambda z, df: gammaincc(df / 2, z / 2)
_family = Family("df", low=0, wide=True)
logpdf, pdf = _family.densities(lambda z, df: xlogy(df / 2 - 1, z / 2) - z / 2 - lgamma(df / 2) - math.log(2))
cdf, sf = _family.tails(_lower, _upper)
logcdf, logsf = _family.logs_of(_lower, _upper)
