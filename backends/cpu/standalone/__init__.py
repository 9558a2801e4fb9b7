"""Makes a program and its weights into a shared library that needs only the C library.

It is linked from the program, as `codegen` prints it; the entry point, with the runtime; and the weights.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fjax.backends.cpu import codegen, toolchain
from fjax.backends.cpu.compilation import CpuCompilation
from fjax.backends.cpu.standalone import data, entry, linker
from fjax.backends.cpu.standalone.entry import Interface, Variant
from fjax.backends.cpu.target import Target, portable_target
from fjax.backends.freezing import freeze
from fjax.compiler.errors import Source, UnsupportedError
from fjax.compiler.ir import Program, all_equations
from fjax.compiler.primitives.callbacks import Callback
from fjax.compiler.primitives.collectives import Collective
from fjax.compiler.primitives.matrices import SMALL_SIDE
from fjax.compiler.primitives.variance import DeviceMap
from fjax.compiler.schedule.loops import Invocation, Kernel, Plan, all_steps
from fjax.compiler.symbolic import dims
from fjax.compiler.symbolic.ranges import ranges_of
from fjax.compiler.symbolic.sizing import resize


class SharedLibrary:
    """A library that is compiled, and ready to be linked. `program` takes `weights`, and then the inputs."""

    def __init__(self, program: Program, weights: Sequence[np.ndarray], interface: Interface, target: Target) -> None:
        if sys.platform != "linux":
            raise UnsupportedError("a C library can be made only on Linux.", "Serialize the model, and save it there.")
        _refuse_collectives(program)
        ranges = ranges_of(program)
        program, weights = freeze(program, weights, target.core)
        self._symbol, self._target, self._arrays = interface.name, target, list(weights)
        self._objects: dict[str, bytes] = {}
        variants = [self._compile(program, len(weights), {})]
        self._linker = linker.find_linker(target)
        if batch := _batch_symbol(interface):
            variants.insert(0, self._compile(program, len(weights), {batch: 1}))
        baseline = portable_target("sse2") if target.is_x86 else target
        self._objects["entry.o"] = toolchain.object_code(entry.source(interface, ranges, variants, target), baseline)

    def _compile(self, general: Program, weight_count: int, fixed: Mapping[str, int]) -> Variant:
        """Adds the program's code and constants, for the calls that have the `fixed` sizes."""
        name, target = f"fjax_main{len(self._objects)}", self._target
        compilation = CpuCompilation(resize(general, fixed), (False,) * len(general.inputs), target)
        program, plan = compilation.optimized, compilation.plan
        generated = codegen.generate(plan, target, name=name)
        if generated.module.imports:
            raise _name_importer(plan, target)
        self._objects[f"{name}.o"] = toolchain.object_code(generated.module.text(), target)
        first_constant = len(self._arrays)
        self._arrays += plan.constants
        offsets = data.offsets(self._arrays)
        types = dict.fromkeys(var.type for equation in all_equations(program) for var in equation.outputs)
        return Variant(name, fixed, generated, plan.symbols, offsets[:weight_count], offsets[first_constant:-1], types)

    def link(self, path: Path) -> None:
        """Writes the library, and leaves what it was made from beside it."""
        for name, code in self._objects.items():
            path.with_name(name).write_bytes(code)
        data.write_object(path.with_name("data.o"), self._arrays, self._target)
        objects = [path.with_name(name) for name in (*self._objects, "data.o")]
        linker.link(self._linker, objects, path, self._symbol, self._target)


def _batch_symbol(interface: Interface) -> str | None:
    """The first symbol that is an input's leading axis, if it may be 1. That size gets code of its own.

    Code for any size is laid out for large ones, and one example at a time is how a deployed model is often called.
    """
    leading = [type.shape[0] for type in interface.inputs if type.shape]
    name = next((str(dim) for dim in leading if str(dim) in interface.symbols), None)
    if name is None or any(dims.at_most(dims.substitute(dim, {name: 1}), -1) for dim in interface.conditions):
        return None
    at_one = [(dims.substitute(guard.difference, {name: 1}), guard.is_zero) for guard in interface.guards]
    return None if any(isinstance(dim, int) and (dim == 0) != is_zero for dim, is_zero in at_one) else name


def _refusal(what: str, source: Source | None, advice: str) -> UnsupportedError:
    error = UnsupportedError(f"a C library cannot hold {what}.", advice)
    error.source = source or error.source
    return error


def _refuse_collectives(program: Program) -> None:
    mapped = {name for x in all_equations(program) if isinstance(x.primitive, DeviceMap) for name in x.primitive.names}
    for primitive, _, _, source in all_equations(program):
        if isinstance(primitive, Collective) and primitive.axis_name not in mapped:
            what = f"the collective {primitive.name} over {primitive.axis_name!r}"
            raise _refusal(what, source, "Export the function together with the vmap that names this axis.")


def _name_importer(plan: Plan, target: Target) -> UnsupportedError:
    """Code that calls into this process imports an address. This finds the first routine that does so by itself."""
    kernel, call = next(
        (step, step.body[0])
        for step in all_steps(plan.steps)
        if isinstance(step, Kernel) and step.body and isinstance(step.body[0], Invocation)
        if codegen.generate(replace(plan, steps=[step]), target).module.imports
    )
    source = kernel.sources[0] if kernel.sources else None
    if isinstance(call.routine, Callback):
        return _refusal("a callback or a debug print, which calls Python", source, "Take it out of the function.")
    return _refusal(
        f"{call.routine.name} of {', '.join(map(str, call.types))}, which calls LAPACK",
        source,
        "Compute it outside the function, and pass the result in. A library can hold Cholesky and LU "
        f"factorisations, solves, inverses and determinants of real matrices of up to {SMALL_SIDE} rows.",
    )
