"""The launch plan: all that the host does to run a program on a GPU, with every size known."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from fjax.compiler.dtypes import UINT32, DType
from fjax.compiler.errors import BackendError, Source
from fjax.compiler.schedule.gpu.target import GpuTarget, Path

if TYPE_CHECKING:
    from fjax.backends.cuda.runtime import Gpu
    from fjax.compiler.schedule.loops import Kernel

STREAM = 0  # The legacy default stream, where all work runs.
ALIGNMENT = 16  # Of every buffer: the widest load. Its length is rounded up to 4 bytes, the narrowest atomic update.


class Pointer(NamedTuple):
    """`count` elements, `offset` bytes into one of the call's arguments, or if that is None, into the arena."""

    argument: int | None
    offset: int
    dtype: DType
    count: int  # type: ignore[assignment]  # It hides `tuple.count`.

    @property
    def bytes(self) -> int:
        return self.count * self.dtype.itemsize


# Where these stand, after the addresses of a call's arguments. The last is 0, to which a number is an offset.
FLAG, ARENA, NOTHING = -3, -2, -1
STOP = Pointer(FLAG, 0, UINT32, 1)  # In the host's memory, so slow to read. Unless it is 0, a loop must end.


@dataclass(frozen=True)
class NodeWord:
    """A kernel's integer argument that a graph gives, about one of its conditional nodes. Outside a graph it is 0."""

    node: int
    part: int | Literal["handles", "stop"]  # One of its handles, how many it has, or the address of `STOP`.


Argument = Pointer | NodeWord | int


def locate(argument: Argument) -> tuple[int, int]:
    """Which of a call's addresses the argument is an offset from, and that offset."""
    if isinstance(argument, Pointer):
        return ARENA if argument.argument is None else argument.argument, argument.offset
    return NOTHING, 0 if isinstance(argument, NodeWord) else argument


@dataclass(frozen=True)
class Launch:
    """A kernel on a grid of one dimension. Integer arguments are passed in 64 bits."""

    kernel: str
    blocks: int
    threads: int
    shared_bytes: int  # What the kernel declares.
    arguments: tuple[Argument, ...]
    index_bits: int  # Of the narrowest integers that it computes offsets in.
    sources: tuple[Source, ...]
    origin: Kernel | None = None  # The step that it does, alone or with the commands next to it.
    paths: frozenset[Path] = frozenset()
    dynamic_bytes: int = 0  # Of shared memory that the launch asks for, besides what the kernel declares.
    multiply_adds: int = 0  # Of its products.
    has_tensor_cores: bool = False  # Whether those run on them.
    overlaps: bool = False  # Whether, in a graph, it may start before such a kernel just ahead of it has ended.

    @property
    def is_cooperative(self) -> bool:
        """Whether its blocks wait for each other, and so must all be resident."""
        return Path.COOPERATIVE_LOOPS in self.paths


@dataclass(frozen=True)
class HostCall:
    """Python that the host runs in order, given the addresses of `pointers`: a library's routine, or a callback."""

    name: str
    run: Callable[[Gpu, Sequence[int]], None]
    pointers: tuple[Pointer, ...]
    sources: tuple[Source, ...]
    origin: Kernel | None = None
    paths: frozenset[Path] = frozenset()
    is_outgoing: bool = False  # Whether what it reads leaves the GPU, so that a stopped loop's remains must not.
    multiply_adds: int = 0
    has_tensor_cores: bool = False


class Capturable:
    """The `run` of a `HostCall` that a CUDA graph can hold. Its workspace is among the call's pointers.

    It only queues kernels, memsets and copies on the device, the same ones whenever the addresses are the same.
    """

    def enqueue(self, gpu: Gpu, addresses: Sequence[int], stream: int) -> None:
        raise NotImplementedError

    def __call__(self, gpu: Gpu, addresses: Sequence[int]) -> None:
        self.enqueue(gpu, addresses, STREAM)


class Joint:
    """The `run` of a `HostCall` that needs to know all the GPUs that run the plan side by side."""

    waits = True  # Whether it runs once, when all of them have reached it, or for each as it comes.

    def run(self, gpus: tuple[Gpu, ...], addresses: Mapping[Gpu, Sequence[int]]) -> None:
        raise NotImplementedError

    def __call__(self, gpu: Gpu, addresses: Sequence[int]) -> None:
        self.run((gpu,), {gpu: addresses})


