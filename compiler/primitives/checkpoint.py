"""Recomputing values for the backward pass, instead of keeping them from the forward one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any

import numpy as np

from fjax.compiler.array import Array
from fjax.compiler.dims import Dim
from fjax.compiler.ir import ArrayType, Equation, Program, memoized
from fjax.compiler.lists import chosen, cut, merge, others, present, spread
from fjax.compiler.primitive import Flags, Interpreter, Linear, Primitive, Recorder, Tangents, Unknown, primitive
from fjax.compiler.primitives.calls import Call, nonzero
from fjax.compiler.tracing import Environment, Tracer, evaluate, keeping_sources, stage_closed, state
from fjax.compiler.transforms.batch import batch_program
from fjax.compiler.transforms.forward import jvp_program
from fjax.compiler.transforms.linear import Split, known_operands, linear_flags, split_linear, transpose_program
from fjax.compiler.transforms.prune import drop_dead_code, has_effects, prune

Policy = Callable[..., bool]  # (primitive, *operand types): whether its results may be saved.


@primitive
class Barrier(Primitive):
    """The identity on several values. No rewrite sees through it, and what reads one result waits for all operands."""

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return types

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(operands)

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        return self.bind(*primals), spread(self.bind(*nonzero(tangents)), present(tangents))

    def separate(self, operands: Sequence[Array], unknown: Flags, record: Recorder) -> list[Array]:
        return merge(unknown, record(self, chosen(operands, unknown)), self.bind(*others(operands, unknown)))

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        return spread(self.bind(*nonzero(cotangents)), present(cotangents))

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        return self.bind(*operands), mapped

    def prune(self, used: Flags, operand_count: int) -> tuple[Primitive, Flags, Flags]:
        return self, used, used


@primitive
class Label(Linear):
    """The identity. A policy can pick out its result by `label`."""

    label: Hashable

    def infer(self, x: ArrayType) -> ArrayType:
        return x

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x

    def transpose(self, cotangent: Array, operands: Sequence[Any]) -> Tangents:
        return [cotangent]

    def batch(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> Array:
        return self(*operands)

    def expand(self, *operands: Array) -> Sequence[Array]:
        return operands


@primitive
class Checkpoint(Primitive):
    """A call whose backward pass is given its operands and what `policy` allows, and computes the rest again."""

    program: Program = field(repr=False)
    policy: Policy | None = field(repr=False, compare=False)
    guarded: bool  # Whether the optimiser is kept from sharing the second computation with the first.
    recomputes: bool = False  # Whether this is that second computation.

    def programs(self) -> Iterator[tuple[str, Program]]:
        yield "program", self.program

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return Call(self.program).result_types(types)

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        return run(self.program, operands)

    def expand(self, *operands: Array) -> Sequence[Array]:
        if self.guarded and self.recomputes:  # The cotangents are operands too, so the barrier waits for them.
            varies = [isinstance(x, Tracer) for x in operands]
            return evaluate(
                self.program, merge(varies, Barrier().bind(*chosen(operands, varies)), others(operands, varies))
            )
        return evaluate(self.program, operands)

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        program, flags = jvp_program(self.program, present(tangents))
        results, result_tangents = cut(replace(self, program=program).bind(*primals, *nonzero(tangents)), len(flags))
        return results, spread(result_tangents, flags)

    def separate(self, operands: Sequence[Array], unknown: Flags, record: Recorder) -> list[Array]:
        split = _split_recomputing(self.program, unknown, self.policy)
        known, saved = cut(evaluate(split.known, others(operands, unknown)), split.known_count)
        second = replace(self, program=split.linear, recomputes=True)
        return merge(split.unknown, record(second, [*saved, *chosen(operands, unknown)]), known)

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        linear = linear_flags(operands)
        program, flags = transpose_program(self.program, linear, present(cotangents))
        shares = replace(self, program=program).bind(*known_operands(operands), *nonzero(cotangents))
        return spread(spread(shares, flags), linear)

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        program, flags = batch_program(self.program, mapped, size)
        return replace(self, program=program).bind(*operands), flags

    def prune(self, used: Flags, operand_count: int) -> tuple[Primitive, Flags, Flags]:
        program, needed = prune(self.program, used)
        return replace(self, program=program), needed, used


def _inlining(program: Program, *arguments: Array) -> list[Array]:
    """Evaluates a program with its calls opened, so that a policy sees what they compute."""
    values = Environment(zip(program.inputs, arguments))
    with keeping_sources():
        for step, inputs, outputs, state.source in program.equations:
            apply = partial(_inlining, step.program) if isinstance(step, Call) and not step.sizes else step.bind
            values.update(zip(outputs, apply(*(values[atom] for atom in inputs))))
    return [values[atom] for atom in program.outputs]


@memoized
def _split_recomputing(program: Program, unknown: Flags, policy: Policy | None) -> Split:
    """`split_linear`, where the second program starts by computing the residuals that may not be saved."""
    split = split_linear(program, unknown)
    known, count = stage_closed(partial(_inlining, split.known), split.known.input_types), split.known_count

    def is_saved(equation: Equation) -> bool:
        types = (atom.type for atom in equation.inputs)
        return has_effects(equation.primitive) or (policy is not None and policy(equation.primitive, *types))

    are_saved = list(map(is_saved, known.equations))
    offered = [*known.inputs, *(var for equation in chosen(known.equations, are_saved) for var in equation.outputs)]
    residuals = known.outputs[count:]
    again, needed = prune(Program(offered, others(known.equations, are_saved), residuals), (True,) * len(residuals))

    def second(*inputs: Array) -> list[Array]:
        saved, tangents = cut(inputs, len(again.inputs))
        return evaluate(split.linear, [*evaluate(again, saved), *tangents])

    first = Program(known.inputs, known.equations, [*known.outputs[:count], *chosen(offered, needed)])
    types = [*again.input_types, *chosen(program.input_types, unknown)]
    return Split(drop_dead_code(first), stage_closed(second, types), split.unknown)
