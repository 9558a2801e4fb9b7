"""Generated products on tensor cores. Operands are small whole numbers, so every result must be exact."""

import itertools
import re
from functools import partial
from unittest import mock

import numpy as np
import pytest
from agreement import leaves
from emulation import emulated_gpus, run_sanitized
from hardware import some_gpu
from numpy.testing import assert_array_equal
from ptxas import ptxas_report
from real_nvrtc import assert_compiles
from sampling import sampled
from symbolic_cases import N

import fjax
import fjax.numpy as jnp
from fjax import lax
from fjax.backends.cuda import launches, runtime
from fjax.backends.cuda.compilation import CudaCompilation
from fjax.backends.cuda.counting import multiply_adds
from fjax.compiler.ir import ArrayType
from fjax.compiler.schedule.gpu import tensor_tiles
from fjax.compiler.schedule.gpu.target import GpuTarget, Path
from fjax.compiler.symbolic import dims
from fjax.compiler.tracing import trace_closed

no_gpu = pytest.mark.no_gpu
BF16, F16, F32, I8 = jnp.bfloat16, np.float16, np.float32, np.int8
OWN = frozenset([Path.TENSOR_CORES])
NHWC, NCHW = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")


def draw(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]


def dot(x, y):
    return jnp.matmul(x, y, precision="tensorfloat32", preferred_element_type=np.int32 if x.dtype == I8 else F32)


def assert_exact(function, arguments):
    got, want = (leaves(fjax.jit(function, backend=name)(*arguments)) for name in ("cuda", "reference"))
    for a, b in zip(got, want, strict=True):
        assert a.dtype == b.dtype
        assert_array_equal(a.astype(np.float64), b.astype(np.float64))


def check(function, arguments, reverse=False, **target):
    """Returns the source, in which no product is left to plain tiles."""
    with some_gpu(reverse=reverse, sanitize=True, **{"paths": OWN, "is_forced": True, **target}) as machine:
        assert_exact(function, arguments)
    assert machine.counts["mmas"] and "multiply_panels" not in machine.sources[-1]
    return machine.sources[-1]


def with_gradients(function):
    def both(*arguments):
        y, pull_back = fjax.vjp(function, *arguments)
        return y, pull_back((jnp.arange(y.size).reshape(y.shape) % 5 - 2).astype(y.dtype))

    return both


def convolution(strides, padding, layout=NHWC, **options):
    options |= {"dimension_numbers": layout, "precision": "tensorfloat32"}
    return with_gradients(lambda x, w: lax.conv_general_dilated(x, w, strides, padding, **options))


def einsum(text):
    return with_gradients(lambda *xs: jnp.einsum(text, *xs, precision="tensorfloat32"))


def residual_layer(x, w, b, r):
    return fjax.nn.relu(dot(x, w) + b).astype(r.dtype) + r


def of_slices(x, w):
    return dot(lax.dynamic_slice_in_dim(x, x[0, 0].astype(int) + 5, 20), w[::-1, ::2])


def padded_with_ones(x, w):
    return dot(jnp.pad(x, ((2, 1), (8, 8)), constant_values=1), lax.pad(w, w.dtype.type(0), [(0, 1, 1), (0, 0, 0)]))


