"""Measures `jit` over a mesh of processes, and fits a cost model for more of them. It needs fjax[mpi].

speed   Trains LeNet on two one-core ranks, together and apart, and times messages: over shared memory, and over TCP.
jax     Trains it in the same way on two processes of JAX.
memory  Trains a model with sharded weights and Adam state, in one process and on four ranks.
"""

import argparse
import importlib.util
import math
import os
import resource
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

TRANSPORTS = {  # In MPICH's terms.
    "shared memory": {},
    "TCP": {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"},
}
MESSAGE_BYTES = [4, 4096, 65_536, 1 << 20, 4 << 20, 16 << 20]
RANKS = [2, 8, 64, 1024]
PARTS = ["speed", "jax", "memory"]


def say(text):
    if jax.process_index() == 0:
        print(f"  {text}", flush=True)


def on_mesh(*spec):
    mesh = jax.make_mesh((jax.device_count(),), ("ranks",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.NamedSharding(mesh, jax.P(*spec))


def times_of(step, count):
    multihost_utils.sync_global_devices("timing")
    moments = [perf_counter()]
    for _ in range(count):
        jax.block_until_ready(step())
        moments.append(perf_counter())
    return np.diff(moments)


def train_lenet(options):
    """The times of the steps apart, by round, rank and step; the bytes of the parameters; and the lowered step."""
    from suites.core import in_jax, inputs
    from suites.core.jax_training import cross_entropy

    @partial(jax.jit, donate_argnums=0)
    def advance(parameters, images, labels):
        gradients = jax.grad(lambda p: cross_entropy(in_jax.lenet(p, images), labels))(parameters)
        return jax.tree.map(lambda p, g: p - 0.01 * g, parameters, gradients)

    def step(arguments):
        arguments[0] = advance(*arguments)
        return arguments[0]

    parameters, *batch = inputs.lenet(options.batch)
    spread = lambda sharding, tree: jax.tree.map(partial(jax.make_array_from_process_local_data, sharding), tree)
    own = jax.tree.map(jax.numpy.array, [parameters, *batch])
    shared = [spread(on_mesh(), parameters), *spread(on_mesh("ranks"), batch)]
    steps = [partial(step, own), partial(step, shared)]
    for each in steps:
        times_of(each, 3)
    timed = lambda each: multihost_utils.process_allgather(times_of(each, options.steps).astype("float32"))
    apart, together = np.moveaxis(np.array([list(map(timed, steps)) for _ in range(options.rounds)], float), 1, 0)
    rates = lambda times: (options.batch / times.mean(-1)).sum(-1)
    shares = rates(together) / rates(apart)
    say(f"images a second: {np.median(rates(apart)):.0f} apart, {np.median(rates(together)):.0f} together")
    say(f"share: {np.median(shares):.0%} in the median round, from {shares.min():.0%} to {shares.max():.0%}")
    return apart, sum(leaf.nbytes for leaf in jax.tree.leaves(parameters)), advance.lower(*shared)


def message_seconds(size):
    """Of one all-reduce inside a compiled loop, with the comparison that goes before it."""
    count, ranks = int(np.clip((32 << 20) // size, 4, 500)), jax.device_count()
    average = lambda _, y: jax.numpy.broadcast_to(y.mean(0), y.shape)
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, count, average, x), out_shardings=on_mesh("ranks"))
    x = loop(jax.device_put(np.ones((ranks, size // 4), "float32"), on_mesh("ranks")))
    return np.median(times_of(lambda: loop(x), 7)) / count


def measure_speed(options):
    apart, size, lowered = train_lenet(options)
    messages = lowered.as_text("optimized").count("rank_reduce")
    say(f"{options.batch} images a rank: {size / 1e6:.1f} MB of gradients in {messages} messages")

    seconds = np.array([message_seconds(each) for each in MESSAGE_BYTES])
    terms = np.array([[1, each] for each in MESSAGE_BYTES]) / seconds[:, None]  # So that relative errors count.
    latency, per_byte = np.linalg.lstsq(terms, np.ones(len(seconds)))[0]
    say("all-reduce: " + ", ".join(f"{n:,} B {t * 1e6:.0f} µs" for n, t in zip(MESSAGE_BYTES, seconds)))
    error = np.abs(terms @ [latency, per_byte] - 1).max()
    say(f"fit: {latency * 1e6:.1f} µs and {1e-9 / per_byte:.2f} GB/s, off by at most {error:.0%}")

    # A step waits for its slowest rank. Each rank's time is drawn from those measured apart, relative to their round.
    spread = (apart / apart.mean((1, 2), keepdims=True)).ravel()
    compute, rng, predicted = np.median(apart.mean((1, 2))), np.random.default_rng(0), []
    for ranks in RANKS:
        slowest = compute * rng.choice(spread, (2000, ranks)).max(1).mean()
        sending = (messages + 0.5) * latency * math.ceil(math.log2(ranks)) + 2 * (1 - 1 / ranks) * size * per_byte
        predicted.append(f"{ranks}: {compute / (compute + sending):.0%} ({compute / (slowest + sending):.0%})")
    say(f"projection for a step of {compute * 1e3:.0f} ms, with even ranks (with this spread): {', '.join(predicted)}")


def measure_memory(options):
    """Each weight and its moments are split by rows, and so is the batch."""
    from suites.core.jax_training import adam

    rows, width = on_mesh("ranks"), options.width

    @partial(jax.jit, out_shardings=rows)
    def initialise():
        weights = [jax.random.normal(jax.random.key(layer), (width, width)) / width**0.5 for layer in range(16)]
        return weights, *(list(map(jax.numpy.zeros_like, weights)) for _ in range(2))

    def loss(weights, x):
        for weight in weights:
            x = jax.numpy.tanh(x @ weight)
        return (x**2).mean()

    @partial(jax.jit, out_shardings=rows, donate_argnums=0)
    def advance(state, x, count):
        return adam(1e-3).update(state[0], jax.grad(loss)(state[0], x), count, *state[1:])

    state, x = initialise(), jax.device_put(np.ones((32, width), "float32"), rows)
    for count in (1, 2, 3):
        state = advance(state, x, count)
    held = sum(shard.data.nbytes for leaf in jax.tree.leaves(state) for shard in leaf.addressable_shards)
    temporary = advance.lower(state, x, 1).compile().memory_analysis().temp_size_in_bytes
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    held, temporary, peak = multihost_utils.process_allgather(np.float32([held, temporary, peak]) / 1e6).max(0)
    say(f"in each: {held:.0f} MB of state, {temporary:.0f} MB of a step's temporaries, {peak:.0f} MB resident at most")


def join(options):
    """Both libraries then run the same code, as `jax`."""
    global jax, multihost_utils
    rank = int(os.getenv("PMI_RANK", os.getenv("OMPI_COMM_WORLD_RANK", "0")))
    if hasattr(os, "sched_setaffinity") and options.as_rank != "memory":
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
    if options.as_rank != "jax":
        importlib.import_module("fjax.alias").install()
    import jax
    from jax.experimental import multihost_utils

    if options.as_rank == "jax":
        address = f"127.0.0.1:{options.port}"
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    else:
        jax.distributed.initialize()


def launch(title, ranks, *arguments, **variables):
    print(f"{title}:", flush=True)
    launcher = Path(sys.executable).with_name("mpiexec")
    command = [launcher if launcher.exists() else "mpiexec", "-n", str(ranks), sys.executable, *sys.argv]
    environment = os.environ | variables | {"FJAX_NUM_THREADS": "1", "FJAX_PLATFORM": "cpu", "JAX_PLATFORMS": "cpu"}
    subprocess.run([*command, "--as-rank", *arguments], env=environment, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--batch", type=int, default=100, help="on each rank")
    parser.add_argument("--steps", type=int, default=10, help="in each turn")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--width", type=int, default=1536, help="of the 16 layers whose memory is measured")
    in_own_job = "measure in a job that you have launched yourself"
    parser.add_argument("--as-rank", nargs="?", const="speed", choices=PARTS, help=in_own_job)
    parser.add_argument("--port", help=argparse.SUPPRESS)
    if (options := parser.parse_args()).as_rank:
        join(options)
        {"speed": measure_speed, "jax": train_lenet, "memory": measure_memory}[options.as_rank](options)
        return
    for name, variables in TRANSPORTS.items() if "speed" in options.only else ():
        launch(f"LeNet over {name}", 2, "speed", **variables)
    if "jax" in options.only and importlib.util.find_spec("jaxlib"):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        launch("LeNet in JAX, over Gloo", 2, "jax", "--port", str(port))
    for ranks in (1, 4) if "memory" in options.only else ():
        launch(f"Memory of {ranks} process{'es' * (ranks > 1)}", ranks, "memory")


if __name__ == "__main__":
    main()
