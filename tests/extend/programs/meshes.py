"""Shardings and `shard_map` on four CPU devices, for `test_meshes.py` to run on JAX and on fjax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding

jax.config.update("jax_num_cpu_devices", 4)

EXPLICIT = jax.make_mesh((2, 2), ("x", "y"))
AUTO = Mesh(mesh_utils.create_device_mesh((2, 2)), ("x", "y"))
X = np.sin(np.arange(32, dtype=np.float32)).reshape(8, 4)
W = np.cos(np.arange(16, dtype=np.float32)).reshape(4, 4)


def _text(*values):
    """As the keys of a dictionary, which are compared and shown."""
    return {f"{position}: {value}": 0 for position, value in enumerate(values)}


def _parts(x):
    return {f"{each.device.id} {each.index} {each.replica_id}": each.data for each in x.addressable_shards}


def parts_of_arrays():
    specs = [P(), P("x"), P(None, "y"), P("y", "x"), P(("x", "y")), P(("y", "x"), None)]
    shardings = [NamedSharding(mesh, spec) for mesh in (AUTO, Mesh(AUTO.devices.T[::-1], ("x", "y"))) for spec in specs]
    arrays = [jax.device_put(X, each) for each in shardings]
    parts = lambda x: [each.data for each in x.addressable_shards]
    rebuilt = [jax.make_array_from_single_device_arrays(x.shape, x.sharding, parts(x)[::-1]) for x in arrays]
    made = [jax.make_array_from_callback(X.shape, each, X.__getitem__) for each in shardings]
    local = jax.make_array_from_process_local_data(shardings[1], {"x": X})
    alike = np.array([[one.is_equivalent_to(other, 2) for one in shardings] for other in shardings])
    facts = _text(*((x.sharding, x.is_fully_replicated, x.committed, len(x.devices())) for x in [*made, local["x"]]))
    return list(map(_parts, arrays)), rebuilt, made, alike, facts


def explicit_types():
    seen = []

    def layer(w, x):
        hidden = jnp.tanh(x @ w)
        seen.extend(jax.typeof(each).sharding.spec for each in (w, hidden, hidden.T, hidden.sum(1)))
        return hidden, hidden.reshape(8, 4, 1)

    with jax.set_mesh(EXPLICIT):
        x, w = jax.device_put((X, W), (P("x"), P(None, "y")))
        results = [
            *layer(w, x),
            *jax.jit(layer)(w, x),
            *jax.jit(layer)(jax.reshard(w, P()), x),
            jax.vmap(lambda row: row * 2)(x),
            jnp.zeros_like(x),
            jnp.ones((4, 2), out_sharding=P("y")),
            jax.random.normal(jax.random.key(0), (4, 2), out_sharding=P(None, "x")),
            jnp.einsum("ij,ik->jk", x, x, out_sharding=P("y")),
            jax.sharding.auto_axes(jnp.sort, out_sharding=P(None, "x"))(x),
        ]
        shapes = jax.eval_shape(lambda w, x: layer(w, x), w, x)
        meshes = jax.sharding.get_mesh(), jax.sharding.get_abstract_mesh()
    types = [jax.typeof(each).sharding.spec for each in (*results, *shapes)]
    return results, _text(*seen, *types, *meshes, jax.sharding.get_abstract_mesh())


def explicit_gradients_and_abstract_meshes():
    on = lambda x, *spec: jax.device_put(x, NamedSharding(EXPLICIT, P(*spec)))
    loss = lambda w, b, unused, x: jnp.sum(jnp.sin(jnp.dot(x, w, out_sharding=P("x", "y")) + b))
    gradient, arguments = jax.grad(loss, (0, 1, 2)), (on(W, "x"), on(W[0]), on(W, "y"), on(X, "x"))
    with jax.set_mesh(EXPLICIT):
        results = [*gradient(*arguments), *jax.jit(gradient)(*arguments)]
        results.append(jax.jit(jax.vmap(lambda row: jax.reshard(row, P("y"))))(on(X, "x")))
    results += jax.jit(lambda x: (jnp.zeros_like(x), x + 1))(on(X, "y"))
    auto = lambda *spec: NamedSharding(AUTO.abstract_mesh, P(*spec))
    x = jax.device_put(X, NamedSharding(AUTO, P("x")))
    constrained = [
        lambda x: lax.with_sharding_constraint(x + 1, auto(None, "y")),
        lambda x: lax.with_sharding_constraint(x + 1, auto(P.UNCONSTRAINED, "y")),
        jax.vmap(lambda row: lax.with_sharding_constraint(row + 1, NamedSharding(AUTO, P("y")))),
    ]
    return list(map(_parts, [*results, *(jax.jit(f)(x) for f in constrained)]))


def explicit_types_in_bodies():
    """`shard_map` takes its `in_specs` from them, so they decide values."""
    centred = lambda x: jax.shard_map(lambda z: z - z.mean(0), out_specs=P("x"))(x)
    custom = jax.custom_jvp(centred)
    custom.defjvp(lambda xs, ts: (custom(*xs), centred(*ts)))
    reverse = jax.custom_vjp(centred)
    reverse.defvjp(lambda x: (centred(x), x), lambda x, g: (centred(g) + centred(x),))
    bodies = [
        lambda x: lax.scan(lambda carry, row: (centred(carry), centred(row)), x, jnp.stack([x, 2 * x])),
        lambda x: lax.while_loop(lambda pair: pair[0] < 1, lambda pair: (pair[0] + 1, centred(pair[1])), (0, x)),
        lambda x: lax.fori_loop(0, 2, lambda _, y: centred(y * y), x),
        lambda x: lax.cond(x.sum() > 0, centred, centred, x),
        jax.checkpoint(centred),
        custom,
        jax.grad(jax.jit(lambda x: jnp.sum(custom(x) ** 3) + jnp.sum(reverse(x)))),
    ]
    with jax.set_mesh(EXPLICIT):
        return jax.jit(lambda x: [f(x) for f in bodies])(jax.device_put(X, P("x")))


def automatic_results():
    rows, columns = NamedSharding(AUTO, P("x")), NamedSharding(AUTO, P(None, "y"))
    x, w = jax.device_put(X, rows), jax.device_put(W, columns)
    step = jax.jit(lambda w, x: w - jax.grad(lambda w: jnp.sum(jnp.sin(x @ w)))(w))
    scaled = jax.jit(lambda n, x: x * n, static_argnums=0, in_shardings=rows, out_shardings=columns)
    compiled = jax.jit(jnp.sin).lower(x).compile()
    with AUTO:
        legacy = jax.jit(lambda x: lax.with_sharding_constraint(x + 1, P("y")))(X)
    stacked = jax.vmap(lambda x: lax.with_sharding_constraint(x, NamedSharding(AUTO, P("y"))), spmd_axis_name="x")(X)
    results = [x + 1, x @ w, x.sum(), step(step(w, x), x), scaled(2, X), compiled(x), legacy, stacked]
    return list(map(_parts, results)), _text(compiled.output_shardings, scaled.eval_shape(2, X).sharding)


def arrays_made_under_a_mesh():
    before, found = jnp.ones((4, 4)), []
    for mesh in (AUTO, EXPLICIT):
        with jax.set_mesh(mesh):
            made = [jnp.ones((4, 4)), jnp.arange(4), jax.random.normal(jax.random.key(0), (4,)), before + 1]
            made += [jax.shard_map(jnp.sin, in_specs=P(None), out_specs=P(None))(before), jax.device_put(X)]
            split = [jax.device_put(X, spec) for spec in (P(None, "x"), P(("x", "y")))]
        found += [*((x.sharding, x.committed) for x in made), *(repr(jax.typeof(x)) for x in split)]
    return made, _text(*found, (before + 1).sharding)


def collectives():
    def body(block):
        sent = lax.ppermute(block, "x", [(0, 1)])
        gathered = lax.all_gather(block, "y", axis=1, tiled=True)
        return sent + lax.axis_index(("x", "y")), lax.psum(block, "x"), gathered, lax.pmax(block, ("x", "y"))

    specs = (P(("y", "x")), P(None, "y"), P("x", "y"), P())
    results = jax.jit(jax.shard_map(body, mesh=AUTO, in_specs=P("x", "y"), out_specs=specs))(X)
    with jax.set_mesh(EXPLICIT):
        x = jax.device_put(X, P("x", "y"))
        inner = jax.shard_map(lambda z: z - lax.pmean(z, "y"), out_specs=P(None, "y"), axis_names={"y"})
        nested = jax.jit(jax.shard_map(inner, out_specs=P("x"), axis_names={"x"}))(x)
        centred = jax.jit(jax.smap(lambda z: z - z.mean(0), out_axes=0, axis_name="x"))(x)
    return list(map(_parts, (*results, nested, centred)))


@jax.custom_vjp
def _product(w, x):
    return x @ w


_product.defvjp(lambda w, x: (x @ w, (w, x)), lambda saved, g: (lax.psum(saved[1].T @ g, "x"), g @ saved[0].T))


def _gradients(w, x):
    local = lambda w, x: jnp.sum(jnp.sin(x @ w))
    mean = lambda w: lax.pmean(local(w, x), "x")
    return [
        jax.grad(local)(w, x),
        jax.grad(mean)(w),
        lax.psum(jax.grad(mean)(w), "x"),
        jax.grad(lambda w: mean(w) * jnp.sum(w**2))(w),
        jax.grad(lambda w: jnp.sum(jax.grad(mean)(w) ** 2))(w),
        jax.grad(local)(lax.pcast(w, "x", to="varying"), x),
        jax.grad(local)(jnp.zeros_like(x), x),
        jax.grad(lambda w: lax.psum(jnp.sum(jnp.sin(_product(w, x))), "x"))(w),
        jax.grad(lambda x: jnp.sum(lax.all_gather(x, "x") ** 3))(x),
        lax.scan(lambda w, row: (w - jax.jit(jax.grad(local))(w, row), None), w, x)[0],
    ]


def gradients_inside_and_outside():
    mapped = partial(jax.shard_map, mesh=AUTO, in_specs=(P(), P("x")), out_specs=P("x"))
    inside = jax.jit(mapped(_gradients))(W, X)
    unchecked = jax.jit(mapped(jax.grad(lambda w, x: lax.pmean(jnp.sum(jnp.sin(x @ w)), "x")), check_vma=False))(W, X)
    bodies = [_product, lambda w, x: jax.grad(lambda w: lax.psum(jnp.sum(jnp.sin(x @ w)), "x"))(w)]
    total = lambda w, x: sum(jnp.sum(jnp.cos(jax.jit(mapped(body))(w, x))) for body in bodies)
    return inside, unchecked, jax.jit(jax.grad(total, (0, 1)))(W, X)


def descriptions():
    mixed = jax.make_mesh((1, 4), ("a", "b"), (AxisType.Auto, AxisType.Explicit))
    x = jax.device_put(X, NamedSharding(mixed, P("a", "b")))
    like = jax.ShapeDtypeStruct.like(x)
    return _text(
        *(mixed, repr(mixed), mixed.shape, mixed.device_ids, mixed.auto_axes),
        *(jax.typeof(x).sharding, jax.typeof(X).sharding, like.shape, like.sharding.spec, x.format),
        *(P("a", ["b"], ()), P(P.UNCONSTRAINED), P("a") + P(None), P("a") == P("a", None), x.sharding.replicated_axes),
        jax.device_put(X, x.sharding.with_memory_kind("pinned_host")).sharding,
        [each.kind for each in jax.devices()[0].addressable_memories()],
    )
