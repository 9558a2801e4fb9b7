"""Double buffering: a large carry that a turn cannot update in place alternates between two buffers.

The loop's body is then two turns, there and back, and no turn ends with a copy.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fjax.compiler import dtypes, expr
from fjax.compiler.expr import Buffer, Operand
from fjax.compiler.ir import ArrayType, Equation, Literal, Program, Var, reader_counts
from fjax.compiler.primitives.elementwise import Convert
from fjax.compiler.primitives.loops import While
from fjax.compiler.schedule.blocks import Block
from fjax.compiler.schedule.gpu.looping.stencils import in_one_pass
from fjax.compiler.schedule.gpu.target import GpuTarget
from fjax.compiler.schedule.loops import Choose, Step
from fjax.compiler.schedule.lower import Constant, Stored, allocate
from fjax.compiler.symbolic.dims import estimate
from fjax.compiler.transforms.prune import drop_dead_code, has_effects

_DEPTHS = (3, 2)  # The turns that one pass over a stencil may make. With more, arithmetic takes longer than memory.
_SMALL_CARRY = 4096  # Elements. One block copies so few, along with the turn's other small steps.


def without_idle_counter(loop: While, count: int | None) -> tuple[While, dict[int, Operand]]:
    """A counted loop that no longer advances a counter which nothing else reads, and that result by its position."""
    if not count:
        return loop, {}
    (counter, stop), body = loop.condition.equations[0].inputs, loop.body
    assert isinstance(counter, Var) and isinstance(stop, Literal)
    position = loop.condition.inputs.index(counter)
    number, readers = position - loop.constant_count, reader_counts(body)
    if readers[body.inputs[position]] > 1 or readers[body.outputs[number]] > 1:
        return loop, {}
    outputs = [body.inputs[position] if n == number else atom for n, atom in enumerate(body.outputs)]
    final = Constant(counter.type, expr.const(stop.value, counter.type.dtype))
    return replace(loop, body=drop_dead_code(Program(body.inputs, body.equations, outputs))), {number: final}


def _other_side(block: Block, loop: While, carry: Sequence[Stored], small: int) -> list[Stored]:
    """Where each carry lies after an odd number of turns."""
    side, olds = list(carry), loop.body.inputs[loop.constant_count :]
    is_large = lambda x: estimate(x.type.size) > small
    # A carry that takes another's old value, as in a leapfrog scheme, changes places with it.
    for own, new in enumerate(loop.body.outputs):
        other = olds.index(new) if new in olds else own
        if is_large(carry[own]) and side[own] is carry[own] and side[other] is carry[other]:
            side[own], side[other] = carry[other], carry[own]
    is_copied = lambda x: is_large(x) and x.buffer in block.copied
    return [allocate(x.type) if x is there and is_copied(x) else there for x, there in zip(carry, side)]


def _as_index(condition: Program) -> Program:
    """The same test, as the number of a branch."""
    index = Var(ArrayType((), dtypes.INT32))
    source = condition.equations[-1].source if condition.equations else None
    converting = Equation(Convert(dtypes.INT32), condition.outputs, (index,), source)
    return Program(condition.inputs, [*condition.equations, converting], [index])


def alternating_loop(
    block: Block, loop: While, operands: Sequence[Operand], count: int | None, target: GpuTarget
) -> list[Stored]:
    constants, starts = operands[: loop.constant_count], list[Buffer]()
    here = [block.changeable(value, starts) for value in operands[loop.constant_count :]]
    step = block.repeat(loop, constants, here, count)
    there = _other_side(block, loop, here, _SMALL_CARRY // 64 if target.is_forced else _SMALL_CARRY)
    # The last test may be made twice, so it must have no effect.
    if there == here or count == 0 or any(has_effects(each.primitive) for each in loop.condition.equations):
        block.append_loop(step, loop, constants, starts)
        return here
    loop = without_idle_counter(loop, count)[0]
    forth = block.inner(loop.body, [*constants, *here], there)
    back = block.inner(loop.body, [*constants, *there], here)
    step = replace(step, buffers=(*step.buffers, *(value.buffer for value in there)))
    if count is None:
        index, olds = allocate(ArrayType((), dtypes.INT32)), loop.body.inputs[loop.constant_count :]
        test = block.inner(_as_index(loop.condition), [*constants, *there], [index])
        leave = block.inner(Program(olds, [], olds), there, here)
        step = replace(step, body=[*forth, *test, Choose(index.buffer, [leave, back], (*step.buffers, index.buffer))])
        block.append_loop(step, loop, constants, starts)
        return here
    turns, rest = [forth, back], list[list[Step]]()
    for depth in _DEPTHS:
        if count >= depth and (passes := _passes(block, turns, depth, here, there, target)):
            count, left = divmod(count, depth)
            turns, rest = passes, [turns[(count + number) % 2] for number in range(left)]
            break
    pairs = [replace(step, condition=[], body=[*turns[0], *turns[1]], count=count // 2)] * (count > 1)
    body = [*pairs, *turns[0] * (count % 2), *(each for turn in rest for each in turn)]
    block.append_loop(replace(step, condition=[], body=body, count=1), loop, constants, starts)
    return there if (count + len(rest)) % 2 else here


def _passes(
    block: Block,
    turns: Sequence[list[Step]],
    count: int,
    here: Sequence[Stored],
    there: Sequence[Stored],
    target: GpuTarget,
) -> list[list[Step]]:
    """The steps there and back, if each way can make that many turns in one pass. Otherwise nothing."""
    (sides, *others), passes = [(x.buffer, y.buffer) for x, y in zip(here, there) if x is not y], list[list[Step]]()
    for turn, (old, new) in zip(turns, (sides, sides[::-1])):
        if others or not (stages := in_one_pass(turn, count, old, new, target)):
            return []
        passes.append([step for stage in stages for step in block.shared.machine.kernels([stage], 1, ())])
    return passes
