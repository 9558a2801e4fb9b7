"""The partitioner: from a program over global arrays to the one that each rank runs on its pieces.

`factors.py` says how each primitive's axes correspond, `propagation.py` spreads splits along them, and `writing.py`
writes the rank's program, with the messages of `resharding.py` and `crossing.py`. A value inside the program may be
split unevenly: its last pieces end in padding, which `pieces.py` keeps out of reductions.
"""

from collections.abc import Sequence

from fjax.compiler.ir import Program
from fjax.compiler.partition.grid import Axes, Constraint, Grid, Split, Wish, whole
from fjax.compiler.partition.manual import Manual
from fjax.compiler.partition.preparing import prepare
from fjax.compiler.partition.propagation import Propagation
from fjax.compiler.partition.resharding import reshard
from fjax.compiler.partition.writing import Writer, returning

__all__ = ["Constraint", "Grid", "Manual", "Split", "Wish", "partition", "reshard", "result_splits", "whole"]


def partition(
    program: Program,
    grid: Grid,
    inputs: Sequence[Split],
    outputs: Sequence[Wish | None] | None = None,
    constraint: Constraint = lambda place, type: None,
    manual: Axes = (),
) -> tuple[Program, list[Split]]:
    """One rank's program, which is the same on all, and the splits of its results.

    Within a region that is `manual` along some axes, a callback runs once for each position along them.
    """
    program = prepare(program)
    found = Propagation(program, grid, inputs, outputs, constraint)
    finish = returning(list(map(found.refine, found.outputs)))
    return Writer(found, program, manual).write(list(map(found.refine, inputs)), finish), found.outputs


def result_splits(program: Program, grid: Grid, inputs: Sequence[Wish], constraint: Constraint) -> list[Split]:
    """Those that `partition` gives, when it is free to choose."""
    return Propagation(prepare(program), grid, inputs, None, constraint).outputs
