"""Ctrl-C stops a long loop: on the GPU by a flag, and under the host's control between two stretches."""

import itertools
from functools import partial
from unittest import mock

import numpy as np
import pytest
from emulation import as_default, emulated_gpus
from fake_cupy import runtime as fake_runtime

import fjax
import fjax.numpy as jnp
from fjax import lax
from fjax.backends.cuda import runtime
from fjax.backends.cuda.executor import Loaded
from fjax.backends.cuda.graphs import stopping
from fjax.backends.cuda.launches import STOP, Launch, LaunchPlan
from fjax.backends.cuda.libraries import NOT_READY, GpuError
from fjax.compiler.schedule.gpu import merging
from fjax.compiler.schedule.gpu.target import GpuTarget, Path

# The double runs a kernel to its end, so it can be interrupted in a loop only between two kernels.
gpus = partial(emulated_gpus, paths=GpuTarget.paths - {Path.COOPERATIVE_LOOPS})


def until(stop, x):
    return lax.while_loop(lambda y: y[0] < stop, lambda y: (y + 1) % 2**20, x)


def times(count, step, x):
    return lax.fori_loop(0, count, lambda _, y: step(y), x)


LOOPS = {  # Each with the size of its array. Their work grows with `n`, and has no end where `n` is over 2**20.
    "while": (3, until),
    "counted": (3, lambda n, x: times(n, lambda y: y * 3 + 1, x)),
    "counted in counted": (3, lambda n, x: times(n, lambda y: times(3, lambda z: z * 3 + 1, y), x)),
    "long in short": (3, lambda n, x: times(2, lambda y: times(n, lambda z: z * 3 + 1, y), x)),
    "while in counted": (3, lambda n, x: times(2, lambda y: until(n, y // 2), x)),
    "while in while": (3, lambda n, x: lax.while_loop(lambda y: y[0] < n, lambda y: until(n, y), x)),
    "while in a branch": (3, lambda n, x: lax.cond(x[0] == 0, lambda y: until(n, y), jnp.negative, x)),
    "large and counted": (5000, lambda n, x: times(n, lambda y: y[::-1] * 3 + 1, x)),
}


@pytest.mark.parametrize("name", list(LOOPS))
def test_an_interrupt_leaves_little_queued_and_fjax_works_afterwards(name, monkeypatch, configure):
    configure("fjax_cuda_graphs", False)
    size, loop = LOOPS[name]
    x = np.arange(size, dtype=np.int32)
    monkeypatch.setattr(merging, "_STRETCH", 20)
    with gpus() as machine:
        wait = machine.wait

        def interrupted(*arguments):
            if machine.counts["waits"] == 3:
                raise KeyboardInterrupt
            wait(*arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(machine, "wait", interrupted)
            fjax.jit(lambda y: loop(2**30, y), backend="cuda")(x)
        assert machine.queued <= 25
        got, want = (fjax.jit(lambda y: loop(47, y), backend=backend)(x) for backend in ("cuda", "reference"))
        np.testing.assert_array_equal(got, want)


@pytest.fixture
def interrupt(monkeypatch):
    """Runs a wait, and presses Ctrl-C when that asks after the GPU for the second time."""
    monkeypatch.setattr(merging, "_STRETCH", 20)
    monkeypatch.setattr(stopping, "_GRACE_SECONDS", 0)

    def interrupt(wait):
        questions = itertools.count(1)

        def ask(real, what):
            if next(questions) == 2:
                raise KeyboardInterrupt
            return real(what)

        patches = {name: partial(ask, getattr(fake_runtime, name)) for name in ("eventQuery", "streamQuery")}
        with mock.patch.multiple(fake_runtime, **patches), pytest.raises(KeyboardInterrupt):
            wait()

    return interrupt


@pytest.mark.parametrize("name", list(LOOPS))
def test_an_interrupt_stops_a_loop_on_the_device(name, interrupt):
    size, loop = LOOPS[name]
    x = np.arange(size, dtype=np.int32)
    with gpus() as machine:
        y = fjax.jit(lambda y: loop(2**30, y), backend="cuda")(x)
        assert not machine.counts["waits"] + machine.counts["polls"]
        interrupt(y.block_until_ready)
        with pytest.raises(GpuError, match="lost"):
            np.asarray(y)
        got, want = (fjax.jit(lambda y: loop(47, y), backend=backend)(x) for backend in ("cuda", "reference"))
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("rows", "loop"),
    [
        (70, lambda n, x: times(n, lambda y: y * 3 + 1, x)),
        (70, lambda n, x: times(n, lambda y: fjax.vmap(partial(until, n))(y // 2), x)),
        (2100, lambda n, x: times(n, lambda y: y[::-1] + y.max() % 3, x)),
    ],
)
def test_an_interrupt_stops_a_loop_that_is_one_kernel(rows, loop, interrupt):
    x = np.arange(2 * rows, dtype=np.int32).reshape(rows, 2)
    with emulated_gpus(processors=3):
        endless = fjax.jit(partial(loop, 2**30), backend="cuda")
        assert "repeat" not in endless.lower(x).as_text("cuda").partition("launch plan")[2]
        y = endless(x)
        with mock.patch.object(fake_runtime, "eventQuery", lambda _: NOT_READY):  # The double would run it to its end.
            interrupt(y.block_until_ready)
        with pytest.raises(GpuError, match="lost"):
            np.asarray(y)
        got, want = (fjax.jit(partial(loop, 9), backend=backend)(x) for backend in ("cuda", "reference"))
        np.testing.assert_array_equal(got, want)


USES = [np.asarray, jnp.copy, jnp.negative, fjax.block_until_ready, lambda y: y.__dlpack__(), fjax.device_get]


def test_a_stop_loses_what_came_after_the_loop_began_and_nothing_else(interrupt):
    x = np.arange(5000, dtype=np.int32)
    with gpus():
        loop, double = fjax.jit(until, backend="cuda"), fjax.jit(lambda y: 2 * y, backend="cuda")
        before = double(loop(3, x))
        endless = loop(2**30, before)
        after, queued, uploaded = double(endless), loop(2**30, before), fjax.device_put(x, before.device)
        runtime.gpus()[0].stopper._unfinished()  # Time passes, in which the first loop ends.
        interrupt(lambda: np.asarray(after))
        for lost, use in itertools.product((endless, after, queued), USES):
            with pytest.raises(GpuError, match="lost"):
                use(lost)
        np.testing.assert_array_equal(double(before), 4 * (x + 3))
        np.testing.assert_array_equal(loop(90, uploaded), x + 90)


def test_an_interrupt_loses_nothing_while_the_gpu_gets_on(interrupt, monkeypatch):
    monkeypatch.setattr(stopping, "_GRACE_SECONDS", float("inf"))
    x = np.arange(5000, dtype=np.int32)
    with gpus():
        y = fjax.jit(until, backend="cuda")(150, x)
        interrupt(y.block_until_ready)
        np.testing.assert_array_equal(y, x + 150)


def test_calls_do_not_pile_up_behind_a_loop_where_no_interrupt_is_heard(interrupt, monkeypatch):
    monkeypatch.setattr(stopping, "_MOST_CALLS_BEHIND", 5)
    with gpus() as machine:
        loop, x = fjax.jit(until, backend="cuda"), np.arange(5000, dtype=np.int32)
        interrupt(lambda: [loop(2**30, x) for _ in range(100)])
        assert machine.counts["graph launches"] == 6


def test_an_interrupt_stops_every_gpu_before_a_message_leaves(interrupt):
    x = np.zeros((2, 5000), np.int32)
    with gpus(2) as machine, as_default():
        total = fjax.pmap(lambda n, y: lax.psum(until(n, y), "i"), "i")
        interrupt(lambda: total(np.array([2**30, 2**30]), x))
        assert not machine.counts["messages"]
        np.testing.assert_array_equal(total(np.array([2, 70]), x), x + 72)


def test_a_callback_never_sees_what_a_stopped_loop_left(interrupt):
    x, seen = np.arange(5000, dtype=np.int32), []

    def program(n, y):
        fjax.debug.callback(seen.append, until(n, y)[0])

    with gpus():
        compiled, (gpu,) = fjax.jit(program, backend="cuda"), runtime.gpus()
        wait = gpu.synchronize
        # It is another thread's wait that Ctrl-C interrupts. This one's then ends as usual.
        stopped_elsewhere = mock.patch.object(gpu, "synchronize", lambda: (interrupt(wait), wait()))
        with stopped_elsewhere, pytest.raises(GpuError, match="lost"):
            compiled(2**30, x)
        compiled(7, x)
    assert seen == [7]


def test_a_kernel_may_read_the_flag_itself(interrupt):
    source = 'extern "C" __global__ void spin(const volatile unsigned* stop) { while (!*stop) {} }'
    with gpus() as machine:
        (gpu,) = runtime.gpus()
        Loaded(LaunchPlan(source, [Launch("spin", 1, 32, 0, (STOP,), 32, ())], 0), gpu, [], [], []).run([])
        with mock.patch.object(fake_runtime, "_WORK_BETWEEN_POLLS", 0):  # An emulated kernel cannot pause.
            interrupt(gpu.synchronize)
        gpu.synchronize()
        assert not machine.queued and gpu.stopper.stops == 1


def test_a_loop_of_heavy_turns_has_shorter_stretches_and_a_short_loop_none(configure):
    def plan(count, side):
        products = fjax.jit(lambda m: times(count, lambda y: jnp.tanh(y @ y), m))
        return (
            products.lower(fjax.ShapeDtypeStruct((side, side), np.float32)).as_text("cuda").partition("launch plan")[2]
        )

    assert "stop" not in plan(100, 512) and ".stop" in plan(100, 16_384) and "waiting" not in plan(100, 16_384)
    configure("fjax_cuda_graphs", False)
    assert "repeat" not in plan(100, 8) and "waiting" not in plan(100, 512)
    assert "times, waiting after every" in plan(100, 16_384)
