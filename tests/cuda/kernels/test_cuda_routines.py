"""The GPU's sort, search, running totals and pivot order, at the sizes where their plans change, against the reference.

A case is a routine and its operands. The cases of one test make one program, which is compiled once.
"""

import re

import ml_dtypes
import numpy as np
import pytest
from emulation import emulated_gpus, run_sanitized
from ptxas import ptxas_report
from real_nvrtc import assert_compiles

import fjax
from fjax.backends.cuda.launches import LaunchPlan, Limits, Pointer, verify
from fjax.backends.cuda.routines import Site, cumulative, plan_routine, sorting
from fjax.backends.cuda.unit import Unit
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitives.cumulative import Cumulative, Recurrence, Running
from fjax.compiler.primitives.factorizations import PivotOrder
from fjax.compiler.primitives.ordering import Search, Sort

FLOATS = ("float32", "float64", "float16", "bfloat16")
DTYPES = (*FLOATS, "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
SPECIALS = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan])


def sample(options, *quick):
    return [pytest.param(option, marks=() if option in quick else pytest.mark.slow) for option in options]


def with_ties(shape, dtype="float32"):
    """Numbers of every size and sign, each of which occurs about three times in a row."""
    rng, dtype = np.random.default_rng(shape), np.dtype(dtype)
    pool = rng.integers(0, 256, (shape[-1] // 3 + 1) * dtype.itemsize, np.uint8)
    pool = pool > 127 if dtype.kind == "b" else pool.view(dtype)
    if dtype.kind in "iu":  # The largest has the bits of a tile's padding.
        pool = np.append(pool, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype))
    elif dtype.kind != "b":
        pool = np.append(pool, SPECIALS.astype(dtype))
    return rng.choice(pool, shape)


def steps(shape, operation, dtype="float32"):
    """Operands whose running totals keep changing, and neither overflow nor vanish."""
    rng, dtype = np.random.default_rng(shape), np.dtype(dtype)
    if dtype.kind == "b":
        return (rng.random(shape) < 2 / max(shape)) ^ (operation in ("mul", "min"))
    if dtype.kind in "iu":
        return with_ties(shape, dtype) | dtype.type(operation == "mul")
    noise = rng.standard_normal(shape)
    return (rng.choice([-1, 1], shape) * np.exp(noise / 100) if operation == "mul" else noise).astype(dtype)


def running(shape, axis, operation="add", dtype="float32", reverse=False):
    if operation == "recurrence":
        return Recurrence(axis, reverse), steps(shape, "mul", dtype), steps(shape, "add", dtype)
    return Cumulative(operation, axis, reverse), steps(shape, operation, dtype)


def search(rows, length, count, right, dtype="float32"):
    keys = with_ties((rows, length + count), dtype)
    with np.errstate(invalid="ignore"):
        (order,) = Sort(length).interpret(None, [keys[:, :length]])
    return Search(right), np.take_along_axis(keys, order, 1), keys[:, length:]


def pivots(shape, size):
    return PivotOrder(size), np.random.default_rng(size).integers(-2, size + 2, shape, np.int32)


def run(cases, backend):
    def function(operands):
        return [case[0](*arrays) for case, arrays in zip(cases, operands)]

    with fjax.enable_x64(True), np.errstate(all="ignore"):
        return [np.asarray(y) for y in fjax.jit(function, backend=backend)([case[1:] for case in cases])]


def check(*cases):
    """Integers are exact. Floats are within one rounding, and what another order of summing in float64 explains."""
    for (routine, *operands), got, want in zip(cases, run(cases, "cuda"), run(cases, "reference")):
        label = f"{routine} of {operands[0].dtype}{operands[0].shape}"
        assert (got.shape, got.dtype) == (want.shape, want.dtype), label
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want, label)
            continue
        assert isinstance(routine, Running)
        rounding, got, want = float(ml_dtypes.finfo(want.dtype).eps), got.astype(float), want.astype(float)
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rounding, 1e-12 * scale, err_msg=label)


