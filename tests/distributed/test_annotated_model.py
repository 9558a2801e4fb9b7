"""Flax NNX and Optax on global arrays, in real jobs."""

import importlib.util
import re
from pathlib import Path

import pytest
from launching import finish, start

pytestmark = [pytest.mark.no_gpu, pytest.mark.slow]


def losses(ranks, folder, steps):
    status, output = finish(
        start(ranks, "-m", "fjax", "run", Path(__file__).with_name("annotated_model.py"), folder, steps)
    )
    assert status == 0, output
    return list(map(float, re.findall(r"loss (\S+)", output)))


@pytest.mark.skipif(not importlib.util.find_spec("flax"), reason="it needs the extra `libraries`")
def test_it_trains_on_two_processes_and_resumes_on_three(tmp_path):
    alone = losses(0, tmp_path / "alone", 8)
    assert len(alone) == 8 and alone[-1] < alone[0]
    assert losses(2, tmp_path / "job", 4) + losses(3, tmp_path / "job", 8) == pytest.approx(alone, abs=1e-4)
