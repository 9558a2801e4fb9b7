"""`pmap` with one slice on each GPU, and NCCL between them. The answers come from `vmap` on the CPU."""

import pickle
import re
from functools import partial

import numpy as np
import pytest
from collective_cases import COLLECTIVES, energy, own, ring, same
from emulation import as_default, emulated_gpus
from fake_cupy import nccl
from fake_cupy.machine import ILLEGAL_ADDRESS, Fault, Misuse
from launching import launch, succeeds
from numpy.testing import assert_allclose, assert_array_equal

import fjax
import fjax.numpy as jnp
from fjax import lax, train
from fjax.backends.cuda import runtime
from fjax.backends.cuda.libraries import GpuError
from fjax.errors import BackendError, DeletedArrayError, DistributedError, ShapeError

slow = pytest.mark.slow
X = np.arange(12, dtype=np.float32).reshape(2, 6)
total = lambda x: lax.psum(x, "i")


@pytest.fixture
def machine():
    with emulated_gpus(2) as machine, as_default():
        yield machine


@pytest.fixture(params=[2, pytest.param(3, marks=slow), pytest.param("real", marks=pytest.mark.gpu)])
def gpus(request):
    if request.param != "real":
        with emulated_gpus(request.param), as_default():
            yield fjax.devices()
    elif runtime.has_gpu() and len(runtime.gpus()) > 1 and not request.config.option.emulate_gpu:
        yield fjax.devices("gpu")
    else:
        pytest.skip("there are not two real GPUs")


def on_cpu(function, *arguments):
    return fjax.device_get(fjax.jit(function, backend="cpu")(*arguments))


def compare(name):
    n = fjax.device_count()
    x, f = np.random.default_rng(n).standard_normal((n, n, 2 * n), np.float32), partial(COLLECTIVES[name], n=n)
    both = f if name == "while" else lambda y: (f(y), fjax.grad(energy(f))(y))
    got = fjax.pmap(both, "i")(own(x))
    assert all(leaf.devices() == set(fjax.local_devices()) for leaf in fjax.tree.leaves(got))
    same(got, on_cpu(fjax.vmap(both, axis_name="i"), x), name)


QUICK = ("pmean_tree", "all_gather", "all_to_all", "ppermute_partial", "cond", "while")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name not in QUICK)) for name in COLLECTIVES])
def test_each_collective_and_its_gradient_match_vmap(gpus, name):
    compare(name)


def test_three_gpus_pass_values_round_a_ring():
    with emulated_gpus(3), as_default():
        compare("scan")


@slow
def test_every_dtype_travels_and_a_nan_wins(machine):
    values = np.array([[3, -7, 0, 100, 1], [-2, 9, 0, 100, 5]])
    floats = np.array([[np.nan, 1, -np.inf, 2.5, np.inf], [1, np.nan, -np.inf, -1, 0]])
    arrays = [values.astype(t) for t in ("bool", "int8", "int32", "uint32", "int64", "uint64", "complex64")]
    arrays += [floats.astype(t) for t in (jnp.bfloat16, "float16", "float32", "float64")]
    f = lambda xs: (total(xs), lax.pmax(xs, "i"), lax.all_gather(xs, "i"), lax.ppermute(xs, "i", ring(2)))
    with fjax.enable_x64():
        same(fjax.pmap(f, "i")(arrays), on_cpu(fjax.vmap(f, axis_name="i"), arrays), "dtypes")
    keys = fjax.random.split(fjax.random.key(0), 2)
    swapped = fjax.pmap(lambda key: lax.ppermute(key, "i", ring(2)), "i")(keys)
    assert_array_equal(fjax.random.key_data(swapped), np.asarray(fjax.random.key_data(keys))[::-1])


def descend(params, x, average=lambda g: g):
    gradient = fjax.grad(lambda w: ((jnp.tanh(x @ w) - 0.3) ** 2).mean())(params)
    return params - 0.1 * average(gradient)


