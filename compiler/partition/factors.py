"""How the axes of a primitive's operands and results correspond, as the letters of an einsum say it.

Each letter is a *factor*. Ranks that cut all its axes alike can compute their pieces alone. If no result has it, each
gets one term of a reduction. An axis with no factor must be whole.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from fjax.compiler import dtypes
from fjax.compiler.ir import Atom, Equation, Literal, memoized
from fjax.compiler.partition.grid import Axes, Grid, Split
from fjax.compiler.primitive import Identity, Operation, Primitive, without
from fjax.compiler.primitives import elementwise, views
from fjax.compiler.primitives.collectives import AllGather, AllToAll, Collective, SumScatter
from fjax.compiler.primitives.contractions import Convolve, Dot
from fjax.compiler.primitives.cumulative import Cumulative, Running
from fjax.compiler.primitives.factorizations import PivotOrder, Solve
from fjax.compiler.primitives.fourier import Fourier
from fjax.compiler.primitives.indexing import Gather, Indexed, Scatter
from fjax.compiler.primitives.matrices import MatrixRoutine
from fjax.compiler.primitives.ordering import Search, Sort
from fjax.compiler.primitives.reductions import ArgReduce, Reduce
from fjax.compiler.primitives.windows import Fold, Unfold
from fjax.compiler.symbolic.dims import Dim, Shape, estimate, product

Place = tuple[int, int]  # An array, counted through the operands and then the results, and one of its axes.
Choice = tuple[Axes, ...]  # For each factor, the axes of the grid that it is split over.
Definitions = Mapping[Atom, Equation]


class Factor(NamedTuple):
    places: tuple[Place, ...]
    size: int  # The number of parts must divide it, unless it `may_pad`.
    is_local: bool = True  # If not, splits spread along it, but the primitive needs it whole.
    may_pad: bool = False
    crosses: bool = False  # Whether elements pass between the ranks that it is split over. See `crossing.py`.


def can_pad(size: Dim) -> bool:
    return isinstance(size, int) and size > 1


class Rule:
    """The factors of one equation. An axis that a reshape joins has several, of which the first changes slowest.

    The `anchor` is an array so large that the others must come to it.
    """

    def __init__(self, shapes: Sequence[Shape], factors: Sequence[Factor], anchor: int | None = None) -> None:
        self.shapes, self.factors, self.anchor = shapes, factors, anchor
        self.derived: dict[Hashable, Any] = {}  # See `memoized`.
        self.along: dict[Place, list[int]] = {}
        for number, factor in enumerate(factors):
            for place in factor.places:
                self.along.setdefault(place, []).append(number)

    def _even_shares(self, place: Place, axes: Axes, grid: Grid) -> dict[int, Axes]:
        found: dict[int, Axes] = {}
        for number in self.along.get(place, ()):
            factor = self.factors[number]
            own = grid.dividing(axes, factor.size)
            if own and ((factor.is_local and not factor.crosses) or own == axes):
                found[number], axes = own, axes[len(own) :]
            if grid.size(found.get(number, ())) != factor.size:
                break
        return found

    @memoized
    def shares(self, place: Place, axes: Axes, grid: Grid) -> dict[int, Axes]:
        """What each factor of an array's axis gets, if that is split so. Padding is better than leaving axes out."""
        found, numbers = self._even_shares(place, axes, grid), self.along.get(place, ())
        if numbers and sum(found.values(), ()) != axes:
            first = self.factors[numbers[0]]
            if first.may_pad and (len(numbers) == 1 or first.size > grid.size(axes)):
                return {numbers[0]: axes}
        return found

    def axes(self, place: Place, chosen: Sequence[Axes], grid: Grid) -> Axes:
        """The inverse of `shares`. A factor counts only if those before it are cut into single elements."""
        found: Axes = ()
        for number in self.along.get(place, ()):
            found += chosen[number]
            if grid.size(chosen[number]) != self.factors[number].size:
                break
        return found

    @memoized
    def splits(self, chosen: Choice, grid: Grid) -> list[Split]:
        axes = lambda array, shape: (self.axes((array, axis), chosen, grid) for axis in range(len(shape)))
        return [tuple(axes(array, shape)) for array, shape in enumerate(self.shapes)]

    def forward(self, operands: Sequence[Split], grid: Grid) -> list[Split]:
        """The results' splits, if those of the operands alone decide. The first ones win."""
        chosen: list[Axes] = [()] * len(self.factors)
        for array, split in enumerate(operands):
            for axis, axes in enumerate(split):
                for number, own in self._even_shares((array, axis), axes, grid).items():
                    is_kept = max(self.factors[number].places)[0] >= len(operands)
                    if is_kept and not chosen[number] and set(own).isdisjoint(sum(chosen, ())):
                        chosen[number] = own
        return self.splits(tuple(chosen), grid)[len(operands) :]

    @memoized
    def feasible(self, wanted: Choice, grid: Grid) -> Choice:
        """As much of a choice of axes for each factor as the ranks can compute with."""
        chosen = [axes if factor.is_local else () for axes, factor in zip(wanted, self.factors)]
        for number, factor in enumerate(self.factors):
            if chosen[number] and any(chosen[number][0] not in self.axes(each, chosen, grid) for each in factor.places):
                chosen[number] = ()
        return tuple(chosen)


