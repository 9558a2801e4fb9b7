"""Trains with Adam, and reports as it goes in a picture and to TensorBoard. It needs fjax[plot,tensorboard]."""

import argparse
import shlex
import sys
from pathlib import Path

import fjax
from fjax import data, layers, losses, metrics, nn, optim, random, train

model = layers.Sequential(
    layers.Flatten(), lambda x: x / 255, layers.Dense(200), nn.relu, layers.Dense(200), nn.relu, layers.Dense(10)
)
optimizer = optim.adam(1e-3)


@fjax.jit
def measure(params, batch):
    logits, _ = model.apply(params, {}, batch.images)
    return losses.softmax_cross_entropy(logits, batch.labels), metrics.accuracy(logits, batch.labels)


@fjax.jit
def train_step(params, optimizer_state, batch):
    (loss, accuracy), gradients = fjax.value_and_grad(measure, has_aux=True)(params, batch)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
    return optim.apply_updates(params, updates), optimizer_state, {"train/loss": loss, "train/accuracy": accuracy}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10, metavar="N", help="passes over the data (default: 10)")
    parser.add_argument("--output", type=Path, default="runs/live_curves", metavar="DIR", help="default: %(default)s")
    options = parser.parse_args()
    if options.epochs < 1:
        sys.exit(f"error: --epochs must be 1 or more, and is {options.epochs}.")
    training, test = data.mnist.load()
    # A buffered shuffle holds only so many examples at once, so it also serves a stream that memory cannot hold.
    batches = data.from_arrays(training).shuffle(seed=0, buffer_size=500).batch(64).prefetch()

    params, _ = model.init(random.key(0), training.images[:1])
    optimizer_state, step, picture = optimizer.init(params), 0, options.output / "curves.png"
    with train.SummaryWriter(options.output) as writer, train.Curves(picture) as curves:
        print(f"Watch {picture}, or run: tensorboard --logdir {shlex.quote(str(options.output))}")
        writer.images("digits", training.images[:16], step)
        for epoch in range(options.epochs):
            for batch in batches.epoch(epoch):
                params, optimizer_state, scores = train_step(params, optimizer_state, batch)
                step += 1
                curves.record(step, scores)
                writer.scalars(scores, step)
            loss, accuracy = measure(params, test)
            scores = {"test/loss": loss, "test/accuracy": accuracy}
            curves.record(step, scores)
            writer.scalars(scores, step)
            writer.histogram("params", params, step)
            print(f"epoch {epoch + 1}: test loss {loss:.4f}")
    print(f"test accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    try:
        main()
    except (ModuleNotFoundError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
