"""Fuses a running total with what makes its terms, and with the reductions along its lines that read it.

That is how a simulation uses its paths: a mean, an extreme and the last value of each. Where the lines fill the GPU,
a thread goes along each with the total in a register, and neither the terms nor the totals are stored.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from fjax.compiler import expr
from fjax.compiler.expr import Buffer, Load, RunningTotal, load, whole
from fjax.compiler.index import ZERO, Axis, Expr, Index, unflatten
from fjax.compiler.primitives.cumulative import Cumulative
from fjax.compiler.schedule.gpu import tiling
from fjax.compiler.schedule.gpu.pairs import recomputed
from fjax.compiler.schedule.gpu.spreading import running_totals
from fjax.compiler.schedule.gpu.target import GpuTarget
from fjax.compiler.schedule.graph import Graph, Node
from fjax.compiler.schedule.loops import Invocation, Kernel
from fjax.compiler.schedule.rows import stored_order
from fjax.compiler.schedule.splitting import LONGEST_CHAIN
from fjax.compiler.schedule.stage import Stage, Store, dense_digits, row_major, split_axes
from fjax.compiler.symbolic.dims import at_most, estimate, product

_FEWEST_LINES = 256  # For each multiprocessor. With fewer, most of its lanes would idle.
_MOST_READERS = 8


def _position(axis: Axis) -> Index:
    return ZERO if axis.extent == 1 else axis.index


class _Lines(NamedTuple):
    """An array of the shape [outer, length, columns], whose lines run along the middle axis."""

    outer: Axis
    along: Axis
    columns: Axis

    def offset(self, place: Index) -> Index:
        return (_position(self.outer) * self.along.extent + place) * self.columns.extent + _position(self.columns)

    @property
    def axes(self) -> list[Axis]:
        """Those that number the lines."""
        return [axis for axis in (self.outer, self.columns) if axis.extent != 1]


def _is_plain(node: Node) -> bool:
    if len(node.stages) != 1 or node.overwrites:
        return False
    (stage,) = node.stages
    return not stage.ordered and all(span.is_whole for span in stage.spans + stage.reduced)


def _on_lines(stage: Stage, totals: Buffer, lines: _Lines, place: Index) -> Stage | None:
    """A reduction along the lines, over their axes, with its terms in the order of the running total."""
    reads = [read for read in stage.loads if read.buffer is totals]
    if len(reads) != 1 or len(stage.reduced) != 1 or tiling.any_matrices(stage):
        return None
    along, offset = stage.reduced[0].axis, reads[0].offset
    if (digits := dense_digits(offset, [*stage.axes, along])) is None or along.extent != lines.along.extent:
        return None
    if offset.stride(along) != lines.columns.extent:
        return None
    mapping, cut = {along: place}, digits.index(along)
    for axes, joined in ((digits[:cut], lines.outer), (digits[cut + 1 :], lines.columns)):
        mapping |= zip(axes, unflatten(_position(joined), [axis.extent for axis in axes]))
    aligned = stage.substitute(mapping, map(whole, lines.axes), [whole(lines.along)])
    is_one_way = all(total.step is lines.along.index for total in running_totals(aligned))  # It may have its own.
    return aligned if is_one_way else None


def _picked(read: Load, lines: _Lines) -> tuple[Index, Index] | None:
    """If a load has the same place along each line, as `walk[:, -1]` has: that place, and the line's number."""
    outer, place, column = unflatten(read.offset, [axis.extent for axis in lines])
    return None if place.terms or read.checked else (place, outer * lines.columns.extent + column)


def _value_at(total: Expr, lines: _Lines, is_there: Expr) -> Expr:
    """The total at one step, as the greatest of that and of nothing else."""
    lowest = expr.const(expr.identity("max", total.dtype), total.dtype)
    return expr.Reduction.intern("max", (whole(lines.along),), expr.apply("select", is_there, total, lowest), False)


