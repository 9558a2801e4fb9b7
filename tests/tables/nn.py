"""`fjax.nn`, against JAX."""

from oracle import cases, lines

from fjax import errors

ACTIVATIONS = lines("""
identity; relu; relu6; leaky_relu; sigmoid; log_sigmoid; softplus; soft_sign; squareplus; silu; mish; elu; celu; selu
gelu; hard_tanh; hard_sigmoid; hard_silu
""")

GRADIENTS = """
nn.gelu(m, approximate=False); nn.leaky_relu(m, s); nn.elu(m, 0.5); nn.celu(m, s); nn.glu(t); nn.glu(t, 0)
nn.softmax(t), nn.softmax(t, (0, 1)), nn.softmax(m * 100, None); nn.softmax(m, where=mask); nn.softmax(half)
nn.softmax(hollow)
nn.log_softmax(t, 1); nn.log_softmax(m * 100); jnp.exp(nn.log_softmax(m, where=mask))
nn.logsumexp(t), nn.logsumexp(t, 1, keepdims=True); nn.logsumexp(m, 1, unit); nn.logsumexp(m, 0, v, return_sign=True)
nn.logsumexp(m, 1, where=mask); nn.standardize(t); nn.standardize(m, 0, algorithm="stable")
nn.standardize(m, mean=v, variance=unit)
jax.vmap(jax.grad(nn.softplus))(v); jax.vmap(jax.grad(lambda x: nn.relu(x) ** 2))(v)
"""
VALUES = """
nn.one_hot(wild, 3), nn.one_hot(ints, 4, axis=1, dtype=bool), nn.one_hot(2, 3), nn.one_hot(octets, 201, dtype=int)
nn.logsumexp(jnp.stack([edges, edges]), 0), nn.logsumexp(hollow, 1), nn.logsumexp(counts), nn.logsumexp(m, 0, v)
nn.softmax(m, where=ints > 50), nn.log_softmax(m, where=ints > 50); nn.relu(ints), nn.relu6(ints), nn.softmax(counts)
"""

ROWS = [
    *cases([f"nn.{name}(m * 2), nn.{name}(tied * 3)" for name in ACTIVATIONS]),
    *cases([f"nn.{name}(edges), nn.{name}(half), nn.{name}(0.5)" for name in ACTIVATIONS], gradients=False),
    *cases(GRADIENTS),
    *cases(VALUES, gradients=False),
]

MISTAKES = {
    errors.ShapeError: "nn.softmax(m, 2); nn.glu(m, 0); nn.one_hot(rows, 3, axis=2)",
    errors.ConcretizationTypeError: "nn.one_hot(rows, i)",
    errors.DTypeError: "nn.relu([1.0])",
}
