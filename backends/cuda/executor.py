"""Runs a launch plan on a GPU, or on several side by side."""

from __future__ import annotations

import itertools
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np

from fjax.backends.cuda import launches
from fjax.backends.cuda.graphs.replay import RefusedError, Replay
from fjax.backends.cuda.graphs.spares import Needs
from fjax.backends.cuda.graphs.stopping import Pace
from fjax.backends.cuda.launches import (
    STOP,
    STREAM,
    Argument,
    Branch,
    Command,
    HostCall,
    Joint,
    Launch,
    LaunchPlan,
    NodeWord,
    Pointer,
)
from fjax.backends.cuda.libraries import OutOfMemoryError, explain, launches_block
from fjax.backends.cuda.runtime import CudaModule, Gpu, Memory
from fjax.compiler.config import settings
from fjax.compiler.errors import DistributedError
from fjax.compiler.schedule.gpu.target import Path

_NO_WORDS, _address = array("q"), attrgetter("ptr")


class _Frame:
    """One call's addresses. The arguments of each command outside a graph are a slice of `words`."""

    __slots__ = ("addresses", "owner", "stops", "table", "words")

    def __init__(self, addresses: list[int], places: Sequence[tuple[int, int]], owner: object, stops: int) -> None:
        """`owner` keeps the arena. `stops` is how often the GPU had been stopped when the call began."""
        self.addresses, self.owner, self.stops = addresses, owner, stops
        self.words = self.table = _NO_WORDS
        if places:
            self.words = array("q", [addresses[base] + offset for base, offset in places])
            start = self.words.buffer_info()[0]  # The driver takes the address of each parameter.
            self.table = array("q", range(start, start + 8 * len(places), 8))


class _Control(NamedTuple):
    """A loop or a branch: the blocks to run, each found only once the one before it has been queued."""

    blocks: Callable[[_Frame], Iterable[_Block]]


@dataclass(frozen=True)
class _BoundHostCall:
    gpu: Gpu
    call: HostCall
    words: slice
    blocking: bool

    def __call__(self, frame: _Frame) -> None:
        self.guard(self.call.run, self.gpu, self.addresses(frame))

    def addresses(self, frame: _Frame) -> list[int]:
        if self.call.is_outgoing:
            if self.gpu.stopper.running:
                self.gpu.synchronize()
            self.gpu.stopper.check_since(frame.stops)
        return frame.words[self.words].tolist()

    def guard(self, run: Callable[..., None], *arguments: Any) -> None:
        try:
            run(*arguments)
            if self.blocking:
                self.gpu.synchronize()
        except (RuntimeError, MemoryError) as error:
            _fail(error, self.gpu, self.call)


_Work = Callable[[_Frame], None]
_Step = _Work | _Control
_Block = Sequence[_Step]


class _Kernels:
    """A plan's. Nothing says that the host may launch one that can set a node's condition, so it gets a plain copy."""

    def __init__(self, gpu: Gpu, plan: LaunchPlan) -> None:
        commands = launches.all_commands(plan.commands)
        self._needs = {(x.kernel, x.dynamic_bytes) for x in commands if isinstance(x, Launch)}
        self._gpu, self._source, self._has_nodes = gpu, plan.source, Path.CONDITIONAL_NODES in plan.paths
        self._loaded: dict[bool, tuple[CudaModule, dict[str, int]]] = {}

    def handles(self, has_graphs: bool) -> dict[str, int]:
        """The GPU must be current."""
        if not self._needs:
            return {}
        if (is_copy := self._has_nodes and not has_graphs) not in self._loaded:
            module = self._gpu.load("#define WITHOUT_GRAPHS\n" * is_copy + self._source)
            found = self._gpu.with_room(lambda: {name: module.kernel(name, size) for name, size in self._needs})
            self._loaded.setdefault(is_copy, (module, found))
        return self._loaded[is_copy][1]


