"""`shard_map` on simulated ranks, processes and GPUs. The answers come from nested `vmap`s."""

from functools import partial

import numpy as np
import pytest
from collective_cases import COLLECTIVES, energy
from emulation import as_default, emulated_gpus
from launching import succeeds
from numpy.testing import assert_allclose, assert_array_equal
from simulator import messages_of, simulate

import fjax
import fjax.numpy as jnp
from fjax import P, lax
from fjax.compiler.ir import all_equations
from fjax.compiler.partition import Grid, partition, whole
from fjax.compiler.tracing import trace_closed
from fjax.compiler.transforms.prune import drop_dead_code
from fjax.errors import ArgumentError, UnsupportedError
from fjax.experimental import checkify, multihost_utils
from fjax.sharding import AbstractMesh, Mesh

X = np.random.default_rng(0).standard_normal((4, 4, 8), np.float32)
W = np.random.default_rng(1).standard_normal((8, 8), np.float32) / 3
LINE, SQUARE = AbstractMesh((4,), ("i",)), AbstractMesh((2, 2), ("x", "y"))
EACH = Grid(("x", "y"), (2, 2), (2, 0, 3, 1))


def reference(function, *arguments):
    return fjax.jit(function, backend="reference")(*arguments)


def on_grid(function, grid, *arguments, splits=None):
    """The results, and one rank's program. By default the arguments start whole, and the partitioner places results."""
    types = [jnp.asarray(x).type for x in arguments]
    splits = splits or [whole(x.ndim) for x in types]
    program = drop_dead_code(trace_closed(lambda *xs: fjax.tree.leaves(function(*xs)), types))
    own, found = partition(program, grid, splits)
    ranks = range(grid.rank_count)
    pieces = simulate(own, [[x[grid.box(r, x.shape, split)] for x, split in zip(arguments, splits)] for r in ranks])
    results = [np.zeros(type.shape, type.dtype) for type in program.output_types]
    for check in (False, True):  # Ranks that hold the same piece must agree.
        for rank in ranks:
            for x, split, piece in zip(results, found, pieces[rank]):
                box = grid.box(rank, x.shape, split)
                assert_array_equal(x[box], piece) if check else x.__setitem__(box, piece)
    return results, own


def sent(program):
    return [(message.name, message.members, type.size) for message, type in messages_of(program)]


def close(found, wanted):
    for a, b in zip(fjax.tree.leaves(found), fjax.tree.leaves(wanted), strict=True):
        assert_allclose(a, b, 2e-4, 2e-4)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", COLLECTIVES)
@pytest.mark.parametrize("ranks", [(0,), (1, 0), (2, 0, 3, 1)], ids=len)
def test_each_collective_and_its_gradient_match_vmap(name, ranks):
    f = partial(COLLECTIVES[name], n=4)
    with_gradient = lambda g: g if name == "while" else lambda x: (g(x), fjax.grad(energy(g))(x))
    mapped = fjax.shard_map(lambda x: f(x[0])[None], mesh=LINE, in_specs=P("i"), out_specs=P("i"), check_vma=False)
    found, _ = on_grid(with_gradient(mapped), Grid(("i",), (len(ranks),), ranks), X)
    close(found, reference(with_gradient(fjax.vmap(f, axis_name="i")), X))


