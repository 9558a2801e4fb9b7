"""What the front end asks of a back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from fjax.backends import reference
from fjax.compiler.array import Array, Concrete
from fjax.compiler.errors import ArgumentError
from fjax.compiler.ir import Program, memoized
from fjax.compiler.primitive import Flags
from fjax.compiler.tracing import concrete

BACKENDS = ("cpu", "reference")
STAGES = ("ir", "optimized", "loops", "llvm", "asm")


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


@memoized
def compile_program(program: Program, donated: Flags, backend: str = "cpu") -> Executable:
    if backend not in BACKENDS:
        raise ArgumentError(f"there is no back end called {backend!r}.", f"Choose from {', '.join(BACKENDS)}.")
    return _Interpreted(program, donated)


def as_text(program: Program, donated: Flags, stage: str) -> str:
    if stage not in STAGES:
        raise ArgumentError(f"the compiler has no stage called {stage!r}.", f"Choose from {', '.join(STAGES)}.")
    return repr(program)
