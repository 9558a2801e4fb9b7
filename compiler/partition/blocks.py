"""One rank's share of a `ShardMap`. Along each named axis, it holds an equal run of the devices' blocks.

A collective becomes one among those blocks, and a message between the ranks. Several blocks are computed by `vmap`. A
single one needs none, so its branches and loops stay as they were written.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fjax.compiler.array import Array, as_array
from fjax.compiler.ir import Atom, Program, all_equations, memoized, reader_counts
from fjax.compiler.partition.crossing import widened
from fjax.compiler.partition.grid import Axes, Grid
from fjax.compiler.primitive import Primitive
from fjax.compiler.primitives import elementwise, ranks, views
from fjax.compiler.primitives.calls import Cond
from fjax.compiler.primitives.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    AxisIndex,
    Collective,
    Permute,
    SumScatter,
    rows_at,
)
from fjax.compiler.primitives.loops import While
from fjax.compiler.primitives.variance import Site, Variance, rewritten
from fjax.compiler.symbolic.dims import Dim, static
from fjax.compiler.tracing import evaluate, trace_closed
from fjax.compiler.transforms.batch import uses_axis, vmap

Sizes = tuple[tuple[Hashable, Dim], ...]


def on_blocks(
    block: Program, local: Sizes, in_axes: Sequence[Axes], out_axes: Sequence[Axes], operands: Sequence[Array]
) -> list[Array]:
    """Applies a program to each block of the stacks. Along a name that a result omits, the first gives it."""
    if not local:
        return evaluate(block, operands)
    (name, size), mapped = local[0], tuple(local[0][0] in names for names in in_axes)
    inner = lambda *blocks: on_blocks(block, local[1:], in_axes, out_axes, blocks)
    if size == 1 and not any(uses_axis(x.primitive, name) for x in block.equations):
        results = inner(*(_only_row(x) if is_mapped else x for x, is_mapped in zip(operands, mapped)))
        return [_as_row(x) if name in names else x for x, names in zip(results, out_axes)]
    results, flags = vmap(inner, operands, mapped, size, axis_name=name, over_devices=True)
    first = lambda x, varies: _only_row(views.slice_along(x, 0, 0, 1)) if varies else x
    return [
        views.with_batch_axis(x, varies, size) if name in names else first(x, varies)
        for x, varies, names in zip(results, flags, out_axes)
    ]


def between_ranks(
    block: Program, inputs: tuple[Variance, ...], grid: Grid, spanning: Mapping[Hashable, Axes], local: Sizes
) -> Program:
    """The program with collectives that reach only the `local` blocks. `spanning` has each name's axes of the grid."""
    names, is_alone = frozenset(sizes := dict(local)), not any(spanning.values())
    if is_alone and 1 not in sizes.values():
        return block

    def rule(site: Site, primitive: Primitive, operands: Sequence[Array]) -> Sequence[Array]:
        if isinstance(primitive, Collective) and (name := primitive.axis_name) in sizes:
            run = _Run(name, sizes[name], grid, spanning[name])
            if not isinstance(primitive, AllReduce):
                return [run.apply(primitive, *operands)]
            axes = sum(map(spanning.__getitem__, _reduced_axes(site.program, names)[site.equation.outputs[0]]), ())
            if not axes:
                return [run.within(primitive, *operands)]
            total = run.within(primitive, widened(x := operands[0]))
            total = ranks.reduce(primitive.operation, total, grid.rank_count, grid.groups(axes))
            return [elementwise.convert(total, x.dtype, x.type.weak)]
        if isinstance(primitive, ranks.RankAgree) and not is_alone:
            return replace(primitive, count=grid.rank_count).bind()
        if any(map(spanning.get, site.predicate)) and _has_messages(primitive):
            if isinstance(primitive, Cond):
                return _all_branches(primitive, *operands)
            if isinstance(primitive, While):
                return _until_all_ranks_stop(primitive, grid.rank_count).bind(*operands)
        return primitive.bind(*operands)

    return rewritten(block, inputs, names, rule)


def _only_row(x: Array) -> Array:
    return views.reshape(x, x.shape[1:])


def _as_row(x: Array) -> Array:
    return views.reshape(x, (1, *x.shape))


@memoized
def _reduced_axes(program: Program, names: frozenset[Hashable]) -> dict[Atom, Axes]:
    """What each reduction sends a message over. In a chain, as from `psum(x, ("a", "b"))`, the last does it for all."""
    found, operations = dict[Atom, Axes](), dict[Atom, str]()
    for primitive, inputs, outputs, _ in program.equations:
        if isinstance(primitive, AllReduce) and primitive.axis_name in names:
            (x,), (result,), before = inputs, outputs, tuple[Hashable, ...]()
            is_chained = operations.get(x) == primitive.operation and reader_counts(program)[x] == 1
            if is_chained and primitive.axis_name not in found[x]:
                before, found[x] = found[x], ()
            found[result], operations[result] = (*before, primitive.axis_name), primitive.operation
    return found


