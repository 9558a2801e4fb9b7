"""Lets a test that chooses its GPU's target run on a real GPU too."""

import os
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

from emulation import emulated_gpus

import fjax
from fjax.backends.cuda import blas, executor, runtime, verdicts
from fjax.backends.cuda.cudnn import frontend
from fjax.compiler.schedule.gpu.target import GpuTarget

VARIABLE = "TESTS_ON_GPU"  # `pytest -m gpu` and the hunt's `--gpu` set it.


@dataclass
class Seen:
    """As much of the emulated machine's record as shows from outside a real one."""

    sources: list = field(default_factory=list)
    launched: list = field(default_factory=list)  # The calls of libraries that were queued or captured.
    refusals: list = field(default_factory=list)  # Graphs that ran as plain launches.
    counts: Counter = field(default_factory=Counter)  # "mmas" counts the sources that use tensor cores.


def is_real():
    return VARIABLE in os.environ


def some_gpu(reverse=False, sanitize=False, **target):
    """`emulated_gpus`, or where the tests run on a GPU, that one with these fields of its target changed."""
    return _retargeted(target) if is_real() else emulated_gpus(reverse=reverse, sanitize=sanitize, **target)


@contextmanager
def _retargeted(target):
    gpu, seen = runtime.gpus()[0], Seen()

    def spy(owner, name, note):
        original = getattr(owner, name)
        stack.enter_context(mock.patch.object(owner, name, lambda *x: (note(*x), original(*x))[1]))

    def note_source(source):
        seen.sources.append(source)
        seen.counts["mmas"] += "mma.sync" in source

    paths = gpu.target.paths & target.get("paths", GpuTarget.paths)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(gpu, "target", replace(gpu.target, **target | {"paths": paths})))
        stack.enter_context(mock.patch.dict(verdicts._known))
        verdicts.assume_passed(gpu)  # A path that does not work must fail its test.
        spy(gpu, "load", note_source)
        spy(blas.Gemm, "enqueue", lambda *_: seen.launched.append("gemm"))
        spy(frontend.Execution, "enqueue", lambda call, *_: seen.launched.append(call.case.operation))
        spy(executor._Graph, "_run_plain", lambda graph, *_: seen.refusals.append(graph))
        fjax.clear_caches()
        stack.callback(fjax.clear_caches)
        yield seen
