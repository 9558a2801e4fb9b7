"""Steps that hold other steps or a transform: loops, branches, maps, derivatives, and messages between ranks."""

import math

import numpy as np

import fjax
from fjax.compiler.partition.shard_map import ShardMap
from fjax.compiler.primitives import ranks
from fjax.compiler.tracing import trace_program
from hunt.steps import back, step, tame, wide


def row_of(x):
    return np.zeros(x.shape[1:], x.dtype)


@step(rank=1, nests=True, weight=2)
def scan(b, x, axis):
    inner, reverse = b.inner(row_of(x)), b.chance(0.5)

    def function(m, xs):
        body = lambda carry, x: ((inner(m, m.numpy.where(carry[1] == x, carry[0], x)), carry[0]), carry[1])
        return m.lax.scan(body, (xs[0], xs[-1]), xs, reverse=reverse)[1]

    return [function]


@step(nests=True)
def loop(b, x, axis):
    inner = b.inner(x)
    step = lambda m: lambda carry: (carry[0] - 1, inner(m, carry[1]))
    return lambda m, x, n: m.lax.while_loop(lambda c: c[0] > 0, step(m), (n, x))[1], b.argument((), "int32", 0, 3)


@step(nests=True)
def branch(b, x, axis):
    branches = [lambda m, y: y, b.inner(x), b.inner(x)]
    choose = lambda m, x, i: m.lax.switch(i, [lambda y, f=f: f(m, y) for f in branches], x)
    return choose, b.argument((), "int32", -1, 3)


@step(rank=1, nests=True, weight=2)
def mapped(b, x, axis):
    inner = b.inner(row_of(np.zeros((1, *x.shape[:axis], *x.shape[axis + 1 :]), x.dtype)))

    def function(m, x):
        if m is not fjax or not isinstance(size := x.shape[axis], int) or size % 2 == 0:
            return m.vmap(lambda row: inner(m, row), axis, axis)(x)
        rows = m.numpy.moveaxis(x, axis, 0)  # As `pmap` would, with that many devices.
        block, captured = trace_program(lambda row: [inner(m, row)], [rows.type.with_shape(rows.shape[1:])], "a map")
        on_devices = ShardMap(block, (("rows", size),), (*[()] * len(captured), ("rows",)), (("rows",),), layout="all")
        return m.numpy.moveaxis(on_devices.bind(*captured, rows)[0], 0, axis)

    return [function]


@step(nests=True)
def called(b, x, axis):
    inner, name = b.inner(x), b.pick(["jit", "checkpoint"])
    return [lambda m, x: getattr(m, name)(lambda y: inner(m, y))(x)]


@step("f", weight=3)
def derivative(b, x, axis):
    """Of a polynomial, through what hides it from, or shows it to, differentiation."""
    choice = b.between(0, 4)

    def function(m, x):
        custom = m.custom_vjp(lambda y: y * y)
        custom.defvjp(lambda y: (y * y, y), lambda y, g: (g * (y + 1),))
        named = lambda y: m.ad_checkpoint.checkpoint_name(y * m.numpy.flip(y), "product") * y
        saturated = lambda y: m.lax.logistic(y * 0 + y - m.lax.stop_gradient(y)) * 4 * y
        rolled = lambda y: m.lax.fori_loop(0, 2, lambda _, z: z * 2 + y * y, y)
        inner = [custom, m.checkpoint(named), saturated, rolled, m.grad(lambda y: (y**3).sum())][choice]
        return back(m, m.grad(lambda y: inner(y).sum())(wide(x)), x)

    return [function]


@step("if", rank=2, weight=2)
def collective(b, x, axis):
    n = x.shape[0]
    options = [
        lambda lax, y: lax.psum(y, "i") + lax.axis_index("i") % 3,
        lambda lax, y: lax.pmax(y, "i") - y,
        lambda lax, y: lax.all_gather(y, "i")[-1] - y,
        lambda lax, y: lax.ppermute(y, "i", [(i, (i + 1) % n) for i in range(n)]),
        lambda lax, y: lax.psum_scatter(lax.broadcast(y, [n]), "i"),
        lambda lax, y: lax.all_to_all(lax.broadcast(y, [n]), "i", 0, 0)[0],
    ]
    f = b.pick(options[: 6 if n * math.prod(x.shape) < 100_000 else 2])
    return [lambda m, x: back(m, m.vmap(lambda y: f(m.lax, y), axis_name="i")(wide(x)), x)]


@step("f", nests=True, weight=3)
def pulled_back(b, x, axis):
    """The transposes of one or two linear steps, now and then under `vmap` or inside a loop."""
    inner, choice = b.inner(np.zeros(x.shape, "float32"), is_linear=True), b.between(0, 4)

    def function(m, x):
        y = x.astype("float32")
        pull = lambda z: tame(m, m.vjp(lambda u: inner(m, u), y)[1](z)[0])
        options = [
            lambda: m.vmap(pull)(m.numpy.stack([y, 1 - y])).sum(0),
            lambda: m.grad(lambda z: (m.lax.scan(lambda c, _: (c + z, inner(m, c)), z, length=2)[1] * y).sum())(y),
            lambda: m.jvp(pull, [y], [y + 1])[1],
        ]
        return back(m, options[choice]() if choice < len(options) else pull(y), x)

    return [function]


@step("f")
def solved(b, x, axis):
    solve = lambda m, y: m.lax.custom_linear_solve(lambda z: z / 2, y, lambda _, z: z * 2, symmetric=True)
    return [lambda m, x: back(m, m.jvp(lambda y: solve(m, y * y), [wide(x)], [wide(x)])[1], x)]


@step("iuf", weight=0)
def message(b, x, axis):
    """All ranks of the job, which may be one process, hold the same values. JAX gets what that must lead to."""
    from fjax.backends.cluster.mpi import count

    ring = tuple((rank, (rank + 1) % count) for rank in range(count))
    send = b.pick(
        [
            lambda x: ranks.reduce("add", wide(x), count) - (count - 1) * wide(x),
            lambda x: ranks.reduce("min", x, count),
            lambda x: ranks.RankGather(count)(x)[-1],
            lambda x: ranks.RankExchange(count)(fjax.lax.broadcast(x, [count]))[0],
            lambda x: ranks.RankSend(count, ring)(x),
            lambda x: x + (ranks.RankIndex(count)() // count).astype(x.dtype),
            lambda x: (ranks.RankAgree(count, "the hunt", 0, 0).bind(), x)[1],
        ]
    )
    return [lambda m, x: send(x).astype(x.dtype) if m is fjax else x]
