"""Loop fusion of stages over the same positions: producer-consumer (such as epilogues), and horizontal."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import islice

from fjax.compiler.expr import Buffer, Load, walk
from fjax.compiler.index import Axis, Expr, Index, unflatten
from fjax.compiler.schedule.aliasing import Aliases
from fjax.compiler.schedule.graph import Graph, Node
from fjax.compiler.schedule.machine import Machine
from fjax.compiler.schedule.stage import Stage, dense_digits, find_split, unit_axis
from fjax.compiler.symbolic.dims import Dim, estimate

_MOST_NODES = 400  # Bounds register pressure, and the work of merging.
_SHORT_STAGE = 8192  # Elements. It ends before prefetchers have found its streams, and another pass costs more.
_MOST_CANDIDATES = 6
_MOST_OVERTAKING = 4  # Products.


def fuse_elementwise(graph: Graph, aliases: Aliases, results: Collection[Buffer], machine: Machine) -> None:
    def is_fusible(node: Node) -> bool:
        return len(node.stages) == 1 and not node.stages[0].ordered and not machine.stands_alone(node.stages[0])

    for node in reversed(graph.in_order()):  # Simplified indices and conditions can leave a value unread.
        if node.stages and not any(graph.readers[buffer] or buffer in results for buffer in node.writes):
            graph.remove(node)
    last_scalars: list[Node] = []
    last_maps: dict[Dim, Node] = {}  # By size.
    for node in filter(is_fusible, graph.in_order()):
        # A row that a scan stacks needs no launch of its own, even if it shares nothing with the map before it.
        stranger = last_maps.get(node.stages[0].size) if node.overwrites and machine.is_bound_by_memory else None
        cousins = _cousins(graph, node) if machine.is_bound_by_memory else []
        for other in [*cousins, *_candidates(graph, node, last_scalars), *filter(None, [stranger])]:
            if is_fusible(other) and not aliases.collide(other, node) and _may_move_up(graph, node, other, machine):
                merged = _merge(other.stages[0], node.stages[0], machine, other is stranger, other in cousins)
                if merged and graph.absorb(other, node, [merged]):
                    _drop_unread(graph, other, results)
                    break
        else:
            last_scalars = last_scalars if node.stages[0].spans or node.stages[0].reduced else [node]
            if not node.stages[0].reduced:
                last_maps[node.stages[0].size] = node


def _may_move_up(graph: Graph, node: Node, other: Node, machine: Machine) -> bool:
    """On a GPU, an epilogue is not worth reordering a whole backward pass, whose values would then all stay alive."""
    moved = graph.must_move(node.before, other)
    if moved is None or not (machine.is_bound_by_memory and machine.is_contraction(other.stages[0])):
        return moved is not None
    return sum(any(map(machine.is_contraction, each.stages)) for each in moved) <= _MOST_OVERTAKING


def _candidates(graph: Graph, node: Node, last_scalars: list[Node]) -> list[Node]:
    """Earlier nodes of the same size that write what this one reads, latest first, and then those that read it too."""
    size, latest_first = node.stages[0].size, lambda other: -other.position
    shared = [buffer for buffer in node.reads if estimate(buffer.size) * 2 > node.stages[0].iterations > 1]
    siblings = {other: None for buffer in shared for other in islice(graph.readers[buffer], 4 * _MOST_CANDIDATES)}
    found = dict.fromkeys([*graph.last_writers(node), *sorted(siblings, key=latest_first), *last_scalars])
    fitting = (x for x in found if x.position < node.position and len(x.stages) == 1 and x.stages[0].size == size)
    return list(islice(fitting, _MOST_CANDIDATES))


def _cousins(graph: Graph, node: Node) -> list[Node]:
    """For a reduction: the earlier ones that read other results of a reduction that it reads, as of partial sums."""
    is_reduction = lambda each: len(each.stages) == 1 and bool(each.stages[0].reductions)
    parents = filter(is_reduction, graph.last_writers(node)[:_MOST_CANDIDATES]) if is_reduction(node) else ()
    written = [buffer for parent in parents for buffer in parent.writes if buffer not in node.reads]
    found = dict.fromkeys(x for buffer in written for x in islice(graph.readers[buffer], _MOST_CANDIDATES))
    earlier = (x for x in found if x.position < node.position and is_reduction(x))
    return [x for x in earlier if x.stages[0].size == node.stages[0].size][:_MOST_CANDIDATES]


def _drop_unread(graph: Graph, node: Node, results: Collection[Buffer]) -> None:
    (stage,) = node.stages
    kept = tuple(store for store in stage.stores if graph.readers[store.buffer] or store.buffer in results)
    if len(kept) < len(stage.stores):
        graph.restage(node, [replace(stage, stores=kept)])


def _merge(first: Stage, second: Stage, machine: Machine, may_be_strangers: bool, are_cousins: bool) -> Stage | None:
    """One stage that does the work of both, over the first one's positions."""
    is_small = len(first.nodes) + len(second.nodes) <= _MOST_NODES
    most_buffers = (
        _MOST_NODES if not first.spans else machine.most_buffers * (2 if first.iterations <= _SHORT_STAGE else 1)
    )
    if not is_small or len(first.buffers | second.buffers) > most_buffers:
        return None
    aligned = _align_consumer(first, second, machine) or _align_sibling(first, second, machine, are_cousins)
    aligned = aligned or (_align_stranger(first, second) if may_be_strangers else None)
    if aligned is None:
        return None
    first, second = aligned
    values: dict[Expr, Expr] = {}
    for store in first.stores:
        for read in second.loads:
            if read.buffer is store.buffer:
                if read.offset is not store.offset or store.combine or store.guard or first.size != store.buffer.size:
                    return None
                values[read] = store.value
    if any(node in values for reduction in second.reductions for node in walk([reduction])):
        return None
    # Both must be contiguous along one axis. An epilogue has no other axis to choose, so its loads must be too.
    column = unit_axis(first.stores[0].offset, first.axes)
    if column and any(store.offset.stride(column) != 1 for store in second.stores):
        return None
    if (
        column
        and machine.is_contraction(first)
        and any(read.offset.stride(column) not in (0, 1) for read in second.loads)
    ):
        return None
    sources = tuple(dict.fromkeys(first.sources + second.sources))
    return replace(first, stores=first.stores + second.substitute(values).stores, sources=sources)


