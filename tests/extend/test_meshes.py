"""Meshes, shardings and `shard_map`, on CPU devices."""

import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
from unmodified import assert_same, results_on

import fjax
import fjax.numpy as fnp
from fjax import NamedSharding, P, errors, lax
from fjax.compiler.config import changed, scope
from fjax.custom_batching import custom_vmap
from fjax.experimental.layout import Format, Layout
from fjax.extend.core import Primitive
from fjax.interpreters import ad, mlir
from fjax.sharding import Mesh, get_mesh

X = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture
def mesh():
    with changed(device_count=6):
        yield fjax.make_mesh((2, 3), ("x", "y"))


@pytest.mark.slow
def test_programs_on_four_devices_match_jax():
    names = ["parts_of_arrays", "explicit_types", "automatic_results", "collectives", "gradients_inside_and_outside"]
    names += ["descriptions", "arrays_made_under_a_mesh", "explicit_gradients_and_abstract_meshes"]
    names += ["explicit_types_in_bodies"]
    program = Path(__file__).with_name("programs") / "meshes.py"
    got, wanted = (results_on(library, program, names) for library in ("fjax", "jax"))
    for name in names:
        assert_same(got[name], wanted[name], rtol=1e-4, atol=1e-4)


def test_each_device_holds_its_block(mesh):
    x = fjax.device_put(X, NamedSharding(mesh, P("x", "y"))) + 1
    blocks = {each.device: each.data for each in x.addressable_shards}
    for (row, column), device in np.ndenumerate(mesh.devices):
        np.testing.assert_array_equal(blocks[device], X[2 * row : 2 * row + 2, 2 * column : 2 * column + 2] + 1)
        assert blocks[device].device == device


def test_a_warm_call_follows_the_sharding_of_each_argument_and_takes_donations(mesh):
    double = fjax.jit(lambda x: 2 * x, donate_argnums=0)
    for spec in 2 * [P("x", None), P(None, "y"), None]:
        x = fjax.device_put(X, spec and NamedSharding(mesh, spec))
        result = double(x)
        assert getattr(result.sharding, "spec", None) == spec
        assert x.is_deleted()
        np.testing.assert_array_equal(result, 2 * X)


