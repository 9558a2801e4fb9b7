"""NumPy's indexing, for reading and for writing: what `x[index]` selects, as views, a gather or a scatter."""

from typing import Any, NamedTuple

import numpy as np

from fjax._api.config.devices import beside
from fjax._base.operands import ArrayLike, to_dim
from fjax.backends.memory.placement import is_bare, whole_value
from fjax.compiler import dtypes, promotion
from fjax.compiler.array import Array, advice_on, scalar
from fjax.compiler.errors import ConcretizationTypeError, IndexingError, NonConcreteBooleanIndexError, ShapeError
from fjax.compiler.primitive import replaced, without
from fjax.compiler.primitives import elementwise, views
from fjax.compiler.primitives.checks import check_index
from fjax.compiler.primitives.indexing import Gather, Scatter
from fjax.compiler.symbolic.dims import Dim, Polynomial, Shape, at_most, maximum, minimum
from fjax.lax.gathering import GatherScatterMode, fill_outside
from fjax.lax.shapes import index_dtype
from fjax.lax.slicing import as_positions, to_index
from fjax.numpy.conversion import asarray


class _Range(NamedTuple):
    """`size` positions, `step` apart, from the lowest at `start`."""

    start: Dim
    size: Dim
    step: int = 1
    backwards: bool = False


def _range(part: slice, extent: Dim) -> _Range:
    try:
        first, last, step = (
            None if x is None else to_dim(x, "a slice's bound") for x in (part.start, part.stop, part.step)
        )
    except ConcretizationTypeError:
        raise IndexingError(
            "a slice has a traced bound, so its size is not known while tracing.",
            "Use `lax.dynamic_slice` or `lax.dynamic_update_slice`, which take a traced start and a fixed size.",
        ) from None
    if step == 0 or isinstance(step, Polynomial):
        raise IndexingError(f"a slice cannot have the step {step}.", "Use a fixed step that is not 0.")
    backwards, step = step is not None and step < 0, abs(step or 1)

    def edge(bound: Dim | None, default: Dim) -> Dim:
        return default if bound is None else (bound + extent if bound < 0 else bound) + int(backwards)

    low, high = (edge(last, 0), edge(first, extent)) if backwards else (edge(first, 0), edge(last, extent))
    # The bounds are not clamped first, so that `x[3:]` and `x[:-3]` spell a symbolic size alike.
    length = maximum(minimum(minimum(high - low, high), minimum(extent - low, extent)), 0)
    size, edge_inside = (length + step - 1) // step, minimum(maximum(high if backwards else low, 0), extent)
    start = edge_inside - views.spanned(size, step) if backwards else edge_inside
    return _Range(start if size != 0 else 0, size) if size in (0, 1) else _Range(start, size, step, backwards)


def _mask(part: Array) -> np.ndarray:
    try:
        return whole_value(part, "array")
    except ConcretizationTypeError:
        raise NonConcreteBooleanIndexError(
            f"a traced {part.type} cannot be an index, since the result's shape would depend on its values.",
            "Keep the shape fixed with `fjax.numpy.where(mask, x, 0)`, or with the `where` argument of a reduction.",
        ) from None


def _parts(index: Any, shape: Shape) -> list[Any]:
    """Each part of an index as None, an ellipsis, a slice, a `Dim`, an integer `Array` or a NumPy mask."""
    if isinstance(index, list):
        raise IndexingError("a list is not an index.", "Use `x[fjax.numpy.array(items)]`, or `x[tuple(items)]`.")
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        if not (part is None or part is ... or type(part) in (int, slice, Polynomial)):
            if isinstance(part, list | tuple | range):
                part = asarray(part) if len(part) else asarray(part, int)
            elif isinstance(part, np.ndarray | np.generic) and part.dtype.kind in "iu":
                part = as_positions(part, max([size for size in shape if isinstance(size, int)], default=0))
            elif isinstance(part, Array | np.ndarray | np.generic | int):
                part = asarray(part)
            if not isinstance(part, Array) or dtypes.kind(part.dtype) not in "biu":
                raise IndexingError(
                    f"{part.type if isinstance(part, Array) else repr(part)} is not an index.",
                    advice_on(part, "Use integers, slices, None, `...`, and arrays of integers or booleans."),
                )
            if part.dtype == dtypes.BOOL:
                part = _mask(part)
            elif is_bare(part) and not part.ndim:
                part = int(part)
        parts.append(part)
    return parts


