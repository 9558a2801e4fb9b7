"""A partitioned program gives each rank its pieces of the right results, and sends no more than it must."""

import itertools
import zlib
from functools import partial

import numpy as np
import pytest
from partitioning import check, check_at_random, constrain, grid_of, partitioned, sent, split, traced
from primitive_cases import CASES
from simulator import messages_of, simulate

import fjax
import fjax.numpy as jnp
from fjax import lax
from fjax.compiler.errors import ShapeError
from fjax.compiler.ir import all_equations
from fjax.compiler.partition import Grid, loops, writing
from fjax.compiler.passes import optimize
from fjax.compiler.primitives.contractions import Convolve
from fjax.compiler.primitives.indexing import Gather, Scatter

GRID = Grid(("x", "y"), (2, 2), (2, 0, 3, 1))
LINE = grid_of(x=4)


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def ids(count, *shape):
    """Some lie outside."""
    return np.random.default_rng(count).integers(-count - 2, count + 2, shape).astype(np.int32)


def run(function, *arguments, grid=LINE, to=None, tolerance=1e-5):
    """Each argument is followed by its split. Gives the rank's program, and the first result's split."""
    arrays, splits = arguments[::2], list(map(split, arguments[1::2]))
    outputs = None if to is None else [split(to)]
    own, found = check(traced(function, arrays), arrays, grid, splits, outputs, tolerance)
    return own, ",".join(map("".join, found[0]))


def messages(*arguments, **options):
    own, found = run(*arguments, **options)
    return sent(own), found


@pytest.mark.one_in(8)
@pytest.mark.parametrize("name", CASES)
def test_every_primitive_under_random_splits(name):
    function, *draws = CASES[name](12)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    arguments = [draw(rng) for draw in draws]
    program = traced(lambda *xs: function(fjax, *xs), arguments)
    for _ in range(2):
        check_at_random(rng, program, arguments)


SPLITS = [",", "x,", ",x", "y,", "xy,", "yx,", ",xy", "x,y", "y,x"]


def test_any_split_becomes_any_other():
    for old, new in itertools.product(SPLITS, SPLITS):
        assert len(messages(lambda x: x, numbers(4, 8), old, grid=GRID, to=new)[0]) <= 2


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("x,", "xy,", []),
        ("xy,", "x,", ["gather f32[1,8]"]),
        ("xy,", ",xy", ["exchange f32[4,1,2]"]),
        ("x,y", "y,x", ["send f32[2,4]"]),
        ("x,", ",y", ["gather f32[2,4]"]),
    ],
)
def test_resharding_takes_the_cheapest_message(old, new, expected):
    assert messages(lambda x: x, numbers(4, 8), old, grid=GRID, to=new)[0] == expected


def test_a_split_that_does_not_divide_is_refused():
    with pytest.raises(ShapeError, match=r"f32\[6\] cannot be split"):
        partitioned(traced(lambda x: x, [numbers(6)]), LINE, [split("x")])


def test_products():
    a, b = numbers(8, 12), numbers(12, 4)
    assert messages(jnp.matmul, a, "x,", b, ",y", grid=GRID) == ([], "x,y")
    assert messages(jnp.matmul, a, ",x", b, ",") == (["reduce f32[8,4]"], ",")
    assert messages(jnp.matmul, a, ",x", b, "x,", to="x,") == (["scatter f32[4,2,4]"], "x,")
    assert messages(jnp.matmul, a, "x,", b, "x,") == (["gather f32[3,4]"], "x,")
    assert messages(lambda a, b: ((a @ b).T - (2 * a @ b).T / 2).sum(1), a, ",x", b, "x,") == (["reduce f32[4]"], "")


def test_the_batch_stays_split_when_the_weights_are_on_the_left():
    layers = lambda w, v, x: fjax.vmap(lambda row: v @ jnp.tanh(w @ row))(x)
    found = messages(layers, numbers(32, 16), "x,", numbers(8, 32), "x,", numbers(4, 16), "x,")
    assert found == (["gather f32[8,16]", "gather f32[2,32]"], "x,")


def test_weights_that_are_split_by_columns_stay_where_they_are():
    found = messages(
        lambda x, w, v: jnp.tanh(x @ w) @ v, numbers(2, 8), ",", numbers(8, 12), ",x", numbers(12, 4), ",x"
    )
    assert found == (["gather f32[2,3]"], ",x")


