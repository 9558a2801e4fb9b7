"""Work that the GPU's plans do in fewer passes over memory than it is written with."""

import itertools
import re

import numpy as np
import pytest
from agreement import assert_close, leaves
from hardware import some_gpu
from sampling import sampled

import fjax
import fjax.numpy as jnp
from fjax.backends.cuda.compilation import CudaCompilation
from fjax.backends.cuda.launches import Pointer
from fjax.compiler.schedule.gpu.target import GpuTarget

pytestmark = pytest.mark.no_gpu


def planned(function, *shapes, dtype=np.float32, **target):
    program = fjax.jit(function).lower(*(fjax.ShapeDtypeStruct(shape, dtype) for shape in shapes)).jaxpr.jaxpr.program
    return CudaCompilation(program, (False,) * len(shapes), GpuTarget(**target)).launch_plan()


def forces(x):
    d = x[None] - x[:, None]
    return (d * ((d * d).sum(-1, keepdims=True) + 0.01) ** -1.5).sum(1)


def squared_distances(x):
    return ((x[None] - x[:, None]) ** 2).sum(-1)


PAIRS = {
    "forces": forces,
    "mapped": lambda x: fjax.vmap(lambda a: ((x - a) / (jnp.linalg.norm(x - a, axis=1)[:, None] + 1) ** 3).sum(0))(x),
    "einsum": lambda x: jnp.einsum("ij,ijk->ik", jnp.exp(-squared_distances(x)), x[None] - x[:, None]),
    "product": lambda x: jnp.exp(-squared_distances(x)) @ x,
    "gradient": fjax.grad(lambda x: fjax.lax.rsqrt(squared_distances(x) + 0.1).sum()),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("shape", [(16384, 3), (10_007, 2)])
def test_the_terms_of_a_sum_over_pairs_are_not_stored(name, shape):
    assert planned(PAIRS[name], shape).arena_bytes < 10 << 20


def test_a_pair_is_computed_once_for_all_its_components():
    kernel = planned(forces, (16384, 3)).source.rpartition("__global__")[2]
    assert len(re.findall(r"float total\d+", kernel)) == 3 * kernel.count("sqrt")


@pytest.mark.parametrize(("name", "count"), sampled([(name, count) for name in PAIRS for count in (77, 520)], 1))
@pytest.mark.gpu
def test_sums_over_pairs_match_the_reference(name, count):
    x = np.random.default_rng(0).standard_normal((count, 3), np.float32)
    with some_gpu(is_forced=count < 100, processors=1):
        got, want = (leaves(fjax.jit(PAIRS[name], backend=backend)(x)) for backend in ("cuda", "reference"))
    assert_close(got, want, 1e-4, name)


def passes(plan):
    """How many launches read the first argument."""
    return sum(any(isinstance(x, Pointer) and x.argument == 0 for x in each.arguments) for each in plan.commands)


def by_hand(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return (centred * centred).mean(axes)


@pytest.mark.parametrize("variance", [jnp.var, by_hand])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 3)])
def test_a_mean_and_a_variance_take_one_pass(variance, axes):
    both = lambda x: (x.mean(axes), variance(x, axes))
    plan = planned(both, (64, 56, 56, 64))
    assert sum(each.blocks > 100 for each in plan.commands) == 1
    assert "double" not in planned(both, (64, 56, 56, 64), architecture=89).source.rpartition("struct Min")[2]


@pytest.mark.gpu
def test_a_variance_in_one_pass_is_accurate_wherever_the_data_lie():
    x = np.random.default_rng(0).standard_normal((9000, 10)).astype(np.float32)
    x[:, 1] += 1e6
    x[:, 2] = 1e7 / 3
    x[0, 3] = 1e5  # The pivot is an outlier.
    x[:, 4] *= 1e18  # The sum of the squares overflows float32.
    x[0, 5], x[7, 6], x[7, 7] = np.inf, -np.inf, np.nan
    with some_gpu():
        compiled = fjax.jit(lambda x: (x.mean(0), x.var(0)), backend="cuda")
        assert "double total" in compiled.lower(x).as_text("cuda")
        mean, variance = map(np.asarray, compiled(x))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(variance, x.astype(np.float64).var(0), rtol=1e-6)
    np.testing.assert_array_equal(mean[5:8], [np.inf, -np.inf, np.nan])


@pytest.mark.slow
@pytest.mark.gpu
def test_the_gradient_of_batch_norm_matches_the_reference():
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((8, 30, 30, 12), np.float32) + 3 for _ in "xy")
    loss = lambda x: (jnp.tanh((x - x.mean((0, 1, 2))) * fjax.lax.rsqrt(x.var((0, 1, 2)) + 1e-5)) * y).sum()
    with some_gpu():
        got, want = (leaves(fjax.jit(fjax.grad(loss), backend=backend)(x)) for backend in ("cuda", "reference"))
    assert_close(got, want, 1e-4, "batch norm")


def test_a_product_that_is_rounded_is_stored_narrow():
    def centred(x, w):
        y = jnp.matmul(x, w, preferred_element_type=np.float32).astype(x.dtype)
        return y - y.max(0)

    assert planned(centred, (8192, 64), (64, 64), dtype=np.float16, paths=frozenset()).arena_bytes < 8192 * 64 * 3


def test_the_gradient_of_a_cross_entropy_stores_no_scores_but_its_result():
    def loss(x, labels):
        return -jnp.take_along_axis(fjax.nn.log_softmax(x), labels.astype(int)[..., None], -1).mean()

    assert (
        planned(lambda x, y: fjax.grad(loss)(x, y).astype(np.float16), (8, 512, 32768), (8, 512)).arena_bytes < 1 << 20
    )


@pytest.mark.parametrize(("operation", "mode"), sampled(itertools.product(["set", "add", "max"], ["drop", "clip"]), 2))
@pytest.mark.gpu
def test_one_element_scattered_into_each_row(operation, mode):
    rng = np.random.default_rng(0)
    x, places = rng.standard_normal((7, 5, 9), np.float32), rng.integers(-12, 12, 9)

    def scattered(x, places):
        change = lambda y, index, value: getattr(y.at[index], operation)(value, mode=mode)
        return (
            change(2 * x, (places, slice(None), jnp.arange(9)), x[0].T),
            fjax.vmap(lambda row, place: change(row + 1, (place, 1 - place), 0.5), (2, 0))(x, places),
            change(x[:4] - 1, (jnp.arange(7), 0, places[:7]), 0.5),  # More rows than it has.
            change(-x, (jnp.arange(7)[:, None], places % 2), 0.5),  # Several elements of each.
        )

    with some_gpu():
        got, want = (leaves(fjax.jit(scattered, backend=backend)(x, places)) for backend in ("cuda", "reference"))
    assert_close(got, want, 1e-6, operation)
