"""Loops for maps, reductions and scatters: which axis fills the vector, in what order the others run, and the tasks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fjax.compiler import dtypes, expr
from fjax.compiler.dims import estimate, product
from fjax.compiler.expr import Apply, Buffer, Load, Lookup, Reduce, Span, load
from fjax.compiler.index import Axis, Expr, Index
from fjax.compiler.ir import memoized
from fjax.compiler.lists import chosen, others
from fjax.compiler.schedule.cpu.cores import Core
from fjax.compiler.schedule.loops import Loop, Nest, Statement, Store, Transposition, with_lanes
from fjax.compiler.schedule.splitting import LONGEST_CHAIN
from fjax.compiler.schedule.stage import (
    Stage,
    coalesce_axes,
    instruction_costs,
    is_copy,
    partition,
    row_major,
    spacing,
    unit_axis,
    volume,
)

# Costs are in cycles, and need only rank the choices.
_INSTRUCTION = 0.4
_GATHERED_LANE = 1.5
_SCATTERED_LANE = 3
_HORIZONTAL = 5  # Combining the lanes of an accumulator.
_TRANSPOSED_ELEMENT = 0.4
_EXTRA_STAGE = 100
_CACHED_ELEMENTS = 100_000
_UNCACHED_ELEMENT = 0.3  # Writing a larger copy out, and reading it back.
LARGEST_SHUFFLED_STRIDE = 4  # Up to this stride, a wide load and a shuffle beat a gather.
TASK_CYCLES = 2000  # Claiming a task and finding its position takes about 50.
PARALLEL_CYCLES = 12_000  # Below this, fetching operands from another core's cache costs what a second thread gains.
_ACCUMULATORS = 4  # Independent sums hide the latency of an addition.
_SHORTEST_UNROLLED = 32
_MOST_UNROLLED_NODES = 150
_MASKED_PENALTY = 2  # What the model leaves out of a loop whose every store is partial.
STREAMS = 8  # Rows that are read side by side. At 4 KiB apart, more overflow a set of the first cache, and lose 30%.
_STREAMED_COLUMNS = 2048
_OWNERS = 4  # Each reads every index again.
_OWNED_ROW_CYCLES = 60  # Plain sums of 32 or 64 floats for each index ran 15% slower that way.
_STRIP = 256
_UNALIGNED_RUN = 64  # Rows of any length start within a cache line, which short pieces of them would fetch twice.
_LIGHT_BODY = 24  # A loop with more instructions than this is not bound by that latency.


class Schedule(NamedTuple):
    tasks: tuple[Span, ...]
    body: tuple[Statement, ...]
    scratch: tuple[Buffer, ...]
    cycles: float


def register_lanes(stage: Stage, core: Core) -> int:
    values = [node.dtype for node in stage.nodes if isinstance(node, Apply | Load) and node.axes]
    return min(map(core.lanes, [*values, stage.stores[0].buffer.dtype]))


def _load_cycles(read: Load, axis: Axis, lanes: int) -> float:
    stride = read.offset.stride(axis)
    if isinstance(stride, int) and -1 <= stride <= LARGEST_SHUFFLED_STRIDE:
        return (1 if stride <= 1 else 1.5 * stride) + read.checked
    return lanes * _GATHERED_LANE


def _store_cycles(offset: Index, axis: Axis, lanes: int) -> float:
    stride = offset.stride(axis)
    if isinstance(stride, int) and 1 <= stride <= LARGEST_SHUFFLED_STRIDE:
        return 1 if stride == 1 else 2 * stride
    return lanes * _SCATTERED_LANE


def interleaved(stores: Sequence[Store], axis: Axis) -> list[list[Store]]:
    """Groups of strided stores that fill each other's gaps, as those of x, y and z do, in the order of memory."""
    plain = {(x.buffer, x.offset): x for x in stores if x.offset.stride(axis) != 1 and not (x.combine or x.guard)}
    groups = []
    for buffer, offset in list(plain):
        if isinstance(stride := offset.stride(axis), int) and 1 < stride <= LARGEST_SHUFFLED_STRIDE:
            keys = [(buffer, offset + number) for number in range(stride)]
            groups += [list(map(plain.pop, keys))] if all(key in plain for key in keys) else []
    return groups


