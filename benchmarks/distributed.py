"""Trains LeNet on two one-core ranks, together and apart; times messages; and fits a cost model for more ranks.

It starts `mpiexec` itself, once over shared memory and once over TCP on the loopback interface. It needs fjax[mpi].
"""

import argparse
import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

import fjax
import fjax.alias
import fjax.numpy as jnp
from fjax import lax
from fjax.experimental.multihost_utils import process_allgather, sync_global_devices

TRANSPORTS = {  # In MPICH's terms.
    "shared memory": {},
    "TCP": {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"},
}
MESSAGE_BYTES = [4, 4096, 65_536, 1 << 20, 4 << 20, 16 << 20]
RANKS = [2, 8, 16, 32, 64, 128, 256]


def times_of(step, count):
    sync_global_devices("timing")
    moments = [perf_counter()]
    for _ in range(count):
        step()
        moments.append(perf_counter())
    return np.diff(moments)


def lenet_steps(batch):
    """A step on this rank alone, one with averaged gradients, the bytes of those, and the messages that they take."""
    fjax.alias.install()
    from suites.core import in_jax, inputs
    from suites.core.jax_training import cross_entropy

    parameters, images, labels = fjax.tree.map(jnp.array, inputs.lenet(batch))

    def advance(parameters, images, labels, average=lambda gradients: gradients):
        gradients = fjax.grad(lambda p: cross_entropy(in_jax.lenet(p, images), labels))(parameters)
        return fjax.tree.map(lambda p, g: p - 0.01 * g, parameters, average(gradients))

    def stepper(compiled, *data):
        state = [fjax.tree.map(jnp.copy, parameters)]
        return lambda: state.append(compiled(state.pop(), *data))

    averaged = partial(advance, average=partial(lax.pmean, axis_name="ranks"))
    together = fjax.pmap(averaged, "ranks", in_axes=(None, 0, 0), out_axes=None, donate_argnums=0)
    text = together.lower(parameters, images[None], labels[None]).as_text("optimized")
    return (
        stepper(fjax.jit(advance, donate_argnums=0), images, labels),
        stepper(together, images[None], labels[None]),
        sum(leaf.nbytes for leaf in fjax.tree.leaves(parameters)),
        text.count("rank_reduce"),
    )


def message_seconds(size):
    """Of one psum inside a compiled loop, with the comparison that goes before it."""
    count = int(np.clip((32 << 20) // size, 4, 500))
    loop = fjax.pmap(lambda x: lax.fori_loop(0, count, lambda _, y: lax.pmean(y, "ranks"), x), "ranks")
    x = loop(jnp.ones((1, size // 4)))
    return np.median(times_of(lambda: loop(x), 7)) / count


def measure(options):
    fjax.distributed.initialize()
    say = print if fjax.process_index() == 0 else lambda *_: None
    *steps, size, messages = lenet_steps(options.batch)
    for step in steps:
        times_of(step, 3)
    rounds = [[process_allgather(times_of(step, options.steps)) for step in steps] for _ in range(options.rounds)]
    apart, together = np.moveaxis(np.array(rounds, np.float64), 1, 0)  # By round, rank and step.
    rates = lambda times: (options.batch / times.mean(-1)).sum(-1)
    shares = rates(together) / rates(apart)
    say(f"  LeNet, {options.batch} images a rank: {size / 1e6:.1f} MB of gradients in {messages} messages")
    say(f"  images a second: {np.median(rates(apart)):.0f} apart, {np.median(rates(together)):.0f} together")
    say(f"  share: {np.median(shares):.0%} in the median round, from {shares.min():.0%} to {shares.max():.0%}")

    seconds = np.array([message_seconds(each) for each in MESSAGE_BYTES])
    terms = np.array([[1, each] for each in MESSAGE_BYTES]) / seconds[:, None]  # So that relative errors count.
    latency, per_byte = np.linalg.lstsq(terms, np.ones(len(seconds)))[0]
    say("  psum: " + ", ".join(f"{n:,} B {t * 1e6:.0f} µs" for n, t in zip(MESSAGE_BYTES, seconds)))
    error = np.abs(terms @ [latency, per_byte] - 1).max()
    say(f"  fit: {latency * 1e6:.1f} µs and {1e-9 / per_byte:.2f} GB/s, off by at most {error:.0%}")

    # A step waits for its slowest rank. Each rank's time is drawn from those measured apart, relative to their round.
    spread = (apart / apart.mean((1, 2), keepdims=True)).ravel()
    compute, rng, predicted = np.median(apart.mean((1, 2))), np.random.default_rng(0), []
    for ranks in RANKS:
        slowest = compute * rng.choice(spread, (2000, ranks)).max(1).mean()
        sending = (messages + 0.5) * latency * math.ceil(math.log2(ranks)) + 2 * (1 - 1 / ranks) * size * per_byte
        predicted.append(f"{ranks}: {compute / (compute + sending):.0%} ({compute / (slowest + sending):.0%})")
    say(f"  model for a step of {compute * 1e3:.0f} ms, with even ranks (with this spread): {', '.join(predicted)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=100)
    parser.add_argument("--steps", type=int, default=10, help="in each turn")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--as-rank", action="store_true", help="measure in a job that you have launched yourself")
    if (options := parser.parse_args()).as_rank:
        measure(options)
    else:
        for name, variables in TRANSPORTS.items():
            print(f"Over {name}:", flush=True)
            launcher = Path(sys.executable).with_name("mpiexec")
            command = [launcher if launcher.exists() else "mpiexec", "-n", "2", sys.executable, *sys.argv, "--as-rank"]
            environment = os.environ | variables | {"FJAX_NUM_THREADS": "1", "FJAX_PLATFORM": "cpu"}
            subprocess.run(command, env=environment, check=True)
