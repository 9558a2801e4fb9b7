"""Softmax regression on digits. The same script runs alone, and as `mpiexec -n 2 python distributed.py`.

FJAX_MAX_STEPS sets the number of steps, which is otherwise that of 15 epochs. With FJAX_LOGDIR, it saves checkpoints
there and resumes from them, and with fjax[tensorboard] it also writes summaries and histograms of the weights.
"""

import argparse
import os
import sys

import fjax
import fjax.numpy as jnp
from fjax import data, losses, metrics, optim, train


def init(key):
    return {"weights": jnp.zeros((784, 10)), "biases": jnp.zeros(10)}, {}


def evaluate(params, state, batch):
    logits = batch.images.reshape(-1, 784) / 255 @ params["weights"] + params["biases"]
    return {
        "loss": losses.softmax_cross_entropy(logits, batch.labels),
        "accuracy": metrics.accuracy(logits, batch.labels),
    }


def step(params, state, key, batch):
    scores = evaluate(params, state, batch)
    return scores["loss"], state, scores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mode", choices=["sync", "async"], default="sync", help="default: %(default)s")
    options = parser.parse_args()
    fjax.distributed.initialize()
    digits, test = data.mnist.load()
    validation, training = fjax.tree.map(lambda x: x[:500], digits), fjax.tree.map(lambda x: x[500:], digits)
    # Every rank reads the same batches. In sync mode they split each one, and in async mode the workers take turns.
    epochs = None if os.environ.get("FJAX_MAX_STEPS", "").strip() else 15
    batches = data.from_arrays(training).shuffle(seed=0).batch(100).repeat(epochs)

    def report(progress):
        if progress.rank == 0:
            print(f"trained for {progress.step} steps, with staleness up to {max(progress.staleness, default=0)}")
            print(f"test accuracy: {evaluate(progress.params, progress.state, test)['accuracy']:.1%}")

    train.run(
        init,
        step,
        optim.adagrad(0.01),
        batches,
        mode=options.mode,
        evaluate=evaluate,
        validation=data.from_arrays(validation).batch(100),
        evaluate_every=200,
        histograms=True,
        hooks=[train.print_progress(200)],
        after_training=report,
    )


if __name__ == "__main__":
    try:
        main()
    except (fjax.errors.ArgumentError, train.CheckpointError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
