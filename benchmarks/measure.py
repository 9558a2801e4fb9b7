"""One framework's turn in a race. `race.py` runs it as `measure.py FRAMEWORK SECONDS FOLDER WORKLOAD...`.

Each outcome goes into FOLDER as soon as it is known, so a crash does not lose the ones before it.
"""

import importlib
import os
import pickle
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import suites
from frameworks import FRAMEWORKS
from results import Failure, Outcome, Timing

FEWEST_TIMED_STEPS = 5


def time_steps(step: Callable[[], Any], asynchronous: bool, seconds: float) -> Timing:
    def timed_step() -> tuple[float, Any]:
        start = perf_counter()
        result = step()
        if asynchronous:
            result.block_until_ready()
        return perf_counter() - start, result

    first_call, _ = timed_step()
    timed_step()
    result = np.asarray(timed_step()[1]).copy()  # The third loss depends on two updates, so it checks gradients too.

    durations: list[float] = []
    deadline = perf_counter() + seconds
    while len(durations) < FEWEST_TIMED_STEPS or perf_counter() < deadline:
        durations.append(timed_step()[0])
    return Timing(statistics.median(durations), first_call, result)


def measure(framework: str, workload: suites.Workload, seconds: float) -> Outcome:
    try:
        module = importlib.import_module(f"suites.{workload.suite}.{FRAMEWORKS[framework].module}")
        return time_steps(getattr(module, workload.name)(), FRAMEWORKS[framework].asynchronous, seconds)
    except Exception as error:  # One broken workload must not hide the other rows.
        return Failure(f"{type(error).__name__}: {error}".splitlines()[0])


def main(framework: str, seconds: str, folder: str, *names: str) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # JAX would pick a GPU if it found one.
    if framework == "fjax":
        importlib.import_module("fjax.alias").install()
    for workload in suites.select(names):
        outcome = measure(framework, workload, float(seconds))
        Path(folder, workload.name).write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
