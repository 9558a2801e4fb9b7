"""Measures what a race does not: the start of a new process, peak memory, larger batches and a second thread.

Every figure comes from a process of its own, on the CPU. The last section needs two cores.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from operator import itemgetter

BATCHES = {"lenet_train": 100, "transformer_train": 8}


def child(framework: str, name: str, batch: int, seconds: float) -> None:
    """Runs one step. With `seconds`, it then waits for a line, so that several can start together, and times more."""
    import measure
    import suites

    harness = measure.start(framework, "cpu")
    step = measure.find_workload(framework, *suites.select([name]))(batch)
    harness.wait(step())
    print(flush=True)
    if seconds:
        sys.stdin.readline()
        duration = measure.time_steps(step, harness, seconds).step
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps({"step": duration, "peak": peak}))


def launch(framework: str, name: str, batch: int, seconds: float, **variables: str) -> subprocess.Popen[str]:
    """Returns once the first step has ended."""
    command = [sys.executable, __file__, "--child", json.dumps([framework, name, batch, seconds])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, env=os.environ | variables, text=True, **pipes)
    if not process.stdout.readline():
        sys.exit(f"{name} failed on {framework}.")
    return process


def run(framework: str, name: str, batch: int, seconds: float, copies: int = 1, **variables: str) -> list[dict]:
    processes = [launch(framework, name, batch, seconds, FJAX_CACHE="0", **variables) for _ in range(copies)]
    for process in processes:
        print(file=process.stdin, flush=True)
    return [json.loads(process.communicate()[0]) for process in processes]


def start_up(framework: str, cache: str) -> float:
    began = time.perf_counter()
    process = launch(framework, "lenet_train", BATCHES["lenet_train"], 0, FJAX_CACHE="1", FJAX_CACHE_DIR=cache)
    seconds = time.perf_counter() - began
    process.communicate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="the best counts (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=1, metavar="S", help="for each timing (default: %(default)s)")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return child(*options.child)
    rounds, seconds, peers = range(options.rounds), options.seconds, [x for x in ("jax", "torch") if find_spec(x)]

    with tempfile.TemporaryDirectory() as cache:
        cold, warm = start_up("fjax", cache), min(start_up("fjax", cache) for _ in rounds)
        print(f"From a new process to the end of LeNet's first step: {cold:.2f} s, or {warm:.2f} s with a warm cache")
        if "jax" in peers:
            theirs = min(start_up("jax", cache) for _ in rounds)
            print(f"  JAX: {theirs:.2f} s, {theirs / warm:.1f} times that")

    for name, batch in BATCHES.items():
        best = partial(min, key=itemgetter("step"))
        small, large = (best(run("fjax", name, size, seconds)[0] for _ in rounds) for size in (batch, 10 * batch))
        peaks = {"fjax": small["peak"]} | {peer: run(peer, name, batch, seconds)[0]["peak"] for peer in peers}
        print(f"{name}\n  peak memory: " + ", ".join(f"{who} {peak / 1e6:.0f} MB" for who, peak in peaks.items()))
        growth = {what: large[what] / small[what] for what in small}
        print(f"  ten times the batch: {growth['step']:.1f} times the time, {growth['peak']:.1f} times the memory")
        rates: dict[int, float] = {1: 0, 2: 0}  # Steps in a second, by the number of copies.
        for _ in rounds:
            for copies in rates:
                results = run("fjax", name, batch, seconds, copies, FJAX_NUM_THREADS=str(2 // copies))
                rates[copies] = max(rates[copies], sum(1 / result["step"] for result in results))
        print(f"  two threads reach {rates[1] / rates[2]:.0%} of the throughput of two one-thread copies")
    return None


if __name__ == "__main__":
    main()
