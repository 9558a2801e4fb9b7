"""The beta distribution with the shapes a and b."""

from fjax._special.gamma import betainc, betaincc, betaln, xlog1py, xlogy
from fjax.scipy.stats._families import Family

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


_lower, _upper = lambda z, a, b: betainc(a, b, z), lambda z, a, b: betaincc(a, b, z)
_family = Family("a", "b", low=0, high=1, wide=True)
logpdf, pdf = _family.densities(lambda z, a, b: xlogy(a - 1, z) + xlog1py(b - 1, -z) - betaln(a, b))
cdf, sf = _family.tails(_lower, _upper)
logcdf, logsf = _family.logs_of(_lower, _upper)
