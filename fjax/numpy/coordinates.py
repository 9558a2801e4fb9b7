"""Makes arrays of positions, and converts between flat positions and positions on several axes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fjax._base.operands import (
    ArrayLike,
    DTypeLike,
    ShapeLike,
    check_choice,
    is_sequence,
    to_dim,
    to_int,
    to_ints,
    to_shape,
)
from fjax.backends.memory.placement import whole_value
from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError, DTypeError, ShapeError
from fjax.compiler.primitive import replaced
from fjax.compiler.primitives import views
from fjax.compiler.promotion import to_array
from fjax.compiler.symbolic.dims import Dim, at_most, product
from fjax.lax.shapes import broadcasted_iota, iota
from fjax.lax.slicing import to_index
from fjax.numpy.arithmetic import clip
from fjax.numpy.conversion import asarray
from fjax.numpy.joining import stack
from fjax.numpy.logic import where
from fjax.numpy.selection import nonzero
from fjax.numpy.shapes import shape as shape_of

__all__ = [
    "diag_indices", "diag_indices_from", "indices", "ix_", "mask_indices", "ravel_multi_index", "tril_indices",
    "tril_indices_from", "triu_indices", "triu_indices_from", "unravel_index",
]  # fmt: skip

Positions = tuple[Array, ...]


def indices(dimensions: ShapeLike, dtype: DTypeLike = None, sparse: bool = False) -> Any:
    """For each axis of a grid, every point's position on it: stacked or, if `sparse`, as a tuple that broadcasts."""
    sizes, dtype = to_shape(dimensions), int if dtype is None else dtype
    grids = tuple(
        broadcasted_iota(dtype, replaced((1,) * len(sizes), [axis], [size]) if sparse else sizes, axis)
        for axis, size in enumerate(sizes)
    )
    return grids if sparse else stack(grids) if grids else asarray([], dtype)


def ix_(*args: ArrayLike) -> Positions:
    """Each vector along an axis of its own, so that together they index every combination."""
    results = []
    for axis, x in enumerate(map(asarray, args)):
        if x.ndim != 1:
            raise ShapeError(f"ix_ needs vectors, and got {x.type}.", "Flatten it with `ravel`.")
        x = nonzero(x)[0] if x.dtype == dtypes.BOOL else x if x.size else asarray(x, int)
        results.append(views.reshape(x, replaced((1,) * len(args), [axis], x.shape)))
    return tuple(results)


def diag_indices(n: Dim, ndim: int = 2) -> Positions:
    """The index of the main diagonal of an array with `ndim` axes of size n."""
    if to_dim(n, "the size") < 0 or to_int(ndim, "the number of axes") < 0:
        raise ArgumentError(f"no array has {ndim} axes of size {n}.", "Pass numbers that are not negative.")
    return (iota(int, n),) * ndim


def diag_indices_from(arr: ArrayLike) -> Positions:
    """The index of the main diagonal of an array whose axes all have one size."""
    sizes = shape_of(arr)
    if len(sizes) < 2 or len(set(sizes)) > 1:
        raise ShapeError(f"the shape {sizes} has no main diagonal.", "Pass an array with two or more equal axes.")
    return diag_indices(sizes[0], len(sizes))


def _triangle(find: Callable[..., Any], k: int, sizes: Sequence[Any]) -> Positions:
    if len(sizes) != 2:
        raise ShapeError(f"the shape {tuple(sizes)} has no triangle.", "Pass a matrix.")
    rows, columns = to_ints(sizes, "a size")
    return tuple(asarray(positions, int) for positions in find(rows, to_int(k, "the offset"), columns))


def tril_indices(n: int, k: int = 0, m: int | None = None) -> Positions:
    """The rows and columns of the elements on and below diagonal k of an n by m matrix."""
    return _triangle(np.tril_indices, k, (n, n if m is None else m))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> Positions:
    """The rows and columns of the elements on and above diagonal k of an n by m matrix."""
    return _triangle(np.triu_indices, k, (n, n if m is None else m))


def tril_indices_from(arr: ArrayLike, k: int = 0) -> Positions:
    """`tril_indices` for the shape of a matrix."""
    return _triangle(np.tril_indices, k, shape_of(arr))


def triu_indices_from(arr: ArrayLike, k: int = 0) -> Positions:
    """`triu_indices` for the shape of a matrix."""
    return _triangle(np.triu_indices, k, shape_of(arr))


def mask_indices(n: int, mask_func: Callable[[Array, int], Array], k: int = 0, *, size: int | None = None) -> Positions:
    """The positions that a function such as `triu` keeps of an n by n matrix. Under `jit` it needs `size`."""
    return nonzero(mask_func(views.full(to_shape((n, n)), 1, dtypes.default("f")), k), size=size)


def unravel_index(indices: ArrayLike, shape: Any) -> Positions:
    """Flat positions as positions on each axis. A negative one counts from the end, and any outside is clamped."""
    sizes = list(shape) if is_sequence(shape) else [shape]
    flat = rest = to_index(indices, 0, wrap=False)
    found = []
    for size in reversed(sizes):
        found.append(rest % size)
        rest = rest // size
    before, beyond = (rest < -1) & (flat < 0), rest > 0
    return tuple(where(beyond, size - 1, where(before, 0, x)) for size, x in zip(sizes, reversed(found)))


def bounded(name: str, positions: Array, extent: Any, mode: str) -> Array:
    """Positions from 0 up to `extent`, by the mode "clip", "wrap" or "raise". The last needs them concrete."""
    if mode == "raise" and not ((known := whole_value(positions, "number")) >= 0).all() & (known < extent).all():
        raise ArgumentError(f"{name} got a position outside 0 to {extent - 1}.", 'Pass `mode="clip"` or `mode="wrap"`.')
    return clip(positions, 0, extent - 1) if mode == "clip" else positions % extent if mode == "wrap" else positions


def ravel_multi_index(
    multi_index: Sequence[ArrayLike],
    dims: ShapeLike,
    mode: str = "raise",
    order: str = "C",
    *,
    dtype: DTypeLike = None,
) -> Array:
    """Positions on each axis as flat ones. Under `jit`, `mode` must be "clip", "wrap" or "ignore"."""
    check_choice("ravel_multi_index's mode", mode, ("raise", "clip", "wrap", "ignore"))
    check_choice("the order", order, ("C", "F"))
    sizes, arrays = to_shape(dims), [to_array(x) for x in multi_index]
    dtype = dtypes.default("i") if dtype is None else dtypes.canonical(dtype)
    if len(sizes) != len(arrays):
        raise ShapeError(f"the shape {sizes} has no positions on {len(arrays)} axes.", "Give one array for each axis.")
    if dtypes.kind(dtype) not in "iu" or at_most(dtypes.limits(dtype)[1] + 2, product(sizes)):
        raise DTypeError(f"{dtype} cannot hold the flat positions of {sizes}.", "Pass a wide enough integer `dtype`.")
    pairs = [
        (bounded("ravel_multi_index", to_index(x, size, wrap=False), size, mode), size)
        for x, size in zip(arrays, sizes)
    ]
    step = lambda flat, pair: flat * pair[1] + asarray(pair[0], dtype)
    return functools.reduce(step, pairs if order == "C" else pairs[::-1], asarray(0, dtype))
