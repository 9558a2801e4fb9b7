"""The varied workloads in JAX's API."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax, nn

from ..core.in_jax import compiled_step, dense, standardize
from ..core.inputs import Sampler, normal_arrays
from ..core.jax_training import adam, momentum, sgd, training_step


def convolve(x, weights, stride=1, groups=1):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, weights, (stride, stride), "SAME", None, None, numbers, groups)


def filters(sample, size, inputs, outputs):
    return sample.normal(size, size, inputs, outputs, deviation=(size * size * inputs) ** -0.5)


def residual_train():
    def model(parameters, x, key):
        stem, blocks, head = parameters
        x = nn.relu(convolve(x, stem))
        for first, second, shortcut in blocks:
            y = nn.relu(standardize(convolve(x, first, 2), (0, 1, 2)))
            x = nn.relu(standardize(convolve(y, second), (0, 1, 2)) + convolve(x, shortcut, 2))
        return dense(head, x.mean((1, 2)))

    sample = Sampler()
    blocks = [[filters(sample, *s) for s in ((3, n, 2 * n), (3, 2 * n, 2 * n), (1, n, 2 * n))] for n in (24, 48)]
    parameters = filters(sample, 3, 3, 24), blocks, sample.dense(96, 10)
    return training_step(model, (parameters, sample.normal(32, 32, 32, 3), sample.labels(32)), momentum(0.001))


def depthwise_train():
    def model(parameters, x, key):
        blocks, head = parameters
        for stride, (spatial, pointwise) in zip((1, 2, 1), blocks):
            x = nn.relu6(convolve(nn.relu6(convolve(x, spatial, stride, x.shape[-1])), pointwise))
        return dense(head, x.mean((1, 2)))

    sample = Sampler()
    blocks = [(filters(sample, 3, 1, a), filters(sample, 1, a, b)) for a, b in ((32, 64), (64, 128), (128, 128))]
    data = (blocks, sample.dense(128, 10)), sample.normal(16, 28, 28, 32), sample.labels(16)
    return training_step(model, data, sgd(0.01))


def odd_mlp_train():
    def model(layers, x, key):
        for layer in layers[:-1]:
            x = nn.silu(dense(layer, x))
        return dense(layers[-1], x)

    sample, sizes = Sampler(), (37, 201, 333, 67, 10)
    layers = [sample.dense(a, b) for a, b in itertools.pairwise(sizes)]
    return training_step(model, (layers, sample.normal(77, 37), sample.labels(77)), adam(1e-4))


def gru_train():
    def model(parameters, sequence, key):
        from_input, from_hidden, head = parameters

        def advance(hidden, x):
            (a, b, c), (d, e, f) = (jnp.split(y, 3, -1) for y in (dense(from_input, x), dense(from_hidden, hidden)))
            keep = nn.sigmoid(a + d)
            hidden = keep * hidden + (1 - keep) * jnp.tanh(c + nn.sigmoid(b + e) * f)
            return hidden, hidden

        return dense(head, lax.scan(advance, jnp.zeros((sequence.shape[1], 96)), sequence)[1])

    sample = Sampler()
    parameters = sample.dense(40, 288), sample.dense(96, 288), sample.dense(96, 10)
    return training_step(model, (parameters, sample.normal(150, 8, 40), sample.labels(150, 8)), adam(1e-4))


def embedding_train():
    sample = Sampler()
    parameters = sample.normal(50_000, 48, deviation=0.1), sample.dense(48, 10)
    data = parameters, sample.labels(256, 40, classes=50_000), sample.labels(256)
    return training_step(lambda p, tokens, key: dense(p[1], jnp.tanh(p[0][tokens]).mean(1)), data, sgd(0.1))


def long_attention():
    def attend(query, key, value):
        return nn.softmax(query @ key.swapaxes(-1, -2) / 8) @ value

    return compiled_step(attend, *normal_arrays(*[(4, 2048, 64)] * 3))


def heat_stencil():
    def diffuse(_, u):
        return u + 0.2 * (sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u)

    return compiled_step(lambda u: lax.fori_loop(0, 50, diffuse, u), *normal_arrays((500, 500)))


def k_means():
    def refine(points, centres):
        nearest = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
        counts = jnp.zeros(len(centres)).at[nearest].add(1)
        return jnp.zeros_like(centres).at[nearest].add(points) / jnp.maximum(counts, 1)[:, None]

    return compiled_step(refine, *normal_arrays((20_000, 12), (50, 12)))


def metropolis():
    def energy(x):
        return (x**2).sum() / 2 + jnp.cos(x[1:] - x[:-1]).sum()

    def chain(key, x):
        def move(x, key):
            step_key, accept_key = jax.random.split(key)
            proposal = x + 0.3 * jax.random.normal(step_key, x.shape)
            accepted = jnp.log(jax.random.uniform(accept_key)) < energy(x) - energy(proposal)
            return jnp.where(accepted, proposal, x), x

        return lax.scan(move, x, jax.random.split(key, 200))[1].var()

    run = lambda starts: jax.vmap(chain)(jax.random.split(jax.random.key(0), len(starts)), starts).mean()
    return compiled_step(run, *normal_arrays((128, 6)))


def sort_rows():
    return compiled_step(lambda x: jnp.cumsum(jnp.sort(x), -1) + lax.top_k(x, 5)[0].sum(), *normal_arrays((200, 3000)))


def many_leaves():
    def model(parameters, x, key):
        for layer in parameters[:-1]:
            x = x + 0.1 * jnp.tanh(dense(layer, x))
        return dense(parameters[-1], x)

    sample = Sampler()
    parameters = [*(sample.dense(16, 16) for _ in range(60)), sample.dense(16, 10)]
    return training_step(model, (parameters, sample.normal(8, 16), sample.labels(8)), adam(1e-4))


def graph_messages():
    def propagate(nodes, senders, receivers, layer):
        for _ in range(3):
            messages = nn.relu(dense(layer, jnp.concatenate([nodes[senders], nodes[receivers]], -1)))
            nodes = jnp.tanh(jnp.zeros_like(nodes).at[receivers].add(messages) / 8)
        return nodes

    sample = Sampler()
    edges = [sample.labels(40_000, classes=5000) for _ in range(2)]
    return compiled_step(propagate, sample.normal(5000, 32), *edges, sample.dense(64, 32))


def particles():
    def advance(position, velocity):
        radius = jnp.sqrt((position**2).sum(-1, keepdims=True))
        field = jnp.stack([-position[:, 1], position[:, 0], jnp.sin(position[:, 2])], -1) / (1 + radius)
        return position + 0.01 * (velocity + 0.01 * (jnp.cross(velocity, field) - position / radius**3))

    return compiled_step(advance, *normal_arrays((200_000, 3), (200_000, 3)))
