"""What repeated calls leave of the user's arrays when memory runs out, a graph is refused or a wait is interrupted."""

import itertools
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from emulation import as_default, emulated_gpus
from fake_cupy import runtime as fake_runtime
from fake_nvidia import cublas as fake_cublas
from fake_nvidia import driver as fake_driver
from numpy.testing import assert_array_equal

import fjax
import fjax.numpy as jnp
from fjax import lax
from fjax._command import probing
from fjax.backends.cuda import runtime, verdicts
from fjax.backends.cuda.graphs import spares, stopping
from fjax.backends.cuda.libraries import GpuError
from fjax.compiler.schedule.gpu.target import Path

X = np.arange(5000, dtype=np.int32)
PATHS = frozenset({Path.GRAPHS, Path.CONDITIONAL_NODES, Path.CUBLAS})


def until(stop, x):
    return lax.while_loop(lambda y: y[0] < stop, lambda y: (y + 1) % 2**20, x)


def centred(x):
    return x - x.sum() % 7


def refuse(status):
    def call(*_):
        raise fake_cublas.Status(status)

    return call


def test_a_library_that_runs_out_of_memory_midway_leaves_no_half_overwritten_argument(monkeypatch):
    def step(w):
        w = w + 1
        return w, w @ w

    monkeypatch.setattr(fake_cublas, "cublasGemmEx", refuse(fake_cublas.ALLOC_FAILED))
    with emulated_gpus(paths=PATHS, is_forced=True), as_default():
        w = fjax.device_put(np.zeros((80, 80), np.float32))
        with pytest.raises(MemoryError, match="cuBLAS"):
            fjax.jit(step, donate_argnums=0)(w)
        assert w.is_deleted()


def test_an_error_from_a_signals_handler_does_not_run_a_graph_twice(monkeypatch):
    def launch(*arguments, real=fake_driver.cuGraphLaunch):
        real(*arguments)
        raise RuntimeError("the time is up")

    monkeypatch.setattr(fake_driver, "cuGraphLaunch", launch)
    with emulated_gpus() as machine:
        with pytest.raises(RuntimeError, match="time is up"):
            fjax.jit(centred, backend="cuda")(X)
        assert (machine.counts["graph launches"], machine.counts["launches"]) == (1, 0)


@pytest.mark.parametrize("call", ["cuGraphInstantiate", "cuGraphLaunch"])
def test_a_refused_loop_runs_once_on_kernels_that_set_no_condition(call):
    with emulated_gpus(paths=PATHS) as machine, as_default():
        machine.refused_calls[call] = 1
        with pytest.warns(RuntimeWarning, match="one by one"):
            assert_array_equal(fjax.jit(until, donate_argnums=1)(3, fjax.device_put(X)), X + 3)
        assert ["#define WITHOUT_GRAPHS" in source for source in machine.sources] == [False, True]


@pytest.mark.parametrize("needing", ["a module", "a graph", "a handle"])
def test_the_driver_gets_the_memory_that_the_pool_only_keeps(needing):
    function, x = (lambda x: x @ x, np.eye(32, dtype=np.float32)) if needing == "a handle" else (centred, X)
    with emulated_gpus(paths=PATHS, is_forced=True) as machine, as_default(), warnings.catch_warnings(action="error"):
        (gpu,), device, compiled, y = runtime.gpus(), machine.device, fjax.jit(function), fjax.device_put(x)
        if needing == "a graph":
            compiled = compiled.lower(y).compile()
            interrupted = mock.patch.object(fake_driver, "cuGraphInstantiate", side_effect=KeyboardInterrupt)
            with interrupted, pytest.raises(KeyboardInterrupt):
                compiled(y)  # Its arena and its result are at hand from now on.
        gpu.allocate(64 << 20)
        device.memory_bytes = device.used_bytes + device.pooled_bytes
        assert_array_equal(compiled(y), function(x))


def test_the_process_of_the_probes_gets_that_memory_too(monkeypatch):
    with emulated_gpus(probing=True) as machine:
        (gpu,), pooled = runtime.gpus(), []
        answers = f"{verdicts.MARK}[null]\n" * 2
        monkeypatch.setattr(
            verdicts, "_converse", lambda *_: pooled.append(machine.device.pooled_bytes) or (0, answers)
        )
        verdicts.examine(gpu, [Path.GRAPHS], afresh=True)
        assert not machine.thread.has_context  # A GPU that allows only one process is still free for the other.
        gpu.allocate(1 << 20)
        verdicts.examine(gpu, [Path.GRAPHS], afresh=True)
        assert pooled == [0, 0]


@pytest.mark.slow
def test_a_library_that_no_graph_takes_still_passes_its_probe():
    with emulated_gpus() as machine:
        machine.refused_calls["cuGraphAddChildGraphNode"] = 801
        assert probing.judge(runtime.gpus()[0], Path.CUBLAS, verdicts._BESIDE[Path.CUBLAS]).problem is None
        assert machine.refusals


