"""Arrays on meshes of several ranks: simulated ones, emulated GPUs, and the processes of a job. NumPy is the oracle."""

import itertools
import pickle
import re

import numpy as np
import pytest
from emulation import as_default, emulated_gpus
from launching import succeeds
from numpy.testing import assert_allclose, assert_array_equal
from simulated_meshes import simulated_ranks

import fjax
import fjax.numpy as jnp
from fjax import P, lax
from fjax.errors import ArgumentError, DeletedArrayError, DistributedError, PlacementError, ShapeError, UnsupportedError
from fjax.experimental import multihost_utils
from fjax.sharding import AxisType, Mesh, NamedSharding

X = np.arange(32, dtype=np.float32).reshape(8, 4)
W = np.arange(16, dtype=np.float32).reshape(4, 4) % 3 - 1
SPECS = [P(), P("x"), P(None, "y"), P("y", "x"), P(("x", "y")), P(("y", "x"))]


def square(order=(0, 1, 2, 3)):
    return Mesh(np.array(fjax.devices())[list(order)].reshape(2, 2), ("x", "y"))


def on(mesh, value, *spec):
    return fjax.device_put(value, NamedSharding(mesh, P(*spec)))


def holds(x, value, sharding=None):
    """Each local device has its part of the value."""
    assert x.shape == np.shape(value)
    assert sharding is None or x.sharding.is_equivalent_to(sharding, x.ndim), x.sharding
    assert {shard.device for shard in x.addressable_shards} == x.sharding.addressable_devices
    for shard in x.addressable_shards:
        assert shard.data.device == shard.device
        assert_allclose(shard.data, np.asarray(value)[shard.index], rtol=1e-6)


@pytest.fixture
def mesh(configure):
    configure("jax_num_cpu_devices", 4)
    with simulated_ranks():
        yield square()


def check_moves(meshes, specs=SPECS):
    shardings = [NamedSharding(mesh, spec) for mesh in meshes for spec in specs]
    for old, new in itertools.product(shardings, repeat=2):
        holds(fjax.device_put(fjax.device_put(X, old), new), X, new)


def check_making(mesh):
    for spec in SPECS:
        sharding, asked = NamedSharding(mesh, spec), []
        indices = sharding.addressable_devices_indices_map(X.shape)
        holds(
            fjax.make_array_from_callback(X.shape, sharding, lambda at, to=asked: to.append(at) or X[at]), X, sharding
        )
        assert all(index in indices.values() for index in asked)
        parts = [fjax.device_put(X[index], device) for device, index in indices.items()]
        holds(x := fjax.make_array_from_single_device_arrays(X.shape, sharding, parts[::-1]), X, sharding)
        rows, columns = ({int(i) for at in indices.values() for i in np.arange(n)[at[k]]} for k, n in enumerate((8, 4)))
        local = X[np.ix_(sorted(rows), sorted(columns))]
        holds(fjax.make_array_from_process_local_data(sharding, local), X, sharding)
        holds(fjax.make_array_from_process_local_data(sharding, X, X.shape), X, sharding)
        assert [shard.data is None for shard in x.global_shards] == [d not in indices for d in mesh.devices.flat]
        if not x.is_fully_addressable:
            assert_array_equal(multihost_utils.process_allgather({"x": x}, tiled=True)["x"], X)


def loss(w, x):
    return jnp.mean((x @ w) ** 2)


GRADIENT = 2 * X.T @ (X @ W) / X.size


