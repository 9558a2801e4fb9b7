"""The GPU's schedules and their source: compiled by NVRTC, and run against the reference back end."""

import itertools
import re
import subprocess
import sys
import zlib
from functools import partial
from unittest import mock

import cuda_cases
import ml_dtypes
import numpy as np
import pytest
import symbolic_cases
import workloads
from agreement import assert_close, gradient, leaves, x64
from emulation import emulated_gpus, run_sanitized
from primitive_cases import CASES, DIFFERENTIABLE, DTYPES, TYPED, build, build_in_dtype
from ptxas import ptxas_report
from random_programs import generate
from real_nvrtc import assert_compiles
from sampling import sampled, seeds

import fjax
import fjax.numpy as jnp
from fjax.backends.cuda import codegen, launches
from fjax.backends.cuda.compilation import CudaCompilation
from fjax.compiler.dtypes import FLOAT32
from fjax.compiler.ir import ArrayType
from fjax.compiler.schedule.gpu import tiling
from fjax.compiler.tracing import trace_closed

no_gpu = pytest.mark.no_gpu


def assert_runs(function, arguments, tolerance=2e-5, **options):
    """Returns the source."""
    want = leaves(fjax.jit(function, backend="reference")(*arguments))
    compiled = fjax.jit(function, backend="cuda", **options)
    source = compiled.lower(*arguments).as_text("cuda")
    for got, expected in zip(leaves(compiled(*arguments)), want, strict=True):
        # Where a sum is rounded to 16 bits, the order of its terms can decide the last one.
        is_short = expected.dtype in (np.float16, ml_dtypes.bfloat16) and tolerance
        assert_close([got], [expected], float(ml_dtypes.finfo(expected.dtype).eps) if is_short else tolerance, "GPU")
    return source


def check(function, arguments, tolerance=2e-5, **options):
    source = assert_runs(partial(function, fjax), arguments, tolerance, **options)
    assert_compiles(source)
    return source


def schedule_case(name):
    mark, function, *draws = cuda_cases.CASES[name]
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return mark, partial(function, fjax), [draw(rng) for draw in draws]


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("name", "size"), sampled(itertools.product(CASES, (1, 2, 9, 33, 64, 130)), 44))
def test_every_primitive(gpu, name, size):
    function, draw, _ = build(name, size)
    check(function, draw())


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("name", "size"), sampled(itertools.product(DIFFERENTIABLE, (1, 16, 65)), 40))
def test_every_gradient(gpu, name, size):
    function, draw, _ = build(name, size)
    arguments = draw()
    check(gradient(function, arguments), arguments, 1e-4)


@pytest.mark.parametrize(("name", "dtype"), sampled(itertools.product(TYPED, DTYPES), 8))
def test_other_dtypes(gpu, name, dtype):
    function, arguments = build_in_dtype(name, 64, dtype)
    with x64():
        check(function, arguments, 0)


