"""Runs programs with a clock around each kernel, while the profiler records. They are compiled again for that."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fjax.backends.cpu import stopwatch
from fjax.backends.cpu.compilation import Compilation
from fjax.backends.cpu.executable import Linked
from fjax.backends.cpu.target import Target
from fjax.backends.cuda import compilation as cuda
from fjax.backends.cuda.launches import Branch, Call, Command, Launch, Loop
from fjax.compiler import timing
from fjax.compiler.array import Array
from fjax.compiler.errors import Source
from fjax.compiler.ir import Program
from fjax.compiler.passes import optimize
from fjax.compiler.primitive import Flags
from fjax.compiler.schedule.work import Work, work
from fjax.compiler.sizing import Sizes

if TYPE_CHECKING:
    from fjax.backends.cuda.runtime import Gpu, Memory
    from fjax.backends.executable import Executable

_MOST_EVENTS = 200_000  # About 30 MB of trace. The totals go on counting.


@dataclass(eq=False)
class Timed:
    """One kernel, and all of its runs."""

    work: Work
    sources: tuple[Source, ...]
    is_on_cpu: bool
    runs: int = 0
    nanoseconds: int = 0


class Event(NamedTuple):
    what: Timed | str
    category: str
    start: int  # On the clock of `perf_counter_ns`.
    end: int
    thread: int


class Recording:
    def __init__(self) -> None:
        self.kernels: list[Timed] = []
        self.events: list[Event] = []
        self.stages: dict[str, int] = {}  # Nanoseconds.
        self._runners: dict[Hashable, Callable[[Any], Any]] = {}
        self._lock = threading.RLock()  # A program has one log, so calls take turns.
        self._compiling: set[int] = set()  # Threads whose stages are only the profiler's own doing.

    def note(self, what: Timed | str, category: str, start: int, end: int) -> None:
        if len(self.events) < _MOST_EVENTS:
            self.events.append(Event(what, category, start, end, threading.get_native_id()))

    def note_stage(self, stage: str, start: int, end: int) -> None:
        if threading.get_ident() not in self._compiling:
            self.stages[stage] = self.stages.get(stage, 0) + end - start
            self.note(stage, "compile", start, end)

    def run(self, executable: Executable, where: Target | Gpu, arguments: Sequence[Any]) -> Any:
        """As `Native.call` does for a target, or `Loaded.run` for a GPU."""
        with self._lock:
            if (key := (executable.program, executable.flags, where, executable.sizes)) not in self._runners:
                start, thread = perf_counter_ns(), threading.get_ident()
                self._compiling.add(thread)
                try:
                    is_cpu = isinstance(where, Target)
                    self._runners[key] = (self._for_cpu if is_cpu else self._for_gpu)(*key)  # type: ignore[arg-type]
                finally:
                    self._compiling.discard(thread)
                self.note("compiling again, with clocks", "profiler", start, perf_counter_ns())
            return self._runners[key](arguments)

    def _for_cpu(
        self, program: Program, donated: Flags, target: Target, sizes: Sizes
    ) -> Callable[[Sequence[Array]], list[Array]]:
        compilation = Compilation(optimize(program), donated, target, is_timed=True)
        linked = Linked(compilation.image(), program, donated, [stopwatch.LOG])
        given: dict[str, Any] = dict(sizes)
        kernels = [Timed(work(each, given), each.sources, True) for each in stopwatch.kernels_of(compilation.plan)]
        self.kernels += kernels
        words = ctypes.c_int64 * 3 * (1 + len(kernels) + stopwatch.MOST_RUNS)
        log, native = np.asarray(words.from_address(linked.library.address(stopwatch.LOG))), linked.load(sizes)
        totals, runs = log[1 : 1 + len(kernels)], log[1 + len(kernels) :]

        def call(arguments: Sequence[Array]) -> list[Array]:
            try:
                return native.call(arguments)
            finally:
                for kernel, (count, nanoseconds, _) in zip(kernels, totals.tolist()):
                    kernel.runs, kernel.nanoseconds = kernel.runs + count, kernel.nanoseconds + nanoseconds
                shift = perf_counter_ns() - stopwatch.now()
                for number, start, end in runs[: min(log[0, 0], _MOST_EVENTS - len(self.events))].tolist():
                    self.note(kernels[number], "kernel", start + shift, end + shift)
                log[: 1 + len(kernels)] = 0

        return call

    def _for_gpu(
        self, program: Program, donated: Flags, gpu: Gpu, sizes: Sizes
    ) -> Callable[[Sequence[Memory]], list[Memory]]:
        """The host waits before and after each command, so a time includes the latency of one launch."""
        compilation, started = cuda.Compilation(program, donated), [0]

        def start(gpu: Gpu, _: Sequence[int]) -> None:
            gpu.synchronize()
            started[0] = perf_counter_ns()

        def stopper(command: Launch | Call) -> Call:
            name = command.kernel if isinstance(command, Launch) else command.name
            done = Work(name, 0, 0) if command.origin is None else work(command.origin, given)
            self.kernels.append(kernel := Timed(done, command.sources, False))

            def stop(gpu: Gpu, _: Sequence[int]) -> None:
                gpu.synchronize()
                kernel.runs, kernel.nanoseconds = kernel.runs + 1, kernel.nanoseconds + perf_counter_ns() - started[0]
                self.note(kernel, "kernel", started[0], perf_counter_ns())

            return Call("the profiler", stop, (), command.sources)

        def timed(commands: Sequence[Command]) -> Iterator[Command]:
            for command in commands:
                if isinstance(command, Loop):
                    yield replace(command, condition=[*timed(command.condition)], body=[*timed(command.body)])
                elif isinstance(command, Branch):
                    yield replace(command, branches=[[*timed(branch)] for branch in command.branches])
                else:
                    yield from (Call("the profiler", start, (), ()), command, stopper(command))

        given: dict[str, Any] = dict(sizes)
        plan = compilation.launch_plan(given)
        return compilation.load(gpu, given, replace(plan, commands=[*timed(plan.commands)])).run

    def start(self) -> None:
        timing.listeners.append(self.note_stage)

    def stop(self) -> None:
        timing.listeners.remove(self.note_stage)
        self._runners.clear()