BOTH = ("x", "y")
ON_TWO_AXES = {
    "psum": lambda x: lax.psum(x, BOTH) * lax.pmax(x, "x") + lax.pmin(x, ("y", "x")) * lax.axis_index(BOTH),
    "gather": lambda x: lax.all_gather(x, ("y", "x"), tiled=True) * lax.all_gather(x, "y").sum(),
    "scatter": lambda x: lax.psum_scatter(x, ("y", "x")) * lax.psum_scatter(x, "x", tiled=True),
    "all_to_all": lambda x: lax.all_to_all(x, BOTH, 0, 1) * lax.all_to_all(x, "y", 0, 0, tiled=True).T,
    "ppermute": lambda x: lax.ppermute(x, "x", [(0, 1)]) + lax.ppermute(x, BOTH, [(0, 3), (3, 1), (2, 2)]),
    "branch": lambda x: lax.switch(lax.axis_index("x") * 3, [partial(lax.psum, axis_name="y"), jnp.sin], x),
    "loop": lambda x: lax.fori_loop(0, lax.axis_index("x") + 1, lambda _, y: lax.pmean(y, "y") + y * y, x),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", ON_TWO_AXES)
@pytest.mark.parametrize(
    "grid", [EACH, Grid(BOTH, (1, 2), (0, 1)), Grid(BOTH, (2, 1), (0, 1))], ids=["2x2", "1x2", "2x1"]
)
def test_collectives_over_two_axes_match_nested_vmaps(name, grid):
    f = ON_TWO_AXES[name]
    with_gradient = lambda g: g if name == "loop" else lambda x: (g(x), fjax.grad(energy(g))(x))
    mapped = fjax.shard_map(lambda x: f(x[0])[None], mesh=SQUARE, in_specs=P(BOTH), out_specs=P(BOTH))
    nested = lambda x: fjax.vmap(fjax.vmap(f, axis_name="y"), axis_name="x")(x.reshape(2, 2, 4, 8))
    found, _ = on_grid(with_gradient(mapped), grid, X)
    close(found, reference(with_gradient(lambda x: jnp.concatenate(nested(x))), X))


@pytest.mark.parametrize("groups", [[[0, 1], [2, 3], [4, 5]], [[4, 0, 3], [1, 5, 2]]])
def test_groups_send_only_among_themselves(groups):
    x, options = np.arange(36 * len(groups[0]), dtype="f4").reshape(6, -1, 6), {"axis_index_groups": groups}
    each = lax.psum, lax.pmax, lax.all_gather, lax.psum_scatter, partial(lax.all_to_all, split_axis=0, concat_axis=0)
    f = lambda x: [collective(x[0], "i", **options)[None] for collective in each]
    mapped = fjax.shard_map(f, mesh=AbstractMesh((6,), ("i",)), in_specs=P("i"), out_specs=P("i"))
    found, own = on_grid(mapped, Grid(("i",), (6,), tuple(range(6))), x)
    assert {name for name, _, _ in sent(own)} == {"rank_send"}
    for group in groups:
        for place, position in enumerate(group):
            wanted = x[group].sum(0), x[group].max(0), x[group], x[group].sum(0)[place], x[group, place]
            close([y[position] for y in found], wanted)


@pytest.mark.parametrize("names", [BOTH, BOTH[::-1]])
def test_a_ring_over_two_axes_takes_a_send_along_each(names):
    x, ring = np.arange(12.0, dtype="f4"), [(n, (n + 1) % 6) for n in range(6)]
    shift = lambda y: lax.ppermute(y, names, ring)
    mapped = fjax.shard_map(shift, mesh=AbstractMesh((2, 3), BOTH), in_specs=P(names), out_specs=P(names))
    found, own = on_grid(mapped, Grid(BOTH, (2, 3), tuple(range(6))), x)
    close(found, [np.roll(x, 2)])
    assert [name for name, _, _ in sent(own)] == ["rank_send"] * 2


def test_scatters_and_exchanges_over_two_axes_count_them_as_one():
    f = lambda x, name: (lax.psum_scatter(x, name), lax.all_to_all(x, name, 0, 1))
    nested = fjax.vmap(fjax.vmap(partial(f, name=BOTH), axis_name="y"), axis_name="x")(X.reshape(2, 2, 4, 8))
    close([x.reshape(4, *x.shape[2:]) for x in nested], [X.sum(0), X.transpose(1, 2, 0)])


def test_the_messages_are_the_collectives_whose_results_are_used():
    def f(x):
        lax.pmax(x, "x")
        shifted = lax.ppermute(x, "y", [(0, 1), (1, 0)])
        rest = lax.psum_scatter(x, "x", tiled=True).sum() + lax.all_to_all(x, "y", 0, 0).sum()
        return lax.psum(shifted, BOTH) * rest + lax.all_gather(x, "x").sum(0)

    mapped = fjax.shard_map(f, mesh=SQUARE, in_specs=P(BOTH), out_specs=P(BOTH))
    _, own = on_grid(mapped, EACH, W, splits=[(BOTH, ())])
    wanted = [("rank_send", 4, 16), ("rank_scatter", 2, 16), ("rank_exchange", 2, 16)]
    assert sent(own) == [*wanted, ("rank_reduce", 4, 16), ("rank_gather", 2, 16)]


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_data_parallel_gradient_is_one_message(where):
    local = lambda w, x: jnp.mean(jnp.tanh(x @ w) ** 2)
    mean = lambda w, x: lax.pmean(local(w, x), BOTH)
    mapped = partial(fjax.shard_map, mesh=SQUARE, in_specs=(P(), P(BOTH)), out_specs=P())
    gradient = mapped(fjax.grad(mean)) if where == "inside" else fjax.grad(mapped(mean))
    found, own = on_grid(gradient, EACH, W, X, splits=[whole(2), (BOTH, (), ())])
    close(found, reference(fjax.grad(local), W, X))
    assert sent(own) == [("rank_reduce", 4, 64)]


@fjax.custom_vjp
def _summed(x):
    return lax.psum(x, "y")


_summed.defvjp(lambda x: (_summed(x), None), lambda _, g: (lax.pcast(g, "y", to="varying"),))


@pytest.mark.parametrize("total", [partial(lax.psum, axis_name="y"), _summed], ids=["psum", "custom"])
def test_a_tensor_parallel_layer_has_its_first_and_second_derivatives(total):
    layer = lambda x, a, b, total=lambda y: y: x + total(fjax.checkpoint(jnp.tanh)(x @ a) @ b)
    specs = P("x"), P(None, "y"), P("y")
    mapped = fjax.shard_map(partial(layer, total=total), mesh=SQUARE, in_specs=specs, out_specs=P("x"))

    def derivatives(f):
        first = fjax.grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 1, 2))
        return lambda *xs: (first(*xs), fjax.grad(lambda *ys: (first(*ys)[1] ** 2).sum(), 2)(*xs))

    close(on_grid(derivatives(mapped), EACH, X, W, W.T)[0], reference(derivatives(layer), X, W, W.T))


