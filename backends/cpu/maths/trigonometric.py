"""Sine, cosine, tangent and the two-argument arctangent."""

import math
from collections.abc import Sequence

from fjax.backends.cpu.builder import F32, F64, Value
from fjax.backends.cpu.maths import libm
from fjax.backends.cpu.maths.basic import (
    absolute,
    bits_of,
    copy_sign,
    flip_sign,
    fma,
    has_fma,
    nearest_multiple,
    polynomial,
    subtract_multiple,
)
from fjax.backends.cpu.target import Target

# Larger arguments go to libm. Below this, the pieces of π that follow leave the remainder its full precision, and
# a float32 estimate of the count of half turns is out by less than the polynomials' margins.
_REDUCTION_LIMIT = {32: 2.0**17, 64: 2.0**20}
# Every piece is rounded down, and so positive, which keeps the sign of a zero argument.
_PI_PIECES = {
    32: tuple(map(float.fromhex, ("0x1.921fb4p+1", "0x1.4442dp-23", "0x1.846988p-47"))),
    64: tuple(map(float.fromhex, ("0x1.921fb54442d18p+1", "0x1.1a62633145c06p-53", "0x1.c1cd129024e08p-106"))),
}
# For targets that round products: all but the last piece are short enough for a product with the count to be exact.
_SHORT_PI_PIECES = tuple(
    map(float.fromhex, ("0x1.921fb544p+1", "0x1.0b4611a6p-33", "0x1.3198a2ep-68", "0x1.b839a252049c1p-103"))
)

# Each of these is a polynomial in r², fitted for the relative error of the function itself.
# sin(r) / r - 1 on |r| <= 1.58: under 4e-8. It is moved off the best fit so that, as rounded, the sine is 1 at both
# floats beside π/2 and nowhere more.
_SINE_FLOAT32 = (0.0, -0.1666666, 0.008333053, -0.00019807441, 2.5989507e-06)
# sin(r) / r - 1 and cos(r) on |r| <= π/4: 3.8e-18 and 5.7e-20.
_SINE_FLOAT64 = (
    0.0, -0.1666666666666663, 0.00833333333332187, -0.00019841269829396938, 2.75573135554894e-06,
    -2.50507374859053e-08, 1.589563335608903e-10,
)  # fmt: skip
_COSINE_FLOAT64 = (
    1.0, -0.5, 0.041666666666666595, -0.0013888888888873342, 2.4801587289002093e-05, -2.755731421704811e-07,
    2.087570539806968e-09, -1.1358749386228913e-11,
)  # fmt: skip
# tan(r) / r - 1 on |r| <= 0.795: 2.2e-8.
_TANGENT = (0.0, 0.33333123, 0.13339688, 0.0533373, 0.024695601, 0.002692012, 0.00963978)
# atan(r) / r - 1 on |r| <= 1: 1.7e-8.
_ARCTANGENT = (
    0.0, -0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598,
)  # fmt: skip


def _subtract_turns(x: Value, count: Value, unit: float, target: Target) -> Value:
    """x - count * unit * π, where the unit is a power of two. Without a fused multiply-add, it is a float64."""
    if has_fma(target):
        return subtract_multiple(x, count, [unit * piece for piece in _PI_PIECES[x.type.bits]], target)
    pieces = _SHORT_PI_PIECES[:2] if x.type.bits == 32 else _SHORT_PI_PIECES
    return subtract_multiple(x.to(F64), count.to(F64), [unit * piece for piece in pieces], target)


def _quadrant(x: Value, target: Target) -> tuple[Value, Value]:
    """x as n π/2 + r with |r| <= π/4: r, and an integer with the low bits of n."""
    count, quadrant = nearest_multiple(x, 2 / math.pi, target)
    return _subtract_turns(x, count, 0.5, target).to(x.type), quadrant


def _unless_huge(usual: Value, name: str, x: Value) -> Value:
    return libm.where_rare(absolute(x) > _REDUCTION_LIMIT[x.type.bits], usual, name, x)


def _odd_polynomial(x: Value, square: Value, coefficients: Sequence[float], target: Target) -> Value:
    """x + x p(x²). A constant term of +0 makes p(0) positive, so that a zero x keeps its sign."""
    return fma(x, polynomial(square, coefficients, target), x, target)


def _sine_float32(rest: Value, half_turns: Value, target: Target) -> Value:
    """sin(rest + half_turns * π). One polynomial over a half turn is shorter than two over a quarter."""
    return flip_sign(_odd_polynomial(rest, rest * rest, _SINE_FLOAT32, target).to(F32), half_turns)


def _sine_float64(rest: Value, quadrant: Value, target: Target) -> Value:
    """sin(rest + quadrant * π/2)."""
    square = rest * rest
    sine, cosine = _odd_polynomial(rest, square, _SINE_FLOAT64, target), polynomial(square, _COSINE_FLOAT64, target)
    return flip_sign((quadrant & 1).eq(0).select(sine, cosine), quadrant >> 1)


def sine_and_cosine(x: Value, target: Target) -> tuple[Value, Value]:
    """Both functions of a float64 that is known not to be huge."""
    rest, quadrant = _quadrant(x, target)
    return _sine_float64(rest, quadrant, target), _sine_float64(rest, quadrant + 1, target)


def sin(x: Value, target: Target) -> Value:
    if x.type.bits == 64:
        return _unless_huge(_sine_float64(*_quadrant(x, target), target), "sin", x)
    count, half_turns = nearest_multiple(x, 1 / math.pi, target)
    return _unless_huge(_sine_float32(_subtract_turns(x, count, 1, target), half_turns, target), "sin", x)


def cos(x: Value, target: Target) -> Value:
    if x.type.bits == 64:
        rest, quadrant = _quadrant(x, target)
        return _unless_huge(_sine_float64(rest, quadrant + 1, target), "cos", x)
    # cos(x) = sin(|x| + π/2) = sin(r + n π), where r = |x| - (n - 1/2) π.
    size = absolute(x)
    count, half_turns = nearest_multiple(fma(size, 1 / math.pi, 0.5, target), 1, target)
    return _unless_huge(_sine_float32(_subtract_turns(size, count - 0.5, 1, target), half_turns, target), "cos", x)


def tan(x: Value, target: Target) -> Value:
    if x.type.bits == 64:
        return libm.each_lane("tan", x)
    rest, quadrant = _quadrant(x, target)
    tangent = _odd_polynomial(rest, rest * rest, _TANGENT, target)
    return _unless_huge((quadrant & 1).eq(0).select(tangent, -1 / tangent), "tan", x)


def atan2(y: Value, x: Value, target: Target) -> Value:
    if x.type.bits == 64:
        return libm.each_lane("atan2", y, x)
    rise, run = absolute(y), absolute(x)
    steep = rise > run
    ratio = steep.select(run, rise) / steep.select(rise, run)
    # Two infinities lie on the diagonal and two zeros on the axis, where the division gave NaN.
    ratio = rise.eq(run).select((rise > 0).to(F32), ratio)
    angle = _odd_polynomial(ratio, ratio * ratio, _ARCTANGENT, target)
    angle = steep.select(math.pi / 2 - angle, angle)
    return copy_sign((bits_of(x) < 0).select(math.pi - angle, angle), y)
