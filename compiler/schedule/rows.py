"""Runs chains of stages a few rows at a time, so that what passes between them never leaves the cache.

A stage divides into n rows if each stores one n-th of its result. A reader joins a writer if each of its own rows
reads only the matching n-th. That covers softmax, layer norm, attention by head, and convolution and pooling by image.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from fjax.compiler.dims import Dim, divide_exactly, estimate, product
from fjax.compiler.expr import Buffer, Load, load, whole
from fjax.compiler.index import ZERO, Axis, Expr, Index, unflatten
from fjax.compiler.ir import memoized
from fjax.compiler.schedule.aliasing import Aliases
from fjax.compiler.schedule.graph import Graph, Node
from fjax.compiler.schedule.loops import Store
from fjax.compiler.schedule.machine import Machine
from fjax.compiler.schedule.stage import Stage, coalesce_axes, dense_digits, row_major, split_axes, volume
from fjax.compiler.schedule.tiling import choose_tiling, factors
from fjax.compiler.schedule.vectorize import vector_axis

_FEWEST_ROWS = 8  # Rows are the kernel's tasks.
_SMALLEST_ITERATIONS = 32_768  # Less work than this stays in the cache anyway.
_SMALLEST_ROW = 128
_ROW_BYTES = 16 * 1024  # Rows are joined up to this size, which spreads the latency of their reductions.
_HUGE_BYTES = 16 << 20  # Passing this much through memory, as long attention would, costs more than packing again.
_FEWEST_TILED_ROWS = 64  # What a row must leave of a contraction's own rows.
_MOST_STAGES = 24


def _stored_order(stage: Stage) -> list[Axis]:
    """The stage's axes, outermost first, if it writes each of its buffers whole and once; otherwise none."""
    if stage.ordered or any(store.combine or store.guard or store.buffer.size != stage.size for store in stage.stores):
        return []
    return dense_digits(stage.stores[0].offset, stage.axes) or []


@memoized
def _most_rows(stage: Stage, machine: Machine) -> Dim:
    """The finest division that leaves a stage its vectors and its tiles."""
    axes = _stored_order(stage)
    if not (axes and (operands := factors(stage)) and (tiling := choose_tiling(coalesce_axes(stage), machine))):
        vector = vector_axis(stage, machine)[0]
        is_needed = vector in axes[:-1] and estimate(axes[-1].extent) < _SMALLEST_ROW
        return product(axis.extent for axis in (axes[: axes.index(vector)] if vector and is_needed else axes))
    # Batch axes divide freely. Other rows share a panel, which each then reads again, or even packs again.
    scalars, vectors = sorted(operands, key=lambda read: axes[-1] in read.axes)
    is_shared = not tiling.packs and estimate(vectors.buffer.bytes) <= machine.cache_bytes // 4
    is_huge = max(estimate(buffer.bytes) for buffer in (scalars.buffer, stage.stores[0].buffer)) > _HUGE_BYTES
    panel = volume(stage.reduced) * estimate(axes[-1].extent) * vectors.dtype.itemsize
    fewest = _FEWEST_TILED_ROWS if is_shared or (is_huge and panel <= machine.cache_bytes) else math.inf
    rows: Dim = 1
    for position, axis in enumerate(axes):
        rest = volume(whole(other) for other in axes[position + 1 :] if other not in vectors.axes)
        if axis not in scalars.axes:
            break
        if axis not in vectors.axes and rest < fewest:
            most = int(estimate(axis.extent) * rest / fewest) if is_huge and isinstance(axis.extent, int) else 0
            return rows * next((parts for parts in range(most, 0, -1) if axis.extent % parts == 0), 1)
        rows = rows * axis.extent
    return rows


def _row_count(offset: Index, buffer: Buffer, axes: Sequence[Axis]) -> Dim:
    """The most rows, counted by leading axes, of which each touches only its own part of the buffer."""
    for count in range(len(axes), 0, -1):
        extents = [axis.extent for axis in axes[:count]]
        share = divide_exactly(buffer.size, product(extents))
        if share is not None:
            rest = offset - row_major(axes[:count]) * share
            if rest.axes.isdisjoint(axes[:count]) and rest.within(share):
                return product(extents)
    return 1