class Loaded:
    """A plan with its module and constants on a GPU. Any thread may run it, also from inside one of its callbacks.

    A `HostCall` whose `run` has a method `prepare(gpu)` gets that called here, to fail before anything has run.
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
        self.gpu, self._plan, self._reuses, self._blocking = gpu, launch_plan, tuple(reuses), launches_block()
        sizes = [size for size, reused in zip(output_bytes, reuses, strict=True) if reused is None]
        self.needs, self._kernels = Needs(launch_plan.arena_bytes, sizes), _Kernels(gpu, launch_plan)
        self._may_replay = launch_plan.has_graphs and not self._blocking
        self._sizes = [*sizes, launch_plan.arena_bytes] if launch_plan.arena_bytes or not sizes else sizes
        commands = list(launches.all_commands(launch_plan.commands))
        with gpu.current():
            self._kernels.handles(self._may_replay and settings().cuda_graphs)
            for command in commands:
                if isinstance(command, HostCall) and (prepare := getattr(command.run, "prepare", None)):
                    try:
                        gpu.with_room(partial(prepare, gpu))
                    except (RuntimeError, MemoryError) as error:
                        _fail(error, gpu, command)
            self._flag = gpu.stopper.address if _reads_flag(commands, True) else 0
            self._constants = [gpu.upload(constant) for constant in constants]
        self._constant_addresses = [memory.ptr for memory in self._constants]
        self._bound: dict[bool, _Bound] = {}  # With graphs, and without.

    def run(self, inputs: Sequence[Memory]) -> list[Memory]:
        """Queues the program. All memory is taken first, so running out of it leaves donated inputs as they were."""
        with self.gpu.current():
            bound, frame, outputs = self._start(inputs)
            for work in bound.straight or _walk(bound.steps, frame):
                work(frame)
        return outputs

    def _start(self, inputs: Sequence[Memory]) -> tuple[_Bound, _Frame, list[Memory]]:
        gpu, has_graphs = self.gpu, self._may_replay and settings().cuda_graphs
        if (bound := self._bound.get(has_graphs)) is None:
            bound = _Bound(gpu, self._kernels, self._plan.commands, has_graphs, self._blocking)
            bound = self._bound.setdefault(has_graphs, bound)
        stops = gpu.stopper.stops
        if gpu.stopper.running:
            gpu.stopper.admit()
        outputs = gpu.spares.take(self.needs) if bound.has_replays else gpu.allocate_all(self._sizes)
        arena = outputs.pop() if len(outputs) > len(self.needs.sizes) else outputs[0]  # Any will do for an empty one.
        if len(outputs) < len(self._reuses):
            fresh = iter(outputs)
            outputs = [next(fresh) if reused is None else inputs[reused] for reused in self._reuses]
        addresses = [*map(_address, inputs), *self._constant_addresses, *map(_address, outputs)]
        addresses += self._flag, arena.ptr, 0
        return bound, _Frame(addresses, bound.places, arena, stops), outputs


def _reads_flag(commands: Sequence[Command], is_in_graph: bool) -> bool:
    arguments = (x for command in launches.all_commands(commands) for x in launches.arguments_of(command))
    return any(x == STOP or (is_in_graph and isinstance(x, NodeWord) and x.part == "stop") for x in arguments)


def run_together(copies: Sequence[Loaded], inputs: Sequence[Sequence[Memory]]) -> list[list[Memory]]:
    """As `Loaded.run`, for one plan on several GPUs. The host serves them round-robin, a step each.

    A message is queued only when all have reached it. So whatever the host waits for on one GPU needs nothing more from
    the host on another, and an error leaves none of them waiting.
    """
    gpus, frames, outputs = tuple(copy.gpu for copy in copies), dict[Gpu, _Frame](), []
    walks: dict[Gpu, Iterator[_Work]] = {}
    for copy, own in zip(copies, inputs, strict=True):
        with copy.gpu.current():
            bound, frames[copy.gpu], results = copy._start(own)
        walks[copy.gpu] = _walk(bound.steps, frames[copy.gpu])
        outputs.append(results)
    waiting: dict[Gpu, _BoundHostCall] = {}

    def run_joint(joint: Joint, calls: Sequence[_BoundHostCall]) -> None:
        calls[0].guard(joint.run, gpus, {x.gpu: x.addresses(frames[x.gpu]) for x in calls})

    while walks:
        for gpu in [gpu for gpu in walks if gpu not in waiting]:
            with gpu.current():
                if (work := next(walks[gpu], None)) is None:
                    del walks[gpu]
                elif not (isinstance(work, _BoundHostCall) and isinstance(work.call.run, Joint)):
                    work(frames[gpu])
                elif work.call.run.waits:
                    waiting[gpu] = work
                else:
                    run_joint(work.call.run, [work])
        if waiting and len(waiting) == len(walks):
            calls = list(waiting.values())
            if len(calls) < len(gpus) or any(x.call is not calls[0].call for x in calls):
                raise _disagreement(gpus, waiting)
            run_joint(cast(Joint, calls[0].call.run), calls)
            waiting.clear()
    return outputs


def _disagreement(gpus: Sequence[Gpu], waiting: dict[Gpu, _BoundHostCall]) -> DistributedError:
    doing = lambda gpu: f"is at {launches.describe(waiting[gpu].call)}" if gpu in waiting else "has finished"
    return DistributedError(
        "\n".join(["the GPUs disagree about what to do next:", *(f"{gpu} {doing(gpu)}" for gpu in gpus)]),
        "A value that all slices share decides this, so it must be the same on all, even if a callback gives it.",
    )


class _Bound:
    """A plan's commands as steps, and the words that those outside graphs read: a call's address plus an offset."""

    def __init__(
        self, gpu: Gpu, kernels: _Kernels, commands: Sequence[Command], has_graphs: bool, blocking: bool
    ) -> None:
        self.gpu, self.kernels, self.has_graphs, self.blocking = gpu, kernels, has_graphs, blocking
        self.has_replays, self.places = False, list[tuple[int, int]]()
        self.steps = self._steps(commands)
        work = [step for step in self.steps if not isinstance(step, _Control)]
        self.straight = work if len(work) == len(self.steps) else None  # The steps, if the host decides nothing.

    def _words(self, arguments: Sequence[Argument]) -> slice:
        self.places += map(launches.locate, arguments)
        return slice(len(self.places) - len(arguments), len(self.places))

    def _steps(self, commands: Sequence[Command]) -> list[_Step]:
        return [self._step(section) for section in launches.sections(commands, self.has_graphs)]

    def _step(self, command: Command | list[Command]) -> _Step:
        if isinstance(command, list):
            self.has_replays = True
            return _Graph(self.gpu, self.kernels, command)
        if isinstance(command, Launch):
            driver, start = self.gpu.cuda.driver, 8 * self._words(command.arguments).start
            kernel = self.kernels.handles(self.has_graphs)[command.kernel]
            call = partial(_launch_cooperatively, driver) if command.is_cooperative else driver.launchKernel
            launch = partial(_launch, self.gpu, call, command, kernel, start)
            work = partial(self.gpu.stopper.launch, Pace(), launch) if _reads_flag([command], False) else launch
            return partial(_and_wait, self.gpu, command, work) if self.blocking else work
        if isinstance(command, HostCall):
            return _BoundHostCall(self.gpu, command, self._words(command.pointers), self.blocking)
        if isinstance(command, Branch):
            index = self._reader(command.index, np.int32)
            return _Control(partial(_branch, index, [self._steps(x) for x in command.branches]))
        body = self._steps(command.body)
        if command.count is not None:
            return _Control(partial(_repeat, self.gpu, command.count, command.stretch, body))
        return _Control(partial(_loop, self._steps(command.condition), self._reader(command.predicate, np.uint8), body))

    def _reader(self, pointer: Pointer, dtype: type) -> Callable[[_Frame], int]:
        gpu, word = self.gpu, self._words([pointer]).start

        def read(frame: _Frame) -> int:
            value = int(gpu.read(frame.words[word], (), np.dtype(dtype)))
            gpu.stopper.check_since(frame.stops)
            return value

        return read


class _Graph:
    """Commands that are launched at once. If the driver or a library refuses that, they are launched one by one."""

    def __init__(self, gpu: Gpu, kernels: _Kernels, commands: Sequence[Command]) -> None:
        self._gpu, self._kernels, self._commands = gpu, kernels, commands
        self._launch: Callable[[list[int]], None] = Replay(gpu, kernels.handles(True), commands).launch
        if _reads_flag(commands, True):
            self._launch = partial(gpu.stopper.launch, Pace(), self._launch)
        self._plain: _Bound | None = None

    def __call__(self, frame: _Frame) -> None:
        if self._plain:
            return self._run_plain(self._plain, frame)
        try:
            return self._launch(frame.addresses)
        except RefusedError as error:
            reason = str(error)
        try:
            plain = _Bound(self._gpu, self._kernels, self._commands, False, False)
        except OutOfMemoryError as error:  # For the plain kernels' module.
            error.is_midway = True
            raise
        self._run_plain(plain, frame)  # If the graph was not at fault, this raises, and names the command that is.
        self._plain = plain
        message = f"fjax launches a program's kernels one by one, since {self._gpu} refused them as a graph: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _run_plain(self, plain: _Bound, outer: _Frame) -> None:
        frame = _Frame(outer.addresses, plain.places, outer, outer.stops)
        for work in _walk(plain.steps, frame):
            work(frame)


def _walk(steps: _Block, frame: _Frame) -> Iterator[_Work]:
    for step in steps:
        if isinstance(step, _Control):
            for block in step.blocks(frame):
                yield from _walk(block, frame)
        else:
            yield step


def _repeat(gpu: Gpu, count: int, stretch: int, body: _Block, frame: _Frame) -> Iterator[_Block]:
    for done in range(0, count, stretch):
        if done:
            gpu.synchronize()
        yield from itertools.repeat(body, min(stretch, count - done))


def _loop(condition: _Block, holds: Callable[[_Frame], int], body: _Block, frame: _Frame) -> Iterator[_Block]:
    yield condition
    while holds(frame):
        yield body
        yield condition


def _branch(index: Callable[[_Frame], int], branches: Sequence[_Block], frame: _Frame) -> Iterator[_Block]:
    yield branches[min(max(index(frame), 0), len(branches) - 1)]


def _launch(gpu: Gpu, launch_kernel: Any, launch: Launch, kernel: int, start: int, frame: _Frame) -> None:
    table = frame.table.buffer_info()[0] + start
    try:
        launch_kernel(kernel, launch.blocks, 1, 1, launch.threads, 1, 1, launch.dynamic_bytes, STREAM, table, 0)
    except RuntimeError as error:
        _fail(error, gpu, launch)


def _launch_cooperatively(driver: Any, *arguments: int) -> None:
    """With those of `launchKernel`, the last of which it lacks."""
    driver.launchCooperativeKernel(*arguments[:-1])


def _and_wait(gpu: Gpu, launch: Launch, work: _Work, frame: _Frame) -> None:
    work(frame)
    try:
        gpu.stopper.wait()
        gpu.runtime.streamSynchronize(STREAM)
    except RuntimeError as error:
        _fail(error, gpu, launch)


def _fail(error: Exception, gpu: Gpu, command: Launch | HostCall) -> NoReturn:
    """Raises an error again. One of CUDA's then names the command."""
    if explained := explain(error, gpu, launches.describe(command)):
        raise explained from None
    raise error
