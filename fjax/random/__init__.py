"""Random numbers from explicit keys, bit for bit as JAX draws them."""

from fjax.random.continuous import cauchy, exponential, gumbel, laplace, logistic, normal, truncated_normal, uniform
from fjax.random.discrete import bernoulli, categorical, rademacher, randint
from fjax.random.keys import PRNGKey, bits, fold_in, key, key_data, split, wrap_key_data

__all__ = [
    "PRNGKey", "bernoulli", "bits", "categorical", "cauchy", "exponential", "fold_in", "gumbel", "key", "key_data",
    "laplace", "logistic", "normal", "rademacher", "randint", "split", "truncated_normal", "uniform", "wrap_key_data",
]  # fmt: skip
