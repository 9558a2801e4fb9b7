"""Implicit GEMM. Matmul, the convolution and both its gradients are all a product of two matrices never stored.

The axes that only one operand varies along count as its rows, and all reduced axes as the depth. Threads compute the
elements of both as they fetch them, so windows, padding and conversions cost no memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fjax.compiler.expr import Apply, Buffer, Load, Span, walk
from fjax.compiler.index import ZERO, Expr
from fjax.compiler.ir import memoized
from fjax.compiler.schedule.gpu.spreading import THREADS, by_spacing, leading_load, running_totals, tiles, widest_lanes
from fjax.compiler.schedule.gpu.target import GpuTarget
from fjax.compiler.schedule.loops import Contraction, Panel
from fjax.compiler.schedule.stage import Stage, spacing, volume
from fjax.compiler.symbolic.dims import estimate, product

_NARROWEST = 4  # With fewer rows or columns, memory bounds a product however it is tiled, and teams read it best.
_LARGE_OPERAND = 1 << 20  # But teams would read an operand once for each, which for so many elements costs more.
_SHALLOWEST = 8
_FEWEST_PRODUCTS = 16_384
_FEWEST_IN_MATRIX = 4096  # Products in each of a stack. With fewer, most of even the smallest tile is padding.
_DEEPEST = 8192  # Terms in one float32 total, as in the reference back end.
_WIDTHS = (8, 16, 32, 64, 128, 256)
# Costs are in cycles of one multiprocessor. They follow from its published rates, and are not measured.
_MULTIPLY_ADDS_PER_CYCLE = 128
_SHARED_WORDS_PER_CYCLE = 64  # Half of a warp's reads are broadcasts.
_FETCH = 0.15  # An element's index arithmetic, load and stash.
_LATENCY = 500  # Of one step along the depth, when no other block is there to hide the memory latency.
_SECOND_KERNEL = 5000
_SPLIT_MARGIN = 1.2  # A split must gain more than the model may be wrong by.
_BYTES_PER_CYCLE = 1500  # Of all memory traffic.


class Matrices(NamedTuple):
    """A stage as a stack of products. The result is contiguous along the last of `columns`, if along any."""

    left: Expr
    right: Expr
    batch: tuple[Span, ...]
    rows: tuple[Span, ...]
    columns: tuple[Span, ...]


class _Shape(NamedTuple):
    """Of a block's tile, and of each thread's share."""

    height: int
    width: int
    depth: int
    rows: int
    columns: int


@memoized
def matrices(stage: Stage) -> Matrices | None:
    """The stage's operands, if it is a sum of products that is worth tiles."""
    if (found := any_matrices(stage)) is None or volume(stage.reduced) < _SHALLOWEST:
        return None
    (few, _), (many, large) = sorted(
        [(volume(found.rows), found.left), (volume(found.columns), found.right)], key=lambda side: side[0]
    )
    is_short = all(x.dtype.itemsize <= 2 for x in _loads(large) if stage.reduced[-1].axis in x.axes)
    if few < _NARROWEST and not (is_short and volume(found.batch) * many * volume(stage.reduced) >= _LARGE_OPERAND):
        return None
    is_small = stage.iterations < _FEWEST_PRODUCTS or few * many * volume(stage.reduced) < _FEWEST_IN_MATRIX
    return None if is_small or many < _NARROWEST else found


def any_matrices(stage: Stage) -> Matrices | None:
    """The stage's operands, if it is a sum of products with both rows and columns."""
    if running_totals(stage):
        return None
    match stage.reductions:
        case [total] if total.name == "add" and isinstance(total.body, Apply) and total.body.name == "mul":
            stored = stage.stores[0].offset
        case _:
            return None
    own = lambda x, other: [span for span in stage.spans if span.axis in x.axes - other.axes - stage.counting]
    nearest = lambda spans: min((spacing(stored, span.axis) for span in spans), default=0)
    left, right = total.body.children
    if nearest(own(left, right)) < nearest(own(right, left)):
        left, right = right, left
    rows, columns = own(left, right), own(right, left)
    if min(volume(rows), volume(columns)) < 2 or not all(span.is_whole for span in rows + columns):
        return None
    batch = [span for span in stage.spans if span not in rows and span not in columns]
    return Matrices(left, right, *(tuple(by_spacing(spans, stored)) for spans in (batch, rows, columns)))


