"""Running totals that fuse with their neighbours, scatters in packs, and roots by the special function unit."""

import numpy as np
import pytest
from agreement import assert_close, leaves
from hardware import some_gpu
from real_nvrtc import assert_compiles

import fjax
import fjax.numpy as jnp
from fjax import lax
from fjax.backends.cuda.compilation import CudaCompilation

pytestmark = pytest.mark.no_gpu


def planned(function, *shapes):
    types = [fjax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return CudaCompilation(fjax.jit(function).lower(*types).jaxpr.jaxpr.program, (False,) * len(types)).launch_plan()


def compare(function, *operands, tolerance=1e-5, **target):
    """Gives the source."""
    with some_gpu(is_forced=True, **target), np.errstate(all="ignore"):
        compiled = fjax.jit(function, backend="cuda")
        got, want = leaves(compiled(*operands)), leaves(fjax.jit(function, backend="reference")(*operands))
        assert_close(got, want, tolerance, function.__name__)
        return compiled.lower(*operands).as_text("cuda")


def barrier_option(x):
    prices = jnp.cumsum(0.1 * x, 1)
    return jnp.where(prices.max(1) < 1, jnp.exp(prices[:, -1]), prices[:, 3])


FUSED = {
    "mean": lambda x: jnp.exp(jnp.cumsum(0.1 * x, 1)).mean(1),
    "barrier": barrier_option,
    "columns": lambda x: jnp.cumprod(1 + 0.1 * x.T, 0).min(0),
    "reversed": lambda x: (lax.cummax(x, 1, reverse=True) * jnp.arange(x.shape[1])).sum(1),
    "middle axis": lambda x: jnp.cumsum(x.reshape(-1, 2, 6, 2), 2).max(2),
    "integers": lambda x: (jnp.cumsum(x > 0, 1) < 5).sum(1),
    "weighted": lambda x: (jnp.cumsum(x, 1) * jnp.tanh(x[0]).cumsum()).sum(1),
    "two": lambda x: (jnp.cumsum(x, 1) * lax.cummax(x, 1)).sum(1),
}
STORED = {
    "returned": lambda x: (walk := jnp.cumsum(x, 1), walk.sum(1)),
    "across": lambda x: jnp.cumsum(x, 1).sum(0),
    "variance": lambda x: jnp.cumsum(x, 1).var(1),
    "bridge": lambda x: ((walk := jnp.cumsum(x, 1)) - walk[:, -1:]).max(1),
    "shifted": lambda x: jnp.cumsum(x, 1)[:, 1:].sum(1),
    "flipped": lambda x: (jnp.cumsum(x, 1)[:, ::-1] * x).sum(1),
    "both ways": lambda x: (jnp.cumsum(x, 1) * lax.cummax(x, 1, reverse=True)).sum(1),
    "both ways, back first": lambda x: (lax.cummax(x, 1, reverse=True) * jnp.cumsum(x, 1)).sum(1),
    "square": lambda x: jnp.cumsum(x[:24], 1).max(0),
}


@pytest.mark.parametrize("name", FUSED)
def test_paths_that_are_only_reduced_are_not_stored(name):
    assert planned(FUSED[name], (1 << 16, 240)).arena_bytes <= (1 << 16) * 240


@pytest.mark.gpu
@pytest.mark.parametrize("functions", [FUSED, STORED], ids=["fused", "stored"])
def test_running_totals_and_their_readers_match_the_reference(functions):
    x = np.random.default_rng(0).standard_normal((len(functions), 300, 24), np.float32)
    x[:, 5, 7], x[:, 6, 0] = np.nan, -np.inf
    compare(lambda *xs: [function(x) for function, x in zip(functions.values(), xs)], *x)


@pytest.mark.gpu
def test_a_fused_running_total_loses_nothing_to_float32():
    x = np.tile(np.float32([1e8, 1, -1e8]), (3, 100))
    with some_gpu(is_forced=True):
        np.testing.assert_array_equal(fjax.jit(lambda x: jnp.cumsum(x, 1)[:, -1], backend="cuda")(x), [100] * 3)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [8, 6, pytest.param(5, marks=pytest.mark.slow)])
def test_rows_are_scattered_in_packs(width):
    rng = np.random.default_rng(0)
    table, rows = (rng.integers(-9, 9, (count, width)).astype(np.float32) for count in (40, 700))

    def scatters(table, rows, short, places):
        return (
            table.at[places].add(2 * rows),
            table.at[places].add(short.astype(np.float32)),  # Its packs are wider than an atomic instruction.
            table.at[places].set(rows),
            table.astype(np.float16).at[places].set(1, mode="clip"),
            table.at[places].max(rows),
            table.at[places, 1:5].add(rows[:, :4]),
            table.T.at[:, places].add(rows.T),
        )

    compare(scatters, table, rows, rows.astype(np.float16), rng.integers(-50, 50, 700), tolerance=0)


def test_an_embeddings_rows_are_added_in_packs():
    source = planned(lambda x, rows, at: x.at[at.astype(int)].add(rows), (10**5, 64), (4096, 64), (4096,)).source
    assert "add_atomically(out" in source


@pytest.mark.gpu
def test_inverse_roots_at_special_values():
    x = np.float32([0, -0.0, 1e-45, -1e-45, 1e-39, 1e-20, 0.3, 4, 1e20, 3e38, -0.25, -3, np.inf, -np.inf, np.nan])
    powers = lambda x: [x**-0.5, x**-1.5, (x * x + 0.25) ** -1.5, (x + 0.25) ** -0.5, lax.rsqrt(x + 0.25)]
    with some_gpu(), np.errstate(all="ignore"):
        for got, want in zip(*(fjax.jit(powers, backend=backend)(x) for backend in ("cuda", "reference"))):
            np.testing.assert_allclose(got, want, rtol=5e-7, atol=1e-44)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_functions_of_every_short_float_are_within_an_ulp(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    functions = lambda x: [jnp.exp(x), fjax.nn.sigmoid(x), x / x[::-1], x / jnp.roll(x, 77)]
    with some_gpu(), np.errstate(all="ignore"):
        got, want = (np.array(fjax.jit(functions, backend=backend)(x), "f") for backend in ("cuda", "reference"))
    np.testing.assert_allclose(got[:2], want[:2], float(jnp.finfo(dtype).eps), 6e-8 if dtype == "float16" else 1.2e-38)
    np.testing.assert_allclose(got[2:], want[2:], 0, 1e-40)  # Quotients are rounded correctly.


def test_nvrtc_knows_the_instructions_that_the_emulation_replaces():
    def each(x, at):
        narrow = x.astype(jnp.bfloat16)
        rows = x.at[at.astype(int)].add(fjax.nn.sigmoid(x) * (x * x + 1) ** -1.5)
        return rows, x[:, :6].at[at.astype(int)].add(1), jnp.exp(narrow) / narrow, jnp.clip(x, 0, 1)

    assert_compiles(planned(each, (4096, 4096), (4096,)).source, [75, 90])
