"""The process in which a GPU's paths are tested. `backends/cuda/verdicts.py` starts it, and reads its answers."""

import faulthandler
import json
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fjax._command.probes import PROBES, Probe
from fjax.backends import reference
from fjax.backends.cuda import arrays, runtime, verdicts
from fjax.backends.cuda.backend import GpuExecutable
from fjax.backends.cuda.cudnn import frontend
from fjax.backends.cuda.graphs import driver
from fjax.backends.cuda.runtime import Gpu
from fjax.backends.cuda.verdicts import Verdict
from fjax.backends.memory.devices import Place, listed_device
from fjax.compiler.array import Concrete
from fjax.compiler.errors import FjaxError
from fjax.compiler.schedule.gpu.target import Path
from fjax.compiler.tracing import trace_closed

_PLAIN = Probe(lambda x: [x + 1], [(33,)])
_SEEDS = (0, 1, 2, 3, 0)  # Each run has new addresses, so graphs are patched. The last must repeat the first's bits.
_LONGEST_PROBLEM = 600
_ROOM = 1 << 30  # With fewer bytes free, a library may fail in any way for want of them.


def _problem(gpu: Gpu, probe: Probe, path: Path | None, beside: Sequence[Path]) -> str | None:
    gpu.target = replace(gpu.target, paths=frozenset([*beside, path] if path else ()), is_forced=True)
    program = trace_closed(probe.function, probe.types)
    place = Place(listed_device("cuda", gpu.number, gpu), committed=True)
    executable = GpuExecutable(program, (False,) * len(probe.shapes), place, True, ())
    if path and path not in executable.compiled.paths:
        return " ".join(["the plan of its test does not take it.", *frontend.refusals])[:_LONGEST_PROBLEM]
    inputs = [
        [
            np.random.default_rng([seed, n]).integers(-2, 3, shape).astype(np.float32)
            for n, shape in enumerate(probe.shapes)
        ]
        for seed in _SEEDS
    ]
    upload = lambda x, type: Concrete(arrays.upload(x, place), type)
    arguments, results, held = [list(map(upload, each, probe.types)) for each in inputs], [], []
    # A graph that is refused is launched one by one, with a warning. That is no reason to give up a library.
    is_of_graphs = path in driver.PATHS | {Path.COOPERATIVE_LOOPS}
    with warnings.catch_warnings(action="error" if is_of_graphs else "ignore", category=RuntimeWarning):
        for each in arguments:  # All are queued before any is read.
            results.append(executable.call(each))
            with gpu.current():
                held.append(gpu.spares.take(executable.loaded.needs))  # So the next has another arena too.
    runs = [[np.asarray(x).astype(np.float64) for x in each] for each in results]
    for given, run in zip(inputs[:-1], runs):
        for number, (got, known) in enumerate(zip(run, reference.run(program, given))):
            error, size = np.abs(got - known.astype(np.float64)).max(), np.abs(known.astype(np.float64)).max()
            if not error <= probe.tolerance * size:  # Written so that a NaN fails.
                return f"result {number} of its test is wrong by {error:.3g}, where the largest value is {size:.3g}."
    return None if all(map(np.array_equal, runs[0], runs[-1])) else "two runs of its test gave different results."


def judge(gpu: Gpu, path: Path | None, beside: Sequence[Path] = ()) -> Verdict:
    """Runs a path's probe in this process, or with None a plain kernel. It changes the GPU's target."""
    try:
        return Verdict(_problem(gpu, PROBES[path] if path else _PLAIN, path, beside))
    except Exception as error:  # Whatever it raises is the finding.
        text = error.problem if isinstance(error, FjaxError) else f"{type(error).__name__}: {error}"
        return Verdict(f"its test failed: {text[:_LONGEST_PROBLEM]}", not isinstance(error, MemoryError))


def serve() -> None:
    request = json.load(sys.stdin)
    (gpu,) = (each for each in runtime.gpus() if each.identity() == request["gpu"])
    verdicts.assume_passed(gpu)
    is_crowded = gpu.memory_stats()["bytes_free"] < _ROOM
    for path, beside in [(None, []), *request["probes"]]:
        if path:  # It needs no help from this thread, which may be stuck in the driver.
            faulthandler.dump_traceback_later(request["patience"], exit=True)
        verdict = judge(gpu, path and Path(path), list(map(Path, beside)))
        faulthandler.cancel_dump_traceback_later()
        if is_crowded and verdict.problem is not None:
            verdict = Verdict(f"{verdict.problem} The GPU was nearly full.", is_final=False)
        print(f"\n{verdicts.MARK}{json.dumps(verdict)}", flush=True)
        if verdict.problem is not None:  # The context may be spoilt, so another process takes the rest.
            break
    os._exit(0)  # Letting go of such a context might hang.
