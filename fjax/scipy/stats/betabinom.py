"""The number of successes in n trials, whose common chance has the beta distribution."""

from fjax._special.gamma import betaln
from fjax.scipy.stats._families import log_choose, masses

__all__ = ["logpmf", "pmf"]


logpmf, pmf = masses(
    ("n", "a", "b"),
    lambda k, n, a, b: log_choose(n, k) + betaln(k + a, n - k + b) - betaln(a, b),
    lambda n, a, b: (n >= 0) & (a > 0) & (b > 0),
    most=lambda n, a, b: n,
)
