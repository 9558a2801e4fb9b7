"""The partitioner: from a program over global arrays to the one that each rank runs on its pieces."""

from collections.abc import Callable, Sequence
from typing import Any

from fjax.compiler.array import Array
from fjax.compiler.ir import ArrayType, Program
from fjax.compiler.partition.grid import Grid, Split, Wish, whole
from fjax.compiler.partition.manual import Manual
from fjax.compiler.partition.resharding import reshard
from fjax.compiler.primitive import Primitive
from fjax.compiler.primitives.calls import Inliner
from fjax.compiler.tracing import Environment, retrace, trace_closed

__all__ = ["Grid", "Manual", "Split", "Wish", "partition", "reshard", "whole"]


def partition(
    program: Program,
    grid: Grid,
    inputs: Sequence[Split],
    outputs: Sequence[Wish | None] | None = None,
    constraint: Callable[[Any, ArrayType], Wish | None] = lambda place, type: None,
) -> tuple[Program, list[Split]]:
    """One rank's program, which is the same on all, and the splits of its results.

    `constraint` reads the place of a `Transfer`, for an array of a type.
    """
    fixed = lambda wish, type: tuple(axes or () for axes in wish or whole(type.ndim))
    program = retrace(program, Inliner(lambda call: not isinstance(call, Manual)))
    splits = list(map(fixed, outputs or [None] * len(program.outputs), program.output_types))

    def apply(primitive: Primitive, operands: Sequence[Array]) -> Sequence[Array]:
        if not isinstance(primitive, Manual):
            return primitive.bind(*operands)
        wanted = [fixed(wish, x) for wish, x in zip(primitive.wishes(grid)[0], operands)]
        pieces = [reshard(x, grid, whole(x.ndim), split) for x, split in zip(operands, wanted)]
        return [reshard(x, grid, split, whole(x.ndim)) for x, split in zip(*primitive.on_pieces(grid, pieces, wanted))]

    def run(*pieces: Array) -> list[Array]:
        gathered = [reshard(x, grid, split, whole(x.ndim)) for x, split in zip(pieces, inputs)]
        values = Environment(zip(program.inputs, gathered))
        for primitive, operands, results, _ in program.equations:
            values.update(zip(results, apply(primitive, [values[atom] for atom in operands])))
        return [reshard(values[x], grid, whole(x.type.ndim), split) for x, split in zip(program.outputs, splits)]

    return trace_closed(run, list(map(grid.piece_type, program.input_types, inputs))), splits
