"""Primitives that move or combine elements along an axis, on pieces that are split along that very axis."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fjax.compiler import dtypes, expr
from fjax.compiler.array import Array, scalar
from fjax.compiler.dtypes import DType
from fjax.compiler.partition.factors import Rule
from fjax.compiler.partition.grid import Split, whole
from fjax.compiler.partition.resharding import nothing, own_start
from fjax.compiler.partition.shifting import Line, joined
from fjax.compiler.partition.windows import scatter_own
from fjax.compiler.primitive import Primitive, replaced
from fjax.compiler.primitives import elementwise, ranks, reductions, views
from fjax.compiler.primitives.cumulative import Cumulative
from fjax.compiler.primitives.indexing import Scatter
from fjax.compiler.primitives.ordering import Sort, take_along
from fjax.compiler.primitives.windows import Fold, Unfold
from fjax.compiler.symbolic.dims import Shape, static


def identity(operation: str, dtype: DType) -> Array:
    return nothing(dtype) if operation == "add" else scalar(expr.identity(operation, dtype), dtype, weak=True)


def widened(x: Array) -> Array:
    """Sums of 16-bit floats are made in float32, and rounded once."""
    return elementwise.convert(x, dtypes.FLOAT32) if x.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else x


def without_padding(x: Array, line: Line, length: int, fill: Array) -> Array:
    return line.masked(x, line.starts(*static([x.shape[line.axis]])), length, fill)


class _Crossing(NamedTuple):
    """One axis of an equation. An operand may be whole along it."""

    line: Line
    lengths: Sequence[int]  # Of the operands, but for scalars.
    length: int  # Of the result.

    @property
    def size(self) -> int:
        return -(-self.length // self.line.parts)

    def fetch(self, x: Array, starts: Sequence[int], size: int, needed: range | None = None, operand: int = 0) -> Array:
        length = self.lengths[operand]
        return self.line.fetch(x, starts, size, needed or range(length), x.shape[self.line.axis] == length)


def _slice(x: Array, along: _Crossing, start: int, step: int) -> Array:
    span, whole_span = static([views.spanned(along.size, step), views.spanned(along.length, step)])
    x = along.fetch(x, along.line.starts(along.size * step, start), span, range(start, start + whole_span))
    return views.slice_along(x, along.line.axis, 0, along.size, step)


def _pad(x: Array, fill: Array, along: _Crossing, low: int, gap: int) -> Array:
    line, starts = along.line, along.line.starts(along.size, -low)
    is_whole, (span,) = x.shape[line.axis] == along.lengths[0], static([views.spanned(along.lengths[0], gap + 1)])
    x = views.pad(x, replaced([(0, 0, 0)] * x.ndim, [line.axis], [(0, gap, gap)]), fill)
    return line.masked(line.fetch(x, starts, along.size, range(span), is_whole), starts, span, fill)


def _concatenate(parts: Sequence[Array], along: _Crossing) -> Array:
    line, result, done = along.line, None, 0
    for operand, (part, length) in enumerate(zip(parts, along.lengths)):
        starts, done = line.starts(along.size, -done), done + length
        part = along.fetch(part, starts, along.size, operand=operand)
        result = part if result is None else line.masked(part, starts, length, result)
    assert result is not None
    return result


def _fold(x: Array, fold: Fold, lines: Sequence[_Crossing], shape: Shape) -> Array:
    """Each rank adds up the windows that reach its piece."""
    offsets = []
    for along in lines:
        window, firsts = next(w for w in fold.windows if w.axis == along.line.axis), along.line.starts(along.size)
        (span,), stride = static([views.spanned(window.size, window.dilation)]), window.stride
        starts = [(first - span) // stride + 1 for first in firsts]
        count = max(1, *((first + along.size - 1) // stride + 1 - start for first, start in zip(firsts, starts)))
        x = along.line.masked(along.fetch(x, starts, count), starts, along.lengths[0], nothing(x.dtype))
        shape = replaced(shape, [window.axis], [(count - 1) * stride + span])
        offsets.append({at: first - start * stride for at, (first, start) in enumerate(zip(firsts, starts))})
    x = replace(fold, shape=shape)(x)
    for along, offset in zip(lines, offsets):
        x = along.line.window(x, offset, along.size)
    return x


def _running_total(x: Array, total: Cumulative, along: _Crossing) -> Array:
    """Each rank's own, combined with the last totals of the ranks before it."""
    (axis, grid, axes), fill = along.line, identity(total.operation, widened(x).dtype)
    piece = along.fetch(widened(x), along.line.starts(along.size), along.size)
    own = total(without_padding(piece, along.line, along.length, fill))
    last = views.slice_along(own, axis, 0 if total.reverse else along.size - 1, 1)
    rows = ranks.gather(last, grid.rank_count, grid.groups(axes))
    ahead = views.iota(rows.shape, 0) - grid.own_position(axes)
    earlier = elementwise.select(ahead > 0 if total.reverse else ahead < 0, rows, fill)
    before = views.broadcast_to(reductions.reduce(total.operation, earlier, [0]), own.shape)
    combine = {"add": elementwise.add, "max": elementwise.maximum, "min": elementwise.minimum}[total.operation]
    return elementwise.convert(combine(before, own), x.dtype, x.type.weak)