def check_jit(mesh):
    x, w, traces = on(mesh, X, "x"), on(mesh, W, None, "y"), []

    @fjax.jit(donate_argnums=0)
    def step(w, x, rate):
        traces.append(rate)
        return w - rate * fjax.grad(loss)(w, x), loss(w, x)

    new, value = step(w, x, 0.5)
    holds(new, W - GRADIENT / 2, NamedSharding(mesh, P(None, "y")))
    assert float(value) == np.mean((X @ W) ** 2) and value.is_fully_replicated and w.is_deleted()
    with pytest.raises(DeletedArrayError):
        step(w, x, 0.5)
    shards = new.addressable_shards
    holds(step(new, x, 0.0)[0], W - GRADIENT / 2)
    assert_array_equal(shards[0].data, (W - GRADIENT / 2)[shards[0].index])
    assert len(traces) == 1
    rows, columns = NamedSharding(mesh, P(("x", "y"))), NamedSharding(mesh, P(None, "x"))
    closing = fjax.jit(lambda y: y + x, in_shardings=rows, out_shardings=columns)
    for y in (X, X, on(mesh, X, "y")):
        holds(closing(y), 2 * X, columns)


def check_eager(mesh):
    x, w = on(mesh, X, "x"), on(mesh, W, None, "y")
    holds(x @ w + 1, X @ W + 1, NamedSharding(mesh, P("x", "y")))
    holds(fjax.grad(loss)(w, x), GRADIENT)
    holds(fjax.grad(fjax.jit(loss))(w, x), GRADIENT)
    holds(fjax.vmap(jnp.sum)(x), X.sum(1), NamedSharding(mesh, P("x")))
    holds(x[5], X[5])
    holds(jnp.sort(-x, 0), np.sort(-X, 0))
    holds(lax.scan(lambda total, row: (total + row, total), jnp.zeros(4), x)[0], X.sum(0))
    holds(lax.cond(x.sum() > 0, jnp.negative, jnp.sin, x), -X, x.sharding)
    holds(jnp.zeros_like(x), 0 * X, x.sharding)
    holds(x.copy().astype(jnp.int32).block_until_ready(), X, x.sharding)


def test_an_array_moves_between_any_two_shardings(mesh):
    check_moves([mesh])
    check_moves([square((3, 1, 0, 2)), Mesh(np.reshape(fjax.devices()[1:3], (2, 1)), ("x", "y"))], SPECS[1:4])
    x = on(mesh, X, "y", "x")
    assert len(x.data.pieces) == 4 and x.data.pieces[0].shape == (4, 2)
    for copy in (x, fjax.device_put(x, fjax.devices()[2]), pickle.loads(pickle.dumps(x)), np.from_dlpack(x)):
        assert_array_equal(copy, X)
    assert repr(x) == repr(jnp.asarray(X))


@pytest.mark.parametrize("check", [check_making, check_jit, check_eager])
def test_simulated_ranks_compute_what_one_device_does(mesh, check):
    check(mesh)


def test_a_program_may_use_several_meshes_of_the_same_devices(mesh):
    line = NamedSharding(Mesh(fjax.devices(), "i"), P("i"))
    x, y = on(mesh, X, "y", "x"), fjax.device_put(X, line)
    holds(x + y, 2 * X)
    holds(fjax.jit(jnp.add, out_shardings=line)(x, y), 2 * X, line)
    pair = fjax.jit(lambda y: (y, y), out_shardings=(x.sharding, line))(y)
    for each, sharding in zip(pair, (x.sharding, line)):
        holds(each, X, sharding)


def test_a_lowered_function_shows_and_runs_the_program_of_one_rank(mesh):
    rows = NamedSharding(mesh, P("x"))
    lowered = fjax.jit(loss).lower(W, fjax.ShapeDtypeStruct(X.shape, X.dtype, sharding=rows))
    assert "f32[4,4], %1: f32[4,4]" in lowered.as_text() and "rank_" in lowered.as_text()
    compiled = lowered.compile()
    assert compiled.input_shardings[0] == (NamedSharding(mesh, P()), rows)
    assert compiled.output_shardings == NamedSharding(mesh, P())
    holds(compiled(W, fjax.device_put(X, rows)), np.mean((X @ W) ** 2))


