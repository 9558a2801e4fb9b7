"""Steps for what a GPU does with loops and with sums: one kernel for a loop, carries that alternate, fewer passes."""

from hunt.nesting import row_of
from hunt.steps import back, step, tame, wide


@step(rank=1, nests=True, weight=2)
def loop_of_rows(b, x, axis):
    """Each row makes a number of turns of its own, or all make the same."""
    inner, diverges = b.inner(row_of(x)), b.chance(0.6)

    def function(m, x, n):
        turn = lambda carry: (carry[0] - 1, inner(m, carry[1]))
        loop = lambda row, own: m.lax.while_loop(lambda c: c[0] > 0, turn, (own if diverges else n, row))[1]
        return m.vmap(loop)(x, (m.numpy.arange(x.shape[0], dtype="int32") + n) % 4)

    return function, b.argument((), "int32", 0, 3)


@step(rank=1, nests=True, weight=2)
def stencil_loop(b, x, axis):
    """No carry can be updated in place, and one may take the other's value. Turns of a lone one may fuse."""
    inner, turns, leaps = b.inner(x), b.pick([None, 1, 2, 3, 5]), b.chance(0.5)

    def function(m, x, n):
        shifted = lambda _, y: m.numpy.where(m.numpy.roll(y, 1, axis) == y, m.numpy.roll(y, -1, -1), y)
        x = m.lax.fori_loop(0, turns, shifted, x) if turns and leaps else x

        def turn(i, carry):
            new = m.numpy.where(m.numpy.roll(carry[0], 1, axis) == carry[1], carry[0], m.numpy.flip(carry[1]))
            return (carry[1], new) if leaps else (new, inner(m, carry[1]))

        first, second = m.lax.fori_loop(0, turns or n, turn, (x, m.numpy.roll(x, 1)))
        return m.numpy.where(first == x, second, first)

    return function, b.argument((), "int32", 0, 3)


@step("f", rank=1)
def moments(b, x, axis):
    """About a sum, and not a mean, so that they are whole. The signs keep that sum small."""
    is_square, is_short = b.chance(0.7), x.shape[axis] <= 129

    def function(m, x):
        y = m.numpy.sign(wide(x))
        distances = y - y.sum(axis, keepdims=True)
        return back(m, (-((2 * distances) ** 2) if is_square and is_short else distances * 3).sum(axis), x)

    return [function if x.shape[axis] <= 2000 else lambda m, x: x]


@step("if", rank=2)
def sum_over_pairs(b, x, axis):
    sides = b.pick([(1,), (0,), (0, 1)])

    def function(m, x):
        points = wide(x)[(slice(40), slice(3), *[0] * (x.ndim - 2))]
        between = points[None] - points[:, None]
        terms = between * tame(m, (between * between).sum(-1, keepdims=True, dtype=between.dtype))
        return back(m, sum(terms.sum(side, dtype=between.dtype) for side in sides), x)

    return [function]


@step("iuf", rank=2)
def one_in_each_row(b, x, axis):
    operation, mode = b.pick(["set", "add", "multiply", "max", "min"]), b.pick(["drop", "clip"])

    def function(m, x, places):
        change = lambda row, place: getattr(abs(row).at[place], operation)(row[-1], mode=mode)
        return tame(m, m.vmap(change)(x, m.numpy.resize(places, x.shape[:1])))

    return function, b.argument((5,), "int32", -9, 9)
