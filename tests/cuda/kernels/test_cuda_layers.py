"""The passes over memory between a network's products: normalisation, pooling, a split and a cross entropy."""

import numpy as np
import pytest
from agreement import assert_close, leaves
from hardware import some_gpu
from sampling import sampled

import fjax
import fjax.numpy as jnp
from fjax import lax, nn
from fjax.backends.cuda.compilation import CudaCompilation
from fjax.backends.cuda.launches import Launch
from fjax.compiler.schedule.gpu.target import GpuTarget, Path

pytestmark = pytest.mark.no_gpu


def planned(function, *shapes, dtype=np.float32, **target):
    program = fjax.jit(function).lower(*(fjax.ShapeDtypeStruct(shape, dtype) for shape in shapes)).jaxpr.jaxpr.program
    return CudaCompilation(program, (False,) * len(shapes), GpuTarget(**target)).launch_plan()


def pooled(x, operation=lax.max, start=-np.inf, stride=2, padding="SAME", side=3):
    return lax.reduce_window(nn.relu(2 * x - 1), start, operation, (1, side, side, 1), (1, stride, stride, 1), padding)


def test_a_pool_and_the_position_of_its_maximum_take_one_kernel_and_store_no_taps():
    plan = planned(fjax.grad(lambda x: (pooled(x) ** 2).sum()), (32, 112, 112, 64))
    assert len(plan.commands) == 2  # And one for the gradient.
    assert plan.arena_bytes <= 32 * 56 * 56 * 64 * 5


POOLS = [
    (operation, start, stride, padding, side, dtype)
    for operation, start in ((lax.max, -np.inf), (lax.add, 0.0))
    for side, stride in ((3, 1), (3, 2), (2, 2))
    for padding in ("SAME", "VALID")
    for dtype in ("float32", "bfloat16")
]


@pytest.mark.parametrize(("operation", "start", "stride", "padding", "side", "dtype"), sampled(POOLS, 2))
@pytest.mark.gpu
def test_pools_and_their_gradients_match_the_reference(operation, start, stride, padding, side, dtype):
    x = np.random.default_rng(0).integers(-3, 4, (2, 9 + (dtype == "float32"), 10, 8)).astype(dtype)  # With many ties.
    x[0, 0, 0, 0], x[1, 4, 5, 3] = np.nan, np.inf

    def both(x):
        y, pull_back = fjax.vjp(lambda x: pooled(x, operation, start, stride, padding, side), x)
        (gradient,) = pull_back(jnp.ones_like(y))
        return y, gradient, pull_back(jnp.where(y > 2, 2, -1).astype(y.dtype))[0].sum((0, 1, 2))

    with some_gpu(is_forced=True):
        got, want = (leaves(fjax.jit(both, backend=backend)(x)) for backend in ("cuda", "reference"))
    assert_close(got, want, 0, "a pool")


def test_the_partial_sums_of_batch_norm_are_added_up_together():
    plan = planned(lambda x: lax.rsqrt(x.var((0, 1, 2))) * x.mean((0, 1, 2)), (128, 14, 14, 256))
    assert len(plan.commands) == 2


def test_a_cross_entropy_and_its_gradient_are_one_pass_over_the_scores():
    loss = lambda x, y: -jnp.take_along_axis(nn.log_softmax(x), y.astype(int)[:, None], -1).mean()
    plan = planned(fjax.value_and_grad(loss), (4096, 8192), (4096,))
    assert sum(each.blocks > 100 for each in plan.commands) == 1


def test_the_gradient_of_a_split_stores_each_part_once():
    def loss(x):
        q, k, v = jnp.split(x, 3, -1)
        return (q * k * v).astype(np.float32).sum()

    assert planned(fjax.grad(loss), (4096, 2304), dtype="bfloat16").arena_bytes == 0


def test_a_convolution_and_its_gradient_read_one_copy_of_the_image():
    def loss(w, x):
        y = lax.conv_general_dilated(nn.relu(x), w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return (y * y).sum()

    plan = planned(fjax.grad(loss), (3, 3, 64, 64), (32, 56, 56, 64), paths=frozenset(Path))
    forward, backward = (each for each in plan.commands if not isinstance(each, Launch))
    assert forward.pointers[0] == backward.pointers[0]


COLUMNS = [(4, "float32"), (8, "float32"), (24, "int32"), (64, "float32"), (8, "int16"), (64, "int16"), (32, "int8")]


@pytest.mark.parametrize(("columns", "dtype"), sampled(COLUMNS, 1))
@pytest.mark.gpu
def test_teams_combine_each_lane_of_their_columns(columns, dtype):
    x = np.random.default_rng(0).integers(-99, 99, (1500, columns)).astype(dtype)
    totals = lambda x: (x.sum(0), x.max(0), (x > 97).any(0), x.reshape(25, 60, -1).min(1))
    with some_gpu(processors=1) as machine:
        got, want = (leaves(fjax.jit(totals, backend=backend)(x)) for backend in ("cuda", "reference"))
        assert_close(got, want, 0, "columns")
        assert "  combine_teams<" in "".join(machine.sources)
