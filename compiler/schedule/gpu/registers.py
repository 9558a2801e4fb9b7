"""Runs a chain of stages with each row in the registers of one team, as suits a softmax, a norm and their gradients.

The chain becomes one expression, whose reductions all run along the row and may read each other's results. So a value
that several stages compute is computed once, and what they read is read once.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from fjax.compiler.expr import Apply, Buffer, Load, Reduction, Span, Substitution, walk, whole
from fjax.compiler.index import Axis, Expr
from fjax.compiler.schedule.gpu import spreading
from fjax.compiler.schedule.gpu.spreading import THREADS, WARP, power_above
from fjax.compiler.schedule.loops import Kernel, RowNest, make_kernel
from fjax.compiler.schedule.rows import by_rows
from fjax.compiler.schedule.stage import Stage, Store, coalesce_axes
from fjax.compiler.symbolic.dims import Dim, estimate

_USUAL_WORDS = 32  # Of a row's values, that a thread keeps from one sweep to the next.
_MOST_WORDS = 64
_MOST_ELEMENTS = 32  # Of a row, in one thread. Their code is unrolled.
_MOST_NODES = 300
_SMALLEST_TEAM, _LARGEST_TEAM = 8, 512
_BUSY_THREADS = 512  # On each multiprocessor.


class Sweep(NamedTuple):
    """One pass along a row. Later ones read the values that it `keeps`."""

    totals: list[Reduction]
    keeps: list[Expr]


def _along_row(roots: Sequence[Expr], column: Axis, known: Collection[Expr]) -> dict[Expr, None]:
    """The values of each element that the roots need, back to those that are known."""
    found, stack = dict[Expr, None](), list(roots)
    while stack:
        if column in (node := stack.pop()).axes and node not in found:
            found[node] = None
            stack += () if node in known else node.children
    return found


def sweeps(stores: Sequence[Store], column: Axis) -> tuple[list[Sweep], int]:
    """Those that come before the stores, and the most words for each element that are kept at once."""
    roots, depths = [root for store in stores for root in store.roots], dict[Expr, int]()
    for node in walk(roots):
        depths[node] = max((depths[child] for child in node.children), default=0) + isinstance(node, Reduction)
    found = [Sweep([], []) for _ in range(max(depths.values()))]
    for node, depth in depths.items():
        if isinstance(node, Reduction):
            found[depth - 1].totals.append(node)
    first, last = dict[Expr, int](), dict[Expr, int]()  # The sweeps that make a value, and that last read it.
    for number, needs in enumerate([*([total.body for total in sweep.totals] for sweep in found), roots]):
        needed = [node for node in _along_row(needs, column, first) if isinstance(node, Apply | Load)]
        last |= {node: number for node in needed if node in first}
        first |= {node: number for node in needed if node not in first}
    for node in last:
        found[first[node]].keeps.append(node)
    alive = lambda after: sum(-(-x.dtype.itemsize // 4) for x in last if first[x] <= after < last[x])
    return found, max(map(alive, range(len(found))), default=0)


def _joined(stages: Sequence[Stage], private: Collection[Buffer]) -> tuple[Axis, list[Store]] | None:
    """The stores of stages that each take one row, if these all go along it, and read each other only in step."""
    spans = [span for stage in stages for span in stage.spans + stage.reduced]
    lengths = {span.axis.extent if span.is_whole else None for span in spans}
    if len(lengths) != 1 or not isinstance(length := lengths.pop(), int):
        return None
    column, stores = Axis(length), list[Store]()
    for stage in stages:
        if len(own := stage.spans + stage.reduced) > 1:
            return None
        stage = stage.replace_axes({x.axis: [column] for x in own}, {x.axis: column.index for x in own})
        values: dict[Expr, Expr] = {}
        for read in stage.loads:
            for store in (store for store in stores if store.buffer is read.buffer):
                if read.offset is not store.offset:
                    return None
                values[read] = store.value
        stores += [store.map(Substitution(values)) for store in stage.stores]
    return column, [store for store in stores if store.buffer not in private]


def row_kernel(chain: Sequence[Stage], rows: Dim, private: Collection[Buffer], processors: int) -> Kernel | None:
    row, stages, _ = by_rows(chain, rows, ())
    if not (joined := _joined(list(map(coalesce_axes, stages)), private)) or not joined[1]:
        return None
    column, stores = joined
    merged = Stage((whole(row),), tuple(stores), tuple({x: None for stage in chain for x in stage.sources}))
    if not 0 < len(merged.reductions) <= WARP or len(merged.nodes) > _MOST_NODES:
        return None
    accesses: list[Load | Store] = [*merged.loads, *(store for store in stores if column in store.offset.axes)]
    span = Span(column, whole(column).count, spreading.widest_lanes(whole(column), accesses, 8))
    packs, words = spreading.packs([span]), max(sweeps(stores, column)[1], 1)
    elements = lambda team: -(-packs // team) * span.lanes
    team = min(_SMALLEST_TEAM, power_above(packs))
    while team < min(packs, _LARGEST_TEAM):
        is_idle = estimate(rows) * team < _BUSY_THREADS * processors and team < THREADS
        if not is_idle and elements(team) * words <= _USUAL_WORDS:
            break
        team *= 2
    if elements(team) * words > _MOST_WORDS or elements(team) > _MOST_ELEMENTS or team == 1:
        return None
    threads = max(team, THREADS)
    blocks = spreading.tiles(rows, threads // team)
    nest = RowNest(merged.spans, merged.stores, team, 1, blocks.axis if blocks else None, False, span)
    work = sum(map(spreading.instructions, chain))
    return make_kernel([merged], [blocks] if blocks else [], [nest], (), work, threads, chain)
