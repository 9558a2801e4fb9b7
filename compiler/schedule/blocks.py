"""Schedules one block of straight-line code: a whole program, a loop's body or a branch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from fjax.compiler import dtypes
from fjax.compiler.expr import Buffer, Const, Operand
from fjax.compiler.ir import ArrayType, Atom, Equation, Literal, Program
from fjax.compiler.passes.masking import is_masked
from fjax.compiler.primitive import Operation, Primitive, Routine, sends_messages
from fjax.compiler.primitives.attention import OverScores
from fjax.compiler.primitives.calls import Cond
from fjax.compiler.primitives.checkpoint import Barrier
from fjax.compiler.primitives.complex_parts import Complex, Part
from fjax.compiler.primitives.contractions import Dot, Materialize
from fjax.compiler.primitives.indexing import Scatter
from fjax.compiler.primitives.loops import While
from fjax.compiler.primitives.views import Concatenate, Pad, Uninitialized
from fjax.compiler.schedule.aliasing import Aliases, elide_copies, place_in
from fjax.compiler.schedule.fusion import fuse_elementwise
from fjax.compiler.schedule.graph import Graph, Node
from fjax.compiler.schedule.layout import natural_orders
from fjax.compiler.schedule.loops import Choose, Repeat, Step, routine_kernel
from fjax.compiler.schedule.lower import Computed, Constant, Lowering, Stored, allocate, as_pairs
from fjax.compiler.schedule.machine import Machine
from fjax.compiler.schedule.rows import fuse_rows
from fjax.compiler.schedule.storing import is_stored_by_parts, stored_values
from fjax.compiler.schedule.strided import strided_kernel
from fjax.compiler.transforms.prune import has_effects


@dataclass
class Shared:
    """What all blocks of one program have in common."""

    machine: Machine
    aliases: Aliases = field(default_factory=Aliases)
    constants: dict[Literal, Stored] = field(default_factory=dict)


class Block:
    """Constructing one lowers and fuses a program. Its caller then places the `results`, and takes the `steps`."""

    def __init__(
        self, program: Program, inputs: Sequence[Operand], writable: Collection[Buffer], shared: Shared
    ) -> None:
        self.shared, self.graph = shared, Graph()
        self.lowering = Lowering(self.graph, shared.machine)
        self._values: dict[Atom, Operand] = dict(zip(program.inputs, inputs, strict=True))
        self._outputs, self._stored = set(program.outputs), stored_values(program, shared.machine)
        self._orders, self._last_effect = natural_orders(program), list[Node]()
        self._given = {value.buffer for value in inputs if isinstance(value, Stored)}
        self._unwritten: set[Buffer] = set()
        self._copies: dict[int, tuple[Operand, Stored]] = {}
        self.copied: set[Buffer] = set()  # Targets, here or in inner blocks, whose results were computed elsewhere.
        for equation in program.equations:
            self.lowering.source = equation.source
            self._values.update(zip(equation.outputs, self._lower(equation)))
        self.outputs = [self._read(atom) for atom in program.outputs]
        self._writable, self._results = writable, set[Buffer]()

    def _read(self, atom: Atom) -> Operand:
        if not isinstance(atom, Literal):
            return self._values[atom]
        if atom.type.shape or dtypes.kind(atom.type.dtype) in "c0":
            return self.shared.constants.setdefault(atom, allocate(atom.type))
        return Constant(atom.type, Const.intern(atom.value.tobytes(), dtypes.stored(atom.type.dtype)))

    def _lower(self, equation: Equation) -> Sequence[Operand]:
        primitive, lowering, types = equation.primitive, self.lowering, [var.type for var in equation.outputs]
        operands = [self._read(atom) for atom in equation.inputs]
        match primitive:
            case While():
                operands[: primitive.constant_count] = self.passed(operands[: primitive.constant_count])
                return self._loop(primitive, operands, primitive.trip_count(equation.inputs))
            case Cond():
                return self._branch(primitive, operands, types)
            case Barrier():
                operands = self.passed(operands)
                self.graph.tie([value.buffer for value in operands if isinstance(value, Stored)])
                return operands
            case OverScores():
                kernel, reads, results = strided_kernel(primitive, operands, types, lowering, self._copies)
                self._append(Node(step=kernel, reads=reads, writes=[x.buffer for x in results]), primitive)
                return results
            case Routine():
                return self._routine(primitive, operands, types)
        (var,) = equation.outputs
        match primitive:
            case Uninitialized():
                self._unwritten.add((result := allocate(var.type)).buffer)
                return [result]
            case Complex():
                return [lowering.interleave(operands, var.type)]
            case Part():
                operands = [as_pairs(operands[0])]
            case Scatter():
                if operands[1].type.size == 0:
                    return operands[:1]
                result, start = lowering.scatter(primitive, operands, row_major=var in self._outputs)
                self.shared.aliases.join(result.buffer, start)
                return [result]
        assert isinstance(primitive, Operation), primitive
        seen = map(self.shared.machine.confined, operands) if isinstance(primitive, Pad | Concatenate) else operands
        value = Computed(primitive, list(seen), var.type)
        if var not in self._stored:
            return [value]
        if isinstance(primitive, Concatenate) and is_stored_by_parts(equation):
            return [lowering.concatenation(primitive, operands, var.type)]
        if isinstance(primitive, Materialize):
            return [lowering.store(value, row_major=True)]
        return [
            lowering.contraction(value, self._orders.get(var))
            if isinstance(primitive, Dot)
            else lowering.store(value, var in self._outputs)
        ]

    def _append(self, node: Node, primitive: Primitive) -> None:
        """Adds a node that is already scheduled. Those with effects keep their order."""
        self.graph.append(node)
        if has_effects(primitive):
            self.graph.precede(self._last_effect, node)
            self._last_effect, node.is_message = [node], sends_messages(primitive)

    def _routine(self, routine: Routine, operands: Sequence[Operand], types: Sequence[ArrayType]) -> list[Stored]:
        results = list(map(allocate, types))
        if routine.has_effects or any(result.buffer.bytes != 0 for result in results):
            inputs = list(map(self._dense, operands))
            reads, writes = ([value.buffer for value in values] for values in (inputs, results))
            kernel = routine_kernel(routine, [x.type for x in inputs], reads, writes, self.lowering.source)
            self._append(Node(step=kernel, reads=reads, writes=writes), routine)
        return results

    def _dense(self, value: Operand) -> Stored:
        """Routines that read one value, as a convolution and its gradient do, share its row-major copy."""
        if id(value) not in self._copies:
            self._copies[id(value)] = value, self.lowering.dense(value)  # Alive, it keeps its id.
        return self._copies[id(value)][1]

    def passed(self, values: Sequence[Operand]) -> list[Operand]:
        """Values as an inner block can read them."""
        return [value if isinstance(value, Stored | Constant) else self.lowering.store(value, True) for value in values]

    def changeable(self, value: Operand, starts: list[Buffer]) -> Stored:
        """A buffer for an inner block to change, which starts as a copy of the value. Adds that copy to `starts`."""
        result = allocate(value.type)
        if not (isinstance(value, Stored) and value.buffer in self._unwritten):
            starts.append(self.lowering.store(value, row_major=True).buffer)
            self.shared.aliases.join(result.buffer, starts[-1])
        return result

    def inner(self, program: Program, inputs: Sequence[Operand], targets: Sequence[Stored]) -> list[Step]:
        """Schedules a sub-program that leaves its outputs in `targets`, and may change those that are also inputs."""
        shared = Shared(self.shared.machine, Aliases(), self.shared.constants)
        block = Block(program, inputs, [target.buffer for target in targets], shared)
        steps = block.into(targets)
        self.copied |= block.copied
        self.shared.aliases.adopt(shared.aliases)
        return steps

    def _loop(self, loop: While, operands: Sequence[Operand], count: int | None) -> Sequence[Operand]:
        if (results := self.shared.machine.lower_loop(self, loop, operands, count)) is not None:
            return results
        constants, starts = operands[: loop.constant_count], list[Buffer]()
        carry = [self.changeable(value, starts) for value in operands[loop.constant_count :]]
        self.append_loop(self.repeat(loop, constants, carry, count), loop, constants, starts)
        return carry

    def repeat(self, loop: While, constants: Sequence[Operand], carry: Sequence[Stored], count: int | None) -> Repeat:
        """Schedules a loop that updates `carry` in place."""
        predicate = allocate(ArrayType((), dtypes.BOOL))
        condition = self.inner(loop.condition, [*constants, *carry], [predicate])
        body = self.inner(loop.body, [*constants, *carry], carry)
        buffers = tuple(value.buffer for value in (*constants, *carry, predicate) if isinstance(value, Stored))
        return Repeat(condition, predicate.buffer, body, buffers, count, is_masked=is_masked(loop))

    def append_loop(self, step: Step, loop: While, given: Sequence[Operand], starts: Sequence[Buffer]) -> None:
        """The step only reads what it is `given`, and writes its other buffers."""
        reads = [value.buffer for value in given if isinstance(value, Stored)]
        writes = [buffer for buffer in step.buffers if buffer not in reads]
        self._append(Node(step=step, reads=reads, writes=writes, overwrites=starts), loop)

    def _branch(self, cond: Cond, operands: Sequence[Operand], types: Sequence[ArrayType]) -> list[Stored]:
        index, starts, results = self.lowering.dense(operands[0]), list[Buffer](), list(map(allocate, types))
        inputs, updated = list(operands[1:]), _updated_operands(cond)
        for operand, result in updated.items():
            inputs[operand] = results[result] = self.changeable(inputs[operand], starts)
        inputs = self.passed(inputs)
        branches = [self.inner(branch, inputs, results) for branch in cond.branches]
        writes = [value.buffer for value in results]
        reads = [value.buffer for value in (index, *inputs) if isinstance(value, Stored) and value.buffer not in writes]
        step = Choose(index.buffer, branches, (*reads, *writes))
        self._append(Node(step=step, reads=reads, writes=writes, overwrites=starts), cond)
        return results

    def fuse(self, unchanged: Sequence[bool]) -> list[Stored]:
        """Gives each output that is not `unchanged` a row-major buffer of its own, fuses, and returns the outputs."""
        fixed = self._given | {constant.buffer for constant in self.shared.constants.values()}
        results, taken = [], set(fixed)
        for value, stays in zip(map(self.lowering.unreshaped, self.outputs), unchanged):
            if not (isinstance(value, Stored) and (stays or (value.is_row_major and value.buffer not in taken))):
                value = self.lowering.store(value, row_major=True)
            results.append(value)
            taken.add(value.buffer)
        self._results = {value.buffer for value in results}
        self.shared.machine.before_fusion(self.graph, self._results)
        elide_copies(self.graph, self.shared.aliases, (fixed - set(self._writable)) | self._results)
        fuse_elementwise(self.graph, self.shared.aliases, self._results, self.shared.machine)
        self.shared.machine.after_fusion(self.graph, self.shared.aliases, self._results)
        fuse_rows(self.graph, self.shared.aliases, self.shared.machine)
        return results

    def steps(self) -> list[Step]:
        def is_private(node: Node, buffer: Buffer) -> bool:
            return buffer not in self._results and self.graph.readers[buffer].keys() == {node}

        steps: list[Step] = []
        for node in self.graph.in_order():
            if node.stages:
                steps += self.shared.machine.kernels(
                    node.stages, node.rows, [b for b in node.writes if is_private(node, b)]
                )
            elif node.step:
                steps.append(node.step)
        return steps

    def into(self, targets: Sequence[Stored]) -> list[Step]:
        """The steps, which leave each output in its target. A target may also be an input."""
        aliases, homes = self.shared.aliases, {target.buffer for target in targets}
        results, late = self.fuse([value is target for value, target in zip(self.outputs, targets)]), Graph()
        # A result that was computed inside another's target moves out before that target is written.
        is_misplaced = lambda result, target: aliases.home(result.buffer) in homes - {target.buffer}
        results = [self.lowering.store(r, True) if is_misplaced(r, t) else r for r, t in zip(results, targets)]
        self._results.update(result.buffer for result in results)
        for result, target in zip(results, targets):
            is_there = aliases.home(result.buffer) is target.buffer or target.type.size == 0
            if not is_there and not place_in(self.graph, aliases, result.buffer, target.buffer):
                aliases.join(Lowering(late, self.shared.machine).store(result, row_major=True).buffer, target.buffer)
                self.copied.add(target.buffer)
        return self.steps() + [
            copy for node in late.in_order() for copy in self.shared.machine.kernels(node.stages, 1, ())
        ]


def _updated_operands(cond: Cond) -> dict[int, int]:
    """Operands that some branch returns as they are or after scatters, and the result that each becomes."""
    found: dict[int, int] = {}
    for branch in cond.branches:
        origins: dict[Atom, int] = {var: number for number, var in enumerate(branch.inputs) if var.type.shape}
        for primitive, inputs, outputs, _ in branch.equations:
            if isinstance(primitive, Scatter) and inputs[0] in origins:
                origins[outputs[0]] = origins[inputs[0]]
        for number, atom in enumerate(branch.outputs):
            if atom in origins and number not in found.values():
                found.setdefault(origins[atom], number)
    return found
