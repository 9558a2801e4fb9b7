"""Ways to break the emulated GPU on purpose. Each takes `patch`, which sets an attribute."""

import itertools
import os
import resource
import signal
import threading

from emulation import emulated_gpus
from fake_cupy import machine, toolchain
from fake_nvidia import _operations, cublas, driver

from fjax._command import probing
from fjax.compiler.schedule.gpu.target import Path


def serve(breakage):
    """The process that runs the probes, on an emulated GPU."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with emulated_gpus():
        breakage(setattr)
        probing.serve()


def _raise(error):
    raise error


def _changing(owner, name, change):
    def breakage(patch):
        sound = getattr(owner, name)
        patch(owner, name, lambda *arguments, **options: change(sound(*arguments, **options)))

    return breakage


def _in_products(act):
    return _changing(cublas, "multiply", lambda product: [act(), product][1])


def _in_source(old, new):
    def breakage(patch):
        build = toolchain.build
        patch(toolchain, "build", lambda source, *others: build(source.replace(old, new), *others))

    return breakage


def unrepeatable(patch):
    """The probe's last run repeats its first. Each rounds two operands to TF32."""
    calls = itertools.count()
    _changing(cublas, "to_tf32", lambda x: x + (next(calls) >= 8))(patch)


def occupied(patch):
    machine.current().devices.clear()


wrong = _changing(cublas, "multiply", lambda product: product + 1)
faulting = _in_products(lambda: _raise(machine.Fault("an illegal memory access", machine.ILLEGAL_ADDRESS)))
crashing = _in_products(lambda: os.kill(os.getpid(), signal.SIGSEGV))
killed = _in_products(lambda: os.kill(os.getpid(), signal.SIGKILL))
hanging = _in_products(threading.Event().wait)
chatty = _in_products(lambda: print("a library's log, with no end of line", end=""))
refusing = lambda patch: patch(cublas, "SUPPORTED", ())
out_of_memory = lambda patch: patch(machine.current().device, "memory_bytes", 1 << 20)
uncompilable = _in_source("bfloat16* __restrict__", "unknown* __restrict__")

WRONG = {
    Path.GRAPHS: lambda patch: patch(driver, "_update", lambda *_: None),
    Path.CONDITIONAL_NODES: _in_source("--state[0] != 0", "--state[0] > 4"),
    Path.DEPENDENT_LAUNCH: _in_source("  await_earlier();", ""),
    Path.COOPERATIVE_LOOPS: _in_source("expected += gridDim.x;", ""),
    Path.LOOP_KERNELS: _in_source("== gridDim.x - 1;", "== 0;"),
    Path.TENSOR_CORES: _in_source("c, a, b0, b1);", "c, a, b1, b0);"),
    Path.ATTENTION: _in_source("quick_exp(v", "quick_exp(2 * v"),
    Path.CUDNN_ATTENTION: _changing(_operations, "sdpa_backward", lambda results: [2 * results[0], *results[1:]]),
    Path.CUBLAS: wrong,
    Path.CUDNN_CONVOLUTION: _changing(_operations, "conv_wgrad", lambda results: [results[0][..., ::-1]]),
}
