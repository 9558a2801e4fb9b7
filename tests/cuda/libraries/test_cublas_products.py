"""Which products go to cuBLAS, in what form, and that its double takes what the real library takes."""

import ctypes
import importlib.util
import inspect
import re
from pathlib import Path as File

import ml_dtypes
import numpy as np
import pytest
from fake_nvidia import cublas as double
from hardware import some_gpu
from numpy.testing import assert_array_equal

import fjax
import fjax.numpy as jnp
from fjax import lax
from fjax.backends.cuda import blas
from fjax.backends.cuda.compilation import CudaCompilation
from fjax.backends.cuda.launches import HostCall
from fjax.compiler.schedule.gpu.target import GpuTarget, Path

BF16, F16, F32, I8 = ml_dtypes.bfloat16, np.float16, np.float32, np.int8


def steps(function, shapes, dtype, **target):
    """A letter for each command: the library's, or a kernel."""
    program = fjax.jit(function).lower(*(fjax.ShapeDtypeStruct(shape, dtype) for shape in shapes))._traced.program
    plan = CudaCompilation(program, (False,) * len(shapes), GpuTarget(**target)).launch_plan()
    letters = "".join("L" if isinstance(command, HostCall) else "k" for command in plan.commands)
    assert (Path.CUBLAS in plan.paths) == ("L" in letters)
    return letters


def wide(x, y):
    return jnp.matmul(x, y, preferred_element_type=F32 if x.dtype != I8 else np.int32)


def heads(x, y):
    return jnp.einsum("bqhd,bkhd->bhqk", x, y)


def tf32(x, y):
    return jnp.matmul(x, y, precision="tensorfloat32")


def relu(x, y):
    return jnp.maximum(x @ y, 0)


FORMS = {
    "plain": ("L", jnp.matmul, BF16, (33, 40), (40, 24)),
    "widened": ("L", wide, F16, (33, 40), (40, 24)),
    "a stack": ("L", lambda x, y: x.mT @ y, F32, (3, 40, 33), (3, 40, 24)),
    "a stack between the rows": ("L", lambda x, y: jnp.einsum("qhd,khd->hqk", x, y), F32, (33, 3, 16), (24, 3, 16)),
    "slices": ("L", lambda x, y: x[1:, 3:] @ y[::2, 5:], F32, (34, 43), (80, 29)),
    "rows in blocks": ("L", lambda x, y: x[:, 1:] @ y, F32, (3, 130, 16), (16, 24)),
    "two stacked axes": ("kkL", heads, BF16, (2, 33, 3, 16), (2, 24, 3, 16)),
    "two depths": ("kL", lambda x, y: jnp.einsum("qhd,dhe->qe", x, y), F32, (33, 5, 8), (8, 5, 24)),
    "a reversed operand": ("kL", lambda x, y: x[::-1] @ y, F32, (33, 40), (40, 24)),
    "an epilogue": ("Lk", relu, BF16, (33, 40), (40, 24)),
    "sums that are read both wide and rounded": (
        "Lk", lambda x, y: (z := wide(x, y)) - z.astype(BF16), BF16, (33, 400), (400, 24),
    ),
    "integers": ("L", lambda x, y: wide(x, y.T), I8, (33, 48), (32, 48)),
    "integers that must be transposed": ("kL", wide, I8, (33, 48), (48, 32)),
    "integers off their alignment": ("kL", lambda x, y: wide(x[:, 1:], y.T), I8, (33, 49), (32, 48)),
    "integers that wrap": ("Lk", lambda x, y: x @ y.T, I8, (33, 48), (32, 48)),
    "integers of a ragged size": ("k", lambda x, y: wide(x, y.T), I8, (33, 47), (32, 47)),
}  # fmt: skip


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.gpu
def test_each_form_of_product(name):
    expected, function, dtype, *shapes = FORMS[name]
    target = {"is_forced": True, "paths": frozenset([Path.CUBLAS])}
    assert re.sub("k+", "k", steps(function, shapes, dtype, **target)) == re.sub("k+", "k", expected)
    rng, most = np.random.default_rng(0), 128 if dtype == I8 else 8
    arguments = [rng.integers(-most, most, shape).astype(dtype) for shape in shapes]
    with some_gpu(**target):
        got = np.asarray(fjax.jit(function, backend="cuda")(*arguments))
    assert_array_equal(got, fjax.jit(function, backend="reference")(*arguments), strict=True)