def test_tokens_travel_to_their_experts_in_both_directions():
    def loss(experts, x, routes):
        tokens = constrain(jnp.einsum("bsec,bsm->ebcm", routes, x), "x,,,")
        results = constrain(jnp.einsum("ebcm,emn->ebcn", tokens, experts), "x,,,")
        return (jnp.einsum("bsec,ebcn->bsn", routes, results) ** 2).sum()

    arguments = numbers(4, 6, 6), "x,,", numbers(8, 5, 6), "x,,", numbers(8, 5, 4, 2), "x,,,"
    found, result = messages(fjax.grad(loss, (0, 1)), *arguments)
    assert [text.split()[0] for text in found] == ["exchange"] * 4 and result == "x,,"


def test_the_gradient_of_a_weight_that_is_constrained_to_be_whole_is_scattered():
    step = lambda w, x: w - fjax.grad(lambda w: jnp.tanh(x @ constrain(w, ",")).sum())(w)
    found, result = messages(step, numbers(8, 3), "x,", numbers(12, 8), "x,")
    assert found == ["gather f32[2,3]", "scatter f32[4,2,3]"] and result == "x,"


def test_a_narrow_sum_is_rounded_once():
    x = np.tile(np.array([256, 1], jnp.bfloat16), 4)  # Each rank's own sum would round down.
    x[-2:] = 3
    run(
        lambda x: (x.sum(), x @ jnp.ones_like(x), jnp.zeros(1, x.dtype).at[jnp.zeros(8, int)].add(x)),
        x,
        "x",
        tolerance=0,
    )


def test_reductions_send_only_their_results():
    x = numbers(8, 3)
    x[5, 1] = np.nan
    for function in (jnp.sum, jnp.max, jnp.min, jnp.prod, jnp.argmax, jnp.any, jnp.var):
        own, _ = run(partial(function, axis=0), x, "x,")
        assert {type.size for _, type in messages_of(own)} == {3}


@pytest.mark.parametrize(
    ("shape", "text", "new", "expected"),
    [
        ((8, 6), "x,", (48,), "x"),
        ((6, 8), ",x", (2, 3, 4, 2), ",,x,"),
        ((8, 3), "x,", (12, 2), "x,"),
        ((1, 8, 1), ",x,", (8,), "x"),
    ],
)
def test_reshapes_send_nothing(shape, text, new, expected):
    assert messages(lambda x: x.reshape(new), numbers(*shape), text) == ([], expected)


def test_a_reshape_shares_an_axis_of_the_grid_between_two():
    assert messages(lambda x: jnp.tanh(x.reshape(2, 4, 3)).reshape(8, 3), numbers(8, 3), "x,") == ([], "x,")
    assert messages(jnp.ravel, numbers(2, 6), "x,y", grid=GRID) == ([], "xy")


@pytest.mark.parametrize("text", ["x,", ",x"])
def test_a_rank_draws_only_its_own_piece(text):
    own, _ = run(lambda key: fjax.random.normal(key, (8, 12)), fjax.random.PRNGKey(3), "", to=text, tolerance=0)
    assert not sent(own)
    assert {x.outputs[0].type.size for x in own.equations if x.primitive.name == "threefry"} == {24}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: jnp.take_along_axis(x, i, 1),
        lambda x, i: fjax.grad(lambda x: (jnp.take_along_axis(x, i, 1) ** 2).sum())(x),
        lambda x, i: x[jnp.arange(8), i[:, 0]],
        lambda x, i: x.at[jnp.arange(8)[:, None], i].set(1),
        lambda x, i: fjax.vmap(lambda row, at: lax.dynamic_update_slice(row, row[:2], at[:1]))(x, i),
        lambda x, i: jnp.sort(x) + jnp.cumsum(x, 1) + jnp.fft.fft(x).real,
        lambda x, i: jnp.linalg.solve(x[:, :, None] * x[:, None] + 9 * jnp.eye(5), x[..., None]),
    ],
)
def test_work_on_each_row_sends_nothing(function):
    found, result = messages(function, numbers(8, 5), "x,", ids(5, 8, 3), "x,", tolerance=1e-4)
    assert not found and result.startswith("x")


@pytest.mark.parametrize("text", ["x,", ",x"])
@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_a_large_table_stays_where_it_is(text, mode):
    def step(table, rows):
        found, pull_back = fjax.vjp(lambda table: table.at[rows].get(mode=mode, fill_value=0), table)
        return table - pull_back(found)[0], found

    own, found = run(step, numbers(400, 4), text, ids(400, 8), "x")
    assert found == text
    assert max(var.type.size for x in own.equations for var in x.outputs) <= 400


@pytest.mark.parametrize("operation", ["set", "add", "mul", "max", "min"])
def test_scatters(operation):
    scatter = lambda x, rows, values: getattr(x.at[rows], operation)(values)
    assert messages(scatter, numbers(8, 2), "x,", ids(8, 12), "", numbers(12, 2), ",") == ([], "x,")
    found, _ = messages(scatter, numbers(3, 2), ",", ids(3, 12), "x", numbers(12, 2), "x,")
    assert operation in ("set", "mul") or set(found) == {"reduce f32[3,2]"}


