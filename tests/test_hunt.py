"""A seeded part of the hunt for miscompiles."""

import pytest
from hunt.comparing import WAYS, report, shrunk
from hunt.programs import generate

pytestmark = pytest.mark.no_gpu


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 4)) for seed in range(30)])
def test_every_way_of_running_a_program_gives_the_same_numbers(seed):
    program = generate(seed)
    for way in WAYS.keys() - (["cuda"] if seed % 6 != 3 else []):
        assert (problem := report(program, way)) is None, problem


def test_a_program_is_shrunk_to_the_step_that_matters():
    program = generate(2)
    names = lambda each: [step.name for step in each.steps if step.function]
    culprit = names(program)[len(names(program)) // 2]
    assert names(shrunk(program, lambda each: culprit in names(each))) == [culprit]
