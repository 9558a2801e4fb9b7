"""`fjax.random` gives JAX's bits."""

import jax
import numpy as np
from oracle import assert_same, evaluate

import fjax
from fjax import random


def test_uniform_values_are_exactly_those_of_jax_for_typed_and_raw_keys():
    wanted = jax.random.uniform(jax.random.key(5), (1000,))
    for key in (random.key(5), random.PRNGKey(5)):
        np.testing.assert_array_equal(random.uniform(key, (1000,)), wanted)


def test_x64_draws_64_bits():
    expression = (
        "random.PRNGKey(2**40 + 5), random.PRNGKey(-jnp.array(3)), random.bits(random.key(1), (3,)), "
        "random.normal(random.key(1), (3,)), random.randint(random.key(1), (3,), -7, 2**40)"
    )
    with jax.enable_x64(True), fjax.enable_x64(True):
        assert_same(evaluate(expression), jax.jit(lambda: evaluate(expression, jax))())
