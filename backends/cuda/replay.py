"""Runs a launch plan on a GPU."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fjax.backends.cuda import launches
from fjax.backends.cuda.launches import Branch, Call, Command, Launch, LaunchPlan, Loop, Pointer
from fjax.backends.cuda.libraries import explain, launches_block
from fjax.backends.cuda.runtime import STREAM, Gpu, Memory
from fjax.compiler.config import settings

_ARENA, _NOTHING = -2, -1  # Where these two stand, after the addresses of a call's arguments.
_CACHED_ADDRESSES = 16  # For each run of launches.


class _Frame(NamedTuple):
    """One call's addresses. Every command's arguments are a slice of `words`."""

    words: np.ndarray
    table: int  # The address of each word's address, which is how the driver takes a kernel's parameters.


_Step = Callable[[_Frame], None]


class Loaded:
    """A plan with its module and constants on a GPU. Any thread may run it, also from inside one of its callbacks.

    A `Call` whose `run` has a method `prepare(gpu)` gets that called here, so that it fails before anything has run.
    """

    def __init__(
        self,
        launch_plan: LaunchPlan,
        gpu: Gpu,
        constants: Sequence[np.ndarray],
        output_bytes: Sequence[int],
        reuses: Sequence[int | None],
    ) -> None:
        launches.verify(launch_plan, gpu.limits)
        self.gpu, self._reuses = gpu, tuple(reuses)
        self._sizes = [launch_plan.arena_bytes]
        self._sizes += [size for size, reused in zip(output_bytes, reuses, strict=True) if reused is None]
        with gpu.current():
            planner = _Planner(gpu, launch_plan)
            self._steps = planner.steps(launch_plan.commands)
            self._constants = [gpu.upload(constant) for constant in constants]
        self._module = planner.module
        self._constant_addresses = [memory.ptr for memory in self._constants]
        self._bases, self._offsets = np.array(planner.bases, np.intp), np.array(planner.offsets, np.int64)
        self._positions = 8 * np.arange(len(planner.bases), dtype=np.int64)

    def run(self, inputs: Sequence[Memory]) -> list[Memory]:
        """Queues the program. All memory is taken first, so running out of it leaves donated inputs as they were."""
        with self.gpu.current():
            fresh = iter(self.gpu.allocate_all(self._sizes))
            arena = next(fresh)
            outputs = [next(fresh) if reused is None else inputs[reused] for reused in self._reuses]
            addresses = [x.ptr for x in inputs] + self._constant_addresses + [x.ptr for x in outputs] + [arena.ptr, 0]
            words = np.array(addresses, np.int64)[self._bases] + self._offsets
            table = self._positions + words.ctypes.data
            _run(self._steps, _Frame(words, table.ctypes.data))
        return outputs


class _Planner:
    """Turns commands into steps, and lists the words that they read. Each is a call's address plus an offset."""

    def __init__(self, gpu: Gpu, plan: LaunchPlan) -> None:
        self.gpu, self.blocking = gpu, launches_block()
        names = {command.kernel for command in launches.all_commands(plan.commands) if isinstance(command, Launch)}
        self.module = gpu.load(plan.source) if names else None
        self.kernels = {name: self.module.kernel(name) for name in names} if self.module else {}
        self.bases: list[int] = []
        self.offsets: list[int] = []

    def words(self, arguments: Sequence[Pointer | int]) -> slice:
        for x in arguments:
            if isinstance(x, Pointer):
                self.bases.append(_ARENA if x.argument is None else x.argument)
                self.offsets.append(x.offset)
            else:
                self.bases.append(_NOTHING)
                self.offsets.append(x)
        return slice(len(self.bases) - len(arguments), len(self.bases))

    def steps(self, commands: Sequence[Command]) -> list[_Step]:
        steps: list[_Step] = []
        for _, group in itertools.groupby(commands, type):
            alike = list(group)
            if run := [command for command in alike if isinstance(command, Launch)]:
                words = [self.words(launch.arguments) for launch in run]
                steps.append(_Launches(self.gpu, run, self.kernels, words, self.blocking))
            steps += [self.step(command) for command in alike if not isinstance(command, Launch)]
        return steps

    def step(self, command: Call | Loop | Branch) -> _Step:
        if isinstance(command, Call):
            if prepare := getattr(command.run, "prepare", None):
                try:
                    prepare(self.gpu)
                except (RuntimeError, MemoryError) as error:
                    _fail(error, self.gpu, command)
            return partial(_call, self.gpu, command, self.words(command.pointers), self.blocking)
        if isinstance(command, Branch):
            return partial(_branch, self.reader(command.index, np.int32), [self.steps(x) for x in command.branches])
        if command.count is not None:
            return partial(_repeat, command.count, self.steps(command.body))
        condition = self.steps(command.condition)
        return partial(_loop, condition, self.reader(command.predicate, np.uint8), self.steps(command.body))

    def reader(self, pointer: Pointer, dtype: type) -> Callable[[_Frame], int]:
        gpu, word = self.gpu, self.words([pointer]).start
        return lambda frame: int(gpu.read(int(frame.words[word]), (), np.dtype(dtype)))