CASES = {
    "epilogue": (residual_layer, (70, 40), (40, 48), (48,), (70, 48)),
    "odd sizes": (with_gradients(dot), (37, 29), (29, 19)),
    "even sizes": (with_gradients(dot), (34, 22), (22, 20)),
    "smaller than a fragment": (dot, (2, 5), (5, 3)),
    "transposed result": (lambda x, w: dot(x, w).T, (40, 32), (32, 24)),
    "split-K": (lambda x, y: dot(x.T, y), (9001, 16), (9001, 24)),
    "heads": (einsum("bqhd,bkhd->bhqk"), (2, 24, 3, 16), (2, 20, 3, 16)),
    "several axes of each kind": (einsum("aibj,jcid->dacb"), (3, 4, 5, 8), (8, 2, 4, 8)),
    "slices": (of_slices, (30, 32), (32, 48)),
    "padding that is not zeros": (padded_with_ones, (20, 16), (16, 24)),
    "convolution": (convolution((1, 1), "SAME"), (2, 7, 6, 16), (3, 3, 16, 24)),
    "strided convolution": (convolution((2, 2), "SAME"), (2, 9, 8, 8), (3, 3, 8, 16)),
    "stem": (convolution((2, 2), [(3, 3)] * 2), (2, 12, 12, 3), (7, 7, 3, 16)),
    "channels first": (convolution((1, 1), "SAME", NCHW), (2, 8, 6, 8), (16, 8, 3, 3)),
    "groups": (convolution((1, 1), "SAME", feature_group_count=2, rhs_dilation=(2, 1)), (2, 6, 6, 16), (3, 2, 8, 24)),
}
FORWARD_ONLY = ["epilogue", "smaller than a fragment", "split-K", "slices", "padding that is not zeros"]


@pytest.mark.parametrize(
    ("name", "dtype"), sampled([*itertools.product(CASES, (BF16, F32)), *itertools.product(FORWARD_ONLY, (F16, I8))], 6)
)
def test_products_and_their_gradients(name, dtype):
    function, *shapes = CASES[name]
    check(function, draw(dtype, *shapes), reverse=dtype is F32)


def run_cases(names):
    for name in names:
        check(CASES[name][0], draw(BF16, *CASES[name][1:]))


@no_gpu
@pytest.mark.slow
def test_tiles_touch_only_their_buffers():
    assert run_sanitized(run_cases, ["odd sizes", "even sizes", "strided convolution", "stem"]).returncode == 0


SHAPES = [*tensor_tiles._shapes(tensor_tiles._TILES + tensor_tiles._TILES_IN_LOOP[-2:])][::3]
TILES = [(shape, (BF16, F32, I8, BF16)[number % 4]) for number, shape in enumerate(SHAPES)]


@pytest.mark.parametrize(("shape", "dtype"), sampled(TILES, 5), ids=str)
def test_every_tile_with_each_operand_along_the_depth_and_across_it(shape, dtype):
    depth = 5 * 32 // np.dtype(dtype).itemsize * shape.steps * shape.warps.slices + 16
    x, y = draw(dtype, (shape.height + 16, depth), (shape.width + 16, depth))
    with (
        mock.patch.multiple(tensor_tiles, _shapes=lambda _: [shape], partial_terms=lambda *_: None),
        some_gpu(sanitize=True, paths=OWN, is_forced=True) as machine,
    ):
        assert_exact(lambda x, y, xt, yt: (dot(x, y.T), dot(xt.T, yt)), [x, y, x.T.copy(), y.T.copy()])
    assert f", {shape.height}, " in machine.sources[-1] and machine.counts["mmas"]
    assert not machine.counts["bank_conflicts"] or (dtype is I8 and min(shape.height, shape.width) <= 32)


def compilation(function, *types, **target):
    types = [ArrayType(shape, np.dtype(dtype)) for dtype, shape in types]
    program = trace_closed(lambda *xs: fjax.tree.leaves(function(*xs)), types)
    return CudaCompilation(program, (False,) * len(types), GpuTarget(**target))


def products(function, *types, **target):
    return multiply_adds(compilation(function, *types, **target).launch_plan().commands)


@no_gpu
@pytest.mark.parametrize("paths", [OWN, GpuTarget.paths], ids=["own", "cuBLAS"])
def test_float32_takes_tensor_cores_only_where_its_precision_allows(paths):
    types, count = [(F32, (512, 1024)), (F32, (1024, 512))], 512 * 1024 * 512
    for precision, share in [(None, 0), ("highest", 0), ("tensorfloat32", 1)]:
        assert products(partial(jnp.matmul, precision=precision), *types, paths=paths) == (count, share * count)
    assert products(dot, *types, paths=paths, architecture=75) == (count, 0)


