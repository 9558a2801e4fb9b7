"""Applies each sharded gradient as soon as it is reduced, so that those of all layers are never alive at once."""

from __future__ import annotations

from fjax.compiler.ir import Atom, Program
from fjax.compiler.primitive import sends_messages
from fjax.compiler.primitives import views
from fjax.compiler.primitives.elementwise import Elementwise
from fjax.compiler.primitives.ranks import RankScatter

_LIGHT = (Elementwise, views.Broadcast, views.Reshape, views.Transpose, views.Slice)


def update_early(program: Program) -> Program:
    """Elementwise work that waits only for a reduce-scatter moves up to it, with the elementwise work that it needs.

    On one device, fusion does the same by making an optimiser's update the epilogue of the gradient's product.
    """
    if not any(sends_messages(equation.primitive) for equation in program.equations):
        return program
    equations = [each._replace(primitive=each.primitive.map_programs(update_early)) for each in program.equations]
    awaited: dict[Atom, int] = {}  # The last equation that a value depends on, of those that do not move.
    due = list(range(len(equations)))
    for position, equation in enumerate(equations):
        last = position
        if isinstance(equation.primitive, _LIGHT):
            last = max((awaited.get(x, -1) for x in equation.inputs), default=-1)
        if last >= 0 and isinstance(equations[last].primitive, RankScatter):
            due[position] = last
        awaited.update(dict.fromkeys(equation.outputs, last))
    needed: dict[Atom, int] = {}
    for position, equation in reversed(list(enumerate(equations))):
        due[position] = min([due[position], *(needed.get(x, position) for x in equation.outputs)])
        needed.update({x: min(due[position], needed.get(x, position)) for x in equation.inputs})
    order = sorted(range(len(equations)), key=due.__getitem__)
    return Program(program.inputs, [equations[position] for position in order], program.outputs)
