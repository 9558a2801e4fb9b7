"""Trains a 784-512-10 perceptron to read handwritten digits. By default it uses the sample that ships with fjax."""

import argparse
import sys

import fjax
from fjax import data, layers, losses, metrics, nn, optim, random

model = layers.Sequential(layers.Flatten(), lambda x: x / 255, layers.Dense(512), nn.relu, layers.Dense(10))
optimizer = optim.sgd(0.1)


def predict(params, images):
    logits, _ = model.apply(params, {}, images)  # These layers keep no state, so it is {} going in and coming out.
    return logits


def loss_of(params, batch):
    return losses.softmax_cross_entropy(predict(params, batch.images), batch.labels)


@fjax.jit
def train_step(params, optimizer_state, batch):
    loss, gradients = fjax.value_and_grad(loss_of)(params, batch)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
    return optim.apply_updates(params, updates), optimizer_state, loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20, metavar="N", help="passes over the data (default: 20)")
    parser.add_argument("--data", metavar="DIR", help="a folder with the four MNIST IDX files, gzipped or not")
    options = parser.parse_args()
    if options.epochs < 0:
        sys.exit(f"error: --epochs must be 0 or more, and is {options.epochs}.")
    training, test = data.mnist.load(options.data)
    batches = data.from_arrays(training).shuffle(seed=0).batch(100)

    params, _ = model.init(random.key(0), training.images[:1])
    optimizer_state = optimizer.init(params)
    for epoch in range(options.epochs):
        mean_loss = metrics.Mean()
        for batch in batches.epoch(epoch):
            params, optimizer_state, loss = train_step(params, optimizer_state, batch)
            mean_loss = mean_loss.update(loss, len(batch.labels))
        print(f"epoch {epoch + 1}: loss {mean_loss.result():.4f}")
    print(f"test accuracy: {metrics.accuracy(predict(params, test.images), test.labels):.1%}")


if __name__ == "__main__":
    try:
        main()
    except data.DataError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