def _run(steps: Sequence[_Step], frame: _Frame) -> None:
    for step in steps:
        step(frame)


def _repeat(count: int, body: Sequence[_Step], frame: _Frame) -> None:
    for _ in range(count):
        _run(body, frame)


def _loop(condition: Sequence[_Step], holds: Callable[[_Frame], int], body: Sequence[_Step], frame: _Frame) -> None:
    _run(condition, frame)
    while holds(frame):
        _run(body, frame)
        _run(condition, frame)


def _branch(index: Callable[[_Frame], int], branches: Sequence[Sequence[_Step]], frame: _Frame) -> None:
    _run(branches[min(max(index(frame), 0), len(branches) - 1)], frame)


def _call(gpu: Gpu, call: Call, words: slice, blocking: bool, frame: _Frame) -> None:
    try:
        call.run(gpu, frame.words[words].tolist())
        if blocking:
            gpu.cuda.runtime.streamSynchronize(STREAM)
    except (RuntimeError, MemoryError) as error:
        _fail(error, gpu, call)


def _fail(error: Exception, gpu: Gpu, command: Launch | Call) -> NoReturn:
    if explained := explain(error, gpu, launches.describe(command)):
        raise explained from None
    raise error


class _Launches:
    """Consecutive launches. A graph's addresses are fixed, so one is captured only for those that come again."""

    def __init__(
        self, gpu: Gpu, run: Sequence[Launch], kernels: dict[str, int], words: Sequence[slice], blocking: bool
    ) -> None:
        self._gpu, self._blocking, self._words = gpu, blocking, slice(words[0].start, words[-1].stop)
        self._launches = [(kernels[x.kernel], x.blocks, x.threads, 8 * at.start, x) for x, at in zip(run, words)]
        self._graphs: OrderedDict[bytes, Any] = OrderedDict()  # By the words. None if they have come only once.
        self._lock = threading.Lock()

    def __call__(self, frame: _Frame) -> None:
        if settings.cuda_graphs and len(self._launches) > 1 and not self._blocking:
            with self._lock:
                if (graph := self._graph(frame)) is not None:
                    graph.launch(self._gpu.cuda.Stream.null)
                    return
        self._launch(frame.table, STREAM)

    def _launch(self, table: int, stream: int) -> None:
        cuda, blocking = self._gpu.cuda, self._blocking
        launch_kernel = cuda.driver.launchKernel
        for kernel, blocks, threads, start, launch in self._launches:
            try:
                launch_kernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, table + start, 0)
                if blocking:
                    cuda.runtime.streamSynchronize(stream)
            except RuntimeError as error:
                _fail(error, self._gpu, launch)

    def _graph(self, frame: _Frame) -> Any:
        key = frame.words[self._words].tobytes()
        if key not in self._graphs:
            self._graphs[key] = None
            if len(self._graphs) > _CACHED_ADDRESSES:
                self._graphs.popitem(last=False)
            return None
        self._graphs.move_to_end(key)
        if self._graphs[key] is None:
            stream = self._gpu.cuda.Stream(non_blocking=True)  # So that other threads may use the default one.
            stream.begin_capture()
            try:
                self._launch(frame.table, stream.ptr)
            except BaseException:
                with suppress(RuntimeError):  # Ending a capture that has failed is an error too.
                    stream.end_capture()
                raise
            self._graphs[key] = stream.end_capture()
        return self._graphs[key]
