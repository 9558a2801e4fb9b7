"""Lets attention read its operands through their views, so that no head is transposed, sliced or repeated in memory."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from fjax.compiler.dtypes import INT64
from fjax.compiler.expr import Buffer, Load, Operand, Position, Substitution
from fjax.compiler.index import ZERO, At, Expr, Index, new_axes, unflatten, weighted_sum
from fjax.compiler.ir import ArrayType
from fjax.compiler.primitives.attention import Attention, OverScores
from fjax.compiler.schedule.graph import Graph
from fjax.compiler.schedule.loops import Invocation, Kernel, View, routine_kernel
from fjax.compiler.schedule.lower import Lowering, Stored, allocate
from fjax.compiler.schedule.stage import Stage, dense_digits, is_copy
from fjax.compiler.symbolic.dims import divide_exactly, estimate

_PACK = 16  # Bytes.


def _view(value: Operand, is_matrix: bool, may_shift: bool) -> tuple[Buffer | None, View, Index] | None:
    """Also what its start adds at run time, which is whole packs. A matrix must be contiguous along its features."""
    axes, at = new_axes(value.type.shape)
    element = value[at]
    if isinstance(element, Load) and not element.checked:
        buffer, index = element.buffer, element.offset
    elif isinstance(element, Position) and element.dtype.kind == "i" and element.dtype.itemsize >= 4:
        buffer, index = None, element.index
    else:
        return None
    strides = tuple(index.stride(*position.axes) or 0 if position.axes else 0 for position in at)
    shift = weighted_sum((term.index, scale) for term, scale in index.terms if term not in axes)
    in_packs = all(divide_exactly(scale * element.dtype.itemsize, _PACK) is not None for _, scale in shift.terms)
    if shift.terms and (shift.axes or not (is_matrix and may_shift and in_packs)):
        return None
    is_contiguous = strides[-1] == 1 or value.type.shape[-1] == 1
    return (buffer, View(None, index.constant, strides), shift) if is_contiguous or not is_matrix else None


class _Offset(NamedTuple):
    value: Index
    type: ArrayType = ArrayType((), INT64)

    def __getitem__(self, at: At) -> Expr:  # type: ignore[override]
        return Position.intern(self.value, INT64)


def strided_kernel(
    routine: OverScores,
    operands: Sequence[Operand],
    types: Sequence[ArrayType],
    lowering: Lowering,
    copies: dict[int, tuple[Operand, Stored]],
) -> tuple[Kernel, list[Buffer], list[Stored]]:
    """The kernel, what it reads, and its results. `copies` keeps the operands that had to be stored, by their ids."""
    reads: dict[Buffer, int] = {}
    place = lambda buffer: reads.setdefault(buffer, len(reads))
    may_shift = isinstance(routine, Attention) and not routine.keeps_statistics  # As for one layer's part of a cache.
    views = []
    for number, value in enumerate(operands):
        if not (found := _view(value, number < routine.matrix_count(len(operands)), may_shift)):
            if id(value) not in copies:
                copies[id(value)] = value, lowering.store(value, row_major=True)  # Alive, it keeps its id.
            _, copy = copies[id(value)]
            found = copy.buffer, View(None, 0, copy.strides), ZERO
        buffer, view, shift = found
        strides = tuple(0 if size == 1 else stride for size, stride in zip(value.type.shape, view.strides))
        offset = place(lowering.store(_Offset(shift)).buffer) if shift.terms else None
        views.append(View(place(buffer) if buffer else None, view.start, strides, offset))
    results = []
    for how, type in zip(routine.sums, types):
        # A result lies as the queries or keys do, so whatever made heads of those is undone for free.
        like = views[routine.products[0][not how.over_keys]].strides[:-1]
        order = sorted(range(len(like)), key=lambda axis: (like[axis] != 0, -abs(estimate(like[axis]))))
        results.append(allocate(type, None if how.matrix is None else [*order, len(like)]))
    views += [View(number, 0, result.strides) for number, result in enumerate(results)]
    kernel = routine_kernel(routine, [x.type for x in operands], [*reads], [x.buffer for x in results], lowering.source)
    (call,) = kernel.body
    assert isinstance(call, Invocation)
    return replace(kernel, body=(replace(call, views=tuple(views)),)), [*reads], results


def _place_of_copy(copy: Stage, view: View, type: ArrayType) -> View | None:
    """Where a matrix that lies in `view` ends up, if the stage copies all of it into part of a buffer, in packs."""
    (store, *_), read = copy.stores, copy.stores[0].value
    if not (is_copy(copy) and isinstance(read, Load) and copy.size == type.size != store.buffer.size):
        return None
    if (digits := dense_digits(read.offset, copy.axes)) is None:
        return None
    _, at = new_axes(type.shape)
    places = unflatten(weighted_sum(zip(at, view.strides)), [axis.extent for axis in digits])
    offset = Substitution(dict(zip(digits, places)))(store.offset)
    strides = tuple(offset.stride(*position.axes) or 0 if position.axes else 0 for position in at)
    sizes = (offset.constant, type.shape[-1], *strides[:-1])
    in_packs = all(n == 0 or divide_exactly(n * type.dtype.itemsize, _PACK) is not None for n in sizes)
    return View(view.number, offset.constant, strides) if offset.is_affine and strides[-1] == 1 and in_packs else None


def write_parts_in_place(graph: Graph, results: Collection[Buffer]) -> None:
    """Gradients that are only concatenated, as those of a projection's three parts are, go straight to their places."""
    for node in graph.in_order():
        if not (isinstance(kernel := node.step, Kernel) and isinstance(call := kernel.body[0], Invocation)):
            continue
        if not isinstance(routine := call.routine, OverScores):
            continue
        views, buffers = list(call.views), list(call.results)
        for number, (how, type) in enumerate(zip(routine.sums, routine.result_types(call.types))):
            readers, own = list(graph.readers[buffers[number]]), len(call.types) + number
            if how.matrix is None or buffers[number] in results or len(readers) != 1 or len(readers[0].stages) != 1:
                continue
            (copy,) = readers[0].stages
            if readers[0].before.keys() == {node} and (view := _place_of_copy(copy, views[own], type)):
                views[own], buffers[number] = view, copy.stores[0].buffer
                graph.remove(readers[0])
        if tuple(buffers) != call.results:
            call = replace(call, results=tuple(buffers), views=tuple(views))
            graph.redirect(
                node, replace(kernel, body=(call,), buffers=(*call.operands, *dict.fromkeys(buffers))), buffers
            )