def _factor(shapes: Sequence[Shape], places: Sequence[Place], is_local: bool = True) -> Factor:
    sizes = [shapes[array][axis] for array, axis in places]
    size = math.gcd(*(n if isinstance(n, int) else 1 for n in sizes)) or 1
    return Factor(tuple(places), size, is_local, size > 1 and all(n == size for n in sizes))


def _aligned(shapes: Sequence[Shape], count: int, crossed: Sequence[int] = ()) -> list[Factor]:
    """The first `count` axes of all arrays but scalars. The primitive moves elements along those that are `crossed`."""
    arrays = [array for array, shape in enumerate(shapes) if shape]
    return [_factor(shapes, [(array, axis) for array in arrays], axis not in crossed) for axis in range(count)]


def _is_edge(part: Dim, whole: Dim) -> bool:
    """Whether so little of an axis, such as its last row, is better whole on every rank."""
    return isinstance(part, int) and isinstance(whole, int) and (part <= 1 or (part < 4 and 16 * part <= whole))


def _crossing(shapes: Sequence[Shape], count: int, crossed: Sequence[int]) -> list[Factor]:
    """`_aligned`, for a primitive that can send elements along the axes that are `crossed`."""
    factors = _aligned(shapes, count, crossed)
    for axis in crossed:
        places, length = factors[axis].places, shapes[-1][axis]
        if can_pad(length) and all(isinstance(n, int) and n for shape in shapes for n in shape):
            places = tuple(place for place in places if not _is_edge(shapes[place[0]][axis], length))
            factors[axis] = _factor(shapes, places)._replace(may_pad=True, crosses=True)
    return factors


def _slice(shapes: Sequence[Shape], starts: Shape, can_add: bool) -> list[Factor]:
    """An edge is the sum of what each rank has of it."""
    x, result = shapes
    cut = [axis for axis in range(len(x)) if x[axis] != result[axis]]
    if not all(isinstance(start, int) for start in starts):
        return _aligned(shapes, len(x), cut)
    factors = _crossing(shapes, len(x), cut)
    for axis in cut:
        if can_add and product(result) != 0 and _is_edge(result[axis], x[axis]):
            factors[axis] = _factor(shapes, [(0, axis)])
    return factors


@lru_cache(maxsize=1024)
def alike(shapes: tuple[Shape, ...], stacked: tuple[int, ...] = ()) -> Rule:
    """For arrays of one shape, and scalars. Each has as many further axes in front as `stacked` says."""
    if not stacked:
        return Rule(shapes, _aligned(shapes, max(map(len, shapes))))
    places = lambda axis: [(array, axis + extra) for array, extra in enumerate(stacked)]
    return Rule(shapes, [_factor(shapes, places(axis)) for axis in range(len(shapes[0]) - stacked[0])])


def _reshape(old: Shape, new: Shape) -> Iterator[Factor]:
    """Two axes share a factor where both have reached the same place in row-major order."""
    if product(old) == 0:
        return
    reached = [[product(shape[:axis]) for axis in range(len(shape))] for shape in (old, new)]
    left = [list(old), list(new)]
    for i in range(len(old)):
        for j in range(len(new)):
            a, b = left[0][i], left[1][j]
            if reached[0][i] == reached[1][j] and isinstance(a, int) and isinstance(b, int):
                size = math.gcd(a, b)
                if size > 1 or (old[i] == new[j] == 1 and i == j):
                    is_first = a == old[i] and b == new[j]
                    yield Factor(((0, i), (1, j)), size, may_pad=is_first and size == min(a, b) > 1)
                    reached[0][i] = reached[1][j] = reached[0][i] * size
                    left[0][i], left[1][j] = a // size, b // size


def _dot(dot: Dot, shapes: Sequence[Shape], can_add: bool) -> Iterator[Factor]:
    kept = [[(0, a), (1, b)] for a, b in zip(*dot.batched)]
    kept += [[(side, axis)] for side in (0, 1) for axis in dot.free(side, len(shapes[side]))]
    yield from (_factor(shapes, [*places, (2, axis)]) for axis, places in enumerate(kept))
    yield from (_factor(shapes, [(0, a), (1, b)], can_add) for a, b in zip(*dot.contracted))


