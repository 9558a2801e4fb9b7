"""Splits that do not divide an axis, and primitives that move elements along a split one."""

import itertools

import numpy as np
import pytest
from partitioning import check, constrain, grid_of, random_grid, sent, split, traced
from simulated_meshes import simulated_ranks
from simulator import messages_of

import fjax
import fjax.numpy as jnp
from fjax import lax
from fjax.compiler.errors import ArgumentError
from fjax.compiler.ir import all_equations
from fjax.compiler.partition import Grid
from fjax.sharding import Mesh, NamedSharding, PartitionSpec

LINE = grid_of(x=4)


def numbers(*shape):
    return np.random.default_rng(shape).integers(1, 9, shape).astype(np.float32)


def run(function, *arguments, grid=LINE, tolerance=1e-5):
    """Each argument is followed by its split. Gives the rank's program."""
    arrays, splits = arguments[::2], list(map(split, arguments[1::2]))
    return check(traced(function, arrays), arrays, grid, splits, None, tolerance)[0]


def kinds(program):
    return [text.split()[0] for text in sent(program)]


def poisoned(x, text):
    """Its own values, which are not 0, and NaN in the padding."""
    x = constrain(x, text)
    return constrain(x * (x / x), text)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("rows", [1, 2, 5, 7])
def test_padding_reaches_no_result(rows):
    def function(x):
        x = poisoned(x, "x,")
        at, table = x[:, 0].astype(int) % 3, jnp.ones((3, 3))
        reduced = [each(-x, axis=0) for each in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.var, jnp.sort)]
        scattered = [table.at[at].add(x), table.at[at].max(x), table.at[at].min(-x), table.at[at].set(x)]
        image = x.reshape(rows, 1, 3)
        kernel = fjax.grad(lambda w: (lax.conv(image, w, (1,), "SAME") ** 2).sum())(jnp.ones((2, 1, 2)))
        ends = x[jnp.array([-1, 0, 99])], x.ravel().reshape(3, -1), lax.cumsum(x, reverse=True)
        return reduced, scattered, kernel, ends, x.T @ x, (x > 0).all()

    run(function, numbers(rows, 3), ",")


def test_sums_of_8_bit_floats_are_rounded_once_and_need_no_zero():
    def sums(x):
        x = constrain(x, "x")
        return jnp.dot(x, x, preferred_element_type=jnp.float32), lax.cumsum(x)

    for dtype in (jnp.float8_e8m0fnu, jnp.float8_e4m3fn):
        run(sums, numbers(23).astype(dtype), "", tolerance=0)


def test_arithmetic_on_elements_of_several_ranks_keeps_its_order():
    def function(x, at):
        return (x[0] - x[-1]) + x[1], (x[at] - x[at + 7]) + x[at + 1], 1 / -x[4]

    run(function, np.float32([1e8, 1, 0, 0, 0, 0, 0, 1e8]), "x", np.int32([0]), "", tolerance=0)


def test_terms_that_cancel_are_summed_before_they_grow():
    run(lambda x: (x.sum() * 4, (-x).sum() / 0.25), np.float32([1e38, -1e38, 0, 0]), "x", tolerance=0)


def test_complex_extremes_whose_real_parts_are_infinite():
    def function(x):
        low, high = (constrain(lax.complex(jnp.full(7, end), y), "x") for end, y in ((-np.inf, -x), (np.inf, x)))
        return lax.cummax(low).imag, low.max().imag, lax.cummin(high).imag, high.min().imag

    run(function, numbers(7), "", tolerance=0)


def test_positions_that_a_reshape_mixes_are_ordinary_indices():
    run(lambda x: x[lax.broadcasted_iota(int, (2, 6, 3), 1).reshape(6, 3, 2)], numbers(6), "x", grid=grid_of(x=2))


def test_any_uneven_split_becomes_any_other():
    grid, texts = Grid(("x", "y"), (2, 3), (2, 0, 5, 3, 1, 4)), ["x,", "xy,", "yx,", ",xy", "x,y", "y,x"]
    for old, new in itertools.product(texts, texts):
        run(lambda x: constrain(poisoned(x, old), new), numbers(7, 5), ",", grid=grid)  # noqa: B023


def test_a_rank_computes_only_its_share_of_an_uneven_batch():
    def loss(w, padded, key):
        x = constrain(padded[:25], "x,,")
        hidden = jnp.log(x.reshape(-1, 3) @ w).reshape(25, 2, 2)
        return (hidden * fjax.random.bernoulli(key, 0.5, hidden.shape)).mean()

    own = run(fjax.grad(loss), numbers(3, 2), ",", numbers(28, 2, 3), "x,,", fjax.random.PRNGKey(0), "")
    assert "gather" not in kinds(own)
    assert max(var.type.size for x in all_equations(own) for var in x.outputs) < 25 * 2 * 3 / 2


def test_callbacks_and_checks_see_no_padding():
    seen = []

    def function(x):
        fjax.debug.callback(lambda y: seen.append(np.array(y)), x := poisoned(x, "x"))
        return 8 // x.astype(int)

    with fjax.checked():
        run(function, numbers(5), "")
    np.testing.assert_array_equal(seen, [numbers(5)] * 2)  # Whole, and then partitioned.