def test_any_mesh_shows_what_each_of_its_devices_would_run():
    rows = NamedSharding(fjax.sharding.AbstractMesh((64,), ("x",)), P("x"))
    text = fjax.jit(jnp.sum).lower(fjax.ShapeDtypeStruct((640, 3), "float32", sharding=rows)).as_text("partitioned")
    assert "%0: f32[10,3]" in text and "rank_" in text


def test_keys_empty_arrays_and_symbolic_sizes_are_split_too(mesh):
    keys, draw = fjax.random.split(fjax.random.key(0), 4), fjax.vmap(fjax.random.normal)
    holds(draw(on(mesh, keys, "x")), draw(keys), NamedSharding(mesh, P("x")))
    holds(on(mesh, X[:0], "x", "y") + 1, X[:0])
    total = fjax.jit(lambda x: x.sum(0), dynamic={"x": "batch, 4"})
    for rows in (X, X[:2]):
        holds(total(on(mesh, rows, "x", "y")), rows.sum(0), NamedSharding(mesh, P("y")))
    assert "f32[batch,4]" in total.lower(on(mesh, X, "x")).as_text()


def test_live_arrays_lists_an_array_and_not_its_pieces(mesh):
    x = on(mesh, np.ones((14, 19)), "x")
    assert [id(each) for each in fjax.live_arrays() if each.shape in ((7, 19), (14, 19))] == [id(x)]


def check_explicit():
    with fjax.set_mesh(mesh := fjax.make_mesh((2, 2), ("x", "y"))):
        x, w = fjax.device_put(X, P("x", "y")), fjax.reshard(W, P("y"))
        product = lambda x, w: jnp.dot(x, w, out_sharding=P("x", None))
        for y in (product(x, w), fjax.jit(product)(x, w)):
            holds(y, X @ W, NamedSharding(mesh, P("x")))
            assert str(fjax.typeof(y)) == "float32[8@x,4]"
        gradient = fjax.grad(lambda w: product(x, w).sum())
        for y in (gradient(w), fjax.jit(gradient)(w)):
            holds(y, np.outer(X.sum(0), np.ones(4)), w.sharding)
        holds(jnp.ones((4, 2), out_sharding=P(None, "y")), np.ones((4, 2)), NamedSharding(mesh, P(None, "y")))
        holds(fjax.jit(lambda: jnp.arange(3))(), np.arange(3), NamedSharding(mesh, P()))
        noise = fjax.random.normal(fjax.random.key(1), (4, 2), out_sharding=P("x"))
        own = x.addressable_shards[0]
        assert_array_equal(own.data + 1, X[own.index] + 1)
        assert_array_equal(fjax.jit(jnp.negative)(own.data), -X[own.index])
    holds(noise, fjax.random.normal(fjax.random.key(1), (4, 2)), NamedSharding(mesh, P("x")))


def test_explicit_axes_say_where_the_pieces_are(mesh):
    check_explicit()


@pytest.mark.slow
def test_a_mesh_of_gpus_keeps_its_arrays_on_them():
    with emulated_gpus(4) as machine, as_default():
        check_moves([mesh := square((0, 1, 3, 2))], SPECS[::3])
        check_making(mesh)
        check_jit(mesh)
        step, w = fjax.jit(lambda w, x: w + x.sum(0), donate_argnums=0), on(mesh, W, "x")
        w = step(w, x := jnp.asarray(X))
        before = machine.counts.copy()
        w = step(step(w, x), x)
        assert not {"uploads", "downloads", "messages", "waits"} & set(machine.counts - before)
        holds(w, W + 3 * X.sum(0))
        assert_array_equal(fjax.device_put(w, fjax.devices("cpu")[0]), W + 3 * X.sum(0))
        holds(jnp.zeros_like(w), 0 * W, w.sharding)