def _shapes(itemsize: int) -> Iterator[_Shape]:
    for height, width in itertools.product(_WIDTHS, repeat=2):
        share = height * width // THREADS
        if 1 <= share <= (64 if itemsize <= 4 else 32) and (share < 64 or height == width):  # As registers allow.
            narrow = 1 << (share.bit_length() - 1) // 2
            sides = (share // narrow, narrow) if height > width else (narrow, share // narrow)
            yield _Shape(height, width, 8 if height + width > 160 else 16 if height + width > 64 else 32, *sides)


def tile_count(found: Matrices, height: int, width: int) -> int:
    return math.prod(-(-volume(spans) // n) for spans, n in zip(found[2:], (1, height, width)))


def with_second_kernel(stage: Stage, cycles: float, parts: int) -> float:
    """The cycles of a product, with those of adding up its parts."""
    adding = _SECOND_KERNEL + 8 * parts * volume(stage.spans) / _BYTES_PER_CYCLE
    return cycles if parts == 1 else (cycles + adding) * _SPLIT_MARGIN


def part_counts(stage: Stage) -> list[int]:
    """The choices for split-K, which serves results with too few tiles to fill the GPU, such as a weight gradient."""
    depth = volume(stage.reduced)
    fewest = max(depth // _DEEPEST, 1)
    return [fewest << n for n in range(11) if n == 0 or depth >= 64 * fewest << n]


def _cycles(stage: Stage, found: Matrices, shape: _Shape, parts: int, target: GpuTarget) -> float:
    blocks = tile_count(found, shape.height, shape.width) * parts
    arithmetic = shape.height * shape.width / _MULTIPLY_ADDS_PER_CYCLE
    reading = THREADS * (shape.rows + shape.columns) / _SHARED_WORDS_PER_CYCLE
    turn = shape.depth * (max(arithmetic, reading) + (shape.height + shape.width) * _FETCH)
    turns = -(-volume(stage.reduced) // (parts * shape.depth)) + 1
    return with_second_kernel(stage, turns * max(-(-blocks // target.processors) * turn, _LATENCY + turn), parts)


def _best(stage: Stage, found: Matrices, choices: Sequence[int], target: GpuTarget) -> tuple[_Shape, int]:
    options = itertools.product(_shapes(found.left.dtype.itemsize), choices)
    return min(options, key=lambda option: _cycles(stage, found, option[0], option[1], target))


def partial_terms(stage: Stage, found: Matrices, target: GpuTarget) -> int | None:
    parts = _best(stage, found, part_counts(stage), target)[1]
    return volume(stage.reduced) // parts if parts > 1 else None


def _loads(value: Expr) -> list[Load]:
    return [node for node in walk([value]) if isinstance(node, Load)]


def _fetch_order(value: Expr, spans: Sequence[Span], reduced: Sequence[Span]) -> list[Span]:
    """An operand's spans and the reduced ones, with the one that it is nearest to contiguous along last."""
    longest_last = sorted([*spans, *reduced], key=lambda span: estimate(span.axis.extent))
    read = leading_load(_loads(value), longest_last)
    return by_spacing(longest_last, read.offset) if read else longest_last


def fetch_orders(stage: Stage, found: Matrices) -> tuple[list[Span], list[Span], list[Span]]:
    """Of each operand, and of the reduced spans alone. An operand that is contiguous along one of those orders them."""
    left = _fetch_order(found.left, found.rows, stage.reduced)
    right = _fetch_order(found.right, found.columns, stage.reduced)
    deciding = max(left, right, key=lambda order: (order[-1] in stage.reduced, volume(order)))
    return left, right, [span for span in deciding if span in stage.reduced]


def contraction(stage: Stage, found: Matrices, target: GpuTarget) -> tuple[tuple[Span, ...], Contraction]:
    """The tasks, and the statement for each."""
    shape, orders = _best(stage, found, [1], target)[0], fetch_orders(stage, found)
    reduced, rows = tuple(orders[2]), tuple(span for span in orders[0] if span in found.rows)
    tasks = list(found.batch)

    def panel(value: Expr, spans: tuple[Span, ...], order: Sequence[Span], width: int, per_thread: int) -> Panel:
        is_along_depth, blocks = order[-1] in reduced, tiles(product(span.axis.extent for span in spans), width)
        most = max(width * shape.depth // THREADS, 1)  # More lanes would leave threads with nothing to fetch.
        last, line = (reduced[-1], shape.depth) if is_along_depth else (spans[-1], width)
        lanes = widest_lanes(last, _loads(value), min(most, line), leading_load(_loads(value), order))
        tasks.extend([blocks] if blocks else [])
        tile, shared = blocks.axis.index if blocks else ZERO, Buffer(value.dtype, 2 * shape.depth * (width + 4))
        return Panel(value, spans, tile, width, per_thread, lanes, is_along_depth, shared)

    left = panel(found.left, rows, orders[0], shape.height, shape.rows)
    right = panel(found.right, found.columns, orders[1], shape.width, shape.columns)
    afterwards = [x for x in stage.loads if x.axes.isdisjoint(span.axis for span in reduced)]
    lanes = widest_lanes(found.columns[-1], [*afterwards, *stage.stores], min(shape.columns, 4))
    return tuple(tasks), Contraction(stage.reductions[0], left, right, reduced, shape.depth, stage.stores, lanes)
