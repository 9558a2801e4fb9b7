"""Loops as one kernel, carries that alternate, and launches that several steps share."""

from functools import partial
from unittest import mock

import loop_cases
import numpy as np
import pytest
import workloads
from agreement import assert_close, leaves
from emulation import run_sanitized
from hardware import some_gpu
from loop_cases import DEPENDENT, INDEPENDENT
from real_nvrtc import assert_compiles
from sampling import sampled

import fjax
import fjax.numpy as jnp
from fjax import lax
from fjax.backends import reference
from fjax.backends.cuda.compilation import CudaCompilation
from fjax.backends.cuda.launches import STOP, Branch, HostCall, HostLoop, Launch, all_commands
from fjax.compiler.schedule.gpu import grouping, merging
from fjax.compiler.schedule.gpu.looping import carries, stencils
from fjax.compiler.schedule.gpu.target import GpuTarget, Path

pytestmark = pytest.mark.no_gpu
SEPARATE = GpuTarget.paths - {Path.COOPERATIVE_LOOPS}
GRID = np.random.default_rng(0).standard_normal((70, 66), np.float32)


def planned(function, *arguments, **target):
    program = fjax.jit(function).lower(*arguments).jaxpr.jaxpr.program
    return CudaCompilation(program, (False,) * len(program.inputs), GpuTarget(**target)).launch_plan()


def shaped(*shape):
    return fjax.ShapeDtypeStruct(shape, np.float32)


def work_in(commands):
    return [each for each in all_commands(commands) if isinstance(each, Launch | HostCall)]


def turns_of(plan):
    return [work_in(each.body) for each in all_commands(plan.commands) if isinstance(each, HostLoop)]


def assert_agrees(function, *arguments, **options):
    got, want = (leaves(fjax.jit(function, backend=name, **options)(*arguments)) for name in ("cuda", "reference"))
    assert_close(got, want, 1e-4, "GPU")


def case(name):
    function, *draws = (INDEPENDENT | DEPENDENT)[name]
    rng = np.random.default_rng(1)
    return function, *(draw(rng) for draw in draws)


@pytest.mark.parametrize("name", [*INDEPENDENT, *DEPENDENT])
def test_a_loop_is_one_kernel_exactly_if_its_rows_are_independent(name):
    plan = planned(*case(name), is_forced=True)
    assert any(each.kernel.startswith("loop_") for each in work_in(plan.commands)) == (name in INDEPENDENT)
    assert name in DEPENDENT or (not turns_of(plan) and Path.LOOP_KERNELS in plan.paths)


@pytest.mark.parametrize("name", sampled([*INDEPENDENT, *DEPENDENT], 4))
@pytest.mark.gpu
def test_loops_match_the_reference(name):
    with some_gpu(is_forced=True, processors=4, reverse=len(name) % 2):
        assert_agrees(*case(name))


@pytest.mark.parametrize("name", ["a mask of neighbours", "a mask of the mean"])
def test_a_row_that_has_stopped_may_start_again(name):
    function, x = case(name)
    program = fjax.jit(function).lower(x).jaxpr.jaxpr.program
    optimized = CudaCompilation(program, (False,)).optimized
    np.testing.assert_array_equal(reference.run(optimized, [x]), reference.run(program, [x]))


@pytest.mark.parametrize("name", sampled(["rollout", "cart poles", "while of vectors", "own indices"], 1))
def test_a_loop_kernel_compiles(name):
    assert_compiles(planned(*case(name), is_forced=True).source, [75])


def run_some():
    with some_gpu(is_forced=True, processors=4):
        for name in ("chains", "own indices", "while of vectors", "rows last"):
            assert_agrees(*case(name))
        assert_agrees(loop_cases.driven, 3, GRID)
        assert_agrees(partial(loop_cases.heat, 5), GRID[:, :64])


@pytest.mark.slow
def test_loops_touch_only_their_buffers():
    assert run_sanitized(run_some).returncode == 0


@pytest.mark.gpu
def test_one_loop_kernel_serves_any_number_of_rows():
    function, state, *weights = case("rollout")
    with some_gpu(is_forced=True):
        compiled = fjax.jit(function, backend="cuda", dynamic=["n, 4", None, None, None])
        assert "loop_" in compiled.lower(state, *weights).as_text("cuda")
        for rows in (1, 32, 67):
            want = fjax.jit(function, backend="reference")(state[:rows], *weights)
            assert_close(leaves(compiled(state[:rows], *weights)), leaves(want), 1e-4, f"{rows} rows")


def test_a_network_that_each_block_would_wait_for_keeps_its_launches():
    cell = lambda h, w: loop_cases.repeated(lambda h: jnp.tanh(h @ w), 100)(h)
    assert not turns_of(planned(cell, shaped(4096, 64), shaped(64, 64)))
    assert turns_of(planned(cell, shaped(64, 1024), shaped(1024, 1024), paths=SEPARATE))
    assert turns_of(planned(cell, shaped(4096, 64), shaped(64, 64), paths=frozenset()))