def test_each_rank_takes_only_its_own_branch_and_steps():
    seen = []

    def f(x):
        index = lax.axis_index("i")
        note = lambda: fjax.debug.callback(lambda i: seen.append(int(i)), lax.axis_index("i"))
        lax.cond(index % 2 == 1, note, lambda: None)
        return lax.fori_loop(0, index, lambda _, y: 2 * y, x)

    mapped = fjax.shard_map(f, mesh=LINE, in_specs=P("i"), out_specs=P("i"))
    found, own = on_grid(mapped, Grid(("i",), (4,), (0, 1, 2, 3)), X, splits=[(("i",), (), ())])
    close(found, X * np.float32([1, 2, 4, 8])[:, None, None])
    assert sorted(seen) == [1, 3] and not sent(own)
    assert {"cond", "while"} <= {x.primitive.name for x in all_equations(own)}


def test_the_other_axes_of_a_partly_manual_map_are_partitioned():
    f = lambda x, w: lax.pmean(jnp.tanh(x @ w), "x")
    mapped = fjax.shard_map(f, mesh=SQUARE, in_specs=(P("x"), P()), out_specs=P(), axis_names={"x"})
    found, own = on_grid(mapped, EACH, W, W, splits=[(("x",), ()), ((), ("y",))])
    close(found, np.tanh(W @ W).reshape(2, 4, 8).mean(0))
    assert sent(own) == [("rank_reduce", 2, 16)]


def test_maps_nest_and_are_mapped():
    body = lambda x: lax.cond(lax.axis_index("y") == 0, lambda: lax.psum(x, "x") * x, lambda: x - lax.pmean(x, "y"))
    inner = fjax.shard_map(body, in_specs=P(None, "y"), out_specs=P(None, "y"), axis_names={"y"})
    nested = fjax.shard_map(inner, mesh=SQUARE, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    flat = fjax.shard_map(body, mesh=SQUARE, in_specs=P("x", "y"), out_specs=P("x", "y"))
    with_gradient = lambda g: lambda x: (g(x), fjax.grad(energy(g))(x))
    wanted = reference(with_gradient(lambda xs: jnp.stack([flat(x) for x in xs])), X)
    close(on_grid(with_gradient(fjax.vmap(nested, axis_name="x")), EACH, X)[0], wanted)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: lax.all_gather(x, "i").sum(),
        lambda x: lax.cond(x.sum() > 0, lambda: 1.0, lambda: 2.0),
        lambda x: lax.while_loop(lambda n: n < x.sum(), lambda n: n + 1, 0),
        lambda x: lax.scan(lambda c, _: ((c[1], x.sum()), None), (0.0, 0.0), length=2)[0][0],
        lambda x: fjax.jit(lambda: lax.axis_index("i"))(),
    ],
)
def test_a_result_that_may_vary_must_name_the_axis(f):
    with pytest.raises(ArgumentError, match="may vary along the axis 'i'"):
        fjax.eval_shape(fjax.shard_map(f, mesh=LINE, in_specs=P("i"), out_specs=P()), X)


