"""The core workloads in JAX's API."""

import jax
import jax.numpy as jnp
from jax import lax, nn

from . import inputs
from .jax_training import adagrad, adam, cross_entropy, momentum, sgd, to_arrays, training_step


def compiled_step(function, *arguments):
    function, arguments = jax.jit(function), to_arrays(arguments)
    return lambda: function(*arguments)


def dense(layer, x):
    weights, bias = layer
    return x @ weights + bias


def convolve(layer, x, stride, padding):
    weights, bias = layer
    return lax.conv_general_dilated(x, weights, (stride, stride), padding) + bias[:, None, None]


def standardize(x, axes):
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def layer_norm(layer, x):
    scale, shift = layer
    return standardize(x, -1) * scale + shift


def mlp(parameters, x, key=None):
    hidden, head = parameters
    return dense(head, nn.relu(dense(hidden, x)))


def lenet(parameters, x, key=None):
    convolutions, hidden, head = parameters
    for layer in convolutions:
        x = nn.relu(convolve(layer, x, 1, "SAME"))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "SAME")
    x = nn.relu(dense(hidden, x.reshape(len(x), -1)))
    if key is not None:
        x = jnp.where(jax.random.bernoulli(key, 0.5, x.shape), 2 * x, 0)
    return dense(head, x)


def batch_norm_cnn(parameters, x, key):
    blocks, head = parameters
    for layer, (scale, shift) in blocks:
        x = standardize(convolve(layer, x, 2, [(1, 1), (1, 1)]), (0, 2, 3))
        x = nn.leaky_relu(x * scale[:, None, None] + shift[:, None, None])
    return dense(head, x.reshape(len(x), -1))


def causal_attention(projected, visible):
    batch, length, _ = projected.shape
    query, key, value = (part.reshape(batch, length, inputs.HEADS, -1) for part in jnp.split(projected, 3, axis=-1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
    weights = nn.softmax(jnp.where(visible, scores, -1e30))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(batch, length, -1)


def transformer(parameters, tokens, key):
    embeddings, positions, blocks, head = parameters
    visible = jnp.tril(jnp.ones((len(positions), len(positions)), bool))
    x = embeddings[tokens] + positions
    for block in blocks:
        projected = dense(block["query_key_value"], layer_norm(block["attention_norm"], x))
        x = x + dense(block["attention_output"], causal_attention(projected, visible))
        x = x + dense(block["narrow"], nn.gelu(dense(block["widen"], layer_norm(block["mlp_norm"], x))))
    return dense(head, x)


def lstm(parameters, sequence, key):
    from_input, from_hidden, head = parameters

    def advance(state, x):
        hidden, cell = state
        gates = dense(from_input, x) + dense(from_hidden, hidden)
        admit, forget, candidate, emit = jnp.split(gates, 4, axis=-1)
        cell = nn.sigmoid(forget) * cell + nn.sigmoid(admit) * jnp.tanh(candidate)
        return (nn.sigmoid(emit) * jnp.tanh(cell), cell), None

    zeros = jnp.zeros((sequence.shape[1], inputs.LSTM_WIDTH))
    (hidden, _), _ = lax.scan(advance, (zeros, zeros), sequence)
    return dense(head, hidden)


def softmax_train():
    return training_step(lambda layer, x, key: dense(layer, x), inputs.softmax_regression(), adagrad(0.001))


def mlp_train():
    return training_step(mlp, inputs.mlp(), sgd(0.01))


def lenet_train(batch=100):
    return training_step(lenet, inputs.lenet(batch), sgd(0.01))


def lenet_predict_one():
    parameters, image, _ = inputs.lenet(batch=1)
    return compiled_step(lenet, parameters, image)


def bn_cnn_train():
    return training_step(batch_norm_cnn, inputs.batch_norm_cnn(), momentum(0.001))


def transformer_train(batch=8):
    return training_step(transformer, inputs.transformer(batch), adam(1e-4))


def lstm_train():
    return training_step(lstm, inputs.lstm(), sgd(0.01))


def per_example_grads():
    def clipped_gradient(parameters, example, label):
        gradient = jax.grad(lambda parameters: cross_entropy(mlp(parameters, example), label))(parameters)
        norm = jnp.sqrt(sum((leaf**2).sum() for leaf in jax.tree.leaves(gradient)))
        return jax.tree.map(lambda leaf: leaf / jnp.maximum(norm, 1), gradient)

    def mean_gradient(parameters, examples, labels):
        gradients = jax.vmap(clipped_gradient, in_axes=(None, 0, 0))(parameters, examples, labels)
        return jax.tree.map(lambda leaf: leaf.mean(0), gradients)

    step = compiled_step(mean_gradient, *inputs.mlp(batch=32))
    return lambda: step()[0][0]  # Picked outside `jit`, so that every leaf is computed.


def norm_gelu_softmax():
    x, *layer = inputs.normal_arrays((4096, 1024), (1024,), (1024,))
    return compiled_step(lambda layer, x: nn.softmax(nn.gelu(layer_norm(layer, x))), layer, x)


def nbody_forces():
    def forces(positions):
        offsets = positions[None] - positions[:, None]
        softened_squares = (offsets * offsets).sum(-1, keepdims=True) + 0.01
        return (offsets * softened_squares**-1.5).sum(1)

    return compiled_step(forces, *inputs.normal_arrays((2048, 3)))


def pendulum_scan_grad():
    def swing(state, _):
        angle, velocity = state
        velocity = velocity - 0.001 * (jnp.sin(angle) + 0.1 * velocity)
        return (angle + 0.001 * velocity, velocity), None

    def final_energy(angle):
        (angle, velocity), _ = lax.scan(swing, (angle, jnp.zeros_like(angle)), length=2000)
        return (velocity * velocity / 2 - jnp.cos(angle)).sum()

    return compiled_step(jax.grad(final_energy), *inputs.normal_arrays((16,)))


def matmul_1024():
    return compiled_step(jnp.matmul, *inputs.normal_arrays((1024, 1024), (1024, 1024)))


def call_overhead():
    return compiled_step(lambda x: x + 1, *inputs.normal_arrays((8,)))


def eager_ops():
    x, y = to_arrays(inputs.normal_arrays((64,), (64,)))
    return lambda: (jnp.tanh(x * y + 1.0) - x).sum()