def short_column(stage: Stage) -> Axis | None:
    """The axis along which the stage stores, if it is too short for a vector and the next axis follows on from it."""
    column = unit_axis(stage.stores[0].offset, stage.whole_axes())
    if column is None or stage.reduced or stage.ordered or column.extent not in range(2, LARGEST_SHUFFLED_STRIDE + 1):
        return None
    long = [axis for axis in stage.axes if estimate(axis.extent) >= _SHORTEST_UNROLLED]
    follows = any(all(x.offset.stride(axis) == column.extent for x in stage.stores) for axis in long)
    return column if follows and len(stage.nodes) <= _MOST_UNROLLED_NODES else None


@memoized
def unrolled(stage: Stage, core: Core) -> Stage:
    """The stage with a store for each position of its short column, if it has one, and if that is quicker."""
    if (column := short_column(stage)) is None:
        return stage
    parts = [stage.restricted(column, range(number, number + 1)) for number in range(estimate(column.extent))]
    joined = coalesce_axes(replace(parts[0], stores=tuple(store for part in parts for store in part.stores)))
    return joined if vector_axis(joined, core)[1] < _MASKED_PENALTY * vector_axis(stage, core)[1] else stage


def _copy_cycles(stage: Stage, read: Load, axis: Axis, lanes: int) -> float:
    """The cost of copying what a load reads to a buffer that is contiguous along `axis`."""
    spans = [span for span in stage.spans + stage.reduced if span.axis in read.axes]
    if read.checked or not stage.has_strides(read.offset) or not all(span.is_whole for span in spans) or is_copy(stage):
        return math.inf
    source = unit_axis(read.offset, (span.axis for span in spans))
    each = _TRANSPOSED_ELEMENT / _block_share(source, axis, lanes) if source else math.inf
    traffic = _UNCACHED_ELEMENT if volume(spans) > _CACHED_ELEMENTS else 0
    return _EXTRA_STAGE + volume(spans) * (min(each, _GATHERED_LANE) + traffic)


