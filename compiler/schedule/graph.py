"""The dependency graph of one block, in a topological order that is kept while nodes merge and gain edges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fjax.compiler.expr import Buffer
from fjax.compiler.schedule.loops import Step
from fjax.compiler.schedule.stage import Stage
from fjax.compiler.symbolic.dims import Dim

_FEW_WRITERS = 8  # More are awaited through one empty node, which no reader can fuse across.
_SEARCH_LIMIT = 2000  # A reordering that would look at more nodes is given up, which keeps compile time linear.


class Node:
    """Stages that become one kernel, or a loop or branch that is already scheduled."""

    def __init__(
        self,
        stages: Sequence[Stage] = (),
        step: Step | None = None,
        reads: Iterable[Buffer] = (),
        writes: Iterable[Buffer] = (),
        overwrites: Iterable[Buffer] = (),
    ) -> None:
        self.stages, self.step = list(stages), step
        self.reads = dict.fromkeys([*reads, *(x.buffer for stage in stages for x in stage.loads)])
        self.writes = dict.fromkeys([*writes, *(x.buffer for stage in stages for x in stage.stores)])
        self.overwrites = list(overwrites)  # Buffers whose memory its results start from.
        self.rows: Dim = 1  # With several stages: how many independent parts they all divide into.
        self.before: dict[Node, None] = {}
        self.after: dict[Node, None] = {}
        self.position = 0.0
        self.is_message = False  # Whether it sends one to other ranks.


class Graph:
    def __init__(self) -> None:
        self.nodes: dict[Node, None] = {}
        self.writers: dict[Buffer, dict[Node, None]] = defaultdict(dict)
        self.readers: dict[Buffer, dict[Node, None]] = defaultdict(dict)
        self._gates: dict[Buffer, list[Node]] = {}  # See `tie`.
        self._count = 0

    def in_order(self) -> list[Node]:
        return sorted(self.nodes, key=lambda node: node.position)

    def append(self, node: Node) -> Node:
        self._count += 1
        self.nodes[node], node.position = None, self._count
        for earlier in self._awaited([*node.reads, *node.overwrites]):
            self._link(earlier, node)
        self._register(node)
        return node

    def _awaited(self, buffers: Iterable[Buffer]) -> list[Node]:
        """The nodes that a new reader of the buffers comes after."""
        found: list[Node] = []
        for buffer in buffers:
            writers, gates = self.writers[buffer], self._gates.get(buffer, [])
            found += gates if gates and len(writers) > _FEW_WRITERS else [*writers, *gates]
        return [node for node in dict.fromkeys(found) if node in self.nodes]

    def tie(self, buffers: Sequence[Buffer]) -> None:
        """Makes every later reader of one of the buffers wait for all of them."""
        if len(gates := self._awaited(buffers)) > _FEW_WRITERS:
            gate = self.append(Node())
            for earlier in gates:
                self._link(earlier, gate)
            gates = [gate]
        self._gates.update(dict.fromkeys(buffers, gates))

    def last_writers(self, node: Node) -> list[Node]:
        """The nodes that write what this one reads, latest first, but for buffers that have many writers."""
        groups = [self.writers[buffer] for buffer in node.reads]
        found = {each: None for writers in groups if len(writers) <= _FEW_WRITERS for each in writers}
        return sorted(found, key=lambda writer: -writer.position)

    def restage(self, node: Node, stages: Sequence[Stage]) -> None:
        """Gives a node other stages, which need nothing that it does not already wait for."""
        self._unregister(node)
        fresh = Node(stages)
        node.stages, node.reads, node.writes = fresh.stages, fresh.reads, fresh.writes
        self._register(node)

    def redirect(self, node: Node, step: Step, writes: Iterable[Buffer]) -> None:
        """Gives a scheduled node a step that writes other buffers, whose readers already wait for it."""
        self._unregister(node)
        node.step, node.writes = step, dict.fromkeys(writes)
        self._register(node)

    def remove(self, node: Node) -> None:
        """Drops a node. What came after it still comes after what came before it."""
        self._unregister(node)
        del self.nodes[node]
        for earlier in node.before:
            del earlier.after[node]
        for later in node.after:
            del later.before[node]
            for earlier in node.before:
                self._link(earlier, later)

    def precede(self, earlier: Iterable[Node], node: Node) -> bool:
        """Makes nodes run before `node`, if possible, by moving them and what they need up to just before it."""
        earlier = [other for other in earlier if other is not node]
        moved = self.must_move(earlier, node)
        if moved is None:
            return False
        if moved:
            staying = (other.position for each in moved for other in each.before if other not in moved)
            low = max([node.position - 1, *staying])
            gap = (node.position - low) / (len(moved) + 1)
            if gap < 1e-6:
                for position, each in enumerate(self.in_order()):
                    each.position = position
                return self.precede(earlier, node)
            for number, each in enumerate(sorted(moved, key=lambda each: each.position), 1):
                each.position = low + gap * number
        for other in earlier:
            self._link(other, node)
        return True

    def absorb(self, first: Node, second: Node, stages: Sequence[Stage]) -> bool:
        """Replaces two nodes, of which `first` is the earlier, by one at its place, unless a third must run between.

        No message is moved for that. Gathered layers and their gradients would then all be alive at once.
        """
        moved = self.must_move(second.before, first) if first.position < second.position else None
        if moved is None or any(node.is_message for node in moved) or not self.precede(second.before, first):
            return False
        first.overwrites += second.overwrites
        for later in second.after:
            self._link(first, later)
        for earlier in second.before:
            del earlier.after[second]
        second.before.clear()
        self.remove(second)
        self.restage(first, stages)
        return True

    def must_move(self, earlier: Iterable[Node], node: Node) -> dict[Node, None] | None:
        """Those of `earlier` and their ancestors that do not yet come before `node`; None if it is one itself."""
        stack = [other for other in earlier if other is not node and other.position >= node.position]
        found = dict.fromkeys(stack)
        while stack:
            for other in stack.pop().before:
                if other is node or len(found) > _SEARCH_LIMIT:
                    return None
                if other.position >= node.position and other not in found:
                    found[other] = None
                    stack.append(other)
        return found

    def _link(self, earlier: Node, later: Node) -> None:
        earlier.after[later] = later.before[earlier] = None

    def _register(self, node: Node) -> None:
        for buffer in [*node.reads, *node.overwrites]:
            self.readers[buffer][node] = None
        for buffer in node.writes:
            self.writers[buffer][node] = None

    def _unregister(self, node: Node) -> None:
        for buffer in [*node.reads, *node.overwrites]:
            self.readers[buffer].pop(node, None)
        for buffer in node.writes:
            del self.writers[buffer][node]
