"""The gamma distribution with the shape a."""

from fjax._special.gamma import gammainc, gammaincc, xlogy
from fjax.compiler.primitives.gamma import lgamma
from fjax.scipy.stats._families import Family

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


_lower, _upper = lambda z, a: gammainc(a, z), lambda z, a: gammaincc(a, z)
_family = Family("a", low=0, wide=True)
logpdf, pdf = _family.densities(lambda z, a: xlogy(a - 1, z) - z - lgamma(a))
cdf, sf = _family.tails(_lower, _upper)
logcdf, logsf = _family.logs_of(_lower, _upper)