def random_einsum(rng):
    """Up to two axes in each role, in any order, read through any slices, with an epilogue or none."""
    roles = [list(letters[: rng.integers(least, 3)]) for letters, least in [("ab", 0), ("ij", 1), ("mn", 1), ("st", 1)]]
    sizes = {x: int(rng.choice([2, 3] if x in "abjnt" else [16, 32, 33])) for role in roles for x in role}
    shuffled = lambda *chosen: (lambda x: rng.permutation(x) if rng.random() < 0.5 else x)(
        [x for n in chosen for x in roles[n][::-1]]
    )
    *operands, result = ("".join(x) for x in (shuffled(0, 1, 3), shuffled(0, 3, 2), shuffled(0, 1, 2)))
    cuts = [
        [
            [np.s_[:], np.s_[:], np.s_[:], np.s_[1:], np.s_[::2], np.s_[::-1]][rng.integers(6) * (rng.random() < 0.5)]
            for _ in x
        ]
        for x in operands
    ]
    dtype, has_epilogue = [BF16, F16, F32, I8][rng.integers(4)], rng.random() < 0.4
    shapes = [
        [sizes[x] * abs(cut.step or 1) + (cut.start or 0) for x, cut in zip(*pair)] for pair in zip(operands, cuts)
    ]

    def function(x, y):
        z = jnp.einsum(f"{','.join(operands)}->{result}", x[tuple(cuts[0])], y[tuple(cuts[1])])
        return (z, z % 3) if has_epilogue else z

    return function, [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.gpu
def test_random_einsums(seed):
    functions, arguments = zip(*(random_einsum(np.random.default_rng([seed, n])) for n in range(8)))
    together = lambda arguments: [function(*each) for function, each in zip(functions, arguments)]
    with some_gpu(is_forced=True, paths=frozenset([Path.CUBLAS])) as machine:
        results = (fjax.tree.leaves(fjax.jit(together, backend=name)(arguments)) for name in ("cuda", "reference"))
        for got, wanted in zip(*results, strict=True):
            assert_array_equal(np.asarray(got), np.asarray(wanted), strict=True)
        assert machine.launched.count("gemm") >= 2


@pytest.mark.parametrize(("function", "dtype"), [(relu, F32), (lambda x, y: wide(x, y.T), I8)])
@pytest.mark.gpu
def test_a_product_of_any_number_of_rows(function, dtype):
    rng = np.random.default_rng(0)
    y = rng.integers(-9, 9, (32, 32)).astype(dtype)
    with some_gpu(is_forced=True) as machine:
        compiled = fjax.jit(function, backend="cuda", dynamic=["n, 32", "32, 32"])
        for rows in (5, 1, 70):
            x = rng.integers(-9, 9, (rows, 32)).astype(dtype)
            assert_array_equal(compiled(x, y), fjax.jit(function, backend="reference")(x, y))
        assert machine.launched.count("gemm") == 3


@pytest.mark.gpu
def test_sums_that_are_kept_go_straight_to_their_place_unless_the_epilogue_still_reads_it():
    kept = lambda x, y, old: (z := x @ y, z + old)
    shapes = [fjax.ShapeDtypeStruct(shape, BF16) for shape in [(4096, 4096)] * 2 + [(4096,)]]
    assert f"arena of {32 << 20} bytes" in fjax.jit(kept).lower(*shapes).as_text("cuda")
    x, y, old = (
        np.random.default_rng(n).integers(-3, 3, x).astype(F32) for n, x in enumerate([(33, 40), (40, 24), (33, 24)])
    )
    with some_gpu(is_forced=True):
        for function in (kept, lambda x, y, old: (z := x @ y, z > old)):
            got = fjax.jit(function, backend="cuda", donate_argnums=2)(x, y, old)
            assert_array_equal(np.array(got), np.array(function(x, y, old)))


@pytest.mark.gpu
def test_a_sum_that_leaves_int32_wraps():
    x = np.full((16, 2**17 + 16), -128, I8)
    with some_gpu(is_forced=True):
        assert_array_equal(fjax.jit(lambda x: wide(x, x.T), backend="cuda")(x), -(2**31) + 16 * 128**2)


def windows(x, y):
    return lax.conv_general_dilated(x, y, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


@pytest.mark.parametrize(
    ("is_taken", "function", "dtype", "shapes", "target"),
    [
        (True, jnp.matmul, BF16, [(256, 256), (256, 256)], {}),
        (False, jnp.matmul, BF16, [(256, 256), (256, 256)], {"paths": frozenset([Path.TENSOR_CORES])}),
        (False, jnp.matmul, F32, [(256, 256), (256, 256)], {}),
        (True, tf32, F32, [(256, 256), (256, 256)], {}),
        (False, tf32, F32, [(256, 256), (256, 256)], {"architecture": 75}),
        (False, jnp.matmul, BF16, [(8, 4096), (4096, 4096)], {}),
        (True, relu, BF16, [(8192, 768), (768, 3072)], {}),
        (False, relu, BF16, [(8192, 64), (64, 3072)], {}),  # The epilogue's pass would cost more than the product.
        (True, relu, F16, [(8192, 64), (64, 3072)], {"architecture": 75}),
        (False, jnp.matmul, BF16, [(4096, 4096)] * 2, {"architecture": 75}),
        (True, heads, BF16, [(4, 2048, 8, 64)] * 2, {}),
        (False, heads, BF16, [(64, 128, 8, 64)] * 2, {}),  # So would the copies.
        (True, wide, I8, [(4096, 4096)] * 2, {}),
        (False, windows, BF16, [(32, 56, 56, 64), (3, 3, 64, 1024)], {}),
    ],
)
def test_the_rule(is_taken, function, dtype, shapes, target):
    assert ("L" in steps(function, shapes, dtype, **target)) == is_taken


def test_sums_that_are_only_read_rounded_are_stored_so():
    shapes = [fjax.ShapeDtypeStruct((4096, 4096), BF16)] * 2
    arena = re.search(r"arena of (\d+)", fjax.jit(relu).lower(*shapes).as_text("cuda"))[1]
    assert int(arena) == 2 * 4096**2 + (32 << 20)


def declarations():
    found = importlib.util.find_spec("nvidia")
    folders = [*map(File, found.submodule_search_locations if found else ()), File("/usr/local")]
    header = next((path for folder in folders for path in folder.glob("*/include/cublas_api.h")), None)
    return header.read_text() if header else pytest.skip("cuBLAS's header is not installed")


def test_the_prototypes_and_the_double_follow_the_header():
    text, by_value = declarations(), {"size_t": ctypes.c_size_t, "long": ctypes.c_longlong}
    by_value |= dict.fromkeys(["cublasHandle_t", "cudaStream_t"], ctypes.c_void_p)
    for name, prototype in blas.PROTOTYPES.items():
        listed = re.search(rf"cublasStatus_t CUBLASWINAPI\s+{name}\(([^)]*)\)", re.sub(r"/\*.*?\*/", "", text))[1]
        parameters = [each.split() for each in listed.split(",")]
        kinds = [ctypes.c_void_p if "*" in "".join(x) else by_value.get(x[0], ctypes.c_int) for x in parameters]
        assert tuple(kinds) == prototype, name
        assert [x[-1] for x in parameters] == list(inspect.signature(getattr(double, name)).parameters)
    value = lambda name: int(re.search(rf"\bCUBLAS_{name} = (-?\d+)", text)[1])
    assert all(value(f"STATUS_{name}") == status for status, name in blas._STATUSES.items())
    assert all(value(name[1:]) == number for name, number in vars(blas).items() if name.startswith("_COMPUTE"))
    assert value("MATH_DISALLOW_REDUCED_PRECISION_REDUCTION") == blas._DISALLOW_REDUCED_PRECISION_REDUCTION
    assert (value("GEMM_DEFAULT"), value("OP_T")) == (blas._DEFAULT_ALGORITHM, blas._TRANSPOSED)


def test_the_real_library_loads_without_a_gpu():
    major = re.search(r"#define CUBLAS_VER_MAJOR (\d+)", declarations())[1]
    pytest.importorskip("cuda.pathfinder")
    assert blas.version().startswith(f"{major}.")