def _align_consumer(first: Stage, second: Stage, machine: Machine) -> tuple[Stage, Stage] | None:
    """Both stages over the same axes, if the second reads all of a result of the first, in any order."""
    numbers = {store.buffer: number for number, store in enumerate(first.stores)}
    read = next((read for read in second.loads if read.buffer in numbers), None)
    digits = dense_digits(read.offset, second.axes) if read else None
    if read is None or digits is None or second.reductions:
        return None
    column = unit_axis(first.stores[0].offset, first.axes) if machine.is_contraction(first) else None
    while True:
        at = unflatten(first.stores[numbers[read.buffer]].offset, [axis.extent for axis in digits])
        if all(index.is_affine for index in at):
            return first, second.substitute(dict(zip(digits, at)), first.spans)
        # Splitting an axis of a contraction would narrow its tiles, unless a long part remains.
        split = find_split(walk(at), first.whole_axes() - {column})
        if split is None or (machine.is_contraction(first) and estimate(split[2].extent) < 32):
            return None
        first = first.split(*split)


def _align_stranger(first: Stage, second: Stage) -> tuple[Stage, Stage] | None:
    """Both maps over the same axes, if they have the same shape."""
    shapes = [[span.axis.extent if span.is_whole else None for span in stage.spans] for stage in (first, second)]
    if first.reductions or second.reductions or shapes[0] != shapes[1] or None in shapes[0]:
        return None
    return first, second.substitute({old: new.index for old, new in zip(second.axes, first.axes)}, first.spans)


def _align_sibling(first: Stage, second: Stage, machine: Machine, are_cousins: bool) -> tuple[Stage, Stage] | None:
    """Both stages over the same axes, if they step through an operand in the same way. Cousins each have their own."""
    if (
        bool(first.reductions) != bool(second.reductions)
        or machine.is_contraction(first)
        or machine.is_contraction(second)
    ):
        return None
    if not first.spans + first.reduced + second.spans + second.reduced:
        return first, second
    if machine.is_serial(first) or machine.is_serial(second):
        return None

    def steps(stage: Stage, read: Load) -> dict[tuple[bool, Dim, Dim | None], Axis]:
        axes = stage.whole_axes()
        found = {(axis in stage.axes, axis.extent, read.offset.stride(axis)): axis for axis in axes & read.axes}
        return found if len(found) == len(stage.spans + stage.reduced) and read.offset.is_affine else {}

    for mine in first.loads:
        for theirs in second.loads:
            if (are_cousins or mine.buffer is theirs.buffer) and (own := steps(first, mine)):
                other = steps(second, theirs)
                if own.keys() == other.keys():
                    mapping: dict[Axis, Index] = {other[key]: own[key].index for key in own}
                    return first, second.substitute(mapping, first.spans, first.reduced)
    return None
