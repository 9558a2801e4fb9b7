"""Functions that pick elements by position, and that find positions."""

from typing import Any

import numpy as np

from fjax._api.config.devices import beside, placed
from fjax._base.operands import ArrayLike, check_choice, is_sequence, refuse_in_place, reject, to_axis, to_dim
from fjax.backends.memory.placement import whole_value
from fjax.compiler import dtypes, promotion
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError, ConcretizationTypeError, IndexingError, ShapeError
from fjax.compiler.primitive import replaced, without
from fjax.compiler.primitives import views
from fjax.compiler.primitives.checks import check_index
from fjax.compiler.primitives.cumulative import Cumulative
from fjax.compiler.primitives.elementwise import convert, select
from fjax.compiler.primitives.indexing import Gather
from fjax.compiler.primitives.ordering import Search
from fjax.compiler.promotion import to_array
from fjax.compiler.symbolic.dims import Dim, at_most, maximum, row_major_strides, static
from fjax.lax.gathering import GatherScatterMode, Mode, fill_outside
from fjax.lax.slicing import to_index
from fjax.numpy.conversion import asarray
from fjax.numpy.indexing import Selection
from fjax.numpy.shapes import ravel

__all__ = ["argwhere", "compress", "extract", "flatnonzero", "nonzero", "place", "repeat", "take", "take_along_axis"]