@no_gpu
def test_multiply_adds_count_each_turn_of_a_loop():
    steps = lambda x, w: lax.fori_loop(0, 7, lambda _, x: jnp.tanh(x @ w), x) @ w[0]
    assert products(steps, (BF16, (512, 512)), (BF16, (512, 512))) == (7 * 512**3 + 512**2, 7 * 512**3)


def test_tf32_is_rounded_to_nearest_and_keeps_infinities_and_nans_to_their_rows(gpu):
    x, w = np.full((96, 80), 1 + 7 * 2**-13, F32), np.eye(80, dtype=F32) + 1
    x[1, 3], x[2, 79], x[3, 0] = np.inf, np.nan, np.uint32(0x7FFFFFFF).view(F32)
    want = np.full((96, 80), 81 * (1 + 2**-10), F32)
    want[1], want[2:4] = np.inf, np.nan
    assert_array_equal(fjax.jit(dot, backend="cuda")(x, w), want)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    sampled([(I8, I8, I8), (I8, np.bool_, np.int16), (BF16, I8, F32), (np.uint8, F16, F32), (BF16, F16, F32)], 2),
)
def test_operands_of_different_dtypes_and_sums_that_wrap(gpu, left, right, result):
    rng = np.random.default_rng(0)
    x, w = rng.integers(-128, 128, (72, 100)).astype(left), rng.integers(-128, 128, (100, 80)).astype(right)
    assert_exact(partial(lax.dot, preferred_element_type=result), [x, w])


@pytest.mark.parametrize("name", sampled(["rows", "depth", "images", "gathered"], 2))
def test_one_source_serves_every_size(name):
    function, *shapes = {
        "rows": (with_gradients(dot), (N, 24), (24, 16)),
        "depth": (dot, (20, N), (N, 2 * N)),
        "images": (convolution((2, 2), "SAME"), (N, 5, 5, 8), (3, 3, 8, 8)),
        "gathered": (einsum("aijb,jcid->acbd"), (N, 3, 5, 7), (5, 3, 3, N)),
    }[name]
    compiled = compilation(function, *((BF16, shape) for shape in shapes), paths=OWN)
    with some_gpu(sanitize=True) as machine:
        device = runtime.gpus()[0]
        for size in (0, 1, 37):
            arguments = draw(BF16, *([dims.evaluate(n, {"n": size}) for n in shape] for shape in shapes))
            memories = compiled.load(device, {"n": size}).run([device.upload(x) for x in arguments])
            for memory, want in zip(memories, leaves(fjax.jit(function, backend="reference")(*arguments)), strict=True):
                assert_array_equal(device.read(memory.ptr, want.shape, want.dtype), want)
    assert len(set(machine.sources)) == 1 and machine.counts["mmas"]


def dequantized(x, w, scale):
    return x @ (w.astype(x.dtype) * scale)


def in_groups(x, w, scale):
    groups = (w.reshape(2, -1, w.shape[1]).astype(x.dtype) - 1) * jnp.stack([scale, -scale])[:, None]
    return x @ groups.reshape(w.shape)


def by_rows(x, w, scale):
    return x @ (w.reshape(w.shape[::-1]).astype(x.dtype) * scale[:, None]).T


def in_a_loop(x, w, scale):
    return lax.fori_loop(0, 3, lambda _, x: jnp.sign(dequantized(x, w, scale)), x)


QUANTIZED = {each.__name__: each for each in (dequantized, in_groups, by_rows, in_a_loop)}


@no_gpu
@pytest.mark.parametrize("function", QUANTIZED.values())
@pytest.mark.parametrize(("rows", "architecture"), [((), 90), ((2,), 90), ((24,), 80), ((), 75)])
def test_few_rows_read_8_bit_weights_in_whole_packs_and_store_no_widened_copy(function, rows, architecture):
    types = (BF16, (*rows, 4096)), (I8, (4096, 4096)), (BF16, (4096,))
    plan = compilation(function, *types, architecture=architecture).launch_plan()
    assert plan.arena_bytes < 4096 * 4096 // 4
    assert re.search(r"(Pack|Held)<i8, 16>", plan.source)