@pytest.mark.gpu
def test_only_a_loop_that_may_be_long_looks_at_the_flag(monkeypatch):
    def polls(function, *arguments):
        return any(STOP in x.arguments for x in work_in(planned(function, *arguments).commands))

    x = np.arange(200, dtype=np.int32)
    assert not polls(loop_cases.repeated(lambda y: y * 3 + 1, 100), x)
    assert polls(loop_cases.repeated(lambda y: y * 3 + 1, 10**9), x)
    assert polls(fjax.vmap(loop_cases.collatz), x)
    monkeypatch.setattr(merging, "_STRETCH", 10)
    with some_gpu():
        assert_agrees(fjax.vmap(loop_cases.collatz), x % 9)


@pytest.mark.parametrize(
    ("loop", "turns"), sampled([(x, n) for x in ("heat", "wave", "driven") for n in (1, 2, 5, None)], 2)
)
@pytest.mark.gpu
def test_carries_alternate_for_any_number_of_turns(loop, turns):
    function = getattr(loop_cases, loop)
    with some_gpu():
        if turns:
            assert_agrees(partial(function, turns), GRID)
        for traced in () if turns else range(4):
            assert_agrees(function, traced, GRID)


@pytest.mark.parametrize("loop", [loop_cases.heat, loop_cases.wave])
def test_a_stencil_makes_one_pass_for_each_turn(loop):
    for turns in (50, 51):
        plan = planned(partial(loop, turns), shaped(2048, 2048))
        (repeat,) = (each for each in plan.commands if isinstance(each, HostLoop))
        after = plan.commands[plan.commands.index(repeat) + 1 :]
        assert repeat.count * len(repeat.body) + len(after) == turns
    plan = planned(loop, 7, shaped(4096, 4096))
    (repeat,) = (each for each in plan.commands if isinstance(each, HostLoop))
    assert [type(each) for each in repeat.body] == [Launch, Branch] and len(repeat.body[1].branches[1]) == 1
    assert not repeat.condition


STENCILS = {
    "rolls": (lambda u, _: (u + loop_cases.laplacian(u)) % 7, (23, 72), np.float32),
    "pads": (lambda u, c: (jnp.pad(u, 2)[:-4, 1:-3] * c - jnp.pad(u, 1)[2:, 2:] + u) % 5, (30, 53), np.int32),
    "a line": (lambda u, c: jnp.roll(u, 3) * 0.7 + jnp.roll(u, -1) * 0.3 + c, (999,), jnp.bfloat16),
    "a box": (lambda u, _: sum(jnp.roll(u, n, axis) for n in (1, -1) for axis in range(3)) % 3, (9, 15, 24), np.int32),
}


@pytest.mark.parametrize(("name", "turns"), sampled([(x, n) for x in STENCILS for n in (2, 4, 6, 11)], 3))
@pytest.mark.gpu
def test_several_turns_of_a_stencil_in_one_pass_give_the_same_bits(name, turns):
    step, shape, dtype = STENCILS[name]
    loop = lambda u, c: lax.fori_loop(0, turns, lambda _, v: step(v, c), u)
    arguments = np.random.default_rng(0).integers(0, 5, (2, *shape)).astype(dtype)
    paths, found = frozenset([Path.GRAPHS, Path.CONDITIONAL_NODES]), []
    noting = lambda *given: found.append(stencils.in_one_pass(*given)) or found[-1]
    with some_gpu(is_forced=True, paths=paths, processors=1), mock.patch.object(carries, "in_one_pass", noting):
        got = np.asarray(fjax.jit(loop, backend="cuda")(*arguments))
    assert len(found) >= 2 and all(found[-2:])
    np.testing.assert_array_equal(got, fjax.jit(loop, backend="reference")(*arguments))


def test_no_kernel_of_a_turn_only_counts_or_finishes_a_sum():
    (turn,) = turns_of(plan := planned(loop_cases.conjugate_gradients, shaped(512, 512), paths=SEPARATE))
    assert len(turn) == 3 and all(each.blocks >= 128 for each in turn)
    assert_compiles(plan.source, [90])
    function, _, arguments = workloads.load_for_gpu("lstm_train_f32", is_small=False)
    assert [len(turn) for turn in turns_of(planned(function, *arguments))] == [2, 3]