@pytest.mark.parametrize("seed", seeds(3000, 3, 150))
def test_random_programs_with_every_argument_donated(gpu, seed):
    program, arguments = generate(seed)
    check(program, arguments, 2e-4, donate_argnums=range(len(arguments)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(4000, 2, 60))
def test_gradients_of_random_programs(gpu, seed):
    with x64():
        program, arguments = generate(seed, np.float64)
        check(gradient(program, arguments), arguments, 1e-9)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", sampled(cuda_cases.CASES, 6))
def test_each_schedule(gpu, name):
    mark, function, arguments = schedule_case(name)
    source = assert_runs(function, arguments)
    assert re.search(mark, source)
    assert_compiles(source)


@no_gpu
@pytest.mark.parametrize("name", sampled(cuda_cases.CASES, 7))
def test_threads_and_blocks_may_run_in_any_order(name):
    with emulated_gpus(reverse=True, sanitize=True):
        assert_runs(*schedule_case(name)[1:])


def run_cases(names):
    for name in names:
        assert_runs(*schedule_case(name)[1:])


@no_gpu
@pytest.mark.parametrize(
    "names",
    [
        ["odd matmul", "transpose", "softmax of prime rows", "scattered bytes", "clamped writes"],
        *(pytest.param(list(cuda_cases.CASES)[part::4], marks=pytest.mark.slow) for part in range(4)),
    ],
)
def test_kernels_touch_only_their_buffers(names):
    assert run_sanitized(run_cases, names, reverse=True).returncode == 0


@pytest.mark.parametrize("shape", sampled([(tuple(shape),) for shape in tiling._shapes(4)], 12))
def test_every_tile(gpu, shape):
    rng, (height, width, depth, *_) = np.random.default_rng(0), shape
    x, y = (rng.standard_normal((n + 36, 2 * depth + 12), np.float32) for n in (height, width))
    # Each operand is fetched along the depth and across it, in packs and without them.
    products = lambda m, x, y, xt, yt: (x @ y.T, xt.T @ yt, x[1:, 1:] @ yt[1:, 1:], xt[1:, 1:].T @ y[1:, 1:].T)
    with mock.patch.object(tiling, "_shapes", lambda _: [tiling._Shape(*shape)]):
        source = check(products, [x, y, x.T.copy(), y.T.copy()])
    assert f"using Left = Panel<float, {height}, {depth}," in source


def awkward_values(dtype):
    if dtype == np.bool_:
        return np.array([False, True])
    if np.dtype(dtype).kind in "iu":
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
        values = [0, 1, 2, 7, bits - 1, bits, 100, high - 1, high, low, low + 1, *[-1, -2, -7] * (low < 0)]
        return np.array(values, dtype)
    values = [0, 0.3, 0.5, 1, 1.5, 2.5, 7, 127.9, 256, 6e4, 2.0**31, 2.0**32, 2.0**63, 2.0**64, np.inf, np.nan]
    with np.errstate(over="ignore"):
        return np.array([*values, *(-x for x in values)]).astype(dtype)


NUMBERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
FLOATS = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
EXACT = {
    "b": ("bitwise_not", "bitwise_and bitwise_or bitwise_xor max min eq lt"),
    "i": (
        "neg sign bitwise_not population_count clz",
        "add sub mul div rem max min le shift_left shift_right_logical shift_right_arithmetic",
    ),
    "f": ("neg abs sign floor ceil round sqrt", "add sub mul div rem max min nextafter ne lt"),
}


@pytest.mark.parametrize("dtype", sampled([np.bool_, *NUMBERS, *FLOATS], 3))
def test_exact_operations_and_conversions_at_awkward_values(gpu, dtype):
    kind = "b" if dtype is np.bool_ else "i" if dtype in NUMBERS else "f"
    unary, binary = (names.split() for names in EXACT[kind])

    def everything(x, y):
        converted = [x.astype(other) for other in (np.bool_, *NUMBERS, *FLOATS)]
        return converted, [getattr(fjax.lax, n)(x) for n in unary], [getattr(fjax.lax, n)(x, y) for n in binary]

    with x64():
        arguments = np.meshgrid(*[awkward_values(dtype)] * 2)
        got, want = (leaves(fjax.jit(everything, backend=name)(*arguments)) for name in ("cuda", "reference"))
        assert_compiles(fjax.jit(everything).lower(*arguments).as_text("cuda"))
    for number, (a, b) in enumerate(zip(got, want, strict=True)):
        a, b = (x.astype(np.float32) if x.dtype == ml_dtypes.bfloat16 else x for x in (a, b))
        np.testing.assert_array_equal(a, b, strict=True, err_msg=f"result {number}")


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(workloads.NAMES, 12))
def test_benchmark_workloads_compile(name):
    function, options, arguments = workloads.load(name)
    assert_compiles(fjax.jit(function, **options).lower(*arguments).as_text("cuda"))


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.NAMES)
def test_benchmark_workloads_match_the_reference(gpu, name):
    function, options, arguments = workloads.load(name)
    assert_runs(function, fjax.device_get(arguments), 1e-3, **options)


@pytest.mark.slow
def test_a_training_step_of_lenet(gpu):
    function, options, (state, images, labels) = workloads.load("lenet_train")
    arguments = fjax.device_get((state, images[:6], labels[:6]))

    def changes(state, *batch):  # The parameters themselves would hide an error in so small a step.
        new, loss = function(state, *batch)
        return fjax.tree.map(jnp.subtract, new, state), loss

    assert_runs(changes, arguments, 1e-4)
    assert_compiles(assert_runs(function, arguments, **options))


@pytest.mark.parametrize("name", sampled(symbolic_cases.CASES, 3))
def test_one_source_serves_every_size(gpu, name):
    function, *shapes = symbolic_cases.CASES[name]
    program = trace_closed(function, [ArrayType(shape, FLOAT32) for shape in shapes])
    compilation, device = CudaCompilation(program, (False,) * len(shapes)), fjax.devices("gpu")[0].gpu
    rng, sources = np.random.default_rng(0), set()
    for size in (1, 17, 100):
        sized = lambda shape, size=size: [size if n == symbolic_cases.N else n for n in shape]
        arguments = [rng.standard_normal(sized(shape), np.float32) for shape in shapes]
        want = leaves(fjax.jit(function, backend="reference")(*arguments))
        memories = compilation.load(device, {"n": size}).run([device.upload(x) for x in arguments])
        assert_close([device.read(x.ptr, y.shape, y.dtype) for x, y in zip(memories, want)], want, 1e-4, f"n = {size}")
        sources.add(compilation.launch_plan({"n": size}).source)
    assert len(sources) == 1 or name == "ordering"  # A sort chooses its algorithm by the length.