def across(
    primitive: Primitive, operands: Sequence[Array], shapes: Sequence[Shape], lines: Sequence[Line], shape: Shape
) -> Array:
    """The result's piece, of this `shape`. `shapes` are those of the whole operands and result."""
    lengths = lambda axis: static([each[axis] for each in shapes if each])
    crossings = [_Crossing(line, lengths(line.axis)[:-1], lengths(line.axis)[-1]) for line in lines]
    x, axes = operands[0], [line.axis for line in lines]
    match primitive:
        case views.Slice(starts, _, steps):
            rest = replaced(starts, axes, [0] * len(axes)), replaced(shape, axes, [x.shape[axis] for axis in axes])
            x = views.Slice(*rest, replaced(steps, axes, [1] * len(axes)))(x)
            for axis, along in zip(axes, crossings):
                x = _slice(x, along, static([starts[axis]])[0], steps[axis])
            return x
        case views.Pad(widths):
            for axis, along in zip(axes, crossings):
                x = _pad(x, operands[1], along, static([widths[axis][0]])[0], widths[axis][2])
            return views.pad(x, replaced(widths, axes, [(0, 0, 0)] * len(axes)), operands[1])
        case views.Flip():
            for along in crossings:
                x = along.fetch(x, along.line.starts(-along.size, along.length - along.size), along.size)
            return primitive(x)
        case Unfold(windows):
            for axis, along in zip(axes, crossings):
                _, taps, stride, dilation = next(window for window in windows if window.axis == axis)
                (reach,) = static([(along.size - 1) * stride + views.spanned(taps, dilation)])
                x = along.fetch(x, along.line.starts(along.size * stride), reach)
            return primitive(x)
        case Fold():
            return _fold(x, primitive, crossings, shape)
        case Cumulative():
            return _running_total(x, primitive, *crossings)
    assert isinstance(primitive, views.Concatenate)
    return _concatenate(operands, *crossings)


def update_runs(scatter: Scatter, operands: Sequence[Array], rule: Rule, lines: Sequence[Line], split: Split) -> Array:
    """A scatter of one window at known starts. Along the `lines`, its values come to the ranks that they update."""
    (x, values, *indices), grid, masks = operands, lines[0].grid, []
    rest = dict(zip(scatter.axes, zip(scatter.sizes, indices)))
    for line in lines:
        length, count = static([shape[line.axis] for shape in rule.shapes[:2]])
        along, start = _Crossing(line, (length, count), length), int(rest.pop(line.axis)[1])
        x, starts = along.fetch(x, line.starts(along.size), along.size), line.starts(along.size, -start)
        values = along.fetch(values, starts, along.size, operand=1)
        masks.append((line, starts, count))
    if not rest:
        rest, split = {0: (x.shape[0], scalar(0, dtypes.INT32))}, whole(x.ndim)
    sizes, given = zip(*rest.values())
    result = scatter_own(replace(scatter, axes=tuple(rest), sizes=sizes), [x, values, *given], rule, split, grid)
    for line, starts, count in masks:
        result = line.masked(result, starts, count, x)
    return result


def slice_term(x: Array, line: Line, start: int, size: int, step: int) -> Array:
    """What this rank holds of a short slice, as one term of a sum."""
    extent, span = static([x.shape[line.axis], views.spanned(size, step)])
    starts = line.starts(-extent, start)
    holders = {at: own for at, own in enumerate(starts) if -span < own < extent}
    x = line.masked(line.window(x, holders, span), starts, extent, nothing(x.dtype))
    return views.slice_along(x, line.axis, 0, size, step)


def first_sorted(sort: Sort, keys: Sequence[Array], line: Line) -> Array:
    """The first positions of all are among the first of each rank. Those stay in order of rank, which breaks ties."""
    (axis, grid, axes), (extent, count) = line, static([keys[0].shape[-1], sort.count])
    own = replace(sort, count=min(count, extent))(*keys)
    everyones = lambda x: joined(ranks.gather(x, grid.rank_count, grid.groups(axes)), axis)
    best = sort(*(everyones(take_along(key, own, axis)) for key in keys))
    return take_along(everyones(own + own_start(grid, axes, extent)), best, axis)
