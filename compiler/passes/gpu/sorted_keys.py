"""A GPU's radix sort moves the keys anyway, so a gather of them by the sorted positions takes them from there.

Where nothing else reads the positions, they are left out, which halves the sort's traffic.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fjax.compiler.array import Array
from fjax.compiler.ir import ArrayType, Equation, Program, all_equations, reader_counts
from fjax.compiler.passes.gpu.remembering import Remembering
from fjax.compiler.primitive import Interpreter, Primitive, Routine
from fjax.compiler.primitives import views
from fjax.compiler.primitives.indexing import Gather
from fjax.compiler.primitives.ordering import Sort
from fjax.compiler.tracing import retrace
from fjax.compiler.transforms.prune import drop_dead_code

_LONGEST_IN_BLOCK = 4096  # A block sorts a row of up to this many in another way, and gathers from it in the cache.


@dataclass(unsafe_hash=True, repr=False)
class SortKeys(Routine):
    """Each row in the order of `Sort`, and then perhaps its positions. It is made after every transform."""

    name, family = "sort_keys", "sorting"
    _parameter_names = ("descending", "by_bits", "gives_positions")

    descending: bool
    by_bits: bool
    gives_positions: bool = True

    def positions(self, keys: ArrayType) -> Sort:
        return Sort(keys.shape[-1], self.descending, self.by_bits)

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return [types[0], *self.positions(types[0]).result_types(types)][: 1 + self.gives_positions]

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        (keys,) = operands
        (positions,) = Sort(keys.shape[-1], self.descending, self.by_bits).interpret(run, operands)
        return [np.take_along_axis(keys, positions, -1), positions][: 1 + self.gives_positions]

    def cycles(self, types: Sequence[ArrayType]) -> float:
        return self.positions(types[0]).cycles(types)


class _Carrying(Remembering):
    def __init__(self) -> None:
        super().__init__()
        self._sorted: dict[int, Array] = {}  # By the id of the positions.

    def process(self, primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
        if isinstance(primitive, Sort) and len(operands) == 1 and operands[0].size != 0:
            length = operands[0].shape[-1]
            if isinstance(length, int) and primitive.count == length > _LONGEST_IN_BLOCK:
                keys, positions = self.remember(SortKeys(primitive.descending, primitive.by_bits), operands)
                self._sorted[id(positions)] = keys
                return [positions]
        if isinstance(primitive, Gather) and primitive.sizes == (1,) * operands[0].ndim:
            x, starts = operands[0], dict(zip(primitive.axes, operands[1:]))
            for axis, positions in starts.items():
                others = (i for i in starts if i != axis and x.shape[i] != 1)
                in_order = self._in_order(x, axis, positions)
                if in_order is not None and all(self.counted_axis(starts[i]) == i for i in others):
                    return [views.reshape(in_order, x.shape + primitive.sizes)]
        return self.remember(primitive.map_programs(carry_sorted_keys), operands)

    def _in_order(self, x: Array, axis: int, positions: Array) -> Array | None:
        """x as it was sorted along an axis, if these are the positions of that sort."""
        if axis == x.ndim - 1:
            keys = self._sorted.get(id(positions))
            return keys if keys is not None and self.maker(keys)[1][0] is x else None
        turn, sources = self.maker(positions)
        if not isinstance(turn, views.Transpose) or (keys := self._sorted.get(id(sources[0]))) is None:
            return None
        first_turn, sources = self.maker(self.maker(keys)[1][0])
        is_undone = first_turn == views.Transpose(tuple(views.inverse(turn.order))) and sources[0] is x
        return turn(keys) if is_undone and turn.order[axis] == x.ndim - 1 else None


def carry_sorted_keys(program: Program) -> Program:
    if not any(isinstance(equation.primitive, Sort) for equation in all_equations(program)):
        return program
    program = drop_dead_code(retrace(program, _Carrying()))
    readers = reader_counts(program)

    def trimmed(equation: Equation) -> Equation:
        if not isinstance(sort := equation.primitive, SortKeys):
            return equation
        keys, positions = equation.outputs
        if not readers[keys]:
            return equation._replace(primitive=sort.positions(keys.type), outputs=(positions,))
        if not readers[positions]:
            return equation._replace(primitive=replace(sort, gives_positions=False), outputs=(keys,))
        return equation

    return Program(program.inputs, list(map(trimmed, program.equations)), program.outputs)