def _convolve(convolve: Convolve, shapes: Sequence[Shape], can_add: bool) -> Iterator[Factor]:
    """An image's axis is split if it advances in step with the result's, or, in a kernel's gradient, the kernel's."""
    (image, kernel, result), last = shapes, len(shapes[0]) - 1
    yield _factor(shapes, [(0, 0), (1, 0), (2, 0)])
    yield _factor(shapes, [(0, 1), (2, 1)])
    yield _factor(shapes, [(1, last), (2, last)])
    yield _factor(shapes, [(0, last), (1, last - 1)], can_add)
    for i, axis in enumerate(range(2, last)):
        length = image[axis] * convolve.image_dilation[i]
        is_plain = length != 0 and all(
            isinstance(n, int) for n in (*convolve.padding[i], kernel[axis - 1], result[axis])
        )
        if is_plain and length == result[axis] * convolve.strides[i] and kernel[axis - 1] != 0:
            yield _factor(shapes, [(0, axis), (2, axis)])._replace(may_pad=False)
        elif is_plain and length == kernel[axis - 1] * convolve.kernel_dilation[i] and result[axis] != 0:
            yield _factor(shapes, [(0, axis), (1, axis - 1)], can_add)._replace(may_pad=False)
        else:
            yield _factor(shapes, [(0, axis), (2, axis)], is_local=False)


def counted_axis(atom: Atom, definitions: Definitions) -> int | None:
    """The axis along which an array of integers holds each element's own position, if that is all it holds."""
    if atom not in definitions or dtypes.kind(atom.type.dtype) not in "iu" or atom.type.dtype.itemsize < 4:
        return None
    primitive, inputs, _, _ = definitions[atom]
    if isinstance(primitive, views.Iota):
        return 0
    if isinstance(primitive, elementwise.Select) and inputs[0] in definitions:  # Negative indices count from the end.
        match definitions[inputs[0]]:
            case (elementwise.Lt(), (index, Literal() as zero), _, _) if index is inputs[2] and not zero.value.any():
                return counted_axis(index, definitions)
    if not isinstance(primitive, views.Broadcast | views.Reshape | views.Transpose | elementwise.Convert):
        return None
    if (axis := counted_axis(inputs[0], definitions)) is None:
        return None
    rule, size = rule_of(definitions[atom], definitions), inputs[0].type.shape[axis]
    assert rule is not None
    factors = [rule.factors[number] for number in rule.along.get((0, axis), ())]
    found = [factor.places[-1][1] for factor in factors if factor.size == size]
    return found[0] if found and atom.type.shape[found[0]] == size else None


def is_constant(atom: Atom, definitions: Definitions) -> bool:
    """Whether it is one number, repeated."""
    return (
        atom in definitions
        and isinstance(definitions[atom].primitive, views.Broadcast)
        and (definitions[atom].inputs[0].type.size == 1)
    )


def _long_runs(equation: Equation) -> list[int]:
    """The axes of which a scatter updates a large part that is known, as `x.at[1:-1].set` does."""
    scatter, (x, values, *indices), _, _ = equation
    if not isinstance(scatter, Scatter) or not all(isinstance(n, int) and n for n in x.type.shape + values.type.shape):
        return []
    fits = lambda index, last: isinstance(index, Literal) and not index.type.shape and 0 <= index.value <= last
    if not all(map(fits, indices, scatter.last_starts(x.type.shape))):
        return []
    return [axis for axis, (n, m) in enumerate(zip(values.type.shape, x.type.shape)) if 1 < n < m <= 4 * n]


def _indexed(equation: Equation, shapes: Sequence[Shape], definitions: Definitions, can_add: bool) -> Rule:
    """An index that counts along an axis, as `vmap` and `take_along_axis` make, ties it to the axis that it indexes."""
    primitive, inputs, _, _ = equation
    assert isinstance(primitive, Indexed)
    result, first = len(inputs), len(inputs) - len(primitive.axes)
    tables, values = ([0, result], 1) if isinstance(primitive, Scatter) else ([0], result)
    table, points = shapes[0], shapes[first]
    is_large = estimate(product(table)) > estimate(product(shapes[values]))
    tied: dict[int, int] = {}
    for axis, size, index in zip(primitive.axes, primitive.sizes, inputs[first:]):
        if size == 1 and (counted := counted_axis(index, definitions)) is not None and points[counted] == table[axis]:
            tied.setdefault(counted, axis)
    combines = True  # Whether ranks may each take some of the windows.
    if isinstance(primitive, Scatter):
        is_cheap = not is_large or is_constant(inputs[0], definitions)
        combines = can_add and is_cheap and primitive.operation in ("add", "max", "min")
    factors = []
    for axis in range(len(points)):
        places = [(array, axis) for array in (*range(first, result), values)]
        places += [(array, tied[axis]) for array in tables if axis in tied]
        factors.append(_factor(shapes, places, combines or axis in tied))
    for axis in without(range(len(table)), list(tied.values())):
        places = [(array, axis) for array in tables]
        if shapes[values][len(points) + axis] == table[axis]:
            factors.append(_factor(shapes, [*places, (values, len(points) + axis)]))
        elif axis in _long_runs(equation):
            factors.append(_factor(shapes, [(0, axis), (1, axis), (result, axis)])._replace(may_pad=True, crosses=True))
        elif isinstance(shapes[values][len(points) + axis], int):
            factors.append(_factor(shapes, places, can_add or isinstance(primitive, Scatter)))
    return Rule(shapes, factors, tables[-1] if is_large else None)


