"""The core workloads in PyTorch, written for speed: channels last, fused optimisers, its own fused layers."""

from functools import partial

import torch
from torch.nn import functional
from torch.optim import SGD, Adagrad, Adam
from torch.utils._pytree import tree_leaves, tree_map

import suites

from . import inputs


def to_tensor(array):
    tensor = torch.tensor(array, device=suites.torch_device)
    if not tensor.is_floating_point():
        return tensor.long()
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def eager_step(function, *arguments):
    return partial(suites.torch_wrapper(function), *tree_map(to_tensor, arguments))


def training_step(model, data, optimizer_class, **options):
    parameters, examples, labels = tree_map(to_tensor, data)
    optimizer = optimizer_class([leaf.requires_grad_() for leaf in tree_leaves(parameters)], fused=True, **options)
    labels = labels.flatten()
    loss_of = suites.torch_wrapper(lambda *inputs: functional.cross_entropy(model(*inputs).flatten(0, -2), labels))

    def step():
        optimizer.zero_grad()
        loss = loss_of(parameters, examples)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def dense(layer, x):
    weights, bias = layer
    return functional.linear(x, weights.T, bias)


def layer_norm(layer, x):
    return functional.layer_norm(x, x.shape[-1:], *layer)


def gelu(x):
    return functional.gelu(x, approximate="tanh")  # JAX's default.


def mlp(parameters, x):
    hidden, head = parameters
    return dense(head, dense(hidden, x).relu())


def lenet(parameters, x, training=False):
    convolutions, hidden, head = parameters
    for layer in convolutions:
        x = functional.max_pool2d(functional.conv2d(x, *layer, padding=2).relu(), 2)
    return dense(head, functional.dropout(dense(hidden, x.flatten(1)).relu(), 0.5, training))


def batch_norm_cnn(parameters, x):
    blocks, head = parameters
    for layer, (scale, shift) in blocks:
        x = functional.conv2d(x, *layer, stride=2, padding=1)
        x = functional.leaky_relu(functional.batch_norm(x, None, None, scale, shift, training=True))
    return dense(head, x.flatten(1))


def causal_attention(projected):
    query, key, value = (part.unflatten(-1, (inputs.HEADS, -1)).transpose(1, 2) for part in projected.chunk(3, -1))
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)


def transformer(parameters, tokens):
    embeddings, positions, blocks, head = parameters
    x = functional.embedding(tokens, embeddings) + positions
    for block in blocks:
        projected = dense(block["query_key_value"], layer_norm(block["attention_norm"], x))
        x = x + dense(block["attention_output"], causal_attention(projected))
        x = x + dense(block["narrow"], gelu(dense(block["widen"], layer_norm(block["mlp_norm"], x))))
    return dense(head, x)


def lstm(parameters, sequence):
    (input_weights, input_bias), (hidden_weights, hidden_bias), head = parameters
    weights = [input_weights.T.contiguous(), hidden_weights.T.contiguous(), input_bias, hidden_bias]
    zeros = torch.zeros(1, sequence.shape[1], inputs.LSTM_WIDTH, device=suites.torch_device)
    _, hidden, _ = torch.lstm(  # The kernel behind `torch.nn.LSTM`.
        sequence,
        (zeros, zeros),
        weights,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=True,
        bidirectional=False,
        batch_first=False,
    )
    return dense(head, hidden[0])


def softmax_train():
    return training_step(dense, inputs.softmax_regression(), Adagrad, lr=0.001, eps=1e-8)


def mlp_train():
    return training_step(mlp, inputs.mlp(), SGD, lr=0.01)


def lenet_train(batch=100):
    return training_step(partial(lenet, training=True), inputs.lenet(batch), SGD, lr=0.01)


def lenet_predict_one():
    parameters, image, _ = inputs.lenet(batch=1)
    return eager_step(lenet, parameters, image)


def bn_cnn_train():
    return training_step(batch_norm_cnn, inputs.batch_norm_cnn(), SGD, lr=0.001, momentum=0.9)


def transformer_train(batch=8):
    return training_step(transformer, inputs.transformer(batch), Adam, lr=1e-4)


def lstm_train():
    return training_step(lstm, inputs.lstm(), SGD, lr=0.01)


def per_example_grads():
    def loss(parameters, example, label):
        return functional.cross_entropy(mlp(parameters, example), label)

    def clipped_gradient(parameters, example, label):
        gradient = torch.func.grad(loss)(parameters, example, label)
        norm = sum(leaf.square().sum() for leaf in tree_leaves(gradient)).sqrt()
        return tree_map(lambda leaf: leaf / norm.clamp(min=1), gradient)

    def mean_gradient(parameters, examples, labels):
        gradients = torch.vmap(clipped_gradient, in_dims=(None, 0, 0))(parameters, examples, labels)
        return tree_map(lambda leaf: leaf.mean(0), gradients)

    step = eager_step(mean_gradient, *inputs.mlp(batch=32))
    return lambda: step()[0][0]


def norm_gelu_softmax():
    x, *layer = inputs.normal_arrays((4096, 1024), (1024,), (1024,))
    return eager_step(lambda layer, x: gelu(layer_norm(layer, x)).softmax(-1), layer, x)


def nbody_forces():
    def forces(positions):
        offsets = positions[None] - positions[:, None]
        softened_squares = (offsets * offsets).sum(-1, keepdim=True) + 0.01
        return (offsets * softened_squares**-1.5).sum(1)

    return eager_step(forces, *inputs.normal_arrays((2048, 3)))


def matmul_1024():
    return eager_step(torch.matmul, *inputs.normal_arrays((1024, 1024), (1024, 1024)))


def call_overhead():
    return eager_step(lambda x: x + 1, *inputs.normal_arrays((8,)))


def eager_ops():
    x, y = map(to_tensor, inputs.normal_arrays((64,), (64,)))
    return lambda: (torch.tanh(x * y + 1.0) - x).sum()