def one_of_each_kernel():
    return [
        (Sort(5), with_ties((37, 5))),
        (Sort(300, descending=True), with_ties((3, 300), "float64")),
        (Sort(4100), with_ties((2, 4100), "int8"), with_ties((2, 4100), "float16")),
        (Sort(20), with_ties((1, 4107))),
        search(3, 50, 70, right=True),
        pivots((5, 30), 41),
        running((45, 21), 1, "max"),
        running((16_390,), 0, "recurrence", reverse=True),
        running((2, 600, 3), 1),
        running((600, 33), 0, "mul", reverse=True),
    ]


def test_rows_that_fit_a_block_are_sorted_stably(gpu):
    lengths = (1, 2, 3, 8, 9, 17, 33, 64, 65, 256, 257, 1024, 1025, 4096)
    check(*((Sort(length), with_ties((300 // length + 2, length))) for length in lengths))


def test_longer_rows_are_sorted_stably(gpu, monkeypatch):
    monkeypatch.setattr(sorting, "_FEW_CHUNKS", 1)
    rising = np.arange(6145, dtype=np.int32)
    check(
        *((Sort(length), with_ties((2, length))) for length in (4097, 6144)),
        *((Sort(length), with_ties((length,), "float64")) for length in (2048, 2049)),
        (Sort(6145), np.stack([rising, -rising, 0 * rising, rising | (2**31 - 1)])),
    )


@pytest.mark.slow
def test_a_row_whose_digit_counts_are_scanned_in_chunks(gpu):
    check((Sort(1_100_000), with_ties((1_100_000,), "int16")))


@pytest.mark.parametrize("dtype", sample(DTYPES, "bfloat16", "int64"))
def test_every_dtype_is_ordered_in_every_way(gpu, dtype):
    ways = (4200, False, False), (4200, True, True), (60, True, False), (60, False, True)
    sorts = [(Sort(length, *flags), with_ties((2, length), dtype)) for length, *flags in ways]
    check(*sorts, search(2, 100, 200, False, dtype), search(2, 100, 200, True, dtype))


@pytest.mark.parametrize("length", sample((40, 3000, 5000), 3000))
def test_later_keys_break_ties(gpu, length):
    rng = np.random.default_rng(length)
    keys = rng.random((2, length)) < 0.5, rng.integers(-2, 2, (2, length)) << 40, with_ties((2, length), "float16")
    check((Sort(length), *keys), (Sort(7, descending=True), *keys[1:], keys[0]), (Sort(30), *keys[::-1]))


@pytest.mark.parametrize("count", sample((1, 8, 9, 50, 512, 513, 1024, 1025, 8199), 50, 1025))
def test_top_k_is_exact_however_the_row_is_arranged(gpu, count):
    rising = np.arange(8200, dtype=np.float32)  # The last tile has fewer elements than are wanted.
    rows = np.stack([with_ties((8200,)), rising, -rising, 0 * rising, rising % 16])
    check((Sort(count, descending=True, by_bits=True), rows))


def test_top_k_in_several_rounds(gpu, monkeypatch):
    monkeypatch.setattr(sorting, "_MANY_ENTRIES", 1)
    sizes = (1, 65), (5, 1000), (8, 4097), (129, 4097), (128, 70_000)
    check(*((Sort(count), with_ties((2, length))) for count, length in sizes))


@pytest.mark.parametrize("dtype", sample(("float32", "int64", "uint8"), "float32"))
def test_top_k_when_a_few_threads_hold_all_the_best(gpu, dtype):
    lanes = np.arange(8195) % 256
    rows = np.stack([lanes, lanes // 64, np.full(8195, 255)]).astype(dtype)
    check((Sort(128), rows), (Sort(3, descending=True), rows[:, :1025]))


def sorts_of_values(x):
    keys, order = fjax.lax.sort_key_val(x, fjax.lax.broadcasted_iota(np.int32, x.shape, 1))
    return fjax.numpy.sort(x.T, 0), keys, order, fjax.lax.top_k(x[:1], x.shape[1])[0]


@pytest.mark.parametrize("dtype", sample(DTYPES, "float32"))
def test_sorted_values_keep_their_bits_and_the_order_of_ties(gpu, dtype, monkeypatch):
    monkeypatch.setattr(sorting, "_CHUNKS", 0)  # Each block goes through several tiles.
    x = with_ties((2, 4099), dtype)
    with fjax.enable_x64(True):
        got, want = (fjax.jit(sorts_of_values, backend=backend)(x) for backend in ("cuda", "reference"))
    assert [np.asarray(y).tobytes() for y in got] == [np.asarray(y).tobytes() for y in want]


@pytest.mark.no_gpu
@pytest.mark.parametrize("axis", [0, 1])
def test_values_alone_are_sorted_without_positions(axis):
    source = fjax.jit(lambda x: fjax.numpy.sort(2 * x, axis)).lower(np.zeros((5000, 5000), "f")).as_text("cuda")
    assert set(re.findall(r"pass.deal<(.*)>", source)) == {"true, false, false"}


def test_searches_and_pivots_of_any_size(gpu):
    sizes = (1, 1, 1), (1, 0, 5), (200, 2, 1), (3, 127, 129), (2, 128, 128), (1, 70_000, 300)
    swaps = ((1,), 1), ((0,), 4), ((50, 3), 3), ((2, 3, 17), 40), ((300,), 300)
    check(*(search(*size, right) for size in sizes for right in (False, True)), *(pivots(*each) for each in swaps))


def test_empty_arrays(gpu):
    sorts = [(Sort(count), np.zeros(shape, "f")) for count, shape in ((0, (3, 0)), (5, (0, 5)), (0, (2, 5000)))]
    totals = [(Cumulative("add", axis), np.zeros((3, 0), "f")) for axis in (0, 1)]
    check(*sorts, *totals, search(0, 4, 4, False), search(2, 4, 0, True), pivots((0, 3), 3), pivots((2, 0), 0))


@pytest.mark.parametrize("operation", sample(("add", "recurrence"), "add"))
def test_running_totals_along_rows(gpu, operation):
    lengths = (1, 2, 3, 8, 9, 33, 64, 65, 256, 257, 2048, 2049, 16_384, 16_385)
    check(*(running((600 // n + 2, n), 1, operation, reverse=i % 2 == 1) for i, n in enumerate(lengths)))


@pytest.mark.parametrize("operation", sample(("add", "recurrence"), "recurrence"))
def test_running_totals_down_columns(gpu, operation):
    shapes = [(70, 3, 2), (3, 4097, 3), (2, 300, 5), (1, 1025, 16), (3, 8, 17), (5, 9, 33), (2, 512, 32), (2, 513, 50)]
    shapes += [(1, 33_000, 17), (2, 11, 65_537)]  # The totals of chunks are cut in turn; each thread has a column.
    check(*(running(shape, 1, operation, reverse=i % 2 == 1) for i, shape in enumerate(shapes)))


def test_chunks_of_several_tiles(gpu, monkeypatch):
    monkeypatch.setattr(cumulative, "_CHUNKED_BLOCKS", 8)
    check(running((2, 21_000), 1, "recurrence"), running((1000, 40), 0, reverse=True))


@pytest.mark.parametrize("dtype", sample(DTYPES, "float16", "bool"))
def test_every_running_total_of_every_dtype(gpu, dtype):
    operations = ("add", "mul", "max", "min", "recurrence")
    check(*(running(shape, 0, each, dtype) for each in operations for shape in ((16_400,), (70, 9))))


def test_special_values_reach_only_what_follows_them(gpu):
    x = np.ones((len(SPECIALS), 16_400), "f")
    x[:, 2047] = SPECIALS
    first_unread = np.ones_like(x)
    first_unread[:, 0] = SPECIALS
    totals = [(Cumulative(operation, 1), x) for operation in ("add", "mul", "max", "min")]
    check(*totals, (Recurrence(1), x, np.ones_like(x)), (Recurrence(1), first_unread, np.ones_like(x)))


def test_running_totals_lose_nothing_to_float32(gpu):
    tenths, zeros = np.full(300_000, 0.1, "f"), np.full(300_000, -0.0, "f")
    cancelling, extremes = np.tile(np.float32([1e8, 1, -1e8]), 100_000), np.float32([1e-30, 1e30, 1e30, 1e-30] * 9)
    cases = [(Cumulative("add", 0), x) for x in (tenths, zeros, cancelling)] + [(Cumulative("mul", 0), extremes)]
    for got, want in zip(run(cases, "cuda"), run(cases, "reference")):
        np.testing.assert_array_max_ulp(got, want, 1)
        np.testing.assert_array_equal(np.signbit(got), np.signbit(want))


def check_each_kernel():
    check(*one_of_each_kernel())


@pytest.mark.no_gpu
def test_the_order_of_threads_does_not_matter():
    with emulated_gpus(reverse=True):
        check_each_kernel()


@pytest.mark.slow
@pytest.mark.no_gpu
def test_no_kernel_leaves_its_buffers():
    run_sanitized(check_each_kernel)


def planned(cases):
    """The launches of cases whose operands need only a shape and a dtype."""
    unit, commands, arena_bytes = Unit(), [], 0
    for routine, *operands in cases:
        types = [ArrayType(x.shape, x.dtype) for x in operands]
        *inputs, output = (Pointer(i, 0, x.dtype, x.size) for i, x in enumerate([*types, *routine.result_types(types)]))
        plan_routine(site := Site(routine, types, inputs, [output], (), unit, 0))
        commands, arena_bytes = commands + site.commands, max(arena_bytes, site.arena_bytes)
    return LaunchPlan(unit.text(), commands, arena_bytes)


def shaped(*shape, dtype="float32"):
    return np.broadcast_to(np.zeros((), dtype), shape)


@pytest.mark.parametrize("shape", [(1, 2**31 - 1), (3, 10**9), (50, 10**6), (10**6, 5000), (2**30, 3), (4, 10**7, 2)])
def test_huge_arrays_fill_the_gpu_within_its_limits(shape):
    x = shaped(*shape)
    for routine in (Sort(shape[-1]), Sort(1), *(Cumulative("add", axis) for axis in range(len(shape)))):
        plan = planned([(routine, x)])
        verify(plan, Limits())
        assert plan.commands[0].blocks >= 256


def test_a_few_words_of_a_vocabulary_need_no_full_sort():
    plan = planned([(Sort(50, descending=True), shaped(8, 50_000))])
    assert len(plan.commands) <= 3 and plan.arena_bytes < 8 * 50_000


@pytest.mark.one_in(2)
@pytest.mark.parametrize("architecture", sample((75, 80, 90, 120), 80, 90))
def test_nvrtc_compiles_every_kernel(architecture):
    assert_compiles(planned(one_of_each_kernel()).source, [architecture])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 90, 120])
def test_kernels_spill_nothing_and_declare_the_shared_memory_that_is_planned(architecture, tmp_path):
    cases = one_of_each_kernel()
    for dtype in ("float32", "float64", "bfloat16", "bool"):
        cases += [(Sort(n), shaped(2, n, dtype=dtype)) for n in (16, 256, 512, 2048, 4096, 5000)]
        for x in (shaped(2, n, columns, dtype=dtype) for n, columns in ((16, 1), (10**5, 1), (10**5, 4), (999, 40))):
            cases += [(Cumulative("max", 1), x), (Recurrence(1), x, x)]
    plan = planned(cases)
    log = ptxas_report(plan.source, architecture, tmp_path)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}
    declared = re.findall(r"entry function '(\w+)'.*?Used \d+ registers(?:[^\n]* (\d+) bytes smem)?", log, re.DOTALL)
    assert {name: int(size or 0) for name, size in declared} == {x.kernel: x.shared_bytes for x in plan.commands}
