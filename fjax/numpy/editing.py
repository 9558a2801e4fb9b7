"""Functions that return an array with some elements replaced, added or removed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fjax._base.operands import ArrayLike, Axes, check_choice, refuse_in_place, reject, to_axes, to_int
from fjax.backends.memory.placement import whole_value
from fjax.compiler import dtypes, promotion
from fjax.compiler.array import Array, Concrete
from fjax.compiler.errors import IndexingError, ShapeError
from fjax.compiler.primitive import replaced
from fjax.compiler.primitives import views
from fjax.compiler.promotion import to_array
from fjax.compiler.symbolic import guards
from fjax.compiler.symbolic.dims import Dim, Polynomial, minimum, product
from fjax.lax.gathering import Mode
from fjax.lax.slicing import split, to_index
from fjax.numpy.arithmetic import clip
from fjax.numpy.conversion import array, asarray, strong
from fjax.numpy.coordinates import bounded, diag_indices_from
from fjax.numpy.coordinates import indices as grid_positions
from fjax.numpy.joining import stack
from fjax.numpy.selection import along, nonzero, take, take_along_axis
from fjax.numpy.shapes import broadcast_arrays, moveaxis, ravel, resize

__all__ = ["choose", "delete", "fill_diagonal", "insert", "put", "put_along_axis", "trim_zeros"]


def put(a: ArrayLike, ind: ArrayLike, v: ArrayLike, mode: str | None = None, *, inplace: bool = True) -> Array:
    """The array with values, repeated as needed, at flat positions. Without a `mode`, any outside is dropped."""
    refuse_in_place("put", inplace)
    check_choice("put's mode", mode, (None, "clip", "wrap"))
    x, positions, values = to_array(a), ravel(ind), ravel(v)
    if 0 in (x.size, positions.size, values.size):
        return x
    positions = to_index(positions, x.size, wrap=False)
    positions = positions if mode is None else bounded("put", positions, x.size, mode)
    return views.reshape(ravel(x).at[positions].set(resize(values, positions.shape)), x.shape)


def put_along_axis(
    arr: ArrayLike, indices: ArrayLike, values: ArrayLike, axis: int | None, inplace: bool = True, *, mode: Mode = None
) -> Array:
    """The array with values at the positions that `take_along_axis` would read."""
    refuse_in_place("put_along_axis", inplace)
    (x, line), positions = along(arr, axis), to_array(indices)
    if positions.ndim != x.ndim:
        raise ShapeError(
            f"put_along_axis cannot index {x.type} with {positions.type}.",
            "Both need equally many axes; add one with `indices[..., None]`.",
        )
    index = replaced(grid_positions(x.shape, sparse=True), [line], [positions])
    return views.reshape(x.at[index].set(values, mode=mode), to_array(arr).shape)


def fill_diagonal(a: ArrayLike, val: ArrayLike, wrap: bool = False, *, inplace: bool = True) -> Array:
    """The array with values, repeated as needed, on its main diagonal, which starts again in a tall one if `wrap`."""
    refuse_in_place("fill_diagonal", inplace)
    x = to_array(a)
    if x.ndim == 2:
        rows, columns = x.shape
        count = (rows * columns + columns) // (columns + 1) if wrap else minimum(rows, columns)
        step = columns + 1
    else:
        count = diag_indices_from(x)[0].size
        step = sum(product([count] * axis) for axis in range(x.ndim))
    return put(x, views.iota((count,), 0) * step, val, inplace=False)


def choose(a: ArrayLike, choices: Sequence[ArrayLike] | Array, out: Any = None, mode: str = "raise") -> Array:
    """At each position, the element of the choice that `a` numbers. Under `jit`, `mode` must be "clip" or "wrap"."""
    reject("choose", out=out)
    check_choice("choose's mode", mode, ("raise", "clip", "wrap"))
    numbers = bounded("choose", to_index(a, len(choices), wrap=False), len(choices), mode)
    numbers, *options = broadcast_arrays(numbers, *choices)
    return strong(take_along_axis(stack(options), numbers[None], 0, "clip")[0])


def _positions(obj: Any, extent: Dim) -> Array:
    positions = views.iota((extent,), 0)[obj] if isinstance(obj, slice) else asarray(obj)
    return positions if positions.size else asarray(positions, int)


def delete(
    arr: ArrayLike, obj: ArrayLike | slice, axis: int | None = None, *, assume_unique_indices: bool = False
) -> Array:
    """The array without some slices along an axis. Traced positions need `assume_unique_indices`, to fix its shape."""
    x, axis = along(arr, axis)
    if (
        isinstance(length := x.shape[axis], Polynomial)
        and isinstance(obj, int | Polynomial)
        and -length <= obj < length
    ):
        before, _, after = split(x, (place := obj + length if obj < 0 else obj, 1, length - place - 1), axis)
        return views.Concatenate(axis)(before, after)
    extent = to_int(length, "the length of the axis")
    # Under `jit`, a constant stays one only in NumPy.
    positions = np.arange(extent)[obj] if isinstance(obj, slice) else obj
    if isinstance(positions, Array) and not isinstance(positions, Concrete) and assume_unique_indices:
        kept = views.full((extent,), True, dtypes.BOOL).at[to_index(positions, extent)].set(False, mode="clip")
        return take(x, nonzero(kept, size=max(extent - len(ravel(positions)), 0))[0], axis, mode="clip")
    known = whole_value(positions, "index") if isinstance(positions, Array) else np.asarray(positions)
    try:
        return take(x, np.delete(np.arange(extent), known if known.size else []), axis, mode="clip")
    except (IndexError, ValueError) as error:
        raise IndexingError(
            f"delete cannot remove {obj!r:.80} from axis {axis} of {x.type}: {error}.",
            "Pass positions on that axis, a slice, or a mask of its length.",
        ) from None


def insert(arr: ArrayLike, obj: ArrayLike | slice, values: ArrayLike, axis: int | None = None) -> Array:
    """The array with values put in before some positions along an axis."""
    x, axis = along(arr, axis)
    extent = x.shape[axis]
    positions = clip(to_index(_positions(obj, extent), extent), 0, extent)
    if positions.ndim > 1:
        raise ShapeError(f"insert cannot use the positions {positions.type}.", "Pass one, a vector or a slice.")
    new = array(values, x.dtype, ndmin=x.ndim)
    # One position takes any number of values. With one value, or one for each position, it is no special case.
    if positions.size == 1 or (new.shape[axis] not in (1, positions.size) and guards.equal(positions.size, 1)):
        new = new if positions.ndim else moveaxis(new, 0, axis)
        positions = views.broadcast_to(ravel(positions), (new.shape[axis],))
    # Every element moves on by the number of new ones before it.
    places = positions + positions.argsort().argsort()
    moved = views.iota((extent,), 0) + views.full((extent,), 0, dtypes.INT32).at[positions].add(1, mode="drop").cumsum()
    result = views.full(replaced(x.shape, [axis], [extent + positions.size]), 0, x.dtype, x.weak_type)
    for where, part in ((moved, x), (places, promotion.cast(new, x.dtype, x.weak_type))):
        result = result.at[(*[slice(None)] * axis, where)].set(part, unique_indices=True)
    return result


def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: Axes = None) -> Array:
    """A concrete array without the slices of zeros at the front ("f"), the back ("b") or both of some axes."""
    check_choice("the ends to trim", trim.lower(), ("fb", "bf", "f", "b"))
    x = to_array(filt)
    index = [slice(None)] * x.ndim
    found = np.nonzero(np.atleast_1d(whole_value(x, "index")))
    for each in to_axes(axis, x.ndim):
        start, stop = (int(found[each].min()), int(found[each].max()) + 1) if found[each].size else (0, 0)
        index[each] = slice(start if "f" in trim.lower() else 0, stop if "b" in trim.lower() or not stop else None)
    return x[tuple(index)]
