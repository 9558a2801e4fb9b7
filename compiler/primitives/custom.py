"""Functions that bring their own derivative."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from typing import NamedTuple

import numpy as np

from fjax.compiler.array import Array
from fjax.compiler.dims import Dim
from fjax.compiler.errors import DifferentiationError
from fjax.compiler.ir import ArrayType, Program
from fjax.compiler.lists import chosen, cut, present, spread
from fjax.compiler.primitive import Flags, Interpreter, Primitive, Recorder, Tangents, Unknown, primitive
from fjax.compiler.primitives.calls import Call, nonzero
from fjax.compiler.tracing import FlatFunction, Tracer, evaluate, stage, state
from fjax.compiler.transforms.batch import batch_program, force_mapped, vmap

Rule = Callable[[Sequence[Array], Tangents], tuple[Sequence[Array], Tangents]]


def _rule_on_arrays(rule: Rule, given: Flags, found: list[bool]) -> FlatFunction:
    """From (primals, given tangents) to (results, nonzero tangents). It notes in `found` which those are."""

    def flat(*inputs: Array) -> list[Array]:
        results, tangents = rule(inputs[: len(given)], spread(inputs[len(given) :], given))
        found[:] = present(tangents)
        return [*results, *nonzero(tangents)]

    return flat


class CustomFunction(NamedTuple):
    """A call that is still Python, so that outside `jit` both the function and its rule see concrete values."""

    function: FlatFunction
    rule: Rule

    def __call__(self, *operands: Array) -> list[Array]:
        return state.trace.process_custom(self, operands)

    def stage(self, types: Sequence[ArrayType]) -> tuple[CustomJvp, list[Array]]:
        """The call as a primitive, and what the function closed over. The rule, which usually calls it, waits."""
        program, captured = stage(self.function, types, "a custom_jvp function")
        count = len(captured)

        def rule(primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
            if any(present(tangents[:count])):
                raise DifferentiationError(
                    "a custom_jvp function closes over a value that is being differentiated, unseen by its rule.",
                    "Pass that value to the function as an argument.",
                )
            if not any(isinstance(value, Tracer) for value in captured):
                return self.rule(primals[count:], tangents[count:])
            # The tracers that the rule closes over may have outlived their trace. The first operands replace them.
            found: list[bool] = []
            flat, inputs = _rule_on_arrays(self.rule, present(tangents[count:]), found), [*primals, *nonzero(tangents)]
            staged = stage(lambda *x: flat(*x[count:]), [x.type for x in inputs], "a custom_jvp rule", aliases=captured)
            results, result_tangents = cut(evaluate(staged.program, [*staged.captured, *inputs]), len(found))
            return results, spread(result_tangents, found)

        return CustomJvp(program, rule), captured


@primitive
class CustomJvp(Primitive):
    """A call whose derivative is `rule`. Batching wraps the rule, and the optimiser drops it."""

    program: Program = field(repr=False)
    # Equal programs compute equal values, and share an executable. Derivatives are memoised by identity instead.
    rule: Rule = field(repr=False, compare=False)

    def programs(self) -> Iterator[tuple[str, Program]]:
        yield "program", self.program

    def result_types(self, types: Sequence[ArrayType]) -> Sequence[ArrayType]:
        return Call(self.program).result_types(types)

    def interpret(self, run: Interpreter, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        return run(self.program, operands)

    def expand(self, *operands: Array) -> Sequence[Array]:
        return evaluate(self.program, operands)

    def push_forward(self, primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
        return self.rule(primals, tangents)

    def separate(self, operands: Sequence[Array], unknown: Flags, record: Recorder) -> list[Array]:
        return Call(self.program).separate(operands, unknown, record)  # Applied to a tangent, it is just a function.

    def pull_back(self, cotangents: Tangents, operands: Sequence[Array | Unknown]) -> Tangents:
        return Call(self.program).pull_back(cotangents, operands)

    def vectorize(self, operands: Sequence[Array], mapped: Flags, size: Dim) -> tuple[Sequence[Array], Flags]:
        everywhere = (True,) * len(self.program.outputs)  # The rule may depend on more operands than the function.

        def rule(primals: Sequence[Array], tangents: Tangents) -> tuple[Sequence[Array], Tangents]:
            found: list[bool] = []
            flat, flags = _rule_on_arrays(self.rule, present(tangents), found), chosen(mapped, present(tangents))
            values, are_mapped = vmap(flat, [*primals, *nonzero(tangents)], (*mapped, *flags), size)
            results, result_tangents = cut(force_mapped(values, are_mapped, [True] * len(values), size), len(found))
            return results, spread(result_tangents, found)

        return CustomJvp(batch_program(self.program, mapped, size, everywhere)[0], rule).bind(*operands), everywhere
