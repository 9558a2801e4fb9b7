"""Attention still fuses in a rank's program."""

import pytest
from partitioning import grid_of, partitioned, sent, split, traced
from spellings import SPELLINGS, draw, fused, with_gradient

from fjax.backends.cuda.compilation import CudaCompilation
from fjax.compiler.schedule.gpu.target import GpuTarget

MIXING = {"heads_in_the_batch", "learned_temperature", "two_products"}  # They join heads, or examples.


def kinds(program):
    compilation = CudaCompilation(program, (False,) * len(program.inputs), GpuTarget(is_forced=True))
    return {x.name for x in fused(compilation.optimized)}


@pytest.mark.one_in(12)
@pytest.mark.parametrize("text", ["x,,y,", ",x,,"])
@pytest.mark.parametrize("name", sorted(SPELLINGS.keys() - {"one_token"}))
def test_a_rank_fuses_its_piece(name, text):
    program = traced(with_gradient(SPELLINGS[name]), draw(queries=22, keys=38, batch=4))
    own, _ = partitioned(program, grid_of(x=2, y=2), [split(text)] * 4)
    assert kinds(own) == kinds(program) != set()
    assert text == ",x,," or name in MIXING or not sent(own)
