"""A long hunt. From the folder `tests`: python -m hunt 1000 21000 --jobs 8

It prints each seed that fails, shrunk, and then how many programs held each primitive. A crash names its seed.
"""

import argparse
import faulthandler
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

os.environ |= {"FJAX_CACHE": "0", "FJAX_PLATFORM": "cpu", "JAX_PLATFORMS": "cpu"}

_BATCH = 25  # Seeds in one process, which keeps JAX's caches small.


def hunt(seeds, ways):
    from hunt.comparing import WAYS, primitives_in, report
    from hunt.programs import generate

    faulthandler.enable()
    for seed in seeds:
        print(f"@seed {seed}", flush=True)
        program = generate(seed)
        for problem in filter(None, (report(program, way) for way in ways or WAYS)):
            print(problem, flush=True)
        print("@held", *primitives_in(program), flush=True)


def supervise(seeds, ways):
    """The lines that report faults, and the primitives of each program. After a crash it goes on with the next seed."""
    command = [sys.executable, "-m", "hunt", str(seeds.start), str(seeds.stop), "--jobs", "0", "--ways", *ways]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    faults = [line for line in lines if not line.startswith("@")]
    held = [line.split()[1:] for line in lines if line.startswith("@held")]
    if done.returncode:
        last = seeds[len(held)] if len(held) < len(seeds) else seeds[-1]
        faults.append(f"Seed {last} ended its process with the status {done.returncode}:\n{done.stderr[-3000:]}")
        more = supervise(range(last + 1, seeds.stop), ways) if last != seeds[-1] else ([], [])
        faults, held = faults + more[0], held + more[1]
    return faults, held


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--jobs", type=int, default=1, help="processes; 0 hunts in this one")
    parser.add_argument("--ways", nargs="*", default=[], help="CPU targets, donating, eager, jax or cuda; or all")
    options = parser.parse_args()
    seeds, counts, has_failed = range(options.start, options.stop), Counter(), False
    if not options.jobs:
        return hunt(seeds, options.ways)
    with ThreadPoolExecutor(options.jobs) as pool:
        batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
        for faults, held in pool.map(lambda batch: supervise(batch, options.ways), batches):
            print(*faults, sep="\n", end="\n" * bool(faults), flush=True)
            counts.update(name for names in held for name in names)
            has_failed |= bool(faults)
    print(", ".join(f"{name} {count}" for name, count in counts.most_common()))
    sys.exit(has_failed)


main()
