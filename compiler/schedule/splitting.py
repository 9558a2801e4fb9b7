"""Splits long reductions into partial results, for accuracy and so that threads can share them.

The blocks depend on shapes alone and are combined in order, so results do not depend on the number of threads.
"""

from __future__ import annotations

from dataclasses import replace

from fjax.compiler.dims import estimate, product
from fjax.compiler.expr import Buffer, Reduce, load, whole
from fjax.compiler.index import Axis, Expr
from fjax.compiler.schedule.loops import Store
from fjax.compiler.schedule.machine import Machine
from fjax.compiler.schedule.stage import Stage, coalesce_axes, partition, row_major, spacing, volume
from fjax.compiler.schedule.tiling import choose_tiling, task_rows
from fjax.compiler.schedule.vectorize import PARALLEL_CYCLES, TASK_CYCLES, register_lanes, vector_axis

_LONGEST_CHAIN = 512  # Additions in a row into one float32 accumulator. This many lose about 4e-6 at worst.
_SHORTEST_CHAIN = 32
_WANTED_TASKS = 16
_SHORTEST_DEPTH = 256  # Of a contraction's block: below it, adding up the partial results costs over 2%.


def _block_size(stage: Stage, machine: Machine) -> int | None:
    """How many terms each partial result should take, or None to leave the reduction whole."""
    terms, results = volume(stage.reduced), volume(stage.spans)
    if tiling := choose_tiling(stage, machine):
        # Blocks of rows can be shared out too, but each reads all of the other operand.
        tasks = results / (tiling.width * min(task_rows(tiling), max(terms // 16, tiling.height)))
        wanted = min(_WANTED_TASKS / max(tasks, 1), tiling.cycles / PARALLEL_CYCLES)
        return max(int(terms / wanted), _SHORTEST_DEPTH) if tasks < 4 and wanted >= 2 else None
    axis, cycles, _ = vector_axis(stage, machine)
    lanes = 4 * register_lanes(stage, machine)
    is_across = axis is not None and axis not in stage.axes
    chains = min(lanes, estimate(axis.extent)) if axis and is_across else 1
    tasks = results if is_across else -(-results // lanes)
    size = _LONGEST_CHAIN * chains
    if tasks < _WANTED_TASKS and cycles > 2 * PARALLEL_CYCLES:
        size = min(size, max(int(terms * 4 * TASK_CYCLES / cycles), _SHORTEST_CHAIN * chains))
    return size


def split_reduction(stage: Stage, machine: Machine) -> list[Stage]:
    if volume(stage.reduced) < 2 * _SHORTEST_CHAIN:
        return [stage]
    size = _block_size(coalesce_axes(stage), machine)
    if size is None or volume(stage.reduced) < 2 * size:
        return [stage]
    leading = max(stage.loads, key=lambda read: (len(read.axes), estimate(read.buffer.size)), default=None)
    spans = sorted(stage.reduced, key=lambda span: -spacing(leading.offset, span.axis) if leading else 0)
    cut = partition(spans, size)
    if not cut.outer or not cut.inner or not all(span.is_whole for span in cut.outer):
        return [stage]

    # The partial results are laid out as the whole ones are, one block after another.
    axes = sorted(stage.axes, key=lambda axis: -spacing(stage.stores[0].offset, axis))
    blocks = [span.axis for span in cut.outer]
    block, count = Axis(product(axis.extent for axis in blocks)), product(axis.extent for axis in blocks + axes)
    buffers = {reduction: Buffer(reduction.dtype, count) for reduction in stage.reductions}
    stores = tuple(Store(buffer, row_major(blocks + axes), reduction) for reduction, buffer in buffers.items())
    partial = replace(stage, stores=stores).substitute(cut.mapping, cut.outer + stage.spans, cut.inner)
    totals: dict[Expr, Expr] = {
        reduction: Reduce.intern(reduction.name, (whole(block),), load(buffer, row_major([block, *axes])))
        for reduction, buffer in buffers.items()
    }
    return [partial, *split_reduction(stage.substitute(totals), machine)]
