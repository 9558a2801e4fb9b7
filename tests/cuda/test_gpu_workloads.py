"""The GPU suite of the race: its values at a small size with every path forced on, and its plans at full size."""

import itertools
import re
from functools import cache

import numpy as np
import pytest
import workloads
from emulation import LIBRARY_PATHS
from hardware import some_gpu
from ptxas import ptxas_report

import fjax
from fjax.backends.cuda import launches
from fjax.backends.cuda.compilation import CudaCompilation
from fjax.backends.cuda.counting import multiply_adds
from fjax.compiler.schedule.gpu.target import GpuTarget, Path

pytestmark = pytest.mark.no_gpu

NAMES = workloads.GPU_NAMES
EVERY = frozenset(Path)
OWN = EVERY - LIBRARY_PATHS
# An A100, an H100, an RTX 5090 and a T4: their multiprocessors, and the KiB of shared memory that a block may have.
DEVICES = {80: (108, 163), 90: (132, 227), 120: (170, 99), 75: (40, 64)}
SMALL_TARGETS = {
    "libraries": {"is_forced": True, "paths": EVERY},
    "own kernels": {"is_forced": True, "paths": OWN},
    "sm_75": {"architecture": 75, "shared_bytes": 64 * 1024},
}


@pytest.fixture(autouse=True)
def _tf32():
    with fjax.default_matmul_precision("tensorfloat32"):
        yield


def slow_unless(values, *plain):
    rows = [x if isinstance(x, tuple) else (x,) for x in values]
    return [pytest.param(*row, marks=[pytest.mark.slow] * (row[0] not in plain)) for row in rows]


def distances(got, want):
    """Of each leaf, as a share of its norm."""
    for a, b in zip(got, want, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = a.astype(np.float64), b.astype(np.float64)
        yield np.linalg.norm(a - b) / np.linalg.norm(b)


@cache
def small(name):
    function, options, arguments = workloads.load_for_gpu(name, is_small=True)
    arguments = fjax.device_get(arguments)
    return (
        function,
        options,
        arguments,
        fjax.tree.leaves(fjax.device_get(fjax.jit(function, backend="reference")(*arguments))),
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")  # Such as that of a graph that was refused.
@pytest.mark.parametrize(
    ("name", "target"), slow_unless(itertools.product(NAMES, SMALL_TARGETS), "conjugate_gradients")
)
@pytest.mark.gpu
def test_a_small_workload_matches_the_reference_in_one_launch(name, target):
    function, options, arguments, want = small(name)
    # Two units in the last place of bfloat16, or of TF32 for the products of a float32 network.
    tolerance = 2**-6 if name.endswith("bf16") else 2**-9 if name.endswith("f32") else 1e-5
    with some_gpu(**SMALL_TARGETS[target]) as machine:
        step, device = fjax.jit(function, backend="cuda", **options), fjax.devices("gpu")[0]
        for _ in range(2):  # The second call patches the graph of the first.
            placed = fjax.block_until_ready(fjax.device_put(arguments, device))
            before = machine.counts.copy()
            results = step(*placed)
            counts = machine.counts - before
            got = fjax.tree.leaves(fjax.device_get(results))
            assert all(distance <= tolerance for distance in distances(got, want))
        assert counts["graph launches"] + counts["launches"] <= 1 and counts["waits"] + counts["polls"] == 0
        assert not machine.refusals


@cache
def full_size(name):
    function, options, arguments = workloads.load_for_gpu(name, is_small=False)
    program = fjax.jit(function).lower(*arguments).jaxpr.jaxpr.program
    donated = len(fjax.tree.leaves(arguments[0])) if options else 0
    return program, tuple(position < donated for position in range(len(program.inputs)))


@cache
def plan(name, architecture=90, paths=GpuTarget.paths):
    processors, kibibytes = DEVICES[architecture]
    return CudaCompilation(*full_size(name), GpuTarget(architecture, processors, 1024 * kibibytes, paths)).launch_plan()


@pytest.mark.parametrize("name", slow_unless(NAMES, "lstm_train_f32", "conjugate_gradients", "sort_and_top_k"))
def test_a_step_is_one_launch_and_no_wait(name):
    (section,) = launches.sections(plan(name).commands, plan(name).has_graphs)
    assert isinstance(section, list | launches.Launch) or isinstance(section.run, launches.Capturable)


@pytest.mark.parametrize("paths", [GpuTarget.paths, OWN, EVERY], ids=["default", "own", "cudnn"])
@pytest.mark.parametrize(
    "name",
    slow_unless(["gpt_train_bf16", "resnet_train_bf16", "resnet_forward_f32", "attention_bf16"], "attention_bf16"),
)
def test_multiply_adds_run_on_tensor_cores(name, paths):
    count = multiply_adds(plan(name, 90, paths).commands)
    assert count.on_tensor_cores >= 0.95 * count.all > 5e10


@pytest.mark.parametrize(
    ("name", "most"),
    slow_unless(
        [("gpt_train_bf16", 4e9), ("attention_bf16", 1e8), ("nbody_forces", 1e7)], "attention_bf16", "nbody_forces"
    ),
)
def test_the_arena_is_small(name, most):
    assert plan(name).arena_bytes < most


def test_a_rollouts_loop_is_one_kernel():
    commands = plan("policy_rollout").commands
    assert all(isinstance(command, launches.Launch) for command in commands)
    assert sum(Path.LOOP_KERNELS in command.paths for command in commands) == 1


def test_a_stencil_passes_over_its_grid_once_in_three_turns():
    *_, loop, first, second = plan("heat_stencil").commands
    assert not loop.condition and 3 * loop.count * len(loop.body) + 2 == 50 and first.kernel == second.kernel


@pytest.mark.slow
@pytest.mark.parametrize("architecture", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_the_source_compiles_and_no_product_or_attention_spills(name, architecture, tmp_path):
    found = plan(name, architecture)
    commands = [x for x in launches.all_commands(found.commands) if isinstance(x, launches.Launch)]
    assert architecture >= 80 or Path.TENSOR_CORES not in found.paths
    report = ptxas_report(found.source, architecture, tmp_path)
    spills = dict(re.findall(r"Function properties for (\w+)\s+\d+ bytes stack frame, (\d+) bytes spill", report))
    assert {x.kernel for x in commands} <= spills.keys()
    if architecture >= 80:  # On sm_75, the plain tiles of a few convolutions spill some bytes.
        products = [x for x in commands if x.multiply_adds or Path.ATTENTION in x.paths]
        assert not {x.kernel: spills[x.kernel] for x in products if int(spills[x.kernel])}