def _term(graph: Graph, node: Node, read: Load, results: Collection[Buffer]) -> tuple[Expr, Node | None]:
    """One term, and the node that need no longer store them."""
    match list(graph.writers[read.buffer]):
        case [maker] if _is_plain(maker) and graph.readers[read.buffer].keys() == {node} and read.buffer not in results:
            (stage,) = maker.stages
            if stored_order(stage) and len(stage.stores) == 1 and not stage.reductions:
                return recomputed(stage, read.offset), maker
    return read, None


def _fuse(graph: Graph, node: Node, call: Invocation, lines: _Lines, results: Collection[Buffer]) -> None:
    routine, (terms,), (totals,) = call.routine, call.operands, call.results
    assert isinstance(routine, Cumulative) and isinstance(node.step, Kernel)
    readers, step = sorted(graph.readers[totals], key=lambda reader: reader.position), lines.along.index
    if totals in results or not 0 < len(readers) <= _MOST_READERS or not all(map(_is_plain, readers)):
        return
    place = lines.along.extent - 1 - step if routine.reverse else step
    term, maker = _term(graph, node, load(terms, lines.offset(place)), results)
    total = RunningTotal.intern(routine.operation, term, step)

    stores: list[Store] = []
    rests: list[Stage] = []
    columns: dict[Index, Buffer] = {}
    for (stage,) in (reader.stages for reader in readers):
        reads = [read for read in stage.loads if read.buffer is totals]
        picks = {read: pick for read in reads if (pick := _picked(read, lines))}
        new: dict[Expr, Expr] = {}
        for read, (where, line) in picks.items():
            new[read] = load(
                columns.setdefault(where, Buffer(totals.dtype, product(x.extent for x in lines.axes))), line
            )
        stage = stage.substitute(new)
        if len(picks) < len(reads):
            # Only its reductions join. What follows them may need other readers' results, and fuses later if it can.
            aligned = _on_lines(stage, totals, lines, place)
            if aligned is None or not _moves_operands(graph, node, aligned, totals, columns.values()):
                return
            aligned = aligned.substitute({x: total for x in aligned.loads if x.buffer is totals})
            sums = {x: load(Buffer(x.dtype, aligned.size), row_major(lines.axes)) for x in aligned.reductions}
            stores += [Store(read.buffer, read.offset, reduction) for reduction, read in sums.items()]
            stage = aligned.substitute(sums)
        rests.append(split_axes(stage))
    for where, buffer in columns.items():
        is_there = expr.in_range(place - where, 1)
        stores.append(Store(buffer, row_major(lines.axes), _value_at(total, lines, is_there)))

    sources = (*(maker.stages[0].sources if maker else ()), *node.step.sources)
    node.step = None
    graph.restage(
        node, [split_axes(Stage(tuple(map(whole, lines.axes)), tuple(stores), tuple(dict.fromkeys(sources))))]
    )
    for reader, stage in zip(readers, rests):
        graph.restage(reader, [stage])
    if maker:
        graph.remove(maker)


def _moves_operands(graph: Graph, node: Node, stage: Stage, totals: Buffer, columns: Iterable[Buffer]) -> bool:
    """Has all else that its reductions read made before the node, if that is possible."""
    read = {x.buffer for x in expr.walk(stage.reductions) if isinstance(x, Load) and x.buffer is not totals}
    writers = sorted({x for buffer in read for x in graph.writers[buffer]}, key=lambda x: x.position)
    return read.isdisjoint(columns) and graph.precede(writers, node)


def fuse_running_totals(graph: Graph, results: Collection[Buffer], target: GpuTarget) -> None:
    for node in graph.in_order():
        match node.step:
            case Kernel(body=[Invocation(routine=Cumulative() as routine, types=[type]) as call]):
                shape, axis = type.shape, routine.axis
                lines = _Lines(*map(Axis, (product(shape[:axis]), shape[axis], product(shape[axis + 1 :]))))
                is_many = estimate(type.size) // max(estimate(shape[axis]), 1) >= _FEWEST_LINES * target.processors
                is_short = at_most(2, shape[axis]) and at_most(shape[axis], 2 * LONGEST_CHAIN)
                if (is_many or target.is_forced) and is_short and type.dtype.itemsize >= 4:
                    _fuse(graph, node, call, lines, results)