def test_towers_train_as_one_device_does_on_the_joined_batch(gpus):
    rng = np.random.default_rng(0)
    together = alone = rng.standard_normal((8, 8), np.float32) / 3
    step = partial(descend, average=lambda g: lax.pmean(g, "i"))
    step = fjax.pmap(step, "i", in_axes=(None, 0), out_axes=None, donate_argnums=0)
    for x in rng.standard_normal((4, len(gpus), 16, 8), np.float32):
        together, alone = step(together, x), on_cpu(descend, alone, x.reshape(-1, 8))
    assert [shard.device for shard in together.addressable_shards] == gpus and together.is_fully_replicated
    for shard in together.addressable_shards:
        assert_allclose(shard.data, alone, atol=1e-5)


@pytest.mark.parametrize("graphs", [False, True])
def test_a_step_is_made_once_and_then_neither_copies_nor_waits(machine, configure, graphs):
    configure("fjax_cuda_graphs", graphs)
    traces, closed, frozen = [], jnp.asarray(X[1]), jnp.asarray(X[0])

    def step(spread, shared, frozen, x):
        traces.append(x.shape)
        return spread + x * closed, shared + total(x * frozen)

    step = fjax.pmap(step, "i", in_axes=(0, None, None, 0), out_axes=(0, None), donate_argnums=(0, 1))
    x = fjax.device_put_sharded(list(X), fjax.devices())
    first = fjax.device_put_replicated(np.zeros(6, np.float32), fjax.devices())
    state = step(first, np.zeros(6, np.float32), frozen, x)
    addresses = lambda: [piece.data.memory.ptr for array in state for piece in array.data.pieces]
    before, homes = machine.counts.copy(), addresses()
    for _ in range(4):
        state = step(*state, frozen, x)
    new = machine.counts - before
    assert set(new) <= {"messages", "launches", "graph launches", "instantiations", "patches"}
    assert new["messages"] == 4 and addresses() == homes
    assert traces == [(6,)] and len(machine.sources) == 1 and machine.counts["communicators"] == 2
    assert_array_equal(state[0], 5 * X * X[1])
    assert_array_equal(state[1], 5 * X.sum(0) * X[0])
    with pytest.raises(DeletedArrayError):
        step(first, state[1], frozen, x)


def test_any_other_use_gathers_a_result(machine, tmp_path):
    double = fjax.pmap(lambda x: 2 * x, in_axes=1, out_axes=-1)
    y, wanted = double(X.T).block_until_ready(), 2 * X.T
    assert y.is_ready() and y.devices() == set(fjax.devices()) and not y.is_fully_replicated
    for shard, device in zip(y.addressable_shards, fjax.devices(), strict=True):
        assert shard.data.device == device
        assert_array_equal(shard.data, wanted[shard.index])
    train.save_checkpoint(tmp_path, {"y": y})
    copies = [y, pickle.loads(pickle.dumps(y)), train.restore_checkpoint(tmp_path)["y"], y.copy(), y.reshape(6, 2)]
    copies += [fjax.device_put(y, device) for device in (*fjax.devices(), *fjax.devices("cpu"))]
    for copy in (*copies, fjax.jit(lambda y: y, backend="cpu")(y), np.asarray(double.submit(y).result()) / 2):
        assert_array_equal(copy, wanted)
    assert_array_equal(y[4], wanted[4])
    assert_array_equal(fjax.jit(lambda y: y + 1, donate_argnums=0)(y), wanted + 1)
    assert y.is_deleted()
    assert_array_equal(copies[5], wanted)


def test_donation_spares_arrays_that_share_the_memory(machine):
    parts = [fjax.device_put(row, device) for row, device in zip(X, fjax.devices())]
    bump = fjax.pmap(lambda x: x + 1, donate_argnums=0)
    y = bump(fjax.device_put_sharded(parts, fjax.devices()))
    shards = y.addressable_shards
    assert_array_equal(bump(y), X + 2)
    assert_array_equal(np.concatenate([shard.data for shard in shards]), X + 1)
    assert_array_equal([np.asarray(part) for part in parts], X)


def test_none_in_out_axes_gives_every_gpu_the_first_result(machine):
    first = fjax.pmap(lambda x: x, out_axes=None)(X)
    assert_array_equal(fjax.pmap(lambda x, y: x + y, in_axes=(0, None))(X, first), X + X[0])