def cycles_along(stage: Stage, axis: Axis | None, lanes: int, may_copy: bool) -> tuple[float, list[Load]]:
    """The stage's cost with `axis` in the vector, and the loads that are then better served by a rearranged copy."""
    reduced = {span.axis for span in stage.reduced}
    extent = estimate(axis.extent) if axis else 1
    per_vector, used = -(-extent // lanes) / extent, min(extent, lanes)
    total, copied, costs, results = stage.iterations * per_vector, [], instruction_costs(), volume(stage.spans)

    def runs(axes: frozenset[Axis]) -> float:
        count = results if reduced.isdisjoint(axes) else stage.iterations
        if axis in axes:
            return count * per_vector
        return count if axis in reduced and reduced.isdisjoint(axes) else count / extent

    for node in stage.nodes:
        if isinstance(node, Apply) and node.axes:
            total += runs(node.axes) * costs.get(node.name, 1) * _INSTRUCTION
        elif isinstance(node, Load) and node.axes:
            direct = runs(node.axes) * (_load_cycles(node, axis, used) if axis else 1)
            stride = node.offset.stride(axis) if axis else 0
            by_copy = math.inf
            if may_copy and axis and stride not in (0, 1):
                by_copy = _copy_cycles(stage, node, axis, lanes) + runs(node.axes)
            total += min(direct, by_copy)
            copied += [node] * (by_copy < direct)
    grouped = [store for group in interleaved(stage.stores, axis) for store in group] if axis else []
    for store in stage.stores:
        each = 3 if store in grouped else _store_cycles(store.offset, axis, used) if axis else 1
        total += runs(store.offset.axes) * each
    if axis in reduced:
        total += volume(stage.spans) * _HORIZONTAL * len(stage.reductions)
    elif reduced and extent < _ACCUMULATORS * lanes:
        total += stage.iterations * per_vector  # Too few accumulators to hide the latency.
    return total, copied


@memoized
def vector_axis(stage: Stage, core: Core, may_copy: bool = False) -> tuple[Axis | None, float, list[Load]]:
    """The cheapest axis, with `cycles_along` it. Lanes of a scatter must not collide, so they need a fixed stride."""
    lanes = register_lanes(stage, core)
    barred = stage.counting.union([axis for axis in stage.axes if axis in stage.ordered][:-1])  # It runs innermost.
    axes = [axis for axis in stage.axes if axis not in barred and all(x.offset.stride(axis) for x in stage.stores)]
    candidates = [*reversed(axes), *(span.axis for span in reversed(stage.reduced)), None]
    return min(
        ((axis, *cycles_along(stage, axis, lanes, may_copy)) for axis in candidates), key=lambda choice: choice[1]
    )


def _block_share(rows: Axis, columns: Axis, lanes: int) -> float:
    """How much of the square blocks that would transpose two axes is used."""
    return math.prod(n / (-(-n // lanes) * lanes) for n in (estimate(rows.extent), estimate(columns.extent)))


def transposed_axes(stage: Stage, core: Core) -> tuple[Axis, Axis] | None:
    """For a copy that is best done by transposing square blocks, the contiguous axes of its source and target."""
    store, read = stage.stores[0], stage.stores[0].value
    if not is_copy(stage) or not isinstance(read, Load):
        return None
    rows, columns = unit_axis(read.offset, stage.axes), unit_axis(store.offset, stage.axes)
    if not rows or not columns or rows is columns or short_column(stage):
        return None
    if estimate(rows.extent) <= LARGEST_SHUFFLED_STRIDE and read.offset.stride(columns) == rows.extent:
        return None
    return (rows, columns) if _block_share(rows, columns, core.lanes(read.dtype)) >= 0.25 else None


def _lanes(stage: Stage, axis: Axis, core: Core) -> int:
    """More lanes than a register has unroll the loop."""
    lanes, extent = register_lanes(stage, core), estimate(axis.extent)
    costs = instruction_costs()
    work = sum(costs.get(node.name, 1) for node in stage.nodes if isinstance(node, Apply) and axis in node.axes)
    is_reduced = axis not in stage.axes
    if stage.reductions and work <= _LIGHT_BODY and dtypes.kind(stage.reductions[0].dtype) == "f":
        wanted = lanes * max(_ACCUMULATORS // len(stage.reductions), 2)
        while lanes < wanted and extent >= (4 if is_reduced else 2) * lanes:
            lanes *= 2
    while lanes > 2 and lanes // 2 >= extent and isinstance(axis.extent, int):
        lanes //= 2
    return lanes


def _leading_access(stage: Stage, spans: Sequence[Span]) -> Index:
    """The offset of the largest access, whose order in memory the loops should follow."""
    accesses = [(store.offset, store.buffer) for store in stage.stores] + [(x.offset, x.buffer) for x in stage.loads]
    axes = {span.axis for span in spans}
    return max(accesses, key=lambda access: (len(access[0].axes & axes), estimate(access[1].bytes)))[0]


def _in_loop_order(stage: Stage, spans: Sequence[Span], last: Sequence[Axis | None]) -> list[Span]:
    """Outermost first: axes that run in any order, by the stride of the largest access; ordered ones; then `last`."""
    leading = _leading_access(stage, spans)
    key = lambda span: (1, 0) if span.axis in stage.ordered else (0, -spacing(leading, span.axis))
    rest = sorted((span for span in spans if span.axis not in last), key=key)
    return rest + [span for axis in last for span in spans if span.axis is axis]


def _in_strips(stage: Stage, leading: Index, lanes: int) -> Stage:
    """Cuts a long innermost loop into strips, if outer loops would otherwise return to the same cache lines."""
    *outer, last = stage.spans
    closer = [0 < spacing(leading, span.axis) < spacing(leading, last.axis) for span in outer]
    cut = partition([last], _STRIP, {last.axis: lanes})
    if stage.ordered or True not in closer or not cut.mapping:
        return stage
    return stage.substitute(cut.mapping, [*others(outer, closer), *cut.outer, *chosen(outer, closer), *cut.inner])


def _tasks(stage: Stage, cycles: float, multiples: Mapping[Axis, int], kept: int = 0) -> tuple[tuple[Span, ...], Stage]:
    """Splits off the outer loops as tasks, but never the last `kept`. Returns them, and the stage over the rest."""
    spans = stage.spans
    free = next((position for position, span in enumerate(spans) if span.axis in stage.ordered), len(spans) - kept)
    uncut = {span.axis: estimate(span.axis.extent) for span in spans if not span.count.axes.isdisjoint(stage.axes)}
    cut = partition(spans[:free], max(int(TASK_CYCLES * volume(spans[:free]) / cycles), 1), {**multiples, **uncut})
    return cut.outer, stage.substitute(cut.mapping, [*cut.inner, *spans[free:]])


def _by_destination(stage: Stage, cycles: float) -> tuple[Span, Stage] | None:
    """Tasks for a scatter of rows. Each goes through all indices in order, and applies those that it owns."""
    terms = [term for term in stage.stores[0].offset.children if not term.axes.isdisjoint(stage.ordered)]
    if not terms or not all(isinstance(term, Lookup) for term in terms) or cycles < _OWNERS * PARALLEL_CYCLES:
        return None
    cut = 1 + max(number for number, axis in enumerate(stage.axes) if axis in stage.ordered | terms[0].axes)
    if cut == len(stage.spans) or cycles / volume(stage.spans[:cut]) < _OWNED_ROW_CYCLES:
        return None
    owner, row = Axis(_OWNERS), terms[0].index % _OWNERS
    owns = expr.apply("eq", *(expr.position(x, dtypes.INT64) for x in (row, owner.index)), dtype=dtypes.BOOL)
    gate = Span(Axis(1), expr.lookup(expr.convert(owns, dtypes.INT64), 1))  # A loop of one turn or none.
    return expr.whole(owner), replace(stage, spans=(*stage.spans[:cut], gate, *stage.spans[cut:]))


def is_parallel(stage: Stage, cycles: float) -> bool:
    return cycles >= PARALLEL_CYCLES or not all(isinstance(axis.extent, int) for axis in stage.axes)


def is_unbounded_sum(reductions: Sequence[Reduce]) -> bool:
    """Such a sum may be far longer than `splitting` expected, so each block of it is added up on its own first."""
    is_symbolic = any(not isinstance(span.axis.extent, int) for x in reductions for span in x.spans)
    return is_symbolic and any(x.name == "add" and dtypes.kind(x.dtype) == "f" for x in reductions)


def schedule_loops(stage: Stage, core: Core, parallel: bool) -> Schedule:
    if transposed := transposed_axes(stage, core):
        return _schedule_transposition(stage, transposed, core, parallel)
    stage = unrolled(stage, core)
    axis, cycles, _ = vector_axis(stage, core)
    if parallel and axis in stage.axes and _is_far_apart(stage, axis, core):
        return _schedule_streams(stage, axis, core, cycles)
    lanes, is_outer = _lanes(stage, axis, core) if axis else 1, axis in stage.axes
    reduced = _in_loop_order(stage, stage.reduced, [axis])
    blocks: dict[Axis, Index] = {}
    if is_unbounded_sum(stage.reductions):
        across = 1 if is_outer else lanes
        cut = partition(reduced, LONGEST_CHAIN * across, {reduced[-1].axis: across})
        reduced, blocks = [*cut.outer, *cut.inner], cut.mapping
    stage = stage.substitute(
        blocks,
        _in_loop_order(stage, stage.spans, [axis]),
        with_lanes(reduced, lanes) if reduced and not is_outer else reduced,
    )
    if is_outer:
        stage = _in_strips(stage, _leading_access(stage, stage.spans), lanes)
    tasks: tuple[Span, ...] = ()
    if parallel and is_parallel(stage, cycles):
        tasks, stage = _tasks(stage, cycles, {stage.axes[-1]: lanes} if is_outer else {})
        if volume(tasks) < _OWNERS and is_outer and (owned := _by_destination(stage, cycles / volume(tasks))):
            tasks, stage = (*tasks, owned[0]), owned[1]
    return Schedule(
        tasks, (Nest(with_lanes(stage.spans, lanes) if is_outer else stage.spans, stage.stores),), (), cycles
    )


def is_streamed(read: Load, spans: Sequence[Span], core: Core) -> bool:
    """Whether each step along the spans reads another page of an array that is too large for a core's own cache."""
    gaps = [spacing(read.offset, span.axis) * read.dtype.itemsize for span in spans]
    return (
        min(gaps, default=0) >= 2048
        and volume(spans) >= 4 * STREAMS
        and estimate(read.buffer.bytes) > 2 * core.cache_bytes
    )


def _is_far_apart(stage: Stage, axis: Axis, core: Core) -> bool:
    is_regular = not stage.counting or (len(stage.reduced) == 1 and all(span.is_whole for span in stage.spans))
    is_plain = not stage.ordered and all(x.axes >= set(stage.axes) for x in stage.reductions) and is_regular
    return is_plain and any(x.offset.stride(axis) == 1 and is_streamed(x, stage.reduced, core) for x in stage.loads)


def _schedule_streams(stage: Stage, axis: Axis, core: Core, cycles: float) -> Schedule:
    """A sum down long rows. Narrow strips would wait for memory, so a task adds a few rows at a time to scratch."""
    spans = _in_loop_order(stage, stage.spans, [axis])
    columns = partition(spans[-1:], _STREAMED_COLUMNS if volume(spans) > 8 * _STREAMED_COLUMNS else 512, {axis: 64})
    rows = partition(_in_loop_order(stage, stage.reduced, []), STREAMS)
    stage = stage.substitute(columns.mapping | rows.mapping, columns.inner, rows.inner)
    offset, size = row_major(stage.axes), product(each.extent for each in stage.axes)
    totals: dict[Expr, Load] = {x: load(Buffer(x.dtype, size), offset) for x in stage.reductions}
    starts = [
        Store(totals[x].buffer, offset, expr.const(expr.identity(x.name, x.dtype), x.dtype)) for x in stage.reductions
    ]
    sums = [Store(totals[x].buffer, offset, x, x.name) for x in stage.reductions]
    parts = replace(stage, stores=tuple(starts)), replace(stage, stores=tuple(sums)), stage.substitute(totals)
    first, each, last = (schedule_loops(part, core, parallel=False).body for part in parts)
    scratch = tuple(total.buffer for total in totals.values())
    return Schedule((*spans[:-1], *columns.outer), (*first, Loop(rows.outer, each), *last), scratch, cycles)


def _schedule_transposition(stage: Stage, axes: tuple[Axis, Axis], core: Core, parallel: bool) -> Schedule:
    read = stage.stores[0].value
    assert isinstance(read, Load)
    cycles, lanes, tasks = stage.iterations * _TRANSPOSED_ELEMENT, register_lanes(stage, core), tuple[Span, ...]()
    stage = _in_strips(stage.substitute({}, _in_loop_order(stage, stage.spans, axes)), read.offset, lanes)
    if parallel and is_parallel(stage, cycles) and isinstance(stage.axes[-1].extent, int):  # Or tasks would cut it.
        run = lanes if isinstance(axes[0].extent, int) else _UNALIGNED_RUN
        width = stage.axes[-1].extent  # A symbolic one would be cut, which would leave a task no block of rows.
        multiples = {axes[0]: run, stage.axes[-1]: estimate(width)}
        tasks, stage = _tasks(stage, cycles, multiples, kept=0 if isinstance(width, int) else 1)
    (*outer, rows, columns), (store,) = stage.spans, stage.stores
    assert isinstance(store.value, Load)
    block = Transposition(load(store.buffer, store.offset), store.value, rows, columns)
    return Schedule(tasks, (Loop(tuple(outer), (block,)),), (), cycles)
