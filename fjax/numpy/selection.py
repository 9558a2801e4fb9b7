"""Functions that pick elements by position, and that find positions."""

from typing import Any

import numpy as np

from fjax.compiler import dtypes, promotion
from fjax.compiler.array import Array
from fjax.compiler.dims import Dim, static
from fjax.compiler.errors import ArgumentError, IndexingError, ShapeError, UnsupportedError
from fjax.compiler.primitive import replaced, without
from fjax.compiler.primitives import views
from fjax.compiler.primitives.indexing import Gather
from fjax.compiler.promotion import to_array
from fjax.compiler.tracing import Tracer
from fjax.lax.gathering import GatherScatterMode, Mode, fill_outside
from fjax.lax.slicing import to_index
from fjax.numpy.conversion import asarray
from fjax.numpy.indexing import Selection
from fjax.numpy.shapes import ravel
from fjax.operands import ArrayLike, check_choice, is_sequence, reject, to_axis, to_dim, to_int

__all__ = ["nonzero", "repeat", "take", "take_along_axis"]


def along(a: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """An array and one of its axes, where None stands for the only axis of the flattened array."""
    x = to_array(a)
    return (ravel(x), 0) if axis is None else (x, to_axis(axis, x.ndim))


def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: Any = None,
    mode: str | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: ArrayLike | None = None,
) -> Array:
    """The slices at `indices` along an axis. Out of bounds, `mode` is "fill" (the default), "clip" or "wrap"."""
    reject("take", out=out)
    check_choice("take's mode", mode, (None, "fill", "clip", "wrap"))
    x, axis = along(a, axis)
    positions = to_index(indices, x.shape[axis], wrap=False)
    index = (*[slice(None)] * axis, positions % x.shape[axis] if mode == "wrap" else positions)
    bounds = GatherScatterMode.CLIP if mode in ("clip", "wrap") else GatherScatterMode.FILL_OR_DROP
    return Selection(x.shape, index, wrap=bounds is not GatherScatterMode.CLIP).read(
        x, bounds, fill_value, unique_indices
    )


def take_along_axis(
    arr: ArrayLike,
    indices: ArrayLike,
    axis: int | None = -1,
    mode: Mode = None,
    fill_value: ArrayLike | None = None,
    *,
    wrap_negative_indices: bool | None = None,
) -> Array:
    """From each line along an axis, the elements at that line's indices. The other axes broadcast."""
    x, axis = along(arr, axis)
    positions, bounds = (
        to_index(indices, x.shape[axis], wrap_negative_indices is not False),
        GatherScatterMode.from_any(mode),
    )
    if positions.ndim != x.ndim:
        raise ShapeError(
            f"take_along_axis cannot index {x.type} with {positions.type}.",
            "Both need equally many axes; add one with `indices[..., None]`.",
        )
    shape = promotion.broadcast_shapes(replaced(x.shape, [axis], [1]), positions.shape)
    if 0 in shape:
        return views.zeros(x.type.with_shape(shape))
    if x.shape[axis] == 0:
        raise IndexingError(f"the empty axis {axis} of {x.type} cannot be indexed.", "Check for that case first.")
    whole = tuple(i for i in range(x.ndim) if i != axis and positions.shape[i] == 1)  # All of it shares an index.
    varying = without(range(x.ndim), whole)
    positions = views.reshape(positions, without(shape, whole))
    axes = tuple(i for i in varying if i == axis or x.shape[i] != 1)
    starts = [positions if i == axis else views.iota(positions.shape, varying.index(i)) for i in axes]
    values = Gather(axes, (1,) * len(axes), unique=shape[axis] == 1 and axes == varying)(x, *starts)
    if bounds is GatherScatterMode.FILL_OR_DROP:
        values = fill_outside(values, [positions], [x.shape[axis] - 1], fill_value)
    values = views.reshape(values, tuple(shape[i] for i in varying + whole))
    return views.transpose(values, views.inverse(varying + whole))


def repeat(
    a: ArrayLike,
    repeats: ArrayLike,
    axis: int | None = None,
    *,
    total_repeat_length: Dim | None = None,
    out_sharding: Any = None,
) -> Array:
    """Each element along an axis, `repeats` times. The last one fills up to `total_repeat_length`, if that is given.

    Traced counts need that length, since they would decide the result's shape.
    """
    reject("repeat", out_sharding=out_sharding)
    x, axis = along(a, axis)
    extent = x.shape[axis]
    if total_repeat_length is None and not is_sequence(repeats):
        count = to_dim(repeats, "the number of repeats")
        before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
        copies = views.broadcast_to(views.reshape(x, (*before, 1, *after)), (*before, count, *after))
        return views.reshape(copies, replaced(x.shape, [axis], [extent * count]))
    counts = to_index(repeats, extent, wrap=False)
    if total_repeat_length is None:
        known = np.broadcast_to(counts.known_value("index"), static(views.broadcast_to(counts, (extent,)).shape))
        if (known < 0).any():
            raise ArgumentError(f"elements cannot be repeated {known.min()} times.", "Pass counts of 0 or more.")
        return take(x, np.repeat(np.arange(len(known)), known), axis, mode="clip")
    # An element's copies end at the total of the counts so far, and a position lies past as many ends as its source.
    square, table = (extent, extent), (to_dim(total_repeat_length), extent)
    ends = (views.broadcast_to(counts, square) * (views.iota(square, 1) <= views.iota(square, 0))).sum(1)
    return take(x, (views.iota(table, 0) >= ends).sum(1), axis, mode="clip")


def nonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> tuple[Array, ...]:
    """For each axis, the positions of the elements that are not zero, cut or filled up to `size` if it is given.

    The array must be concrete.
    """
    x = to_array(a)
    if not x.ndim:
        raise ShapeError("nonzero has no positions to give for a scalar.", "Give it an axis with `atleast_1d`.")
    if size is not None and isinstance(x, Tracer):
        raise UnsupportedError(
            "nonzero does not support traced arrays.", "Use `where(mask, x, y)`, which keeps shapes."
        )
    found = np.nonzero(x.known_value("index"))
    if size is not None:
        size, fills = to_int(size, "the size"), fill_value if isinstance(fill_value, tuple) else (fill_value,) * x.ndim
        if len(fills) != x.ndim:
            raise ArgumentError(
                f"nonzero cannot fill with {fills} for {x.type}.", "Give one value, or one for each axis."
            )
        found = tuple(np.append(row, np.full(size, fill or 0))[:size] for row, fill in zip(found, fills))
    return tuple(asarray(row, dtypes.default("i")) for row in found)
