"""Dependence analysis: whether the stages of a loop divide into rows that never read what another row writes.

A buffer that the loop writes is divided, so that element `e` belongs to row `e // stride % rows`, or else is uniform:
it depends on no row, as a counter or a key does, and so whoever needs it can compute it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fjax.compiler.expr import Buffer, Load
from fjax.compiler.index import ZERO, Axis, Index
from fjax.compiler.schedule.stage import Stage, Store
from fjax.compiler.symbolic.dims import Dim, at_most, divide_exactly


class Division(NamedTuple):
    row: Axis
    strides: dict[Buffer, Dim]  # Of the divided buffers.
    stages: dict[Stage, Stage]  # Those that are not uniform, and an equal one of each that runs along `row`.


def within_row(offset: Index, row: Axis, stride: Dim) -> tuple[Index, Index] | None:
    """(above, below) if the offset is `(above * rows + row) * stride + below`, and so in the row's own part."""
    rest = offset - row.index * stride
    if row in rest.children:  # Inside a term it does no harm, as where a row looks up its elements by its own values.
        return None
    above, below = (ZERO, rest) if rest.within(stride) else rest.separate(stride * row.extent)
    return (above, below) if below.within(stride) else None


def _accesses(stage: Stage) -> list[Load | Store]:
    return [*stage.stores, *stage.loads]


def _along(stage: Stage, access: Load | Store, row: Axis, stride: Dim, votes: bool) -> Stage | None:
    """The stage with `row` cut out of the axis that takes an access from one row to the next."""
    for span in stage.reduced if votes else stage.spans:
        step = dict(access.offset.terms).get(span.axis)
        inner = divide_exactly(stride, step) if step and at_most(0, step) and span.is_whole else None
        if inner is not None and (outer := divide_exactly(span.axis.extent, inner * row.extent)) is not None:
            return stage.split(span.axis, *[Axis(outer)] * (outer != 1), row, *[Axis(inner)] * (inner != 1))
    return None


def divide(
    stages: Sequence[Stage], rows: Dim, seeds: Mapping[Buffer, Dim], votes: Collection[Buffer]
) -> Division | None:
    """Spreads the strides of some buffers to all that they touch, or None if some row needs another.

    `votes` are predicates that each group of rows may compute from its own alone.
    """
    found = Division(row := Axis(rows), strides := dict(seeds), {})
    written = {store.buffer for stage in stages for store in stage.stores}.difference(votes)
    pending = list(stages)
    while stage := next((each for each in pending if not strides.keys().isdisjoint(each.buffers)), None):
        pending.remove(stage)
        known, is_vote = next(x for x in _accesses(stage) if x.buffer in strides), stage.stores[0].buffer in votes
        if (along := _along(stage, known, row, strides[known.buffer], is_vote)) is None:
            return None
        found.stages[stage] = along
        for access in _accesses(along):
            stride = dict(access.offset.terms).get(row)
            if access.buffer in written and stride and at_most(0, stride):
                strides.setdefault(access.buffer, stride)
    for along in found.stages.values():
        for access in _accesses(along):
            if access.buffer in strides:
                if within_row(access.offset, row, strides[access.buffer]) is None:
                    return None
            elif isinstance(access, Store) and access.buffer not in votes:
                return None
    is_whole = all(divide_exactly(buffer.size, stride * rows) is not None for buffer, stride in strides.items())
    return found if is_whole else None
