"""Times functions compiled for symbolic sizes against the same functions compiled for the sizes at hand.

python benchmarks/dynamic.py [--one-thread] [names]
"""

import argparse
import os
import statistics
import time

import numpy as np

import fjax
import fjax.numpy as jnp
from fjax import lax, nn

rng = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(rng.standard_normal(shape, np.float32) / np.sqrt(shape[0] if len(shape) == 2 else 10))


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def mlp(weights, x):
    for w in weights[:-1]:
        x = nn.relu(x @ w)
    return x @ weights[-1]


def convolve(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def lenet(weights, x):
    for kernel in weights[:2]:
        x = lax.reduce_window(nn.relu(convolve(x, kernel)), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return mlp(weights[2:], x.reshape(x.shape[0], -1))


def batch_norm_net(kernels, x):
    for kernel in kernels:
        x = convolve(x, kernel)
        x = nn.relu((x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5))
    return x.mean((1, 2))


def attend(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
    positions = jnp.arange(q.shape[1])
    return jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(jnp.where(positions[:, None] >= positions, scores, -1e9)), v)


def transformer(weights, x):
    qkv, out, up, down = weights
    heads = (layer_norm(x) @ qkv).reshape(*x.shape[:2], 3, 4, -1)
    x = x + attend(heads[:, :, 0], heads[:, :, 1], heads[:, :, 2]).reshape(x.shape) @ out
    return x + nn.gelu(layer_norm(x) @ up) @ down


def lstm(weights, xs):
    def step(carry, x):
        i, f, g, o = jnp.split(x @ weights[0] + carry[0] @ weights[1], 4, axis=-1)
        c = nn.sigmoid(f) * carry[1] + nn.sigmoid(i) * jnp.tanh(g)
        return (nn.sigmoid(o) * jnp.tanh(c), c), None

    return lax.scan(step, (jnp.zeros((xs.shape[1], 128)),) * 2, xs)[0][0]


def gradient(model):
    return fjax.grad(lambda weights, x: jnp.mean(model(weights, x) ** 2))


def cases():
    """Name, function, weights, input, and the input's symbolic shape."""
    dense = [normal(784, 512), normal(512, 256), normal(256, 10)]
    convolutional = [normal(5, 5, 1, 32), normal(5, 5, 32, 64), normal(3136, 512), normal(512, 10)]
    kernels = [normal(3, 3, 3, 16), normal(3, 3, 16, 32)]
    block = [normal(128, 384), normal(128, 128), normal(128, 512), normal(512, 128)]
    cell = [normal(64, 512), normal(128, 512)]
    for name, model, weights, x, shape in [
        ("mlp", mlp, dense, normal(1000, 784), "b, _"),
        ("lenet", lenet, convolutional, normal(100, 28, 28, 1), "b, ..."),
        ("batch_norm", batch_norm_net, kernels, normal(64, 32, 32, 3), "b, ..."),
        ("transformer_batch", transformer, block, normal(16, 128, 128), "b, _, _"),
        ("transformer_length", transformer, block, normal(8, 250, 128), "b, t, _"),
        ("long_sequence", transformer, block, normal(1, 1024, 128), "_, t, _"),
        ("lstm", lstm, cell, normal(50, 64, 64), "t, b, _"),
    ]:
        yield name, model, weights, x, shape
        yield f"{name}_grad", gradient(model), weights, x, shape
    yield "matmul", lambda w, x: x @ w, normal(512, 512), normal(2048, 512), "b, _"
    yield "matmul_square", lambda w, x: x @ x, (), normal(700, 700), "n, n"
    yield "gram", lambda w, x: x.T @ x, (), normal(20000, 64), "b, _"
    yield "distances", lambda w, x: ((x[:, None] - x) ** 2).sum(-1).mean(1), (), normal(2000, 3), "n, _"
    yield "norm_softmax", lambda w, x: nn.softmax(nn.gelu(layer_norm(x))), (), normal(2048, 512), "b, _"
    yield "softmax_long", lambda w, x: nn.softmax(x), (), normal(512, 4096), "b, n"
    yield "elementwise", lambda w, x: jnp.tanh(x) * 2 + 1, (), normal(2_000_000), "n"
    yield "sum", lambda w, x: x.sum(), (), normal(4_000_000), "n"
    yield "column_sums", lambda w, x: x.mean(0), (), normal(8192, 512), "b, _"
    yield "transpose", lambda w, x: x.T, (), normal(1500, 1000), "n, m"
    yield (
        "stencil",
        lambda w, x: x + jnp.roll(x, 1, 0) + jnp.roll(x, 1, 1) + jnp.roll(x, -1, 1),
        (),
        normal(999, 999),
        "n, m",
    )
    yield (
        "image_size",
        lambda w, x: nn.relu(convolve(x, w)),
        normal(3, 3, 16, 32),
        normal(1, 200, 200, 16),
        "_, h, w, _",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--one-thread", action="store_true", help="count processor time, which other jobs disturb less")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if options.one_thread:
        os.environ["FJAX_NUM_THREADS"] = "1"
    clock, ratios = time.thread_time if options.one_thread else time.perf_counter, []
    print(f"{'':24}{'fixed, ms':>10}{'symbolic':>10}{'ratio':>7}")
    for name, function, weights, x, shape in cases():
        if options.names and name not in options.names:
            continue
        compiled = fjax.jit(function), fjax.jit(function, dynamic=(None, shape))
        for fixed, symbolic in zip(*(fjax.tree.leaves(each(weights, x)) for each in compiled)):
            np.testing.assert_allclose(symbolic, fixed, atol=2e-3 * float(abs(fixed).max()), err_msg=name)
        times = [], []
        for _ in range(options.rounds):
            for each, taken in zip(compiled, times):
                fjax.block_until_ready(each(weights, x))
                start = clock()
                fjax.block_until_ready(each(weights, x))
                taken.append(clock() - start)
        ratios.append(statistics.median(symbolic / fixed for fixed, symbolic in zip(*times)))
        print(f"{name:24}{min(times[0]) * 1e3:10.2f}{min(times[1]) * 1e3:10.2f}{ratios[-1]:7.2f}", flush=True)
    print(f"{'geometric mean':44}{statistics.geometric_mean(ratios):7.2f}")


if __name__ == "__main__":
    main()
