"""Which paths may be trusted on a GPU. Each passes a known-answer test, its *probe*, before its first use.

A fault leaves a CUDA context useless and a hang never ends, so probes run in a process of their own
(`fjax/_command/probing.py`). A verdict is kept on disk, by the GPU's model and the versions of all that it rests on.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fjax.backends import cache
from fjax.backends.cuda import blas
from fjax.backends.cuda.cudnn import frontend
from fjax.backends.cuda.graphs import driver
from fjax.backends.cuda.libraries import cupy, library
from fjax.backends.cuda.runtime import Gpu, common_target
from fjax.compiler.config import settings
from fjax.compiler.errors import BackendError
from fjax.compiler.schedule.gpu.target import GpuTarget, Path, paths_named

MARK = "fjax's probe: "  # It starts each of the other process's answers, among whatever libraries print.
_START = "from fjax._command.probing import serve; serve()"
_PATIENCE = 120.0  # Seconds for each probe, compiling included, and for the process to start.
_GRAPHS = (Path.GRAPHS, Path.CONDITIONAL_NODES)
# Each path is probed beside those that it works within, as far as they have passed. They come before it here.
_BESIDE: dict[Path, tuple[Path, ...]] = {
    Path.GRAPHS: (),
    Path.CONDITIONAL_NODES: (Path.GRAPHS,),
    Path.LOOP_KERNELS: (),
    Path.DEPENDENT_LAUNCH: (*_GRAPHS, Path.LOOP_KERNELS),
    Path.TENSOR_CORES: (),
    Path.COOPERATIVE_LOOPS: (*_GRAPHS, Path.TENSOR_CORES),
    Path.ATTENTION: (Path.TENSOR_CORES,),
    Path.CUBLAS: _GRAPHS,
    Path.CUDNN_CONVOLUTION: _GRAPHS,
    Path.CUDNN_ATTENTION: (*_GRAPHS, Path.ATTENTION),
}
NEEDS = {Path.CONDITIONAL_NODES: Path.GRAPHS, Path.DEPENDENT_LAUNCH: Path.GRAPHS, Path.CUDNN_ATTENTION: Path.ATTENTION}
_LIBRARIES = {
    Path.CUBLAS: blas.version,
    Path.CUDNN_CONVOLUTION: frontend.version,
    Path.CUDNN_ATTENTION: frontend.version,
}
_ENDED_FROM_OUTSIDE = {-getattr(signal, name, 0) for name in ("SIGHUP", "SIGINT", "SIGKILL", "SIGTERM")}


class Verdict(NamedTuple):
    problem: str | None  # None if the path has passed.
    is_final: bool = True  # Otherwise the probe could not run, and the next process tries again.


class _Probe(NamedTuple):
    path: Path
    beside: list[Path]


_known: dict[tuple[str, Path], Verdict] = {}  # By the GPU's model.
_lock = threading.RLock()


def _model(gpu: Gpu) -> str:
    return f"{gpu.name}, sm_{gpu.architecture}, {gpu.target.processors} multiprocessors"


def _has_failed(gpu: Gpu, path: Path) -> bool:
    return _known.get((_model(gpu), path), Verdict(None)).problem is not None


def assume_passed(gpu: Gpu) -> None:
    """For the process that runs the probes."""
    _known.update({(_model(gpu), path): Verdict(None) for path in Path})


def open_paths(gpu: Gpu) -> frozenset[Path]:
    """Those that the GPU and the installation have, that the user has not turned off, and that have not failed."""
    wanted = gpu.target.paths - paths_named(settings().cuda_disabled_paths)
    found = {path for path in wanted if gpu.target.allows(path) and not _has_failed(gpu, path)}
    return frozenset(path for path in found if NEEDS.get(path, path) in found)


def target_for(gpus: tuple[Gpu, ...]) -> GpuTarget:
    """What to compile for. The paths that the plan then takes must still be put to `admit`."""
    paths = frozenset.intersection(*map(open_paths, gpus))
    return replace(common_target(gpus), paths=paths, cudnn_workspace=_CudnnPlanner(gpus))


@dataclass(frozen=True)
class _CudnnPlanner:
    gpus: tuple[Gpu, ...]

    def __call__(self, path: Path, case: Hashable) -> int | None:
        assert isinstance(case, frontend.Case)
        if not admit(self.gpus, [path]):  # First, since a broken cuDNN may crash as it plans.
            return None
        plans = [frontend.planned(gpu, case) for gpu in self.gpus]
        return max(plan.workspace_bytes for plan in plans if plan) if all(plans) else None


def admit(gpus: Sequence[Gpu], paths: Collection[Path]) -> bool:
    """Whether all of the paths work on all of the GPUs. One that is found not to is turned off, with a warning."""
    for gpu in gpus if paths else ():
        failures: dict[str, list[Path]] = {}
        for path, verdict in examine(gpu, paths).items():
            if verdict.problem is not None:
                failures.setdefault(verdict.problem, []).append(path)
        for problem, failed in failures.items():
            warnings.warn(
                f"fjax has turned off {', '.join(failed)} on {gpu.name}, and uses plainer kernels instead: {problem}\n"
                f"`fjax doctor` tests every path again. FJAX_CUDA_DISABLED_PATHS={','.join(failed)} skips the test.",
                RuntimeWarning,
                stacklevel=1,
            )
    return all(open_paths(gpu).issuperset(paths) for gpu in gpus) if paths else True


def examine(gpu: Gpu, paths: Collection[Path], afresh: bool = False) -> dict[Path, Verdict]:
    """Reaches the verdicts that these paths still lack, and gives those. `afresh` ignores every earlier one."""
    with _lock:
        model, reached = _model(gpu), dict[Path, Verdict]()
        for path in Path if afresh else ():
            _known.pop((model, path), None)
        while probes := _lacking(gpu, paths):
            for (path, _), verdict in zip(probes, _verdicts(gpu, probes, afresh)):
                _known[model, path] = reached[path] = verdict
        return reached


def _lacking(gpu: Gpu, paths: Collection[Path]) -> list[_Probe]:
    """In order. Each counts on those before it to pass."""
    usable = open_paths(gpu)
    wanted = set(usable.intersection(paths))
    for path in reversed(_BESIDE):
        wanted |= usable.intersection(_BESIDE[path] if path in wanted else ())
    lacking = [path for path in _BESIDE if path in wanted and (_model(gpu), path) not in _known]
    return [_Probe(path, [other for other in _BESIDE[path] if other in usable]) for path in lacking]


def _key(gpu: Gpu, probe: _Probe) -> str:
    versions = [gpu.cuda.runtime.driverGetVersion(), cupy().__version__, library("nvrtc").getVersion()]
    versions += [driver.bindings().CUDA_VERSION] if Path.GRAPHS in (probe.path, *probe.beside) else []
    with suppress(OSError), open("/proc/driver/nvidia/version") as file:  # CUDA tells only which CUDA the driver runs.
        versions.append(file.readline())
    versions.append(os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"))  # It limits a cooperative kernel's blocks.
    return f"verdict {json.dumps(probe)} {_model(gpu)} {versions} {_LIBRARIES.get(probe.path, str)()}"


def _verdicts(gpu: Gpu, probes: Sequence[_Probe], afresh: bool) -> list[Verdict]:
    """Those of the first probes, and of at least one."""
    keys: list[str] = []
    for probe in probes:
        try:
            key = _key(gpu, probe)
        except BackendError as error:
            found = Verdict(f"{error.problem}\n{error.advice}", is_final=False)
        else:
            if afresh or (kept := cache.read(key)) is None:
                keys.append(key)
                continue
            found = Verdict(json.loads(kept))
        if not keys:
            return [found]
        break
    verdicts = _run(gpu, probes[: len(keys)])
    for key, verdict in zip(keys, verdicts):
        if verdict.is_final:
            cache.write(key, json.dumps(verdict.problem).encode())
    return verdicts


def _run(gpu: Gpu, probes: Sequence[_Probe]) -> list[Verdict]:
    """The other process answers once when it has run a plain kernel, and then for each probe, until one fails."""
    if gpu.is_in_use:  # The other process needs room, but a GPU that allows only one must be left alone.
        gpu.trim()
    status, output = _converse({"gpu": gpu.identity(), "probes": probes, "patience": _PATIENCE}, len(probes))
    answers = [Verdict(*json.loads(line.partition(MARK)[2])) for line in output.splitlines() if MARK in line]
    if len(answers) <= len(probes) and not (answers and answers[-1].problem):
        if status is None or "Timeout (" in output:  # That is how `faulthandler` ends it.
            answers.append(Verdict(f"its test did not end within {_PATIENCE:g} s.", status is not None))
        else:
            last = [line for line in output.splitlines() if line.strip() and MARK not in line][-1:]
            problem = ": ".join([f"the process of its test ended with the status {status}", *last])
            answers.append(Verdict(problem, status not in _ENDED_FROM_OUTSIDE))
    if answers[0].problem is not None:
        advice = "If the GPU allows only one process, run `fjax doctor` once while it is free. Its verdicts are kept."
        return [Verdict(f"no second process could test it. {answers[0].problem}\n{advice}", False)] * len(probes)
    return answers[1:]


def _converse(request: dict[str, Any], count: int) -> tuple[int | None, str]:
    """The other process's exit status, or None if it had to be stopped, and all that it wrote."""
    ignored = ("FJAX_", "JAX_", "CUDA_LAUNCH_BLOCKING", "CUPY_GPU_MEMORY_LIMIT")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
    environment |= {"FJAX_PLATFORM": "cpu", "FJAX_CACHE": "0", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    if getattr(sys, "frozen", False) or not sys.executable:  # The executable would be the user's own program.
        return 1, "this application has no Python to start."
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-W", "ignore", "-c", _START],
            input=json.dumps(request).encode(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment,
            timeout=120 + _PATIENCE * (count + 1),
        )  # fmt: skip
    except subprocess.TimeoutExpired as error:
        return None, (error.stdout or b"").decode(errors="replace")
    except OSError as error:
        return 1, str(error)
    return done.returncode, done.stdout.decode(errors="replace")
