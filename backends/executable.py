"""What the front end asks of a back end."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

from fjax.backends import reference
from fjax.backends.cpu import toolchain
from fjax.backends.cpu.executable import Compilation
from fjax.backends.cpu.target import Target, default_target
from fjax.compiler.array import Array, Concrete
from fjax.compiler.errors import ArgumentError
from fjax.compiler.ir import ArrayType, Program, memoized
from fjax.compiler.passes import optimize
from fjax.compiler.primitive import Flags
from fjax.compiler.schedule.printer import print_plan
from fjax.compiler.tracing import concrete

BACKENDS = ("cpu", "reference")
STAGES = ("ir", "optimized", "loops", "llvm", "asm")
_REMEMBERED_PROGRAMS = 256


class Executable(Protocol):
    def try_call(self, *arguments: object) -> list[Array] | None:
        """The results, or None, with nothing changed, unless the arguments are exactly as the program takes them.

        That is: concrete, of the very types that it was compiled for, and laid out as it reads them.
        """

    def call(self, arguments: Sequence[Array]) -> list[Array]:
        """The results, for any arrays whose types match the program's. Donated arguments are deleted."""


class _Interpreted:
    def __init__(self, program: Program, donated: Flags) -> None:
        self.program, self.donated = program, donated

    def try_call(self, *arguments: object) -> None:
        return None

    def call(self, arguments: Sequence[Array]) -> list[Array]:
        results = reference.run(self.program, [concrete(x).known_value() for x in arguments])
        for argument, is_donated in zip(arguments, self.donated):
            if is_donated:
                concrete(argument).data = None
        return list(map(Concrete, results, self.program.output_types))


def compile_program(program: Program, donated: Flags, backend: str = "cpu") -> Executable:
    if backend not in BACKENDS:
        raise ArgumentError(f"there is no back end called {backend!r}.", f"Choose from {', '.join(BACKENDS)}.")
    return _Interpreted(program, donated) if backend == "reference" else _compile(program, donated, default_target())


@memoized
def _compile(program: Program, donated: Flags, target: Target) -> Executable:
    # Compiling makes many objects and little garbage, so collections would scan the whole heap for nothing.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return _load(optimize(program), program.output_types, donated, target)
    finally:
        if was_enabled:
            gc.enable()


@lru_cache(maxsize=_REMEMBERED_PROGRAMS)
def _load(optimized: Program, output_types: tuple[ArrayType, ...], donated: Flags, target: Target) -> Executable:
    """Keyed by structure, so a loop that is traced afresh on every call, outside `jit`, compiles once."""
    return Compilation(optimized, donated, target).load(output_types)


def as_text(program: Program, donated: Flags, stage: str) -> str:
    if stage not in STAGES:
        raise ArgumentError(f"the compiler has no stage called {stage!r}.", f"Choose from {', '.join(STAGES)}.")
    if stage in ("ir", "optimized"):
        return repr(program if stage == "ir" else optimize(program))
    compilation = Compilation(optimize(program), donated, default_target())
    if stage == "loops":
        return print_plan(compilation.plan)
    text = compilation.generated.module.text()
    return text if stage == "llvm" else toolchain.assembly(text, compilation.target)
