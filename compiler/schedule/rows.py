"""Tiled fusion: runs chains of stages a few rows at a time, so that what passes between them stays in the cache.

A stage divides into n rows if each stores one n-th of its result. A reader joins a writer if each of its own rows
reads only the matching n-th. That covers softmax, layer norm, attention by head, and convolution and pooling by image.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from fjax.compiler.expr import Buffer, Load, load
from fjax.compiler.index import ZERO, Axis, Expr, Index, unflatten
from fjax.compiler.schedule.aliasing import Aliases
from fjax.compiler.schedule.graph import Graph
from fjax.compiler.schedule.machine import Machine
from fjax.compiler.schedule.stage import Stage, Store, coalesce_axes, dense_digits, row_major, split_axes
from fjax.compiler.symbolic.dims import Dim, divide_exactly, estimate, product

_MOST_STAGES = 24
_HEAVY_ITERATIONS = 1 << 22


def stored_order(stage: Stage) -> list[Axis]:
    """The stage's axes, outermost first, if it writes each of its buffers whole and once; otherwise none."""
    if stage.ordered or any(store.combine or store.guard or store.buffer.size != stage.size for store in stage.stores):
        return []
    return dense_digits(stage.stores[0].offset, stage.axes) or []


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
    axes, written = stored_order(stage), {store.buffer for other in stages for store in other.stores}
    accesses: list[Store | Load] = [*stage.stores, *(read for read in stage.loads if read.buffer in written)]
    for access in accesses:
        rows = _common(rows, _row_count(access.offset, access.buffer, axes))
    return rows if rows == 1 else _common(rows, machine.most_rows(stage))


def _cuts_lines(stage: Stage, rows: Dim) -> bool:
    """Whether rows would straddle the stage's last axis, so that each element's place would take a division."""
    axes, share = stored_order(coalesce_axes(stage)), divide_exactly(stage.size, rows)
    if len(axes) < 2 or not isinstance(share, int) or not isinstance(line := axes[-1].extent, int):
        return False
    return share % line != 0 and line % share != 0


def fuse_rows(graph: Graph, aliases: Aliases, machine: Machine) -> None:
    """Where memory bounds the work, heavy chains form first: a light one might feed one and also wait for it."""
    for fewest in (*[_HEAVY_ITERATIONS] * machine.is_bound_by_memory, machine.fewest_row_iterations):
        _join_chains(graph, aliases, machine, fewest)


def _join_chains(graph: Graph, aliases: Aliases, machine: Machine, fewest_iterations: int) -> None:
    for node in graph.in_order():
        if len(node.stages) != 1 or node.overwrites:
            continue
        (stage,) = node.stages
        for other in graph.last_writers(node):
            stages = [*other.stages, stage]
            if not 1 < len(stages) <= _MOST_STAGES or other.overwrites or aliases.collide(other, node):
                continue
            if max(each.iterations for each in stages) < fewest_iterations:
                continue
            rows = other.rows if len(other.stages) > 1 else _shared_rows([], 0, other.stages[0], machine)
            rows = _shared_rows(other.stages, rows, stage, machine)
            if machine.task_rows(stages, rows) is None or any(_cuts_lines(each, rows) for each in stages):
                continue
            if graph.absorb(other, node, stages):
                other.rows = rows
                break


def row_bytes(stages: Sequence[Stage], rows: Dim) -> int:
    return max(estimate(store.buffer.bytes) for stage in stages for store in stage.stores) // estimate(rows)


def joined_rows(rows: Dim, most: int) -> Dim:
    """How many rows remain when they are joined in equal groups of at most `most`."""
    return rows // largest_divisor(rows, most)


def largest_divisor(dim: Dim, most: int) -> int:
    return next(n for n in range(max(most, 1), 0, -1) if divide_exactly(dim, n) is not None)


def by_rows(chain: Sequence[Stage], rows: Dim, private: Collection[Buffer]) -> tuple[Axis, list[Stage], list[Buffer]]:
    """An axis over the rows, the stages for one row, and the scratch that stands in for the `private` buffers."""
    row = Axis(rows)
    scratch = {b: Buffer(b.dtype, size) for b in private if (size := divide_exactly(b.size, rows)) is not None}
    stages = []
    for stage in chain:
        axes, count = stored_order(stage), 0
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
