"""Splits each batch over several devices, the towers. The step is written for the whole batch, as on one device.

One model with batch norm has two heads: one reads a digit, and the other says by how many quarter turns it was rotated.
It uses every GPU, or where there is none, CPU devices.
"""

import argparse
import sys
from functools import partial

import numpy as np

import fjax
from fjax import NamedSharding, P, data, layers, losses, metrics, nn, optim, random

TOWER_BATCH = 32
CPU_TOWERS = 4


def block(features):
    return layers.Conv(features, 3, strides=2, use_bias=False), layers.BatchNorm(), nn.relu


class TwoHeads(layers.Layer):
    trunk = layers.Sequential(lambda x: x[..., None] / 255, *block(16), *block(32), *block(64), layers.Flatten())
    digit, turns = layers.Dense(10), layers.Dense(4)

    def forward(self, scope, images):
        features = scope.apply("trunk", self.trunk, images)
        return scope.apply("digit", self.digit, features), scope.apply("turns", self.turns, features)


model = TwoHeads()
optimizer = optim.adam(0.004)


# Every tower has the whole state, so the compiler sums their gradients and their batch statistics.
@partial(fjax.jit, donate_argnums=0)
def train_step(state, batch):
    params, statistics, optimizer_state = state
    images, *answers = batch

    def loss_of(params):
        heads, next_statistics = model.apply(params, statistics, images, training=True)
        return sum(map(losses.softmax_cross_entropy, heads, answers)), next_statistics

    (loss, statistics), gradients = fjax.value_and_grad(loss_of, has_aux=True)(params)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
    return (optim.apply_updates(params, updates), statistics, optimizer_state), loss


def rotated(digits):
    """The images, each turned at random, with their labels and their numbers of quarter turns."""
    turns = np.random.default_rng(0).integers(4, size=len(digits.labels), dtype=np.int32)
    return np.stack(list(map(np.rot90, digits.images, turns))), digits.labels, turns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--towers", type=int, metavar="N", help=f"default: one for each GPU, or else {CPU_TOWERS}")
    parser.add_argument("--epochs", type=int, default=6, metavar="N", help="passes over the data (default: 6)")
    options = parser.parse_args()
    if options.epochs < 1:
        sys.exit(f"error: --epochs must be 1 or more, and is {options.epochs}.")
    is_cpu = fjax.default_backend() == "cpu"
    training, test = map(rotated, data.mnist.load())
    most = len(training[0]) // TOWER_BATCH if is_cpu else fjax.local_device_count()
    towers = options.towers if options.towers is not None else CPU_TOWERS if is_cpu else most
    if not 1 <= towers <= most:
        sys.exit(f"error: --towers must be from 1 to {most}, and is {towers}.")
    if is_cpu:
        fjax.config.update("jax_num_cpu_devices", towers)
    mesh = fjax.sharding.Mesh(fjax.local_devices()[:towers], "towers")
    print("towers:", *mesh.devices)

    params, statistics = model.init(random.key(0), training[0][:1])
    state = fjax.device_put((params, statistics, optimizer.init(params)), NamedSharding(mesh, P()))
    batches = data.from_arrays(training).shuffle(seed=0).batch(towers * TOWER_BATCH, drop_remainder=True)
    for step, batch in enumerate(batches.repeat(options.epochs), 1):
        state, loss = train_step(state, fjax.device_put(batch, NamedSharding(mesh, P("towers"))))
        if step % len(batches) == 0:
            print(f"epoch {step // len(batches)}: loss {loss:.4f}")
    (digits, turns), _ = fjax.jit(partial(model.apply, training=False))(*state[:2], test[0])
    print(f"rotation accuracy: {metrics.accuracy(turns, test[2]):.1%}")
    print(f"test accuracy: {metrics.accuracy(digits, test[1]):.1%}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
