"""A model whose layers, embedding table and optimiser state are sharded, so each rank needs less memory as ranks are
added. It learns to predict the token that follows another.

    python examples/sharded.py
    mpiexec -n 4 python examples/sharded.py
"""

import argparse
import os
import resource
import sys

import numpy as np

import fjax
from fjax import distributed, layers, nn, optim, random
from fjax.distributed import Gathered, ShardedEmbedding
from fjax.experimental.multihost_utils import process_allgather
from fjax.sharding import Mesh, NamedSharding, PartitionSpec

CLASSES, BATCH = 16, 96


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=int(os.getenv("FJAX_MAX_STEPS", "").strip() or 30))
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--depth", type=int, default=16)
    parser.add_argument("--rows", type=int, default=20_000, help="of the embedding table")
    options = parser.parse_args()

    distributed.initialize()
    rank, ranks, devices = fjax.process_index(), fjax.process_count(), fjax.device_count()
    by_rows = NamedSharding(Mesh(fjax.devices(), ("ranks",)), PartitionSpec("ranks"))
    report = print if rank == 0 else lambda *_: None
    block = Gathered(layers.Residual(layers.LayerNorm(), nn.relu, layers.Dense(options.width)))
    model = layers.Sequential(
        ShardedEmbedding(options.rows, options.width),
        *[block] * options.depth,
        layers.LayerNorm(),
        Gathered(layers.Dense(CLASSES)),
    )
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adam(2e-4))

    @fjax.jit  # Compiled together with `shard`, `init` computes only this rank's parts.
    def initialise(key):
        params, _ = model.init(key, np.zeros(1, np.int32))
        return distributed.shard((params, optimizer.init(params)), min_size=options.width + 1)

    def loss(params, tokens):
        logits, _ = model.apply(params, {}, tokens)
        return -(nn.log_softmax(logits) * nn.one_hot((tokens + 1) % CLASSES, CLASSES)).sum(-1).mean()

    def step(state, tokens):
        params, moments = state
        value, gradients = fjax.value_and_grad(loss)(params, tokens)
        updates, moments = optimizer.update(gradients, moments, params)
        return (optim.apply_updates(params, updates), moments), value

    state = initialise(random.key(0))
    step = fjax.jit(step, out_shardings=(fjax.tree.map(lambda x: x.sharding, state), None), donate_argnums=0)
    rng = np.random.default_rng(0)
    common = rng.integers(options.rows, size=200)
    for number in range(1, options.steps + 1):
        tokens = rng.choice(common, max(BATCH // devices, 1) * devices).astype(np.int32)  # The same on every rank.
        state, value = step(state, fjax.device_put(tokens, by_rows))
        if number % 10 == 0 or number in (1, options.steps):
            report(f"step {number}: loss {value:.4f}")

    held = sum(shard.data.nbytes for x in fjax.tree.leaves(state) for shard in x.addressable_shards)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    held, peak = process_allgather(np.array([held, peak]) / 1e6).max(0)
    report(f"memory per rank, of {ranks}: {held:.0f} MB of parameters and optimiser state, {peak:.0f} MB at the peak")


if __name__ == "__main__":
    main()
