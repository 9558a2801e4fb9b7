"""Programs that are large enough to reach each of the GPU's schedules, with the marks that show it in their source."""

import ml_dtypes
import numpy as np
from primitive_cases import Draw, conv, floats, integers, pool

HALF, BRAIN = np.float16, ml_dtypes.bfloat16
NHWC = ("NHWC", "HWIO", "NHWC")


def layer_norm(m, x, scale):
    return (x - x.mean(-1, keepdims=True)) * m.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale


def with_gradients(function, *draws):
    def both(m, *arguments):
        y, pull_back = m.vjp(lambda *xs: function(m, *xs), *arguments)
        return y, pull_back(m.tree.map(m.numpy.cos, y))

    return both, *draws


def recurrent(m, xs, w):
    return m.lax.scan(lambda h, x: (m.numpy.tanh(h @ w / 8 + x), h.sum(1)), xs[0], xs)


def newton(m, x):
    return m.lax.while_loop(lambda y: abs(y * y - x).max() > 1e-4, lambda y: (y + x / y) / 2, x)


def branching(m, x):
    step = lambda i, y: m.lax.switch(i % 4 - 1, [lambda z: z[::-1], lambda z: z - z.mean(), lambda z: z], y)
    return m.lax.fori_loop(0, 9, step, x)


def scatter(operation, rows, dtype=None, **options):
    draw = lambda *shape: integers(*shape, low=0, high=3, dtype=dtype) if dtype else Draw(shape, 0.9, 1.1)
    function = lambda m, x, i, v: getattr(x.at[i], operation)(v, **options)
    return function, draw(37, *rows), integers(1500, low=-45, high=45), draw(1500, *rows)