def check_shapes_from_values(mesh):
    """Each needs all of an array on the host."""
    x, counts = on(mesh, X, "x", "y"), on(mesh, COUNTS := np.array([0, 3, 1, 0], "int32"), "x")
    holds(x[x % 3 == 0], X[X % 3 == 0])
    holds(jnp.nonzero(counts)[0], [1, 2])
    holds(jnp.delete(x, counts, 0), np.delete(X, COUNTS, 0))
    holds(jnp.repeat(x, counts, 1), np.repeat(X, COUNTS, 1))
    holds(jnp.trim_zeros(counts), [3, 1])
    holds(jnp.choose(counts, list(W)), np.choose(COUNTS, W))


def check_exported(mesh):
    exported = fjax.export.export(fjax.jit(lambda x: x @ W))(
        fjax.ShapeDtypeStruct(fjax.export.symbolic_shape("n, 4"), "f")
    )
    holds(exported.call(x := on(mesh, X, "x")), X @ W, x.sharding)


def test_an_exported_function_is_partitioned(mesh):
    check_exported(mesh)


def test_vmap_splits_its_results_as_the_explicit_axes_do_its_arguments(mesh):
    with fjax.set_mesh(fjax.make_mesh((2, 2), ("x", "y"))):
        f = fjax.vmap(lambda row: (jnp.ones(2), fjax.grad(lambda y: y[1])(row)), out_axes=(1, 0))
        for ones, picks in (f(x := fjax.device_put(X, P("x"))), fjax.jit(f)(x)):
            holds(ones, np.ones((2, 8)), x.sharding.update(spec=P(None, "x")))
            holds(picks, np.eye(4)[[1] * 8], x.sharding)


def test_a_constraint_along_automatic_axes_keeps_the_explicit_ones(mesh):
    with fjax.set_mesh(fjax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit, AxisType.Auto))):
        x = fjax.device_put(X, P("x"))
        for asked, spec in [(P("y"), P(("x", "y"))), (P(None, "y"), P("x", "y")), (P(), P("x"))]:
            constrain = lambda x: lax.with_sharding_constraint(x, asked)  # noqa: B023
            for y in (constrain(x), fjax.jit(constrain)(x)):
                holds(y, X, x.sharding.update(spec=spec))


def test_a_jitted_function_sees_the_axes_that_its_caller_has_made_explicit(mesh):
    seen = []
    with fjax.set_mesh(mesh):
        f = fjax.jit(lambda x: seen.append(fjax.typeof(x * 2).sharding.spec))
        f(x := on(mesh, X, "x"))
        fjax.sharding.explicit_axes(f, in_sharding=P("x", "y"))(x)
    assert seen == [P(None, None), P("x", "y")]


def test_an_error_names_the_leaf_that_cannot_be_split(mesh):
    tree, sharding, same = {"bias": X, "scale": X[:3]}, NamedSharding(mesh, P("x")), lambda params: params
    for name, split in {
        "x": lambda tree: fjax.device_put(tree, sharding),
        "args[0]": fjax.jit(same, in_shardings=sharding),
        "result": fjax.jit(same, out_shardings=sharding),
        "params": fjax.shard_map(same, mesh=mesh, in_specs=P("x"), out_specs=P("x")),
        "local_data": lambda tree: fjax.make_array_from_process_local_data(sharding, tree),
    }.items():
        with pytest.raises(ArgumentError, match=re.escape(f"for `{name}['scale']`, ") + ".*not divisible"):
            split(tree)


def check_irregular_meshes():
    """Processes that have unequal numbers of its devices, or devices that do not lie together."""
    rows = np.arange(24.0).reshape(12, 2)
    for order in ([0, 1, 2], [2, 0], [0, 2, 1, 3]):
        sharding = NamedSharding(Mesh([fjax.devices()[number] for number in order], "i"), P("i"))
        x = fjax.make_array_from_callback(rows.shape, sharding, rows.__getitem__)
        holds(x - x.mean(0), rows - rows.mean(0), sharding)