class _Run:
    """This rank's `size` positions along a named axis. The ranks along the grid's `axes` have the rest."""

    def __init__(self, name: Hashable, size: Dim, grid: Grid, axes: Axes) -> None:
        self.name, self.size, self.grid, self.axes = name, size, grid, axes

    def within(self, collective: Collective, *operands: Array) -> Array:
        """The collective among this rank's blocks."""
        if self.size != 1:
            return replace(collective, size=self.size)(*operands)
        result, is_mapped = replace(collective, size=1).across(*map(_as_row, operands))
        return _only_row(result) if is_mapped else result

    def index(self) -> Array:
        return self.within(AxisIndex(self.name, self.size))

    def apply(self, collective: Collective, *operands: Array) -> Array:
        if not self.axes:
            return self.within(collective, *operands)
        if isinstance(collective, AxisIndex):
            return self.grid.own_position(self.axes) * self.size + self.index()
        (x,), job, members = operands, (self.grid.rank_count, self.grid.groups(self.axes)), self.grid.size(self.axes)
        by_rank = lambda y: views.reshape(y, (members, self.size, *y.shape[1:]))
        match collective:
            case AllGather():
                return views.reshape(ranks.gather(self.within(collective, x), *job), (collective.size, *x.shape))
            case SumScatter():
                rows = ranks.sum_scatter(by_rank(self.within(AllReduce(self.name, self.size), widened(x))), *job)
                rows = elementwise.convert(rows, x.dtype, x.type.weak)
                return _only_row(rows) if self.size == 1 else rows_at(rows, self.index())
            case AllToAll():
                received = views.move_axis(ranks.exchange(by_rank(x), *job), 1, 0)
                return views.reshape(views.move_axis(self.within(collective, received), 0, 1), x.shape)
            case Permute():
                return self._permuted(collective, x)
        return self.within(collective, *operands)

    def _permuted(self, permute: Permute, x: Array) -> Array:
        """The pairs that leave from one block of a rank, and arrive at one block of another, share a message."""
        (size,), routes = static([self.size]), defaultdict[tuple[int, int], list[tuple[int, int]]](list)
        picks = np.full(static([permute.size]), -1, np.int32)
        for source, to in permute.pairs:
            if source // size == to // size:
                picks[to] = source % size
            else:
                routes[source % size, to % size].append((source // size, to // size))

        def sent(y: Array, pairs: list[tuple[int, int]]) -> Array:
            everywhere = ((group[source], group[to]) for group in self.grid.groups(self.axes) for source, to in pairs)
            return ranks.RankSend(self.grid.rank_count, tuple(sorted(everywhere)))(y)

        if size == 1 and routes and (picks < 0).all():
            return sent(x, routes[0, 0])
        rows = [own := self.within(AllGather(self.name, size), x)]
        for (source, to), pairs in sorted(routes.items()):
            picks[[member * size + to for _, member in pairs]] = size + len(rows) - 1
            rows.append(sent(views.slice_along(own, 0, source, 1), pairs))
        picks[picks < 0] = size + len(rows) - 1
        table = views.Concatenate(0)(*rows, _as_row(views.zeros(x.type)))
        return rows_at(table, rows_at(as_array(picks), self.apply(AxisIndex(self.name, permute.size))))


def _has_messages(control_flow: Primitive) -> bool:
    """A collective that is left may yet become one, if it is of an enclosing map."""
    inner = (x.primitive for _, program in control_flow.programs() for x in all_equations(program))
    return any(
        isinstance(x, ranks.Message | Collective) and not isinstance(x, ranks.RankIndex | AxisIndex) for x in inner
    )


def _all_branches(cond: Cond, index: Array, *operands: Array) -> list[Array]:
    """Every rank must reach every message, so each runs all branches, and keeps its own one's results."""
    results = evaluate(cond.branches[0], operands)
    for number, branch in enumerate(cond.branches[1:], 1):
        results = list(map(partial(elementwise.select, index >= number), evaluate(branch, operands), results))
    return results


def _until_all_ranks_stop(loop: While, count: int) -> While:
    """For the same reason, a rank that has finished goes on with the others, and keeps its carry."""

    def step(*inputs: Array) -> list[Array]:
        (running,) = evaluate(loop.condition, inputs)
        pairs = zip(evaluate(loop.body, inputs), inputs[loop.constant_count :])
        return [old if new is old else elementwise.select(running, new, old) for new, old in pairs]

    any_running = lambda *inputs: [ranks.reduce("max", evaluate(loop.condition, inputs)[0], count)]
    return While(trace_closed(any_running, loop.body.input_types), trace_closed(step, loop.body.input_types))
