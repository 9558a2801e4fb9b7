"""Calls of sub-programs: a jitted function inside a transform, and a choice between branches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any

import numpy as np

from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.ir import ArrayType, Atom, Program, Var, all_equations, memoized
from fjax.compiler.lists import chosen, cut, either, merge, others, present, spread
from fjax.compiler.primitive import Flags, Interpreter, Primitive, Recorder, Tangents, Unknown, primitive
from fjax.compiler.primitives import elementwise, views
from fjax.compiler.symbolic import guards
from fjax.compiler.symbolic.dims import Dim, symbol
from fjax.compiler.symbolic.sizing import Sizes, resize, resized
from fjax.compiler.tracing import ProgramTrace, evaluate, state, trace_closed
from fjax.compiler.transforms.batch import batch_program, evaluate_batched, force_mapped, needs_serializing
from fjax.compiler.transforms.forward import jvp_program
from fjax.compiler.transforms.linear import known_operands, linear_flags, split_linear, transpose_program
from fjax.compiler.transforms.prune import prune


def check_operands(expected: Sequence[ArrayType], types: Sequence[ArrayType]) -> None:
    assert len(expected) == len(types) and all(map(ArrayType.matches, expected, types)), (expected, types)


def nonzero(tangents: Tangents) -> list[Array]:
    return [tangent for tangent in tangents if tangent is not None]


class Inlined(Primitive):
    """Computes what its `program` does. It matters only to transforms, so the optimiser puts that in its place."""

    program: Program

    @property
    def body(self) -> Program:
        """The program, for running or inlining once all differentiation is done."""
        return self.program

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        check_operands(self.program.input_types, types)
        return self.program.output_types

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        return run(self.body, operands)

    def expand(self, *operands: Array) -> Sequence[Array]:
        return evaluate(self.body, operands)


class Inliner(ProgramTrace):
    """Inlines the calls that it `opens`, at any depth."""

    def __init__(self, opens: Callable[[Inlined], bool]) -> None:
        super().__init__("a transform")
        self._opens = opens

    def process(self, primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
        if isinstance(primitive, Inlined) and self._opens(primitive):
            return list(primitive.expand(*operands))
        return self.record(primitive, operands)


class Transformable(Inlined):
    """A transform of it is the same primitive around the transform of its program."""

    def answering(self) -> guards.Recorder:
        """For the custom rules that differentiating the program runs, which may compare its symbolic sizes."""
        return guards.Recorder()

    def around(self, program: Program) -> Primitive:
        return replace(self, program=program)  # type: ignore[type-var]

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        with self.answering():
            program, flags = jvp_program(self.program, present(tangents))
        results, result_tangents = cut(self.around(program).bind(*primals, *nonzero(tangents)), len(flags))
        return results, spread(result_tangents, flags)

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        linear = linear_flags(operands)
        with self.answering():
            program, flags = transpose_program(self.program, linear, present(cotangents))
        results = self.around(program).bind(*known_operands(operands), *nonzero(cotangents))
        return spread(spread(results, flags), linear)

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        program, flags = batch_program(self.program, mapped, size)
        return self.around(program).bind(*operands), flags

    def prune(self, used: Flags, operand_count: int) -> tuple[Primitive, Flags, Flags]:
        program, needed = prune(self.program, used)
        return self.around(program), needed, used


@primitive
class Call(Transformable):
    """Transforms keep a call whole, so outside `jit` the transformed function is still one compiled program.

    If there are `sizes`, they are those of all the program's symbols, which mean nothing outside it.
    """

    program: Program = field(repr=False)
    sizes: Sizes = field(default=(), repr=False)
    title: str = field(default="", repr=False, compare=False)  # The function's name, which a jaxpr shows.

    def free_parameters(self) -> dict[str, Any]:
        return {"sizes": self.sizes} if self.sizes else {"program": self.program}

    @property
    def body(self) -> Program:
        return resize(self.program, dict(self.sizes)) if self.sizes else self.program

    def answering(self) -> guards.Recorder:
        return guards.Recorder(self.sizes)

    def _sized(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return resized(types, dict(self.sizes)) if self.sizes else types

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        check_operands(self._sized(self.program.input_types), types)
        return self._sized(self.program.output_types)

    def separate(self, operands: Sequence[Array], unknown: Flags, record: Recorder) -> list[Array]:
        split = split_linear(self.program, unknown)
        known, residuals = cut(
            _call_forwarding(replace(self, program=split.known), others(operands, unknown)), split.known_count
        )
        linear = record(self.around(split.linear), [*residuals, *chosen(operands, unknown)])
        return merge(split.unknown, linear, known)

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        if not self.sizes or isinstance(size, int):
            return super().vectorize(operands, mapped, size)
        # The caller's symbols may have the names of the program's.
        name = max((name for name, _ in self.sizes), key=len) + "_mapped"
        program, flags = batch_program(self.program, mapped, symbol(name))
        return Call(program, tuple(sorted([*self.sizes, (name, size)])), self.title).bind(*operands), flags


def _call_forwarding(call: Call, operands: Sequence[Array]) -> list[Array]:
    """Calls a program, without copying the results that are merely its inputs, such as weights saved as residuals."""
    program = call.program
    given = dict(zip(program.inputs, operands))
    computed = tuple(atom not in given for atom in program.outputs)
    results = call.around(prune(program, computed, (True,) * len(operands))[0]).bind(*operands)
    return merge(
        computed, results, [given[atom] for atom in program.outputs if isinstance(atom, Var) and atom in given]
    )


def _for_each_element(per_example: Array, mapped: Array) -> Array:
    return views.broadcast_mapped(per_example, mapped.shape[1:])


@memoized
def _names_an_axis(program: Program) -> bool:
    return any(equation.primitive.named_axes() for equation in all_equations(program))


@primitive
class Cond(Primitive):
    """(index, *operands): runs one branch. The index is an int32 scalar, and is clamped."""

    branches: tuple[Program, ...] = field(repr=False)

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        assert types[0].matches(ArrayType((), dtypes.INT32))
        for branch in self.branches:
            check_operands(branch.input_types, types[1:])
        alternatives = list(zip(*(branch.output_types for branch in self.branches), strict=True))
        assert all(type.matches(each[0]) for each in alternatives for type in each)
        return self.branches[0].output_types  # Weak as in JAX, so that Equinox's `error_if` changes no type.

    def branch_at(self, index: np.ndarray) -> Program:
        return self.branches[min(max(int(index), 0), len(self.branches) - 1)]

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        return run(self.branch_at(operands[0]), operands[1:])

    def _exchanged_axes(self) -> dict[Hashable, Dim]:
        if not any(map(_names_an_axis, self.branches)):
            return {}
        from fjax.compiler.primitives.variance import exchanged_axes  # It imports this module.

        return {name: size for branch in self.branches for name, size in exchanged_axes(branch).items()}

    def _joined(self, transform: Callable[[Program, Flags | None], tuple[Program, Flags]]) -> tuple[Cond, Flags]:
        """Transforms every branch, forcing each result's flag on where any branch sets it."""
        flags = either(*(transform(branch, None)[1] for branch in self.branches))
        return Cond(tuple(transform(branch, flags)[0] for branch in self.branches)), flags

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        if axes := self._exchanged_axes():
            from fjax.compiler.primitives.variance import push_forward_together

            return push_forward_together(self, axes, primals, tangents)
        return self.push_forward_alone(primals, tangents)

    def push_forward_alone(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        cond, flags = self._joined(lambda branch, forced: jvp_program(branch, present(tangents[1:]), forced))
        results, result_tangents = cut(cond.bind(*primals, *nonzero(tangents)), len(flags))
        return results, spread(result_tangents, flags)

    def separate(self, operands: Sequence[Array], unknown: Flags, record: Recorder) -> list[Array]:
        if unknown[0]:
            return record(self, operands)
        (index, *rest), unknown = operands, unknown[1:]
        flags = either(*(split_linear(branch, unknown).unknown for branch in self.branches))
        splits = [split_linear(branch, unknown, flags) for branch in self.branches]
        count, known_inputs = flags.count(False), others(rest, unknown)
        # Each branch has slots of its own for what it computes and saves. Saved inputs go straight to the second half.
        given = {var for split in splits for var in split.known.inputs}
        saved = [[atom for atom in split.known.outputs[count:] if atom not in given] for split in splits]

        def known_branch(number: int) -> Program:
            program = splits[number].known

            def run(*inputs: Array) -> list[Array]:
                results = dict(zip(program.outputs, evaluate(program, inputs)))
                slots = [results[a] if n == number else views.zeros(a.type) for n, own in enumerate(saved) for a in own]
                return [*(results[atom] for atom in program.outputs[:count]), *slots]

            return trace_closed(run, program.input_types)

        def linear_branch(number: int) -> Program:
            split = splits[number]
            residuals = dict(zip(split.known.outputs[count:], split.linear.inputs))
            offered = [*(a if n == number else Var(a.type) for n, own in enumerate(saved) for a in own)]
            inputs = [residuals.get(atom) or Var(atom.type) for atom in [*offered, *split.known.inputs]]
            return Program(
                [*inputs, *split.linear.inputs[len(residuals) :]], split.linear.equations, split.linear.outputs
            )

        numbers = range(len(splits))
        known, slots = cut(Cond(tuple(map(known_branch, numbers))).bind(index, *known_inputs), count)
        linear_operands = [index, *slots, *known_inputs, *chosen(rest, unknown)]
        return merge(flags, record(Cond(tuple(map(linear_branch, numbers))), linear_operands), known)

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        linear, given = linear_flags(operands), present(cotangents)
        cond, flags = self._joined(lambda branch, forced: transpose_program(branch, linear[1:], given, forced))
        return spread(spread(cond.bind(*known_operands(operands), *nonzero(cotangents)), flags), linear)

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        if not mapped[0]:
            cond, flags = self._joined(lambda branch, forced: batch_program(branch, mapped[1:], size, forced))
            return cond.bind(*operands), flags
        if needs_serializing(self):
            from fjax.compiler.primitives.loops import vectorize_by_loop  # It imports this module.

            return vectorize_by_loop(self, operands, mapped, size)
        # Divergent control flow, by predication: every branch runs on every example, which keeps its own one's results.
        index, *rest = operands
        index = elementwise.minimum(elementwise.maximum(index, index * 0), index * 0 + (len(self.branches) - 1))
        untouched = self._passed_through(rest, mapped[1:])
        flags = either(mapped[1:], [dtypes.is_inexact(x.dtype) for x in rest])
        rest = force_mapped(rest, mapped[1:], flags, size)
        everywhere, results = (True,) * len(self.branches[0].outputs), list[Array]()
        is_apart = state.batched_axis not in self._exchanged_axes()  # Or all examples add to each branch's results.
        for number, branch in enumerate(self.branches):
            is_taken = partial(_for_each_element, index == number)
            # An untaken branch may have infinite slopes, which must not reach the gradient as 0 * inf.
            inputs = [
                elementwise.select(is_taken(x), x, elementwise.DontCare()(x))
                if is_apart and dtypes.is_inexact(x.dtype)
                else x
                for x in rest
            ]
            values, found = evaluate_batched(branch, inputs, flags, size)
            values = force_mapped(values, found, everywhere, size)
            results = [elementwise.select(is_taken(new), new, old) for new, old in zip(values, results)] or values
        results = [untouched.get(position, x) for position, x in enumerate(results)]
        return results, tuple(position not in untouched for position in range(len(results)))

    def _passed_through(self, operands: Sequence[Array], mapped: Flags) -> dict[int, Array]:
        """The results, by position, for which every branch returns the same operand, and that is not mapped."""
        shared = [
            dict[Atom, Array](zip(others(each.inputs, mapped), others(operands, mapped))) for each in self.branches
        ]
        choices = zip(*([given.get(atom) for atom in each.outputs] for given, each in zip(shared, self.branches)))
        return {at: x for at, (x, *rest) in enumerate(choices) if x is not None and all(y is x for y in rest)}

    def prune(self, used: Flags, operand_count: int) -> tuple[Primitive, Flags, Flags]:
        cond, needed = self._joined(lambda branch, kept: prune(branch, used, kept))
        return cond, (True, *needed), used