def rule_of(equation: Equation, definitions: Definitions) -> Rule | None:
    """None if the primitive needs all its operands whole."""
    primitive, inputs, outputs, _ = equation
    if not outputs:
        return None
    shapes, dtype = tuple(atom.type.shape for atom in (*inputs, *outputs)), outputs[0].type.dtype
    if isinstance(primitive, elementwise.Elementwise | Identity | views.Iota | views.Uninitialized):
        return alike(shapes)
    can_add = dtypes.kind(dtype) in "biufc" and dtype not in dtypes.EMULATED
    can_add &= all(x.type.dtype.name != "float8_e8m0fnu" for x in inputs)  # It has no zero to put in the padding.
    if isinstance(primitive, Gather | Scatter):
        return _indexed(equation, shapes, definitions, can_add) if product(shapes[0]) != 0 else None
    return (_cached_rule if isinstance(primitive, Operation) else _rule)(primitive, shapes, can_add)


def _rule(primitive: Primitive, shapes: tuple[Shape, ...], can_add: bool) -> Rule | None:
    x, result = shapes[0], shapes[-1]
    pairs = lambda axes: [_factor(shapes, [(0, a), (1, b)]) for b, a in enumerate(axes)]
    match primitive:
        case views.Broadcast():
            start = len(result) - len(x)
            source = lambda axis: [(0, axis - start)] if axis >= start and x[axis - start] == result[axis] else []
            factors = [_factor(shapes, [*source(axis), (1, axis)]) for axis in range(len(result))]
        case views.Transpose(order):
            factors = pairs(order)
        case views.Reshape():
            factors = list(_reshape(x, result))
        case views.Slice(starts):
            factors = _slice(shapes, starts, can_add)
        case views.Pad():
            factors = _crossing(shapes, len(x), [axis for axis in range(len(x)) if x[axis] != result[axis]])
        case views.Flip(axes):
            factors = _crossing(shapes, len(x), axes)
        case views.Concatenate():
            factors = _crossing(shapes, len(x), [primitive.axis])
        case Cumulative("add" | "max" | "min") if can_add:
            factors = _crossing(shapes, len(x), [primitive.axis])
        case Running() | Fourier():
            factors = _aligned(shapes, len(x), [primitive.axis])
        case Unfold(windows) | Fold(windows):
            factors = _crossing(shapes, min(len(x), len(result)), [window.axis for window in windows])
        case Reduce() | ArgReduce():
            factors = pairs(without(range(len(x)), primitive.axes))
            if can_add and isinstance(primitive, Reduce):
                factors += [_factor(shapes, [(0, axis)]) for axis in primitive.axes]
        case Dot():
            factors = list(_dot(primitive, shapes, can_add))
        case Convolve():
            factors = list(_convolve(primitive, shapes, can_add))
        case Sort(count) if isinstance(count, int) and isinstance(x[-1], int) and 0 < 4 * count <= x[-1]:
            rows = _factor(shapes, [(key, len(x) - 1) for key in range(len(shapes) - 1)], product(x) != 0)
            factors = [*_aligned(shapes, len(x) - 1), rows._replace(may_pad=False)]
        case Sort() | PivotOrder():
            factors = _aligned(shapes, len(x), [len(x) - 1])
        case Search():
            factors = [*_aligned(shapes, 1), _factor(shapes, [(1, 1), (2, 1)])]
        case MatrixRoutine():
            factors = _aligned(shapes, len(x) - 2)
            if isinstance(primitive, Solve):
                factors.append(_factor(shapes, [(1, len(x) - 1), (2, len(x) - 1)]))
        case AllGather() | SumScatter():
            return alike(shapes, (len(x) > len(result), len(x) < len(result)))
        case Collective():
            is_local = lambda axis: axis > 0 or not isinstance(primitive, AllToAll)
            factors = [_factor(shapes, [(0, axis), (len(shapes) - 1, axis)], is_local(axis)) for axis in range(len(x))]
        case _:
            return None
    return Rule(shapes, factors)


_cached_rule = lru_cache(maxsize=1024)(_rule)  # A model's layers repeat their shapes.
