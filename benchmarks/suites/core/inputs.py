"""Seeded NumPy parameters and batches, the same for every framework.

A model's function returns `(parameters, examples, labels)`. A layer is `(weights, bias)` or `(scale, shift)`.
"""

import numpy as np

CLASSES = 10
HEADS = 4
LSTM_WIDTH = 128


class Sampler:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def normal(self, *shape, deviation=1.0):
        return (deviation * self.generator.standard_normal(shape)).astype(np.float32)

    def labels(self, *shape, classes=CLASSES):
        return self.generator.integers(classes, size=shape).astype(np.int32)

    def dense(self, inputs, outputs):
        return self.normal(inputs, outputs, deviation=inputs**-0.5), self.normal(outputs, deviation=0.01)

    def convolution(self, inputs, outputs, size):
        weights = self.normal(outputs, inputs, size, size, deviation=(inputs * size * size) ** -0.5)
        return weights, self.normal(outputs, deviation=0.01)


def _normalization(width):
    return np.ones(width, np.float32), np.zeros(width, np.float32)


def normal_arrays(*shapes):
    sample = Sampler()
    return [sample.normal(*shape) for shape in shapes]


def softmax_regression(batch=100):
    sample = Sampler()
    return sample.dense(784, CLASSES), sample.normal(batch, 784), sample.labels(batch)


def mlp(batch=100):
    sample = Sampler()
    layers = [sample.dense(784, 512), sample.dense(512, CLASSES)]
    return layers, sample.normal(batch, 784), sample.labels(batch)


def lenet(batch=100):
    sample = Sampler()
    convolutions = [sample.convolution(1, 32, 5), sample.convolution(32, 64, 5)]
    parameters = convolutions, sample.dense(64 * 7 * 7, 512), sample.dense(512, CLASSES)
    return parameters, sample.normal(batch, 1, 28, 28), sample.labels(batch)


def batch_norm_cnn(batch=64):
    sample = Sampler()
    channels = [(1, 8), (8, 16), (16, 32)]
    blocks = [(sample.convolution(inputs, outputs, 3), _normalization(outputs)) for inputs, outputs in channels]
    return (blocks, sample.dense(32 * 4 * 4, CLASSES)), sample.normal(batch, 1, 28, 28), sample.labels(batch)


def transformer(batch=8, length=128, width=128, layers=4, vocabulary=256):
    sample = Sampler()
    blocks = [
        {
            "attention_norm": _normalization(width),
            "query_key_value": sample.dense(width, 3 * width),
            "attention_output": sample.dense(width, width),
            "mlp_norm": _normalization(width),
            "widen": sample.dense(width, 4 * width),
            "narrow": sample.dense(4 * width, width),
        }
        for _ in range(layers)
    ]
    embeddings = sample.normal(vocabulary, width, deviation=0.1)
    positions = sample.normal(length, width, deviation=0.1)
    parameters = embeddings, positions, blocks, sample.dense(width, vocabulary)
    tokens, targets = (sample.labels(batch, length, classes=vocabulary) for _ in range(2))
    return parameters, tokens, targets


def lstm(batch=32, length=100, features=32):
    sample = Sampler()
    gates = 4 * LSTM_WIDTH
    layers = sample.dense(features, gates), sample.dense(LSTM_WIDTH, gates), sample.dense(LSTM_WIDTH, CLASSES)
    return layers, sample.normal(length, batch, features), sample.labels(batch)
