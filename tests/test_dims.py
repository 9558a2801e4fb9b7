"""Symbolic sizes agree with integers, and what is proved about them is true."""

import itertools
import operator
import random

import numpy as np
import pytest

import fjax
import fjax.numpy as jnp
from fjax import export
from fjax.compiler import dims
from fjax.compiler.dim_text import parse_dim
from fjax.errors import InconclusiveDimensionOperation, ShapeError

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, dims.maximum, dims.minimum]
SCOPES = {
    (): lambda n, m: True,
    ("n >= 3", "m <= 9"): lambda n, m: n >= 3 and m <= 9,
    ("2*m <= n",): lambda n, m: 2 * m <= n,
    ("mod(n, 4) == 0", "m*m >= n"): lambda n, m: n % 4 == 0 and m * m >= n,
}


def formula(rng, depth):
    """A function of two sizes, which may be integers or symbols."""
    if depth == 0 or rng.random() < 0.2:
        constant, choice = rng.randint(-3, 7), rng.randrange(3)
        return lambda n, m: (n, m, constant)[choice]
    operation, left, right = rng.choice(OPERATIONS), formula(rng, depth - 1), formula(rng, depth - 1)
    return lambda n, m: operation(left(n, m), right(n, m))


@pytest.mark.parametrize("constraints", SCOPES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_formulas_agree_with_integers_and_proofs_are_sound(constraints, seed):
    rng, symbols, proved = random.Random(seed), export.symbolic_shape("n, m", constraints=constraints), 0
    points = [
        point for point in itertools.product([1, 2, 3, 4, 5, 8, 9, 20, 64], repeat=2) if SCOPES[constraints](*point)
    ]
    for _ in range(150):
        function = formula(rng, 3)
        try:
            dim = function(*symbols)
        except (InconclusiveDimensionOperation, ZeroDivisionError):
            continue
        values = [function(*point) for point in points]
        assert [dims.evaluate(dim, {"n": n, "m": m}) for n, m in points] == values, dim
        assert parse_dim(repr(dim), constraints) == dim
        assert not dims.at_most(min(values) + 1, dim) and not dims.at_most(dim, max(values) - 1), dim
        proved += not isinstance(dim, int) and dims.at_most(min(values), dim)
    assert proved > 5  # So that a prover that proves nothing fails.


def test_the_comparisons_that_real_shapes_need_are_decided():
    n, m = export.symbolic_shape("n, m")
    half = (n + 1) // 2
    assert 1 <= half <= n and 0 <= 2 * half - n <= 1 and half * m >= m
    assert (half + 1) // 2 == (n + 3) // 4
    assert 0 <= n % 3 < 3 and 0 <= n % m < m and (n * m + 1) // m >= n
    assert 1 <= dims.minimum(n, 5) <= 5 <= dims.maximum(n, 5)
    assert dims.minimum(n, m) == dims.minimum(m, n) <= m
    a, b, c = export.symbolic_shape("a, b, c", constraints=["a <= b", "b + 2 <= c", "c <= 1024", "mod(a, 2) == 0"])
    assert a + 2 <= c and a <= 1022 and a % 2 <= 0 and not b >= c
    with pytest.raises(InconclusiveDimensionOperation, match="n >= 2"):
        _ = n >= 2


def test_a_size_meets_floats_and_arrays_as_a_number():
    def scaled(x):
        n = x.shape[0]
        return x * n**-0.5 + 1 / n + np.float32(2) * n + (np.arange(1.0) - n) + n * np.int64(3) + 0.5 * n

    x = jnp.arange(7.0)
    np.testing.assert_allclose(fjax.jit(scaled, dynamic="n")(x), scaled(x), rtol=1e-6)


@pytest.mark.parametrize(
    "text", ["n +", "n m", "n, ,", "2.5", "floordiv(n)", "mod(n, 0)", "(" * 50 + "n" + ")" * 50, "n^99", "-n", "é", "_"]
)
def test_bad_text_is_refused(text):
    with pytest.raises(ShapeError):
        export.symbolic_shape(text)


@pytest.mark.parametrize("text", ["b, 4", "(a, 2*b + 1)", "b,", "", "a*b, _", "b^2, ...", "floordiv(b, 2), mod(b, 3)"])
def test_shapes_are_read_as_jax_reads_them(text):
    import jax.export

    like = (None, 4) if "_" in text or "..." in text else None
    theirs = jax.export.symbolic_shape(text, like=like)
    assert export.symbolic_shape(text, like=like) == tuple(parse_dim(str(dim)) for dim in theirs)
