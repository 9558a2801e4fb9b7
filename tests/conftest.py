"""Chooses where the tests run. They stay on the CPU, even where there is a GPU, unless `-m gpu` asks for it.

It also removes costs that test nothing, here and in the hundreds of processes that the tests start.
"""

import gc
import os
import re
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
from sampling import thin_out

os.environ["FJAX_PLATFORM"] = os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["FJAX_CACHE"] = "0"  # Tests patch the compiler, and a user's cache is not theirs to fill.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")  # Small programs compile sooner whole.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # Idle threads sleep, and leave their cores to other workers.

if sys.dont_write_bytecode:  # Compiling fjax's source is two thirds of a process's start. So keep it, out of the way.
    sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(Path(__file__).parents[1] / ".pytest_cache/bytecode")
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# The folders whose tests check numbers, and so mean the same on any device.
NUMERICAL = [Path(__file__).parent / folder for folder in ("numerics", "cuda/kernels")]


def pytest_addoption(parser):
    parser.addoption("--emulate-gpu", action="store_true", help="with -m gpu, use the host harness as the GPU")


def wants_gpu(config):
    return bool(re.search(r"(?<!not )\bgpu\b", config.option.markexpr))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """One for each core, unless they share a real GPU and its memory."""
    return 2 if wants_gpu(config) and not config.option.emulate_gpu else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The 30,000 test items live to the end, so the garbage collector need not scan them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    thin_out(items)
    for item in items if wants_gpu(config) else ():
        if any(map(item.path.is_relative_to, NUMERICAL)) and not item.get_closest_marker("no_gpu"):
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session", autouse=True)
def _platform(request):
    """Under `-m gpu`, makes a GPU the default device of the tests and of the processes that they start."""
    import fjax

    with ExitStack() as stack:
        if wants_gpu(request.config):
            if request.config.option.emulate_gpu:
                from emulation import emulated_gpus

                stack.enter_context(emulated_gpus())
            else:
                from hardware import VARIABLE

                os.environ["FJAX_PLATFORM"] = os.environ[VARIABLE] = "cuda"
            try:
                fjax.devices("gpu")
            except fjax.errors.BackendError as error:
                pytest.skip(f"no GPU to run on: {error.problem}")
            fjax.config.update("jax_platforms", "cuda")
            assert fjax.default_backend() == "gpu"
            from fjax.backends.cuda import verdicts

            verdicts.assume_passed(fjax.devices()[0].gpu)  # A path that does not work must fail its tests.
        yield


@pytest.fixture
def configure():
    """`config.update`, until the test ends."""
    from fjax import config

    def update(name, value):
        stack.callback(config.update, name, config.read(name))
        config.update(name, value)

    with ExitStack() as stack:
        yield update


@pytest.fixture
def gpu(request):
    """A GPU for `backend="cuda"`: the default device under `-m gpu`, and otherwise an emulated one."""
    from emulation import emulated_gpus

    with nullcontext() if wants_gpu(request.config) else emulated_gpus():
        yield
