"""`fjax.random` gives JAX's bits."""

from oracle import cases, lines

from fjax import errors

KEYS = """
random.PRNGKey(42), random.PRNGKey(-1), random.PRNGKey(2**40 + 5), random.PRNGKey(i), random.PRNGKey(small[1])
random.split(random.PRNGKey(i)); random.key_data(random.split(random.key(i), (2, 3))[1, ::-1])
random.fold_in(random.PRNGKey(3), i), random.key_data(random.fold_in(random.key(i), 2**32 - 1))
random.wrap_key_data(random.PRNGKey(i)) == jnp.stack([random.key(1), random.key(2)])
random.key_data(jnp.where(i > 0, random.key(1), random.key(2))), random.key_data(jax.vmap(random.key)(rows)[grid])
random.key_data(jax.vmap(random.key)(rows).at[i].set(random.key(7))), random.key_data(jnp.array([random.key(i)] * 2))
"""
SAMPLES = lines("""
bits(KEY); bits(KEY, (3, 17)); bits(KEY, (5,), jnp.uint8); bits(KEY, (5,), jnp.uint16); bits(KEY, (0, 2))
uniform(KEY, (33,)); uniform(KEY, (3, 4), float, v, 5); uniform(KEY, (9,), jnp.float16)
uniform(KEY, (9,), jnp.bfloat16)
normal(KEY); normal(KEY, (5, 7)); normal(KEY, (9,), jnp.bfloat16); truncated_normal(KEY, -2, 2, (40,))
truncated_normal(KEY, -unit, s)
gumbel(KEY, (20,)); gumbel(KEY, (20,), mode="high"); exponential(KEY, (20,)); laplace(KEY, (20,)); logistic(KEY, (20,))
cauchy(KEY, (5,)); rademacher(KEY, (20,)); bernoulli(KEY, 0.3, (50,)); bernoulli(KEY, unit)
bernoulli(KEY, unit, mode="high")
randint(KEY, (20,), -5, 1000); randint(KEY, (3, 4), ints, 9); randint(KEY, (20,), 0, 256, jnp.uint8)
randint(KEY, (20,), -2**31, 2**31 - 1)
randint(KEY, (20,), -500, 500, jnp.int8); randint(KEY, (20,), 5, np.uint32(2**32 - 1))
randint(KEY, (20,), 0, 10**9, jnp.uint32)
categorical(KEY, n); categorical(KEY, t, 1, (5, 2, 4)); categorical(KEY, v, shape=(30,))
categorical(KEY, m[:1], shape=(6,))
""")

ROWS = [*cases(KEYS), *cases([f"random.{sample.replace('KEY', 'random.key(i)')}" for sample in SAMPLES])]

MISTAKES = {
    errors.DTypeError: """
        random.normal(0); random.split(v); random.key(1.5); random.key(rows); random.key(0) + 1
        random.bernoulli(random.key(0), 1)
        random.uniform(random.key(0), (), int); random.randint(random.key(0), (), 0, 1, float)
        random.bits(random.key(0), (), int)
    """,
    errors.ShapeError: """
        random.normal(random.split(random.key(0))); random.fold_in(random.key(0), rows)
        random.normal(random.key(0), (-1,))
        random.uniform(random.key(0), (), minval=v); random.categorical(random.key(0), m, shape=(2,))
    """,
    errors.UnsupportedError: 'random.key(0, impl="rbg"); random.categorical(random.key(0), v, replace=False)',
}
