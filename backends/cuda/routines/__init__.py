"""The primitives that stand apart from fusion. A routine's `family` names the module with its `plan`."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fjax.backends.cuda.launches import Command, HostCall, Launch, Pointer
from fjax.backends.cuda.runtime import Gpu
from fjax.backends.cuda.unit import Unit, memory_type
from fjax.compiler.dtypes import DType
from fjax.compiler.errors import Source
from fjax.compiler.ir import ArrayType
from fjax.compiler.schedule.arena import aligned
from fjax.compiler.schedule.gpu.target import GpuTarget
from fjax.compiler.schedule.loops import View
from fjax.compiler.symbolic.dims import static


@dataclass
class Site:
    """Where a routine is planned. Operands and results never overlap, and are row-major unless there are `views`."""

    routine: Any
    types: Sequence[ArrayType]  # Of the operands, with every size known.
    operands: Sequence[Pointer]
    results: Sequence[Pointer]
    sources: tuple[Source, ...]
    unit: Unit
    arena_bytes: int  # Where the next temporary starts.
    target: GpuTarget = field(default_factory=GpuTarget)
    views: Sequence[View] = ()
    is_symbolic: bool = False  # Whether the program will be planned for other sizes too.
    condition: Pointer | None = None  # Some int32s. If all are 0, a library has done the work, and kernels may return.
    commands: list[Command] = field(default_factory=list)

    def temporary(self, dtype: DType, count: int) -> Pointer:
        """Memory that holds anything at first, and lasts until the routine's last command."""
        pointer = Pointer(None, self.arena_bytes, dtype, count)
        self.arena_bytes += static([aligned(pointer.bytes)])[0]
        return pointer

    def launch(
        self, header: str, statement: str, blocks: int, threads: int, shared_bytes: int = 0, **arguments: Pointer | int
    ) -> None:
        """Runs a C++ statement, such as a call of a template in `device/<header>.cuh`, on every thread of a grid.

        The statement sees `arguments` by name. Sizes are best passed as such, so that one kernel serves them all.
        """
        parameters = [
            f"{memory_type(x.dtype)}* {name}" if isinstance(x, Pointer) else f"i64 {name}"
            for name, x in arguments.items()
        ]
        self.unit.include(header)
        kernel = self.unit.kernel(self.routine.name, parameters, statement.splitlines(), threads, self.sources)
        if blocks:
            launch = Launch(kernel, blocks, threads, shared_bytes, tuple(arguments.values()), 64, self.sources)
            self.commands.append(launch)

    def call(
        self, name: str, run: Callable[[Gpu, Sequence[int]], None], *pointers: Pointer, is_outgoing: bool = False
    ) -> None:
        """Has the host call `run(gpu, addresses)`, with that GPU and its stream current."""
        self.commands.append(HostCall(name, run, pointers, self.sources, is_outgoing=is_outgoing))


def plan_routine(site: Site) -> None:
    importlib.import_module(f"{__name__}.{site.routine.family}").plan(site)
