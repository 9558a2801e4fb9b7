"""The number of successes in n trials with the chance p each."""

from fjax._special.gamma import xlog1py, xlogy
from fjax.scipy.stats._families import is_chance, log_choose, masses

__all__ = ["logpmf", "pmf"]


logpmf, pmf = masses(
    ("n", "p"),
    lambda k, n, p: log_choose(n, k) + xlogy(k, p) + xlog1py(n - k, -p),
    lambda n, p: (n >= 0) & is_chance(p),
    most=lambda n, p: n,
)