class Selection:
    """The elements that an index selects from arrays of one shape.

    Each axis has a range or an array of positions. The arrays broadcast to `points`, and the selected values have
    the shape `outer` with `points` inserted at `place`.
    """

    def __init__(self, shape: Shape, index: Any, wrap: bool = True, is_checked: bool = False) -> None:
        self.shape, self.wrap, self._is_checked = shape, wrap, is_checked
        self.ranges: dict[int, _Range] = {}
        self.positions: dict[int, Array] = {}
        self.outer: list[Dim] = []
        self.distinct = True  # Whether it is certain that no element is selected twice.
        self._point_shapes: list[Shape] = []

        parts = _parts(index, shape)
        spare = len(shape) - sum(p.ndim if type(p) is np.ndarray else p is not None and p is not ... for p in parts)
        ellipses = sum(part is ... for part in parts)
        if spare < 0 or ellipses > 1:
            raise IndexingError(
                f"an array of shape {shape} cannot take an index of {len(shape) - spare} axes and {ellipses} ellipses.",
                "Index each axis at most once, and use `...` at most once.",
            )
        places: dict[int, int] = {}  # For each part that picks positions, how many axes of the result precede it.
        for number, part in enumerate(parts if ellipses else [*parts, ...]):
            if part is None:
                self.outer.append(1)
            elif part is ... or type(part) is slice:
                for _ in range(spare if part is ... else 1):
                    extent = shape[self._axis]
                    span = _Range(0, extent) if part is ... or part == slice(None) else _range(part, extent)
                    self.ranges[self._axis] = span
                    self.outer.append(span.size)
            else:
                places[number] = len(self.outer)
                self._pick_mask(part) if type(part) is np.ndarray else self._pick(part)
        # NumPy's advanced indexing: the points take the place of adjacent array indices, and otherwise come first.
        self.place = min(places.values()) if places and max(places) - min(places) < len(places) else 0
        try:
            self.points = promotion.broadcast_shapes(*self._point_shapes)
        except ShapeError as error:
            raise ShapeError(f"in an index, {error.problem}", error.advice) from None
        self.result: Shape = (*self.outer[: self.place], *self.points, *self.outer[self.place :])

    @property
    def _axis(self) -> int:
        return len(self.ranges) + len(self.positions)

    def _pick(self, part: Dim | Array) -> None:
        extent = self.shape[self._axis]
        if not isinstance(part, Array):
            position = part + extent if self.wrap and at_most(part, -1) else part
            if at_most(0, position) and at_most(position + 1, extent):
                self.ranges[self._axis] = _Range(position, 1)
                return
        positions = to_index(part, extent, self.wrap)
        if self._is_checked:
            check_index(part, positions, extent, self._axis)
        self.positions[self._axis] = positions
        self._point_shapes.append(positions.shape)
        self.distinct &= positions.size == 1

    def _pick_mask(self, mask: np.ndarray) -> None:
        if mask.size and mask.shape != self.shape[self._axis : self._axis + mask.ndim]:
            raise IndexingError(
                f"a mask of shape {mask.shape} does not fit the shape {self.shape} from axis {self._axis} on.",
                "A mask must have the sizes of the axes that it indexes.",
            )
        self._point_shapes.append((int(mask.sum()),))
        for positions in np.nonzero(mask) if mask.ndim else ():
            self.positions[self._axis] = as_positions(positions, self.shape[self._axis])

    def _to_result(self, values: Array) -> Array:
        """From values in the order (points, outer) to the result's."""
        if self.place == 0 or not self.points:
            return views.reshape(values, self.result)
        return views.transpose(views.reshape(values, (*self.points, *self.outer)), self._order())

    def _order(self) -> tuple[int, ...]:
        count = len(self.points)
        return (*range(count, count + self.place), *range(count), *range(count + self.place, len(self.result)))

    def _flipped(self, values: Array, first_axis: int) -> Array:
        axes = tuple(first_axis + axis for axis, span in self.ranges.items() if span.backwards)
        return views.Flip(axes)(values) if axes else values

    def read(
        self, x: Array, mode: GatherScatterMode, fill_value: ArrayLike | None = None, unique: bool = False
    ) -> Array:
        if 0 in self.result:
            return beside(views.zeros(x.type.with_shape(self.result)), x)
        if any(x.shape[axis] == 0 for axis in self.positions):
            raise IndexingError(f"an empty axis of {x.type} cannot be indexed.", "Check for that case first.")
        spans = [self.ranges.get(axis) or _Range(0, extent) for axis, extent in enumerate(x.shape)]
        if any(span.size != extent for span, extent in zip(spans, x.shape)):
            x = views.Slice(*list(zip(*spans))[:3])(x)
        values = self._flipped(x, 0)
        if self.positions:
            axes, starts = tuple(self.positions), [views.broadcast_to(p, self.points) for p in self.positions.values()]
            # In JAX, one contiguous window is a dynamic slice, whose gradient goes to where it was clamped.
            is_window = not self.points and all(span.step == 1 for span in spans)
            drops = mode is GatherScatterMode.PROMISE_IN_BOUNDS and not is_window
            values = Gather(axes, (1,) * len(axes), unique or self.distinct, drops)(values, *starts)
            if mode is GatherScatterMode.FILL_OR_DROP:
                values = fill_outside(values, starts, [x.shape[axis] - 1 for axis in axes], fill_value)
        return self._to_result(values)

    def _from_result(self, values: Array) -> Array:
        """From values that broadcast to the result, to `points` followed by a window of the array."""
        extra = max(values.ndim - len(self.result), 0)
        if all(size == 1 for size in values.shape[:extra]):
            values = views.reshape(values, values.shape[extra:])
        values = views.transpose(views.broadcast_to(values, self.result), views.inverse(self._order()))
        window = [self.ranges[axis].size if axis in self.ranges else 1 for axis in range(len(self.shape))]
        return self._flipped(views.reshape(values, (*self.points, *window)), len(self.points))

    def write(self, operation: str, x: Array, values: Array, mode: GatherScatterMode, unique: bool = False) -> Array:
        """x, with values of its dtype combined into the selection by one of `Scatter`'s operations."""
        values = self._from_result(values)
        if 0 in self.result or 0 in x.shape:
            return x
        if any(not at_most(1, x.shape[axis]) for axis in self.positions):  # What lands on a spare row is cut off.
            room = [maximum(n, 1) if axis in self.positions else n for axis, n in enumerate(x.shape)]
            roomy = views.pad(x, [(0, new - old, 0) for new, old in zip(room, x.shape)])
            written = self._scatter(operation, roomy, values, mode, unique)
            return views.Slice((0,) * x.ndim, x.shape, (1,) * x.ndim)(written)
        return self._scatter(operation, x, values, mode, unique)

    def _scatter(self, operation: str, x: Array, values: Array, mode: GatherScatterMode, unique: bool) -> Array:
        count = len(self.points)
        partial = {axis: span for axis, span in self.ranges.items() if span.size != x.shape[axis]}
        if not partial and not self.positions:
            values = views.reshape(values, x.shape)
            return values if operation == "set" else elementwise.COMBINERS[operation](x, values)
        # A window has no gaps, so each position of a strided range is a point of its own.
        strided = [axis for axis, span in partial.items() if span.step > 1]
        points = (*self.points, *(partial[axis].size for axis in strided))
        moved = [count + axis for axis in strided]
        window = replaced(values.shape[count:], strided, [1] * len(strided))
        values = views.transpose(values, (*range(count), *moved, *without(range(values.ndim), moved)[count:]))
        starts = {axis: views.reshape(p, p.shape + (1,) * len(strided)) for axis, p in self.positions.items()}
        for axis, span in partial.items():
            dtype = index_dtype(x.shape[axis])
            starts[axis] = (
                scalar(span.start, dtype) if isinstance(span.start, int) else promotion.cast(span.start, dtype)
            )
            if axis in strided:
                steps = views.iota(points, count + strided.index(axis), dtype)
                starts[axis] = elementwise.add(elementwise.mul(steps, scalar(span.step, dtype)), starts[axis])
        axes = tuple(sorted(starts))
        clamps = mode is GatherScatterMode.CLIP or not self.positions  # Ranges are inside, and need no check.
        scatter = Scatter(operation, axes, tuple(window[axis] for axis in axes), unique or self.distinct, clamps)
        return scatter(
            x, views.reshape(values, points + window), *(views.broadcast_to(starts[a], points) for a in axes)
        )


def getitem(x: Array, index: Any) -> Array:
    """`x[index]`. A position that is out of bounds is clamped; one in an array of them passes no gradient back."""
    return Selection(x.shape, index, is_checked=True).read(x, GatherScatterMode.PROMISE_IN_BOUNDS)
