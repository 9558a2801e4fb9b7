"""Launches commands as one graph. A graph's addresses are fixed, so a few are kept, and the nearest is patched."""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from operator import ne
from typing import Any, TypeVar, cast

from fjax.backends.cache import Recent
from fjax.backends.cuda import launches
from fjax.backends.cuda.graphs import driver
from fjax.backends.cuda.graphs.driver import Captured, Chain, Graph
from fjax.backends.cuda.launches import Branch, Capturable, Command, HostCall, HostLoop, Launch, NodeWord
from fjax.backends.cuda.runtime import Gpu

_MOST_INSTANCES = 3  # A step that is fed its own results alternates between two sets of addresses.
_NEAR = 1 / 4  # Of the nodes. An instance that needs more patches than this is worth keeping as it is.
_CAPTURES_FOR_CALL = 8  # Of a library, for the addresses that it has had lately.
_NO_HANDLE = -1  # As `conditions.cuh` has it.
_Given = TypeVar("_Given")
_Result = TypeVar("_Result")


class RefusedError(Exception):
    """The driver or a library would not have commands as a graph. None of them has been queued."""


def _is_empty(commands: Sequence[Command]) -> bool:
    """Whether a graph has no node for them."""
    return all(isinstance(x, HostLoop) and x.is_unrolled and (not x.count or _is_empty(x.body)) for x in commands)


class _Node:
    """A kernel or a library's call in an instance, and its arguments there."""

    def __init__(self, command: Launch | HostCall, values: Sequence[int]) -> None:
        self.command, self.words = command, (ctypes.c_int64 * len(values))(*values)
        start = ctypes.addressof(self.words)
        self.table = (ctypes.c_void_p * len(values))(*range(start, start + 8 * len(values), 8))
        self.handle: Any = None
        self.parameters: Any = None  # A kernel's.


class _Library:
    """Captures the calls of libraries."""

    def __init__(self, gpu: Gpu, count: int) -> None:
        self._gpu, self._recent = gpu, Recent[Captured](_CAPTURES_FOR_CALL * count)
        self._stream = gpu.cuda.Stream(non_blocking=True) if count else None

    def captured(self, call: HostCall, addresses: Sequence[int]) -> Captured:
        assert self._stream is not None
        stream, enqueue = self._stream.ptr, partial(cast(Capturable, call.run).enqueue, self._gpu, addresses)
        return self._recent.get((id(call), *addresses), lambda: Captured(stream, enqueue))