@pytest.mark.gpu
def test_a_recurrent_cells_products_stay_in_its_kernel():
    def cell(h, first, second):
        step = lambda h: jnp.roll((((h @ first) % 3) @ second) % 3, 1, 0)
        return loop_cases.repeated(step)(h)

    weights = [fjax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(64, 512), (512, 2048), (2048, 512)]]
    assert planned(cell, *weights).commands[-1].paths == {Path.COOPERATIVE_LOOPS, Path.TENSOR_CORES}
    rng = np.random.default_rng(0)
    with some_gpu(processors=3) as machine:
        assert_agrees(cell, *(rng.integers(0, 2, x).astype(jnp.bfloat16) for x in [(70, 88), (88, 104), (104, 88)]))
        assert machine.counts["mmas"] and "cooperative" in machine.sources[0]


@pytest.mark.gpu
def test_a_small_operand_of_tensor_cores_stays_in_global_memory():
    cell = loop_cases.repeated(lambda c: ((c[0] + 1) % 3, jnp.roll((c[1] @ c[0]) % 3, 1, 0)))
    rng = np.random.default_rng(0)
    with some_gpu(processors=12, paths=GpuTarget.paths - {Path.CUBLAS}) as machine:
        assert_agrees(cell, tuple(rng.integers(0, 2, x).astype(jnp.bfloat16) for x in [(16, 16), (2048, 16)]))
        assert "cooperative" in machine.sources[0] and "copy_async<16>(Right" in machine.sources[0]


@pytest.mark.gpu
def test_a_solver_is_one_cooperative_kernel_with_a_barrier_for_each_exchange():
    plan = planned(loop_cases.conjugate_gradients, shaped(512, 512))
    assert not turns_of(plan) and plan.commands[-1].is_cooperative and plan.commands[-1].blocks <= GpuTarget.processors
    assert plan.source.count("grid.barrier();") == 3
    assert turns_of(planned(loop_cases.conjugate_gradients, shaped(4096, 4096)))
    for reverse in (False, True):
        with some_gpu(reverse=reverse, processors=3):
            assert_agrees(loop_cases.conjugate_gradients, GRID)


@pytest.mark.parametrize(
    ("dtype", "shift"), sampled([(x, n) for x in (np.float32, np.int8, jnp.bfloat16) for n in (1, -3, 6)], 2)
)
@pytest.mark.gpu
def test_shifted_reads_are_packs(dtype, shift):
    def stencil(u):
        y = jnp.roll(u, shift, 1) + jnp.roll(u, -shift, 0) - jnp.pad(u, ((0, 0), (2, 1)))[:, 3:]
        return y, (u * jnp.roll(u, shift, 1)).max(1), u.ravel()[5:-3] + u.ravel()[8:]

    with some_gpu(processors=1, sanitize=True) as machine:
        assert_agrees(stencil, np.random.default_rng(0).integers(-9, 9, (70, 208)).astype(dtype))
        assert machine.sources[0].count("across(") > 4


@pytest.mark.parametrize("tickets", [1, 1000])
@pytest.mark.gpu
def test_the_block_that_finishes_last_sees_what_all_wrote(tickets, monkeypatch):
    monkeypatch.setattr(grouping, "_MOST_TICKETS", tickets)
    with some_gpu(reverse=tickets == 1, processors=2, paths=SEPARATE):
        assert_agrees(loop_cases.conjugate_gradients, GRID)


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.gpu
def test_a_loop_over_no_rows_still_counts(shift):
    def count(x):
        step = lambda c: (jnp.roll(c[0], shift) + c[1], c[1] + 1)
        return lax.while_loop(lambda c: c[1] < 3, step, (x, 0))

    with some_gpu():
        for size in (0, 5):
            assert fjax.jit(count, backend="cuda", dynamic=["n"])(np.ones(size, np.float32))[1] == 3


def descend(weights, gradients, step):
    rate = 0.1 / jnp.sqrt(step)
    return [w - rate * g / (1 + jnp.sqrt((g * g).sum())) for w, g in zip(weights, gradients)]


def test_many_small_leaves_share_launches():
    leaves_ = [shaped(*shape) for shape in [(64,), (300, 100), (7,), (128, 128)] * 50]
    update = lambda ws, gs: [w - 0.1 * g for w, g in zip(ws, gs)]
    assert len(planned(update, leaves_[:60], leaves_[:60]).commands) == 1
    plan = planned(update, leaves_, leaves_)
    assert len(plan.commands) == 4 and all(8 * len(each.arguments) <= 4096 for each in plan.commands)
    assert len(planned(descend, leaves_[:16], leaves_[:16], 1.0).commands) <= 4


@pytest.mark.gpu
def test_steps_that_share_a_launch_keep_their_order():
    rng = np.random.default_rng(0)
    weights, gradients = ([rng.standard_normal(n, np.float32) for n in (5, 5000, 70, 9001)] for _ in "wg")
    with some_gpu(reverse=True):
        assert_agrees(descend, weights, gradients, 4.0, donate_argnums=(0, 1))
