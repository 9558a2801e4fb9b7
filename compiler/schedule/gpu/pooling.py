"""Pooling over small windows that overlap, in one pass over memory.

The loop over a window is unrolled, so that a maximum and its position fuse as maps do. Each tap is then computed
from what it is made of, such as a normalisation and padding, where that is quicker than storing it.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection
from functools import reduce

from fjax.compiler import expr
from fjax.compiler.expr import Buffer, Load, Reduction, Substitution
from fjax.compiler.index import Expr, Remainder, constant
from fjax.compiler.schedule.aliasing import Aliases
from fjax.compiler.schedule.gpu import tiling
from fjax.compiler.schedule.gpu.pairs import INSTRUCTIONS_PER_BYTE, jammed, with_recomputed
from fjax.compiler.schedule.gpu.spreading import instructions, running_totals
from fjax.compiler.schedule.graph import Graph, Node
from fjax.compiler.schedule.rows import stored_order
from fjax.compiler.schedule.stage import Stage, volume
from fjax.compiler.symbolic.dims import estimate, static

_MOST_TAPS = 9
_FEWEST_RESULTS = 1 << 16  # With fewer, the taps stay in the cache.
_MOST_NODES = 600


def _only_stage(node: Node, is_forced: bool) -> Stage | None:
    stage = node.stages[0] if len(node.stages) == 1 and not node.overwrites else None
    return stage if stage and stored_order(stage) and (is_forced or volume(stage.spans) >= _FEWEST_RESULTS) else None


def _overlaps(stage: Stage, read: Load) -> bool:
    """Whether a load slides over its buffer, and so reads elements more than once."""
    return read.axes >= {x.axis for x in stage.spans + stage.reduced} and stage.iterations > estimate(read.buffer.size)


def _unrolled(total: Reduction) -> Expr:
    axes = [span.axis for span in total.spans]
    taps = itertools.product(*map(range, static(axis.extent for axis in axes)))
    terms = (Substitution(dict(zip(axes, map(constant, tap))))(total.body) for tap in taps)
    return reduce(lambda a, b: expr.apply(total.name, a, b), terms)


def unroll_windows(graph: Graph, is_forced: bool) -> None:
    for node in graph.in_order():
        if not (stage := _only_stage(node, is_forced)) or not 1 < volume(stage.reduced) <= _MOST_TAPS:
            continue
        is_fixed = all(span.is_whole and isinstance(span.axis.extent, int) for span in stage.reduced)
        is_short = _MOST_TAPS * len(stage.nodes) <= _MOST_NODES
        if is_fixed and is_short and any(_overlaps(stage, x) for x in stage.loads) and not tiling.matrices(stage):
            graph.restage(node, [stage.substitute({total: _unrolled(total) for total in stage.reductions})])


def recompute_taps(graph: Graph, aliases: Aliases, results: Collection[Buffer], is_forced: bool) -> None:
    """Drops a map whose one reader is a map over its windows."""
    for node in graph.in_order():
        if not (maker := _only_stage(node, is_forced)) or maker.reductions or len(maker.stores) > 1:
            continue
        (taps,) = node.writes
        is_shared = any(aliases.is_taken(x) or aliases.home(x) is not x for x in maker.buffers)
        if is_shared or taps in results or len(graph.readers[taps]) != 1:
            continue
        (reader,) = graph.readers[taps]
        if not (pool := _only_stage(reader, True)) or pool.reductions or pool.iterations == maker.iterations:
            continue
        reads = [read for read in pool.loads if read.buffer is taps]
        repeated = (len(reads) * pool.iterations / maker.iterations - 1) * instructions(maker)
        is_quicker = repeated <= 2 * estimate(taps.bytes) * INSTRUCTIONS_PER_BYTE
        is_short = len(pool.nodes) + len(reads) * len(maker.nodes) <= _MOST_NODES
        slides = all(x.offset.is_affine and not x.checked and x.axes.issuperset(pool.axes) for x in reads)
        if is_quicker and is_short and slides:
            graph.restage(reader, [with_recomputed(pool, maker)])
            graph.remove(node)


def by_phases(stage: Stage) -> Stage:
    """The gradient of a pool of stride 2 has other taps at even and odd positions. A thread then does both.

    Which taps there are is so known beforehand, and neighbours share the windows that they read.
    """
    if not any(span.axis.extent == 2 for span in stage.spans + stage.reduced):
        return stage
    divided = {x for node in stage.nodes if isinstance(node, Remainder) and node.divisor == 2 for x in node.axes}
    pooled = [x for x in stage.loads if x.offset.is_affine and 4 * estimate(x.buffer.size) >= stage.iterations]
    offsets = [x.offset for x in stage.loads] + [x.offset for x in stage.stores]
    phases = [
        axis
        for axis, *_ in stage.spans + stage.reduced
        if axis.extent == 2
        and (axis in divided or any(axis not in x.axes for x in pooled))
        and not any(offset.stride(axis) == 1 for offset in offsets)  # Such an axis is better as lanes.
    ]
    is_plain = not stage.ordered and stage.whole_axes().issuperset(phases) and not running_totals(stage)
    if not is_plain or len(stage.nodes) << len(phases) > _MOST_NODES:
        return stage
    for axis in phases:
        if axis in stage.axes:
            stage = jammed(stage, axis, 2)
        elif rest := tuple(span for span in stage.reduced if span.axis is not axis):
            even, odd = (Substitution({axis: constant(phase)}) for phase in range(2))
            both = {x: x.over(rest, expr.apply(x.name, even(x.body), odd(x.body))) for x in stage.reductions}
            stage = stage.substitute(both)
    return stage
