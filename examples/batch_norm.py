"""Trains strided convolutions with batch norm, by momentum at a rate that warms up and then decays."""

import argparse
import sys
from functools import partial

import fjax
from fjax import data, layers, losses, metrics, nn, optim, random

# With and without `jit`, sums round differently. In float32 that soon tips some value over the leaky ReLU's bend, and
# the two runs drift apart in the third decimal. In float64 they print the same losses to the end.
fjax.config.update("jax_enable_x64", True)
DTYPE = "float64"


def block(features):
    convolution = layers.Conv(features, 3, strides=2, use_bias=False, param_dtype=DTYPE)
    return convolution, layers.BatchNorm(param_dtype=DTYPE), nn.leaky_relu


model = layers.Sequential(
    lambda images: images[..., None].astype(DTYPE) / 255,
    *block(16),
    *block(32),
    *block(64),
    layers.Flatten(),
    layers.Dense(10, param_dtype=DTYPE),
)


def train_step(optimizer, params, statistics, optimizer_state, batch):
    def loss_of(params):
        logits, next_statistics = model.apply(params, statistics, batch.images, training=True)
        return losses.softmax_cross_entropy(logits, batch.labels), next_statistics

    (loss, statistics), gradients = fjax.value_and_grad(loss_of, has_aux=True)(params)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
    return optim.apply_updates(params, updates), statistics, optimizer_state, loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2, metavar="N", help="passes over the data (default: 2)")
    parser.add_argument("--eager", action="store_true", help="run the step one operation at a time, without jit")
    options = parser.parse_args()
    if options.epochs < 1:
        sys.exit(f"error: --epochs must be 1 or more, and is {options.epochs}.")
    training, test = data.mnist.load()
    batches = data.from_arrays(training).shuffle(seed=0).batch(100, drop_remainder=True).repeat(options.epochs)

    warmup_steps = len(batches) // 5
    schedule = optim.linear_warmup(optim.cosine_decay_schedule(0.05, len(batches) - warmup_steps), warmup_steps)
    optimizer = optim.sgd(schedule, momentum=0.9)
    step = partial(train_step, optimizer) if options.eager else fjax.jit(partial(train_step, optimizer))

    params, statistics = model.init(random.key(0), training.images[:1])
    optimizer_state = optimizer.init(params)
    for number, batch in enumerate(batches):
        rate = optim.learning_rate(optimizer_state)
        params, statistics, optimizer_state, loss = step(params, statistics, optimizer_state, batch)
        if number % 20 == 0:
            print(f"step {number}: rate {rate:.4f}, loss {loss:.6f}")
    logits, _ = model.apply(params, statistics, test.images, training=False)  # With the running statistics.
    print(f"test accuracy: {metrics.accuracy(logits, test.labels):.1%}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