@pytest.mark.parametrize("start", [-9, 0, 3, 20])
def test_a_window_may_span_ranks(start):
    x, at = numbers(8, 6), np.int32(start)
    update = lambda x, at: lax.dynamic_update_slice(x, jnp.arange(6.0).reshape(3, 2), (at, at))
    assert messages(update, x, "x,y", at, None, grid=GRID) == ([], "x,y")
    found = messages(lambda x, at: lax.dynamic_slice(x, (at, at), (3, 2)), x, "x,y", at, None, grid=GRID)
    assert found == (["reduce f32[3,2]"], ",")


def convolution(strides=(1, 1), padding="SAME", **options):
    layout = ("NHWC", "HWIO", "NHWC")
    return lambda x, w: lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layout, **options)


def test_convolutions_by_batch_and_features():
    x, w = numbers(2, 5, 5, 4), numbers(3, 3, 4, 6)
    assert messages(convolution(), x, "x,,,", w, ",,,y", grid=GRID) == ([], "x,,,y")
    assert messages(convolution(), x, "x,,,y", w, ",,y,", grid=GRID) == (["reduce f32[1,5,5,6]"], "x,,,")
    assert messages(convolution(feature_group_count=4), x, ",,,x", numbers(3, 3, 1, 8), ",,,x") == ([], ",,,x")


def test_the_batch_stays_split_through_a_kernel_that_is_split_by_features():
    loss = lambda w, v, x: jnp.tanh(jnp.tanh(convolution()(x, w)).reshape(8, -1) @ v).sum()
    step = lambda w, v, x: [y - g for y, g in zip((w, v), fjax.grad(loss, (0, 1))(w, v, x))]
    found, _ = messages(step, numbers(3, 3, 2, 4), ",,,x", numbers(36, 2), "x,", numbers(8, 3, 3, 2), "x,,,")
    assert found == ["gather f32[1,3,3,2,1]", "gather f32[9,2]", "scatter f32[4,9,2]", "scatter f32[4,3,3,2,1]"]


@pytest.mark.parametrize(
    ("taps", "options"),
    [
        (3, {}),
        (2, {"strides": (2, 2)}),
        (5, {"strides": (2, 1)}),
        (4, {"rhs_dilation": (3, 2)}),
        (3, {"padding": ((2, 0), (-1, 3))}),
        (3, {"padding": ((2, 1), (1, 2)), "lhs_dilation": (2, 2)}),
    ],
)
@pytest.mark.parametrize("text", [",xy,,", ",x,y,"])
def test_an_image_that_is_split_in_space_exchanges_halos(taps, options, text):
    gradients = fjax.grad(lambda x, w: (convolution(**options)(x, w) ** 2).sum(), (0, 1))
    found, result = messages(gradients, numbers(1, 8, 4, 2), text, numbers(taps, taps, 2, 3), ",,,", grid=GRID)
    assert result == text
    assert [kind for kind, _ in map(str.split, found) if kind != "send"] == ["reduce"]


def test_pooling_without_overlap_sends_nothing():
    pooled = lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "VALID")
    assert messages(fjax.grad(lambda x: (pooled(x) ** 2).sum()), numbers(8, 4), "x,") == ([], "x,")


def test_a_constraint_reaches_backwards_and_into_loops():
    def function(x, w):
        def body(state):
            count, y = state
            return count + 1, lax.cond(count % 2, lambda: jnp.sin(y), lambda: constrain(y @ w, "x,"))

        return lax.while_loop(lambda state: state[0] < 3, body, (0, jnp.tanh(x)))[1]

    own, found = run(function, numbers(8, 3), ",", numbers(3, 3), ",", tolerance=1e-4)
    assert not sent(own) and found == "x,"
    assert all(var.type.size <= 6 for x in all_equations(own) for var in x.outputs)


def test_all_ranks_leave_a_loop_together():
    grow = lambda x: lax.while_loop(lambda s: s[1] < 100, lambda s: (2 * s[0], s[1] + s[0].sum()), (jnp.abs(x), 0.0))
    assert messages(grow, numbers(8), "x") == (["reduce f32[]"], "x")


