"""Takes a program through every stage to machine code, and calls it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fjax.backends.cpu import codegen, runtime, toolchain
from fjax.backends.cpu.target import Target, runnable_targets
from fjax.compiler import dims
from fjax.compiler.array import Array, Concrete
from fjax.compiler.errors import ArgumentError
from fjax.compiler.ir import ArrayType, Program
from fjax.compiler.primitive import Flags
from fjax.compiler.schedule.cpu.machine import Cpu
from fjax.compiler.schedule.loops import Kernel, Plan
from fjax.compiler.schedule.plan import schedule
from fjax.compiler.tracing import concrete

_GIL_KEEPING_CYCLES = 20_000  # Letting go of the GIL is cheap, but getting it back from a busy thread takes 5 ms.


class Compilation:
    """The stages of an optimised program, each made when it is first asked for."""

    def __init__(self, program: Program, donated: Flags, target: Target) -> None:
        self.program, self.donated, self.target = program, donated, target

    @cached_property
    def plan(self) -> Plan:
        return schedule(self.program, self.donated, Cpu(self.target.core))

    @cached_property
    def generated(self) -> codegen.Generated:
        return codegen.generate(self.plan, self.target)

    @cached_property
    def library(self) -> toolchain.Library:
        module = self.generated.module
        code = toolchain.object_code(module.text(), self.target)
        return toolchain.Library(code, [codegen.ENTRY], runtime.symbols() | module.imports, module.keepalive)

    def load(self, output_types: Sequence[ArrayType], sizes: Mapping[str, int] | None = None) -> Native:
        """The program as a function, given the values of its symbolic dimensions.

        `output_types` are those from before the optimiser, which does not keep weakness.
        """
        if self.target.name not in runnable_targets():
            raise ArgumentError(
                f"this processor cannot run code for the target {self.target.name!r}.",
                f"Unset FJAX_CPU_TARGET, or choose from {', '.join(runnable_targets())}.",
            )
        plan, given = self.plan, sizes or {}
        sized = lambda type: type.with_shape(dims.evaluate(dim, given) for dim in type.shape)
        constants = [Concrete(value, ArrayType(value.shape, value.dtype)) for value in plan.constants]
        is_brief = all(isinstance(step, Kernel) for step in plan.steps) and not plan.symbols
        signature = runtime.Signature(
            inputs=(*map(sized, self.program.input_types), *(constant.type for constant in constants)),
            outputs=tuple(map(sized, output_types)),
            reuses=plan.reuses,
            donated=(*self.donated, *[False] * len(constants)),
            arena_bytes=dims.evaluate(self.generated.arena_bytes, given),
            scratch_bytes=dims.evaluate(self.generated.scratch_bytes, given),
            sizes=tuple(given[name] for name in plan.symbols),
            release_gil=not is_brief or sum(getattr(step, "cycles", 0) for step in plan.steps) > _GIL_KEEPING_CYCLES,
        )
        entry = runtime.make_entry(self.library, self.library.address(codegen.ENTRY), signature)
        return Native(entry, signature, constants)


class Native:
    """An `Executable` in machine code. It keeps none of the compiler's data alive."""

    def __init__(self, entry: runtime.Entry, signature: runtime.Signature, constants: Sequence[Concrete]) -> None:
        self._signature = signature
        self.try_call: Callable[..., Any] = (lambda *arguments: entry(*arguments, *constants)) if constants else entry

    def call(self, arguments: Sequence[Array]) -> list[Array]:
        results = self.try_call(*arguments)
        if results is None:
            results = self.try_call(*map(_as_compiled, arguments, self._signature.inputs))
            assert results is not None
            for argument, is_donated in zip(arguments, self._signature.donated):
                if is_donated:
                    concrete(argument).data = None
        return results  # type: ignore[no-any-return]


def _as_compiled(argument: Array, type: ArrayType) -> Concrete:
    array = concrete(argument)
    assert array.type.matches(type), (array.type, type)
    array.data = np.require(
        array.known_value(), requirements=["C", "A"]
    )  # The array keeps the copy, for the next call.
    return array if array.type is type else Concrete(array.data, type)