def work_in_a_job(local):
    fjax.config.update("jax_num_cpu_devices", local)
    rank, mesh = fjax.process_index(), square()
    check_moves([mesh, square((0, 2, 3, 1))], SPECS[1::2])
    for each in (mesh, square((0, 2, 1, 3))):
        check_making(each)
    check_jit(mesh)
    check_eager(mesh)
    check_explicit()
    check_shapes_from_values(mesh)
    check_exported(mesh)
    if local > 1:
        check_irregular_meshes()

    x = on(mesh, X, "x")
    assert x.data.pieces[0].shape == (4, 4) and not x.is_fully_addressable and x.devices() == set(fjax.devices())
    assert repr(x) == str(x) == "Array(shape=(8, 4), dtype=float32)"
    with pytest.raises(RuntimeError, match="non-addressable"):
        np.asarray(x)
    total = x.sum()
    if rank == 0:  # Work on a replicated array needs no other rank.
        assert f"{total / 2:.0f}" == "248"
    own = multihost_utils.global_array_to_host_local_array(x, mesh, P("x"))
    assert_array_equal(own, X[x.addressable_shards[0].index])
    holds(multihost_utils.host_local_array_to_global_array(own, mesh, P("x")), X, x.sharding)

    with fjax.set_mesh(mesh):  # `pmap` still takes and gives each process's own arrays.
        mapped = fjax.pmap(lambda y: y * lax.psum(y, "i"), "i")
        everyone = local * sum(range(1, fjax.process_count() + 1))
        for y in (np.full(local, rank + 1.0), jnp.full(local, rank + 1.0)):
            assert_array_equal(mapped(y), [(rank + 1) * everyone] * local)
            assert_array_equal(fjax.grad(lambda y: mapped(y).sum())(y), [2 * everyone] * local)
    with fjax.debug_nans(True), pytest.raises(FloatingPointError):
        fjax.jit(lambda x: x * np.nan)(x)

    add = fjax.jit(jnp.add)
    add(x, X)
    with pytest.raises(PlacementError, match="on a mesh of cpu:0"):
        add(x, fjax.device_put(X, fjax.local_devices()[0]))
    for put in (lambda y: fjax.device_put(y, x.sharding), fjax.jit(jnp.negative, in_shardings=x.sharding)):
        with pytest.raises(ArgumentError, match="not the same in processes 0 and 1"):
            put(X + rank)
    large = np.zeros((8, 40_000), np.float32)
    large[0, 1] = rank
    with pytest.raises(ArgumentError, match="not the same in processes 0 and 1"):
        fjax.device_put(large, x.sharding)
    with pytest.raises(DistributedError, match=r"rank 0 runs a program on f32\[8,4\] over x"):
        fjax.jit(jnp.max if rank else jnp.sum)(x)
    with pytest.raises(ShapeError, match="equal parts"):
        fjax.make_array_from_process_local_data(x.sharding, X[:3], X.shape)
    with pytest.raises(UnsupportedError, match="only the processes"):
        fjax.device_put(X, NamedSharding(Mesh(fjax.local_devices(1 - min(rank, 1)), "i"), P()))


@pytest.mark.no_gpu
@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "local"), [(2, 2), (4, 1)])
def test_the_processes_of_a_job_share_arrays(ranks, local):
    succeeds(ranks, work_in_a_job, local)


def work_on_gpus_in_a_job():
    with emulated_gpus(4), as_default():
        check_jit(mesh := square((0, 2, 3, 1)))
        check_moves([mesh], SPECS[1::2])
        holds((x := on(mesh, X, "y")) - x.mean(0), X - X.mean(0), x.sharding)
        assert_array_equal(multihost_utils.process_allgather(x, tiled=True), X)


@pytest.mark.no_gpu
@pytest.mark.slow
def test_a_mesh_joins_the_gpus_of_two_processes():
    succeeds(2, work_on_gpus_in_a_job)


def test_text_for_a_gpu_needs_none_once_there_is_a_mesh_of_several_ranks(mesh):
    on(mesh, X, "x")
    assert "__global__" in fjax.jit(jnp.sum, backend="cuda").lower(X).as_text("cuda")