def test_a_loop_sums_its_gradients_after_its_last_step():
    def loss(w, b, xs):
        cell = lambda h, x: (jnp.tanh((h @ w + x) @ w / 64 + b),) * 2
        return lax.scan(cell, jnp.zeros((8, 3)), xs)[1].sum()

    own, _ = run(fjax.grad(loss, (0, 1)), numbers(3, 3), ",", numbers(3), "", numbers(5, 8, 3), ",x,", tolerance=1e-4)
    assert [x.primitive.name for x in optimize(own).equations].count("rank_reduce") == len(sent(optimize(own))) == 1


@pytest.mark.parametrize(("spare", "outside"), [(1 << 20, ["rank_gather", "rank_scatter"]), (0, [])])
def test_a_loop_keeps_small_weights_whole(monkeypatch, spare, outside):
    for module in (loops, writing):
        monkeypatch.setattr(module, "SPARE_BYTES", spare)
    loss = lambda w, xs: lax.scan(lambda h, x: (jnp.tanh(h @ w / 16 + x),) * 2, jnp.zeros((8, 4)), xs)[1].sum()
    own, found = run(fjax.grad(loss), numbers(4, 4), "x,", numbers(5, 8, 4), ",x,", to="x,", tolerance=1e-4)
    assert sorted({x.primitive.name for x in own.equations if x.primitive.has_effects}) == outside
    assert len(sent(own)) == 3 and found == "x,"


def test_an_effect_happens_once_with_whole_operands():
    calls = []

    def function(x):
        count = lambda y: calls.append(np.array(y)) or np.float32(len(calls))
        step = lambda y, _: (y + fjax.experimental.io_callback(count, x[0], y, ordered=True), None)
        return lax.scan(step, x, length=2)[0]

    x = numbers(4)
    own, _ = partitioned(traced(function, [x]), LINE, [split("x")])
    results = simulate(own, [[x[rank : rank + 1]] for rank in range(4)])
    np.testing.assert_array_equal(calls, [x, x + 1])
    np.testing.assert_array_equal(np.ravel(results), x + 3)


def random_convolution(rng):
    """Most have a result that is as large as the image, over its stride."""
    taps, stride, holes, gap = rng.integers(1, [7, 4, 3, 3]).tolist()
    length, low = 12 * stride, int(rng.integers(-2, 6))
    high = (taps - 1) * gap + holes - 1 - low - int(rng.integers(stride if rng.random() < 0.7 else 6))
    convolve = Convolve((stride,), ((low, high),), (holes,), (gap,))
    gradients = fjax.value_and_grad(lambda x, w: (convolve(x, w) * (convolve(x, w) > 0)).sum(), (0, 1))
    return gradients, [numbers(1, 1, length, 1), numbers(1, taps, 1, 1)]


def random_indexing(rng):
    shape, points = (tuple(rng.choice([1, 2, 4, 6, 12], n).tolist()) for n in rng.integers([1, 0], [4, 3]))
    axes = tuple(rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist())
    sizes = tuple(int(rng.choice([1, 1, shape[axis], rng.integers(1, shape[axis] + 1)])) for axis in axes)
    dtype = rng.choice([np.int32, np.int8, np.uint32])
    indices = [rng.integers(-2, shape[axis] + 2, points).astype(dtype) for axis in axes]
    scatter = Scatter(str(rng.choice(["set", "add", "max"])), axes, sizes, clamps=bool(rng.random() < 0.5))
    counts = bool(points) and rng.random() < 0.5

    def function(x, *indices):
        indices = (lax.broadcasted_iota(np.int32, points, 0) if counts else indices[0], *indices[1:])
        values = Gather(axes, sizes)(x, *indices)
        return values, scatter(x, values + jnp.arange(values.size, dtype=x.dtype).reshape(values.shape), *indices)

    return function, [numbers(*shape), *indices]


@pytest.mark.one_in(10)
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("make", [random_convolution, random_indexing])
def test_random_windows(make, seed):
    rng = np.random.default_rng(seed)
    for _ in range(5):
        function, arguments = make(rng)
        check_at_random(rng, traced(function, arguments), arguments, tolerance=0)


@pytest.mark.parametrize("kept, gathers", [(6, 6), (4, 7), (0, 9)])
def test_weights_that_are_too_many_to_keep_are_gathered_again_for_the_backward_pass(monkeypatch, kept, gathers):
    def loss(weights, x):
        for weight in weights:
            x = constrain(jnp.tanh(x @ weight / 8), "x,")
        return x.sum()

    monkeypatch.setattr(writing, "KEPT_BYTES", kept * 8 * 8 * 4)
    arguments = [numbers(64, 8), "x,", *[numbers(8, 8), "x,"] * 6]
    own, _ = run(lambda x, *weights: fjax.grad(loss)(weights, x), *arguments, tolerance=1e-3)
    assert [message.name for message, _ in messages_of(own)].count("rank_gather") == gathers
