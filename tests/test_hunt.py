"""A seeded part of the hunt for miscompiles."""

import numpy as np
import pytest
from hunt.comparing import WAYS, difference, report, shrunk
from hunt.programs import Program, Step, generate, sends_messages
from launching import finish, start

pytestmark = pytest.mark.no_gpu


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 4)) for seed in range(16)])
def test_every_way_of_running_a_program_gives_the_same_numbers(seed):
    program = generate(seed)
    for way in WAYS:
        assert (problem := report(program, way)) is None, problem


@pytest.mark.slow
@pytest.mark.parametrize("seed", list(filter(sends_messages, range(60))))
def test_a_program_with_messages_does_so_on_two_ranks(seed):
    status, output = finish(start(2, "-m", "hunt", seed, seed + 1, "--jobs", 0, "--ways", "avx2", "donating", "eager"))
    assert status == 0 and output.count("way:eager") == 2 and " rank_" in output and "differs" not in output, output


@pytest.mark.parametrize(("way", "count"), [("avx512", 9), ("avx2", 67), ("avx2", 139)])
def test_two_strided_reads_of_several_registers_stop_at_the_end_of_their_array(way, count):
    both = lambda m, x: m.numpy.stack([(x[::2] * 2).sum(), x[1::2].max()])
    steps = Step("argument", None, value=np.ones(2 * count, "float32")), Step("both", both, (0,))
    assert difference(Program(1, steps, (1,), x64=False, is_dynamic=False), way) is None


@pytest.mark.parametrize("way", ["avx512", "avx2"])
def test_running_totals_of_several_blocks_of_columns_stay_within_their_scratch(way):
    down = Step("down", lambda m, x: x.cumsum(0), (0,))
    steps = Step("argument", None, value=np.ones((3, 1030), "float32")), down
    assert difference(Program(1, steps, (1,), x64=False, is_dynamic=False), way) is None


def test_a_program_is_shrunk_to_the_step_that_matters():
    program = generate(2)
    names = lambda each: [step.name for step in each.steps if step.function]
    culprit = names(program)[len(names(program)) // 2]
    assert names(shrunk(program, lambda each: culprit in names(each))) == [culprit]