def test_outside_jit_python_may_branch_on_what_all_devices_share():
    f = fjax.shard_map(lambda x, n: x * 2 if n > 0 else x, mesh=LINE, in_specs=(P("i"), P()), out_specs=P("i"))
    assert_array_equal(f(X, jnp.ones(())), 2 * X)


def test_every_device_calls_back_even_with_what_all_share():
    seen = []
    f = lambda x: lax.scan(lambda *_: (fjax.debug.callback(seen.append, lax.psum(1.0, "i")), None), None, length=1)
    reference(fjax.shard_map(f, mesh=LINE, in_specs=P("i"), out_specs=P()), X)
    assert seen == [4] * 4


def varying(x):
    return "".join(sorted(fjax.typeof(x).mat.varying))


def test_a_type_says_what_varies():
    def f(x, w):
        assert list(map(varying, (x, w, jnp.ones(2), 1.0, lax.psum(x @ w, "y")))) == ["xy", "", "", "", "x"]
        fjax.grad(lambda y: 1.0 * (varying(y * lax.axis_index("y")) == "y" or pytest.fail()))(w)
        with pytest.raises(UnsupportedError, match="pcast"):
            varying(fjax.ShapeDtypeStruct((), "float32"))

    fjax.eval_shape(fjax.shard_map(f, mesh=SQUARE, in_specs=(P(BOTH), P()), out_specs=P()), X, W)


NESTINGS = {
    "jit": fjax.jit,
    "checkpoint": fjax.checkpoint,
    "vmap": lambda f: lambda x: fjax.vmap(lambda y: f(y + 0 * lax.axis_index("v")), axis_name="v")(x[None])[0],
    "closure": lambda f: lambda x: fjax.jit(lambda: f(x))(),
    "cond": lambda f: lambda x: lax.cond(True, f, f, x),
    "rows": lambda f: lambda x: lax.map(f, x[None])[0],
    "carry": lambda f: lambda x: lax.scan(lambda y, _: (x, f(y)), jnp.zeros(x.shape), length=2)[1][1],
}


@pytest.mark.parametrize("nesting", NESTINGS.values(), ids=NESTINGS)
def test_a_type_says_what_varies_in_an_inner_function(nesting):
    total = nesting(lambda y: lax.psum(y, tuple(varying(y))))
    mapped = fjax.shard_map(
        lambda *xs: tuple(map(total, xs)), mesh=SQUARE, in_specs=(P(BOTH), P("y"), P()), out_specs=P()
    )
    x = np.arange(4.0, dtype="float32")
    close(reference(mapped, x, x[2:], x[3:]), list(np.array([[6], [5], [3]])))


def test_a_type_says_what_varies_in_a_custom_rule():
    seen = set()
    scale, halve = fjax.custom_vjp(jnp.multiply), fjax.custom_jvp(lambda x: x / 2)
    halve.defjvps(lambda t, _, x: seen.add(("jvp", varying(x), varying(t))) or t / 2)

    def backward(saved, g):
        x, w = saved
        seen.add(tuple(map(varying, (x, w, g))))
        return g * w, lax.psum(g * x, tuple(set(varying(g)) - set(varying(w))))

    scale.defvjp(lambda x, w: (x * w, (x + 0, w + 0)), backward)
    mapped = fjax.shard_map(lambda x, w: halve(scale(x, w)), mesh=SQUARE, in_specs=(P(BOTH), P("y")), out_specs=P(BOTH))
    found = reference(fjax.grad(lambda w: mapped(jnp.arange(4.0), w).sum()), np.ones(2, "float32"))
    assert seen == {("jvp", "xy", "xy"), ("xy", "y", "xy")}
    close(found, np.array([1, 2]))


