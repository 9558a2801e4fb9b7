"""Objects that build arrays when they are indexed with slices: `mgrid`, `ogrid`, `r_` and `c_`."""

from typing import Any

from fjax.compiler.array import Array
from fjax.compiler.errors import ArgumentError
from fjax.compiler.primitives import views
from fjax.compiler.promotion import promote_dtypes
from fjax.numpy.conversion import asarray
from fjax.numpy.creation import arange, linspace, meshgrid
from fjax.numpy.joining import concatenate, stack

__all__ = ["c_", "mgrid", "ogrid", "r_"]


def _numbers(part: Any) -> Array:
    """The numbers of a slice. An imaginary step is their count, and then the stop is among them."""
    if not isinstance(part, slice) or part.stop is None:
        raise ArgumentError(f"{part!r:.80} is not a range of numbers.", "Write `start:stop:step` or `start:stop:5j`.")
    start = 0 if part.start is None else part.start
    if isinstance(part.step, complex):
        return asarray(linspace(start, part.stop, int(abs(part.step))))
    return arange(start, part.stop, part.step)


class _Grid:
    def __init__(self, sparse: bool, doc: str) -> None:
        self._sparse, self.__doc__ = sparse, doc

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        if not isinstance(key, tuple):
            return _numbers(key)
        if not key:
            return [] if self._sparse else arange(0)
        grids = meshgrid(*promote_dtypes(*map(_numbers, key)), sparse=self._sparse, indexing="ij")
        return grids if self._sparse else stack(grids)


class _Joiner:
    """A first string "axis,rank,place" sets the axis to join, the least rank, and where a part's own axes begin."""

    def __init__(self, settings: tuple[int, int, int], doc: str) -> None:
        self._settings, self.__doc__ = settings, doc

    def _read(self, text: str) -> tuple[int, ...]:
        try:
            given = tuple(map(int, text.split(",")))
        except ValueError:
            given = ()
        if not 1 <= len(given) <= 3:
            raise ArgumentError(f"{text!r} is not a directive.", 'Write up to three integers, as in "0,2,-1".')
        return given + self._settings[len(given) :]

    def __getitem__(self, key: Any) -> Array:
        parts = list(key) if isinstance(key, tuple) else [key]
        directive = parts.pop(0) if isinstance(parts[0], str) else None
        axis, rank, place = self._settings if directive in (None, "r", "c") else self._read(directive or "")
        arrays = []
        for x in (_numbers(part) if isinstance(part, slice) else asarray(part) for part in parts):
            added = max(rank - x.ndim, 0)
            before = min(place % (added + 1) if place < 0 else place, added)
            arrays.append(views.reshape(x, (1,) * before + x.shape + (1,) * (added - before)))
        result = concatenate(arrays, axis)
        if directive in ("r", "c") and result.ndim == 1:
            return result[None] if directive == "r" else result[:, None]
        return result


mgrid = _Grid(False, "`mgrid[0:2, 0:1:5j]`: the stacked coordinates of all points of a grid.")
ogrid = _Grid(True, "`ogrid[0:2, 0:1:5j]`: a list of a grid's coordinates, each along its own axis.")
r_ = _Joiner((0, 1, -1), "`r_[0:3, x, 7]`: ranges, arrays and numbers, joined along the first axis.")
c_ = _Joiner((-1, 2, 0), "`c_[x, y]`: ranges and arrays joined along the last axis, with vectors as columns.")
