"""Convolutions and their gradients through cuDNN's double, and what the real library says of the same calls."""

import inspect
import re

import ml_dtypes
import numpy as np
import pytest
from emulation import emulated_gpus
from fake_nvidia import cudnn as double
from hardware import some_gpu
from numpy.testing import assert_array_equal
from sampling import seeds

import fjax
from fjax import lax
from fjax.backends.cuda import runtime
from fjax.backends.cuda.compilation import CudaCompilation
from fjax.backends.cuda.cudnn import frontend
from fjax.compiler.schedule.gpu.target import GpuTarget, Path

BF16, F16, F32 = ml_dtypes.bfloat16, np.float16, np.float32
FORCED = {"is_forced": True, "paths": frozenset(Path)}
ALL = ["conv_dgrad", "conv_fprop", "conv_wgrad"]


def convolve(x, w, strides=(1, 1), padding="SAME", **options):
    options.setdefault("dimension_numbers", ("NHWC", "HWIO", "NHWC"))
    return lax.conv_general_dilated(x, w, strides, padding, **options)


def with_gradients(*arguments, **options):
    def run(x, w):
        y, pull_back = fjax.vjp(lambda x, w: convolve(x, w, *arguments, **options), x, w)
        return y, *pull_back(y % 3)

    return run


def whole_numbers(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype(dtype) for shape in shapes]


def agrees(machine, function, *arguments, **options):
    """Gives the operations of cuDNN that ran."""
    results = (
        fjax.jit(function, backend="cuda", **options)(*arguments),
        fjax.jit(function, backend="reference")(*arguments),
    )
    for got, wanted in zip(*map(fjax.tree.leaves, results), strict=True):
        assert got.dtype == wanted.dtype
        assert_array_equal(np.asarray(got, np.float64), np.asarray(wanted, np.float64), strict=True)
    return sorted(name for name in machine.launched if name in ALL)


def cases(function, *arguments, **target):
    """Those that cuDNN is asked for, if it has a plan for all."""
    asked, program = [], fjax.jit(function).lower(*arguments)._traced.program
    target = GpuTarget(paths=frozenset(Path), cudnn_workspace=lambda path, case: asked.append(case) or 0, **target)
    return asked, CudaCompilation(program, (False,) * len(arguments), target)


def drawn(seed):
    """A convolution in any layout, with any strides, dilations, groups and padding."""
    rng = np.random.default_rng(seed)
    rank, groups, pick = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 3])), lambda *x: int(rng.choice(x))
    each = lambda *choices: tuple(pick(*choices) for _ in range(rank))
    space, by_batch = "HWD"[:rank], rng.random() < 0.2
    numbers = ["".join(rng.permutation(list(letters + space))) for letters in ("NC", "OI", "NC")]
    image = {"N": pick(1, 2) * (groups if by_batch else 1), "C": 3 * (1 if by_batch else groups)}
    image |= dict(zip(space, each(5, 6, 7, 8)))
    kernel = {"O": pick(1, 4) * groups, "I": 3} | dict(zip(space, each(1, 2, 3)))
    holes = each(1, 2, 3) if rng.random() < 0.3 else None
    padding = [rng.integers(kernel[x] if holes else 3, size=2).tolist() for x in numbers[1] if x in space]
    function = with_gradients(
        each(1) if holes else each(1, 2, 3), padding, dimension_numbers=tuple(numbers),
        lhs_dilation=holes, rhs_dilation=each(1, 1, 2), **{f"{'batch' if by_batch else 'feature'}_group_count": groups},
    )  # fmt: skip
    shapes = [image[x] for x in numbers[0]], [kernel[x] for x in numbers[1]]
    return function, *whole_numbers([BF16, F16, F32][seed % 3], *shapes)


@pytest.mark.parametrize("seed", seeds(0, 2, 12))
@pytest.mark.gpu
def test_random_convolutions_and_their_gradients(seed):
    with some_gpu(**FORCED) as machine:
        assert agrees(machine, *drawn(seed))


