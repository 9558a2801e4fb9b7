"""Takes messages out of loops: those that every step would repeat, and sums that can wait for the last step."""

from collections.abc import Sequence
from dataclasses import replace

from fjax.compiler.array import Array
from fjax.compiler.ir import ArrayType, Atom, Literal, Program, Var, reader_counts
from fjax.compiler.lists import chosen, others
from fjax.compiler.primitive import Operation
from fjax.compiler.primitives.elementwise import Add
from fjax.compiler.primitives.loops import Scan, While
from fjax.compiler.primitives.ranks import Message
from fjax.compiler.symbolic.dims import estimate
from fjax.compiler.tracing import evaluate
from fjax.compiler.transforms.prune import drop_dead_code

Loop = While | Scan

# A loop may hold so much unsplit to spare each step a message: a recurrent cell's weights, but not a large model's.
SPARE_BYTES = 32 << 20


def bytes_of(type: ArrayType) -> int:
    return estimate(type.size) * type.dtype.itemsize


def carry_positions(loop: Loop) -> slice:
    """Among its operands."""
    count = loop.carry_count if isinstance(loop, Scan) else len(loop.body.outputs)
    return slice(loop.constant_count, loop.constant_count + count)


def accumulators(loop: Loop) -> dict[Atom, Atom]:
    """The carries that each step only adds to, by their next values."""
    body, readers = loop.body, reader_counts(loop.body).copy()
    if isinstance(loop, While):
        readers.update(chosen(body.inputs, [var in reader_counts(loop.condition) for var in loop.condition.inputs]))
    sums: dict[Atom, Sequence[Atom]] = {x.outputs[0]: x.inputs for x in body.equations if isinstance(x.primitive, Add)}
    pairs = zip(body.inputs[carry_positions(loop)], body.outputs)
    return {new: old for old, new in pairs if old in sums.get(new, ()) and readers[old] == readers[new] == 1}


def bind_hoisted(loop: Loop, operands: Sequence[Array]) -> list[Array]:
    """Applies a rank's loop, after those of its small messages that depend on its constants alone."""
    body, count, spare = loop.body, loop.constant_count, SPARE_BYTES
    invariant, is_hoisted = set[Atom](body.inputs[:count]), list[bool]()
    for primitive, inputs, outputs, _ in body.equations:
        is_ready = all(x in invariant or isinstance(x, Literal) for x in inputs)
        size = sum(bytes_of(var.type) for var in outputs) * primitive.has_effects
        if is_ready and isinstance(primitive, Operation | Message) and outputs and size <= spare:
            invariant.update(outputs)
            spare -= size
        is_hoisted.append(primitive.has_effects and not invariant.isdisjoint(outputs))
    sent = [var for equation in chosen(body.equations, is_hoisted) for var in equation.outputs]
    if not sent:
        return loop.bind(*operands)
    before = Program(body.inputs[:count], [x for x in body.equations if not invariant.isdisjoint(x.outputs)], sent)
    body = drop_dead_code(Program([*sent, *body.inputs], others(body.equations, is_hoisted), body.outputs))
    if isinstance(loop, Scan):
        loop = replace(loop, body=body, constant_count=count + len(sent))
    else:
        test, unread = loop.condition, [Var(var.type) for var in sent]
        loop = replace(loop, body=body, condition=Program([*unread, *test.inputs], test.equations, test.outputs))
    return loop.bind(*evaluate(drop_dead_code(before), operands[:count]), *operands)