def test_the_devices_can_be_chosen_and_need_not_be_the_default():
    with emulated_gpus(3):
        gpus = fjax.devices("gpu")
        ranked = lambda x, scale: x * scale + lax.axis_index("i")
        for chosen in (gpus[:0:-1], gpus[2:]):
            y = fjax.pmap(ranked, "i", devices=chosen, static_broadcasted_argnums=1)(X[: len(chosen)], 3)
            assert [shard.device for shard in y.addressable_shards] == chosen and y.committed
            assert_array_equal(y, (3 * X + [[0], [1]])[: len(chosen)])
        y = fjax.pmap(total, "i")(fjax.device_put_sharded(list(X), gpus[:2]))
        assert y.devices() == set(gpus[:2])
        assert_array_equal(y[1], X.sum(0))
        with pytest.raises(ShapeError, match="4 slices for 3 local devices"):
            fjax.pmap(total, "i", backend="cuda")(np.ones(4))
        with pytest.raises(ShapeError, match="mapped axes of one size"):
            fjax.pmap(jnp.add, backend="cuda")(np.ones(2), np.ones(3))


def test_inside_a_transform_it_runs_where_that_does(machine):
    gradient = fjax.grad(lambda x: fjax.pmap(lambda y: total(y) * y, "i")(x).sum())(X)
    assert_array_equal(gradient, np.broadcast_to(2 * X.sum(0), X.shape))
    assert not machine.counts["messages"]
    rows = fjax.device_put(X, fjax.NamedSharding(fjax.sharding.Mesh(fjax.devices(), "rows"), fjax.P("rows")))
    assert_array_equal(fjax.jit(fjax.pmap(total, "i"))(rows)[1], X.sum(0))
    assert machine.counts["messages"]


def test_loops_of_unequal_length_and_callbacks_lie_between_messages(machine):
    seen = []

    def f(x):
        x = lax.while_loop(lambda y: y.sum() < 1e6, lambda y: y * 2, x + total(x)[0])
        fjax.debug.callback(lambda *each: seen.append(tuple(map(int, each))), lax.axis_index("i"), x[0])
        return total(x)

    x = np.repeat(np.float32([[0], [1]]), 50_000, axis=1)
    assert_array_equal(fjax.pmap(f, "i")(x), np.full_like(x, 64))
    assert sorted(seen) == [(0, 32), (1, 32)]


def test_an_error_on_one_gpu_leaves_the_others_free_and_the_arguments_whole(machine):
    def check(x):
        if x == 6:
            raise KeyError("on the second")

    f = fjax.pmap(lambda x: (total(x), fjax.debug.callback(check, x[0]), total(x * x))[2], "i", donate_argnums=0)
    x = fjax.device_put_sharded(list(X), fjax.devices())
    with pytest.raises(KeyError, match="on the second"):
        f(x)
    machine.devices[1].memory_bytes, room = 0, machine.devices[1].memory_bytes
    with pytest.raises(MemoryError, match="cuda:1"):
        f(x)
    machine.devices[1].memory_bytes = room
    assert_array_equal(x, X)
    assert_array_equal(f(X + 1)[1], ((X + 1) ** 2).sum(0))


def test_gpus_that_take_different_branches_are_told(machine):
    flags = iter([True, False])

    def f(x):
        flag = fjax.experimental.io_callback(lambda: np.bool_(next(flags)), fjax.ShapeDtypeStruct((), bool))
        return lax.cond(flag, total, lambda x: x, x)

    with pytest.raises(DistributedError, match=r"cuda:0 .* is at rank_reduce[\s\S]*cuda:1 .* has finished"):
        fjax.pmap(f, "i")(X)


def test_a_fault_on_one_gpu_ends_the_wait_for_another(machine):
    def fault():
        raise Fault("an illegal memory access", ILLEGAL_ADDRESS)

    machine.devices[1].queues[0].append(fault)
    y = fjax.pmap(total, "i", out_axes=None)(X)
    with pytest.raises(GpuError, match=r"cuda:1 .* faulted"):
        np.asarray(y)
    with pytest.raises(GpuError, match="cannot be trusted"):
        np.asarray(y)


