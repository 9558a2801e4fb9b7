"""Trains LeNet to read handwritten digits. By default it uses the MNIST sample that ships with fjax."""

import argparse
import sys

import numpy as np
from tqdm import tqdm

import fjax
import fjax.numpy as fnp
from fjax import lax, nn, random
from fjax.data import DataError, mnist

BATCH_SIZE = 100
LEARNING_RATE = 0.1
DROPOUT_RATE = 0.5
WEIGHT_DEVIATION = 0.1
LAYERS = {"conv1": (5, 5, 1, 32), "conv2": (5, 5, 32, 64), "hidden": (7 * 7 * 64, 512), "output": (512, 10)}


@fjax.jit
def initialize(key):
    """The (weights, biases) of each layer."""
    return {
        name: (WEIGHT_DEVIATION * random.truncated_normal(layer_key, -2, 2, shape), fnp.zeros(shape[-1]))
        for (name, shape), layer_key in zip(LAYERS.items(), random.split(key, len(LAYERS)))
    }


def convolve_and_pool(layer, x):
    weights, biases = layer
    x = lax.conv_general_dilated(x, weights, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return lax.reduce_window(nn.relu(x + biases), -fnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")


def dense(layer, x):
    weights, biases = layer
    return x @ weights + biases


def predict(params, images, dropout_key=None):
    """The logits of each digit, for images of bytes."""
    x = (images[..., None].astype(fnp.float32) - 128) / 255
    x = convolve_and_pool(params["conv1"], x)
    x = convolve_and_pool(params["conv2"], x)
    x = nn.relu(dense(params["hidden"], x.reshape(len(x), -1)))
    if dropout_key is not None:
        x = fnp.where(random.bernoulli(dropout_key, 1 - DROPOUT_RATE, x.shape), x / (1 - DROPOUT_RATE), 0)
    return dense(params["output"], x)


def cross_entropy(params, images, labels, dropout_key):
    log_probabilities = nn.log_softmax(predict(params, images, dropout_key))
    return -fnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()


def train_step(params, key, images, labels):
    key, dropout_key = random.split(key)
    loss, gradients = fjax.value_and_grad(cross_entropy)(params, images, labels, dropout_key)
    return fjax.tree.map(lambda value, gradient: value - LEARNING_RATE * gradient, params, gradients), key, loss


def train(digits, epochs):
    weights_key, key = random.split(random.key(0))
    params, shuffler = initialize(weights_key), np.random.default_rng(0)
    step = fjax.jit(train_step, donate_argnums=0)  # Donated parameters are updated in place.
    # A short batch would give a noisy step, so the digits that are left over wait for the next shuffle.
    batch_count = max(len(digits.labels) // BATCH_SIZE, 1)
    with tqdm(total=epochs * batch_count, unit="batch") as progress:
        for epoch in range(1, epochs + 1):
            progress.set_description(f"epoch {epoch}/{epochs}")
            order = shuffler.permutation(len(digits.labels))[: batch_count * BATCH_SIZE]
            for batch in np.split(order, batch_count):
                params, key, loss = step(params, key, digits.images[batch], digits.labels[batch])
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
                progress.update()
    return params


@fjax.jit
def count_correct(params, images, labels):
    return fnp.sum(predict(params, images).argmax(axis=1) == labels)


def accuracy(params, digits):
    """The share of digits that are read correctly. Batches keep the memory that it needs small."""
    batches = [slice(start, start + BATCH_SIZE) for start in range(0, len(digits.labels), BATCH_SIZE)]
    correct = sum(int(count_correct(params, digits.images[batch], digits.labels[batch])) for batch in batches)
    return correct / len(digits.labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6, metavar="N", help="passes over the data (default: 6)")
    parser.add_argument("--data", metavar="DIR", help="a folder with the four MNIST IDX files, gzipped or not")
    options = parser.parse_args()
    if options.epochs < 0:
        sys.exit(f"error: --epochs must be 0 or more, and is {options.epochs}.")
    try:
        training_digits, test_digits = mnist.load(options.data)
    except DataError as error:
        sys.exit(f"error: {error}")
    params = train(training_digits, options.epochs)
    print(f"test accuracy: {accuracy(params, test_digits):.1%}")


if __name__ == "__main__":
    main()