@dataclass(frozen=True)
class HostLoop:
    """Runs `condition`, and then `body`, until the former leaves False in `predicate`.

    With a `count`, only `body` runs, that many times. So that Ctrl-C can stop it, the host waits after each `stretch`
    of iterations, or in a graph, a kernel reads `STOP`.
    """

    condition: list[Command]
    predicate: Pointer
    body: list[Command]
    count: int | None
    stretch: int = sys.maxsize
    node: int | None = None  # Its number as a conditional node, if kernels set its condition.
    unroll: int = 1  # How many of a counted loop's iterations a graph holds in a row.

    @property
    def is_unrolled(self) -> bool:
        return self.count is not None and self.count <= self.unroll


@dataclass(frozen=True)
class Branch:
    """Runs the branch that the int32 in `index` names, after clamping."""

    index: Pointer
    branches: list[list[Command]]
    node: int | None = None


Command = Launch | HostCall | HostLoop | Branch


@dataclass(frozen=True)
class LaunchPlan:
    """Its arguments are those of the `Plan` that it was made from: inputs, then constants, then outputs."""

    source: str
    commands: list[Command]
    arena_bytes: int
    has_graphs: bool = True  # Whether commands may be launched together, as CUDA graphs.

    @property
    def paths(self) -> frozenset[Path]:
        """Those that running it takes, each of which must first have passed its test on the GPU."""
        paths = set[Path]()
        for command in all_commands(self.commands):
            if isinstance(command, Launch | HostCall):
                paths |= command.paths
                paths.update([Path.DEPENDENT_LAUNCH] * (isinstance(command, Launch) and command.overlaps))
            elif command.node is not None:
                paths.add(Path.CONDITIONAL_NODES)
        inner = [block for command in all_commands(self.commands) for block in blocks_of(command)]
        if any(isinstance(x, list) for block in (self.commands, *inner) for x in sections(block, self.has_graphs)):
            paths.add(Path.GRAPHS)
        return frozenset(paths)


def blocks_of(command: Command) -> list[list[Command]]:
    if isinstance(command, HostLoop):
        return [command.condition, command.body]
    return command.branches if isinstance(command, Branch) else []


def with_blocks(command: Command, function: Callable[[Sequence[Command]], list[Command]]) -> Command:
    """A new command, with the function's results in place of its blocks."""
    if isinstance(command, HostLoop):
        return replace(command, condition=function(command.condition), body=function(command.body))
    if isinstance(command, Branch):
        return replace(command, branches=list(map(function, command.branches)))
    return replace(command)


def all_commands(commands: Sequence[Command]) -> Iterator[Command]:
    for command in commands:
        yield command
        for block in blocks_of(command):
            yield from all_commands(block)


def arguments_of(command: Command) -> Sequence[Argument]:
    return command.arguments if isinstance(command, Launch) else getattr(command, "pointers", ())


def fits_graph(command: Command) -> bool:
    if isinstance(command, Launch | HostCall):
        return isinstance(command, Launch) or isinstance(command.run, Capturable)
    is_controlled = command.node is not None or (isinstance(command, HostLoop) and command.is_unrolled)
    return is_controlled and all(fits_graph(each) for block in blocks_of(command) for each in block)


def sections(commands: Sequence[Command], has_graphs: bool) -> Iterator[Command | list[Command]]:
    """What the host does in turn. Each list is a graph. A lone kernel or library call needs none."""
    for fits, group in itertools.groupby(commands, lambda command: has_graphs and fits_graph(command)):
        run = list(group)
        yield from [run] if fits and (len(run) > 1 or blocks_of(run[0])) else run


def _name(x: Argument) -> str:
    if isinstance(x, NodeWord):
        return f"node{x.node}.{x.part}"
    if not isinstance(x, Pointer):
        return str(x)
    return "stop" if x == STOP else f"arena + {x.offset}" if x.argument is None else f"arg{x.argument}"


