"""Times what must not degrade: compiles of large programs, indexed updates, interrupts, idling and busy neighbours."""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from timeit import repeat

os.environ |= {"FJAX_CACHE": "0", "FJAX_PLATFORM": "cpu"}

import numpy as np

import fjax
import fjax.numpy as jnp
from fjax import lax


def chain(count):
    def function(x):
        for number in range(count // 2):
            x = jnp.sin(x) + number
        return x

    return function, jnp.ones(100)


def diamonds(count):
    def function(x):
        for _ in range(count // 4):
            x = jnp.tanh(x) * x[::-1] + x
        return x

    return function, jnp.ones(100)


def gradient(count):
    function, x = chain(count)
    return fjax.grad(lambda y: function(y).sum()), x


def leaves(count):
    return lambda tree: [x * 2 + 1 for x in tree], [jnp.ones(1 + number % 50) for number in range(count)]


def constant(count):
    table = np.random.default_rng(0).random((count, 5000), np.float32)  # 200 MB for 10,000.
    return lambda x: table @ x, jnp.ones(5000)


def compiles():
    print("Seconds to the first result, at sizes 2,500 and 10,000. Linear growth is a ratio of 4.")
    fjax.jit(lambda x: jnp.sin(x) @ x)(jnp.ones(9))
    for make in (chain, diamonds, gradient, leaves, constant):
        seconds = []
        for count in (2500, 10_000):
            function, argument = make(count)
            start = time.process_time()
            fjax.jit(function)(argument)
            seconds.append(time.process_time() - start)
        print(f"  {make.__name__:10}{seconds[0]:7.2f}{seconds[1]:7.2f}{seconds[1] / seconds[0]:7.1f}", flush=True)


def updates():
    print("Nanoseconds for each further turn of a loop that updates one element, in arrays of 1,000 and 1,000,000.")

    def loop(turns):
        return lambda x: lax.fori_loop(0, turns, lambda i, y: y.at[i * 7 % 999].set(y[i % 999] * 0.5 + 1), x).sum()

    for name, transform in [("value", lambda f: f), ("gradient", fjax.grad)]:
        each = []
        for x in (jnp.ones(1000), jnp.ones(1_000_000)):
            short, long = (fjax.jit(transform(loop(turns))) for turns in (1000, 201_000))
            first, second = (
                min(repeat(lambda f=f, x=x: f(x), timer=time.process_time, number=1, repeat=3)) for f in (short, long)
            )
            each.append((second - first) / 200_000 * 1e9)
        print(f"  {name:10}{each[0]:7.1f}{each[1]:7.1f}", flush=True)


def interrupts():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    endless = fjax.jit(lambda m: lax.while_loop(lambda m: m[0, 0] < 2, lambda m: jnp.tanh(m @ m), m))
    product = fjax.jit(lambda m: m @ m)
    for name, function, x in [
        ("an endless loop", endless, jnp.ones((300, 300))),
        ("one product", product, jnp.ones((8000, 8000))),
    ]:
        compiled, start = function.lower(x).compile(), time.perf_counter()
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            compiled(x)
            time.sleep(1)
        except KeyboardInterrupt:
            print(f"Ctrl-C stops {name} after {time.perf_counter() - start - 0.5:.2f} s.")


def step_seconds():
    loss = lambda w, x: (jnp.tanh(x @ w[0]) @ w[1]).var()
    step, arguments = fjax.jit(fjax.grad(loss)), ([jnp.ones((784, 256)), jnp.ones((256, 10))], jnp.ones((100, 784)))
    step(*arguments)
    return min(repeat(lambda: step(*arguments), number=500, repeat=3)) / 500


def neighbours():
    step_seconds()
    time.sleep(0.1)
    start = time.process_time()
    time.sleep(1)
    print(f"An idle second takes {(time.process_time() - start) * 1e3:.1f} ms of processor time.")
    command = [sys.executable, "-c", "import strains; print(strains.step_seconds())"]
    alone = subprocess.check_output(command, cwd=sys.path[0], env=os.environ | {"FJAX_NUM_THREADS": "1"})
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    try:
        print(
            f"With a job on every core, a step takes {step_seconds() / float(alone):.1f} times its quiet time on one."
        )
    finally:
        for process in busy:
            process.kill()
            process.wait()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (compiles, updates, interrupts, neighbours)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    for name in parser.parse_args().parts or parts:
        parts[name]()
