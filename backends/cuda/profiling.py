"""Loads a program with an event between each two commands, for the profiler. The GPU notes when it reaches each."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter_ns
from typing import Any

from fjax.backends.backend import Executable
from fjax.backends.cuda.compilation import CudaCompilation
from fjax.backends.cuda.executor import Loaded, run_together
from fjax.backends.cuda.launches import Branch, Capturable, Command, HostCall, HostLoop, Launch, LaunchPlan
from fjax.backends.cuda.peaks import peaks
from fjax.backends.cuda.runtime import Gpu, Memory
from fjax.backends.profiling import KernelTime, ProfileSession
from fjax.compiler import dtypes
from fjax.compiler.dtypes import DType
from fjax.compiler.schedule.gpu.target import GpuTarget, Path
from fjax.compiler.schedule.loops import Contraction, Invocation, Kernel, MatrixProduct, SideBySide, TensorProduct
from fjax.compiler.schedule.work import Work, work

# A short kernel ends before the host has queued the next event, which would time the host. So the GPU is kept busy
# while the host queues a batch, for about this long for each command.
_HEAD_START_CYCLES = 60_000
_BATCH = 128  # Commands and their events must fit in the driver's queue.
_MOST_UNREAD = 4096  # Events. The host waits once for so many.
_DELAY = """extern "C" __global__ void __launch_bounds__(32) profiler_delay(long long cycles) {
#ifdef __CUDACC__
  for (const long long start = clock64(); clock64() - start < cycles;) {}
#endif
}
"""

_Timed = Launch | HostCall


class _Clock:
    """Calls are serialised by the profiler, but a callback may run the same program again.

    Of several GPUs that run it side by side, one is timed.
    """

    def __init__(self, session: ProfileSession, gpu: Gpu) -> None:
        self._session, self._gpu = session, gpu
        self._marks: list[tuple[Any, KernelTime | None]] = []  # Each event, and the kernel that it follows.
        self._unused: list[Any] = []

    def mark(self, ended: KernelTime | None, gpu: Gpu, _: Sequence[int]) -> None:
        if gpu is not self._gpu:
            return
        event = self._unused.pop() if self._unused else gpu.cuda.Event()
        event.record(gpu.cuda.Stream.null)
        self._marks.append((event, ended))

    def begin(self, delay: Loaded, gpu: Gpu, _: Sequence[int]) -> None:
        if gpu is not self._gpu:
            return
        if len(self._marks) > _MOST_UNREAD:
            self.read()
        delay.run([])
        self.mark(None, gpu, ())

    def read(self) -> None:
        """Waits for the events. A last one, which the host has just seen, places them on its clock."""
        if not self._marks:
            return
        gpu = self._gpu
        with gpu.current():
            self.mark(None, gpu, ())
            gpu.synchronize()
            now, marks, last = perf_counter_ns(), self._marks, self._marks[-1][0]
            between = lambda first, second: round(1e6 * gpu.cuda.get_elapsed_time(first, second))
            for (before, _), (event, kernel) in itertools.pairwise(marks):
                if kernel is not None:
                    taken, end = between(before, event), now - between(event, last)
                    kernel.runs, kernel.nanoseconds = kernel.runs + 1, kernel.nanoseconds + taken
                    self._session.note(kernel, "kernel", end - taken, end)
        self._marks, self._unused = [], self._unused + [event for event, _ in marks]


def _multiplied(kernel: Kernel) -> DType | None:
    """If the kernel multiplies matrices, the dtype of their elements."""
    match kernel.body[0]:
        case TensorProduct() | Contraction() as tile:
            return tile.left.value.dtype
        case MatrixProduct() as call:
            return call.left.dtype
        case Invocation() as call if call.routine.multiply_adds(call.types) != 0:
            return call.types[0].dtype
        case SideBySide() as group:
            return next((dtype for dtype in map(_multiplied, group.parts) if dtype is not None), None)
    return None


class _Instrumenter:
    def __init__(self, session: ProfileSession, gpu: Gpu, sizes: Mapping[str, int]) -> None:
        self.session, self.gpu, self.sizes, self.clock = session, gpu, sizes, _Clock(session, gpu)
        self.rows: dict[Hashable, KernelTime] = {}

    def block(self, commands: Sequence[Command]) -> list[Command]:
        """Events cannot lie in a conditional node, so the host controls every loop and branch."""
        result: list[Command] = []
        for is_work, group in itertools.groupby(commands, lambda command: isinstance(command, _Timed)):
            for command in self._timed([x for x in group if isinstance(x, _Timed)]) if is_work else group:
                if isinstance(command, HostLoop):
                    command = replace(command, condition=self.block(command.condition), body=self.block(command.body))
                elif isinstance(command, Branch):
                    command = replace(command, branches=list(map(self.block, command.branches)))
                result.append(command)
        return result

    def _timed(self, commands: Sequence[_Timed]) -> Iterator[Command]:
        """The commands of one routine are timed together."""
        units = [list(unit) for _, unit in itertools.groupby(commands, lambda x: id(x.origin or x))]
        may_wait = lambda x: isinstance(x, HostCall) and not isinstance(x.run, Capturable)
        batch: list[list[_Timed]] = []
        for number, unit in enumerate(units, 1):
            batch.append(unit)
            if number == len(units) or sum(map(len, batch)) >= _BATCH or any(map(may_wait, unit)):
                delay = Launch("profiler_delay", 1, 32, 0, (_HEAD_START_CYCLES * sum(map(len, batch)),), 64, ())
                loaded = Loaded(LaunchPlan(_DELAY, [delay], 0), self.gpu, (), (), ())
                yield HostCall("the profiler", partial(self.clock.begin, loaded), (), ())
                for each in batch:
                    yield from (*each, HostCall("the profiler", partial(self.clock.mark, self._row(each)), (), ()))
                batch = []

    def _row(self, unit: Sequence[_Timed]) -> KernelTime:
        """Kernels that do the same work for the same lines, as in a loop's unrolled turns, share one."""
        first, has_tensor_cores = unit[0], any(command.has_tensor_cores for command in unit)
        name, kernel = first.kernel if isinstance(first, Launch) else first.name, first.origin
        done = work(kernel, self.sizes) if kernel else Work(name, 0, 0)
        done = done._replace(flops=done.flops or 2 * sum(command.multiply_adds for command in unit))
        is_wide = kernel and any(buffer.dtype == dtypes.FLOAT64 for buffer in kernel.buffers)
        multiplied = _multiplied(kernel) if kernel else None
        operand = multiplied if multiplied is not None else dtypes.FLOAT64 if is_wide else dtypes.FLOAT32
        if (key := (done, first.sources, operand, has_tensor_cores)) not in self.rows:
            is_plain = multiplied is not None and multiplied == dtypes.FLOAT32 and not has_tensor_cores
            could_be_faster = is_plain and self.gpu.target.allows(Path.TENSOR_CORES)
            limits = peaks(self.gpu, operand, has_tensor_cores)
            self.rows[key] = KernelTime(done, first.sources, "gpu", peaks=limits, is_float32_product=could_be_faster)
            self.session.kernels.append(self.rows[key])
        return self.rows[key]


def instrument(
    session: ProfileSession, executable: Executable, gpus: Sequence[Gpu], target: GpuTarget
) -> Callable[[Sequence[Sequence[Memory]]], list[list[Memory]]]:
    """The host waits once, at the end of each call. With the executable's own target, it overwrites the same inputs."""
    compilation = CudaCompilation(executable.program, executable.flags, target)
    sizes: dict[str, Any] = dict(executable.sizes)
    plan, instrumenter = compilation.launch_plan(sizes), _Instrumenter(session, gpus[0], sizes)
    plan = replace(plan, commands=instrumenter.block(plan.commands), has_graphs=False)
    loaded = [compilation.load(gpu, sizes, plan) for gpu in gpus]

    def run(inputs: Sequence[Sequence[Memory]]) -> list[list[Memory]]:
        outputs = run_together(loaded, inputs) if len(gpus) > 1 else [loaded[0].run(*inputs)]
        instrumenter.clock.read()
        return outputs

    return run
