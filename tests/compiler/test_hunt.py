"""A seeded part of the hunt for miscompiles."""

import numpy as np
import pytest
from emulation import run_sanitized
from hunt import sharding
from hunt.comparing import WAYS, difference, report, shrunk
from hunt.programs import Program, Step, generate
from launching import finish, start

pytestmark = pytest.mark.no_gpu


@pytest.mark.one_in(2)
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 4)) for seed in range(16)])
def test_every_way_of_running_a_program_gives_the_same_numbers(seed):
    program = generate(seed)
    for way in WAYS:
        assert (problem := report(program, way)) is None, problem


@pytest.mark.slow
@pytest.mark.parametrize("seed", [84, 101, 118])  # Not every seed that `sends_messages` draws one.
def test_a_program_with_messages_does_so_on_two_ranks(seed):
    status, output = finish(start(2, "-m", "hunt", seed, seed + 1, "--jobs", 0, "--ways", "avx2", "donating", "eager"))
    assert status == 0 and output.count("way:eager") == 2 and " rank_" in output and "differs" not in output, output


@pytest.mark.parametrize("first", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in range(10, 60, 10))])
def test_a_random_sharding_changes_no_number(first):
    for seed in range(first, first + 10):
        assert (problem := report(sharding.generate(seed), "simulated")) is None, problem


@pytest.mark.slow
def test_nor_does_it_on_gpus():
    for seed in range(60, 63):
        assert (problem := report(sharding.generate(seed), "gpus")) is None, problem


@pytest.mark.slow
def test_nor_does_it_in_a_job():
    status, output = finish(start(2, "-m", "hunt", 70, 76, "--jobs", 0, "--ways", "job"))
    assert status == 0 and output.count("way:job") == 12 and " rank_" in output and "differs" not in output, output


def pooled(m, x):
    return m.lax.reduce_window(x, -np.inf, m.lax.max, (1, 2), (1, 2), "SAME")


NEAR_THE_EDGE = {
    "two strided reads": (lambda m, x: m.numpy.stack([(x[::2] * 2).sum(), x[1::2].max()]), (134,)),
    "short strided reads": (lambda m, x: (x[::2] * x[1::2]).sum(), (18,)),
    "a padded reduction": (lambda m, x: m.numpy.pad(x, ((0, 0), (2, 0)))[:, :66].max(0), (64, 65)),
    "a padded and strided read": (pooled, (3, 3)),
    "running totals of several blocks of columns": (lambda m, x: x.cumsum(0), (3, 1030)),
}


@pytest.mark.parametrize("way", ["avx512", "avx2"])
@pytest.mark.parametrize("name", NEAR_THE_EDGE)
def test_unused_lanes_touch_nothing_past_their_buffer(name, way):
    function, shape = NEAR_THE_EDGE[name]
    steps = Step("argument", None, value=np.ones(shape, "float32")), Step(name, function, (0,))
    assert difference(Program(1, steps, (1,), x64=False, is_dynamic=False), way) is None


def test_a_program_is_shrunk_to_the_step_that_matters():
    program = generate(2)
    names = lambda each: [step.name for step in each.steps if step.function]
    culprit = names(program)[len(names(program)) // 2]
    assert names(shrunk(program, lambda each: culprit in names(each))) == [culprit]


def hunt_with_every_path(seeds):
    for seed in seeds:
        assert (problem := difference(generate(seed), "forced")) is None, f"seed {seed}: {problem}"


@pytest.mark.slow
def test_the_gpus_paths_stay_inside_their_buffers():
    run_sanitized(hunt_with_every_path, range(100, 108))
