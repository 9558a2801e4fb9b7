"""Loops for contractions. Matmul, the convolution and both its gradients differ only in their strides.

One operand is read as vectors along a column axis, and the other as scalars along row axes. A task takes one panel
of columns and a block of rows. It sums them tile by tile into scratch, and then runs the epilogue over that.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fjax.compiler import dtypes, expr
from fjax.compiler.dims import estimate, product
from fjax.compiler.expr import Apply, Buffer, Load, Span, Substitution, load
from fjax.compiler.index import ZERO, Axis, Index, constant, flatten, weighted_sum
from fjax.compiler.schedule.loops import Loop, Statement, Store, Tile
from fjax.compiler.schedule.machine import Machine
from fjax.compiler.schedule.stage import Stage, coalesce_axes, partition, spacing, unit_axis, volume
from fjax.compiler.schedule.vectorize import Schedule, is_parallel, schedule_loops, vector_axis

_MOST_ROWS = 14  # More would gain nothing, and rows 4 KiB apart compete for one set of the first cache.
_MOST_VECTORS = 8
_LATENCY = 4  # Of a multiply-add, two of which start each cycle.
_ROW_CYCLES = 4  # An epilogue starts new cache lines on each row, so wide tiles stream better than tall ones.
_DEPTH = 256  # Terms summed before moving on to the next tile, so that the panel stays in the private cache.
_ACCUMULATOR_BYTES = 128 * 1024
_PACKED_FROM_TILES = 4  # A strided panel is copied to scratch if at least this many tiles read it.
_WANTED_TASKS = 16
_SMALLEST_TASK_CYCLES = 4000


class Tiling(NamedTuple):
    cycles: float
    scalars: Load
    vectors: Load
    column: Axis
    row: Axis | None
    width: int  # Of a tile, in elements.
    height: int
    packs: bool


def factors(stage: Stage) -> tuple[Load, Load] | None:
    """The operands, if the stage is one sum of products of strided loads."""
    if len(stage.reductions) != 1 or stage.reductions[0].name != "add" or stage.reductions[0].dtype == dtypes.BOOL:
        return None
    match stage.reductions[0].body:
        case Apply(name="mul", children=(Load() as left, Load() as right)):
            if all(stage.has_strides(x.offset) and not x.checked for x in (left, right)):
                return left, right
    return None


def _row_axes(stage: Stage, scalars: Load, vectors: Load) -> list[Span]:
    rows = [span for span in stage.spans if span.axis in scalars.axes and span.axis not in vectors.axes]
    return sorted(rows, key=lambda span: -spacing(stage.stores[0].offset, span.axis))


def tilings(stage: Stage, column: Axis, machine: Machine) -> Iterator[Tiling]:
    """The ways to tile a stage with `column` in the vectors."""
    operands = factors(stage)
    if operands is None or (column in operands[0].axes) == (column in operands[1].axes):
        return
    scalars, vectors = operands if column in operands[1].axes else operands[::-1]
    lanes, depth = machine.lanes(vectors.dtype), volume(stage.reduced)
    rows, needed = _row_axes(stage, scalars, vectors), -(-estimate(column.extent) // lanes)
    batches = volume(stage.spans) / volume(rows) / estimate(column.extent)
    is_contiguous = vectors.offset.stride(column) == 1
    nearest = min(spacing(vectors.offset, span.axis) for span in stage.reduced)
    for count in range(1, min(needed, _MOST_VECTORS) + 1):
        tallest = min((machine.vector_registers - count - 1) // count, _MOST_ROWS)

        def tile_cycles(height: int, count: int = count) -> float:
            step = max(height * count / 2, (height + count) * 0.6, _LATENCY, count * lanes / 8) + 0.03 * height + 0.2
            return height and depth * step + height * (2 * count + _ROW_CYCLES) + 20

        for row in [span.axis for span in reversed(rows)] or [None] if tallest else []:
            extent = estimate(row.extent) if row else 1
            height = -(-extent // -(-extent // tallest))
            panel = (extent // height * tile_cycles(height) + tile_cycles(extent % height)) * volume(rows) / extent
            if row and spacing(scalars.offset, row) * scalars.dtype.itemsize % 2048 == 0 and height > 8:
                panel *= 1.2
            panel *= 1 + (0.01 if row is not rows[-1].axis else 0) if rows else 1
            packs = not is_contiguous or (nearest > 2 * count * lanes and volume(rows) >= _PACKED_FROM_TILES * height)
            if packs:
                blocks = -(-volume(rows) * count * lanes * 4 // _ACCUMULATOR_BYTES)
                panel += blocks * depth * count * (2 if is_contiguous else lanes * (0.5 if nearest == 1 else 1.5))
            yield Tiling(
                panel * -(-needed // count) * batches, scalars, vectors, column, row, count * lanes, height, packs
            )


def choose_tiling(stage: Stage, machine: Machine) -> Tiling | None:
    """The best tiling along the axis on which the stage stores, unless plain loops would do better."""
    column = unit_axis(stage.stores[0].offset, stage.axes)
    best = min(tilings(stage, column, machine), key=lambda tiling: tiling.cycles, default=None) if column else None
    return best if best and best.cycles < vector_axis(stage, machine)[1] else None


def task_rows(tiling: Tiling) -> int:
    """The most rows that one task accumulates."""
    return _ACCUMULATOR_BYTES // (tiling.width * tiling.vectors.dtype.itemsize)


def _offset(spans: Iterable[Span]) -> Index:
    axes = [span.axis for span in spans]
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])


def schedule_tiles(stage: Stage, tiling: Tiling, machine: Machine, parallel: bool) -> Schedule:
    dtype, width, height = tiling.vectors.dtype, tiling.width, tiling.height
    rows = _row_axes(stage, tiling.scalars, tiling.vectors)
    rows.sort(key=lambda span: span.axis is tiling.row)
    batch = [span for span in stage.spans if span not in rows and span.axis is not tiling.column]

    extent = tiling.column.extent
    panel, lane = Axis(-(-extent // width) if isinstance(extent, int) else extent), Axis(width)
    first = ZERO if panel.extent == 1 else panel.index * width
    panels = [Span(panel, constant(extent + width - 1) // width)] if panel.extent != 1 else []
    columns = Span(lane, (extent - first).capped(width), width)

    most_rows, parallel = task_rows(tiling), parallel and is_parallel(stage, tiling.cycles)
    if parallel:  # Every block of rows packs its panel again, so those are kept taller.
        blocks = min(_WANTED_TASKS, tiling.cycles / _SMALLEST_TASK_CYCLES) / volume([*batch, *panels])
        fewest = (8 if tiling.packs else 1) * height
        most_rows = min(most_rows, max(int(volume(rows) / max(blocks / (2 if tiling.packs else 1), 1)), fewest))
    row_cut = partition(rows, most_rows, {tiling.row: height} if tiling.row else {})
    reduced = sorted(
        stage.reduced,
        key=lambda span: (-spacing(tiling.vectors.offset, span.axis), -spacing(tiling.scalars.offset, span.axis)),
    )
    depth_cut = (
        partition(reduced, _DEPTH) if volume(row_cut.inner) > height or tiling.packs else partition(reduced, 8 * _DEPTH)
    )
    mapping = {tiling.column: first + lane.index, **row_cut.mapping, **depth_cut.mapping}
    scalars, vectors = map(Substitution(mapping), (tiling.scalars, tiling.vectors))

    sums = Buffer(dtype, product(span.axis.extent for span in row_cut.inner) * width)
    into, scratch, block = load(sums, _offset([*row_cut.inner, columns])), [sums], list[Statement]()
    read = columns
    if tiling.packs:
        used = [span for span in depth_cut.inner if span.axis in vectors.axes]
        packed = Buffer(dtype, product(span.axis.extent for span in used) * width)
        copy = Stage((*used, columns._replace(lanes=1)), (Store(packed, _offset([*used, columns]), vectors),))
        block += schedule_loops(coalesce_axes(copy), machine, parallel=False).body
        vectors, read = load(packed, copy.stores[0].offset), Span(lane, constant(width), width)
        scratch.append(packed)
    later = expr.not_negative(weighted_sum((span.axis.index, 1) for span in depth_cut.outer) - 1)

    def tiles(count: Index, tall: int, start: Index) -> list[Statement]:
        """`count` tiles of `tall` rows, from the row `start` on."""
        step, row = Axis(row_cut.inner[-1].axis.extent if rows else 1), Axis(tall)
        place = Substitution({row_cut.inner[-1].axis: start + step.index * tall + row.index} if rows else {})
        tile = Tile(place(into), place(scalars), vectors, row, read, depth_cut.inner, later)
        return [] if count is ZERO else [Loop((Span(step, count),), (tile,))]

    count = row_cut.inner[-1].count if rows else constant(1)
    # Blocks are whole tiles but for the last, whose remainder is the axis's. A symbolic one goes row by row.
    left_over = tiling.row.extent % height if tiling.row and isinstance(tiling.row.extent, int) else 1
    by_tile = tiles(count // height, height, ZERO)
    if left_over and height > 1:
        by_tile += tiles(count % height // left_over, left_over, count // height * height)
    block.append(Loop(row_cut.inner[:-1], tuple(by_tile)))

    epilogue = stage.substitute({stage.reductions[0]: into, **mapping}, [*row_cut.inner, columns._replace(lanes=1)])
    finish = schedule_loops(coalesce_axes(epilogue), machine, parallel=False)
    body = (Loop(depth_cut.outer, tuple(block)), *finish.body)
    outer = (*batch, *(panels + list(row_cut.outer) if tiling.packs else list(row_cut.outer) + panels))
    cycles = tiling.cycles + finish.cycles * volume(outer)
    return (
        Schedule(outer, body, tuple(scratch), cycles)
        if parallel
        else Schedule((), (Loop(outer, body),), tuple(scratch), cycles)
    )