@pytest.mark.gpu
def test_a_strided_convolution_is_one_call_of_each_operation():
    with some_gpu(**FORCED) as machine:
        assert agrees(machine, with_gradients((2, 2)), *whole_numbers(BF16, (2, 8, 9, 4), (3, 3, 4, 8))) == ALL


@pytest.mark.parametrize(
    ("dtype", "image", "taps", "strides", "padding"),
    [
        (BF16, (2, 18, 17, 3), (7, 7), (2, 2), [(3, 3)] * 2),
        (F32, (2, 9, 11, 3), (3, 5), (1, 3), [(1, 0), (0, 2)]),
        (F16, (2, 40, 1), (5,), (2,), "SAME"),
    ],
)
@pytest.mark.one_in(2)
@pytest.mark.gpu
def test_an_image_of_few_features_is_given_in_whole_packs(dtype, image, taps, strides, padding):
    numbers = ("NHWC", "HWIO", "NHWC") if len(taps) == 2 else ("NWC", "WIO", "NWC")
    function = with_gradients(strides, padding, dimension_numbers=numbers)
    x, w = whole_numbers(dtype, image, (*taps, image[-1], 32))
    asked, compilation = cases(function, x, w, is_forced=True)
    compilation.launch_plan()
    assert all(case.operands[0].shape[1] * x.itemsize % 32 == 0 for case in asked)
    x[0, 4, ..., 0] = np.inf  # It reaches only the results whose windows hold it.
    with some_gpu(**FORCED) as machine:
        assert agrees(machine, function, x, w)


@pytest.mark.parametrize(("precision", "kept"), [(None, 2**-20), ("highest", 2**-20), ("tensorfloat32", 0)])
@pytest.mark.gpu
def test_float32_is_rounded_only_on_request(precision, kept):
    x, w = np.full((1, 4, 4, 1), 1 + 2**-20, F32), np.ones((2, 2, 1, 1), F32)
    with some_gpu(**FORCED) as machine:
        assert_array_equal(
            fjax.jit(lambda x, w: convolve(x, w, padding="VALID", precision=precision), backend="cuda")(x, w),
            4 + 4 * kept,
        )
        assert "conv_fprop" in machine.launched


@pytest.mark.gpu
def test_autocast_rounds_the_operands_and_not_the_result():
    x, w = np.full((1, 4, 4, 1), 257.5, F32), np.array([1, 2**-12, 0, 0], F32).reshape(2, 2, 1, 1)
    with some_gpu(**FORCED) as machine:
        assert agrees(machine, fjax.amp.autocast(convolve), x, w) == ["conv_fprop"]


@pytest.mark.parametrize(
    ("dtype", "function", "options"),
    [
        (np.int32, convolve, {}),
        (F32, lambda x, w: convolve(x, w, padding=[(-1, 0), (0, 0)]), {}),
        (F32, lambda x, w: convolve(x, w, (3, 1), [(1, 1)] * 2, lhs_dilation=(2, 2)), {}),
        (F32, convolve, {"dynamic": ["n, 6, 6, 2", "3, 3, 2, 2"]}),
    ],
)
@pytest.mark.one_in(2)
@pytest.mark.gpu
def test_other_convolutions_take_our_own_kernels(dtype, function, options):
    with some_gpu(**FORCED) as machine:
        assert not agrees(machine, function, *whole_numbers(dtype, (2, 6, 6, 2), (3, 3, 2, 2)), **options)


def test_a_case_with_no_sound_plan_takes_our_own_kernels_and_leaves_the_others(monkeypatch):
    every = double._plans
    monkeypatch.setattr(double, "_plans", lambda case: every(case)[: -2 if case.operation == "conv_wgrad" else None])
    with emulated_gpus(**FORCED) as machine:
        assert agrees(machine, with_gradients((2, 2)), *whole_numbers(BF16, (2, 8, 9, 4), (3, 3, 4, 8))) == ALL[:2]


