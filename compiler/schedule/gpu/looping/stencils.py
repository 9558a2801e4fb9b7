"""Temporal blocking: several turns of a large stencil become one pass over memory, which recomputes those between.

Far enough from the edges, the conditions of pads and rolls fold away, and neighbours share most of that work.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fjax.compiler import dtypes
from fjax.compiler.expr import Buffer, Load, NotNegative, Substitution
from fjax.compiler.index import Axis, Quotient, Remainder, unflatten
from fjax.compiler.schedule.gpu.looping.drafts import work
from fjax.compiler.schedule.gpu.spreading import by_spacing
from fjax.compiler.schedule.gpu.target import GpuTarget
from fjax.compiler.schedule.loops import Kernel, Step
from fjax.compiler.schedule.stage import Stage, dense_digits, volume
from fjax.compiler.symbolic.dims import estimate, static

_FEWEST_BYTES = 32 << 20  # A smaller grid stays in the L2 cache, and gains less than a launch for its edges costs.
_MOST_READS = 12
_MOST_NODES = 2500  # Of all the stages. Bounds the time to compile them.
_REACHES = (1, 2, 4)  # Of one turn, along an axis.
_SECTOR = 32  # Bytes. The interior's rows start at one.
_ROWS = 4  # Of the interior, for each thread.
_INSTRUCTIONS_PER_BYTE = 24  # Of the grid. A GPU runs about 36 in the time that two passes take.
_EDGE_SHARE = 1 / 16


def in_one_pass(turn: Sequence[Step], count: int, old: Buffer, new: Buffer, target: GpuTarget) -> list[Stage] | None:
    """If a turn is one stencil from `old` to `new`, stages that leave the result of `count` turns there instead."""
    match turn:
        case [Kernel(stages=[stage])] if _is_stencil(stage, old) and (target.is_forced or _is_large(stage, target)):
            (store,) = stage.stores
        case _:
            return None
    if (axes := dense_digits(store.offset, stage.axes)) is None:
        return None
    stage, shape = replace(stage, stores=(replace(store, buffer=new),)), static([axis.extent for axis in axes])
    # Where a read falls outside the grid, so do those that it is computed from.
    value = Substitution({x: Load.intern(x.buffer, x.offset, True) for x in stage.loads})(store.value)

    def deepened(part: Stage) -> Stage:
        at = lambda read: dict(zip(axes, unflatten(read.offset, shape)))
        for _ in range(count - 1):
            part = part.substitute({read: Substitution(at(read))(value) for read in part.loads if read.buffer is old})
        return part

    for reach in _REACHES:
        if not (parts := _peeled(stage, axes, reach * count)):
            break
        *edges, inner = parts
        if any(isinstance(node, NotNegative) for node in inner.nodes):
            continue
        inner = deepened(inner)
        if not any(isinstance(node, NotNegative | Quotient | Remainder) for node in inner.nodes):
            size = volume(stage.spans)
            is_light = work(inner) <= _INSTRUCTIONS_PER_BYTE * size * old.dtype.itemsize
            if not (target.is_forced or (is_light and sum(x.iterations for x in edges) <= _EDGE_SHARE * size)):
                break
            stages = [*map(deepened, edges), inner]
            return stages if sum(len(each.nodes) for each in stages) <= _MOST_NODES else None
    return None


def _is_stencil(stage: Stage, grid: Buffer) -> bool:
    (store, *others), reads = stage.stores, [x for x in stage.loads if x.buffer is grid]
    if others or stage.reduced or stage.ordered or store.combine or store.guard or not 1 < len(reads) <= _MOST_READS:
        return False
    is_whole = isinstance(grid.size, int) and stage.size == grid.size and all(span.is_whole for span in stage.spans)
    is_direct = all(isinstance(term, Axis) for x in stage.loads for term in x.offset.children)
    return is_whole and is_direct and not any((x.offset - store.offset).terms for x in reads)


def _is_large(stage: Stage, target: GpuTarget) -> bool:
    grid = stage.stores[0].buffer
    return estimate(grid.bytes) >= _FEWEST_BYTES and (grid.dtype != dtypes.FLOAT64 or target.has_fast_float64)


def _peeled(stage: Stage, axes: Sequence[Axis], margin: int) -> list[Stage]:
    """The edges, and last the interior, in which a thread takes several rows. If there is no interior, nothing."""
    tested = frozenset[Axis]().union(*(node.axes for node in stage.nodes if isinstance(node, NotNegative)))
    parts: list[Stage] = []
    for axis, extent in zip(axes, static([axis.extent for axis in axes])):
        unit = _SECTOR // stage.stores[0].buffer.dtype.itemsize if axis is axes[-1] else 1
        rows, start = _ROWS if axis in axes[-2:-1] else 1, -(-margin // unit) * unit * (axis in tested)
        if (count := (extent - 2 * start) // rows) < 2:
            return []
        parts += [stage.restricted(axis, ends) for ends in (range(start), range(start + count * rows, extent)) if ends]
        stage = stage.restricted(axis, range(start, start + count * rows))
    if len(axes) > 1:
        axis = by_spacing(stage.spans, stage.stores[0].offset)[-2].axis
        group = Axis(axis.extent // _ROWS)
        copies = [stage.replace_axes({axis: [group]}, {axis: group.index * _ROWS + n}) for n in range(_ROWS)]
        stage = replace(copies[0], stores=tuple(store for copy in copies for store in copy.stores))
    return [*parts, stage]
