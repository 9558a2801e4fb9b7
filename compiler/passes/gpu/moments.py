"""Variances in one pass: sums of `x - mean` and of its square no longer wait for the mean.

They follow from the sums of `x - pivot` and of its square, where the pivot is the first element. Those are in float64.
No element lies further from the mean than the root of the sum of squares, so cancellation costs at most a factor of
the count, however large the mean is, and float64 has 29 bits to spare.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fjax.compiler import dtypes
from fjax.compiler.array import Array
from fjax.compiler.ir import Program, all_equations
from fjax.compiler.passes.gpu.remembering import Remembering
from fjax.compiler.primitive import Primitive, replaced
from fjax.compiler.primitives import views
from fjax.compiler.primitives.elementwise import Add, Convert, Div, Mul, Neg, Sub
from fjax.compiler.primitives.maths import IntegerPow
from fjax.compiler.primitives.reductions import Reduce
from fjax.compiler.symbolic.dims import at_most, estimate, product
from fjax.compiler.tracing import retrace

_FEWEST = 1 << 16  # Elements. Fewer are read again from the cache, and by one block.
_LONGEST_ROW = 1 << 14  # A block keeps a row of up to this many in its cache between the passes.
_widen, _add, _sub, _mul = Convert(dtypes.FLOAT64), Add(), Sub(), Mul()


class _Power(NamedTuple):
    """`(x - centre) ** exponent`, times factors. These and the centre do not vary along the axes that `total` sums."""

    x: Array
    total: Reduce
    centre: Array
    exponent: int = 1
    factors: tuple[Array, ...] = ()
    is_negated: bool = False

    def squared(self) -> _Power | None:
        return self._replace(exponent=2, factors=self.factors * 2, is_negated=False) if self.exponent == 1 else None


class _OnePass(Remembering):
    def __init__(self, is_forced: bool) -> None:
        super().__init__()
        self._is_forced = is_forced
        self._powers: dict[int, _Power] = {}  # These are both by the id of a value.
        self._sums: dict[tuple[int, Reduce], tuple[Array, Array, Array]] = {}

    def process(self, primitive: Primitive, operands: Sequence[Array]) -> list[Array]:
        power = self._powers.get(id(operands[0])) if operands else None
        if power and primitive == power.total:
            return [self._total(power)]
        results = self.remember(primitive.map_programs(lambda inner: shift_moments(inner, self._is_forced)), operands)
        if len(results) == 1 and (power := self._power(primitive, operands)):
            self._powers[id(results[0])] = power
        return results

    def _unbroadcast(self, value: Array, x: Array, total: Reduce) -> Array | None:
        """What a value repeats along the summed axes: a scalar, or an array with the elements of the sum."""
        primitive, operands = self.maker(value)
        small = operands[0] if isinstance(primitive, views.Broadcast) else value
        aligned = (*[1] * (x.ndim - small.ndim), *small.shape)
        return small if not small.shape or aligned == replaced(x.shape, total.axes, [1] * len(total.axes)) else None

    def _sum_behind(self, value: Array, x: Array) -> Reduce | None:
        """The sum of x that the value scales."""
        primitive, operands = self.maker(value)
        while isinstance(primitive, views.Broadcast | views.Reshape | Mul | Div):
            primitive, operands = self.maker(operands[0])
        if isinstance(primitive, Reduce) and primitive.operation == "add" and operands[0] is x:
            return primitive
        return None

    def _is_worthwhile(self, x: Array, total: Reduce) -> bool:
        summed = total.reduced_shape([x.type])
        if x.dtype != dtypes.FLOAT32 or not all(at_most(1, extent) for extent in summed):
            return False
        is_row = x.shape[total.axes[0] :] == summed and estimate(product(summed)) <= _LONGEST_ROW
        return self._is_forced or (estimate(x.size) >= _FEWEST and estimate(product(summed)) > 16 and not is_row)

    def _power(self, primitive: Primitive, operands: Sequence[Array]) -> _Power | None:
        if isinstance(primitive, Sub):
            x, total = operands[0], self._sum_behind(operands[1], operands[0])
            centre = self._unbroadcast(operands[1], x, total) if total and self._is_worthwhile(x, total) else None
            return None if total is None or centre is None else _Power(x, total, centre)
        for own, other in (operands, operands[::-1]) if isinstance(primitive, Mul) else ():
            if power := self._powers.get(id(own)):
                if other is own:
                    return power.squared()
                factor = self._unbroadcast(other, power.x, power.total)
                return None if factor is None else power._replace(factors=(*power.factors, factor))
        if not (operands and (power := self._powers.get(id(operands[0])))):
            return None
        if isinstance(primitive, Neg):
            return power._replace(is_negated=not power.is_negated)
        return power.squared() if primitive == IntegerPow(2) else None

    def _shifted_sums(self, x: Array, total: Reduce) -> tuple[Array, Array, Array]:
        """The pivot, and the sums of the distances from it and of their squares."""
        if (id(x), total) not in self._sums:
            sizes = replaced(x.shape, total.axes, [1] * len(total.axes))
            pivot = views.Slice((0,) * x.ndim, sizes, (1,) * x.ndim)(wide := _widen(x))
            distances = _sub(wide, views.broadcast_to(pivot, x.shape))
            first, second = total(distances), total(_mul(distances, distances))
            self._sums[id(x), total] = views.reshape(pivot, first.shape), first, second
        return self._sums[id(x), total]

    def _total(self, power: _Power) -> Array:
        pivot, first, second = self._shifted_sums(power.x, power.total)
        fitted = lambda small: _widen(views.reshape(small, first.shape) if small.shape else small)
        count = _widen(views.DimValue(product(power.total.reduced_shape([power.x.type])), dtypes.INT64)())
        shift = _sub(fitted(power.centre), pivot)
        result = _sub(first, _mul(count, shift))
        if power.exponent == 2:
            result = _sub(second, _mul(shift, _add(first, result)))
        for factor in power.factors:
            result = _mul(result, fitted(factor))
        return Convert(dtypes.FLOAT32)(Neg()(result) if power.is_negated else result)


def shift_moments(program: Program, is_forced: bool) -> Program:
    """If it `is_forced`, it changes sums of any size."""
    kinds = {type(equation.primitive) for equation in all_equations(program)}
    return retrace(program, _OnePass(is_forced)) if {Sub, Reduce} <= kinds else program