def test_a_convolution_in_a_loop_on_two_gpus():
    x, w = whole_numbers(F32, (2, 1, 6, 6, 2), (3, 3, 2, 2))
    steps = lambda x: lax.fori_loop(0, 3, lambda _, x: convolve(x, w) % 3, x)
    with emulated_gpus(2, **FORCED) as machine:
        got = np.asarray(fjax.pmap(steps, backend="cuda")(x))
        assert machine.launched.count("conv_fprop") == 6
    assert_array_equal(got, fjax.jit(fjax.vmap(steps), backend="reference")(x))


@pytest.mark.parametrize(
    ("count", "image", "kernel", "options"),
    [
        (3, (128, 56, 56, 64), (3, 3, 64, 64), {}),
        (3, (128, 224, 224, 3), (7, 7, 3, 64), {"strides": (2, 2)}),
        (0, (2, 28, 28, 64), (3, 3, 64, 64), {}),
        (0, (128, 56, 56, 256), (1, 1, 256, 256), {}),
        (0, (512, 56, 56, 256), (3, 3, 1, 256), {"feature_group_count": 256}),
    ],
)
def test_the_rule(count, image, kernel, options):
    asked, compilation = cases(with_gradients(**options), *(fjax.ShapeDtypeStruct(x, BF16) for x in (image, kernel)))
    assert (Path.CUDNN_CONVOLUTION in compilation.paths, len(asked)) == (count > 0, count)


def test_images_with_their_features_last_are_not_copied():
    shapes = (128, 56, 56, 64), (3, 3, 64, 64)
    _, compilation = cases(with_gradients(), *(fjax.ShapeDtypeStruct(shape, BF16) for shape in shapes))
    assert compilation.launch_plan().arena_bytes < 1.01 * 2 * np.prod(shapes[0])  # The cotangent's.


def test_the_double_has_the_front_ends_names_and_parameters():
    cudnn = pytest.importorskip("cudnn")
    public = lambda owner: [(name, x) for name, x in vars(owner).items() if name == "__init__" or name[0] != "_"]
    for name, ours in public(double):
        real = getattr(cudnn, name)
        if hasattr(ours, "__members__"):
            assert set(ours.__members__) <= set(real.__members__)
        methods = [
            (x, getattr(real, key))
            for key, x in public(ours)
            if inspect.isfunction(x) and (name, key) != ("tensor", "__init__")
        ]
        for function, theirs in [(ours, real)] if inspect.isfunction(ours) else methods:
            if inspect.isfunction(theirs):
                overloads = [list(inspect.signature(theirs).parameters)]
            else:  # pybind11 writes them into docstrings.
                overloads = [re.findall(r"(?:^|, )(\w+): ", x) for x in re.findall(r"\w\((.*)\) ->", theirs.__doc__)]
            wanted = inspect.signature(function).parameters
            positional = [key for key, x in wanted.items() if x.default is x.empty]
            assert any(set(wanted) <= set(x) and x[: len(positional)] == positional for x in overloads), function


def is_accepted(cudnn, case, handle):
    try:
        return bool(frontend.describe(cudnn, case, handle))
    except RuntimeError as error:
        assert "BAD_PARAM" in str(error) or "NOT_SUPPORTED" in str(error)
        return False


@pytest.mark.slow
def test_the_real_library_accepts_and_refuses_what_the_double_does():
    """cuDNN checks the shapes of a graph without a GPU or a handle."""
    pytest.importorskip("cudnn")
    try:
        cudnn = frontend._open()
        cudnn.backend_version()
    except RuntimeError:
        pytest.skip("cuDNN is not installed")
    with emulated_gpus():
        handle = frontend._handle(runtime.gpus()[0])
        for seed in range(40):
            asked, compilation = cases(*drawn(seed), is_forced=True)
            assert compilation.optimized and asked
            for case in asked:
                assert is_accepted(cudnn, case, 0) and is_accepted(double, case, handle), case
                for name, values in case.options:
                    options = dict(case.options) | {name: (*values[:-1], values[-1] + (-1, 1, 2)[seed % 3])}
                    spoilt = case._replace(options=tuple(options.items()))
                    assert is_accepted(cudnn, spoilt, 0) >= is_accepted(double, spoilt, handle), spoilt
