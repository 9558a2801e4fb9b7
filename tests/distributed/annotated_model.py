"""A Flax NNX model with sharding annotations, which trains up to a step, from the latest checkpoint in a folder."""

import sys

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from fjax import distributed, train

folder, last = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize()
mesh = Mesh(np.reshape(jax.devices(), (1, -1)), ("data", "model"))
jax.set_mesh(mesh)


class Network(nnx.Module):
    def __init__(self, rngs):
        split = lambda *names: nnx.with_partitioning(nnx.initializers.lecun_normal(), names)
        self.first = nnx.Linear(5, 12, kernel_init=split(None, "model"), rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.second = nnx.Linear(12, 2, kernel_init=split("model", None), rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(nnx.gelu(self.first(x))))


@nnx.jit
def build():
    model = Network(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.05)), wrt=nnx.Param)


@nnx.jit
def step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - x[:, :2]) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


model, optimizer = both = build()
if (first := train.latest_step(folder)) is not None:
    nnx.update(both, train.restore_checkpoint(folder, nnx.state(both)))
for number in range(first or 0, last):
    x = jax.device_put(np.random.default_rng(number).standard_normal((6, 5), "f4"), NamedSharding(mesh, P("data")))
    loss = step(model, optimizer, x)
    if jax.process_index() == 0:
        print(f"loss {loss:.6f}")
train.save_checkpoint(folder, nnx.state(both), last)

wide = [x for x in jax.tree.leaves(nnx.state(both)) if x.shape == (5, 12)]  # The weights, and Adam's two moments.
assert [x.addressable_shards[0].data.shape for x in wide] == [(5, 12 // jax.device_count())] * 3

gradients = distributed.shard({"w": np.ones((6, 4), "f4")}, "model")
clipped, _ = optax.clip_by_global_norm(1.0).update(gradients, optax.EmptyState())
np.testing.assert_allclose(np.linalg.norm(distributed.unshard(clipped)["w"]), 1, 1e-6)
