"""The number of failures before success number n, in trials with the chance p each."""

from fjax._special.gamma import log_rising, xlog1py, xlogy
from fjax.compiler.array import Array
from fjax.compiler.primitives.gamma import lgamma
from fjax.scipy.stats._families import is_chance, masses

__all__ = ["logpmf", "pmf"]


def _log_mass(k: Array, n: Array, p: Array) -> Array:
    return log_rising(n, k) - lgamma(k + 1) + xlogy(n, p) + xlog1py(k, -p)


logpmf, pmf = masses(("n", "p"), _log_mass, lambda n, p: (n > 0) & is_chance(p))
