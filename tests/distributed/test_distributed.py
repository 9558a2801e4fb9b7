"""Real MPI jobs: collectives against `vmap` with a named axis, and faults that must end the job."""

import ctypes
import os
import re
import signal
import sys
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from collective_cases import COLLECTIVES, energy, own, ring, same
from launching import launch, succeeds

import fjax
import fjax.numpy as jnp
from fjax import lax
from fjax.backends.cluster.topology import Topology
from fjax.backends.cpu.runtime import thread_count
from fjax.errors import ArgumentError, DistributedError
from fjax.experimental import multihost_utils

pytestmark = pytest.mark.no_gpu


def compare_collectives(local):
    fjax.config.update("jax_num_cpu_devices", local)
    n = fjax.device_count()
    x = np.random.default_rng(n).standard_normal((n, n, 2 * n), np.float32)
    for name, collective in COLLECTIVES.items():
        f = partial(collective, n=n)
        inside = f if name == "while" else lambda y, f=f: (f(y), fjax.grad(energy(f))(y))
        same(fjax.pmap(inside, "i")(own(x)), fjax.vmap(inside, axis_name="i")(x), name)
        if name != "while":
            outside = fjax.grad(energy(fjax.pmap(f, "i")))(own(x))
            same(outside, fjax.grad(energy(fjax.vmap(f, axis_name="i")))(x), f"{name}, differentiated outside")
        reference = fjax.jit(fjax.pmap(f, "i"), backend="reference")
        same(reference(own(x)), fjax.vmap(f, axis_name="i")(x), f"{name}, on the reference back end")
    stacked = fjax.vmap(fjax.pmap(inside := partial(COLLECTIVES["all_gather"], n=n), "i"), 1, 1)(own(x[:, None]))
    same(stacked[:, 0], fjax.vmap(inside, axis_name="i")(x), "vmap of pmap")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "local"), [(2, 2), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(2, 1), (3, 1), (3, 2)])]
)
def test_each_collective_and_its_gradient_match_vmap(ranks, local):
    succeeds(ranks, compare_collectives, local)


def compare_dtypes():
    fjax.config.update("jax_enable_x64", True)
    values = np.array([[3, -7, 0, 100, 1], [-2, 9, 0, 100, 5]])
    floats = np.array([[np.nan, 1, -np.inf, 2.5, np.inf], [1, np.nan, -np.inf, -1, 0]])
    arrays = [values.astype(t) for t in ("bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64")]
    arrays += [floats.astype(t) for t in (jnp.bfloat16, "float16", "float32", "float64")]
    ordered = lambda xs: (lax.psum(xs, "i"), lax.pmax(xs, "i"), lax.pmin(xs, "i"))
    moved = lambda xs: (lax.psum(xs, "i"), lax.all_gather(xs, "i"), lax.ppermute(xs, "i", ring(2)))
    for f, xs in [(ordered, arrays), (moved, [*arrays, values * (1 + 2j), values.astype("complex64") * 1j])]:
        same(fjax.pmap(f, "i")(own(xs)), fjax.vmap(f, axis_name="i")(xs), "dtypes")
    keys = fjax.random.split(fjax.random.key(0), 2)
    swapped = fjax.pmap(lambda key: fjax.random.key_data(lax.ppermute(key, "i", ring(2))), "i")
    same(swapped(keys[fjax.process_index()][None]), fjax.random.key_data(keys)[::-1], "keys")


@pytest.mark.slow
def test_every_dtype_travels_and_a_nan_wins():
    succeeds(2, compare_dtypes)


def train_together():
    """Synchronous steps on two ranks equal those of one process on the joined batch, in few messages."""
    rng = np.random.default_rng(0)
    params = [(rng.standard_normal((8, 8), np.float32) / 3, np.zeros(8, np.float32)) for _ in range(20)]
    batches = rng.standard_normal((5, 2, 16, 8), np.float32)

    def loss(params, x):
        for w, b in params:
            x = jnp.tanh(x @ w + b)
        return ((x - 0.3) ** 2).mean()

    def step(params, x, average=lambda g: g):
        return fjax.tree.map(lambda p, g: p - 0.1 * average(g), params, fjax.grad(loss)(params, x))

    parallel = fjax.pmap(partial(step, average=lambda g: lax.pmean(g, "i")), "i", in_axes=(None, 0), out_axes=None)
    together = alone = params
    for x in batches:
        together, alone = parallel(together, own(x)), fjax.jit(step)(alone, x.reshape(32, 8))
    fjax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), together, alone)
    multihost_utils.assert_equal(together)
    lowered = parallel.lower(params, own(x))
    assert lowered.as_text("optimized").count("rank_reduce") == 1 and "@MPI_Iallreduce" in lowered.as_text("llvm")