def test_the_axis_of_a_vmap_stays_split_along_an_axis_that_the_map_leaves_idle():
    product = fjax.shard_map(
        lambda x, w: lax.psum(x @ w, "y"), mesh=SQUARE, in_specs=(P(None, "y"), P("y")), out_specs=P()
    )
    batched, splits = fjax.vmap(product, (0, None), spmd_axis_name="x"), [(("x",), (), ("y",)), (("y",), ())]
    found, own = on_grid(batched, EACH, X, W, splits=splits)
    close(found, X @ W)
    assert sent(own) == [("rank_reduce", 2, X.size // 2)]
    gradient = lambda f: fjax.grad(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1))
    found, own = on_grid(gradient(batched), EACH, X, W, splits=splits)
    close(found, reference(gradient(jnp.matmul), X, W))
    assert {name for name, _, _ in sent(own)} == {"rank_reduce"}


@pytest.mark.parametrize("total", [lax.psum, partial(lax.psum_scatter, tiled=True)])
def test_a_sum_of_16_bit_floats_is_rounded_once_if_a_rank_has_several_blocks(total):
    x = np.repeat(np.array([6e4, 6e4, -6e4, -3e4], "float16"), 4)
    mapped = fjax.shard_map(lambda x: total(x, "i"), mesh=LINE, in_specs=P("i"), out_specs=P("i"))
    (found,), _ = on_grid(mapped, Grid(("i",), (2,), (0, 1)), x)
    assert found.dtype == x.dtype and (found == 3e4).all()


def test_checkify_keeps_the_collectives_of_a_custom_rule():
    shifted = fjax.custom_vjp(lambda x: x)
    shifted.defvjp(lambda x: (x, None), lambda _, g: (lax.ppermute(g, "i", [(i, (i + 1) % 4) for i in range(4)]),))
    f = lambda x: checkify.check(jnp.all(x < 9), "too large") or shifted(x)
    checked = checkify.checkify(fjax.shard_map(f, mesh=LINE, in_specs=P("i"), out_specs=P("i")))
    x = np.arange(4.0, dtype="float32")
    found, _ = on_grid(fjax.grad(lambda x: checked(x)[1] @ jnp.arange(4.0)), Grid(("i",), (4,), (0, 1, 2, 3)), x)
    close(found, np.roll(x, 1))


def compare_on_all_devices():
    """Eagerly and under `jit`, on the devices in two arrangements."""
    f = lambda x, w: ON_TWO_AXES["branch"](ON_TWO_AXES["ppermute"](x @ w)) * lax.psum_scatter(x, BOTH)
    nested = lambda x, w: fjax.vmap(fjax.vmap(partial(f, w=w), axis_name="y"), axis_name="x")(x.reshape(2, 2, 4, 8))
    gradient = lambda g: fjax.grad(lambda x, w: jnp.sin(g(x, w)).sum(), (0, 1))
    wanted = fjax.device_get(reference(gradient(nested), X, W))
    for order, transform in [([[0, 1], [2, 3]], fjax.jit), ([[0, 2], [3, 1]], lambda g: g)]:
        mesh = Mesh(np.array(fjax.devices())[np.array(order)], BOTH)
        mapped = fjax.shard_map(lambda x, w: f(x[0], w), mesh=mesh, in_specs=(P(BOTH), P()), out_specs=P(BOTH))
        found = transform(gradient(mapped))(fjax.device_put(X, fjax.NamedSharding(mesh, P(BOTH))), W)
        close(multihost_utils.process_allgather(found, tiled=True), wanted)


def work_in_a_job():
    fjax.config.update("jax_num_cpu_devices", 2)
    compare_on_all_devices()


@pytest.mark.slow
@pytest.mark.no_gpu
def test_two_processes_of_two_devices_run_their_own_blocks():
    succeeds(2, work_in_a_job)


@pytest.mark.slow
def test_four_gpus_run_their_own_blocks():
    with emulated_gpus(4) as machine, as_default():
        compare_on_all_devices()
        assert machine.counts["messages"]