def test_a_missing_or_failing_nccl_says_what_to_do(machine):
    f, x = fjax.pmap(total, "i", donate_argnums=0), jnp.asarray(X)
    machine.missing_libraries.add("nccl")
    with pytest.raises(BackendError, match=r"NCCL[\s\S]*pip install"):
        f(x)
    assert_array_equal(fjax.pmap(lambda x: -x)(x), -X)
    machine.missing_libraries.clear()
    machine.nccl_status = 2
    with pytest.raises(GpuError, match="NCCL_DEBUG"):
        f(x)
    machine.nccl_status = 0
    assert_array_equal(f(x)[0], X.sum(0))


@pytest.mark.parametrize(
    ("second", "complaint"),
    [
        (lambda link, at: None, "collectives differ"),
        (lambda link, at: link.allReduce(at, at, 1, nccl.NCCL_INT32, nccl.NCCL_SUM, 0), "collectives differ"),
        (lambda link, at: link.allReduce(at, at, 2, nccl.NCCL_INT32, nccl.NCCL_MAX, 0), "collectives differ"),
        (lambda link, at: [link.allReduce(at, at, 2, 2, 0, 0), link.send(at, 1, 2, 0, 0)], "is sent and"),
    ],
)
def test_the_double_refuses_calls_that_do_not_match(machine, second, complaint):
    links, name, memories = [], nccl.get_unique_id(), [gpu.allocate(8) for gpu in runtime.gpus()]

    def grouped(*calls):
        nccl.groupStart()
        for gpu, call in zip(runtime.gpus(), calls):
            with gpu.current():
                call(gpu.number)
        nccl.groupEnd()

    grouped(*[lambda rank: links.append(nccl.NcclCommunicator(2, name, rank))] * 2)
    first = lambda _: links[0].allReduce(memories[0].ptr, memories[0].ptr, 2, nccl.NCCL_INT32, nccl.NCCL_SUM, 0)
    with pytest.raises(Misuse, match=complaint):
        grouped(first, lambda _: second(links[1], memories[1].ptr))


def work_in_a_job(count, names):
    """The host has `count` GPUs, which the two processes share out."""
    with emulated_gpus(count) as machine, as_default():
        local, rank = fjax.local_device_count(), fjax.process_index()
        assert local == max(count // 2, 1)
        for name in names:
            compare(name)
        assert machine.counts["communicators"] == (local if count > 1 else 0)
        x = np.arange(2 * local, dtype=np.float32)
        outside = fjax.grad(lambda y: fjax.pmap(lambda z: total(z) * z, "i")(y).sum())(own(x))
        assert_array_equal(outside, [2 * x.sum()] * local)
        assert_array_equal(fjax.pmap(total, "i", devices=fjax.local_devices())(own(x)), [own(x).sum()] * local)
        with pytest.raises(DistributedError, match=r"rank 0 runs pmap.*GPU.*\s+rank 1 runs"):
            fjax.pmap(total, "i")(np.ones((local, 1 + rank)))
        branch = lambda x, flag: lax.cond(flag, total, lambda x: lax.pmax(x, "i"), x)
        with pytest.raises(DistributedError, match=r"rank 0 takes the maximum.*\s+rank 1 sums"):
            fjax.pmap(branch, "i", in_axes=(0, None))(own(x), rank == 1)
        compare(names[0])


SAMPLE = ["axis_index", "all_to_all", "ppermute_partial"]


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("count", "names"),
    [(4, SAMPLE), *(pytest.param(*x, marks=slow) for x in [(4, list(COLLECTIVES)), (2, SAMPLE), (1, SAMPLE)])],
)
def test_two_processes_join_their_gpus_or_share_one(count, names):
    succeeds(2, work_in_a_job, count, names)


def leave_early():
    with emulated_gpus(4), as_default():
        for _ in range(2 - fjax.process_index()):
            fjax.pmap(total, "i")(X)


@slow
def test_a_process_that_has_finished_is_not_waited_for():
    status, output = launch(2, leave_early)
    assert status != 0 and re.search(r"rank 0 runs pmap.* on 2 GPUs.*\s+rank 1 has finished", output), output