def test_only_a_value_inside_a_program_may_be_uneven(request):
    fjax.config.update("jax_num_cpu_devices", 4)
    request.addfinalizer(lambda: fjax.config.update("jax_num_cpu_devices", -1))
    with simulated_ranks():
        rows = NamedSharding(Mesh(np.array(fjax.devices("cpu")), ("x",)), PartitionSpec("x"))
        result = fjax.jit(lambda x: lax.with_sharding_constraint(x, rows) * 2)(x := numbers(7))
        assert result.sharding.is_fully_replicated and (np.asarray(result) == 2 * x).all()
        for refused in (
            fjax.jit(jnp.sin, in_shardings=rows),
            fjax.jit(jnp.sin, out_shardings=rows),
            lambda x: fjax.device_put(x, rows),
            lambda x: lax.with_sharding_constraint(x, rows),
        ):
            with pytest.raises(ArgumentError, match="7 is not divisible by 4"):
                refused(x)


def pooled(x, initial=-jnp.inf, operation=lax.max):
    return lax.reduce_window(x, initial, operation, (3, 1), (2, 1), "SAME")


ALONG = {
    "gated": lambda x: jnp.multiply(*jnp.split(x, 2)),
    "qkv": lambda x: sum(part * n for n, part in enumerate(jnp.split(x, 3))),
    "roll": lambda x: jnp.roll(x, 1, 0) * jnp.roll(x, -5, 0),
    "next token": lambda x: x[1:] * x[:-1],
    "stencil": lambda x: x.at[1:-1].set(x[2:] - 2 * x[1:-1] + x[:-2]),
    "padded": lambda x: jnp.diff(jnp.pad(x, ((1, 1), (0, 0)), constant_values=3), 2, 0),
    "rotary": lambda x: jnp.concatenate([-x[24:], x[:24]]) * x[::-1],
    "strided": lambda x: x[::2] * x[1::2],
    "last": lambda x: x[-1],
    "max pool": pooled,
    "sum pool": lambda x: pooled(x, 0.0, lax.add),
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "top_k": lambda x: lax.top_k(x.T, 2)[0] + jnp.argmax(x, 0)[:, None],
}


@pytest.mark.parametrize("name", ALONG)
def test_work_along_a_split_axis_gathers_no_piece(name):
    own = run(fjax.value_and_grad(lambda x: (ALONG[name](x) ** 2).sum()), numbers(48, 2), "x,")
    assert all(type.size <= 4 for message, type in messages_of(own) if message.name != "rank_send"), sent(own)


def test_a_shift_sends_only_the_edge():
    assert sent(run(lambda x: (x[1:] * x[:-1]).sum(), numbers(48), "x")) == ["send f32[1]", "reduce f32[]"]
    assert not sent(run(lambda x, table: x + table[3:11], numbers(8), "x", numbers(20), ""))


def random_move(rng):
    n = lambda low, high: int(rng.integers(low, high))
    axis, start, step, widths = n(0, 2), n(0, 4), n(1, 4), [(n(-1, 6), n(0, 6), n(0, 3)) for _ in "ab"]
    window = (n(1, 5), n(1, 3)), (n(1, 5), n(1, 3)), [(n(0, 3), 3), (n(0, 2), 3)], (1, 1), (n(1, 3), 1)
    return [
        lambda x: x[start::step, : start + 1],
        lambda x: x[-start - 1 :, ::-step],
        lambda x: lax.pad(x, 2.0, widths),
        lambda x: jnp.concatenate([x, jnp.take(x, np.arange(step), axis, mode="clip"), -x], axis),
        lambda x: jnp.roll(x, (start, -step), (0, 1)),
        lambda x: lax.reduce_window(x, 0.0, lax.add, *window),
        lambda x: [lax.cumsum, lax.cummax, lax.cummin][step - 1](x, axis, reverse=start < 2),
        lambda x: jnp.add(*lax.top_k(x, min(step, x.shape[axis]), axis=axis)),
        lambda x: x.reshape(-1).reshape(x.shape[::-1]),
        lambda x: x.at[start : -step or None, 1:].set(x[start : -step or None, :-1]),
        lambda x: x.at[:, start::step].add(x[:, start::step]),
        lambda x: x.at[1:, start].mul(x[:-1, 0]),
    ][n(0, 12)]


@pytest.mark.one_in(20)
@pytest.mark.parametrize("seed", range(40))
def test_random_moves(seed):
    rng = np.random.default_rng(seed)
    for _ in range(5):
        grid, move, x = random_grid(rng), random_move(rng), numbers(*rng.choice([4, 5, 9, 12, 16, 37], 2).tolist())
        names = "".join(rng.permutation(grid.names))
        before, after = (f"{names[:at]},{names[at:]}" for at in rng.integers(0, len(names) + 1, 2))

        def function(x):
            y, pull_back = fjax.vjp(lambda x: constrain(move(x), after), poisoned(x, before))  # noqa: B023
            return y, pull_back(y)

        run(function, x, ",", grid=grid)
