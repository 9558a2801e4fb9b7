"""Makes a program and its weights into a shared library that needs only the C library.

Three objects are linked: the program, as `codegen` prints it; the entry point, with the runtime; and the weights.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fjax.backends.cpu import codegen, toolchain
from fjax.backends.cpu.compilation import Compilation
from fjax.backends.cpu.executable import ENTRY
from fjax.backends.cpu.standalone import data, entry, linker
from fjax.backends.cpu.standalone.entry import Callee, Interface
from fjax.backends.cpu.target import Target, portable_target
from fjax.compiler.errors import Source, UnsupportedError
from fjax.compiler.ir import Equation, Program
from fjax.compiler.passes import optimize
from fjax.compiler.primitives.callbacks import Callback
from fjax.compiler.primitives.collectives import Collective
from fjax.compiler.primitives.matrices import SMALL_SIDE
from fjax.compiler.schedule.loops import Invocation, Kernel, all_steps

__all__ = ["Interface", "Library"]


class Library:
    """A library that is compiled, and ready to be linked. `program` takes `weights`, and then the inputs."""

    def __init__(self, program: Program, weights: Sequence[np.ndarray], interface: Interface, target: Target) -> None:
        if sys.platform != "linux":
            raise UnsupportedError("a C library can be made only on Linux.", "Serialize the model, and save it there.")
        _refuse_collectives(program)
        compilation = Compilation(optimize(program), (False,) * len(program.inputs), target)
        _refuse_imports(compilation)
        self._linkers, self._symbol, self._target = linker.find_linkers(target), interface.name, target
        plan, generated = compilation.plan, compilation.generated
        self._arrays = [*weights, *plan.constants]
        offsets = data.offsets(self._arrays)
        types = dict.fromkeys(var.type for equation in _equations(compilation.program) for var in equation.outputs)
        callee = Callee(ENTRY, generated, plan.symbols, offsets[: len(weights)], offsets[len(weights) : -1], types)
        self._objects = {
            "program.o": toolchain.object_code(generated.module.text(), target),
            "entry.o": toolchain.object_code(
                entry.source(interface, callee, target), portable_target("sse2") if target.is_x86 else target
            ),
        }

    def link(self, path: Path) -> None:
        """Writes the library, and leaves what it was made from beside it."""
        for name, code in self._objects.items():
            path.with_name(name).write_bytes(code)
        data.write_object(path.with_name("data.o"), self._arrays, self._target)
        objects = [path.with_name(name) for name in (*self._objects, "data.o")]
        linker.link(self._linkers, objects, path, self._symbol, self._target)


def _equations(program: Program) -> Iterator[Equation]:
    for equation in program.equations:
        yield equation
        for _, inner in equation.primitive.programs():
            yield from _equations(inner)


def _refusal(what: str, source: Source | None, advice: str) -> UnsupportedError:
    error = UnsupportedError(f"a C library cannot hold {what}.", advice)
    error.source = source or error.source
    return error


def _refuse_collectives(program: Program) -> None:
    for primitive, _, _, source in _equations(program):
        if isinstance(primitive, Collective):
            what = f"the collective {primitive.name} over {primitive.axis_name!r}"
            raise _refusal(what, source, "Export the function together with the vmap that names this axis.")


def _refuse_imports(compilation: Compilation) -> None:
    """Code that calls into this process imports an address. The first routine that does so by itself is named."""
    if not compilation.generated.module.imports:
        return
    for step in all_steps(compilation.plan.steps):
        if not isinstance(step, Kernel) or not isinstance(call := step.body[0], Invocation):
            continue
        if codegen.generate(replace(compilation.plan, steps=[step]), compilation.target).module.imports:
            source = step.sources[0] if step.sources else None
            if isinstance(call.routine, Callback):
                raise _refusal(
                    "a callback or a debug print, which calls Python", source, "Take it out of the function."
                )
            raise _refusal(
                f"{call.routine.name} of {', '.join(map(str, call.types))}, which calls LAPACK",
                source,
                "Compute it outside the function, and pass the result in. A library can hold Cholesky and LU "
                f"factorisations, solves, inverses and determinants of real matrices of up to {SMALL_SIDE} rows.",
            )
    raise AssertionError("only routines import addresses")
