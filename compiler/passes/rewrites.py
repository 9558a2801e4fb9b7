"""Peephole rewrites. Each states its identity, keeps NaNs and infinities, and returns None where it does not apply."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fjax.compiler import dtypes
from fjax.compiler.array import Array, Concrete, scalar
from fjax.compiler.primitive import Primitive, registrar, replaced, without
from fjax.compiler.primitives import elementwise, views
from fjax.compiler.primitives.complex_parts import Complex
from fjax.compiler.primitives.elementwise import Add, Convert, Div, Elementwise, Mul, Neg, Select, Sub, is_widening
from fjax.compiler.primitives.indexing import Scatter
from fjax.compiler.primitives.reductions import Reduce
from fjax.compiler.primitives.views import Broadcast, Concatenate, Flip, Pad, Reshape, Slice, Transpose
from fjax.compiler.primitives.windows import Unfold
from fjax.compiler.promotion import broadcast_shapes
from fjax.compiler.symbolic.dims import at_most

_MOST_ROUNDINGS = 128  # Of one element, by a scatter that adds into it.
_MOST_PARTS = 32  # Of a concatenation that grows part by part, which would otherwise take quadratic time.
_DEEPEST_JOIN = 32  # The concatenations, one inside the other, that a slice looks through, for the same reason.


class Made(NamedTuple):
    """How a value was computed. The primitive is None for an input or a constant."""

    primitive: Primitive | None
    operands: tuple[Array, ...]


History = Callable[[Array], Made]
RULES: list[tuple[Any, Callable[[Any, Sequence[Array], History], Array | None]]] = []
rewrites = registrar(lambda kind, rule: RULES.append((kind, rule)))


def _number(x: Array) -> Any:
    return x.known_value().item() if isinstance(x, Concrete) and not x.shape else None


def _unbroadcast(x: Array, made: History) -> Array:
    return made(x).operands[0] if isinstance(made(x).primitive, Broadcast) else x


@rewrites(Broadcast | Reshape | Transpose | Slice | Flip | Unfold)
def view_of_scalar(view: Any, operands: Sequence[Array], made: History) -> Array | None:
    """Any view of one repeated element is that element, repeated."""
    (x,) = operands
    source = _unbroadcast(x, made)
    if source.shape or (source is x and isinstance(view, Broadcast)):
        return None
    return views.broadcast_to(source, view.infer(x.type).shape)


@rewrites(Broadcast | Reshape)
def repeated_view(view: Broadcast | Reshape, operands: Sequence[Array], made: History) -> Array | None:
    """reshape(reshape(x)) -> reshape(x), likewise for broadcasts, and neither is needed if the shape stays."""
    (x,) = operands
    if x.shape == view.shape:
        return x
    return view(*made(x).operands) if type(made(x).primitive) is type(view) else None


@rewrites(Transpose)
def repeated_transpose(outer: Transpose, operands: Sequence[Array], made: History) -> Array | None:
    inner, sources = made(operands[0])
    if not isinstance(inner, Transpose):
        return None
    return views.transpose(sources[0], [inner.order[axis] for axis in outer.order])


@rewrites(Pad)
def pad_before_transpose(pad: Pad, operands: Sequence[Array], made: History) -> Array | None:
    """pad(transpose(x)) -> transpose(pad(x)), so that a convolution and its gradient share one padded image."""
    turn, sources = made(operands[0])
    if not isinstance(turn, Transpose):
        return None
    return turn(Pad(tuple(pad.widths[axis] for axis in views.inverse(turn.order)))(sources[0], operands[1]))


def _within_part(cut: Slice, whole: Made) -> tuple[Slice, Array] | None:
    """The same elements as a slice of one part, if `whole` is a concatenation and they lie in one."""
    join, parts = whole
    if not isinstance(join, Concatenate) or len(parts) > _MOST_PARTS:
        return None
    first, axis = cut.starts[join.axis], join.axis
    last = first + (cut.sizes[axis] - 1) * cut.steps[axis]
    for part, start in zip(parts, join.starts([part.type for part in parts])):
        if at_most(start, first) and at_most(last + 1, start + part.shape[axis]):
            return replace(cut, starts=replaced(cut.starts, [axis], [first - start])), part
    return None


@rewrites(Slice)
def slice_within_part(cut: Slice, operands: Sequence[Array], made: History) -> Array | None:
    """slice(concatenate(..., x, ...)) -> slice(x), where the slice lies within x."""
    (x,) = operands
    for depth in range(_DEEPEST_JOIN):
        if (inner := _within_part(cut, made(x))) is None:
            return cut(x) if depth else None
        cut, x = inner
        if cut.sizes == x.shape:
            return x
    return None


@rewrites(Elementwise)
def compute_before_broadcast(operation: Elementwise, operands: Sequence[Array], made: History) -> Array | None:
    """f(broadcast(x), broadcast(y)) -> broadcast(f(x, y)), so that each value is computed once."""
    if isinstance(operation, Complex):  # Once complex values are split, no view may take one.
        return None
    sources = [_unbroadcast(x, made) for x in operands]
    shape, small = operation.common_shape(*(x.type for x in operands)), broadcast_shapes(*(x.shape for x in sources))
    if small == shape and all(source.shape or source is x for source, x in zip(sources, operands)):
        return None
    return views.broadcast_to(operation(*(views.broadcast_to(x, small) if x.shape else x for x in sources)), shape)


@rewrites(Add | Sub | Mul | Div)
def neutral_operand(operation: Elementwise, operands: Sequence[Array], made: History) -> Array | None:
    """x + 0, x - 0, x * 1 and x / 1 -> x. Only the sign of a zero sum can tell."""
    (x, y), neutral = operands, 0 if isinstance(operation, Add | Sub) else 1
    if _number(y) == neutral:
        return x
    return y if isinstance(operation, Add | Mul) and _number(x) == neutral else None


@rewrites(Div)
def divide_by_power_of_two(_: Div, operands: Sequence[Array], made: History) -> Array | None:
    """x / 2**n -> x * 2**-n, which is exact while both constants are normal numbers in every float type."""
    x, divisor = operands[0], _number(operands[1])
    if not isinstance(divisor, float) or abs(math.frexp(divisor)[0]) != 0.5 or not 2**-14 <= abs(divisor) <= 2**14:
        return None
    return elementwise.mul(x, scalar(1 / divisor, x.dtype))


@rewrites(Neg)
def double_negation(_: Neg, operands: Sequence[Array], made: History) -> Array | None:
    return made(operands[0]).operands[0] if isinstance(made(operands[0]).primitive, Neg) else None


@rewrites(Convert)
def same_dtype(convert: Convert, operands: Sequence[Array], made: History) -> Array | None:
    """Weakness means nothing once tracing is over."""
    return operands[0] if operands[0].dtype == convert.dtype else None


@rewrites(Convert)
def narrowed_again(convert: Convert, operands: Sequence[Array], made: History) -> Array | None:
    """narrow(widen(x)) -> x."""
    inner, sources = made(operands[0])
    is_undone = isinstance(inner, Convert) and sources[0].dtype == convert.dtype
    return sources[0] if is_undone and is_widening(convert.dtype, operands[0].dtype) else None


@rewrites(Select)
def known_condition(select: Select, operands: Sequence[Array], made: History) -> Array | None:
    condition = _number(operands[0])
    shape = select.common_shape(*(x.type for x in operands))
    return None if condition is None else views.broadcast_to(operands[1 if condition else 2], shape)


@rewrites(Reduce)
def plain_reduction(reduce: Reduce, operands: Sequence[Array], made: History) -> Array | None:
    """Reducing axes of size 1 is a reshape, and how ties share a gradient no longer matters."""
    (x,) = operands
    if all(x.shape[axis] == 1 for axis in reduce.axes):
        return views.reshape(x, without(x.shape, reduce.axes))
    return replace(reduce, first_wins=False)(x) if reduce.first_wins else None


@rewrites(Add)
def accumulate_by_scatter(_: Add, operands: Sequence[Array], made: History) -> Array | None:
    """x + scatter_add(zeros, values) -> scatter_add(x, values), which touches only the elements that change."""
    for x, other in (operands, operands[::-1]):
        scatter, parts = made(other)
        if isinstance(scatter, Convert) and is_widening(parts[0].dtype, x.dtype):  # As for a loop's total.
            scatter, parts = made(parts[0])
        is_sum = isinstance(scatter, Scatter) and scatter.operation == "add" and x.shape == other.shape
        if isinstance(scatter, Scatter) and is_sum and _number(_unbroadcast(parts[0], made)) == 0:
            # Values that land on one element are then each rounded against x, so there may not be many of them.
            most = _MOST_ROUNDINGS if x.dtype.itemsize > 2 else 1
            if scatter.unique or not dtypes.is_inexact(x.dtype) or at_most(parts[2].size, most):
                return scatter(x, elementwise.convert(parts[1], x.dtype), *parts[2:])
    return None


@rewrites(Add)
def join_adjacent_pads(add: Add, operands: Sequence[Array], made: History) -> Array | None:
    """pad(x) + pad(y) -> pad(concatenate(x, y)) where y starts as x ends, as in the gradient of a split."""
    narrow = [made(x).operands[0] for x in operands if isinstance(made(x).primitive, Convert)]
    if len(narrow) == 2 and narrow[0].dtype == narrow[1].dtype and is_widening(narrow[0].dtype, operands[0].dtype):
        joined = join_adjacent_pads(add, narrow, made)  # Cotangents of 16 bits are added in float32.
        return None if joined is None else elementwise.convert(joined, operands[0].dtype)
    pads = [(pad, parts[0]) for pad, parts in map(made, operands) if isinstance(pad, Pad) and _number(parts[1]) == 0]
    for (first, x), (second, y) in itertools.permutations(pads, 2):
        axis, *others = [axis for axis in range(x.ndim) if first.widths[axis] != second.widths[axis]] or [0, 0]
        if others:
            return None
        (low, _high, gap), (start, high, other_gap) = first.widths[axis], second.widths[axis]
        if gap == other_gap == 0 and low + x.shape[axis] == start:
            is_open = lambda a, axis=axis: (
                made(a).primitive == Concatenate(axis) and len(made(a).operands) < _MOST_PARTS
            )
            parts = [part for a in (x, y) for part in (made(a).operands if is_open(a) else [a])]
            return views.pad(Concatenate(axis)(*parts), replaced(first.widths, [axis], [(low, high, 0)]))
    return None
