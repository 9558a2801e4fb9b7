"""Recomputes the terms of a sum over pairs, as in an n-body force, that would otherwise be stored.

Such terms are stored because several components use each, or several sums. But they are far more than what they are
computed from, and a GPU runs dozens of instructions in the time that one takes to go to memory and back.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from fjax.compiler.dtypes import FLOAT32, FLOAT64
from fjax.compiler.expr import Apply, Buffer, Substitution, apply
from fjax.compiler.index import ZERO, Axis, Expr, Index, unflatten
from fjax.compiler.schedule.gpu import tiling
from fjax.compiler.schedule.gpu.spreading import instructions
from fjax.compiler.schedule.graph import Graph, Node
from fjax.compiler.schedule.rows import stored_order
from fjax.compiler.schedule.stage import Stage, split_axes, volume
from fjax.compiler.symbolic.dims import divide_exactly, estimate

_FEWEST_TERMS = 1 << 18  # Fewer stay in the cache.
_LEAST_GROWTH = 8  # Of the terms' bytes, over those that they are computed from.
_MOST_COMPONENTS = 8
_MOST_SUMS = 12  # That a thread keeps in registers.
_MOST_NODES = 600
_BUSY_RESULTS = 1024  # A block for each fills any GPU.
INSTRUCTIONS_PER_BYTE = 10  # By the published rates of an H100. A cheaper GPU has less bandwidth for its arithmetic.


def jammed(stage: Stage, axis: Axis, times: int) -> Stage:
    """Unroll-and-jam: each position does the work of several neighbours along an axis, in one loop of sums."""
    rest = [Axis(axis.extent // times)] if axis.extent != times else []
    first: Index = rest[0].index * times if rest else ZERO
    copies = [stage.replace_axes({axis: rest}, {axis: first + number}) for number in range(times)]
    return replace(copies[0], stores=tuple(store for copy in copies for store in copy.stores))


def _by_components(stage: Stage, terms: Buffer) -> Stage:
    """With the short axes unrolled along which it reads the same term again."""
    reads, room = [read for read in stage.loads if read.buffer is terms], _MOST_COMPONENTS
    for axis in [x for x in stage.axes if x in stage.whole_axes()]:
        if isinstance(axis.extent, int) and 1 < axis.extent <= room and any(axis not in x.axes for x in reads):
            stage, room = jammed(stage, axis, axis.extent), room // axis.extent
    return stage


def _by_neighbours(stage: Stage) -> Stage:
    """Register tiling: neighbouring results share what they load in each turn of their sums."""
    inner = [read for read in stage.loads if any(span.axis in read.axes for span in stage.reduced)]
    axis = next((x for x in stage.axes if x in stage.whole_axes() and not any(x in r.axes for r in inner)), None)
    for times in (4, 2) if axis and inner else ():
        fits = times * len(stage.reductions) <= _MOST_SUMS and times * len(stage.nodes) <= _MOST_NODES
        if axis and fits and divide_exactly(axis.extent, times) and volume(stage.spans) >= _BUSY_RESULTS * times:
            return jammed(stage, axis, times)
    return stage


def _with_squares_fused(stage: Stage) -> Stage:
    """`x + d * d` as one multiply-add, as in a squared distance, whose short sum was unrolled after FMA contraction."""
    readers, fused = Counter(child for node in stage.nodes for child in node.children), dict[Expr, Expr]()
    for node in stage.nodes:
        if isinstance(node, Apply) and node.name == "add" and node.dtype in (FLOAT32, FLOAT64):
            total, square = node.children
            is_square = isinstance(square, Apply) and square.name == "mul" and len(set(square.children)) == 1
            if is_square and readers[square] == 1:
                fused[node] = Substitution(fused)(apply("fma", *square.children, total))
    return stage.substitute(fused)


def _is_sum(node: Node) -> bool:
    return len(node.stages) == 1 and not node.overwrites and bool(node.stages[0].reductions)


def recomputed(maker: Stage, offset: Index) -> Expr:
    """The element of a map's one result at an offset, from what the map reads."""
    (store,), axes = maker.stores, stored_order(maker)
    return Substitution(dict(zip(axes, unflatten(offset, [axis.extent for axis in axes]))))(store.value)


def with_recomputed(stage: Stage, maker: Stage) -> Stage:
    """The stage, computing for itself what it reads of a map's one result."""
    (store,) = maker.stores
    terms: dict[Expr, Expr] = {x: recomputed(maker, x.offset) for x in stage.loads if x.buffer is store.buffer}
    sources = tuple(dict.fromkeys(maker.sources + stage.sources))
    return split_axes(replace(stage.substitute(terms), sources=sources))


def _inlined(maker: Stage, readers: Sequence[Stage]) -> list[Stage] | None:
    """The readers, computing the terms for themselves, unless that takes longer."""
    (store,) = maker.stores
    readers = [_by_components(stage, store.buffer) for stage in readers]
    reads = [[read for read in stage.loads if read.buffer is store.buffer] for stage in readers]
    repeats = sum(stage.iterations * len(own) for stage, own in zip(readers, reads)) / maker.iterations
    saved = (1 + min(repeats, len(readers))) * store.buffer.dtype.itemsize * INSTRUCTIONS_PER_BYTE
    if (repeats - 1) * instructions(maker) / maker.iterations > saved or any(x.checked for own in reads for x in own):
        return None
    if any(len(stage.nodes) + len(own) * len(maker.nodes) > _MOST_NODES for stage, own in zip(readers, reads)):
        return None
    return [with_recomputed(stage, maker) for stage in readers]


def recompute_terms(graph: Graph, results: Collection[Buffer], is_forced: bool) -> None:
    makers: dict[Buffer, Node] = {}
    for node in graph.in_order():
        match node.stages:
            case [Stage(stores=[store], reductions=[]) as stage] if stored_order(stage) and not node.overwrites:
                read = sum(estimate(buffer.bytes) for buffer in node.reads if buffer not in makers)
                is_large = estimate(store.buffer.size) >= (1 if is_forced else _FEWEST_TERMS)
                if is_large and read * (1 if is_forced else _LEAST_GROWTH) < estimate(store.buffer.bytes):
                    makers[store.buffer] = node
    changed: dict[Node, None] = {}
    for terms, node in reversed(makers.items()):
        readers = list(graph.readers[terms])
        if terms in results or not readers or not all(_is_sum(x) and not tiling.matrices(x.stages[0]) for x in readers):
            continue
        if stages := _inlined(node.stages[0], [reader.stages[0] for reader in readers]):
            for reader, stage in zip(readers, stages):
                graph.restage(reader, [stage])
            graph.remove(node)
            changed |= dict.fromkeys(readers)
    for node in changed:
        graph.restage(node, [_by_neighbours(_with_squares_fused(node.stages[0]))])