def outline(commands: Sequence[Command], has_graphs: bool, is_in_graph: bool = False) -> Iterator[str]:
    """The commands as lines of text. The host launches each graph at once, and does all that is outside them."""
    indented = lambda inner, inside=is_in_graph: ("  " + line for line in outline(inner, has_graphs, inside))
    listed = lambda arguments: ", ".join(map(_name, arguments))
    for command in sections(commands, has_graphs and not is_in_graph):
        if isinstance(command, list):
            yield "graph:"
            yield from indented(command, True)
        elif isinstance(command, Launch):
            grid = f"{command.blocks}, {command.threads}" + f", {command.dynamic_bytes}" * bool(command.dynamic_bytes)
            yield f"{command.kernel}<<<{grid}>>>({listed(command.arguments)})"
        elif isinstance(command, HostCall):
            yield f"{command.name}({listed(command.pointers)})"
        elif isinstance(command, HostLoop):
            if is_in_graph:
                how = ", unrolled" if command.is_unrolled else f", as node{command.node}"
            else:
                how = f", waiting after every {command.stretch}" * ((command.count or 0) > command.stretch)
                how += ", waiting for each test" * (command.count is None)
            yield f"repeat{how}:" if command.count is None else f"repeat {command.count} times{how}:"
            yield from indented(command.condition)
            yield from [f"  stop unless *({_name(command.predicate)})"] * (command.count is None)
            yield from indented(command.body)
        else:
            how = f"as node{command.node}" if is_in_graph else "waiting for it"
            for number, branch in enumerate(command.branches):
                yield f"when *({_name(command.index)}) is {number}, {how}:"
                yield from indented(branch)


class Limits(NamedTuple):
    """What a device allows one launch. Most defaults hold for every GPU from sm_70 on, from CUDA 12.1 on."""

    blocks: int = 2**31 - 1
    threads: int = 1024
    shared_bytes: int = 48 * 1024
    argument_bytes: int = 32_764
    all_shared_bytes: int = GpuTarget.shared_bytes  # With what the launch asks for. This default is an H100's.


def describe(command: Launch | HostCall) -> str:
    """Its name and the user's lines, for an error."""
    title = f"the kernel {command.kernel}" if isinstance(command, Launch) else command.name
    return title + "".join(f"\n  from {source.describe()}" for source in command.sources[:3])


def verify(plan: LaunchPlan, limits: Limits) -> None:
    """Refuses a plan that the device could not run, before any of it does."""
    for command in all_commands(plan.commands):
        if isinstance(command, Launch | HostCall) and (fault := next(_faults(command, plan, limits), None)):
            raise BackendError(
                f"this GPU cannot run {describe(command)}\nIt {fault}.",
                "Split the computation into smaller ones, or run it on the CPU with `backend='cpu'`.",
            )


def _faults(command: Launch | HostCall, plan: LaunchPlan, limits: Limits) -> Iterator[str]:
    pointers = [x for x in arguments_of(command) if isinstance(x, Pointer)]
    for pointer in pointers:
        if pointer.offset % ALIGNMENT:
            yield f"has a buffer at the offset {pointer.offset}, which is not a multiple of {ALIGNMENT}"
        if pointer.argument is None and pointer.offset + pointer.bytes > plan.arena_bytes:
            yield f"has a buffer that ends outside the arena of {plan.arena_bytes} bytes"
    if isinstance(command, Launch):
        shared, all_shared = command.shared_bytes, command.shared_bytes + command.dynamic_bytes
        needs = Limits(command.blocks, command.threads, shared, 8 * len(command.arguments), all_shared)
        names = "blocks", "threads", "bytes of shared memory", "bytes of arguments", "bytes of shared memory in all"
        for what, need, most in zip(names, needs, limits):
            if need > most:
                yield f"needs {need} {what}, and the device allows {most}"
        if command.blocks < 1 or command.threads < 1 or command.threads % 32:
            yield f"has {command.blocks} blocks of {command.threads} threads, which are not whole warps"
        if any(pointer.count > 2 ** (command.index_bits - 1) for pointer in pointers):
            yield f"has a buffer that offsets of {command.index_bits} bits cannot reach the end of"