def test_two_ranks_train_as_one_process_does_on_the_joined_batch():
    succeeds(2, train_together)


def loopback_bytes():
    return int(re.search(r"\blo: *(\d+)", Path("/proc/net/dev").read_text())[1])


def sum_over_tcp():
    before, x = loopback_bytes(), jnp.full((1, 1 << 20), fjax.process_index() + 1.0)
    assert (fjax.pmap(lambda y: lax.psum(y, "i"), "i")(x) == 3).all() and loopback_bytes() - before > x.nbytes // 2
    train_together()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's count of the loopback's bytes")
def test_a_job_runs_over_tcp():
    tcp = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    succeeds(2, sum_over_tcp, **tcp)


def look_around():
    rank, count = fjax.process_index(), fjax.process_count()
    assert (count, fjax.device_count(), fjax.local_device_count()) == (3, 3, 1)
    assert [device.process_index for device in fjax.devices()] == [0, 1, 2] and len({x.id for x in fjax.devices()}) == 3
    assert fjax.local_devices() == [fjax.devices()[rank]] and jnp.ones(2).device.process_index == rank
    assert thread_count() <= max(len(os.sched_getaffinity(0)) // 3, 1)
    with pytest.raises(ArgumentError, match="local_devices"):
        fjax.device_put(1.0, fjax.devices()[rank - 1])
    total = lambda **options: int(fjax.pmap(lambda x: lax.psum(x, "i"), "i", **options)(jnp.array([rank + 1]))[0])
    assert (total(), total(devices=fjax.devices(), axis_size=3), total(devices=fjax.local_devices())) == (
        6,
        6,
        rank + 1,
    )
    if rank == 0:  # Without a collective, it needs no other rank.
        assert fjax.pmap(lambda x: x + lax.axis_index("i"), "i")(jnp.ones(1)).tolist() == [1]
    assert multihost_utils.process_allgather({"a": rank})["a"].tolist() == [0, 1, 2]
    assert multihost_utils.process_allgather(np.full(2, rank), tiled=True).tolist() == [0, 0, 1, 1, 2, 2]
    assert (
        multihost_utils.broadcast_one_to_all(rank + 5) == 5 == multihost_utils.broadcast_one_to_all(rank + 3, rank == 2)
    )
    with pytest.raises(AssertionError, match="Process 2"):
        multihost_utils.assert_equal(rank // 2)
    with pytest.raises(DistributedError, match="rank 0, 1 waits at 'a'"):
        multihost_utils.sync_global_devices("ab"[rank // 2])

    def chatty(x):
        if rank == 0:
            fjax.debug.print("only here: {}", x.mean())
        return lax.psum(x, "i")

    assert fjax.pmap(chatty, "i")(jnp.ones((1, 1))).tolist() == [[3]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert fjax.pmap(lambda x: lax.psum(x * rank, "i"), "i")(jnp.ones(1)).tolist() == [3]
    assert ["disagree about a constant" in str(each.message) for each in caught] == [True] * (rank == 0)
    fjax.distributed.shutdown()
    assert (fjax.process_count(), total()) == (1, rank + 1)


def test_ranks_see_their_devices_and_talk_outside_compiled_code():
    succeeds(3, look_around)


def print_between_sums():
    seen = []
    show = lambda x: fjax.process_index() or fjax.debug.callback(lambda value: seen.append(int(value)), x)

    def chatty(x):
        first, shown_only = lax.psum(x, "i"), x + 10
        show(first)
        show(x)
        largest = lax.pmax(x, "i")  # Only the print reads it.
        second = lax.psum(2 * x, "i")

        def turn(carry, _):
            show(shown_only)
            return lax.psum(carry, "i"), None

        result = lax.scan(turn, first + second, length=2)[0]
        show(largest)
        return result

    assert fjax.pmap(chatty, "i")(jnp.array([fjax.process_index() + 1])).tolist() == [36]
    assert seen == ([] if fjax.process_index() else [3, 1, 11, 11, 2])


def test_prints_on_one_rank_change_no_message_and_keep_their_order():
    succeeds(2, print_between_sums)


def sum_constants():
    rank, x = fjax.process_index(), jnp.ones(1)
    mapped = lambda f: fjax.pmap(lambda y: y * f(), "i")(x).tolist()
    own_array = np.float32(rank + 1)
    with warnings.catch_warnings(action="ignore"):
        assert mapped(lambda: lax.psum(own_array, "i")) == [3]
        assert mapped(lambda: lax.pmean(np.full(1, 4 * rank), "i")[0]) == [2]
        assert mapped(fjax.jit(lambda: lax.psum(own_array, "i"))) == [3]
    assert mapped(lambda: len(range(lax.psum(3, "i")))) == [6]
    with pytest.raises(DistributedError, match=r"rank 0 .* Python number 5 .*\s+rank 1 .* Python number 6 "):
        mapped(lambda: lax.psum(5 + rank, "i"))
    if rank == 0:  # Neither the axis' size nor a sum within the process needs the other rank.
        assert mapped(lambda: lax.psum(1, "i")) == [2]
        assert mapped(lambda: fjax.vmap(lambda _: lax.psum(5, "j"), axis_name="j")(jnp.ones(3))[0]) == [15]


def test_a_sum_of_constants_that_differ_between_ranks_is_right_or_refused():
    succeeds(2, sum_constants)


def be_alone():
    assert (fjax.process_index(), fjax.process_count()) == (0, 1) and not sys.modules.get("mpi4py")
    assert fjax.pmap(lambda x: lax.psum(x, "i"), "i")(jnp.ones(1)).tolist() == [1]
    assert multihost_utils.process_allgather(3).tolist() == [3]


def test_without_a_launcher_there_is_one_process():
    succeeds(0, be_alone)


@pytest.mark.parametrize(
    ("gpus", "ranks", "shares"), [(4, 2, ["01", "23"]), (2, 3, ["0", "1", "0"]), (3, 2, ["0", "1"])]
)
def test_ranks_on_one_host_share_out_its_gpus(gpus, ranks, shares):
    assert [Topology(sharing_gpus=ranks, gpu_place=place).own_gpus("0123"[:gpus]) for place in range(ranks)] == shares


def go_wrong(fault):
    is_odd, total = fjax.process_index() == 1, lambda x: lax.psum(x, "i")
    x = fjax.pmap(total, "i")(jnp.ones((1, 3)))

    def failing(_):
        if is_odd:
            raise KeyError("in a callback")

    match fault if is_odd else None:
        case "exception":
            raise ValueError("the disk is full")
        case "death":
            os.kill(os.getpid(), signal.SIGKILL)
        case "exit":
            sys.exit(3)
        case "exit_at_once":
            os._exit(0)
        case "exit_in_a_thread":
            threading.Thread(target=os._exit, args=(0,)).start()
            time.sleep(1000)
        case "native_exit":
            ctypes.CDLL(None).exit(0)
        case "less_data":
            return
        case "shapes":
            x = jnp.ones((1, 4))
        case "program":
            total = lambda x: lax.psum(jnp.sin(x), "i")
    if fault == "exception_while_asleep":
        time.sleep(0 if is_odd else 1000)
        raise ValueError("the disk is full")
    if fault == "interrupt":
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(0 if is_odd else 1)
        time.sleep(1000 if is_odd else 0)
    if fault == "callback":
        total = lambda x: (fjax.debug.callback(failing, x), lax.psum(x, "i"))
    if fault == "branches":
        branch = lambda x, flag: lax.cond(flag, lambda: lax.psum(x, "i"), lambda: lax.pmax(x, "i"))
        fjax.pmap(branch, "i", in_axes=(0, None))(x, is_odd)
    fjax.pmap(total, "i")(x)


FAULTS = {
    "exception": r"Rank 1 of 2 failed:\s+Traceback[\s\S]*ValueError: the disk is full",
    "exception_while_asleep": "ValueError: the disk is full",
    "callback": "KeyError: 'in a callback'",
    "death": "signal 9|Killed",
    "exit": "rank 1 has finished",
    "exit_at_once": "rank 1 has finished",
    "exit_in_a_thread": "Rank 1 of 2 was ended by `os._exit`",
    "native_exit": "Rank 1 of 2 was ended by a library",
    "less_data": r"rank 0 runs pmap of <lambda> on f32\[1,3\].*test_distributed.py:\d+\s+rank 1 has finished",
    "shapes": r"rank 0 runs pmap of <lambda> on f32\[1,3\].*\s+rank 1 runs pmap of <lambda> on f32\[1,4\]",
    "program": r"disagree about what to do next:\s+rank 0 .*\(program (\w+)\).*\s+rank 1 .*\(program (?!\1)",
    "branches": r"rank 0 takes the maximum of f32\[6\].*\s+rank 1 sums f32\[3\]",
    "interrupt": "KeyboardInterrupt",
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_one_rank_ends_the_job_and_says_why(fault):
    status, output = launch(2, go_wrong, fault)
    assert status != 0 and re.search(FAULTS[fault], output), output


def end_abruptly():
    if not (child := os.fork()):
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert multihost_utils.process_allgather(1).tolist() == [1, 1]
    os._exit(0)


def test_ranks_and_their_children_may_end_by_os_exit():
    succeeds(2, end_abruptly)
