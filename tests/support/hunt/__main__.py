"""A long hunt. From the folder `tests/support`: python -m hunt 1000 21000 --jobs 8

It prints each seed that fails, shrunk, and then how many programs went each way and held each primitive.
A crash names its seed, which `--jobs 0 --fork` then shrinks.
"""

import argparse
import gc
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

os.environ |= {"FJAX_CACHE": "0", "FJAX_PLATFORM": "cpu", "JAX_PLATFORMS": "cpu"}

_BATCH = 250  # Seeds in one process, which keeps JAX's caches small.


def hunt(seeds, ways, forks):
    from hunt import programs, sharding
    from hunt.comparing import WAYS, difference, difference_in_child, noting_primitives, report, share_of

    generate = programs.generate if sharding.WAYS.keys().isdisjoint(ways) else sharding.generate
    gc.freeze()
    for seed in seeds:
        program, chosen = generate(seed), list(WAYS) if ways == ["all"] else ways or share_of(seed)
        with noting_primitives() as names:
            for problem in filter(
                None, (report(program, way, difference_in_child if forks else difference) for way in chosen)
            ):
                print(problem, flush=True)
        print("@", "programs", *(f"way:{way}" for way in chosen), *names, flush=True)


def supervise(seeds, ways):
    """The lines that report faults, and what each program counts for. After a crash it goes on with the next seed."""
    faults, counted = [], []
    while seeds:
        command = ["-m", "hunt", str(seeds.start), str(seeds.stop), "--jobs", "0", "--ways", *ways]
        done = subprocess.run([sys.executable, "-X", "faulthandler", *command], capture_output=True, text=True)
        lines = done.stdout.splitlines()
        finished = [line.split()[1:] for line in lines if line.startswith("@")]
        faults, counted = faults + [line for line in lines if not line.startswith("@")], counted + finished
        if done.returncode:
            last = seeds[min(len(finished), len(seeds) - 1)]
            trace = done.stderr.partition("Extension modules")[0][-3000:]
            faults.append(f"Seed {last} ended its process with the status {done.returncode}:\n{trace}")
        seeds = seeds[len(finished) + 1 :]
    return faults, counted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--jobs", type=int, default=1, help="processes; 0 hunts in this one")
    ways = "of avx512, avx2, donating, eager, jax, cuda and forced; or all. By default each seed takes its share"
    ways += ". On meshes: simulated, gpus, and under mpiexec with --jobs 0, job"
    parser.add_argument("--ways", nargs="*", default=[], help=ways)
    parser.add_argument("--fork", action="store_true", help="with --jobs 0, shrinks a program that crashes")
    parser.add_argument("--gpu", action="store_true", help="takes a real GPU for the ways cuda and forced")
    options = parser.parse_args()
    if options.gpu:
        from hardware import VARIABLE

        os.environ[VARIABLE] = "cuda"
    seeds, counts, has_failed = range(options.start, options.stop), Counter(), False
    if not options.jobs:
        return hunt(seeds, options.ways, options.fork)
    with ThreadPoolExecutor(options.jobs) as pool:
        batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
        for faults, counted in pool.map(lambda batch: supervise(batch, options.ways), batches):
            print(*faults, sep="\n", end="\n" * bool(faults), flush=True)
            counts.update(name for names in counted for name in names)
            has_failed |= bool(faults)
    print(", ".join(f"{name} {count}" for name, count in counts.most_common()))
    sys.exit(has_failed)


main()