def along(a: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """An array and one of its axes, where None stands for the only axis of the flattened array."""
    x = to_array(a)
    return (ravel(x), 0) if axis is None else (x, to_axis(axis, x.ndim))


def as_integers(values: ArrayLike) -> ArrayLike:
    """Booleans as 0 and 1."""
    return promotion.cast(values, dtypes.INT32) if getattr(values, "dtype", None) == dtypes.BOOL else values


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
    positions = to_index(as_integers(indices), x.shape[axis], wrap=False)
    index = (*[slice(None)] * axis, positions % x.shape[axis] if mode == "wrap" else positions)
    bounds = GatherScatterMode.CLIP if mode in ("clip", "wrap") else GatherScatterMode.FILL_OR_DROP
    selection = Selection(x.shape, index, bounds is not GatherScatterMode.CLIP, mode is None and fill_value is None)
    return selection.read(x, bounds, fill_value, unique_indices)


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
    bounds = GatherScatterMode.from_any(mode)
    promised = bounds is GatherScatterMode.PROMISE_IN_BOUNDS
    positions = to_index(
        indices, x.shape[axis], not promised if wrap_negative_indices is None else wrap_negative_indices
    )
    if positions.ndim != x.ndim:
        raise ShapeError(
            f"take_along_axis cannot index {x.type} with {positions.type}.",
            "Both need equally many axes; add one with `indices[..., None]`.",
        )
    if mode is None and fill_value is None:
        check_index(indices, positions, x.shape[axis], axis)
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
    values = Gather(axes, (1,) * len(axes), unique=shape[axis] == 1 and axes == varying, drops=promised)(x, *starts)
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
    x, axis = along(a, axis)
    extent = x.shape[axis]
    if total_repeat_length is None and not is_sequence(repeats):
        count = to_dim(repeats, "the number of repeats")
        before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
        copies = views.broadcast_to(views.reshape(x, (*before, 1, *after)), (*before, count, *after))
        return placed(views.reshape(copies, replaced(x.shape, [axis], [extent * count])), out_sharding, "repeat")
    counts = to_index(as_integers(repeats), extent, wrap=False)
    if total_repeat_length is None:
        given = whole_value(to_array(repeats), "index").astype(np.int64)  # Under `jit`, widening has traced `counts`.
        known = np.broadcast_to(given, static(views.broadcast_to(counts, (extent,)).shape))
        if (known < 0).any():
            raise ArgumentError(f"elements cannot be repeated {known.min()} times.", "Pass counts of 0 or more.")
        return placed(take(x, np.repeat(np.arange(len(known)), known), axis, mode="clip"), out_sharding, "repeat")
    # An element's copies end at the total of the counts so far, and a position lies past as many ends as its source.
    length = to_dim(total_repeat_length)
    if extent == 0:
        return placed(views.zeros(x.type.with_shape(replaced(x.shape, [axis], [length]))), out_sharding, "repeat")
    result = take(x, _owners(views.broadcast_to(convert(counts, dtypes.INT32), (extent,)), length), axis, mode="clip")
    return placed(result, out_sharding, "repeat")


def _owners(counts: Array, length: Dim) -> Array:
    """For `length` places dealt out in runs of `counts`, the number of the run that each is in."""
    ends = Cumulative("add", 1)(views.reshape(counts, (1, counts.size)))
    return views.reshape(Search(right=True)(ends, views.iota((1, length), 1)), (length,))


def true_positions(name: str, mask: Array, size: Dim | None) -> Array:
    """Where a flat mask holds. If there are fewer places than `size`, the mask's length fills up."""
    if size is not None:
        if at_most(size := to_dim(size, f"{name}'s size"), -1):
            raise ArgumentError(f"{name} cannot give {size} results.", "Pass a size of 0 or more.")
        return convert(_owners(convert(mask, dtypes.INT32), size), dtypes.default("i"))
    try:
        return beside(asarray(np.flatnonzero(whole_value(mask, "index")), dtypes.default("i")), mask)
    except ConcretizationTypeError:
        raise ConcretizationTypeError(
            f"the shape of {name}'s result depends on values that are only being traced.",
            "Pass `size=`, to fix the number of results; or use `where(mask, x, y)`, which keeps shapes.",
        ) from None


def fill_slices(x: Array, is_kept: Array, fill_value: ArrayLike) -> Array:
    """x, with `fill_value` in each slice along its first axis that is not kept."""
    fill = views.broadcast_to(promotion.cast(fill_value, x.dtype, x.weak_type), x.shape)
    return select(views.broadcast_to(views.reshape(is_kept, (is_kept.size, *[1] * (x.ndim - 1))), x.shape), x, fill)


def slices_at(x: Array, positions: Array, fill_value: ArrayLike) -> Array:
    """The slices along the first axis at `true_positions`, with `fill_value` where those are filled up."""
    if x.size == 0:
        values = views.zeros(x.type.with_shape((positions.size, *x.shape[1:])))
    else:
        values = take(x, positions, 0, mode="clip")
    return fill_slices(values, positions < x.shape[0], fill_value)


def _coordinates(name: str, a: ArrayLike, size: int | None, fill_value: Any) -> tuple[Array, ...]:
    x = to_array(a)
    fills = fill_value if isinstance(fill_value, tuple) else (fill_value,) * x.ndim
    if len(fills) != x.ndim or any(map(is_sequence, fills)):
        raise ArgumentError(f"{name} cannot fill with {fills} for {x.type}.", "Give one scalar, or one for each axis.")
    flat = true_positions(name, ravel(convert(x, dtypes.BOOL)), size)
    if x.ndim == 1 and size is None:
        return (flat,)
    found = [flat // maximum(stride, 1) % maximum(n, 1) for stride, n in zip(row_major_strides(x.shape), x.shape)]
    if size is None or fill_value is None:  # The position past the end wraps round to 0 on every axis.
        return tuple(found)
    return tuple(fill_slices(row, flat < x.size, fill) for row, fill in zip(found, fills))


def nonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> tuple[Array, ...]:
    """For each axis, the positions of the elements that are not zero.

    A traced array needs a `size`, to which they are cut, or filled up with `fill_value`, by default 0.
    """
    x = to_array(a)
    if not x.ndim:
        raise ShapeError("nonzero has no positions to give for a scalar.", "Give it an axis with `atleast_1d`.")
    return _coordinates("nonzero", x, size, fill_value)


def flatnonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """`nonzero` of the flattened array."""
    return _coordinates("flatnonzero", ravel(a), size, fill_value)[0]


def argwhere(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """`nonzero`, as a matrix with a row for each element."""
    x = to_array(a)
    columns = _coordinates("argwhere", x if x.ndim else ravel(x), size, fill_value)
    matrix = views.Concatenate(1)(*(views.reshape(column, (column.size, 1)) for column in columns))
    return views.slice_along(matrix, 1, 0, x.ndim)


def compress(
    condition: ArrayLike,
    a: ArrayLike,
    axis: int | None = None,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    out: Any = None,
) -> Array:
    """The slices along an axis for which `condition` holds. A traced one needs a `size` to cut or fill up to."""
    reject("compress", out=out)
    (x, axis), mask = along(a, axis), convert(to_array(condition), dtypes.BOOL)
    length = x.shape[axis]
    if mask.ndim != 1 or (size is None and mask.size > length and mask[length:].any()):
        raise ShapeError(
            f"the condition {mask.type} does not fit axis {axis} of {x.type}.", "Give a truth value for each slice."
        )
    if size is not None and to_dim(size) > length:
        raise ArgumentError(f"{size} slices cannot be kept out of {length}.", "Pass a smaller size.")
    positions = true_positions("compress", views.pad(mask, [(0, length - mask.size, 0)]), size)
    return views.move_axis(slices_at(views.move_axis(x, axis, 0), positions, fill_value), 0, axis)


def extract(condition: ArrayLike, arr: ArrayLike, *, size: int | None = None, fill_value: ArrayLike = 0) -> Array:
    """`compress`, with both arrays flattened."""
    return compress(ravel(condition), ravel(arr), size=size, fill_value=fill_value)


def place(arr: ArrayLike, mask: ArrayLike, vals: ArrayLike, *, inplace: bool = True) -> Array:
    """A copy of the array with `vals`, repeated as needed, in the places where the mask holds."""
    refuse_in_place("place", inplace)
    x, chosen, values = to_array(arr), ravel(convert(to_array(mask), dtypes.BOOL)), ravel(vals)
    if chosen.size != x.size or values.size == 0:
        raise ShapeError(
            f"place cannot put {values.type} into {x.type} by a mask of {chosen.size} elements.",
            "Give a truth value for each element, and at least one value.",
        )
    numbers = Cumulative("add", 0)(convert(chosen, dtypes.INT32)) - 1
    placed = convert(take(values, numbers, mode="wrap"), x.dtype, x.weak_type)
    return views.reshape(select(chosen, placed, ravel(x)), x.shape)