def test_an_old_driver_gets_no_branch_without_work(monkeypatch):
    def program(n, x):
        return lax.switch(n, [lambda y: y, centred, lambda y: y], x[::-1] * 2).max()

    with emulated_gpus() as machine:
        machine.driver_version, machine.runtime_version = 12040, 12090
        for n in range(3):
            assert fjax.jit(program, backend="cuda")(n, X) == fjax.jit(program, backend="reference")(n, X)
        assert machine.counts["if nodes"] == machine.counts["instantiations"] > 0


def test_a_wait_ends_though_another_thread_keeps_queueing_loops():
    with emulated_gpus(paths=PATHS), as_default():
        loop, x, added = fjax.jit(until), fjax.device_put(X), []
        y = loop(40, x)

        def ask(event, real=fake_runtime.eventQuery):
            if len(runtime.gpus()[0].stopper.running) < 3 and len(added) < 20:
                added.append(loop(40, x))
            return real(event)

        with mock.patch.object(fake_runtime, "eventQuery", ask):
            assert_array_equal(y, X + 40)
        assert 0 < len(added) < 20


@pytest.fixture
def clock(monkeypatch):
    """A second passes with each question about the GPU. Ctrl-C is pressed at the time `alarm`."""
    clock = SimpleNamespace(now=0, alarm=None, sleep=lambda _: None, monotonic=lambda: clock.now)

    def ask(event, real=fake_runtime.eventQuery):
        clock.now += 1
        if clock.now == clock.alarm:
            raise KeyboardInterrupt
        return real(event)

    monkeypatch.setattr(fake_runtime, "eventQuery", ask)
    monkeypatch.setattr(fake_runtime, "_WORK_BETWEEN_POLLS", 10)
    monkeypatch.setattr(stopping, "time", clock)
    return clock


def test_an_interrupt_lets_a_long_step_end_if_one_has_before(clock):
    with emulated_gpus(paths=PATHS), as_default():
        step = fjax.jit(lambda n, x: until(x[0] + n, x), donate_argnums=1)
        state = step(60, step(60, fjax.device_put(X)).block_until_ready())
        assert clock.now > 10 * stopping._GRACE_SECONDS
        clock.alarm = clock.now + 2
        with pytest.raises(KeyboardInterrupt):
            state.block_until_ready()
        assert_array_equal(state, X + 120)

        state, clock.alarm = step(2**30, state), clock.now + 2
        with pytest.raises(KeyboardInterrupt):
            state.block_until_ready()
        with pytest.raises(GpuError, match="lost"):
            np.asarray(state)


def test_an_interrupt_at_exit_stops_the_whole_queue(clock):
    with emulated_gpus(paths=PATHS) as machine, as_default():
        loop = fjax.jit(until)
        loop(1, X), loop(2**30, X)
        clock.alarm = clock.now + 2
        with mock.patch.object(stopping, "_GRACE_SECONDS", float("inf")), pytest.raises(KeyboardInterrupt):
            stopping._finish()
        runtime.gpus()[0].synchronize()
        assert not machine.queued


def test_a_result_that_another_library_holds_is_not_given_out_again():
    with emulated_gpus(), as_default():
        step = fjax.jit(centred)
        lent = [jnp.from_dlpack(step(X + n)) for n in range(5)]
        for n, y in enumerate(lent):
            assert_array_equal(y, centred(X + n))


def test_only_the_latest_programs_keep_results_and_within_their_share(monkeypatch):
    monkeypatch.setattr(spares, "_MOST_PROGRAMS", 3)
    numbers = itertools.count()
    kept = spares.Spares(lambda sizes: [SimpleNamespace(ptr=next(numbers)) for _ in sizes], 800)
    programs = [spares.Needs(1, [size]) for size in (10, 10, 10, 10, 35, 51)]
    for number in (0, 1, 2, 0, 3):
        kept.take(programs[number])
    assert [bool(x.newer) for x in programs] == [True, False, True, True, False, False]
    kept.take(programs[4]), kept.take(programs[5])
    assert [bool(x.newer) for x in programs] == [False, False, False, True, True, False]
    held = kept.take(programs[4])
    assert not {x.ptr for x in held} & {x.ptr for x in kept.take(programs[4])}


@pytest.mark.slow
@pytest.mark.parametrize(("path", "kind"), [(Path.CONDITIONAL_NODES, "kernel"), (Path.CUBLAS, "child")])
def test_a_probe_finds_a_driver_that_drops_patches_inside_a_conditional_node(path, kind, monkeypatch):
    def update(executable, node, given, capture, real=fake_driver._update):
        if node in executable.graph.nodes or given != kind:
            real(executable, node, given, capture)

    monkeypatch.setattr(fake_driver, "_update", update)
    with emulated_gpus() as machine:
        monkeypatch.setattr(machine, "require", lambda *_: None)  # A real GPU would not notice.
        assert "is wrong by" in (probing.judge(runtime.gpus()[0], path, verdicts._BESIDE[path]).problem or "passed")