def launch_plan(function, *shapes, dtype=FLOAT32):
    program = trace_closed(lambda *xs: [function(*xs)], [ArrayType(shape, np.dtype(dtype)) for shape in shapes])
    return CudaCompilation(program, (False,) * len(shapes)).launch_plan()


@pytest.mark.parametrize(
    "function", [jnp.tanh, jnp.transpose, jnp.sum, fjax.nn.softmax, lambda x: x[:, :8].T @ x, lambda x: x[-1]]
)
def test_offsets_have_64_bits_only_where_an_array_needs_them(function):
    for rows, bits in ((1000, 32), (2**21 + 1, 64)):
        plan = launch_plan(function, (rows, 1024))
        launches.verify(plan, launches.Limits())
        assert plan.commands[0].index_bits == bits
    assert_compiles(plan.source)


@no_gpu
@pytest.mark.parametrize("name", sampled(cuda_cases.CASES, 14))
def test_schedules_with_offsets_of_64_bits(gpu, name):
    with mock.patch.object(codegen, "_index_bits", lambda *_: 64):
        _, function, arguments = schedule_case(name)
        assert_runs(lambda *xs: (function(*xs), 64), arguments)  # No other test has compiled this program.


@pytest.mark.slow
def test_an_array_of_more_than_two_to_the_31_elements(gpu):
    x = np.zeros((2**21 + 3, 1024), np.int8)
    x[-1], x[2**21, 5] = np.arange(1024) % 100, 127
    top, row = fjax.jit(lambda x, i: (x.max(0), x[i]), backend="cuda")(x, len(x) - 1)
    np.testing.assert_array_equal(top, x[-3:].max(0))
    np.testing.assert_array_equal(row, x[-1])


@pytest.mark.parametrize(
    ("limits", "message"),
    [({"blocks": 10}, "blocks"), ({"threads": 128}, "256 threads"), ({"shared_bytes": 1024}, "shared memory")],
)
def test_a_plan_beyond_the_device_is_refused_with_its_kernel_and_line(limits, message):
    plan = launch_plan(lambda x: x.T, (500, 500))
    with pytest.raises(fjax.errors.BackendError, match=rf"(?s)kernel fused_0.*test_cuda_kernels.py.*{message}"):
        launches.verify(plan, launches.Limits(**limits))


@pytest.mark.parametrize("length", [4000, 4800, 5100])
def test_a_row_leaves_shared_memory_for_the_partial_results_of_every_dtype(length):
    def rows(x):
        e = jnp.exp(x.max(-1))
        return e / e.sum(-1, keepdims=True) + e.argmax(-1, keepdims=True) + (e > 2).sum(-1, np.int32, keepdims=True)

    with x64():
        plan = launch_plan(rows, (256, length, 9), dtype=np.float64)
    assert [command.threads for command in plan.commands] == [512]
    launches.verify(plan, launches.Limits())


def test_partial_results_of_16_bits_are_counted_as_the_floats_that_hold_them():
    plan = launch_plan(lambda x: x.max(1), (70, 8192), dtype=np.float16)
    assert "float partial_float[256]" in plan.source and plan.commands[0].shared_bytes == 4 * 256


@pytest.mark.slow
@no_gpu
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.slow if x != "lenet_train" else ()) for x in workloads.NAMES]
)
def test_nvcc_accepts_the_source_and_finds_the_planned_shared_memory(name, tmp_path):
    function, options, arguments = workloads.load(name)
    with mock.patch.object(codegen, "LaunchPlan", wraps=launches.LaunchPlan) as made:
        report = ptxas_report(fjax.jit(function, **options).lower(*arguments).as_text("cuda"), 80, tmp_path)
    assert "warning" not in report
    found = re.findall(r"(?s)entry function '(\w+)'.*?Used [^\n]*?(?:(\d+) bytes smem|\n)", report)
    used = {kernel: int(size or 0) for kernel, size in found}
    for command in launches.all_commands(made.call_args.args[1]):
        assert not isinstance(command, launches.Launch) or used[command.kernel] <= command.shared_bytes


@no_gpu
def test_the_source_needs_neither_cupy_nor_a_gpu():
    script = (
        "import sys; sys.modules['cupy'] = sys.modules['cupy_backends'] = None\n"
        "import fjax, fjax.numpy as jnp\n"
        "f = lambda x: (jnp.sort(x @ x), jnp.linalg.inv(x), jnp.fft.fft(x))\n"
        "print(fjax.jit(f).lower(jnp.ones((600, 600))).as_text('cuda'))"
    )
    source = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "__global__" in source and "cuBLAS" in source and "#include" not in source
