"""A small regression for the runner's tests, and the same training in plain NumPy."""

from itertools import pairwise

import numpy as np

import fjax
import fjax.numpy as jnp
from fjax import distributed, losses, optim, train

RATE, MOMENTUM = 0.05, 0.5
_rng = np.random.default_rng(0)
X = _rng.standard_normal((200, 3), dtype=np.float32)
Y = X @ np.float32([1, -2, 3]) + _rng.standard_normal(200, dtype=np.float32) / 10
OPTIMIZER = optim.sgd(RATE, momentum=MOMENTUM)


def init(key):
    return {"w": jnp.zeros(3)}, {"mean": jnp.zeros(3), "calls": 0, "fixed": jnp.float32(0.1)}


def evaluate(params, state, batch):
    x, y = batch
    return {"loss": jnp.mean((x @ params["w"] - y) ** 2), "y": y.mean()}


def step(params, state, key, batch):
    scores = evaluate(params, state, batch)
    mean = 0.9 * state["mean"] + 0.1 * batch[0].mean(0)
    return scores["loss"], {**state, "mean": mean, "calls": state["calls"] + 1}, {"y": scores["y"]}


def noisy_step(params, state, key, batch):
    return step(params, state, key, (batch[0] + fjax.random.normal(key, batch[0].shape) / 10, batch[1]))


def run(data, init=init, step=step, **options):
    return train.run(init, step, OPTIMIZER, data, **options)


def batches(sizes, start=0):
    ends = np.cumsum([start, *sizes])
    return [(X[low:high], Y[low:high]) for low, high in pairwise(ends)]


def shuffled():
    return fjax.data.from_arrays((X, Y)).shuffle(1).batch(10).repeat()


def gradient(w, batch):
    x, y = batch
    return 2 * x.T @ (x @ w - y) / len(x)


def check_trained(progress, joined):
    w, velocity, mean = np.zeros((3, 3))
    for x, y in joined:
        loss, velocity = np.mean((x @ w - y) ** 2), MOMENTUM * velocity + gradient(w, (x, y))
        w, mean = w - RATE * velocity, 0.9 * mean + 0.1 * x.mean(0)
    assert progress.step == progress.state["calls"] == len(joined)
    assert progress.state["fixed"] == np.float32(0.1)
    np.testing.assert_allclose(fjax.distributed.unshard(progress.params)["w"], w, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(progress.state["mean"], mean, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose([progress.metrics["loss"], progress.metrics["y"]], [loss, y.mean()], rtol=1e-4)


def check_evaluated(progress, rows):
    loss = np.mean((X[:rows] @ fjax.distributed.unshard(progress.params)["w"] - Y[:rows]) ** 2)
    np.testing.assert_allclose([progress.evaluation["loss"], progress.evaluation["y"]], [loss, Y[:rows].mean()], 1e-5)


def check_whole_batch():
    """What would go wrong if a device took its own part for the whole."""
    count = fjax.device_count()
    once = lambda init, step, rate, batch: train.run(lambda key: init, step, optim.sgd(rate), [batch])

    penalty = lambda params, state, key, batch: (sum((x**2).sum() for x in fjax.tree.leaves(params)), state, {})
    progress = once((distributed.shard({"w": jnp.ones((2 * count, 4))}), {}), penalty, 0.1, np.ones(count))
    np.testing.assert_allclose(distributed.unshard(progress.params)["w"], 0.8, 1e-6)
    assert progress.metrics["loss"] == 8 * count

    tokens = np.repeat(np.float32([[1, 1, 1, 1], [9, 0, 0, 0]]), count, axis=0)  # Padded with zeros.
    masked = lambda guess, y: losses.squared_error(guess + 0 * y, y, weights=y > 0)
    progress = once((jnp.zeros(()), {}), lambda guess, state, key, y: (masked(guess, y), state, {}), 0.5, tokens)
    np.testing.assert_allclose(progress.params, 2.6, 1e-6)

    least = lambda params, state, key, batch: (params**2, jnp.minimum(state, batch.min()), {})
    assert once((jnp.zeros(()), jnp.float32(1e9)), least, 0.1, np.full(count, 0.5)).state == 0.5

    def measure(guess, state, y):
        return {"each token": (masked(guess, y), (y > 0).sum()), "none": (jnp.nan, 0), "each row": y.sum(1).mean()}

    validation = [tokens[:count], tokens[count:], 0 * tokens]
    scores = train.run(lambda key: (0.0, {}), print, OPTIMIZER, [], evaluate=measure, validation=validation).evaluation
    np.testing.assert_allclose([scores[name] for name in ("each token", "none", "each row")], [17, np.nan, 3.25], 1e-6)


def bits(progress):
    leaves = fjax.tree.leaves((progress.params, progress.state, progress.optimizer_state))
    return b"".join(np.asarray(leaf).tobytes() for leaf in leaves).hex()