def test_the_gradient_of_a_shared_value_is_that_of_the_whole_loss(mesh):
    gradient = fjax.grad(lambda w, x: lax.pmean(fnp.mean((x @ w) ** 2), "x"))
    mapped = fjax.shard_map(gradient, mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    np.testing.assert_allclose(mapped(fnp.ones(6), X), X.T @ X.sum(1) / 2, rtol=1e-6)


def test_set_mesh_lasts_until_it_is_replaced_or_its_block_ends_and_only_in_its_thread(mesh):
    other, elsewhere = fjax.make_mesh((1,), ("z",)), []
    with fjax.set_mesh(None):
        for _ in range(20):
            fjax.set_mesh(mesh)
        assert len(scope().chain()) < 5
        with fjax.set_mesh(other):
            assert get_mesh() == other
            (thread := threading.Thread(target=lambda: elsewhere.append(get_mesh()))).start()
            thread.join()
        assert get_mesh() == mesh
    assert get_mesh().empty
    assert elsewhere[0].empty


def test_shardings_can_be_pickled(mesh):
    for sharding in (NamedSharding(mesh, P(P.UNCONSTRAINED, "y")), NamedSharding(mesh.abstract_mesh, P(("x", "y")))):
        assert {pickle.loads(pickle.dumps(sharding))} == {sharding}


def test_a_picture_shows_the_devices_of_each_part(mesh, capsys):
    fjax.debug.visualize_array_sharding(fjax.device_put(X, NamedSharding(mesh, P(None, "y"))))
    assert capsys.readouterr().out.splitlines()[1] == "│ CPU 0,3 │ CPU 1,4 │ CPU 2,5 │"


MISTAKES = {
    "cannot be made of 6 devices": lambda mesh: fjax.make_mesh((7,), ("x",)),
    "cannot have the axis names": lambda mesh: Mesh(mesh.devices, ("x", "x")),
    "'z' of .* is not found": lambda mesh: NamedSharding(mesh, P("z")),
    "duplicate entries": lambda mesh: NamedSharding(mesh, P("x", "x")),
    "4 is not divisible by 3": lambda mesh: fjax.device_put(X, NamedSharding(mesh, P("y"))),
    "at least 2 axes": lambda mesh: fjax.device_put(X[0], NamedSharding(mesh, P("x", "y"))),
    "no current mesh": lambda mesh: lax.with_sharding_constraint(X, P("x")),
    "cannot give an array the Layout": lambda mesh: fjax.device_put(X, Format(Layout((1, 0)), fnp.ones(1).sharding)),
    "cannot leave a sum unreduced": lambda mesh: fjax.reshard(X, NamedSharding(mesh, P(unreduced={"x"}))),
    "got a part that is": lambda mesh: fjax.make_array_from_callback((4, 6), NamedSharding(mesh, P("x")), lambda _: X),
    "may vary along the axis 'x'": lambda mesh: fjax.shard_map(fnp.sin, mesh=mesh, in_specs=P("x"), out_specs=P())(X),
    "has no mesh": lambda mesh: fjax.shard_map(fnp.sin, in_specs=P(), out_specs=P())(X),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_explained(mesh, message):
    with pytest.raises(errors.FjaxError, match=message):
        MISTAKES[message](mesh)


def test_shard_map_calls_back_with_each_block(mesh):
    on_blocks = fjax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)

    @fjax.custom_jvp
    def running_sum(x):
        return fjax.pure_callback(lambda block: np.cumsum(block, axis=0), x, x)

    running_sum.defjvp(lambda xs, ts: (running_sum(*xs), fnp.cumsum(*ts, axis=0)))
    x = fjax.device_put(X, NamedSharding(mesh, P("x")))
    for found in fjax.jvp(fjax.jit(on_blocks(running_sum)), (x,), (x,)):
        np.testing.assert_array_equal(found, np.cumsum(X.reshape(2, 2, 6), axis=1).reshape(4, 6))


def test_shard_map_needs_no_batching_rule(mesh):
    flip, formula = Primitive("flip"), lambda x: x[::-1]
    flip.def_abstract_eval(lambda x: x)
    mlir.register_lowering(flip, mlir.lower_fun(formula, multiple_results=False))
    ad.deflinear(flip, lambda cotangent: [flip.bind(cotangent)])
    mapped = fjax.shard_map(flip.bind, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    x = fjax.device_put(X, NamedSharding(mesh, P("x")))
    value, pull_back = fjax.vjp(fjax.jit(mapped), x)
    np.testing.assert_array_equal([value, *pull_back(x)], 2 * [X[[1, 0, 3, 2]]])


def test_only_vmap_uses_the_rule_of_a_custom_vmap(mesh):
    double = custom_vmap(lambda x: 2 * x)
    double.def_vmap(lambda size, mapped, x: (x + 100, True))
    double = fjax.jit(double)
    mapped = fjax.shard_map(double, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    x = fjax.device_put(X, NamedSharding(mesh, P("x")))
    np.testing.assert_array_equal(mapped(x), 2 * X)
    np.testing.assert_array_equal(fjax.vmap(double, axis_name="x")(X.reshape(2, 2, 6)).reshape(4, 6), X + 100)
    np.testing.assert_array_equal(fjax.vmap(mapped)(x[None])[0], X + 100)


def test_pmap_needs_no_batching_rule_either(mesh):
    double = custom_vmap(lambda x: 2 * x)
    double.def_vmap(lambda size, mapped, x: (x + 100, True))
    found = fjax.pmap(lambda x: fjax.pure_callback(np.cumsum, x, double(x)))(X)
    np.testing.assert_array_equal(found, np.cumsum(2 * X, axis=1))