def _common(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    if a == 0:
        return b
    return a if divide_exactly(b, a) is not None else b if divide_exactly(a, b) is not None else 1


def _shared_rows(stages: Sequence[Stage], rows: Dim, stage: Stage, machine: Machine) -> Dim:
    """How many rows remain if `stage` joins `stages`, which have `rows`, or 0 if there are none yet."""
    axes, written = _stored_order(stage), {store.buffer for other in stages for store in other.stores}
    accesses: list[Store | Load] = [*stage.stores, *(read for read in stage.loads if read.buffer in written)]
    for access in accesses:
        rows = _common(rows, _row_count(access.offset, access.buffer, axes))
    return rows if rows == 1 else _common(rows, _most_rows(stage, machine))


def fuse_rows(graph: Graph, aliases: Aliases, machine: Machine) -> None:
    for node in graph.in_order():
        if len(node.stages) != 1 or node.overwrites:
            continue
        (stage,) = node.stages
        for other in graph.last_writers(node):
            stages = [*other.stages, stage]
            if not 1 < len(stages) <= _MOST_STAGES or other.overwrites or aliases.collide(other, node):
                continue
            if max(each.iterations for each in stages) < _SMALLEST_ITERATIONS:
                continue
            rows = other.rows if len(other.stages) > 1 else _shared_rows([], 0, other.stages[0], machine)
            rows = _shared_rows(other.stages, rows, stage, machine)
            fits = estimate(rows) >= _FEWEST_ROWS and _row_bytes(stages, rows) <= machine.cache_bytes // 2
            if fits and _coarsened(stages, rows) is not None and graph.absorb(other, node, stages):
                other.rows = rows
                break


def _row_bytes(stages: Sequence[Stage], rows: Dim) -> int:
    return max(estimate(store.buffer.bytes) for stage in stages for store in stage.stores) // estimate(rows)


def _coarsened(stages: Sequence[Stage], rows: Dim) -> Dim | None:
    """The number of rows after small ones are joined, or None if they stay too small to vectorise."""
    work = max(stage.iterations for stage in stages) // estimate(rows)
    if isinstance(rows, int):
        most = min(_ROW_BYTES // max(_row_bytes(stages, rows), 4 * work), rows // (2 * _FEWEST_ROWS))
        joined = next(count for count in range(max(most, 1), 0, -1) if rows % count == 0)
        rows, work = rows // joined, work * joined
    return rows if work >= _SMALLEST_ROW else None


def by_rows(node: Node, private: Collection[Buffer]) -> tuple[Axis, list[Stage], list[Buffer]]:
    """A node's row axis, its stages for one row, and the scratch that stands in for its `private` buffers."""
    rows = _coarsened(node.stages, node.rows)
    assert rows is not None
    row = Axis(rows)
    scratch = {b: Buffer(b.dtype, size) for b in private if isinstance(size := divide_exactly(b.size, rows), int)}
    stages = []
    for stage in node.stages:
        axes, count = _stored_order(stage), 0
        while (share := divide_exactly(product(axis.extent for axis in axes[:count]), rows)) is None:
            count += 1
        within = [] if share == 1 else [Axis(share)]
        at = unflatten(
            row.index * share + (within[0].index if within else ZERO), [axis.extent for axis in axes[:count]]
        )
        groups: dict[Axis, list[Axis]] = {axis: [] for axis in axes[:count]} | {axes[0]: within}
        stage = split_axes(stage.replace_axes(groups, dict(zip(axes, at))))
        local = lambda access: access.offset - row.index * scratch[access.buffer].size
        reads: dict[Expr, Expr] = {
            x: load(scratch[x.buffer], local(x), x.checked) for x in stage.loads if x.buffer in scratch
        }
        stage = stage.substitute(reads)
        stores = [
            replace(x, buffer=scratch[x.buffer], offset=local(x)) if x.buffer in scratch else x for x in stage.stores
        ]
        stages.append(replace(stage, stores=tuple(stores)))
    return row, stages, list(scratch.values())