@no_gpu
@pytest.mark.parametrize("function", [lambda x, w: x @ w, lambda x, w: w @ x, lambda x, w: x.astype(F32) @ w])
def test_a_vector_reads_16_bit_weights_in_whole_packs(function):
    plan = compilation(function, (BF16, (2048,)), (BF16, (2048, 2048))).launch_plan()
    assert plan.arena_bytes < 2048 * 2048 // 4 and not re.search(r"Pack<bfloat16, [24]>", plan.source)
    assert "Pack<bfloat16, 8>" in plan.source


@pytest.mark.parametrize(
    ("name", "rows", "dtype"),
    sampled([(f, *rest) for f in QUANTIZED for rest in [((), BF16), ((3,), F16), ((9,), BF16), ((5,), F32)]], 6),
)
def test_few_rows_times_quantized_weights(gpu, name, rows, dtype):
    x, w, scale = draw(dtype, (*rows, 1024), (1024, 1024), (1024,))
    assert_exact(QUANTIZED[name], [x, w.astype(I8), scale])


@no_gpu
def test_a_small_gpu_gets_tiles_that_fit_and_an_old_one_plain_kernels():
    types, function = [(BF16, (64, 14, 14, 256)), (BF16, (3, 3, 256, 256))], convolution((1, 1), "SAME")
    large, small = (
        [
            x
            for x in launches.all_commands(compilation(function, *types, **y).launch_plan().commands)
            if x.has_tensor_cores
        ]
        for y in ({}, {"architecture": 86, "processors": 28, "shared_bytes": 99 * 1024})
    )
    assert max(x.dynamic_bytes for x in small) <= 99 * 1024 < max(x.dynamic_bytes for x in large)
    with emulated_gpus(is_forced=True) as machine:
        machine.devices[0].architecture = 75
        assert_exact(CASES["convolution"][0], draw(BF16, *CASES["convolution"][1:]))
    assert "multiply_panels" in machine.sources[-1] and not machine.counts["mmas"]
    assert_compiles(machine.sources[-1], [75])


FULL_SIZE = {
    "convolution": (convolution((1, 1), "SAME"), (BF16, (128, 28, 28, 128)), (BF16, (3, 3, 128, 128))),
    "stem": (convolution((2, 2), [(3, 3)] * 2), (F32, (32, 224, 224, 3)), (F32, (7, 7, 3, 64))),
    "any batch": (convolution((1, 1), "SAME"), (F16, (N, 14, 14, 256)), (F16, (3, 3, 256, 256))),
    "odd sizes": (with_gradients(dot), (BF16, (4095, 1023)), (BF16, (1023, 2047))),
    "epilogue": (lambda x, w, y: jnp.tanh(dot(x, w)) / jnp.sqrt(y), *[(BF16, (4096, 4096))] * 2, (F32, (4096, 4096))),
    "integers": (dot, (I8, (4096, 4096)), (I8, (4096, 4096))),
    "quantized": (dequantized, (BF16, (64, 4096)), (I8, (4096, 11008)), (BF16, (11008,))),
}


@no_gpu
@pytest.mark.slow
@pytest.mark.parametrize(("name", "architecture"), list(zip(FULL_SIZE, itertools.cycle((90, 120, 80)))))
def test_products_of_full_size_spill_no_register(name, architecture, tmp_path):
    shared_bytes = {80: 163, 90: 227, 120: 99}[architecture] * 1024
    source = compilation(*FULL_SIZE[name], paths=OWN, architecture=architecture, shared_bytes=shared_bytes).source
    report = ptxas_report(source, architecture, tmp_path)
    assert "tensor_product" in report and "warning" not in report
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}