class _Instance:
    """An executable graph, and the addresses that it now has."""

    def __init__(
        self, gpu: Gpu, kernels: Mapping[str, int], library: _Library, commands: Sequence[Command], addresses: list[int]
    ) -> None:
        self._gpu, self._kernels, self._library, self.addresses = gpu, kernels, library, addresses
        self._uses: list[list[tuple[_Node, int, int]]] = [[] for _ in addresses]  # A word's position, and its offset.
        self._handles: dict[int, list[Any]] = defaultdict(list)  # Of the conditional nodes that kernels may set now.
        self.graph, self.size = Graph(), 0
        self._add_all(self.graph, commands)
        self.graph.end()
        self.graph.instantiate()
        self._costs = list(map(len, self._uses))

    def distance(self, addresses: Sequence[int]) -> int:
        """How many words would change."""
        return sum(compress(self._costs, map(ne, addresses, self.addresses)))

    def patch(self, addresses: list[int]) -> bool:
        """Gives False, and is then of no use, if the driver refuses. A library may choose other kernels, say."""
        changed: dict[_Node, None] = {}
        for address, uses in compress(zip(addresses, self._uses), map(ne, addresses, self.addresses)):
            for node, position, offset in uses:
                node.words[position] = address + offset
                changed[node] = None
        self.addresses = addresses
        return all(map(self._update, changed))

    def _update(self, node: _Node) -> bool:
        if isinstance(node.command, Launch):
            return self.graph.update_kernel(node.handle, node.parameters)
        return self.graph.update_child(node.handle, self._library.captured(node.command, node.words[:]))

    def _add_all(self, chain: Chain, commands: Sequence[Command]) -> None:
        for command in commands:  # First, since the kernels that set a node's condition come before it.
            if isinstance(command, HostLoop | Branch) and command.node is not None:
                # Before there were switches, each branch is a node of its own, and one without work hangs the GPU.
                is_split = isinstance(command, Branch) and not driver.has_switches()
                has_work = [not _is_empty(x) for x in launches.blocks_of(command)] if is_split else [True]
                self._handles[command.node] = [chain.new_handle() if x else None for x in has_work]
        for command in commands:
            if isinstance(command, HostLoop):
                self._add_loop(chain, command)
            elif isinstance(command, Branch):
                self._add_branch(chain, command)
            else:
                self._add_work(chain, command)

    def _add_loop(self, chain: Chain, loop: HostLoop) -> None:
        if loop.count is None:
            before, inside = [loop.condition], [loop.body, loop.condition]
        else:
            before = [loop.body] * (loop.count if loop.is_unrolled else loop.count % loop.unroll)
            inside = [loop.body] * loop.unroll
        for block in before:
            self._add_all(chain, block)
        if loop.node is not None:
            (body,) = chain.add_conditional("WHILE", *self._handles[loop.node])
            for block in inside:
                self._add_all(body, block)

    def _add_branch(self, chain: Chain, branch: Branch) -> None:
        assert branch.node is not None
        handles = self._handles[branch.node]
        if len(handles) < len(branch.branches):
            bodies = chain.add_conditional("SWITCH", handles[0], len(branch.branches))
            blocks = branch.branches
        else:
            bodies = [body for handle in handles if handle is not None for body in chain.add_conditional("IF", handle)]
            blocks = [block for block, handle in zip(branch.branches, handles) if handle is not None]
        for body, block in zip(bodies, blocks, strict=True):
            self._add_all(body, block)
            body.end()

    def _add_work(self, chain: Chain, command: Launch | HostCall) -> None:
        arguments = [self._word(x) if isinstance(x, NodeWord) else x for x in launches.arguments_of(command)]
        places = list(map(launches.locate, arguments))
        node = _Node(command, [self.addresses[base] + offset for base, offset in places])
        for position, (base, offset) in enumerate(places):
            self._uses[base].append((node, position, offset))
        self.size += 1
        if isinstance(command, HostCall):
            node.handle = chain.add_child(self._library.captured(command, node.words[:]))
            return
        node.parameters = driver.kernel_parameters(self._kernels[command.kernel], command, node.table)
        node.handle = chain.add_kernel(command, node.parameters)

    def _word(self, word: NodeWord) -> int:
        handles = self._handles[word.node]
        if isinstance(word.part, int):
            return _NO_HANDLE if word.part >= len(handles) or handles[word.part] is None else int(handles[word.part])
        return len(handles) if word.part == "handles" else self._gpu.stopper.address


def _or_refused(attempt: Callable[[_Given], _Result], given: _Given) -> _Result:
    try:
        return attempt(given)
    except (RuntimeError, MemoryError) as error:
        raise RefusedError(str(error)) from error


class Replay:
    """Commands that all fit in a graph. Any thread may launch them, with their GPU current."""

    def __init__(self, gpu: Gpu, kernels: Mapping[str, int], commands: Sequence[Command]) -> None:
        calls = sum(isinstance(command, HostCall) for command in launches.all_commands(commands))
        self._gpu, self._make = gpu, partial(_Instance, gpu, kernels, _Library(gpu, calls), commands)
        self._instances: list[_Instance] = []  # The latest last.
        self._lock = threading.Lock()

    def launch(self, addresses: list[int]) -> None:
        with self._lock:
            instances = self._instances
            if not (instances and instances[-1].addresses == addresses):
                for position, instance in enumerate(instances):
                    if instance.addresses == addresses:
                        instances.append(instances.pop(position))
                        break
                else:
                    instances.append(_or_refused(self._fitted, addresses))
            status = instances[-1].graph.launch()
        if status[0]:
            _or_refused(driver.checked, status)

    def _fitted(self, addresses: list[int]) -> _Instance:
        instance = self._take(addresses)  # It is not in the list while it is half patched.
        if instance is not None and instance.patch(addresses):
            return instance
        return self._gpu.with_room(partial(self._make, addresses))

    def _take(self, addresses: list[int]) -> _Instance | None:
        """The instance to patch, or None if there should be another."""
        instances = self._instances
        distances = [instance.distance(addresses) for instance in instances]
        if not instances or min(distances) > _NEAR * instances[0].size:
            if len(instances) < _MOST_INSTANCES:
                return None
            distances.pop()  # The latest may well be the one that the next call wants.
        return instances.pop(distances.index(min(distances)))