# From each name to a regular expression that its source must match, a function and its arguments.
CASES = {
    "packed map": (r"load<4>", lambda m, x, y: m.numpy.tanh(x) * y, floats(520, 256), floats(256)),
    "packed halves": (r"load<8>", lambda m, x: x * x, Draw((1 << 18,), dtype=HALF)),
    "packed predicates": (r"Pack<bool8, 4>", lambda m, x: (x > 0, x + 1), floats(1 << 17)),
    "map with a tail": (r"load<4>", lambda m, x: x + 1, floats((1 << 20) + 5)),
    "stencil": (r"map_", lambda m, x: x[1:-1, 2:] + x[2:, :-2] + m.numpy.roll(x, 1, 0)[2:, 2:], floats(400, 402)),
    "packed padding": (r"\? load<4>", lambda m, x: m.numpy.pad(x, ((3, 2), (0, 0))), floats(1100, 128)),
    "transpose": (r"\* 33", lambda m, x, y: x.transpose(0, 2, 1) + y, floats(3, 70, 100), floats(100, 70)),
    "reversed transpose": (r"\* 33", lambda m, x: x[:, ::-1].T.astype(np.int8), floats(333, 20)),
    "random bits": (r"\^", lambda m, k: m.random.uniform(m.random.key(k), (300, 512)), integers()),
    "short rows": (r"combine_team<Add, 4, 1>", lambda m, x: x.sum(1), floats(3000, 10)),
    "rows by warps": (r"combine_team<Max, 32, 1>", lambda m, x: x.max(1), floats(777, 250)),
    "rows by blocks": (r"reduction_0<<<70, 256>>>", lambda m, x: (x.sum(1), (x * x).sum(1)), floats(70, 8192)),
    "total": (r"(?s)reduction_0.*reduction_1", lambda m, x: x.sum(), floats(1_000_003)),
    "columns": (r"combine_teams<Add, 128, 2>", lambda m, x: x.sum(0), floats(3001, 200)),
    "three columns": (r"combine_team<Min, 64, 4>", lambda m, x: x.min(0), floats(50_001, 3)),
    "channels": (r"combine_team<Add", lambda m, x: x.mean((0, 2, 3)), floats(40, 6, 30, 30)),
    "any and argmax": (r"partial_bool", lambda m, x: ((x > 1.9999).any(), x.argmax(), x.argmin(0)), floats(900, 70)),
    "narrow integers": (
        r"combine_team<Mul",
        lambda m, x: m.lax.reduce(x | 1, np.int8(1), m.lax.mul, (1,)),
        integers(9, 5000, dtype=np.int8),
    ),
    "half sums": (r"float total", lambda m, x: x.sum(1), Draw((5, 40_000), 0.0, 1.0, HALF)),
    "softmax": (r"rows_0<<<.*\n$", lambda m, x: m.nn.softmax(x), floats(600, 100)),
    "softmax of prime rows": (r"rows_0<<<32, 256>>>", lambda m, x: m.nn.log_softmax(x), floats(1009, 10)),
    "softmax of many prime rows": (r"(?s)\A(?!.*fused_)", lambda m, x: m.nn.softmax(x), floats(10_007, 4)),
    "softmax past shared memory": (r"fused_0<<<128, 512>>>", lambda m, x: m.nn.softmax(x), floats(128, 16_400)),
    "softmax of few long rows": (r"reduction_", lambda m, x: m.nn.softmax(x), floats(2, 50_000)),
    "softmax down columns": (r"combine_team", lambda m, x: m.nn.softmax(x, axis=1), floats(20, 50, 40)),
    "layer norm": (r"rows_0<<<", *with_gradients(layer_norm, floats(256, 384), floats(384))),
    "pooling": (r"_", *with_gradients(pool("max", -np.inf, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"), floats(6, 29, 29, 32))),
    "matmul with an epilogue": (
        r"contraction_0<<<.*\n$",
        lambda m, x, w, b: m.nn.gelu(x @ w + b),
        floats(300, 72),
        floats(72, 260),
        floats(260),
    ),
    "odd matmul": (r"multiply_panels", *with_gradients(lambda m, x, w: x @ w, floats(131, 67), floats(67, 45))),
    "deep matmul": (r"(?s)multiply_panels.*total0", lambda m, x, y: x.T @ y, floats(9001, 12), floats(9001, 10)),
    "matrix and vector": (
        r"combine_team",
        lambda m, a, x, y: (a @ x, y @ a),
        floats(300, 1000),
        floats(1000),
        floats(300),
    ),
    "stack of small products": (r"(?s)\A(?!.*Panel)", lambda m, x, y: x @ y, floats(500, 4, 8), floats(500, 8, 6)),
    "products in one kernel": (
        r"(?s)steps_0.*Panel.*Panel.*Panel",
        lambda m, x, y, z: m.numpy.tanh(x @ y) @ (x @ z),
        floats(16, 64),
        floats(64, 16),
        floats(64, 16),
    ),
    "attention": (
        r"multiply_panels",
        *with_gradients(
            lambda m, q, k: m.numpy.einsum("bqhd,bkhd->bhqk", q, k), floats(2, 40, 3, 16), floats(2, 36, 3, 16)
        ),
    ),
    "integer matmul": (
        r"Panel<i8",
        lambda m, x, y: x @ y,
        integers(40, 64, dtype=np.int8),
        integers(64, 48, dtype=np.int8),
    ),
    "boolean matmul": (r"Panel<bool", lambda m, x, y: (x > 1.5) @ (y > 1.5), floats(40, 64), floats(64, 48)),
    "half matmul": (r"Pack<float16", lambda m, x, y: x @ y, Draw((100, 96), dtype=HALF), Draw((96, 200), dtype=HALF)),
    "cuBLAS": (r"bytes:\n// cuBLAS.*\n$", lambda m, x, y: x[1:].T @ y[:, :700], floats(401, 500), floats(400, 720)),
    "cuBLAS with an epilogue": (
        r"cuBLAS.*\n// +map",
        lambda m, x, y: m.nn.relu(x @ y.mT),
        floats(3, 400, 300),
        floats(3, 380, 300),
    ),
    "cuBLAS in 16 bits": (
        r"bytes:\n// cuBLAS.*\n$",
        lambda m, x, y: x @ y,
        Draw((2, 100, 256), dtype=BRAIN),
        Draw((256, 128), dtype=BRAIN),
    ),
    "convolution": (r"multiply_panels", *with_gradients(*conv(0, (5, 16, 14, 14), (24, 16, 3, 3), (1, 1), "SAME"))),
    "strided convolution": (
        r"multiply_panels",
        *with_gradients(*conv(0, (4, 19, 21, 8), (3, 5, 8, 20), (2, 2), "SAME", NHWC)),
    ),
    "convolution of one channel": (
        r"multiply_panels",
        *with_gradients(*conv(0, (9, 1, 28, 28), (32, 1, 5, 5), (1, 1), "VALID")),
    ),
    "grouped convolution": (
        r"multiply_panels",
        *with_gradients(
            *conv(0, (3, 12, 12, 24), (3, 3, 8, 36), (1, 1), "SAME", NHWC, feature_group_count=3, rhs_dilation=(2, 1))
        ),
    ),
    "depthwise convolution": (
        r"combine_team",
        *with_gradients(*conv(0, (4, 16, 16, 32), (3, 3, 1, 32), (1, 1), "SAME", NHWC, feature_group_count=32)),
    ),
    "embedding": (
        r"combine_atomically",
        *with_gradients(lambda m, table: table[np.arange(2100) ** 2 % 97], floats(100, 64)),
    ),
    "the last write wins": (r"combine_atomically\(Max", *scatter("set", ())),
    "the last row wins": (r"combine_atomically\(Max", *scatter("set", (12,))),
    "clamped writes": (r"combine_atomically\(Max", *scatter("set", (2, 3), mode="clip")),
    "scattered products": (r"combine_atomically\(Mul", *scatter("multiply", (5,))),
    "scattered extremes": (r"combine_atomically\(Min", *scatter("min", (5,))),
    "scattered bytes": (r"combine_atomically\(Add", *scatter("add", (3,), np.uint8)),
    "scattered shorts": (r"combine_atomically\(Max", *scatter("max", (), np.int16)),
    "loop in one kernel": (r"turn1 < 12", *with_gradients(recurrent, floats(12, 3, 16), floats(16, 16))),
    "loop of rows": (r"loop_", *with_gradients(recurrent, floats(5, 80, 64), floats(64, 64))),
    "loop of all blocks": (
        r"cooperative_",
        *with_gradients(recurrent, floats(5, 16, 512), Draw((512, 512), -0.5, 0.5)),
    ),
    "short while": (r"break;", newton, Draw((50,), 1.0, 9.0)),
    "long while": (r"grid.is_stopped", newton, Draw((20_000,), 1.0, 9.0)),
    "many turns": (r"stop unless", lambda m, n: m.lax.fori_loop(0, 40_000, lambda i, x: x + i, n), integers()),
    "branches in one kernel": (r"bytes:\n// steps.*\n$", branching, floats(100)),
    "branches of all blocks": (r"cooperative_", branching, floats(10_000)),
}
